//! What a predictor keeps, shares and refuses.

use std::sync::Mutex;
use std::sync::mpsc::channel;

use mxpred::runtime::{Device, Predictor};
use mxpred::{ErrorCode, Result};

use crate::affine;

fn answer(predictor: &Predictor, data: &[f32]) -> Result<Vec<f32>> {
    predictor.set_input("data", data)?;
    predictor.forward()?.output(0)
}

#[test]
fn a_replaced_weight_goes_to_later_runs_clones_and_reshapes_only() -> Result<()> {
    let p = affine("product").build()?;
    p.set_input("data", &[1f32, 1.0])?;
    let earlier_clone = p.try_clone()?;
    let earlier_run = p.forward()?;
    p.set_input("scale", &[5f32, 7.0])?;
    assert_eq!(answer(&p.try_clone()?, &[1.0, 1.0])?, [5.0, 7.0]);
    assert_eq!(answer(&p.reshape(&[("data", &[2, 2])])?, &[1.0, 1.0, 2.0, 2.0])?, [5.0, 7.0, 10.0, 14.0]);
    assert_eq!(answer(&p, &[1.0, 1.0])?, [5.0, 7.0]);
    assert_eq!(answer(&earlier_clone, &[1.0, 1.0])?, [2.0, 3.0]);
    assert_eq!(earlier_run.output::<f32>(0)?, [2.0, 3.0]);
    Ok(())
}

#[test]
fn reshaping_keeps_the_values_of_other_inputs_apart_from_the_old_predictors() -> Result<()> {
    let old = affine("product").build()?;
    old.set_input("shift", &[10f32])?;
    let new = old.reshape(&[("data", &[2, 2])])?;
    [20f32, 30.0, 40.0].iter().try_for_each(|&shift| old.set_input("shift", &[shift]))?;
    assert_eq!(answer(&new, &[0.0, 0.0, 1.0, 1.0])?, [10.0, 10.0, 12.0, 13.0]);
    assert!(old.reshape(&[("dtaa", &[2, 2])]).unwrap_err().message().contains("dtaa"));
    Ok(())
}

#[test]
fn reshaping_keeps_a_chained_input_whose_run_has_not_finished() -> Result<()> {
    let source = affine("product").build()?;
    let old = affine("product").build()?;
    let (open, gate) = channel::<()>();
    let gate = Mutex::new(gate);
    source.set_monitor(false, move |_, _| _ = gate.lock().unwrap().recv())?;
    source.set_input("data", &[1f32, 1.0])?;
    source.forward()?;
    old.set_input_from_output("data", &source, 0)?;
    let new = old.reshape(&[])?;
    let run = new.forward()?;
    drop(open);
    assert_eq!(run.output::<f32>(0)?, [4.0, 9.0]);
    Ok(())
}

#[test]
fn a_chain_crosses_back_ends() -> Result<()> {
    let [a, b] = [Device::Reference, Device::Cpu].map(|device| affine("product").device(device).build().unwrap());
    a.set_input("data", &[1f32, 1.0])?;
    for (source, reader) in [(&a, &b), (&b, &a), (&a, &b)] {
        source.forward()?;
        reader.set_input_from_output("data", source, 0)?;
    }
    assert_eq!(b.forward()?.output::<f32>(0)?, [16.0, 81.0]);
    Ok(())
}

#[test]
fn a_monitor_is_not_cloned_and_can_be_removed() -> Result<()> {
    let p = affine("product").build()?;
    let (seen, log) = channel();
    p.set_monitor(false, move |name, value| seen.send((name.to_owned(), value.elements::<f32>().to_vec())).unwrap())?;
    p.set_input("shift", &[1f32])?;
    assert_eq!(answer(&p, &[1.0, 2.0])?, [3.0, 7.0]);
    answer(&p.try_clone()?, &[0.0, 0.0])?;
    p.remove_monitor()?;
    answer(&p, &[0.0, 0.0])?;
    let expected = [("product_output".into(), vec![2.0, 6.0]), ("sum_output".into(), vec![3.0, 7.0])];
    assert_eq!(log.try_iter().collect::<Vec<_>>(), expected);
    Ok(())
}

#[test]
fn elements_of_another_type_are_refused() -> Result<()> {
    let p = affine("product").build()?;
    assert_eq!(p.set_input("data", &[1i32, 1]).unwrap_err().message(), "input \"data\" is float32, not int32");
    assert_eq!(p.forward()?.output::<i32>(0).unwrap_err().code(), ErrorCode::InvalidArgument);
    Ok(())
}

#[test]
fn a_finished_run_outlives_its_predictor() -> Result<()> {
    let p = affine("product").build()?;
    p.set_input("data", &[1f32, 1.0])?;
    let run = p.forward()?;
    run.wait()?;
    drop(p);
    assert_eq!(run.output::<f32>(0)?, [2.0, 3.0]);
    Ok(())
}

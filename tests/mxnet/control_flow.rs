//! `_foreach`, `_while_loop` and `_cond`, wired as MXNet 1.9.1 saves them.

use mxpred::ErrorCode::Unsupported;
use mxpred::runtime::{Model, Predictor, TensorRef};
use serde_json::Value as Json;

use crate::support::{assert_refused, symbol};

/// Gives the symbol's last node these subgraphs.
fn with_subgraphs(mut outer: Json, subgraphs: &[Json]) -> Model {
    outer["nodes"].as_array_mut().unwrap().last_mut().unwrap()["subgraphs"] = subgraphs.into();
    Model::from_bytes(Some(outer.to_string().as_bytes()), &[]).unwrap()
}

fn build(model: &Model, inputs: &[(&str, &[usize])]) -> Predictor {
    inputs.iter().fold(model.predictor(), |builder, (name, shape)| builder.input(name, shape)).build().unwrap()
}

fn answer(predictor: &Predictor, inputs: &[(&str, &[usize], &[f32])]) -> Vec<Vec<f32>> {
    let inputs: Vec<_> = inputs.iter().map(|(name, shape, values)| TensorRef::new(name, shape, values)).collect();
    let run = predictor.submit(&inputs, None).unwrap();
    (0..predictor.outputs().len()).map(|index| run.output(index).unwrap()).collect()
}

#[test]
fn foreach_scans_and_has_its_shapes_before_a_run() {
    let outer = "k = _mul_scalar(w) scalar=2
        l = _foreach(x, s, k) in_data_locs=[0] in_state_locs=[2] remain_locs=[1] num_out_data=1 num_outputs=2";
    let body =
        symbol("a = elemwise_mul(row, k)\n b = elemwise_add(a, state)\n c = elemwise_add(state, row)", &["b", "c"]);
    let built =
        build(&with_subgraphs(symbol(outer, &["l", "l:1"]), &[body]), &[("x", &[3, 1]), ("s", &[1]), ("w", &[1])]);
    assert_eq!((&*built.outputs()[0].name, built.output_shape(0).unwrap()), ("l_output0", vec![3, 1]));
    let scan = |x: &[f32]| answer(&built, &[("x", &[x.len(), 1], x), ("s", &[1], &[100.0]), ("w", &[1], &[5.0])]);
    assert_eq!(scan(&[1.0, 2.0, 3.0]), [vec![110.0, 121.0, 133.0], vec![106.0]]);
    assert_eq!(scan(&[4.0]), [[140.0], [104.0]]);
}

#[test]
fn a_while_loop_stops_by_its_condition_or_its_limit() {
    let outer = "l = _while_loop(i, end, s, x) cond_input_locs=[0,1] func_input_locs=[2,3,0] func_var_locs=[2,0] \
        max_iterations=4 num_out_data=1 num_outputs=3";
    let condition = symbol("c = _lesser(i, end)", &[]);
    let body =
        symbol("a = elemwise_mul(s, x)\n b = _plus_scalar(i) scalar=1\n c = elemwise_add(s, i)", &["a", "b", "c"]);
    let model = with_subgraphs(symbol(outer, &["l", "l:2"]), &[condition, body]);
    let built = build(&model, &[("i", &[1]), ("end", &[1]), ("s", &[1]), ("x", &[1])]);
    let until = |end: f32| {
        answer(&built, &[("i", &[1], &[1.0]), ("end", &[1], &[end]), ("s", &[1], &[2.0]), ("x", &[1], &[10.0])])
    };
    assert_eq!(until(3.0), [vec![20.0, 30.0, 0.0, 0.0], vec![5.0]]);
    assert_eq!(until(9.0), [vec![20.0, 30.0, 50.0, 80.0], vec![12.0]]);
    assert_eq!(until(0.0), [vec![0.0; 4], vec![2.0]]);
}

#[test]
fn cond_takes_one_side_and_refuses_what_either_lacks() {
    let outer = || {
        symbol("y = _cond(c, x, w) cond_input_locs=[0] then_input_locs=[1,2] else_input_locs=[2] num_outputs=1", &[])
    };
    let sides = |other: &str| [symbol("a = _copy(c)", &[]), symbol("a = elemwise_add(x, w)", &[]), symbol(other, &[])];
    let shapes: [(&str, &[usize]); 3] = [("c", &[1]), ("x", &[2]), ("w", &[2])];
    let built = build(&with_subgraphs(outer(), &sides("a = negative(w)")), &shapes);
    let when = |c: f32| answer(&built, &[("c", &[1], &[c]), ("x", &[2], &[1.0, 2.0]), ("w", &[2], &[10.0, 20.0])]);
    assert_eq!(when(0.5), [[11.0, 22.0]]);
    assert_eq!(when(0.0), [[-10.0, -20.0]]);
    assert_refused(with_subgraphs(outer(), &sides("a = odd(w)")).predictor().build(), Unsupported, &["odd"]);
}

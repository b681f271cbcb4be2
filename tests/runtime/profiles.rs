//! Tables and traces.

use mxpred::Result;
use mxpred::runtime::Profiler;
use serde_json::Value;

use crate::affine;

const AWKWARD: &str = "a\"},\\\n\u{1b}[2J";

#[test]
fn only_runs_submitted_with_a_profiler_are_counted() -> Result<()> {
    let p = affine("product").build()?;
    let profiler = Profiler::new();
    p.forward()?;
    p.set_profiler(Some(&profiler))?;
    (0..3).try_for_each(|_| p.forward().map(drop))?;
    p.set_profiler(None)?;
    p.forward()?.wait()?;
    let rows = profiler.rows();
    assert_eq!(rows.iter().map(|row| row.runs).collect::<Vec<_>>(), vec![3; p.steps()?.len()]);
    assert!(rows.iter().any(|row| row.step.layers.contains(&"product".into())));
    profiler.clear();
    assert_eq!(profiler.table(), "");
    Ok(())
}

#[test]
fn predictors_share_a_time_axis_and_names_stay_text() -> Result<()> {
    let first = affine(AWKWARD).build()?;
    let profiler = Profiler::new();
    for predictor in [&first, &first.try_clone()?] {
        predictor.set_profiler(Some(&profiler))?;
        predictor.forward()?.wait()?;
    }
    assert!(!profiler.table().contains('\u{1b}'));

    let trace: Value = serde_json::from_str(&profiler.chrome_trace()).unwrap();
    let spans: Vec<_> = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").collect();
    let early = spans[0];
    let late = spans[spans.len() - 1];
    assert!(early["args"]["layers"].as_array().unwrap().contains(&AWKWARD.into()));
    assert!(early["pid"].as_u64() < late["pid"].as_u64());
    assert!(early["ts"].as_f64().unwrap() + early["dur"].as_f64().unwrap() <= late["ts"].as_f64().unwrap());
    Ok(())
}

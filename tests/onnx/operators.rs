//! Every operator against recorded answers, and the list of them in the manual.

use mxpred::ErrorCode::{InvalidModel, RunFailed};
use mxpred::import::onnx::operator_names;
use mxpred::runtime::{Device, Precision};

use crate::writer::Onnx;
use crate::{assert_fails, assert_outputs, difference, outputs, predictor, run};

/// Each line of cases.txt as its model, its notation and its outputs.
pub fn cases() -> impl Iterator<Item = (Onnx, &'static str, &'static str)> {
    include_str!("cases.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(|line| {
        let [opset, nodes, expected] = line.split(" | ").collect::<Vec<_>>()[..] else { panic!("no answer: {line}") };
        (Onnx::new(opset.parse().unwrap()).graph(nodes), nodes, expected)
    })
}

fn check_cases(device: Device) {
    let fault = |(model, nodes, expected): (Onnx, &str, &str)| {
        let built = predictor(&model).and_then(|builder| builder.device(device).precision(Precision::F32).build());
        let outputs = built.and_then(|predictor| run(&predictor, &model.fed));
        let fault = outputs.map_or_else(|error| Some(error.to_string()), |outputs| difference(&outputs, expected))?;
        Some(format!("{nodes}\n  gives    {fault}\n  expected {expected}\n"))
    };
    let faults: String = cases().filter_map(fault).collect();
    assert!(faults.is_empty(), "\n{faults}");
}

#[test]
fn the_reference_gives_the_recorded_answers() {
    check_cases(Device::Reference);
}

#[test]
fn the_cpu_gives_the_recorded_answers() {
    check_cases(Device::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_gives_the_recorded_answers() {
    check_cases(Device::Cuda(0));
}

#[test]
fn every_operator_has_a_case() {
    let is_used = |name: &str| cases().any(|(_, nodes, _)| nodes.split([' ', '=', ';']).any(|word| word == name));
    let unused: Vec<_> = operator_names().into_iter().filter(|name| !is_used(name)).collect();
    // Subgraphs and random numbers need tests of their own.
    let elsewhere = concat!(include_str!("control.rs"), include_str!("random.rs"));
    assert!(unused.iter().all(|name| elsewhere.contains(&format!("={name} "))), "{unused:?}");
}

#[test]
fn the_manual_lists_every_operator() {
    let section = include_str!("../../docs/onnx.md").split("\n## ").find(|section| section.starts_with("Operators"));
    let rows = section.unwrap().lines().filter_map(|line| line.strip_prefix("| ")?.split_once(" | "));
    let mut listed = Vec::new();
    for (family, names) in rows.skip(2) {
        // A family in backticks is a domain.
        let prefix = family.split('`').nth(1).map(|domain| format!("{domain}.")).unwrap_or_default();
        listed.extend(names.trim_end_matches(" |").split(", ").map(|name| format!("{prefix}{name}")));
    }
    listed.sort_unstable();
    assert_eq!(listed, operator_names());
}

#[test]
fn suppression_fills_its_unused_rows_with_minus_one() {
    let boxes = "f32(1,3,4)[0,0,1,1,0,0,1,1,5,5,6,6]";
    let model = Onnx::new(13)
        .graph(&format!("y=NonMaxSuppression {boxes} f32(1,2,3)[0.9,0.8,0.1,0.3,0.5,0.6] [2] [0.5] [0.2]"));
    assert_outputs(outputs(&model), "i64(4,3)[0,0,0,0,1,2,0,1,1,-1,-1,-1]");
}

#[test]
fn an_index_out_of_range_fails_that_run_alone() {
    let model = Onnx::new(13).graph("y=Gather [5.0,6.0,7.0] i64(2)[0,3]");
    let predictor = predictor(&model).unwrap().build().unwrap();
    assert_fails(run(&predictor, &model.fed), RunFailed, &["Gather 'y'", "out of range", "size 3"]);
    assert_outputs(run(&predictor, &[("#1".into(), crate::writer::tensor("[-3,2]", 0))]), "[5.0,7.0]");
}

#[test]
fn an_invalid_node_is_named_with_its_fault() {
    for (nodes, phrase) in [
        ("y=Gather f32(3) [0,3]", "out of range"),
        ("y=Add f32(2) f32(3)", "[2] and [3]"),
        ("y=Add f32(2) i64(2)", "float32 and int64"),
        ("y=Add f32(2)", "input 1 is missing"),
        ("y=Reshape f32(2,3) [4,-1]", "[2, 3] to [4, -1]"),
        ("y=Softmax f32(2) axis=3", "axis 3"),
        ("y=Softmax f32(2) axis=1.0", "'axis' must be an integer"),
        ("y=Concat f32(2) f32(2)", "'axis' is missing"),
        ("y=Slice f32(4) [0] [4] [0] [0]", "step"),
        ("y=Conv f32(1,2,4,4) !f32(1,3,1,1)", "expected [1, 2, 1, 1]"),
        ("y=Conv f32(1,1,4,4) !f32(1,1,1,1) strides=[1]", "'strides'"),
        ("y,z=Split f32(4) [1,2]", "do not add up"),
        ("y,z=Relu f32(4)", "'z'"),
    ] {
        assert_fails(outputs(&Onnx::new(13).graph(nodes)), InvalidModel, &["'y'", phrase]);
    }
}

//! Inputs, shape arithmetic, functions and branches.

use mxpred::DType::{F32, I64};
use mxpred::ErrorCode::{InvalidArgument, InvalidModel};
use mxpred::runtime::{Model, Predictor};

use crate::writer::{Onnx, message, tensor};
use crate::{assert_fails, assert_outputs, outputs, predictor, run};

fn shapes(ports: &[mxpred::runtime::Port]) -> Vec<(&str, &[usize])> {
    ports.iter().map(|port| (port.name.as_str(), &port.shape[..])).collect()
}

fn run_on(predictor: &Predictor, name: &str, word: &str) -> mxpred::Result<Vec<mxpred::runtime::Tensor>> {
    run(predictor, &[(name.to_owned(), tensor(word, 0))])
}

fn tokens() -> Onnx {
    let model =
        Onnx::new(13).input("ids", I64, "batch,length").input("mask", I64, "batch,length").input("shift", I64, "1");
    model.graph("masked=Mul ids mask; y=Add masked shift")
}

#[test]
fn inputs_follow_from_the_file_and_from_each_other() {
    let built = predictor(&tokens()).unwrap().input("mask", &[2, 5]).build().unwrap();
    assert_eq!(shapes(built.inputs()), [("mask", &[2, 5][..]), ("ids", &[2, 5]), ("shift", &[1])]);
    assert!(built.inputs().iter().all(|port| port.dtype == I64));
    let reshaped = built.reshape(&[("mask", &[1, 7])]).unwrap();
    assert_eq!(shapes(reshaped.outputs()), [("y", &[1, 7][..])]);
    let reshaped = built.reshape(&[("mask", &[3, 1]), ("ids", &[3, 1])]).unwrap();
    assert_eq!(shapes(reshaped.outputs()), [("y", &[3, 1][..])]);
}

#[test]
fn inputs_that_do_not_fit_the_file_are_explained() {
    let begin = || predictor(&tokens()).unwrap();
    assert_fails(begin().input("data", &[1, 2]).build(), InvalidArgument, &["'ids'", "[batch, length]", "data"]);
    assert_fails(begin().input("ids", &[4]).build(), InvalidArgument, &["[batch, length]", "[4]"]);
    assert_fails(
        begin().input("ids", &[1, 2]).input("shift", &[2]).build(),
        InvalidArgument,
        &["'shift'", "[1]", "[2]"],
    );
    assert_fails(begin().input("ids", &[1, 2]).input_type("ids", F32).build(), InvalidArgument, &["int64", "float32"]);
}

#[test]
fn converters_have_several_ways_to_leave_a_size_open() {
    for sizes in ["", "-1,-1", "0,0", "?,?", "None,None"] {
        let model = Onnx::new(13).input("x", F32, sizes).graph("y=Neg x");
        let built = predictor(&model).unwrap().input("x", &[1, 2]).build().unwrap();
        assert_outputs(run_on(&built, "x", "f32(1,2)[1,2]"), "f32(1,2)[-1,-2]");
        let declared = &Model::from_bytes(None, &model.bytes()).unwrap().summary().inputs[0];
        assert!(declared.shape.iter().flatten().all(Option::is_none), "{sizes}");
    }
}

#[test]
fn shape_arithmetic_leaves_no_step() {
    let model = Onnx::new(13).input("x", F32, "batch,length,4").graph(
        "shape=Shape x; batch=Gather shape 0; length=Gather shape 1; rows=Mul batch length; lead=Unsqueeze rows [0];
         target=Concat lead [-1] axis=0; flat=Reshape x target; steps=Range 0 rows 1; real=Cast steps to=1;
         column=Unsqueeze real [1]; y=Add flat column",
    );
    let built = predictor(&model).unwrap().input("x", &[2, 1, 4]).build().unwrap();
    assert_eq!(built.steps().unwrap().len(), 1);
    assert_outputs(run_on(&built, "x", "f32(2,1,4)[0,0,0,0,5,5,5,5]"), "f32(2,4)[0,0,0,0,6,6,6,6]");
    assert_eq!(built.reshape(&[("x", &[3, 5, 4])]).unwrap().outputs()[0].shape, [15, 4]);
}

#[test]
fn weights_can_be_listed_or_replaced() {
    // Old files declare their weights as inputs too.
    let model = Onnx::new(9).weight("w", "[2.0,3.0]").input("w", F32, "2").input("x", F32, "2").graph("y=Mul x w");
    for listed in [false, true] {
        let builder = predictor(&model).unwrap();
        let built = if listed { builder.input("w", &[2]) } else { builder }.build().unwrap();
        assert_eq!(built.inputs().len(), 1 + usize::from(listed));
        assert_outputs(run_on(&built, "x", "[1.0,10.0]"), "[2.0,30.0]");
        assert_outputs(run_on(&built, "w", "[5.0,7.0]"), "[5.0,70.0]");
    }
}

#[test]
fn inner_outputs_need_nothing_that_follows_them() {
    let model = Onnx::new(13).graph("hidden=Neg f32(2)[1,2]; y=com.vendor.Odd hidden");
    assert_outputs(run(&predictor(&model).unwrap().output("hidden").build().unwrap(), &model.fed), "[-1.0,-2.0]");
    assert_fails(predictor(&model).unwrap().output("other").build(), InvalidArgument, &["'other'"]);
}

#[test]
fn an_output_may_be_an_input_a_weight_or_given_twice() {
    let named = |name| message().bytes(1, name);
    let model = Onnx::new(13).weight("w", "[4]").graph("y=Neg f32(1)[2]");
    let model = model.field(12, named("#0")).field(12, named("w")).field(12, named("y"));
    assert_outputs(outputs(&model), "[-2.0] [2.0] [4] [-2.0]");
}

#[test]
fn nodes_may_come_in_any_order_but_not_in_a_circle() {
    assert_outputs(outputs(&Onnx::new(13).graph("b=Neg a; a=Add f32(1)[1] 2.0; y=Mul b a")), "[-9.0]");
    assert_fails(outputs(&Onnx::new(13).graph("a=Neg y; y=Neg a")), InvalidModel, &["its own output"]);
    assert_fails(outputs(&Onnx::new(13).graph("y=Neg f32(1); y=Abs f32(1)")), InvalidModel, &["'y' is computed twice"]);
    assert_fails(outputs(&Onnx::new(13).graph("y=Neg nowhere")), InvalidModel, &["'nowhere'"]);
}

#[test]
fn functions_take_attributes_defaults_and_absent_inputs() {
    let model = Onnx::new(18)
        .function("Leaky", "x,limit", "slope=0.5", "a=LeakyRelu x alpha=@slope; y=Clip a _ limit")
        .function("Twice", "x", "", "a=local.Leaky x slope=@first; y=local.Leaky a 3.0")
        .graph("a=local.Twice f32(2)[-8,8] first=0.25; y=local.Twice a");
    assert_outputs(outputs(&model), "[-0.25,3.0]");
}

#[test]
fn a_branch_is_chosen_by_the_shapes_and_the_other_is_ignored() {
    let model = Onnx::new(18)
        .subgraph("single", "z=Squeeze doubled [0]")
        .subgraph("odd", "z=com.vendor.Odd doubled")
        .subgraph("several", "small=Less batch [3]; w=If small then_branch=$odd else_branch=$odd")
        .input("x", F32, "batch,2")
        .graph("doubled=Add x x; batch=Shape x end=1; one=Equal batch [1]; y=If one then_branch=$single else_branch=$several");
    let built = predictor(&model).unwrap().input("x", &[1, 2]).build().unwrap();
    assert_outputs(run_on(&built, "x", "f32(1,2)[1,2]"), "[2.0,4.0]");
    assert_fails(built.reshape(&[("x", &[2, 2])]), mxpred::ErrorCode::Unsupported, &["Odd"]);
}

#[test]
fn a_summary_needs_no_shapes() {
    let model = Onnx::new(18).weight("w", "f32(3)").function("F", "x", "", "y=Relu x").input("x", F32, "n,3");
    let summary = Model::from_bytes(None, &model.graph("a=local.F x; b=Relu w future=1; y=com.vendor.Odd a b").bytes())
        .unwrap()
        .summary();
    assert_eq!((summary.inputs.len(), summary.weight_bytes, summary.operators["Relu"]), (1, 12, 2));
    assert_eq!(summary.inputs[0].shape, Some(vec![None, Some(3)]));
    assert_eq!(summary.unsupported, ["Relu", "com.vendor.Odd"]);
}

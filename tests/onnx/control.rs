//! Branches and loops that the data decides.

use std::time::Duration;

use mxpred::DType::{Bool, F32, I64};
use mxpred::ErrorCode::{Cancelled, NoRun, RunFailed};
use mxpred::runtime::{Device, Precision, Predictor, Profiler, TensorRef};

use crate::writer::Onnx;
use crate::{answer, assert_fails, assert_outputs, predictor};

fn build(model: &Onnx, device: Device) -> Predictor {
    predictor(model).unwrap().device(device).precision(Precision::F32).build().unwrap()
}

fn counting() -> Onnx {
    let model = Onnx::new(17).body("body", "i,on,sum", "real=Cast i to=1; next=Add sum real", "on,next,next");
    model.input("trips", I64, "1").graph("y,all=Loop trips _ 0.0 body=$body")
}

fn branches(device: Device) {
    let model = Onnx::new(17)
        .subgraph("longer", "z=Concat x x axis=0")
        .subgraph("checked", "z=Gather x at")
        .input("x", F32, "n")
        .input("at", I64, "1")
        .input("which", Bool, "1")
        .graph("y=If which then_branch=$longer else_branch=$checked");
    let built = build(&model, device);
    // The side that is not taken has no say, not even with an index out of range.
    assert_outputs(answer(&built, "x=[1.0,2.0] at=[7] which=bool(1)[1]"), "[1.0,2.0,1.0,2.0]");
    assert_outputs(answer(&built, "x=[1.0,2.0] at=[1] which=bool(1)[0]"), "[2.0]");
    assert_fails(answer(&built, "x=[1.0,2.0] at=[7] which=bool(1)[0]"), RunFailed, &["out of range"]);
}

fn loops(device: Device) {
    let built = build(&counting(), device);
    assert_outputs(answer(&built, "trips=[4]"), "6.0 [0.0,1.0,3.0,6.0]");
    assert_outputs(answer(&built, "trips=[1]"), "0.0 [0.0]");
    assert_outputs(answer(&built, "trips=[0]"), "0.0 f32(0)");

    let doubling = "more=Concat list list axis=0; total=ReduceSum more keepdims=0; again=Less total limit";
    let model = Onnx::new(17).body("body", "i,on,list", doubling, "again,more").input("limit", F32, "1");
    let built = build(&model.graph("y=Loop _ !bool()[1] [1.0] body=$body"), device);
    assert_outputs(answer(&built, "limit=[3.0]"), "[1.0,1.0,1.0,1.0]");

    let model = Onnx::new(17)
        .body("inner", "j,go,partial", "step=Mul i j; next=Add partial step", "go,next")
        .body("outer", "i,on,sum", "total=Loop i _ sum body=$inner", "on,total,total")
        .input("trips", I64, "1");
    let built = build(&model.graph("y,all=Loop trips _ [0] body=$outer"), device);
    assert_outputs(answer(&built, "trips=[4]"), "[11] i64(4,1)[0,0,2,11]");

    let model = Onnx::new(17).body("body", "i,on", "end=Unsqueeze i [0]; part=Slice [1.0,2.0] [0] end", "on,part");
    let built = build(&model.input("trips", I64, "1").graph("y=Loop trips _ body=$body"), device);
    assert_fails(answer(&built, "trips=[3]"), RunFailed, &["[0]", "[1]", "stacked"]);
}

fn scans(device: Device) {
    let model = Onnx::new(17)
        .body("body", "sum,a,b", "product=Mul a b; next=Add sum product", "next,next")
        .input("x", F32, "2,n");
    let scan =
        "y,all=Scan [0.0,0.0] x x body=$body num_scan_inputs=2 scan_input_axes=[1,-1] scan_input_directions=[0,1]
                scan_output_axes=[1] scan_output_directions=[1]";
    let model = model.graph(scan);
    let built = predictor(&model).unwrap().device(device).input("x", &[2, 3]).build().unwrap();
    assert_eq!(built.output_shape(1).unwrap(), [2, 3]);
    assert_outputs(answer(&built, "x=f32(2,3)[1,2,3,4,5,6]"), "[10.0,73.0] f32(2,3)[10,7,3,73,49,24]");
    assert_outputs(answer(&built, "x=f32(2,1)[2,3]"), "[4.0,9.0] f32(2,1)[4,9]");
}

fn sequences(device: Device) {
    let append = "next=Add i 1; end=Unsqueeze next [0]; part=Slice x [0] end; longer=SequenceInsert list part";
    let model = Onnx::new(17)
        .body("append", "i,on,list", append, "on,longer")
        .body("scale", "part,factor", "z=Mul part factor", "z")
        .input("trips", I64, "1")
        .input("x", F32, "n")
        .graph(
            "none=SequenceEmpty; some=Loop trips _ none body=$append; more=Loop 1 _ some body=$append;
             scaled=SequenceMap some 10.0 body=$scale; a=ConcatFromSequence scaled axis=0;
             b=ConcatFromSequence more axis=0; y=Concat a b axis=0",
        );
    let built = build(&model, device);
    assert_outputs(answer(&built, "trips=[2] x=[1.0,2.0,3.0]"), "[10.0,10.0,20.0,1.0,1.0,2.0,1.0]");
}

#[test]
fn the_data_decides_branches_and_loops_on_the_cpu() {
    for device in [Device::Reference, Device::Cpu] {
        for check in [branches, loops, scans, sequences] {
            check(device);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_data_decides_branches_and_loops_on_the_gpu() {
    for check in [branches, loops, scans, sequences] {
        check(Device::Cuda(0));
    }
}

#[test]
fn a_loop_that_does_not_end_can_be_cancelled() {
    let model = Onnx::new(17).body("body", "i,on,sum", "next=Add sum 1.0", "on,next").input("trips", I64, "1");
    let built = build(&model.graph("y=Loop trips _ 0.0 body=$body"), Device::Cpu);
    let endless = built.submit(&[TensorRef::new("trips", &[1], &[i64::MAX])], None).unwrap();
    assert!(!endless.wait_timeout(Duration::from_millis(20)).unwrap());
    endless.cancel();
    assert_fails(endless.wait(), Cancelled, &[]);
    assert_outputs(answer(&built, "trips=[3]"), "3.0");
}

#[test]
fn shapes_that_no_trip_changes_are_known_before_a_run() {
    let built = build(&counting(), Device::Cpu);
    assert_eq!(built.output_shape(0).unwrap(), [0; 0]);
    assert_fails(built.output_shape(1), NoRun, &["all"]);
}

#[test]
fn a_profile_sums_the_trips_of_a_loop() {
    let rows_for = |trips: &str| {
        let built = build(&counting(), Device::Cpu);
        let profiler = Profiler::new();
        built.set_profiler(Some(&profiler)).unwrap();
        answer(&built, trips).unwrap();
        assert!(profiler.rows().iter().all(|row| row.runs == 1));
        profiler.rows().len()
    };
    assert_eq!(rows_for("trips=[3]"), rows_for("trips=[300]"));
}

//! Shapes that change from run to run, and shapes that follow from the data.

use mxpred::DType::{Bool, F32, I64};
use mxpred::ErrorCode::{InvalidArgument, InvalidModel, NoRun, RunFailed};
use mxpred::runtime::{Device, Precision, TensorRef};

use crate::writer::Onnx;
use crate::{answer, assert_fails, assert_outputs, predictor};

fn new_shapes(device: Device) {
    let model = Onnx::new(17).weight("w", "f32(2,1)[1,10]").input("x", F32, "rows,2").graph("y=MatMul x w");
    let built = predictor(&model).unwrap().device(device).precision(Precision::F32).build().unwrap();
    assert_eq!(built.outputs()[0].shape, [0, 0]);
    // More shapes than there are plans, on both sides of the sizes at which a GPU's copies change their ways.
    for rows in (0..1100).chain([40_000, 3, 600_000, 70_000, 2, 1]) {
        let x: Vec<f32> = (0..2 * rows).map(|index| (index % 97) as f32).collect();
        let run = built.submit(&[TensorRef::new("x", &[rows, 2], &x)], None).unwrap();
        assert_eq!(run.output_shape(0).unwrap(), [rows, 1]);
        assert!(run.output::<f32>(0).unwrap().into_iter().eq(x.chunks(2).map(|row| row[0] + 10.0 * row[1])));
    }
}

fn shapes_from_data(device: Device) {
    let build = |model: Onnx| predictor(&model).unwrap().device(device).build().unwrap();
    let picking = "keep=Greater x 0.0; at=NonZero keep; rows=Transpose at; found=GatherND x rows; y=Mul found found";
    let built = build(Onnx::new(17).input("x", F32, "n,2").graph(picking));
    assert_outputs(answer(&built, "x=f32(2,2)[1,-2,3,4]"), "[1.0,9.0,16.0]");
    assert_outputs(answer(&built, "x=f32(2,2)[-1,-2,-3,5]"), "[25.0]");
    assert_outputs(answer(&built, "x=f32(1,2)[-1,-2]"), "f32(0)");

    let model = Onnx::new(17).input("x", F32, "n").input("ends", I64, "1").input("shape", I64, "2");
    let built = build(model.graph("a=Slice x [0] ends; b=Reshape a shape; y=Pad b [0,0,0,1]"));
    assert_outputs(answer(&built, "x=[1.0,2.0,3.0] ends=[2] shape=[2,1]"), "f32(2,2)[1,0,2,0]");
    assert_fails(answer(&built, "x=[1.0,2.0,3.0] ends=[3] shape=[2,1]"), RunFailed, &["Reshape 'b'"]);
    assert_outputs(answer(&built, "x=[1.0,2.0,3.0] ends=[3] shape=[1,-1]"), "f32(1,4)[1,2,3,0]");

    let built = build(Onnx::new(17).input("end", I64, "1").graph("last=Squeeze end; y=Range 1 last 2"));
    assert_outputs(answer(&built, "end=[6]"), "[1,3,5]");
    assert!(answer(&built, "end=[4000000000000000]").is_err());
    assert_outputs(answer(&built, "end=[2]"), "[1]");
}

#[test]
fn each_run_has_shapes_of_its_own_on_the_cpu() {
    new_shapes(Device::Cpu);
    shapes_from_data(Device::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn each_run_has_shapes_of_its_own_on_the_gpu() {
    new_shapes(Device::Cuda(0));
    shapes_from_data(Device::Cuda(0));
}

#[test]
fn inputs_are_held_to_the_file_at_once_and_to_each_other_in_a_run() {
    let built = predictor(&Onnx::new(17).input("a", F32, "n,1").input("b", F32, "n,1").graph("y=Add a b"));
    let built = built.unwrap().build().unwrap();
    let set = |name, shape: &[usize]| {
        built.set_input_tensor(TensorRef::new(name, shape, &vec![1f32; shape.iter().product()]))
    };
    assert_fails(built.set_input("a", &[1f32]), InvalidArgument, &["\"a\"", "no shape"]);
    assert_fails(set("a", &[2, 2]), InvalidArgument, &["\"a\"", "[?, 1]", "[2, 2]"]);
    set("a", &[2, 1]).unwrap();
    assert_fails(built.forward(), InvalidArgument, &["'b'"]);
    assert_fails(built.output_shape(0), NoRun, &["\"y\""]);
    set("b", &[3, 1]).unwrap();
    assert_fails(built.forward().unwrap().wait(), InvalidModel, &["[2, 1]", "[3, 1]"]);
    assert_outputs(answer(&built, "b=f32(2,1)[1,2]"), "f32(2,1)[2,3]");
    assert_eq!(built.input_port("b").unwrap().shape, [3, 1]);
}

#[test]
fn a_chained_input_with_open_axes_follows_its_source() {
    let model = Onnx::new(17).input("past", F32, "n").input("x", F32, "1").graph("y=Concat past x axis=0");
    let built = predictor(&model).unwrap().input("past", &[0]).build().unwrap();
    for x in 0..20 {
        built.set_input("x", &[x as f32]).unwrap();
        built.forward().unwrap();
        built.set_input_from_output("past", &built, 0).unwrap();
    }
    assert!(built.current_run().unwrap().output::<f32>(0).unwrap().into_iter().eq((0..20).map(|x| x as f32)));
    built.set_input_from_output("x", &built, 0).unwrap_err();
}

#[test]
fn selected_boxes_keep_their_padding_only_as_a_plain_output() {
    let suppress = "i=NonMaxSuppression !f32(1,3,4)[0,0,1,1,0,0,1,1,5,5,6,6] scores [3] [0.5]";
    let model = || Onnx::new(17).input("scores", F32, "1,1,3");
    let scores = "scores=f32(1,1,3)[0.5,0.9,0.7]";
    let plain = predictor(&model().graph(&format!("{suppress}; y=Identity i"))).unwrap();
    assert_outputs(answer(&plain.clone().build().unwrap(), scores), "i64(3,3)[0,0,1,0,0,2,-1,-1,-1]");
    assert_outputs(answer(&plain.true_box_count().build().unwrap(), scores), "i64(2,3)[0,0,1,0,0,2]");

    let inside = model().subgraph("boxes", suppress).input("which", Bool, "1");
    let inside = inside.graph("kept=If !bool()[1] then_branch=$boxes else_branch=$boxes; y=Gather kept 2 axis=1");
    assert_outputs(answer(&predictor(&inside).unwrap().build().unwrap(), scores), "[1,2]");
}

/// Requests so large that a GPU has each uploaded before they are joined.
fn large_requests_merge(device: Device) {
    const WIDTH: usize = 70_000;
    let model = Onnx::new(17).input("x", F32, &format!("n,{WIDTH}")).graph("y=Neg x");
    let built = predictor(&model).unwrap().device(device).max_batch(20).max_delay(std::time::Duration::from_secs(60));
    let built = built.build().unwrap();
    for sizes in [[1, 16, 3], [2, 1, 1]] {
        let inputs = sizes.map(|rows| Vec::from_iter((0..rows * WIDTH).map(|at| (at + rows * sizes[1]) as f32)));
        let submit = |x: &Vec<f32>| built.submit(&[TensorRef::new("x", &[x.len() / WIDTH, WIDTH], x)], None).unwrap();
        let runs = inputs.each_ref().map(submit);
        built.flush().unwrap();
        for (run, x) in runs.iter().zip(&inputs) {
            assert!(run.output::<f32>(0).unwrap().iter().copied().eq(x.iter().map(|x| -x)));
        }
    }
    assert_eq!(built.statistics().batches, 2);
}

#[test]
fn large_requests_merge_on_the_cpu() {
    large_requests_merge(Device::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_merges_large_requests() {
    large_requests_merge(Device::Cuda(0));
}

//! What is valid ONNX and is not run, and what is past a limit.

use mxpred::DType::F32;
use mxpred::ErrorCode::{LimitExceeded, Unsupported};
use mxpred::import::limits;
use mxpred::runtime::Model;

use crate::writer::{Onnx, message, tensor_header};
use crate::{assert_fails, assert_outputs, outputs};

#[test]
fn one_message_lists_everything_that_is_refused() {
    let model = Onnx::new(18)
        .subgraph("branch", "z=com.vendor.Inner found")
        .body("body", "i,on,x", "z=Relu x past=1", "on,z")
        .function("Odd", "x", "", "y=com.vendor.Odd x")
        .field(5, tensor_header("half", 14, &[1]).bytes(9, [0; 8]))
        .graph(
            "found=NonZero f32(3); c=Loop i64() _ found body=$body; d=Reshape f32(4) i64(2);
             e=If bool()[1] then_branch=$branch else_branch=$branch; g=local.Odd d; h=com.vendor.Fused g;
             i=Relu f32(1) future=1; j=Pad f32(1) [1,1] mode='mirror'; k=Cast f32(1) to=8; y=Sum c e h i j k half",
        );
    let phrases = [
        "com.vendor.Inner at 'z' and 1 more (no such operator is built in)",
        "Relu at 'z' (attribute 'past' is not known)",
        "com.vendor.Odd",
        "com.vendor.Fused",
        "attribute 'future' is not known",
        "attribute 'mode' is 'mirror'",
        "(string)",
        "'half' (element type 14 (complex))",
    ];
    assert!(!assert_fails(outputs(&model), Unsupported, &phrases).message().contains("Sum"));
}

#[test]
fn what_has_no_certain_answer_is_refused() {
    for (opset, nodes, phrase) in [
        (30, "y=Relu f32(1)", "opset 30"),
        (6, "y=PRelu f32(1,2,2) !f32(2)", "too old"),
        (6, "y=Add f32(2,2) f32(2) broadcast=1 axis=0", "'broadcast'"),
        (13, "y=Dropout f32(1) 0.5 !bool()[1]", "training"),
        (9, "y,mean=BatchNormalization f32(1,1) [1.0] [1.0] [1.0] [1.0]", "training"),
        (
            19,
            "y=AveragePool f32(1,1,6) kernel_shape=[2] strides=[2] dilations=[2] ceil_mode=1 count_include_pad=1",
            "divisor",
        ),
        (13, "y=SequenceConstruct f32(1)", "not a tensor"),
    ] {
        assert_fails(outputs(&Onnx::new(opset).graph(nodes)), Unsupported, &[phrase]);
    }
}

fn on_a_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(256 << 10).spawn(test).unwrap().join().unwrap();
}

#[test]
fn a_long_chain_needs_little_stack() {
    // Last first, so that ordering the nodes has to follow the whole chain.
    let links: String = (0..100_000).rev().map(|index| format!("v{}=Add v{index} one; ", index + 1)).collect();
    let model = Onnx::new(13).weight("one", "1.0").graph(&format!("{links} v0=Neg f32(1)[5]; y=Neg v100000"));
    on_a_small_stack(move || assert_outputs(outputs(&model), "[-99995.0]"));
}

fn nested_branches(depth: usize) -> Onnx {
    let mut model = Onnx::new(13).subgraph("other", "z=Abs x").subgraph("inner", "z=Neg x");
    for _ in 1..depth {
        model = model.subgraph("inner", "z=If yes then_branch=$inner else_branch=$other");
    }
    model.weight("yes", "bool()[1]").graph("x=Identity f32(1)[3]; y=If yes then_branch=$inner else_branch=$other")
}

#[test]
fn nesting_is_limited() {
    on_a_small_stack(|| {
        assert_outputs(outputs(&nested_branches(limits::ONNX_NESTING - 1)), "[-3.0]");
        assert_fails(outputs(&nested_branches(limits::ONNX_NESTING)), LimitExceeded, &["subgraphs"]);
        let endless = Onnx::new(18).function("F", "x", "", "y=local.F x").graph("y=local.F f32(1)");
        assert_fails(outputs(&endless), LimitExceeded, &["nest"]);
    });
}

#[test]
fn functions_cannot_multiply_past_the_limit_on_nodes() {
    let quadrupling = |model: Onnx, level: usize| {
        let calls = format!("a=local.F{level} x; b=local.F{level} a; c=local.F{level} b; y=local.F{level} c");
        model.function(&format!("F{}", level + 1), "x", "", &calls)
    };
    let model = (0..14).fold(Onnx::new(18).function("F0", "x", "", "y=Identity x"), quadrupling);
    assert_fails(outputs(&model.graph("y=local.F14 f32(1)")), LimitExceeded, &["nodes"]);
}

#[test]
fn sequences_cannot_multiply_past_the_limit_on_nodes() {
    let copies: String = (0..100).map(|index| format!("s{}=SequenceErase s{index}; ", index + 1)).collect();
    let model = Onnx::new(13).graph(&format!("s0=SplitToSequence f32(16000); {copies} y=SequenceAt s100 0"));
    assert_fails(outputs(&model), LimitExceeded, &["sequences"]);
}

#[test]
fn a_small_file_cannot_decode_into_much_memory() {
    let empty = |tag, count| message().bytes(tag, []).0.repeat(count);
    let nodes = message().bytes(7, empty(1, limits::SOURCE_NODES + 1));
    assert_fails(Model::from_bytes(None, &nodes.0), LimitExceeded, &["nodes"]);
    let attributes = message().bytes(7, message().bytes(1, empty(5, limits::ONNX_MESSAGES)));
    assert_fails(Model::from_bytes(None, &attributes.0), LimitExceeded, &["attributes"]);
    let sizes = Onnx::new(13).field(5, message().bytes(1, vec![1; limits::ONNX_FIELDS])).input("x", F32, "1");
    assert_fails(Model::from_bytes(None, &sizes.bytes()), LimitExceeded, &["fields"]);
}

//! What is wrong with a quantised file, and what a user sees of one that is right.

use mxpred::ErrorCode::{InvalidModel, RunFailed};

use crate::writer::Onnx;
use crate::{assert_fails, outputs, predictor};

#[test]
fn bad_scales_and_blocks_are_named() {
    let product = "y=com.microsoft.MatMulNBits f32(1,32)";
    for (nodes, phrase) in [
        ("y=QuantizeLinear f32(2) 0.0", "must be positive and finite, but holds 0"),
        ("y=DequantizeLinear u8(2) [0.5,-0.25] axis=0", "but holds -0.25"),
        ("y=DequantizeLinear u8(2) !f32()[inf]", "but holds inf"),
        ("y=QLinearMatMul u8(1,2) 0.5 !u8()[0] !u8(2,2) !f32(2)[1,nan] !u8()[0] 0.5 !u8()[0]", "(input 4)"),
        ("y=DequantizeLinear u8(2,3) [0.5,0.5]", "do not fit axis 1"),
        ("y=DequantizeLinear u8(2) 0.5 !i8()[0]", "of int8, but the codes are of uint8"),
        ("y=DequantizeLinear u8(2,8) !f32(2,3) block_size=4", "need scales and zero points of shape [2, 2]"),
        (&format!("{product} !u8(2,2,8) !f32(2,2) K=32 N=2 block_size=24"), "'block_size' is 24"),
        (&format!("{product} !u8(2,2,7) !f32(2,2) K=32 N=2 block_size=16"), "weights of shape [2, 2, 8]"),
        (&format!("{product} !u8(2,2,8) !f32(2,1) K=32 N=2 block_size=16"), "scales of shape [2, 2, 1]"),
        (&format!("{product} !u8(2,1,16) !f32(2)[-1,nan] K=32 N=2 block_size=32"), "must be finite"),
        ("y=com.microsoft.GatherBlockQuantized !u8(3,16) i64(1)[0] !f32(3,1) block_size=16", "shape [3, 2]"),
    ] {
        assert_fails(outputs(&Onnx::new(21).graph(nodes)), InvalidModel, &["'y'", phrase]);
    }
}

#[test]
fn a_bad_scale_that_is_an_input_fails_its_run() {
    assert_fails(outputs(&Onnx::new(21).graph("y=QuantizeLinear f32(2) f32()[0]")), RunFailed, &["'y'", "positive"]);
}

#[test]
fn steps_name_their_arithmetic() {
    let nbits = "y=com.microsoft.MatMulNBits f32(2,32) !u8(2,2,8) !f32(2,2) K=32 N=2 block_size=16";
    let dynamic = "q,s,z=DynamicQuantizeLinear f32(2,8); i=MatMulInteger q !i8(8,3) z; f=Cast i to=1;
                   m=Mul s [0.5,0.25,2.0]; p=Mul f m; y=Add p !f32(3)";
    for (nodes, kernel) in [
        (nbits, "product f32, int4 weights"),
        (&format!("{nbits} accuracy_level=4"), "product int8"),
        ("w=DequantizeLinear !i4(32,3) !f32(2,3) axis=0 block_size=16; y=MatMul f32(2,32) w", "product f32, int4"),
        (dynamic, "conv int8"),
    ] {
        let predictor = predictor(&Onnx::new(21).graph(nodes)).unwrap().build().unwrap();
        let steps = predictor.steps().unwrap();
        assert!(steps[steps.len() - 1].kernel.starts_with(kernel), "{nodes}: {steps:?}");
    }
}

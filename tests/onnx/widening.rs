//! The element types that are held in wider ones. cases.txt has their arithmetic.

use mxpred::ErrorCode::{RunFailed, Unsupported};

use crate::writer::{Onnx, tensor_header};
use crate::{assert_fails, assert_outputs, outputs};

#[test]
fn weights_keep_their_values_from_raw_bytes_and_from_lists() {
    for (type_number, tag, size, bits, expected) in [
        (16, 5, 2, 0xc020_i64, "[-2.5]"),
        (5, 5, 2, -3, "i32(1)[-3]"),
        (4, 5, 2, 0xfffe, "i32(1)[65534]"),
        (12, 11, 4, 0xffff_fffe, "[4294967294]"),
        (13, 11, 8, 1 << 40, "[1099511627776]"),
    ] {
        let header = tensor_header("w", type_number, &[1]);
        for weight in [header.clone().bytes(9, &bits.to_le_bytes()[..size]), header.int(tag, bits)] {
            assert_outputs(outputs(&Onnx::new(13).field(5, weight).graph("y=Identity w")), expected);
        }
    }
}

#[test]
fn a_weight_brings_its_type_into_a_branch() {
    let model = Onnx::new(14)
        .field(5, tensor_header("w", 4, &[]).int(5, 40_000))
        .subgraph("branch", "sum=Add w w; z=Cast sum to=6")
        .graph("y=If !bool()[1] then_branch=$branch else_branch=$branch");
    assert_outputs(outputs(&model), "i32()[14464]");
}

#[test]
fn what_a_wider_type_cannot_hold_is_an_error() {
    let huge = Onnx::new(13).field(5, tensor_header("w", 13, &[]).int(11, -1)).graph("y=Cast w to=1");
    assert_fails(outputs(&huge), Unsupported, &["uint64 of 2^63"]);
    for nodes in ["a=Cast i64(1)[-1] to=13", "a=Cast f32(1)[1e19] to=13", "b=Cast i64(1)[1] to=13; a=BitwiseNot b"] {
        let model = Onnx::new(18).graph(&format!("{nodes}; y=Cast a to=1"));
        assert_fails(outputs(&model), RunFailed, &["uint64 of 2^63"]);
    }
    let into = Onnx::new(18).function("F", "x", "", "y=Add x x").graph("a=Cast i64(1) to=4; y=local.F a");
    assert_fails(outputs(&into), Unsupported, &["local.F on uint16"]);
    let out_of = Onnx::new(18).function("F", "x", "", "y=Cast x to=4").graph("a=local.F i64(1); y=Add a a");
    assert_fails(outputs(&out_of), Unsupported, &["output of uint16"]);
}

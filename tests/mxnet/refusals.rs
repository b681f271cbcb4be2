//! What is refused, and that each message names the cause.

use mxpred::ErrorCode::{InvalidArgument, InvalidModel, LimitExceeded, RunFailed, Unsupported};
use mxpred::graph::{DType, Tensor};
use mxpred::import::limits;
use mxpred::import::{self, Request, read_arrays};
use serde_json::json;

use crate::support::*;

const DENSE: &str = "fc = FullyConnected(data, fc_weight, fc_bias) num_hidden=3";

fn data() -> [(&'static str, Tensor); 1] {
    [("data", counting(DType::F32, &[1, 2]))]
}

fn dense_weights(keys: [&str; 2], shape: [usize; 2]) -> Vec<u8> {
    params(&[(keys[0], counting(DType::F32, &shape)), (keys[1], counting(DType::F32, &[3]))])
}

#[test]
fn float_weights_are_not_cut_down_to_integer_data() {
    let weights = dense_weights(["fc_weight", "fc_bias"], [3, 2]);
    let pixels = [("data", counting(DType::U8, &[1, 2]))];
    assert_refused(lower(&symbol(DENSE, &[]), &weights, &pixels), InvalidModel, &["\"fc\"", "uint8", "float32"]);
}

#[test]
fn mix_ups_are_named() {
    let text = symbol(DENSE, &[]).to_string();
    let weights = dense_weights(["fc_weight", "fc_bias"], [3, 2]);
    let foreign: [(&[u8], &str); 6] = [
        (b"models/resnet-symbol.json", "file path"),
        (b"C:\\models\\net-0000.params", "file path"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"PK\x03\x04\x14\0", "zip"),
        (b"\xff\xfe{\0", "UTF-16"),
    ];
    for (bytes, word) in foreign {
        assert_refused(import::load(Some(bytes), &weights), InvalidModel, &["symbol", word]);
        assert_refused(import::load(Some(text.as_bytes()), bytes), InvalidModel, &["weights", word]);
    }
    // Through the C interface a .params file ends at its first NUL.
    assert_refused(import::load(Some(&weights[..2]), text.as_bytes()), InvalidModel, &["swapped"]);
    assert_refused(import::load(Some(text.as_bytes()), text.as_bytes()), InvalidModel, &["swapped"]);
    assert_refused(import::load(Some(b""), &weights), InvalidModel, &["empty"]);
    assert_refused(import::load(Some(br#"{"architectures": []}"#), &weights), InvalidModel, &["not an MXNet symbol"]);
}

#[test]
fn missing_and_misshapen_weights_are_named() {
    let lowered = |weights: &[u8]| lower(&symbol(DENSE, &[]), weights, &data());
    assert_refused(
        lowered(&dense_weights(["0.weight", "0.bias"], [3, 2])),
        InvalidModel,
        &["fc_weight", "save_parameters"],
    );
    assert_refused(lowered(&dense_weights(["a", "b"], [3, 2])), InvalidModel, &["fc_weight", "another model"]);
    assert_refused(
        lowered(&dense_weights(["fc_weight", "b"], [3, 2])),
        InvalidModel,
        &["missing weights: \"fc_bias\""],
    );
    assert_refused(lowered(&[]), InvalidModel, &["fc_weight", "empty"]);
    let transposed = dense_weights(["fc_weight", "fc_bias"], [2, 3]);
    assert_refused(lowered(&transposed), InvalidModel, &["\"fc\"", "fc_weight", "[3, 2]", "[2, 3]"]);

    let scaled = symbol("scale = null() __shape__=(1,2) __lr_mult__=1.0\n y = broadcast_mul(data, scale)", &[]);
    assert_refused(lower(&scaled, &[], &data()), InvalidModel, &["missing weights: \"scale\""]);
}

#[test]
fn every_unsupported_operator_is_in_one_message() {
    let lines = "a = relu(data)\n b = Custom(a) op_type=nms\n c = _odd(b)\n d = _sg_mkldnn_selfatt_qk(c)\n e = _odd(d)";
    let model = import::load(Some(symbol(lines, &[]).to_string().as_bytes()), &[]).unwrap();
    assert_refused(model.lower(&request(&data())), Unsupported, &[": Custom (nms), _odd, _sg_mkldnn_selfatt_qk"]);
    assert_eq!(model.summary().unsupported.len(), 3);
    assert_eq!(model.summary().operators["_odd"], 2);
    let before_them = Request { outputs: vec!["a".into()], ..request(&data()) };
    assert_eq!(model.lower(&before_them).unwrap().outputs[0].port.name, "a_output");
}

#[test]
fn attributes_are_never_guessed() {
    let cases = [
        ("Activation(data) act_type=swish", Unsupported, "act_type = \"swish\""),
        ("Dropout(data) mode=always", Unsupported, "mode = \"always\""),
        ("softmax(data) sharpness=2", Unsupported, "sharpness"),
        ("Activation(data)", InvalidModel, "act_type is missing"),
        ("sum(data) keepdims=maybe", InvalidModel, "keepdims = \"maybe\""),
        ("sum(data) axis=(1", InvalidModel, "axis = \"(1\""),
        ("sum(data) axis=2", InvalidModel, "axis 2 is out of range"),
        ("_mul_scalar(data) scalar=1,5", InvalidModel, "scalar = \"1,5\""),
        ("Cast(data) dtype=bfloat16", InvalidModel, "dtype = \"bfloat16\""),
        ("Reshape(data) shape=(3,-1)", InvalidModel, "shape = \"(3,-1)\""),
    ];
    for (layer, code, words) in cases {
        assert_refused(lower(&symbol(&format!("odd = {layer}"), &[]), &[], &data()), code, &["\"odd\"", words]);
    }
}

#[test]
fn a_wrong_input_name_is_explained() {
    let weights = dense_weights(["fc_weight", "fc_bias"], [3, 2]);
    let misnamed = [("image", counting(DType::F32, &[1, 2]))];
    assert_refused(
        lower(&symbol(DENSE, &[]), &weights, &misnamed),
        InvalidArgument,
        &["for \"data\"", "named \"image\""],
    );
}

#[test]
fn broken_references_are_errors() {
    let with = |inputs, heads| json!({"nodes": [{"op": "null", "name": "data"}, {"op": "abs", "name": "y", "inputs": inputs}], "heads": heads});
    assert_refused(lower(&with(json!([[1, 0]]), json!([[1, 0]])), &[], &data()), InvalidModel, &["\"y\"", "node 1"]);
    assert_refused(lower(&with(json!([[0, 3]]), json!([[1, 0]])), &[], &data()), InvalidModel, &["no output 3"]);
    assert_refused(lower(&with(json!([]), json!([[1, 0]])), &[], &data()), InvalidModel, &["0 inputs"]);
    assert_refused(lower(&with(json!([[0, 0]]), json!([[2, 0]])), &[], &data()), InvalidModel, &["heads"]);
    assert_refused(lower(&with(json!([[0, 0]]), json!([])), &[], &data()), InvalidModel, &["no outputs"]);
    assert_refused(lower(&format!("{{\"attrs\": {}", "[".repeat(100_000)), &[], &data()), LimitExceeded, &["nests"]);
}

#[test]
fn a_symbol_is_measured_before_it_is_parsed() {
    let of = |item: &str, count: usize| lower(&format!("{{\"nodes\": [{}]}}", item.repeat(count)), &[], &data());
    assert_refused(of("{},", limits::SOURCE_NODES + 1), LimitExceeded, &["1000001 nodes"]);
    assert_refused(of("[],", limits::SYMBOL_LISTS), LimitExceeded, &["lists"]);
}

#[test]
fn a_file_cut_anywhere_is_an_error() {
    let text = symbol(DENSE, &[]).to_string();
    let weights = dense_weights(["fc_weight", "fc_bias"], [3, 2]);
    for len in 1..weights.len() {
        assert_refused(read_arrays(&weights[..len]), InvalidModel, &["cut short"]);
    }
    (1..text.len())
        .for_each(|len| assert_refused(lower(&&text[..len], &weights, &data()), InvalidModel, &["cut short"]));
}

#[test]
fn an_index_out_of_range_fails_the_run_where_mxnet_raises() {
    let table = params(&[("table", counting(DType::F32, &[3]))]);
    for (layer, lowest) in [("take(table, data) mode=raise", 0.0), ("gather_nd(table, data)", -3.0)] {
        let look_up =
            |index| predict(&symbol(&format!("y = {layer}"), &[]), &table, &[("data", floats(&[1, 1], &[index]))]);
        assert_eq!((look_up(lowest).unwrap(), look_up(2.0).unwrap()), (vec![1.0], vec![3.0]));
        [lowest - 1.0, 3.0]
            .into_iter()
            .for_each(|index| assert_refused(look_up(index), RunFailed, &["\"y\"", "size 3"]));
    }
}

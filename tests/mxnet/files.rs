//! Every spelling of a symbol, and every layout of weights.

use mxpred::ErrorCode::InvalidModel;
use mxpred::graph::{DType, Tensor};
use mxpred::import::{self, read_arrays, symbol_len};
use serde_json::json;

use crate::support::*;

const SCALED: &str = "y = broadcast_mul(data, w)";

fn data() -> [(&'static str, Tensor); 1] {
    [("data", floats(&[1, 2], &[1.0, 10.0]))]
}

pub fn safetensors(key: &str, dtype: &str, shape: &[usize], bytes: &[u8]) -> Vec<u8> {
    let header = json!({key: {"dtype": dtype, "shape": shape, "data_offsets": [0, bytes.len()]}}).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), bytes].concat()
}

/// A float32 array in the V2 layout; with one list of indices it is row-sparse, and with two it is CSR.
pub fn sparse(shape: &[usize], values: &Tensor, lists: &[&[i64]]) -> Vec<u8> {
    let mut parts = vec![words(&[0xF993_FAC9, lists.len() as u32]), shape_bytes(values.shape()), shape_bytes(shape)];
    parts.push(words(&[1, 0, 0]));
    parts.extend(lists.iter().map(|list| [words(&[6]), shape_bytes(&[list.len()])].concat()));
    parts.push(values.bytes().to_vec());
    parts.extend(lists.iter().map(|list| list.iter().flat_map(|index| index.to_le_bytes()).collect()));
    list_bytes(&[parts.concat()], &["w"])
}

#[test]
fn params_hold_every_type_in_every_layout() {
    for (version, dtype) in (0..4).flat_map(|version| DType::ALL.map(|dtype| (version, dtype))) {
        // The odd length of the first array misaligns the second.
        let tensors = [counting(DType::U8, &[3]), counting(dtype, &[2, 3])];
        let file = list_bytes(&tensors.each_ref().map(|tensor| array_bytes(tensor, version)), &["aux:a", "b"]);
        let arrays = read_arrays(&file).unwrap();
        assert_eq!([&*arrays[0].0, &*arrays[1].0], ["aux:a", "b"]);
        let read = &arrays[1].1;
        assert_eq!((read.dtype(), read.shape(), read.bytes()), (dtype, &[2, 3][..], tensors[1].bytes()));
    }
}

#[test]
fn no_axes_mean_an_absent_array_before_v3_and_a_scalar_since() {
    let absent = words(&[0xF993_FAC9, 0, 0]);
    let arrays = read_arrays(&list_bytes(&[absent, array_bytes(&floats(&[], &[7.0]), 3)], &[])).unwrap();
    assert_eq!((&*arrays[0].0, arrays[0].1.len()), ("", 0));
    assert_eq!((arrays[1].1.shape(), arrays[1].1.elements::<f32>()), (&[][..], &[7.0][..]));
}

#[test]
fn sparse_arrays_are_made_dense() {
    let dense = |file: Vec<u8>| read_arrays(&file).map(|arrays| arrays[0].1.elements::<f32>().to_vec());
    let rows = counting(DType::F32, &[2, 2]);
    let values = counting(DType::F32, &[3]);
    assert_eq!(dense(sparse(&[3, 2], &rows, &[&[0, 2]])).unwrap(), [1.0, 2.0, 0.0, 0.0, 3.0, 4.0]);
    assert_eq!(dense(sparse(&[3, 2], &values, &[&[0, 1, 1, 3], &[1, 0, 1]])).unwrap(), [0.0, 1.0, 0.0, 0.0, 2.0, 3.0]);
    assert_eq!(dense(sparse(&[1, 2], &floats(&[0, 2], &[]), &[&[]])).unwrap(), [0.0, 0.0]);
    assert_refused(dense(sparse(&[3, 2], &rows, &[&[0, 3]])), InvalidModel, &["\"w\"", "index 3"]);
    assert_refused(dense(sparse(&[3, 2], &values, &[&[0, 1, 1, 2], &[1, 0, 1]])), InvalidModel, &["last row"]);
}

#[test]
fn weights_load_with_any_prefix_and_from_safetensors() {
    let w = floats(&[2], &[2.0, 3.0]);
    let files = [
        params(&[("w", w.clone())]),
        params(&[("arg:unused", counting(DType::I8, &[1])), ("arg:w", w.clone())]),
        params(&[("aux:w", w.cast(DType::F16).unwrap())]),
        safetensors("w", "F32", &[2], w.bytes()),
        safetensors("arg:w", "BF16", &[2], &[0x00, 0x40, 0x40, 0x40]),
        safetensors("w", "I16", &[2], &[2, 0, 3, 0]),
    ];
    for file in files.iter() {
        assert_eq!(predict(&symbol(SCALED, &[]), file, &data()).unwrap(), [2.0, 30.0]);
    }
}

#[test]
fn an_array_of_an_unknown_type_matters_only_if_the_symbol_names_it() {
    let file = |key: &str, other: &str| {
        let header = json!({
            key: {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
            other: {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [8, 10]},
        });
        let header = header.to_string();
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), floats(&[2], &[2.0, 3.0]).bytes(), &[0, 0]].concat()
    };
    assert_eq!(predict(&symbol(SCALED, &[]), &file("w", "unused"), &data()).unwrap(), [2.0, 30.0]);
    let refusal = predict(&symbol(SCALED, &[]), &file("unused", "arg:w"), &data()).unwrap_err();
    assert!(refusal.message().contains("F8_E4M3"), "{refusal}");
}

#[test]
fn files_load_by_path() {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
    let symbol_path = folder.join("scaled-symbol.json");
    let weights_path = folder.join("scaled-0000.params");
    std::fs::write(&symbol_path, symbol(SCALED, &[]).to_string()).unwrap();
    std::fs::write(&weights_path, params(&[("arg:w", floats(&[2], &[2.0, 3.0]))])).unwrap();
    let model = import::load_files(Some(&symbol_path), &weights_path).unwrap();
    assert_eq!(model.weight("w").unwrap().elements::<f32>(), [2.0, 3.0]);
    assert_refused(import::load_files(Some(&weights_path), &symbol_path), InvalidModel, &["swapped"]);
    assert_refused(import::load_files(Some(&symbol_path), &folder.join("absent")), mxpred::ErrorCode::Io, &["absent"]);
}

#[test]
fn text_around_the_json_is_ignored() {
    let text = serde_json::to_string_pretty(&symbol("y = negative(data)", &[])).unwrap();
    for text in [format!("\u{feff}{text}"), format!("\r\n {}\r\n", text.replace('\n', "\r\n")), format!("{text}}}junk")]
    {
        assert_eq!(predict(&text, &[], &data()).unwrap(), [-1.0, -10.0]);
    }
}

#[test]
fn nothing_is_pulled_after_the_closing_brace_or_a_nul() {
    for text in [r#" {"a": "}\"}", "b": [{}]}"#, "\u{feff}{}", "{\"cut\0", "model.json\0"] {
        let mut bytes = text.bytes();
        assert_eq!(symbol_len(|| bytes.next().expect("read past the end")), text.trim_end_matches('\0').len());
    }
    assert!(symbol_len(|| b'x') < 1000);
}

#[test]
fn attributes_are_read_under_every_key_and_in_every_spelling() {
    let spellings = [
        json!({"attrs": {"axis": "(0L, 1L)", "keepdims": "True"}}),
        json!({"attr": {"axis": "[0,1]", "keepdims": "true", "data_lr_mult": "0.1", "__anything__": "<object>"}}),
        json!({"param": {"axis": "()", "keepdims": "1"}, "attr": {"ctx_group": "stage1"}, "backward_source_id": -1}),
        json!({"attrs": {"axis": "None", "keepdims": " TRUE "}}),
        json!({"attrs": {"axis": "1", "keepdims": "1", "exclude": "False"}}),
        json!({"attrs": {"axis": [-1], "keepdims": true, "exclude": null}}),
    ];
    for mut node in spellings {
        node.as_object_mut().unwrap().extend([("op".into(), json!("sum")), ("name".into(), json!("data"))]);
        node["inputs"] = json!([[0, 0]]);
        let text =
            json!({"heads": [[1, 0]], "nodes": [{"name": "data", "op": "null", "attrs": {"axis": "junk"}}, node]});
        assert_eq!(lower(&text, &[], &data()).unwrap().outputs[0].port.shape, [1, 1]);
        assert_eq!(predict(&text, &[], &data()).unwrap(), [11.0]);
    }
}

#[test]
fn old_symbols_keep_their_meaning() {
    let old = |lines: &str| json!({"nodes": symbol(lines, &[])["nodes"], "heads": symbol(lines, &[])["heads"]});
    // The scale is fixed by default, and so need not be stored.
    let pair = |first, second| floats(&[2], &[first, second]);
    let weights = [("b", pair(0.0, 1.0)), ("bn_moving_mean", pair(1.0, 2.0)), ("bn_moving_var", pair(1.0, 4.0))];
    assert_eq!(predict(&old("bn = BatchNorm(data, g, b) eps=0"), &params(&weights), &data()).unwrap(), [0.0, 5.0]);

    let position = "y = argmax(data) axis=-1";
    let square = [("data", counting(DType::F32, &[2, 2]))];
    assert_eq!(predict(&old(position), &[], &square).unwrap(), [3.0]);
    assert_eq!(predict(&symbol(position, &[]), &[], &square).unwrap(), [1.0, 1.0]);
}

#[test]
fn variables_of_one_name_are_one_input() {
    let text = symbol("y = negative(data)\n data = null()\n y = elemwise_mul(y, data)", &[]);
    assert_eq!(predict(&text, &[], &data()).unwrap(), [-1.0, -100.0]);
}

//! The Rust API on real back ends.

mod cached_weights;
mod predictors;
mod profiles;

use mxpred::runtime::{Builder, Model};
use serde_json::json;

/// `data` times the weight `scale`, in a layer of the given name, plus the input `shift`.
fn affine(layer: &str) -> Builder {
    let variable = |name| json!({"op": "null", "name": name, "inputs": []});
    let operator = |op, name, a, b| json!({"op": op, "name": name, "inputs": [[a, 0, 0], [b, 0, 0]]});
    let nodes = [
        variable("data"),
        variable("scale"),
        variable("shift"),
        operator("broadcast_mul", layer, 0, 1),
        operator("broadcast_add", "sum", 3, 2),
    ];
    let symbol = json!({"nodes": nodes, "arg_nodes": [0, 1, 2], "heads": [[4, 0, 0]]}).to_string();
    let scale =
        safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![2], bytemuck::cast_slice(&[2f32, 3.0]));
    let weights = safetensors::serialize([("scale", scale.unwrap())], None).unwrap();
    let model = Model::from_bytes(Some(symbol.as_bytes()), &weights).unwrap();
    model.predictor().input("data", &[1, 2]).input("shift", &[1])
}

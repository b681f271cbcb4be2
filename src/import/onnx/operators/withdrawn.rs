//! Experimental operators that the standard dropped in opset 10. Models converted from Core ML still have them.

use super::Lowering::One;
use super::Table;
use crate::Result;
use crate::graph::{Tensor, Value};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[
    ("Affine", One(|call| call.input(0)?.mul(call.attribute_or("alpha", 1.0)?)?.add(call.attribute_or("beta", 0.0)?))),
    ("Crop", One(crop)),
    ("ImageScaler", One(image_scaler)),
    ("ParametricSoftplus", One(|call| stretched(call, Value::softplus))),
    ("Scale", One(|call| call.input(0)?.mul(call.attribute_or("scale", 1.0)?))),
    ("ScaledTanh", One(|call| stretched(call, Value::tanh))),
];

/// `alpha * function(beta * x)`
fn stretched(call: &Call, function: fn(&Value) -> Result<Value>) -> Result<Value> {
    function(&call.input(0)?.mul(call.required::<f64>("beta")?)?)?.mul(call.required::<f64>("alpha")?)
}

fn image_scaler(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let scaled = x.mul(call.attribute_or("scale", 1.0)?)?;
    let bias: &[f32] = call.attribute_or("bias", &[][..])?;
    if bias.is_empty() {
        return Ok(scaled);
    }
    ensure!(bias.len() == x.size(1)?, InvalidModel, "the bias {bias:?} does not fit the channels of {x:?}");
    let bias = call.builder.constant(Tensor::from_slice(&[bias.len()], bias)?)?;
    scaled.add(bias.convert(x.dtype())?.along(1, x.rank())?)
}

fn crop(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let [_, _, height, width] = x.dims()?;
    let border: Vec<usize> = call.required("border")?;
    let stated: Vec<usize> = call.attribute_or("scale", Vec::new())?;
    let misfit = || error!(InvalidModel, "border {border:?} and scale {stated:?} do not fit {x:?}");
    let [left, top, right, bottom] = border[..] else { return Err(misfit()) };
    let [rows, columns] = match stated[..] {
        [] => [height.checked_sub(top.saturating_add(bottom)), width.checked_sub(left.saturating_add(right))],
        [rows, columns] => [Some(rows), Some(columns)],
        _ => [None, None],
    };
    x.slice_by(2, top, rows.ok_or_else(misfit)?, 1)?.slice_by(3, left, columns.ok_or_else(misfit)?, 1)
}

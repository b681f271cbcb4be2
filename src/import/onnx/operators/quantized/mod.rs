//! Quantised operators: the standard's, and those that ONNX Runtime's quantisers write. Each is lowered as its
//! definition, in which the builder finds what can stay narrow.

pub mod blocks;
pub mod conversion;
pub mod layers;
pub mod products;

use super::Lowering;
use crate::Result;
use crate::graph::quantized::is_bytes;
use crate::graph::{DType, Value};
use crate::import::onnx::call::Call;
use crate::import::script::Item;

/// Which finite scales make sense.
#[derive(Clone, Copy, PartialEq)]
enum Scales {
    Positive,
    /// A bias's scale is a product of two, which can underflow.
    NotNegative,
    /// Quantisers give a block the sign of its largest weight, and a block of zeros the scale 0.
    Any,
}

/// An input that holds scales. One that only a run tells is checked by each run.
fn checked_scale(call: &Call, index: usize, allowed: Scales) -> Result<Value> {
    let scale = call.input(index)?;
    let dtype = scale.dtype();
    ensure!(
        dtype.widened() == DType::F32,
        InvalidModel,
        "its scale (input {index}) is of {dtype}, not float32 or float16"
    );
    let (least, wanted) = match allowed {
        Scales::Positive => (f32::from_bits(1), "positive and finite"),
        Scales::NotNegative => (0.0, "finite and not negative"),
        Scales::Any => (f32::MIN, "finite"),
    };
    let least = f64::from(least);
    let greatest = f64::from(f32::MAX);
    match scale.stored_bounds() {
        Some((low, high)) => {
            let found = if low >= least { high } else { low };
            let is_valid = scale.is_empty() || low >= least && high <= greatest;
            ensure!(is_valid, InvalidModel, "its scale (input {index}) must be {wanted}, but holds {found}");
        }
        None => {
            let wide = scale.convert(DType::F32)?;
            let is_valid = wide.greater_equal(least)?.and(&wide.less_equal(greatest)?)?;
            call.forbid(&is_valid.not()?, &format!("its scale (input {index}) must be {wanted}"))?;
        }
    }
    Ok(scale.clone())
}

/// A scale that, unless it is constant, comes from `DynamicQuantizeLinear`. Checking that would cost each run a step.
fn dynamic_scale(call: &Call, index: usize) -> Result<Value> {
    let scale = call.input(index)?;
    if scale.is_constant() { checked_scale(call, index, Scales::Positive) } else { Ok(scale.clone()) }
}

/// An optional zero point for codes of this type.
fn zero_point(call: &Call, index: usize, dtype: DType) -> Result<Value> {
    let Some(zero_point) = call.optional_input(index)? else { return call.builder.full(dtype, &[], 0) };
    let found = zero_point.dtype();
    ensure!(found == dtype, InvalidModel, "its zero point (input {index}) is of {found}, but the codes are of {dtype}");
    Ok(zero_point.clone())
}

/// A scale or a zero point that must be one number.
fn single(parameter: &Value) -> Result<Value> {
    ensure!(parameter.len() == 1, InvalidModel, "expected one scale and one zero point, found {parameter:?}");
    parameter.reshape(&[])
}

/// A scale or a zero point that is one number, or has one for each element along an axis of `x`.
fn per_axis(parameter: &Value, x: &Value, axis: i64) -> Result<Value> {
    if parameter.len() == 1 {
        return parameter.reshape(&[]);
    }
    let axis = x.axis(axis)?;
    let fits = parameter.shape() == [x.shape()[axis]];
    ensure!(fits, InvalidModel, "its scales or zero points {parameter:?} do not fit axis {axis} of {x:?}");
    parameter.along(axis, x.rank())
}

/// The real values of the codes in input `codes`, whose one scale is input `scale`, followed by their zero point.
fn dequantized(call: &Call, codes: usize, scale: usize) -> Result<Value> {
    let codes = call.input(codes)?;
    ensure!(is_bytes(codes.dtype()), InvalidModel, "expected uint8 or int8, found {}", codes.dtype());
    let zero_point = zero_point(call, scale + 1, codes.dtype())?;
    codes.dequantize(&single(&checked_scale(call, scale, Scales::Positive)?)?, &single(&zero_point)?)
}

/// Quantises by input `scale` and the zero point after it. Without one, the codes have the type `default`.
fn quantized(call: &Call, real: &Value, scale: usize, default: DType) -> Result<Value> {
    let dtype = call.optional_input(scale + 1)?.map_or(default, Value::dtype);
    ensure!(is_bytes(dtype), InvalidModel, "expected a zero point of uint8 or int8, found {dtype}");
    let zero_point = single(&zero_point(call, scale + 1, dtype)?)?;
    real.quantize(&single(&checked_scale(call, scale, Scales::Positive)?)?, &zero_point, dtype.range())
}

/// The results of a float operator on other inputs, with this node's attributes.
fn as_operator(call: &Call, name: &str, inputs: Vec<Item>) -> Result<Vec<Value>> {
    call.with_inputs(inputs, &|call| match super::find(name) {
        Some(Lowering::One(lower)) => Ok(vec![lower(call)?]),
        Some(Lowering::Many(lower)) => lower(call),
        _ => bail!(Internal, "{name} does not give tensors"),
    })
}

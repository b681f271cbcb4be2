//! Operators whose results follow from attributes and shapes: the start of all shape arithmetic.

use super::Lowering::One;
use super::Table;
use crate::Result;
use crate::graph::{DType, Scalar, Tensor, Value};
use crate::import::onnx::call::{Call, present};

pub const OPERATORS: Table = &[
    ("Constant", One(|call| call.builder.constant(constant(call)?))),
    ("ConstantOfShape", One(constant_of_shape)),
    ("EyeLike", One(eye_like)),
    ("Range", One(range)),
    ("Shape", One(shape)),
    ("Size", One(|call| call.builder.full(DType::I64, &[], call.input(0)?.len() as i64))),
];

fn constant(call: &Call) -> Result<Tensor> {
    if let Some(tensor) = call.attribute("value")?.or(call.attribute("sparse_value")?) {
        tensor
    } else if let Some(number) = call.attribute::<i64>("value_int")? {
        Tensor::from_slice(&[], &[number])
    } else if let Some(number) = call.attribute::<f64>("value_float")? {
        Tensor::from_slice(&[], &[number as f32])
    } else if let Some(list) = call.attribute::<Vec<i64>>("value_ints")? {
        Tensor::from_slice(&[list.len()], &list)
    } else if let Some(list) = call.attribute::<&[f32]>("value_floats")? {
        Tensor::from_slice(&[list.len()], list)
    } else {
        call.expect_all_read()?;
        present(None, "value")
    }
}

fn constant_of_shape(call: &Call) -> Result<Value> {
    let shape = call.required_sizes(0, "shape")?;
    match call.attribute::<Result<Tensor>>("value")? {
        Some(value) => call.builder.constant(value?.reshaped(&[])?)?.broadcast_to(&shape),
        None => call.builder.full(DType::F32, &shape, 0),
    }
}

fn shape(call: &Call) -> Result<Value> {
    let shape = call.input(0)?.shape();
    let rank = shape.len() as i64;
    let clamped = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let sizes = shape.get(clamped(call.attribute_or("start", 0)?)..clamped(call.attribute_or("end", rank)?));
    let sizes = sizes.unwrap_or_default();
    call.builder.tabulate(DType::I64, &[sizes.len()], |axis| sizes[axis] as i64)
}

fn range(call: &Call) -> Result<Value> {
    call.ignore(&["stash_type"]);
    let dtype = call.input(0)?.dtype();
    let start = call.required_scalar(0, "start")?;
    let limit = call.required_scalar(1, "limit")?;
    let delta = call.required_scalar(2, "delta")?;
    ensure!(delta.is_true(), InvalidModel, "its step is 0");
    if dtype.is_float() {
        let start = start.as_f64();
        let delta = delta.as_f64();
        // Rounding as the tensor's own type would keeps 0.3 / 0.1 from making a fourth element.
        let count = Scalar::Float((limit.as_f64() - start) / delta).cast(dtype.widened()).as_f64().ceil();
        return call.builder.tabulate(dtype, &[count as usize], |index| start + index as f64 * delta);
    }
    let [start, limit, delta] = [start, limit, delta].map(|number| i128::from(number.as_i64()));
    let count = ((limit - start + delta - delta.signum()) / delta.abs().max(1) * delta.signum()).max(0);
    let count = usize::try_from(count).unwrap_or(usize::MAX);
    call.builder.tabulate(dtype, &[count], |index| (start + index as i128 * delta) as i64)
}

fn eye_like(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    x.dims::<2>()?;
    let on_diagonal = super::shapes::diagonal_offsets(x)?.equal(call.attribute_or("k", 0_i64)?)?;
    on_diagonal.cast(call.dtype("dtype")?.unwrap_or(x.dtype()))
}

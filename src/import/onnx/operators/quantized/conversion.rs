//! From floats to codes and back: per tensor, along an axis, or in blocks.

use super::super::Lowering::{Many, One};
use super::super::Table;
use super::{Scales, checked_scale, per_axis, zero_point};
use crate::Result;
use crate::graph::quantized::is_bytes;
use crate::graph::{DType, Value};
use crate::import::onnx::call::Call;
use crate::import::onnx::tensors::packing;

pub const OPERATORS: Table = &[
    ("DequantizeLinear", One(dequantize)),
    ("DynamicQuantizeLinear", Many(|call| Ok(call.input(0)?.quantize_by_range()?.into()))),
    ("QuantizeLinear", One(quantize)),
    ("com.microsoft.DequantizeLinear", One(dequantize)),
    ("com.microsoft.QuantizeLinear", One(quantize)),
];

/// A conversion of elements, given scales and zero points that broadcast against them.
type Conversion<'a> = &'a dyn Fn(&Value, &Value, &Value) -> Result<Value>;

fn convert(call: &Call, scale: &Value, zero_point: &Value, conversion: Conversion<'_>) -> Result<Value> {
    let x = call.input(0)?;
    let axis = call.attribute_or("axis", 1)?;
    match call.attribute_or("block_size", 0)? {
        block if block > 0 && (scale.len() > 1 || scale.rank() == x.rank() && x.rank() > 0) => {
            in_blocks(x, x.axis(axis)?, block, [scale, zero_point], conversion)
        }
        _ => conversion(x, &per_axis(scale, x, axis)?, &per_axis(zero_point, x, axis)?),
    }
}

/// Converts with a scale and a zero point for each `block` elements along an axis. The last block may be short.
pub fn in_blocks(
    x: &Value,
    axis: usize,
    block: usize,
    [scale, zero_point]: [&Value; 2],
    conversion: Conversion<'_>,
) -> Result<Value> {
    let size = x.shape()[axis];
    let blocks = size.div_ceil(block);
    let block = block.min(size).max(1);
    let mut expected = x.shape().to_vec();
    expected[axis] = blocks;
    let fits = scale.shape() == expected && (zero_point.len() == 1 || zero_point.shape() == expected);
    ensure!(
        fits,
        InvalidModel,
        "blocks of {block} along axis {axis} of {x:?} need scales and zero points of shape {expected:?}, not {scale:?} and {zero_point:?}"
    );
    let is_whole = size.is_multiple_of(block);
    let spread = |parameter: &Value| match parameter.len() {
        1 => parameter.reshape(&[]),
        _ if is_whole => parameter.unsqueeze(axis + 1),
        _ => parameter.repeat(axis, block)?.slice(axis, 0..size),
    };
    let blocked = if is_whole { x.reshape_axes(axis..axis + 1, &[blocks, block])? } else { x.clone() };
    conversion(&blocked, &spread(scale)?, &spread(zero_point)?)?.reshape(x.shape())
}

fn dequantize(call: &Call) -> Result<Value> {
    let dtype = call.input(0)?.dtype();
    ensure!(is_bytes(dtype) || dtype == DType::I32, InvalidModel, "expected codes of 32 bits or fewer, found {dtype}");
    let allowed = match call.attribute_or("block_size", 0_usize)? {
        1.. => Scales::Any,
        _ if dtype == DType::I32 => Scales::NotNegative,
        _ => Scales::Positive,
    };
    let scale = checked_scale(call, 1, allowed)?;
    let real = convert(call, &scale, &zero_point(call, 2, dtype)?, &Value::dequantize)?;
    match call.attribute_or("output_dtype", 0_i64)? {
        0 => Ok(real),
        1 | 16 => real.convert(DType::F32),
        10 => real.convert(DType::F16),
        number => bail!(Unsupported, "attribute 'output_dtype' is {number}"),
    }
}

/// The type that holds the codes of a `QuantizeLinear`, and their range.
fn code_type(call: &Call) -> Result<(DType, (f64, f64))> {
    let given = call.optional_input(2)?;
    let number = call.attribute_or("output_dtype", 0_i64)?;
    let packed = if number == 0 { given.and_then(Value::packing) } else { packing(number) };
    if let Some(packing) = packed {
        let (low, high) = packing.range();
        return Ok((packing.dtype(), (low.into(), high.into())));
    }
    let dtype = match number {
        0 => given.map_or(DType::U8, Value::dtype),
        2 => DType::U8,
        3 => DType::I8,
        4 => return Ok((DType::I32, (0.0, u16::MAX.into()))),
        5 => return Ok((DType::I32, (i16::MIN.into(), i16::MAX.into()))),
        _ => bail!(Unsupported, "attribute 'output_dtype' is {number}"),
    };
    ensure!(is_bytes(dtype), Unsupported, "its zero point is of {dtype}");
    Ok((dtype, dtype.range()))
}

fn quantize(call: &Call) -> Result<Value> {
    // Only floats of 8 bits or fewer can be left unsaturated, and a narrower division is permitted, not demanded.
    call.ignore(&["saturate", "precision"]);
    let (dtype, range) = code_type(call)?;
    let scale = checked_scale(call, 1, Scales::Positive)?;
    convert(call, &scale, &zero_point(call, 2, dtype)?, &|x, scale, zero_point| x.quantize(scale, zero_point, range))
}

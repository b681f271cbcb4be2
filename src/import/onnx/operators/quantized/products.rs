//! Convolutions and matrix products of codes. Their sums are exact, and are scaled afterwards.

use super::super::Lowering::One;
use super::super::Table;
use super::super::windows::{sliding_windows, spatial_sizes, with_bias};
use super::{Scales, checked_scale, dynamic_scale, per_axis, quantized, single, zero_point};
use crate::Result;
use crate::graph::{DType, Value};
use crate::import::onnx::call::Call;
use crate::import::script::Item;

pub const OPERATORS: Table = &[
    ("ConvInteger", One(|call| conv_sums(call, [0, 1], [2, 3]))),
    ("MatMulInteger", One(|call| Factor::read(call, 0, 2)?.sums_with(&Factor::read(call, 1, 3)?))),
    ("QLinearConv", One(conv)),
    ("QLinearMatMul", One(matmul)),
    ("com.microsoft.DynamicQuantizeMatMul", One(dynamic_matmul)),
    ("com.microsoft.MatMulIntegerToFloat", One(matmul_to_float)),
    ("com.microsoft.QGemm", One(gemm)),
    ("com.microsoft.QLinearConv", One(conv_in_either_layout)),
];

fn float_scale(call: &Call, index: usize) -> Result<Value> {
    checked_scale(call, index, Scales::Positive)?.convert(DType::F32)
}

/// The sums of a convolution whose images and weights, and whose zero points, are these inputs.
fn conv_sums(call: &Call, operands: [usize; 2], zero_points: [usize; 2]) -> Result<Value> {
    let x = call.input(operands[0])?;
    let weights = call.input(operands[1])?;
    let x_zero_point = single(&zero_point(call, zero_points[0], x.dtype())?)?;
    let weight_zero_points = per_axis(&zero_point(call, zero_points[1], weights.dtype())?, weights, 0)?;
    let windows = sliding_windows(call, spatial_sizes(weights)?)?;
    x.integer_conv(weights, [&x_zero_point, &weight_zero_points], &windows, call.attribute_or("group", 1)?)
}

fn conv(call: &Call) -> Result<Value> {
    let sums = conv_sums(call, [0, 3], [2, 5])?.convert(DType::F32)?;
    let bias = call.optional_input(8)?.map(|bias| bias.convert(DType::F32)).transpose()?;
    let scales = per_axis(&float_scale(call, 4)?, &sums, 1)?.mul(single(&float_scale(call, 1)?)?)?;
    quantized(call, &with_bias(sums, bias.as_ref())?.mul(scales)?, 6, call.input(0)?.dtype())
}

fn conv_in_either_layout(call: &Call) -> Result<Value> {
    if !call.flag("channels_last")? {
        return conv(call);
    }
    let x = call.input(0)?;
    let last = x.axis(-1)?;
    let mut inputs: Vec<Item> = (0..9).map(|index| call.item(index).clone()).collect();
    inputs[0] = Item::Tensor(x.move_axis(last, 1)?);
    call.with_inputs(inputs, &|call| Ok(vec![conv(call)?]))?[0].move_axis(1, last)
}

/// One side of a matrix product.
struct Factor {
    codes: Value,
    zero_point: Value,
}

/// A scale or a zero point of the left factor, which a list gives for each row.
fn of_rows(parameter: &Value) -> Result<Value> {
    match parameter.shape() {
        _ if parameter.len() == 1 => parameter.reshape(&[]),
        [_] => parameter.unsqueeze(1),
        [.., 1] => Ok(parameter.clone()),
        _ => bail!(InvalidModel, "expected a scale or a zero point for each row, found {parameter:?}"),
    }
}

/// A scale or a zero point of the right factor.
fn of_columns(parameter: &Value) -> Result<Value> {
    match parameter.shape() {
        _ if parameter.len() == 1 => parameter.reshape(&[]),
        [_] | [.., 1, _] => Ok(parameter.clone()),
        _ => bail!(InvalidModel, "expected a scale or a zero point for each column, found {parameter:?}"),
    }
}

impl Factor {
    fn read(call: &Call, codes: usize, zero_point_input: usize) -> Result<Self> {
        let codes = call.input(codes)?.clone();
        Ok(Self { zero_point: zero_point(call, zero_point_input, codes.dtype())?, codes })
    }

    fn sums_with(&self, right: &Self) -> Result<Value> {
        self.codes.integer_matmul(&right.codes, [&of_rows(&self.zero_point)?, &of_columns(&right.zero_point)?])
    }
}

/// Sums times the scales of their two factors.
fn rescaled(sums: &Value, left_scale: &Value, right_scale: &Value) -> Result<Value> {
    let scales = of_rows(left_scale)?.mul(of_columns(right_scale)?)?;
    sums.convert(DType::F32)?.mul(scales.broadcast_to(sums.shape())?)
}

fn plus_bias(product: Value, bias: Option<&Value>) -> Result<Value> {
    let Some(bias) = bias else { return Ok(product) };
    product.add(bias.convert(DType::F32)?.broadcast_to(product.shape())?)
}

fn matmul(call: &Call) -> Result<Value> {
    let sums = Factor::read(call, 0, 2)?.sums_with(&Factor::read(call, 3, 5)?)?;
    quantized(call, &rescaled(&sums, &float_scale(call, 1)?, &float_scale(call, 4)?)?, 6, call.input(0)?.dtype())
}

fn matmul_to_float(call: &Call) -> Result<Value> {
    let sums = Factor::read(call, 0, 4)?.sums_with(&Factor::read(call, 1, 5)?)?;
    let left_scale = dynamic_scale(call, 2)?;
    let left = left_scale.convert(DType::F32)?;
    plus_bias(rescaled(&sums, &left, &float_scale(call, 3)?)?, call.optional_input(6)?)?.convert(left_scale.dtype())
}

fn dynamic_matmul(call: &Call) -> Result<Value> {
    let [codes, scale, zero_point] = call.input(0)?.quantize_by_range()?;
    let sums = Factor { codes, zero_point }.sums_with(&Factor::read(call, 1, 3)?)?;
    plus_bias(rescaled(&sums, &scale, &float_scale(call, 2)?)?, call.optional_input(4)?)
}

fn gemm(call: &Call) -> Result<Value> {
    let factor = |codes: usize, flag: &str| -> Result<Factor> {
        let factor = Factor::read(call, codes, codes + 2)?;
        factor.codes.dims::<2>()?;
        Ok(if call.flag(flag)? { Factor { codes: factor.codes.transposed()?, ..factor } } else { factor })
    };
    let sums = factor(0, "transA")?.sums_with(&factor(3, "transB")?)?;
    let sums = plus_bias(sums.convert(DType::F32)?, call.optional_input(6)?)?;
    let left_scale = single(&float_scale(call, 1)?)?.mul(call.attribute_or("alpha", 1.0)?)?;
    let real = rescaled(&sums, &left_scale, &float_scale(call, 4)?)?;
    if call.optional_input(7)?.is_some() { quantized(call, &real, 7, call.input(0)?.dtype()) } else { Ok(real) }
}

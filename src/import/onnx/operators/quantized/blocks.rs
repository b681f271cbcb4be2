//! ONNX Runtime's operators on weights of 2, 4 or 8 bits with a scale for each block.

use super::super::Lowering::One;
use super::super::Table;
use super::super::indexing::checked;
use super::conversion::in_blocks;
use super::{Scales, checked_scale};
use crate::Result;
use crate::graph::quantized::{Packing, is_bytes};
use crate::graph::{DType, Value, element_count};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table =
    &[("com.microsoft.GatherBlockQuantized", One(gather)), ("com.microsoft.MatMulNBits", One(matmul))];

/// The `accuracy_level` that lets activations be rounded to 8 bits.
const INT8_ACCURACY: i64 = 4;

fn unsigned_packing(call: &Call) -> Result<Packing> {
    let bits = call.attribute_or("bits", 4)?;
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "attribute 'bits' is {bits}, not 2, 4 or 8");
    Ok(Packing { bits, signed: false })
}

fn checked_block(block: usize) -> Result<usize> {
    let is_valid = block >= 16 && block.is_power_of_two();
    ensure!(is_valid, InvalidModel, "attribute 'block_size' is {block}, but must be a power of two from 16 on");
    Ok(block)
}

/// The zero point of unsigned codes that have none.
fn middle(call: &Call, packing: Packing) -> Result<Value> {
    call.builder.full(DType::U8, &[], 1_i64 << (packing.bits - 1))
}

fn matmul(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let depth: usize = call.required("K")?;
    let filters: usize = call.required("N")?;
    let block = checked_block(call.required("block_size")?)?;
    let packing = unsigned_packing(call)?;
    let blocks = depth.div_ceil(block);
    let shaped = |value: &Value, role: &str, shape: &[usize]| {
        ensure!(
            value.len() == element_count(shape)?,
            InvalidModel,
            "{filters} filters of {depth} weights in blocks of {block} need {role} of shape {shape:?}, not {:?}",
            value.shape()
        );
        value.reshape(shape)
    };
    let codes = shaped(call.input(1)?, "weights", &[filters, blocks, block / packing.per_byte()])?.unpack(packing)?;
    let scales = shaped(&checked_scale(call, 2, Scales::Any)?, "scales", &[filters, blocks, 1])?;
    let zero_points = match call.optional_input(3)? {
        None => middle(call, packing)?,
        Some(floats) if floats.dtype().is_float() => shaped(floats, "zero points", &[filters, blocks, 1])?,
        Some(bytes) => {
            let rows = shaped(bytes, "zero points", &[filters, blocks.div_ceil(packing.per_byte())])?;
            rows.unpack(packing)?.slice(1, 0..blocks)?.unsqueeze(2)?
        }
    };
    let decode = |codes: &Value, scales: &Value, zero_points: &Value| {
        codes.convert(zero_points.dtype())?.dequantize(scales, zero_points)
    };
    let in_rows = |weights: &Value| weights.merge_axes(1..3)?.slice(1, 0..depth);
    let weights = match call.optional_input(4)? {
        None => in_rows(&decode(&codes, &scales, &zero_points)?)?,
        Some(block_of_channel) => {
            let indices = checked(call, &block_of_channel.flatten()?.slice(0, 0..depth)?, blocks)?;
            let spread = |parameter: &Value| parameter.broadcast_to(scales.shape())?.squeeze(2)?.take(1, &indices);
            decode(&in_rows(&codes)?, &spread(&scales)?, &spread(&zero_points)?)?
        }
    };
    let product = x.matmul(&weights.transposed()?)?;
    if call.attribute_or("accuracy_level", 0)? == INT8_ACCURACY {
        product.permit_rounded_operand();
    }
    match call.optional_input(5)? {
        Some(bias) => product.add(shaped(bias, "a bias", &[filters])?),
        None => Ok(product),
    }
}

/// Codes that may lie several to a byte along their last axis.
struct Packed {
    bytes: Value,
    packing: Packing,
    /// Of the codes' last axis, which may end within a byte.
    len: usize,
}

impl Packed {
    /// A tensor of a 4-bit type, or bytes that hold `len` codes of this packing in each row.
    fn of(value: &Value, packing: Packing, len: usize) -> Result<Self> {
        Ok(match (value.packing(), value.packed_rows()?) {
            (Some(packing), Some(bytes)) => Self { bytes, packing, len },
            (Some(Packing { signed, .. }), None) => {
                Self { bytes: value.clone(), packing: Packing { bits: 8, signed }, len }
            }
            (None, _) => Self { bytes: value.clone(), packing, len },
        })
    }

    fn unpacked(&self, bytes: &Value) -> Result<Value> {
        let codes = if self.packing.bits == 8 { bytes.clone() } else { bytes.unpack(self.packing)? };
        codes.slice(codes.rank() - 1, 0..self.len)
    }

    /// As [`Value::take`]. Only the rows that are taken are unpacked.
    fn take(&self, axis: usize, indices: &Value) -> Result<Value> {
        if axis + 1 < self.bytes.rank() {
            return self.unpacked(&self.bytes.take(axis, indices)?);
        }
        self.unpacked(&self.bytes)?.take(axis, indices)
    }
}

fn gather(call: &Call) -> Result<Value> {
    let data = call.input(0)?;
    let packing = unsigned_packing(call)?;
    ensure!(is_bytes(data.dtype()), InvalidModel, "expected codes of 8 bits or fewer, found {}", data.dtype());
    let block = checked_block(call.attribute_or("block_size", 128)?)?;
    let axis = data.axis(call.attribute_or("gather_axis", 0)?)?;
    let block_axis = data.axis(call.attribute_or("quantize_axis", 1)?)?;
    let last = data.rank() - 1;
    let has_narrow_type = data.packing().is_some();
    let mut shape = data.shape().to_vec();
    shape[last] *= if has_narrow_type { 1 } else { packing.per_byte() };
    let scales = checked_scale(call, 2, Scales::Any)?;
    let mut expected = shape.clone();
    expected[block_axis] = shape[block_axis].div_ceil(block);
    ensure!(
        scales.shape() == expected,
        InvalidModel,
        "blocks of {block} along axis {block_axis} of {shape:?} need scales of shape {expected:?}, not {:?}",
        scales.shape()
    );

    let indices = checked(call, call.input(1)?, shape[axis])?;
    let scale_indices = if axis == block_axis { indices.cast(DType::I64)?.div(block as i64)? } else { indices.clone() };
    let codes = Packed::of(data, packing, shape[last])?.take(axis, &indices)?;
    let scales = scales.take(axis, &scale_indices)?;
    let zero_points = match call.optional_input(3)? {
        Some(given) => {
            let mut stored = expected.clone();
            stored[last] = expected[last].div_ceil(if has_narrow_type { 1 } else { packing.per_byte() });
            ensure!(given.shape() == stored, InvalidModel, "expected zero points of shape {stored:?}, found {given:?}");
            Packed::of(given, packing, expected[last])?.take(axis, &scale_indices)?
        }
        None if has_narrow_type => call.builder.full(data.dtype(), &[], 0)?,
        None => middle(call, packing)?,
    };
    if axis == block_axis {
        return codes.dequantize(&scales, &zero_points);
    }
    let moved_axis = if block_axis < axis { block_axis } else { block_axis + indices.rank() - 1 };
    in_blocks(&codes, moved_axis, block, [&scales, &zero_points], &Value::dequantize)
}

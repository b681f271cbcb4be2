//! Conversions, and the operators that work on a number's bits.

use std::f64::consts::LOG2_E;

use super::Lowering::One;
use super::Table;
use crate::Result;
use crate::graph::{DType, Tensor, UnaryOp, Value};
use crate::import::arrays::Element;
use crate::import::onnx::call::{Call, present};
use crate::import::onnx::widening::{self, Widened};

pub const OPERATORS: Table = &[
    ("BitCast", One(bit_cast)),
    ("BitShift", One(bit_shift)),
    ("BitwiseAnd", One(|call| call.input(0)?.bitwise(call.input(1)?, Value::and))),
    ("BitwiseNot", One(|call| call.input(0)?.bitwise_not())),
    ("BitwiseOr", One(|call| call.input(0)?.bitwise(call.input(1)?, Value::or))),
    ("BitwiseXor", One(|call| call.input(0)?.bitwise(call.input(1)?, |a, b| a.not_equal(b)))),
    ("Cast", One(|call| cast(call, present(call.dtype("to")?, "to")?))),
    ("CastLike", One(|call| cast(call, call.input(1)?.dtype()))),
];

fn cast(call: &Call, dtype: DType) -> Result<Value> {
    // Both concern only the floats of 8 bits or fewer.
    call.ignore(&["saturate", "round_mode"]);
    let x = call.input(0)?;
    let converted = if x.dtype() == dtype { x.clone() } else { x.cast(dtype)? };
    let Some(widened) = call.attribute(widening::MARK)?.and_then(Widened::with_number) else { return Ok(converted) };
    match widened.element {
        Element::Bf16 => round_to_bfloat16(&converted),
        Element::I16 => converted.add(1 << 15)?.floor_mod(1 << 16)?.sub(1 << 15),
        Element::U16 => converted.floor_mod(1 << 16),
        Element::U32 => converted.floor_mod(1 << 32),
        Element::U64 | Element::Native(_) => {
            let is_too_large = if x.dtype().is_float() { x.greater_equal(2_f64.powi(63))? } else { x.full_like(0)? };
            call.forbid(&converted.less(0)?.or(&is_too_large)?, "a uint64 of 2^63 or more is not supported")?;
            Ok(converted)
        }
    }
}

/// To nearest, ties to even, on the grid of each number's own exponent.
fn round_to_bfloat16(x: &Value) -> Result<Value> {
    const LEAST_EXPONENT: i32 = -126;
    const EXPONENTS: usize = 254;
    const STEPS_PER_OCTAVE: f64 = 128.0;
    // The logarithm can only misplace a number so near to a power of two that both grids round it to that power.
    let exponent = x.abs()?.log()?.mul(LOG2_E)?.floor()?;
    let powers = x.builder().tabulate(DType::F32, &[EXPONENTS], |index| 2_f64.powi(LEAST_EXPONENT + index as i32))?;
    let power = powers.take(0, &exponent.sub(f64::from(LEAST_EXPONENT))?.clamp(0.0, EXPONENTS as f64)?)?;
    x.div(&power)?.mul(STEPS_PER_OCTAVE)?.unary(UnaryOp::RoundHalfEven)?.div(STEPS_PER_OCTAVE)?.mul(power)
}

fn bit_cast(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let dtype = present(call.dtype("to")?, "to")?;
    ensure!(dtype.size() == x.dtype().size(), InvalidModel, "{} and {dtype} differ in size", x.dtype());
    if dtype.is_float() == x.dtype().is_float() {
        return x.convert(dtype);
    }
    // No primitive reads a float's bits, so the host does.
    let bits = present(call.known(0, "only")?, "input")?;
    call.builder.constant(Tensor::from_bytes(dtype, x.shape(), bits.bytes())?)
}

/// As products and quotients in int64. A shift that is negative or too wide leaves only the sign.
fn bit_shift(call: &Call) -> Result<Value> {
    call.required::<&str>("direction")?;
    let is_left = call.choice("direction", &[("LEFT", true), ("RIGHT", false)])?;
    call.input(0)?.expect_integers()?;
    let x = call.input(0)?.convert(DType::I64)?;
    let shift = call.input(1)?.convert(DType::I64)?;
    // 2^63 wraps to a negative number, which can multiply but not divide.
    let shifts = if is_left { 64 } else { 63 };
    let power = call.builder.tabulate(DType::I64, &[shifts], |bit| 1_i64 << bit)?.take(0, &shift)?;
    let is_in_range = shift.greater_equal(0)?.and(&shift.less(shifts as i64)?)?;
    let shifted = if is_left {
        x.mul(power)?.keep_where(&is_in_range, 0)?
    } else {
        let sign = x.less(0)?.convert(DType::I64)?.neg()?;
        x.sub(x.floor_mod(&power)?)?.div(power)?.keep_where(&is_in_range, sign)?
    };
    shifted.convert(call.input(0)?.dtype())
}

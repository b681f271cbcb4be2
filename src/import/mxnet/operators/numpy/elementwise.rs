//! Element-wise operators whose types or meanings are NumPy's.

use crate::Result;
use crate::graph::{BinaryOp, DType, ReduceOp, UnaryOp, Value};
use crate::import::mxnet::layer::common_type;
use crate::import::mxnet::operators::elementwise::{
    Binary, DIV, EQUAL, GREATER, GREATER_EQUAL, LESS, LESS_EQUAL, NOT_EQUAL, XOR, broadcast, map, scalar,
    scalar_operands, with_scalar,
};
use crate::import::mxnet::operators::{Layer, Operator, op};

#[rustfmt::skip]
pub const OPERATORS: &[Operator] = &[
    op("_npi_true_divide", |n| n.pair().and_then(|(left, right)| as_floats(&left, &right, DIV))),
    scalar("_npi_true_divide_scalar", |n| float_scalar(n, DIV)),
    scalar("_npi_rtrue_divide_scalar", |n| float_scalar(n, |x, s| DIV(s, x))),
    op("_npi_arctan2", |n| broadcast(n, ATAN2)),
    scalar("_npi_arctan2_scalar", |n| with_scalar(n, ATAN2)),
    scalar("_npi_rarctan2_scalar", |n| with_scalar(n, |x, s| ATAN2(s, x))),
    op("_npi_copysign", |n| broadcast(n, COPY_SIGN)),
    scalar("_npi_copysign_scalar", |n| with_scalar(n, COPY_SIGN)),
    scalar("_npi_rcopysign_scalar", |n| with_scalar(n, |x, s| COPY_SIGN(s, x))),
    op("_npi_ldexp", |n| broadcast(n, LDEXP)),
    scalar("_npi_ldexp_scalar", |n| with_scalar(n, LDEXP)),
    scalar("_npi_rldexp_scalar", |n| with_scalar(n, |x, s| LDEXP(s, x))),
    op("_npi_lcm", |n| broadcast(n, least_common_multiple)),
    scalar("_npi_lcm_scalar", |n| integer_scalar(n, least_common_multiple)),
    op("_npi_bitwise_and", |n| broadcast(n, |a, b| a.bitwise(b, Value::and))),
    op("_npi_bitwise_or", |n| broadcast(n, |a, b| a.bitwise(b, Value::or))),
    op("_npi_bitwise_xor", |n| broadcast(n, |a, b| a.bitwise(b, XOR))),
    scalar("_npi_bitwise_and_scalar", |n| integer_scalar(n, |a, b| a.bitwise(b, Value::and))),
    scalar("_npi_bitwise_or_scalar", |n| integer_scalar(n, |a, b| a.bitwise(b, Value::or))),
    scalar("_npi_bitwise_xor_scalar", |n| integer_scalar(n, |a, b| a.bitwise(b, XOR))),
    map("_npi_bitwise_not", |n| n.data()?.bitwise_not()),

    op("_npi_equal", |n| compare(n.pair()?, EQUAL)),
    op("_npi_not_equal", |n| compare(n.pair()?, NOT_EQUAL)),
    op("_npi_greater", |n| compare(n.pair()?, GREATER)),
    op("_npi_greater_equal", |n| compare(n.pair()?, GREATER_EQUAL)),
    op("_npi_less", |n| compare(n.pair()?, LESS)),
    op("_npi_less_equal", |n| compare(n.pair()?, LESS_EQUAL)),
    scalar("_npi_equal_scalar", |n| compare(scalar_operands(n)?, EQUAL)),
    scalar("_npi_not_equal_scalar", |n| compare(scalar_operands(n)?, NOT_EQUAL)),
    scalar("_npi_greater_scalar", |n| compare(scalar_operands(n)?, GREATER)),
    scalar("_npi_greater_equal_scalar", |n| compare(scalar_operands(n)?, GREATER_EQUAL)),
    scalar("_npi_less_scalar", |n| compare(scalar_operands(n)?, LESS)),
    scalar("_npi_less_equal_scalar", |n| compare(scalar_operands(n)?, LESS_EQUAL)),
    map("_npi_logical_not", |n| n.data()?.not()),
    map("_npi_isnan", |n| n.data()?.is_nan()),
    map("_npi_isinf", |n| n.data()?.to_float()?.abs()?.equal(f64::INFINITY)),
    map("_npi_isposinf", |n| n.data()?.to_float()?.equal(f64::INFINITY)),
    map("_npi_isneginf", |n| n.data()?.to_float()?.equal(f64::NEG_INFINITY)),
    map("_npi_isfinite", |n| n.data()?.to_float()?.abs()?.less(f64::INFINITY)),

    map("_npi_around", around).with("decimals"),
    map("_npi_nan_to_num", nan_to_num).with("copy nan posinf neginf"),
    op("_npi_where", select),
    op("_npi_where_lscalar", |n| n.input(1)?.replace_where(n.data()?, n.get("scalar", 0.0)?)).with("scalar"),
    op("_npi_where_rscalar", |n| n.input(1)?.keep_where(n.data()?, n.get("scalar", 0.0)?)).with("scalar"),
    op("_npi_where_scalar2", select_numbers).with("x y"),
    op("_npx_constraint_check", constraint_check).with("msg"),
];

const ATAN2: Binary = |a, b| a.binary(BinaryOp::Atan2, b);
const COPY_SIGN: Binary = |a, b| a.keep_where(&a.less(0)?.equal(b.less(0)?)?, a.neg()?);
const LDEXP: Binary = |a, b| a.mul(b.full_like(2)?.pow(b)?);

fn compare((left, right): (Value, Value), function: Binary) -> Result<Value> {
    function(&left, &right)
}

/// The type that an operator which gives floats has for this input.
pub fn float_type(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F32 }
}

fn as_floats(left: &Value, right: &Value, function: Binary) -> Result<Value> {
    let dtype = float_type(left.dtype());
    function(&left.convert(dtype)?, &right.convert(dtype)?)
}

fn float_scalar(n: &Layer, function: Binary) -> Result<Value> {
    as_floats(n.data()?, &n.builder.full(float_type(n.data()?.dtype()), &[], n.get("scalar", 1.0)?)?, function)
}

/// The number is an integer however it is marked.
fn integer_scalar(n: &Layer, function: Binary) -> Result<Value> {
    let x = n.data()?;
    let x = if x.dtype() == DType::Bool { x.convert(DType::I64)? } else { x.clone() };
    function(&x, &n.builder.full(x.dtype(), &[], n.get("scalar", 1i64)?)?)?.convert(x.dtype())
}

/// Euclid's algorithm, unrolled for its worst case: under 1.5 steps for each bit.
fn least_common_multiple(left: &Value, right: &Value) -> Result<Value> {
    left.expect_integers()?;
    let mut divisor = left.abs()?;
    let mut remainder = right.abs()?;
    for _ in 0..12 * left.dtype().size() + 1 {
        let next = divisor.binary(BinaryOp::Rem, &remainder)?.keep_where(&remainder, 0)?;
        divisor = remainder.keep_where(&remainder, &divisor)?;
        remainder = next;
    }
    left.abs()?.div(divisor)?.mul(right.abs()?)
}

fn around(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let scale = libm::pow(10.0, n.get("decimals", 0.0)?);
    x.to_float()?.mul(scale)?.unary(UnaryOp::RoundHalfEven)?.div(scale)?.convert(x.dtype())
}

fn nan_to_num(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let largest = match x.dtype() {
        DType::F16 => half::f16::MAX.into(),
        DType::F32 => f32::MAX.into(),
        DType::F64 => f64::MAX,
        _ => return Ok(x.clone()),
    };
    x.replace_where(&x.is_nan()?, n.get("nan", 0.0)?)?
        .replace_where(&x.equal(f64::INFINITY)?, n.get("posinf", largest)?)?
        .replace_where(&x.equal(f64::NEG_INFINITY)?, n.get("neginf", -largest)?)
}

fn select(n: &Layer) -> Result<Value> {
    let chosen = n.input(1)?;
    let other = n.input(2)?;
    let dtype = common_type(chosen.dtype(), other.dtype());
    chosen.convert(dtype)?.keep_where(n.data()?, other.convert(dtype)?)
}

fn select_numbers(n: &Layer) -> Result<Value> {
    n.builder.full(DType::F32, &[], n.get("x", 0.0)?)?.keep_where(n.data()?, n.get("y", 0.0)?)
}

fn constraint_check(n: &Layer) -> Result<Value> {
    let message = format!("constraint_check {:?}: {}", n.name, n.text("msg").unwrap_or("Constraint violated."));
    let violated = n.data()?.not()?;
    n.builder.check(&violated, &message)?;
    if violated.is_empty() {
        return n.builder.full(DType::Bool, &[], 1);
    }
    // True in every run that succeeds. Computing it shows that it depends on all samples, which keeps them unmerged.
    violated.reduce(ReduceOp::Max, &violated.all_axes(), false)?.not()
}

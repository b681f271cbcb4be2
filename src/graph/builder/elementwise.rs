//! Arithmetic, comparison and conversion, with NumPy's broadcasting. Both sides of an operation have one type.

use super::{Operand, Value};
use crate::Result;
use crate::graph::{Activation, BinaryOp, DType, Instr, UnaryOp};

macro_rules! shorthands {
    ($method:ident: $($name:ident => $op:expr),*) => {
        $(pub fn $name(&self) -> Result<Value> { self.$method($op) })*
    };
    ($($name:ident => $op:ident),*) => {
        $(pub fn $name(&self, other: impl Operand) -> Result<Value> { self.binary(BinaryOp::$op, other) })*
    };
}

impl Value {
    /// Converts as [`Scalar::cast`](crate::graph::Scalar::cast) does.
    pub fn cast(&self, dtype: DType) -> Result<Value> {
        let converted = self.convert(dtype)?;
        if dtype == DType::F16 { Value::map([&converted], dtype, |[x]| Instr::RoundToF16(x)) } else { Ok(converted) }
    }

    /// A cast that does not round to float16: for intermediate results, and to give operands one type.
    #[inline(never)]
    pub fn convert(&self, dtype: DType) -> Result<Value> {
        if dtype.widened() == self.dtype.widened() {
            return Ok(self.clone().labelled(dtype));
        }
        Value::map([self], dtype, |[x]| Instr::Cast(x))
    }

    /// The value itself if it is a float, else in the narrowest float that holds most of its numbers exactly.
    pub fn to_float(&self) -> Result<Value> {
        self.convert(match self.dtype {
            DType::I32 | DType::I64 => DType::F64,
            DType::U8 | DType::I8 | DType::Bool => DType::F32,
            float => float,
        })
    }

    /// A function that only floats have is applied to integers as floats, and the result truncated.
    pub fn unary(&self, op: UnaryOp) -> Result<Value> {
        let exact = matches!(op, UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Sign) && self.dtype != DType::Bool;
        let x = if exact { self.clone() } else { self.to_float()? };
        Value::map([&x], x.dtype, |[x]| Instr::Unary(op, x))?.convert(self.dtype)
    }

    /// Comparisons give booleans.
    // Out of line, since lowerings call it in hundreds of places.
    #[inline(never)]
    pub fn binary(&self, op: BinaryOp, other: impl Operand) -> Result<Value> {
        self.combine(op, &other.into_value(self)?)
    }

    fn combine(&self, op: BinaryOp, other: &Value) -> Result<Value> {
        use BinaryOp::{Add, Atan2, Div, Hypot, Mul, PRelu, Pow, Rem, Sub};
        self.expect_dtype_of(other)?;
        let as_floats = matches!(op, Pow | Atan2 | Hypot | PRelu)
            || self.dtype == DType::Bool && matches!(op, Add | Sub | Mul | Div | Rem);
        if as_floats && !self.dtype.is_float() {
            return self.to_float()?.combine(op, &other.to_float()?)?.convert(self.dtype);
        }
        let dtype = if op.is_comparison() { DType::Bool } else { self.dtype };
        Value::map([self, other], dtype, |[left, right]| Instr::Binary(op, left, right))
    }

    pub fn activate(&self, activation: Activation) -> Result<Value> {
        let x = self.to_float()?;
        Value::map([&x], x.dtype, |[x]| Instr::Activate(activation, x))?.convert(self.dtype)
    }

    /// `min(max(x, low), high)`.
    pub fn clamp(&self, low: f64, high: f64) -> Result<Value> {
        if self.is_f32() && low <= high {
            return self.activate(Activation::Clamp { low: low as f32, high: high as f32 });
        }
        // A bound that an integer type cannot hold would wrap.
        let (lowest, highest) = self.dtype.range();
        self.max(low.clamp(lowest, highest))?.min(high.clamp(lowest, highest))
    }

    pub fn relu(&self) -> Result<Value> {
        self.clamp(0.0, f64::INFINITY)
    }

    /// This value where `condition` is not zero, else `other`.
    #[inline(never)]
    pub fn keep_where(&self, condition: &Value, other: impl Operand) -> Result<Value> {
        let other = other.into_value(self)?;
        self.expect_dtype_of(&other)?;
        Value::map([self, &other, &condition.cast(DType::Bool)?], self.dtype, |[a, b, c]| Instr::Select(c, a, b))
    }

    /// This value where `condition` is zero, else `other`.
    #[inline(never)]
    pub fn replace_where(&self, condition: &Value, other: impl Operand) -> Result<Value> {
        other.into_value(self)?.keep_where(condition, self)
    }

    shorthands!(add => Add, sub => Sub, mul => Mul, div => Div, pow => Pow, max => Max, min => Min);
    shorthands!(equal => Equal, not_equal => NotEqual, less => Less, less_equal => LessEqual);
    shorthands!(unary: neg => UnaryOp::Neg, abs => UnaryOp::Abs, floor => UnaryOp::Floor, ceil => UnaryOp::Ceil);
    shorthands!(unary: sqrt => UnaryOp::Sqrt, exp => UnaryOp::Exp, log => UnaryOp::Log);
    shorthands!(activate: sigmoid => Activation::Sigmoid, tanh => Activation::Tanh);

    pub fn greater(&self, other: impl Operand) -> Result<Value> {
        other.into_value(self)?.less(self)
    }

    pub fn greater_equal(&self, other: impl Operand) -> Result<Value> {
        other.into_value(self)?.less_equal(self)
    }

    /// `other - self`.
    pub fn subtracted_from(&self, other: impl Operand) -> Result<Value> {
        other.into_value(self)?.sub(self)
    }

    pub fn reciprocal(&self) -> Result<Value> {
        1.0.into_value(self)?.div(self)
    }

    pub fn square(&self) -> Result<Value> {
        Value::map([self], self.dtype, |[x]| {
            Instr::Binary(if self.dtype == DType::Bool { BinaryOp::Min } else { BinaryOp::Mul }, x, x)
        })
    }

    /// The remainder with the sign of the divisor, as Python's `%`.
    pub fn floor_mod(&self, other: impl Operand) -> Result<Value> {
        let divisor = other.into_value(self)?;
        let remainder = self.binary(BinaryOp::Rem, &divisor)?;
        let signs_differ = remainder.less(0)?.not_equal(divisor.less(0)?)?;
        remainder.replace_where(&signs_differ.and(&remainder)?, remainder.add(&divisor)?)
    }

    /// `log(1 + exp(x))`, without overflow.
    pub fn softplus(&self) -> Result<Value> {
        self.relu()?.add(self.abs()?.neg()?.exp()?.unary(UnaryOp::Log1p)?)
    }

    /// True where neither is zero; the types may differ.
    pub fn and(&self, other: &Value) -> Result<Value> {
        self.cast(DType::Bool)?.min(other.cast(DType::Bool)?)
    }

    /// True where either is not zero; the types may differ.
    pub fn or(&self, other: &Value) -> Result<Value> {
        self.cast(DType::Bool)?.max(other.cast(DType::Bool)?)
    }

    /// True where it is zero.
    pub fn not(&self) -> Result<Value> {
        self.equal(0)
    }

    /// Applies `logic` to each pair of bits. They are spread along a new axis: a product that wraps moves each to the sign.
    pub fn bitwise(&self, other: &Value, logic: fn(&Value, &Value) -> Result<Value>) -> Result<Value> {
        self.expect_integers()?;
        let bits = 8 * self.dtype.size();
        let rank = self.rank().max(other.rank()) + 1;
        let powers = |exponent: fn(usize) -> usize| {
            self.builder.tabulate(DType::I64, &[bits], |bit| 1i64 << exponent(bit))?.along(0, rank)
        };
        let spread = |value: &Value| value.cast(DType::I64)?.mul(powers(|bit| 63 - bit)?)?.less(0);
        powers(|bit| bit)?
            .keep_where(&logic(&spread(self)?, &spread(other)?)?, 0)?
            .sum(&[0], false)?
            .convert(self.dtype)
    }

    pub fn bitwise_not(&self) -> Result<Value> {
        self.expect_integers()?;
        if self.dtype == DType::Bool { self.not() } else { self.subtracted_from(-1) }
    }

    pub fn expect_integers(&self) -> Result<()> {
        ensure!(!self.dtype.is_float(), InvalidModel, "expected integers, found {}", self.dtype);
        Ok(())
    }

    pub fn is_nan(&self) -> Result<Value> {
        self.not_equal(self)
    }
}

//! The element-wise operations on single values. Callers convert each result to its instruction's type.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, PI};

use crate::graph::{Activation, BinaryOp, Scalar, UnaryOp};

#[inline]
pub fn unary(op: UnaryOp, x: Scalar) -> Scalar {
    match (op, x) {
        (UnaryOp::Neg, Scalar::Int(x)) => x.wrapping_neg().into(),
        (UnaryOp::Abs, Scalar::Int(x)) => x.wrapping_abs().into(),
        _ => unary_float(op, x.as_f64()).into(),
    }
}

pub fn unary_float(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Sign => f64::from(x > 0.0) - f64::from(x < 0.0),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Trunc => x.trunc(),
        UnaryOp::RoundHalfEven => x.round_ties_even(),
        UnaryOp::RoundHalfAway => x.round(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Cbrt => x.cbrt(),
        UnaryOp::Exp => x.exp(),
        UnaryOp::Expm1 => x.exp_m1(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Log1p => x.ln_1p(),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Tan => x.tan(),
        UnaryOp::Asin => x.asin(),
        UnaryOp::Acos => x.acos(),
        UnaryOp::Atan => x.atan(),
        UnaryOp::Sinh => x.sinh(),
        UnaryOp::Cosh => x.cosh(),
        UnaryOp::Asinh => libm::asinh(x),
        UnaryOp::Acosh => {
            if x < 1.0 {
                f64::NAN
            } else {
                libm::acosh(x)
            }
        }
        UnaryOp::Atanh => libm::atanh(x),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::ErfInv => inverse_erf(x),
        UnaryOp::Gamma => libm::tgamma(x),
        UnaryOp::LogGamma => libm::lgamma(x),
    }
}

/// Newton's method from Winitzki's closed form, which is within 0.2%.
fn inverse_erf(y: f64) -> f64 {
    const A: f64 = 0.147;
    if y.abs() >= 1.0 {
        return if y.abs() == 1.0 { y * f64::INFINITY } else { f64::NAN };
    }
    let log = (-y * y).ln_1p();
    let shift = 2.0 / (PI * A) + log / 2.0;
    let mut x = ((shift * shift - log / A).sqrt() - shift).max(0.0).sqrt();
    for _ in 0..4 {
        let excess = if x < 1.0 { libm::erf(x) - y.abs() } else { 1.0 - y.abs() - libm::erfc(x) };
        x -= excess / (FRAC_2_SQRT_PI * (-x * x).exp());
    }
    x.copysign(y)
}

#[inline]
pub fn binary(op: BinaryOp, left: Scalar, right: Scalar) -> Scalar {
    match (left, right) {
        (Scalar::Int(a), Scalar::Int(b)) => binary_int(op, a, b).into(),
        _ => binary_float(op, left.as_f64(), right.as_f64()).into(),
    }
}

#[inline]
pub fn binary_int(op: BinaryOp, a: i64, b: i64) -> i64 {
    match op {
        BinaryOp::Add => a.wrapping_add(b),
        BinaryOp::Sub => a.wrapping_sub(b),
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::Div | BinaryOp::Rem if b == 0 => 0,
        BinaryOp::Div => a.wrapping_div(b),
        BinaryOp::Rem => a.wrapping_rem(b),
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        BinaryOp::Equal => (a == b).into(),
        BinaryOp::NotEqual => (a != b).into(),
        BinaryOp::Less => (a < b).into(),
        BinaryOp::LessEqual => (a <= b).into(),
        BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Hypot | BinaryOp::PRelu => {
            binary_float(op, a as f64, b as f64) as i64
        }
    }
}

#[inline]
pub fn binary_float(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Rem => a % b,
        BinaryOp::Pow => a.powf(b),
        BinaryOp::Max => {
            if a > b || a.is_nan() {
                a
            } else {
                b
            }
        }
        BinaryOp::Min => {
            if a < b || a.is_nan() {
                a
            } else {
                b
            }
        }
        BinaryOp::Atan2 => a.atan2(b),
        BinaryOp::Hypot => a.hypot(b),
        BinaryOp::PRelu => {
            if a > 0.0 {
                a
            } else {
                a * b
            }
        }
        BinaryOp::Equal => (a == b).into(),
        BinaryOp::NotEqual => (a != b).into(),
        BinaryOp::Less => (a < b).into(),
        BinaryOp::LessEqual => (a <= b).into(),
    }
}

pub fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Clamp { low, high } => x.clamp(low.into(), high.into()),
        Activation::LeakyRelu { slope } => binary_float(BinaryOp::PRelu, x, slope.into()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Tanh => x.tanh(),
        Activation::Swish { slope } => x / (1.0 + (-x * f64::from(slope)).exp()),
        Activation::HardSwish => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
        Activation::Gelu => x / 2.0 * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
        Activation::GeluTanh => x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh()),
    }
}

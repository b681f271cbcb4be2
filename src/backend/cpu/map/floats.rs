//! The instructions on float32 registers that have vector forms.

use std::f32::consts::FRAC_1_PI;

use super::registers::{Class, Register};
use crate::backend::cpu::simd::{Isa, Simd, Vector, math, with_isa};
use crate::graph::{BinaryOp, Instr, UnaryOp};

/// Up to here, subtracting multiples of pi in three parts keeps the precision of a sine.
const LARGEST_ANGLE: f32 = 8192.0;

/// `each!(isa, target, |a, b| value)` sets the slice `target` from the slices `a` and `b`, a vector at a time.
macro_rules! each {
    ($isa:ident, $target:ident, |$($operand:ident),+| $value:expr) => {{
        let mut at = 0;
        let len = $target.len();
        assert!($($operand.len() >= len)&&+);
        while at < len {
            $(
                // SAFETY: every operand is as long as the target.
                let $operand = unsafe { $isa.load_up_to($operand.as_ptr().add(at), len - at) };
            )+
            let value = $value;
            // SAFETY: stays within the target.
            unsafe { value.store_up_to($target.as_mut_ptr().add(at), len - at) };
            at += I::LANES;
        }
    }};
}

/// As [`each`], for an operation that takes less time than making a mask would.
macro_rules! each_quickly {
    ($isa:ident, $target:ident, |$($operand:ident),+| $value:expr) => {{
        let whole = if I::HAS_MASKS { $target.len() - $target.len() % I::LANES } else { 0 };
        assert!($($operand.len() >= whole)&&+);
        for at in (0..whole).step_by(I::LANES) {
            $(
                // SAFETY: every operand has these whole vectors.
                let $operand = unsafe { $isa.load($operand.as_ptr().add(at)) };
            )+
            // SAFETY: so has the target.
            unsafe { $value.store($target.as_mut_ptr().add(at)) };
        }
        let rest = &mut $target[whole..];
        $(let $operand = &$operand[whole..];)+
        each!($isa, rest, |$($operand),+| $value)
    }};
}

/// Runs the instruction, unless it involves another class or has no vector form.
///
/// # Safety
/// Its operands hold `len` elements, and the target, which is none of them, has room for as many.
pub unsafe fn compute(simd: Simd, instr: Instr, registers: &[Register], target: Register, len: usize) -> bool {
    if target.class != Class::F32 || instr.operands().any(|operand| registers[operand].class != Class::F32) {
        return false;
    }
    // SAFETY: passed on to the caller; all are float32.
    let (of, target) = unsafe { (|operand: usize| registers[operand].elements(len), target.elements_mut(len)) };
    match instr {
        Instr::Unary(op, x) => return with_isa!(simd, |isa| unary(isa, op, of(x), target)),
        Instr::Binary(op, a, b) => return binary(simd, op, of(a), of(b), target),
        Instr::Select(condition, a, b) => with_isa!(simd, |isa| select(isa, of(condition), of(a), of(b), target)),
        Instr::Activate(activation, x) => {
            // SAFETY: both are `len` long, and they do not overlap.
            with_isa!(simd, |isa| unsafe { math::activate(isa, activation, of(x).as_ptr(), target.as_mut_ptr(), len) });
        }
        _ => return false,
    }
    true
}

#[inline(always)]
fn truth<I: Isa>(isa: I, mask: <I::Vector as Vector>::Mask) -> I::Vector {
    I::Vector::select(mask, isa.splat(1.0), isa.zero())
}

#[inline(always)]
fn unary<I: Isa>(isa: I, op: UnaryOp, x: &[f32], target: &mut [f32]) -> bool {
    let one = isa.splat(1.0);
    let half = isa.splat(0.5);
    match op {
        UnaryOp::Neg => each!(isa, target, |x| x.negated()),
        UnaryOp::Abs => each!(isa, target, |x| x.abs()),
        UnaryOp::Sign => each!(isa, target, |x| truth(isa, isa.zero().less(x)) - truth(isa, x.less(isa.zero()))),
        UnaryOp::Floor => each!(isa, target, |x| x.floor()),
        UnaryOp::Ceil => each!(isa, target, |x| x.ceil()),
        UnaryOp::Trunc => each!(isa, target, |x| x.trunc()),
        UnaryOp::RoundHalfEven => each_quickly!(isa, target, |x| x.round_half_even()),
        // Just under a half, so that the float before 0.5 is not rounded up by the sum.
        UnaryOp::RoundHalfAway => each!(isa, target, |x| (x + (isa.splat(0.499_999_97) | x & isa.splat(-0.0))).trunc()),
        UnaryOp::Sqrt => each!(isa, target, |x| x.sqrt()),
        UnaryOp::Exp => each!(isa, target, |x| math::exp(x)),
        UnaryOp::Expm1 => each!(isa, target, |x| {
            I::Vector::select(
                x.abs().less(isa.splat(0.3)),
                taylor(x, [5040.0, 720.0, 120.0, 24.0, 6.0, 2.0], x),
                math::exp(x) - one,
            )
        }),
        UnaryOp::Log => each!(isa, target, |x| math::log(x)),
        UnaryOp::Erf => each!(isa, target, |x| math::erf(x)),
        // The second factor undoes the rounding of `1 + x`.
        UnaryOp::Log1p => each!(isa, target, |x| {
            let rounded = (x + one) - one;
            let correction = I::Vector::select(rounded.equal(x), one, x / rounded);
            I::Vector::select(rounded.equal(isa.zero()), x, math::log(x + one) * correction)
        }),
        UnaryOp::Sin | UnaryOp::Cos if x.iter().fold(true, |near, x| near & (x.abs() <= LARGEST_ANGLE)) => {
            let phase = if op == UnaryOp::Cos { half } else { isa.zero() };
            each!(isa, target, |x| {
                let turns = x.mul_add(isa.splat(FRAC_1_PI), phase).round_half_even();
                let sign = (turns - (turns * half).floor() * isa.splat(2.0)).mul_add(isa.splat(-2.0), one);
                let mut rest = x;
                for part in [3.140_625, 9.675_026e-4, 1.509_958e-7] {
                    rest = (turns - phase).mul_add(isa.splat(-part), rest);
                }
                taylor(rest, [6_227_020_800.0, -39_916_800.0, 362_880.0, -5040.0, 120.0, -6.0], rest * rest) * sign
            });
        }
        _ => return false,
    }
    true
}

/// `x + x * step / last + x * step^2 / the divisor before it`, and so on.
#[inline(always)]
fn taylor<V: Vector>(x: V, divisors: [f32; 6], step: V) -> V {
    let mut series = x.constant(0.0);
    for divisor in divisors {
        series = series.mul_add(step, x.constant(1.0 / divisor));
    }
    (series * step).mul_add(x, x)
}

/// Whether the operation has a vector form, and so was done.
pub fn binary(simd: Simd, op: BinaryOp, a: &[f32], b: &[f32], target: &mut [f32]) -> bool {
    with_isa!(simd, |isa| binary_on(isa, op, a, b, target))
}

#[inline(always)]
fn binary_on<I: Isa>(isa: I, op: BinaryOp, a: &[f32], b: &[f32], target: &mut [f32]) -> bool {
    match op {
        BinaryOp::Add => each_quickly!(isa, target, |a, b| a + b),
        BinaryOp::Sub => each_quickly!(isa, target, |a, b| a - b),
        BinaryOp::Mul => each_quickly!(isa, target, |a, b| a * b),
        BinaryOp::Div => each!(isa, target, |a, b| a / b),
        BinaryOp::Max => each_quickly!(isa, target, |a, b| I::Vector::select(b.equal(b), a.at_least(b), b)),
        BinaryOp::Min => each_quickly!(isa, target, |a, b| I::Vector::select(b.equal(b), a.at_most(b), b)),
        BinaryOp::PRelu => each!(isa, target, |a, b| math::leaky(a, b)),
        BinaryOp::Equal => each!(isa, target, |a, b| truth(isa, a.equal(b))),
        BinaryOp::NotEqual => each!(isa, target, |a, b| isa.splat(1.0) - truth(isa, a.equal(b))),
        BinaryOp::Less => each!(isa, target, |a, b| truth(isa, a.less(b))),
        BinaryOp::LessEqual => each!(isa, target, |a, b| truth(isa, a.less_equal(b))),
        BinaryOp::Rem | BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Hypot => return false,
    }
    true
}

#[inline(always)]
fn select<I: Isa>(isa: I, condition: &[f32], a: &[f32], b: &[f32], target: &mut [f32]) {
    each!(isa, target, |condition, a, b| I::Vector::select(condition.equal(isa.zero()), b, a));
}

pub fn power(simd: Simd, x: &[f32], exponent: f32, target: &mut [f32]) {
    with_isa!(simd, |isa| power_on(isa, x, exponent, target));
}

#[inline(always)]
fn power_on<I: Isa>(isa: I, x: &[f32], exponent: f32, target: &mut [f32]) {
    match exponent {
        2.0 => each!(isa, target, |x| x * x),
        3.0 => each!(isa, target, |x| x * x * x),
        0.5 => each!(isa, target, |x| x.sqrt()),
        -0.5 => each!(isa, target, |x| isa.splat(1.0) / x.sqrt()),
        -1.0 => each!(isa, target, |x| isa.splat(1.0) / x),
        // Whole powers must be exact, and have negative bases.
        _ if exponent.fract() != 0.0 && exponent.abs() < 4.0 => {
            each!(isa, target, |x| math::exp(math::log(x) * isa.splat(exponent)));
        }
        _ => {
            for (power, x) in target.iter_mut().zip(x) {
                *power = x.powf(exponent);
            }
        }
    }
}

//! Elementary functions on vectors, within a few units in the last place. All pass NaN on.
//!
//! The polynomials are minimax fits over the ranges that their comments give, highest power first.

use std::f32::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use super::{Isa, Vector};
use crate::graph::Activation;

/// Adding it rounds a small float to a whole number, and leaves that plus the exponent's bias in the low bits.
const ROUNDER: f32 = 12_582_912.0 + 127.0;
/// The leading bits of ln 2, whose product with any exponent is exact, and the rest.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

#[inline(always)]
pub fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = x.constant(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, x.constant(coefficient));
    }
    sum
}

#[inline(always)]
fn clamp<V: Vector>(x: V, low: f32, high: f32) -> V {
    x.at_least(x.constant(low)).at_most(x.constant(high))
}

#[inline(always)]
fn with_sign_of<V: Vector>(magnitude: V, x: V) -> V {
    magnitude | (x & x.constant(-0.0))
}

/// Splits `e^x` into a factor near 1 and a power of two, which is given plus [`ROUNDER`].
#[inline(always)]
fn exp_parts<V: Vector>(x: V) -> (V, V) {
    let rounded = x.mul_add(x.constant(LOG2_E), x.constant(ROUNDER));
    let power = rounded - x.constant(ROUNDER);
    let rest = power.mul_add(x.constant(-LN_2_LOW), power.mul_add(x.constant(-LN_2_HIGH), x));
    // (e^r - 1 - r) / r^2 for |r| <= 0.35.
    let curve = polynomial(rest, [1.3951687e-03, 8.369584e-03, 4.1666187e-02, 1.6666514e-01, 0.5]);
    (curve.mul_add(rest * rest, rest) + x.constant(1.0), rounded)
}

#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    let (factor, rounded) = exp_parts(clamp(x, -105.0, 89.0));
    // Two half powers reach the denormals and infinity, which one float's exponent cannot.
    let power = rounded - x.constant(ROUNDER);
    let half = power.mul_add(x.constant(0.5), x.constant(ROUNDER));
    let other_half = power - (half - x.constant(ROUNDER)) + x.constant(ROUNDER);
    factor * half.bits_to_exponent() * other_half.bits_to_exponent()
}

/// A quicker [`exp`] for `x <= 88`, which gives 0 in place of most denormals.
#[inline(always)]
pub fn exp_bounded<V: Vector>(x: V) -> V {
    let (factor, rounded) = exp_parts(x.at_least(x.constant(-88.0)));
    factor * rounded.bits_to_exponent()
}

#[inline(always)]
pub fn log<V: Vector>(x: V) -> V {
    let zero = x.constant(0.0);
    let one = x.constant(1.0);
    let two_23 = x.constant(8_388_608.0);
    let denormal = x.less(x.constant(f32::MIN_POSITIVE));
    let normal = V::select(denormal, x * two_23, x);
    let bias = V::select(denormal, x.constant(150.0), x.constant(127.0));
    let exponent = (normal.exponent_to_bits() | two_23) - two_23 - bias;
    let mantissa = (normal & x.constant(f32::from_bits(0x007f_ffff))) | one;
    let high = x.constant(SQRT_2).less(mantissa);
    let mantissa = V::select(high, mantissa * x.constant(0.5), mantissa);
    let exponent = V::select(high, exponent + one, exponent);
    // ln m = 2 atanh((m - 1) / (m + 1)), by its series.
    let ratio = (mantissa - one) / (mantissa + one);
    let series = polynomial(ratio * ratio, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]);
    let finite = exponent.mul_add(x.constant(LN_2), ratio * series);
    let result = V::select(x.less(x.constant(f32::INFINITY)), finite, x);
    let result = V::select(x.less(zero), x.constant(f32::NAN), result);
    V::select(x.equal(zero), x.constant(f32::NEG_INFINITY), result)
}

#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    let small = exp_bounded(x | x.constant(-0.0));
    let one = x.constant(1.0);
    V::select(x.less(x.constant(0.0)), small, one) / (one + small)
}

/// `x * sigmoid(y)`, in fewer steps. For a very negative `y` the divisor is infinite, and the result zero.
#[inline(always)]
fn gated<V: Vector>(x: V, y: V) -> V {
    let (factor, rounded) = exp_parts(clamp(y.negated(), -87.0, 89.0));
    x / factor.mul_add(rounded.bits_to_exponent(), x.constant(1.0))
}

#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    let magnitude = x.abs();
    let one = x.constant(1.0);
    // tanh(x) / x in x^2, for |x| <= 0.6.
    let near = x * polynomial(x * x, [-5.8521647e-03, 2.0753626e-02, -5.37687e-02, 1.3331689e-01, -3.3333284e-01, 1.0]);
    let decay = exp_bounded(magnitude * x.constant(-2.0));
    V::select(magnitude.less(x.constant(0.6)), near, with_sign_of((one - decay) / (one + decay), x))
}

#[inline(always)]
pub fn erf<V: Vector>(x: V) -> V {
    let magnitude = x.abs().at_most(x.constant(4.0));
    let one = x.constant(1.0);
    // erf(x) / x in x^2, for |x| <= 1.
    let near =
        [7.853858e-05, -8.0101925e-04, 5.1883277e-03, -2.6853811e-02, 1.12835854e-01, -3.7612626e-01, FRAC_2_SQRT_PI];
    // ln erfc(x) for 1 <= x <= 4.
    let far =
        [1.5424172e-04, -2.6391125e-03, 2.063134e-02, -1.0064364e-01, -6.40915e-01, -1.1254599e+00, -7.334576e-04];
    let far = with_sign_of(one - exp_bounded(polynomial(magnitude, far)), x);
    V::select(magnitude.less(one), x * polynomial(x * x, near), far)
}

#[inline(always)]
fn gelu<V: Vector>(x: V) -> V {
    // The base-2 logarithm of the normal distribution's tail, for 0 <= x <= 6.
    let log_tail = [
        4.8695647e-06,
        -2.1263651e-05,
        -5.3280534e-04,
        7.5698346e-03,
        -5.283336e-02,
        -4.5910296e-01,
        -1.1511171e+00,
        -9.9999976e-01,
    ];
    let magnitude = x.abs();
    let limit = x.constant(6.0);
    let tail = exp_bounded(polynomial(magnitude, log_tail) * x.constant(LN_2));
    let tail = V::select(magnitude.less(limit), tail, x.constant(0.0));
    x * V::select(x.less(x.constant(0.0)), tail, x.constant(1.0) - tail)
}

/// `x` where it is positive, else its product with `slope`.
#[inline(always)]
pub fn leaky<V: Vector>(x: V, slope: V) -> V {
    V::select(x.constant(0.0).less(x), x, x * slope)
}

/// Applies `activation` to `count` floats. The choice is made once, outside the loop.
///
/// # Safety
/// `count` floats are readable at `source` and writable at `target`, and the two are the same or do not overlap.
#[inline(always)]
pub unsafe fn activate<I: Isa>(isa: I, activation: Activation, source: *const f32, target: *mut f32, count: usize) {
    // SAFETY: passed on to the caller.
    unsafe { activate_and_rescale(isa, activation, None, source, target, count) }
}

/// As [`activate`], and then multiplies by a factor and adds an addend, if they are given.
///
/// # Safety
/// As for [`activate`].
#[inline(always)]
pub unsafe fn activate_and_rescale<I: Isa>(
    isa: I,
    activation: Activation,
    rescaling: Option<[f32; 2]>,
    source: *const f32,
    target: *mut f32,
    count: usize,
) {
    macro_rules! rescaled {
        ($value:expr) => {
            match rescaling {
                Some([factor, addend]) => $value.mul_add(isa.splat(factor), isa.splat(addend)),
                None => $value,
            }
        };
    }
    macro_rules! each {
        (|$x:ident| $value:expr) => {{
            let mut at = 0;
            // Two vectors at a time overlap their long chains of dependent instructions.
            while I::IS_TUNED && at + 2 * I::LANES <= count {
                // SAFETY: stays within `count`.
                unsafe {
                    let mut pair = [isa.load(source.add(at)), isa.load(source.add(at + I::LANES))];
                    for value in &mut pair {
                        let $x = *value;
                        *value = rescaled!($value);
                    }
                    pair[0].store(target.add(at));
                    pair[1].store(target.add(at + I::LANES));
                }
                at += 2 * I::LANES;
            }
            while at < count {
                // SAFETY: stays within `count`.
                let $x = unsafe { isa.load_up_to(source.add(at), count - at) };
                let value = rescaled!($value);
                // SAFETY: as above.
                unsafe { value.store_up_to(target.add(at), count - at) };
                at += I::LANES;
            }
        }};
    }
    match activation {
        Activation::Clamp { low, high } => each!(|x| clamp(x, low, high)),
        Activation::LeakyRelu { slope } => each!(|x| leaky(x, isa.splat(slope))),
        Activation::Sigmoid => each!(|x| sigmoid(x)),
        Activation::Tanh => each!(|x| tanh(x)),
        Activation::Swish { slope } => each!(|x| gated(x, x * isa.splat(slope))),
        Activation::HardSwish => each!(|x| x * clamp(x.mul_add(isa.splat(1.0 / 6.0), isa.splat(0.5)), 0.0, 1.0)),
        Activation::Gelu => each!(|x| gelu(x)),
        // (1 + tanh u) / 2 = sigmoid(2u).
        Activation::GeluTanh => each!(|x| gated(x, x * polynomial(x * x, [1.595_769 * 0.044_715, 1.595_769]))),
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Simd, with_isa};
    use super::*;

    fn samples() -> Vec<f32> {
        let special =
            [0.0, 1e-42, f32::MIN_POSITIVE, 1e-20, 88.7, 88.8, 103.0, 1e30, f32::MAX, f32::INFINITY, f32::NAN];
        let sweep = (0..3000).map(|i| 1e-3 * 1.004f32.powi(i));
        special.into_iter().chain(sweep).flat_map(|x| [x, -x]).collect()
    }

    fn assert_near(name: &str, got: &[f32], exact: impl Fn(f64) -> f64, floor: f32) {
        for (x, &got) in samples().into_iter().zip(got) {
            let expected = exact(x.into()) as f32;
            let near = expected.is_finite() && (got - expected).abs() <= 5e-7 * expected.abs() + floor;
            assert!(
                near || got == expected || got.is_nan() && expected.is_nan(),
                "{name}({x}) = {got}, not {expected}"
            );
        }
    }

    #[test]
    fn functions_match_double_precision() {
        macro_rules! check {
            ($function:ident, $exact:expr, $floor:expr) => {
                for simd in Simd::available() {
                    let mut values = samples();
                    for chunk in values.chunks_mut(simd.lanes()) {
                        with_isa!(simd, |isa| $function(isa.read(chunk)).write(chunk));
                    }
                    assert_near(stringify!($function), &values, $exact, $floor);
                }
            };
        }
        check!(exp, f64::exp, 2e-45);
        check!(log, f64::ln, 0.0);
        check!(tanh, f64::tanh, 0.0);
        check!(erf, libm::erf, 2e-45);
        check!(sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 2e-38);
    }

    #[test]
    fn activations_match_their_definitions() {
        let check = |activation: Activation, exact: fn(f64) -> f64| {
            for simd in Simd::available() {
                let mut values = samples();
                let data = values.as_mut_ptr();
                let count = values.len();
                // SAFETY: in place, over the whole vector.
                with_isa!(simd, |isa| unsafe { activate(isa, activation, data, data, count) });
                assert_near(&format!("{activation:?}"), &values, exact, 3e-7);
            }
        };
        check(Activation::Clamp { low: 0.0, high: 6.0 }, |x| x.clamp(0.0, 6.0));
        check(Activation::LeakyRelu { slope: 0.25 }, |x| if x > 0.0 { x } else { x / 4.0 });
        check(Activation::SILU, |x| x * (1.0 / (1.0 + (-x).exp())));
        check(Activation::Swish { slope: 2.0 }, |x| x * (1.0 / (1.0 + (-2.0 * x).exp())));
        check(Activation::HardSwish, |x| x * (x / 6.0 + 0.5).clamp(0.0, 1.0));
        check(Activation::Gelu, |x| x / 2.0 * (1.0 + libm::erf(x / 2f64.sqrt())));
        check(Activation::GeluTanh, |x| x / 2.0 * (1.0 + (0.797_884_560_8 * (x + 0.044_715 * x.powi(3))).tanh()));
    }
}

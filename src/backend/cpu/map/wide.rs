//! The instructions that are left to plain loops: those on float64 and integers, conversions, and rare functions.

use half::f16;

use super::registers::{Class, Register};
use crate::graph::eval::scalar;
use crate::graph::{BinaryOp, DType, Instr, Scalar};

/// The element of a [`Class`].
pub trait Held: Copy + PartialOrd {
    fn scalar(self) -> Scalar;
    fn of(value: Scalar) -> Self;
}

macro_rules! held {
    ($($held:ty: $variant:ident $read:ident),*) => {$(
        impl Held for $held {
            #[inline(always)]
            fn scalar(self) -> Scalar {
                Scalar::$variant(self.into())
            }

            #[inline(always)]
            fn of(value: Scalar) -> Self {
                value.$read() as _
            }
        }
    )*};
}
held!(f32: Float as_f64, f64: Float as_f64, i64: Int as_i64);

/// Evaluates an expression with a name bound to the element type of a class.
macro_rules! for_class {
    ($class:expr, $held:ident => $body:expr) => {
        match $class {
            Class::F32 => {
                type $held = f32;
                $body
            }
            Class::F64 => {
                type $held = f64;
                $body
            }
            Class::I64 => {
                type $held = i64;
                $body
            }
        }
    };
}
pub(crate) use for_class;

/// Runs an instruction whose result has type `dtype`.
///
/// # Safety
/// Its operands hold `len` elements, and the target, which is none of them, has room for as many.
pub unsafe fn compute(instr: Instr, dtype: DType, registers: &[Register], target: Register, len: usize) {
    // SAFETY: passed on to the caller; each register is read as its own class.
    unsafe {
        match instr {
            Instr::Const(value) => {
                for_class!(target.class, T => target.elements_mut(len).fill(T::of(value.cast(dtype))))
            }
            Instr::Cast(x) => for_class!(registers[x].class, S => cast::<S>(registers[x].elements(len), dtype, target)),
            Instr::RoundToF16(x) => {
                apply(registers[x].elements(len), target.elements_mut(len), |x| f16::from_f32(x).to_f32());
            }
            Instr::Unary(op, x) => for_class!(target.class, T => {
                apply(registers[x].elements(len), target.elements_mut(len), |x: T| T::of(scalar::unary(op, x.scalar())));
            }),
            Instr::Activate(activation, x) => {
                apply(registers[x].elements(len), target.elements_mut(len), |x| scalar::activate(activation, x));
            }
            Instr::Binary(op, a, b) => for_class!(registers[a].class, T => {
                let a = registers[a].elements::<T>(len);
                let b = registers[b].elements(len);
                if op.is_comparison() { compare(op, a, b, target.elements_mut(len)) } else { binary(op, a, b, target.elements_mut(len)) }
            }),
            // Float64 and int64 are chosen alike, by their bits.
            Instr::Select(condition, a, b) => {
                let choices = registers[a].elements::<u64>(len).iter().zip(registers[b].elements::<u64>(len));
                let cases = registers[condition].elements::<f32>(len).iter().zip(choices);
                for (chosen, (&condition, (&a, &b))) in target.elements_mut(len).iter_mut().zip(cases) {
                    *chosen = if condition != 0.0 { a } else { b };
                }
            }
            Instr::Load(_) | Instr::Gather { .. } => unreachable!("a memory access is an operation of its own"),
        }
        let wrap = |keep: fn(i64) -> i64| {
            for x in target.elements_mut::<i64>(len) {
                *x = keep(*x);
            }
        };
        match dtype {
            DType::U8 => wrap(|x| (x as u8).into()),
            DType::I8 => wrap(|x| (x as i8).into()),
            DType::I32 => wrap(|x| (x as i32).into()),
            _ => {}
        }
    }
}

#[inline(always)]
fn apply<S: Copy, T>(source: &[S], target: &mut [T], function: impl Fn(S) -> T) {
    for (result, &x) in target.iter_mut().zip(source) {
        *result = function(x);
    }
}

#[inline(always)]
fn combine<S: Copy, T>(a: &[S], b: &[S], target: &mut [T], function: impl Fn(S, S) -> T) {
    for (result, (&a, &b)) in target.iter_mut().zip(a.iter().zip(b)) {
        *result = function(a, b);
    }
}

/// # Safety
/// The target has room for as many elements of the class of `dtype`.
unsafe fn cast<S: Held>(source: &[S], dtype: DType, target: Register) {
    // SAFETY: passed on to the caller.
    unsafe {
        if dtype == DType::Bool {
            return apply(source, target.elements_mut(source.len()), |x| f32::from(x.scalar().is_true()));
        }
        for_class!(target.class, T => apply(source, target.elements_mut(source.len()), |x| T::of(x.scalar())));
    }
}

fn compare<T: Held>(op: BinaryOp, a: &[T], b: &[T], target: &mut [f32]) {
    match op {
        BinaryOp::Equal => combine(a, b, target, |a, b| f32::from(a == b)),
        BinaryOp::NotEqual => combine(a, b, target, |a, b| f32::from(a != b)),
        BinaryOp::Less => combine(a, b, target, |a, b| f32::from(a < b)),
        _ => combine(a, b, target, |a, b| f32::from(a <= b)),
    }
}

/// The common operations get loops of their own, from which the choice is gone.
pub fn binary<T: Held>(op: BinaryOp, a: &[T], b: &[T], target: &mut [T]) {
    macro_rules! with {
        ($op:expr) => {
            combine(a, b, target, |a, b| T::of(scalar::binary($op, a.scalar(), b.scalar())))
        };
    }
    match op {
        BinaryOp::Add => with!(BinaryOp::Add),
        BinaryOp::Sub => with!(BinaryOp::Sub),
        BinaryOp::Mul => with!(BinaryOp::Mul),
        BinaryOp::Div => with!(BinaryOp::Div),
        BinaryOp::Max => with!(BinaryOp::Max),
        BinaryOp::Min => with!(BinaryOp::Min),
        _ => with!(op),
    }
}

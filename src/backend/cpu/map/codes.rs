//! Bytes that a map only converts from or to float32, as quantising and dequantising do. Registers hold them as floats,
//! which spares them the plain loops on int64.

use std::slice;

use super::access::{Operand, each_element};
use super::registers::Register;
use super::tiling::{Access, Tile};
use crate::backend::cpu::simd::{Isa, Simd, Vector, with_isa};
use crate::graph::quantized::is_bytes;
use crate::graph::{Activation, BinaryOp, DType, Expr, Instr, Reg, UnaryOp};

/// Rows shorter than this are quicker element by element.
const SHORT_ROW: usize = 16;

/// The floats that a register's bytes are converted from, if they have been clamped to the range of that type.
pub fn clamped_source(expr: &Expr, register: Reg) -> Option<Reg> {
    let (Instr::Cast(source), dtype) = expr.code[register] else { return None };
    let (Instr::Activate(Activation::Clamp { low, high }, _), DType::F32) = expr.code[source] else { return None };
    let (least, greatest) = dtype.range();
    (is_bytes(dtype) && f64::from(low) >= least && f64::from(high) <= greatest).then_some(source)
}

/// Rounds steps, adds a zero point, clamps, and converts as [`truncate`] does.
#[derive(Clone, Copy)]
pub struct Quantizing {
    pub steps: Reg,
    pub zero_point: Option<Reg>,
    bounds: (f32, f32),
}

impl Quantizing {
    pub fn of(expr: &Expr, clamped: Reg) -> Option<Self> {
        let Instr::Activate(Activation::Clamp { low, high }, code) = expr.code[clamped].0 else { return None };
        let (rounded, zero_point) = match expr.code[code].0 {
            Instr::Binary(BinaryOp::Add, rounded, zero_point) => (rounded, Some(zero_point)),
            _ => (code, None),
        };
        let Instr::Unary(UnaryOp::RoundHalfEven, steps) = expr.code[rounded].0 else { return None };
        Some(Self { steps, zero_point, bounds: (low, high) })
    }

    pub fn apply(self, simd: Simd, steps: &[f32], zero_points: Option<&[f32]>, target: &mut [f32]) {
        assert!(steps.len() >= target.len() && zero_points.is_none_or(|points| points.len() >= target.len()));
        with_isa!(simd, |isa| self.apply_on(isa, steps, zero_points, target));
    }

    #[inline(always)]
    fn apply_on<I: Isa>(self, isa: I, steps: &[f32], zero_points: Option<&[f32]>, target: &mut [f32]) {
        let mut at = 0;
        while at < target.len() {
            let count = target.len() - at;
            // SAFETY: `apply` has seen that the operands are as long as the target.
            unsafe {
                let mut code = isa.load_up_to(steps.as_ptr().add(at), count).round_half_even();
                if let Some(zero_points) = zero_points {
                    code = code + isa.load_up_to(zero_points.as_ptr().add(at), count);
                }
                let whole = code.at_least(isa.splat(self.bounds.0)).at_most(isa.splat(self.bounds.1)).trunc();
                let whole = I::Vector::select(code.equal(code), whole + isa.zero(), isa.zero());
                whole.store_up_to(target.as_mut_ptr().add(at), count);
            }
            at += I::LANES;
        }
    }
}

/// Converts as a cast to an integer type that holds all of these numbers does.
pub fn truncate(simd: Simd, floats: &[f32], target: &mut [f32]) {
    with_isa!(simd, |_isa| for (whole, x) in target.iter_mut().zip(floats) {
        // The sum turns -0 into 0.
        *whole = if x.is_nan() { 0.0 } else { x.trunc() + 0.0 };
    });
}

/// # Safety
/// See [`Operand`], whose source is of uint8 or int8. The target holds floats.
pub unsafe fn load(simd: Simd, operand: &Operand<'_>, tile: &Tile, target: Register) {
    let first = operand.buffer.wrapping_offset(operand.start);
    let target = target.data.cast::<f32>();
    let flip = if operand.source.dtype == DType::I8 { 0x80 } else { 0 };
    let convert = move |byte: u8| (i32::from(byte ^ flip) - i32::from(flip)) as f32;
    let (starts, columns) = operand.access.runs(tile);
    let stride = operand.access.column_stride;
    // SAFETY: passed on to the caller.
    unsafe {
        if stride != 1 || columns < SHORT_ROW {
            return each_element(starts, stride, columns, |index, at| *target.add(index) = convert(*first.offset(at)));
        }
        with_isa!(simd, |_isa| for (row, &start) in starts.iter().enumerate() {
            // A copy, which the compiler can tell from the floats, and so keeps in a register.
            let own_convert = convert;
            let floats = slice::from_raw_parts_mut(target.add(row * columns), columns);
            for (float, &byte) in floats.iter_mut().zip(slice::from_raw_parts(first.offset(start), columns)) {
                *float = own_convert(byte);
            }
        });
    }
}

/// # Safety
/// `value` holds the tile as whole floats, and `first` is the tile's first element in a buffer of bytes.
pub unsafe fn store(simd: Simd, value: Register, access: &Access, tile: &Tile, first: *mut u8) {
    /// Adding it leaves a small whole number in the lowest bits of the sum.
    const SHIFTER: f32 = 12_582_912.0;
    let convert = |whole: f32| (whole + SHIFTER).to_bits() as u8;
    let value = value.data.cast::<f32>();
    let (starts, columns) = access.runs(tile);
    let stride = access.column_stride;
    // SAFETY: passed on to the caller.
    unsafe {
        if stride == 3 && starts == [0, 1, 2] {
            // The planes of a colour image. The compiler has shuffles for this loop.
            let pixels = slice::from_raw_parts_mut(first.cast::<[u8; 3]>(), columns);
            let [red, green, blue] = [0, 1, 2].map(|row| slice::from_raw_parts(value.add(row * columns), columns));
            return with_isa!(simd, |_isa| for (at, pixel) in pixels.iter_mut().enumerate() {
                *pixel = [convert(red[at]), convert(green[at]), convert(blue[at])];
            });
        }
        if stride != 1 || columns < SHORT_ROW {
            return each_element(starts, stride, columns, |index, at| *first.offset(at) = convert(*value.add(index)));
        }
        with_isa!(simd, |_isa| for (row, &start) in starts.iter().enumerate() {
            let bytes = slice::from_raw_parts_mut(first.offset(start), columns);
            for (byte, &whole) in bytes.iter_mut().zip(slice::from_raw_parts(value.add(row * columns), columns)) {
                *byte = convert(whole);
            }
        });
    }
}

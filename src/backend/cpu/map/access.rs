//! Moves tiles between buffers and registers.

use half::f16;

use super::InputBuffer;
use super::registers::Register;
use super::tiling::{Access, Tile};
use crate::backend::cpu::simd::{Block, Isa, Simd, Vector, copy, transpose, with_isa};
use crate::graph::DType;

/// Rows shorter than this are quicker element by element.
pub const SHORT_ROW: usize = 4;

/// A type in memory, and the class that holds it in a register.
trait Stored: Copy {
    type Held: Copy;
    fn hold(self) -> Self::Held;
    fn store(held: Self::Held) -> Self;
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Truth(u8);

macro_rules! stored {
    ($($stored:ty as $held:ty: $hold:expr, $store:expr;)*) => {$(
        impl Stored for $stored {
            type Held = $held;

            #[inline(always)]
            fn hold(self) -> $held {
                $hold(self)
            }

            #[inline(always)]
            fn store(held: $held) -> Self {
                $store(held)
            }
        }
    )*};
}
stored! {
    f32 as f32: f32::from, f32::from;
    f64 as f64: f64::from, f64::from;
    f16 as f32: f16::to_f32, f16::from_f32;
    u8 as i64: i64::from, |x| x as u8;
    i8 as i64: i64::from, |x| x as i8;
    i32 as i64: i64::from, |x| x as i32;
    i64 as i64: i64::from, i64::from;
    Truth as f32: |x: Truth| f32::from(x.0.min(1)), |x| Truth(u8::from(x != 0.0));
}

/// Calls a function that is generic over the [`Stored`] type.
macro_rules! for_dtype {
    ($dtype:expr, $($function:ident)::+($($argument:expr),*)) => {
        match $dtype {
            DType::F32 => $($function)::+::<f32>($($argument),*),
            DType::F64 => $($function)::+::<f64>($($argument),*),
            DType::F16 => $($function)::+::<f16>($($argument),*),
            DType::U8 => $($function)::+::<u8>($($argument),*),
            DType::I8 => $($function)::+::<i8>($($argument),*),
            DType::I32 => $($function)::+::<i32>($($argument),*),
            DType::I64 => $($function)::+::<i64>($($argument),*),
            DType::Bool => $($function)::+::<Truth>($($argument),*),
        }
    };
}

/// One input's part in a tile. For every method, the buffer is the one that `source` describes, the tile's elements
/// lie within it, and the target has room for the tile in the class of the source's type.
pub struct Operand<'a> {
    pub buffer: *const u8,
    pub source: InputBuffer,
    pub access: &'a Access,
    pub start: isize,
}

impl Operand<'_> {
    /// Gives the target, or the tile in place where it already lies as in a register.
    ///
    /// # Safety
    /// See the type.
    pub unsafe fn load(&self, simd: Simd, tile: &Tile, target: Register) -> Register {
        let first = self.buffer.wrapping_offset(self.start * self.source.dtype.size() as isize);
        if self.access.contiguous && target.class.dtype() == self.source.dtype {
            return Register { data: first.cast_mut(), ..target };
        }
        let (starts, columns) = self.access.runs(tile);
        let stride = self.access.column_stride;
        // SAFETY: passed on to the caller.
        unsafe {
            if self.source.dtype == DType::F32 && matches!(stride, 0 | 1) && columns >= SHORT_ROW {
                with_isa!(simd, |isa| for (row, &start) in starts.iter().enumerate() {
                    let from = first.cast::<f32>().offset(start);
                    let to = target.data.cast::<f32>().add(row * columns);
                    if stride == 1 { copy(isa, from, to, columns) } else { fill_row(isa, *from, to, columns) }
                });
            } else if self.source.dtype == DType::F32 && is_transposed(starts, stride, columns) {
                for (row, rows) in adjacent_rows(starts) {
                    let from = Block { start: first.cast::<f32>().offset(starts[row]), pitch: stride };
                    let to = Block { start: target.data.cast::<f32>().add(row * columns), pitch: columns as isize };
                    transpose(from, to, columns, rows);
                }
            } else {
                for_dtype!(self.source.dtype, load_elements(first, starts, stride, columns, target));
            }
        }
        target
    }

    /// # Safety
    /// See the type.
    pub unsafe fn gather(&self, tile: &Tile, offsets: &[i64], target: Register) {
        for (row, offsets) in offsets.chunks(tile.columns).enumerate() {
            // SAFETY: passed on to the caller.
            unsafe { for_dtype!(self.source.dtype, Self::gather_row(self, row, offsets, tile.columns, target)) };
        }
    }

    /// A gather by one offset for each row, so that whole rows are copied. Gives a register, as [`Self::load`] does.
    ///
    /// # Safety
    /// See the type; `offsets` is an int64 input.
    pub unsafe fn gather_rows(&self, simd: Simd, tile: &Tile, offsets: &Self, target: Register) -> Register {
        if offsets.access.uniform && self.access.contiguous {
            // SAFETY: passed on to the caller.
            let start =
                unsafe { *offsets.buffer.cast::<i64>().offset(offsets.start) }.saturating_add(self.start as i64);
            if (0..=self.source.len as i64 - tile.len() as i64).contains(&start) {
                // SAFETY: the shifted tile lies within the buffer.
                return unsafe { Self { start: start as isize, ..*self }.load(simd, tile, target) };
            }
        }
        let is_plain = self.source.dtype == DType::F32 && self.access.column_stride == 1;
        let last_start = self.source.len as i64 - tile.columns as i64;
        // SAFETY: a row is copied only if it lies within the buffer; the rest is passed on to the caller.
        with_isa!(simd, |isa| unsafe {
            for row in 0..tile.rows {
                let offset = *offsets.buffer.cast::<i64>().offset(offsets.start + offsets.access.rows[row]);
                let start = offset.saturating_add((self.start + self.access.rows[row]) as i64);
                if is_plain && (0..=last_start).contains(&start) {
                    let to = target.data.cast::<f32>().add(row * tile.columns);
                    copy(isa, self.buffer.cast::<f32>().add(start as usize), to, tile.columns);
                } else {
                    for_dtype!(self.source.dtype, Self::gather_row(self, row, &[offset], tile.columns, target));
                }
            }
        });
        target
    }

    /// `offsets` has one for each column, or one for all.
    ///
    /// # Safety
    /// See the type; `S` is the source's type.
    #[inline(never)]
    unsafe fn gather_row<S: Stored>(&self, row: usize, offsets: &[i64], columns: usize, target: Register) {
        let buffer = self.buffer.cast::<S>();
        let stride = self.access.column_stride as i64;
        let start = (self.start + self.access.rows[row]) as i64;
        let last = self.source.len as i64 - 1;
        let element = |column: i64, offset: i64| {
            // SAFETY: the position is clamped to the buffer, which is not empty.
            unsafe { (*buffer.add((start + column * stride).wrapping_add(offset).min(last).max(0) as usize)).hold() }
        };
        // SAFETY: the target holds the row.
        let held = unsafe { std::slice::from_raw_parts_mut(target.data.cast::<S::Held>().add(row * columns), columns) };
        match *offsets {
            [offset] => {
                for (held, column) in held.iter_mut().zip(0..) {
                    *held = element(column, offset);
                }
            }
            _ => {
                for ((held, &offset), column) in held.iter_mut().zip(offsets).zip(0..) {
                    *held = element(column, offset);
                }
            }
        }
    }
}

/// # Safety
/// `len` floats are writable at `target`.
#[inline(always)]
unsafe fn fill_row<I: Isa>(isa: I, value: f32, target: *mut f32, len: usize) {
    let mut at = 0;
    while at < len {
        // SAFETY: stays within `len`, which the caller vouches for.
        unsafe { isa.splat(value).store_up_to(target.add(at), len - at) };
        at += I::LANES;
    }
}

/// Whether it is the columns of a tile that lie in one piece in the buffer.
fn is_transposed(starts: &[isize], stride: isize, columns: usize) -> bool {
    stride.abs() > 1 && columns >= SHORT_ROW && starts.starts_with(&[0, 1, 2, 3])
}

/// The first and the number of each run of rows that start at neighbouring elements.
fn adjacent_rows(starts: &[isize]) -> impl Iterator<Item = (usize, usize)> {
    let runs = starts.chunk_by(|&before, &after| after == before + 1);
    runs.scan(0, |next, run| Some((std::mem::replace(next, *next + run.len()), run.len())))
}

/// Calls `visit` with each element's index in a register and its position in the buffer. It goes down the columns
/// where rows are short, or where that keeps to one cache line for longer.
#[inline(always)]
pub fn each_element(starts: &[isize], stride: isize, columns: usize, mut visit: impl FnMut(usize, isize)) {
    if columns < SHORT_ROW || is_transposed(starts, stride, columns) {
        for column in 0..columns {
            let along = column as isize * stride;
            for (row, start) in starts.iter().enumerate() {
                visit(row * columns + column, start + along);
            }
        }
    } else {
        for (row, start) in starts.iter().enumerate() {
            for column in 0..columns {
                visit(row * columns + column, start + column as isize * stride);
            }
        }
    }
}

/// # Safety
/// Each row's `columns` elements of `S`, `stride` apart from its start, are readable, and the target has room for them
/// all.
unsafe fn load_elements<S: Stored>(
    first: *const u8,
    starts: &[isize],
    stride: isize,
    columns: usize,
    target: Register,
) {
    let first = first.cast::<S>();
    let target = target.data.cast::<S::Held>();
    // SAFETY: the caller vouches for every element of the tile, and for the target.
    each_element(starts, stride, columns, |index, at| unsafe { *target.add(index) = (*first.offset(at)).hold() });
}

/// Writes a tile to the output.
///
/// # Safety
/// `value` holds the tile in the class of `dtype`, and `first` is the tile's first element in a buffer of that type.
pub unsafe fn store(simd: Simd, value: Register, access: &Access, tile: &Tile, dtype: DType, first: *mut u8) {
    let (starts, columns) = access.runs(tile);
    // SAFETY: passed on to the caller.
    unsafe {
        if dtype == DType::F32 && access.column_stride == 1 && columns >= SHORT_ROW {
            with_isa!(simd, |isa| for (row, &start) in starts.iter().enumerate() {
                copy(isa, value.data.cast::<f32>().add(row * columns), first.cast::<f32>().offset(start), columns);
            });
        } else if dtype == DType::F32 && is_transposed(starts, access.column_stride, columns) {
            for (row, rows) in adjacent_rows(starts) {
                let from =
                    Block { start: value.data.cast::<f32>().add(row * columns).cast_const(), pitch: columns as isize };
                let to = Block { start: first.cast::<f32>().offset(starts[row]), pitch: access.column_stride };
                transpose(from, to, rows, columns);
            }
        } else {
            for_dtype!(dtype, store_elements(value, starts, access.column_stride, columns, first));
        }
    }
}

/// # Safety
/// `value` holds the rows, and each row's `columns` elements of `S`, `stride` apart from its start, are writable.
unsafe fn store_elements<S: Stored>(value: Register, starts: &[isize], stride: isize, columns: usize, first: *mut u8) {
    let first = first.cast::<S>();
    let value = value.data.cast::<S::Held>();
    // SAFETY: the caller vouches for the register, and for every element of the tile.
    each_element(starts, stride, columns, |index, at| unsafe { *first.offset(at) = S::store(*value.add(index)) });
}

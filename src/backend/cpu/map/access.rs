//! Moves tiles between buffers and registers.

use half::f16;

use super::Source;
use super::registers::Register;
use super::tiling::{Access, Tile};
use crate::backend::cpu::simd::{Isa, Simd, Vector, with_isa};
use crate::graph::DType;

/// Rows shorter than this are quicker element by element.
const SHORT_ROW: usize = 4;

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
    pub source: Source,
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
        let (starts, stride, columns) = (&self.access.rows[..tile.rows], self.access.column_stride, tile.columns);
        // SAFETY: passed on to the caller.
        unsafe {
            if self.source.dtype == DType::F32 && matches!(stride, 0 | 1) && columns >= SHORT_ROW {
                with_isa!(simd, |isa| for (row, &start) in starts.iter().enumerate() {
                    let (from, to) = (first.cast::<f32>().offset(start), target.data.cast::<f32>().add(row * columns));
                    if stride == 1 { copy_row(isa, from, to, columns) } else { fill_row(isa, *from, to, columns) }
                });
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

    /// A gather by one offset for each row, so that whole rows are copied.
    ///
    /// # Safety
    /// See the type; `offsets` is an int64 input.
    pub unsafe fn gather_rows(&self, simd: Simd, tile: &Tile, offsets: &Self, target: Register) {
        let is_plain = self.source.dtype == DType::F32 && self.access.column_stride == 1;
        let last_start = self.source.len as i64 - tile.columns as i64;
        // SAFETY: a row is copied only if it lies within the buffer; the rest is passed on to the caller.
        with_isa!(simd, |isa| unsafe {
            for row in 0..tile.rows {
                let offset = *offsets.buffer.cast::<i64>().offset(offsets.start + offsets.access.rows[row]);
                let start = offset.saturating_add((self.start + self.access.rows[row]) as i64);
                if is_plain && (0..=last_start).contains(&start) {
                    let to = target.data.cast::<f32>().add(row * tile.columns);
                    copy_row(isa, self.buffer.cast::<f32>().add(start as usize), to, tile.columns);
                } else {
                    for_dtype!(self.source.dtype, Self::gather_row(self, row, &[offset], tile.columns, target));
                }
            }
        });
    }

    /// The last of `offsets` serves the columns that follow it.
    #[inline(never)]
    unsafe fn gather_row<S: Stored>(&self, row: usize, offsets: &[i64], columns: usize, target: Register) {
        let (start, last) = (self.start + self.access.rows[row], self.source.len as i64 - 1);
        for column in 0..columns {
            let own = (start + column as isize * self.access.column_stride) as i64;
            let position = own.saturating_add(offsets[column.min(offsets.len() - 1)]).min(last).max(0);
            // SAFETY: the position is clamped to the buffer, which is not empty, and the target holds the row.
            unsafe {
                let element = *self.buffer.cast::<S>().add(position as usize);
                *target.data.cast::<S::Held>().add(row * columns + column) = element.hold();
            }
        }
    }
}

#[inline(always)]
unsafe fn copy_row<I: Isa>(isa: I, source: *const f32, target: *mut f32, len: usize) {
    let mut at = 0;
    while at < len {
        // SAFETY: stays within `len`, which the caller vouches for.
        unsafe { isa.load_up_to(source.add(at), len - at).store_up_to(target.add(at), len - at) };
        at += I::LANES;
    }
}

#[inline(always)]
unsafe fn fill_row<I: Isa>(isa: I, value: f32, target: *mut f32, len: usize) {
    let mut at = 0;
    while at < len {
        // SAFETY: stays within `len`, which the caller vouches for.
        unsafe { isa.splat(value).store_up_to(target.add(at), len - at) };
        at += I::LANES;
    }
}

unsafe fn load_elements<S: Stored>(
    first: *const u8,
    starts: &[isize],
    stride: isize,
    columns: usize,
    target: Register,
) {
    let first = first.cast::<S>();
    // SAFETY: the caller vouches for every element of the tile, and for the target.
    unsafe {
        let target = target.elements_mut::<S::Held>(starts.len() * columns);
        if columns < SHORT_ROW {
            for column in 0..columns {
                let first = first.offset(column as isize * stride);
                for (row, &start) in starts.iter().enumerate() {
                    *target.get_unchecked_mut(row * columns + column) = (*first.offset(start)).hold();
                }
            }
            return;
        }
        for (row, &start) in target.chunks_exact_mut(columns).zip(starts) {
            let first = first.offset(start);
            if stride == 0 {
                row.fill((*first).hold());
            } else {
                row.iter_mut().zip(0..).for_each(|(held, column)| *held = (*first.offset(column * stride)).hold());
            }
        }
    }
}

/// Writes a tile to the output, whose columns are adjacent.
///
/// # Safety
/// `value` holds the tile in the class of `dtype`, and `first` is the tile's first element in a buffer of that type.
pub unsafe fn store(simd: Simd, value: Register, access: &Access, tile: &Tile, dtype: DType, first: *mut u8) {
    let (starts, columns) =
        if access.contiguous { (&[0][..], tile.len()) } else { (&access.rows[..tile.rows], tile.columns) };
    // SAFETY: passed on to the caller.
    unsafe {
        if dtype == DType::F32 {
            with_isa!(simd, |isa| for (row, &start) in starts.iter().enumerate() {
                copy_row(isa, value.data.cast::<f32>().add(row * columns), first.cast::<f32>().offset(start), columns);
            });
        } else {
            for_dtype!(dtype, store_elements(value, starts, columns, first));
        }
    }
}

unsafe fn store_elements<S: Stored>(value: Register, starts: &[isize], columns: usize, first: *mut u8) {
    // SAFETY: the caller vouches for the register, and for every element of the tile.
    unsafe {
        for (row, &start) in value.elements::<S::Held>(starts.len() * columns).chunks_exact(columns).zip(starts) {
            let stored = std::slice::from_raw_parts_mut(first.cast::<S>().offset(start), columns);
            stored.iter_mut().zip(row).for_each(|(element, &held)| *element = S::store(held));
        }
    }
}

//! The values of one instruction for the elements of a tile.

use std::{ptr, slice};

use super::tiling::TILE;
use crate::graph::DType;

/// A tile of the widest class, and an odd number of cache lines so that slots do not compete for cache sets.
pub const SLOT_BYTES: usize = TILE * 8 + 5 * 64;

/// How a register holds a type: booleans as the floats 0 and 1, and every integer as an `i64` wrapped to its range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    F32,
    F64,
    I64,
}

impl Class {
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F32 | DType::F16 | DType::Bool => Self::F32,
            DType::F64 => Self::F64,
            DType::U8 | DType::I8 | DType::I32 | DType::I64 => Self::I64,
        }
    }

    /// The type that is stored just as this class holds it.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::I64 => DType::I64,
        }
    }
}

/// A tile's rows one after the other: in a slot, or in place in an input or the output.
#[derive(Clone, Copy)]
pub struct Register {
    pub data: *mut u8,
    pub class: Class,
}

impl Register {
    pub const UNSET: Self = Self { data: ptr::null_mut(), class: Class::F32 };

    /// # Safety
    /// It holds `len` elements of `T`, which nothing writes while the slice lives.
    pub unsafe fn elements<'a, T>(self, len: usize) -> &'a [T] {
        // SAFETY: passed on to the caller.
        unsafe { slice::from_raw_parts(self.data.cast(), len) }
    }

    /// # Safety
    /// It has room for `len` elements of `T`, which nothing else touches while the slice lives.
    pub unsafe fn elements_mut<'a, T>(self, len: usize) -> &'a mut [T] {
        // SAFETY: passed on to the caller.
        unsafe { slice::from_raw_parts_mut(self.data.cast(), len) }
    }
}

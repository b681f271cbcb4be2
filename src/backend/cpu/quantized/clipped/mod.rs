//! Exact products of bytes on x86 CPUs without VNNI, whose `pmaddubsw` sums two products in 16 bits and saturates.
//!
//! Quantisers scale a tensor for its rare extremes, so nearly all codes lie close to the zero point. A block of rows is
//! clipped to a window of 128 codes, in which no pair of products saturates, or of 64, in which not even four do. What
//! clipping cuts off is listed, and multiplied on its own. A block with too many such outliers is widened to int16.

mod kernel;
mod rows;

pub use kernel::multiply;
pub use rows::{ClippedRows, scratch_bytes};

/// How a block of rows is multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    /// Codes below 64: four products are summed in 16 bits.
    Quads,
    /// Codes below 128.
    Pairs,
    /// Any codes, as int16: the even ones of all rows, and then the odd ones.
    Widened,
}

/// What clipping took from one code, ready to be broadcast.
#[derive(Clone, Copy)]
#[repr(C)]
struct Outlier {
    row: u32,
    /// The group of four codes that it lies in.
    step: u32,
    /// Its magnitude, in its own byte of that group.
    magnitude: i32,
    /// Two int16 of 1 or -1.
    signs: i32,
}

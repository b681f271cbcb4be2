//! Products of bfloat16 factors, summed in float32, with AVX-512 BF16.
//!
//! Each 32-bit word holds two neighbours along the depth. A tile holds a cache line of each of its rows in turn.

use super::grid::Prefetcher;
use super::prepared::{F32x16, Operands};
use super::{PANEL, Rows, Sink, each_of_tile};
use crate::backend::cpu::simd::{Avx512, Isa, Simd, Vector};

/// Words in a chunk of a row.
const CHUNK: usize = 16;

pub fn is_available(simd: Simd) -> bool {
    matches!(simd, Simd::Avx512(_)) && is_x86_feature_detected!("avx512bf16")
}

/// Prepares one tile.
///
/// # Safety
/// [`is_available`], the rows are `depth` long, and `tile` has room for them.
#[inline(always)]
pub unsafe fn prepare(isa: Avx512, rows: Rows<'_>, depth: usize, mut tile: *mut f32) {
    for at in (0..depth).step_by(2 * CHUNK) {
        let mut source = rows.start.wrapping_add(at);
        for _ in 0..rows.count {
            // SAFETY: passed on to the caller.
            unsafe {
                let low = isa.load_up_to(source, depth - at);
                let high = isa.load_up_to(source.wrapping_add(CHUNK), (depth - at).saturating_sub(CHUNK));
                low.to_bf16_with(high).store(tile);
            }
            source = source.wrapping_add(rows.pitch);
            tile = tile.wrapping_add(CHUNK);
        }
    }
}

/// The sums of a register tile, with their bias.
///
/// # Safety
/// [`is_available`], and the operands hold so many rows and panels.
#[inline(always)]
pub unsafe fn sums<const R: usize, const V: usize>(
    isa: Avx512,
    operands: Operands,
    sink: &Sink,
    ahead: &mut Prefetcher,
) -> [[F32x16; V]; R] {
    let Operands { tile, mut right, depth, .. } = operands;
    let mut sums = [[isa.zero(); V]; R];
    // SAFETY: passed on to the caller.
    unsafe {
        each_of_tile!(R, V, |row, vector| sums[row][vector] = sink.bias(isa, vector * PANEL));
        let mut chunk = tile;
        let mut words = depth.div_ceil(2);
        while words > 0 {
            let width = words.min(CHUNK);
            for index in 0..width {
                ahead.step::<true>();
                let weights = operands.lines::<V>(isa, right);
                each_of_tile!(R, V, |row, vector| {
                    let left = isa.splat(*chunk.add(row * CHUNK + index));
                    sums[row][vector] = sums[row][vector].add_bf16_products(weights[vector], left);
                });
                right = right.add(PANEL);
            }
            chunk = chunk.wrapping_add(R * CHUNK);
            words -= width;
        }
    }
    sums
}

//! The int8 GEMM on Intel's AMX: tiles of 16 rows by 16 filters, 64 deep. Its weights are the strips of AVX-512 VNNI.

use super::SLAB;
use super::gemm::Product;
use crate::backend::cpu::simd::amx::{TILE_ROWS, Tiles, add_products, load, store};
use crate::backend::cpu::simd::prefetch;

pub const TILE_DEPTH: usize = 64;
const TILE_FILTERS: usize = 16;
/// Layers with shorter filters are small enough to stay in the cache.
const LEAST_PREFETCHED_DEPTH: usize = 512;

/// # Safety
/// As for [`super::gemm::multiply`], with whole tiles, the count of rows rounded up to [`TILE_ROWS`], and a depth that
/// is a multiple of [`TILE_DEPTH`].
pub unsafe fn multiply(_: &Tiles, product: Product) {
    let row_tiles = product.row_count.div_ceil(TILE_ROWS);
    let lines_ahead = if product.depth >= LEAST_PREFETCHED_DEPTH { TILE_FILTERS } else { 0 };
    for strip in (0..product.strips).step_by(2) {
        for tile in (0..row_tiles).step_by(2) {
            let part = Product {
                rows: product.rows.wrapping_add(tile * TILE_ROWS * product.row_pitch),
                weights: product.weights.wrapping_add(strip * product.strip_bytes),
                initial: product.initial.wrapping_add(strip * TILE_FILTERS),
                sums: product.sums.wrapping_add(tile * TILE_ROWS * SLAB + strip * TILE_FILTERS),
                ..product
            };
            let ahead = part.weights.wrapping_add((2 + tile / 2) * product.strip_bytes);
            // SAFETY: passed on to the caller.
            unsafe { square(part, tile + 1 < row_tiles, strip + 1 < product.strips, ahead, lines_ahead) };
        }
    }
}

/// Up to two tiles of rows times up to two strips. Each step fetches so many cache lines of a later strip.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn square(product: Product, is_tall: bool, is_wide: bool, mut ahead: *const u8, lines_ahead: usize) {
    const SUM_PITCH: usize = 4 * SLAB;
    let Product { mut rows, row_pitch, mut weights, strip_bytes, initial, sums, .. } = product;
    let second_initial = initial.wrapping_add(if is_wide { TILE_FILTERS } else { 0 });
    // SAFETY: passed on to the caller.
    unsafe {
        load!(0, initial, 0usize);
        load!(1, second_initial, 0usize);
        load!(2, initial, 0usize);
        load!(3, second_initial, 0usize);
        for _ in 0..product.depth / TILE_DEPTH {
            for line in 0..lines_ahead {
                prefetch(ahead.wrapping_add(64 * line).cast());
            }
            ahead = ahead.wrapping_add(64 * lines_ahead);
            let lower = is_tall.then_some(rows.wrapping_add(TILE_ROWS * row_pitch));
            let second = is_wide.then_some(weights.wrapping_add(strip_bytes));
            add_products!("tdpbusd", [rows, lower], row_pitch, [weights, second]);
            rows = rows.add(TILE_DEPTH);
            weights = weights.add(TILE_DEPTH * TILE_FILTERS);
        }
        store!(0, sums, SUM_PITCH);
        if is_wide {
            store!(1, sums.add(TILE_FILTERS), SUM_PITCH);
        }
        if is_tall {
            store!(2, sums.add(TILE_ROWS * SLAB), SUM_PITCH);
            if is_wide {
                store!(3, sums.add(TILE_ROWS * SLAB + TILE_FILTERS), SUM_PITCH);
            }
        }
    }
}

//! Products of bfloat16 factors in AMX's tiles, summed in float32.
//!
//! Sixteen cache lines of a panel are one tile as they lie. Prepared rows are in order, and padded to whole tiles' depth.

use super::grid::{Grid, Prefetcher};
use super::tiles::AMX_ROWS;
use super::{AMX_FETCHES, PANEL, PackedShape, Rows, bf16};
use crate::backend::cpu::simd::amx::{Amx, TILE_ROWS, add_products, store};
use crate::backend::cpu::simd::{Avx512, Simd, outlined};

/// The sums of a square on their way from the tiles to the sink.
#[repr(align(64))]
struct Sums([[f32; 2 * PANEL]; AMX_ROWS]);

pub fn is_available(simd: Simd) -> bool {
    bf16::is_available(simd) && Amx::request().is_some()
}

/// # Safety
/// As for [`super::PackedMatrices::prepare`].
pub unsafe fn prepare(isa: Avx512, shape: &PackedShape, rows: Rows<'_>, scratch: *mut f32) {
    let pitch = shape.prepared_floats();
    outlined!(
        isa,
        for row in 0..rows.count {
            let source = Rows::new(rows.start.wrapping_add(row * rows.pitch), 0, 1);
            // SAFETY: passed on to the caller.
            unsafe { bf16::prepare(isa, source, shape.depth, scratch.add(row * pitch)) };
        }
    );
}

/// # Safety
/// As for [`super::multiply`].
pub unsafe fn multiply(isa: Avx512, grid: &Grid<'_>, prefetcher: &mut Prefetcher) {
    const SUM_PITCH: usize = size_of::<[f32; 2 * PANEL]>();
    let Grid { rows, panels, width, .. } = *grid;
    let amx = Amx::request().expect("the arithmetic runs on this CPU");
    let _tiles = amx.configure([rows.count, rows.count.saturating_sub(TILE_ROWS)]);
    let is_tall = rows.count > TILE_ROWS;
    let is_wide = width > 1;
    let mut memory = std::mem::MaybeUninit::<Sums>::uninit();
    let mut ahead = *prefetcher;
    // SAFETY: the caller vouches for the rows and the panels, and only sums that a tile has stored are read.
    outlined!(isa, unsafe {
        let sums = (&raw mut (*memory.as_mut_ptr()).0).cast::<f32>();
        grid.for_each_tile(
            #[inline(always)]
            |mut left, mut right, sink, columns| {
                sink.prefetch(rows.count, width * PANEL);
                std::arch::asm!("tilezero tmm0; tilezero tmm1; tilezero tmm2; tilezero tmm3", options(nostack, nomem));
                for _ in 0..panels.depth.div_ceil(panels.arithmetic.depth_step()) {
                    for _ in 0..AMX_FETCHES {
                        ahead.step::<true>();
                    }
                    let lower = is_tall.then_some(left.wrapping_add(TILE_ROWS * rows.pitch));
                    let second = is_wide.then_some(right.wrapping_add(panels.pitch));
                    add_products!("tdpbf16ps", [left, lower], 4 * rows.pitch, [right, second]);
                    left = left.add(PANEL);
                    right = right.add(TILE_ROWS * PANEL);
                }
                store!(0, sums, SUM_PITCH);
                store!(1, sums.add(PANEL), SUM_PITCH);
                if is_tall {
                    store!(2, sums.add(TILE_ROWS * 2 * PANEL), SUM_PITCH);
                    store!(3, sums.add(TILE_ROWS * 2 * PANEL + PANEL), SUM_PITCH);
                }
                sink.store_sums(isa, Rows::new(sums, 2 * PANEL, rows.count), columns.min(width * PANEL));
            },
        );
    });
    *prefetcher = ahead;
}

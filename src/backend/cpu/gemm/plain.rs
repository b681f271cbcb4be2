//! The ordinary register tile: a few rows, each broadcast against several vectors of columns.

use super::{Lookahead, PANEL, Strip, each_of_tile, specialize};
use crate::backend::cpu::simd::{Isa, Vector, outlined};

/// The most panels of a tile.
pub const MAX_PANELS: usize = 4;

/// Vectors of sums that leave registers for a row of weights and a broadcast.
const fn accumulators(lanes: usize) -> usize {
    match lanes {
        16 => 24,
        8 => 12,
        _ if cfg!(target_arch = "aarch64") => 24,
        _ => 8,
    }
}

pub const fn tile_rows(lanes: usize) -> usize {
    if accumulators(lanes) == 8 { 2 } else { 6 }
}

/// Of the widest tile that has several rows.
const fn tile_columns(lanes: usize) -> usize {
    if lanes == PANEL { MAX_PANELS * PANEL } else { PANEL }
}

/// Whether all tiles of one height go in one call, panel by panel: where one tile spans the columns, or narrow tiles
/// have such short sums that a call for each would cost a tenth of their time.
pub const fn joins_tiles(lanes: usize, columns: usize, depth: usize) -> bool {
    columns <= tile_columns(lanes) || lanes < PANEL && depth <= 128
}

/// As many prefetches as a step of the widest tile has time for.
pub const fn streams(lanes: usize) -> usize {
    if lanes == PANEL { 3 } else { 1 }
}

/// # Safety
/// As for [`super::multiply`].
#[inline(always)]
pub unsafe fn multiply<I: Isa>(isa: I, strip: &Strip<'_>) {
    let per_panel = PANEL / I::LANES;
    // Narrow vectors fill the registers with one panel, unless there is a single row.
    let most = if I::LANES == PANEL || strip.rows.count == 1 { MAX_PANELS.min(8 / per_panel) } else { 1 };
    let (mut panel, panels) = (0, strip.panels.columns.div_ceil(PANEL));
    let mut ahead = strip.ahead;
    while panel < panels {
        let left = panels - panel;
        // Three and two panels are quicker than four and one.
        let count = if most == 4 && left == 5 { 3 } else { left.min(most) };
        let is_half_empty = strip.panels.columns - panel * PANEL <= PANEL / 2;
        let vectors = if is_half_empty { per_panel.div_ceil(2) } else { count * per_panel };
        specialize!(strip.rows.count => R in [1, 2, 3, 4, 5, 6] {
            specialize!(vectors => V in [1, 2, 3, 4, 6, 8] {
                if const { is_tile(I::LANES, R, V) } {
                    outlined!(isa, for index in 0..strip.tiles {
                        // SAFETY: passed on to the caller.
                        unsafe { tile::<I, R, V>(isa, strip, index, panel, ahead) };
                    });
                }
            })
        });
        ahead.advance(count * strip.panels.depth);
        panel += count;
    }
}

/// Whether [`multiply`] ever asks for this tile; no code is made for the others.
const fn is_tile(lanes: usize, rows: usize, vectors: usize) -> bool {
    let columns = vectors * lanes;
    let widest = if rows == 1 { MAX_PANELS * PANEL } else { tile_columns(lanes) };
    rows <= tile_rows(lanes) && (columns.is_multiple_of(PANEL) || columns == PANEL / 2) && columns <= widest
}

#[inline(always)]
unsafe fn tile<I: Isa, const R: usize, const V: usize>(
    isa: I,
    strip: &Strip<'_>,
    index: usize,
    panel: usize,
    mut ahead: Lookahead,
) {
    let (rows, panels, sink) = (strip.rows, strip.panels, strip.sink.at(index * R, panel * PANEL));
    ahead.at = ahead.at.wrapping_byte_add(index * streams(I::LANES) * ahead.apart);
    // SAFETY: the caller vouches for R rows, and for the panels that V vectors span.
    unsafe {
        sink.prefetch(R, V * I::LANES);
        let mut right = panels.start.add(panel * panels.pitch);
        let mut sums = [[isa.zero(); V]; R];
        each_of_tile!(R, V, |row, vector| sums[row][vector] = sink.bias(isa, vector * I::LANES));
        for &run in rows.runs {
            let mut left = rows.start.add(index * R * rows.pitch + run);
            for _ in 0..strip.run_length {
                let mut weights = [isa.zero(); V];
                for (vector, weights) in weights.iter_mut().enumerate() {
                    let column = vector * I::LANES;
                    *weights = isa.load(right.add(column / PANEL * panels.pitch + column % PANEL));
                }
                each_of_tile!(R, V, |row, vector| {
                    sums[row][vector] =
                        isa.splat(*left.add(row * rows.pitch)).mul_add(weights[vector], sums[row][vector]);
                });
                // A row or two read so fast that the hardware's own prefetching does best.
                if R > 2 {
                    ahead.fetch(0..streams(I::LANES));
                    ahead.advance(V * I::LANES / PANEL);
                }
                (left, right) = (left.add(1), right.add(PANEL));
            }
        }
        sink.store_tile(isa, sums, R, panels.columns - panel * PANEL);
    }
}

//! The float32 GEMM microkernel. Its register tile is a few rows, each broadcast against several vectors of columns.

use super::grid::{Grid, Prefetcher};
use super::{PANEL, each_of_tile, specialize};
use crate::backend::cpu::simd::{Isa, Vector, outlined};

/// The most panels of a tile.
const MAX_PANELS: usize = 4;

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

/// Narrow vectors fill the registers with one panel, unless there is a single row.
pub const fn tile_panels(lanes: usize, rows: usize) -> usize {
    match lanes {
        4 if rows == 1 => MAX_PANELS / 2,
        _ if lanes == PANEL || rows == 1 => MAX_PANELS,
        _ => 1,
    }
}

/// Whether [`multiply`] ever asks for this tile; no code is made for the others.
const fn is_tile(lanes: usize, rows: usize, vectors: usize) -> bool {
    let columns = vectors * lanes;
    let fits = columns <= PANEL * tile_panels(lanes, rows);
    rows <= tile_rows(lanes) && (columns.is_multiple_of(PANEL) || columns == PANEL / 2) && fits
}

/// # Safety
/// As for [`super::multiply`].
#[inline(always)]
pub unsafe fn multiply<I: Isa>(isa: I, grid: &Grid<'_>, ahead: &mut Prefetcher) {
    let per_panel = PANEL / I::LANES;
    let vectors = if grid.panels.columns <= PANEL / 2 { per_panel.div_ceil(2) } else { grid.width * per_panel };
    specialize!(grid.rows.count => R in [1, 2, 3, 4, 5, 6] {
        specialize!(vectors => V in [1, 2, 3, 4, 6, 8] {
            if const { is_tile(I::LANES, R, V) } {
                // SAFETY: passed on to the caller.
                outlined!(isa, unsafe { tiles::<I, R, V>(isa, grid, ahead) });
            } else {
                unreachable!("no tile of {R} rows and {V} vectors");
            }
        })
    });
}

/// # Safety
/// As for [`super::multiply`], with tiles of `R` rows and `V` vectors.
#[inline(always)]
unsafe fn tiles<I: Isa, const R: usize, const V: usize>(isa: I, grid: &Grid<'_>, prefetcher: &mut Prefetcher) {
    let Grid { rows, panels, .. } = *grid;
    let mut ahead = *prefetcher;
    let run_length = panels.depth / rows.runs.len();
    // Too few sums would each wait for their own last result, so every other step goes to a second set.
    let alternates = I::LANES == PANEL && R * V < 8;
    grid.for_each_tile(
        #[inline(always)]
        |first_row, mut right, sink, columns| {
            sink.prefetch(R, V * I::LANES);
            let mut sums = [[isa.zero(); V]; R];
            let mut others = [[isa.zero(); V]; R];
            // SAFETY: the caller vouches for R rows, and for the panels that V vectors span.
            unsafe {
                each_of_tile!(R, V, |row, vector| sums[row][vector] = sink.bias(isa, vector * I::LANES));
                // The rows of a first layer's window are mostly three long, which is too short for a loop.
                let has_short_runs = const { I::IS_TUNED && R > 2 && V * I::LANES <= 2 * PANEL } && run_length == 3;
                for &run in if has_short_runs { rows.runs } else { &[] } {
                    for at in 0..3 {
                        multiply_add(isa, &mut sums, (first_row.add(run + at), rows.pitch), (right, panels.pitch));
                        each_of_tile!(R, V, |row, vector| sums[row][vector] = sums[row][vector].settled());
                        right = right.add(PANEL);
                    }
                }
                for &run in if has_short_runs { &[] } else { rows.runs } {
                    let mut left = first_row.add(run);
                    let end = right.add(run_length * PANEL);
                    if const { I::LANES == 8 && R > 2 } {
                        unrolled_steps(
                            isa,
                            &mut sums,
                            (left, rows.pitch),
                            (right, panels.pitch),
                            run_length,
                            &mut ahead,
                        );
                        right = end;
                        continue;
                    }
                    while right != end {
                        step(isa, &mut sums, (left, rows.pitch), (right, panels.pitch), &mut ahead);
                        left = left.add(1);
                        right = right.add(PANEL);
                        if alternates && right != end {
                            step(isa, &mut others, (left, rows.pitch), (right, panels.pitch), &mut ahead);
                            left = left.add(1);
                            right = right.add(PANEL);
                        }
                    }
                }
                if alternates {
                    each_of_tile!(R, V, |row, vector| sums[row][vector] = sums[row][vector] + others[row][vector]);
                }
                sink.store_rows(isa, sums, columns);
            }
        },
    );
    *prefetcher = ahead;
}

/// Takes `count` steps, four at a time. Eight lanes leave a step with so few multiply-adds that advancing each row's
/// address would take a third of its instructions.
///
/// # Safety
/// As for [`step`], for `count` columns of `left` and as many rows of `right`.
#[inline(always)]
unsafe fn unrolled_steps<I: Isa, const R: usize, const V: usize>(
    isa: I,
    sums: &mut [[I::Vector; V]; R],
    (mut left, row_pitch): (*const f32, usize),
    (mut right, panel_pitch): (*const f32, usize),
    count: usize,
    ahead: &mut Prefetcher,
) {
    macro_rules! steps {
        ($($at:literal),+) => {{
            $(
                // SAFETY: passed on to the caller.
                unsafe { multiply_add(isa, sums, (left.add($at), row_pitch), (right.add($at * PANEL), panel_pitch)) };
                each_of_tile!(R, V, |row, vector| sums[row][vector] = sums[row][vector].settled());
            )+
            let taken = [$($at),+].len();
            ahead.steps(taken);
            left = left.wrapping_add(taken);
            right = right.wrapping_add(taken * PANEL);
        }};
    }
    let end = right.wrapping_add(count * PANEL);
    let end_of_fours = right.wrapping_add(count / 4 * 4 * PANEL);
    while right != end_of_fours {
        steps!(0, 1, 2, 3);
    }
    while right != end {
        steps!(0);
    }
}

/// Adds the products of one column of rows with one row of panels. Each comes with its pitch.
///
/// # Safety
/// `left` has `R` rows, and `right` a row in each panel that `V` vectors span.
#[inline(always)]
unsafe fn multiply_add<I: Isa, const R: usize, const V: usize>(
    isa: I,
    sums: &mut [[I::Vector; V]; R],
    (left, row_pitch): (*const f32, usize),
    (right, panel_pitch): (*const f32, usize),
) {
    let mut weights = [isa.zero(); V];
    // SAFETY: passed on to the caller.
    unsafe {
        for (vector, weights) in weights.iter_mut().enumerate() {
            let column = vector * I::LANES;
            *weights = isa.load(right.add(column / PANEL * panel_pitch + column % PANEL));
        }
        each_of_tile!(R, V, |row, vector| {
            sums[row][vector] = isa.splat(*left.add(row * row_pitch)).mul_add(weights[vector], sums[row][vector]);
        });
    }
}

/// As [`multiply_add`], and fetches ahead.
///
/// # Safety
/// As for [`multiply_add`].
#[inline(always)]
unsafe fn step<I: Isa, const R: usize, const V: usize>(
    isa: I,
    sums: &mut [[I::Vector; V]; R],
    left: (*const f32, usize),
    right: (*const f32, usize),
    ahead: &mut Prefetcher,
) {
    // SAFETY: passed on to the caller.
    unsafe { multiply_add(isa, sums, left, right) };
    // A row or two read so fast that the hardware's own prefetching does best.
    match (R, V * I::LANES / PANEL) {
        (..=2, _) => {}
        (_, ..=1) => ahead.step::<false>(),
        _ => ahead.step::<true>(),
    }
}

//! The float32 GEMM microkernel. Its register tile is a few rows, each broadcast against several vectors of columns.

use super::grid::{Grid, Prefetcher};
use super::{PANEL, each_of_tile, specialize};
use crate::backend::cpu::simd::{Isa, Vector, outlined, unindexed};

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

/// Too few sums would each wait for their own last result, so every other step goes to a second set.
const fn alternates(lanes: usize, sums: usize) -> bool {
    lanes == PANEL && sums < 8
}

/// Calls [`multiply_add`] for each of the listed columns, one after the other.
macro_rules! steps {
    ($isa:expr, [$sums:expr, $others:expr], $rows:expr, $right:expr, [$($at:literal),+]) => {{
        let rows = $rows;
        $(
            let set = if const { alternates(I::LANES, R * V) && usize::is_multiple_of($at + 1, 2) } { &mut $others } else { &mut $sums };
            multiply_add($isa, set, rows, $right, $at);
            each_of_tile!(R, V, |row, vector| set[row][vector] = set[row][vector].settled());
        )+
    }};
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
    let alternates = const { alternates(I::LANES, R * V) };
    // Wide vectors take the tiles of few rows step by step, since those are bound by the weights' traffic.
    let unrolls = const { I::IS_TUNED && R > if I::LANES == PANEL { 4 } else { 2 } }
        && (I::LANES < PANEL || ahead.has_one_stream());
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
                    let left = row_starts::<I, R, V>(first_row.add(run), rows.pitch);
                    steps!(isa, [sums, others], left, (right, panels.pitch), [0, 1, 2]);
                    right = right.add(3 * PANEL);
                }
                for &run in if has_short_runs { &[] } else { rows.runs } {
                    let mut left = first_row.add(run);
                    let end = right.add(run_length * PANEL);
                    if unrolls {
                        let sets = [&mut sums, &mut others];
                        unrolled_steps(isa, sets, (left, rows.pitch), (right, panels.pitch), run_length, &mut ahead);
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

/// The address of each row. A tile of one vector has its multiply-adds read the rows, which takes plain addresses.
#[inline(always)]
fn row_starts<I: Isa, const R: usize, const V: usize>(first: *const f32, pitch: usize) -> [*const f32; R] {
    let mut starts = [first; R];
    for (row, start) in starts.iter_mut().enumerate() {
        *start = first.wrapping_add(row * pitch);
        if const { I::LANES == PANEL && V == 1 } {
            *start = unindexed(*start);
        }
    }
    starts
}

/// Takes `count` steps, four at a time. Advancing each row's address at every step would take up to a third of the
/// instructions, and more than a core has room for if it is narrow or shared with another thread.
///
/// # Safety
/// As for [`step`], for `count` columns of `left` and as many rows of `right`. The family is a tuned one.
#[inline(always)]
unsafe fn unrolled_steps<I: Isa, const R: usize, const V: usize>(
    isa: I,
    [sums, others]: [&mut [[I::Vector; V]; R]; 2],
    (mut left, row_pitch): (*const f32, usize),
    (mut right, panel_pitch): (*const f32, usize),
    count: usize,
    ahead: &mut Prefetcher,
) {
    let end = right.wrapping_add(count * PANEL);
    let end_of_fours = right.wrapping_add(count / 4 * 4 * PANEL);
    // SAFETY: passed on to the caller.
    unsafe {
        #[cfg(target_arch = "aarch64")]
        while const { V == 4 } && right != end_of_fours {
            let rows = row_starts::<I, R, V>(left, row_pitch).map(<*const f32>::cast);
            let weights = |step: usize, vector: usize| right.wrapping_add(step * PANEL + vector * I::LANES).cast();
            crate::backend::cpu::simd::lane_steps::<_, R, V, false>(sums, rows, weights);
            ahead.leap(2);
            ahead.leap(2);
            left = left.wrapping_add(4);
            right = right.wrapping_add(4 * PANEL);
        }
        while right != end_of_fours {
            steps!(isa, [*sums, *others], row_starts::<I, R, V>(left, row_pitch), (right, panel_pitch), [0, 1, 2, 3]);
            ahead.steps(4);
            left = left.wrapping_add(4);
            right = right.wrapping_add(4 * PANEL);
        }
        while right != end {
            steps!(isa, [*sums, *others], row_starts::<I, R, V>(left, row_pitch), (right, panel_pitch), [0]);
            ahead.steps(1);
            left = left.wrapping_add(1);
            right = right.wrapping_add(PANEL);
        }
    }
}

/// Adds the products of column `at` of the rows with that row of the panels.
///
/// # Safety
/// Each row has that column, and each panel that `V` vectors span has that row.
#[inline(always)]
unsafe fn multiply_add<I: Isa, const R: usize, const V: usize>(
    isa: I,
    sums: &mut [[I::Vector; V]; R],
    rows: [*const f32; R],
    (right, panel_pitch): (*const f32, usize),
    at: usize,
) {
    let mut weights = [isa.zero(); V];
    // SAFETY: passed on to the caller.
    unsafe {
        for (vector, weights) in weights.iter_mut().enumerate() {
            let column = vector * I::LANES;
            *weights = isa.load(right.add(at * PANEL + column / PANEL * panel_pitch + column % PANEL));
        }
        each_of_tile!(R, V, |row, vector| {
            sums[row][vector] = isa.splat(*rows[row].add(at)).mul_add(weights[vector], sums[row][vector]);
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
    unsafe { multiply_add(isa, sums, std::array::from_fn(|row| left.0.wrapping_add(row * left.1)), right, 0) };
    // A row or two read so fast that the hardware's own prefetching does best.
    match (R, V * I::LANES / PANEL) {
        (..=2, _) => {}
        (_, ..=1) => ahead.step::<false>(),
        _ => ahead.step::<true>(),
    }
}

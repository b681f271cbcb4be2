//! Products of float16 factors on Arm, in eight lanes. A tile is six rows by two panels.
//!
//! Sums are float16 over a stretch of the depth, and are then added up in float32. A panel has the 16 weights of each
//! step in order. A prepared tile is `[depth / 4, rows, 4]`, so that three registers hold four steps of all its rows.

use std::arch::{asm, is_aarch64_feature_detected};

use super::grid::{Grid, Prefetcher};
use super::tiles::F16_ROWS;
use super::{Arithmetic, PANEL, PackedShape, RowTiles, Rows};
use crate::backend::cpu::simd::{Isa, Neon, Simd};

/// The steps of one pass through the loop.
const STEPS: usize = 4;
/// The passes of a stretch. Each halving of its 64 steps would cost a further twelfth of the time.
const STRETCH: usize = 16;

type Sums = [[f32; 2 * PANEL]; F16_ROWS];

pub fn is_available(simd: Simd) -> bool {
    matches!(simd, Simd::Neon(_)) && is_aarch64_feature_detected!("fp16")
}

/// # Safety
/// As for [`super::PackedMatrices::prepare`].
pub unsafe fn prepare(isa: Neon, shape: &PackedShape, rows: Rows<'_>, scratch: *mut f32) {
    let row_tiles = RowTiles::new(Arithmetic::F16, Simd::Neon(isa), rows.count, shape.panels());
    for tile in (0..row_tiles.tiles).map(|tile| row_tiles.rows(tile)) {
        let start = scratch.wrapping_add(tile.start * shape.prepared_floats()).cast::<u64>();
        for (place, row) in tile.clone().enumerate() {
            for (pass, at) in (0..shape.depth).step_by(STEPS).enumerate() {
                // SAFETY: passed on to the caller.
                unsafe {
                    let floats = isa.load_up_to(rows.start.add(row * rows.pitch + at), shape.depth - at);
                    floats.store_as_float16(start.add(pass * tile.len() + place).cast());
                }
            }
        }
    }
}

/// # Safety
/// As for [`super::multiply`].
pub unsafe fn multiply(isa: Neon, grid: &Grid<'_>, ahead: &mut Prefetcher) {
    let Grid { rows, panels, width, .. } = *grid;
    let passes = panels.depth.div_ceil(STEPS);
    let pass_floats = rows.count * STEPS / 2;
    grid.for_each_tile(|left, right, sink, columns| {
        sink.prefetch(rows.count, width * PANEL);
        let mut sums: Sums = [[0.0; 2 * PANEL]; F16_ROWS];
        // SAFETY: the caller vouches for the tile and the panels. A single panel is taken twice.
        unsafe {
            for first in (0..passes).step_by(STRETCH) {
                let count = STRETCH.min(passes - first);
                ahead.steps(count);
                let weights = right.add(first * STEPS * PANEL / 2);
                let both = [weights, weights.add((width - 1) * panels.pitch)];
                add_stretch(&mut sums, left.add(first * pass_floats), pass_floats, both, count);
            }
            sink.store_sums(isa, Rows::new(sums.as_ptr().cast(), 2 * PANEL, rows.count), columns.min(width * PANEL));
        }
    });
}

/// One step of one register of weights, into its sums in the six rows.
macro_rules! column {
    ($weights:literal, $even:literal $odd:literal, $a:literal $b:literal $c:literal $d:literal $e:literal $f:literal) => {
        concat!(
            concat!("fmla v", $a, ".8h, v", $weights, ".8h, v0.h[", $even, "]\n"),
            concat!("fmla v", $b, ".8h, v", $weights, ".8h, v0.h[", $odd, "]\n"),
            concat!("fmla v", $c, ".8h, v", $weights, ".8h, v1.h[", $even, "]\n"),
            concat!("fmla v", $d, ".8h, v", $weights, ".8h, v1.h[", $odd, "]\n"),
            concat!("fmla v", $e, ".8h, v", $weights, ".8h, v2.h[", $even, "]\n"),
            concat!("fmla v", $f, ".8h, v", $weights, ".8h, v2.h[", $odd, "]\n"),
        )
    };
}

/// One step, whose factors are in these lanes. Each panel's weights load while the other's are multiplied.
macro_rules! step {
    ($even:literal $odd:literal, $load_next:literal) => {
        concat!(
            "ldp q6, q7, [{second}], #32\n",
            column!(4, $even $odd, 8 12 16 20 24 28),
            column!(5, $even $odd, 9 13 17 21 25 29),
            $load_next,
            "\n",
            column!(6, $even $odd, 10 14 18 22 26 30),
            column!(7, $even $odd, 11 15 19 23 27 31),
        )
    };
}

/// Adds the products of so many passes, at least one, to the sums. The intrinsics for float16 are not stable.
///
/// # Safety
/// The CPU has this feature. Six rows' factors are readable at each pass of the tile, and its weights in both panels.
#[target_feature(enable = "neon,fp16")]
unsafe fn add_stretch(sums: &mut Sums, tile: *const f32, pass_floats: usize, panels: [*const f32; 2], passes: usize) {
    // SAFETY: passed on to the caller; all registers that it changes are named.
    unsafe {
        asm!(
            ".irp sum, 8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            "movi v\\sum\\().16b, #0",
            ".endr",
            "2:",
            "ldp q4, q5, [{first}], #32",
            "ldp q0, q1, [{tile}]",
            "ldr q2, [{tile}, #32]",
            "add {tile}, {tile}, {pass_bytes}",
            "subs {passes}, {passes}, #1",
            step!(0 4, "ldp q4, q5, [{first}], #32"),
            step!(1 5, "ldp q4, q5, [{first}], #32"),
            step!(2 6, "ldp q4, q5, [{first}], #32"),
            step!(3 7, ""),
            "b.ne 2b",
            ".irp sum, 8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            "ldp q0, q1, [{sums}]",
            "fcvtl v2.4s, v\\sum\\().4h",
            "fcvtl2 v3.4s, v\\sum\\().8h",
            "fadd v0.4s, v0.4s, v2.4s",
            "fadd v1.4s, v1.4s, v3.4s",
            "stp q0, q1, [{sums}], #32",
            ".endr",
            sums = inout(reg) sums.as_mut_ptr() => _,
            tile = inout(reg) tile => _,
            pass_bytes = in(reg) 4 * pass_floats,
            first = inout(reg) panels[0] => _,
            second = inout(reg) panels[1] => _,
            passes = inout(reg) passes => _,
            out("v0") _, out("v1") _, out("v2") _, out("v3") _, out("v4") _, out("v5") _, out("v6") _, out("v7") _,
            out("v8") _, out("v9") _, out("v10") _, out("v11") _, out("v12") _, out("v13") _, out("v14") _, out("v15") _,
            out("v16") _, out("v17") _, out("v18") _, out("v19") _, out("v20") _, out("v21") _, out("v22") _, out("v23") _,
            out("v24") _, out("v25") _, out("v26") _, out("v27") _, out("v28") _, out("v29") _, out("v30") _, out("v31") _,
            options(nostack),
        );
    }
}

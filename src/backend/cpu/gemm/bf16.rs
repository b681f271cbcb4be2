//! Products of bfloat16 factors, summed in float32, with AVX-512 BF16.
//!
//! Each 32-bit word holds two neighbours along the depth. A tile holds a cache line of each of its rows in turn.

use super::{PANEL, Rows, Strip, specialize};
use crate::backend::cpu::simd::{Avx512, Isa, Simd, Vector};

/// Words in a chunk of a row.
const CHUNK: usize = 16;

pub fn is_available(simd: Simd) -> bool {
    matches!(simd, Simd::Avx512(_)) && is_x86_feature_detected!("avx512bf16")
}

fn token(simd: Simd) -> Avx512 {
    let Simd::Avx512(isa) = simd else { unreachable!("bfloat16 needs AVX-512") };
    isa
}

/// Prepares one tile.
///
/// # Safety
/// [`is_available`], the rows are `depth` long, and `tile` has room for them.
#[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")]
pub unsafe fn prepare(simd: Simd, rows: Rows<'_>, depth: usize, tile: *mut f32) {
    let isa = token(simd);
    for row in 0..rows.count {
        for (chunk, at) in (0..depth).step_by(2 * CHUNK).enumerate() {
            let source = rows.start.wrapping_add(row * rows.pitch + at);
            // SAFETY: passed on to the caller.
            unsafe {
                let low = isa.load_up_to(source, depth - at);
                let high = isa.load_up_to(source.wrapping_add(CHUNK), (depth - at).saturating_sub(CHUNK));
                low.to_bf16_with(high).store(tile.add((chunk * rows.count + row) * CHUNK));
            }
        }
    }
}

/// # Safety
/// As for [`super::multiply`].
pub unsafe fn multiply(simd: Simd, strip: &Strip<'_>) {
    specialize!(strip.rows.count => R in [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16] {
        // SAFETY: passed on to the caller.
        unsafe { tiles::<R>(token(simd), strip) }
    })
}

#[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")]
unsafe fn tiles<const R: usize>(isa: Avx512, strip: &Strip<'_>) {
    let (panels, mut right) = (strip.panels, strip.panels.start);
    let mut ahead = strip.ahead;
    for column in (0..panels.columns).step_by(PANEL) {
        let sink = strip.sink.at(0, column);
        // SAFETY: the caller vouches for a prepared tile of R rows, and for the panels.
        unsafe {
            sink.prefetch(R, PANEL);
            let mut sums = [[sink.bias(isa, 0)]; R];
            let (mut chunk, mut words) = (strip.rows.start, panels.depth.div_ceil(2));
            while words > 0 {
                let width = words.min(CHUNK);
                for index in 0..width {
                    let weights = isa.load(right);
                    for (row, [sum]) in sums.iter_mut().enumerate() {
                        *sum = sum.add_bf16_products(weights, isa.splat(*chunk.add(row * CHUNK + index)));
                    }
                    ahead.fetch(0..3);
                    ahead.advance(1);
                    right = right.add(PANEL);
                }
                (chunk, words) = (chunk.add(R * CHUNK), words - width);
            }
            sink.store_tile(isa, sums, R, panels.columns - column);
        }
    }
}

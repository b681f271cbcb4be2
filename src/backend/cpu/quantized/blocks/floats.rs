//! Multiplies float activations as they are. A group of weights at a time is decoded into the first-level cache.

use super::{Format, MOST_GROUP, Panel, WIDTH};
use crate::backend::cpu::quantized::SLAB;
use crate::backend::cpu::simd::integers::IntegerIsa;
use crate::backend::cpu::simd::{Simd, Vector, with_isa};

/// The weights of a group, for each of its channels.
type Decoded<V> = [[V; WIDTH]; MOST_GROUP];

/// # Safety
/// The panel describes valid memory in this format, and its sums are this thread's.
pub unsafe fn multiply(simd: Simd, format: &Format, panel: Panel) {
    // SAFETY: passed on to the caller.
    with_isa!(simd, |isa| unsafe { groups(isa, *format, panel) });
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn groups<I: IntegerIsa>(isa: I, format: Format, panel: Panel) {
    let mut decoded = [[isa.zero(); WIDTH]; MOST_GROUP];
    let mut weights = panel.weights;
    let mut first = 0;
    for _ in 0..format.blocks {
        let header = weights;
        weights = weights.wrapping_add(format.header_bytes());
        for _ in 0..format.groups_per_block {
            let channels = format.depth.saturating_sub(first).min(format.group);
            let mut row = 0;
            // SAFETY: passed on to the caller.
            unsafe {
                weights = match format.has_nibbles {
                    true => decode::<I, 8>(isa, &format, header, weights, &mut decoded),
                    false => decode::<I, 4>(isa, &format, header, weights, &mut decoded),
                };
                let decoded = &decoded[..channels];
                while row < panel.row_count {
                    let floats = panel.rows.cast::<f32>().wrapping_add(row * format.depth + first);
                    let sums = panel.sums.add(row * SLAB);
                    row += match panel.row_count - row {
                        6.. => tile::<I, 6>(isa, decoded, floats, format.depth, sums),
                        2.. => tile::<I, 2>(isa, decoded, floats, format.depth, sums),
                        _ => tile::<I, 1>(isa, decoded, floats, format.depth, sums),
                    };
                }
            }
            first += format.group;
        }
    }
}

/// Decodes a group whose words hold `PER_WORD` codes, and gives the end of its weights.
///
/// # Safety
/// The group's block starts at `header`, and its weights at `weights`.
#[inline(always)]
unsafe fn decode<I: IntegerIsa, const PER_WORD: usize>(
    isa: I,
    format: &Format,
    header: *const u8,
    weights: *const u8,
    decoded: &mut Decoded<I::Vector>,
) -> *const u8 {
    let mask = isa.splat_word(if PER_WORD == 8 { 0xf } else { 0xff });
    let words = weights.cast::<i32>();
    let steps = format.group / PER_WORD;
    for vector in 0..WIDTH {
        // SAFETY: passed on to the caller.
        let (scales, zero_points) = unsafe { format.parameters(isa, header, vector) };
        for (step, channels) in decoded.as_chunks_mut::<PER_WORD>().0[..steps].iter_mut().enumerate() {
            // SAFETY: passed on to the caller.
            let mut word = unsafe { isa.load_words(words.add((step * WIDTH + vector) * I::LANES)) };
            for index in 0..PER_WORD {
                let channel = if PER_WORD == 8 { index / 2 + index % 2 * 4 } else { index };
                channels[channel][vector] = (isa.to_floats(isa.and_words(word, mask)) - zero_points) * scales;
                for _ in 0..8 / PER_WORD {
                    word = isa.drop_nibble(word);
                }
            }
        }
    }
    words.wrapping_add(steps * WIDTH * I::LANES).cast()
}

/// Adds the products of `R` rows with the decoded weights to their sums, and gives that count.
///
/// # Safety
/// Each row has a float for each channel, and the sums are valid and this thread's.
#[inline(always)]
unsafe fn tile<I: IntegerIsa, const R: usize>(
    isa: I,
    decoded: &[[I::Vector; WIDTH]],
    floats: *const f32,
    pitch: usize,
    sums: *mut f32,
) -> usize {
    let mut totals = [[isa.zero(); WIDTH]; R];
    // SAFETY: passed on to the caller.
    unsafe {
        for (channel, weights) in decoded.iter().enumerate() {
            for (row, totals) in totals.iter_mut().enumerate() {
                let x = isa.splat(*floats.add(row * pitch + channel));
                for (total, &weight) in totals.iter_mut().zip(weights) {
                    *total = x.mul_add(weight, *total);
                }
            }
        }
        for (row, totals) in totals.iter().enumerate() {
            for (vector, &total) in totals.iter().enumerate() {
                let sum = sums.add(row * SLAB + vector * I::LANES);
                (isa.load(sum) + total).store(sum);
            }
        }
    }
    R
}

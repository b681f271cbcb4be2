//! Depthwise windows over register tiles of a few neighbouring pixels. Each input is loaded once, and goes into all
//! the sums of the tile that it belongs to.

use super::Line;
use crate::backend::cpu::gemm::PANEL;
use crate::backend::cpu::image::inside;
use crate::backend::cpu::simd::{Isa, Vector};

/// A line in tiles of `PIXELS` by `VECTORS`, for windows `SIZE` wide.
///
/// # Safety
/// The line is of a layer with this window and so many channels, and its outputs are this thread's. A tile's vectors
/// divide a panel and, if they are several, the channels.
#[inline(always)]
pub unsafe fn depthwise_tiles<
    I: Isa,
    const SIZE: usize,
    const STRIDE: usize,
    const PIXELS: usize,
    const VECTORS: usize,
>(
    isa: I,
    channels: usize,
    line: &Line<'_>,
) {
    let columns = line.columns;
    let span = (PIXELS - 1) * STRIDE + SIZE;
    for x in (0..columns.outputs).step_by(PIXELS) {
        let first = columns.first + (x * STRIDE) as isize;
        let sink = line.sink.at(x, 0);
        let valid = inside(first, 1, span, columns.count);
        let mask = (1u32 << valid.end) - (1 << valid.start);
        let start = (first * columns.pitch as isize).wrapping_add_unsigned(columns.offset);
        let mut channel = 0;
        while channel < channels {
            let count = channels - channel;
            let mut weights = line.weights.wrapping_add(channel / PANEL * line.panel_pitch + channel % PANEL);
            // SAFETY: only pixels inside the image are read, and only those inside the output are written.
            unsafe {
                let mut bias = [isa.zero(); VECTORS];
                for (vector, bias) in bias.iter_mut().enumerate() {
                    *bias = sink.bias(isa, channel + vector * I::LANES);
                }
                let mut sums = [bias; PIXELS];
                macro_rules! add_rows {
                    ($mask:expr, $count:expr) => {
                        for &row in line.rows {
                            let source = (row.wrapping_offset(start).wrapping_add(channel), columns.pitch);
                            add_row::<I, SIZE, STRIDE, PIXELS, VECTORS>(isa, &mut sums, source, weights, $mask, $count);
                            weights = weights.add(SIZE * PANEL);
                        }
                    };
                }
                let lanes = if VECTORS > 1 { I::LANES } else { count };
                if lanes >= I::LANES && valid.len() == span {
                    add_rows!(u32::MAX, I::LANES);
                } else {
                    add_rows!(mask, lanes);
                }
                sink.at(0, channel).store_tile(isa, sums, columns.outputs - x, count);
            }
            channel += VECTORS * I::LANES;
        }
    }
}

/// Adds one row of taps to each sum. `mask` has a bit for each input pixel that exists.
///
/// # Safety
/// Each of those pixels has `lanes` channels, or a whole vector, for each of the tile's vectors. `weights` has a row of a
/// panel for each tap.
#[inline(always)]
unsafe fn add_row<I: Isa, const SIZE: usize, const STRIDE: usize, const PIXELS: usize, const VECTORS: usize>(
    isa: I,
    sums: &mut [[I::Vector; VECTORS]; PIXELS],
    (source, pitch): (*const f32, usize),
    weights: *const f32,
    mask: u32,
    lanes: usize,
) {
    for vector in 0..VECTORS {
        let mut taps = [isa.zero(); SIZE];
        for (tap, weight) in taps.iter_mut().enumerate() {
            // SAFETY: passed on to the caller.
            *weight = unsafe { isa.load(weights.add(tap * PANEL + vector * I::LANES)) };
        }
        // Spelled out, since the compiler would not unroll so long a loop and the sums would leave their registers.
        macro_rules! add_pixels {
            ($($pixel:literal)+) => {$(
                if $pixel < (PIXELS - 1) * STRIDE + SIZE && mask >> $pixel & 1 == 1 {
                    let address = source.wrapping_add(pitch * $pixel + vector * I::LANES);
                    // SAFETY: the pixel exists.
                    let value = unsafe { isa.load_up_to(address, lanes) }.settled();
                    for (output, sum) in sums.iter_mut().enumerate() {
                        if let Some(&weight) = taps.get(usize::wrapping_sub($pixel, output * STRIDE)) {
                            sum[vector] = value.mul_add(weight, sum[vector]);
                        }
                    }
                }
            )+};
        }
        const { assert!((PIXELS - 1) * STRIDE + SIZE <= 17) };
        add_pixels!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
    }
}

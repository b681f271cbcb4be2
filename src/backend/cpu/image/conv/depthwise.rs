//! Convolution with one filter for each channel. Vectors run along the channels, and neighbouring outputs share loads.

use std::ops::Range;
use std::sync::Arc;

use super::{Filters, Machine, Parts};
use crate::Result;
use crate::backend::cpu::gemm::{Arithmetic, Matrices, PANEL, Shape, Sink};
use crate::backend::cpu::image::{Geometry, Images, Layer, inside};
use crate::backend::cpu::simd::{Isa, Vector, outlined, with_isa};

/// Output pixels in registers at once; most images are a multiple of 7 wide, or not far below one.
const RUN: usize = 7;

pub struct Depthwise(pub(super) Parts);

/// One output row.
struct Line<'a> {
    /// The input rows under its windows, and the weights of the first of them.
    rows: &'a [*const f32],
    weights: *const f32,
    panel_pitch: usize,
    sink: Sink,
}

impl Depthwise {
    pub(super) fn cycles(geometry: &Geometry, machine: &Machine) -> f32 {
        geometry.pixels() as f32 * machine.vector_cycles(geometry.channels, geometry.taps() as f32 + 4.0)
    }

    pub(super) fn pack(filters: &Filters<'_>) -> Result<Arc<Matrices>> {
        let geometry = &filters.sizes.geometry;
        filters.pack_in_order(Shape {
            arithmetic: Arithmetic::Plain,
            count: 1,
            depth: geometry.taps(),
            columns: geometry.filters,
        })
    }

    #[inline(always)]
    unsafe fn line<I: Isa>(&self, isa: I, line: &Line<'_>) {
        let window = &self.geometry().window[1];
        let unrolled = window.dilation == 1;
        // SAFETY: passed on to the caller.
        unsafe {
            match (window.size, window.stride) {
                (3, 1) if unrolled => outlined!(isa, self.sliding::<I, 3, 1, 9>(isa, line)),
                (3, 2) if unrolled => outlined!(isa, self.sliding::<I, 3, 2, 15>(isa, line)),
                (5, 1) if unrolled => outlined!(isa, self.sliding::<I, 5, 1, 11>(isa, line)),
                (5, 2) if unrolled => outlined!(isa, self.sliding::<I, 5, 2, 17>(isa, line)),
                (7, 1) if unrolled => outlined!(isa, self.sliding::<I, 7, 1, 13>(isa, line)),
                _ => outlined!(isa, self.tap_by_tap(isa, line)),
            }
        }
    }

    /// For windows `SIZE` wide, of which a run covers `SPAN` pixels.
    #[inline(always)]
    unsafe fn sliding<I: Isa, const SIZE: usize, const STRIDE: usize, const SPAN: usize>(
        &self,
        isa: I,
        line: &Line<'_>,
    ) {
        let Geometry { input, output, window, channels, .. } = *self.geometry();
        for x in (0..output[1]).step_by(RUN) {
            let (first, sink) = (window[1].source(x, 0), line.sink.at(x, 0));
            let valid = inside(first, 1, SPAN, input[1]);
            let mask = (1u32 << valid.end) - (1 << valid.start);
            for channel in (0..channels).step_by(I::LANES) {
                let count = channels - channel;
                let mut weights = line.weights.wrapping_add(channel / PANEL * line.panel_pitch + channel % PANEL);
                // SAFETY: only pixels inside the image are read, and only those inside the output are written.
                unsafe {
                    let mut sums = [sink.bias(isa, channel); RUN];
                    macro_rules! accumulate {
                        (|$pixel:ident, $source:ident| $load:expr) => {
                            for &row in line.rows {
                                let mut taps = [isa.zero(); SIZE];
                                for (tap, weight) in taps.iter_mut().enumerate() {
                                    *weight = isa.load(weights.add(tap * PANEL));
                                }
                                let mut $source = row.wrapping_offset(first * channels as isize).wrapping_add(channel);
                                let mut values = [isa.zero(); SPAN];
                                for ($pixel, value) in values.iter_mut().enumerate() {
                                    *value = $load;
                                    $source = $source.wrapping_add(channels);
                                }
                                for (tap, &weight) in taps.iter().enumerate() {
                                    for (at, sum) in sums.iter_mut().enumerate() {
                                        *sum = values[at * STRIDE + tap].mul_add(weight, *sum);
                                    }
                                }
                                weights = weights.add(SIZE * PANEL);
                            }
                        };
                    }
                    if count >= I::LANES && valid.start <= SIZE / 2 && valid.end >= SPAN - SIZE / 2 {
                        accumulate!(|pixel, source| {
                            let is_inner = (SIZE / 2..SPAN - SIZE / 2).contains(&pixel);
                            if is_inner || mask >> pixel & 1 == 1 { isa.load(source) } else { isa.zero() }
                        });
                    } else {
                        accumulate!(|pixel, source| if mask >> pixel & 1 == 1 {
                            isa.load_up_to(source, count)
                        } else {
                            isa.zero()
                        });
                    }
                    store_run(isa, &sink, sums, output[1] - x, channel, count);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn tap_by_tap<I: Isa>(&self, isa: I, line: &Line<'_>) {
        let Geometry { input, output, window: [_, window], channels, .. } = *self.geometry();
        for x in (0..output[1]).step_by(RUN) {
            let sink = line.sink.at(x, 0);
            for channel in (0..channels).step_by(I::LANES) {
                let count = channels - channel;
                let mut weights = line.weights.wrapping_add(channel / PANEL * line.panel_pitch + channel % PANEL);
                // SAFETY: only pixels inside the image are read, and only those inside the output are written.
                unsafe {
                    let mut sums = [sink.bias(isa, channel); RUN];
                    for &row in line.rows {
                        for tap in 0..window.size {
                            let weight = isa.load(weights);
                            for (at, sum) in sums.iter_mut().enumerate() {
                                let pixel = window.source(x + at, tap) as usize;
                                if pixel < input[1] {
                                    *sum = isa
                                        .load_up_to(row.add(pixel * channels + channel), count)
                                        .mul_add(weight, *sum);
                                }
                            }
                            weights = weights.add(PANEL);
                        }
                    }
                    store_run(isa, &sink, sums, output[1] - x, channel, count);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn store_run<I: Isa>(isa: I, sink: &Sink, sums: [I::Vector; RUN], pixels: usize, channel: usize, count: usize) {
    // SAFETY: passed on to the caller.
    unsafe { sink.at(0, channel).store_tile(isa, sums.map(|sum| [sum]), pixels, count) }
}

impl Layer for Depthwise {
    fn name(&self) -> String {
        "conv depthwise".into()
    }

    fn geometry(&self) -> &Geometry {
        &self.0.sizes.geometry
    }

    /// For the addresses of a window's rows.
    fn scratch_floats(&self) -> usize {
        2 * self.geometry().window[0].size
    }

    fn cycles(&self) -> usize {
        self.0.cycles
    }

    fn weight_bytes(&self) -> usize {
        self.0.weights.shape().bytes()
    }

    fn reads_rings(&self) -> bool {
        true
    }

    unsafe fn rows(&self, images: &Images, rows: Range<usize>, scratch: *mut f32) {
        let (Parts { target, weights, finish, .. }, geometry) = (&self.0, self.geometry());
        let ([height, width], panels) = (geometry.output, weights.panels(0, 0..geometry.filters));
        for row in rows {
            let taps = geometry.taps_inside(0, row % height);
            // SAFETY: passed on to the caller.
            unsafe {
                let sources = std::slice::from_raw_parts_mut(scratch.cast::<*const f32>(), taps.len());
                for (source, tap) in sources.iter_mut().zip(taps.clone()) {
                    *source =
                        images.input_row(geometry, row / height, geometry.window[0].source(row % height, tap) as usize);
                }
                let line = Line {
                    rows: sources,
                    weights: panels.start.add(taps.start * geometry.window[1].size * PANEL),
                    panel_pitch: panels.pitch,
                    sink: finish.sink(images).at(row * width, 0),
                };
                with_isa!(target.simd, |isa| self.line(isa, &line));
                finish.complete(target.simd, images, (row * width..(row + 1) * width).into(), 0..geometry.filters);
            }
        }
    }
}

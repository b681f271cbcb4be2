//! One pixel times a large matrix. Each weight is used once and memory sets the pace, so packing would gain nothing
//! and double the memory: the filters are read where the model has them.

use std::ops::Range;

use super::{FusedEpilogue, Problem};
use crate::backend::cpu::gemm::PANEL;
use crate::backend::cpu::image::{Geometry, Images, Layer};
use crate::backend::cpu::kernel::Context;
use crate::backend::cpu::simd::{Isa, Simd, Vector, prefetch, with_isa};
use crate::graph::Tensor;

/// Weights below this many may stay in the cache, where aligned panels are quicker.
const FEWEST_WEIGHTS: usize = 900 << 10;
/// Filters that are read together, as so many streams from memory.
const STREAMS: usize = 4;

pub struct MatrixVector {
    simd: Simd,
    geometry: Geometry,
    weights: Tensor,
    /// Of the first filter, and from one to the next.
    offset: isize,
    stride: isize,
    scale: Option<Tensor>,
    epilogue: FusedEpilogue,
    cycles: usize,
}

impl MatrixVector {
    pub(super) fn suits(problem: &Problem<'_>) -> bool {
        let Geometry { channels, filters, .. } = problem.geometry;
        let single = problem.geometry.is_pointwise() && problem.geometry.pixels() == 1 && problem.conv.groups == 1;
        single && problem.weight_layout.strides[3] == 1 && channels >= 8 * PANEL && channels * filters >= FEWEST_WEIGHTS
    }

    pub(super) fn new(problem: &Problem<'_>, simd: Simd, epilogue: FusedEpilogue, cycles: usize) -> Self {
        let offset = problem.weight_layout.offset;
        let stride = problem.weight_layout.strides[0];
        let weights = problem.weights.clone();
        let scale = problem.conv.epilogue.scale.clone();
        Self { simd, geometry: problem.geometry, weights, offset, stride, scale, epilogue, cycles }
    }

    /// # Safety
    /// As for [`Self::compute`].
    #[inline(always)]
    unsafe fn multiply<I: Isa>(&self, isa: I, images: &Images, filters: Range<usize>) {
        let depth = self.geometry.channels;
        let sink = self.epilogue.sink(images);
        let weights = self.weights.elements::<f32>().as_ptr().wrapping_offset(self.offset);
        let scales = self.scale.as_ref().map(Tensor::elements::<f32>);
        // The streams lie far apart, and each runs on through its filters.
        let apart = filters.len().div_ceil(STREAMS);
        for first in filters.start..filters.start + apart {
            let filter = |stream: usize| (first + stream * apart).min(filters.end - 1);
            let rows: [_; STREAMS] =
                std::array::from_fn(|stream| weights.wrapping_offset(filter(stream) as isize * self.stride));
            let mut sums = [isa.zero(); STREAMS];
            let mut at = 0;
            // SAFETY: the caller vouches for the pixel and these filters of the output.
            unsafe {
                while at + I::LANES <= depth {
                    let input = isa.load(images.input.add(at));
                    for (sum, row) in sums.iter_mut().zip(rows) {
                        prefetch(row.wrapping_add(at + 16 * PANEL));
                        *sum = isa.load(row.add(at)).mul_add(input, *sum);
                    }
                    at += I::LANES;
                }
                if at < depth {
                    let input = isa.load_partial(images.input.add(at), depth - at);
                    for (sum, row) in sums.iter_mut().zip(rows) {
                        *sum = isa.load_partial(row.add(at), depth - at).mul_add(input, *sum);
                    }
                }
                for (stream, sum) in sums.into_iter().enumerate().take((filters.end - first).div_ceil(apart)) {
                    let sum = isa.splat(sum.sum() * scales.map_or(1.0, |scales| scales[filter(stream)]));
                    sink.store(isa, sum + sink.bias(isa, filter(stream)), 0, filter(stream), 1);
                }
            }
        }
    }

    /// # Safety
    /// The images hold the one pixel, and these filters of the output are this thread's.
    unsafe fn compute(&self, images: &Images, filters: Range<usize>) {
        // SAFETY: passed on to the caller.
        unsafe {
            with_isa!(self.simd, |isa| self.multiply(isa, images, filters.clone()));
            self.epilogue.complete(self.simd, images, (0..1).into(), filters);
        }
    }
}

impl Layer for MatrixVector {
    fn name(&self) -> String {
        "conv matrix-vector".into()
    }

    fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    fn cycles(&self) -> usize {
        self.cycles
    }

    unsafe fn rows(&self, images: &Images, _: Range<usize>, _: *mut f32) {
        // SAFETY: passed on to the caller.
        unsafe { self.compute(images, 0..self.geometry.filters) }
    }

    unsafe fn run(&self, images: &Images, context: &Context<'_>) {
        let filters = self.geometry.filters;
        // SAFETY: passed on to the caller.
        context.parallel_ranges(filters, self.cycles / filters, |filters, _| unsafe { self.compute(images, filters) });
    }
}

//! Layers that slide a window over channels-last images, alone or fused into a chain.

mod chain;
pub mod conv;
mod pooling;

use std::ops::Range;

pub use chain::{Chain, Link};
pub use pooling::Pooling;

use super::kernel::Context;
use crate::graph::Window;

/// An image no larger than this for each thread stays in the cache from layer to layer.
const CACHED_IMAGE_BYTES: usize = 280 << 10;

/// The sizes of a layer. Pairs are height and width.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub batch: usize,
    pub input: [usize; 2],
    pub output: [usize; 2],
    pub window: [Window; 2],
    pub channels: usize,
    pub filters: usize,
    /// Floats from one pixel of the output to the next: more than `filters` inside a concatenation.
    pub output_pitch: usize,
}

impl Geometry {
    /// The rows of the output, over the whole batch.
    pub fn rows(&self) -> usize {
        self.batch * self.output[0]
    }

    /// The pixels of the output, over the whole batch.
    pub fn pixels(&self) -> usize {
        self.rows() * self.output[1]
    }

    pub fn taps(&self) -> usize {
        self.window[0].size * self.window[1].size
    }

    /// What it takes to bring the input from the caches of other cores, which bounds a layer of little arithmetic.
    pub fn fetching_cycles(&self) -> usize {
        self.batch * self.input[0] * self.input[1] * self.channels
    }

    /// Whether each output pixel comes from the input pixel at its own place.
    pub fn is_pointwise(&self) -> bool {
        let is_point = |window: &Window| window.size == 1 && window.stride == 1 && window.pad_before == 0;
        self.window.iter().all(is_point) && self.input == self.output
    }

    /// The outputs along an axis whose windows lie wholly inside the image.
    #[inline(always)]
    pub fn whole_windows(&self, axis: usize) -> Range<usize> {
        let window = &self.window[axis];
        let starts = (self.input[axis] + 1).saturating_sub(window.span());
        inside(window.source(0, 0), window.stride, self.output[axis], starts)
    }

    /// The taps of one window along an axis that fall inside the image.
    #[inline(always)]
    pub fn taps_inside(&self, axis: usize, output: usize) -> Range<usize> {
        let window = &self.window[axis];
        inside(window.source(output, 0), window.dilation, window.size, self.input[axis])
    }
}

/// Those `i` below `count` for which `first + i * step` lies in `0..size`.
#[inline(always)]
fn inside(first: isize, step: usize, count: usize, size: usize) -> Range<usize> {
    let reaching = |bound: isize| {
        let distance = (bound - first).max(0) as usize;
        if step == 1 { distance } else { distance.div_ceil(step) }.min(count)
    };
    reaching(0)..reaching(size as isize)
}

/// The first pixels of a layer's operands. In a chain only some rows exist, and these may point outside them.
#[derive(Clone, Copy)]
pub struct Images {
    pub input: *const f32,
    /// Row `y` of each input image lies in the place of row `y % ring`. Only layers that [`Layer::reads_rings`] heed it.
    pub ring: usize,
    pub output: *mut f32,
    pub writes_ring: bool,
    /// Null, or dense. It may be the output.
    pub residual: *const f32,
}

// SAFETY: the tasks of a layer write separate parts of the output.
unsafe impl Sync for Images {}

impl Images {
    #[inline(always)]
    fn input_row(&self, geometry: &Geometry, image: usize, y: usize) -> *const f32 {
        let place = if y < self.ring { y } else { y % self.ring };
        self.input.wrapping_add((image * geometry.input[0] + place) * geometry.input[1] * geometry.channels)
    }
}

/// A convolution or a pooling, with its weights packed.
pub trait Layer: Send + Sync {
    fn name(&self) -> String;

    fn geometry(&self) -> &Geometry;

    /// Floats of scratch space for each thread.
    fn scratch_floats(&self) -> usize {
        0
    }

    /// Floats of scratch space that [`Layer::run`] needs for all threads together.
    fn shared_floats(&self) -> usize {
        0
    }

    /// About how long one thread takes over the whole layer.
    fn cycles(&self) -> usize;

    /// Bytes of weights that each call of [`Layer::rows`] goes through.
    fn weight_bytes(&self) -> usize {
        0
    }

    /// Within an image, [`Layer::rows`] must start at a multiple of this. `None` if it cannot be used.
    fn row_step(&self) -> Option<usize> {
        Some(1)
    }

    /// Whether [`Layer::rows`] reads only the rows under its windows, and finds them in a ring.
    fn reads_rings(&self) -> bool {
        false
    }

    /// Computes some output rows, numbered through the whole batch, on this thread.
    ///
    /// # Safety
    /// The images hold the rows concerned, and `scratch` is aligned and as large as the layer asked.
    unsafe fn rows(&self, images: &Images, rows: Range<usize>, scratch: *mut f32);

    /// Computes the whole output on the context's threads.
    ///
    /// # Safety
    /// The images are whole, and the context's scratch space is as large as the layer asked.
    unsafe fn run(&self, images: &Images, context: &Context<'_>) {
        let rows = self.geometry().rows();
        // SAFETY: passed on to the caller.
        context.parallel_ranges(rows, self.cycles() / rows, |rows, scratch| unsafe {
            self.rows(images, rows, scratch.start());
        });
    }
}

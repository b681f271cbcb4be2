//! The register tiles of one call to a kernel, and the fetching of weights that goes on beside them.

use super::{Panels, Rows, Sink};
use crate::backend::cpu::simd::prefetch;

/// Tiles of one size: `tiles` below each other, each of `rows.count` rows, and `groups` side by side, each of `width`
/// panels.
#[derive(Clone, Copy)]
pub struct Grid<'a> {
    pub rows: Rows<'a>,
    pub panels: Panels,
    pub sink: Sink,
    pub tiles: usize,
    pub width: usize,
    pub groups: usize,
}

impl Grid<'_> {
    /// The first row and the first panel of each tile. One flat loop leaves the registers to the tiles' own loops.
    #[inline(always)]
    pub fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        let (height, width, end, mut next) = (self.rows.count, self.width, self.width * self.groups, (0, 0));
        (0..self.tiles * self.groups).map(
            #[inline(always)]
            move |_| {
                let (row, panel) = next;
                next = if panel + width == end { (row + height, 0) } else { (row, panel + width) };
                (row, panel)
            },
        )
    }
}

/// Fetches a stretch of memory in several streams at once. One stream leaves most of a core's bandwidth unused, since
/// the hardware runs only a few lines ahead of each.
#[derive(Clone, Copy)]
pub struct Lookahead {
    at: *const f32,
    bytes: usize,
    /// How often the kernels go through as many bytes of the present weights.
    passes: usize,
}

impl Lookahead {
    pub fn over(at: *const f32, floats: usize, passes: usize) -> Self {
        Self { at, bytes: 4 * floats, passes }
    }

    /// For a kernel whose steps each read so many cache lines of weights.
    #[inline(always)]
    pub fn streams<const COUNT: usize>(&self, lines: usize) -> Streams<COUNT> {
        let doubled = lines >= 2 * COUNT && self.passes == 1;
        let count = COUNT << usize::from(doubled);
        let step = ((64 * lines) as u32).div_ceil((count * self.passes) as u32).min(64) as usize;
        Streams { at: self.at, apart: self.bytes / count, step, doubled }
    }

    #[inline(always)]
    pub fn resume_after<const COUNT: usize>(&mut self, streams: Streams<COUNT>) {
        self.at = streams.at;
    }
}

#[derive(Clone, Copy)]
pub struct Streams<const COUNT: usize> {
    at: *const f32,
    /// Bytes between the streams, and from step to step.
    apart: usize,
    step: usize,
    /// Whether there are twice as many, since weights must arrive as fast as memory can deliver them.
    doubled: bool,
}

impl<const COUNT: usize> Streams<COUNT> {
    #[inline(always)]
    pub fn step(&mut self) {
        (0..COUNT).for_each(|stream| prefetch(self.at.wrapping_byte_add(stream * self.apart)));
        if self.doubled {
            (COUNT..2 * COUNT).for_each(|stream| prefetch(self.at.wrapping_byte_add(stream * self.apart)));
        }
        self.at = self.at.wrapping_byte_add(self.step);
    }
}

//! The register tiles of one call to a kernel, and the fetching of weights that goes on beside them.

use super::{PANEL, Panels, Rows, Sink};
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
    /// Calls `visit(left, right, sink, columns)` for each tile, with the columns that exist from its first on.
    #[inline(always)]
    pub fn for_each_tile(&self, mut visit: impl FnMut(*const f32, *const f32, &Sink, usize)) {
        let Self { rows, panels, width, .. } = *self;
        let mut left = rows.start;
        let mut first_sink = self.sink;
        for _ in 0..self.tiles {
            let mut right = panels.start;
            let mut column = 0;
            for _ in 0..self.groups {
                // Hiding the column keeps the compiler from spending its registers on a running address for each row.
                visit(left, right, &first_sink.at(0, std::hint::black_box(column)), panels.columns - column);
                right = right.wrapping_add(width * panels.pitch);
                column += width * PANEL;
            }
            left = left.wrapping_add(rows.count * rows.pitch);
            first_sink = first_sink.at(rows.count, 0);
        }
    }
}

/// Fetches a stretch of memory a little at each step of the kernels. Where that takes more than a cache line for each
/// step, it uses several streams, since the hardware runs only a few lines ahead of each.
#[derive(Clone, Copy)]
pub struct Prefetcher {
    at: *const f32,
    streams: usize,
    /// Bytes between the streams, and from step to step.
    apart: usize,
    step: usize,
}

impl Prefetcher {
    pub fn new(at: *const f32, floats: usize, steps: usize) -> Self {
        let pace = (4 * floats).div_ceil(steps.max(1));
        let (streams, apart, step) = match pace {
            ..=64 => (1, 0, pace),
            65..=192 => (3, 4 * floats / 3, pace.div_ceil(3)),
            _ => (6, 4 * floats / 6, pace.div_ceil(6).min(64)),
        };
        Self { at, streams, apart, step }
    }

    #[inline(always)]
    pub fn has_one_stream(&self) -> bool {
        self.streams == 1
    }

    /// Fetches one cache line, and moves on by so many steps.
    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    pub fn leap(&mut self, count: usize) {
        prefetch(self.at);
        self.at = self.at.wrapping_byte_add(count * self.step);
    }

    /// As `count` steps of one stream, without asking for a cache line again and again.
    #[inline(always)]
    pub fn steps(&mut self, count: usize) {
        prefetch(self.at);
        if count * self.step > 64 {
            for step in 1..count {
                prefetch(self.at.wrapping_byte_add(step * self.step));
            }
        }
        self.at = self.at.wrapping_byte_add(count * self.step);
    }

    /// A kernel whose steps are too short for `SEVERAL` streams never needs them either.
    #[inline(always)]
    pub fn step<const SEVERAL: bool>(&mut self) {
        let fetch = |stream: usize| prefetch(self.at.wrapping_byte_add(stream * self.apart));
        fetch(0);
        if SEVERAL && self.streams > 1 {
            fetch(1);
            fetch(2);
            if self.streams > 3 {
                fetch(3);
                fetch(4);
                fetch(5);
            }
        }
        self.at = self.at.wrapping_byte_add(self.step);
    }
}

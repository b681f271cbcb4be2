//! Maxima, sums and averages over windows.

use std::ops::Range;

use super::{Geometry, Images, Layer, inside};
use crate::backend::cpu::kernel::{Context, even_range};
use crate::backend::cpu::simd::{Isa, Simd, Vector, with_isa};
use crate::graph::PoolKind;

/// Channels that are pooled together, in independent registers.
const GROUP: usize = 64;

pub struct Pooling {
    pub simd: Simd,
    pub geometry: Geometry,
    pub kind: PoolKind,
}

/// The taps of some windows that are the same in all but their place.
struct Windows {
    image: usize,
    y: usize,
    /// Output columns.
    xs: Range<usize>,
    taps: [Range<usize>; 2],
    factor: f32,
}

impl Pooling {
    /// The taps along an axis that an average divides by.
    #[inline(always)]
    fn counted(&self, axis: usize, output: usize) -> usize {
        let window = &self.geometry.window[axis];
        match self.kind {
            PoolKind::Max | PoolKind::Sum => 1,
            PoolKind::Average { count_padding: false } => self.geometry.taps_inside(axis, output).len(),
            PoolKind::Average { count_padding: true } => {
                let padded = window.pad_before + self.geometry.input[axis] + window.pad_after;
                inside((output * window.stride) as isize, window.dilation, window.size, padded).len()
            }
        }
    }

    /// # Safety
    /// As for [`Self::compute`].
    #[inline(always)]
    unsafe fn pool<I: Isa>(&self, isa: I, images: &Images, rows: Range<usize>, channels: Range<usize>) {
        let geometry = &self.geometry;
        let width = geometry.output[1];
        let whole = geometry.whole_windows(1);
        for row in rows {
            let image = row / geometry.output[0];
            let y = row % geometry.output[0];
            let mut x = 0;
            while x < width {
                let windows = Windows {
                    image,
                    y,
                    xs: x..if whole.contains(&x) { whole.end } else { x + 1 },
                    taps: [geometry.taps_inside(0, y), geometry.taps_inside(1, x)],
                    factor: ((self.counted(0, y) * self.counted(1, x)).max(1) as f32).recip(),
                };
                // SAFETY: passed on to the caller.
                unsafe {
                    if self.kind == PoolKind::Max {
                        self.windows::<I, true>(isa, images, &windows, channels.clone());
                    } else {
                        self.windows::<I, false>(isa, images, &windows, channels.clone());
                    }
                }
                x = windows.xs.end;
            }
        }
    }

    /// # Safety
    /// As for [`Self::compute`]. The taps lie inside the image for each of the windows.
    #[inline(always)]
    unsafe fn windows<I: Isa, const MAX: bool>(&self, isa: I, images: &Images, at: &Windows, channels: Range<usize>) {
        let geometry = &self.geometry;
        let [vertical, horizontal] = &geometry.window;
        let step = geometry.window[1].dilation * geometry.channels;
        let empty = at.taps.iter().any(Range::is_empty);
        let initial = isa.splat(if !MAX {
            0.0
        } else if empty {
            f32::MIN
        } else {
            f32::NEG_INFINITY
        });
        // Rows are found once, as long as they are few enough to remember.
        let row_of = |tap| images.input_row(geometry, at.image, vertical.source(at.y, tap).max(0) as usize);
        let rows: [_; 4] = std::array::from_fn(|tap| row_of(at.taps[0].start + tap.min(at.taps[0].len().max(1) - 1)));
        if MAX && at.taps.iter().all(|taps| taps.len() == 2) && channels.len().is_multiple_of(I::LANES) {
            // SAFETY: passed on to the caller.
            return unsafe { self.greatest_of_four(isa, images, at, [rows[0], rows[1]], channels) };
        }
        for x in at.xs.clone() {
            let pixel = (at.image * geometry.output[0] + at.y) * geometry.output[1] + x;
            let first = horizontal.source(x, at.taps[1].start) * geometry.channels as isize;
            let mut channel = channels.start;
            macro_rules! pool {
                ($vectors:literal, $count:expr) => {{
                    let mut results = [initial; $vectors];
                    for (index, tap) in at.taps[0].clone().enumerate() {
                        let row = if index < rows.len() { rows[index] } else { row_of(tap) };
                        let mut source = row.wrapping_offset(first).wrapping_add(channel);
                        for _ in at.taps[1].clone() {
                            for (vector, result) in results.iter_mut().enumerate() {
                                // SAFETY: the tap is inside the image.
                                let value = unsafe { isa.load_up_to(source.add(vector * I::LANES), $count) };
                                *result = if MAX { value.at_least(*result) } else { value + *result };
                            }
                            source = source.wrapping_add(step);
                        }
                    }
                    for result in results {
                        let target = images.output.wrapping_add(pixel * geometry.output_pitch + channel);
                        let result = if MAX { result } else { result * isa.splat(at.factor) };
                        // SAFETY: these channels of the pixel are this task's.
                        unsafe { result.store_up_to(target, $count) };
                        channel += I::LANES;
                    }
                }};
            }
            while channel + 4 * I::LANES <= channels.end {
                pool!(4, I::LANES);
            }
            if channel + 2 * I::LANES <= channels.end {
                pool!(2, I::LANES);
            }
            while channel < channels.end {
                pool!(1, channels.end - channel);
            }
        }
    }

    /// The commonest window, whose loops would cost more than its work.
    ///
    /// # Safety
    /// As for [`Self::windows`], with two taps in each of these rows, and whole vectors of channels.
    #[inline(always)]
    unsafe fn greatest_of_four<I: Isa>(
        &self,
        isa: I,
        images: &Images,
        at: &Windows,
        [upper, lower]: [*const f32; 2],
        channels: Range<usize>,
    ) {
        let geometry = &self.geometry;
        let window = &geometry.window[1];
        let step = window.dilation * geometry.channels;
        let pixel = (at.image * geometry.output[0] + at.y) * geometry.output[1] + at.xs.start;
        let mut source = window.source(at.xs.start, at.taps[1].start) as usize * geometry.channels;
        let mut target = images.output.wrapping_add(pixel * geometry.output_pitch);
        for _ in at.xs.clone() {
            let mut channel = channels.start;
            while channel < channels.end {
                let left = source + channel;
                // SAFETY: the taps are inside the image, and these channels of the pixel are this task's.
                unsafe {
                    let above = isa.load(upper.add(left)).at_least(isa.load(upper.add(left + step)));
                    let below = isa.load(lower.add(left)).at_least(isa.load(lower.add(left + step)));
                    above.at_least(below).store(target.add(channel));
                }
                channel += I::LANES;
            }
            source += window.stride * geometry.channels;
            target = target.wrapping_add(geometry.output_pitch);
        }
    }

    /// # Safety
    /// The images hold the rows concerned, and these channels of the output rows are this thread's.
    unsafe fn compute(&self, images: &Images, rows: Range<usize>, channels: Range<usize>) {
        // SAFETY: passed on to the caller.
        with_isa!(self.simd, |isa| unsafe { self.pool(isa, images, rows, channels) });
    }
}

impl Layer for Pooling {
    fn name(&self) -> String {
        if self.kind == PoolKind::Max { "pool max" } else { "pool sum" }.into()
    }

    fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    fn cycles(&self) -> usize {
        let vectors = self.geometry.pixels() * self.geometry.channels.div_ceil(self.simd.lanes());
        vectors.saturating_mul(self.geometry.taps() + 4)
    }

    fn reads_rings(&self) -> bool {
        true
    }

    unsafe fn rows(&self, images: &Images, rows: Range<usize>, _: *mut f32) {
        // SAFETY: passed on to the caller.
        unsafe { self.compute(images, rows, 0..self.geometry.channels) }
    }

    /// Shares out channels too where rows are few, as in global pooling.
    unsafe fn run(&self, images: &Images, context: &Context<'_>) {
        let rows = self.geometry.rows();
        let channels = self.geometry.channels;
        let tasks = context.target.tasks_for(self.cycles().max(self.geometry.fetching_cycles()));
        let groups = channels.div_ceil(GROUP);
        let row_parts = tasks.min(rows);
        let channel_parts = (tasks / rows).clamp(1, groups);
        context.parallel(row_parts * channel_parts, |task, _| {
            let groups = even_range(groups, channel_parts, task % channel_parts);
            let channels = groups.start * GROUP..channels.min(groups.end * GROUP);
            // SAFETY: passed on to the caller.
            unsafe { self.compute(images, even_range(rows, row_parts, task / channel_parts), channels) };
        });
    }
}

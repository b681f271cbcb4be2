//! Pools regions. The pixels that a region draws on are listed first, and their channels then summed in registers.

use super::{Dense, output_row};
use crate::backend::cpu::kernel::{Context, Kernel};
use crate::backend::cpu::simd::{Isa, Simd, Vector, with_isa};
use crate::graph::RegionMode;
use crate::graph::eval::region::{Region, neighbours};

/// The pixels that are listed at a time: the corners of four bilinear samples.
const TAPS: usize = 16;
/// The vectors of channels that are pooled together.
const VECTORS: usize = 8;

/// Pixels, by where their channels start, and their weights.
#[derive(Default)]
struct Taps {
    starts: [usize; TAPS],
    weights: [f32; TAPS],
    len: usize,
}

impl Taps {
    /// The rows or columns that `count` evenly spaced bilinear samples draw on, each once, with their total weights.
    /// `None` if they are too many, or some sample lies outside the axis.
    fn along(start: f32, step: f32, count: usize, len: usize) -> Option<Self> {
        let mut taps = Self::default();
        for sample in 0..count {
            for (pixel, share) in neighbours(start + sample as f32 * step, len)? {
                let recent = taps.len.saturating_sub(2)..taps.len;
                match recent.into_iter().find(|&tap| taps.starts[tap] == pixel) {
                    Some(tap) => taps.weights[tap] += share,
                    None if taps.len == TAPS => return None,
                    None => taps.push(pixel, share),
                }
            }
        }
        Some(taps)
    }

    #[inline(always)]
    fn push(&mut self, start: usize, weight: f32) {
        self.starts[self.len] = start;
        self.weights[self.len] = weight;
        self.len += 1;
    }

    #[inline(always)]
    fn iter(&self) -> impl Iterator<Item = (&usize, &f32)> + Clone {
        self.starts[..self.len].iter().zip(&self.weights)
    }

    /// Adds the weighted pixels to `pooled`, or raises it to them.
    #[inline(always)]
    fn apply<I: Isa, const IS_MAX: bool>(&self, isa: I, images: &[f32], pooled: &mut [f32]) {
        let taps = self.iter();
        let whole = pooled.len() - pooled.len() % (VECTORS * I::LANES);
        for first in (0..whole).step_by(VECTORS * I::LANES) {
            let pooled = &mut pooled[first..][..VECTORS * I::LANES];
            let mut totals = [isa.zero(); VECTORS];
            for (vector, total) in totals.iter_mut().enumerate() {
                *total = isa.read(&pooled[vector * I::LANES..]);
            }
            for (&start, &weight) in taps.clone() {
                let channels = &images[start + first..][..VECTORS * I::LANES];
                for (vector, total) in totals.iter_mut().enumerate() {
                    *total = combine::<_, IS_MAX>(*total, isa.read(&channels[vector * I::LANES..]), weight);
                }
            }
            for (vector, total) in totals.into_iter().enumerate() {
                total.write(&mut pooled[vector * I::LANES..]);
            }
        }
        for first in (whole..pooled.len()).step_by(I::LANES) {
            let mut total = isa.read(&pooled[first..]);
            for (&start, &weight) in taps.clone() {
                total = combine::<_, IS_MAX>(total, isa.read(&images[start + first..]), weight);
            }
            total.write(&mut pooled[first..]);
        }
    }
}

#[inline(always)]
fn combine<V: Vector, const IS_MAX: bool>(total: V, x: V, weight: f32) -> V {
    if IS_MAX { total.at_least(x * x.constant(weight)) } else { x.mul_add(x.constant(weight), total) }
}

pub struct RegionPool {
    pub mode: RegionMode,
    pub simd: Simd,
    pub images: Dense,
    pub regions: Dense,
}

impl RegionPool {
    fn pool(&self, images: &[f32], fields: &[f32; 9], pooled: &mut [f32]) {
        let height = self.images.shape[1];
        let width = self.images.shape[2];
        let Some(region) = Region::new(fields, self.images.shape[0]) else { return pooled.fill(0.0) };
        let is_max = matches!(self.mode, RegionMode::Max | RegionMode::BilinearMax);
        let share = if is_max { 1.0 } else { 1.0 / region.point_count() as f32 };
        pooled.fill(if is_max { f32::NEG_INFINITY } else { 0.0 });
        let channels = pooled.len();
        let mut apply = |taps: &Taps| {
            with_isa!(self.simd, |isa| if is_max {
                taps.apply::<_, true>(isa, images, pooled);
            } else {
                taps.apply::<_, false>(isa, images, pooled);
            });
        };
        let mut taps = Taps::default();
        let mut list = |y: usize, x: usize, weight: f32| {
            if taps.len == TAPS {
                apply(&taps);
                taps.len = 0;
            }
            taps.push(((region.image * height + y) * width + x) * channels, weight * share);
        };
        // The mean over an upright grid is separable, which finds the pixels that several samples share.
        if self.mode == RegionMode::BilinearMean
            && let [_, top, left, down, 0.0, 0.0, across, _, _] = *fields
            && let Some(rows) = Taps::along(top, down, region.counts[0], height)
            && let Some(columns) = Taps::along(left, across, region.counts[1], width)
        {
            for (&y, row_share) in rows.iter() {
                for (&x, column_share) in columns.iter() {
                    list(y, x, row_share * column_share);
                }
            }
        } else {
            region.visit(self.mode, height, width, list);
        }
        apply(&taps);
    }
}

impl Kernel for RegionPool {
    fn name(&self) -> String {
        "region pool".into()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // SAFETY: both inputs are float32.
        let (images, regions) =
            unsafe { (self.images.elements(context), self.regions.elements(context).as_chunks().0) };
        let channels = self.images.shape[3];
        context.parallel_ranges(regions.len(), 200 + 3 * channels, |rows, _| {
            for row in rows {
                // SAFETY: each row belongs to one task.
                let pooled = unsafe { output_row(context, row, channels) };
                self.pool(images, &regions[row], pooled);
            }
        });
    }
}

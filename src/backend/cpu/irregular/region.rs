//! Pools regions, all channels of a pixel at a time.

use super::{Dense, output_row};
use crate::backend::cpu::kernel::{Context, Kernel};
use crate::backend::cpu::simd::{Isa, Simd, Vector, with_isa};
use crate::graph::RegionMode;
use crate::graph::eval::region::Region;

pub struct RegionPool {
    pub mode: RegionMode,
    pub simd: Simd,
    pub images: Dense,
    pub regions: Dense,
}

impl RegionPool {
    #[inline(always)]
    fn pool<I: Isa>(&self, isa: I, images: &[f32], fields: &[f32; 9], pooled: &mut [f32]) {
        let height = self.images.shape[1];
        let width = self.images.shape[2];
        let Some(region) = Region::new(fields, self.images.shape[0]) else { return pooled.fill(0.0) };
        let is_max = matches!(self.mode, RegionMode::Max | RegionMode::BilinearMax);
        let share = if is_max { 1.0 } else { 1.0 / region.point_count() as f32 };
        pooled.fill(if is_max { f32::NEG_INFINITY } else { 0.0 });
        region.visit(
            self.mode,
            height,
            width,
            #[inline(always)]
            |y, x, weight| {
                let pixel = &images[((region.image * height + y) * width + x) * pooled.len()..];
                let weight = isa.splat(weight * share);
                for (total, channels) in pooled.chunks_mut(I::LANES).zip(pixel.chunks(I::LANES)) {
                    let old = isa.read(total);
                    let x = isa.read(channels);
                    if is_max { old.at_least(x * weight) } else { x.mul_add(weight, old) }.write(total);
                }
            },
        );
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
                with_isa!(self.simd, |isa| self.pool(isa, images, &regions[row], pooled));
            }
        });
    }
}

//! [`Op::RegionPool`](crate::graph::Op::RegionPool).

use super::Floats;
use crate::Result;
use crate::graph::{DType, RegionMode, Tensor, limits};

/// The grid of one region that has points.
pub struct Region<'a> {
    fields: &'a [f32; 9],
    pub image: usize,
    pub counts: [usize; 2],
}

impl<'a> Region<'a> {
    /// `None` if the region pools to zeros.
    pub fn new(fields: &'a [f32; 9], images: usize) -> Option<Self> {
        let image = fields[0] as usize;
        let counts = [7, 8].map(|i| (fields[i] as usize).min(limits::REGION_SAMPLES));
        (fields[0] >= 0.0 && image < images && !counts.contains(&0)).then_some(Self { fields, image, counts })
    }

    pub fn point_count(&self) -> usize {
        self.counts[0] * self.counts[1]
    }

    /// Visits the row, column and weight of every pixel that a point draws on. A bilinear point outside the image is
    /// one pixel of weight 0.
    #[inline(always)]
    pub fn visit(&self, mode: RegionMode, height: usize, width: usize, mut pixel: impl FnMut(usize, usize, f32)) {
        let [_, top, left, y_by_i, x_by_i, y_by_j, x_by_j, _, _] = *self.fields;
        for (i, j) in (0..self.counts[0]).flat_map(|i| (0..self.counts[1]).map(move |j| (i as f32, j as f32))) {
            let y = top + i * y_by_i + j * y_by_j;
            let x = left + i * x_by_i + j * x_by_j;
            if matches!(mode, RegionMode::Max | RegionMode::Mean) {
                pixel((y as usize).min(height - 1), (x as usize).min(width - 1), 1.0);
            } else if let (Some(rows), Some(columns)) = (neighbours(y, height), neighbours(x, width)) {
                for (row, row_share) in rows {
                    for (column, column_share) in columns {
                        pixel(row, column, row_share * column_share);
                    }
                }
            } else {
                pixel(0, 0, 0.0);
            }
        }
    }
}

/// The two pixels around a coordinate with their shares, or `None` if it lies more than one pixel outside.
#[inline]
pub fn neighbours(coordinate: f32, len: usize) -> Option<[(usize, f32); 2]> {
    (-1.0..=len as f32).contains(&coordinate).then(|| {
        let clamped = coordinate.clamp(0.0, (len - 1) as f32);
        let low = (clamped as usize).min(len - 1);
        [(low, 1.0 - (clamped - low as f32)), ((low + 1).min(len - 1), clamped - low as f32)]
    })
}

pub(super) fn pool(mode: RegionMode, inputs: &[Tensor], shape: &[usize]) -> Result<Tensor> {
    let images = Floats::of(&inputs[0]);
    let regions = inputs[1].elements::<f32>().as_chunks().0;
    Tensor::from_fn(DType::F32, shape, |index| {
        let Some(region) = Region::new(&regions[index / shape[1]], images.size(0)) else { return 0.0 };
        let mut sum = 0.0;
        let mut greatest = f64::NEG_INFINITY;
        region.visit(mode, images.size(1), images.size(2), |y, x, weight| {
            let value = f64::from(weight) * images.at(&[region.image, y, x, index % shape[1]]);
            sum += value;
            greatest = greatest.max(value);
        });
        if matches!(mode, RegionMode::Max | RegionMode::BilinearMax) {
            greatest
        } else {
            sum / region.point_count() as f64
        }
    })
}

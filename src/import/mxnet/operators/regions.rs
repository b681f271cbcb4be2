//! Pooling of regions of interest into bins. Everything about a bin is shaped `[regions, classes, rows, columns]`.

use std::f64::consts::PI;

use super::{Layer, Operator, op};
use crate::Result;
use crate::graph::{DType, RegionMode, UnaryOp, Value, element_count, limits};

pub const OPERATORS: &[Operator] = &[
    op("ROIPooling _npx_roi_pooling", max_pooling).with("pooled_size spatial_scale"),
    op("_contrib_ROIAlign", align).with("pooled_size spatial_scale sample_ratio position_sensitive aligned"),
    op("_contrib_RROIAlign", rotated_align).with("pooled_size spatial_scale sampling_ratio"),
    op("_contrib_PSROIPooling", position_sensitive).with("spatial_scale output_dim pooled_size group_size"),
    op("_contrib_DeformablePSROIPooling", deformable)
        .with("spatial_scale output_dim group_size pooled_size part_size sample_per_part trans_std no_trans"),
];

/// The points of each bin along one side.
struct SamplePoints {
    first: Value,
    step: Value,
    count: Value,
}

/// The second input: rows of an image's index and a box. Side 0 is vertical, and side 1 horizontal.
struct Regions<'a> {
    layer: &'a Layer<'a>,
    rows: Value,
    scale: f64,
    bins: [usize; 2],
}

impl<'a> Regions<'a> {
    fn new(layer: &'a Layer, fields: usize, bins: [usize; 2]) -> Result<Self> {
        let rows = layer.input(1)?;
        let _ = layer.data()?.dims::<4>()?;
        ensure!(rows.dims()? == [rows.size(0)?, fields], InvalidModel, "expected regions of {fields} numbers each");
        ensure!(!bins.contains(&0), InvalidModel, "pooled_size must be at least 1");
        element_count(&bins)?;
        Ok(Self { layer, rows: rows.convert(DType::F32)?, scale: layer.required("spatial_scale")?, bins })
    }

    fn field(&self, index: usize) -> Result<Value> {
        self.rows.at(1, index)?.along(0, 4)
    }

    /// Where the boxes start and end along a side, each through `transform`.
    fn ends(&self, side: usize, transform: impl Fn(Value) -> Result<Value>) -> Result<(Value, Value)> {
        Ok((transform(self.field(2 - side)?)?, transform(self.field(4 - side)?)?))
    }

    /// A function of each bin's number along a side.
    fn per_bin(&self, side: usize, function: impl Fn(usize) -> usize) -> Result<Value> {
        self.layer.builder.tabulate(DType::F32, &[self.bins[side]], |bin| function(bin) as i64)?.along(2 + side, 4)
    }

    fn extent(&self, side: usize) -> Result<f64> {
        Ok(self.layer.data()?.size(2 + side)? as f64)
    }

    /// The whole pixels of the image from `start` up to `end`.
    fn pixels(&self, side: usize, start: &Value, end: &Value) -> Result<SamplePoints> {
        let first = start.clamp(0.0, self.extent(side)?)?;
        Ok(SamplePoints { step: first.full_like(1)?, count: end.clamp(0.0, self.extent(side)?)?.sub(&first)?, first })
    }

    /// Evenly spread samples: as many as the attribute says, or else one for each pixel of a bin.
    fn samples(&self, side: usize, start: &Value, length: &Value, key: &str) -> Result<SamplePoints> {
        let bin = length.div(self.bins[side] as f64)?;
        let count = match self.layer.get(key, -1i64)? {
            count @ 1.. => bin.full_like(count)?,
            _ => bin.ceil()?,
        };
        let step = bin.div(count.max(1.0)?)?;
        Ok(SamplePoints {
            first: self.per_bin(side, |bin| bin)?.mul(&bin)?.add(start)?.add(step.mul(0.5)?)?,
            step,
            count,
        })
    }

    /// The start and length of boxes whose corners are rounded to whole pixels of the unscaled image.
    fn rounded(&self, side: usize) -> Result<(Value, Value)> {
        let (start, end) = self.ends(side, |corner| corner.unary(UnaryOp::RoundHalfAway))?;
        let start = start.mul(self.scale)?;
        let length = end.add(1.0)?.mul(self.scale)?.sub(&start)?.max(0.1)?;
        Ok((start, length))
    }

    /// Pools with upright grids. `maps` splits the channels as `[classes, channels, rows, columns]`, and each bin
    /// reads the map that its position falls in.
    fn pool(&self, mode: RegionMode, [down, across]: &[SamplePoints; 2], maps: [usize; 4]) -> Result<Value> {
        let data = self.layer.data()?;
        let [classes, _, rows, columns] = maps;
        let images =
            data.slice(1, 0..element_count(&maps)?)?.reshape_axes(1..2, &maps)?.move_axis(2, 4)?.merge_axes(0..4)?;
        let class = self.layer.builder.iota(DType::F32, classes, 1, 4)?;
        let row = self.per_bin(0, |bin| bin * rows / self.bins[0])?;
        let column = self.per_bin(1, |bin| bin * columns / self.bins[1])?;
        let image = [(classes, class), (rows, row), (columns, column)]
            .into_iter()
            .try_fold(self.field(0)?.unary(UnaryOp::Trunc)?, |image, (count, index)| {
                image.mul(count as f64)?.add(index)
            })?;
        let zero = image.full_like(0)?;
        let grid =
            [&image, &down.first, &across.first, &down.step, &zero, &zero, &across.step, &down.count, &across.count];
        channels_first(&images.pool_regions(mode, grid)?)
    }

    /// The maps of a layer in which every bin reads every channel.
    fn shared_maps(&self) -> Result<[usize; 4]> {
        Ok([1, self.layer.data()?.size(1)?, 1, 1])
    }
}

fn channels_first(pooled: &Value) -> Result<Value> {
    pooled.move_axis(4, 2)?.merge_axes(1..3)
}

fn both_sides(points: impl Fn(usize) -> Result<SamplePoints>) -> Result<[SamplePoints; 2]> {
    Ok([points(0)?, points(1)?])
}

fn max_pooling(n: &Layer) -> Result<Value> {
    let regions = Regions::new(n, 5, n.tuple("pooled_size", None)?)?;
    let points = both_sides(|side| {
        let (start, end) = regions.ends(side, |corner| corner.mul(regions.scale)?.unary(UnaryOp::RoundHalfAway))?;
        let bin = end.sub(&start)?.add(1.0)?.max(1.0)?.div(regions.bins[side] as f64)?;
        let edge = |after: usize| regions.per_bin(side, |number| number + after)?.mul(&bin);
        regions.pixels(side, &edge(0)?.floor()?.add(&start)?, &edge(1)?.ceil()?.add(&start)?)
    })?;
    regions.pool(RegionMode::Max, &points, regions.shared_maps()?)
}

fn align(n: &Layer) -> Result<Value> {
    let regions = Regions::new(n, 5, n.tuple("pooled_size", None)?)?;
    let aligned = n.flag("aligned")?;
    let points = both_sides(|side| {
        let (start, end) =
            regions.ends(side, |corner| corner.mul(regions.scale)?.sub(if aligned { 0.5 } else { 0.0 }))?;
        let length = if aligned { end.sub(&start)? } else { end.sub(&start)?.max(1.0)? };
        regions.samples(side, &start, &length, "sample_ratio")
    })?;
    let [rows, columns] = regions.bins;
    let channels = n.data()?.size(1)?;
    let maps = if n.flag("position_sensitive")? {
        [1, channels / rows / columns, rows, columns]
    } else {
        regions.shared_maps()?
    };
    regions.pool(RegionMode::BilinearMean, &points, maps)
}

/// A box is its centre, its size, and an angle in degrees.
fn rotated_align(n: &Layer) -> Result<Value> {
    let regions = Regions::new(n, 6, n.tuple("pooled_size", None)?)?;
    let scaled = |field: usize| regions.field(field)?.mul(regions.scale);
    let [down, across] = both_sides(|side| {
        let length = scaled(4 - side)?.max(1.0)?;
        regions.samples(side, &length.mul(-0.5)?, &length, "sampling_ratio")
    })?;
    let angle = regions.field(5)?.mul(PI / 180.0)?;
    let sin = angle.unary(UnaryOp::Sin)?;
    let cos = angle.unary(UnaryOp::Cos)?;
    let y = down.first.mul(&cos)?.sub(across.first.mul(&sin)?)?.add(scaled(2)?)?;
    let x = across.first.mul(&cos)?.add(down.first.mul(&sin)?)?.add(scaled(1)?)?;
    let steps = [down.step.mul(&cos)?, down.step.mul(&sin)?, across.step.mul(&sin)?.neg()?, across.step.mul(&cos)?];
    let grid = [&regions.field(0)?, &y, &x, &steps[0], &steps[1], &steps[2], &steps[3], &down.count, &across.count];
    channels_first(&n.data()?.pool_regions(RegionMode::BilinearMean, grid)?)
}

/// The maps of a layer that has `group_size` squared of them for each output channel.
fn grouped_maps(n: &Layer, classes: usize) -> Result<[usize; 4]> {
    let groups = n.optional("group_size")?.filter(|&size| size > 0).map_or_else(|| n.required("pooled_size"), Ok)?;
    Ok([classes, n.required::<usize>("output_dim")? / classes, groups, groups])
}

fn position_sensitive(n: &Layer) -> Result<Value> {
    let regions = Regions::new(n, 5, [n.required("pooled_size")?; 2])?;
    let points = both_sides(|side| {
        let (start, length) = regions.rounded(side)?;
        let bin = length.div(regions.bins[side] as f64)?;
        let edge = |after: usize| regions.per_bin(side, |number| number + after)?.mul(&bin)?.add(&start);
        regions.pixels(side, &edge(0)?.floor()?, &edge(1)?.ceil()?)
    })?;
    regions.pool(RegionMode::Mean, &points, grouped_maps(n, 1)?)
}

/// The third input shifts each part of each region, for each class.
fn deformable(n: &Layer) -> Result<Value> {
    let bins: usize = n.required("pooled_size")?;
    let regions = Regions::new(n, 5, [bins; 2])?;
    let samples = n.positive("sample_per_part", Some(1))?;
    ensure!(samples <= limits::REGION_SAMPLES, LimitExceeded, "sample_per_part is over {}", limits::REGION_SAMPLES);
    let parts = n.optional("part_size")?.filter(|&size| size > 0).unwrap_or(bins);
    let mut classes = 1;
    let mut shifts = None;
    if !n.flag("no_trans")? {
        classes = (n.input(2)?.size(1)? / 2).max(1);
        let count = regions.rows.size(0)?;
        let all = n.input(2)?.slice(0, 0..count)?.convert(DType::F32)?.reshape(&[count, classes, 2, parts, parts])?;
        let part = n.builder.tabulate(DType::I64, &[bins], |bin| (bin as f32 / bins as f32 * parts as f32) as i64)?;
        shifts = Some(all.take(3, &part)?.take(4, &part)?.mul(n.get("trans_std", 0.0)?)?);
    }
    let points = both_sides(|side| {
        let (start, length) = regions.rounded(side)?;
        let bin = length.div(bins as f64)?;
        let mut first = regions.per_bin(side, |number| number)?.mul(&bin)?.add(start.sub(0.5)?)?;
        let step = bin.div(samples as f64)?;
        if let Some(shifts) = &shifts {
            first = first.add(shifts.at(2, 1 - side)?.mul(&length)?)?;
        }
        // Samples more than half a pixel outside the image do not count.
        let positions = n.builder.iota(DType::F32, samples, 0, 5)?.mul(&step)?.add(&first)?;
        let count = |which: Value| which.cast(DType::F32)?.sum(&[0], false);
        let skipped = count(positions.less(-0.5)?)?;
        let reached = count(positions.less_equal(regions.extent(side)? - 0.5)?)?;
        Ok(SamplePoints { first: first.add(skipped.mul(&step)?)?, step, count: reached.sub(skipped)? })
    })?;
    regions.pool(RegionMode::BilinearMean, &points, grouped_maps(n, classes)?)
}

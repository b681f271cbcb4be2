//! Resizing and warping of feature maps, `[batch, channels, height, width]`.

use super::{Layer, Operator, op};
use crate::Result;
use crate::graph::{Taps, Value, Window, element_count};

pub const OPERATORS: &[Operator] = &[
    op("UpSampling", upsampling).with("scale num_filter sample_type multi_input_mode"),
    op("_contrib_BilinearResize2D", resize).with("height width scale_height scale_width mode align_corners"),
    op("BilinearSampler", |n| sample(n.data()?, &n.operand(1)?)),
    op("GridGenerator", grid).with("transform_type target_shape"),
    op("SpatialTransformer", transformer).with("target_shape transform_type sampler_type"),
];

/// `width` taps for each of `outputs`, from a function of the output and the tap.
pub fn taps(outputs: usize, width: usize, tap: impl Fn(usize, usize) -> (i64, f64)) -> Result<Taps> {
    let count = element_count(&[outputs, width])?;
    let mut taps = Vec::new();
    taps.try_reserve_exact(count).map_err(|_| error!(OutOfMemory, "out of memory: cannot allocate {count} taps"))?;
    taps.extend((0..count).map(|index| tap(index / width, index % width)));
    Ok(Taps { width, taps })
}

fn upsampling(n: &Layer) -> Result<Value> {
    let scale = n.positive("scale", None)?;
    let [_, channels, height, width] = n.data()?.dims()?;
    let sizes = [element_count(&[height, scale])?, element_count(&[width, scale])?];
    if n.required_choice("sample_type", &["nearest", "bilinear"])? == "bilinear" {
        let size = 2 * scale - scale % 2;
        let pad = scale / 2;
        let window = Window { size, stride: scale, dilation: 1, pad_before: pad, pad_after: pad };
        return n.data()?.conv_transpose(&n.operand(1)?, &[window; 2], channels, &sizes);
    }
    let enlarge = |x: &Value| {
        let [batch, channels, height, width] = x.dims()?;
        let blocks = [batch, channels, height, sizes[0] / height.max(1), width, sizes[1] / width.max(1)];
        x.unsqueeze(3)?.unsqueeze(5)?.broadcast_to(&blocks)?.reshape_axes(2..6, &sizes)
    };
    let parts = n.promoted()?.iter().map(enlarge).collect::<Result<Vec<_>>>()?;
    match n.choice("multi_input_mode", &["concat", "sum"])? {
        "concat" => Value::concat(&parts, 1),
        _ => parts[1..].iter().try_fold(parts[0].clone(), |sum, part| sum.add(part)),
    }
}

/// Sizes are scaled in float32, as MXNet does.
fn resized_size(n: &Layer, axis: usize, [size_key, scale_key]: [&str; 2]) -> Result<usize> {
    let modes = ["size", "odd_scale", "like", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"];
    let size = n.data()?.size(axis)?;
    let scaled = |size: usize| Ok((n.required::<f64>(scale_key)? as f32 * size as f32) as u32 as usize);
    match n.choice("mode", &modes)? {
        "size" if n.text("scale_height").is_none() => n.get(size_key, 1),
        "odd_scale" if size % 2 == 1 => scaled(size - 1).map(|size| size.saturating_add(1)),
        "size" | "odd_scale" => scaled(size),
        "like" => n.input(1)?.size(axis),
        "to_even_down" => Ok(size - size % 2),
        "to_even_up" => Ok(size + size % 2),
        "to_odd_down" => Ok(size.saturating_sub(1 - size % 2)),
        _ => Ok(size | 1),
    }
}

fn resize(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let aligned = n.get("align_corners", true)?;
    let [batch, channels, _, _] = x.dims()?;
    let sizes = [resized_size(n, 2, ["height", "scale_height"])?, resized_size(n, 3, ["width", "scale_width"])?];
    element_count(&[batch, channels, sizes[0], sizes[1]])?;
    let mut axes = Vec::new();
    for (axis, outputs) in [(2, sizes[0]), (3, sizes[1])] {
        let inputs = x.size(axis)?;
        if inputs == outputs {
            continue;
        }
        let corner = f32::from(aligned);
        let scale = if outputs > 1 { (inputs as f32 - corner) / (outputs as f32 - corner) } else { 0.0 };
        let taps = taps(outputs, 2, |output, tap| {
            let source = if aligned { scale * output as f32 } else { (scale * (output as f32 + 0.5) - 0.5).max(0.0) };
            (source as i64 + tap as i64, if tap == 0 { 1.0 - source.fract() } else { source.fract() }.into())
        })?;
        axes.push((axis, taps));
    }
    x.resample_axes(&axes)?.convert(x.dtype())
}

/// A grid is `[batch, 2, height, width]`: x, then y, each from -1 to 1 across the image.
fn sample(images: &Value, grid: &Value) -> Result<Value> {
    let fits = images.rank() == 4 && grid.rank() == 4 && grid.shape()[..2] == [images.size(0)?, 2];
    ensure!(fits, InvalidModel, "the grid {grid:?} does not fit the images {images:?}");
    let pixels = |component: usize, axis: usize| {
        grid.slice(1, component..component + 1)?.add(1.0)?.mul((images.size(axis)? as f64 - 1.0) / 2.0)
    };
    images.sample_linear(&[(2, &pixels(1, 2)?), (3, &pixels(0, 3)?)])
}

fn affine_grid(n: &Layer, transforms: &Value) -> Result<Value> {
    let [height, width] = n.tuple::<usize, 2>("target_shape", None)?;
    let matrices = transforms.reshape(&[transforms.size(0)?, 2, 3, 1, 1])?;
    let term = |column: usize, size: usize, axis: usize| {
        let positions =
            n.builder.tabulate(transforms.dtype(), &[size], |i| i as f64 * 2.0 / (size - 1) as f64 - 1.0)?;
        matrices.at(2, column)?.mul(positions.along(axis, 4)?)
    };
    element_count(&[height, width])?;
    term(0, width, 3)?.add(term(1, height, 2)?)?.add(matrices.at(2, 2)?)
}

fn grid(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    if n.required_choice("transform_type", &["affine", "warp"])? == "affine" {
        return affine_grid(n, x);
    }
    ensure!(x.rank() == 4 && x.size(1)? == 2, InvalidModel, "expected a flow of shape [batch, 2, height, width]");
    let component = |component: usize, axis: usize| {
        let size = x.size(axis)?;
        let pixels = x.slice(1, component..component + 1)?.add(n.builder.iota(x.dtype(), size, axis, 4)?)?;
        pixels.div((size as f64 - 1.0) / 2.0)?.sub(1.0)
    };
    Value::concat(&[component(0, 3)?, component(1, 2)?], 1)
}

fn transformer(n: &Layer) -> Result<Value> {
    n.choice("transform_type", &["affine"])?;
    n.choice("sampler_type", &["bilinear"])?;
    sample(n.data()?, &affine_grid(n, &n.operand(1)?)?)
}

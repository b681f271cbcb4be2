//! Convolutions, and the other operators that slide a window with dilation and padding.

use super::{Layer, Operator, op};
use crate::Result;
use crate::graph::{DType, PadMode, PoolKind, ScatterOp, Value, Window, element_count};
use crate::import::mxnet::inference;

const CONVOLUTION: &str = "kernel stride dilate pad num_filter num_group no_bias layout";
const DEFORMABLE: &str = "kernel stride dilate pad num_filter num_group num_deformable_group no_bias layout";

pub const OPERATORS: &[Operator] = &[
    op("Convolution Convolution_v1 _npx_convolution", convolution)
        .with(CONVOLUTION)
        .weights(1..3)
        .infer(inference::same_batch),
    op("Deconvolution _npx_deconvolution", deconvolution)
        .with("kernel stride dilate pad adj target_shape num_filter num_group no_bias layout")
        .weights(1..3)
        .infer(inference::same_batch),
    op("_contrib_DeformableConvolution", |n| deformable(n, false)).with(DEFORMABLE).weights(2..4),
    op("_contrib_ModulatedDeformableConvolution", |n| deformable(n, true)).with(DEFORMABLE).weights(3..5),
    op("im2col", im2col).with("kernel stride dilate pad"),
    op("col2im", col2im).with("output_size kernel stride dilate pad"),
    op("Correlation", correlation).with("kernel_size max_displacement stride1 stride2 pad_size is_multiply"),
];

/// A tuple with an item for each of `rank` axes. An empty one means the default, and a single item serves all.
fn per_axis(n: &Layer, key: &str, rank: usize, default: usize) -> Result<Vec<usize>> {
    match n.list(key)? {
        items if items.len() == rank => Ok(items),
        items if items.iter().all(|&item| item == default) => Ok(vec![default; rank]),
        items if items.len() == 1 => Ok(vec![items[0]; rank]),
        _ => Err(n.invalid(key, format_args!("expected {rank} items, one for each spatial axis"))),
    }
}

/// The attributes `kernel`, `stride`, `dilate` and `pad`, for this many spatial axes.
pub fn windows(n: &Layer, rank: usize) -> Result<Vec<Window>> {
    if n.required::<Vec<usize>>("kernel")?.is_empty() {
        return Err(n.invalid("kernel", "it is empty"));
    }
    let [sizes, strides, dilations] = ["kernel", "stride", "dilate"].map(|key| match per_axis(n, key, rank, 1)? {
        items if items.contains(&0) => Err(n.invalid(key, "expected at least 1")),
        items => Ok(items),
    });
    let (sizes, strides, dilations, pads) = (sizes?, strides?, dilations?, per_axis(n, "pad", rank, 0)?);
    let window = |axis: usize| {
        let (size, stride, dilation, pad) = (sizes[axis], strides[axis], dilations[axis], pads[axis]);
        let window = Window { size, stride, dilation, pad_before: pad, pad_after: pad };
        window.validate().map(|()| window)
    };
    (0..rank).map(window).collect()
}

/// Where the attribute `layout` puts the channels of the data, and of the weights.
#[derive(Clone, Copy)]
pub struct ChannelAxis(usize);

impl ChannelAxis {
    pub fn of(n: &Layer) -> Result<Self> {
        let rank = n.data()?.rank();
        ensure!(rank >= 3, InvalidModel, "the data needs a batch axis, a channel axis and spatial axes");
        let layout = n.choice("layout", &["NCHW", "NCW", "NCDHW", "NHWC", "NWC", "NDHWC"])?;
        Ok(Self(if layout.ends_with('C') { rank - 1 } else { 1 }))
    }

    pub fn to_front(self, value: &Value) -> Result<Value> {
        value.move_axis(self.0, 1)
    }

    pub fn restore(self, value: &Value) -> Result<Value> {
        value.move_axis(1, self.0)
    }
}

/// Checks the number of filters, and adds the bias that is this input.
fn add_bias(n: &Layer, sums: Value, position: usize, no_bias_by_default: bool) -> Result<Value> {
    let (found, filters) = (sums.size(1)?, n.required::<usize>("num_filter")?);
    ensure!(found == filters, InvalidModel, "the weights have {found} filters, and num_filter is {filters}");
    if n.get("no_bias", no_bias_by_default)? { Ok(sums) } else { sums.add(n.per_channel(position, &sums, 1)?) }
}

fn convolution(n: &Layer) -> Result<Value> {
    let channels = ChannelAxis::of(n)?;
    let (x, weights) = (channels.to_front(n.data()?)?, channels.to_front(&n.operand(1)?)?);
    let sums = x.conv(&weights, &windows(n, x.rank() - 2)?, n.positive("num_group", Some(1))?)?;
    channels.restore(&add_bias(n, sums, 2, false)?)
}

fn deconvolution(n: &Layer) -> Result<Value> {
    let channels = ChannelAxis::of(n)?;
    let (x, weights) = (channels.to_front(n.data()?)?, channels.to_front(&n.operand(1)?)?);
    let rank = x.rank() - 2;
    let (mut windows, extra) = (windows(n, rank)?, per_axis(n, "adj", rank, 0)?);
    let mut sizes = per_axis(n, "target_shape", rank, 0)?;
    let has_target = sizes.iter().any(|&size| size > 0);
    for (axis, (window, size)) in windows.iter_mut().zip(&mut sizes).enumerate() {
        let reach = x.size(axis + 2)?.saturating_sub(1).saturating_mul(window.stride).saturating_add(window.span());
        if has_target {
            let excess = reach.checked_sub(*size).ok_or_else(|| n.invalid("target_shape", "it is too large"))?;
            window.pad_before = excess.div_ceil(2);
        } else {
            let cropped = reach.saturating_add(extra[axis]).checked_sub(2 * window.pad_before);
            *size = cropped.ok_or_else(|| n.invalid("pad", "it leaves no output"))?;
        }
    }
    let sums = x.conv_transpose(&weights, &windows, n.positive("num_group", Some(1))?, &sizes)?;
    channels.restore(&add_bias(n, sums, 2, true)?)
}

/// Samples every tap of every window at its shifted position, then convolves the samples.
fn deformable(n: &Layer, modulated: bool) -> Result<Value> {
    n.choice("layout", &["NCHW"])?;
    let (x, windows, groups) = (n.data()?, windows(n, 2)?, n.positive("num_deformable_group", Some(1))?);
    let ([batch, channels, height, width], counts) = (x.dims()?, x.window_counts(&windows)?);
    let (points, taps) = (element_count(&counts)?, element_count(&[windows[0].size, windows[1].size])?);
    // Fields become `[batch, groups, components, points, taps]`.
    let field = |position: usize, what: &str, components: usize| {
        let field =
            n.shaped(position, what, &[batch, element_count(&[groups, taps, components])?, counts[0], counts[1]])?;
        field.reshape(&[batch, groups, taps, components, points])?.move_axis(2, 4)
    };
    let offsets = field(1, "offsets", 2)?;
    let coordinate = |side: usize| {
        let part = |index: usize, columns: usize| if side == 0 { index / columns } else { index % columns };
        let source = |i: usize| windows[side].source(part(i / taps, counts[1]), part(i % taps, windows[1].size)) as i64;
        offsets.slice(2, side..side + 1)?.add(n.builder.tabulate(x.dtype(), &[points, taps], source)?)
    };
    let (rows, columns) = (coordinate(0)?, coordinate(1)?);
    let grouped = x.reshape_axes(1..2, &[groups, channels / groups])?;
    let samples = if modulated {
        grouped.sample_linear(&[(3, &rows), (4, &columns)])?.mul(field(2, "a mask", 1)?)?
    } else {
        // The first version fades at no edge: it repeats the last row and column, and is zero outside the image.
        let inside = |at: &Value, size: usize| at.greater_equal(0.0)?.and(&at.less(size as f64)?);
        let clamped = [(3, &rows.min(height as f64 - 1.0)?), (4, &columns.min(width as f64 - 1.0)?)];
        grouped.sample_linear(&clamped)?.keep_where(&inside(&rows, height)?.and(&inside(&columns, width)?)?, 0.0)?
    };
    let position = 2 + usize::from(modulated);
    let weights = n.operand(position)?.reshape_axes(2..4, &[1, taps])?;
    let across_taps = [Window::POINT, Window { size: taps, ..Window::POINT }];
    let sums = samples.merge_axes(1..3)?.conv(&weights, &across_taps, n.positive("num_group", Some(1))?)?;
    add_bias(n, sums.reshape_axes(2..4, &counts)?, position + 1, false)
}

/// `[batch, channels * taps, windows]`.
fn columns(x: &Value, n: &Layer, padding: PadMode) -> Result<Value> {
    let taps = x.unfold(&windows(n, x.rank().saturating_sub(2))?, padding)?;
    taps.merge_axes(x.rank()..taps.rank())?.merge_axes(1..x.rank())
}

fn im2col(n: &Layer) -> Result<Value> {
    columns(n.data()?, n, PadMode::ZEROS)
}

/// Adds each element to the pixel that `im2col` would have taken it from.
fn col2im(n: &Layer) -> Result<Value> {
    let (x, sizes) = (n.data()?, n.required::<Vec<usize>>("output_size")?);
    let ([batch, rows, _], pixels) = (x.dims()?, element_count(&sizes)?);
    let numbered = n.builder.iota(DType::I64, pixels, 0, 1)?.reshape(&[&[1, 1], &sizes[..]].concat())?;
    let sources = columns(&numbered, n, PadMode::Constant((-1).into()))?.flatten()?;
    let channels = rows / element_count(&n.list("kernel")?)?.max(1);
    let (updates, zeros) =
        (x.reshape(&[batch, channels, sources.len()])?, x.builder().full(x.dtype(), &[batch, channels, pixels], 0)?);
    zeros.scatter(&[(2, &sources.along(2, 3)?)], &updates, ScatterOp::Add)?.reshape_axes(2..3, &sizes)
}

/// Compares each pixel of the first image with those around it in the second, and averages over patches.
fn correlation(n: &Layer) -> Result<Value> {
    let (kernel, stride) = (n.positive("kernel_size", Some(1))?, n.positive("stride1", Some(1))?);
    let (reach, step) = (n.get("max_displacement", 1usize)?, n.positive("stride2", Some(1))?);
    if kernel % 2 == 0 {
        return Err(n.invalid("kernel_size", "expected an odd number"));
    }
    let margin = n.get("pad_size", 0usize)? as i64 - reach as i64;
    let padded =
        |image: &Value, margin: i64| image.pad(&[(0, 0), (0, 0), (margin, margin), (margin, margin)], PadMode::ZEROS);
    let first = padded(n.data()?, margin)?.reshape_axes(2..2, &[1, 1])?;
    let second = padded(&n.shaped(1, "a second image", n.data()?.shape())?, margin + (reach / step * step) as i64)?;
    let shifted =
        second.unfold(&[Window { size: reach / step * 2 + 1, dilation: step, ..Window::POINT }; 2], PadMode::ZEROS)?;
    let compared = if n.get("is_multiply", true)? { first.mul(shifted)? } else { first.sub(shifted)?.abs()? };
    let (compared, patch) =
        (compared.mean(&[1], false)?.merge_axes(1..3)?, [Window { size: kernel, stride, ..Window::POINT }; 2]);
    compared.pool(PoolKind::Average { count_padding: true }, &patch, &compared.window_counts(&patch)?)
}

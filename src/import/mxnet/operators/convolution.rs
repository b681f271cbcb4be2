//! Convolutions, and the other operators that slide a window with dilation and padding.

use super::{Layer, Operator, op};
use crate::Result;
use crate::graph::{Deformation, PadMode, PoolKind, Value, Window};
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
    let sizes = sizes?;
    let strides = strides?;
    let dilations = dilations?;
    let pads = per_axis(n, "pad", rank, 0)?;
    let window = |axis: usize| {
        let size = sizes[axis];
        let stride = strides[axis];
        let dilation = dilations[axis];
        let pad = pads[axis];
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
    let found = sums.size(1)?;
    let filters = n.required::<usize>("num_filter")?;
    ensure!(found == filters, InvalidModel, "the weights have {found} filters, and num_filter is {filters}");
    if n.get("no_bias", no_bias_by_default)? { Ok(sums) } else { sums.add(n.per_channel(position, &sums, 1)?) }
}

fn convolution(n: &Layer) -> Result<Value> {
    let channels = ChannelAxis::of(n)?;
    let x = channels.to_front(n.data()?)?;
    let weights = channels.to_front(&n.operand(1)?)?;
    let sums = x.conv(&weights, &windows(n, x.rank() - 2)?, n.positive("num_group", Some(1))?)?;
    channels.restore(&add_bias(n, sums, 2, false)?)
}

fn deconvolution(n: &Layer) -> Result<Value> {
    let channels = ChannelAxis::of(n)?;
    let x = channels.to_front(n.data()?)?;
    let weights = channels.to_front(&n.operand(1)?)?;
    let rank = x.rank() - 2;
    let mut windows = windows(n, rank)?;
    let extra = per_axis(n, "adj", rank, 0)?;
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

fn deformable(n: &Layer, modulated: bool) -> Result<Value> {
    n.choice("layout", &["NCHW"])?;
    let groups = n.positive("num_deformable_group", Some(1))?;
    let mask = modulated.then(|| n.operand(2)).transpose()?;
    let deformation = Deformation { groups, offsets: &n.operand(1)?, mask: mask.as_ref(), fades: modulated };
    let position = 2 + usize::from(modulated);
    let groups = n.positive("num_group", Some(1))?;
    let sums = n.data()?.deformable_conv(&n.operand(position)?, &windows(n, 2)?, groups, &deformation)?;
    add_bias(n, sums, position + 1, false)
}

/// `[batch, channels * taps, windows]`.
fn im2col(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let taps = x.unfold(&windows(n, x.rank().saturating_sub(2))?, PadMode::ZEROS)?;
    taps.merge_axes(x.rank()..taps.rank())?.merge_axes(1..x.rank())
}

fn col2im(n: &Layer) -> Result<Value> {
    let sizes = n.required::<Vec<usize>>("output_size")?;
    n.data()?.fold(&windows(n, sizes.len())?, &sizes)
}

/// Compares each pixel of the first image with those around it in the second, and averages over patches.
fn correlation(n: &Layer) -> Result<Value> {
    let kernel = n.positive("kernel_size", Some(1))?;
    let stride = n.positive("stride1", Some(1))?;
    let reach = n.get("max_displacement", 1usize)?;
    let step = n.positive("stride2", Some(1))?;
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
    let compared = compared.mean(&[1], false)?.merge_axes(1..3)?;
    let patch = [Window { size: kernel, stride, ..Window::POINT }; 2];
    compared.pool(PoolKind::Average { count_padding: true }, &patch, &compared.window_counts(&patch)?)
}

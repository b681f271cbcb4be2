//! Convolution and pooling: the operators that slide a window over `[batch, channels, spatial..]`.

use super::Lowering::{Many, One};
use super::Table;
use super::indexing::checked;
use super::reduce::{lp_norm, power_sum_root};
use crate::Result;
use crate::graph::{Activation, DType, Deformation, Layout, PadMode, PoolKind, ReduceOp, ScatterOp, Value, Window};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[
    ("AveragePool", One(average_pool)),
    ("CausalConvWithState", Many(causal_conv)),
    ("Col2Im", One(columns_to_image)),
    ("Conv", One(conv)),
    ("ConvTranspose", One(conv_transpose)),
    ("DeformConv", One(deformable_conv)),
    ("GlobalAveragePool", One(|call| call.input(0)?.mean(&spatial_axes(call)?, true))),
    ("GlobalLpPool", One(|call| lp_norm(call.input(0)?, &spatial_axes(call)?, call.attribute_or("p", 2)?))),
    ("GlobalMaxPool", One(|call| call.input(0)?.reduce(ReduceOp::Max, &spatial_axes(call)?, true))),
    ("LpPool", One(lp_pool)),
    ("MaxPool", Many(max_pool)),
    ("MaxUnpool", One(max_unpool)),
];

#[derive(Clone, Copy, PartialEq)]
enum AutoPad {
    Stated,
    None,
    /// The result is as large as the input over the stride, and an odd pad's larger half goes last or first.
    SameUpper,
    SameLower,
}

impl AutoPad {
    fn of(call: &Call) -> Result<Self> {
        let options = [
            ("NOTSET", Self::Stated),
            ("VALID", Self::None),
            ("SAME_UPPER", Self::SameUpper),
            ("SAME_LOWER", Self::SameLower),
        ];
        call.choice("auto_pad", &options)
    }

    fn is_same(self) -> bool {
        matches!(self, Self::SameUpper | Self::SameLower)
    }

    fn before(self, total: usize) -> usize {
        if self == Self::SameUpper { total / 2 } else { total.div_ceil(2) }
    }
}

fn spatial_axes(call: &Call) -> Result<Vec<usize>> {
    Ok((2..call.input(0)?.rank()).collect())
}

pub fn spatial_sizes(x: &Value) -> Result<&[usize]> {
    x.size(2)?;
    Ok(&x.shape()[2..])
}

/// An attribute with `len` numbers.
fn per_axis(call: &Call, name: &str, len: usize, default: usize) -> Result<Vec<usize>> {
    let list =
        call.attribute::<Vec<usize>>(name)?.filter(|list| !list.is_empty()).unwrap_or_else(|| vec![default; len]);
    ensure!(list.len() == len, InvalidModel, "attribute '{name}' is {list:?}, but must have {len} numbers");
    Ok(list)
}

/// The windows of a kernel, padded as `pads` says.
fn stated_windows(call: &Call, kernel: &[usize]) -> Result<Vec<Window>> {
    let rank = kernel.len();
    let stated = call.attribute_or("kernel_shape", kernel.to_vec())?;
    ensure!(stated == kernel, InvalidModel, "attribute 'kernel_shape' is {stated:?}, but the weights have {kernel:?}");
    let strides = per_axis(call, "strides", rank, 1)?;
    let dilations = per_axis(call, "dilations", rank, 1)?;
    let pads = per_axis(call, "pads", 2 * rank, 0)?;
    let window = |axis: usize| {
        let pad_before = pads[axis];
        let pad_after = pads[rank + axis];
        let window =
            Window { size: kernel[axis], stride: strides[axis], dilation: dilations[axis], pad_before, pad_after };
        window.validate().map(|()| window)
    };
    (0..rank).map(window).collect()
}

/// The windows of a kernel over the first input, padded as `pads` or `auto_pad` says.
pub fn sliding_windows(call: &Call, kernel: &[usize]) -> Result<Vec<Window>> {
    let sizes = spatial_sizes(call.input(0)?)?;
    let auto_pad = AutoPad::of(call)?;
    ensure!(kernel.len() == sizes.len(), InvalidModel, "a kernel of {kernel:?} does not fit {:?}", call.input(0)?);
    let mut windows = stated_windows(call, kernel)?;
    for (window, &size) in windows.iter_mut().zip(sizes).filter(|_| auto_pad != AutoPad::Stated) {
        let reach = size.saturating_sub(1) / window.stride * window.stride + window.span();
        let total = if auto_pad.is_same() { reach.saturating_sub(size) } else { 0 };
        (window.pad_before, window.pad_after) = (auto_pad.before(total), total - auto_pad.before(total));
    }
    Ok(windows)
}

pub fn with_bias(result: Value, bias: Option<&Value>) -> Result<Value> {
    let Some(bias) = bias else { return Ok(result) };
    result.into_biased(bias)
}

pub fn conv(call: &Call) -> Result<Value> {
    let weights = call.input(1)?;
    let windows = sliding_windows(call, spatial_sizes(weights)?)?;
    with_bias(call.input(0)?.conv(weights, &windows, call.attribute_or("group", 1)?)?, call.optional_input(2)?)
}

/// A depthwise convolution over time, which takes and gives the samples that it needs of the past.
fn causal_conv(call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let weights = call.input(1)?;
    let [batch, channels, length] = x.dims()?;
    let window = Window { size: weights.size(2)?, dilation: call.attribute_or("dilation", 1)?, ..Window::POINT };
    window.validate()?;
    let state_shape = [batch, channels, window.span() - 1];
    let past = call.optional_input(3)?.cloned().map_or_else(|| call.builder.full(x.dtype(), &state_shape, 0), Ok)?;
    ensure!(past.shape() == state_shape, InvalidModel, "its state is {past:?}, expected {state_shape:?}");
    let samples = Value::concat(&[past, x.clone()], 2)?;
    let sums = if x.is_empty() { x.clone() } else { samples.conv(weights, &[window], channels)? };
    let sums = with_bias(sums, call.optional_input(2)?)?;
    let is_activated = call.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let result = if is_activated { sums.activate(Activation::SILU)? } else { sums };
    Ok(vec![result, samples.slice(2, length..samples.size(2)?)?])
}

/// The length that `count` windows cover, with their padding.
fn covered(window: &Window, count: usize) -> usize {
    count.saturating_mul(window.stride).saturating_add(window.span()).saturating_sub(window.stride)
}

fn conv_transpose(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let weights = call.input(1)?;
    let auto_pad = AutoPad::of(call)?;
    let inputs = spatial_sizes(x)?;
    let mut windows = stated_windows(call, spatial_sizes(weights)?)?;
    let rank = inputs.len();
    let stated = call.attribute_or("output_shape", Vec::<usize>::new())?;
    // Some exporters put the batch and the channels before the spatial sizes.
    let stated = if stated.len() == rank + 2 { &stated[2..] } else { &stated };
    let fits = windows.len() == rank && (stated.is_empty() || stated.len() == rank);
    ensure!(fits, InvalidModel, "weights {weights:?} and output shape {stated:?} do not fit {x:?}");
    let extra = per_axis(call, "output_padding", rank, 0)?;
    let mut sizes = Vec::new();
    for (axis, window) in windows.iter_mut().enumerate() {
        let full = covered(window, inputs[axis]).saturating_add(extra[axis]);
        let wanted = match auto_pad {
            _ if !stated.is_empty() => Some(stated[axis]),
            AutoPad::Stated => None,
            AutoPad::None => Some(full),
            AutoPad::SameUpper | AutoPad::SameLower => Some(inputs[axis].saturating_mul(window.stride)),
        };
        if let Some(size) = wanted {
            window.pad_before = auto_pad.before(full.saturating_sub(size));
        }
        let size = wanted.or(full.checked_sub(window.pad_before + window.pad_after));
        sizes.push(size.ok_or_else(|| error!(InvalidModel, "its pads are wider than its result of {full}"))?);
    }
    with_bias(x.conv_transpose(weights, &windows, call.attribute_or("group", 1)?, &sizes)?, call.optional_input(2)?)
}

fn deformable_conv(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let weights = call.input(1)?;
    ensure!(x.rank() == 4, Unsupported, "it is not 2-d");
    let groups = call.attribute_or("offset_group", 1)?;
    let windows = stated_windows(call, spatial_sizes(weights)?)?;
    let deformation = Deformation { groups, offsets: call.input(2)?, mask: call.optional_input(4)?, fades: true };
    with_bias(
        x.deformable_conv(weights, &windows, call.attribute_or("group", 1)?, &deformation)?,
        call.optional_input(3)?,
    )
}

fn columns_to_image(call: &Call) -> Result<Value> {
    let windows = stated_windows(call, &call.required_sizes(2, "block_shape")?)?;
    call.input(0)?.fold(&windows, &call.required_sizes(1, "image_shape")?)
}

/// A pooling layer's windows, and the part of the input that they slide over.
struct Pooling {
    images: Value,
    /// Along each axis, the elements of the input before `images`.
    skipped: Vec<usize>,
    windows: Vec<Window>,
    counts: Vec<usize>,
}

impl Pooling {
    fn of(call: &Call) -> Result<Self> {
        let x = call.input(0)?;
        let auto_pad = AutoPad::of(call)?;
        let windows = sliding_windows(call, &call.required::<Vec<usize>>("kernel_shape")?)?;
        // The standard's formulas for `auto_pad` give the same sizes with and without `ceil_mode`.
        let rounds_up = call.flag("ceil_mode")? && auto_pad == AutoPad::Stated;
        let mut images = x.clone();
        let mut skipped = Vec::new();
        let mut counts = Vec::new();
        for (axis, window) in (2..).zip(&windows) {
            let size = x.shape()[axis];
            let count = window_count(window, size, rounds_up)?;
            // With a stride above the kernel, `SAME` asks for negative padding.
            let excess = if auto_pad.is_same() { size.saturating_sub(covered(window, count)) } else { 0 };
            let start = if auto_pad == AutoPad::SameLower { excess.saturating_sub(1) / 2 } else { excess / 2 };
            images = images.slice(axis, start..size)?;
            skipped.push(start);
            counts.push(count);
        }
        Ok(Self { images, skipped, windows, counts })
    }

    fn pool(&self, images: &Value, kind: PoolKind) -> Result<Value> {
        images.pool(kind, &self.windows, &self.counts)
    }

    /// How far the last window along a spatial axis reaches past the padding.
    fn overhang(&self, axis: usize) -> usize {
        let window = &self.windows[axis];
        let padded = window.pad_before + self.images.shape()[axis + 2] + window.pad_after;
        covered(window, self.counts[axis]).saturating_sub(padded)
    }
}

/// The number of pooling windows along an axis of `size` elements.
fn window_count(window: &Window, size: usize, rounds_up: bool) -> Result<usize> {
    let padded = window.pad_before + size + window.pad_after;
    if let shortfall @ 1.. = window.span().saturating_sub(padded) {
        // The standard's shape inference and ONNX Runtime round toward zero here.
        return match shortfall / window.stride {
            0 => Ok(usize::from(size > 0)),
            1 => Ok(0),
            _ => window.count(size),
        };
    }
    if !rounds_up {
        return window.count(size);
    }
    let count = (padded - window.span()).div_ceil(window.stride) + 1;
    // The last window must not start in the padding.
    Ok(count - usize::from((count - 1) * window.stride >= size + window.pad_before))
}

fn average_pool(call: &Call) -> Result<Value> {
    let mut pooling = Pooling::of(call)?;
    let count_padding = call.flag("count_include_pad")?;
    for axis in (0..pooling.windows.len()).filter(|_| count_padding) {
        let overhang = pooling.overhang(axis);
        // Taps past the padding do not count in PyTorch, whose exports need that, and do in the standard's reference.
        // PyTorch has no dilated average, so for that there is nothing to settle the matter.
        ensure!(
            overhang == 0 || pooling.windows[axis].dilation == 1,
            Unsupported,
            "with 'count_include_pad', runtimes disagree on the divisor of a dilated window past the padding"
        );
        // Nor has it a window larger than its input, all of which ONNX Runtime counts in the earlier opsets.
        if call.opset() < 19 && !call.flag("ceil_mode")? {
            pooling.windows[axis].pad_after += overhang;
        }
    }
    pooling.pool(&pooling.images, PoolKind::Average { count_padding })
}

fn lp_pool(call: &Call) -> Result<Value> {
    let pooling = Pooling::of(call)?;
    power_sum_root(&pooling.images, call.attribute_or("p", 2)?, |powers| pooling.pool(powers, PoolKind::Sum))
}

fn max_pool(call: &Call) -> Result<Vec<Value>> {
    let pooling = Pooling::of(call)?;
    let column_major = call.flag("storage_order")?;
    let maxima = pooling.pool(&pooling.images, PoolKind::Max)?;
    let positions = if call.wants(1) && !maxima.is_empty() {
        positions_of_maxima(call.input(0)?, &pooling, column_major)?
    } else {
        call.builder.full(DType::I64, maxima.shape(), 0)?
    };
    Ok(vec![maxima, positions])
}

/// For each window, where in the flattened input its greatest element lies.
fn positions_of_maxima(x: &Value, pooling: &Pooling, column_major: bool) -> Result<Value> {
    let Pooling { images, skipped, counts, .. } = pooling;
    let sizes = spatial_sizes(x)?;
    let rank = x.rank();
    let mut windows = pooling.windows.clone();
    for (axis, window) in windows.iter_mut().enumerate() {
        window.pad_after = covered(window, counts[axis]).saturating_sub(images.shape()[axis + 2] + window.pad_before);
    }
    let taps = images.to_float()?.unfold(&windows, PadMode::Constant(f64::NEG_INFINITY.into()))?;
    let mut tap = taps.reduce(ReduceOp::ArgMax, &(2..rank).collect::<Vec<_>>(), false)?;
    let dense = Layout::dense(x.shape());
    let iota = |len, axis| x.builder().iota(DType::I64, len, axis, rank);
    let plane = iota(x.shape()[0], 0)?.mul(dense.strides[0] as i64)?;
    let mut position = plane.add(iota(x.shape()[1], 1)?.mul(dense.strides[1] as i64)?)?;
    for (axis, window) in windows.iter().enumerate().rev() {
        let first = skipped[axis] as i64 - window.pad_before as i64;
        let start = iota(counts[axis], axis + 2)?.mul(window.stride as i64)?.add(first)?;
        let coordinate = tap.floor_mod(window.size as i64)?.mul(window.dilation as i64)?.add(start)?.max(0)?;
        let stride: usize = if column_major { &sizes[..axis] } else { &sizes[axis + 1..] }.iter().product();
        position = position.add(coordinate.mul(stride as i64)?)?;
        tap = tap.div(window.size as i64)?;
    }
    Ok(position)
}

fn max_unpool(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let windows = stated_windows(call, &call.required::<Vec<usize>>("kernel_shape")?)?;
    let size = |(window, &count): (&Window, &usize)| {
        covered(window, count).saturating_sub(window.pad_before + window.pad_after)
    };
    let shape = match call.optional_input(2)? {
        Some(_) => call.required_sizes(2, "output_shape")?,
        None => x.shape().iter().take(2).copied().chain(windows.iter().zip(spatial_sizes(x)?).map(size)).collect(),
    };
    let zeros = call.builder.full(x.dtype(), &shape, 0)?.flatten()?;
    let positions = checked(call, &call.input(1)?.reshape(&[x.len()])?, zeros.len())?;
    zeros.scatter(&[(0, &positions)], &x.flatten()?, ScatterOp::Replace)?.reshape(&shape)
}

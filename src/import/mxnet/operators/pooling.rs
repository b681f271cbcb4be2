//! Pooling over windows, whole images, or a chosen number of bins.

use super::convolution::{ChannelAxis, windows};
use super::sampling::taps;
use super::{Layer, Operator, op};
use crate::Result;
use crate::graph::{PadMode, PoolKind, ReduceOp, Taps, UnaryOp, Value, Window, element_count};
use crate::import::mxnet::inference;

const AVERAGE: PoolKind = PoolKind::Average { count_padding: true };

pub const OPERATORS: &[Operator] = &[
    op("Pooling _npx_pooling", pooling)
        .with("kernel pool_type global_pool pooling_convention stride pad p_value count_include_pad layout")
        .infer(inference::same_batch),
    op("Pooling_v1", pooling_v1).with("kernel pool_type global_pool pooling_convention stride pad"),
    op("_contrib_AdaptiveAvgPooling2D", adaptive).with("output_size"),
];

/// The number of windows along each spatial axis.
fn counts(n: &Layer, x: &Value, windows: &[Window]) -> Result<Vec<usize>> {
    let convention = n.choice("pooling_convention", &["valid", "full", "same"])?;
    let count = |(&size, window): (&usize, &Window)| match convention {
        "valid" => window.count(size),
        "full" => Window { pad_after: window.pad_after + window.stride - 1, ..*window }.count(size),
        _ => Ok((size + 2 * window.pad_before).div_ceil(window.stride)),
    };
    x.shape()[2..].iter().zip(windows).map(count).collect()
}

fn pool(n: &Layer, x: &Value, kind: PoolKind) -> Result<Value> {
    if n.flag("global_pool")? {
        let op = match kind {
            PoolKind::Max => ReduceOp::Max,
            PoolKind::Sum => ReduceOp::Sum,
            PoolKind::Average { .. } => ReduceOp::Mean,
        };
        return x.reduce(op, &x.all_axes()[2..], true);
    }
    let windows = windows(n, x.rank() - 2)?;
    x.pool(kind, &windows, &counts(n, x, &windows)?)
}

fn pooling(n: &Layer) -> Result<Value> {
    let channels = ChannelAxis::of(n)?;
    let x = channels.to_front(n.data()?)?;
    channels.restore(&match n.choice("pool_type", &["max", "avg", "sum", "lp"])? {
        "max" => pool(n, &x, PoolKind::Max)?,
        "avg" => pool(n, &x, PoolKind::Average { count_padding: n.get("count_include_pad", true)? })?,
        "sum" => pool(n, &x, PoolKind::Sum)?,
        // MXNet takes powers of the elements, not of their magnitudes.
        _ => match n.required_choice("p_value", &["1", "2", "3"])? {
            "1" => pool(n, &x, PoolKind::Sum)?,
            "2" => pool(n, &x.square()?, PoolKind::Sum)?.sqrt()?,
            _ => pool(n, &x.square()?.mul(&x)?, PoolKind::Sum)?.unary(UnaryOp::Cbrt)?,
        },
    })
}

/// The first version pads with zeros even for a maximum, and always divides by the whole kernel.
fn pooling_v1(n: &Layer) -> Result<Value> {
    let kind = n.choice("pool_type", &["max", "avg", "sum"])?;
    let x = ChannelAxis::of(n)?.to_front(n.data()?)?;
    if kind == "sum" || n.flag("global_pool")? {
        return pooling(n);
    }
    let windows = windows(n, x.rank() - 2)?;
    if kind == "avg" {
        return pool(n, &x, PoolKind::Sum)?.div(windows.iter().map(|window| window.size as f64).product::<f64>());
    }
    let widths = windows.iter().map(|window| (window.pad_before as i64, window.pad_after as i64));
    let padded = x.pad(&[(0, 0); 2].into_iter().chain(widths).collect::<Vec<_>>(), PadMode::ZEROS)?;
    let unpadded: Vec<Window> =
        windows.iter().map(|&window| Window { pad_before: 0, pad_after: 0, ..window }).collect();
    padded.pool(PoolKind::Max, &unpadded, &counts(n, &x, &windows)?)
}

fn adaptive(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let [_, _, height, width] = n.data()?.dims()?;
    let bins = match n.list::<usize>("output_size")?[..] {
        [] => [1, 1],
        [both @ (1..)] => [both, both],
        [rows @ (1..), columns @ (1..)] => [rows, columns],
        _ => return Err(n.invalid("output_size", "expected up to two sizes of at least 1")),
    };
    if bins == [1, 1] {
        return x.mean(&[2, 3], true);
    }
    if height.is_multiple_of(bins[0]) && width.is_multiple_of(bins[1]) {
        let windows = [height / bins[0], width / bins[1]].map(|size| Window { size, stride: size, ..Window::POINT });
        return x.pool(AVERAGE, &windows, &bins);
    }
    element_count(&[height, width, bins[0], bins[1]])?;
    x.resample(2, &bin_means(height, bins[0])?)?.resample(3, &bin_means(width, bins[1])?)?.convert(x.dtype())
}

/// Each bin covers every element that its share of the axis touches.
fn bin_means(size: usize, bins: usize) -> Result<Taps> {
    taps(bins, size.div_ceil(bins) + 1, |bin, tap| {
        let start = bin * size / bins;
        let end = ((bin + 1) * size).div_ceil(bins);
        let weight = if start + tap < end { ((end - start) as f64).recip() } else { 0.0 };
        ((start + tap).min(end.saturating_sub(1)) as i64, weight)
    })
}

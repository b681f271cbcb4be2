//! Small networks that between them reach every kernel, on both sides of its tile edges.

use mxpred::Result;
use mxpred::graph::{
    Activation, BinaryOp, DType, Nms, PoolKind, ReduceOp, RegionMode, ScatterOp, UnaryOp, Value, Window,
};

use crate::harness::Net;

pub type Build = fn(&Net) -> Result<Vec<Value>>;

pub fn same(size: usize) -> Window {
    Window { size, pad_before: size / 2, pad_after: size / 2, ..Window::POINT }
}

/// A convolution that keeps the size of its values near 1.
pub fn conv(net: &Net, x: &Value, filters: usize, windows: [Window; 2], groups: usize) -> Result<Value> {
    let shape = [filters, x.shape()[1] / groups, windows[0].size, windows[1].size];
    let bound = (3.0 / shape[1..].iter().product::<usize>() as f64).sqrt();
    let weights = net.builder.constant(net.uniform(DType::F32, &shape, -bound, bound))?;
    x.conv(&weights, &windows, groups)?.add(net.weights(&[filters]).along(1, 4)?)
}

pub fn pointwise(net: &Net, x: &Value, filters: usize) -> Result<Value> {
    conv(net, x, filters, [Window::POINT; 2], 1)
}

fn any_window(net: &Net) -> Window {
    let size = net.pick(&[1, 1, 2, 3, 3, 3, 5, 7]);
    let [pad_before, pad_after] = [(); 2].map(|()| net.between(0, size / 2 + 1));
    Window { size, stride: net.pick(&[1, 1, 1, 2, 3]), dilation: net.pick(&[1, 1, 1, 2]), pad_before, pad_after }
}

/// The layer under test stands between two others, so that its operands can be narrow.
fn sandwich(net: &Net, channels: usize, filters: usize, groups: usize) -> Result<Vec<Value>> {
    let windows = if net.between(0, 4) == 0 { [Window::POINT; 2] } else { [any_window(net), any_window(net)] };
    let [height, width] = windows.map(|window| window.span() + net.between(0, 11));
    let x = pointwise(net, &net.input(&[net.between(1, 3), 3, height, width]), channels)?;
    let mut y = conv(net, &x, filters, windows, groups)?;
    if net.pick(&[true, false]) {
        y = y.add(pointwise(net, &net.input(&[y.shape()[0], 3, y.shape()[2], y.shape()[3]]), filters)?)?;
    }
    Ok(vec![pointwise(net, &y.relu()?, 8)?])
}

pub fn wide_layers(net: &Net) -> Result<Vec<Value>> {
    sandwich(net, net.pick(&[64, 120]), net.pick(&[32, 72, 136, 264]), 1)
}

pub fn narrow_layers(net: &Net) -> Result<Vec<Value>> {
    sandwich(net, net.pick(&[4, 5, 8, 16, 24, 40, 80]), net.pick(&[1, 8, 21, 40]), 1)
}

pub fn grouped_layers(net: &Net) -> Result<Vec<Value>> {
    let (groups, channels, filters) =
        net.pick(&[(24, 1, 1), (7, 1, 1), (16, 1, 2), (16, 4, 4), (2, 40, 48), (3, 5, 6)]);
    sandwich(net, groups * channels, groups * filters, groups)
}

/// More tiles than the card has places, so that blocks take several.
pub fn many_tiles(net: &Net) -> Result<Vec<Value>> {
    let x = pointwise(net, &net.input(&[3, 1, 170, 171]), 16)?;
    let y = conv(net, &x, 16, [Window::POINT, same(3)], 1)?.add(&x)?;
    Ok(vec![pointwise(net, &y, 8)?])
}

/// A batch that is large enough to start before all of it has arrived, and is not a whole number of slices.
pub fn sliced_batch(net: &Net) -> Result<Vec<Value>> {
    let x = net.input(&[7, 3, 230, 225]).mul(net.weights(&[3]).along(1, 4)?)?;
    let halving = [Window { size: 2, stride: 2, ..Window::POINT }; 2];
    let stem = conv(net, &x, 8, halving, 1)?.relu()?;
    let joined = Value::concat(&[pointwise(net, &stem, 8)?.add(&stem)?, pointwise(net, &stem, 8)?], 1)?;
    Ok(vec![conv(net, &joined, 8, halving, 1)?.add(conv(net, &stem, 8, halving, 1)?)?])
}

/// Ranks what a convolution and a product computed.
pub fn ranking(net: &Net) -> Result<Vec<Value>> {
    let features = conv(net, &pointwise(net, &net.input(&[1, 3, 9, 8]), 40)?, 24, [same(3); 2], 1)?;
    let scores = features.merge_axes(2..4)?.matmul(&net.input(&[1, 72, 5]))?.flatten()?;
    Ok(vec![scores.argsort(0, true, 60)?, scores])
}

/// Weights far outside the range of half floats, whose effects cancel.
pub fn extreme_weights(net: &Net) -> Result<Vec<Value>> {
    let huge = pointwise(net, &pointwise(net, &net.input(&[1, 3, 5, 5]), 32)?.relu()?, 32)?.mul(1e9)?.relu()?;
    Ok(vec![pointwise(net, &pointwise(net, &huge, 32)?.mul(1e-9)?.relu()?, 8)?])
}

/// Energies far below the range of half floats, under a logarithm.
pub fn faint_spectrum(net: &Net) -> Result<Vec<Value>> {
    let energies = net.fed(net.uniform(DType::F32, &[40, 64], 1e-10, 1e-9));
    let filters = net.builder.constant(net.uniform(DType::F32, &[64, 16], 0.1, 1.0))?;
    Ok(vec![energies.matmul(&filters)?.unary(UnaryOp::Log)?])
}

pub fn stems(net: &Net) -> Result<Vec<Value>> {
    let window = Window { stride: net.between(1, 2), ..same(net.pick(&[3, 7])) };
    let x = net.input(&[net.between(1, 2), net.pick(&[1, 3, 3]), net.between(20, 40), net.between(20, 70)]);
    let y = conv(net, &x, net.pick(&[20, 32, 64]), [window; 2], 1)?;
    let y = match net.between(0, 2) {
        0 => y.binary(BinaryOp::PRelu, net.weights(&[y.shape()[1]]).along(1, 4)?)?,
        _ => y.relu()?,
    };
    let windows = [Window { stride: 2, ..net.pick(&[same(3), Window { size: 3, ..Window::POINT }]) }; 2];
    let y = y.pool(PoolKind::Max, &windows, &y.window_counts(&windows)?)?;
    Ok(vec![pointwise(net, &y, 8)?])
}

pub fn inverted_residuals(net: &Net) -> Result<Vec<Value>> {
    let channels = net.pick(&[3, 4, 5, 24]);
    let stride = net.between(1, 2);
    let x = pointwise(net, &net.input(&[net.between(1, 2), 3, net.between(5, 20), net.between(5, 20)]), channels)?;
    let y = pointwise(net, &x, 6 * channels)?.clamp(0.0, 6.0)?;
    let y = conv(net, &y, 6 * channels, [Window { stride, ..same(3) }; 2], 6 * channels)?.clamp(0.0, 6.0)?;
    let y = pointwise(net, &y, channels)?;
    Ok(vec![pointwise(net, &if stride == 1 { y.add(&x)? } else { y }, 8)?])
}

pub fn branches(net: &Net) -> Result<Vec<Value>> {
    let x = pointwise(net, &net.input(&[net.between(1, 2), 3, 9, 11]), 32)?.relu()?;
    let pooled = x.pool(PoolKind::Average { count_padding: true }, &[same(3); 2], &[9, 11])?;
    let deep = conv(net, &pointwise(net, &x, 16)?, 24, [same(3); 2], 1)?;
    let joined = Value::concat(&[pointwise(net, &x, 40)?, deep, pooled], 1)?;
    let gate = pointwise(net, &joined.mean(&[2, 3], true)?, 96)?.sigmoid()?;
    let y = pointwise(net, &joined.mul(&gate)?, 16)?.activate(Activation::SILU)?;
    Ok(vec![y.pool(PoolKind::Max, &[9, 11].map(|size| Window { size, ..Window::POINT }), &[1, 1])?])
}

pub fn transformer(net: &Net) -> Result<Vec<Value>> {
    let batch = net.between(1, 2);
    let heads = 2;
    let depth = net.pick(&[8, 33, 64, 80]);
    let [queries, keys] = [(); 2].map(|()| net.pick(&[2, 17, 64, 130]));
    let heads_of = |length| net.input(&[batch, length, heads, depth]).swap_axes(1, 2);
    let mut scores = heads_of(queries)?.matmul(&heads_of(keys)?.transposed()?)?.mul(0.5)?;
    if net.pick(&[true, false]) {
        scores = scores.add(net.input(&[batch, 1, 1, keys]).mul(4.0)?)?;
    }
    let mixed = scores.softmax(3, false)?.matmul(&heads_of(keys)?)?.swap_axes(1, 2)?.merge_axes(2..4)?;
    let projected = mixed.matmul(&net.weights(&[heads * depth, 40]))?;
    let normalized = projected.normalize(&[2], 1e-5, true, Some(&net.weights(&[40])), None)?;
    let product = normalized.matmul(&net.weights(&[40, 24]))?.matmul(&net.input(&[batch, 24, 70]))?;
    Ok(vec![product])
}

/// A dense layer that keeps the size of its values near 1.
pub fn dense(net: &Net, x: &Value, columns: usize) -> Result<Value> {
    let depth = x.shape()[x.rank() - 1];
    let bound = (3.0 / depth as f64).sqrt();
    x.matmul(&net.builder.constant(net.uniform(DType::F32, &[depth, columns], -bound, bound))?)?
        .add(net.weights(&[columns]))
}

/// A gated layer of many rows: two products, or the halves of one.
pub fn gated_layer(net: &Net, x: &Value, hidden: usize, is_one_product: bool) -> Result<Value> {
    let [mut gate, mut linear] = if is_one_product {
        let both = dense(net, x, 2 * hidden)?;
        [both.slice(1, 0..hidden)?, both.slice(1, hidden..2 * hidden)?]
    } else {
        [dense(net, x, hidden)?, dense(net, x, hidden)?]
    };
    if net.pick(&[true, false]) {
        (gate, linear) = (linear, gate);
    }
    let gate = gate.activate(net.pick(&[Activation::SILU, Activation::GeluTanh, Activation::Sigmoid]))?;
    if net.pick(&[true, false]) { gate.mul(linear) } else { linear.mul(gate) }
}

pub fn gates(net: &Net) -> Result<Vec<Value>> {
    let x = dense(net, &net.input(&[net.pick(&[5, 130, 700]), 3]), net.pick(&[5, 24, 200]))?;
    let (hidden, is_one_product) = net.pick(&[(37, false), (200, false), (264, false), (64, true), (160, true)]);
    let y = gated_layer(net, &x, hidden, is_one_product)?;
    Ok(vec![if net.between(0, 3) == 0 { y } else { dense(net, &y, 8)? }])
}

/// A feed-forward block on normalised rows, whose first layer raises them by `gain`. The second lowers them again.
pub fn feed_forward(net: &Net, rows: usize, gain: f64) -> Result<Value> {
    let x = net.input(&[rows, 48]).normalize(&[1], 1e-5, true, Some(&net.weights(&[48])), None)?;
    let hidden = dense(net, &x, 80)?.mul(gain)?.relu()?;
    let y = hidden.matmul(&net.weights(&[80, 48]).mul(0.1 / gain)?)?.add(&x)?;
    dense(net, &gated_layer(net, &y.normalize(&[1], 1e-5, false, None, None)?, 64, false)?, 8)
}

/// Within the range of half floats, and far outside it.
pub fn feed_forwards(net: &Net) -> Result<Vec<Value>> {
    let rows = net.pick(&[1, 70]);
    [1.0, 3e4, 1e6, 1e-4, 1e-7].into_iter().map(|gain| feed_forward(net, rows, gain)).collect()
}

/// Enough tiles of the largest size for each block to take several.
pub fn tall_gate(net: &Net) -> Result<Vec<Value>> {
    let x = dense(net, &net.input(&[25_000, 1]), 72)?.relu()?;
    Ok(vec![dense(net, &gated_layer(net, &x, 136, false)?, 2)?])
}

/// The start of a vision transformer, and the feed-forward half of its block.
pub fn patches(net: &Net) -> Result<Vec<Value>> {
    let size = net.pick(&[7, 8, 16]);
    let width = net.pick(&[4, 36, 96, 200, 768, 1540]);
    let images = net.input(&[net.between(1, 2), 3, net.between(16, 50), net.between(16, 50)]);
    let x = conv(net, &images, width, [Window { size, stride: size, ..Window::POINT }; 2], 1)?.move_axis(1, 3)?;
    let bias = net.weights(&[width]);
    let normalized = x.normalize(
        &[3],
        1e-5,
        net.pick(&[true, false]),
        Some(&net.weights(&[width])),
        net.pick(&[Some(&bias), None]),
    )?;
    let activation = net.pick(&[Activation::Gelu, Activation::GeluTanh, Activation::SILU]);
    Ok(vec![dense(net, &dense(net, &normalized, 64)?.mul(8.0)?.activate(activation)?, width)?.add(&x)?])
}

/// A block of Swin on channels-last images: attention within shifted windows, and a residual.
pub fn windowed_block(net: &Net, x: &Value, window: usize) -> Result<Value> {
    let [batch, height, width, channels] = x.shape().try_into().unwrap();
    let roll = |x: &Value, axis: usize, by: usize| {
        Value::concat(&[x.slice(axis, by..x.shape()[axis])?, x.slice(axis, 0..by)?], axis)
    };
    let shift = net.between(0, window - 1);
    let mut y = x.normalize(&[3], 1e-5, true, Some(&net.weights(&[channels])), Some(&net.weights(&[channels])))?;
    if shift > 0 {
        y = roll(&roll(&y, 1, shift)?, 2, shift)?;
    }
    let windows = batch * (height / window) * (width / window);
    let tiled = y.reshape(&[batch, height / window, window, width / window, window, channels])?.swap_axes(2, 3)?;
    let tokens = tiled.reshape(&[windows, window * window, channels])?;
    let project = || dense(net, &tokens, 16)?.reshape(&[windows, window * window, 2, 8])?.swap_axes(1, 2);
    let weights = project()?.matmul(&project()?.transposed()?)?.softmax(3, false)?;
    let mixed = dense(net, &weights.matmul(&project()?)?.swap_axes(1, 2)?.merge_axes(2..4)?, channels)?;
    let tiled = mixed.reshape(&[batch, height / window, width / window, window, window, channels])?.swap_axes(2, 3)?;
    y = tiled.reshape(x.shape())?;
    if shift > 0 {
        y = roll(&roll(&y, 1, height - shift)?, 2, width - shift)?;
    }
    x.add(&y)
}

pub fn shifted_windows(net: &Net) -> Result<Vec<Value>> {
    let window = net.between(2, 4);
    let x = net.input(&[
        net.between(1, 2),
        window * net.between(1, 3),
        window * net.between(2, 3),
        net.pick(&[18, 40, 96]),
    ]);
    Ok(vec![windowed_block(net, &x, window)?])
}

/// A residual branch whose weights are too faint for half floats, on a residual that is as faint.
pub fn layer_scale(net: &Net) -> Result<Vec<Value>> {
    let x = net.input(&[net.between(100, 300), 136]);
    let y = dense(net, &dense(net, &x, 200)?.relu()?, 136)?.mul(1e-7)?.add(x.mul(1e-7)?)?;
    Ok(vec![y.mul(1e7)?])
}

/// A transformer whose batch starts before all of it has arrived.
pub fn sliced_tokens(net: &Net) -> Result<Vec<Value>> {
    let images = net.input(&[net.between(5, 7), 4, 384, 576]);
    let x = conv(net, &images, 16, [Window { size: 4, stride: 4, ..Window::POINT }; 2], 1)?;
    let x = x.move_axis(1, 3)?.add(net.weights(&[96, 144, 16]))?;
    Ok(vec![dense(net, &windowed_block(net, &x, 2)?, 8)?])
}

/// With threads enough for tall patches in one case of three.
pub fn large_depthwise(net: &Net) -> Result<Vec<Value>> {
    let window = Window { stride: net.pick(&[1, 1, 2]), ..same(7) };
    let (channels, least) = net.pick(&[(5, 1), (24, 6), (400, 50 * window.stride)]);
    let x = pointwise(net, &net.input(&[2, 1, least + net.between(0, 9), least + net.between(0, 9)]), channels)?;
    let y = conv(net, &x, channels, [window; 2], channels)?;
    let y = if window.stride == 1 && net.pick(&[true, false]) { y.add(&x)? } else { y.activate(Activation::SILU)? };
    Ok(vec![pointwise(net, &y, 2)?])
}

/// Enough tiles of the largest size for each block to take several, and some blocks one more than others.
pub fn tall_product(net: &Net) -> Result<Vec<Value>> {
    let x = net.input(&[41_000, 1]);
    let y = dense(net, &dense(net, &x, 136)?.relu()?, 104)?.add(x.mul(net.weights(&[104]))?)?;
    Ok(vec![dense(net, &y.activate(Activation::Gelu)?, 2)?])
}

/// Sizes at which the kernels share a result among blocks, or make several passes.
pub fn long_axes(net: &Net) -> Result<Vec<Value>> {
    let x = net.input(&[net.pick(&[9001, 20_000]), 6]);
    let flat = x.flatten()?;
    let line = x.at(1, 0)?;
    let positions = net.fed(net.uniform(DType::I64, &[3000], 0.0, 500.0));
    Ok(vec![
        flat.mean(&[0], false)?,
        x.reduce(ReduceOp::Max, &[0], false)?,
        x.reduce(ReduceOp::ArgMin, &[0], false)?,
        flat.reduce(ReduceOp::ArgMax, &[0], false)?,
        line.softmax(0, true)?,
        line.argsort(0, true, 700)?,
        line.cumulative_sum(0)?,
        net.input(&[500]).scatter(&[(0, &positions)], &net.input(&[3000]), ScatterOp::Add)?,
    ])
}

pub fn detection(net: &Net) -> Result<Vec<Value>> {
    let corner = net.input(&[2, 2500, 2]).mul(6.0)?;
    let boxes = Value::concat(&[corner.clone(), corner.add(net.input(&[2, 2500, 2]).abs()?)?], 2)?;
    let classes = net.fed(net.uniform(DType::I64, &[2, 2500], -1.5, 2.0)).cast(DType::F32)?;
    let kept = boxes.suppress_overlaps(&classes, Nms { threshold: 0.2, inclusive: false }, net.pick(&[100, 2400]))?;
    let field = net.input(&[5]).abs()?;
    let two = net.builder.full(DType::F32, &[5], 2.0)?;
    let fields = [&field, &field, &field, &field, &field, &field, &field, &two, &two];
    let nms = Nms { threshold: 0.3, inclusive: false };
    let selected = boxes.select_boxes(&net.input(&[2, 3, 2500]), Some(&net.input(&[1])), nms, 50)?;
    Ok(vec![kept, selected, net.input(&[1, 3, 6, 6]).pool_regions(RegionMode::BilinearMean, fields)?])
}

//! Convolution, pooling, products and normalisation, through every lowering that reaches their primitives.

use mxpred::Result;
use mxpred::graph::{Activation, BinaryOp, PoolKind, Value, Window};

use crate::harness::{Net, Subject, check};

on_every_backend!(convolutions, transposed_convolutions, pools, products, row_normalizations, branches);

const CHANNELS: [usize; 9] = [1, 3, 4, 8, 15, 16, 17, 33, 64];

pub fn window(net: &Net) -> Window {
    let size = net.pick(&[1, 2, 3, 3, 3, 5]);
    let [pad_before, pad_after] = [(); 2].map(|()| net.between(0, size / 2));
    Window { size, stride: net.pick(&[1, 1, 2, 3]), dilation: net.pick(&[1, 1, 1, 2]), pad_before, pad_after }
}

/// Images that the windows fit, and the windows.
pub fn images(net: &Net, channels: usize) -> (Value, Vec<Window>) {
    let windows: Vec<Window> = (0..net.pick(&[1, 2, 2, 2, 3])).map(|_| window(net)).collect();
    let sizes = windows.iter().map(|window| window.span() + net.between(0, 24 / windows.len().pow(2) + 2));
    (net.input(&[net.between(1, 2), channels].into_iter().chain(sizes).collect::<Vec<_>>()), windows)
}

pub fn kernel(net: &Net, leading: [usize; 2], windows: &[Window]) -> Value {
    net.weights(&leading.into_iter().chain(windows.iter().map(|window| window.size)).collect::<Vec<_>>())
}

fn epilogue(net: &Net, mut y: Value) -> Result<Value> {
    let per_channel = |y: &Value| net.weights(&[y.shape()[1]]).along(1, y.rank());
    for _ in 0..net.between(0, 4) {
        y = match net.between(0, 5) {
            0 => y.mul(per_channel(&y)?)?,
            1 => y.sub(per_channel(&y)?)?,
            2 => y.add(net.input(y.move_axis(1, y.rank() - 1)?.shape()).move_axis(y.rank() - 1, 1)?)?,
            3 => y.binary(BinaryOp::PRelu, per_channel(&y)?)?,
            4 => y.clamp(-0.5, 1.5)?,
            _ => {
                y.activate(net.pick(&[Activation::RELU, Activation::SILU, Activation::HardSwish, Activation::Gelu]))?
            }
        };
    }
    Ok(y)
}

fn convolutions(subjects: &[Subject]) {
    check(subjects, 60, |net| {
        let (groups, depth, filters) = match net.between(0, 3) {
            0 => (net.pick(&CHANNELS), 1, net.pick(&[1, 1, 2])),
            1 => (net.between(2, 4), net.pick(&[2, 4, 5]), net.pick(&[1, 4, 16])),
            _ => (1, net.pick(&CHANNELS), net.pick(&CHANNELS)),
        };
        let (x, windows) = images(net, groups * depth);
        Ok(vec![epilogue(net, x.conv(&kernel(net, [groups * filters, depth], &windows), &windows, groups)?)?])
    });
}

fn transposed_convolutions(subjects: &[Subject]) {
    check(subjects, 15, |net| {
        let groups = net.pick(&[1, 1, 3]);
        let depth = net.pick(&[1, 4, 9]);
        let filters = net.pick(&[1, 2, 5]);
        let (x, windows) = images(net, groups * depth);
        let sizes: Vec<usize> =
            x.shape()[2..].iter().zip(&windows).map(|(size, window)| size * window.stride).collect();
        let weights = kernel(net, [groups * depth, filters], &windows);
        Ok(vec![epilogue(net, x.conv_transpose(&weights, &windows, groups, &sizes)?)?])
    });
}

pub fn pool_kind(net: &Net) -> PoolKind {
    let average = |count_padding| PoolKind::Average { count_padding };
    net.pick(&[PoolKind::Max, PoolKind::Sum, average(true), average(false)])
}

fn pools(subjects: &[Subject]) {
    check(subjects, 40, |net| {
        let (x, windows) = images(net, net.pick(&CHANNELS));
        let counts: Vec<usize> = x.window_counts(&windows)?.iter().map(|count| count + net.between(0, 1)).collect();
        Ok(vec![x.pool(pool_kind(net), &windows, &counts)?])
    });
}

fn products(subjects: &[Subject]) {
    check(subjects, 50, |net| {
        let [m, n, k] = [(); 3].map(|()| net.pick(&[1, 2, 7, 16, 31, 70]));
        let matrices = |rows, columns| {
            let make = if net.between(0, 2) < 2 { Net::input } else { Net::weights };
            let batch = net.pick(&[&[][..], &[3], &[2, 1], &[2, 3]]);
            if net.pick(&[true, false]) {
                return make(net, &[batch, &[columns, rows]].concat()).transposed();
            }
            make(net, &[batch, &[rows, columns + 1]].concat()).slice(batch.len() + 1, 1..columns + 1)
        };
        Ok(vec![matrices(m, k)?.matmul(&matrices(k, n)?)?])
    });
}

fn row_normalizations(subjects: &[Subject]) {
    check(subjects, 30, |net| {
        let x = net.input(&[net.between(1, 3), net.pick(&[2, 5, 40]), net.pick(&[2, 15, 16, 65, 300])]).mul(8.0)?;
        let axis = net.between(1, 2);
        let [scale, bias] = [(); 2].map(|()| net.weights(&[x.shape()[axis]]).along(axis, 3).ok());
        let normalized = x.normalize(&[axis], 0.1, net.pick(&[true, false]), scale.as_ref(), bias.as_ref())?;
        Ok(vec![x.softmax(axis, false)?, x.softmax(axis, true)?, normalized, x.group_norm(1, 0.1)?])
    });
}

/// An inception block: branches that meet in nested concatenations.
fn branches(subjects: &[Subject]) {
    check(subjects, 8, |net| {
        let x = net.input(&[net.between(1, 2), 16, 9, 7]);
        let same = |size: usize| [Window { size, pad_before: size / 2, pad_after: size / 2, ..Window::POINT }; 2];
        let conv = |x: &Value, size| {
            x.conv(&kernel(net, [net.pick(&CHANNELS), x.shape()[1]], &same(size)), &same(size), 1)?.relu()
        };
        let stem = conv(&x, 1)?;
        let inner = Value::concat(&[conv(&stem, 3)?, conv(&stem, 1)?], 1)?;
        let joined = Value::concat(&[inner, stem.pool(PoolKind::Max, &same(3), &[9, 7])?, conv(&x, 5)?, stem], 1)?;
        Ok(vec![conv(&joined, 1)?.mean(&[2, 3], false)?, joined])
    });
}

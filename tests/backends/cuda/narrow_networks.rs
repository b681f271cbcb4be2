//! Networks with weights that are codes, large enough to have many variants.

use mxpred::Result;
use mxpred::graph::quantized::Packing;
use mxpred::graph::{Activation, DType, PoolKind, Value, Window};

use super::networks::{dense, same};
use crate::harness::Net;
use crate::spelling::Spelling;

/// With weights that the integer kernels are sure to take.
fn integer_conv(it: &Spelling, x: &Value, filters: usize, windows: [Window; 2], groups: usize) -> Result<Value> {
    let shape = [filters, x.shape()[1] / groups, windows[0].size, windows[1].size];
    let codes = it.trained_codes(DType::I8, &shape)?;
    let scales = it.scales(1.0 / 1024.0, &[filters, 1, 1, 1])?;
    let weights = it.dequantize(&codes, &scales, &it.net.builder.full(DType::I8, &[], 0)?)?;
    it.bias(&x.conv(&weights, &windows, groups)?)
}

pub fn integer_layers(net: &Net) -> Result<Vec<Value>> {
    let it = Spelling { net, is_plain: false };
    let (groups, channels, filters) = net.pick(&[
        (1, 3, 64),
        (1, 16, 21),
        (1, 32, 72),
        (1, 64, 64),
        (1, 144, 256),
        (1, 272, 192),
        (2, 48, 64),
        (48, 1, 1),
    ]);
    let windows = if net.between(0, 2) == 0 { [Window::POINT; 2] } else { [it.window(), it.window()] };
    let x = it.images([net.between(1, 2), groups * channels, net.between(5, 11), net.between(5, 13)])?;
    Ok(vec![it.tail(integer_conv(&it, &x, groups * filters, windows, groups)?)?])
}

/// A block of ResNet after its first layer, with the zero points that quantisers give to what follows a ReLU.
pub fn integer_block(net: &Net) -> Result<Vec<Value>> {
    let it = Spelling { net, is_plain: false };
    let dtype = net.pick(&[DType::U8, DType::I8]);
    let rectified = |y: Value| {
        let scale = net.builder.full(DType::F32, &[], 0.0625)?;
        let zero_point = net.builder.full(dtype, &[], dtype.range().0)?;
        y.relu()?.quantize(&scale, &zero_point, dtype.range())?.dequantize(&scale, &zero_point)
    };
    let [images, _] = it.requantize(&net.input(&[2, 3, 30, 27]).mul(16.0)?)?;
    let x = rectified(integer_conv(&it, &images, 128, [Window { stride: 2, ..same(7) }; 2], 1)?)?;
    let x = x.pool(PoolKind::Max, &[same(3); 2], &x.shape()[2..])?;
    let y = rectified(integer_conv(&it, &x, 64, [Window::POINT; 2], 1)?)?;
    let y = rectified(integer_conv(&it, &y, 64, [same(3); 2], 1)?)?;
    let [y, _] = it.requantize(&integer_conv(&it, &y, 128, [Window::POINT; 2], 1)?)?;
    Ok(vec![rectified(y.add(&x)?)?])
}

/// `[depth, filters]`, in blocks.
pub fn coded_matrix(net: &Net, depth: usize, filters: usize) -> Result<Value> {
    let it = Spelling { net, is_plain: false };
    let packing = Packing { bits: net.pick(&[2, 4, 4, 8]), signed: net.pick(&[true, false]) };
    let block = net.pick(&[16, 32, 128]);
    let blocks = depth.div_ceil(block);
    let zero_points = it.constant_codes(packing, net.pick(&[&[][..], &[filters, blocks, 1]]))?;
    let scales = it.scales(0.25 / f64::from(1 << packing.bits), &[filters, blocks, 1])?;
    let weights = it.dequantize(&it.constant_codes(packing, &[filters, blocks, block])?, &scales, &zero_points)?;
    weights.merge_axes(1..3)?.slice(1, 0..depth)?.transposed()
}

/// Between two float layers, so that its operands can be narrow.
pub fn coded_weights(net: &Net) -> Result<Vec<Value>> {
    let rows = net.pick(&[1, 3, 9, 150]);
    let depth = net.pick(&[8, 27, 96, 576, 1400]);
    let filters = net.pick(&[5, 72, 264]);
    let y = dense(net, &net.input(&[rows, 16]), depth)?.matmul(&coded_matrix(net, depth, filters)?)?;
    let y = y.mul(0.5)?.add(net.weights(&[filters]))?.add(dense(net, &net.input(&[rows, 16]), filters)?)?;
    Ok(vec![dense(net, &y.activate(Activation::SILU)?, 8)?])
}

//! The convolution whose weights are codes.

use super::sums::taps;
use super::{scalar, unravel};
use crate::Result;
use crate::graph::quantized::{Codes, QuantizedConv};
use crate::graph::{BinaryOp, DType, Layout, Node, Tensor};

pub fn conv(op: &QuantizedConv, inputs: &[Tensor], node: &Node) -> Result<Tensor> {
    let images = &inputs[QuantizedConv::IMAGES];
    let image_layout = Layout::dense(images.shape());
    let image_zero_point = inputs[QuantizedConv::IMAGE_ZERO_POINT].get(0).as_f64();
    let scales = &inputs[QuantizedConv::SCALES];
    let code = |codes: &Codes, input: usize, coordinates: &[usize]| {
        f64::from(codes.packing.read(inputs[input].bytes(), codes.layout.position(coordinates)))
    };
    let weight = |filter: usize, i: usize, j: usize, channel: usize| {
        let block = channel / op.block;
        let zero_point = code(&op.zero_points, QuantizedConv::ZERO_POINTS, &[filter, block]);
        let scale = scales.get(filter * scales.shape()[1] + block).as_f64();
        (code(&op.codes, QuantizedConv::CODES, &[filter, i, j, channel]) - zero_point) * scale
    };
    let depth = op.codes.layout.shape[3];
    let group_filters = node.shape[3] / op.conv.groups;
    Tensor::from_fn(node.dtype, &node.shape, |index| {
        let [image, row, column, filter] = unravel(index, &node.shape);
        let mut sum = 0.0;
        for (i, y) in taps(op.conv.window[0], row, images.shape()[1]) {
            for (j, x) in taps(op.conv.window[1], column, images.shape()[2]) {
                let pixel = image_layout.position(&[image, y, x, filter / group_filters * depth]);
                for channel in 0..depth {
                    sum += (images.get(pixel + channel).as_f64() - image_zero_point) * weight(filter, i, j, channel);
                }
            }
        }
        if node.dtype == DType::I32 { sum } else { finish(op, inputs, sum, filter, index) }
    })
}

fn finish(op: &QuantizedConv, inputs: &[Tensor], sum: f64, filter: usize, index: usize) -> f64 {
    let epilogue = &op.conv.epilogue;
    let of_filter = |tensor: &Option<Tensor>, neutral| tensor.as_ref().map_or(neutral, |t| t.get(filter).as_f64());
    let mut y = sum * inputs[QuantizedConv::IMAGE_SCALES].get(filter).as_f64();
    y = y * of_filter(&epilogue.scale, 1.0) + of_filter(&epilogue.bias, 0.0);
    y = op.rounding.map_or(y, |rounding| rounding.affine.real(rounding.code(y).into()));
    y += inputs.get(QuantizedConv::RESIDUAL).map_or(0.0, |residual| op.residual.real(residual.get(index).as_f64()));
    y = scalar::binary_float(BinaryOp::PRelu, y, of_filter(&epilogue.slopes, 1.0));
    y = epilogue.activation.map_or(y, |activation| scalar::activate(activation, y));
    op.output.map_or(y, |output| output.code(y).into())
}

/// A pooling of bytes, by way of `pool_floats`.
pub fn pool(images: &Tensor, pool_floats: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let pooled = pool_floats(&images.cast(DType::F32)?)?;
    let lowest = images.dtype().range().0;
    Tensor::from_fn(images.dtype(), pooled.shape(), |index| pooled.get(index).as_f64().max(lowest))
}

//! The float32 primitives that sum over windows or rows.

use super::{Floats, scalar, unravel};
use crate::Result;
use crate::graph::{Attention, BinaryOp, Conv, DType, Pool, PoolKind, Tensor, Window};

fn dot(left: &[f32], right: &[f32], len: usize) -> f64 {
    left[..len].iter().zip(right).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Each tap of a window that falls inside an axis of `len` elements, and where it falls.
pub(super) fn taps(window: Window, output: usize, len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..window.size).map(move |tap| (tap, window.source(output, tap) as usize)).filter(move |&(_, at)| at < len)
}

pub fn conv(conv: &Conv, inputs: &[Tensor], shape: &[usize]) -> Result<Tensor> {
    let images = Floats::of(&inputs[0]);
    let weights = Floats::of(&inputs[1]);
    let epilogue = &conv.epilogue;
    let depth = weights.size(3);
    let group_filters = shape[3] / conv.groups;
    Tensor::from_fn(DType::F32, shape, |index| {
        let [image, row, column, filter] = unravel(index, shape);
        let mut sum = 0.0;
        for (i, y) in taps(conv.window[0], row, images.size(1)) {
            for (j, x) in taps(conv.window[1], column, images.size(2)) {
                let pixel = images.from(&[image, y, x, filter / group_filters * depth]);
                sum += dot(pixel, weights.from(&[filter, i, j, 0]), depth);
            }
        }
        let of_filter = |tensor: &Option<Tensor>, neutral| tensor.as_ref().map_or(neutral, |t| t.get(filter).as_f64());
        sum = sum * of_filter(&epilogue.scale, 1.0) + of_filter(&epilogue.bias, 0.0);
        sum += inputs.get(2).map_or(0.0, |residual| residual.get(index).as_f64());
        sum = scalar::binary_float(BinaryOp::PRelu, sum, of_filter(&epilogue.slopes, 1.0));
        epilogue.activation.map_or(sum, |activation| scalar::activate(activation, sum))
    })
}

pub fn pool(pool: &Pool, images: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let images = &Floats::of(images);
    let [height, width] = pool.window;
    Tensor::from_fn(DType::F32, shape, |index| {
        let [image, row, column, channel] = unravel(index, shape);
        let values = taps(height, row, images.size(1)).flat_map(|(_, y)| {
            taps(width, column, images.size(2)).map(move |(_, x)| images.at(&[image, y, x, channel]))
        });
        match pool.kind {
            PoolKind::Max => values.reduce(f64::max).unwrap_or(f32::MIN.into()),
            PoolKind::Sum => values.sum(),
            PoolKind::Average { count_padding } => {
                let count = height.counted_taps(row, images.size(1), count_padding)
                    * width.counted_taps(column, images.size(2), count_padding);
                values.sum::<f64>() / count.max(1) as f64
            }
        }
    })
}

pub fn matmul(left: &Tensor, right: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let m = shape[shape.len() - 2];
    let n = shape[shape.len() - 1];
    let k = left.shape()[shape.len() - 1];
    let left = left.elements::<f32>();
    let right = right.elements::<f32>();
    Tensor::from_fn(DType::F32, shape, |index| {
        let row = &left[index / n * k..];
        let column = &right[index / (m * n) * k * n + index % n..];
        (0..k).map(|i| f64::from(row[i]) * f64::from(column[i * n])).sum::<f64>()
    })
}

fn softmax_row(row: &mut [f64], log: bool) {
    let greatest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = row.iter().map(|x| (x - greatest).exp()).sum();
    for x in row {
        *x = if log { *x - greatest - total.ln() } else { (*x - greatest).exp() / total };
    }
}

/// A matrix whose rows, of `len` elements, `fill` computes from their numbers.
fn by_rows(shape: &[usize], len: usize, mut fill: impl FnMut(usize) -> Vec<f64>) -> Result<Tensor> {
    let mut row = Vec::new();
    Tensor::from_fn(DType::F32, shape, |index| {
        if index.is_multiple_of(len) {
            row = fill(index / len);
        }
        row[index % len]
    })
}

fn row_of(matrix: &Floats, row: usize) -> Vec<f64> {
    (0..matrix.size(1)).map(|column| matrix.at(&[row, column])).collect()
}

pub fn softmax(input: &Tensor, log: bool) -> Result<Tensor> {
    let matrix = Floats::of(input);
    by_rows(input.shape(), matrix.size(1), |row| {
        let mut row = row_of(&matrix, row);
        softmax_row(&mut row, log);
        row
    })
}

pub fn normalize(inputs: &[Tensor], epsilon: f32, center: bool) -> Result<Tensor> {
    let [matrix, scale, bias] = [0, 1, 2].map(|input| Floats::of(&inputs[input]));
    let len = matrix.size(1);
    by_rows(inputs[0].shape(), len, |row| {
        let row = row_of(&matrix, row);
        let mean = if center { row.iter().sum::<f64>() / len as f64 } else { 0.0 };
        let deviation = (row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len as f64 + f64::from(epsilon)).sqrt();
        (0..len).map(|i| (row[i] - mean) / deviation * scale.at(&[i]) + bias.at(&[i])).collect()
    })
}

pub fn attention(inputs: &[Tensor], op: Attention, shape: &[usize]) -> Result<Tensor> {
    let Attention { scale, zeroes_empty_rows, .. } = op;
    let [queries, keys, values] = [0, 1, 2].map(|input| Floats::of(&inputs[input]));
    let (inputs, slack) = op.split_slack(inputs);
    let slack = slack.first().map_or(0, |slack| slack.get(0).as_i64().clamp(0, keys.size(2) as i64 - 1));
    let mask = inputs.get(3).map(Floats::of);
    by_rows(shape, shape[3], |row| {
        let [batch, time, head] = unravel(row, shape);
        let key_head = head / (queries.size(1) / keys.size(1));
        let score = |source| {
            let product =
                dot(queries.from(&[batch, head, time, 0]), keys.from(&[batch, key_head, source, 0]), keys.size(3));
            let added = mask.as_ref().map_or(0.0, |mask| mask.at(&[batch, head, time, source]));
            // A score is a float32, so a large mask absorbs the product.
            f64::from((product * f64::from(scale) + added) as f32)
        };
        let mut shares: Vec<f64> = (0..keys.size(2) - slack as usize).map(score).collect();
        softmax_row(&mut shares, false);
        if zeroes_empty_rows && shares[0].is_nan() {
            shares.clear();
        }
        let mixed = |column| (0..shares.len()).map(|s| shares[s] * values.at(&[batch, key_head, s, column])).sum();
        (0..shape[3]).map(mixed).collect()
    })
}

//! The primitives in which the order of elements matters.

use std::cmp::Ordering;

use super::scalar;
use crate::graph::{BinaryOp, DType, Nms, Scalar, ScatterOp, Tensor};
use crate::{Result, sorting};

fn compare(left: Scalar, right: Scalar) -> Ordering {
    match (left, right) {
        (Scalar::Int(a), Scalar::Int(b)) => a.cmp(&b),
        _ => {
            let a = left.as_f64();
            let b = right.as_f64();
            a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
        }
    }
}

/// An int64 matrix whose rows are the first positions that `list` gives for their numbers, then -1.
fn position_rows(shape: &[usize], mut list: impl FnMut(usize) -> Vec<usize>) -> Result<Tensor> {
    Tensor::build(DType::I64, shape, |bytes| {
        for (number, row) in bytes.elements_mut::<i64>().chunks_mut(shape[1]).enumerate() {
            row.fill(-1);
            for (slot, position) in row.iter_mut().zip(list(number)) {
                *slot = position as i64;
            }
        }
        Ok(())
    })
}

pub(super) fn sort(input: &Tensor, descending: bool, shape: &[usize]) -> Result<Tensor> {
    let len = input.shape()[1];
    position_rows(shape, |row| {
        sorting::positions(len, &|a, b| {
            let order = compare(input.get(row * len + a), input.get(row * len + b));
            if descending { order.reverse() } else { order }
        })
    })
}

/// What a scatter leaves where `old` was.
pub fn scattered(op: ScatterOp, old: Scalar, update: Scalar) -> Scalar {
    match op {
        ScatterOp::Replace => update,
        ScatterOp::Add => scalar::binary(BinaryOp::Add, old, update),
        ScatterOp::Mul => scalar::binary(BinaryOp::Mul, old, update),
        ScatterOp::Max => scalar::binary(BinaryOp::Max, old, update),
        ScatterOp::Min => scalar::binary(BinaryOp::Min, old, update),
    }
}

pub(super) fn scatter(op: ScatterOp, inputs: &[Tensor]) -> Result<Tensor> {
    let base = &inputs[0];
    let dtype = inputs[0].dtype();
    Tensor::build(dtype, base.shape(), |bytes| {
        bytes.copy_from_slice(base.bytes());
        for (&position, update) in inputs[1].elements::<i64>().iter().zip(inputs[2].scalars()) {
            if let Some(position) = usize::try_from(position).ok().filter(|&position| position < base.len()) {
                scattered(op, Scalar::read(dtype, bytes, position), update).write(dtype, bytes, position);
            }
        }
        Ok(())
    })
}

pub(super) fn cumulative_sum(input: &Tensor) -> Result<Tensor> {
    let dtype = input.dtype();
    let len = input.shape()[1];
    let inner = input.shape()[2];
    Tensor::build(dtype, input.shape(), |bytes| {
        for (index, x) in input.scalars().enumerate() {
            let before = (!(index / inner).is_multiple_of(len)).then(|| Scalar::read(dtype, bytes, index - inner));
            before.map_or(x, |before| scalar::binary(BinaryOp::Add, before, x)).write(dtype, bytes, index);
        }
        Ok(())
    })
}

/// Whether one box suppresses the other, each being `x1, y1, x2, y2`.
#[inline]
pub fn overlaps(nms: Nms, a: [f32; 4], b: [f32; 4]) -> bool {
    let area = |[x1, y1, x2, y2]: [f32; 4]| (x2 - x1).max(0.0) * (y2 - y1).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    let union = area(a) + area(b) - shared;
    let ratio = if union > 0.0 { shared / union } else { 0.0 };
    if nms.inclusive { ratio >= nms.threshold } else { ratio > nms.threshold }
}

pub(super) fn nms(nms: Nms, inputs: &[Tensor], shape: &[usize]) -> Result<Tensor> {
    let len = inputs[1].shape()[1];
    position_rows(shape, |row| {
        let boxes = &inputs[0].elements::<f32>().as_chunks::<4>().0[row * len..];
        let classes = &inputs[1].elements::<f32>()[row * len..];
        let mut kept: Vec<usize> = Vec::new();
        for next in (0..len).filter(|&next| classes[next] >= 0.0) {
            if !kept.iter().any(|&best| classes[best] == classes[next] && overlaps(nms, boxes[best], boxes[next])) {
                kept.push(next);
            }
        }
        kept
    })
}

pub(super) fn select_boxes(nms: Nms, inputs: &[Tensor], shape: &[usize]) -> Result<Tensor> {
    let classes = shape[1];
    let most = shape[2];
    let len = inputs[0].shape()[1];
    let least_score = inputs.get(2).map(|least| least.elements::<f32>()[0]);
    Tensor::build(DType::I64, shape, |bytes| {
        let rows = bytes.elements_mut::<[i64; 3]>();
        rows.fill([-1; 3]);
        let mut selected = 0;
        for (list, scores) in inputs[1].elements::<f32>().chunks(len).enumerate() {
            let boxes = &inputs[0].elements::<f32>().as_chunks::<4>().0[list / classes * len..];
            let score = |position: usize| Scalar::Float(scores[position].into());
            let ranking = sorting::positions(len, &|a, b| compare(score(b), score(a)));
            let mut kept: Vec<usize> = Vec::new();
            for next in ranking.into_iter().filter(|&next| least_score.is_none_or(|least| scores[next] > least)) {
                if kept.len() < most && !kept.iter().any(|&best| overlaps(nms, boxes[best], boxes[next])) {
                    kept.push(next);
                    rows[selected] = [list / classes, list % classes, next].map(|index| index as i64);
                    selected += 1;
                }
            }
        }
        Ok(())
    })
}

//! Matrix products.

use super::Value;
use super::views::broadcast_shapes;
use crate::Result;
use crate::graph::{Conv, Epilogue, Op, Window};

impl Value {
    /// NumPy's `matmul`.
    pub fn matmul(&self, other: &Value) -> Result<Value> {
        self.expect_dtype_of(other)?;
        let mismatch = || error!(InvalidModel, "cannot multiply matrices {:?} and {:?}", self.shape(), other.shape());
        let (left_batch, [m, k], right_batch, [depth, n]) = match (self.shape(), other.shape()) {
            ([], _) | (_, []) => return Err(mismatch()),
            (_, [_]) => return self.matmul(&other.unsqueeze(1)?)?.squeeze(self.rank() - 1),
            ([_], _) => return self.unsqueeze(0)?.matmul(other)?.squeeze(other.rank() - 2),
            ([left @ .., m, k], [right @ .., depth, n]) => (left, [*m, *k], right, [*depth, *n]),
        };
        let batch = broadcast_shapes(left_batch, right_batch).ok().filter(|_| k == depth).ok_or_else(mismatch)?;
        let batched = |rows: usize, columns: usize| [&batch[..], &[rows, columns]].concat();
        let shape = batched(m, n);
        let rank = batch.len() + 2;
        if k == 0 || shape.contains(&0) {
            return self.builder.full(self.dtype, &shape, 0);
        }
        if !self.is_f32() {
            let left = self.unsqueeze(self.rank())?;
            let right = other.unsqueeze(other.rank() - 2)?;
            return left.sum_of_products(&right, &[rank - 1])?.squeeze(rank - 1);
        }
        // Such a product gives a rotary embedding its angles, which no reduced precision may round.
        if k == 1 && (self.is_constant() || other.is_constant()) {
            return self.mul(other);
        }
        if other.is_constant() && other.len() == k * n {
            return self.times_weights(&other.reshape(&[k, n])?.transposed()?)?.reshape(&shape);
        }
        if self.is_constant() && self.len() == m * k {
            let product = other.transposed()?.times_weights(&self.reshape(&[m, k])?)?;
            return product.transposed()?.reshape(&shape);
        }
        let left = self.with_unit_stride()?.broadcast_to(&batched(m, k))?;
        let right = other.with_unit_stride()?.broadcast_to(&batched(k, n))?;
        self.builder.compute(Op::MatMul, &[&left, &right], self.dtype, &shape)
    }

    /// The product of the last axis with constant weights `[n, k]`.
    fn times_weights(&self, weights: &Value) -> Result<Value> {
        let [n, k] = weights.dims()?;
        let weights = weights.widened()?.reshape(&[n, 1, 1, k])?;
        self.by_rows(&[self.rank() - 1], |rows| {
            let count = rows.shape()[0];
            let conv = Conv { window: [Window::POINT; 2], groups: 1, epilogue: Epilogue::default() };
            let image = rows.reshape(&[1, 1, count, k])?;
            image.convolve(&weights, conv, &[1, 1, count, n])?.reshape(&[count, n])
        })
    }

    /// The matrices with stride 1 along their rows or their columns.
    fn with_unit_stride(&self) -> Result<Value> {
        let value = self.widened()?;
        let mut layout = value.layout().clone();
        let matrix = layout.rank() - 2..layout.rank();
        if let Some(axis) = matrix.clone().rev().find(|&axis| layout.shape[axis] == 1) {
            layout.strides[axis] = 1;
        }
        let usable = layout.strides[matrix.clone()].contains(&1) && layout.strides[matrix].iter().all(|&s| s >= 0);
        if usable { Ok(value.viewed(layout)) } else { value.store(self.dtype.widened()) }
    }
}

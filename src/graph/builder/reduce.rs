//! Reductions, running sums and sorting.

use super::Value;
use super::map::LoopNest;
use super::views::inverse;
use crate::Result;
use crate::graph::{BinaryOp, DType, Instr, Op, ReduceOp};

impl Value {
    /// Reduces over distinct axes, which stay with size 1 if `keep_axes`. The result has this value's type, or is
    /// int64 for `ArgMax` and `ArgMin`.
    pub fn reduce(&self, op: ReduceOp, axes: &[usize], keep_axes: bool) -> Result<Value> {
        let mut shape = self.shape().to_vec();
        for (position, &axis) in axes.iter().enumerate() {
            self.size(axis)?;
            ensure!(!axes[..position].contains(&axis), InvalidModel, "axis {axis} is given twice");
            shape[axis] = 1;
        }
        let count: usize = axes.iter().map(|&axis| self.shape()[axis]).product();
        let is_position = matches!(op, ReduceOp::ArgMax | ReduceOp::ArgMin);
        let dtype = if is_position { DType::I64 } else { self.dtype };
        let (inner, outer) = self.stages_of_reduction(axes);
        let reduced = match op {
            _ if count == 0 => self.reduce_nothing(op, &shape)?,
            _ if count == 1 && is_position => self.builder.full(dtype, &shape, 0)?,
            _ if count == 1 => self.clone(),
            ReduceOp::Mean if !dtype.is_float() => self.to_wide()?.sum(axes, true)?.div(count as i64)?,
            _ if !is_position && !outer.is_empty() => self.reduce(op, &outer, true)?.reduce(op, &inner, true)?,
            _ => {
                let wide = self.to_wide()?;
                let mut nest = LoopNest::new(&[&wide])?.reducing(op, axes);
                nest.load(0);
                nest.finish(if is_position { dtype } else { wide.dtype })?
            }
        };
        let kept = (0..shape.len()).filter(|axis| keep_axes || !axes.contains(axis));
        reduced.convert(dtype)?.reshape(&kept.map(|axis| shape[axis]).collect::<Vec<_>>())
    }

    /// A short run of innermost axes, and the other axes, which are best reduced first: that reads whole rows, as when
    /// group normalisation sums over the pixels before the channels of a group. Both empty if one stage serves.
    fn stages_of_reduction(&self, axes: &[usize]) -> (Vec<usize>, Vec<usize>) {
        let mut order = self.layout().memory_order();
        order.retain(|&axis| self.shape()[axis] > 1);
        let inner: Vec<usize> = order.iter().rev().copied().take_while(|axis| axes.contains(axis)).collect();
        order.retain(|axis| axes.contains(axis) && !inner.contains(axis));
        let count = |axes: &[usize]| axes.iter().map(|&axis| self.shape()[axis]).product::<usize>();
        if (2..64).contains(&count(&inner)) && count(&order) >= 16 { (inner, order) } else { Default::default() }
    }

    fn reduce_nothing(&self, op: ReduceOp, shape: &[usize]) -> Result<Value> {
        let identity = match op {
            ReduceOp::Sum => 0.0,
            ReduceOp::Product => 1.0,
            ReduceOp::Mean => f64::NAN,
            ReduceOp::Max => f64::NEG_INFINITY,
            ReduceOp::Min => f64::INFINITY,
            ReduceOp::ArgMax | ReduceOp::ArgMin => {
                bail!(InvalidModel, "an empty axis has no greatest or least element")
            }
        };
        let (lowest, highest) = self.dtype.range();
        self.builder.full(self.dtype, shape, identity.clamp(lowest, highest))
    }

    pub fn sum(&self, axes: &[usize], keep_axes: bool) -> Result<Value> {
        self.reduce(ReduceOp::Sum, axes, keep_axes)
    }

    /// The mean and the mean squared deviation from it, with the axes kept.
    pub fn mean_and_variance(&self, axes: &[usize]) -> Result<[Value; 2]> {
        let mean = self.mean(axes, true)?;
        let variance = self.sub(&mean)?.square()?.mean(axes, true)?;
        Ok([mean, variance])
    }

    pub fn mean(&self, axes: &[usize], keep_axes: bool) -> Result<Value> {
        self.reduce(ReduceOp::Mean, axes, keep_axes)
    }

    /// The sum of broadcast products over distinct axes that are not empty, which stay with size 1.
    pub(super) fn sum_of_products(&self, other: &Value, axes: &[usize]) -> Result<Value> {
        let left = self.to_wide()?;
        let right = other.to_wide()?;
        let mut nest = LoopNest::new(&[&left, &right])?.reducing(ReduceOp::Sum, axes);
        let product = Instr::Binary(BinaryOp::Mul, nest.load(0), nest.load(1));
        nest.expr.push(product, left.dtype);
        nest.finish(left.dtype)?.convert(self.dtype)
    }

    /// Running sums along an axis, each including its own element.
    pub fn cumulative_sum(&self, axis: usize) -> Result<Value> {
        let size = self.size(axis)?;
        let shape = self.shape();
        let folded = [shape[..axis].iter().product(), size, shape[axis + 1..].iter().product()];
        let input = self.to_wide()?.dense()?.reshape(&folded)?;
        self.builder.compute(Op::CumulativeSum, &[&input], input.dtype, &folded)?.convert(self.dtype)?.reshape(shape)
    }

    /// The int64 positions along an axis of its first `count` elements in sorted order. Equal ones keep their order.
    pub fn argsort(&self, axis: usize, descending: bool, count: usize) -> Result<Value> {
        let size = self.size(axis)?;
        ensure!(count <= size, InvalidModel, "cannot take {count} elements from axis {axis} of {:?}", self.shape());
        self.to_wide()?.by_rows(&[axis], |rows| {
            self.builder.compute(Op::Sort { descending }, &[rows], DType::I64, &[rows.shape()[0], count])
        })
    }

    /// Applies `operation` to a dense matrix with a row for each position on the other axes, taken in memory order.
    /// It may change the length of the rows only if they are a single axis.
    pub(super) fn by_rows(&self, axes: &[usize], operation: impl FnOnce(&Value) -> Result<Value>) -> Result<Value> {
        let mut order = self.layout().memory_order();
        order.retain(|axis| !axes.contains(axis));
        let outer = order.len();
        order.extend(axes);
        let input = self.permute(&order)?.dense()?;
        let mut shape = input.shape().to_vec();
        let result = operation(&input.reshape(&[shape[..outer].iter().product(), shape[outer..].iter().product()])?)?;
        if axes.len() == 1 {
            shape[outer] = result.shape()[1];
        }
        result.reshape(&shape)?.permute(&inverse(&order))
    }

    /// Floats as they are, and everything else as int64: the types that reductions, sorts and scatters come in.
    pub(super) fn to_wide(&self) -> Result<Value> {
        self.convert(if self.dtype.is_float() { self.dtype } else { DType::I64 })
    }
}

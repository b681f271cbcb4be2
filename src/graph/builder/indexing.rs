//! Joining, padding, and reading or writing at computed positions.

use super::Value;
use super::map::{LoopNest, leading_order};
use super::views::inverse;
use crate::Result;
use crate::graph::{DType, Instr, Layout, Op, Scalar, ScatterOp, element_count};

/// A scatter of whole slices becomes a gather if each has so many elements, and one slice in so many is replaced.
const LEAST_SLICE: usize = 16;
const LEAST_REPLACED_SHARE: usize = 8;

/// What lies beyond the ends of an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PadMode {
    Constant(Scalar),
    /// The nearest element.
    Edge,
    /// The mirror image, without repeating the edge.
    Reflect,
    /// The other end.
    Wrap,
}

impl PadMode {
    pub const ZEROS: Self = Self::Constant(Scalar::Int(0));

    fn source(self, position: i64, size: i64) -> i64 {
        match self {
            Self::Constant(_) | Self::Edge => position,
            Self::Wrap => position.rem_euclid(size),
            Self::Reflect => {
                let period = (2 * size - 2).max(1);
                position.rem_euclid(period).min((-position).rem_euclid(period))
            }
        }
    }
}

/// The one axis that grows, if no other changes.
fn only_padded_axis(widths: &[(i64, i64)]) -> Option<usize> {
    let mut changed = widths.iter().enumerate().filter(|(_, widths)| **widths != (0, 0));
    let (axis, &(before, after)) = changed.next()?;
    (changed.next().is_none() && before.min(after) >= 0).then_some(axis)
}

impl Value {
    /// Joins values of one type whose shapes differ only along `axis`.
    pub fn concat(parts: &[Value], axis: usize) -> Result<Value> {
        let Some(first) = parts.first() else { bail!(InvalidModel, "there is nothing to join") };
        first.size(axis)?;
        let mut shape = first.shape().to_vec();
        shape[axis] = 0;
        for part in parts {
            first.expect_dtype_of(part)?;
            let fits = part.rank() == shape.len() && (0..shape.len()).all(|a| a == axis || part.shape()[a] == shape[a]);
            ensure!(fits, InvalidModel, "cannot join {:?} and {:?} along axis {axis}", first.shape(), part.shape());
            shape[axis] = shape[axis].saturating_add(part.shape()[axis]);
        }
        element_count(&shape)?;
        let parts: Vec<Value> = parts.iter().filter(|part| !part.is_empty()).cloned().collect();
        match &parts[..] {
            [] => return first.builder.full(first.dtype, &shape, 0),
            [only] => return Ok(only.clone()),
            _ => {}
        }
        let order = leading_order(&parts);
        let restore = inverse(&order);
        let inputs = parts.iter().map(|part| part.widened()?.permute(&order)).collect::<Result<Vec<_>>>()?;
        let stored: Vec<usize> = order.iter().map(|&axis| shape[axis]).collect();
        let op = Op::Concat { axis: restore[axis] };
        first.builder.compute(op, &inputs.iter().collect::<Vec<_>>(), first.dtype, &stored)?.permute(&restore)
    }

    /// Joins values of one shape along a new axis.
    pub fn stack(parts: &[Value], axis: usize) -> Result<Value> {
        Value::concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>()?, axis)
    }

    /// Adds elements before and after each axis; a negative number removes them.
    pub fn pad(&self, widths: &[(i64, i64)], mode: PadMode) -> Result<Value> {
        let shape = self.shape();
        let rank = self.rank();
        ensure!(widths.len() == rank, InvalidModel, "{} pairs of pad widths for shape {shape:?}", widths.len());
        let padded_size = |(&size, &(before, after)): (&usize, &(i64, i64))| {
            usize::try_from(size as i128 + before as i128 + after as i128)
                .ok()
                .filter(|_| before.unsigned_abs().max(after.unsigned_abs()) < 1 << 40)
                .ok_or_else(|| error!(InvalidModel, "cannot pad shape {shape:?} by {widths:?}"))
        };
        let padded = shape.iter().zip(widths).map(padded_size).collect::<Result<Vec<_>>>()?;
        element_count(&padded)?;
        if let PadMode::Constant(fill) = mode
            && self.is_empty()
        {
            return self.builder.full(self.dtype, &padded, fill);
        }
        let result = match (mode, only_padded_axis(widths)) {
            (PadMode::Constant(fill), Some(axis)) => self.pad_by_joining(axis, widths[axis], fill)?,
            _ => self.pad_by_gathering(widths, &padded, mode)?,
        };
        if matches!(mode, PadMode::Constant(fill) if !fill.is_true()) && result.view.node != self.view.node {
            self.builder.0.borrow_mut().zero_pads.insert(result.view.clone(), (self.view.clone(), widths.to_vec()));
        }
        Ok(result)
    }

    /// Needs no table of positions, which for a long axis is as large as the data.
    fn pad_by_joining(&self, axis: usize, (before, after): (i64, i64), fill: Scalar) -> Result<Value> {
        let margin = |width: i64| {
            let mut shape = self.shape().to_vec();
            shape[axis] = width as usize;
            self.builder.full(self.dtype, &shape, fill)
        };
        Value::concat(&[margin(before)?, self.clone(), margin(after)?], axis)
    }

    fn pad_by_gathering(&self, widths: &[(i64, i64)], padded: &[usize], mode: PadMode) -> Result<Value> {
        let shape = self.shape();
        let rank = self.rank();
        let mut source = self.clone();
        let mut indices = Vec::new();
        let mut inside = None::<Value>;
        for (axis, &(before, after)) in widths.iter().enumerate() {
            if before <= 0 && after <= 0 {
                source = source.slice_by(axis, -before as usize, padded[axis], 1)?;
                continue;
            }
            let size = shape[axis] as i64;
            let position = |index: usize| mode.source(index as i64 - before, size.max(1));
            let index = self.builder.tabulate(DType::I64, &[padded[axis]], position)?.along(axis, rank)?;
            let within = index.greater_equal(0)?.and(&index.less(size)?)?;
            inside = Some(inside.map_or(Ok(within.clone()), |inside| inside.and(&within))?);
            indices.push((axis, index));
        }
        let gathered = source.gather(&indices.iter().map(|(axis, index)| (*axis, index)).collect::<Vec<_>>())?;
        let (PadMode::Constant(fill), Some(inside)) = (mode, inside) else { return Ok(gathered) };
        gathered.keep_where(&inside, fill)
    }

    /// Reads the listed axes at the coordinates that their index tensors hold, and the other axes in place.
    ///
    /// Index tensors have this value's rank. The result's shape is theirs broadcast with this value's, in which the
    /// listed axes count as 1. Indices may be of any type; they are truncated, and clamped to their axis.
    pub fn gather(&self, indices: &[(usize, &Value)]) -> Result<Value> {
        let mut base = self.layout().clone();
        let mut offset = None::<Value>;
        for &(axis, index) in indices {
            let size = self.size(axis)?;
            ensure!(index.rank() == self.rank(), InvalidModel, "cannot index {self:?} by {index:?}");
            ensure!(size > 0 || index.is_empty(), InvalidModel, "cannot index the empty axis {axis} of {self:?}");
            let step = index.cast(DType::I64)?.max(0)?.min(size as i64 - 1)?.mul(base.strides[axis] as i64)?;
            offset = Some(offset.map_or(Ok(step.clone()), |offset| offset.add(&step))?);
            base.shape[axis] = 1;
        }
        let Some(offset) = offset else { return Ok(self.clone()) };
        let mut nest = LoopNest::new(&[&self.viewed(base), &offset])?.ordered(self.layout().memory_order());
        let instr = Instr::Gather { offset: nest.load(1), input: nest.input(0) };
        nest.expr.push(instr, self.dtype);
        nest.finish(self.dtype)
    }

    /// NumPy's `take`: `axis` is replaced by the axes of `indices`, which are clamped to it.
    pub fn take(&self, axis: usize, indices: &Value) -> Result<Value> {
        self.size(axis)?;
        // A table of codes stays narrow: only what is taken from it is dequantised.
        if self.is_constant()
            && let Some(table) = self.dequantized()?
        {
            return table.codes.take(axis, indices)?.dequantize(&table.scale, &table.zero_point)?.convert(self.dtype);
        }
        if indices.rank() == 0 {
            return self.take(axis, &indices.unsqueeze(0)?)?.squeeze(axis);
        }
        let source = self.reshape_axes(axis + 1..axis + 1, &vec![1; indices.rank() - 1])?;
        let mut shape = vec![1; source.rank()];
        shape[axis..][..indices.rank()].copy_from_slice(indices.shape());
        source.gather(&[(axis, &indices.reshape(&shape)?)])
    }

    /// The reverse of [`Self::gather`]: combines each element of `updates` into this value, at the coordinates that
    /// the index tensors hold on the listed axes and at its own on the others. Updates apply in row-major order, and
    /// one with an index out of range is dropped.
    pub fn scatter(&self, indices: &[(usize, &Value)], updates: &Value, op: ScatterOp) -> Result<Value> {
        self.expect_dtype_of(updates)?;
        ensure!(updates.rank() == self.rank(), InvalidModel, "cannot scatter {updates:?} into {self:?}");
        for &(axis, _) in indices {
            self.size(axis)?;
        }
        if updates.is_empty() {
            return Ok(self.clone());
        }
        if let ([(axis, index)], ScatterOp::Replace) = (indices, op)
            && let Some(slices) = self.replaced_slices(*axis, index, updates)?
        {
            return self.replace_slices(*axis, &slices, updates);
        }
        let mut position = self.builder.full(DType::I64, &[], 0)?;
        let mut valid = self.builder.full(DType::Bool, &[], 1)?;
        for (axis, (size, stride)) in Layout::dense(self.shape()).axes().enumerate() {
            let coordinate = match indices.iter().find(|(indexed, _)| *indexed == axis) {
                Some((_, index)) => index.cast(DType::I64)?,
                None => self.builder.iota(DType::I64, updates.shape()[axis], axis, self.rank())?,
            };
            valid = valid.and(&coordinate.greater_equal(0)?.and(&coordinate.less(size as i64)?)?)?;
            position = position.add(coordinate.mul(stride as i64)?)?;
        }
        let position = position.keep_where(&valid, -1)?.broadcast_to(updates.shape())?;
        let flat = |value: &Value| value.to_wide()?.dense()?.flatten();
        let base = flat(self)?;
        let position = flat(&position)?;
        let updates = flat(updates)?;
        let result = self.builder.compute(Op::Scatter(op), &[&base, &position, &updates], base.dtype, base.shape())?;
        result.convert(self.dtype)?.reshape(self.shape())
    }

    /// The position along `axis` of each update, if the updates are whole slices, and large and many enough.
    fn replaced_slices(&self, axis: usize, index: &Value, updates: &Value) -> Result<Option<Value>> {
        let count = updates.shape()[axis];
        let size = self.shape()[axis];
        let index = index.broadcast_to(updates.shape())?;
        let is_whole = |other: usize| {
            let (len, stride) = (index.shape()[other], index.layout().strides[other]);
            len == self.shape()[other] && (len == 1 || stride == 0)
        };
        let pays = updates.len() / count >= LEAST_SLICE && size > 0 && count >= size / LEAST_REPLACED_SHARE;
        if !pays || !(0..self.rank()).all(|other| other == axis || is_whole(other)) {
            return Ok(None);
        }
        let layout = index.layout();
        Ok(Some(index.viewed(Layout {
            shape: [count][..].into(),
            strides: [layout.strides[axis]][..].into(),
            offset: layout.offset,
        })))
    }

    /// Scatters only the slices' numbers, and then gathers, so that no element needs a position of its own.
    fn replace_slices(&self, axis: usize, slices: &Value, updates: &Value) -> Result<Value> {
        let numbers = self.builder.iota(DType::I64, slices.len(), 0, 1)?;
        let unwritten = self.builder.full(DType::I64, &[self.shape()[axis]], -1)?;
        let sources = unwritten.scatter(&[(0, slices)], &numbers, ScatterOp::Replace)?.along(axis, self.rank())?;
        updates.gather(&[(axis, &sources)])?.keep_where(&sources.greater_equal(0)?, self)
    }
}

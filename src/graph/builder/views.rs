//! Operations that only change how a buffer is read.

use std::cmp::Reverse;
use std::ops::Range;

use super::Value;
use crate::graph::{Axes, Layout, element_count};
use crate::{Result, sorting};

/// NumPy's broadcasting of two shapes.
pub fn broadcast_shapes(left: &[usize], right: &[usize]) -> Result<Vec<usize>> {
    let (long, short) = if left.len() >= right.len() { (left, right) } else { (right, left) };
    let mut shape = long.to_vec();
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        let fits = *size == other || *size == 1 || other == 1;
        ensure!(fits, InvalidModel, "shapes {left:?} and {right:?} cannot be broadcast together");
        *size = if *size == 1 { other } else { *size };
    }
    Ok(shape)
}

/// The permutation that undoes `order`.
pub(super) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (position, &axis) in order.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}

/// An order of the axes that keeps those together which a reshape merges, and is otherwise that of memory.
fn order_for_reshape(layout: &Layout, shape: &[usize]) -> Vec<usize> {
    let boundaries: Vec<usize> = (0..shape.len()).map(|axis| shape[..axis].iter().product()).collect();
    let mut groups: Vec<(Vec<usize>, Option<usize>)> = Vec::new();
    let mut before = 1;
    for (axis, (size, stride)) in layout.axes().enumerate() {
        if groups.is_empty() || boundaries.contains(&before) {
            groups.push((Vec::new(), None));
        }
        let (axes, shortest) = groups.last_mut().expect("a group was just added");
        axes.push(axis);
        if size > 1 && stride != 0 {
            *shortest = Some(shortest.unwrap_or(usize::MAX).min(stride.unsigned_abs()));
        }
        before *= size;
    }
    let mut previous = usize::MAX;
    for (_, shortest) in &mut groups {
        previous = *shortest.get_or_insert(previous);
    }
    let order = sorting::positions_by_key(groups.len(), |group| Reverse(groups[group].1));
    order.into_iter().flat_map(|group| groups[group].0.iter().copied()).collect()
}

impl Value {
    pub fn reshape(&self, shape: &[usize]) -> Result<Value> {
        ensure!(element_count(shape)? == self.len(), InvalidModel, "cannot reshape {:?} to {shape:?}", self.shape());
        if shape == self.shape() {
            return Ok(self.clone());
        }
        if let Some(layout) = self.layout().reshaped(shape) {
            return Ok(self.viewed(layout));
        }
        let order = order_for_reshape(self.layout(), shape);
        let copy = self.permute(&order)?.store(self.dtype.widened())?.permute(&inverse(&order))?;
        let layout = copy.layout().reshaped(shape).ok_or_else(|| error!(Internal, "a copy is not contiguous"))?;
        Ok(copy.viewed(layout))
    }

    /// Replaces a run of axes by others with the same number of elements.
    pub fn reshape_axes(&self, axes: Range<usize>, sizes: &[usize]) -> Result<Value> {
        let shape = self.shape();
        ensure!(shape.get(axes.clone()).is_some(), InvalidModel, "axes {axes:?} are out of range for shape {shape:?}");
        self.reshape(&[&shape[..axes.start], sizes, &shape[axes.end..]].concat())
    }

    /// Merges a run of axes into one.
    pub fn merge_axes(&self, axes: Range<usize>) -> Result<Value> {
        let size = self.shape().get(axes.clone()).unwrap_or_default().iter().product();
        self.reshape_axes(axes, &[size])
    }

    pub fn flatten(&self) -> Result<Value> {
        self.reshape(&[self.len()])
    }

    /// Inserts an axis of size 1 before `axis`, which may be the rank.
    pub fn unsqueeze(&self, axis: usize) -> Result<Value> {
        self.reshape_axes(axis..axis, &[1])
    }

    /// Removes an axis of size 1.
    pub fn squeeze(&self, axis: usize) -> Result<Value> {
        ensure!(self.size(axis)? == 1, InvalidModel, "axis {axis} of shape {:?} does not have size 1", self.shape());
        self.reshape_axes(axis..axis + 1, &[])
    }

    /// All elements along `axis` of `rank` axes, the others of size 1: how a bias meets its channels.
    pub fn along(&self, axis: usize, rank: usize) -> Result<Value> {
        ensure!(axis < rank, InvalidModel, "axis {axis} is out of range for {rank} axes");
        self.reshape(&(0..rank).map(|other| if other == axis { self.len() } else { 1 }).collect::<Vec<_>>())
    }

    /// Axis `i` of the result is axis `order[i]` of this value.
    pub fn permute(&self, order: &[usize]) -> Result<Value> {
        let complete = order.len() == self.rank() && (0..self.rank()).all(|axis| order.contains(&axis));
        ensure!(complete, InvalidModel, "{order:?} is not a permutation of the axes of shape {:?}", self.shape());
        Ok(self.viewed(self.layout().permuted(order)))
    }

    pub fn swap_axes(&self, first: usize, second: usize) -> Result<Value> {
        self.size(first.max(second))?;
        let mut order = self.all_axes();
        order.swap(first, second);
        self.permute(&order)
    }

    pub fn move_axis(&self, from: usize, to: usize) -> Result<Value> {
        self.size(from.max(to))?;
        let mut order = self.all_axes();
        order.remove(from);
        order.insert(to, from);
        self.permute(&order)
    }

    /// Swaps the last two axes.
    pub fn transposed(&self) -> Result<Value> {
        self.swap_axes(self.axis(-2)?, self.axis(-1)?)
    }

    /// NumPy's `broadcast_to`.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Value> {
        if shape == self.shape() && !shape.contains(&1) {
            return Ok(self.clone());
        }
        element_count(shape)?;
        let mut pairs = self.shape().iter().rev().zip(shape.iter().rev());
        let fits = self.rank() <= shape.len() && pairs.all(|(&own, &size)| own == size || own == 1);
        ensure!(fits, InvalidModel, "cannot broadcast {:?} to {shape:?}", self.shape());
        let mut strides = Axes::from_elem(0, shape.len() - self.rank());
        strides.extend(self.layout().axes().map(|(size, stride)| if size == 1 { 0 } else { stride }));
        Ok(self.viewed(Layout { shape: Axes::from_slice(shape), strides, offset: self.layout().offset }))
    }

    /// The same value with size 1 along each axis that is broadcast.
    pub(super) fn without_repeats(&self) -> Value {
        self.viewed(self.layout().without_repeats())
    }

    /// `count` elements along an axis: `start`, `start + step`, and so on. All must exist.
    pub fn slice_by(&self, axis: usize, start: usize, count: usize, step: isize) -> Result<Value> {
        let size = self.size(axis)?;
        let mut layout = self.layout().clone();
        if count > 0 {
            let last = start as i128 + (count as i128 - 1) * step as i128;
            ensure!(
                start < size && count <= size && (0..size as i128).contains(&last),
                InvalidModel,
                "{count} elements from {start} in steps of {step} do not fit axis {axis} of shape {:?}",
                self.shape()
            );
            layout.offset += start as isize * layout.strides[axis];
        }
        layout.strides[axis] *= if count > 1 { step } else { 1 };
        layout.shape[axis] = count;
        Ok(self.viewed(layout))
    }

    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Value> {
        self.slice_by(axis, range.start, range.len(), 1)
    }

    /// Element `index` along an axis, with that axis removed.
    pub fn at(&self, axis: usize, index: usize) -> Result<Value> {
        self.slice_by(axis, index, 1, 1)?.squeeze(axis)
    }

    pub fn flip(&self, axis: usize) -> Result<Value> {
        let size = self.size(axis)?;
        self.slice_by(axis, size.saturating_sub(1), size, -1)
    }

    /// The elements whose coordinates on two axes are equal, along the earlier of them; the later one is removed.
    pub fn diagonal(&self, first: usize, second: usize) -> Result<Value> {
        ensure!(first != second, InvalidModel, "a diagonal needs two different axes, not {first} twice");
        let size = self.size(first)?.min(self.size(second)?);
        let mut layout = self.layout().clone();
        let kept = first.min(second);
        let dropped = first.max(second);
        layout.shape.remove(dropped);
        let stride = layout.strides.remove(dropped);
        layout.shape[kept] = size;
        layout.strides[kept] += stride;
        Ok(self.viewed(layout))
    }

    /// Each element `times` times in a row along an axis.
    pub fn repeat(&self, axis: usize, times: usize) -> Result<Value> {
        self.size(axis)?;
        self.repeat_at(axis + 1, times)?.merge_axes(axis..axis + 2)
    }

    /// The whole axis `times` times over.
    pub fn tile(&self, axis: usize, times: usize) -> Result<Value> {
        self.repeat_at(axis, times)?.merge_axes(axis..axis + 2)
    }

    fn repeat_at(&self, axis: usize, times: usize) -> Result<Value> {
        let expanded = self.unsqueeze(axis)?;
        let mut shape = expanded.shape().to_vec();
        shape[axis] = times;
        expanded.broadcast_to(&shape)
    }
}

//! Operators that count, or read and write at positions, where those or the axis depend on the length.

use super::{Ends, RangedCall, Sizes, padded};
use crate::Result;
use crate::graph::{DType, ScatterOp, Value};
use crate::import::onnx::call::distinct_axes;
use crate::import::script::{Item, uneven};

/// Consecutive positions, of which the first and the count may depend on the length.
struct Stretch {
    start: Ends,
    /// At the longest length.
    count: usize,
    is_padded: bool,
}

impl Stretch {
    fn between(node: &RangedCall, start: Ends, end: Ends) -> Result<Self> {
        let [fewest, most] = [0, 1].map(|at| end[at].saturating_sub(start[at]));
        let is_padded = fewest != most;
        if fewest < 0 || is_padded && most.saturating_sub(fewest) != node.lengths.span as i64 {
            return Err(uneven("a count"));
        }
        let count =
            usize::try_from(most).map_err(|_| error!(OutOfMemory, "{most} elements are too many for memory"))?;
        Ok(Self { start, count, is_padded })
    }

    /// As int64 along `axis` of `rank` axes.
    fn positions(&self, node: &RangedCall, axis: usize, rank: usize) -> Result<Value> {
        let offsets = node.call.builder.iota(DType::I64, self.count, axis, rank)?;
        if self.start[0] == self.start[1] {
            offsets.add(self.start[0])
        } else {
            offsets.add(node.lengths.in_run(self.start)?)
        }
    }
}

pub fn range(node: &RangedCall) -> Result<Item> {
    node.call.ignore(&["stash_type"]);
    let (&[start], &[limit], &[[1, 1]]) = (&node.numbers(0)?[..], &node.numbers(1)?[..], &node.numbers(2)?[..]) else {
        return Err(node.refusal());
    };
    let stretch = Stretch::between(node, start, limit)?;
    let positions = stretch.positions(node, 0, 1)?.cast(node.data(2)?.dtype())?;
    node.lengths.padded(positions, if stretch.is_padded { &[0] } else { &[] })
}

/// A bound of a slice, counted from the start of the axis and clamped to it.
fn resolved(bound: Ends, size: Ends) -> Result<Ends> {
    if (bound[0] < 0) != (bound[1] < 0) {
        return Err(uneven("the sign of a bound"));
    }
    let ends = [0, 1];
    let place = ends.map(|at| if bound[at] < 0 { bound[at] + size[at] } else { bound[at] });
    if ends.iter().all(|&at| (0..=size[at]).contains(&place[at])) {
        Ok(place)
    } else if ends.iter().all(|&at| place[at] >= size[at]) {
        Ok(size)
    } else if ends.iter().all(|&at| place[at] <= 0) {
        Ok([0, 0])
    } else {
        Err(uneven("a clamped bound"))
    }
}

pub fn slice(node: &RangedCall) -> Result<Item> {
    let call = node.call;
    if call.opset() < 10 || !node.has_ranged_only(&[0, 1, 2]) {
        return Err(node.refusal());
    }
    let mut x = node.data(0)?;
    let starts = node.numbers(1)?;
    let ends = node.numbers(2)?;
    let axes = call.known_ints(3, "axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.known_ints(4, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
    if ends.len() != starts.len() || axes.len() != starts.len() || steps != vec![1; starts.len()] {
        return Err(node.refusal());
    }
    let mut padded_axes = node.padded_axes(0);
    for (index, axis) in distinct_axes(&axes, x.rank())?.into_iter().enumerate() {
        let size = node.size(0, axis)?;
        let stretch = Stretch::between(node, resolved(starts[index], size)?, resolved(ends[index], size)?)?;
        x = match stretch.start {
            [first, last] if first == last => x.slice_by(axis, first as usize, stretch.count, 1)?,
            _ => x.gather(&[(axis, &stretch.positions(node, axis, x.rank())?)])?,
        };
        padded_axes.retain(|&other| other != axis);
        padded_axes.extend(stretch.is_padded.then_some(axis));
    }
    node.lengths.padded(x, &padded_axes)
}

/// `indices` with `fill` in their padding along these axes.
fn cleared(node: &RangedCall, indices: &Value, axes: &[usize], fill: i64) -> Result<Value> {
    axes.iter().try_fold(indices.cast(DType::I64)?, |indices, &axis| indices.cleared(axis, &node.lengths.slack, fill))
}

/// Indices counted from the start of an axis of input 0. A run fails unless all lie in its true part.
fn checked(node: &RangedCall, indices: &Value, axis: usize) -> Result<Value> {
    let size = node.lengths.in_run(node.size(0, axis)?)?;
    let from_start = indices.replace_where(&indices.less(0)?, indices.add(&size)?)?;
    node.call.forbid(&from_start.less(0)?.or(&from_start.greater_equal(&size)?)?, "an index is out of range")?;
    Ok(from_start)
}

pub fn gather(node: &RangedCall) -> Result<Item> {
    let x = node.data(0)?;
    let axis = node.call.axis(&x, 0)?;
    let own_axes = node.padded_axes(0);
    let index_axes = node.padded_axes(1);
    if !own_axes.contains(&axis) && index_axes.is_empty() {
        return padded::as_it_is(node, Sizes::AsData);
    }
    let indices = checked(node, &cleared(node, &node.data(1)?, &index_axes, 0)?, axis)?;
    let moved = |own: usize| if own < axis { own } else { own + indices.rank() - 1 };
    let kept = own_axes.into_iter().filter(|&own| own != axis).map(moved);
    let padded_axes: Vec<usize> = kept.chain(index_axes.iter().map(|index_axis| axis + index_axis)).collect();
    node.lengths.padded(x.take(axis, &indices)?, &padded_axes)
}

/// Single elements, which is how PyTorch exports an assignment to a slice.
pub fn scatter(node: &RangedCall) -> Result<Item> {
    node.call.choice("reduction", &[("none", ())])?;
    let [x, indices, updates] = [node.data(0)?, node.data(1)?, node.data(2)?];
    let update_axes = node.padded_axes(2);
    if indices.shape() != [updates.shape(), &[x.rank()]].concat() || node.padded_axes(1) != update_axes {
        return Err(node.refusal());
    }
    let mut coordinates = Vec::new();
    for axis in 0..x.rank() {
        let stated = cleared(node, &indices.at(updates.rank(), axis)?, &update_axes, 0)?;
        // An update at a negative position is dropped.
        let coordinate = cleared(node, &checked(node, &stated, axis)?, &update_axes, -1)?;
        coordinates.push(coordinate.along(0, x.rank())?);
    }
    let coordinates: Vec<_> = coordinates.iter().enumerate().collect();
    let result = x.scatter(&coordinates, &updates.along(0, x.rank())?, ScatterOp::Replace)?;
    node.lengths.padded(result, &node.padded_axes(0))
}

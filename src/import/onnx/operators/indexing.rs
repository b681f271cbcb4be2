//! Reading and writing at positions that tensors hold. An index out of range fails the run.

use super::Lowering::One;
use super::Table;
use crate::Result;
use crate::graph::{DType, ScatterOp, Value};
use crate::import::onnx::call::Call;
use crate::import::onnx::tensors::sizes;

pub const OPERATORS: Table = &[
    ("Gather", One(gather)),
    ("GatherElements", One(gather_elements)),
    ("GatherND", One(gather_nd)),
    ("OneHot", One(one_hot)),
    ("ReverseSequence", One(reverse_sequence)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", One(scatter_nd)),
    ("TensorScatter", One(tensor_scatter)),
];

/// Indices as int64 that count from the start of an axis of this size.
fn from_start(indices: &Value, size: usize) -> Result<Value> {
    let indices = indices.cast(DType::I64)?;
    indices.replace_where(&indices.less(0)?, indices.add(size as i64)?)
}

/// As [`from_start`], and all must lie on the axis.
pub fn checked(call: &Call, indices: &Value, size: usize) -> Result<Value> {
    // Shape arithmetic has many of these, and nothing is left to check in a run.
    if indices.len() == 1
        && let Some(known) = indices.to_tensor()?
        && (0..size as i64).contains(&known.get(0).as_i64())
    {
        return indices.cast(DType::I64);
    }
    let wide = indices.cast(DType::I64)?;
    let outside = wide.less(-(size as i64))?.or(&wide.greater_equal(size as i64)?)?;
    call.forbid(&outside, &format!("an index is out of range for an axis of size {size}"))?;
    from_start(indices, size)
}

/// Indices as int64 for an operator in which they cannot count from the end; `what` names them in the message.
pub fn checked_from_zero(call: &Call, indices: &Value, size: usize, what: &str) -> Result<Value> {
    let wide = indices.cast(DType::I64)?;
    let outside = wide.less(0)?.or(&wide.greater_equal(size as i64)?)?;
    call.forbid(&outside, &format!("{what} is out of range: there are {size}"))?;
    Ok(wide)
}

fn gather(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let axis = call.axis(x, 0)?;
    let indices = checked(call, call.input(1)?, x.size(axis)?)?;
    // Evenly spaced indices are a slice, which costs nothing.
    if let Some(known) = indices.to_tensor()?
        && let positions @ [first, ..] = known.elements::<i64>()
        && let step = positions.get(1).map_or(1, |second| second - first)
        && step != 0
        && positions.windows(2).all(|pair| pair[1] - pair[0] == step)
    {
        let slice = x.slice_by(axis, *first as usize, positions.len(), step as isize)?;
        return slice.reshape_axes(axis..axis + 1, indices.shape());
    }
    x.take(axis, &indices)
}

/// The indices of an element-wise gather or scatter, with their axis. They may cover only part of the other axes.
fn element_indices(call: &Call) -> Result<(usize, Value)> {
    let x = call.input(0)?;
    let indices = call.input(1)?;
    let axis = call.axis(x, 0)?;
    let covered = |other: usize| other == axis || indices.shape()[other] <= x.shape()[other];
    ensure!(
        indices.rank() == x.rank() && (0..x.rank()).all(covered),
        InvalidModel,
        "cannot index {x:?} by {indices:?}"
    );
    Ok((axis, checked(call, indices, x.size(axis)?)?))
}

fn gather_elements(call: &Call) -> Result<Value> {
    let mut x = call.input(0)?.clone();
    let (axis, indices) = element_indices(call)?;
    for (other, &size) in indices.shape().iter().enumerate().filter(|&(other, _)| other != axis) {
        x = x.slice(other, 0..size)?;
    }
    x.gather(&[(axis, &indices)])
}

fn scatter_elements(call: &Call) -> Result<Value> {
    let (axis, indices) = element_indices(call)?;
    let updates = call.input(2)?;
    ensure!(updates.shape() == indices.shape(), InvalidModel, "updates {updates:?} do not fit indices {indices:?}");
    scatter(call, call.input(0)?, &[(axis, &indices)], updates)
}

fn scatter(call: &Call, x: &Value, indices: &[(usize, &Value)], updates: &Value) -> Result<Value> {
    let reductions = [
        ("none", Some(ScatterOp::Replace)),
        ("add", Some(ScatterOp::Add)),
        ("mul", Some(ScatterOp::Mul)),
        ("max", Some(ScatterOp::Max)),
        ("min", Some(ScatterOp::Min)),
        ("mean", None),
    ];
    if let Some(op) = call.choice("reduction", &reductions)? {
        return x.scatter(indices, updates, op);
    }
    let wide = if x.dtype().is_float() { x.dtype() } else { DType::I64 };
    let base = x.convert(wide)?;
    let updates = updates.convert(wide)?;
    let sums = base.scatter(indices, &updates, ScatterOp::Add)?;
    let counts = base.full_like(1)?.scatter(indices, &updates.full_like(1)?, ScatterOp::Add)?;
    // The mean of integers rounds down.
    let sums = if wide.is_float() { sums } else { sums.sub(sums.floor_mod(&counts)?)? };
    sums.div(counts)?.convert(x.dtype())
}

/// The operands of an indexing by tuples, laid out for [`Value::gather`].
struct Tuples {
    /// The data, with an axis of size 1 after the batch axes for the tuples to run along.
    data: Value,
    coordinates: Vec<(usize, Value)>,
    /// The shape of all that is picked: as `gather` gives it, and as ONNX does.
    picked: Vec<usize>,
    shape: Vec<usize>,
}

impl Tuples {
    fn new(call: &Call, batch: usize) -> Result<Self> {
        let x = call.input(0)?;
        let indices = call.input(1)?;
        let last = indices.axis(-1)?;
        let outer = &indices.shape()[..last];
        let width = indices.shape()[last];
        let fits = batch <= last && batch + width <= x.rank() && outer[..batch] == x.shape()[..batch];
        ensure!(fits, InvalidModel, "cannot index {x:?} by {indices:?} with {batch} batch axes");
        let data = x.unsqueeze(batch)?;
        let inner = &x.shape()[batch + width..];
        let mut picked = [&outer[..batch], &[outer[batch..].iter().product()]].concat();
        picked.resize(data.rank(), 1);
        let coordinate = |part| {
            let index = checked(call, &indices.at(last, part)?, x.shape()[batch + part])?;
            Ok((batch + 1 + part, index.reshape(&picked)?))
        };
        let coordinates = (0..width).map(coordinate).collect::<Result<_>>()?;
        picked[batch + 1 + width..].copy_from_slice(inner);
        Ok(Self { data, coordinates, picked, shape: [outer, inner].concat() })
    }

    fn indices(&self) -> Vec<(usize, &Value)> {
        self.coordinates.iter().map(|(axis, index)| (*axis, index)).collect()
    }
}

fn gather_nd(call: &Call) -> Result<Value> {
    let tuples = Tuples::new(call, call.attribute_or("batch_dims", 0)?)?;
    tuples.data.gather(&tuples.indices())?.broadcast_to(&tuples.picked)?.reshape(&tuples.shape)
}

fn scatter_nd(call: &Call) -> Result<Value> {
    let tuples = Tuples::new(call, 0)?;
    let updates = call.input(2)?;
    ensure!(updates.shape() == tuples.shape, InvalidModel, "updates are {updates:?}, expected {:?}", tuples.shape);
    let origin = call.builder.full(DType::I64, &[], 0)?;
    let indices = [&[(0, &origin)], &tuples.indices()[..]].concat();
    scatter(call, &tuples.data, &indices, &updates.reshape(&tuples.picked)?)?.squeeze(0)
}

fn tensor_scatter(call: &Call) -> Result<Value> {
    let cache = call.input(0)?;
    let update = call.input(1)?;
    let axis = call.axis(cache, -2)?;
    let rank = cache.rank();
    let fits = update.rank() == rank && (0..rank).all(|a| a == axis || update.shape()[a] == cache.shape()[a]);
    ensure!(fits && axis > 0, InvalidModel, "cannot write {update:?} into {cache:?} along axis {axis}");
    let size = cache.size(axis)?;
    let mut positions = call.builder.iota(DType::I64, update.size(axis)?, axis, rank)?;
    if let Some(starts) = call.optional_input(2)? {
        positions = positions.add(starts.along(0, rank)?)?;
    }
    if call.choice("mode", &[("linear", false), ("circular", true)])? {
        positions = positions.floor_mod(size as i64)?;
    }
    cache.scatter(&[(axis, &checked(call, &positions, size)?)], update, ScatterOp::Replace)
}

fn one_hot(call: &Call) -> Result<Value> {
    let indices = call.input(0)?;
    let values = call.input(2)?.reshape(&[2])?;
    let depth = sizes(&[call.required_scalar(1, "depth")?.as_i64()])?[0];
    let axis = call.axis(&indices.unsqueeze(0)?, -1)?;
    let classes = call.builder.iota(DType::I64, depth, axis, indices.rank() + 1)?;
    values.at(0, 1)?.keep_where(&from_start(indices, depth)?.unsqueeze(axis)?.equal(classes)?, values.at(0, 0)?)
}

fn reverse_sequence(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let batch = x.axis(call.attribute_or("batch_axis", 1)?)?;
    let time = x.axis(call.attribute_or("time_axis", 0)?)?;
    let lengths = call.input(1)?.reshape(&[x.size(batch)?])?.along(batch, x.rank())?;
    let outside = lengths.less(0)?.or(&lengths.greater(x.size(time)? as i64)?)?;
    call.forbid(&outside, "a length is out of range")?;
    x.reverse_prefixes(time, &lengths)
}

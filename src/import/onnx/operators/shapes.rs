//! Operators that rearrange, cut, join or pad tensors.

use super::Lowering::{Many, One};
use super::Table;
use crate::Result;
use crate::graph::{DType, PadMode, Scalar, Value, broadcast_shapes, element_count};
use crate::import::onnx::call::{Call, distinct_axes, present};
use crate::import::onnx::tensors::sizes;

pub const OPERATORS: Table = &[
    ("CenterCropPad", One(center_crop_pad)),
    ("Concat", One(concat)),
    ("DepthToSpace", One(|call| in_blocks(call, Value::depth_to_space))),
    ("Expand", One(expand)),
    ("Flatten", One(flatten)),
    ("Pad", One(pad)),
    ("Reshape", One(reshape)),
    ("Slice", One(slice)),
    ("SpaceToDepth", One(|call| in_blocks(call, Value::space_to_depth))),
    ("Split", Many(split)),
    ("Squeeze", One(squeeze)),
    ("Tile", One(tile)),
    ("Transpose", One(transpose)),
    ("Trilu", One(trilu)),
    ("Unsqueeze", One(unsqueeze)),
];

/// The listed axes of `x`, or all of them.
pub fn axes_or_all(x: &Value, axes: Option<Vec<i64>>) -> Result<Vec<usize>> {
    axes.map_or_else(|| Ok(x.all_axes()), |axes| distinct_axes(&axes, x.rank()))
}

fn reshape(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let wanted = call.required_ints(1, "shape")?;
    let zero_is_size = call.flag("allowzero")?;
    let mismatch = || error!(InvalidModel, "cannot reshape {:?} to {wanted:?}", x.shape());
    let free = wanted.iter().position(|&size| size == -1);
    let size = |(axis, &size): (usize, &i64)| match size {
        _ if free == Some(axis) => Some(1),
        0 if !zero_is_size => x.shape().get(axis).copied(),
        _ => usize::try_from(size).ok(),
    };
    let mut shape = wanted.iter().enumerate().map(size).collect::<Option<Vec<_>>>().ok_or_else(mismatch)?;
    if let Some(axis) = free {
        // If both shapes have empty axes, the other axes tell the size: `[0, 8]` to `[0, -1, 4]` gives 2.
        let has_empty_axis = shape.contains(&0);
        let count = |sizes: &[usize]| {
            element_count(&sizes.iter().map(|&size| size.max(usize::from(has_empty_axis))).collect::<Vec<_>>())
        };
        let total = count(x.shape())?;
        let others = count(&shape)?;
        shape[axis] = total.checked_div(others).filter(|size| size * others == total).ok_or_else(mismatch)?;
    }
    x.reshape(&shape)
}

fn flatten(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let axis = call.attribute_or("axis", 1_i64)?;
    let (outer, inner) = x.shape().split_at(if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? });
    x.reshape(&[outer.iter().product(), inner.iter().product()])
}

fn squeeze(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let mut axes = match call.moved_ints("axes", 13, 1)? {
        Some(axes) if !axes.is_empty() => distinct_axes(&axes, x.rank())?,
        _ => (0..x.rank()).filter(|&axis| x.shape()[axis] == 1).collect(),
    };
    axes.sort_unstable();
    axes.iter().rev().try_fold(x.clone(), |x, &axis| x.squeeze(axis))
}

fn unsqueeze(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let axes = present(call.moved_ints("axes", 13, 1)?, "axes")?;
    let mut axes = distinct_axes(&axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    axes.iter().try_fold(x.clone(), |x, &axis| x.unsqueeze(axis))
}

fn transpose(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    x.permute(&call.attribute_or("perm", (0..x.rank()).rev().collect::<Vec<_>>())?)
}

fn expand(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    x.broadcast_to(&broadcast_shapes(x.shape(), &call.required_sizes(1, "shape")?)?)
}

fn tile(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let repeats = call.required_sizes(1, "repeats")?;
    ensure!(repeats.len() == x.rank(), InvalidModel, "repeats {repeats:?} do not fit shape {:?}", x.shape());
    repeats.iter().enumerate().rev().try_fold(x.clone(), |x, (axis, &times)| x.tile(axis, times))
}

fn concat(call: &Call) -> Result<Value> {
    let mut parts = call.inputs()?;
    let widest = parts.iter().rev().max_by_key(|part| (!part.is_empty(), part.rank())).unwrap_or(&parts[0]).clone();
    let axis = widest.axis(call.required("axis")?)?;
    // A part that adds nothing may have any other sizes, as in ONNX Runtime. PyTorch also exports one of shape [0].
    parts.retain(|part| part.shape() != [0] && part.shape().get(axis) != Some(&0));
    if parts.is_empty() { Ok(widest) } else { Value::concat(&parts, axis) }
}

/// `count` lengths that add up to `size`: each is `length`, as long as that much is left.
pub fn even_lengths(size: usize, length: usize, count: usize) -> Vec<usize> {
    (0..count).map(|part| size.saturating_sub(part * length).min(length)).collect()
}

pub fn split_into(x: &Value, axis: usize, lengths: &[usize]) -> Result<Vec<Value>> {
    let size = x.size(axis)?;
    let total = lengths.iter().try_fold(0_usize, |total, &length| total.checked_add(length));
    ensure!(total == Some(size), InvalidModel, "lengths {lengths:?} do not add up to axis {axis} of {:?}", x.shape());
    let mut end = 0;
    let part = |&length: &usize| {
        end += length;
        x.slice(axis, end - length..end)
    };
    lengths.iter().map(part).collect()
}

fn split(call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let count = call.output_count();
    let axis = call.axis(x, 0)?;
    let stated = call.attribute_or("num_outputs", count)?;
    let size = x.size(axis)?;
    let lengths = match call.moved_ints("split", 13, 1)? {
        Some(lengths) if !lengths.is_empty() => sizes(&lengths)?,
        _ => {
            let divides = call.opset() >= 18 || size.is_multiple_of(count);
            ensure!(divides, InvalidModel, "axis {axis} of {:?} does not split into {count} equal parts", x.shape());
            even_lengths(size, size.div_ceil(count), count)
        }
    };
    ensure!(stated == count && lengths.len() == count, InvalidModel, "its parts do not match its {count} outputs");
    split_into(x, axis, &lengths)
}

fn slice(call: &Call) -> Result<Value> {
    let mut x = call.input(0)?.clone();
    let starts = present(call.moved_ints("starts", 10, 1)?, "starts")?;
    let ends = present(call.moved_ints("ends", 10, 2)?, "ends")?;
    let axes = call.moved_ints("axes", 10, 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.known_ints(4, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
    let alike = [&ends, &axes, &steps].iter().all(|list| list.len() == starts.len());
    ensure!(
        alike,
        InvalidModel,
        "starts {starts:?}, ends {ends:?}, axes {axes:?} and steps {steps:?} differ in length"
    );
    for (index, axis) in distinct_axes(&axes, x.rank())?.into_iter().enumerate() {
        ensure!(steps[index] != 0, InvalidModel, "its step along axis {axis} is 0");
        let size = x.shape()[axis] as i64;
        if size > 0 {
            let [start, end] = [starts[index], ends[index]].map(|bound| if bound < 0 { bound + size } else { bound });
            let step = steps[index].clamp(-size, size);
            let start = start.clamp(0, if step > 0 { size } else { size - 1 });
            let distance = if step > 0 { end.clamp(0, size) - start } else { start - end.clamp(-1, size - 1) };
            let count = (distance.max(0) as usize).div_ceil(step.unsigned_abs() as usize);
            x = x.slice_by(axis, start as usize, count, step as isize)?;
        }
    }
    Ok(x)
}

fn pad(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let pads = present(call.moved_ints("pads", 11, 1)?, "pads")?;
    let axes = axes_or_all(x, call.known_ints(3, "axes")?)?;
    ensure!(pads.len() == 2 * axes.len(), InvalidModel, "pads {pads:?} do not fit {} axes", axes.len());
    let widths = |part: fn(i64) -> i64| {
        let mut widths = vec![(0, 0); x.rank()];
        for (index, &axis) in axes.iter().enumerate() {
            widths[axis] = (part(pads[index]), part(pads[axes.len() + index]));
        }
        widths
    };
    let modes =
        [("constant", PadMode::ZEROS), ("reflect", PadMode::Reflect), ("edge", PadMode::Edge), ("wrap", PadMode::Wrap)];
    let mode = call.choice("mode", &modes)?;
    let stated = call.attribute_or("value", 0.0)?;
    let padded = |x: &Value, fill: Scalar| x.pad(&widths(|width| width), PadMode::Constant(fill));
    match call.optional_input(2)?.filter(|fill| !fill.is_empty()) {
        // What is mirrored or repeated is the tensor as cropped.
        _ if mode != PadMode::ZEROS => {
            x.pad(&widths(|width| width.min(0)), mode)?.pad(&widths(|width| width.max(0)), mode)
        }
        None => padded(x, stated.into()),
        Some(fill) if fill.is_constant() => padded(x, call.required_scalar(2, "value")?),
        Some(fill) => {
            let inside = padded(&call.builder.full(DType::Bool, x.shape(), 1)?, Scalar::Int(0))?;
            padded(x, Scalar::Int(0))?.keep_where(&inside, fill.reshape(&[])?)
        }
    }
}

fn center_crop_pad(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let wanted = call.required_sizes(1, "shape")?;
    let axes = axes_or_all(x, call.attribute("axes")?)?;
    ensure!(wanted.len() == axes.len(), InvalidModel, "shape {wanted:?} does not fit {} axes", axes.len());
    let mut widths = vec![(0, 0); x.rank()];
    for (axis, size) in axes.into_iter().zip(wanted) {
        let growth = size as i64 - x.shape()[axis] as i64;
        widths[axis] = (growth / 2, growth - growth / 2);
    }
    x.pad(&widths, PadMode::ZEROS)
}

fn in_blocks(call: &Call, rearrange: fn(&Value, usize, bool) -> Result<Value>) -> Result<Value> {
    rearrange(call.input(0)?, call.required("blocksize")?, call.choice("mode", &[("DCR", false), ("CRD", true)])?)
}

/// Column minus row, over the last two axes of `x`.
pub fn diagonal_offsets(x: &Value) -> Result<Value> {
    let rows = x.size(x.axis(-2)?)?;
    let columns = x.size(x.axis(-1)?)?;
    x.builder().iota(DType::I64, columns, 1, 2)?.sub(x.builder().iota(DType::I64, rows, 0, 2)?)
}

fn trilu(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let first = call.optional_input(1)?.map_or_else(|| call.builder.full(DType::I64, &[], 0), |k| k.reshape(&[]))?;
    let offsets = diagonal_offsets(x)?;
    x.keep_where(
        &if call.attribute_or("upper", true)? { offsets.greater_equal(first)? } else { offsets.less_equal(first)? },
        0,
    )
}

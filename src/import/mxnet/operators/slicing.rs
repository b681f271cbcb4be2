//! Slicing, splitting, joining and padding.

use super::shape::new_axis;
use super::{Layer, Lowering, Operator, multi, op, row};
use crate::Result;
use crate::graph::{DType, PadMode, Value};
use crate::import::limits;
use crate::import::mxnet::inference;

pub const OPERATORS: &[Operator] = &[
    op("slice crop _npi_slice _npx_slice", slice).with("begin end step"),
    op("slice_axis", slice_axis).with("axis begin end"),
    op("slice_like", slice_like).with("axes"),
    op("Crop", crop).with("offset h_w center_crop"),
    op("_slice_assign _crop_assign _npi_slice_assign", |n| assign(n, &n.operand(1)?)).with("begin end step"),
    op("_slice_assign_scalar _crop_assign_scalar _npi_slice_assign_scalar", assign_scalar)
        .with("scalar begin end step"),
    row("SliceChannel split", Lowering::Split(split)).with("num_outputs axis squeeze_axis").infer(inference::split),
    multi("_split_v2 _npi_split _npi_array_split", |n| split_at(n, n.axis("axis", 1, n.data()?)?)).with(SPLIT_AT),
    op("Concat concat", concat).with("dim").infer(inference::concat),
    op("_rnn_param_concat _npi_rnn_param_concat", concat).with("dim").weights(0..usize::MAX),
    op("stack _npi_stack", |n| Value::stack(&n.promoted()?, new_axis(n, n.data()?)?))
        .with("axis")
        .infer(inference::stack),
    op("Pad pad", pad).with("mode pad_width constant_value"),
];

pub const SPLIT_AT: &str = "indices axis squeeze_axis sections";

/// The elements that a slice picks along one axis.
#[derive(Clone, Copy)]
struct AxisSlice {
    start: i64,
    count: usize,
    step: i64,
}

impl AxisSlice {
    /// As Python's slices, except that a start beyond either end is moved onto the nearest element.
    fn new(size: usize, begin: Option<i64>, end: Option<i64>, step: i64) -> Self {
        let size = size as i64;
        let absolute = |index: i64| if index < 0 { index + size } else { index };
        let (first, last) = if step < 0 { (size - 1, -1) } else { (0, size) };
        let start = begin.map_or(first, absolute).min(size - 1).max(0);
        let distance = (end.map_or(last, absolute).clamp(-1, size) - start) * step.signum();
        let count = if size == 0 { 0 } else { (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize };
        Self { start, count, step: if count > 1 { step } else { 1 } }
    }

    fn apply(self, x: &Value, axis: usize) -> Result<Value> {
        x.slice_by(axis, self.start as usize, self.count, self.step as isize)
    }
}

/// What the attributes `begin`, `end` and `step` pick along every axis of the data.
fn axis_slices(n: &Layer) -> Result<Vec<AxisSlice>> {
    let shape = n.data()?.shape();
    let steps = n.list::<Option<i64>>("step")?;
    let begins: Vec<Option<i64>> = n.required("begin")?;
    let ends: Vec<Option<i64>> = n.required("end")?;
    let fits = begins.len() == ends.len() && begins.len().max(steps.len()) <= shape.len();
    ensure!(fits, InvalidModel, "begin, end and step do not fit each other or the {} axes of the data", shape.len());
    if steps.contains(&Some(0)) {
        return Err(n.invalid("step", "a step cannot be 0"));
    }
    let item = |list: &[Option<i64>], axis: usize| list.get(axis).copied().flatten();
    let slice_of =
        |axis| AxisSlice::new(shape[axis], item(&begins, axis), item(&ends, axis), item(&steps, axis).unwrap_or(1));
    Ok((0..shape.len()).map(slice_of).collect())
}

fn slice(n: &Layer) -> Result<Value> {
    axis_slices(n)?.into_iter().enumerate().try_fold(n.data()?.clone(), |x, (axis, slice)| slice.apply(&x, axis))
}

fn slice_axis(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let axis = x.axis(n.required("axis")?)?;
    let size = x.size(axis)? as i64;
    let [begin, end] = [n.required("begin")?, n.get("end", size)?].map(|at| if at < 0 { at + size } else { at });
    ensure!(
        0 <= begin && begin <= end && end <= size,
        InvalidModel,
        "{begin}..{end} does not fit axis {axis} of {x:?}"
    );
    x.slice(axis, begin as usize..end as usize)
}

fn slice_like(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let like = n.input(1)?;
    let axes = Some(n.axes("axes", x)?).filter(|axes| !axes.is_empty()).unwrap_or_else(|| x.all_axes());
    axes.into_iter().try_fold(x.clone(), |x, axis| x.slice(axis, 0..like.size(axis)?))
}

fn crop(n: &Layer) -> Result<Value> {
    let sizes = match n.inputs {
        [_, like] => [like.size(2)?, like.size(3)?],
        _ => n.tuple("h_w", None)?,
    };
    let offsets = n.tuple("offset", Some([0, 0]))?;
    let centered = n.flag("center_crop")?;
    (0..2).try_fold(n.data()?.clone(), |x, side| {
        let start = if centered { x.size(side + 2)?.saturating_sub(sizes[side]) / 2 } else { offsets[side] };
        x.slice_by(side + 2, start, sizes[side], 1)
    })
}

/// Each element looks up whether the slice covers it, and with which of the new values.
fn assign(n: &Layer, values: &Value) -> Result<Value> {
    let x = n.data()?;
    let axis_slices = axis_slices(n)?;
    let values = values.broadcast_to(&axis_slices.iter().map(|slice| slice.count).collect::<Vec<_>>())?;
    if values.is_empty() {
        return Ok(x.clone());
    }
    let mut covered = n.builder.full(DType::Bool, &[], 1)?;
    let mut sources = Vec::new();
    for (axis, AxisSlice { start, count, step }) in axis_slices.into_iter().enumerate() {
        let source = |position: usize| {
            let index = (position as i64 - start) / step;
            let miss = (position as i64 - start) % step;
            if miss == 0 && index < count as i64 { index } else { -1 }
        };
        let source = n.builder.tabulate(DType::I64, &[x.size(axis)?], source)?.along(axis, x.rank())?;
        covered = covered.and(&source.greater_equal(0)?)?;
        sources.push(source);
    }
    values.gather(&sources.iter().enumerate().collect::<Vec<_>>())?.keep_where(&covered, x)
}

fn assign_scalar(n: &Layer) -> Result<Value> {
    assign(n, &n.builder.full(n.data()?.dtype(), &[], n.get("scalar", 0.0)?)?)
}

fn split(n: &Layer) -> Result<Vec<Value>> {
    let x = n.data()?;
    let count = n.positive("num_outputs", None)?;
    let axis = n.axis("axis", 1, x)?;
    ensure!(x.size(axis)?.is_multiple_of(count), InvalidModel, "axis {axis} does not split into {count} equal parts");
    parts(n, axis, &even_starts(x.size(axis)?, count)?)
}

/// Splits into `sections`, or at `indices`, which holds the start of every part.
pub fn split_at(n: &Layer, axis: usize) -> Result<Vec<Value>> {
    match n.get("sections", 0)? {
        0 => parts(n, axis, &n.required::<Vec<usize>>("indices")?),
        sections => parts(n, axis, &even_starts(n.data()?.size(axis)?, sections)?),
    }
}

/// The first parts take one more element each, where the size does not divide.
fn even_starts(size: usize, count: usize) -> Result<Vec<usize>> {
    let most = limits::SOURCE_NODES;
    ensure!(count <= most, LimitExceeded, "it has {count} outputs, over the limit of {most}");
    Ok((0..count).map(|part| part * (size / count) + part.min(size % count)).collect())
}

fn parts(n: &Layer, axis: usize, starts: &[usize]) -> Result<Vec<Value>> {
    let x = n.data()?;
    let squeeze = n.flag("squeeze_axis")?;
    let size = x.size(axis)?;
    let part = |(position, &start): (usize, &usize)| {
        let part = x.slice(axis, start..starts.get(position + 1).map_or(size, |&end| end.min(size)))?;
        if squeeze { part.squeeze(axis) } else { Ok(part) }
    };
    starts.iter().enumerate().map(part).collect()
}

fn concat(n: &Layer) -> Result<Value> {
    Value::concat(&n.promoted()?, n.axis("dim", 1, n.data()?)?)
}

/// The attribute `pad_width`: before and after each axis. A negative width crops.
pub fn pad_widths(n: &Layer) -> Result<Vec<(i64, i64)>> {
    let widths = n.required::<Vec<i64>>("pad_width")?;
    let rank = n.data()?.rank();
    if widths.len() != 2 * rank {
        return Err(n.invalid("pad_width", format_args!("expected two widths for each of {rank} axes")));
    }
    Ok(widths.chunks(2).map(|pair| (pair[0], pair[1])).collect())
}

pub fn pad_mode(n: &Layer) -> Result<PadMode> {
    Ok(match n.choice("mode", &["constant", "edge", "reflect"])? {
        "constant" => PadMode::Constant(n.get("constant_value", 0.0)?.into()),
        "edge" => PadMode::Edge,
        _ => PadMode::Reflect,
    })
}

fn pad(n: &Layer) -> Result<Value> {
    n.data()?.pad(&pad_widths(n)?, pad_mode(n)?)
}

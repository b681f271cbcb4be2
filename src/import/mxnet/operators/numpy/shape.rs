//! Changes of shape, joining and splitting.

use crate::Result;
use crate::graph::{DType, PadMode, ReduceOp, Value};
use crate::import::mxnet::operators::shape::{
    ReshapeCode, diagonal, diagonal_matrix, flip, reshape_by_codes, with_rank,
};
use crate::import::mxnet::operators::slicing::{SPLIT_AT, pad_mode, pad_widths, split_at};
use crate::import::mxnet::operators::{Layer, Operator, multi, op};

pub const OPERATORS: &[Operator] = &[
    op("_np_reshape", |n| reshape(n, |_| None)).with("newshape order"),
    op("_npx_reshape _npi_reshape", |n| reshape(n, extended_code)).with("newshape reverse order"),
    op("_np_moveaxis _npi_moveaxis", move_axes).with("source destination"),
    op("_npi_flip", flip_axes).with("axis"),
    op("_np_roll _npi_roll", roll).with("shift axis"),
    op("_npi_rot90", rotate).with("k axes"),
    op("_npi_broadcast_to _np_broadcast_to", broadcast_to).with("shape"),
    multi("_np_atleast_1d _npi_atleast_1d", |n| each(n, |x| with_rank(x, 1))),
    multi("_np_atleast_2d _npi_atleast_2d", |n| each(n, |x| with_rank(x, 2))),
    multi("_np_atleast_3d _npi_atleast_3d", |n| each(n, with_depth)),
    op("_np_diagonal _npi_diagonal", |n| diagonal(n, "offset")).with("offset axis1 axis2"),
    op("_np_diagflat _npi_diagflat", |n| diagonal_matrix(n.data()?, n.get("k", 0)?)).with("k"),
    op("_npi_tril", lower_triangle).with("k"),
    op("_npi_pad", pad).with("pad_width mode constant_value constant_values reflect_type"),
    op("_npi_concatenate", concatenate).with("axis dim"),
    op("_npi_vstack", |n| join(n, |x| with_rank(x, 2), 0)),
    op("_npi_hstack", |n| join(n, |x| with_rank(x, 1), horizontal_axis(n)?)),
    op("_npi_dstack", |n| join(n, with_depth, 2)),
    op("_npi_column_stack", |n| join(n, |x| if x.rank() < 2 { x.along(0, 2) } else { Ok(x.clone()) }, 1)),
    multi("_npi_hsplit", |n| split_at(n, horizontal_axis(n)?)).with(SPLIT_AT),
    multi("_npi_dsplit", |n| split_at(n, 2)).with(SPLIT_AT),
];

fn extended_code(code: i64) -> Option<ReshapeCode> {
    match code {
        -2 => Some(ReshapeCode::Copy),
        -3 => Some(ReshapeCode::Skip),
        -4 => Some(ReshapeCode::CopyRest),
        -5 => Some(ReshapeCode::Merge),
        -6 => Some(ReshapeCode::Split),
        _ => None,
    }
}

fn reshape(n: &Layer, special: fn(i64) -> Option<ReshapeCode>) -> Result<Value> {
    n.choice("order", &["C"])?;
    reshape_by_codes(n, "newshape", special)
}

fn move_axes(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let sources = n.axes("source", x)?;
    let destinations = n.axes("destination", x)?;
    ensure!(sources.len() == destinations.len(), InvalidModel, "source and destination differ in length");
    let mut others = (0..x.rank()).filter(|axis| !sources.contains(axis));
    let source = |to| destinations.iter().position(|&axis| axis == to).map(|i| sources[i]).or_else(|| others.next());
    x.permute(&(0..x.rank()).filter_map(source).collect::<Vec<_>>())
}

fn flip_axes(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    flip(x, &if n.text("axis").is_some() { n.axes("axis", x)? } else { x.all_axes() })
}

fn roll(n: &Layer) -> Result<Value> {
    let data = n.data()?;
    let shifts = n.required::<Vec<i64>>("shift")?;
    let (x, axes) =
        if n.text("axis").is_some() { (data.clone(), n.axes("axis", data)?) } else { (data.flatten()?, vec![0]) };
    ensure!(shifts.len() == 1 || shifts.len() == axes.len(), InvalidModel, "shift and axis differ in length");
    let rolled = axes.into_iter().zip(shifts.into_iter().cycle()).try_fold(x, |x, (axis, shift)| {
        let size = x.size(axis)?;
        let cut = (-shift).rem_euclid(size.max(1) as i64) as usize;
        Value::concat(&[x.slice(axis, cut..size)?, x.slice(axis, 0..cut)?], axis)
    })?;
    rolled.reshape(data.shape())
}

fn rotate(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let [first, second] = n.tuple("axes", Some([0, 1]))?;
    let first = x.axis(first)?;
    let second = x.axis(second)?;
    (0..n.get("k", 1i64)?.rem_euclid(4)).try_fold(x.clone(), |x, _| x.flip(second)?.swap_axes(first, second))
}

/// A size of -2 keeps that of the input.
fn broadcast_to(n: &Layer) -> Result<Value> {
    let sizes: Vec<i64> = n.list("shape")?;
    let x = with_rank(n.data()?, sizes.len())?;
    let size = |(&size, &own): (&i64, &usize)| if size == -2 { Some(own) } else { usize::try_from(size).ok() };
    let shape = sizes.iter().zip(x.shape()).map(size).collect::<Option<Vec<_>>>();
    x.broadcast_to(&shape.ok_or_else(|| n.invalid("shape", "a size is negative"))?)
}

fn each(n: &Layer, change: fn(&Value) -> Result<Value>) -> Result<Vec<Value>> {
    n.inputs.iter().map(change).collect()
}

/// NumPy's `atleast_3d`.
fn with_depth(x: &Value) -> Result<Value> {
    if x.rank() < 3 { with_rank(x, 2)?.unsqueeze(2) } else { Ok(x.clone()) }
}

fn lower_triangle(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let columns = x.size(x.axis(-1)?)?;
    let rows = if x.rank() == 1 { columns } else { x.size(x.axis(-2)?)? };
    let rows = n.builder.iota(DType::I64, rows, 0, 2)?;
    let columns = n.builder.iota(DType::I64, columns, 1, 2)?;
    x.keep_where(&columns.less_equal(rows.add(n.get("k", 0i64)?)?)?, 0)
}

fn pad(n: &Layer) -> Result<Value> {
    n.choice("reflect_type", &["even"])?;
    let x = n.data()?;
    let widths = pad_widths(n)?;
    if widths
        .iter()
        .flat_map(|&(before, after)| [before, after])
        .any(|width| width < 0 || i32::try_from(width).is_err())
    {
        return Err(n.invalid("pad_width", "expected sizes"));
    }
    let mode = n.choice("mode", &["constant", "edge", "reflect", "symmetric", "maximum", "minimum"])?;
    if let ("constant", Some(fill)) = (mode, n.optional::<f64>("constant_values")?) {
        return x.pad(&widths, PadMode::Constant(fill.into()));
    }
    if matches!(mode, "constant" | "edge" | "reflect") {
        return x.pad(&widths, pad_mode(n)?);
    }
    widths.into_iter().enumerate().try_fold(x.clone(), |x, (axis, (before, after))| {
        let size = x.size(axis)? as i64;
        if mode == "symmetric" {
            let period = (2 * size).max(1);
            let source = |index: usize| {
                (index as i64 - before).rem_euclid(period).min((before - 1 - index as i64).rem_euclid(period))
            };
            return x.take(axis, &n.builder.tabulate(DType::I64, &[(before + size + after) as usize], source)?);
        }
        let extreme = x.reduce(if mode == "maximum" { ReduceOp::Max } else { ReduceOp::Min }, &[axis], true)?;
        Value::concat(&[extreme.repeat(axis, before as usize)?, x, extreme.repeat(axis, after as usize)?], axis)
    })
}

fn join(n: &Layer, prepare: fn(&Value) -> Result<Value>, axis: usize) -> Result<Value> {
    Value::concat(&n.promoted()?.iter().map(prepare).collect::<Result<Vec<_>>>()?, axis)
}

/// Early versions call the axis `dim`.
fn concatenate(n: &Layer) -> Result<Value> {
    match n.nullable("axis", n.get("dim", 0)?)? {
        Some(axis) => Value::concat(&n.promoted()?, n.data()?.axis(axis)?),
        None => join(n, Value::flatten, 0),
    }
}

fn horizontal_axis(n: &Layer) -> Result<usize> {
    Ok(usize::from(n.data()?.rank() > 1))
}

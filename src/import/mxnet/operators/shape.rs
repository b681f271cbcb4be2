//! Operators that rearrange elements, and mostly become views.

use super::{Layer, Operator, op};
use crate::Result;
use crate::graph::{DType, Value, element_count};
use crate::import::mxnet::inference;

pub const OPERATORS: &[Operator] = &[
    op("Reshape reshape", reshape).with("shape reverse target_shape keep_highest").infer(inference::reshape),
    op("reshape_like _npx_reshape_like", reshape_like).with("lhs_begin lhs_end rhs_begin rhs_end"),
    op("Flatten flatten _npx_batch_flatten", |n| flatten(n.data()?)).infer(inference::flatten),
    op("expand_dims _npi_expand_dims", expand_dims).with("axis").infer(inference::expand_dims),
    op("squeeze _np_squeeze _npi_squeeze", squeeze).with("axis"),
    op("transpose _np_transpose _npi_transpose", transpose).with("axes").infer(inference::transpose),
    op("SwapAxis swapaxes _npi_swapaxes", swap_axes).with("dim1 dim2").infer(inference::swap_axes),
    op("reverse flip", |n| flip(n.data()?, &n.axes("axis", n.data()?)?)).with("axis").infer(inference::like_first),
    op("repeat _np_repeat", repeat).with("repeats axis"),
    op("tile _npi_tile", tile).with("reps"),
    op("broadcast_to", broadcast_to).with("shape"),
    op("broadcast_axis broadcast_axes", broadcast_axis).with("axis size"),
    op("broadcast_like _npx_broadcast_like", broadcast_like).with("lhs_axes rhs_axes"),
    op("depth_to_space", |n| n.data()?.depth_to_space(n.positive("block_size", None)?, false)).with("block_size"),
    op("space_to_depth", |n| n.data()?.space_to_depth(n.positive("block_size", None)?, false)).with("block_size"),
    op("diag _np_diag _npi_diag", diag).with("k axis1 axis2"),
    op("shape_array _npx_shape_array", |n| integers(n, n.data()?.shape())),
    op("size_array", |n| integers(n, &[n.data()?.len()])),
];

/// One entry of a reshape's `shape` attribute. The entries consume the axes of the input from first to last.
#[derive(Clone, Copy)]
pub enum ReshapeCode {
    /// Gives this size, or the one that is left over, and passes an axis.
    Size(Option<usize>),
    Copy,
    CopyRest,
    /// Passes an axis of size 1.
    Skip,
    Merge,
    /// Splits an axis by the next two codes, either of which may be -1.
    Split,
}

/// Reshapes by MXNet's codes, from the right if the attribute `reverse` is set. `special` tells what the codes other
/// than -1 mean; those that it leaves are sizes.
pub fn reshape_by_codes(n: &Layer, key: &str, special: fn(i64) -> Option<ReshapeCode>) -> Result<Value> {
    let x = n.data()?;
    let reverse = n.flag("reverse")?;
    let mut sizes = x.shape().to_vec();
    let mut codes = n.required::<Vec<i64>>(key)?;
    if reverse {
        sizes.reverse();
        codes.reverse();
    }
    let misfit = || n.invalid(key, format_args!("it does not fit shape {:?}", x.shape()));
    let size_of = |code: i64| if code == -1 { Ok(None) } else { usize::try_from(code).map(Some).map_err(|_| misfit()) };
    let mut sizes = sizes.into_iter();
    let mut codes = codes.into_iter();
    let mut shape = Vec::new();
    while let Some(code) = codes.next() {
        let mut next_size = || sizes.next().ok_or_else(misfit);
        match special(code).map_or_else(|| size_of(code).map(ReshapeCode::Size), Ok)? {
            ReshapeCode::Size(size) => {
                sizes.next();
                shape.push(size);
            }
            ReshapeCode::Copy => shape.push(Some(next_size()?)),
            ReshapeCode::CopyRest => shape.extend(sizes.by_ref().map(Some)),
            ReshapeCode::Skip if next_size()? == 1 => {}
            ReshapeCode::Skip => return Err(misfit()),
            ReshapeCode::Merge => shape.push(Some(next_size()? * next_size()?)),
            ReshapeCode::Split => {
                let parts = [size_of(codes.next().ok_or_else(misfit)?)?, size_of(codes.next().ok_or_else(misfit)?)?];
                shape.extend(complete(&parts, next_size()?).ok_or_else(misfit)?.into_iter().map(Some));
            }
        }
    }
    if reverse {
        shape.reverse();
    }
    x.reshape(&complete(&shape, x.len()).ok_or_else(misfit)?)
}

/// The shape with `len` elements, of whose sizes one may be left open.
fn complete(shape: &[Option<usize>], len: usize) -> Option<Vec<usize>> {
    let known: Vec<usize> = shape.iter().flatten().copied().collect();
    let product = element_count(&known).ok()?;
    let open = if known.len() == shape.len() { 1 } else { len.checked_div(product)? };
    let fits = shape.len() <= known.len() + 1 && open * product == len;
    fits.then(|| shape.iter().map(|size| size.unwrap_or(open)).collect())
}

fn reshape(n: &Layer) -> Result<Value> {
    if !n.list::<i64>("shape")?.is_empty() {
        return reshape_by_codes(n, "shape", |code| match code {
            0 => Some(ReshapeCode::Copy),
            -2 => Some(ReshapeCode::CopyRest),
            -3 => Some(ReshapeCode::Merge),
            -4 => Some(ReshapeCode::Split),
            _ => None,
        });
    }
    // In the old spelling, 0 stands for the size that is left over.
    let x = n.data()?;
    let mut shape: Vec<_> = n.list("target_shape")?.into_iter().map(|size: usize| (size > 0).then_some(size)).collect();
    ensure!(!shape.is_empty(), InvalidModel, "the required attribute shape is missing");
    if n.flag("keep_highest")? {
        shape[0] = Some(x.size(0)?);
    }
    x.reshape(&complete(&shape, x.len()).ok_or_else(|| n.invalid("target_shape", "it does not fit the input"))?)
}

fn reshape_like(n: &Layer) -> Result<Value> {
    let range = |value: &Value, [begin, end]: [&str; 2]| {
        let rank = value.rank() as i64;
        let [first, last] = [n.get(begin, 0)?, n.get(end, rank)?].map(|axis| if axis < 0 { axis + rank } else { axis });
        ensure!(0 <= first && first <= last && last <= rank, InvalidModel, "{begin} and {end} do not fit {value:?}");
        Ok(first as usize..last as usize)
    };
    let x = n.data()?;
    let like = n.input(1)?;
    x.reshape_axes(range(x, ["lhs_begin", "lhs_end"])?, &like.shape()[range(like, ["rhs_begin", "rhs_end"])?])
}

/// A matrix with a row for each position on the first axis.
pub fn flatten(x: &Value) -> Result<Value> {
    x.merge_axes(1..x.rank())
}

/// The position of an axis that is about to be added.
pub fn new_axis(n: &Layer, value: &Value) -> Result<usize> {
    n.axis("axis", 0, &value.unsqueeze(0)?)
}

fn expand_dims(n: &Layer) -> Result<Value> {
    n.required::<i64>("axis")?;
    n.data()?.unsqueeze(new_axis(n, n.data()?)?)
}

fn squeeze(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let mut axes = x.all_axes();
    if n.text("axis").is_some() {
        let listed = n.axes("axis", x)?;
        axes.retain(|axis| listed.contains(axis));
    } else {
        axes.retain(|&axis| x.shape()[axis] == 1);
    }
    axes.into_iter().rev().try_fold(x.clone(), |x, axis| x.squeeze(axis))
}

fn transpose(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let order = n.axes("axes", x)?;
    x.permute(&if order.is_empty() { (0..x.rank()).rev().collect() } else { order })
}

fn swap_axes(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    x.swap_axes(n.axis("dim1", 0, x)?, n.axis("dim2", 0, x)?)
}

pub fn flip(x: &Value, axes: &[usize]) -> Result<Value> {
    axes.iter().try_fold(x.clone(), |x, &axis| x.flip(axis))
}

fn repeat(n: &Layer) -> Result<Value> {
    let (x, axis) = n.data_along(None)?;
    x.repeat(axis, n.required("repeats")?)
}

/// The value with leading axes of size 1, up to this rank.
pub fn with_rank(x: &Value, rank: usize) -> Result<Value> {
    x.reshape_axes(0..0, &vec![1; rank.saturating_sub(x.rank())])
}

fn tile(n: &Layer) -> Result<Value> {
    let repeats: Vec<usize> = n.required("reps")?;
    let x = with_rank(n.data()?, repeats.len())?;
    (x.rank() - repeats.len()..).zip(repeats).try_fold(x, |x, (axis, times)| x.tile(axis, times))
}

fn broadcast_to(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let mut shape = n.list::<usize>("shape")?;
    // A size of 0 stands for the input's own.
    for (size, &own) in shape.iter_mut().rev().zip(x.shape().iter().rev()) {
        if *size == 0 {
            *size = own;
        }
    }
    x.broadcast_to(&shape)
}

fn broadcast_axes(x: &Value, axes: &[usize], sizes: &[usize]) -> Result<Value> {
    ensure!(axes.len() == sizes.len(), InvalidModel, "{} axes are given {} sizes", axes.len(), sizes.len());
    let mut shape = x.shape().to_vec();
    for (&axis, &size) in axes.iter().zip(sizes) {
        shape[axis] = size;
    }
    x.broadcast_to(&shape)
}

fn broadcast_axis(n: &Layer) -> Result<Value> {
    broadcast_axes(n.data()?, &n.axes("axis", n.data()?)?, &n.list("size")?)
}

fn broadcast_like(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let like = n.input(1)?;
    if n.text("lhs_axes").or(n.text("rhs_axes")).is_none() {
        return x.broadcast_to(like.shape());
    }
    let sizes: Vec<usize> = n.axes("rhs_axes", like)?.into_iter().map(|axis| like.shape()[axis]).collect();
    broadcast_axes(x, &n.axes("lhs_axes", x)?, &sizes)
}

fn diag(n: &Layer) -> Result<Value> {
    if n.data()?.rank() == 1 { diagonal_matrix(n.data()?, n.get("k", 0)?) } else { diagonal(n, "k") }
}

/// The diagonal over the attributes `axis1` and `axis2` at this offset, as the last axis.
pub fn diagonal(n: &Layer, offset_key: &str) -> Result<Value> {
    let x = n.data()?;
    let offset = n.get(offset_key, 0i64)?;
    let first = n.axis("axis1", 0, x)?;
    let second = n.axis("axis2", 1, x)?;
    let shifted = if offset < 0 { first } else { second };
    let size = x.size(shifted)?;
    let diagonal = x.slice(shifted, offset.unsigned_abs().min(size as u64) as usize..size)?.diagonal(first, second)?;
    diagonal.move_axis(first.min(second), diagonal.rank() - 1)
}

/// The square matrix that has these elements on the diagonal at `offset`.
pub fn diagonal_matrix(elements: &Value, offset: i64) -> Result<Value> {
    let size = elements.len().saturating_add(usize::try_from(offset.unsigned_abs()).unwrap_or(usize::MAX));
    element_count(&[size, size])?;
    let [rows, columns] = [0, 1].map(|axis| elements.builder().iota(DType::I64, size, axis, 2));
    let rows = rows?;
    let columns = columns?;
    let picked = elements.flatten()?.take(0, if offset < 0 { &columns } else { &rows })?;
    picked.keep_where(&rows.add(offset)?.equal(&columns)?, 0)
}

fn integers(n: &Layer, values: &[usize]) -> Result<Value> {
    n.builder.tabulate(DType::I64, &[values.len()], |index| values[index] as i64)
}

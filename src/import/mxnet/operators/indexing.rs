//! Reading and writing at positions that the data decides.

use super::{Layer, Operator, multi, op};
use crate::Result;
use crate::graph::{DType, Layout, ScatterOp, Value, element_count};
use crate::import::mxnet::inference;

pub const OPERATORS: &[Operator] = &[
    op("Embedding _npx_embedding _contrib_SparseEmbedding", embedding)
        .with("input_dim output_dim dtype sparse_grad deterministic")
        .weights(1..2),
    op("take _npi_take", take).with("axis mode"),
    op("batch_take", batch_take),
    op("pick choose_element_0index _npx_pick", pick).with("axis keepdims mode").infer(inference::picked),
    op("one_hot _npx_one_hot", one_hot).with("depth on_value off_value dtype"),
    op("gather_nd _npi_gather_nd _npx_gather_nd", gather_nd),
    op("scatter_nd", scatter_nd).with("shape"),
    op("_contrib_index_copy", index_copy),
    op("_contrib_index_array", index_array).with("axes"),
    op("_ravel_multi_index ravel_multi_index", ravel).with("shape"),
    op("_unravel_index unravel_index", unravel).with("shape"),
    multi("_histogram _npi_histogram", histogram).with("bin_cnt range"),
];

fn embedding(n: &Layer) -> Result<Value> {
    let table = n.input(1)?;
    let shape = [n.required::<usize>("input_dim")?, n.required("output_dim")?];
    ensure!(table.dims()? == shape, InvalidModel, "expected weights of shape {shape:?}, found {:?}", table.shape());
    table.take(0, n.data()?)
}

/// Fails a run in which an index is not in `lowest..size`.
fn check_range(n: &Layer, operator: &str, indices: &Value, lowest: i64, size: usize) -> Result<()> {
    let outside = indices.less(lowest)?.or(&indices.greater_equal(size as i64)?)?;
    n.builder.check(&outside, &format!("{operator} {:?}: an index is out of range for an axis of size {size}", n.name))
}

/// Applies the attribute `mode` to the second input. Reading clips indices by itself.
fn indices_by_mode(n: &Layer, size: usize, modes: &[&'static str]) -> Result<Value> {
    let indices = n.input(1)?.cast(DType::I64)?;
    match n.choice("mode", modes)? {
        "wrap" => return indices.floor_mod(size as i64),
        "raise" => check_range(n, "take", &indices, 0, size)?,
        _ => {}
    }
    Ok(indices)
}

fn take(n: &Layer) -> Result<Value> {
    let (x, axis) = n.data_along(Some(0))?;
    x.take(axis, &indices_by_mode(n, x.size(axis)?, &["clip", "wrap", "raise"])?)
}

fn batch_take(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let indices = n.input(1)?;
    let rows = x.reshape(&[indices.len(), x.len() / indices.len().max(1)])?;
    rows.gather(&[(1, &indices.along(0, 2)?)])?.reshape(indices.shape())
}

fn pick(n: &Layer) -> Result<Value> {
    let (x, axis) = n.data_along(Some(-1))?;
    let mut shape = x.shape().to_vec();
    let size = shape[axis];
    shape[axis] = 1;
    let picked = x.gather(&[(axis, &indices_by_mode(n, size, &["clip", "wrap"])?.reshape(&shape)?)])?;
    if n.flag("keepdims")? || x.rank() == 1 { Ok(picked) } else { picked.squeeze(axis) }
}

fn one_hot(n: &Layer) -> Result<Value> {
    let indices = n.data()?.cast(DType::I64)?;
    let dtype = n.get("dtype", DType::F32)?;
    let hot = indices.unsqueeze(indices.rank())?.equal(n.builder.iota(DType::I64, n.required("depth")?, 0, 1)?)?;
    n.builder.full(dtype, &[], n.get("on_value", 1.0)?)?.keep_where(&hot, n.get("off_value", 0.0)?)
}

/// The second input lists coordinates along its first axis. Gives them for each leading axis of `shape`, as int64
/// along the first axis of a tensor of that rank.
fn coordinates(n: &Layer, shape: &[usize]) -> Result<Vec<Value>> {
    let indices = n.input(1)?.cast(DType::I64)?;
    let depth = indices.size(0)?;
    ensure!((1..=shape.len()).contains(&depth), InvalidModel, "cannot index shape {shape:?} by {depth} coordinates");
    (0..depth).map(|axis| indices.at(0, axis)?.along(0, shape.len())).collect()
}

fn gather_nd(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let mut coordinates = coordinates(n, x.shape())?;
    for (coordinate, &size) in coordinates.iter_mut().zip(x.shape()) {
        check_range(n, "gather_nd", coordinate, -(size as i64), size)?;
        *coordinate = coordinate.replace_where(&coordinate.less(0)?, coordinate.add(size as i64)?)?;
    }
    let gathered = x.gather(&coordinates.iter().enumerate().collect::<Vec<_>>())?;
    gathered.reshape_axes(0..coordinates.len(), &n.input(1)?.shape()[1..])
}

fn scatter_nd(n: &Layer) -> Result<Value> {
    let updates = n.data()?;
    let shape = n.required::<Vec<usize>>("shape")?;
    let coordinates = coordinates(n, &shape)?;
    let zeros = n.builder.full(updates.dtype(), &shape, 0)?;
    let depth = coordinates.len();
    let updates = updates.reshape(&[&coordinates[0].shape()[..depth], &shape[depth..]].concat())?;
    zeros.scatter(&coordinates.iter().enumerate().collect::<Vec<_>>(), &updates, ScatterOp::Replace)
}

fn index_copy(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let indices = n.input(1)?;
    let rows = n.shaped(2, "new rows", &[&[indices.len()], x.shape().get(1..).unwrap_or_default()].concat())?;
    x.scatter(&[(0, &indices.along(0, x.rank())?)], &rows, ScatterOp::Replace)
}

fn index_array(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let axes = if n.text("axes").is_some() { n.axes("axes", x)? } else { x.all_axes() };
    let positions = |axis: usize| n.builder.iota(DType::I64, x.shape()[axis], axis, x.rank())?.broadcast_to(x.shape());
    Value::stack(&axes.into_iter().map(positions).collect::<Result<Vec<_>>>()?, x.rank())
}

/// The row-major layout of the attribute `shape`, whose first size may be -1 since it does not matter.
fn raveled_layout(n: &Layer) -> Result<Layout> {
    let sizes: Vec<i64> = n.required("shape")?;
    let valid = |(axis, &size): (usize, &i64)| usize::try_from(if axis == 0 { size.max(0) } else { size }).ok();
    let shape = sizes.iter().enumerate().map(valid).collect::<Option<Vec<_>>>();
    let shape = shape.ok_or_else(|| n.invalid("shape", "only the first size may be negative"))?;
    element_count(&shape)?;
    Ok(Layout::dense(&shape))
}

fn ravel(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let layout = raveled_layout(n)?;
    ensure!(x.size(0)? == layout.rank(), InvalidModel, "expected {} rows of coordinates", layout.rank());
    let strides = n.builder.tabulate(DType::I64, &[layout.rank()], |axis| layout.strides[axis] as i64)?;
    x.cast(DType::I64)?.mul(strides.along(0, x.rank())?)?.sum(&[0], false)?.convert(x.dtype())
}

fn unravel(n: &Layer) -> Result<Value> {
    let positions = n.data()?.cast(DType::I64)?;
    let layout = raveled_layout(n)?;
    let coordinate = |(size, stride): (usize, isize)| {
        let quotient = positions.div(stride as i64)?;
        if size == 0 { Ok(quotient) } else { quotient.floor_mod(size as i64) }
    };
    Value::stack(&layout.axes().map(coordinate).collect::<Result<Vec<_>>>()?, 0)?.convert(n.data()?.dtype())
}

/// Bins hold their lower edge, and the last one its upper edge too.
fn histogram(n: &Layer) -> Result<Vec<Value>> {
    let x = n.data()?.flatten()?;
    let edges = if n.text("bin_cnt").is_some() {
        let bins = n.positive("bin_cnt", None)?;
        let [low, high] = n.tuple::<f64, 2>("range", None)?;
        let (low, high) = if low == high { (low - 0.5, high + 0.5) } else { (low, high) };
        n.builder.tabulate(x.dtype(), &[bins + 1], |edge| low + (high - low) * edge as f64 / bins as f64)?
    } else {
        n.operand(1)?.flatten()?
    };
    let bins = edges.len().saturating_sub(1);
    let passed = x.unsqueeze(1)?.greater_equal(edges.slice(0, 0..bins)?)?.cast(DType::I64)?.sum(&[1], false)?;
    let bin = passed.sub(1)?.keep_where(&x.less_equal(edges.at(0, bins)?)?, -1)?;
    let counts = n.builder.full(DType::I64, &[bins], 0)?.scatter(&[(0, &bin)], &bin.full_like(1)?, ScatterOp::Add)?;
    Ok(vec![counts, edges])
}

//! Operators whose results have as many elements as they find in the data. Each computes as many as there could be,
//! and counts the true ones.

use super::Lowering::Items;
use super::Table;
use crate::Result;
use crate::graph::{BinaryOp, DType, Layout, ReduceOp, ScatterOp, Value};
use crate::import::onnx::call::Call;
use crate::import::script::{Item, Padded};

pub const OPERATORS: Table = &[
    ("Compress", Items(compress)),
    ("NonMaxSuppression", Items(non_max_suppression)),
    ("NonZero", Items(non_zero)),
    ("Unique", Items(unique)),
];

fn padded(value: Value, axis: usize, count: &Value) -> Item {
    Item::Padded(Padded { value, axis, count: count.clone(), shows_padding: false })
}

fn indices(like: &Value, len: usize) -> Result<Value> {
    like.builder().iota(DType::I64, len, 0, 1)
}

/// The positions at which a flat mask is true, followed by its length as padding; and how many they are.
fn true_positions(mask: &Value) -> Result<(Value, Value)> {
    let len = mask.len();
    let padding = mask.builder().full(DType::I64, &[len], len as i64)?;
    if len == 0 {
        return Ok((padding, mask.builder().full(DType::I64, &[], 0)?));
    }
    let counts = mask.cast(DType::I64)?.cumulative_sum(0)?;
    let places = counts.sub(1)?.keep_where(mask, -1)?;
    Ok((padding.scatter(&[(0, &places)], &indices(mask, len)?, ScatterOp::Replace)?, counts.at(0, len - 1)?))
}

fn non_zero(call: &Call) -> Result<Vec<Item>> {
    let x = call.input(0)?;
    let (positions, count) = true_positions(&x.cast(DType::Bool)?.flatten()?)?;
    // As in NumPy and ONNX Runtime, a scalar counts as one element on one axis.
    if x.rank() <= 1 || x.is_empty() {
        return Ok(vec![padded(positions.broadcast_to(&[x.rank().max(1), x.len()])?, 1, &count)]);
    }
    let coordinate = |(size, stride): (usize, isize)| match (size, stride) {
        (1, _) => positions.full_like(0),
        _ if size == x.len() => Ok(positions.clone()),
        _ => positions.div(stride as i64)?.binary(BinaryOp::Rem, size as i64),
    };
    let coordinates = Layout::dense(x.shape()).axes().map(coordinate).collect::<Result<Vec<_>>>()?;
    Ok(vec![padded(Value::stack(&coordinates, 0)?, 1, &count)])
}

fn compress(call: &Call) -> Result<Vec<Item>> {
    let (x, axis) = match call.attribute("axis")? {
        Some(axis) => (call.input(0)?.clone(), call.input(0)?.axis(axis)?),
        None => (call.input(0)?.flatten()?, 0),
    };
    let size = x.size(axis)?;
    let mask = call.input(1)?.cast(DType::Bool)?.flatten()?;
    let covered = mask.len().min(size);
    let beyond = mask.slice(0, covered..mask.len())?;
    call.forbid(&beyond, &format!("an index is out of range for an axis of size {size}"))?;
    let (positions, count) = true_positions(&mask.slice(0, 0..covered)?)?;
    Ok(vec![padded(x.take(axis, &positions)?, axis, &count)])
}

fn non_max_suppression(call: &Call) -> Result<Vec<Item>> {
    let value = super::detection::padded_selection(call)?;
    let count = value.at(1, 0)?.greater_equal(0)?.cast(DType::I64)?.sum(&[0], false)?;
    Ok(vec![Item::Padded(Padded { value, axis: 0, count, shows_padding: true })])
}

/// The order of a matrix's rows, by a stable sort on each column from the last to the first.
fn lexicographic_order(rows: &Value) -> Result<Value> {
    let [count, columns] = rows.dims()?;
    let mut order = indices(rows, count)?;
    for column in (0..columns).rev() {
        order = order.take(0, &rows.at(1, column)?.take(0, &order)?.argsort(0, false, count)?)?;
    }
    Ok(order)
}

/// For each element of a sorted list of rows, whether it differs from the one before.
fn group_starts(sorted: &Value) -> Result<Value> {
    let count = sorted.size(0)?;
    let differs = sorted.slice(0, 1..count)?.not_equal(sorted.slice(0, 0..count - 1)?)?;
    let first = sorted.builder().full(DType::Bool, &[1], 1)?;
    Value::concat(&[first, differs.reduce(ReduceOp::Max, &[1], false)?], 0)
}

fn unique(call: &Call) -> Result<Vec<Item>> {
    let (x, axis) = match call.attribute("axis")? {
        Some(axis) => (call.input(0)?.clone(), call.input(0)?.axis(axis)?),
        None => (call.input(0)?.flatten()?, 0),
    };
    let is_sorted = call.attribute_or("sorted", true)?;
    let len = x.size(axis)?;
    let all = indices(&x, len)?;
    if len == 0 {
        return Ok([&x, &all, &all, &all].map(|value| Item::Tensor(value.clone())).into());
    }
    let rows = x.move_axis(axis, 0)?.reshape(&[len, x.len() / len])?;
    let order = lexicographic_order(&rows)?;
    let is_start = group_starts(&rows.take(0, &order)?)?;
    let (starts, count) = true_positions(&is_start)?;
    let ends = Value::concat(&[starts.slice(0, 1..len)?, call.builder.full(DType::I64, &[1], len as i64)?], 0)?;
    let mut sizes = ends.sub(&starts)?;
    // The sort is stable, so a group starts with its first occurrence.
    let mut firsts = order.take(0, &starts)?;
    let mut groups = is_start.cast(DType::I64)?.cumulative_sum(0)?.sub(1)?;
    if !is_sorted {
        let by_occurrence = firsts.keep_where(&all.less(&count)?, len as i64)?.argsort(0, false, len)?;
        firsts = firsts.take(0, &by_occurrence)?;
        sizes = sizes.take(0, &by_occurrence)?;
        groups = all.scatter(&[(0, &by_occurrence)], &all, ScatterOp::Replace)?.take(0, &groups)?;
    }
    Ok(vec![
        padded(x.take(axis, &firsts)?, axis, &count),
        padded(firsts, 0, &count),
        Item::Tensor(all.scatter(&[(0, &order)], &groups, ScatterOp::Replace)?),
        padded(sizes, 0, &count),
    ])
}

//! Launches for the primitives in which the order of elements matters.

use super::expression::binary;
use super::map;
use crate::Result;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Address, Launch, Params, Space};
use crate::backend::cuda::operand::{Operand, four};
use crate::graph::{BinaryOp, DType, Layout, Nms, ScatterOp};

/// The stretch that a sort's first pass leaves sorted.
const SORT_CHUNK: usize = 256;
const ENTRY_BYTES: usize = 16;

/// Passes that write the first `wanted` positions of each row. They use the scratch space from `reserved` bytes on.
fn sort_passes(
    input: &Operand,
    length: usize,
    descending: bool,
    (positions, wanted): (Address, usize),
    reserved: usize,
) -> Result<Vec<Launch>> {
    let elements = input.layout.len();
    let merges = length.div_ceil(SORT_CHUNK).next_power_of_two().trailing_zeros() as usize;
    let entries =
        |pass: usize| Address::from(Space::Scratch).plus((reserved + pass % 2 * elements * ENTRY_BYTES) as isize);
    let pass = |pass: usize| {
        let mut params = Params::default();
        params.pointer(input.address()).pointer(pass.checked_sub(1).map(entries));
        params.pointer((pass < merges).then(|| entries(pass))).pointer(positions);
        params.longs([length, wanted, (SORT_CHUNK / 2) << pass, elements]).value(-i64::from(descending));
        let launch = Launch::flat(Kernel::new("sort").define("IN", input.element.name()), params, elements)?;
        Ok(launch.with_scratch(reserved + merges.min(2) * elements * ENTRY_BYTES))
    };
    (0..=merges).map(pass).collect()
}

pub fn sort(descending: bool, input: &Operand, out: &Operand) -> Result<Vec<Launch>> {
    sort_passes(input, input.layout.shape[1], descending, (out.address(), out.layout.shape[1]), 0)
}

/// Sorting the updates by position applies them in order without atomics.
pub fn scatter(op: ScatterOp, dtype: DType, inputs: &[Operand], out: &Operand) -> Result<Vec<Launch>> {
    let count = inputs[1].layout.len();
    let order = Address::from(Space::Scratch);
    let order_bytes = (count * 8).next_multiple_of(ENTRY_BYTES);
    let by = |op| binary(op, "a", "b");
    let combine = match op {
        ScatterOp::Replace => "b".to_owned(),
        ScatterOp::Add => by(BinaryOp::Add),
        ScatterOp::Mul => by(BinaryOp::Mul),
        ScatterOp::Max => by(BinaryOp::Max),
        ScatterOp::Min => by(BinaryOp::Min),
    };
    let mut params = Params::default();
    params.pointer(out.address()).pointer(inputs[1].address()).pointer(order).pointer(inputs[2].address());
    params.longs([count, out.layout.len()]);
    let kernel = Kernel::new("scatter").define("OUT", out.element.name()).define("COMBINE", combine);
    let mut launches = vec![map::copy(inputs[0].clone(), dtype, out)?];
    launches.extend(sort_passes(&inputs[1], count, false, (order, count), order_bytes)?);
    launches.push(Launch::flat(kernel, params, count)?.with_scratch(order_bytes));
    Ok(launches)
}

pub fn cumulative_sum(input: &Operand, out: &Operand) -> Result<Launch> {
    let length = input.layout.shape[1];
    let inner = input.layout.shape[2];
    let lines = input.layout.len() / length;
    let lanes = if length >= 32 && (inner < 8 || lines < 4096) { 32 } else { 1 };
    let mut params = Params::default();
    params.pointer(out.address()).pointer(input.address()).longs([lines, length, inner]);
    let kernel = Kernel::new("cumsum").define("OUT", out.element.name());
    Launch::new(kernel, params, [lines.div_ceil(256 / lanes), 1, 1], [lanes, 256 / lanes])
}

pub fn nms(nms: Nms, inputs: &[Operand], out: &Operand) -> Result<Launch> {
    let mut params = Params::default();
    params.pointer(out.address()).pointer(inputs[0].address()).pointer(inputs[1].address());
    params.longs([inputs[1].layout.shape[1], out.layout.shape[1]]).value(nms.threshold).value(u32::from(nms.inclusive));
    Launch::new(Kernel::new("nms"), params, [out.layout.shape[0], 1, 1], [1024, 1])
}

/// Selects the boxes of each class, sums up how many those are, and joins the lists.
pub fn select_boxes(nms: Nms, inputs: &[Operand], out: &Operand) -> Result<Vec<Launch>> {
    let [batch, classes, wanted, _] = four(&out.layout.shape);
    let lists = batch * classes;
    let count = inputs[0].layout.shape[1];
    // The scratch space holds words of 64 bits.
    let words = |before: usize| Address::from(Space::Scratch).plus(8 * before as isize);
    let totals = Operand { base: words(0), element: out.element, layout: Layout::dense(&[1, lists, 1]) };
    let selected = words(lists);
    let keys = words(lists * (1 + wanted));
    let scratch_bytes = 8 * lists * (1 + wanted + count);

    let mut params = Params::default();
    params.pointer(selected).pointer(totals.address()).pointer(keys);
    params.pointer(inputs[0].address()).pointer(inputs[1].address()).pointer(inputs.get(2).map(Operand::address));
    params.longs([classes, count, wanted]).value(nms.threshold).value(u32::from(nms.inclusive));
    let select = Launch::new(Kernel::new("select_boxes"), params, [lists, 1, 1], [1024, 1])?;

    let mut params = Params::default();
    params.pointer(out.address()).pointer(selected).pointer(totals.address()).longs([lists, classes, wanted]);
    let join = Launch::flat(Kernel::new("selected_rows"), params, lists * wanted)?;
    Ok([select, cumulative_sum(&totals, &totals)?, join].map(|launch| launch.with_scratch(scratch_bytes)).into())
}

//! Chooses the order of a map's loops, so that as much as possible is read and written in whole vectors.

use super::access::SHORT_ROW;
use super::tiling::TILE;
use crate::graph::quantized::is_bytes;
use crate::graph::{Expr, Instr, Layout, Node, Op};

/// The fewest columns of a tile that transposes: its rows then still use the whole of each cache line.
const TRANSPOSING_COLUMNS: usize = 64;
const FEWEST_REDUCED_COLUMNS: usize = 128;
/// Rough cycles for one element that is moved on its own, and for one that is gathered.
const SCALAR_CYCLES: f32 = 1.2;
const GATHER_CYCLES: f32 = 2.5;

/// The axes longer than 1 from the outermost loop to the innermost, and the most columns of a tile.
/// `layouts` are those of the inputs and then of the output.
pub fn choose(node: &Node, shape: &[usize], layouts: &[&Layout], threads: usize) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..shape.len()).filter(|&axis| shape[axis] > 1).collect();
    let largest = layouts[..node.inputs.len()].iter().rev().max_by_key(|layout| layout.distinct_len());
    let (Some(&last), Some(&largest), Op::Map(map)) = (order.last(), largest, &node.op) else { return (order, TILE) };
    let step = |layout: &Layout, axis: usize| layout.strides[axis].unsigned_abs();
    if map.reduction.is_some() {
        // Outputs that are neighbours in the input are reduced side by side, down the rows.
        let inner = order.iter().rposition(|&axis| axis < node.shape.len());
        if let Some(inner) = inner.filter(|&inner| step(largest, last) != 1 && step(largest, order[inner]) <= 1) {
            order[inner..].rotate_left(1);
            // Threads divide the outputs, and those of a global pooling would fill only a tile or two.
            let share = node.len().div_ceil(threads).next_multiple_of(FEWEST_REDUCED_COLUMNS);
            let columns = shape[order[order.len() - 1]];
            return (order, if share < columns { share.min(TILE) } else { TILE });
        }
        return (order, TILE);
    }

    let cost = |&position: &usize| cycles(node, &map.expr, layouts, order[position], shape, order[position] == last);
    let best = (0..order.len()).rev().min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or(0);
    let columns = order.remove(best);
    // Rows run along the axis on which an operand that is strided in the columns is not.
    let strided = [layouts[node.inputs.len()], largest].into_iter().find(|layout| step(layout, columns) > 1);
    let rows = strided.and_then(|layout| order.iter().position(|&axis| step(layout, axis) == 1));
    let most_columns = rows.map_or(TILE, |rows| {
        order[rows..].rotate_left(1);
        (TILE / shape[order[order.len() - 1]] / 16 * 16).max(TRANSPOSING_COLUMNS)
    });
    order.push(columns);
    (order, most_columns)
}

/// The cycles spent on moving one iteration's operands, if tiles have their columns along `axis`.
fn cycles(node: &Node, expr: &Expr, layouts: &[&Layout], axis: usize, shape: &[usize], is_last: bool) -> f32 {
    let size = shape[axis].min(TILE);
    let by_rows = (size >= SHORT_ROW).then(|| 0.125 + 4.0 / size as f32);
    let moved = |layout: &Layout| match layout.strides[axis] {
        1 if is_last && layout.is_dense() => 0.0,
        0 | 1 => by_rows.unwrap_or(SCALAR_CYCLES),
        _ => SCALAR_CYCLES,
    };
    let reads = expr.code.iter().map(|&(instr, _)| match instr {
        Instr::Load(input) => moved(layouts[input]),
        Instr::Gather { input, offset } => {
            let one_offset = matches!(expr.code[offset].0, Instr::Load(offsets) if layouts[offsets].strides[axis] == 0);
            let whole_rows = by_rows.filter(|_| one_offset && layouts[input].strides[axis] == 1);
            whole_rows.unwrap_or(GATHER_CYCLES + 8.0 / size as f32)
        }
        _ => 0.0,
    });
    let output = layouts[layouts.len() - 1];
    // The planes of a colour image become bytes by shuffles.
    let joins_planes = is_bytes(node.dtype) && output.strides[axis] == 3;
    reads.sum::<f32>() + if joins_planes { SCALAR_CYCLES / 2.0 } else { moved(output) }
}

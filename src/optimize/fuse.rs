//! Merges maps into the maps that read them, so that a chain of element-wise operations, layout changes and gathers
//! is one pass over memory.

use super::tidy;
use crate::graph::walk::{Walk, step_along};
use crate::graph::{Expr, Graph, Instr, Layout, Map, Node, NodeId, Op, Reg, View};

/// Index arithmetic grows with every loop.
const MOST_LOOPS: usize = 10;

pub fn run(graph: &mut Graph) {
    let mut readers = graph.reader_counts();
    for id in 0..graph.nodes.len() {
        let (earlier, rest) = graph.nodes.split_at_mut(id);
        let node = &mut rest[0];
        if !matches!(node.op, Op::Map(_)) {
            continue;
        }
        loop {
            tidy::drop_unused(node);
            tidy::merge_loops(node);
            let own = node.sources();
            let mut candidates = own.iter().copied().filter(|&source| readers[source] == 1);
            let Some((source, merged)) = candidates.find_map(|id| Some((id, merge(node, id, &earlier[id])?))) else {
                break;
            };
            // What both read has one reader fewer now.
            for &id in earlier[source].sources().iter().filter(|&id| own.contains(id)) {
                readers[id] -= 1;
            }
            *node = merged;
            earlier[source].retire();
        }
    }
}

/// `reader` computing the elements of `source` itself, if that is possible and no more work.
fn merge(reader: &Node, id: NodeId, source: &Node) -> Option<Node> {
    let (Op::Map(outer), Op::Map(Map { expr: inner, reduction: None })) = (&reader.op, &source.op) else { return None };
    let uses: Vec<usize> = (0..reader.inputs.len()).filter(|&input| reader.inputs[input].node == id).collect();
    let repeats_work =
        reader.inputs[uses[0]].layout.len() * uses.len() > source.len() && source.copied_view().is_none();
    if repeats_work
        || source.dtype != inner.dtype()
        || uses.iter().any(|&input| outer.expr.gathers(input))
        || outer.expr.code.len() + uses.len() * inner.code.len() > Map::MOST_INSTRUCTIONS
        || reader.inputs.len() + uses.len() * source.inputs.len() > Map::MOST_INPUTS + uses.len()
    {
        return None;
    }
    let mut merged = reader.clone();
    let grid = Layout::dense(&source.shape);
    for &input in &uses {
        split_loops(&mut merged, input, &grid)?;
    }
    let mut expr = Expr::default();
    let mut renamed = Vec::<Reg>::new();
    for &(instr, dtype) in &outer.expr.code {
        renamed.push(match instr {
            Instr::Load(input) if uses.contains(&input) => {
                let walk = Walk::of(&merged.inputs[input].layout, &grid)?;
                let first_register = expr.code.len();
                let first_input = merged.inputs.len();
                merged.inputs.extend(source.inputs.iter().map(|view| walk.through(view)));
                for &(instr, dtype) in &inner.code {
                    expr.push(instr.renumbered(|reg| first_register + reg, |input| first_input + input), dtype);
                }
                expr.code.len() - 1
            }
            _ => expr.push(instr.renumbered(|reg| renamed[reg], |input| input), dtype),
        });
    }
    merged.op = match merged.op {
        Op::Map(map) => Op::Map(Map { expr, ..map }),
        other => other,
    };
    merged.inherit_layers(source);
    Some(merged)
}

/// Splits the loops of a map until none of them crosses from one axis of `grid` into the next as it reads `input`.
fn split_loops(node: &mut Node, input: usize, grid: &Layout) -> Option<()> {
    let mut axis = 0;
    while let Some((size, stride)) = { node.inputs[input].layout.axes().nth(axis) } {
        let room = if stride == 0 {
            size
        } else {
            let (along, step) = step_along(grid, stride)?;
            grid.shape[along].div_ceil(step.unsigned_abs())
        };
        if size <= room {
            axis += 1;
            continue;
        }
        let mut sizes = node.loop_shape();
        if room == 1 || !size.is_multiple_of(room) || sizes.len() == MOST_LOOPS {
            return None;
        }
        sizes.splice(axis..=axis, [size / room, room]);
        for View { layout, .. } in &mut node.inputs {
            layout.strides.insert(axis, layout.strides[axis] * room as isize);
            layout.shape = sizes[..].into();
        }
        tidy::set_loops(node, &sizes, node.shape.len() + usize::from(axis < node.shape.len()));
    }
    Some(())
}

//! Computes what does not depend on an input, and writes single numbers into the expressions that read them.

use super::tidy;
use crate::Result;
use crate::graph::eval::Evaluator;
use crate::graph::{Graph, Instr, Op};

pub fn run(graph: &mut Graph, evaluate: Evaluator) -> Result<()> {
    for (id, result) in graph.result_indices().into_iter().enumerate() {
        // A run has to write its results, even constant ones.
        if result.is_none() {
            graph.fold(id, evaluate)?;
        }
        let (earlier, rest) = graph.nodes.split_at_mut(id);
        let node = &mut rest[0];
        let Op::Map(map) = &mut node.op else { continue };
        let mut changed = false;
        for (instr, _) in &mut map.expr.code {
            if let Instr::Load(input) = *instr
                && let view = &node.inputs[input]
                && let Some(tensor) = earlier[view.node].constant().filter(|_| view.layout.distinct_len() == 1)
            {
                *instr = Instr::Const(tensor.get(view.layout.offset as usize));
                changed = true;
            }
        }
        if changed {
            tidy::drop_unused(node);
        }
    }
    Ok(())
}

//! Computes what does not depend on an input, and writes single numbers into the expressions that read them. A map that
//! is then the same along an axis computes one element there, so a mask of padding does not grow with the queries.

use super::tidy;
use crate::Result;
use crate::graph::eval::Evaluator;
use crate::graph::walk::Walk;
use crate::graph::{DType, Expr, Graph, Instr, Layout, Map, NodeId, Op, Scalar, View};

pub fn run(graph: &mut Graph, evaluate: Evaluator) -> Result<()> {
    let first_added = graph.nodes.len();
    for (id, result) in graph.result_indices().into_iter().enumerate() {
        // A run has to write its results, even constant ones.
        if result.is_none() {
            graph.fold(id, evaluate)?;
        }
        if simplify_loads(graph, id, first_added) {
            tidy::drop_unused(&mut graph[id]);
            shrink(graph, id);
        }
    }
    Ok(())
}

/// The one number that a view of a constant has everywhere.
fn only_number(graph: &Graph, view: &View) -> Option<Scalar> {
    let tensor = graph[view.node].constant().filter(|_| !view.layout.is_empty())?;
    let bytes = tensor.unaligned_bytes();
    let is_uniform =
        view.layout.distinct_len() == 1 || tensor.dtype() == DType::Bool && bytes[1..] == bytes[..bytes.len() - 1];
    is_uniform.then(|| tensor.get(view.layout.offset as usize))
}

/// The same elements in the node that `shrink` added, if the view's node was shrunk.
fn shrunk_view(graph: &Graph, view: &View, first_added: NodeId) -> Option<View> {
    let source = &graph[view.node];
    let shrunk = source.copied_view().filter(|shrunk| shrunk.node >= first_added && !view.layout.is_empty())?;
    Some(Walk::of(&view.layout, &Layout::dense(&source.shape))?.through(shrunk))
}

/// Tells whether the node has changed.
fn simplify_loads(graph: &mut Graph, id: NodeId, first_added: NodeId) -> bool {
    let mut has_changed = false;
    for input in 0..graph[id].inputs.len() {
        let node = &graph[id];
        if !matches!(&node.op, Op::Map(map) if !map.expr.gathers(input)) {
            continue;
        }
        if let Some(number) = only_number(graph, &node.inputs[input])
            && let Op::Map(map) = &mut graph[id].op
        {
            for (instr, _) in map.expr.code.iter_mut().filter(|(instr, _)| *instr == Instr::Load(input)) {
                *instr = Instr::Const(number);
            }
            has_changed = true;
        } else if let Some(view) = shrunk_view(graph, &graph[id].inputs[input], first_added) {
            graph[id].inputs[input] = view;
            has_changed = true;
        }
    }
    has_changed
}

/// Makes a map a broadcast of a new and smaller one, if its inputs are all the same along some axis.
fn shrink(graph: &mut Graph, id: NodeId) {
    let node = &graph[id];
    let varies = |axis: usize| node.inputs.iter().any(|view| view.layout.strides[axis] != 0);
    let shrinks = (0..node.shape.len()).any(|axis| node.shape[axis] > 1 && !varies(axis));
    let is_computation = matches!(node.op, Op::Map(Map { reduction: None, .. })) && node.copied_view().is_none();
    if !shrinks || !is_computation || node.inputs.is_empty() || node.is_empty() {
        return;
    }
    let mut small = node.clone();
    for axis in (0..node.shape.len()).filter(|&axis| !varies(axis)) {
        small.shape[axis] = 1;
    }
    for view in &mut small.inputs {
        view.layout.shape = small.shape[..].into();
    }
    let broadcast = View { node: graph.nodes.len(), layout: Layout::dense(&small.shape).repeated_to(&node.shape) };
    let expr = Expr { code: vec![(Instr::Load(0), node.dtype.widened())] };
    graph.nodes.push(small);
    graph[id].op = Op::Map(Map { expr, reduction: None });
    graph[id].inputs = vec![broadcast];
}

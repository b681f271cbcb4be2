//! Two parts of one tensor that are joined with a change of sign, as in the `rotate_half` of a rotary embedding. That is
//! one view times two signs, which whatever reads it can compute on the spot.

use super::add_constant;
use super::terms::{self, Operation, Patterns, Term};
use crate::Result;
use crate::graph::{BinaryOp, DType, Graph, Instr, Layout, NodeId, Op, Tensor, UnaryOp, View, limits};

pub struct HalvesMatch {
    /// Both halves, along an axis of its own before the joined one.
    both: View,
    axis: usize,
    signs: [f32; 2],
}

fn signed_view(patterns: &Patterns, part: &View) -> (View, f32) {
    let part = View { node: part.node, layout: terms::without_idle_strides(part.layout.clone()) };
    match patterns.open(&Term::View(part.clone())) {
        Some(Operation::Unary(UnaryOp::Neg, Term::View(view))) => (view, -1.0),
        _ => (part, 1.0),
    }
}

pub fn find(patterns: &Patterns, id: NodeId) -> Option<HalvesMatch> {
    let node = &patterns.graph[id];
    let (&Op::Concat { axis }, [first, second]) = (&node.op, &node.inputs[..]) else { return None };
    let (mut both, first_sign) = signed_view(patterns, first);
    let (second, second_sign) = signed_view(patterns, second);
    let distance = second.layout.offset - both.layout.offset;
    let are_halves = both.node == second.node && both.layout.shifted(distance) == second.layout;
    let is_float = patterns.graph[both.node].dtype == DType::F32;
    both.layout.shape.insert(axis, 2);
    both.layout.strides.insert(axis, distance);
    (are_halves && is_float && first_sign != second_sign && both.layout.rank() <= limits::RANK).then_some(HalvesMatch {
        both,
        axis,
        signs: [first_sign, second_sign],
    })
}

impl HalvesMatch {
    pub fn replace(self, graph: &mut Graph, id: NodeId) -> Result<()> {
        let shape = self.both.layout.shape.clone();
        let strides = (0..shape.len()).map(|axis| isize::from(axis == self.axis)).collect();
        let signs = add_constant(graph, id, Tensor::from_slice(&[2], &self.signs)?).node;
        let node = &mut graph[id];
        node.op = terms::map(&[Instr::Load(0), Instr::Load(1), Instr::Binary(BinaryOp::Mul, 0, 1)]);
        node.shape = shape.to_vec();
        node.inputs = vec![self.both, View { node: signs, layout: Layout { shape, strides, offset: 0 } }];
        Ok(())
    }
}

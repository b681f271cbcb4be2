//! Attention over a padded cache: finds the slack that clears the padding.

use crate::graph::{BinaryOp, DType, Graph, Instr, Map, Op, View};
use crate::optimize::recognize::terms::{self, Operation, Patterns, Term};

/// The slack, if the condition is the one of `Value::cleared` along the axis that is `from_last` before the last.
pub fn slack_of(graph: &Graph, condition: &Term, from_last: usize) -> Option<View> {
    let View { node, layout } = condition.view()?;
    let node = &graph[*node];
    let Op::Map(Map { expr, reduction: None }) = &node.op else { return None };
    let [(Instr::Load(0), DType::I64), (Instr::Load(1), _), (Instr::Binary(BinaryOp::Less, 0, 1), _)] = expr.code[..]
    else {
        return None;
    };
    let [slack, table] = &node.inputs[..] else { return None };
    let padded = layout.rank().checked_sub(from_last + 1)?;
    let size = layout.shape[padded];
    let runs_along = |(axis, &stride): (usize, &isize)| stride == isize::from(axis == padded);
    let places_left = graph[table.node].constant()?.elements::<i64>();
    let is_clearing = layout.strides.iter().enumerate().all(runs_along)
        && node.len() == size
        && slack.layout.distinct_len() == 1
        && graph.is_whole(table)
        && places_left.iter().copied().eq((1..=size as i64).rev());
    is_clearing.then(|| View { node: slack.node, layout: terms::whole(0, &[]).layout.shifted(slack.layout.offset) })
}

/// What an operand was before its padding became zeros, and the slack.
pub fn uncleared(patterns: &Patterns<'_>, operand: &View, from_last: usize) -> Option<(View, View)> {
    let Operation::Select(condition, Term::View(kept), Term::Number(0.0)) =
        patterns.open(&Term::View(operand.clone()))?
    else {
        return None;
    };
    Some((kept, slack_of(patterns.graph, &condition, from_last)?))
}

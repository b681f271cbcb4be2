//! Puts the attention primitive, with one mask, in the place of what was found.

use super::{AttentionMatch, ScoreOp, has_dense_rows};
use crate::Result;
use crate::graph::eval::Evaluator;
use crate::graph::{Attention, BinaryOp, DType, Expr, Graph, Instr, Layout, Map, NodeId, Op, Scalar, View};
use crate::optimize::recognize::terms::{self, Term};
use crate::optimize::recognize::{add_node, usable};
use crate::optimize::tidy;

impl AttentionMatch {
    pub fn replace(mut self, graph: &mut Graph, id: NodeId, evaluate: Evaluator) -> Result<()> {
        let mask = self.mask(graph, id, evaluate)?;
        let op = Op::Attention(Attention {
            scale: self.total_scale(),
            is_padded: self.slack.is_some(),
            zeroes_empty_rows: self.zeroes_empty_rows,
        });
        if let Some(mut factors) = self.query_factors.take() {
            let queries = self.operands[0].clone();
            factors.layout.shape = queries.layout.shape.clone();
            let product = terms::map(&[Instr::Load(0), Instr::Load(1), Instr::Binary(BinaryOp::Mul, 0, 1)]);
            self.operands[0] = add_node(graph, id, product, vec![queries, factors], self.operands[0].shape());
        }
        let [batch, heads] = batch_and_heads(&self.operands[0].layout);
        let mut inputs = Vec::new();
        for (index, view) in self.operands.into_iter().chain(mask).enumerate() {
            let shape = [&[batch, heads], &view.shape()[view.shape().len() - 2..]].concat();
            let fits = view.layout.reshaped(&shape).is_some_and(|layout| index == 3 || has_dense_rows(&layout));
            let View { node, layout } = usable(graph, id, view, fits);
            let mut layout = layout.reshaped(&shape).ok_or_else(|| error!(Internal, "a copy is not contiguous"))?;
            if shape[3] == 1 {
                layout.strides[3] = 1;
            }
            graph.fold(node, evaluate)?;
            inputs.push(View { node, layout });
        }
        let unrepeated =
            |times: usize| Some([unrepeated(graph, &inputs[1], times)?, unrepeated(graph, &inputs[2], times)?]);
        if let Some(shared) = (2..=heads).rev().filter(|&times| heads.is_multiple_of(times)).find_map(unrepeated) {
            inputs[1..3].clone_from_slice(&shared);
        }
        inputs.extend(self.slack);
        let stored = [batch, inputs[0].shape()[2], heads, inputs[2].shape()[3]];
        let View { node, layout } = add_node(graph, id, op, inputs, &stored);
        let layout = layout.permuted(if self.is_transposed { &[0, 2, 3, 1] } else { &[0, 2, 1, 3] });
        let root = &mut graph[id];
        root.op = Op::Map(load(DType::F32));
        root.shape = layout.shape.to_vec();
        root.inputs = vec![View { node, layout }];
        Ok(())
    }

    /// What the steps make of scores that are all zero: the one mask that stands for them all.
    fn mask(&self, graph: &mut Graph, id: NodeId, evaluate: Evaluator) -> Result<Option<View>> {
        let Some(first) = self.steps.iter().position(|step| !matches!(step, ScoreOp::Scale(_))) else {
            return Ok(None);
        };
        let mut expr = Expr::default();
        let mut inputs = Vec::new();
        let mut push_term = |expr: &mut Expr, term: &Term, dtype: DType| {
            let view = match term.clone() {
                Term::Number(number) => return Ok(expr.push(Instr::Const(Scalar::Float(number).cast(dtype)), dtype)),
                Term::View(view) => view,
                Term::Nested { outer, inner } => {
                    let node = usable(graph, id, inner, false).node;
                    graph[node].op = Op::Map(load(dtype));
                    graph[node].dtype = dtype;
                    graph.fold(node, evaluate)?;
                    View { node, layout: outer }
                }
            };
            inputs.push(view);
            Ok::<_, crate::Error>(expr.push(Instr::Load(inputs.len() - 1), dtype))
        };
        let mut mask = push_term(&mut expr, &Term::Number(0.0), DType::F32)?;
        for step in &self.steps[first..] {
            let mut number = |number: f64| push_term(&mut expr, &Term::Number(number), DType::F32);
            let instr = match *step {
                ScoreOp::Scale(factor) => Instr::Binary(BinaryOp::Mul, mask, number(factor)?),
                ScoreOp::Add(ref term) => Instr::Binary(BinaryOp::Add, mask, push_term(&mut expr, term, DType::F32)?),
                ScoreOp::Mask { ref condition, keeps, fill } => {
                    let fill = number(fill)?;
                    let condition = push_term(&mut expr, condition, DType::Bool)?;
                    if keeps { Instr::Select(condition, mask, fill) } else { Instr::Select(condition, fill, mask) }
                }
            };
            mask = expr.push(instr, DType::F32);
        }
        // Along an axis where nothing varies, one element serves.
        let [queries, keys, _] = &self.operands;
        let rank = graph[id].shape.len();
        let full = [&queries.shape()[..rank - 1], &keys.shape()[rank - 2..rank - 1]].concat();
        let varies = |axis: usize| inputs.iter().any(|view| view.layout.strides[axis] != 0);
        let shape: Vec<usize> = (0..full.len()).map(|axis| if varies(axis) { full[axis] } else { 1 }).collect();
        for view in inputs.iter_mut() {
            view.layout.shape = shape[..].into();
        }
        let whole = add_node(graph, id, Op::Map(Map { expr, reduction: None }), inputs, &shape);
        tidy::drop_unused(&mut graph[whole.node]);
        // Kernels read a mask along the keys, and a table of relative positions has its heads innermost.
        let lies_along_keys = |view: &&View| matches!(view.layout.strides[rank - 1], 0 | 1);
        let mut mask = graph[whole.node].copied_view().filter(lies_along_keys).cloned().unwrap_or(whole);
        graph.fold(mask.node, evaluate)?;
        mask.layout.shape = full.into();
        Ok(Some(mask))
    }
}

fn load(dtype: DType) -> Map {
    Map { expr: Expr { code: vec![(Instr::Load(0), dtype)] }, reduction: None }
}

/// The primitive stores heads within positions, which undoes a split into heads for free. So the last batch axis
/// counts as the heads, unless it is the only one and the queries do not interleave it.
fn batch_and_heads(queries: &Layout) -> [usize; 2] {
    match (&queries.shape[..], &queries.strides[..]) {
        (&[batch, _, _], &[outer, inner, _]) if outer > inner => [batch, 1],
        (&[ref batch @ .., heads, _, _], _) => [batch.iter().product(), heads],
        _ => [1, 1],
    }
}

/// Keys or values `[batch, heads, ..]` as they were before each head was copied `times` times.
fn unrepeated(graph: &Graph, operand: &View, times: usize) -> Option<View> {
    let source = graph[operand.node].copied_view().filter(|source| graph[source.node].dtype == DType::F32)?;
    let &[batch, heads, keys, features] = operand.shape() else { return None };
    let runs = operand.layout.reshaped(&[batch, heads / times, times, keys, features])?;
    let Term::View(View { node, mut layout }) = terms::through(&runs, source) else { return None };
    layout.shape.remove(2);
    (layout.strides.remove(2) == 0 && has_dense_rows(&layout)).then_some(View { node, layout })
}

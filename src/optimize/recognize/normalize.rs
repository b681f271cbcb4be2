//! LayerNorm and RMSNorm over the axes that lie innermost, and the scale and shift that follow them.

use super::terms::{self, Operation, Patterns, Term};
use super::{add_constant, usable};
use crate::Result;
use crate::graph::{BinaryOp, DType, Graph, Instr, Layout, Map, NodeId, Op, ReduceOp, Tensor, UnaryOp, View};

pub struct NormalizeMatch {
    input: View,
    row_len: usize,
    epsilon: f32,
    center: bool,
}

/// Matches `y / sqrt(mean(y^2) + epsilon)`, where `y` may be `x - mean(x)`.
pub fn find(patterns: &Patterns<'_>, id: NodeId) -> Option<NormalizeMatch> {
    let Op::Map(map) = &patterns.graph[id].op else { return None };
    let Some((Instr::Binary(BinaryOp::Mul | BinaryOp::Div, ..), _)) = map.expr.code.last() else { return None };
    // Opening a node is slow, and few products have a root for a factor.
    let may_be_root = |view: &View| {
        let Op::Map(map) = &patterns.graph[view.node].op else { return false };
        let last = map.expr.code[map.expr.code.len() - 1].0;
        matches!(last, Instr::Unary(UnaryOp::Sqrt, _) | Instr::Binary(BinaryOp::Pow | BinaryOp::Div, ..))
    };
    if !patterns.graph[id].inputs.iter().any(may_be_root) {
        return None;
    }
    let (numerator, radicand) = match patterns.open(&patterns.root(id))? {
        Operation::Binary(BinaryOp::Div, numerator, root) => (numerator, under_root(patterns, &root)?),
        Operation::Binary(BinaryOp::Mul, a, b) => match under_inverse_root(patterns, &b) {
            Some(radicand) => (a, radicand),
            None => (b, under_inverse_root(patterns, &a)?),
        },
        _ => return None,
    };
    let (variance, epsilon) = match patterns.open(&radicand) {
        Some(Operation::Binary(BinaryOp::Add, variance, Term::Number(epsilon)))
        | Some(Operation::Binary(BinaryOp::Add, Term::Number(epsilon), variance)) => (variance, epsilon as f32),
        _ => (radicand, 0.0),
    };
    let (squares, row_len) = row_mean(patterns, &variance)?;
    let squared = match patterns.open(&squares)? {
        Operation::Binary(BinaryOp::Pow, base, Term::Number(2.0)) => base,
        Operation::Binary(BinaryOp::Mul, a, b) if a == b => a,
        _ => return None,
    };
    let centered = |term: &Term| {
        let Operation::Binary(BinaryOp::Sub, x, mean) = patterns.open(term)? else { return None };
        (row_mean(patterns, &mean)? == (x.clone(), row_len)).then_some(x)
    };
    // Some exporters centre twice, once for the variance and once for the result.
    let (input, center) = match centered(&numerator) {
        Some(x) if centered(&squared).as_ref() == Some(&x) => (x, true),
        _ if numerator == squared => (numerator, false),
        _ => return None,
    };
    Some(NormalizeMatch { input: input.view()?.clone(), row_len, epsilon, center })
}

fn under_root(patterns: &Patterns<'_>, term: &Term) -> Option<Term> {
    match patterns.open(term)? {
        Operation::Unary(UnaryOp::Sqrt, x) | Operation::Binary(BinaryOp::Pow, x, Term::Number(0.5)) => Some(x),
        _ => None,
    }
}

fn under_inverse_root(patterns: &Patterns<'_>, term: &Term) -> Option<Term> {
    match patterns.open(term)? {
        Operation::Binary(BinaryOp::Div, Term::Number(1.0), root) => under_root(patterns, &root),
        Operation::Binary(BinaryOp::Pow, x, Term::Number(-0.5)) => Some(x),
        _ => None,
    }
}

/// If the term is a mean over the innermost loops: what it averages, and how many elements.
fn row_mean(patterns: &Patterns<'_>, term: &Term) -> Option<(Term, usize)> {
    let View { node, layout } = term.view()?;
    let node = &patterns.graph[*node];
    let Op::Map(Map { expr, reduction: Some(reduction) }) = &node.op else { return None };
    let (ReduceOp::Mean, [(Instr::Load(input), DType::F32)]) = (reduction.op, &expr.code[..]) else { return None };
    let row_len: usize = reduction.shape.iter().product();
    // The loops as they run through the reduction's own.
    let mut loops = layout.clone();
    let mut within_row = 1;
    loops.offset *= row_len as isize;
    for (stride, &size) in loops.strides.iter_mut().zip(&layout.shape).rev() {
        if within_row >= row_len {
            *stride *= row_len as isize;
        } else if *stride == 0 {
            *stride = within_row as isize;
            within_row *= size;
        } else {
            return None;
        }
    }
    (within_row == row_len).then(|| (terms::through(&loops, &node.inputs[*input]), row_len))
}

impl NormalizeMatch {
    pub fn replace(self, graph: &mut Graph, id: NodeId) -> Result<()> {
        let shape = [graph[id].len() / self.row_len, self.row_len];
        let is_dense = self.input.layout.is_dense();
        let View { node, layout } = usable(graph, id, self.input, is_dense);
        let mut inputs = vec![View { node, layout: Layout { offset: layout.offset, ..Layout::dense(&shape) } }];
        for neutral in [1.0, 0.0] {
            inputs.push(add_constant(
                graph,
                id,
                Tensor::from_slice::<f32>(&[self.row_len], &vec![neutral; self.row_len])?,
            ));
        }
        let node = &mut graph[id];
        node.op = Op::Normalize { epsilon: self.epsilon, center: self.center };
        node.inputs = inputs;
        node.shape = shape.to_vec();
        Ok(())
    }
}

/// A normalisation whose only reader multiplies or adds a constant row.
pub struct Affine {
    normalization: NodeId,
    is_product: bool,
    /// Each with an element for each column.
    operand: Vec<f32>,
    scale: Vec<f32>,
    bias: Vec<f32>,
}

/// The term's value in each column, if it is a constant that is the same for every row.
fn constant_row(graph: &Graph, term: &Term, columns: usize) -> Option<Vec<f32>> {
    let Some(View { node, layout }) = term.view() else { return Some(vec![term.number()? as f32; columns]) };
    let matrix =
        layout.reshaped(&[layout.len() / columns, columns]).filter(|m| m.shape[0] == 1 || m.strides[0] == 0)?;
    Some(graph[*node].constant()?.floats(matrix.offset as usize, matrix.strides[1], columns))
}

pub fn find_affine(patterns: &Patterns<'_>, id: NodeId) -> Option<Affine> {
    let graph = patterns.graph;
    let source = graph[id].inputs.iter().find(|view| matches!(graph[view.node].op, Op::Normalize { .. }))?;
    let Operation::Binary(op @ (BinaryOp::Mul | BinaryOp::Add), a, b) = patterns.open(&patterns.root(id))? else {
        return None;
    };
    let (normalized, operand) = if a.view().is_some_and(|view| view.node == source.node) { (a, b) } else { (b, a) };
    if patterns.reader_count(&normalized) != 1 || !graph.is_whole(source) {
        return None;
    }
    let node = &graph[source.node];
    let row = |term: &Term| constant_row(graph, term, node.shape[1]);
    let scale = row(&Term::View(node.inputs[1].clone()))?;
    let bias = row(&Term::View(node.inputs[2].clone()))?;
    // An infinite factor would turn a bias of zero into NaN.
    let operand = row(&operand).filter(|row| row.iter().all(|x| x.is_finite()))?;
    Some(Affine { normalization: source.node, is_product: op == BinaryOp::Mul, operand, scale, bias })
}

impl Affine {
    pub fn replace(mut self, graph: &mut Graph, id: NodeId) -> Result<()> {
        let mut node = graph[self.normalization].clone();
        for ((scale, bias), operand) in self.scale.iter_mut().zip(&mut self.bias).zip(self.operand) {
            if self.is_product {
                *scale *= operand;
                *bias *= operand;
            } else {
                *bias += operand;
            }
        }
        node.inputs[1] = add_constant(graph, id, Tensor::from_slice(&node.shape[1..], &self.scale)?);
        node.inputs[2] = add_constant(graph, id, Tensor::from_slice(&node.shape[1..], &self.bias)?);
        node.layers.clone_from(&graph[id].layers);
        graph[id] = node;
        Ok(())
    }
}

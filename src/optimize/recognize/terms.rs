//! Reads the graph as a formula. Every operand is given over the loops of the node that a rule started from, so the
//! reshapes and transpositions in between do not show, and two operands are the same exactly when they are equal.

use crate::graph::walk::Walk;
use crate::graph::{Activation, BinaryOp, DType, Expr, Graph, Instr, Layout, Map, NodeId, Op, UnaryOp, View, coalesce};

#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    Number(f64),
    View(View),
    /// What `outer` picks from a dense copy of `inner`, where no single view can say that.
    Nested {
        outer: Layout,
        inner: View,
    },
}

impl Term {
    pub fn number(&self) -> Option<f64> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }

    pub fn view(&self) -> Option<&View> {
        if let Self::View(view) = self { Some(view) } else { None }
    }
}

/// What a map of one instruction computes.
#[allow(clippy::large_enum_variant, reason = "it is matched at once, and a box would cost each plan an allocation")]
pub enum Operation {
    Copy(Term),
    /// Between float32 and boolean.
    Cast(Term),
    RoundToF16(Term),
    Unary(UnaryOp, Term),
    Activate(Activation, Term),
    Binary(BinaryOp, Term, Term),
    Select(Term, Term, Term),
}

impl Operation {
    /// The operand and the factor, if this only multiplies by a number.
    pub fn scaling(&self) -> Option<(&Term, f64)> {
        match self {
            Self::Copy(x) => Some((x, 1.0)),
            Self::Binary(BinaryOp::Mul, x, Term::Number(factor))
            | Self::Binary(BinaryOp::Mul, Term::Number(factor), x) => Some((x, *factor)),
            Self::Binary(BinaryOp::Div, x, Term::Number(divisor)) => Some((x, divisor.recip())),
            _ => None,
        }
    }
}

pub struct Patterns<'a> {
    pub graph: &'a Graph,
    pub readers: &'a [usize],
}

impl Patterns<'_> {
    /// All of a node, over its own loops.
    pub fn root(&self, id: NodeId) -> Term {
        Term::View(whole(id, &self.graph[id].shape))
    }

    /// How many nodes read the term's node.
    pub fn reader_count(&self, term: &Term) -> usize {
        term.view().map_or(usize::MAX, |view| self.readers[view.node])
    }

    /// The operation on float32 numbers or booleans that gives the term.
    pub fn open(&self, term: &Term) -> Option<Operation> {
        let view = term.view()?;
        let node = &self.graph[view.node];
        let Op::Map(Map { expr, reduction: None }) = &node.op else { return None };
        if node.dtype != expr.dtype() || expr.code.iter().any(|(_, dtype)| !matches!(dtype, DType::F32 | DType::Bool)) {
            return None;
        }
        let operand = |register: usize| match expr.code[register].0 {
            Instr::Const(value) => Some(Term::Number(value.as_f64())),
            Instr::Load(input) => Some(through(&view.layout, &node.inputs[input])),
            _ => None,
        };
        Some(match expr.code[expr.code.len() - 1].0 {
            Instr::Load(_) => Operation::Copy(operand(expr.code.len() - 1)?),
            Instr::Cast(x) => Operation::Cast(operand(x)?),
            Instr::RoundToF16(x) => Operation::RoundToF16(operand(x)?),
            Instr::Unary(op, x) => Operation::Unary(op, operand(x)?),
            Instr::Activate(activation, x) => Operation::Activate(activation, operand(x)?),
            Instr::Binary(op, left, right) => Operation::Binary(op, operand(left)?, operand(right)?),
            Instr::Select(condition, a, b) => Operation::Select(operand(condition)?, operand(a)?, operand(b)?),
            _ => return None,
        })
    }
}

/// What `outer` picks from the elements of `inner`, counted in row-major order.
pub fn through(outer: &Layout, inner: &View) -> Term {
    let outer = without_idle_strides(outer.clone());
    if inner.layout.is_dense() {
        return Term::View(View {
            node: inner.node,
            layout: Layout { offset: outer.offset + inner.layout.offset, ..outer },
        });
    }
    let mut layouts = [Layout::dense(inner.shape()), inner.layout.clone()];
    coalesce(&mut layouts, 0);
    let [grid, layout] = layouts;
    match Walk::of(&outer, &grid) {
        Some(walk) => Term::View(walk.through(&View { node: inner.node, layout })),
        None => Term::Nested { outer, inner: inner.clone() },
    }
}

pub fn whole(node: NodeId, shape: &[usize]) -> View {
    View { node, layout: without_idle_strides(Layout::dense(shape)) }
}

/// The stride of an axis of size 1 means nothing, so it must not make two views differ.
pub fn without_idle_strides(mut layout: Layout) -> Layout {
    for (stride, _) in layout.strides.iter_mut().zip(&layout.shape).filter(|&(_, &size)| size == 1) {
        *stride = 0;
    }
    layout
}

/// A map whose instructions all give float32.
pub fn map(code: &[Instr]) -> Op {
    Op::Map(Map { expr: Expr { code: code.iter().map(|&instr| (instr, DType::F32)).collect() }, reduction: None })
}

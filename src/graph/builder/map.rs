//! Adds [`Map`] nodes, and chooses the memory order of their results.

use smallvec::SmallVec;

use super::Value;
use super::views::{broadcast_shapes, inverse};
use crate::Result;
use crate::graph::{Axes, DType, Expr, Instr, Layout, Map, Op, ReduceOp, Reduction, Reg, Scalar, View};

/// The memory order of the largest operand. Among equals, one that has left row-major order did so for a reason.
pub(super) fn leading_order(operands: &[Value]) -> Vec<usize> {
    let longest = operands.iter().map(|operand| operand.layout().distinct_len()).max();
    let ranked = operands.iter().filter(|operand| Some(operand.layout().distinct_len()) == longest).map(|operand| {
        let order = operand.layout().memory_order();
        ((!operand.is_constant(), !order.is_sorted()), order)
    });
    ranked.rev().max_by_key(|(rank, _)| *rank).map(|(_, order)| order).unwrap_or_default()
}

/// A loop nest over operands of one shape.
pub(super) struct LoopNest {
    operands: SmallVec<[Value; 3]>,
    /// The operands' axes, from the outermost loop to the innermost.
    order: Vec<usize>,
    /// With the number of innermost loops that it reduces.
    reduction: Option<(ReduceOp, usize)>,
    inputs: Vec<View>,
    pub expr: Expr,
}

impl LoopNest {
    /// Broadcasts the operands against each other.
    pub fn new(operands: &[&Value]) -> Result<Self> {
        let mut shape = Axes::from_slice(operands[0].shape());
        for operand in &operands[1..] {
            if operand.rank() > 0 && operand.shape() != &shape[..] {
                shape = broadcast_shapes(&shape, operand.shape())?.into();
            }
        }
        let mut broadcast = SmallVec::new();
        for operand in operands {
            broadcast.push(operand.broadcast_to(&shape)?);
        }
        let order = leading_order(&broadcast);
        let inputs = Vec::with_capacity(operands.len());
        Ok(Self { operands: broadcast, order, reduction: None, inputs, expr: Expr::default() })
    }

    /// With the copies that normalisations have made in the place of their sources.
    fn of_latest_copies(operands: &[&Value]) -> Result<Self> {
        let latest = |&operand: &&Value| {
            let copy = operand.builder.0.borrow().transposed.get(&operand.view).cloned();
            copy.map(|view| Value::new(&operand.builder, view, operand.dtype))
        };
        let copies: SmallVec<[Option<Value>; 3]> = operands.iter().map(latest).collect();
        let operands = copies.iter().zip(operands).map(|(copy, &operand)| copy.as_ref().unwrap_or(operand));
        Self::new(&operands.collect::<SmallVec<[&Value; 3]>>())
    }

    pub fn ordered(self, order: Vec<usize>) -> Self {
        Self { order, ..self }
    }

    /// Reduces over distinct axes that are not empty; the result keeps them with size 1.
    pub fn reducing(mut self, op: ReduceOp, axes: &[usize]) -> Self {
        let (mut reduced, kept): (Vec<_>, Vec<_>) = self.order.iter().partition(|axis| axes.contains(axis));
        if matches!(op, ReduceOp::ArgMax | ReduceOp::ArgMin) {
            reduced.sort_unstable();
        }
        self.order = [kept, reduced].concat();
        Self { reduction: Some((op, axes.len())), ..self }
    }

    /// Makes an operand an input of the node.
    pub fn input(&mut self, operand: usize) -> usize {
        let View { node, layout } = &self.operands[operand].view;
        self.inputs.push(View { node: *node, layout: layout.permuted(&self.order) });
        self.inputs.len() - 1
    }

    pub fn load(&mut self, operand: usize) -> Reg {
        let value = &self.operands[operand];
        let dtype = value.dtype();
        let instr = uniform_constant(value).map_or_else(|| Instr::Load(self.input(operand)), Instr::Const);
        self.expr.push(instr, dtype)
    }

    /// Adds the node. Along axes where every operand is broadcast it computes one element, and is broadcast itself.
    pub fn finish(mut self, dtype: DType) -> Result<Value> {
        let kept = self.order.len() - self.reduction.map_or(0, |(_, axes)| axes);
        let mut full_shape = self.operands[0].layout().permuted(&self.order).shape;
        let reduction = self.reduction.map(|(op, _)| Reduction { op, shape: full_shape[kept..].to_vec() });
        full_shape[kept..].fill(1);
        let builder = self.operands[0].builder();
        let mut shape = full_shape.clone();
        for axis in (0..kept).filter(|&axis| full_shape[axis] > 1) {
            if self.inputs.iter().all(|input| input.layout.strides[axis] == 0) {
                shape[axis] = 1;
                for input in &mut self.inputs {
                    input.layout.shape[axis] = 1;
                }
            }
        }
        let result = if shape.contains(&0) {
            builder.full(dtype, &shape, 0)?
        } else {
            builder.push(Op::Map(Map { expr: self.expr, reduction }), self.inputs, dtype.widened(), &shape[..kept])?
        };
        if result.is_empty() {
            return result.broadcast_to(&full_shape)?.permute(&inverse(&self.order));
        }
        let stored = Layout::dense(&shape);
        let mut layout = stored.clone();
        for (position, &axis) in self.order.iter().enumerate() {
            layout.shape[axis] = full_shape[position];
            layout.strides[axis] = if shape[position] == 1 { 0 } else { stored.strides[position] };
        }
        Ok(Value::new(builder, View { node: result.view.node, layout }, dtype))
    }
}

/// The one number that a stored constant is everywhere.
fn uniform_constant(value: &Value) -> Option<Scalar> {
    let state = value.builder.0.borrow();
    let tensor = state.graph[value.view.node].constant()?;
    (value.layout().distinct_len() == 1 && !value.is_empty()).then(|| tensor.get(value.layout().offset as usize))
}

impl Value {
    /// One instruction on the registers that hold the operands.
    pub(super) fn map<const N: usize>(
        operands: [&Value; N],
        dtype: DType,
        instr: impl FnOnce([Reg; N]) -> Instr,
    ) -> Result<Value> {
        let mut nest = LoopNest::of_latest_copies(&operands)?;
        let registers = std::array::from_fn(|operand| nest.load(operand));
        nest.expr.push(instr(registers), dtype);
        nest.finish(dtype)
    }

    /// A row-major copy in a new node of type `stored`.
    pub(super) fn store(&self, stored: DType) -> Result<Value> {
        let mut expr = Expr::default();
        let inputs = if self.is_empty() { Vec::new() } else { vec![self.view.clone()] };
        expr.push(if self.is_empty() { Instr::Const(Scalar::Int(0).cast(stored)) } else { Instr::Load(0) }, stored);
        let copy = self.builder.push(Op::Map(Map { expr, reduction: None }), inputs, stored, self.shape())?;
        Ok(copy.labelled(self.dtype))
    }

    /// The value in a buffer of the type that it is computed in.
    pub(super) fn widened(&self) -> Result<Value> {
        if self.stored_dtype() == self.dtype.widened() {
            return Ok(self.clone());
        }
        let mut nest = LoopNest::new(&[self])?;
        nest.load(0);
        nest.finish(self.dtype)
    }

    /// The value as primitives want it: widened, and row-major without gaps.
    pub(super) fn dense(&self) -> Result<Value> {
        let fits = self.layout().is_dense() && self.stored_dtype() == self.dtype.widened();
        if fits || self.is_empty() { Ok(self.clone()) } else { self.store(self.dtype.widened()) }
    }
}

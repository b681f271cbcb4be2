//! Builds a [`Graph`] from NumPy-like operations on [`Value`]s: what both importers lower their operators to.
//!
//! A result keeps the memory order of its operands. Convolutions write channels last, so that order spreads through a
//! network by itself, and a copy appears only where a primitive cannot read a view as it is.

mod carrying;
mod convolution;
mod detection;
mod einsum;
mod elementwise;
mod indexing;
mod layers;
mod linear;
mod map;
mod normalize;
mod padding;
mod pooling;
mod quantized;
mod random;
mod recurrent;
mod reduce;
mod sampling;
mod value;
mod views;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

pub use indexing::PadMode;
pub use layers::Deformation;
pub use recurrent::Recurrent;
pub use sampling::Taps;
pub use value::{Operand, Value};
pub use views::broadcast_shapes;

use super::{
    Axes, Check, DType, Graph, Input, Layout, Node, NodeId, Op, Output, Port, ReduceOp, Scalar, Tensor, View, eval,
    limits,
};
use crate::Result;

/// A graph under construction. Clones, and the values made from it, all add to the same graph.
#[derive(Clone, Default)]
pub struct Builder(Rc<RefCell<State>>);

#[derive(Default)]
struct State {
    graph: Graph,
    /// For each node, whether no input reaches it.
    is_constant: Vec<bool>,
    layer: Option<Arc<str>>,
    /// The nodes of single numbers, by their type, whether they were given as floats, and their bits.
    numbers: HashMap<(DType, bool, u64), NodeId>,
    /// For each view that a normalisation has had to transpose: the copy. Later sums read that, so that the residuals
    /// of a transformer are transposed once and not in each layer.
    transposed: HashMap<View, View>,
    /// For each view that is another one with zeros around it: that view, and the widths.
    zero_pads: HashMap<View, (View, Vec<(i64, i64)>)>,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    /// With room for so many nodes, which spares a large graph from being moved as it grows.
    pub fn with_capacity(nodes: usize) -> Self {
        let builder = Self::new();
        let _ = builder.0.borrow_mut().graph.nodes.try_reserve(nodes);
        builder
    }

    /// Names the layer of the model that the following operations belong to.
    pub fn enter_layer(&self, name: impl Into<Arc<str>>) {
        self.0.borrow_mut().layer = Some(name.into());
    }

    /// The graph's next input.
    pub fn input(&self, name: &str, dtype: DType, shape: &[usize], initial: Option<Tensor>) -> Result<Value> {
        Tensor::byte_count(dtype, shape).map_err(|error| error.context(format_args!("input '{name}'")))?;
        let value = self.push(Op::Input, Vec::new(), dtype, shape)?;
        let port = Port { name: name.to_owned(), dtype, shape: shape.to_vec() };
        self.0.borrow_mut().graph.inputs.push(Input { port, node: value.view.node, initial });
        Ok(value)
    }

    pub fn constant(&self, tensor: Tensor) -> Result<Value> {
        if let Some((packing, shape)) = tensor.held_codes() {
            return self.packed_constant(tensor, packing, &shape);
        }
        let dtype = tensor.dtype();
        let shape = Axes::from_slice(tensor.shape());
        self.push(Op::Constant(tensor), Vec::new(), dtype, &shape)
    }

    /// A constant whose element at each row-major position is `element(position)`.
    pub fn tabulate<S: Into<Scalar>>(
        &self,
        dtype: DType,
        shape: &[usize],
        element: impl FnMut(usize) -> S,
    ) -> Result<Value> {
        Ok(self.constant(Tensor::from_fn(dtype.widened(), shape, element)?)?.labelled(dtype))
    }

    /// A constant that is `value` everywhere, and takes no memory.
    pub fn full(&self, dtype: DType, shape: &[usize], value: impl Into<Scalar>) -> Result<Value> {
        let value = value.into();
        let key = match value {
            Scalar::Float(number) => (dtype, true, number.to_bits()),
            Scalar::Int(number) => (dtype, false, number.cast_unsigned()),
        };
        let known = self.0.borrow().numbers.get(&key).copied();
        if let Some(node) = known {
            return Value::new(self, View { node, layout: Layout::dense(&[]) }, dtype).broadcast_to(shape);
        }
        let number = self.tabulate(dtype, &[], |_| value)?;
        self.0.borrow_mut().numbers.insert(key, number.view.node);
        number.broadcast_to(shape)
    }

    /// `0, 1, .., len - 1` along `axis` of a constant whose other axes have size 1.
    pub fn iota(&self, dtype: DType, len: usize, axis: usize, rank: usize) -> Result<Value> {
        self.tabulate(dtype, &[len], |index| index as i64)?.along(axis, rank)
    }

    /// The graph's next output. Gives its index.
    pub fn output(&self, name: &str, value: &Value) -> Result<usize> {
        let node = value.store(value.dtype())?.view.node;
        let port = Port { name: name.to_owned(), dtype: value.dtype(), shape: value.shape().to_vec() };
        let graph = &mut self.0.borrow_mut().graph;
        graph[node].layers = graph[value.view.node].layers.clone();
        graph.outputs.push(Output { port, node, is_carried: false });
        Ok(graph.outputs.len() - 1)
    }

    /// Fails any run in which an element of `violated` is not zero. The message should name the operator and layer.
    pub fn check(&self, violated: &Value, message: &str) -> Result<()> {
        if !violated.is_empty() {
            let any =
                violated.without_repeats().cast(DType::Bool)?.reduce(ReduceOp::Max, &violated.all_axes(), false)?;
            let node = any.store(DType::Bool)?.view.node;
            self.0.borrow_mut().graph.checks.push(Check { node, message: message.to_owned() });
        }
        Ok(())
    }

    /// The graph's inputs so far.
    pub fn inputs(&self) -> Vec<Input> {
        self.0.borrow().graph.inputs.clone()
    }

    /// The graph as built; its values must not be used afterwards.
    pub fn finish(self) -> Graph {
        self.0.take().graph
    }

    fn push(&self, op: Op, inputs: Vec<View>, dtype: DType, shape: &[usize]) -> Result<Value> {
        Tensor::byte_count(dtype, shape)?;
        let state = &mut *self.0.borrow_mut();
        let node = state.graph.nodes.len();
        let limit = limits::PRIMITIVES;
        ensure!(node < limit, LimitExceeded, "the model lowers to more than {limit} primitives");
        let is_constant = !matches!(op, Op::Input) && inputs.iter().all(|input| state.is_constant[input.node]);
        state.is_constant.push(is_constant);
        let layers = state.layer.iter().filter(|_| !matches!(op, Op::Constant(_))).cloned().collect();
        state.graph.nodes.push(Node { op, inputs, dtype, shape: shape.to_vec(), layers });
        Ok(Value::new(self, View { node, layout: Layout::dense(shape) }, dtype))
    }

    /// Adds a primitive, unless its result is empty. The value has type `dtype`, and is stored widened.
    fn compute(&self, op: Op, inputs: &[&Value], dtype: DType, shape: &[usize]) -> Result<Value> {
        if shape.contains(&0) {
            return self.full(dtype, shape, 0);
        }
        let inputs = inputs.iter().map(|input| input.view.clone()).collect();
        Ok(self.push(op, inputs, dtype.widened(), shape)?.labelled(dtype))
    }

    fn evaluate(&self, root: NodeId) -> Result<Tensor> {
        self.0.borrow_mut().graph.evaluate(root, eval::evaluate)
    }
}

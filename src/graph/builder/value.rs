//! The tensors of a graph under construction.

use std::fmt;
use std::ops::Deref;
use std::rc::Rc;

use super::Builder;
use crate::Result;
use crate::graph::{DType, Layout, Scalar, Tensor, View};

/// A tensor that a run will compute. Operations check their operands and fail with a message that names the shapes.
///
/// A float16 value is computed and stored as float32: only an explicit cast, or becoming an output, rounds it.
#[derive(Clone)]
pub struct Value(Rc<Parts>);

/// Behind one pointer, since the code that drops a value stands at every `?` of every lowering.
pub struct Parts {
    pub(super) builder: Builder,
    pub(super) view: View,
    pub(super) dtype: DType,
}

impl Deref for Value {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}

impl Value {
    #[inline(never)]
    pub(super) fn new(builder: &Builder, view: View, dtype: DType) -> Self {
        Self(Rc::new(Parts { builder: builder.clone(), view, dtype }))
    }

    pub fn builder(&self) -> &Builder {
        &self.builder
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        self.view.shape()
    }

    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    pub fn len(&self) -> usize {
        self.layout().len()
    }

    pub fn is_empty(&self) -> bool {
        self.layout().is_empty()
    }

    /// The shape, which must have `N` axes.
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        self.shape().try_into().map_err(|_| error!(InvalidModel, "expected {N} axes, found shape {:?}", self.shape()))
    }

    /// The size of an axis, which must exist.
    #[inline(never)]
    pub fn size(&self, axis: usize) -> Result<usize> {
        let size = self.shape().get(axis).copied();
        size.ok_or_else(|| error!(InvalidModel, "axis {axis} is out of range for shape {:?}", self.shape()))
    }

    /// An axis that counts from the end if it is negative.
    #[inline(never)]
    pub fn axis(&self, axis: i64) -> Result<usize> {
        let rank = self.rank() as i64;
        let shape = self.shape();
        ensure!((-rank..rank).contains(&axis), InvalidModel, "axis {axis} is out of range for shape {shape:?}");
        Ok(axis.rem_euclid(rank) as usize)
    }

    pub fn all_axes(&self) -> Vec<usize> {
        (0..self.rank()).collect()
    }

    /// Whether it is known at creation.
    pub fn is_constant(&self) -> bool {
        self.builder.0.borrow().is_constant[self.view.node]
    }

    /// The elements, computed now, or `None` if they depend on an input. Slow: for shapes and other small tensors.
    pub fn to_tensor(&self) -> Result<Option<Tensor>> {
        if !self.is_constant() {
            return Ok(None);
        }
        self.builder.evaluate(self.view.node)?.select(self.layout())?.cast(self.dtype).map(Some)
    }

    /// A constant of this value's type and shape.
    pub fn full_like(&self, value: impl Into<Scalar>) -> Result<Value> {
        self.builder.full(self.dtype, self.shape(), value)
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.view.layout
    }

    pub(super) fn viewed(&self, layout: Layout) -> Value {
        Self::new(&self.builder, View { node: self.view.node, layout }, self.dtype)
    }

    pub(super) fn labelled(self, dtype: DType) -> Value {
        if dtype == self.dtype { self } else { Self::new(&self.builder, self.view.clone(), dtype) }
    }

    /// The type of the buffer behind it.
    pub(super) fn stored_dtype(&self) -> DType {
        self.builder.0.borrow().graph[self.view.node].dtype
    }

    /// Whether the float32 primitives can compute with it.
    pub(super) fn is_f32(&self) -> bool {
        self.dtype.widened() == DType::F32
    }

    pub(super) fn expect_dtype_of(&self, other: &Value) -> Result<()> {
        let left = self.dtype;
        let right = other.dtype;
        ensure!(left == right, InvalidModel, "operands have different types: {left} and {right}");
        Ok(())
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())
    }
}

/// The other side of an operation: a value, or a number that takes the type of the first side.
pub trait Operand {
    fn into_value(self, partner: &Value) -> Result<Value>;
}

impl Operand for Value {
    fn into_value(self, _: &Value) -> Result<Value> {
        Ok(self)
    }
}

impl Operand for &Value {
    fn into_value(self, _: &Value) -> Result<Value> {
        Ok(self.clone())
    }
}

impl Operand for Scalar {
    fn into_value(self, partner: &Value) -> Result<Value> {
        partner.builder.full(partner.dtype, &[], self)
    }
}

impl Operand for f64 {
    fn into_value(self, partner: &Value) -> Result<Value> {
        Scalar::Float(self).into_value(partner)
    }
}

impl Operand for i64 {
    fn into_value(self, partner: &Value) -> Result<Value> {
        Scalar::Int(self).into_value(partner)
    }
}

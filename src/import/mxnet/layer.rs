//! One node of a symbol, as its lowering function sees it.

use std::ops::Deref;
use std::sync::Arc;

use super::Network;
use super::attributes::{Attributes, Parse};
use crate::Result;
use crate::graph::{Builder, DType, Value};

/// Dereferences to its attributes.
pub struct Layer<'a> {
    pub builder: &'a Builder,
    pub name: &'a str,
    pub attributes: &'a Attributes,
    pub inputs: &'a [Value],
    /// The shape that later layers settled, if the attributes left it open.
    pub inferred_shape: Option<&'a [usize]>,
    /// Whether a tensor may have no axes; otherwise a scalar has shape `(1,)`.
    pub numpy_shapes: bool,
    /// The graphs that a control-flow operator runs.
    pub subgraphs: &'a [Arc<Network>],
}

impl Deref for Layer<'_> {
    type Target = Attributes;

    fn deref(&self) -> &Attributes {
        self.attributes
    }
}

/// Converts an operand to the data's type. Floats are refused beside integer data, which would truncate them.
fn in_type(operand: &Value, dtype: DType) -> Result<Value> {
    let own = operand.dtype();
    ensure!(dtype.is_float() || !own.is_float(), InvalidModel, "the data is {dtype}, and another input is {own}");
    operand.convert(dtype)
}

impl Layer<'_> {
    #[inline(never)]
    pub fn input(&self, position: usize) -> Result<&Value> {
        let count = self.inputs.len();
        self.inputs.get(position).ok_or_else(|| error!(InvalidModel, "it has {count} inputs, and needs more"))
    }

    /// The first input.
    #[inline(never)]
    pub fn data(&self) -> Result<&Value> {
        self.input(0)
    }

    /// An input in the type of the first, so that weights serve whatever type they are stored in.
    pub fn operand(&self, position: usize) -> Result<Value> {
        in_type(self.input(position)?, self.data()?.dtype())
    }

    /// An input in the type of the first, which must have this shape. `what` names it in the error.
    pub fn shaped(&self, position: usize, what: &str, shape: &[usize]) -> Result<Value> {
        let found = self.input(position)?.shape();
        ensure!(found == shape, InvalidModel, "expected {what} of shape {shape:?}, found {found:?}");
        self.operand(position)
    }

    /// An input that has one element for each position along `axis` of `target`, ready to broadcast against it.
    pub fn per_channel(&self, position: usize, target: &Value, axis: usize) -> Result<Value> {
        let input = self.input(position)?;
        let size = target.size(axis)?;
        ensure!(input.len() == size, InvalidModel, "input {position} has {} elements, expected {size}", input.len());
        in_type(input, target.dtype())?.along(axis, target.rank())
    }

    /// All inputs, in their common type.
    pub fn promoted(&self) -> Result<Vec<Value>> {
        let dtype = self.inputs.iter().map(Value::dtype).fold(self.data()?.dtype(), common_type);
        self.inputs.iter().map(|input| input.convert(dtype)).collect()
    }

    /// The first two inputs, in their common type.
    pub fn pair(&self) -> Result<(Value, Value)> {
        let left = self.input(0)?;
        let right = self.input(1)?;
        let dtype = common_type(left.dtype(), right.dtype());
        Ok((left.convert(dtype)?, right.convert(dtype)?))
    }

    /// An attribute that names an axis of `value`.
    pub fn axis(&self, key: &str, default: i64, value: &Value) -> Result<usize> {
        value.axis(self.get(key, default)?).map_err(|error| error.context(format_args!("attribute {key}")))
    }

    /// An attribute that names axes of `value`.
    pub fn axes(&self, key: &str, value: &Value) -> Result<Vec<usize>> {
        let axes = self.list(key)?.into_iter().map(|axis| value.axis(axis)).collect::<Result<_>>();
        axes.map_err(|error| error.context(format_args!("attribute {key}")))
    }

    /// The first input and the axis that the attribute `axis` names; where that is `None`, all elements in one axis.
    pub fn data_along(&self, default: Option<i64>) -> Result<(Value, usize)> {
        let data = self.data()?;
        match default.map_or_else(|| self.optional("axis"), |default| self.nullable("axis", default))? {
            Some(axis) => Ok((data.clone(), self.axis("axis", axis, data)?)),
            None => Ok((data.flatten()?, 0)),
        }
    }

    /// A tuple of exactly `N` items.
    pub fn tuple<T: Parse, const N: usize>(&self, key: &str, default: Option<[T; N]>) -> Result<[T; N]> {
        match (self.text(key), default) {
            (None, Some(default)) => Ok(default),
            _ => self.required::<Vec<T>>(key)?.try_into().map_err(|_| self.invalid(key, format!("expected {N} items"))),
        }
    }
}

/// MXNet's promotion: any float wins over any integer, and otherwise the wider type.
pub fn common_type(left: DType, right: DType) -> DType {
    match (left, right) {
        (DType::U8, DType::I8) | (DType::I8, DType::U8) => DType::I32,
        _ => std::cmp::max_by_key(left, right, |dtype| (dtype.is_float(), dtype.size(), *dtype != DType::Bool)),
    }
}

//! One node as an operator's lowering sees it: its inputs as values, and typed access to its attributes.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::source::{Attribute, Body, Node};
use super::tensors::{element_type, sizes};
use crate::Result;
use crate::graph::limits::RANK;
use crate::graph::{Builder, DType, Scalar, Tensor, Value};
use crate::import::limits;
use crate::import::script::{Item, Lengths, Sequence};

/// A Rust type that an attribute can be read as.
pub trait FromAttribute<'a>: Sized {
    const KIND: &'static str;

    fn from_attribute(attribute: &'a Attribute) -> Option<Self>;
}

macro_rules! attribute_kinds {
    ($($rust:ty, $kind:literal, $variant:ident($value:ident) => $converted:expr;)*) => {
        $(impl<'a> FromAttribute<'a> for $rust {
            const KIND: &'static str = $kind;

            fn from_attribute(attribute: &'a Attribute) -> Option<Self> {
                if let Attribute::$variant($value) = attribute { $converted } else { None }
            }
        })*
    };
}

attribute_kinds! {
    i64, "an integer", Int(value) => Some(*value);
    usize, "an integer that is not negative", Int(value) => usize::try_from(*value).ok();
    bool, "0 or 1", Int(value) => matches!(value, 0 | 1).then_some(*value == 1);
    f64, "a float", Float(value) => Some((*value).into());
    &'a str, "a string", Text(value) => Some(value);
    Vec<i64>, "a list of integers", Ints(values) => Some(values.clone());
    Vec<usize>, "a list of integers that are not negative", Ints(values) => sizes(values).ok();
    &'a [i64], "a list of integers", Ints(values) => Some(values);
    &'a [f32], "a list of floats", Floats(values) => Some(values);
    &'a [String], "a list of strings", Texts(values) => Some(values);
    Result<Tensor>, "a tensor", Tensor(value) => Some((**value).clone());
    &'a Body, "a graph", Graph(value) => Some(value);
}

#[derive(Clone)]
pub struct Call<'a> {
    pub builder: Builder,
    node: &'a Node,
    inputs: Vec<Item>,
    unread: RefCell<Vec<&'a str>>,
    needed_input: Cell<Option<usize>>,
    slack: Option<Value>,
}

impl<'a> Call<'a> {
    pub fn new(builder: Builder, node: &'a Node, inputs: Vec<Item>) -> Self {
        // Tools leave notes of their own under names that start with an underscore.
        let unread = node.attributes.iter().map(|(name, _)| name.as_str()).filter(|name| !name.starts_with('_'));
        Self {
            builder,
            node,
            inputs,
            unread: RefCell::new(unread.collect()),
            needed_input: Cell::new(None),
            slack: None,
        }
    }

    /// The input that the lowering could not do without, and that only a run can tell.
    pub fn needed_input(&self) -> Option<usize> {
        self.needed_input.get()
    }

    /// Ends the lowering, which starts again once a run has told that input.
    fn ask_for(&self, index: usize, role: &str) -> crate::Error {
        self.needed_input.set(self.needed_input.get().or(Some(index)));
        error!(Internal, "its {role} input is not known yet")
    }

    /// Lowers the node as if it had other inputs.
    pub fn with_inputs(&self, inputs: Vec<Item>, lower: &dyn Fn(&Call) -> Result<Vec<Value>>) -> Result<Vec<Value>> {
        self.as_if(Self { inputs, ..self.clone() }, lower)
    }

    /// Lowers an attention operator whose caches, and all that runs along its keys, end in so much padding.
    pub fn with_slack(&self, slack: &Value, lower: &dyn Fn(&Call) -> Result<Vec<Value>>) -> Result<Vec<Value>> {
        self.as_if(Self { slack: Some(slack.clone()), ..self.clone() }, lower)
    }

    fn as_if(&self, other: Self, lower: &dyn Fn(&Call) -> Result<Vec<Value>>) -> Result<Vec<Value>> {
        let results = lower(&other);
        self.unread.swap(&other.unread);
        ensure!(other.needed_input().is_none(), Internal, "an operator asked for an input that is not the node's");
        results
    }

    /// See [`Self::with_slack`].
    pub fn slack(&self) -> Option<&Value> {
        self.slack.as_ref()
    }

    /// The range of cache lengths, if an input depends on that.
    pub fn lengths(&self) -> Option<&Lengths> {
        self.inputs.iter().find_map(|input| if let Item::Ranged(ranged) = input { Some(&ranged.lengths) } else { None })
    }

    pub fn operator(&self) -> &str {
        &self.node.operator
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// The version of the standard that the node follows.
    pub fn opset(&self) -> i64 {
        self.node.opset
    }

    pub fn output_count(&self) -> usize {
        self.node.outputs.len()
    }

    /// Whether the model takes this output.
    pub fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    pub fn item(&self, index: usize) -> &Item {
        self.inputs.get(index).unwrap_or(&Item::Absent)
    }

    pub fn optional_input(&self, index: usize) -> Result<Option<&Value>> {
        match self.item(index) {
            Item::Tensor(value) => Ok(Some(value)),
            Item::Absent => Ok(None),
            _ => bail!(InvalidModel, "input {index} is not a tensor"),
        }
    }

    pub fn input(&self, index: usize) -> Result<&Value> {
        self.optional_input(index)?.ok_or_else(|| error!(InvalidModel, "input {index} is missing"))
    }

    /// Every input; there is at least one.
    pub fn inputs(&self) -> Result<Vec<Value>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index).cloned()).collect()
    }

    pub fn sequence(&self, index: usize) -> Result<&[Value]> {
        match self.item(index) {
            Item::Sequence(Sequence { list: None, parts }) => Ok(parts),
            Item::Sequence(_) => Err(self.ask_for(index, "sequence")),
            _ => bail!(InvalidModel, "input {index} is not a sequence"),
        }
    }

    /// The elements of an input; `role` is its name in messages. If they depend on the data, the model's stage ends
    /// here, and there is a plan for each value that they take.
    pub fn known(&self, index: usize, role: &str) -> Result<Option<Tensor>> {
        let Some(value) = self.optional_input(index)? else { return Ok(None) };
        value.to_tensor()?.map(Some).ok_or_else(|| self.ask_for(index, role))
    }

    /// A known input that lists axes, sizes or the like.
    pub fn known_list(&self, index: usize, role: &str) -> Result<Option<Vec<Scalar>>> {
        let len = self.optional_input(index)?.map_or(0, Value::len);
        let most = limits::SOURCE_NODES;
        ensure!(len <= most, LimitExceeded, "its {role} input lists {len} numbers, over the limit of {most}");
        Ok(self.known(index, role)?.map(|tensor| tensor.scalars().collect()))
    }

    pub fn known_ints(&self, index: usize, role: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.known_list(index, role)?.map(|list| list.into_iter().map(Scalar::as_i64).collect()))
    }

    pub fn known_scalar(&self, index: usize, role: &str) -> Result<Option<Scalar>> {
        let single = |list: Vec<Scalar>| match list[..] {
            [number] => Ok(number),
            _ => bail!(InvalidModel, "its {role} input has {} elements, not one", list.len()),
        };
        self.known_list(index, role)?.map(single).transpose()
    }

    pub fn required_ints(&self, index: usize, role: &str) -> Result<Vec<i64>> {
        present(self.known_ints(index, role)?, role)
    }

    pub fn required_sizes(&self, index: usize, role: &str) -> Result<Vec<usize>> {
        sizes(&self.required_ints(index, role)?)
    }

    pub fn required_scalar(&self, index: usize, role: &str) -> Result<Scalar> {
        present(self.known_scalar(index, role)?, role)
    }

    /// A list that was an attribute before opset `since`, and is an input from then on.
    pub fn moved_ints(&self, name: &str, since: i64, index: usize) -> Result<Option<Vec<i64>>> {
        if self.opset() < since { self.attribute(name) } else { self.known_ints(index, name) }
    }

    pub fn attribute<T: FromAttribute<'a>>(&self, name: &str) -> Result<Option<T>> {
        self.ignore(&[name]);
        let Some((_, value)) = self.node.attributes.iter().find(|(key, _)| key == name) else { return Ok(None) };
        T::from_attribute(value).map(Some).ok_or_else(|| error!(InvalidModel, "attribute '{name}' must be {}", T::KIND))
    }

    pub fn attribute_or<T: FromAttribute<'a>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.attribute(name)?.unwrap_or(default))
    }

    pub fn required<T: FromAttribute<'a>>(&self, name: &str) -> Result<T> {
        present(self.attribute(name)?, name)
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        self.attribute_or(name, false)
    }

    /// The `axis` attribute, as an axis of `value`.
    pub fn axis(&self, value: &Value, default: i64) -> Result<usize> {
        value.axis(self.attribute_or("axis", default)?)
    }

    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.attribute(name)?.map(element_type).transpose()
    }

    /// What a string attribute names among `options`, the first of which is the default.
    pub fn choice<T: Copy>(&self, name: &str, options: &[(&str, T)]) -> Result<T> {
        let given = self.attribute_or(name, "")?;
        let option = options.iter().find(|(text, _)| given.is_empty() || text.eq_ignore_ascii_case(given));
        option.map(|&(_, value)| value).ok_or_else(|| error!(Unsupported, "attribute '{name}' is '{given}'"))
    }

    /// What `build` makes of the attributes alone, built once for all shapes. `build` must ask for every attribute.
    pub fn tables<T: Any + Send + Sync>(&self, build: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        if let Some(tables) = self.node.tables.get().and_then(|tables| tables.clone().downcast().ok()) {
            self.unread.borrow_mut().clear();
            return Ok(tables);
        }
        let tables = Arc::new(build()?);
        self.expect_all_read()?;
        self.node.tables.get_or_init(|| tables.clone());
        Ok(tables)
    }

    /// Accepts attributes that make no difference here.
    pub fn ignore(&self, names: &[&str]) {
        self.unread.borrow_mut().retain(|name| !names.contains(name));
    }

    /// An attribute that the lowering did not ask for may change the meaning in a way that we do not know.
    pub fn expect_all_read(&self) -> Result<()> {
        self.unread.borrow().first().map_or(Ok(()), |name| bail!(Unsupported, "attribute '{name}' is not known"))
    }

    /// Fails now if `violated` is a constant and anywhere true, and else fails each run in which it is.
    pub fn forbid(&self, violated: &Value, message: &str) -> Result<()> {
        if let Some(known) = violated.to_tensor()? {
            ensure!(!known.scalars().any(Scalar::is_true), InvalidModel, "{message}");
            return Ok(());
        }
        self.builder.check(violated, &format!("{} '{}': {message}", self.node.operator, self.node.name))
    }
}

/// An attribute or input that the operator cannot do without.
pub fn present<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| error!(InvalidModel, "'{name}' is missing"))
}

/// Distinct axes among `rank`, which count from the end if they are negative.
pub fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    ensure!(rank <= RANK, LimitExceeded, "a tensor has {rank} axes, over the limit of {}", RANK);
    let mut resolved = Vec::new();
    let rank = rank as i64;
    for &axis in axes {
        ensure!((-rank..rank).contains(&axis), InvalidModel, "axis {axis} is out of range for {rank} axes");
        ensure!(!resolved.contains(&(axis.rem_euclid(rank) as usize)), InvalidModel, "axis {axis} is given twice");
        resolved.push(axis.rem_euclid(rank) as usize);
    }
    Ok(resolved)
}

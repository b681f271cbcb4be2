//! What a register holds. `V` is a [`Value`] within a stage, and says where that is kept between two stages.

use std::sync::Arc;

use super::Ranged;
use crate::Result;
use crate::graph::Value;

#[derive(Clone, Hash)]
pub enum Item<V = Value> {
    /// An optional input that was left out.
    Absent,
    Tensor(V),
    /// Operations never see one: they get the tensor at its true size.
    Padded(Padded<V>),
    Sequence(Sequence<V>),
    /// Only in a graph for a range of cache lengths, which is never followed by another.
    Ranged(Ranged<V>),
}

/// A tensor whose size depends on the data, within one of the greatest size that it can have.
#[derive(Clone, Hash)]
pub struct Padded<V = Value> {
    pub value: V,
    pub axis: usize,
    /// One int64: how many of the first elements along the axis are true ones.
    pub count: V,
    /// Whether the padding stays where it is itself an output of the model.
    pub shows_padding: bool,
}

#[derive(Clone, Hash)]
pub struct Sequence<V = Value> {
    /// The run's list that holds its first parts, if a loop has gathered some.
    pub list: Option<usize>,
    /// The parts after those.
    pub parts: Arc<[V]>,
}

impl Item {
    pub fn sequence(parts: impl Into<Arc<[Value]>>) -> Self {
        Self::Sequence(Sequence { list: None, parts: parts.into() })
    }

    pub fn tensor(&self) -> Result<&Value> {
        let Self::Tensor(value) = self else { bail!(InvalidModel, "a value is not a tensor") };
        Ok(value)
    }
}

impl<V> Item<V> {
    pub(super) fn map<W>(&self, convert: &mut dyn FnMut(&V) -> Result<W>) -> Result<Item<W>> {
        Ok(match self {
            Self::Absent => Item::Absent,
            Self::Ranged(_) => bail!(Internal, "a range of lengths spans two stages"),
            Self::Tensor(value) => Item::Tensor(convert(value)?),
            &Self::Padded(Padded { ref value, axis, ref count, shows_padding }) => {
                Item::Padded(Padded { value: convert(value)?, axis, count: convert(count)?, shows_padding })
            }
            Self::Sequence(Sequence { list, parts }) => {
                Item::Sequence(Sequence { list: *list, parts: parts.iter().map(convert).collect::<Result<_>>()? })
            }
        })
    }
}

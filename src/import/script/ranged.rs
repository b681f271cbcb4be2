//! Follows a script for a whole range of cache lengths at once. `docs/decoding.md` explains how.
//!
//! The graph is built for the longest length, and a run brings its *slack*: how much shorter it is. Whatever depends on
//! the length is a [`Ranged`] item, which only an operation that `follows_ranges` may read.

use std::sync::Arc;

use smallvec::SmallVec;

use super::walk::{Stop, Walk};
use super::{Item, Register, Script};
use crate::Result;
use crate::graph::{DType, Value};
use crate::import::{LengthRange, PaddedAxis, RangedStage, Stage};

/// A value at both ends of the range, between which it changes evenly. It is one of two kinds:
///
/// - *Padded*: some axes grow by one place for each token. `longest` then ends in as much padding along each as there
///   is slack, and `shortest` is its first part.
/// - *Sizes*: a few whole numbers that are known at each end.
#[derive(Clone, Hash)]
pub struct Ranged<V = Value> {
    pub shortest: V,
    pub longest: V,
    pub lengths: Lengths<V>,
}

/// What all ranged items of a graph share.
#[derive(Clone, Hash)]
pub struct Lengths<V = Value> {
    /// One int64 from 0 to `span`.
    pub slack: V,
    /// The longest length less the shortest.
    pub span: usize,
}

/// The failure for what does not change evenly over this range, but may over a narrower one.
pub fn uneven(what: &str) -> crate::Error {
    error!(InvalidModel, "{what} does not change evenly with the length of the cache")
}

impl Lengths {
    /// The item for a tensor that is padded along these axes.
    pub fn padded(&self, longest: Value, axes: &[usize]) -> Result<Item> {
        let mut shortest = longest.clone();
        for &axis in axes {
            // Shorter axes would broadcast, or be empty, at one length and not at the next.
            let size = longest.size(axis)?.checked_sub(self.span).filter(|&size| size >= LengthRange::LEAST);
            shortest = shortest.slice(axis, 0..size.ok_or_else(|| uneven("a short axis"))?)?;
        }
        Ok(if axes.is_empty() { Item::Tensor(longest) } else { self.ranged(shortest, longest) })
    }

    /// The item for a tensor that has `shortest`'s shape at the other end of the range.
    pub fn padded_like(&self, longest: Value, shortest: &Value) -> Result<Item> {
        let axes = differing_axes(shortest, &longest);
        let is_even = |&axis: &usize| shortest.shape()[axis] + self.span == longest.shape()[axis];
        if shortest.rank() != longest.rank() || !axes.iter().all(is_even) {
            return Err(uneven("a shape"));
        }
        self.padded(longest, &axes)
    }

    /// The item for constants, given that they change evenly.
    pub fn sizes(&self, shortest: Value, longest: Value) -> Result<Item> {
        let is_fixed = whole_numbers(&shortest)? == whole_numbers(&longest)?;
        Ok(if is_fixed { Item::Tensor(longest) } else { self.ranged(shortest, longest) })
    }

    fn ranged(&self, shortest: Value, longest: Value) -> Item {
        Item::Ranged(Ranged { shortest, longest, lengths: self.clone() })
    }

    /// The int64 that a number with these two ends is in a run.
    pub fn in_run(&self, [shortest, longest]: [i64; 2]) -> Result<Value> {
        self.slack.mul((longest - shortest) / self.span as i64)?.subtracted_from(longest)
    }
}

fn differing_axes(shortest: &Value, longest: &Value) -> SmallVec<[usize; 2]> {
    let sizes = shortest.shape().iter().zip(longest.shape()).enumerate();
    sizes.filter(|(_, (shortest, longest))| shortest != longest).map(|(axis, _)| axis).collect()
}

/// The elements of a constant.
pub fn whole_numbers(value: &Value) -> Result<Vec<i64>> {
    let tensor = value.to_tensor()?.ok_or_else(|| error!(Unsupported, "a size depends on the data"))?;
    Ok(tensor.scalars().map(|number| number.as_i64()).collect())
}

impl Ranged {
    /// None for sizes.
    pub fn padded_axes(&self) -> SmallVec<[usize; 2]> {
        differing_axes(&self.shortest, &self.longest)
    }

    pub fn is_padded(&self) -> bool {
        self.shortest.shape() != self.longest.shape()
    }

    /// Sizes as data that a run computes.
    pub fn in_run(&self) -> Result<Value> {
        let shortest = whole_numbers(&self.shortest)?;
        let longest = whole_numbers(&self.longest)?;
        let slope = |index: usize| (longest[index] - shortest[index]) / self.lengths.span as i64;
        let slopes = self.longest.builder().tabulate(DType::I64, self.longest.shape(), slope)?;
        self.longest.cast(DType::I64)?.sub(slopes.mul(&self.lengths.slack)?)?.cast(self.longest.dtype())
    }
}

impl Script {
    pub(super) fn lower_range(self: &Arc<Self>, range: &LengthRange) -> Result<RangedStage> {
        let is_plain = self.layer_names.is_empty() && self.random_state.is_none();
        ensure!(is_plain, Unsupported, "the model is monitored, or draws random numbers");
        let mut walk = Walk::for_range(self);
        let builder = walk.builder.clone();
        let mut inputs = Vec::new();
        for (input, (shape, axis)) in self.inputs.iter().zip(&range.inputs) {
            let mut shape = shape.clone();
            if let Some(axis) = *axis {
                shape[axis] += range.room;
            }
            inputs.push(builder.input(&input.name, input.dtype, &shape, None)?);
        }
        let lengths = Lengths { slack: builder.input("slack", DType::I64, &[], None)?, span: range.span };
        for ((input, value), (shape, axis)) in self.inputs.iter().zip(inputs).zip(&range.inputs) {
            let item = match *axis {
                Some(axis) => lengths.padded(value.slice(axis, 0..shape[axis])?, &[axis])?,
                None => Item::Tensor(value),
            };
            walk.set(input.register, item);
        }
        let mut outputs = Vec::new();
        let followed = walk.follow_code().and_then(|()| {
            for (name, register) in &self.outputs {
                outputs.push(add_output(&mut walk, name, *register)?);
            }
            Ok(())
        });
        match followed {
            Ok(()) => {}
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::Asks(..)) => bail!(Unsupported, "a shape or a branch depends on the data"),
        }
        let stage = Stage { graph: builder.finish(), layer_count: 0, sequel: None };
        Ok(RangedStage { stage, outputs, has_guessed_a_branch: walk.has_guessed_a_branch })
    }
}

fn add_output(walk: &mut Walk<'_>, name: &str, register: Register) -> Result<Option<PaddedAxis>, Stop> {
    let (value, padded) = match walk.fetch(register)? {
        Item::Ranged(sizes) if !sizes.is_padded() => (sizes.in_run()?, None),
        Item::Ranged(padded) => {
            let refusal = || error!(Unsupported, "output '{name}' grows, and is no cache");
            let [axis] = padded.padded_axes()[..] else { return Err(refusal().into()) };
            let cache = padded.longest.with_room(axis).ok_or_else(refusal)?;
            (cache, Some(PaddedAxis { axis, longest: padded.longest.shape()[axis] }))
        }
        _ => (walk.output(name, register)?, None),
    };
    walk.builder.output(name, &value)?;
    Ok(padded)
}

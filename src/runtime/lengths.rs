//! Chooses the range of cache lengths that a run's shapes belong to. One plan serves all runs of a range.

use smallvec::SmallVec;

use super::network::Shape;
use super::planner::Key;
use crate::import::{InputSpec, LengthRange};

/// The first range ends here, and each later one is so many times as long. Unused room is never touched, so wide ranges
/// cost only address space and longer masks.
const FIRST_END: usize = 256;
const GROWTH: usize = 4;
/// The room for new tokens after the longest cache, as a share of it. A longer step is worth a plan of its own.
const ROOM_DIVISOR: usize = 4;
/// A narrower range would hardly repay the search for it.
const LEAST_SPAN: usize = 4;

/// The lengths from `shortest` to `longest`, for caches of `capacity` places.
#[derive(Clone, Copy)]
pub(super) struct Interval {
    shortest: usize,
    pub longest: usize,
    capacity: usize,
}

/// How the inputs of a run grow with its caches.
pub(super) struct Growth<'a> {
    shapes: &'a [Shape],
    /// Of the longest cache.
    pub length: usize,
    /// For each input.
    axes: SmallVec<[Option<u8>; 256]>,
}

impl<'a> Growth<'a> {
    /// A guess, since a plan is only ever used for shapes that grow as it was told. The longest caches grow, and so do
    /// masks: inputs whose last axis covers those and the new tokens.
    pub fn guess(inputs: &[InputSpec], cache_axes: &[Option<usize>], shapes: &'a [Shape]) -> Option<Self> {
        let caches = cache_axes.iter().zip(shapes).filter_map(|(axis, shape)| shape.get((*axis)?));
        let length = caches.copied().max().filter(|&length| length >= LengthRange::LEAST)?;
        let others = || cache_axes.iter().zip(shapes).filter(|(axis, _)| axis.is_none());
        let counts_new_tokens = |count: usize| count == 1 || others().any(|(_, shape)| shape.get(1) == Some(&count));
        let axis_of = |((input, cache_axis), shape): ((&InputSpec, &Option<usize>), &Shape)| {
            let axis = cache_axis.or(shape.len().checked_sub(1))?;
            let excess = shape.get(axis)?.checked_sub(length)?;
            let is_open = input.fixed_sizes.as_ref().is_none_or(|sizes| sizes.get(axis) == Some(&None));
            let grows = cache_axis.is_some() || is_open && excess > 0 && counts_new_tokens(excess);
            (grows && !shape.contains(&0)).then_some(axis as u8)
        };
        Some(Self { shapes, length, axes: inputs.iter().zip(cache_axes).zip(shapes).map(axis_of).collect() })
    }

    pub fn widest_interval(&self) -> Interval {
        let mut shortest = LengthRange::LEAST;
        let mut end = FIRST_END;
        while end <= self.length {
            shortest = end;
            end *= GROWTH;
        }
        Interval { shortest, longest: end - 1, capacity: end + end / ROOM_DIVISOR }
    }

    /// The half that holds the run's length. Its caches have the same capacity.
    pub fn narrower(&self, interval: Interval) -> Option<Interval> {
        let middle = interval.shortest.midpoint(interval.longest);
        let half = match self.length <= middle {
            true => Interval { longest: middle, ..interval },
            false => Interval { shortest: middle + 1, ..interval },
        };
        (half.longest - half.shortest >= LEAST_SPAN).then_some(half)
    }

    /// Each input's shape at the interval's longest length, and its axis that grows.
    fn at_longest(&self, interval: Interval) -> impl Iterator<Item = (Shape, Option<u8>)> {
        self.shapes.iter().zip(&self.axes).map(move |(shape, &axis)| {
            let mut shape = Shape::from_slice(shape);
            if let Some(axis) = axis {
                shape[usize::from(axis)] += interval.longest - self.length;
            }
            (shape, axis)
        })
    }

    /// Adds what is the same for all runs that the interval's plan serves.
    pub fn write_key(&self, interval: Interval, key: &mut Key) {
        key.extend_from_slice(bytemuck::cast_slice(&[interval.shortest, interval.longest, interval.capacity]));
        for (shape, axis) in self.at_longest(interval) {
            key.extend_from_slice(&[shape.len() as u8, axis.unwrap_or(u8::MAX)]);
            key.extend_from_slice(bytemuck::cast_slice(&shape));
        }
    }

    pub fn range(&self, interval: Interval) -> LengthRange {
        LengthRange {
            inputs: self.at_longest(interval).map(|(shape, axis)| (shape.into_vec(), axis.map(usize::from))).collect(),
            span: interval.longest - interval.shortest,
            room: interval.capacity - interval.longest,
        }
    }
}

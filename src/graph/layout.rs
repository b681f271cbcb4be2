//! How the elements of a tensor lie in a flat buffer.

use smallvec::SmallVec;

use super::limits;
use crate::{Result, sorting};

/// Something for each axis. Planning a new shape makes thousands, so usual ranks take no allocation.
pub type Axes<T> = SmallVec<[T; 5]>;

/// The number of elements of a shape, if it is within the limits. Empty shapes obey them too, so that any product
/// of an accepted shape's sizes fits an `isize`.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    let rank = shape.len();
    ensure!(rank <= limits::RANK, LimitExceeded, "a tensor has {rank} axes, over the limit of {}", limits::RANK);
    let bound = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    let most = limits::ELEMENTS.min(isize::MAX as u64);
    ensure!(bound.is_some_and(|n| n as u64 <= most), OutOfMemory, "shape {shape:?} is too large for memory");
    Ok(shape.iter().product())
}

/// Element `i` of the tensor lies at `offset + sum(i[axis] * strides[axis])`, counted in elements.
/// A stride of 0 broadcasts and a negative one reverses; that of an axis of size 1 means nothing.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub shape: Axes<usize>,
    pub strides: Axes<isize>,
    pub offset: isize,
}

impl Clone for Layout {
    /// By copying whole slices, which the derived one does not.
    fn clone(&self) -> Self {
        Self { shape: Axes::from_slice(&self.shape), strides: Axes::from_slice(&self.strides), offset: self.offset }
    }
}

impl Layout {
    /// Row-major, from the start of the buffer.
    pub fn dense(shape: &[usize]) -> Self {
        let mut strides = Axes::from_elem(1, shape.len());
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis] as isize;
        }
        Self { shape: Axes::from_slice(shape), strides, offset: 0 }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The size and stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator + Clone {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Row-major without gaps, at any offset.
    pub fn is_dense(&self) -> bool {
        let mut expected = 1;
        self.axes().rev().all(|(size, stride)| {
            let fits = size == 1 || stride == expected;
            expected *= size as isize;
            fits
        })
    }

    /// The number of elements once broadcast axes are left out.
    pub fn distinct_len(&self) -> usize {
        self.axes().filter(|&(_, stride)| stride != 0).map(|(size, _)| size).product()
    }

    /// The lowest and the highest position of a layout that is not empty.
    pub fn bounds(&self) -> (isize, isize) {
        self.axes().fold((self.offset, self.offset), |(low, high), (size, stride)| {
            let reach = stride * (size as isize - 1);
            (low + reach.min(0), high + reach.max(0))
        })
    }

    /// The position of the element at these coordinates.
    pub fn position(&self, coordinates: &[usize]) -> usize {
        (self.offset + coordinates.iter().zip(&self.strides).map(|(&i, s)| i as isize * s).sum::<isize>()) as usize
    }

    /// The position of every element, in row-major order.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        let mut coordinates = Axes::from_elem(0, self.rank());
        let mut next = self.offset;
        (0..self.len()).map(move |_| {
            let position = next as usize;
            for (coordinate, (size, stride)) in coordinates.iter_mut().zip(self.axes()).rev() {
                *coordinate += 1;
                next += stride;
                if *coordinate < size {
                    break;
                }
                *coordinate = 0;
                next -= stride * size as isize;
            }
            position
        })
    }

    /// The axes from the one with the longest stride to the one with the shortest. Broadcast axes and those of size 1
    /// stay behind the axis before them.
    pub fn memory_order(&self) -> Vec<usize> {
        let mut reach = usize::MAX;
        let reaches: Axes<_> = self
            .axes()
            .map(|(size, stride)| {
                if size > 1 && stride != 0 {
                    reach = stride.unsigned_abs();
                }
                std::cmp::Reverse(reach)
            })
            .collect();
        if reaches.is_sorted() {
            return (0..reaches.len()).collect();
        }
        sorting::positions_by_key(reaches.len(), |axis| reaches[axis])
    }

    /// The same elements, so many positions further on.
    #[must_use]
    pub fn shifted(&self, distance: isize) -> Self {
        Self { offset: self.offset + distance, ..self.clone() }
    }

    /// With size 1 along each axis that is broadcast.
    #[must_use]
    pub fn without_repeats(&self) -> Self {
        let shape = self.axes().map(|(size, stride)| if stride == 0 { size.min(1) } else { size }).collect();
        Self { shape, ..self.clone() }
    }

    /// Broadcast to a shape of the same rank, with stride 0 along each of its own axes of size 1.
    #[must_use]
    pub fn repeated_to(&self, shape: &[usize]) -> Self {
        let strides = self.axes().map(|(size, stride)| if size == 1 { 0 } else { stride }).collect();
        Self { shape: Axes::from_slice(shape), strides, offset: self.offset }
    }

    /// Axis `i` of the result is axis `order[i]` of this layout.
    #[must_use]
    pub fn permuted(&self, order: &[usize]) -> Self {
        let (shape, strides) = order.iter().map(|&axis| (self.shape[axis], self.strides[axis])).unzip();
        Self { shape, strides, offset: self.offset }
    }

    /// The same elements in the same order under a shape of the same size, if strides can express that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        if self.is_empty() {
            return Some(Self::dense(shape));
        }
        let mut merged = [self.clone()];
        coalesce(&mut merged, self.rank());
        let mut runs = merged[0].axes().rev();
        let mut left = 1;
        let mut stride = 1;
        let mut strides = Axes::from_elem(0, shape.len());
        for (axis, &size) in shape.iter().enumerate().rev() {
            if left == 1 && size > 1 {
                (left, stride) = runs.next()?;
            }
            if !left.is_multiple_of(size) {
                return None;
            }
            strides[axis] = stride;
            (left, stride) = (left / size, stride * size as isize);
        }
        Some(Self { shape: Axes::from_slice(shape), strides, offset: self.offset })
    }
}

/// Simplifies layouts of one shape together: drops axes of size 1, and merges neighbours wherever every layout allows.
/// Nothing merges across `boundary`, the number of leading axes that form a group; its new value is returned.
pub fn coalesce(layouts: &mut [Layout], boundary: usize) -> usize {
    let Some(shape) = layouts.first().map(|layout| layout.shape.clone()) else { return boundary };
    // Each run of merged axes is its size and its innermost axis.
    let mut runs: Axes<(usize, usize)> = Axes::new();
    for (axis, &size) in shape.iter().enumerate().filter(|&(_, &size)| size != 1) {
        match runs.last_mut() {
            Some((run_size, inner))
                if (*inner < boundary) == (axis < boundary)
                    && layouts.iter().all(|l| l.strides[*inner] == l.strides[axis] * size as isize) =>
            {
                (*run_size, *inner) = (*run_size * size, axis);
            }
            _ => runs.push((size, axis)),
        }
    }
    for layout in layouts {
        layout.strides = runs.iter().map(|&(_, axis)| layout.strides[axis]).collect();
        layout.shape = runs.iter().map(|&(size, _)| size).collect();
    }
    runs.iter().filter(|&&(_, axis)| axis < boundary).count()
}

//! A tensor as a kernel reads or writes it.

use super::element::Element;
use super::launch::Address;
use crate::graph::Layout;

/// Elements on the device.
#[derive(Clone, Debug)]
pub struct Operand {
    /// Of the node's first element.
    pub base: Address,
    pub element: Element,
    pub layout: Layout,
}

impl Operand {
    /// Of the layout's first element.
    pub fn address(&self) -> Address {
        self.base.plus(self.layout.offset * self.element.size() as isize)
    }

    /// Elements from one run of the last axis to the next, for the result of a node.
    pub fn pitch(&self) -> usize {
        let mut outer = self.layout.axes().rev().skip(1);
        let row = self.layout.shape.last().copied().unwrap_or(1);
        outer.find(|&(size, _)| size > 1).map_or(row, |(_, stride)| stride as usize)
    }
}

/// The most channels, up to `widest`, that a thread can move as one vector in each of these images.
pub fn lane_width(widest: usize, images: &[&Operand]) -> usize {
    let fits = |lane: &usize| {
        images.iter().all(|image| {
            let whole = image.layout.shape[3].is_multiple_of(*lane) && image.pitch().is_multiple_of(*lane);
            whole && image.address().is_aligned((lane * image.element.size()).min(16))
        })
    };
    [16, 8, 4, 2].into_iter().filter(|&lane| lane <= widest).find(fits).unwrap_or(1)
}

/// The sizes or strides of a tensor that has four axes.
pub fn four<T: Copy>(axes: &[T]) -> [T; 4] {
    [axes[0], axes[1], axes[2], axes[3]]
}

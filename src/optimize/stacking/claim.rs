//! A statement that some elements of two graphs are equal, and the ways to restate it.

use crate::graph::{Axes, Graph, Layout, NodeId, coalesce};
use crate::sorting;

/// The two sides of a claim.
pub const BATCH: usize = 0;
pub const SINGLE: usize = 1;

/// Two views of one shape, whose first axis counts the samples. It claims that element `[s, i..]` of the batch's view
/// equals element `[s, i..]` of the other when the single graph runs on sample `s`. That view's first stride is 0.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Claim {
    pub nodes: [NodeId; 2],
    pub layouts: [Layout; 2],
}

impl Claim {
    /// That buffers `[outer, samples, unit]` and `[outer, unit]` hold the same samples.
    pub fn of_whole_buffers(nodes: [NodeId; 2], outer: usize, samples: usize, unit: usize) -> Self {
        let batch = Layout::dense(&[outer, samples, unit]).permuted(&[1, 0, 2]);
        Self { nodes, layouts: [batch, repeated(&Layout::dense(&[outer, unit]), samples)] }
    }

    /// That two views are equal whatever the sample.
    pub fn of_shared(nodes: [NodeId; 2], layouts: [&Layout; 2], samples: usize) -> Self {
        Self { nodes, layouts: layouts.map(|layout| repeated(layout, samples)) }
    }

    /// That the samples take turns along `axis` of the batch's view, each for `run` positions at a time.
    pub fn of_interleaved(nodes: [NodeId; 2], layouts: [&Layout; 2], samples: usize, axis: usize, run: usize) -> Self {
        let mut batch = layouts[BATCH].clone();
        split_axis(&mut batch, axis, run);
        split_axis(&mut batch, axis, samples);
        let sample_stride = batch.strides.remove(axis + 1);
        batch.shape.remove(axis + 1);
        batch.shape.insert(0, samples);
        batch.strides.insert(0, sample_stride);
        let mut single = layouts[SINGLE].clone();
        split_axis(&mut single, axis, run);
        Self { nodes, layouts: [batch, repeated(&single, samples)] }
    }

    pub fn samples(&self) -> usize {
        self.layouts[BATCH].shape[0]
    }

    pub fn add_axis(&mut self, size: usize, strides: [isize; 2]) {
        for (layout, stride) in self.layouts.iter_mut().zip(strides) {
            layout.shape.push(size);
            layout.strides.push(stride);
        }
    }

    pub fn is_within(&self, graphs: [&Graph; 2]) -> bool {
        [BATCH, SINGLE].into_iter().all(|side| {
            let (low, high) = self.layouts[side].bounds();
            low >= 0 && (high as usize) < graphs[side][self.nodes[side]].len()
        })
    }

    /// The same claim in its fewest axes and a fixed order, so that equal claims compare equal.
    pub fn simplified(&self) -> Self {
        let [batch, single] = &self.layouts;
        let moves = |&axis: &usize| batch.strides[axis] != 0 || single.strides[axis] != 0;
        let axes = (1..batch.rank()).filter(moves).collect();
        let reach = |axis: usize| (batch.strides[axis].abs(), single.strides[axis].abs());
        let mut order = sorting::sorted(axes, |a: &usize, b| reach(*b).cmp(&reach(*a)));
        order.insert(0, 0);
        let mut layouts = [batch.permuted(&order), single.permuted(&order)];
        coalesce(&mut layouts, 1);
        Self { nodes: self.nodes, layouts }
    }

    /// The `unit` of a claim on whole buffers that implies this one; 0 if the buffers have to be equal.
    pub fn unit(&self, graphs: [&Graph; 2]) -> Option<usize> {
        let [batch_len, single_len] = [BATCH, SINGLE].map(|side| graphs[side][self.nodes[side]].len());
        let unit = usize::try_from(self.layouts[BATCH].strides[0]).ok()?;
        if unit == 0 {
            return (batch_len == single_len && self.layouts[BATCH] == self.layouts[SINGLE]).then_some(0);
        }
        if batch_len != self.samples() * single_len || !single_len.is_multiple_of(unit) {
            return None;
        }
        let pitch = (self.samples() * unit) as isize;
        let shape = [single_len / unit, unit];
        let first_sample = Layout { shape: shape[..].into(), strides: [pitch, 1][..].into(), offset: 0 };
        let mut placed = self.clone();
        placed.look_through(SINGLE, &first_sample)?;
        let [batch, single] = &placed.layouts;
        (batch.offset == single.offset && batch.strides[1..] == single.strides[1..]).then_some(unit)
    }

    /// Moves one side from a node's elements to those that they are read from. `operand` has the node's shape.
    pub fn look_through(&mut self, side: usize, operand: &Layout) -> Option<()> {
        let mut merged = [Layout::dense(&operand.shape), operand.clone()];
        coalesce(&mut merged, 0);
        let [dense, operand] = &merged;
        self.split_along(side, &dense.shape);
        self.layouts[side] = compose(&self.layouts[side], dense, operand)?;
        Some(())
    }

    /// Splits axes so that, on one side, each moves along a single axis of a node of this shape.
    pub fn split_along(&mut self, side: usize, shape: &[usize]) {
        for boundary in Layout::dense(shape).strides {
            self.split_at(side, boundary as usize);
        }
    }

    /// Splits each axis, but that of the samples, which on one side runs across multiples of `boundary`.
    fn split_at(&mut self, side: usize, boundary: usize) {
        for axis in (1..self.layouts[side].rank()).rev() {
            let size = self.layouts[side].shape[axis];
            let step = self.layouts[side].strides[axis].unsigned_abs();
            let inner = if step > 0 && boundary.is_multiple_of(step) { boundary / step } else { size };
            if inner > 1 && inner < size && size.is_multiple_of(inner) {
                for layout in &mut self.layouts {
                    split_axis(layout, axis, inner);
                }
            }
        }
    }
}

/// With a first axis that stays in place.
fn repeated(layout: &Layout, times: usize) -> Layout {
    let mut layout = layout.clone();
    layout.shape.insert(0, times);
    layout.strides.insert(0, 0);
    layout
}

/// Makes two axes of one. The second has size `inner`.
fn split_axis(layout: &mut Layout, axis: usize, inner: usize) {
    let stride = layout.strides[axis];
    layout.shape[axis] /= inner;
    layout.strides[axis] *= inner as isize;
    layout.shape.insert(axis + 1, inner);
    layout.strides.insert(axis + 1, stride);
}

/// Where `operand` has the elements that `view` picks from `dense`. `None` if a step of the view carries over from
/// one of their axes into the next, which strides cannot express.
fn compose(view: &Layout, dense: &Layout, operand: &Layout) -> Option<Layout> {
    let coordinates = |position: isize| -> Axes<isize> {
        dense.axes().map(|(size, stride)| position / stride % size as isize).collect()
    };
    let distance = |moves: &[isize]| moves.iter().zip(&operand.strides).map(|(count, stride)| count * stride).sum();
    let start = coordinates(view.offset);
    let mut lowest = start.clone();
    let mut highest = start.clone();
    let mut strides = Axes::new();
    for (size, stride) in view.axes() {
        let moves = coordinates(stride);
        for (axis, count) in moves.iter().enumerate() {
            let reach = count * (size as isize - 1);
            lowest[axis] += reach.min(0);
            highest[axis] += reach.max(0);
        }
        strides.push(distance(&moves));
    }
    let fits = (0..dense.rank()).all(|axis| lowest[axis] >= 0 && highest[axis] < dense.shape[axis] as isize);
    let start: isize = distance(&start);
    fits.then(|| Layout { shape: view.shape.clone(), strides, offset: operand.offset + start })
}

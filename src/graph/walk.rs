//! Sees through a view of a map to the map's own inputs.

use super::{Axes, Layout, View};

/// The axis of `grid` that a stride moves along, and by how many of its elements.
pub fn step_along(grid: &Layout, stride: isize) -> Option<(usize, isize)> {
    let axis = grid.strides.iter().position(|&unit| unit <= stride.abs())?;
    (stride % grid.strides[axis] == 0).then(|| (axis, stride / grid.strides[axis]))
}

/// A reader's loops as a path through the coordinates of its source.
pub struct Walk {
    start: Axes<usize>,
    shape: Axes<usize>,
    /// For each loop, the source's axis that it moves along and the step; `None` if it stays in place.
    moves: Axes<Option<(usize, isize)>>,
}

impl Walk {
    /// `None` if some coordinate would carry into the next.
    pub fn of(layout: &Layout, grid: &Layout) -> Option<Self> {
        let start: Axes<usize> = grid.axes().map(|(size, unit)| (layout.offset / unit) as usize % size).collect();
        let mut reach: Axes<(isize, isize)> = start.iter().map(|&at| (at as isize, at as isize)).collect();
        let mut moves = Axes::new();
        for (size, stride) in layout.axes() {
            moves.push(if stride == 0 { None } else { Some(step_along(grid, stride)?) });
            if let Some((axis, step)) = moves[moves.len() - 1] {
                let distance = step * (size as isize - 1);
                reach[axis] = (reach[axis].0 + distance.min(0), reach[axis].1 + distance.max(0));
            }
        }
        let inside = reach.iter().zip(&grid.shape).all(|(&(low, high), &size)| low >= 0 && high < size as isize);
        inside.then(|| Self { start, shape: layout.shape.clone(), moves })
    }

    /// An input of the source, as the reader's loops meet it.
    pub fn through(&self, view: &View) -> View {
        let strides = self.moves.iter().map(|step| step.map_or(0, |(axis, by)| view.layout.strides[axis] * by));
        let offset = view.layout.position(&self.start) as isize;
        View { node: view.node, layout: Layout { shape: self.shape.clone(), strides: strides.collect(), offset } }
    }
}

//! Writes new tokens into a cache. Nothing else is copied if the result has the cache's own memory.

use super::kernel::{Context, Kernel};
use crate::graph::Node;

/// Sizes are in bytes. A row is all that follows one coordinate before the axis.
struct Append {
    rows: usize,
    pitch: usize,
    /// Of one place along the axis.
    place: usize,
    /// The first new place when there is no slack.
    last_start: usize,
    new_row: usize,
    new_offset: usize,
    slack_offset: isize,
}

pub fn prepare(node: &Node, axis: usize, end: usize) -> Box<dyn Kernel> {
    let place = node.shape[axis + 1..].iter().product::<usize>() * node.dtype.size();
    let new = &node.inputs[1].layout;
    Box::new(Append {
        rows: node.shape[..axis].iter().product(),
        pitch: node.shape[axis] * place,
        place,
        last_start: end - new.shape[axis],
        new_row: new.shape[axis] * place,
        new_offset: new.offset as usize * node.dtype.size(),
        slack_offset: node.inputs[2].layout.offset,
    })
}

impl Kernel for Append {
    fn name(&self) -> String {
        "append".into()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let cache = context.input::<u8>(0);
        let result = context.output::<u8>();
        // SAFETY: the cache and the result have one size, and the new places end within it whatever the slack.
        unsafe {
            if cache != result {
                cache.copy_to_nonoverlapping(result, self.rows * self.pitch);
            }
            let slack = context.input::<i64>(2).offset(self.slack_offset).read().clamp(0, self.last_start as i64);
            let first = result.add((self.last_start - slack as usize) * self.place);
            let new = context.input::<u8>(1).add(self.new_offset);
            for row in 0..self.rows {
                new.add(row * self.new_row).copy_to(first.add(row * self.pitch), self.new_row);
            }
        }
    }
}

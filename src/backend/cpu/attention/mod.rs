//! Attention: one kernel for blocks of queries, and one for the few queries of a decoder's step.

mod blocks;
mod few;

use super::gemm::Strided;
use super::kernel::{Context, Kernel, Target};
use crate::graph::{Attention, Layout, Node};

/// Of a cache line, which one prefetch brings.
const LINE_FLOATS: usize = 16;

pub fn prepare(node: &Node, op: Attention, target: Target) -> Box<dyn Kernel> {
    let (tensors, slack) = op.split_slack(&node.inputs);
    let operands = Operands {
        scale: op.scale,
        zeroes_empty_rows: op.zeroes_empty_rows,
        layouts: tensors.iter().map(|view| view.layout.clone()).collect(),
        slack_offset: slack.first().map(|view| view.layout.offset),
    };
    if few::suits(&operands) { few::prepare(operands, target) } else { blocks::prepare(operands, target) }
}

/// Heads are numbered through the whole batch.
struct Operands {
    scale: f32,
    zeroes_empty_rows: bool,
    /// Of the queries, keys, values and perhaps the mask.
    layouts: Vec<Layout>,
    slack_offset: Option<isize>,
}

impl Operands {
    /// The heads of queries in one sample.
    fn heads(&self) -> usize {
        self.layouts[0].shape[1]
    }

    fn all_heads(&self) -> usize {
        self.layouts[0].shape[0] * self.heads()
    }

    /// The heads of queries that one head of keys serves.
    fn group(&self) -> usize {
        self.heads() / self.layouts[1].shape[1]
    }

    fn query_count(&self) -> usize {
        self.layouts[0].shape[2]
    }

    /// Padding included.
    fn most_keys(&self) -> usize {
        self.layouts[1].shape[2]
    }

    /// The features of a key.
    fn depth(&self) -> usize {
        self.layouts[1].shape[3]
    }

    /// The features of a value.
    fn width(&self) -> usize {
        self.layouts[2].shape[3]
    }

    /// Whether a query whose weights have this sum gives zeros.
    fn gives_zeros(&self, total: f32) -> bool {
        self.zeroes_empty_rows && (total.is_nan() || total == 0.0)
    }

    /// The keys of this run: at least one.
    ///
    /// # Safety
    /// The context is that of the node.
    unsafe fn key_count(&self, context: &Context<'_>) -> usize {
        // SAFETY: the slack's view lies within its buffer.
        let slack = |offset| unsafe { context.input::<i64>(self.layouts.len()).offset(offset).read() };
        self.most_keys() - self.slack_offset.map_or(0, slack).clamp(0, self.most_keys() as i64 - 1) as usize
    }

    fn queries(&self, context: &Context<'_>, head: usize) -> Strided {
        Strided::of(context.input(0), &self.layouts[0], head)
    }

    /// The keys and the values.
    fn cache(&self, context: &Context<'_>, key_head: usize) -> [Strided; 2] {
        [1, 2].map(|input| Strided::of(context.input(input), &self.layouts[input], key_head))
    }

    fn mask(&self, context: &Context<'_>, head: usize) -> Option<Strided> {
        self.layouts.get(3).map(|layout| Strided::of(context.input(3), layout, head))
    }
}

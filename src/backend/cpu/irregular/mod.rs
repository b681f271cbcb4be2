//! The primitives whose memory accesses depend on the data.

mod nms;
mod region;
mod sequential;
mod sort;

use super::kernel::{Context, Kernel, Target};
use crate::Result;
use crate::graph::{Graph, Node, Op};

pub fn prepare(graph: &Graph, node: &Node, target: Target) -> Result<Box<dyn Kernel>> {
    let mut inputs = node.inputs.iter().enumerate().map(|(index, view)| Dense {
        index,
        offset: view.layout.offset as usize,
        shape: view.shape().to_vec(),
    });
    let mut next = || inputs.next().ok_or_else(|| error!(Internal, "{} lacks an input", node.op.name()));
    Ok(match node.op {
        Op::Sort { descending } => {
            let dtype = graph[node.inputs[0].node].dtype;
            Box::new(sort::Sort { descending, dtype, input: next()?, count: node.shape[1] })
        }
        Op::Nms(rule) => Box::new(nms::Suppression { rule, boxes: next()?, classes: next()?, count: node.shape[1] }),
        Op::RegionPool(mode) => {
            Box::new(region::RegionPool { mode, simd: target.simd, images: next()?, regions: next()? })
        }
        Op::Scatter(op) => {
            Box::new(sequential::Scatter { op, dtype: node.dtype, base: next()?, positions: next()?, updates: next()? })
        }
        Op::CumulativeSum => Box::new(sequential::CumulativeSum { dtype: node.dtype, input: next()? }),
        _ => bail!(Internal, "{} is not an irregular primitive", node.op.name()),
    })
}

/// A dense input.
struct Dense {
    index: usize,
    offset: usize,
    shape: Vec<usize>,
}

impl Dense {
    /// # Safety
    /// The context is that of the input's node, and `T` is its type.
    unsafe fn elements<'a, T>(&self, context: &Context<'a>) -> &'a [T] {
        // SAFETY: a view lies within its node's buffer, which nothing writes during the step.
        unsafe {
            std::slice::from_raw_parts(context.input::<T>(self.index).add(self.offset), self.shape.iter().product())
        }
    }
}

/// Row number `row` of the output, whose rows have `len` elements.
///
/// # Safety
/// The output has that row, `T` is its type, and nothing else touches the row while the slice lives.
unsafe fn output_row<'a, T>(context: &Context<'a>, row: usize, len: usize) -> &'a mut [T] {
    // SAFETY: passed on to the caller.
    unsafe { std::slice::from_raw_parts_mut(context.output::<T>().add(row * len), len) }
}

//! The primitives whose memory accesses depend on the data.

mod nms;
mod overlaps;
mod ranks;
mod region;
mod sequential;
mod sort;

use super::kernel::{Context, Kernel, Target};
use crate::Result;
use crate::graph::{DType, Graph, Node, Op, View};

pub fn prepare(graph: &Graph, node: &Node, target: Target) -> Result<Box<dyn Kernel>> {
    let mut inputs = (0..node.inputs.len()).map(|index| Dense::of(node, index));
    let mut next = || inputs.next().ok_or_else(|| error!(Internal, "{} lacks an input", node.op.name()));
    Ok(match node.op {
        Op::Sort { descending } => {
            let dtype = graph[node.inputs[0].node].dtype;
            Box::new(sort::Sort { descending, dtype, input: next()?, count: node.shape[1] })
        }
        Op::Nms(rule) => Box::new(nms::Suppression {
            rule,
            simd: target.simd,
            boxes: next()?,
            classes: next()?,
            count: node.shape[1],
        }),
        Op::SelectBoxes(rule) => Box::new(nms::Selection {
            rule,
            simd: target.simd,
            boxes: next()?,
            scores: next().map(|_| node.inputs[1].layout.clone())?,
            least_score: (node.inputs.len() > 2).then(next).transpose()?,
            most: node.shape[2],
        }),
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

/// If the node selects boxes by scores that are a copy, and can read them where they lie, that view.
pub fn scores_behind_copy(graph: &Graph, node: &Node) -> Option<View> {
    let (Op::SelectBoxes(_), [_, scores, _threshold]) = (&node.op, &node.inputs[..]) else { return None };
    let source = graph[scores.node].copied_view().filter(|view| graph[view.node].dtype == DType::F32)?;
    let layout = source.layout.reshaped(scores.shape()).filter(|_| graph.is_whole(scores))?;
    let classes = layout.shape[1];
    let has_rows_of_classes = classes > 1 && layout.strides[1] == 1 && layout.strides[2] >= classes as isize;
    has_rows_of_classes.then_some(View { node: source.node, layout })
}

/// A dense input.
pub struct Dense {
    pub index: usize,
    pub offset: usize,
    pub shape: Vec<usize>,
}

impl Dense {
    pub fn of(node: &Node, index: usize) -> Self {
        let layout = &node.inputs[index].layout;
        Self { index, offset: layout.offset as usize, shape: layout.shape.to_vec() }
    }

    /// The first element, if the context is that of the input's node and `T` is its type.
    #[inline(always)]
    pub fn start<T>(&self, context: &Context<'_>) -> *const T {
        context.input::<T>(self.index).wrapping_add(self.offset)
    }

    /// # Safety
    /// The context is that of the input's node, and `T` is its type.
    pub unsafe fn elements<'a, T>(&self, context: &Context<'a>) -> &'a [T] {
        // SAFETY: a view lies within its node's buffer, which nothing writes during the step.
        unsafe { std::slice::from_raw_parts(self.start(context), self.shape.iter().product()) }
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

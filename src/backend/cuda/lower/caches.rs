//! The launch that writes new tokens into a cache: a map whose result moves with the run's slack.

use super::expression::MapInput;
use super::map;
use crate::Result;
use crate::backend::cuda::launch::Launch;
use crate::backend::cuda::operand::Operand;
use crate::graph::{DType, Expr, Layout};

/// Where elements of the shape `added` go in a cache, if they come first.
pub fn new_places(cache: &[usize], axis: usize, added: &[usize]) -> Layout {
    let mut layout = Layout::dense(cache);
    layout.shape[axis] = added[axis];
    layout
}

/// What an `Append` adds: an expression over `shape`, whose elements in their order have the shape `added`.
pub struct Addition<'a> {
    pub expr: &'a Expr,
    pub sources: &'a [MapInput],
    pub dtype: DType,
    pub shape: &'a [usize],
    pub added: &'a [usize],
}

pub fn append(axis: usize, end: usize, new: &Addition, [cache, slack, out]: [&Operand; 3]) -> Result<Launch> {
    let shape = &out.layout.shape;
    let place: usize = shape[axis + 1..].iter().product();
    let layout = new_places(shape, axis, new.added).reshaped(new.shape);
    let layout =
        layout.ok_or_else(|| error!(Internal, "the new places of a cache do not have the shape of their map"))?;
    let mut parts = map::MapLaunch::new(new.expr, new.sources, new.dtype, &Operand { layout, ..*out }, false);
    parts.params.pointer(cache.address()).pointer(slack.address());
    let count = new.added[axis];
    parts.params.longs([out.layout.len(), shape[axis] * place, count * place, place, end - count]);
    parts.kernel = parts.kernel.define("APPENDS", true);
    Ok(parts.finish()?.labelled("append"))
}

//! Tensors that end in padding along an axis, so that one graph serves a range of lengths.
//!
//! The *slack* is one int64 that a run brings: how many of the last places along each padded axis are padding. What
//! those places hold is arbitrary.

use super::Value;
use crate::Result;
use crate::graph::{DType, Layout, Op, Scalar};

impl Value {
    /// The same value with `fill` in its padding along `axis`.
    pub fn cleared(&self, axis: usize, slack: &Value, fill: impl Into<Scalar>) -> Result<Value> {
        let size = self.size(axis)?;
        let places_left = self.builder.tabulate(DType::I64, &[size], |place| (size - place) as i64)?;
        self.keep_where(&slack.less(places_left.along(axis, self.rank())?)?, fill.into())
    }

    /// `new` after the true part of this value along its padded `axis`. The result has the same slack.
    pub fn append(&self, new: &Value, axis: usize, slack: &Value) -> Result<Value> {
        self.expect_dtype_of(new)?;
        let size = self.size(axis)?;
        let end = size + new.size(axis)?;
        let agrees = |other: usize| other == axis || new.shape()[other] == self.shape()[other];
        let fits = new.rank() == self.rank() && (0..self.rank()).all(agrees);
        ensure!(fits, InvalidModel, "cannot join {self:?} and {new:?} along axis {axis}");
        if new.is_empty() {
            return Ok(self.clone());
        }
        if let Some(cache) = self.with_room(axis).filter(|cache| cache.shape()[axis] >= end) {
            let stored = cache.stored_dtype();
            let is_usable = new.layout().is_dense() && new.stored_dtype() == stored;
            let new = if is_usable { new.clone() } else { new.store(stored)? };
            let inputs = [&cache, &new, slack].map(|input| input.view.clone()).into();
            let grown = self.builder.push(Op::Append { axis, end }, inputs, stored, cache.shape())?;
            return grown.labelled(self.dtype).slice(axis, 0..end);
        }
        let place = self.builder.iota(DType::I64, end, axis, self.rank())?;
        let place_in_new = place.add(slack)?.sub(size as i64)?;
        self.gather(&[(axis, &place)])?.keep_where(&place_in_new.less(0)?, new.gather(&[(axis, &place_in_new)])?)
    }

    /// The input or the result of an append of which this value is the first part along `axis`.
    pub fn with_room(&self, axis: usize) -> Option<Value> {
        let state = self.builder.0.borrow();
        let node = &state.graph[self.view.node];
        let whole = Layout::dense(&node.shape);
        let agrees = |(other, (size, stride)): (usize, (usize, isize))| {
            (other == axis || size == whole.shape[other]) && (size == 1 || stride == whole.strides[other])
        };
        let is_first_part = self.rank() == whole.rank()
            && self.layout().offset == 0
            && node.dtype == self.dtype
            && self.layout().axes().enumerate().all(agrees);
        (is_first_part && matches!(node.op, Op::Input | Op::Append { .. })).then(|| self.viewed(whole))
    }
}

//! Hands values from one graph to another, for a model that is lowered in stages.

use super::{Builder, Value};
use crate::Result;
use crate::graph::{DType, Layout, Tensor, View};

/// A computed constant up to this size may be a shape or a list of axes, so later graphs get it as a constant too.
const SMALL_CONSTANT_ELEMENTS: usize = 1024;

impl Value {
    pub fn view(&self) -> &View {
        &self.view
    }

    /// All of the buffer that it views, flat and in the type that is stored.
    pub fn buffer(&self) -> Value {
        let len = self.builder.0.borrow().graph[self.view.node].len();
        self.viewed(Layout::dense(&[len])).labelled(self.stored_dtype())
    }

    /// The reverse of [`Self::buffer`].
    pub fn seen_as(&self, layout: Layout, dtype: DType) -> Value {
        self.viewed(layout).labelled(dtype)
    }

    /// The buffer that it views, if that is a constant which is stored or small.
    pub fn known_buffer(&self) -> Result<Option<Tensor>> {
        let is_cheap = {
            let node = &self.builder.0.borrow().graph[self.view.node];
            !node.is_computed() || node.len() <= SMALL_CONSTANT_ELEMENTS
        };
        (self.is_constant() && is_cheap).then(|| self.builder.evaluate(self.view.node)).transpose()
    }

    /// Which of the graph's inputs it views, if any.
    pub fn input_index(&self) -> Option<usize> {
        self.builder.0.borrow().graph.inputs.binary_search_by_key(&self.view.node, |input| input.node).ok()
    }

    /// The same elements as all of a row-major buffer, and not a stored constant.
    pub fn in_own_buffer(&self) -> Result<Value> {
        let is_whole = self.builder.0.borrow().graph.is_whole(&self.view);
        if is_whole && !self.is_constant() {
            return Ok(self.viewed(Layout::dense(self.shape())));
        }
        self.store(self.dtype.widened())
    }
}

impl Builder {
    /// The graph's next output, which only a later graph reads.
    pub fn carry(&self, value: &Value) -> Result<usize> {
        let index = self.output("carried", value)?;
        self.0.borrow_mut().graph.outputs[index].is_carried = true;
        Ok(index)
    }
}

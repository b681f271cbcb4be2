//! What a plan for a range of cache lengths pads, and which of its outputs grow in the memory of an input.

use super::Port;
use super::network::Shape;
use crate::Result;
use crate::backend::cache_buffer::Rows;
use crate::graph::{Graph, Op};
use crate::import::{LengthRange, PaddedAxis};

pub(super) struct Padding {
    /// For each input of the model.
    pub inputs: Vec<Option<PaddedInput>>,
    /// For each output.
    pub outputs: Vec<Option<PaddedAxis>>,
    /// Whether even the outputs' shapes hold only if the plan's checks pass.
    pub has_guessed_a_branch: bool,
}

#[derive(Clone, Copy)]
pub(super) struct PaddedInput {
    pub padded: PaddedAxis,
    /// The output that is this input with more tokens.
    pub grows_into: Option<usize>,
}

impl Padding {
    /// For the optimised graph. It is `Unsupported` unless the outputs that grow are caches, and there are some.
    pub fn new(
        graph: &Graph,
        range: &LengthRange,
        outputs: Vec<Option<PaddedAxis>>,
        has_guessed_a_branch: bool,
    ) -> Result<Self> {
        let padded_input = |(shape, axis): &(Vec<usize>, Option<usize>)| {
            axis.map(|axis| PaddedInput { padded: PaddedAxis { axis, longest: shape[axis] }, grows_into: None })
        };
        let mut inputs: Vec<_> = range.inputs.iter().map(padded_input).collect();
        ensure!(outputs.iter().any(Option::is_some), Unsupported, "no output is a cache");
        for (index, output) in outputs.iter().enumerate() {
            let Some(PaddedAxis { axis, longest }) = *output else { continue };
            let node = &graph[graph.outputs[index].node];
            let Op::Append { axis: appended_axis, end } = node.op else { bail!(Unsupported, "an output is copied") };
            let source = graph.inputs.iter().position(|input| input.node == node.inputs[0].node);
            let input = source.and_then(|source| inputs.get_mut(source)?.as_mut());
            let is_continued = |input: &&mut PaddedInput| {
                let follows = input.padded.longest + node.inputs[1].shape()[axis] == end && end == longest;
                follows && input.padded.axis == axis && appended_axis == axis && input.grows_into.is_none()
            };
            input.filter(is_continued).ok_or_else(|| error!(Unsupported, "an output is no cache"))?.grows_into =
                Some(index);
        }
        Ok(Self { inputs, outputs, has_guessed_a_branch })
    }

    /// The true shape of an output, whose port is that of the plan.
    pub fn output_shape(&self, index: usize, port: &Port, slack: usize) -> Shape {
        let mut shape = Shape::from_slice(&port.shape);
        if let Some(PaddedAxis { axis, longest }) = self.outputs[index] {
            shape[axis] = longest - slack;
        }
        shape
    }
}

/// The rows of a plan's port, and the bytes of each place along the padded axis.
pub(super) fn rows_of(port: &Port, axis: usize) -> (Rows, usize) {
    let place_bytes = port.shape[axis + 1..].iter().product::<usize>() * port.dtype.size();
    (Rows { count: port.shape[..axis].iter().product(), pitch: port.shape[axis] * place_bytes }, place_bytes)
}

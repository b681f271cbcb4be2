//! What an importer hands to the runtime: a model's inputs and outputs, and a graph for each stage of a run.
//!
//! Every shape in a graph is a number. So where a shape or a branch depends on a value, the graph ends with that value
//! as its *question*, and the next stage is lowered once a run has given the answer. Most models have one stage.

use std::sync::Arc;

use crate::Result;
use crate::graph::{Graph, Port, Tensor};

/// A model with its inputs and outputs chosen.
pub struct Opened {
    pub signature: Signature,
    pub lowerer: Arc<dyn Lowerer>,
    /// For the shapes in the signature, if every input has one.
    pub first_stage: Option<Stage>,
}

pub struct Signature {
    pub inputs: Vec<InputSpec>,
    pub outputs: Vec<OutputSpec>,
    /// Whether a first stage has one more input: two int64, a key and a counter that no other run shares.
    pub draws_random_numbers: bool,
}

pub struct InputSpec {
    /// With its shape at creation or, if it has none, with 0 for each open size.
    pub port: Port,
    pub has_shape: bool,
    /// The sizes that the file fixes; `None` if not even the rank is.
    pub fixed_sizes: Option<Vec<Option<usize>>>,
    /// Whether it takes the shape of an output that feeds it.
    pub follows_source: bool,
    /// Whether an output depends on it.
    pub is_read: bool,
    /// Its value until the caller sets it; zeros if there is none.
    pub initial: Option<Tensor>,
}

pub struct OutputSpec {
    /// With its shape for the inputs' shapes at creation or, if that is not known, with 0 for each open size.
    pub port: Port,
    pub has_shape: bool,
}

impl InputSpec {
    pub fn accepts(&self, shape: &[usize]) -> bool {
        let fits = |(fixed, size): (&Option<usize>, &usize)| fixed.is_none_or(|fixed| fixed == *size);
        self.fixed_sizes.as_ref().is_none_or(|sizes| sizes.len() == shape.len() && sizes.iter().zip(shape).all(fits))
    }
}

pub trait Lowerer: Send + Sync {
    /// The first stage for inputs of these shapes. Its graph has the signature's inputs in their order, though one
    /// whose shape must follow from the others has the shape that does.
    fn first_stage(self: Arc<Self>, shapes: &[&[usize]]) -> Result<Stage>;

    /// For each input, the axis along which it may be a cache that runs append to; or nothing.
    fn cache_axes(&self) -> &[Option<usize>] {
        &[]
    }

    /// The whole model for every length of a range. It fails with `InvalidModel` where a narrower range may do.
    fn ranged_stage(self: Arc<Self>, _range: &LengthRange) -> Result<RangedStage> {
        bail!(Unsupported, "the model has no caches")
    }
}

/// The shapes of all runs whose caches have a length within some range.
pub struct LengthRange {
    /// For each input, its shape at the longest length, and the axis that grows with the caches.
    pub inputs: Vec<(Vec<usize>, Option<usize>)>,
    /// The longest length less the shortest.
    pub span: usize,
    /// The places that the graph's inputs have after the longest length, for new tokens.
    pub room: usize,
}

impl LengthRange {
    /// The least size of an axis that grows.
    pub const LEAST: usize = 2;
}

/// A graph whose growing inputs and outputs are padded. It has one more input, the slack: an int64 that tells how much
/// shorter than the longest length a run's is. Where one of its checks fails, its results mean nothing.
pub struct RangedStage {
    pub stage: Stage,
    pub outputs: Vec<Option<PaddedAxis>>,
    /// Whether one of the checks is that a branch is taken.
    pub has_guessed_a_branch: bool,
}

#[derive(Clone, Copy)]
pub struct PaddedAxis {
    pub axis: usize,
    /// Its true size at the longest length.
    pub longest: usize,
}

pub struct Stage {
    /// Its outputs are the model's if there is no sequel, and then those of `layer_count`.
    pub graph: Graph,
    /// How many of the graph's last outputs are layers for a monitor.
    pub layer_count: usize,
    pub sequel: Option<Sequel>,
}

/// How a run goes on after a stage.
pub struct Sequel {
    /// The next graph's inputs.
    pub tensors: Vec<Carried>,
    pub lists: Vec<CarriedList>,
    pub question: Question,
    /// For each output of the model, its shape if that is settled already.
    pub output_shapes: Vec<Option<Vec<usize>>>,
    /// Equal for sequels that lower to the same stage when they get the same answer, as the trips of a loop do.
    pub id: u128,
    pub rest: Arc<dyn Continuation>,
}

/// An input or an output of a stage's graph, by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Carried {
    Input(usize),
    Output(usize),
}

/// A [`TensorList`](super::TensorList): one that the stage was given, or a new one, with some outputs appended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CarriedList {
    pub earlier: Option<usize>,
    pub appended: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// The answer is the bytes of this output.
    Output(usize),
    /// The answer is the description of this list of the sequel. Its elements become the next graph's last input.
    List(usize),
}

pub trait Continuation: Send + Sync {
    fn next_stage(&self, answer: &[u8]) -> Result<Stage>;
}

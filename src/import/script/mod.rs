//! A model as straight-line code with jumps, which is lowered to graphs a stage at a time. It knows no file format.
//!
//! An importer writes the script once (`writer`). For each set of shapes, `walk` follows it and builds a graph until it
//! needs a value that only a run can tell. `suspension` then keeps what is still needed, to go on from there with each
//! answer. `rehearsal` follows the whole script on guessed answers, to find at creation what a run would meet.

mod item;
mod ranged;
mod refusals;
mod rehearsal;
mod suspension;
mod walk;
mod writer;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

pub use item::{Item, Padded, Sequence};
pub use ranged::{Lengths, Ranged, uneven, whole_numbers};
pub use rehearsal::Findings;
pub use writer::Writer;

use crate::graph::{Builder, DType, Tensor};
use crate::{Error, Result};

/// Holds one [`Item`] while the script is followed.
pub type Register = usize;

/// The register that stands for an input that is left out, and for an output that nothing reads.
pub const ABSENT: Register = 0;

pub struct Script {
    code: Vec<Instruction>,
    /// For each register.
    origins: Vec<Origin>,
    /// For each register, the positions in the code before which it holds something that is still to be read.
    lifetimes: Vec<Range<usize>>,
    inputs: Vec<ScriptInput>,
    outputs: Vec<(String, Register)>,
    /// Holds the key and the counter of the next random numbers.
    random_state: Option<Register>,
    /// The registers that a monitor is shown, with their names.
    layer_names: HashMap<Register, String>,
    /// As for [`Lowerer::cache_axes`](super::Lowerer::cache_axes).
    pub cache_axes: Vec<Option<usize>>,
}

struct ScriptInput {
    name: String,
    dtype: DType,
    initial: Option<Tensor>,
    register: Register,
}

enum Origin {
    /// Set by the code as it is followed.
    Variable,
    /// A weight with its name, or why we cannot hold it.
    Stored(Box<(Arc<str>, Result<Tensor>)>),
    /// Made from weights alone by the operation at this position. Each stage that reads it applies that itself, so
    /// the optimiser sees where a weight comes from.
    Derived(usize),
}

enum Instruction {
    Apply(Operation),
    /// Copies all at once.
    Move {
        from: Vec<Register>,
        to: Vec<Register>,
    },
    JumpUnless {
        condition: Register,
        target: usize,
    },
    Jump(usize),
    /// Heads a loop, and ends the stage unless `condition` is known to be false. The `carried` values lose what is
    /// known of them but their types and shapes, so that all trips share one plan.
    Trip {
        carried: Vec<Register>,
        condition: Register,
    },
    /// Appends a tensor to a sequence.
    Append {
        sequence: Register,
        tensor: Register,
        output: Register,
    },
    /// Turns a sequence, unless it is empty, into one tensor whose first axis counts its parts. `count` tells a
    /// rehearsal how many they are, where that is known before the loop.
    Stack {
        sequence: Register,
        count: Register,
    },
}

/// Lowers the items of an operation's inputs to those of its outputs.
pub type Lower = Box<dyn Fn(&Builder, Vec<Item>) -> Result<Vec<Item>, Halt> + Send + Sync>;

pub struct Operation {
    pub operator: Arc<str>,
    pub layer: Arc<str>,
    /// Or why the operator is refused, whatever its inputs.
    pub lower: Result<Lower, &'static str>,
    /// Whether `lower` minds the items that are [`Ranged`].
    pub follows_ranges: bool,
    pub inputs: Vec<Register>,
    pub outputs: Vec<Register>,
}

/// Why an operation was not lowered.
pub enum Halt {
    /// It must know the input with this index: the elements of a tensor, or the parts of a sequence.
    Needs(usize),
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Script {
    pub fn draws_random_numbers(&self) -> bool {
        self.random_state.is_some()
    }

    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(|(name, _)| name.as_str())
    }

    /// Whether the operation waits until its outputs are read.
    fn is_deferred(&self, operation: &Operation) -> bool {
        operation.outputs.iter().any(|&output| matches!(self.origins[output], Origin::Derived(_)))
    }
}

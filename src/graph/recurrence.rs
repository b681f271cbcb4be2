//! The description of [`Op::Recurrence`](super::Op::Recurrence): the time loop of one direction of a recurrent layer.

use super::Node;

/// ONNX's list, with its parameters `alpha` and `beta`. All but `ThresholdedRelu` pass NaN on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateFunction {
    Sigmoid,
    Tanh,
    Relu,
    /// `alpha * x + beta`
    Affine,
    /// `x` where it is positive, else `alpha * x`.
    LeakyRelu,
    /// `x` where it exceeds `alpha`, else 0.
    ThresholdedRelu,
    /// `alpha * tanh(beta * x)`
    ScaledTanh,
    /// `clamp(alpha * x + beta, 0, 1)`
    HardSigmoid,
    /// `alpha * (e^x - 1)` where `x` is negative, else `x`.
    Elu,
    /// `x / (1 + |x|)`
    Softsign,
    /// `ln(1 + e^x)`
    Softplus,
}

/// `function(min(max(x, -clip), clip))`
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GateActivation {
    pub function: GateFunction,
    pub alpha: f64,
    pub beta: f64,
    pub clip: f64,
}

impl From<GateFunction> for GateActivation {
    fn from(function: GateFunction) -> Self {
        Self { function, alpha: 1.0, beta: 0.0, clip: f64::INFINITY }
    }
}

/// `min(max(x, low), high)`, for each new memory of an LSTM.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryClip {
    pub low: f64,
    pub high: f64,
    /// Whether NaN becomes `low`.
    pub replaces_nan: bool,
}

/// A kind of cell. `gates` gives each gate's position among the blocks of rows of the weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    Simple {
        activation: GateActivation,
    },
    Lstm {
        /// Input, forget, output, candidate.
        gates: [usize; 4],
        /// For the gates, the candidate and the memory on its way out: usually sigmoid, tanh and tanh.
        activations: [GateActivation; 3],
        /// Whether the forget gate is one minus the input gate.
        coupled: bool,
        clip: Option<MemoryClip>,
    },
    Gru {
        /// Reset, update, candidate.
        gates: [usize; 3],
        /// For the gates and the candidate: usually sigmoid and tanh.
        activations: [GateActivation; 2],
        /// Whether the reset gate scales the state after its product with the weights, as cuDNN does, or before.
        reset_after: bool,
    },
}

impl Cell {
    pub fn gates(&self) -> &[usize] {
        match self {
            Self::Simple { .. } => &[0],
            Self::Lstm { gates, .. } => gates,
            Self::Gru { gates, .. } => gates,
        }
    }

    pub fn activations(&self) -> &[GateActivation] {
        match self {
            Self::Simple { activation } => std::slice::from_ref(activation),
            Self::Lstm { activations, .. } => activations,
            Self::Gru { activations, .. } => activations,
        }
    }

    /// Whether it carries a memory, or cell state, beside the state that it outputs.
    pub fn has_memory(&self) -> bool {
        matches!(self, Self::Lstm { .. })
    }

    /// Whether the state's bias stays apart from the input's.
    pub fn has_state_bias(&self) -> bool {
        matches!(self, Self::Gru { reset_after: true, .. })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Recurrence {
    pub cell: Cell,
    /// Whether it goes from the last time to the first.
    pub reverse: bool,
    pub has_peepholes: bool,
    pub has_projection: bool,
    pub has_lengths: bool,
}

/// Something for each input of a [`Recurrence`], in the inputs' order. The state's `width` is `hidden` unless it is
/// projected.
#[derive(Clone, Copy, Debug)]
pub struct RecurrenceInputs<T> {
    /// `[steps, batch, gates * hidden]`: what the layer's input and the biases add to each gate.
    pub gate_inputs: T,
    /// `[gates * hidden, width]`
    pub weights: T,
    /// `[batch, width]`, before the first step.
    pub state: T,
    /// `[batch, hidden]`, before the first step, if [`Cell::has_memory`].
    pub memory: Option<T>,
    /// `[gates * hidden]`, if [`Cell::has_state_bias`].
    pub state_bias: Option<T>,
    /// `[3, hidden]`, from an LSTM's memory to its input, forget and output gates.
    pub peepholes: Option<T>,
    /// `[width, hidden]`, from an LSTM's output to its state.
    pub projection: Option<T>,
    /// Int64 `[batch]`. From the time of its length on, a sequence keeps its state and outputs zeros.
    pub lengths: Option<T>,
}

impl<T> RecurrenceInputs<T> {
    pub fn into_vec(self) -> Vec<T> {
        let optional = [self.memory, self.state_bias, self.peepholes, self.projection, self.lengths];
        [self.gate_inputs, self.weights, self.state].into_iter().chain(optional.into_iter().flatten()).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrenceSizes {
    pub steps: usize,
    pub batch: usize,
    pub hidden: usize,
    pub width: usize,
}

impl RecurrenceSizes {
    /// Where the last state starts in the result.
    pub fn state_offset(&self) -> usize {
        self.steps * self.batch * self.width
    }

    /// Where the last memory starts in the result.
    pub fn memory_offset(&self) -> usize {
        self.state_offset() + self.batch * self.width
    }
}

impl Recurrence {
    /// Gives each input its role. `input` is called with the index of each.
    pub fn inputs<T>(&self, input: impl FnMut(usize) -> T) -> RecurrenceInputs<T> {
        let mut inputs = (0..).map(input);
        let mut next = || inputs.next().expect("the indices do not end");
        RecurrenceInputs {
            gate_inputs: next(),
            weights: next(),
            state: next(),
            memory: self.cell.has_memory().then(&mut next),
            state_bias: self.cell.has_state_bias().then(&mut next),
            peepholes: self.has_peepholes.then(&mut next),
            projection: self.has_projection.then(&mut next),
            lengths: self.has_lengths.then(&mut next),
        }
    }

    pub fn sizes(&self, node: &Node) -> RecurrenceSizes {
        let gate_inputs = node.inputs[0].shape();
        let hidden = gate_inputs[2] / self.cell.gates().len();
        RecurrenceSizes { steps: gate_inputs[0], batch: gate_inputs[1], hidden, width: node.inputs[1].shape()[1] }
    }

    /// The position in the sequence that step number `step` of `steps` reads and writes.
    pub fn time(&self, step: usize, steps: usize) -> usize {
        if self.reverse { steps - 1 - step } else { step }
    }

    /// Whether a step has a second product, which needs the whole of the first: a projection, or the candidate of a GRU
    /// that resets its state beforehand.
    pub fn has_second_product(&self) -> bool {
        self.has_projection || matches!(self.cell, Cell::Gru { reset_after: false, .. })
    }
}

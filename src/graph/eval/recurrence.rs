//! [`Op::Recurrence`](crate::graph::Op::Recurrence), in float64.

use super::scalar::binary_float;
use crate::Result;
use crate::graph::{
    BinaryOp, Cell, DType, GateActivation, GateFunction, MemoryClip, Node, Recurrence, RecurrenceInputs,
    RecurrenceSizes, Tensor,
};

fn bounded(x: f64, low: f64, high: f64) -> f64 {
    binary_float(BinaryOp::Min, binary_float(BinaryOp::Max, x, low), high)
}

fn activate(GateActivation { function, alpha, beta, clip }: GateActivation, x: f64) -> f64 {
    let x = bounded(x, -clip, clip);
    match function {
        GateFunction::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        GateFunction::Tanh => x.tanh(),
        GateFunction::Relu => bounded(x, 0.0, f64::INFINITY),
        GateFunction::Affine => alpha * x + beta,
        GateFunction::LeakyRelu => binary_float(BinaryOp::PRelu, x, alpha),
        GateFunction::ThresholdedRelu if x > alpha => x,
        GateFunction::ThresholdedRelu => 0.0,
        GateFunction::ScaledTanh => alpha * (beta * x).tanh(),
        GateFunction::HardSigmoid => bounded(alpha * x + beta, 0.0, 1.0),
        GateFunction::Elu if x < 0.0 => alpha * x.exp_m1(),
        GateFunction::Elu => x,
        GateFunction::Softsign => x / (1.0 + x.abs()),
        GateFunction::Softplus => bounded(x, 0.0, f64::INFINITY) + (-x.abs()).exp().ln_1p(),
    }
}

fn clipped(clip: MemoryClip, x: f64) -> f64 {
    if clip.replaces_nan && x.is_nan() { clip.low } else { bounded(x, clip.low, clip.high) }
}

/// The product of row number `row` of a matrix with a vector.
fn dot(matrix: &[f64], row: usize, vector: &[f64]) -> f64 {
    matrix[row * vector.len()..].iter().zip(vector).map(|(a, b)| a * b).sum()
}

/// A recurrence with its inputs, to be taken a step at a time.
pub struct Stepper<'a> {
    pub recurrence: &'a Recurrence,
    pub sizes: RecurrenceSizes,
    /// The lengths among them are not read.
    pub inputs: RecurrenceInputs<&'a [f64]>,
    pub lengths: Option<&'a [i64]>,
}

impl Stepper<'_> {
    /// The vectors of `hidden` numbers that a step needs as scratch space.
    pub const SCRATCH_VECTORS: usize = 2;

    /// Puts the initial states into the result, where the steps update them.
    pub fn start(&self, result: &mut [f64]) {
        let (state, memory) = result[self.sizes.state_offset()..].split_at_mut(self.inputs.state.len());
        state.copy_from_slice(self.inputs.state);
        memory.copy_from_slice(self.inputs.memory.unwrap_or_default());
    }

    pub fn step(&self, step: usize, result: &mut [f64], scratch: &mut [f64]) {
        let RecurrenceSizes { steps, batch, hidden, width } = self.sizes;
        let time = self.recurrence.time(step, steps);
        let (outputs, states) = result.split_at_mut(self.sizes.state_offset());
        let (states, memories) = states.split_at_mut(batch * width);
        for (row, state) in states.chunks_mut(width).enumerate() {
            let position = time * batch + row;
            let output = &mut outputs[position * width..][..width];
            if self.lengths.is_some_and(|lengths| time as i64 >= lengths[row]) {
                output.fill(0.0);
                continue;
            }
            let gate_inputs = &self.inputs.gate_inputs[position * self.recurrence.cell.gates().len() * hidden..];
            let memory = memories.get_mut(row * hidden..).unwrap_or_default();
            self.advance(gate_inputs, state, memory, scratch);
            output.copy_from_slice(state);
        }
    }

    /// Takes one sequence one step further.
    fn advance(&self, gate_inputs: &[f64], state: &mut [f64], memory: &mut [f64], scratch: &mut [f64]) {
        let hidden = self.sizes.hidden;
        let (fresh, reset_state) = scratch[..Self::SCRATCH_VECTORS * hidden].split_at_mut(hidden);
        let from_input = |gate: usize, unit: usize| gate_inputs[gate * hidden + unit];
        let from_state = |gate: usize, unit: usize, state: &[f64]| {
            let row = gate * hidden + unit;
            dot(self.inputs.weights, row, state) + self.inputs.state_bias.map_or(0.0, |bias| bias[row])
        };
        let sum = |gate: usize, unit: usize| from_input(gate, unit) + from_state(gate, unit, state);
        match self.recurrence.cell {
            Cell::Simple { activation } => {
                for (unit, fresh) in fresh.iter_mut().enumerate() {
                    *fresh = activate(activation, sum(0, unit));
                }
            }
            Cell::Lstm { gates, activations: [gate, candidate, output], coupled, clip } => {
                for (unit, (fresh, memory)) in fresh.iter_mut().zip(memory).enumerate() {
                    let open = |index: usize, memory: f64| {
                        let peep = self.inputs.peepholes.map_or(0.0, |weights| weights[index * hidden + unit] * memory);
                        activate(gate, sum(gates[index], unit) + peep)
                    };
                    let admit = open(0, *memory);
                    let retain = if coupled { 1.0 - admit } else { open(1, *memory) };
                    let mixed = retain * *memory + admit * activate(candidate, sum(gates[3], unit));
                    *memory = clip.map_or(mixed, |clip| clipped(clip, mixed));
                    *fresh = open(2, *memory) * activate(output, *memory);
                }
            }
            Cell::Gru { gates: [reset, update, new], activations: [gate, candidate], reset_after } => {
                for (unit, reset_state) in reset_state.iter_mut().enumerate() {
                    let scaled = if reset_after { from_state(new, unit, state) } else { state[unit] };
                    *reset_state = activate(gate, sum(reset, unit)) * scaled;
                }
                for (unit, fresh) in fresh.iter_mut().enumerate() {
                    let remembered = if reset_after { reset_state[unit] } else { from_state(new, unit, reset_state) };
                    let proposed = activate(candidate, from_input(new, unit) + remembered);
                    *fresh = proposed + activate(gate, sum(update, unit)) * (state[unit] - proposed);
                }
            }
        }
        for (unit, state) in state.iter_mut().enumerate() {
            *state = self.inputs.projection.map_or_else(|| fresh[unit], |projection| dot(projection, unit, fresh));
        }
    }
}

pub(super) fn evaluate(recurrence: &Recurrence, node: &Node, inputs: &[Tensor]) -> Result<Tensor> {
    let doubles = inputs.iter().map(|input| input.cast(DType::F64)).collect::<Result<Vec<_>>>()?;
    let stepper = Stepper {
        recurrence,
        sizes: recurrence.sizes(node),
        inputs: recurrence.inputs(|index| doubles[index].elements()),
        lengths: recurrence.inputs(|index| &inputs[index]).lengths.map(Tensor::elements),
    };
    let mut scratch = vec![0.0; Stepper::SCRATCH_VECTORS * stepper.sizes.hidden];
    let result = Tensor::build(DType::F64, &node.shape, |bytes| {
        stepper.start(bytes.elements_mut());
        for step in 0..stepper.sizes.steps {
            stepper.step(step, bytes.elements_mut(), &mut scratch);
        }
        Ok(())
    })?;
    result.cast(node.dtype)
}

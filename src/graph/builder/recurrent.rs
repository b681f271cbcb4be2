//! Recurrent layers, unrolled over time. The inputs of all steps are projected in one product.

use super::Value;
use crate::Result;

/// An element-wise function that a cell applies.
pub type Transform<'a> = &'a dyn Fn(&Value) -> Result<Value>;

/// A kind of cell. `gates` gives each gate's position among the blocks of rows of the weights.
#[derive(Clone, Copy)]
pub enum Cell<'a> {
    Simple {
        activation: Transform<'a>,
    },
    Lstm {
        /// Input, forget, candidate, output.
        gates: [usize; 4],
        /// For the gates, the candidate and the output: usually sigmoid, tanh and tanh.
        activations: [Transform<'a>; 3],
        /// `[hidden]` each, from the cell state to the input, forget and output gates.
        peepholes: Option<[&'a Value; 3]>,
        /// Whether the forget gate is one minus the input gate.
        coupled: bool,
        /// Applied to each new cell state.
        clip: Option<Transform<'a>>,
        /// `[output, hidden]`.
        projection: Option<&'a Value>,
    },
    Gru {
        /// Reset, update, candidate.
        gates: [usize; 3],
        /// For the gates and the candidate: usually sigmoid and tanh.
        activations: [Transform<'a>; 2],
        /// Whether the reset gate scales the state after its product with the weights, as cuDNN does, or before.
        reset_after: bool,
    },
}

/// One direction of one layer.
pub struct Recurrent<'a> {
    pub cell: Cell<'a>,
    /// `[gates * hidden, features]`.
    pub input_weights: &'a Value,
    /// `[gates * hidden, output]`.
    pub state_weights: &'a Value,
    /// `[gates * hidden]` each, for the input and the state.
    pub biases: Option<[&'a Value; 2]>,
    /// `[batch]`. Past its length a sequence keeps its state, and outputs zeros.
    pub lengths: Option<&'a Value>,
    pub reverse: bool,
}

impl Recurrent<'_> {
    /// Runs over `[time, batch, features]` from the states `[batch, output]` and, for an LSTM, `[batch, hidden]`.
    /// Gives `[time, batch, output]` and the last states.
    pub fn run(&self, sequence: &Value, initial: &[Value]) -> Result<(Value, Vec<Value>)> {
        let [steps, batch, _] = sequence.dims()?;
        let expected = if matches!(self.cell, Cell::Lstm { .. }) { 2 } else { 1 };
        let fits =
            initial.len() == expected && initial.iter().all(|state| state.rank() == 2 && state.shape()[0] == batch);
        ensure!(fits, InvalidModel, "initial states {initial:?} do not fit the sequence {sequence:?}");
        let mut projected = sequence.dense()?.matmul(&self.input_weights.transposed()?)?;
        if let Some([input_bias, state_bias]) = self.biases {
            let stays_with_state = matches!(self.cell, Cell::Gru { reset_after: true, .. });
            projected =
                projected.add(if stays_with_state { input_bias.clone() } else { input_bias.add(state_bias)? })?;
        }
        let weights = self.state_weights.widened()?;
        let mut states = initial.to_vec();
        let mut outputs = Vec::new();
        for step in 0..steps {
            let time = if self.reverse { steps - 1 - step } else { step };
            let mut next = self.step(&projected.at(0, time)?, &weights, &states)?;
            let mut output = next[0].clone();
            if let Some(lengths) = self.lengths {
                let running = lengths.to_wide()?.greater(time as i64)?.along(0, 2)?;
                output = output.keep_where(&running, 0)?;
                next =
                    next.iter().zip(&states).map(|(new, old)| new.keep_where(&running, old)).collect::<Result<_>>()?;
            }
            outputs.push(output);
            states = next;
        }
        if self.reverse {
            outputs.reverse();
        }
        Ok((Value::stack(&outputs, 0)?, states))
    }

    fn step(&self, input: &Value, weights: &Value, states: &[Value]) -> Result<Vec<Value>> {
        let state = &states[0];
        let recur = |state: &Value, weights: &Value| state.matmul(&weights.transposed()?);
        match self.cell {
            Cell::Simple { activation } => Ok(vec![activation(&recur(state, weights)?.add(input)?)?]),
            Cell::Lstm { gates, activations: [gate, candidate, output], peepholes, coupled, clip, projection } => {
                let sums = recur(state, weights)?.add(input)?;
                let open = |position: usize, peephole: usize, memory: &Value| {
                    let sum = block(&sums, 1, position, 4)?;
                    gate(&peepholes.map_or(Ok(sum.clone()), |weights| sum.add(memory.mul(weights[peephole])?))?)
                };
                let admit = open(gates[0], 0, &states[1])?;
                let retain = if coupled { admit.subtracted_from(1.0)? } else { open(gates[1], 1, &states[1])? };
                let memory = retain.mul(&states[1])?.add(admit.mul(candidate(&block(&sums, 1, gates[2], 4)?)?)?)?;
                let memory = clip.map_or(Ok(memory.clone()), |clip| clip(&memory))?;
                let hidden = open(gates[3], 2, &memory)?.mul(output(&memory)?)?;
                Ok(vec![projection.map_or(Ok(hidden.clone()), |weights| recur(&hidden, weights))?, memory])
            }
            Cell::Gru { gates: [reset, update, new], activations: [gate, candidate], reset_after } => {
                let mut recurred = recur(state, weights)?;
                if let (true, Some([_, bias])) = (reset_after, self.biases) {
                    recurred = recurred.add(bias)?;
                }
                let open = |position| gate(&block(input, 1, position, 3)?.add(block(&recurred, 1, position, 3)?)?);
                let remembered = if reset_after {
                    open(reset)?.mul(block(&recurred, 1, new, 3)?)?
                } else {
                    recur(&open(reset)?.mul(state)?, &block(weights, 0, new, 3)?)?
                };
                let proposed = candidate(&remembered.add(block(input, 1, new, 3)?)?)?;
                Ok(vec![proposed.add(open(update)?.mul(state.sub(&proposed)?)?)?])
            }
        }
    }
}

/// One of `count` equal blocks along an axis.
fn block(value: &Value, axis: usize, position: usize, count: usize) -> Result<Value> {
    let size = value.size(axis)? / count;
    value.reshape_axes(axis..axis + 1, &[count, size])?.at(axis, position)
}

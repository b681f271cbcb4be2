//! Recurrent layers: one product over the inputs of all steps, and then the time loop.

use super::Value;
use crate::Result;
use crate::graph::{Cell, DType, Op, Recurrence, RecurrenceInputs, RecurrenceSizes, element_count};

/// One direction of one layer. The state's `width` is `hidden` unless it is projected.
pub struct Recurrent<'a> {
    pub cell: Cell,
    /// `[gates * hidden, features]`.
    pub input_weights: &'a Value,
    /// `[gates * hidden, width]`.
    pub state_weights: &'a Value,
    /// `[gates * hidden]` each, for the input and the state.
    pub biases: Option<[&'a Value; 2]>,
    /// `[hidden]` each, from an LSTM's memory to its input, forget and output gates.
    pub peepholes: Option<[Value; 3]>,
    /// `[width, hidden]`, from an LSTM's output to its state.
    pub projection: Option<&'a Value>,
    /// `[batch]`. Past its length a sequence keeps its state, and outputs zeros.
    pub lengths: Option<&'a Value>,
    pub reverse: bool,
}

impl Recurrent<'_> {
    /// Runs over `[time, batch, features]` from the states `[batch, width]` and, for an LSTM, `[batch, hidden]`.
    /// Gives `[time, batch, width]` and the last states.
    pub fn run(&self, sequence: &Value, initial: &[Value]) -> Result<(Value, Vec<Value>)> {
        let [steps, batch, _] = sequence.dims()?;
        let dtype = sequence.dtype();
        ensure!(dtype.is_float(), InvalidModel, "a recurrent layer needs floats, not {dtype}");
        let has_memory = self.cell.has_memory();
        let states = 1 + usize::from(has_memory);
        ensure!(initial.len() == states, InvalidModel, "it needs {states} initial states, and has {initial:?}");
        let is_plain = self.peepholes.is_none() && self.projection.is_none();
        ensure!(has_memory || is_plain, InvalidModel, "only an LSTM has peepholes or a projection");

        let hidden = self.state_weights.size(0)? / self.cell.gates().len();
        let width = self.projection.map_or(Ok(hidden), |projection| projection.size(0))?;
        ensure!((width == 0) == (hidden == 0), InvalidModel, "cannot project {hidden} units to {width}");
        let sizes = RecurrenceSizes { steps, batch, hidden, width };
        let inputs = self.inputs(sequence, initial, sizes)?;
        let outputs_shape = [steps, batch, width];
        if element_count(&outputs_shape)? == 0 {
            return Ok((sequence.builder.full(dtype, &outputs_shape, 0)?, initial.to_vec()));
        }

        let recurrence = Recurrence {
            cell: self.cell,
            reverse: self.reverse,
            has_peepholes: self.peepholes.is_some(),
            has_projection: self.projection.is_some(),
            has_lengths: self.lengths.is_some(),
        };
        let inputs = inputs.into_vec();
        let len = sizes.memory_offset() + initial.get(1).map_or(0, Value::len);
        let op = Op::Recurrence(Box::new(recurrence));
        let result = sequence.builder.compute(op, &inputs.iter().collect::<Vec<_>>(), dtype, &[len])?;
        let part = |start: usize, shape: &[usize]| result.slice_by(0, start, shape.iter().product(), 1)?.reshape(shape);
        let starts = [sizes.state_offset(), sizes.memory_offset()];
        let last = initial.iter().zip(starts).map(|(state, start)| part(start, state.shape()));
        Ok((part(0, &outputs_shape)?, last.collect::<Result<_>>()?))
    }

    fn inputs(&self, sequence: &Value, initial: &[Value], sizes: RecurrenceSizes) -> Result<RecurrenceInputs<Value>> {
        let RecurrenceSizes { steps, batch, hidden, width } = sizes;
        let rows = self.cell.gates().len() * hidden;
        let checked = |value: &Value, role: &str, shape: &[usize]| {
            sequence.expect_dtype_of(value)?;
            ensure!(value.shape() == shape, InvalidModel, "expected {role} of shape {shape:?}, found {value:?}");
            value.dense()
        };

        let mut gate_inputs = sequence.dense()?.matmul(&self.input_weights.transposed()?)?;
        let has_state_bias = self.cell.has_state_bias();
        let state_bias = match self.biases {
            Some([input_bias, state_bias]) => {
                let bias = if has_state_bias { input_bias.clone() } else { input_bias.add(state_bias)? };
                gate_inputs = gate_inputs.add(bias)?;
                state_bias.clone()
            }
            None => sequence.builder.full(sequence.dtype(), &[rows], 0)?,
        };
        let peepholes = self.peepholes.as_ref().map(|parts| Value::stack(parts, 0)).transpose()?;
        let whole_lengths = |lengths: &Value| {
            let whole = if lengths.dtype().is_float() { lengths.ceil()? } else { lengths.clone() };
            whole.convert(DType::I64)?.broadcast_to(&[batch])?.dense()
        };
        Ok(RecurrenceInputs {
            gate_inputs: checked(&gate_inputs, "gate inputs", &[steps, batch, rows])?,
            weights: checked(self.state_weights, "state weights", &[rows, width])?,
            state: checked(&initial[0], "an initial state", &[batch, width])?,
            memory: initial.get(1).map(|memory| checked(memory, "an initial memory", &[batch, hidden])).transpose()?,
            state_bias: has_state_bias.then(|| checked(&state_bias, "a bias", &[rows])).transpose()?,
            peepholes: peepholes.map(|weights| checked(&weights, "peepholes", &[3, hidden])).transpose()?,
            projection: self
                .projection
                .map(|weights| checked(weights, "a projection", &[width, hidden]))
                .transpose()?,
            lengths: self.lengths.map(whole_lengths).transpose()?,
        })
    }
}

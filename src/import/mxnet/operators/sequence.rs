//! Recurrent layers, and operators on sequences of different lengths.

use super::{Attributes, Layer, Operator, multi, op};
use crate::Result;
use crate::graph::{Cell, DType, GateActivation, GateFunction, MemoryClip, Recurrent, Value, element_count};
use crate::import::mxnet::inference::Shapes;

pub const OPERATORS: &[Operator] = &[
    multi("RNN _npx_rnn", rnn)
        .with(
            "mode state_size num_layers bidirectional p state_outputs projection_size lstm_state_clip_min \
             lstm_state_clip_max lstm_state_clip_nan use_sequence_length",
        )
        .outputs("output state state_cell")
        .weights(1..2)
        .infer(infer_states),
    op("SequenceLast", last).with("use_sequence_length axis").infer(infer_lengths),
    op("SequenceMask _npx_sequence_mask", mask).with("use_sequence_length value axis").infer(infer_lengths),
    op("SequenceReverse", reverse).with("use_sequence_length axis").infer(infer_lengths),
];

/// The sizes of a stack of recurrent layers.
struct Stack {
    mode: &'static str,
    layers: usize,
    directions: usize,
    hidden: usize,
    projection: Option<usize>,
}

/// The parameters of one direction of one layer.
struct Parameters {
    input_weights: Value,
    state_weights: Value,
    projection: Option<Value>,
    biases: [Value; 2],
}

impl Stack {
    fn of(attributes: &Attributes) -> Result<Self> {
        let mode = attributes.required_choice("mode", &["lstm", "gru", "rnn_tanh", "rnn_relu"])?;
        let projection = attributes.optional("projection_size")?;
        if projection.is_some() && mode != "lstm" {
            return Err(attributes.invalid("projection_size", "only an LSTM projects its state"));
        }
        let layers = attributes.positive("num_layers", None)?;
        let hidden = attributes.positive("state_size", None)?;
        Ok(Self { mode, layers, directions: 1 + usize::from(attributes.flag("bidirectional")?), hidden, projection })
    }

    fn output_width(&self) -> usize {
        self.projection.unwrap_or(self.hidden)
    }

    fn state_shapes(&self, batch: usize) -> Vec<[usize; 3]> {
        let widths = &[self.output_width(), self.hidden][..if self.mode == "lstm" { 2 } else { 1 }];
        widths.iter().map(|&width| [self.layers * self.directions, batch, width]).collect()
    }

    fn gate_rows(&self) -> Result<usize> {
        let gates = match self.mode {
            "lstm" => 4,
            "gru" => 3,
            _ => 1,
        };
        element_count(&[gates, self.hidden])
    }

    /// One vector holds the weights of every layer and direction, and then their biases.
    fn unpack(&self, packed: &Value, features: usize) -> Result<Vec<Parameters>> {
        let rows = self.gate_rows()?;
        let width = self.output_width();
        let count = self.layers * self.directions;
        let too_few = || error!(InvalidModel, "{} parameters are too few for these sizes", packed.len());
        let bias_start = packed.len().checked_sub(element_count(&[count, 2, rows])?).ok_or_else(too_few)?;
        let biases = packed.slice(0, bias_start..packed.len())?.reshape(&[count, 2, rows])?;
        let mut position = 0;
        let mut matrix = |shape: [usize; 2]| {
            let start = position;
            position += element_count(&shape)?;
            if position > bias_start { Err(too_few()) } else { packed.slice(0, start..position)?.reshape(&shape) }
        };
        let mut parameters = Vec::new();
        for index in 0..count {
            let input_weights =
                matrix([rows, if index < self.directions { features } else { self.directions * width }])?;
            let state_weights = matrix([rows, width])?;
            let projection = self.projection.map(|size| matrix([size, self.hidden])).transpose()?;
            let biases = [biases.at(0, index)?.at(0, 0)?, biases.at(0, index)?.at(0, 1)?];
            parameters.push(Parameters { input_weights, state_weights, projection, biases });
        }
        ensure!(position == bias_start, InvalidModel, "{} parameters are too many for these sizes", packed.len());
        Ok(parameters)
    }

    fn cell(&self, clip: Option<MemoryClip>) -> Cell {
        let sigmoid = GateActivation::from(GateFunction::Sigmoid);
        let tanh = GateActivation::from(GateFunction::Tanh);
        match self.mode {
            "lstm" => Cell::Lstm { gates: [0, 1, 3, 2], activations: [sigmoid, tanh, tanh], coupled: false, clip },
            "gru" => Cell::Gru { gates: [0, 1, 2], activations: [sigmoid, tanh], reset_after: true },
            "rnn_tanh" => Cell::Simple { activation: tanh },
            _ => Cell::Simple { activation: GateFunction::Relu.into() },
        }
    }
}

fn memory_clip(attributes: &Attributes) -> Result<Option<MemoryClip>> {
    let low: Option<f64> = attributes.optional("lstm_state_clip_min")?;
    let high: Option<f64> = attributes.optional("lstm_state_clip_max")?;
    let replaces_nan = attributes.flag("lstm_state_clip_nan")?;
    let clip = MemoryClip { low: low.unwrap_or(f64::NEG_INFINITY), high: high.unwrap_or(f64::INFINITY), replaces_nan };
    Ok(low.or(high).map(|_| clip))
}

/// The length of the vector that [`Stack::unpack`] takes apart.
pub fn parameter_count(attributes: &Attributes, features: usize) -> Result<usize> {
    let stack = Stack::of(attributes)?;
    let rows = stack.gate_rows()?;
    let width = stack.output_width();
    let Stack { layers, directions, hidden, .. } = stack;
    let parts = [
        element_count(&[directions, rows, features])?,
        element_count(&[directions, layers - 1, rows, directions, width])?,
        element_count(&[directions, layers, rows, width])?,
        element_count(&[directions, layers, stack.projection.unwrap_or(0), hidden])?,
        element_count(&[directions, layers, 2, rows])?,
    ];
    Ok(parts.into_iter().fold(0, usize::saturating_add))
}

fn infer_states(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    if let [_, batch, _] = shapes.input(0)[..] {
        let states = Stack::of(attributes)?.state_shapes(batch);
        for (position, shape) in (2..).zip(&states) {
            shapes.fill_input(position, shape);
        }
        shapes.fill_input(2 + states.len(), &[batch]);
    }
    Ok(())
}

fn rnn(n: &Layer) -> Result<Vec<Value>> {
    let stack = Stack::of(n)?;
    let [_, batch, features] = n.data()?.dims()?;
    let parameters = stack.unpack(&n.operand(1)?.flatten()?, features)?;
    let initial = (2..).zip(stack.state_shapes(batch)).map(|(position, shape)| n.shaped(position, "a state", &shape));
    let initial = initial.collect::<Result<Vec<_>>>()?;
    let lengths = n.flag("use_sequence_length")?.then(|| n.input(2 + initial.len())).transpose()?;
    let cell = stack.cell(memory_clip(n)?);

    let mut sequence = n.data()?.clone();
    let mut outputs = Vec::new();
    let mut finals = vec![Vec::new(); initial.len()];
    for (index, Parameters { input_weights, state_weights, projection, biases }) in parameters.iter().enumerate() {
        let layer = Recurrent {
            cell,
            input_weights,
            state_weights,
            biases: Some(biases.each_ref()),
            peepholes: None,
            projection: projection.as_ref(),
            lengths,
            reverse: index % stack.directions == 1,
        };
        let states = initial.iter().map(|state| state.at(0, index)).collect::<Result<Vec<_>>>()?;
        let (output, states) = layer.run(&sequence, &states)?;
        for (all, state) in finals.iter_mut().zip(states) {
            all.push(state);
        }
        outputs.push(output);
        if outputs.len() == stack.directions {
            sequence = Value::concat(&std::mem::take(&mut outputs), 2)?;
        }
    }
    let finals = if n.flag("state_outputs")? { &finals[..] } else { &[] };
    [Ok(sequence)].into_iter().chain(finals.iter().map(|states| Value::stack(states, 0))).collect()
}

fn infer_lengths(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    let batch_axis = usize::from(attributes.get("axis", 0i64)? == 0);
    if let Some(&batch) = shapes.input(0).get(batch_axis) {
        shapes.fill_input(1, &[batch]);
    }
    Ok(())
}

/// The axis of time and, if the layer has them, the int64 lengths along the axis of the batch.
fn time_and_lengths(n: &Layer) -> Result<(usize, Option<Value>)> {
    let time = usize::from(n.choice("axis", &["0", "1"])? == "1");
    if !n.flag("use_sequence_length")? {
        return Ok((time, None));
    }
    let x = n.data()?;
    let lengths = n.input(1)?;
    Ok((time, Some(lengths.cast(DType::I64)?.reshape(&[x.size(1 - time)?])?.along(1 - time, x.rank())?)))
}

fn last(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    match time_and_lengths(n)? {
        (time, None) => x.flip(time)?.at(time, 0),
        (time, Some(lengths)) => x.gather(&[(time, &lengths.sub(1)?)])?.squeeze(time),
    }
}

fn mask(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let (time, lengths) = time_and_lengths(n)?;
    let Some(lengths) = lengths else { return Ok(x.clone()) };
    x.keep_where(&n.builder.iota(DType::I64, x.size(time)?, time, x.rank())?.less(lengths)?, n.get("value", 0.0)?)
}

fn reverse(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let (time, lengths) = time_and_lengths(n)?;
    lengths.map_or_else(|| x.flip(time), |lengths| x.reverse_prefixes(time, &lengths))
}

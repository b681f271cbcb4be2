//! RNN, GRU and LSTM.

use super::Lowering::Many;
use super::Table;
use crate::Result;
use crate::graph::{Cell, GateActivation, GateFunction, Recurrent, Value};
use crate::import::onnx::call::{Call, present};

pub const OPERATORS: Table = &[
    ("GRU", Many(|call| recurrent(call, Kind::Gru))),
    ("LSTM", Many(|call| recurrent(call, Kind::Lstm))),
    ("RNN", Many(|call| recurrent(call, Kind::Simple))),
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Simple,
    Gru,
    Lstm,
}

/// The activations of every direction in turn. Each takes from the lists the parameters that it needs.
fn activations(call: &Call, defaults: &[&str], directions: usize) -> Result<Vec<GateActivation>> {
    let list = |name| call.attribute_or::<&[f32]>(name, &[]).map(|list| list.iter().map(|&number| f64::from(number)));
    let mut alphas = list("activation_alpha")?;
    let mut betas = list("activation_beta")?;
    let clip = call.attribute::<f64>("clip")?;
    let names: Vec<&str> = match call.attribute::<&[String]>("activations")? {
        Some(names) => names.iter().map(String::as_str).collect(),
        None => defaults.repeat(directions),
    };
    let expected = defaults.len() * directions;
    ensure!(names.len() >= expected, InvalidModel, "it needs {expected} activations, and has {names:?}");
    let mut activations = Vec::new();
    for (index, name) in names[..expected].iter().enumerate() {
        let mut alpha = |default| alphas.next().or(default);
        let mut beta = |default| betas.next().or(default);
        let unused = Some(0.0);
        let (function, alpha, beta) = match name.to_ascii_lowercase().as_str() {
            "relu" => (GateFunction::Relu, unused, unused),
            "tanh" => (GateFunction::Tanh, unused, unused),
            "sigmoid" => (GateFunction::Sigmoid, unused, unused),
            "affine" => (GateFunction::Affine, alpha(Some(1.0)), beta(Some(0.0))),
            "leakyrelu" => (GateFunction::LeakyRelu, alpha(Some(0.01)), unused),
            "thresholdedrelu" => (GateFunction::ThresholdedRelu, alpha(Some(1.0)), unused),
            "scaledtanh" => (GateFunction::ScaledTanh, alpha(None), beta(None)),
            "hardsigmoid" => (GateFunction::HardSigmoid, alpha(Some(0.2)), beta(Some(0.5))),
            "elu" => (GateFunction::Elu, alpha(Some(1.0)), unused),
            "softsign" => (GateFunction::Softsign, unused, unused),
            "softplus" => (GateFunction::Softplus, unused, unused),
            other => bail!(Unsupported, "attribute 'activations' holds '{other}'"),
        };
        activations.push(GateActivation {
            function,
            beta: present(beta, "activation_beta")?,
            alpha: present(alpha, "activation_alpha")?,
            // An LSTM's third activation reads the cell state, which is not clipped.
            clip: clip.filter(|_| index % defaults.len() < 2).unwrap_or(f64::INFINITY),
        });
    }
    Ok(activations)
}

/// An optional input, which must have this shape.
fn shaped(call: &Call, index: usize, role: &str, shape: &[usize]) -> Result<Option<Value>> {
    let value = call.optional_input(index)?;
    let found = value.map_or(shape, Value::shape);
    ensure!(found == shape, InvalidModel, "its input {role} has shape {found:?}, expected {shape:?}");
    Ok(value.cloned())
}

fn recurrent(call: &Call, kind: Kind) -> Result<Vec<Value>> {
    let (gates, defaults): (usize, &[&str]) = match kind {
        Kind::Simple => (1, &["tanh"]),
        Kind::Gru => (3, &["sigmoid", "tanh"]),
        Kind::Lstm => (4, &["sigmoid", "tanh", "tanh"]),
    };
    let options: [(_, &[bool]); 3] = [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let reversals = call.choice("direction", &options)?;
    let batch_first = call.flag("layout")?;
    let batch_second = |value: &Value| if batch_first { value.swap_axes(0, 1) } else { Ok(value.clone()) };
    let x = batch_second(call.input(0)?)?;
    let input_weights = call.input(1)?;
    let state_weights = call.input(2)?;
    let [_, batch, features] = x.dims()?;
    let [_, _, hidden] = state_weights.dims()?;
    let directions = reversals.len();
    let stated = call.attribute_or("hidden_size", hidden)?;
    ensure!(stated == hidden, InvalidModel, "attribute 'hidden_size' is {stated}, but the weights have {hidden}");
    shaped(call, 1, "W", &[directions, gates * hidden, features])?;
    shaped(call, 2, "R", &[directions, gates * hidden, hidden])?;
    let biases = shaped(call, 3, "B", &[directions, 2 * gates * hidden])?;
    let lengths = shaped(call, 4, "sequence_lens", &[batch])?;
    let peepholes = shaped(call, 7, "P", &[directions, 3 * hidden])?;
    let state_shape = if batch_first { [batch, directions, hidden] } else { [directions, batch, hidden] };
    let initial_state = |index| {
        let given = shaped(call, index, "initial state", &state_shape)?;
        batch_second(&given.map_or_else(|| call.builder.full(x.dtype(), &state_shape, 0), Ok)?)
    };
    let initial = (5..if kind == Kind::Lstm { 7 } else { 6 }).map(initial_state).collect::<Result<Vec<_>>>()?;
    let functions = activations(call, defaults, directions)?;

    // The sequence of outputs and then each last state, by direction.
    let mut results = vec![Vec::new(); 1 + initial.len()];
    for (direction, &reverse) in reversals.iter().enumerate() {
        let activation = |index: usize| functions[direction * defaults.len() + index];
        let parts = |value: &Option<Value>, count: usize| {
            let split = |value: &Value| {
                super::shapes::split_into(&value.at(0, direction)?, 0, &vec![value.size(1)? / count; count])
            };
            value.as_ref().map(split).transpose()
        };
        let biases = parts(&biases, 2)?;
        let peepholes = parts(&peepholes, 3)?;
        // ONNX orders an LSTM's gates input, output, forget, cell, and a GRU's update, reset, hidden.
        let cell = match kind {
            Kind::Simple => Cell::Simple { activation: activation(0) },
            Kind::Gru => Cell::Gru {
                gates: [1, 0, 2],
                activations: [0, 1].map(activation),
                reset_after: call.attribute_or("linear_before_reset", 0_i64)? != 0,
            },
            Kind::Lstm => Cell::Lstm {
                gates: [0, 2, 1, 3],
                activations: [0, 1, 2].map(activation),
                coupled: call.flag("input_forget")?,
                clip: None,
            },
        };
        let layer = Recurrent {
            cell,
            input_weights: &input_weights.at(0, direction)?,
            state_weights: &state_weights.at(0, direction)?,
            biases: biases.as_ref().map(|parts| [&parts[0], &parts[1]]),
            peepholes: peepholes.map(|parts| [0, 2, 1].map(|index| parts[index].clone())),
            projection: None,
            lengths: lengths.as_ref(),
            reverse,
        };
        let states = initial.iter().map(|state| state.at(0, direction)).collect::<Result<Vec<_>>>()?;
        let (outputs, states) = layer.run(&x, &states)?;
        for (list, value) in results.iter_mut().zip([outputs].into_iter().chain(states)) {
            list.push(value);
        }
    }
    let outputs = Value::stack(&results[0], 1)?;
    let outputs = if batch_first { outputs.move_axis(2, 0) } else { Ok(outputs) };
    [outputs].into_iter().chain(results[1..].iter().map(|states| batch_second(&Value::stack(states, 0)?))).collect()
}

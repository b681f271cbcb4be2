//! `_foreach`, `_while_loop` and `_cond`: how their inputs reach their subgraphs, and the shapes of their outputs.
//! What they compute is written into the model's script.

use super::{Operator, multi};
use crate::Result;
use crate::graph::Value;
use crate::import::mxnet::Network;
use crate::import::mxnet::attributes::Attributes;
use crate::import::mxnet::layer::Layer;
use crate::import::mxnet::lowering::lower_subgraph;

pub const OPERATORS: &[Operator] = &[
    multi("_foreach", foreach).with("num_outputs num_out_data in_state_locs in_data_locs remain_locs"),
    multi("_while_loop", while_loop)
        .with("num_outputs num_out_data max_iterations cond_input_locs func_input_locs func_var_locs"),
    multi("_cond", cond).with("num_outputs cond_input_locs then_input_locs else_input_locs"),
];

/// The operator's inputs that an attribute lists.
pub fn picked<T: Clone>(attributes: &Attributes, key: &str, inputs: &[T]) -> Result<Vec<T>> {
    let input = |position: usize| inputs.get(position).cloned().ok_or_else(|| attributes.invalid(key, "no such input"));
    attributes.list(key)?.into_iter().map(input).collect()
}

/// The inputs of `_foreach` are those that it scans, then its states, then those that every trip gets as they are.
pub struct Foreach {
    pub scanned: usize,
    pub states: usize,
    /// For each variable of the body, the input that it stands for.
    sources: Vec<usize>,
}

impl Foreach {
    pub fn new(attributes: &Attributes, inputs: usize) -> Result<Self> {
        let scanned: Vec<usize> = attributes.list("in_data_locs")?;
        let states: Vec<usize> = attributes.list("in_state_locs")?;
        let places = [&scanned[..], &states, &attributes.list("remain_locs")?].concat();
        let mut sources = vec![usize::MAX; inputs];
        for (input, &place) in places.iter().enumerate().filter(|&(_, &place)| place < inputs) {
            sources[place] = input;
        }
        let is_complete = places.len() == inputs && !scanned.is_empty() && !sources.contains(&usize::MAX);
        ensure!(is_complete, InvalidModel, "the places {places:?} do not fit its {inputs} inputs");
        Ok(Self { scanned: scanned.len(), states: states.len(), sources })
    }

    /// The body's variables, from what each input is within a trip.
    pub fn arguments<T: Clone>(&self, inputs: &[T]) -> Vec<T> {
        self.sources.iter().map(|&input| inputs[input].clone()).collect()
    }
}

/// Which inputs of `_while_loop` its condition and its body take, and which of them the body renews.
pub struct WhileLoop {
    condition_inputs: Vec<usize>,
    body_inputs: Vec<usize>,
    /// Among the body's variables.
    state_places: Vec<usize>,
}

impl WhileLoop {
    pub fn new(attributes: &Attributes, inputs: usize) -> Result<Self> {
        let all: Vec<usize> = (0..inputs).collect();
        let body_inputs = picked(attributes, "func_input_locs", &all)?;
        let state_places = picked(attributes, "func_var_locs", &(0..body_inputs.len()).collect::<Vec<_>>())?;
        Ok(Self { condition_inputs: picked(attributes, "cond_input_locs", &all)?, body_inputs, state_places })
    }

    pub fn initial_states<T: Clone>(&self, inputs: &[T]) -> Vec<T> {
        self.state_places.iter().map(|&place| inputs[self.body_inputs[place]].clone()).collect()
    }

    pub fn condition_arguments<T: Clone>(&self, inputs: &[T], states: &[T]) -> Vec<T> {
        let state_of = |input: usize| self.state_places.iter().position(|&place| self.body_inputs[place] == input);
        let argument = |&input: &usize| state_of(input).map_or(&inputs[input], |state| &states[state]).clone();
        self.condition_inputs.iter().map(argument).collect()
    }

    pub fn body_arguments<T: Clone>(&self, inputs: &[T], states: &[T]) -> Vec<T> {
        let mut arguments: Vec<T> = self.body_inputs.iter().map(|&input| inputs[input].clone()).collect();
        for (&place, state) in self.state_places.iter().zip(states) {
            arguments[place] = state.clone();
        }
        arguments
    }
}

fn results(layer: &Layer, subgraph: usize, arguments: &[Value]) -> Result<Vec<Value>> {
    let network: &Network =
        layer.subgraphs.get(subgraph).ok_or_else(|| error!(InvalidModel, "it lacks subgraph {subgraph}"))?;
    let nodes = lower_subgraph(network, layer.builder, arguments)?;
    Ok(network.symbol.heads.iter().map(|head| nodes[head.node].outputs[head.output].clone()).collect())
}

fn expect_alike(first: &[Value], second: &[Value], what: &str) -> Result<()> {
    let is_alike = |(a, b): (&Value, &Value)| a.shape() == b.shape() && a.dtype() == b.dtype();
    let agree = first.len() == second.len() && first.iter().zip(second).all(is_alike);
    ensure!(agree, InvalidModel, "{what} differ: {first:?} and {second:?}");
    Ok(())
}

fn expect_condition(results: &[Value]) -> Result<()> {
    ensure!(matches!(results, [only] if only.len() == 1), InvalidModel, "its condition is {results:?}, not one number");
    Ok(())
}

/// A loop's outputs: its body's first results stacked over the trips, and then its states.
fn loop_outputs(layer: &Layer, results: &[Value], states: &[Value], trips: usize) -> Result<Vec<Value>> {
    let gathered: usize = layer.required("num_out_data")?;
    expect_alike(results.get(gathered..).unwrap_or_default(), states, "the body's states and the first ones")?;
    let stack = |row: &Value| layer.builder.full(row.dtype(), &[&[trips], row.shape()].concat(), 0);
    results[..results.len() - states.len()].iter().map(stack).chain(states.iter().cloned().map(Ok)).collect()
}

/// Outside NumPy's mode a row of a vector is a vector of one element.
pub fn as_row(row: &Value, numpy_shapes: bool) -> Result<Value> {
    if row.rank() == 0 && !numpy_shapes { row.flatten() } else { Ok(row.clone()) }
}

fn foreach(layer: &Layer) -> Result<Vec<Value>> {
    let wiring = Foreach::new(layer, layer.inputs.len())?;
    let trips = layer.data()?.size(0)?;
    let mut inputs = layer.inputs.to_vec();
    for input in &mut inputs[..wiring.scanned] {
        ensure!(input.size(0)? == trips, InvalidModel, "it scans {input:?} for {trips} steps");
        *input = as_row(&layer.builder.full(input.dtype(), &input.shape()[1..], 0)?, layer.numpy_shapes)?;
    }
    let results = results(layer, 0, &wiring.arguments(&inputs))?;
    loop_outputs(layer, &results, &inputs[wiring.scanned..][..wiring.states], trips)
}

fn while_loop(layer: &Layer) -> Result<Vec<Value>> {
    let wiring = WhileLoop::new(layer, layer.inputs.len())?;
    let states = wiring.initial_states(layer.inputs);
    expect_condition(&results(layer, 0, &wiring.condition_arguments(layer.inputs, &states))?)?;
    let results = results(layer, 1, &wiring.body_arguments(layer.inputs, &states))?;
    loop_outputs(layer, &results, &states, layer.required("max_iterations")?)
}

fn cond(layer: &Layer) -> Result<Vec<Value>> {
    let side = |subgraph: usize, key: &str| results(layer, subgraph, &picked(layer, key, layer.inputs)?);
    expect_condition(&side(0, "cond_input_locs")?)?;
    let outputs = side(1, "then_input_locs")?;
    expect_alike(&outputs, &side(2, "else_input_locs")?, "the outputs of its branches")?;
    Ok(outputs)
}

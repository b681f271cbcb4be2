//! Writes the script of a symbol that has control flow, for the shapes that lowering has settled.

use std::sync::Arc;

use super::Network;
use super::lowering::{Lowered, lower_node, lower_subgraph, output_name};
use super::operators::control::{Foreach, WhileLoop, as_row, picked};
use super::selection::Selection;
use super::symbol::{Entry, Node};
use crate::Result;
use crate::graph::{Builder, DType, PadMode, Value};
use crate::import::Request;
use crate::import::script::{ABSENT, Item, Operation, Register, Script, Writer};

/// A register, and a value of the type and the shape that it will hold.
type Typed = (Register, Value);

fn registers(values: &[Typed]) -> Vec<Register> {
    values.iter().map(|(register, _)| *register).collect()
}

/// The values' types and shapes, in other registers.
fn moved(registers: &[Register], values: &[Typed]) -> Vec<Typed> {
    registers.iter().zip(values).map(|(&register, (_, value))| (register, value.clone())).collect()
}

/// `builder` and `lowered` are what lowering the selection gave.
pub fn write(
    network: &Arc<Network>,
    selection: &Selection,
    request: &Request,
    builder: &Builder,
    lowered: &[Lowered],
) -> Result<Script> {
    let mut scribe = Scribe { writer: Writer::new(), builder };
    let mut outputs = vec![Vec::new(); lowered.len()];
    for input in builder.inputs() {
        let register = scribe.writer.input(&input.port.name, input.port.dtype, input.initial.clone());
        outputs[network.symbol.variables[&*input.port.name]] = vec![register];
    }
    for (id, node) in selection.nodes().filter(|(_, node)| node.operator.is_none()) {
        let stored = request.replaced_weights.get(&*node.name).or_else(|| network.weights.get(&node.name));
        if let Some(tensor) = stored.filter(|_| outputs[id].is_empty()) {
            outputs[id] = vec![scribe.writer.weight(&node.name, Ok(tensor.clone()))];
        }
    }
    scribe.nodes(network, selection, lowered, &mut outputs)?;
    let named =
        |entry: Entry| (output_name(network, entry, outputs[entry.node].len()), outputs[entry.node][entry.output]);
    for (node, _) in selection.nodes().filter(|(_, node)| request.every_layer && node.operator.is_some()) {
        for (name, register) in (0..outputs[node].len()).map(|output| named(Entry { node, output })) {
            scribe.writer.name_layer(register, &name);
        }
    }
    Ok(scribe.writer.finish(selection.outputs.iter().copied().map(named).collect()))
}

struct Scribe<'a> {
    writer: Writer,
    /// Holds the values that only stand for shapes.
    builder: &'a Builder,
}

impl Scribe<'_> {
    /// Fills in the registers of each operator's outputs.
    fn nodes(
        &mut self,
        network: &Arc<Network>,
        selection: &Selection,
        lowered: &[Lowered],
        outputs: &mut [Vec<Register>],
    ) -> Result<()> {
        for (id, node) in selection.nodes() {
            let Some(operator) = network.operators[id] else { continue };
            let typed =
                |entry: &Entry| (outputs[entry.node][entry.output], lowered[entry.node].outputs[entry.output].clone());
            let inputs: Vec<Typed> = node.inputs.iter().take(operator.read_inputs).map(typed).collect();
            let subgraphs = &network.subgraphs[id];
            outputs[id] = match node.operator.as_deref() {
                Some("_foreach") => self.foreach(node, &subgraphs[0], &inputs, &lowered[id].outputs)?,
                Some("_while_loop") => self.while_loop(node, subgraphs, &inputs, &lowered[id].outputs)?,
                Some("_cond") => self.cond(node, subgraphs, &inputs)?,
                _ => self.layer(network, id, &lowered[id], registers(&inputs)),
            };
        }
        Ok(())
    }

    fn layer(&mut self, network: &Arc<Network>, id: usize, lowered: &Lowered, inputs: Vec<Register>) -> Vec<Register> {
        let node = &network.symbol.nodes[id];
        let network = network.clone();
        let inferred_shape = lowered.inferred_shape.clone();
        let lower = move |builder: &Builder, items: Vec<Item>| {
            let inputs = items.iter().map(|item| item.tensor().cloned()).collect::<Result<Vec<_>>>()?;
            let outputs = lower_node(&network, id, builder, &inputs, inferred_shape.as_deref())?;
            Ok(outputs.into_iter().map(Item::Tensor).collect())
        };
        let operation = Operation {
            operator: node.operator.as_deref().unwrap_or_default().into(),
            layer: node.name.clone(),
            follows_ranges: false,
            lower: Ok(Box::new(lower)),
            inputs,
            outputs: Vec::new(),
        };
        self.writer.apply(operation, lowered.outputs.iter().map(|_| true))
    }

    fn subgraph(&mut self, network: &Arc<Network>, arguments: &[Typed]) -> Result<Vec<Register>> {
        let values: Vec<Value> = arguments.iter().map(|(_, value)| value.clone()).collect();
        let lowered = lower_subgraph(network, self.builder, &values)?;
        let mut outputs = vec![Vec::new(); lowered.len()];
        for (id, (register, _)) in network.symbol.arguments().into_iter().zip(arguments) {
            outputs[id] = vec![*register];
        }
        let heads = &network.symbol.heads;
        self.nodes(network, &Selection::of(network, heads.clone()), &lowered, &mut outputs)?;
        Ok(heads.iter().map(|head| outputs[head.node][head.output]).collect())
    }

    /// Puts a loop's results in MXNet's order, with zeros for the trips that did not happen.
    fn loop_outputs(&mut self, node: &Node, results: &[Register], states: usize, outputs: &[Value]) -> Vec<Register> {
        let (states, stacks) = results.split_at(states);
        let filled = |(&stack, output): (&Register, &Value)| {
            let dtype = output.dtype();
            let shape = output.shape().to_vec();
            self.writer.compute(&node.name, &[stack], move |builder, items| {
                let Item::Tensor(rows) = &items[0] else { return builder.full(dtype, &shape, 0) };
                let mut widths = vec![(0, 0); shape.len()];
                widths[0].1 = (shape[0] - rows.size(0)?) as i64;
                rows.pad(&widths, PadMode::ZEROS)
            })
        };
        stacks.iter().zip(outputs).map(filled).chain(states.iter().copied()).collect()
    }

    fn foreach(
        &mut self,
        node: &Node,
        body: &Arc<Network>,
        inputs: &[Typed],
        outputs: &[Value],
    ) -> Result<Vec<Register>> {
        let wiring = Foreach::new(&node.attributes, inputs.len())?;
        let (scanned, rest) = inputs.split_at(wiring.scanned);
        let (states, unchanged) = rest.split_at(wiring.states);
        let gathered = outputs.len() - states.len();
        let (open, rows) = self.writer.begin_scan(&node.name, &registers(scanned), &registers(states), gathered);
        let numpy_shapes = body.symbol.numpy_shapes;
        let mut within = Vec::new();
        for (row, (_, whole)) in rows.into_iter().zip(scanned) {
            let row = self.writer.compute(&node.name, &[row], move |_, items| as_row(items[0].tensor()?, numpy_shapes));
            within.push((row, as_row(&self.builder.full(whole.dtype(), &whole.shape()[1..], 0)?, numpy_shapes)?));
        }
        within.extend(moved(&open.carried, states));
        within.extend_from_slice(unchanged);
        let mut results = self.subgraph(body, &wiring.arguments(&within))?;
        results.rotate_left(gathered);
        let results = self.writer.end_loop(open, ABSENT, &results)?;
        Ok(self.loop_outputs(node, &results, states.len(), outputs))
    }

    fn while_loop(
        &mut self,
        node: &Node,
        subgraphs: &[Arc<Network>],
        inputs: &[Typed],
        outputs: &[Value],
    ) -> Result<Vec<Register>> {
        let wiring = WhileLoop::new(&node.attributes, inputs.len())?;
        let states = wiring.initial_states(inputs);
        let gathered = outputs.len() - states.len();
        let most: i64 = node.attributes.required("max_iterations")?;
        let most = self.writer.compute(&node.name, &[], move |builder, _| builder.full(DType::I64, &[], most));
        let starts = self.subgraph(&subgraphs[0], &wiring.condition_arguments(inputs, &states))?[0];
        let open = self.writer.begin_loop(&node.name, most, starts, &registers(&states), gathered);
        let mut results =
            self.subgraph(&subgraphs[1], &wiring.body_arguments(inputs, &moved(&open.carried, &states)))?;
        results.rotate_left(gathered);
        let goes_on = self.subgraph(&subgraphs[0], &wiring.condition_arguments(inputs, &moved(&results, &states)))?[0];
        let results = self.writer.end_loop(open, goes_on, &results)?;
        Ok(self.loop_outputs(node, &results, states.len(), outputs))
    }

    fn cond(&mut self, node: &Node, subgraphs: &[Arc<Network>], inputs: &[Typed]) -> Result<Vec<Register>> {
        let arguments = |key: &str| picked(&node.attributes, key, inputs);
        let number = self.subgraph(&subgraphs[0], &arguments("cond_input_locs")?)?;
        let condition = self.writer.compute(&node.name, &number, |_, items| items[0].tensor()?.cast(DType::Bool));
        let branch = self.writer.begin_branch(condition);
        let results = self.subgraph(&subgraphs[1], &arguments("then_input_locs")?)?;
        let branch = self.writer.otherwise(branch, results);
        let results = self.subgraph(&subgraphs[2], &arguments("else_input_locs")?)?;
        self.writer.end_branch(branch, results)
    }
}

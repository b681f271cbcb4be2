//! Lowers the nodes of a symbol in order. A node whose shape is still open waits, with its readers, until a later
//! layer settles that shape.

use std::collections::{BTreeSet, HashMap};

use super::Network;
use super::inference::{self, Shapes};
use super::layer::Layer;
use super::operators::Operator;
use super::selection::{Role, Selection, name_list};
use super::symbol::{Entry, Node};
use super::weight_shapes;
use crate::graph::{Builder, DType, Tensor, Value};
use crate::import::Request;
use crate::{Error, Result};

/// How many of a layer's inputs a message describes.
const DESCRIBED_INPUTS: usize = 6;

/// What lowering has settled about a node.
#[derive(Default)]
pub struct Lowered {
    pub outputs: Vec<Value>,
    /// The shape that later layers gave it, if its attributes left that open.
    pub inferred_shape: Option<Vec<usize>>,
}

/// The graph, and each node in it. Control-flow operators give values of the right shapes, and no more.
pub fn lower(selection: &Selection, request: &Request) -> Result<(Builder, Vec<Lowered>)> {
    let mut lowering = Lowering::new(selection, request, Builder::new());
    lowering.add_listed_inputs()?;
    lowering.visit_all()?;
    lowering.ensure_complete()?;
    lowering.add_outputs()?;
    Ok((lowering.builder.clone(), lowering.into_nodes()))
}

/// Each node, where the listed shapes may leave some without outputs.
pub fn lower_what_follows(selection: &Selection, request: &Request) -> Result<Vec<Lowered>> {
    let mut lowering = Lowering::new(selection, request, Builder::new());
    lowering.add_listed_inputs()?;
    lowering.visit_all()?;
    Ok(lowering.into_nodes())
}

/// Each node of a control-flow operator's subgraph, with its variables bound to these values.
pub fn lower_subgraph(network: &Network, builder: &Builder, arguments: &[Value]) -> Result<Vec<Lowered>> {
    let selection = Selection::of(network, network.symbol.heads.clone());
    let request = Request::default();
    let mut lowering = Lowering::new(&selection, &request, builder.clone());
    let variables = network.symbol.arguments();
    let (expected, actual) = (variables.len(), arguments.len());
    ensure!(expected == actual, InvalidModel, "its subgraph has {expected} variables, and is given {actual} inputs");
    for (id, value) in variables.into_iter().zip(arguments) {
        lowering.states[id].outputs = Some(vec![value.clone()]);
    }
    lowering.visit_all()?;
    lowering.ensure_complete()?;
    for &head in &network.symbol.heads {
        lowering.value(head)?;
    }
    Ok(lowering.into_nodes())
}

/// Lowers one node from the values of its inputs.
pub fn lower_node(
    network: &Network,
    id: usize,
    builder: &Builder,
    inputs: &[Value],
    inferred_shape: Option<&[usize]>,
) -> Result<Vec<Value>> {
    let node = &network.symbol.nodes[id];
    let operator = network.operators[id].expect("it is a supported operator");
    builder.enter_layer(node.name.clone());
    operator.lower(&Layer {
        builder,
        name: &node.name,
        attributes: &node.attributes,
        inputs,
        inferred_shape,
        numpy_shapes: network.symbol.numpy_shapes || operator.is_numpy(),
        subgraphs: &network.subgraphs[id],
    })
}

/// The name that MXNet gives one of a node's `count` outputs.
pub fn output_name(network: &Network, entry: Entry, count: usize) -> String {
    let name = &network.symbol.nodes[entry.node].name;
    match network.operators[entry.node] {
        Some(operator) => format!("{name}_{}", operator.output_name(entry.output, count)),
        None => name.to_string(),
    }
}

struct Lowering<'a> {
    selection: &'a Selection<'a>,
    request: &'a Request,
    /// The types that the caller chose for inputs.
    dtypes: HashMap<&'a str, DType>,
    nodes: &'a [Node],
    builder: Builder,
    states: Vec<State>,
    /// Waiting nodes around which something has changed.
    queue: BTreeSet<usize>,
}

#[derive(Default)]
struct State {
    /// `None` while it waits.
    outputs: Option<Vec<Value>>,
    /// Whether it has no inputs, and waits for its readers to settle its shape.
    is_open: bool,
    /// What is known so far of the shape of its output.
    shape: Vec<usize>,
    waiting_readers: Vec<usize>,
}

impl<'a> Lowering<'a> {
    fn new(selection: &'a Selection<'a>, request: &'a Request, builder: Builder) -> Self {
        let nodes = &selection.network.symbol.nodes[..];
        let states = nodes.iter().map(|_| State::default()).collect();
        let dtypes = request.dtypes.iter().rev().map(|(name, dtype)| (name.as_str(), *dtype)).collect();
        Self { selection, request, dtypes, nodes, builder, states, queue: BTreeSet::new() }
    }

    fn visit_all(&mut self) -> Result<()> {
        for id in 0..self.nodes.len() {
            if self.selection.roles[id] != Role::Unused {
                self.visit(id)?;
            }
        }
        Ok(())
    }

    fn into_nodes(self) -> Vec<Lowered> {
        let lowered = |state: State| Lowered {
            outputs: state.outputs.unwrap_or_default(),
            inferred_shape: state.is_open.then_some(state.shape),
        };
        self.states.into_iter().map(lowered).collect()
    }

    fn operator(&self, id: usize) -> Option<&'static Operator> {
        self.selection.network.operators[id]
    }

    /// Listed names that the symbol lacks are ignored, as MXNet does.
    fn add_listed_inputs(&mut self) -> Result<()> {
        for (name, shape) in &self.request.shapes {
            match self.selection.network.symbol.variables.get(&**name) {
                Some(&id) if self.states[id].outputs.is_none() => {
                    self.states[id].outputs = Some(vec![self.input(name, shape)?]);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn stored(&self, name: &str) -> Option<&Tensor> {
        self.request.replaced_weights.get(name).or_else(|| self.selection.network.weights.get(name))
    }

    /// As in MXNet an input is float32 unless the caller says otherwise, whatever type the symbol declares.
    fn input(&self, name: &str, shape: &[usize]) -> Result<Value> {
        let stored = self.stored(name);
        let chosen = self.dtypes.get(name).copied();
        let dtype = chosen.or(stored.map(|tensor| tensor.dtype())).unwrap_or(DType::F32);
        let initial = stored.map(|tensor| tensor.reshaped(shape)?.cast(dtype)).transpose();
        let initial = initial.map_err(|error| error.context(format_args!("the stored value of input {name:?}")))?;
        self.builder.input(name, dtype, shape, initial)
    }

    fn visit(&mut self, id: usize) -> Result<()> {
        let node = &self.nodes[id];
        if self.states[id].outputs.is_some() {
            return Ok(());
        }
        let open_shape = match self.operator(id) {
            Some(operator) => {
                let open_shape = operator.open_shape(&node.attributes, self.selection.network.symbol.numpy_shapes);
                open_shape.map_err(|error| self.explain(id, error))?
            }
            None => match self.stored(&node.name) {
                Some(tensor) => {
                    self.builder.enter_layer(node.name.clone());
                    self.states[id].outputs = Some(vec![self.builder.constant(tensor.clone())?]);
                    return Ok(());
                }
                None => Some(inference::declared_shape(&node.attributes)),
            },
        };
        if let Some(shape) = open_shape {
            (self.states[id].is_open, self.states[id].shape) = (true, shape);
        }
        for input in &node.inputs {
            if self.states[input.node].outputs.is_none() {
                self.states[input.node].waiting_readers.push(id);
            }
        }
        self.advance(id)?;
        while let Some(id) = self.queue.pop_first() {
            self.advance(id)?;
        }
        Ok(())
    }

    /// Lowers a waiting node if it can be, and otherwise learns what it can about the shapes around it.
    fn advance(&mut self, id: usize) -> Result<()> {
        let node = &self.nodes[id];
        let state = &self.states[id];
        if state.outputs.is_some() || state.is_open && !inference::is_complete(&state.shape) {
            return Ok(());
        }
        let outputs = match self.operator(id) {
            None => vec![self.input(&node.name, &state.shape)?],
            Some(operator) => {
                if node.inputs.iter().any(|input| self.states[input.node].outputs.is_none()) {
                    self.infer(id, operator).map_err(|error| self.explain(id, error))?;
                }
                let read = &node.inputs[..node.inputs.len().min(operator.read_inputs)];
                if read.iter().any(|input| self.states[input.node].outputs.is_none()) {
                    return Ok(());
                }
                self.lower_layer(id, read).map_err(|error| self.explain(id, error))?
            }
        };
        self.states[id].outputs = Some(outputs);
        self.queue.extend(std::mem::take(&mut self.states[id].waiting_readers));
        Ok(())
    }

    fn lower_layer(&self, id: usize, read: &[Entry]) -> Result<Vec<Value>> {
        let inputs = read.iter().map(|&entry| self.value(entry).cloned()).collect::<Result<Vec<_>>>()?;
        let inferred_shape = self.states[id].is_open.then_some(&self.states[id].shape[..]);
        lower_node(self.selection.network, id, &self.builder, &inputs, inferred_shape)
    }

    fn value(&self, entry: Entry) -> Result<&Value> {
        let value = self.states[entry.node].outputs.as_ref().and_then(|outputs| outputs.get(entry.output));
        value.ok_or_else(|| {
            error!(InvalidModel, "node {:?} has no output {}", self.nodes[entry.node].name, entry.output)
        })
    }

    /// Whether the shape in the node's state is that of this output.
    fn is_tracked(&self, entry: Entry) -> bool {
        entry.output == 0 || self.operator(entry.node).is_some_and(Operator::is_split)
    }

    fn infer(&mut self, id: usize, operator: &Operator) -> Result<()> {
        let node = &self.nodes[id];
        let known = |&entry: &Entry| match self.value(entry) {
            Ok(value) => value.shape().to_vec(),
            Err(_) if self.is_tracked(entry) => self.states[entry.node].shape.clone(),
            Err(_) => Vec::new(),
        };
        let mut shapes =
            Shapes { inputs: node.inputs.iter().map(known).collect(), output: self.states[id].shape.clone() };
        if let Some(rule) = operator.rule {
            rule(&node.attributes, &mut shapes)?;
        }
        weight_shapes::infer(operator, &node.attributes, &mut shapes)?;
        for (&entry, shape) in node.inputs.iter().zip(&shapes.inputs) {
            if self.is_tracked(entry) {
                self.learn(entry.node, shape);
            }
        }
        self.learn(id, &shapes.output);
        Ok(())
    }

    fn learn(&mut self, id: usize, shape: &[usize]) {
        let state = &mut self.states[id];
        if state.outputs.is_none()
            && self.selection.roles[id] != Role::Unused
            && inference::fill(&mut state.shape, shape)
        {
            self.queue.insert(id);
            self.queue.extend(&state.waiting_readers);
        }
    }

    /// Names the layer and its inputs, since the fault may lie with any of them.
    fn explain(&self, id: usize, error: Error) -> Error {
        let node = &self.nodes[id];
        let describe =
            |&entry: &Entry| Some(format!("{:?} {:?}", self.nodes[entry.node].name, self.value(entry).ok()?));
        let inputs: Vec<String> = node.inputs.iter().filter_map(describe).take(DESCRIBED_INPUTS).collect();
        let name = &node.name;
        let operator = node.operator.as_deref().unwrap_or_default();
        let inputs = if inputs.is_empty() { String::new() } else { format!(" (its inputs: {})", inputs.join(", ")) };
        Error::new(error.code(), format!("{operator} {name:?}: {error}{inputs}"))
    }

    fn ensure_complete(&self) -> Result<()> {
        let open =
            self.selection.nodes().filter(|&(id, _)| self.states[id].is_open && self.states[id].outputs.is_none());
        let (inputs, layers): (Vec<_>, Vec<_>) = open.map(|(_, node)| node).partition(|node| node.operator.is_none());
        let names = |nodes: &[&Node]| name_list(&nodes.iter().map(|node| &*node.name).collect::<Vec<_>>());
        if !inputs.is_empty() {
            let listed = self.request.shapes.iter().map(|(name, _)| &**name);
            let variables = &self.selection.network.symbol.variables;
            let unknown: Vec<&str> = listed.filter(|&name| !variables.contains_key(name)).collect();
            let hint = if unknown.is_empty() { "" } else { "; it has no input named " };
            bail!(InvalidArgument, "the model needs a shape for {}{hint}{}", names(&inputs), name_list(&unknown));
        }
        ensure!(layers.is_empty(), InvalidModel, "no layer settles the shape of {}", names(&layers));
        Ok(())
    }

    fn add_outputs(&self) -> Result<()> {
        for &entry in &self.selection.outputs {
            self.add_output(entry)?;
        }
        for (id, _) in self.selection.nodes().filter(|(_, node)| self.request.every_layer && node.operator.is_some()) {
            if self.request.layer_inputs {
                self.add_layer_inputs(id)?;
            }
            for output in 0..self.states[id].outputs.as_ref().map_or(0, Vec::len) {
                self.add_output(Entry { node: id, output })?;
            }
        }
        Ok(())
    }

    fn add_output(&self, entry: Entry) -> Result<()> {
        let value = self.value(entry)?;
        let count = self.states[entry.node].outputs.as_ref().map_or(0, Vec::len);
        self.builder.enter_layer(self.nodes[entry.node].name.clone());
        self.builder.output(&output_name(self.selection.network, entry, count), value).map(drop)
    }

    /// As MXNet shows them to a monitor: each under the layer's name for it, and a variable first under its own.
    fn add_layer_inputs(&self, id: usize) -> Result<()> {
        let operator = self.operator(id).expect("it is a supported operator");
        let inputs = self.selection.network.symbol.written_inputs(id);
        for (position, &entry) in inputs.iter().enumerate() {
            let source = &self.nodes[entry.node];
            self.builder.enter_layer(source.name.clone());
            let value = match (self.value(entry), self.stored(&source.name)) {
                (Ok(value), _) => value.clone(),
                (Err(_), Some(unread)) => self.builder.constant(unread.clone())?,
                (Err(_), None) => continue,
            };
            if source.operator.is_none() {
                self.builder.output(&source.name, &value)?;
            }
            let name = format!("{}_{}", self.nodes[id].name, operator.input_name(position, inputs.len()));
            self.builder.output(&name, &value)?;
        }
        Ok(())
    }
}

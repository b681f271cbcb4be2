//! Writes the script of the nodes that the outputs need, with the functions that they call inlined.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use super::call::Call;
use super::operators::{self, Lowering};
use super::source::{Attribute, Body, Function, Node, Source};
use super::{caches, inputs};
use crate::Result;
use crate::graph::Builder;
use crate::import::script::{ABSENT, Halt, Item, Lower, Operation, Register, Script, Writer};
use crate::import::{InputSpec, Request, limits};

pub type Attributes<'a> = Vec<(&'a str, &'a Attribute)>;

pub fn translate(source: &Source, request: &Request) -> Result<(Arc<Script>, Vec<InputSpec>)> {
    let mut translator = Translator { source, request, writer: Writer::new(), nodes: 0, fields: 0 };
    let outputs = chosen_outputs(source, request)?;
    let (nodes, read) = translator.needed(&source.main, &outputs)?;
    let inputs = inputs::settle(source, request, &read)?;
    let mut scope = Scope::default();
    for (name, weight) in &request.replaced_weights {
        scope.registers.insert(name, translator.writer.weight(name, Ok(weight.clone())));
    }
    for InputSpec { port, initial, .. } in &inputs {
        scope.registers.insert(&port.name, translator.writer.input(&port.name, port.dtype, initial.clone()));
    }
    let results = translator.nodes(&source.main, &nodes, &outputs, &mut scope)?;
    for name in nodes.iter().filter(|_| request.every_layer).flat_map(|node| node.writes()) {
        translator.writer.name_layer(scope.get(name)?, name);
    }
    let mut script = translator.writer.finish(outputs.into_iter().map(str::to_owned).zip(results).collect());
    script.cache_axes = caches::cache_axes(source, &inputs);
    Ok((Arc::new(script), inputs))
}

/// An inner output is named as a value or, for a node's first result, as the node.
fn chosen_outputs<'a>(source: &'a Source, request: &Request) -> Result<Vec<&'a str>> {
    if request.outputs.is_empty() {
        return Ok(names(&source.main.outputs));
    }
    let nodes = &source.main.nodes;
    let find = |wanted: &String| {
        let value = nodes.iter().flat_map(Node::writes).find(|name| name == wanted);
        let name = value.or_else(|| nodes.iter().find(|node| node.name == *wanted)?.writes().next());
        name.ok_or_else(|| error!(InvalidArgument, "the model has no value or node named '{wanted}'"))
    };
    request.outputs.iter().map(find).collect()
}

fn names(list: &[String]) -> Vec<&str> {
    list.iter().map(String::as_str).collect()
}

/// The values of one graph or function call.
#[derive(Default)]
pub struct Scope<'a> {
    registers: HashMap<&'a str, Register>,
    /// The graph around a branch or a loop's body.
    outer: Option<&'a Scope<'a>>,
    /// The attributes that the function was called with.
    arguments: Option<&'a Attributes<'a>>,
    depth: usize,
}

impl Scope<'_> {
    fn get(&self, name: &str) -> Result<Register> {
        if name.is_empty() {
            return Ok(ABSENT);
        }
        let mut outwards = std::iter::successors(Some(self), |scope| scope.outer);
        let register = outwards.find_map(|scope| scope.registers.get(name));
        register.copied().ok_or_else(|| error!(InvalidModel, "nothing in the model gives the value '{name}'"))
    }
}

/// A node where it stands: with the registers of its inputs, and the attributes that a function's caller passed.
pub struct Site<'a> {
    pub node: &'a Node,
    pub layer: Arc<str>,
    pub inputs: Vec<Register>,
    pub attributes: Attributes<'a>,
    pub scope: &'a Scope<'a>,
}

pub struct Translator<'a> {
    source: &'a Source,
    request: &'a Request,
    pub writer: Writer,
    nodes: usize,
    fields: usize,
}

impl Translator<'_> {
    /// A few nested functions can stand for any number of nodes, so the limits hold for what is inlined too.
    fn count(&mut self, nodes: usize, fields: usize) -> Result<()> {
        self.nodes += nodes;
        self.fields += fields;
        let most = limits::SOURCE_NODES;
        let is_within = self.nodes <= most && self.fields <= limits::ONNX_FIELDS;
        ensure!(is_within, LimitExceeded, "functions expand past the limit of {most} nodes");
        Ok(())
    }

    /// The nodes that these outputs depend on, and the names that those read.
    fn needed<'a>(&mut self, body: &'a Body, outputs: &[&'a str]) -> Result<(Vec<&'a Node>, HashSet<&'a str>)> {
        let mut nodes = Vec::new();
        let mut read: HashSet<_> = outputs.iter().copied().collect();
        self.count(0, outputs.len())?;
        for node in body.nodes.iter().rev() {
            self.count(1, node.reads().count() + node.outputs.len() + node.attributes.len())?;
            if node.writes().any(|name| read.contains(name)) {
                read.extend(node.reads());
                nodes.push(node);
            }
        }
        nodes.reverse();
        Ok((nodes, read))
    }

    fn nodes<'a>(
        &mut self,
        body: &'a Body,
        nodes: &[&'a Node],
        outputs: &[&'a str],
        scope: &mut Scope<'a>,
    ) -> Result<Vec<Register>> {
        for name in nodes.iter().flat_map(|node| node.reads()).chain(outputs.iter().copied()) {
            if let Some(stored) = body.weights.get(name).filter(|_| !scope.registers.contains_key(name)) {
                scope.registers.insert(name, self.writer.weight(name, stored.clone()));
            }
        }
        for node in nodes {
            let place = || format!("{} '{}'", node.operator, node.name);
            let mut results = self.node(node, scope).map_err(|error| error.context(place()))?.into_iter();
            for name in &node.outputs {
                match results.next() {
                    _ if name.is_empty() => {}
                    Some(register) => drop(scope.registers.insert(name, register)),
                    None => bail!(InvalidModel, "{}: it has no output to give as '{name}'", place()),
                }
            }
        }
        outputs.iter().map(|name| scope.get(name)).collect()
    }

    fn node(&mut self, node: &Node, scope: &Scope<'_>) -> Result<Vec<Register>> {
        let inputs = node.inputs.iter().map(|name| scope.get(name)).collect::<Result<_>>()?;
        let attributes = resolved_attributes(node, scope);
        let mut site = Site { node, layer: node.name.as_str().into(), inputs, attributes, scope };
        let Some(lowering) = operators::find(&node.operator) else {
            return match self.source.functions.get(&node.operator) {
                Some(function) => self.call(function, site),
                None if node.operator.starts_with("com.microsoft.nchwc.") => {
                    Ok(self.apply(site, Err("it is laid out for one kind of CPU: save with ORT_ENABLE_EXTENDED")))
                }
                None => Ok(self.apply(site, Err("no such operator is built in"))),
            };
        };
        if operators::is_superseded(&node.operator, node.opset) {
            return Ok(self.apply(site, Err("its form in this opset is too old")));
        }
        match (lowering, node.operator.as_str(), &site.attributes[..]) {
            (Lowering::Control(write), ..) => return write(self, &site),
            // Half of the nodes of an exported model are these, and they need no work for each shape.
            (_, "Constant", [("value", Attribute::Tensor(tensor))]) if tensor.is_ok() => {
                return Ok(vec![self.writer.weight(&node.name, (**tensor).clone())]);
            }
            (Lowering::Random(_), ..) => site.inputs.insert(0, self.writer.random_state(&site.layer)),
            _ => {}
        }
        self.count(0, site.attributes.iter().map(|(_, value)| value.entries()).sum())?;
        let lower = lowerer(lowering, &site, !self.request.true_box_count);
        Ok(self.apply(site, Ok(lower)))
    }

    fn apply(&mut self, site: Site<'_>, lower: Result<Lower, &'static str>) -> Vec<Register> {
        let Site { node, layer, inputs, .. } = site;
        let operation = Operation {
            operator: node.operator.as_str().into(),
            layer,
            lower,
            follows_ranges: true,
            inputs,
            outputs: Vec::new(),
        };
        self.writer.apply(operation, node.outputs.iter().map(|name| !name.is_empty()))
    }

    fn call(&mut self, function: &Function, site: Site<'_>) -> Result<Vec<Register>> {
        let expected = function.inputs.len();
        let actual = site.inputs.len();
        ensure!(actual <= expected, InvalidModel, "the function takes {expected} inputs, not {actual}");
        self.count(0, expected + function.defaults.len())?;
        let mut arguments = site.attributes;
        arguments.extend(function.defaults.iter().map(|(name, value)| (name.as_str(), value)));
        let inputs = site.inputs.into_iter().chain(std::iter::repeat(ABSENT));
        let registers = names(&function.inputs).into_iter().zip(inputs).collect();
        let depth = site.scope.depth + 1;
        self.enter(&function.body, Scope { registers, outer: None, arguments: Some(&arguments), depth })
    }

    /// Writes a branch or a loop's body of the node, and gives its outputs.
    pub fn subgraph(&mut self, site: &Site<'_>, body: &Body, inputs: &[Register]) -> Result<Vec<Register>> {
        let expected = body.inputs.iter().filter(|name| !body.weights.contains_key(*name)).count();
        let actual = inputs.len();
        ensure!(expected == actual, InvalidModel, "its graph takes {expected} inputs, and is given {actual}");
        let registers = names(&body.inputs).into_iter().zip(inputs.iter().copied()).collect();
        let outer = site.scope;
        self.enter(body, Scope { registers, outer: Some(outer), arguments: outer.arguments, depth: outer.depth + 1 })
    }

    fn enter<'a>(&mut self, body: &'a Body, mut scope: Scope<'a>) -> Result<Vec<Register>> {
        let most = limits::ONNX_NESTING;
        ensure!(scope.depth <= most, LimitExceeded, "functions and subgraphs nest past the limit of {most} levels");
        let outputs = names(&body.outputs);
        let (nodes, _) = self.needed(body, &outputs)?;
        self.nodes(body, &nodes, &outputs, &mut scope)
    }
}

/// The node's attributes, with those of the function's caller in the place of references to them.
fn resolved_attributes<'a>(node: &'a Node, scope: &Scope<'a>) -> Attributes<'a> {
    let resolve = |(name, value): &'a (String, Attribute)| match value {
        Attribute::Reference(wanted) => {
            scope.arguments?.iter().find(|(name, _)| name == wanted).map(|&(_, value)| (name.as_str(), value))
        }
        _ => Some((name.as_str(), value)),
    };
    node.attributes.iter().filter_map(resolve).collect()
}

/// What lowers the node for each set of shapes. It keeps a node of its own, which refers to no caller.
fn lowerer(lowering: Lowering, site: &Site<'_>, may_show_padding: bool) -> Lower {
    let node = Node {
        name: site.node.name.clone(),
        operator: site.node.operator.clone(),
        opset: site.node.opset,
        inputs: Vec::new(),
        outputs: site.node.outputs.clone(),
        attributes: site.attributes.iter().map(|&(name, value)| (name.to_owned(), value.copy())).collect(),
        tables: OnceLock::new(),
    };
    Box::new(move |builder: &Builder, inputs: Vec<Item>| {
        let call = Call::new(builder.clone(), &node, inputs);
        let results = match lowering {
            _ if call.lengths().is_some() => operators::ranged::lower(&call, lowering),
            Lowering::One(lower) | Lowering::Random(lower) => lower(&call).map(|value| vec![Item::Tensor(value)]),
            Lowering::Many(lower) => lower(&call).map(|values| values.into_iter().map(Item::Tensor).collect()),
            Lowering::Items(lower) => lower(&call),
            Lowering::Control(_) => unreachable!("it is written into the script"),
        };
        if let Some(input) = call.needed_input() {
            return Err(Halt::Needs(input));
        }
        let mut results = results?;
        call.expect_all_read()?;
        if let Some(name) = node.outputs.iter().skip(results.len()).find(|name| !name.is_empty()) {
            return Err(error!(InvalidModel, "it has no output to give as '{name}'").into());
        }
        if let Some(Item::Padded(padded)) = results.first_mut() {
            padded.shows_padding &= may_show_padding;
        }
        Ok(results)
    })
}

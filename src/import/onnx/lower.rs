//! Walks the nodes that the outputs need, into the functions that they call and the branches that they take.

use std::collections::{HashMap, HashSet};

use super::call::{Attributes, Call, Item};
use super::inputs;
use super::operators::{self, Lowering};
use super::refusals::{Refusals, has_data_dependent_shape};
use super::source::{Attribute, Body, Function, Node, Source};
use crate::graph::{Builder, Graph};
use crate::import::Request;
use crate::import::limits;
use crate::{ErrorCode, Result};

const PADDING_REFUSAL: &str =
    "it reads as many boxes as NonMaxSuppression finds in the data: take those as an inner output";

pub fn graph(source: &Source, request: &Request) -> Result<Graph> {
    let mut walk = Walk { source, builder: Builder::new(), refusals: Refusals::default(), nodes: 0, fields: 0 };
    let outputs = chosen_outputs(source, request)?;
    let (nodes, read) = walk.needed(&source.main, &outputs)?;
    let mut scope = Scope::default();
    for (name, weight) in &request.replaced_weights {
        scope.items.insert(name, Item::Tensor(walk.builder.constant(weight.clone())?));
    }
    let inputs = inputs::settle(source, request, |name| read.contains(name))?;
    for (port, initial) in &inputs {
        let input = walk.builder.input(&port.name, port.dtype, &port.shape, initial.clone())?;
        scope.items.insert(&port.name, Item::Tensor(input));
    }
    let results = walk.run(&source.main, &nodes, &outputs, &mut scope);
    // What follows a refused node is only looked over, so a later failure matters less than the refusals.
    walk.refusals.into_result()?;
    for (name, result) in outputs.iter().zip(results?) {
        let Item::Tensor(value) = result else { bail!(Unsupported, "output '{name}' is not a tensor") };
        walk.builder.output(name, &value)?;
    }
    for name in nodes.iter().filter(|_| request.every_layer).flat_map(|node| node.writes()) {
        match scope.items.get(name) {
            Some(Item::Tensor(value)) if !value.is_constant() => walk.builder.output(name, value)?,
            _ => {}
        }
    }
    Ok(walk.builder.finish())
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
struct Scope<'a> {
    items: HashMap<&'a str, Item>,
    /// Results of `NonMaxSuppression`, whose last rows may select nothing.
    padded: HashSet<&'a str>,
    /// The graph around a branch.
    outer: Option<&'a Scope<'a>>,
    /// The attributes that the function was called with.
    arguments: Option<&'a Attributes<'a>>,
    depth: usize,
}

impl Scope<'_> {
    fn outwards(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.outer)
    }

    fn reads_padding(&self, node: &Node) -> bool {
        node.inputs.iter().any(|name| self.outwards().any(|scope| scope.padded.contains(name.as_str())))
    }

    fn get(&self, name: &str) -> Result<Item> {
        if name.is_empty() {
            return Ok(Item::Absent);
        }
        let item = self.outwards().find_map(|scope| scope.items.get(name));
        item.cloned().ok_or_else(|| error!(InvalidModel, "nothing in the model gives the value '{name}'"))
    }
}

struct Walk<'a> {
    source: &'a Source,
    builder: Builder,
    refusals: Refusals,
    nodes: usize,
    fields: usize,
}

impl Walk<'_> {
    /// A few nested functions can stand for any number of nodes, so the limits hold for what is walked too.
    fn count(&mut self, nodes: usize, fields: usize) -> Result<()> {
        (self.nodes, self.fields) = (self.nodes + nodes, self.fields + fields);
        let most = limits::SOURCE_NODES;
        let within = self.fields <= limits::ONNX_FIELDS;
        ensure!(
            self.nodes <= most && within,
            LimitExceeded,
            "functions and sequences expand past the limit of {most} nodes"
        );
        Ok(())
    }

    /// The nodes that these outputs depend on, and the names that those read.
    fn needed<'a>(&mut self, body: &'a Body, outputs: &[&'a str]) -> Result<(Vec<&'a Node>, HashSet<&'a str>)> {
        let mut nodes = Vec::new();
        let mut read = outputs.iter().copied().collect::<HashSet<_>>();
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

    fn run<'a>(
        &mut self,
        body: &'a Body,
        nodes: &[&'a Node],
        outputs: &[&'a str],
        scope: &mut Scope<'a>,
    ) -> Result<Vec<Item>> {
        for name in nodes.iter().flat_map(|node| node.reads()).chain(outputs.iter().copied()) {
            if let Some(stored) = body.weights.get(name).filter(|_| !scope.items.contains_key(name)) {
                let item = match stored {
                    Ok(tensor) => Item::Tensor(self.builder.constant(tensor.clone())?),
                    Err(error) => {
                        self.refusals.add("a weight", error.message(), name);
                        Item::Refused
                    }
                };
                scope.items.insert(name, item);
            }
        }
        for node in nodes {
            let place = || format!("{} '{}'", node.operator, node.name);
            match (node.operator.as_str(), scope.reads_padding(node)) {
                ("NonMaxSuppression", _) | ("Identity", true) => scope.padded.extend(node.writes()),
                (operator, true) => self.refusals.add(operator, PADDING_REFUSAL, &node.name),
                _ => {}
            }
            let results = self.node(node, scope).map_err(|error| error.context(place()))?;
            let mut results = results.map(Vec::into_iter);
            for name in &node.outputs {
                match results.as_mut().map_or(Some(Item::Refused), Iterator::next) {
                    _ if name.is_empty() => {}
                    Some(item) => drop(scope.items.insert(name, item)),
                    None => bail!(InvalidModel, "{}: it has no output to give as '{name}'", place()),
                }
            }
        }
        outputs.iter().map(|name| scope.get(name)).collect()
    }

    /// The node's results, or `None` if it, or something that it reads, is refused.
    fn node(&mut self, node: &Node, scope: &Scope<'_>) -> Result<Option<Vec<Item>>> {
        let inputs = node.inputs.iter().map(|name| scope.get(name)).collect::<Result<Vec<_>>>()?;
        let attributes = resolved_attributes(node, scope);
        let Some(lowering) = operators::find(&node.operator) else {
            if let Some(function) = self.source.functions.get(&node.operator) {
                return self.call(function, inputs, attributes, scope.depth).map(Some);
            }
            return self.look_over(node).map(|()| None);
        };
        if inputs.iter().any(|input| matches!(input, Item::Refused)) {
            return self.look_over(node).map(|()| None);
        }
        self.builder.enter_layer(&node.name);
        let call = Call::new(self.builder.clone(), node, inputs, attributes);
        let results = match lowering {
            _ if operators::is_superseded(&node.operator, node.opset) => {
                Err(error!(Unsupported, "its form in opset {} is too old", node.opset))
            }
            Lowering::One(lower) => lower(&call).map(|value| vec![Item::Tensor(value)]),
            Lowering::Many(lower) => lower(&call).map(|values| values.into_iter().map(Item::Tensor).collect()),
            Lowering::Item(lower) => lower(&call).and_then(|item| {
                self.count(if let Item::Sequence(values) = &item { values.len() } else { 0 }, 0)?;
                Ok(vec![item])
            }),
            Lowering::Branch(choose) => choose(&call).and_then(|branch| {
                let depth = scope.depth + 1;
                self.enter(branch, Scope { outer: Some(scope), arguments: scope.arguments, depth, ..Scope::default() })
            }),
        };
        match results.and_then(|results| call.expect_all_read().map(|()| results)) {
            Err(error) if error.code() == ErrorCode::Unsupported => {
                if !has_data_dependent_shape(&node.operator) {
                    self.refusals.add(&node.operator, error.message(), &node.name);
                }
                self.look_over(node).map(|()| None)
            }
            results => results.map(Some),
        }
    }

    fn call<'a>(
        &mut self,
        function: &'a Function,
        inputs: Vec<Item>,
        mut arguments: Attributes<'a>,
        depth: usize,
    ) -> Result<Vec<Item>> {
        let expected = function.inputs.len();
        let actual = inputs.len();
        ensure!(actual <= expected, InvalidModel, "the function takes {expected} inputs, not {actual}");
        self.count(0, expected + function.defaults.len())?;
        arguments.extend(function.defaults.iter().map(|(name, value)| (name.as_str(), value)));
        let items = names(&function.inputs).into_iter().zip(inputs.into_iter().chain(std::iter::repeat(Item::Absent)));
        self.enter(
            &function.body,
            Scope { items: items.collect(), arguments: Some(&arguments), depth: depth + 1, ..Scope::default() },
        )
    }

    fn enter<'a>(&mut self, body: &'a Body, mut scope: Scope<'a>) -> Result<Vec<Item>> {
        let most = limits::ONNX_NESTING;
        ensure!(scope.depth <= most, LimitExceeded, "functions and branches nest past the limit of {most} levels");
        let outputs = names(&body.outputs);
        let (nodes, _) = self.needed(body, &outputs)?;
        self.run(body, &nodes, &outputs, &mut scope)
    }

    /// Refuses what can be told without shapes in a node that is not lowered.
    fn look_over(&mut self, node: &Node) -> Result<()> {
        let mut pending = vec![node];
        let source = self.source;
        while let Some(node) = pending.pop() {
            let function = source.functions.get(&node.operator);
            if function.is_none() {
                self.refusals.add_by_name(&node.operator, &node.name);
            }
            let waiting = pending.len();
            pending
                .extend(node.subgraphs().chain(function.map(|function| &function.body)).flat_map(|body| &body.nodes));
            self.count(pending.len() - waiting, 0)?;
        }
        Ok(())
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

//! A symbol without weights, as MXNet's executor interface has it: its variables, its outputs, and their shapes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::json;

use super::selection::Selection;
use super::symbol::{Entry, Symbol};
use super::weights::Weights;
use super::{Network, inference, lowering};
use crate::Result;
use crate::graph::Tensor;
use crate::import::{Model, Request};

/// Outputs of one symbol, which attributes of a few bytes could otherwise put in the billions.
const MOST_OUTPUTS: usize = crate::graph::limits::PRIMITIVES;

/// Cloning it is cheap.
#[derive(Clone)]
pub struct Unbound {
    /// A network owns its nodes, so each binding parses them again.
    json: Arc<[u8]>,
    network: Arc<Network>,
    heads: Vec<Entry>,
}

pub struct Variable {
    pub name: Arc<str>,
    /// Whether MXNet lists it as an auxiliary state, and not as an argument.
    pub is_auxiliary: bool,
    /// Whether the symbol shows that training sets it.
    pub is_trained: bool,
    node: usize,
}

/// An empty shape is unknown.
pub struct InferredShapes {
    /// In the order of [`Unbound::variables`].
    pub variables: Vec<Vec<usize>>,
    pub outputs: Vec<Vec<usize>>,
}

impl Unbound {
    pub fn parse(json: &[u8]) -> Result<Self> {
        let network = Arc::new(Network::new(Symbol::parse(json)?, Weights::default()));
        Ok(Self { json: json.into(), heads: network.symbol.heads.clone(), network })
    }

    /// One operator on inputs that are named by their positions, with as many outputs as its attributes give it.
    pub fn of_operator(operator: &str, attributes: &[(&str, &str)], input_count: usize) -> Result<Self> {
        let variable = |position: usize| json!({"op": "null", "name": position.to_string()});
        let mut nodes: Vec<_> = (0..input_count).map(variable).collect();
        let inputs: Vec<_> = (0..input_count).map(|position| json!([position, 0])).collect();
        let mut layer = json!({"op": operator, "name": "call", "inputs": inputs, "attrs": {}});
        for &(key, value) in attributes {
            layer["attrs"][key] = value.into();
        }
        nodes.push(layer);
        let file = json!({"nodes": nodes, "heads": [[input_count, 0]], "attrs": {"mxnet_version": ["int", 10901]}});
        let symbol = Self::parse(file.to_string().as_bytes())?;
        let node = symbol.heads[0].node;
        let heads = (0..symbol.output_counts()[node]).map(|output| Entry { node, output }).collect();
        Ok(Self { heads, ..symbol })
    }

    fn selection(&self) -> Selection<'_> {
        Selection::of(&self.network, self.heads.clone())
    }

    /// In MXNet's order.
    pub fn variables(&self) -> Vec<Variable> {
        let Network { symbol, operators, .. } = &*self.network;
        let order = symbol.walk(&self.heads);
        let mut auxiliary = HashSet::new();
        for &id in &order {
            let Some(operator) = operators[id] else { continue };
            let inputs = symbol.nodes[id].inputs.iter().enumerate();
            auxiliary
                .extend(inputs.filter(|&(position, _)| operator.is_auxiliary(position)).map(|(_, input)| input.node));
        }
        let selection = self.selection();
        let variable = |node: usize| Variable {
            name: symbol.nodes[node].name.clone(),
            is_auxiliary: auxiliary.contains(&node),
            is_trained: selection.is_trained(node),
            node,
        };
        order.into_iter().filter(|&id| symbol.nodes[id].operator.is_none()).map(variable).collect()
    }

    /// For each node: the outputs that its attributes ask for, or that the symbol reads.
    fn output_counts(&self) -> Vec<usize> {
        let symbol = &self.network.symbol;
        let declared = |id: usize| self.network.operators[id]?.output_count(&symbol.nodes[id].attributes).ok();
        let mut counts: Vec<usize> = (0..symbol.nodes.len()).map(|id| declared(id).unwrap_or(1).max(1)).collect();
        for entry in symbol.nodes.iter().flat_map(|node| &node.inputs).chain(&symbol.heads) {
            counts[entry.node] = counts[entry.node].max(entry.output.saturating_add(1));
        }
        counts.into_iter().map(|count| count.min(MOST_OUTPUTS)).collect()
    }

    pub fn output_count(&self) -> usize {
        self.heads.len()
    }

    pub fn output_names(&self) -> Vec<String> {
        let counts = self.output_counts();
        let name = |&entry: &Entry| {
            let node = &self.network.symbol.nodes[entry.node];
            let ending = match self.network.operators[entry.node] {
                Some(operator) => operator.listed_output_name(entry.output),
                None => node.operator.is_some().then_some("output"),
            };
            match ending {
                Some(ending) => format!("{}_{ending}", node.name),
                None => lowering::output_name(&self.network, entry, counts[entry.node]),
            }
        };
        self.heads.iter().map(name).collect()
    }

    /// The name of the node that all outputs come from, if there is one.
    pub fn name(&self) -> Option<&str> {
        let node = self.heads.first()?.node;
        self.heads.iter().all(|head| head.node == node).then(|| &*self.network.symbol.nodes[node].name)
    }

    /// Those of the first output's node.
    pub fn attributes(&self) -> impl Iterator<Item = (&str, &str)> {
        self.network.symbol.nodes[self.heads[0].node].attributes.entries()
    }

    pub fn output(&self, index: usize) -> Result<Self> {
        let count = self.heads.len();
        ensure!(index < count, InvalidArgument, "there is no output {index}: the count is {count}");
        Ok(self.with_heads(vec![self.heads[index]]))
    }

    /// The symbol whose outputs are all variables and all layers' outputs.
    pub fn internals(&self) -> Result<Self> {
        let counts = self.output_counts();
        let order = self.network.symbol.walk(&self.heads);
        let total = order.iter().fold(0usize, |total, &node| total.saturating_add(counts[node]));
        ensure!(
            total <= MOST_OUTPUTS,
            LimitExceeded,
            "the layers have {total} outputs, over the limit of {MOST_OUTPUTS}"
        );
        let outputs = order.into_iter().flat_map(|node| (0..counts[node]).map(move |output| Entry { node, output }));
        Ok(self.with_heads(outputs.collect()))
    }

    /// The symbol with the outputs of all these, which must stem from one.
    pub fn group(parts: &[Self]) -> Result<Self> {
        let first = parts.first().ok_or_else(|| error!(InvalidArgument, "a group needs at least one symbol"))?;
        let are_related = parts.iter().all(|part| Arc::ptr_eq(&part.network, &first.network));
        ensure!(are_related, Unsupported, "only outputs of one loaded symbol can be grouped");
        Ok(first.with_heads(parts.iter().flat_map(|part| part.heads.iter().copied()).collect()))
    }

    fn with_heads(&self, heads: Vec<Entry>) -> Self {
        Self { json: self.json.clone(), network: self.network.clone(), heads }
    }

    /// The shapes that follow from those of some variables.
    pub fn infer_shapes(&self, known: Vec<(String, Vec<usize>)>) -> Result<InferredShapes> {
        let symbol = &self.network.symbol;
        let variables = self.variables();
        let names: HashSet<&str> = variables.iter().map(|variable| &*variable.name).collect();
        if let Some((name, _)) = known.iter().find(|(name, _)| !names.contains(&**name)) {
            bail!(InvalidArgument, "the symbol has no variable {name:?}");
        }
        let selection = self.selection();
        selection.ensure_supported()?;
        let shapes = known.into_iter().filter(|(_, shape)| inference::is_complete(shape)).collect();
        // No type is given here, and the quantised operators insist on theirs.
        let declared_type = |variable: &Variable| {
            let dtype = symbol.nodes[variable.node].attributes.optional("__dtype__").ok()??;
            Some((variable.name.to_string(), dtype))
        };
        let dtypes = variables.iter().filter_map(declared_type).collect();
        let lowered = lowering::lower_what_follows(&selection, &Request { shapes, dtypes, ..Request::default() })?;

        let shape_of = |entry: Entry| lowered[entry.node].outputs.get(entry.output).map(|value| value.shape().to_vec());
        let biases: HashMap<usize, Entry> =
            symbol.unread_scales.iter().map(|(&layer, scale)| (scale.node, symbol.nodes[layer].inputs[1])).collect();
        let variable_shape = |&Variable { node, .. }: &Variable| {
            shape_of(Entry { node, output: 0 }).or_else(|| shape_of(*biases.get(&node)?)).unwrap_or_default()
        };
        Ok(InferredShapes {
            variables: variables.iter().map(variable_shape).collect(),
            outputs: self.heads.iter().map(|&head| shape_of(head).unwrap_or_default()).collect(),
        })
    }

    /// The model in which these variables are constants.
    pub fn bind(&self, weights: HashMap<String, Tensor>) -> Result<Arc<dyn Model>> {
        let mut symbol = Symbol::parse(&self.json)?;
        symbol.heads = self.heads.clone();
        Ok(Arc::new(Network::new(symbol, Weights::of(weights))))
    }
}

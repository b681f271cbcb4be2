//! The part of a symbol that the wanted outputs need, and what can be refused before any shape is known.

use std::collections::HashSet;

use super::Network;
use super::symbol::{Entry, Node};
use crate::import::Request;
use crate::{Result, sorting};

/// Only variables that are meant to be trained carry these.
const TRAINING_MARKS: [&str; 3] = ["__init__", "__lr_mult__", "__wd_mult__"];
/// How many names a message lists.
const LISTED_NAMES: usize = 8;

/// What the outputs need of a node. One that has several roles takes the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Unused,
    /// A variable that only training reads. It is an input if it has a shape, and need not have one.
    Label,
    Read,
    /// Read as a layer's trained parameter.
    Weight,
}

pub struct Selection<'a> {
    pub network: &'a Network,
    pub outputs: Vec<Entry>,
    /// For each node.
    pub roles: Vec<Role>,
}

impl<'a> Selection<'a> {
    /// For the named layers or outputs; for the symbol's heads if there are none.
    pub fn new(network: &'a Network, names: &[String]) -> Result<Self> {
        let named = names.iter().map(|name| find_output(network, name)).collect::<Result<Vec<_>>>()?;
        Ok(Self::of(network, if named.is_empty() { network.symbol.heads.clone() } else { named }))
    }

    pub fn of(network: &'a Network, outputs: Vec<Entry>) -> Self {
        let nodes = &network.symbol.nodes;
        let mut roles = vec![Role::Unused; nodes.len()];
        for output in outputs.iter() {
            roles[output.node] = Role::Read;
        }
        for (id, node) in nodes.iter().enumerate().rev() {
            if roles[id] == Role::Unused {
                continue;
            }
            for (position, input) in node.inputs.iter().enumerate() {
                let role = match network.operators[id] {
                    Some(operator) if !operator.reads(position) => Role::Label,
                    Some(operator) if operator.weights.contains(&position) => Role::Weight,
                    _ => Role::Read,
                };
                if role != Role::Label || nodes[input.node].operator.is_none() {
                    roles[input.node] = roles[input.node].max(role);
                }
            }
        }
        Self { network, outputs, roles }
    }

    /// The nodes that are computed or read, with their positions.
    pub fn nodes(&self) -> impl Iterator<Item = (usize, &'a Node)> {
        self.network.symbol.nodes.iter().enumerate().filter(|&(id, _)| self.roles[id] >= Role::Read)
    }

    pub fn has_control_flow(&self) -> bool {
        self.nodes().any(|(id, _)| !self.network.subgraphs[id].is_empty())
    }

    /// The operators that we do not run, each once.
    pub fn unsupported(&self) -> Vec<String> {
        let unknown = self.nodes().filter(|&(id, _)| self.network.operators[id].is_none());
        let names = unknown.filter_map(|(_, node)| {
            let operator = node.operator.as_deref()?;
            Some(node.attributes.text("op_type").map_or(operator.into(), |kind| format!("{operator} ({kind})")))
        });
        let bodies = self.nodes().filter(|&(id, _)| self.network.operators[id].is_some());
        let bodies = bodies.flat_map(|(id, _)| &self.network.subgraphs[id]);
        let inner = bodies.flat_map(|body| Selection::of(body, body.symbol.heads.clone()).unsupported());
        let mut names = sorting::sorted(names.chain(inner).collect(), String::cmp);
        names.dedup();
        names
    }

    pub fn ensure_supported(&self) -> Result<()> {
        let unsupported = self.unsupported();
        ensure!(
            unsupported.is_empty(),
            Unsupported,
            "the model uses unsupported operators: {}",
            unsupported.join(", ")
        );
        Ok(())
    }

    /// Whether a variable is read as a layer's parameter, or is marked as one.
    pub fn is_trained(&self, id: usize) -> bool {
        let attributes = &self.network.symbol.nodes[id].attributes;
        self.roles[id] == Role::Weight || TRAINING_MARKS.iter().any(|mark| attributes.has(mark))
    }

    /// MXNet would run on uninitialised memory in place of a missing weight.
    pub fn ensure_weights(&self, request: &Request) -> Result<()> {
        let weights = &self.network.weights;
        let listed: HashSet<&str> = request.shapes.iter().map(|(name, _)| &**name).collect();
        let missing = self.nodes().filter(|&(id, node)| {
            let is_given = || weights.get(&node.name).is_some() || listed.contains(&*node.name);
            node.operator.is_none() && !is_given() && self.is_trained(id)
        });
        let missing: Vec<&str> = missing.map(|(_, node)| &*node.name).collect();
        ensure!(missing.is_empty(), InvalidModel, "missing weights: {}{}", name_list(&missing), weights.advice());
        Ok(())
    }
}

/// The first few names, quoted.
pub fn name_list(names: &[&str]) -> String {
    let quoted: Vec<String> = names.iter().take(LISTED_NAMES).map(|name| format!("{name:?}")).collect();
    match names.len() - quoted.len() {
        0 => quoted.join(", "),
        more => format!("{} and {more} more", quoted.join(", ")),
    }
}

/// A layer's first output by the layer's name, any output by its full name, or a variable.
fn find_output(network: &Network, name: &str) -> Result<Entry> {
    let layers = || network.symbol.nodes.iter().enumerate().filter(|(_, node)| node.operator.is_some());
    let by_full_name = |(id, node): (usize, &Node)| {
        let suffix = name.strip_prefix(&*node.name)?.strip_prefix('_')?;
        let output =
            network.operators[id].map_or((suffix == "output").then_some(0), |op| op.output_position(suffix))?;
        Some(Entry { node: id, output })
    };
    let first = |node: usize| Entry { node, output: 0 };
    let found = (layers().find(|(_, node)| *node.name == *name).map(|(id, _)| first(id)))
        .or_else(|| layers().find_map(by_full_name))
        .or_else(|| network.symbol.variables.get(name).copied().map(first));
    found.ok_or_else(|| error!(InvalidArgument, "the model has no layer or output named {name:?}"))
}

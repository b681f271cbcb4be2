//! Symbol JSON, in the spellings of every MXNet from before 0.9 to 2.0.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value as Json;

use super::attributes::Attributes;
use super::{fused, json_extent};
use crate::Result;
use crate::import::limits;
use crate::import::mixups;

/// The version that files without one are taken to have.
const OLDEST_VERSION: i64 = 800;

pub struct Symbol {
    /// Each reads only earlier ones.
    pub nodes: Vec<Node>,
    pub heads: Vec<Entry>,
    /// The position of each variable. Variables of one name are one node.
    pub variables: HashMap<Arc<str>, usize>,
    /// Saved in NumPy mode, where a size of 0 is a size and not an unknown.
    pub numpy_shapes: bool,
    /// By the position of each `BatchNorm` with a fixed scale: the scale that the file gives it all the same.
    pub unread_scales: HashMap<usize, Entry>,
}

pub struct Node {
    /// `None` for a variable: an input or a weight.
    pub operator: Option<Box<str>>,
    pub name: Arc<str>,
    pub attributes: Attributes,
    pub inputs: Vec<Entry>,
    /// The bodies and conditions of a control-flow operator.
    pub subgraphs: Vec<Symbol>,
}

/// One output of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    pub node: usize,
    pub output: usize,
}

#[derive(Deserialize)]
struct File<'a> {
    #[serde(borrow)]
    nodes: Vec<FileNode<'a>>,
    heads: Vec<Vec<usize>>,
    #[serde(default)]
    attrs: BTreeMap<String, Json>,
}

#[derive(Deserialize)]
struct FileNode<'a> {
    #[serde(borrow)]
    op: Cow<'a, str>,
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(default)]
    inputs: Vec<Vec<usize>>,
    param: Option<Attributes>,
    attr: Option<Attributes>,
    attrs: Option<Attributes>,
    #[serde(default, borrow)]
    subgraphs: Vec<File<'a>>,
}

impl Symbol {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(json_text(bytes)?);
        let file: File = serde_json::from_str(&text).map_err(|cause| match cause.classify() {
            serde_json::error::Category::Eof => error!(InvalidModel, "the symbol's JSON is cut short: {cause}"),
            serde_json::error::Category::Data => error!(InvalidModel, "the JSON is not an MXNet symbol: {cause}"),
            _ => error!(InvalidModel, "the symbol is not valid JSON: {cause}"),
        })?;
        // Graph attributes are pairs of a type and a value.
        let integer = |key: &str| file.attrs.get(key).and_then(|pair| pair.get(1)?.as_i64());
        let version = integer("mxnet_version").unwrap_or(OLDEST_VERSION);
        let numpy_shapes = integer("is_np_shape").is_some_and(|flag| flag != 0);
        Self::new(file, version, numpy_shapes)
    }

    /// Recurses into subgraphs, whose depth the limit on the JSON's nesting bounds.
    fn new(file: File, version: i64, numpy_shapes: bool) -> Result<Self> {
        ensure!(!file.heads.is_empty(), InvalidModel, "the symbol has no outputs: its \"heads\" are empty");
        let mut symbol = Self {
            nodes: Vec::new(),
            heads: Vec::new(),
            variables: HashMap::new(),
            numpy_shapes,
            unread_scales: HashMap::new(),
        };
        // Nodes are added and merged on the way, so positions in the file are mapped to ours.
        let mut positions = Vec::with_capacity(file.nodes.len());
        for node in file.nodes {
            let attributes = [node.param, node.attr, node.attrs].into_iter().flatten().collect();
            if node.op == "null" {
                positions.push(symbol.add_variable(&node.name, attributes));
                continue;
            }
            let inputs = entries(&node.inputs, &positions)
                .map_err(|error| error.context(format_args!("node {:?}", node.name)))?;
            let (fused, bodies) =
                if fused::is_fused(&node.op) { (node.subgraphs, Vec::new()) } else { (Vec::new(), node.subgraphs) };
            let subgraphs = bodies.into_iter().map(|file| Self::new(file, version, numpy_shapes));
            let subgraphs = subgraphs.collect::<Result<_>>().map_err(|error| error.context(&node.name))?;
            let mut node =
                Node { operator: Some(node.op.into()), name: node.name.into(), attributes, inputs, subgraphs };
            symbol.normalize(&mut node, version);
            if let Some(subgraph) = fused.into_iter().next() {
                let name = node.name.clone();
                symbol.splice(&mut node, subgraph).map_err(|error| error.context(format_args!("node {name:?}")))?;
            }
            positions.push(symbol.add(node).node);
        }
        symbol.heads = entries(&file.heads, &positions).map_err(|error| error.context("the symbol's \"heads\""))?;
        Ok(symbol)
    }

    /// The positions of the variables in the order in which MXNet lists them: as a depth-first walk from the heads
    /// meets them. A control-flow operator binds its subgraphs' variables by that order.
    pub fn arguments(&self) -> Vec<usize> {
        self.walk(&self.heads).into_iter().filter(|&id| self.nodes[id].operator.is_none()).collect()
    }

    /// The nodes that these outputs stem from, each after its inputs, in MXNet's depth-first order.
    pub fn walk(&self, heads: &[Entry]) -> Vec<usize> {
        let mut order = Vec::new();
        let mut is_seen = vec![false; self.nodes.len()];
        // Each with whether its inputs are done.
        let mut pending: Vec<(usize, bool)> = heads.iter().rev().map(|head| (head.node, false)).collect();
        while let Some((id, is_done)) = pending.pop() {
            if is_done {
                order.push(id);
            } else if !std::mem::replace(&mut is_seen[id], true) {
                pending.push((id, true));
                pending.extend(self.written_inputs(id).iter().rev().map(|input| (input.node, false)));
            }
        }
        order
    }

    /// A node's inputs as the file has them.
    pub fn written_inputs(&self, id: usize) -> Vec<Entry> {
        let mut inputs = self.nodes[id].inputs.clone();
        if let Some(&scale) = self.unread_scales.get(&id) {
            inputs[1] = scale;
        }
        inputs
    }

    /// Appends an operator, and gives its first output.
    pub fn add(&mut self, node: Node) -> Entry {
        self.nodes.push(node);
        Entry { node: self.nodes.len() - 1, output: 0 }
    }

    /// Puts the subgraph of a fused node before it.
    fn splice(&mut self, node: &mut Node, subgraph: File<'_>) -> Result<()> {
        let mut nodes = Vec::new();
        let mut positions = Vec::new();
        for inner in subgraph.nodes {
            let inputs = entries(&inner.inputs, &positions)?;
            let attributes = [inner.param, inner.attr, inner.attrs].into_iter().flatten().collect();
            let operator = (inner.op != "null").then(|| inner.op.into());
            positions.push(nodes.len());
            nodes.push(Node { operator, name: inner.name.into(), attributes, inputs, subgraphs: Vec::new() });
        }
        let [result] = entries(&subgraph.heads, &positions)?[..] else {
            bail!(InvalidModel, "its subgraph has {} outputs, not one", subgraph.heads.len());
        };
        fused::splice(self, node, nodes, result)
    }

    fn add_variable(&mut self, name: &str, attributes: Attributes) -> usize {
        let name: Arc<str> = name.into();
        *self.variables.entry(name.clone()).or_insert_with(|| {
            self.nodes.push(Node { operator: None, name, attributes, inputs: Vec::new(), subgraphs: Vec::new() });
            self.nodes.len() - 1
        })
    }

    /// Rewrites a node so that lowering need not know how files differ.
    fn normalize(&mut self, node: &mut Node, version: i64) {
        match node.operator.as_deref() {
            Some("BatchNorm" | "BatchNorm_v1" | "CuDNNBatchNorm") if node.inputs.len() >= 3 => {
                // Before 0.9 the moving statistics were not inputs.
                for statistic in ["moving_mean", "moving_var"].into_iter().skip(node.inputs.len() - 3) {
                    let variable = self.add_variable(&format!("{}_{statistic}", node.name), Attributes::default());
                    node.inputs.push(Entry { node: variable, output: 0 });
                }
                // A fixed scale is never read, so a file may lack it. The bias stands in for its shape.
                if node.attributes.get("fix_gamma", true) == Ok(true) {
                    self.unread_scales.insert(self.nodes.len(), node.inputs[1]);
                    node.inputs[1] = node.inputs[2];
                }
            }
            // Before 0.9.5 an axis of -1 meant all of them.
            Some("argmax" | "argmin") if version < 905 && node.attributes.text("axis") == Some("-1") => {
                node.attributes.remove("axis");
            }
            // The first C++ front end wrote it on every operator with a scalar.
            _ if node.attributes.optional("scalar_on_left") == Ok(Some(false)) => {
                node.attributes.remove("scalar_on_left")
            }
            _ => {}
        }
    }
}

/// The JSON object within the bytes, if it is within the limits. Nothing is allocated to find that out.
fn json_text(bytes: &[u8]) -> Result<&[u8]> {
    if !mixups::trim_text(bytes).starts_with(b"{") {
        match mixups::describe(bytes) {
            Some(kind) => bail!(InvalidModel, "the symbol is not JSON: it is {kind}"),
            None => bail!(InvalidModel, "the symbol is not JSON: it does not start with '{{'"),
        }
    }
    let mut rest = bytes.iter();
    let json_extent::Extent { len, depth, nodes, lists } = json_extent::measure(|| rest.next().copied().unwrap_or(0));
    let most_bytes = limits::SYMBOL_BYTES;
    let deepest = limits::NESTING;
    ensure!(len <= most_bytes, LimitExceeded, "the symbol is larger than the limit of {most_bytes} bytes");
    ensure!(depth <= deepest, LimitExceeded, "the symbol's JSON nests {depth} deep, over the limit of {deepest}");
    let most_nodes = limits::SOURCE_NODES;
    let most_lists = limits::SYMBOL_LISTS;
    ensure!(nodes <= most_nodes, LimitExceeded, "the symbol has {nodes} nodes, over the limit of {most_nodes}");
    ensure!(lists <= most_lists, LimitExceeded, "the symbol's JSON has {lists} lists, over the limit of {most_lists}");
    Ok(mixups::trim_text(&bytes[..len]))
}

fn entries(references: &[Vec<usize>], positions: &[usize]) -> Result<Vec<Entry>> {
    let entry = |reference: &Vec<usize>| match reference[..] {
        [node, output] | [node, output, _] => match positions.get(node) {
            Some(&node) => Ok(Entry { node, output }),
            None => bail!(InvalidModel, "it refers to node {node}, which does not come before it"),
        },
        _ => bail!(InvalidModel, "a reference to a node has {} numbers, not 2 or 3", reference.len()),
    };
    references.iter().map(entry).collect()
}

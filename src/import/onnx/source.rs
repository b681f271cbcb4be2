//! A model as the file states it, before any shape is known.

use std::any::Any;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use super::proto::{self, text, texts};
use super::tensors::{TensorReader, element_type};
use super::widening::{self, Widened};
use crate::graph::{DType, Tensor};
use crate::import::limits;
use crate::{ErrorCode, Result};

/// The versions of the standard operator set that we know. A later one may change what an operator means.
const OPSETS: RangeInclusive<i64> = 1..=29;

/// A tensor, or why we cannot hold it. That only matters if a run needs it.
pub type Stored = Result<Tensor>;

pub struct Source {
    pub main: Body,
    pub inputs: Vec<Input>,
    /// By [`Node::operator`].
    pub functions: HashMap<String, Function>,
}

/// A graph, a branch or the inside of a function.
pub struct Body {
    /// Each after those that it reads.
    pub nodes: Vec<Node>,
    pub weights: HashMap<String, Stored>,
    /// The weights that the file has in a narrower type.
    pub widened_weights: Vec<(String, Widened)>,
    /// Those of a loop's body.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// What the file says of the outputs; nothing for a function.
    pub declared_outputs: Vec<Input>,
    /// The names that it reads from the graphs around it.
    captures: BTreeSet<String>,
}

pub struct Function {
    pub inputs: Vec<String>,
    pub defaults: Vec<(String, Attribute)>,
    pub body: Body,
}

pub struct Input {
    pub name: String,
    pub dtype: Result<DType>,
    pub shape: Option<Vec<Dim>>,
}

pub enum Dim {
    Fixed(usize),
    /// Axes with the same name, if it is not empty, have the same size.
    Free(String),
    /// Declared as 0, which some converters write for a free size. It takes any size, and is 0 until it gets one.
    Zero,
}

pub struct Node {
    /// Its own name, or else that of its first output.
    pub name: String,
    /// The operator's name; outside the standard domain, `domain.name` or `domain.name:overload`.
    pub operator: String,
    pub opset: i64,
    /// An empty name is an absent input or an unwanted output.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<(String, Attribute)>,
    /// What its lowering has built from the attributes, for all shapes to share.
    pub tables: OnceLock<Arc<dyn Any + Send + Sync>>,
}

pub enum Attribute {
    Float(f32),
    Int(i64),
    Text(String),
    Tensor(Box<Stored>),
    Graph(Box<Body>),
    Floats(Vec<f32>),
    Ints(Vec<i64>),
    Texts(Vec<String>),
    /// The attribute of this name at the call of the function.
    Reference(String),
    /// A kind that none of our operators takes.
    Other,
}

impl Attribute {
    /// A copy for an operation to keep. Graphs are translated, and need none.
    pub fn copy(&self) -> Self {
        match self {
            Self::Float(value) => Self::Float(*value),
            Self::Int(value) => Self::Int(*value),
            Self::Text(value) => Self::Text(value.clone()),
            Self::Tensor(value) => Self::Tensor(value.clone()),
            Self::Floats(values) => Self::Floats(values.clone()),
            Self::Ints(values) => Self::Ints(values.clone()),
            Self::Texts(values) => Self::Texts(values.clone()),
            Self::Graph(_) | Self::Reference(_) | Self::Other => Self::Other,
        }
    }

    /// How many list entries a copy takes.
    pub fn entries(&self) -> usize {
        match self {
            Self::Floats(values) => values.len(),
            Self::Ints(values) => values.len(),
            Self::Texts(values) => values.len(),
            _ => 1,
        }
    }
}

impl Node {
    pub fn subgraphs(&self) -> impl Iterator<Item = &Body> {
        self.attributes
            .iter()
            .filter_map(|(_, value)| if let Attribute::Graph(body) = value { Some(&**body) } else { None })
    }

    /// Every value that it needs, those of its subgraphs included.
    pub fn reads(&self) -> impl Iterator<Item = &str> {
        let captures = self.subgraphs().flat_map(|body| &body.captures);
        self.inputs.iter().chain(captures).map(String::as_str).filter(|name| !name.is_empty())
    }

    pub fn writes(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(String::as_str).filter(|name| !name.is_empty())
    }
}

impl Source {
    pub fn new(model: proto::Model, tensors: TensorReader<'_>) -> Result<Self> {
        let mut graph = model.graph.ok_or_else(|| error!(InvalidModel, "the file holds no ONNX graph"))?;
        ensure!(!model.opsets.is_empty(), InvalidModel, "the ONNX file names no operator set; it may be cut short");
        let opset = standard_opset(&model.opsets)?.unwrap_or(*OPSETS.end());
        let mut converter = Converter { tensors, opset };
        let declared = std::mem::take(&mut graph.inputs);
        let mut main = converter.graph(graph)?;
        ensure!(!main.outputs.is_empty(), InvalidModel, "the ONNX graph has no outputs");
        let mut functions = HashMap::new();
        for function in model.functions {
            let name = operator_name(function.domain.clone(), function.name.clone(), function.overload.clone());
            converter.opset = standard_opset(&function.opsets)?.unwrap_or(opset);
            let function = converter.function(function).map_err(|error| error.context(format!("function '{name}'")))?;
            functions.insert(name, function);
        }
        widening::rewrite(&mut main, functions.values_mut());
        Ok(Self { main, inputs: declared.into_iter().map(Input::new).collect(), functions })
    }

    /// The inputs that have no stored value. Old files list every weight as an input too.
    pub fn needed_inputs(&self) -> impl Iterator<Item = &Input> {
        self.inputs.iter().filter(|input| !self.main.weights.contains_key(&input.name))
    }
}

impl Input {
    fn new(declared: proto::ValueInfo) -> Self {
        let name = text(declared.name);
        let Some(tensor) = declared.kind.and_then(|kind| kind.tensor) else {
            return Self { name, dtype: Err(error!(Unsupported, "it is not a tensor")), shape: None };
        };
        let shape = tensor.shape.map(|shape| shape.dims.into_iter().map(Dim::new).collect());
        Self { name, dtype: element_type(tensor.data_type.into()), shape }
    }

    /// A size that the file fixes must be kept: exporters bake it into constants, where another would go unnoticed.
    pub fn fixed_sizes(&self) -> Option<Vec<Option<usize>>> {
        // No axes mean a scalar, but some converters write that for a shape that they do not know.
        let dims = self.shape.as_ref().filter(|dims| !dims.is_empty())?;
        Some(dims.iter().map(Dim::fixed).collect())
    }

    /// With 0 for each open size.
    pub fn outline(&self) -> Vec<usize> {
        self.shape.iter().flatten().map(|dim| dim.fixed().unwrap_or(0)).collect()
    }
}

impl Dim {
    pub fn fixed(&self) -> Option<usize> {
        if let Self::Fixed(size) = self { Some(*size) } else { None }
    }

    pub fn name(&self) -> Option<&str> {
        if let Self::Free(name) = self { Some(name.as_str()).filter(|name| !name.is_empty()) } else { None }
    }

    fn new(declared: proto::Dim) -> Self {
        let symbol = text(declared.symbol);
        match declared.size.map(usize::try_from) {
            Some(Ok(0)) => Self::Zero,
            Some(Ok(size)) => Self::Fixed(size),
            // Converters write these for every free axis, so they tie no sizes together.
            _ if matches!(symbol.as_str(), "?" | "*" | "-1" | "0" | "None") => Self::Free(String::new()),
            _ => Self::Free(symbol),
        }
    }
}

fn is_standard(domain: &[u8]) -> bool {
    matches!(domain, b"" | b"ai.onnx")
}

/// Merging models leaves several entries for one domain, of which the highest binds.
fn standard_opset(opsets: &[proto::Opset]) -> Result<Option<i64>> {
    let versions = opsets.iter().filter(|opset| is_standard(&opset.domain)).map(|opset| opset.version);
    let Some(version) = versions.max() else { return Ok(None) };
    let (first, last) = OPSETS.into_inner();
    ensure!(OPSETS.contains(&version), Unsupported, "ONNX opset {version} is not supported, only {first} to {last}");
    Ok(Some(version))
}

fn operator_name(domain: proto::Text, name: proto::Text, overload: proto::Text) -> String {
    match (is_standard(&domain), overload.is_empty()) {
        (true, true) => text(name),
        (false, true) => format!("{}.{}", text(domain), text(name)),
        _ => format!("{}.{}:{}", text(domain), text(name), text(overload)),
    }
}

/// Damage fails the load at once, while a type that we lack waits until the tensor is used.
fn stored(name: &str, tensor: Result<Tensor>) -> Result<Stored> {
    match tensor {
        Err(error) if error.code() != ErrorCode::Unsupported => Err(error.context(format_args!("tensor '{name}'"))),
        tensor => Ok(tensor),
    }
}

/// Recurses into subgraphs, whose depth decoding has limited.
struct Converter<'a> {
    tensors: TensorReader<'a>,
    opset: i64,
}

impl Converter<'_> {
    fn graph(&mut self, graph: proto::Graph) -> Result<Body> {
        let sparse_values = graph.sparse_initializers.iter().map(|tensor| &tensor.values);
        let widened = |tensor: &proto::Tensor| Some((text(tensor.fields.name.clone()), tensor.widened()?));
        let widened_weights = graph.initializers.iter().chain(sparse_values).filter_map(widened).collect();
        let mut weights = HashMap::new();
        for tensor in graph.initializers {
            let name = text(tensor.fields.name.clone());
            let tensor = stored(&name, self.tensors.dense(tensor))?;
            weights.insert(name, tensor);
        }
        for tensor in graph.sparse_initializers {
            let name = text(tensor.values.fields.name.clone());
            let tensor = stored(&name, self.tensors.sparse(tensor))?;
            weights.insert(name, tensor);
        }
        let declared_outputs: Vec<Input> = graph.outputs.into_iter().map(Input::new).collect();
        let outputs = declared_outputs.iter().map(|output| output.name.clone()).collect();
        let mut body = self.body(graph.nodes, weights, outputs)?;
        body.widened_weights = widened_weights;
        body.declared_outputs = declared_outputs;
        body.inputs = graph.inputs.into_iter().map(|input| text(input.name)).collect();
        for input in &body.inputs {
            body.captures.remove(input);
        }
        Ok(body)
    }

    fn function(&mut self, function: proto::Function) -> Result<Function> {
        let defaults = self.attributes(function.defaults)?;
        let body = self.body(function.nodes, HashMap::new(), texts(function.outputs))?;
        Ok(Function { inputs: texts(function.inputs), defaults, body })
    }

    fn body(
        &mut self,
        nodes: Vec<proto::Node>,
        weights: HashMap<String, Stored>,
        outputs: Vec<String>,
    ) -> Result<Body> {
        let nodes = nodes.into_iter().map(|node| self.node(node)).collect::<Result<Vec<_>>>()?;
        let nodes = in_running_order(nodes)?;
        let written: HashSet<&str> = nodes.iter().flat_map(Node::writes).collect();
        let read = nodes.iter().flat_map(Node::reads).chain(outputs.iter().map(String::as_str));
        let captures = read.filter(|&name| !written.contains(name) && !weights.contains_key(name));
        let captures = captures.map(str::to_owned).collect();
        Ok(Body {
            nodes,
            weights,
            widened_weights: Vec::new(),
            inputs: Vec::new(),
            outputs,
            declared_outputs: Vec::new(),
            captures,
        })
    }

    fn node(&mut self, node: proto::Node) -> Result<Node> {
        let mut names = std::iter::once(&node.name).chain(&node.outputs);
        let name = text(names.find(|name| !name.is_empty()).cloned().unwrap_or_default());
        let attributes = self.attributes(node.attributes).map_err(|error| error.context(format!("node '{name}'")))?;
        Ok(Node {
            name,
            operator: operator_name(node.domain, node.op_type, node.overload),
            opset: self.opset,
            inputs: texts(node.inputs),
            outputs: texts(node.outputs),
            attributes,
            tables: OnceLock::new(),
        })
    }

    fn attributes(&mut self, attributes: Vec<proto::Attribute>) -> Result<Vec<(String, Attribute)>> {
        let count = attributes.len();
        let most = limits::ONNX_ATTRIBUTES;
        ensure!(count <= most, LimitExceeded, "it has {count} attributes, over the limit of {most}");
        let mut converted = Vec::with_capacity(attributes.len());
        for attribute in attributes {
            let name = text(attribute.name);
            let held = attribute.tensor.as_deref().or(attribute.sparse_tensor.as_ref().map(|sparse| &sparse.values));
            if let Some(widened) = held.and_then(proto::Tensor::widened) {
                converted.push((widening::MARK.to_owned(), Attribute::Int(widened.number)));
            }
            let value = match (attribute.kind, attribute.tensor, attribute.graph, attribute.sparse_tensor) {
                _ if !attribute.reference.is_empty() => Attribute::Reference(text(attribute.reference)),
                (1, ..) => Attribute::Float(attribute.float),
                (2, ..) => Attribute::Int(attribute.int),
                (3, ..) => Attribute::Text(text(attribute.text)),
                (4, Some(tensor), ..) => Attribute::Tensor(Box::new(stored(&name, self.tensors.dense(*tensor))?)),
                (5, _, Some(graph), _) => Attribute::Graph(Box::new(self.graph(*graph)?)),
                (6, ..) => Attribute::Floats(attribute.floats),
                (7, ..) => Attribute::Ints(attribute.ints),
                (8, ..) => Attribute::Texts(texts(attribute.texts)),
                (11, .., Some(tensor)) => Attribute::Tensor(Box::new(stored(&name, self.tensors.sparse(*tensor))?)),
                _ => Attribute::Other,
            };
            converted.push((name, value));
        }
        Ok(converted)
    }
}

/// The standard asks for this order, and then it is kept, but graph editors do not always restore it.
fn in_running_order(nodes: Vec<Node>) -> Result<Vec<Node>> {
    let mut writers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        for name in node.writes() {
            ensure!(writers.insert(name, index).is_none(), InvalidModel, "the value '{name}' is computed twice");
        }
    }
    let mut entered = vec![false; nodes.len()];
    let mut places = vec![None; nodes.len()];
    let mut placed = 0;
    for root in 0..nodes.len() {
        let mut path = Vec::new();
        if !std::mem::replace(&mut entered[root], true) {
            path.push((root, nodes[root].reads()));
        }
        while let Some((index, reads)) = path.last_mut() {
            if let Some(&next) = reads.find_map(|name| writers.get(name).filter(|&&writer| places[writer].is_none())) {
                let is_cycle = std::mem::replace(&mut entered[next], true);
                ensure!(!is_cycle, InvalidModel, "node '{}' depends on its own output", nodes[next].name);
                path.push((next, nodes[next].reads()));
            } else {
                places[*index] = Some(placed);
                placed += 1;
                path.pop();
            }
        }
    }
    let mut nodes: Vec<_> = places.into_iter().zip(nodes).collect();
    nodes.sort_unstable_by_key(|&(place, _)| place);
    Ok(nodes.into_iter().map(|(_, node)| node).collect())
}

//! The operator table. An operator is one row and one lowering function, in the file of its family.

mod boxes;
pub(super) mod control;
mod convolution;
mod creation;
mod elementwise;
mod heads;
mod image;
mod indexing;
mod linear;
mod normalization;
mod numpy;
mod pooling;
mod proposal;
mod quantized;
mod reduce;
mod regions;
mod sampling;
pub(super) mod sequence;
mod shape;
mod slicing;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use super::attributes::Attributes;
use super::inference::Rule;
use super::layer::Layer;
use crate::Result;
use crate::graph::Value;

/// Attributes that never change a result: they tune MXNet's kernels, place a layer, or count its inputs.
const TUNING_ATTRIBUTES: [&str; 7] =
    ["cudnn_off", "cudnn_tune", "workspace", "ctx", "num_args", "forward_stype", "im2col_step"];
/// Old files spell these without the underscores around them, and may put an input's name in front.
const TRAINING_SUFFIXES: [&str; 5] = ["lr_mult", "wd_mult", "ctx_group", "force_mirroring", "mirror_stage"];

/// Related operators, under a title for the manual.
pub type Family = (&'static str, &'static [Operator]);

pub fn families() -> [Family; 23] {
    [
        ("Element-wise", elementwise::OPERATORS),
        ("Reductions and sorting", reduce::OPERATORS),
        ("Shapes", shape::OPERATORS),
        ("Slicing and joining", slicing::OPERATORS),
        ("Indexing", indexing::OPERATORS),
        ("Constants", creation::OPERATORS),
        ("Matrix products and attention", linear::OPERATORS),
        ("Convolution", convolution::OPERATORS),
        ("Pooling", pooling::OPERATORS),
        ("Normalisation and softmax", normalization::OPERATORS),
        ("Sequences", sequence::OPERATORS),
        ("Resampling", sampling::OPERATORS),
        ("Images", image::OPERATORS),
        ("Boxes", boxes::OPERATORS),
        ("Region proposals", proposal::OPERATORS),
        ("Region pooling", regions::OPERATORS),
        ("Control flow", control::OPERATORS),
        ("Quantised", quantized::OPERATORS),
        ("Training heads", heads::OPERATORS),
        ("NumPy mode: element-wise", numpy::elementwise::OPERATORS),
        ("NumPy mode: reductions", numpy::reduce::OPERATORS),
        ("NumPy mode: shapes", numpy::shape::OPERATORS),
        ("NumPy mode: products", numpy::linear::OPERATORS),
    ]
}

pub(super) fn find(name: &str) -> Option<&'static Operator> {
    static BY_NAME: OnceLock<BTreeMap<&str, &Operator>> = OnceLock::new();
    let by_name = BY_NAME.get_or_init(|| {
        let operators = families().into_iter().flat_map(|(_, operators)| operators);
        // Not a hash table, which leak checkers doubt at exit; and not collected, which would bring a sort of its own.
        let mut by_name = BTreeMap::new();
        by_name.extend(operators.flat_map(|operator| operator.names().map(move |name| (name, operator))));
        by_name
    });
    // Sparse arrays are made dense on loading, so the sparse spelling of an operator means the dense one.
    by_name.get(name).or_else(|| by_name.get(name.strip_prefix("_sparse_")?)).copied()
}

/// A row of the table. Lists of words are separated by spaces.
pub struct Operator {
    names: &'static str,
    attributes: &'static str,
    lowering: Lowering,
    /// The names of its outputs, unless they are just numbered.
    outputs: &'static str,
    /// The inputs that hold trained parameters.
    pub(super) weights: Range<usize>,
    /// How many inputs inference reads; the rest are for training.
    pub(super) read_inputs: usize,
    pub(super) rule: Option<Rule>,
    open_shape: Option<OpenShape>,
}

#[derive(Clone, Copy)]
enum Lowering {
    One(fn(&Layer) -> Result<Value>),
    Several(fn(&Layer) -> Result<Vec<Value>>),
    /// Any number of outputs of one shape.
    Split(fn(&Layer) -> Result<Vec<Value>>),
}

/// For a layer without inputs, what its attributes say of its shape if they leave part of it to later layers.
type OpenShape = fn(&Attributes, bool) -> Result<Option<Vec<usize>>>;

const fn row(names: &'static str, lowering: Lowering) -> Operator {
    let read_inputs = usize::MAX;
    Operator { names, attributes: "", lowering, outputs: "", weights: 0..0, read_inputs, rule: None, open_shape: None }
}

/// An operator with one output: its name, then its aliases.
const fn op(names: &'static str, lower: fn(&Layer) -> Result<Value>) -> Operator {
    row(names, Lowering::One(lower))
}

/// An operator with several outputs.
const fn multi(names: &'static str, lower: fn(&Layer) -> Result<Vec<Value>>) -> Operator {
    row(names, Lowering::Several(lower))
}

impl Operator {
    const fn with(self, attributes: &'static str) -> Self {
        Self { attributes, ..self }
    }

    const fn outputs(self, outputs: &'static str) -> Self {
        Self { outputs, ..self }
    }

    const fn weights(self, weights: Range<usize>) -> Self {
        Self { weights, ..self }
    }

    const fn reading(self, read_inputs: usize) -> Self {
        Self { read_inputs, ..self }
    }

    const fn infer(self, rule: Rule) -> Self {
        Self { rule: Some(rule), ..self }
    }

    const fn open(self, open_shape: OpenShape) -> Self {
        Self { open_shape: Some(open_shape), ..self }
    }

    /// Its name, then its aliases.
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.names.split_ascii_whitespace()
    }

    pub fn attributes(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.attributes.split_ascii_whitespace()
    }

    pub(super) fn is_numpy(&self) -> bool {
        self.names.starts_with("_np")
    }

    pub(super) fn is_split(&self) -> bool {
        matches!(self.lowering, Lowering::Split(_))
    }

    pub(super) fn reads(&self, input: usize) -> bool {
        input < self.read_inputs
    }

    pub(super) fn open_shape(&self, attributes: &Attributes, numpy_shapes: bool) -> Result<Option<Vec<usize>>> {
        self.open_shape.map_or(Ok(None), |open_shape| open_shape(attributes, numpy_shapes))
    }

    /// What follows the layer's name in the full name of one of its `count` outputs.
    pub(super) fn output_name(&self, position: usize, count: usize) -> String {
        match self.outputs.split_ascii_whitespace().nth(position) {
            Some(name) => name.into(),
            None if count == 1 && !self.is_split() => "output".into(),
            None => format!("output{position}"),
        }
    }

    pub(super) fn output_position(&self, name: &str) -> Option<usize> {
        let numbered = || name.strip_prefix("output").and_then(|n| if n.is_empty() { Some(0) } else { n.parse().ok() });
        self.outputs.split_ascii_whitespace().position(|other| other == name).or_else(numbered)
    }

    pub(super) fn lower(&self, layer: &Layer) -> Result<Vec<Value>> {
        if let Some((key, value)) = layer.entries().find(|&(key, value)| value != "None" && !self.accepts(key)) {
            bail!(Unsupported, "the attribute {key} = {value:?} is unknown");
        }
        let mut outputs = match self.lowering {
            Lowering::One(lower) => vec![lower(layer)?],
            Lowering::Several(lower) | Lowering::Split(lower) => lower(layer)?,
        };
        for output in outputs.iter_mut().filter(|output| output.rank() == 0 && !layer.numpy_shapes) {
            *output = output.flatten()?;
        }
        Ok(outputs)
    }

    /// As in MXNet, an operator that has no attributes ignores any.
    fn accepts(&self, key: &str) -> bool {
        self.attributes.is_empty()
            || key.starts_with("__")
            || self.attributes().any(|known| known == key)
            || TUNING_ATTRIBUTES.contains(&key)
            || TRAINING_SUFFIXES.iter().any(|suffix| key.ends_with(suffix))
    }
}

//! MXNet models: a symbol, which is the graph, and a file of weights.

mod attributes;
mod fused;
mod inference;
pub(super) mod json_extent;
mod layer;
mod lowering;
mod opening;
mod operators;
pub(super) mod params;
mod scripting;
mod selection;
mod signatures;
mod symbol;
mod unbound;
mod weight_shapes;
mod weights;

use std::sync::Arc;

pub use operators::{Family, Operator, families};
pub use unbound::{Unbound, Variable};

use super::arrays::FileBytes;
use super::{DeclaredInput, Model, Opened, Request, Summary};
use crate::Result;
use crate::graph::Tensor;
use selection::{Role, Selection};
use symbol::Symbol;
use weights::Weights;

pub struct Network {
    symbol: Symbol,
    /// For each node; `None` for a variable, or an operator that we do not run.
    operators: Vec<Option<&'static Operator>>,
    weights: Weights,
    /// For each node, the graphs that it runs. They have no weights of their own.
    subgraphs: Vec<Vec<Arc<Network>>>,
}

impl Network {
    pub(super) fn parse(symbol: &[u8], weights: FileBytes) -> Result<Self> {
        let symbol = Symbol::parse(symbol)?;
        let weights = Weights::read(weights, &symbol)?;
        Ok(Self::new(symbol, weights))
    }

    fn new(mut symbol: Symbol, weights: Weights) -> Self {
        let operators = symbol.nodes.iter().map(|node| operators::find(node.operator.as_deref()?)).collect();
        let inner = |symbol: Symbol| Arc::new(Self::new(symbol, Weights::default()));
        let subgraphs = symbol.nodes.iter_mut().map(|node| node.subgraphs.drain(..).map(inner).collect()).collect();
        Self { symbol, operators, weights, subgraphs }
    }
}

impl Model for Network {
    fn open(self: Arc<Self>, request: &Request) -> Result<Opened> {
        opening::open(self, request)
    }

    fn weight(&self, name: &str) -> Option<&Tensor> {
        self.weights.get(name)
    }

    fn shows_layer_inputs(&self) -> bool {
        self.subgraphs.iter().all(Vec::is_empty)
    }

    fn summary(&self) -> Summary {
        let selection = Selection::of(self, self.symbol.heads.clone());
        let unsupported = selection.unsupported();
        let weight_bytes = self.weights.byte_len();
        let mut summary = Summary { unsupported, weight_bytes, ..Summary::default() };
        for (node, &role) in self.symbol.nodes.iter().zip(&selection.roles) {
            if let Some(operator) = &node.operator {
                *summary.operators.entry(operator.to_string()).or_default() += 1;
            } else if role > Role::Label && self.weights.get(&node.name).is_none() {
                let sizes = Some(inference::declared_shape(&node.attributes)).filter(|shape| !shape.is_empty());
                let shape = sizes.map(|sizes| sizes.into_iter().map(|size| (size > 0).then_some(size)).collect());
                let dtype = node.attributes.optional("__dtype__").unwrap_or(None);
                summary.inputs.push(DeclaredInput { name: node.name.to_string(), dtype, shape });
            }
        }
        summary
    }
}

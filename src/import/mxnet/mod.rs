//! MXNet models: a symbol, which is the graph, and a file of weights.

pub mod attributes;
pub(super) mod json_extent;
pub(super) mod params;
pub mod symbol;
mod weights;

use super::arrays::Source;
use super::{Model, Request, Summary};
use crate::Result;
use crate::graph::{Graph, Tensor};
use symbol::Symbol;
use weights::Weights;

pub struct Network {
    pub symbol: Symbol,
    weights: Weights,
}

impl Network {
    pub(super) fn parse(symbol: &[u8], weights: Source) -> Result<Self> {
        let symbol = Symbol::parse(symbol)?;
        let weights = Weights::read(weights, &symbol)?;
        Ok(Self { symbol, weights })
    }
}

impl Model for Network {
    fn lower(&self, _: &Request) -> Result<Graph> {
        bail!(Unsupported, "no MXNet operator is built in{}", self.weights.advice())
    }

    fn weight(&self, name: &str) -> Option<&Tensor> {
        self.weights.get(name)
    }

    fn summary(&self) -> Summary {
        Summary { weight_bytes: self.weights.byte_len(), ..Summary::default() }
    }
}

//! Bytes to graph. A model is parsed once, and lowered again for each set of shapes.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::Result;
use crate::graph::{DType, Graph, Tensor};

/// A parsed model with its weights. It borrows nothing from the caller.
pub trait Model: Send + Sync {
    /// The graph for these shapes. Every operator that we do not run is listed in one error.
    fn lower(&self, request: &Request) -> Result<Graph>;

    /// The stored tensor that the model reads under this name.
    fn weight(&self, name: &str) -> Option<&Tensor>;

    /// The inputs and operators that the file declares.
    fn summary(&self) -> Summary;
}

/// What the caller chose at creation.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The listed inputs. Each that the model knows becomes an input of the graph, in this order, even if it is also a
    /// weight (which is then its initial value) or no output needs it. Inputs with inferred shapes follow them.
    pub shapes: Vec<(String, Vec<usize>)>,
    pub dtypes: Vec<(String, DType)>,
    /// Inner layers to use as the outputs; the model's own if empty.
    pub outputs: Vec<String>,
    /// Appends the outputs of every layer, in the model's order, after those asked for.
    pub every_layer: bool,
    /// Stand in for stored weights of the same name, type and shape.
    pub replaced_weights: HashMap<String, Tensor>,
}

/// What can be told of a model without shapes.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub inputs: Vec<DeclaredInput>,
    /// How often each operator occurs.
    pub operators: BTreeMap<String, usize>,
    /// The operators among them that we do not run.
    pub unsupported: Vec<String>,
    pub weight_bytes: usize,
}

/// A value that the model needs and does not store.
#[derive(Clone, Debug)]
pub struct DeclaredInput {
    pub name: String,
    pub dtype: Option<DType>,
    /// `None` within it for a size that the caller chooses.
    pub shape: Option<Vec<Option<usize>>>,
}

/// Parses symbol JSON with `.params` or safetensors weights or, without a symbol, an ONNX model.
pub fn load(symbol: Option<&[u8]>, weights: &[u8]) -> Result<Arc<dyn Model>> {
    let _ = (symbol, weights);
    bail!(Unsupported, "no model format is built in")
}

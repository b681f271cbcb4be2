//! Bytes to graph. A model is parsed once, opened for a choice of inputs and outputs, and lowered for each set of shapes.

#![forbid(unsafe_code)]

mod arrays;
pub mod limits;
mod mixups;
pub mod mxnet;
#[cfg(feature = "onnx")]
pub mod onnx;
mod safetensors;
#[cfg_attr(not(feature = "onnx"), allow(dead_code, unused_imports, reason = "MXNet needs only part of it"))]
mod script;
mod stage;
mod tensor_list;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

pub use stage::{
    Carried, CarriedList, Continuation, InputSpec, LengthRange, Lowerer, Opened, OutputSpec, PaddedAxis, Question,
    RangedStage, Sequel, Signature, Stage,
};
pub use tensor_list::TensorList;

use crate::graph::{DType, Graph, Tensor};
use crate::{Result, mapped_file};
use arrays::FileBytes;

/// A parsed model with its weights. It borrows nothing from the caller.
pub trait Model: Send + Sync {
    /// Settles the inputs and outputs. Every operator that we do not run is listed in one error.
    fn open(self: Arc<Self>, request: &Request) -> Result<Opened>;

    /// The stored tensor that the model reads under this name.
    fn weight(&self, name: &str) -> Option<&Tensor>;

    /// The inputs and operators that the file declares.
    fn summary(&self) -> Summary;

    /// The name of each axis of an input, where the file gives one.
    fn axis_names(&self, _input: &str) -> Vec<Option<String>> {
        Vec::new()
    }

    /// Whether it honours [`Request::layer_inputs`].
    fn shows_layer_inputs(&self) -> bool {
        false
    }
}

impl dyn Model {
    /// The graph of a model that needs only one for these shapes.
    pub fn lower(self: &Arc<Self>, request: &Request) -> Result<Graph> {
        match self.clone().open(request)?.first_stage {
            Some(Stage { graph, sequel: None, .. }) => Ok(graph),
            Some(_) => bail!(Unsupported, "the model's shapes depend on its data"),
            None => bail!(InvalidArgument, "an input has no shape"),
        }
    }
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
    /// Under `every_layer`, puts each layer's inputs before its outputs.
    pub layer_inputs: bool,
    /// Whether `NonMaxSuppression` has its true size even where it is an output of the model.
    pub true_box_count: bool,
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
    match symbol {
        Some(symbol) => Ok(Arc::new(mxnet::Network::parse(symbol, FileBytes::Borrowed(weights))?)),
        #[cfg(feature = "onnx")]
        None => Ok(Arc::new(onnx::load(weights)?)),
        #[cfg(not(feature = "onnx"))]
        None => bail!(Unsupported, "the symbol is null, and this build does not read ONNX models"),
    }
}

/// As [`load`], from files. The weights are mapped, so their file must not change while the model lives.
pub fn load_files(symbol: Option<&Path>, weights: &Path) -> Result<Arc<dyn Model>> {
    let weights_file = mapped_file::open(weights)?;
    match symbol {
        Some(symbol) => {
            let symbol_file = mapped_file::open(symbol)?;
            Ok(Arc::new(mxnet::Network::parse((*symbol_file).as_ref(), FileBytes::Shared(&weights_file))?))
        }
        #[cfg(feature = "onnx")]
        None => Ok(Arc::new(onnx::load_mapped(&weights_file, weights)?)),
        #[cfg(not(feature = "onnx"))]
        None => load(None, (*weights_file).as_ref()),
    }
}

/// Every array of a `.params` or safetensors file, in its order. Keys are as stored, and empty if there are none.
pub fn read_arrays(bytes: &[u8]) -> Result<Vec<(String, Tensor)>> {
    arrays::read(FileBytes::Borrowed(bytes), arrays::locate(bytes, &|_| true)?)
}

/// The length of symbol text that may lack a NUL. No byte is pulled after the closing brace or a NUL.
pub fn symbol_len(next_byte: impl FnMut() -> u8) -> usize {
    mxnet::json_extent::measure(next_byte).len
}

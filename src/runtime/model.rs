//! A parsed model, before any shape or device is chosen.

use std::path::Path;
use std::sync::Arc;

use super::{Builder, Summary};
use crate::{Result, import};

/// A parsed model with its weights. Cloning it is cheap.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<dyn import::Model>);

impl Model {
    /// Parses MXNet symbol JSON with `.params` or safetensors weights or, without a symbol, an ONNX model.
    pub fn from_bytes(symbol: Option<&[u8]>, weights: &[u8]) -> Result<Self> {
        import::load(symbol, weights).map(Self)
    }

    /// As [`Self::from_bytes`], from files. The weights are mapped, so their file must not change while in use.
    pub fn from_files(symbol: Option<&Path>, weights: &Path) -> Result<Self> {
        import::load_files(symbol, weights).map(Self)
    }

    /// The inputs and operators that the file declares.
    pub fn summary(&self) -> Summary {
        self.0.summary()
    }

    /// The name of each axis of an input, such as `batch`, where the file gives one. Empty for an unknown input.
    pub fn axis_names(&self, input: &str) -> Vec<Option<String>> {
        self.0.axis_names(input)
    }

    /// Begins a predictor for this model.
    pub fn predictor(&self) -> Builder {
        Builder::new(self.0.clone())
    }
}

//! ONNX models. `decode` and `source` read the file once, `translate` writes its script, and `operators` lowers each
//! node for each set of shapes.

mod caches;
mod call;
mod decode;
mod external;
mod inputs;
mod opening;
mod operators;
mod proto;
mod source;
mod tensor_message;
mod tensors;
mod translate;
mod widening;

use std::path::Path;
use std::sync::Arc;

use super::{DeclaredInput, Model, Opened, Request, Summary, mixups};
use crate::graph::{Storage, Tensor};
use crate::{ErrorCode, Result};
use source::{Dim, Source};
use tensors::{ModelFile, TensorReader};

/// Parses a model in the caller's memory, and copies its weights.
pub fn load(file: &[u8]) -> Result<impl Model + use<>> {
    parse(file, decode::borrowed(file), None)
}

/// Parses the model that was read from `path`. Its weights stay in `file`, or in files within its folder.
pub fn load_mapped(file: &Storage, path: &Path) -> Result<impl Model + use<>> {
    parse((**file).as_ref(), decode::shared(file.clone()), Some((file, path)))
}

/// The operators that we run, in alphabetical order.
pub fn operator_names() -> Vec<&'static str> {
    let mut names: Vec<_> = operators::names().collect();
    names.sort_unstable();
    names
}

fn parse(file: &[u8], model: Result<proto::Model>, origin: Option<ModelFile>) -> Result<Source> {
    model.and_then(|model| Source::new(model, TensorReader::new(origin))).map_err(|error| {
        // Every writer starts with field 1, the version of the format.
        let is_foreign = error.code() == ErrorCode::InvalidModel && !file.starts_with(b"\x08");
        match mixups::describe(file).filter(|_| is_foreign) {
            Some(kind) => error!(InvalidModel, "a null symbol asks for an ONNX model, but the data is {kind}"),
            None => error,
        }
    })
}

impl Model for Source {
    fn open(self: Arc<Self>, request: &Request) -> Result<Opened> {
        opening::open(&self, request)
    }

    fn axis_names(&self, input: &str) -> Vec<Option<String>> {
        let declared = self.inputs.iter().find(|declared| declared.name == input);
        let dims = declared.and_then(|input| input.shape.as_deref()).unwrap_or_default();
        dims.iter().map(|dim| dim.name().map(str::to_owned)).collect()
    }

    fn weight(&self, name: &str) -> Option<&Tensor> {
        self.main.weights.get(name)?.as_ref().ok()
    }

    fn summary(&self) -> Summary {
        let inputs = self.needed_inputs().map(|input| DeclaredInput {
            name: input.name.clone(),
            dtype: input.dtype.as_ref().ok().copied(),
            shape: input.shape.as_ref().map(|dims| dims.iter().map(Dim::fixed).collect()),
        });
        let mut summary = Summary { inputs: inputs.collect(), ..Summary::default() };
        let mut bodies: Vec<_> = self.functions.values().map(|function| &function.body).chain([&self.main]).collect();
        while let Some(body) = bodies.pop() {
            summary.weight_bytes +=
                body.weights.values().flatten().map(|weight| weight.unaligned_bytes().len()).sum::<usize>();
            for node in &body.nodes {
                *summary.operators.entry(node.operator.clone()).or_default() += 1;
                bodies.extend(node.subgraphs());
            }
        }
        let is_known = |name: &str| operators::find(name).is_some() || self.functions.contains_key(name);
        let unknown = || summary.operators.keys().filter(|name| !is_known(name)).cloned().collect();
        summary.unsupported = match opening::refused_operators(self) {
            Ok(refused) => refused,
            // Such as an input that is no tensor, which ends the look at the nodes.
            Err(error) if error.code() == ErrorCode::Unsupported => [unknown(), vec![error.to_string()]].concat(),
            Err(_) => unknown(),
        };
        summary
    }
}

//! The part of a handle that never changes: its model, its device, and its inputs and outputs.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::settings::Serving;
use super::{Device, Port};
use crate::Result;
use crate::backend::{Backend, Buffer, grown};
use crate::import::{self, Signature};
use crate::optimize::FoldCache;

/// A shape that a run can copy without allocating.
pub(super) type Shape = SmallVec<[usize; 6]>;

/// What all handles that stem from one creation have in common, reshaped ones included.
#[derive(Clone)]
pub(super) struct Origin {
    pub model: Arc<dyn import::Model>,
    pub backend: Arc<dyn Backend>,
    pub fold_cache: Arc<FoldCache>,
    pub device: Device,
    /// Of one run.
    pub threads: usize,
    pub serving: Serving,
    pub seed: Option<u64>,
}

impl Origin {
    pub fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        self.backend.allocate(bytes).map(Arc::from)
    }

    /// Makes `slot` a buffer of this length that nothing else refers to: the one that is there, if that can serve.
    pub fn fit<'a>(&self, slot: &'a mut Option<Arc<dyn Buffer>>, bytes: usize) -> Result<&'a mut dyn Buffer> {
        let capacity = slot.as_mut().and_then(Arc::get_mut).map(|buffer| buffer.capacity());
        if capacity.is_none_or(|capacity| capacity < bytes) {
            *slot = None;
            *slot = Some(self.allocate(grown(capacity.unwrap_or(0), bytes)).or_else(|_| self.allocate(bytes))?);
        }
        let buffer = slot.as_mut().and_then(Arc::get_mut).expect("nothing else refers to it");
        buffer.resize(bytes)?;
        Ok(buffer)
    }
}

/// A model with its inputs and outputs chosen, shared by a handle and its clones.
pub(super) struct Network {
    pub origin: Origin,
    pub signature: Signature,
    /// The signature's ports, as the public interface lends them.
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub input_indices: HashMap<String, usize>,
    /// The value of each input that has a shape, until it is set.
    pub initial_inputs: Vec<Option<Arc<dyn Buffer>>>,
    /// An output that is known to come only with the run's end.
    pub final_output: Option<usize>,
}

impl Network {
    pub fn new(origin: Origin, signature: Signature, final_output: Option<usize>) -> Result<Self> {
        let mut initial_inputs = Vec::new();
        for input in &signature.inputs {
            let mut buffer = input.has_shape.then(|| origin.backend.allocate(input.port.byte_len())).transpose()?;
            if let (Some(buffer), Some(tensor)) = (&mut buffer, &input.initial) {
                buffer.write(tensor.bytes())?;
            }
            initial_inputs.push(buffer.map(Arc::from));
        }
        let inputs: Vec<Port> = signature.inputs.iter().map(|input| input.port.clone()).collect();
        Ok(Self {
            input_indices: inputs.iter().map(|port| port.name.clone()).zip(0..).collect(),
            outputs: signature.outputs.iter().map(|output| output.port.clone()).collect(),
            final_output: final_output.or((signature.outputs.len() == 1).then_some(0)),
            inputs,
            initial_inputs,
            signature,
            origin,
        })
    }

    /// Whether these are the inputs' shapes at creation.
    pub fn was_created_for(&self, shapes: &[Shape]) -> bool {
        self.signature.inputs.iter().zip(shapes).all(|(input, shape)| input.has_shape && *input.port.shape == **shape)
    }
}

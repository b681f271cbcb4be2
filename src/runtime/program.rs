//! What a run computes: a model compiled for one set of shapes, and the variants of it that a handle can ask for.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use super::{Device, Port, Profiler, Tensor, process};
use crate::Result;
use crate::backend::{self, Backend, Buffer, Plan};
use crate::graph::Graph;
use crate::import::{self, Request};
use crate::optimize::optimize;

/// What all handles that stem from one creation have in common, reshaped ones included.
#[derive(Clone)]
pub(super) struct Origin {
    pub model: Arc<dyn import::Model>,
    pub backend: Arc<dyn Backend>,
    pub device: Device,
    pub threads: usize,
    pub queue_depth: usize,
}

impl Origin {
    fn compile(&self, request: &Request) -> Result<(Graph, Compiled)> {
        let graph = optimize(self.model.lower(request)?, backend::evaluate_constant)?;
        let compiled = Compiled {
            plan: self.backend.compile(&graph)?,
            checks: graph.checks.iter().map(|check| check.message.clone()).collect(),
            outputs: graph.outputs.iter().map(|output| output.port.clone()).collect(),
        };
        Ok((graph, compiled))
    }
}

/// A model at one set of shapes: the part of a handle that never changes, shared with its clones.
pub(super) struct Network {
    pub origin: Origin,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// The inputs' values until they are set.
    pub initial_inputs: Vec<Arc<dyn Buffer>>,
    /// An output that is known to come only with the run's end.
    pub final_output: Option<usize>,
}

impl Network {
    pub fn compile(origin: Origin, request: Request) -> Result<(Arc<Self>, Program)> {
        let _no_fork = process::delay_forks();
        let (graph, compiled) = origin.compile(&request)?;
        let initial_inputs = graph.inputs.iter().map(|input| {
            let mut buffer = origin.backend.allocate(input.port.byte_len())?;
            input.initial.iter().try_for_each(|tensor| buffer.write(tensor.bytes()))?;
            Ok(buffer.into())
        });
        let computed_last = (0..graph.outputs.len()).max_by_key(|&index| graph.outputs[index].node);
        let network = Self {
            inputs: graph.inputs.iter().map(|input| input.port.clone()).collect(),
            outputs: compiled.outputs.clone(),
            initial_inputs: initial_inputs.collect::<Result<_>>()?,
            final_output: computed_last.filter(|index| index + 1 == graph.outputs.len()),
            origin,
        };
        Ok((Arc::new(network), Program::new(request, compiled)))
    }

    pub fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        self.origin.backend.allocate(bytes).map(Arc::from)
    }
}

pub(super) struct Compiled {
    pub plan: Arc<dyn Plan>,
    /// The message for each check.
    pub checks: Vec<String>,
    /// The network's outputs and then, under a monitor, every layer's.
    pub outputs: Vec<Port>,
}

/// A network with one set of weights. A variant is compiled by the first run that needs it, so that replacing many
/// weights costs one compilation and submitting never waits for it.
pub(super) struct Program {
    pub request: Request,
    compiled: OnceLock<Result<Compiled>>,
}

impl Program {
    pub fn new(request: Request, compiled: Compiled) -> Self {
        Self { request, compiled: Ok(compiled).into() }
    }

    pub fn variant(&self, change: impl FnOnce(&mut Request)) -> Arc<Self> {
        let mut request = self.request.clone();
        change(&mut request);
        Arc::new(Self { request, compiled: OnceLock::new() })
    }

    pub fn compiled(&self, network: &Network) -> Result<&Compiled> {
        let compiled = self.compiled.get().unwrap_or_else(|| {
            let _no_fork = process::delay_forks();
            self.compiled.get_or_init(|| {
                let (graph, compiled) = network.origin.compile(&self.request)?;
                let same_inputs = graph.inputs.iter().map(|input| &input.port).eq(&network.inputs);
                ensure!(
                    same_inputs && compiled.outputs.starts_with(&network.outputs),
                    InvalidArgument,
                    "a replaced weight or a monitor changes the predictor's inputs or outputs"
                );
                Ok(compiled)
            })
        });
        compiled.as_ref().map_err(Clone::clone)
    }
}

type Show = dyn Fn(&str, Tensor) + Send + Sync;

/// Is shown the value of every layer.
pub(super) struct Monitor {
    pub show: Box<Show>,
    pub with_inputs: bool,
}

/// All that a run takes from its handle when it is submitted, inputs aside.
#[derive(Clone)]
pub(super) struct Setup {
    pub program: Arc<Program>,
    pub monitor: Option<Arc<Monitor>>,
    pub profiler: Option<Profiler>,
    /// Device memory of the caller's, by the index of the output that goes there.
    pub bound_outputs: BTreeMap<usize, Arc<dyn Buffer>>,
}

impl From<Arc<Program>> for Setup {
    fn from(program: Arc<Program>) -> Self {
        Self { program, monitor: None, profiler: None, bound_outputs: BTreeMap::new() }
    }
}

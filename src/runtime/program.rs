//! What a run computes: a model with one set of weights, and the variants of it that a handle can ask for.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use super::merging::Verdicts;
use super::network::{Network, Origin};
use super::planner::Planner;
use super::{Profiler, Tensor, process};
use crate::Result;
use crate::backend::Buffer;
use crate::import::{Opened, Request, Signature};

/// A network with one set of weights. A variant is opened by the first run that needs it, so that replacing many
/// weights costs one compilation and submitting never waits for it.
pub(super) struct Program {
    pub request: Request,
    planner: OnceLock<Result<Planner>>,
    pub verdicts: Verdicts,
}

fn open(origin: &Origin, request: &Request) -> Result<(Signature, Planner)> {
    let Opened { signature, lowerer, first_stage } = origin.model.clone().open(request)?;
    let planner = Planner::new(origin.clone(), lowerer, &signature, first_stage)?;
    Ok((signature, planner))
}

impl Program {
    pub fn create(origin: Origin, request: Request) -> Result<(Arc<Network>, Self)> {
        let _no_fork = process::delay_forks();
        let (signature, planner) = open(&origin, &request)?;
        let network = Network::new(origin, signature, planner.at_creation().and_then(|stage| stage.final_output))?;
        Ok((Arc::new(network), Self { request, planner: Ok(planner).into(), verdicts: Verdicts::default() }))
    }

    pub fn variant(&self, change: impl FnOnce(&mut Request)) -> Arc<Self> {
        let mut request = self.request.clone();
        change(&mut request);
        Arc::new(Self { request, planner: OnceLock::new(), verdicts: Verdicts::default() })
    }

    pub fn planner(&self, network: &Network) -> Result<&Planner> {
        let planner = self.planner.get().unwrap_or_else(|| {
            let _no_fork = process::delay_forks();
            self.planner.get_or_init(|| {
                let (signature, planner) = open(&network.origin, &self.request)?;
                ensure!(
                    signature.inputs.iter().map(|input| &input.port).eq(&network.inputs)
                        && signature.outputs.iter().map(|output| &output.port).eq(&network.outputs),
                    InvalidArgument,
                    "a replaced weight or a monitor changes the predictor's inputs or outputs"
                );
                Ok(planner)
            })
        });
        planner.as_ref().map_err(Clone::clone)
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

//! The choices made at a predictor's creation.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::network::Origin;
use super::settings::Settings;
use super::{Algorithms, CpuInt8, CpuIsa, Device, Precision, Predictor, Quantize};
use crate::import::{self, Request};
use crate::{DType, Result, backend};

/// The shapes and options of a predictor to be. An option that is set wins over its environment variable.
#[must_use]
#[derive(Clone)]
pub struct Builder {
    model: Arc<dyn import::Model>,
    request: Request,
    settings: Settings,
    seed: Option<u64>,
}

impl Builder {
    pub(super) fn new(model: Arc<dyn import::Model>) -> Self {
        Self { model, request: Request::default(), settings: Settings::default(), seed: None }
    }

    /// Gives the shape that an input starts with. An ONNX model needs none, and an MXNet model none that follows from
    /// others.
    pub fn input(mut self, name: &str, shape: &[usize]) -> Self {
        self.request.shapes.push((name.into(), shape.into()));
        self
    }

    /// Gives an input's type, where it is neither float32 nor fixed by the file.
    pub fn input_type(mut self, name: &str, dtype: DType) -> Self {
        self.request.dtypes.push((name.into(), dtype));
        self
    }

    /// Adds a layer to use as an output, in place of the model's own outputs.
    pub fn output(mut self, layer: &str) -> Self {
        self.request.outputs.push(layer.into());
        self
    }

    /// Where to compute; the CPU by default.
    pub fn device(mut self, device: Device) -> Self {
        self.settings.device = device;
        self
    }

    /// How many threads compute on the CPU (`MXPRED_NUM_THREADS`). Runs side by side divide them.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = Some(threads);
        self
    }

    /// The narrowest arithmetic to permit (`MXPRED_PRECISION`).
    pub fn precision(mut self, precision: Precision) -> Self {
        self.settings.precision = Some(precision);
        self
    }

    /// Whether sums may be formed in ways that save multiplications (`MXPRED_ALGORITHMS`).
    pub fn algorithms(mut self, algorithms: Algorithms) -> Self {
        self.settings.algorithms = Some(algorithms);
        self
    }

    /// Whether a float model's products with constant weights may run in integers (`MXPRED_QUANTIZE`).
    pub fn quantize(mut self, quantize: Quantize) -> Self {
        self.settings.quantize = Some(quantize);
        self
    }

    /// The highest kind of instructions to multiply 8-bit integers with (`MXPRED_CPU_INT8`).
    pub fn cpu_int8(mut self, instructions: CpuInt8) -> Self {
        self.settings.cpu_int8 = Some(instructions);
        self
    }

    /// The highest family of CPU kernels to use (`MXPRED_CPU_ISA`).
    pub fn cpu_isa(mut self, isa: CpuIsa) -> Self {
        self.settings.cpu_isa = Some(isa);
        self
    }

    /// Where compiled kernels and tuning results are kept (`MXPRED_CACHE_DIR`). A folder that is named also keeps the
    /// CPU's packed weights, which later processes map.
    pub fn cache_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.cache_dir = Some(folder.into());
        self
    }

    /// The most MiB that weights may take in the cache, and kernels as well (`MXPRED_CACHE_LIMIT_MB`); 4,096 by default.
    pub fn cache_limit_mb(mut self, megabytes: usize) -> Self {
        self.settings.cache_limit_mb = Some(megabytes);
        self
    }

    /// How many runs may be queued at once; by default 4, times the largest batch, times the runs side by side.
    pub fn queue_depth(mut self, places: usize) -> Self {
        self.settings.queue_depth = Some(places);
        self
    }

    /// Merges requests that differ only along the first axis, up to this many samples (`MXPRED_MAX_BATCH`). A model
    /// whose samples may affect each other is never merged.
    pub fn max_batch(mut self, samples: usize) -> Self {
        self.settings.max_batch = Some(samples);
        self
    }

    /// The longest that a request waits for others to be merged with (`MXPRED_MAX_DELAY_US`).
    pub fn max_delay(mut self, delay: Duration) -> Self {
        self.settings.max_delay = Some(delay);
        self
    }

    /// How many requests, or batches of them, compute side by side (`MXPRED_PARALLEL_RUNS`).
    pub fn parallel_runs(mut self, runs: usize) -> Self {
        self.settings.parallel_runs = Some(runs);
        self
    }

    /// Leaves this output on the GPU until it is read, as suits one that only feeds another predictor.
    pub fn lazy_output(mut self, index: usize) -> Self {
        self.settings.lazy_outputs.push(index);
        self
    }

    /// Has the random operators draw the same numbers in each predictor's first run, second run and so on. Without a
    /// seed each predictor draws its own.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Has an output that comes straight from `NonMaxSuppression` hold only the selected boxes, without rows of -1.
    pub fn true_box_count(mut self) -> Self {
        self.request.true_box_count = true;
        self
    }

    /// Compiles the model.
    pub fn build(self) -> Result<Predictor> {
        let Self { model, request, settings, seed } = self;
        let device = settings.device;
        let environment = |name: &str| std::env::var_os(name);
        let serving = settings.serving(environment)?;
        let options = settings.backend_options(serving.parallel_runs, environment)?;
        let backend = backend::open(device.kind(), &options)?;
        let origin =
            Origin { model, backend, fold_cache: Arc::default(), device, threads: options.threads, serving, seed };
        let predictor = Predictor::compile(origin, request)?;
        options.lazy_outputs.iter().try_for_each(|&index| predictor.output_port(index).map(drop))?;
        Ok(predictor)
    }
}

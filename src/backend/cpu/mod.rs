//! The CPU back end. `docs/cpu.md` explains its kernels.

mod accuracy;
mod append;
mod attention;
mod concat;
mod constants;
mod contraction;
mod executor;
mod forks;
mod gemm;
mod image;
mod irregular;
mod kernel;
mod map;
mod matmul;
mod plan;
mod quantized;
mod recurrent;
mod rows;
mod simd;
mod steps;
pub(super) mod threads;

use std::sync::Arc;

pub use constants::evaluate_constant;
pub use threads::{MAX_THREADS, available_threads};

use self::image::conv::{Arithmetics, Compiler, CostModel, PackedWeights};
use self::kernel::Target;
use self::plan::CpuPlan;
use self::quantized::QuantizedKernels;
use self::simd::Simd;
use self::threads::Team;
use super::cache_buffer::CacheMemory;
use super::disk_cache::DiskCache;
use super::{Algorithms, Backend, Buffer, CpuIsa, HostBuffer, Options, Plan};
use crate::Result;
use crate::graph::{Graph, Node};

struct Cpu {
    target: Target,
    parallel_runs: usize,
    algorithms: Algorithms,
    arithmetics: Arithmetics,
    packed: PackedWeights,
    quantized: QuantizedKernels,
}

/// The families of kernels that this CPU runs, from the slowest to the fastest.
pub fn available_isas() -> Vec<CpuIsa> {
    Simd::available().into_iter().map(Simd::family).collect()
}

pub fn open(options: &Options) -> Result<Arc<dyn Backend>> {
    let target = Target { simd: Simd::best(options.cpu_isa), threads: options.threads.clamp(1, MAX_THREADS) };
    // Now, since a compilation holds up forks, and registering the pool's fork handler can wait for one.
    Team::among(options.parallel_runs, target.threads)?;
    let arithmetics = Arithmetics::detect(target.simd, options.precision)?;
    let disk = DiskCache::new(options.cache_dir.as_deref(), "weights", options.cache_limit);
    let disk = options.caches_weights.then(|| Arc::new(disk));
    Ok(Arc::new(Cpu {
        target,
        parallel_runs: options.parallel_runs,
        algorithms: options.algorithms,
        arithmetics,
        packed: PackedWeights::new(disk.as_ref(), target.simd),
        quantized: QuantizedKernels::new(target, options, disk.as_ref()),
    }))
}

impl Backend for Cpu {
    fn compile(&self, graph: &Graph) -> Result<Arc<dyn Plan>> {
        graph.verify()?;
        let network_bytes =
            graph.nodes.iter().filter_map(Node::constant).map(|tensor| tensor.unaligned_bytes().len()).sum();
        let costs = CostModel::new(self.target, self.arithmetics.clone(), network_bytes);
        let permitted = accuracy::permitted_algorithms(graph, self.algorithms);
        let compiler = Compiler {
            costs: &costs,
            permitted: &permitted,
            packed: &self.packed,
            team: &Team::among(self.parallel_runs, self.target.threads)?,
        };
        let (prepared_steps, concat_slots) = steps::prepare(graph, &compiler, &self.quantized)?;
        Ok(Arc::new(CpuPlan::new(graph, prepared_steps, &concat_slots, self.target, self.parallel_runs)?))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(HostBuffer::zeroed(bytes)?))
    }

    fn accepts(&self, buffer: &dyn Buffer) -> bool {
        HostBuffer::of(buffer).is_ok()
    }

    fn grows_caches(&self) -> bool {
        true
    }

    fn allocate_cache(&self, bytes: usize) -> Result<Arc<dyn CacheMemory>> {
        Ok(Arc::new(HostBuffer::sparse(bytes)?))
    }
}

//! The CUDA back end. `docs/cuda.md` explains its kernels and how a run proceeds.
//!
//! [`lower`] turns a graph into launches of the kernels in `kernels/`; [`plan`] compiles those, has [`conv`] choose
//! among variants, and uploads the constants; [`executor`] replays the launches as CUDA graphs.

mod buffer;
mod coded_filters;
mod compiler;
mod constant;
mod conv;
mod driver;
mod element;
mod executor;
mod filters;
mod kernel;
mod launch;
mod library;
mod lower;
pub mod offline;
mod operand;
mod plan;
mod replays;
mod row_order;
mod staging;
mod target;
mod workers;

use std::sync::Arc;

use super::cache_buffer::CacheMemory;
use super::disk_cache::DiskCache;
use buffer::{GpuBuffer, Link};
use conv::autotune::Autotuner;
pub use conv::autotune::Tuning;
use driver::{Card, DeviceMemory, Gpu};
use library::Library;
use plan::GpuPlan;
pub use target::Path;
use target::Target;

use super::{Backend, Buffer, GpuInfo, Options, Plan, WeightCache};
use crate::Result;
use crate::graph::Graph;

struct Cuda {
    target: Target,
    link: Arc<Link>,
    library: Library,
    autotuner: Autotuner,
    constants: WeightCache<constant::Key, DeviceMemory>,
    lazy_outputs: Vec<usize>,
}

pub fn open(options: &Options) -> Result<Arc<dyn Backend>> {
    open_with(options, Path::from_environment()?, Tuning::Fastest)
}

/// A back end that uses no newer path than `newest`.
pub fn open_with(options: &Options, newest: Path, tuning: Tuning) -> Result<Arc<dyn Backend>> {
    let gpu = Gpu::open(options.device_id)?;
    Ok(Arc::new(Cuda {
        target: Target::new(gpu.card.clone(), options.precision, newest),
        library: Library::new(gpu, DiskCache::new(options.cache_dir.as_deref(), "cuda", options.cache_limit))?,
        link: Arc::new(Link::new(gpu, options.threads)?),
        autotuner: Autotuner::new(gpu, tuning),
        constants: WeightCache::default(),
        lazy_outputs: options.lazy_outputs.clone(),
    }))
}

/// The GPUs that the driver shows; none without a driver.
pub fn gpus() -> Vec<GpuInfo> {
    let info = |card: Card| GpuInfo {
        name: card.name,
        memory_bytes: card.memory_bytes as u64,
        compute_capability: (card.generation / 10, card.generation % 10),
    };
    (0..driver::device_count().unwrap_or(0)).map_while(|number| Card::query(number).ok()).map(info).collect()
}

impl Backend for Cuda {
    fn compile(&self, graph: &Graph) -> Result<Arc<dyn Plan>> {
        graph.verify()?;
        Ok(Arc::new(GpuPlan::new(self, graph)?))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(GpuBuffer::zeroed(&self.link, bytes)?))
    }

    fn accepts(&self, buffer: &dyn Buffer) -> bool {
        GpuBuffer::of(buffer, self.link.gpu).is_some()
    }

    fn grows_caches(&self) -> bool {
        true
    }

    fn allocate_cache(&self, bytes: usize) -> Result<Arc<dyn CacheMemory>> {
        Ok(Arc::new(GpuBuffer::uninitialised(&self.link, bytes)?))
    }

    fn bind(&self, address: u64, bytes: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(GpuBuffer::borrowed(&self.link, address, bytes)?))
    }
}

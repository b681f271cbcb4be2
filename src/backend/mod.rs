//! Graph to replayable plan. The runtime sees every device through these traits.

pub mod cache_buffer;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod disk_cache;
pub(crate) mod float_mode;
mod host_buffer;
pub mod memory_plan;
mod narrow_weights;
mod options;
mod reference;
mod requantization;
pub(crate) mod thread;
mod weight_cache;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

pub use cpu::evaluate_constant;
pub use device::{Device, GpuInfo, gpus, open};
pub use host_buffer::HostBuffer;
pub use options::{Algorithms, CpuInt8, CpuIsa, Options, Precision, Quantize};
pub use weight_cache::WeightCache;

use crate::graph::Graph;
use crate::{Error, Result};

/// A device, opened with one set of [`Options`]. All plans of one back end share their packed weights.
pub trait Backend: Send + Sync {
    /// Makes every choice that does not depend on a run's data. The graph has been through `optimize`.
    fn compile(&self, graph: &Graph) -> Result<Arc<dyn Plan>>;

    /// Zeroed memory for an input or a result.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>>;

    /// Whether runs can take this buffer as an input as it is. Otherwise the runtime copies it through the host.
    fn accepts(&self, buffer: &dyn Buffer) -> bool;

    /// Whether it compiles graphs for a range of cache lengths, whose caches are [`cache_buffer`]s.
    fn grows_caches(&self) -> bool {
        false
    }

    /// Memory with arbitrary content, if it [grows caches](Self::grows_caches).
    fn allocate_cache(&self, _bytes: usize) -> Result<Arc<dyn cache_buffer::CacheMemory>> {
        bail!(Internal, "this back end grows no caches")
    }

    /// The caller's own device memory as an input or a result. Runs neither upload nor download it, `read` fetches
    /// it, and dropping it frees nothing. A range that is not this device's memory, or is misaligned, is refused.
    fn bind(&self, _address: u64, _bytes: usize) -> Result<Box<dyn Buffer>> {
        bail!(Unsupported, "only a predictor on a GPU can use device pointers")
    }
}

/// A compiled network: immutable, and shared by clones.
pub trait Plan: Any + Send + Sync {
    /// What a run does, in order, copies aside.
    fn steps(&self) -> &[Step];

    /// The bytes of activations and scratch space that each executor holds.
    fn arena_bytes(&self) -> usize;

    /// The memory for one run at a time.
    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>>;
}

/// The plan as the type that its own back end made it.
fn own_plan<T: Plan>(plan: &Arc<dyn Plan>) -> Result<Arc<T>> {
    let plan: Arc<dyn Any + Send + Sync> = plan.clone();
    plan.downcast().map_err(|_| error!(Internal, "a plan is of another back end"))
}

/// The size that memory grows to, so that slowly rising needs allocate only now and then.
pub(crate) fn grown(capacity: usize, needed: usize) -> usize {
    needed.max(capacity.saturating_add(capacity / 2))
}

/// One kernel of a plan.
#[derive(Clone, Debug)]
pub struct Step {
    /// The kernel and its variant, such as `conv winograd 4x4`.
    pub kernel: String,
    /// The model's layers that it computes.
    pub layers: Vec<Arc<str>>,
}

/// Replays a plan on whichever thread calls it, which may have little stack.
pub trait Executor: Send {
    /// Has later runs replay another plan of the same back end. All plans share the executor's memory, which grows
    /// to the largest. After a failure it must be switched again before it runs.
    fn switch_to(&mut self, plan: &Arc<dyn Plan>) -> Result<()>;

    /// Computes one run, and returns its compute time once the device has let go of its buffers.
    /// The runtime recycles a few sets of buffers, and once they have all been seen a run allocates nothing.
    fn run(&mut self, run: Run<'_>) -> Result<Duration>;
}

/// The data of one run.
pub struct Run<'a> {
    /// In the order of [`Graph::inputs`]. Other runs may be reading them too.
    pub inputs: &'a [Arc<dyn Buffer>],
    /// In the order of [`Graph::results`]. Nothing else touches one until [`Observer::result_ready`] names it.
    pub results: &'a [Arc<dyn Buffer>],
    pub observer: &'a dyn Observer,
    /// Receives the run's timeline, if it is being profiled.
    pub spans: Option<&'a mut Vec<Span>>,
}

/// The runtime's side of a run in progress. All calls come from the thread inside [`Executor::run`].
pub trait Observer {
    /// Cheap, and asked between steps. Once it is true the executor returns `Cancelled` as soon as it safely can.
    fn is_cancelled(&self) -> bool;

    fn ensure_wanted(&self) -> Result<()> {
        if self.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }

    /// The result with this index can now be read, while later steps still run. A run that succeeds need not name
    /// its last results: returning covers them.
    fn result_ready(&self, index: usize);

    /// A CUDA stream of the caller's. The run starts after what is in it now, and what is put into it after
    /// [`Self::launched`] starts after the run. It is valid until that call.
    fn stream(&self) -> Option<usize> {
        None
    }

    /// All the run's work is on the device, and ordered with [`Self::stream`].
    fn launched(&self) {}
}

/// The memory of an input or a result: on a GPU, device memory with a pinned twin on the host.
///
/// The runtime writes only to a buffer that nothing else refers to, and reads a result only after it is ready. A
/// result may then be the input of other runs.
pub trait Buffer: Any + Send + Sync {
    /// The most bytes that it can be resized to.
    fn capacity(&self) -> usize;

    /// Gives it another length within its capacity, and arbitrary content.
    fn resize(&mut self, bytes: usize) -> Result<()>;

    /// The content, if it is in host memory.
    fn host(&self) -> Option<&[u8]>;

    /// Replaces the whole content. It may start an upload, but waits for no run.
    fn write(&mut self, bytes: &[u8]) -> Result<()>;

    /// Copies the whole content out, fetching it from the device first if the run did not.
    fn read(&self, bytes: &mut [u8]) -> Result<()>;

    /// The host side, for the caller to fill in place of a `write`. [`Self::filled`] follows.
    fn host_mut(&mut self) -> Result<&mut [u8]> {
        bail!(Unsupported, "this device's buffers cannot be filled in place")
    }

    /// Makes what is in [`Self::host_mut`] the content. It may start an upload, but waits for no run.
    fn filled(&mut self) -> Result<()> {
        Ok(())
    }

    /// Makes these buffers' contents, of these lengths, its own in turn. It waits for no run.
    fn join(&mut self, parts: &[(&dyn Buffer, usize)]) -> Result<()> {
        join_on_host(self, parts)
    }
}

fn join_on_host(whole: &mut (impl Buffer + ?Sized), parts: &[(&dyn Buffer, usize)]) -> Result<()> {
    let mut rest = whole.host_mut()?;
    for &(part, len) in parts {
        part.read(rest.split_off_mut(..len).ok_or_else(|| error!(Internal, "the parts exceed their whole"))?)?;
    }
    whole.filled()
}

/// A stretch of a profiled run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub activity: Activity,
    /// Microseconds since [`Executor::run`] was entered; negative for an upload that began before.
    pub start_us: f64,
    pub duration_us: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// The step with this index in [`Plan::steps`].
    Step(usize),
    /// The input with this index, from host to device.
    Upload(usize),
    /// The result with this index, from device to host.
    Download(usize),
}

/// The primitives that work on whole rows, which each device serves with one kernel.
#[derive(Clone, Copy)]
pub(crate) enum RowFunction {
    Softmax { log: bool },
    Normalize { epsilon: f32, center: bool },
}

//! Opens a back end by its kind.

use std::sync::Arc;

use super::{Backend, Options};
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Reference,
    Cpu,
    Cuda,
}

/// A CUDA GPU.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// The product's name.
    pub name: String,
    /// All of its memory.
    pub memory_bytes: u64,
    /// Major and minor.
    pub compute_capability: (u32, u32),
}

pub fn open(device: Device, options: &Options) -> Result<Arc<dyn Backend>> {
    match device {
        Device::Reference => Ok(Arc::new(super::reference::Reference)),
        Device::Cpu => super::cpu::open(options),
        #[cfg(feature = "cuda")]
        Device::Cuda => super::cuda::open(options),
        #[cfg(not(feature = "cuda"))]
        Device::Cuda => bail!(Unsupported, "no GPU is available: the library was built without its cuda feature"),
    }
}

/// The GPUs that the driver shows; none without a driver.
pub fn gpus() -> Vec<GpuInfo> {
    #[cfg(feature = "cuda")]
    return super::cuda::gpus();
    #[cfg(not(feature = "cuda"))]
    Vec::new()
}

//! Memory on the GPU, and host memory that the GPU can reach.

use std::ffi::c_void;

use super::sys;
use super::{Gpu, Shared};
use crate::Result;
use crate::graph::limits;

/// Every allocation is a whole number of these, so that kernels can copy it in vectors.
const WORD: usize = 16;

fn padded(bytes: usize) -> Result<usize> {
    ensure!(bytes as u64 <= limits::ALLOCATION_BYTES, OutOfMemory, "out of GPU memory: cannot allocate {bytes} bytes");
    Ok(bytes.max(1).next_multiple_of(WORD))
}

/// Uninitialised memory. Dropping it waits for whatever the GPU is doing.
pub struct DeviceMemory {
    gpu: &'static Gpu,
    address: u64,
}

impl DeviceMemory {
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let size = padded(bytes)?;
        // SAFETY: a plain allocation.
        let address = unsafe { gpu.fetch(&format!("allocate {bytes} bytes"), |out| sys::cuMemAlloc_v2(out, size)) }?;
        Ok(Self { gpu, address })
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours.
        self.gpu.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Page-locked host memory, uninitialised. Kernels reach it at the host's address.
pub struct PinnedMemory {
    gpu: &'static Gpu,
    start: Shared<*mut c_void>,
}

impl PinnedMemory {
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let size = padded(bytes)?;
        let action = format!("pin {bytes} bytes of host memory");
        // SAFETY: a plain allocation.
        let start =
            unsafe { gpu.fetch(&action, |out| sys::cuMemHostAlloc(out, size, sys::CU_MEMHOSTALLOC_DEVICEMAP)) }?;
        Ok(Self { gpu, start: Shared(start) })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.0.cast()
    }

    pub fn address(&self) -> u64 {
        self.start.0.expose_provenance() as u64
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours.
        self.gpu.release(|| unsafe { sys::cuMemFreeHost(self.start.0) });
    }
}

impl Gpu {
    /// Checks that a range that the caller names is memory of this GPU.
    pub fn check_range(&self, address: u64, bytes: usize) -> Result<()> {
        use sys::CUpointer_attribute::*;
        let mut number = -1i32;
        let mut kind = 0u32;
        let mut start = 0u64;
        let mut size = 0usize;
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut values: [*mut c_void; 4] =
            [(&raw mut number).cast(), (&raw mut kind).cast(), (&raw mut start).cast(), (&raw mut size).cast()];
        // SAFETY: each value has its attribute's type. An unknown address leaves them as they are, or zero.
        let query = || unsafe { sys::cuPointerGetAttributes(4, attributes.as_mut_ptr(), values.as_mut_ptr(), address) };
        self.call("look up a device pointer", query)?;
        let is_ours = number == self.number as i32 && kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
        ensure!(is_ours, InvalidArgument, "{address:#x} is not memory of GPU {}", self.number);
        let room = (start + size as u64).saturating_sub(address);
        ensure!(
            room >= bytes as u64,
            InvalidArgument,
            "{address:#x} has room for {room} bytes, and {bytes} are needed"
        );
        Ok(())
    }
}

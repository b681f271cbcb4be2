//! Queues of work on the GPU, and marks in them.

use std::time::{Duration, Instant};

use super::sys::{self, CUresult};
use super::{Gpu, Shared, check};
use crate::Result;

/// How long a wait spins. Sleeping costs about 50 us, which matters only to runs shorter than this.
const SPIN: Duration = Duration::from_millis(4);
const NAP: Duration = Duration::from_micros(50);

/// The start of some rows, and the bytes from one to the next.
#[derive(Clone, Copy)]
pub enum Pitched {
    Host(*mut u8, usize),
    Device(u64, usize),
}

impl Pitched {
    /// As the driver describes either end of a copy.
    fn fields(self) -> (sys::CUmemorytype, *mut u8, u64, usize) {
        match self {
            Self::Host(start, pitch) => (sys::CUmemorytype::CU_MEMORYTYPE_HOST, start, 0, pitch),
            Self::Device(start, pitch) => (sys::CUmemorytype::CU_MEMORYTYPE_DEVICE, std::ptr::null_mut(), start, pitch),
        }
    }
}

/// Never ordered with the host program's default stream.
pub struct Stream {
    pub(super) gpu: &'static Gpu,
    pub(super) handle: Shared<sys::CUstream>,
}

impl Stream {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: a plain creation.
        let handle = unsafe { gpu.fetch("create a stream", |out| sys::cuStreamCreate(out, flags)) }?;
        Ok(Self { gpu, handle: Shared(handle) })
    }

    /// Later work waits for the event as it was last recorded.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.gpu.call("order two streams", || unsafe { sys::cuStreamWaitEvent(self.handle.0, event.handle.0, 0) })
    }

    /// Later work waits for what is now in a stream of the caller's; `cue` is used to say so.
    ///
    /// # Safety
    /// `callers` is a live stream of this GPU's primary context, or 0 for its default stream.
    pub unsafe fn follow(&self, callers: usize, cue: &Event) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        let record = || unsafe { sys::cuEventRecord(cue.handle.0, std::ptr::with_exposed_provenance_mut(callers)) };
        self.gpu.call("follow the caller's stream", record)?;
        self.wait_for(cue)
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.gpu.call("record an event", || unsafe { sys::cuEventRecord(event.handle.0, self.handle.0) })
    }

    /// # Safety
    /// `bytes` at both addresses stay allocated, and unused by others, until the copy is done.
    pub unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        self.gpu.call("copy to the GPU", || unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, self.handle.0) })
    }

    /// # Safety
    /// As for [`Self::upload`].
    pub unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        self.gpu
            .call("copy from the GPU", || unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, self.handle.0) })
    }

    /// # Safety
    /// As for [`Self::upload`].
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        self.gpu.call("copy on the GPU", || unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle.0) })
    }

    /// # Safety
    /// As for [`Self::upload`], for the first `row_bytes` of so many rows.
    pub unsafe fn copy_rows(&self, to: Pitched, from: Pitched, rows: usize, row_bytes: usize) -> Result<()> {
        let (source_kind, source_host, source_device, source_pitch) = from.fields();
        let (target_kind, target_host, target_device, target_pitch) = to.fields();
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: source_kind,
            srcHost: source_host.cast(),
            srcDevice: source_device,
            srcArray: std::ptr::null_mut(),
            srcPitch: source_pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: target_kind,
            dstHost: target_host.cast(),
            dstDevice: target_device,
            dstArray: std::ptr::null_mut(),
            dstPitch: target_pitch,
            WidthInBytes: row_bytes,
            Height: rows,
        };
        // SAFETY: the caller vouches for the memory.
        self.gpu.call("copy a cache", || unsafe { sys::cuMemcpy2DAsync_v2(&copy, self.handle.0) })
    }

    /// # Safety
    /// As for [`Self::upload`].
    pub unsafe fn fill(&self, to: u64, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        self.gpu.call("clear GPU memory", || unsafe { sys::cuMemsetD8Async(to, value, bytes, self.handle.0) })
    }

    pub fn finish(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        self.gpu.call("finish its work", || unsafe { sys::cuStreamSynchronize(self.handle.0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours; the driver lets queued work finish.
        self.gpu.release(|| unsafe { sys::cuStreamDestroy_v2(self.handle.0) });
    }
}

pub struct Event {
    gpu: &'static Gpu,
    handle: Shared<sys::CUevent>,
}

impl Event {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        // SAFETY: a plain creation.
        let handle = unsafe { gpu.fetch("create an event", |out| sys::cuEventCreate(out, 0)) }?;
        Ok(Self { gpu, handle: Shared(handle) })
    }

    /// Later work in a stream of the caller's waits for this event.
    ///
    /// # Safety
    /// As for [`Stream::follow`].
    pub unsafe fn hold_back(&self, callers: usize) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        let wait =
            || unsafe { sys::cuStreamWaitEvent(std::ptr::with_exposed_provenance_mut(callers), self.handle.0, 0) };
        self.gpu.call("hold the caller's stream back", wait)
    }

    /// Returns once the work before the event is done. An event that was never recorded is done.
    pub fn wait(&self) -> Result<()> {
        let _entered = self.gpu.enter()?;
        let start = Instant::now();
        for polls in 1u64.. {
            // SAFETY: the handle is alive.
            match unsafe { sys::cuEventQuery(self.handle.0) } {
                CUresult::CUDA_ERROR_NOT_READY if start.elapsed() > SPIN => std::thread::sleep(NAP),
                CUresult::CUDA_ERROR_NOT_READY if polls.is_multiple_of(64) => std::thread::yield_now(),
                CUresult::CUDA_ERROR_NOT_READY => std::hint::spin_loop(),
                status => return check(status, "finish a run"),
            }
        }
        Ok(())
    }

    /// Microseconds from an earlier event to this one; both must be done.
    pub fn micros_since(&self, earlier: &Event) -> Result<f64> {
        // SAFETY: both handles are alive.
        let millis: f32 = unsafe {
            self.gpu.fetch("time a run", |out| sys::cuEventElapsedTime(out, earlier.handle.0, self.handle.0))
        }?;
        Ok(f64::from(millis) * 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        self.gpu.release(|| unsafe { sys::cuEventDestroy_v2(self.handle.0) });
    }
}

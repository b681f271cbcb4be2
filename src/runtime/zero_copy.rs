//! Inputs and outputs without the copy: the library's own input buffers, and the caller's own memory.

use std::ptr::NonNull;
use std::sync::Arc;

use super::ports::check_size;
use super::queue::{Patience, Queue, Submission};
use super::source::{Content, Source};
use super::{Port, Predictor, Run, process};
use crate::backend::{Buffer, HostBuffer};
use crate::{DType, Result};

/// `CU_STREAM_PER_THREAD`, which would mean another stream on the thread that launches the run.
const PER_THREAD_STREAM: usize = 2;

/// A buffer of the library's, pinned on a GPU, that no run uses until it is committed.
pub struct MappedInput {
    queue: Arc<Queue>,
    index: usize,
    /// Where the input stands at another shape than at creation.
    reshaped: Option<Port>,
    buffer: Arc<dyn Buffer>,
}

impl MappedInput {
    fn buffer(&mut self) -> &mut dyn Buffer {
        Arc::get_mut(&mut self.buffer).expect("a spare is unused")
    }

    /// The input that it is for.
    pub fn port(&self) -> &Port {
        self.reshaped.as_ref().unwrap_or(&self.queue.network.inputs[self.index])
    }

    /// The bytes to fill. They start out with arbitrary content.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.buffer().host_mut()
    }

    /// Makes it the input of later runs, without waiting for any run.
    pub fn commit(mut self) -> Result<()> {
        self.buffer().filled()?;
        self.queue.commit_input(self.index, self.port().shape[..].into(), self.buffer)
    }
}

fn host_pointer(address: u64, dtype: DType) -> Result<NonNull<u8>> {
    let aligned = usize::try_from(address).ok().filter(|address| address.is_multiple_of(dtype.size()));
    let pointer = aligned.and_then(|address| NonNull::new(std::ptr::with_exposed_provenance_mut(address)));
    pointer.ok_or_else(|| error!(InvalidArgument, "{address:#x} is not an aligned address for {dtype}"))
}

impl Predictor {
    /// A buffer to write an input into, which saves the copy that [`Self::set_input`] makes.
    pub fn map_input(&self, name: &str) -> Result<MappedInput> {
        let index = self.queue.network.input_index(name)?;
        let shape = self.standing_shape(index)?;
        let port = &self.inputs()[index];
        let reshaped = (*shape != *port.shape).then(|| Port { shape: shape.to_vec(), ..port.clone() });
        let buffer = self.queue.spare_input(index, reshaped.as_ref().unwrap_or(port).byte_len())?;
        Ok(MappedInput { queue: self.queue.clone(), index, reshaped, buffer })
    }

    /// # Safety
    /// As for [`Self::bind_input`].
    unsafe fn bind(&self, side: &str, port: &Port, address: u64, bytes: usize) -> Result<Arc<dyn Buffer>> {
        let buffer = if self.device().is_gpu() {
            let _no_fork = process::delay_forks();
            self.queue.network.origin.backend.bind(address, bytes)
        } else {
            // SAFETY: the caller vouches for the memory.
            host_pointer(address, port.dtype).map(|start| Box::new(unsafe { HostBuffer::borrowed(start, bytes) }) as _)
        };
        buffer.map(Arc::from).map_err(|error| error.context(format_args!("{side} {:?}", port.name)))
    }

    /// Has later runs read an input in place, until the input is set again. The address is one of the predictor's
    /// device: of host memory for the CPU.
    ///
    /// # Safety
    /// The memory must stay allocated, and unchanged, while a run that reads it is on the device. After
    /// [`Self::cancel`] that lasts until a later run has finished or the predictor is dropped; with parallel runs,
    /// until the latter.
    pub unsafe fn bind_input(&self, name: &str, address: u64, bytes: usize) -> Result<()> {
        let index = self.queue.network.input_index(name)?;
        let port = &self.inputs()[index];
        let shape = self.standing_shape(index)?;
        check_size("input", name, port.dtype, &shape, bytes)?;
        // SAFETY: the caller vouches for the memory.
        let buffer = unsafe { self.bind("input", port, address, bytes) }?;
        self.queue.set_input(index, Source { shape, content: Content::Buffer(buffer) })
    }

    /// Has later runs write an output straight to memory of the predictor's device, and copy it only if it is read.
    ///
    /// # Safety
    /// As for [`Self::bind_input`]; and the memory must also last for as long as that output of those runs is used.
    pub unsafe fn bind_output(&self, index: usize, address: u64, bytes: usize) -> Result<()> {
        let port = self.output_port(index)?;
        // At other shapes than those of creation, each run checks the size.
        let is_as_created = self.standing_shapes().is_ok_and(|shapes| self.network().was_created_for(&shapes));
        if is_as_created && self.network().signature.outputs[index].has_shape {
            check_size("output", &port.name, port.dtype, &port.shape, bytes)?;
        }
        // SAFETY: the caller vouches for the memory.
        let buffer = unsafe { self.bind("output", port, address, bytes) }?;
        self.queue.change_setup(|setup| drop(setup.bound_outputs.insert(index, buffer)))
    }

    /// Undoes [`Self::bind_output`] for later runs.
    pub fn unbind_output(&self, index: usize) -> Result<()> {
        self.output_port(index)?;
        self.queue.change_setup(|setup| drop(setup.bound_outputs.remove(&index)))
    }

    /// As [`Self::forward`], with the run placed in a CUDA stream: after the work that is in it now, and before any
    /// that follows. It waits until the run is launched, and so for the predictor's earlier runs, but not for its end.
    ///
    /// # Safety
    /// `stream` must be 0, for the legacy default stream, or a live `CUstream` of the device's primary context.
    pub unsafe fn forward_on_stream(&self, stream: usize) -> Result<Run> {
        ensure!(self.device().is_gpu(), Unsupported, "only a predictor on a GPU can run on a CUDA stream");
        ensure!(stream != PER_THREAD_STREAM, Unsupported, "the per-thread default stream cannot be shared: create one");
        self.enqueue(Submission { patience: Patience::Endless, stream: Some(stream), ..Submission::default() })
    }
}

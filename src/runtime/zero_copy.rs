//! Inputs and outputs without the copy: the library's own input buffers, and the caller's device memory.

use std::sync::Arc;

use super::ports::check_size;
use super::queue::{Queue, Submission};
use super::record::Source;
use super::{Port, Predictor, Run, process};
use crate::Result;
use crate::backend::Buffer;

/// `CU_STREAM_PER_THREAD`, which would mean another stream on the thread that launches the run.
const PER_THREAD_STREAM: usize = 2;

/// A buffer of the library's, pinned on a GPU, that no run uses until it is committed.
pub struct MappedInput {
    queue: Arc<Queue>,
    index: usize,
    buffer: Arc<dyn Buffer>,
}

impl MappedInput {
    fn buffer(&mut self) -> &mut dyn Buffer {
        Arc::get_mut(&mut self.buffer).expect("a spare is unused")
    }

    /// The input that it is for.
    pub fn port(&self) -> &Port {
        &self.queue.network.inputs[self.index]
    }

    /// The bytes to fill. They start out as some earlier value of the input, or as zeros.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.buffer().host_mut()
    }

    /// Makes it the input of later runs, without waiting for any run.
    pub fn commit(mut self) -> Result<()> {
        self.buffer().filled()?;
        self.queue.commit_input(self.index, self.buffer)
    }
}

impl Predictor {
    /// A buffer to write an input into, which saves the copy that [`Self::set_input`] makes.
    pub fn map_input(&self, name: &str) -> Result<MappedInput> {
        let index = self.queue.network.input_index(name)?;
        Ok(MappedInput { queue: self.queue.clone(), index, buffer: self.queue.spare_input(index)? })
    }

    fn bind(&self, side: &str, port: &Port, address: u64, bytes: usize) -> Result<Arc<dyn Buffer>> {
        check_size(side, port, bytes)?;
        let _no_fork = process::delay_forks();
        let buffer = self.queue.network.origin.backend.bind(address, bytes);
        buffer.map(Arc::from).map_err(|error| error.context(format_args!("{side} {:?}", port.name)))
    }

    /// Has later runs read an input straight from device memory, until the input is set again.
    ///
    /// # Safety
    /// The memory must stay allocated, and unchanged, while a run that reads it is on the device. After
    /// [`Self::cancel`] that lasts until a later run has finished or the predictor is dropped.
    pub unsafe fn bind_input(&self, name: &str, address: u64, bytes: usize) -> Result<()> {
        let index = self.queue.network.input_index(name)?;
        self.queue.set_input(index, Source::Buffer(self.bind("input", &self.inputs()[index], address, bytes)?))
    }

    /// Has later runs write an output straight to device memory, and copy it back only if it is read.
    ///
    /// # Safety
    /// As for [`Self::bind_input`]; and the memory must also last for as long as that output of those runs is used.
    pub unsafe fn bind_output(&self, index: usize, address: u64, bytes: usize) -> Result<()> {
        let buffer = self.bind("output", self.output_port(index)?, address, bytes)?;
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
        self.submit(Submission { patient: true, callback: None, stream: Some(stream) })
    }
}

//! One run of a predictor, as its caller holds it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::ports::{check_size, check_type};
use super::queue::Queue;
use super::record::{Goal, Record};
use super::{Element, RunTime, Tensor};
use crate::Result;

/// A submitted run. It keeps its outputs whatever the predictor does later, and dropping it does not cancel it.
///
/// It is also a [`Future`] that works on any executor, and gives the run back once it has succeeded.
#[derive(Clone)]
pub struct Run {
    queue: Arc<Queue>,
    record: Arc<Record>,
}

impl Run {
    pub(super) fn new(queue: Arc<Queue>, record: Arc<Record>) -> Self {
        Self { queue, record }
    }

    /// Whether it has finished, well or badly. Never waits.
    pub fn is_ready(&self) -> bool {
        self.record.is_finished() || self.queue.poll(&self.record, Waker::noop())
    }

    /// Waits for its end, and tells how it went.
    pub fn wait(&self) -> Result<()> {
        self.reach(Goal::End)
    }

    /// Whether it finished, well or badly, within `limit`.
    pub fn wait_timeout(&self, limit: Duration) -> Result<bool> {
        self.queue.wait(&self.record, Goal::End, Instant::now().checked_add(limit))
    }

    /// Waits until one output can be read, which may be before the run's end.
    pub fn wait_for_output(&self, index: usize) -> Result<()> {
        self.queue.network.output(index)?;
        self.reach(Goal::Output(index))
    }

    fn reach(&self, goal: Goal) -> Result<()> {
        self.queue.wait(&self.record, goal, None)?;
        self.record.status()
    }

    /// Waits for its end, and tells where the time went.
    pub fn time(&self) -> Result<RunTime> {
        self.wait()?;
        self.record.outcome.get().cloned().expect("the run has finished")
    }

    /// Waits for an output and returns its elements, which must be of type `T`.
    pub fn output<T: Element>(&self, index: usize) -> Result<Vec<T>> {
        let len = self.queue.network.output(index)?.len();
        let mut values =
            bytemuck::try_zeroed_vec(len).map_err(|()| error!(OutOfMemory, "out of memory for {len} values"))?;
        self.read_output(index, &mut values)?;
        Ok(values)
    }

    /// Waits for an output and returns it, whatever its type.
    pub fn output_tensor(&self, index: usize) -> Result<Tensor> {
        let port = self.queue.network.output(index)?;
        Tensor::build(port.dtype, &port.shape, |bytes| self.read_output_bytes(index, bytes))
    }

    /// Waits for an output and copies it into `values`, which must have its type and length.
    pub fn read_output<T: Element>(&self, index: usize, values: &mut [T]) -> Result<()> {
        check_type("output", self.queue.network.output(index)?, T::DTYPE)?;
        self.read_output_bytes(index, bytemuck::cast_slice_mut(values))
    }

    /// As [`Self::read_output`], for any type.
    pub fn read_output_bytes(&self, index: usize, bytes: &mut [u8]) -> Result<()> {
        check_size("output", self.queue.network.output(index)?, bytes.len())?;
        self.reach(Goal::Output(index))?;
        self.record.outputs[index].read(bytes)
    }
}

impl Future for Run {
    type Output = Result<Self>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.queue.poll(&self.record, context.waker()) {
            Poll::Ready(self.record.status().map(|()| self.clone()))
        } else {
            Poll::Pending
        }
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("number", &self.record.number).field("outcome", &self.record.outcome.get()).finish()
    }
}

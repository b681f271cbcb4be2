//! One run of a predictor, as its caller holds it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::network::Shape;
use super::ports::{check_size, check_type};
use super::queue::{Callback, Listener, Queue};
use super::record::{Goal, Output, Record};
use super::{Element, RunTime, Tensor};
use crate::{DType, Result};

/// A submitted run. It keeps its outputs whatever the predictor does later, and dropping it does not cancel it.
///
/// It is also a [`Future`] that works on any executor, and gives the run back once it has succeeded.
#[derive(Clone)]
pub struct Run {
    pub(super) queue: Arc<Queue>,
    pub(super) record: Arc<Record>,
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

    /// Fails it as cancelled, unless it has finished, and leaves the predictor's other runs. Never waits.
    pub fn cancel(&self) {
        self.queue.cancel_run(&self.record);
    }

    /// Calls `callback` on a thread of the library's once the run has finished, well or badly, even if that was
    /// before. A run has at most one callback.
    pub fn then(&self, callback: impl FnOnce(Self) + Send + 'static) -> Result<()> {
        let closure = Box::new(|queue, record| callback(Self::new(queue, record)));
        self.queue.add_callback(&self.record, Callback::Closure(closure))
    }

    pub(crate) fn tell(&self, listener: Arc<dyn Listener>, token: [usize; 2]) -> Result<()> {
        self.queue.add_callback(&self.record, Callback::Listener(listener, token))
    }

    /// The shape of an output. It waits for the run only if that depends on the data, or on a run before it.
    pub fn output_shape(&self, index: usize) -> Result<Vec<usize>> {
        self.shape_of(index).map(Shape::into_vec)
    }

    pub(crate) fn shape_of(&self, index: usize) -> Result<Shape> {
        let network = &self.queue.network;
        network.output(index)?;
        if let Some(shape) = self.record.known_shape(network, index) {
            return Ok(shape.into());
        }
        self.record.status()?;
        if let Some(shapes) = self.record.known_input_shapes(network)
            && let Some(shape) = self.queue.setup().program.planner(network)?.output_shape(network, shapes, index)?
        {
            return Ok(shape);
        }
        self.wait()?;
        Ok(self.delivered(index)?.shape.clone())
    }

    /// The type of an output, which must exist.
    pub(crate) fn type_of(&self, index: usize) -> DType {
        self.record.outputs.get().map_or(self.queue.network.outputs[index].dtype, |outputs| outputs[index].dtype)
    }

    fn delivered(&self, index: usize) -> Result<&Output> {
        self.wait_for_output(index)?;
        Ok(&self.record.outputs.get().expect("the run has got that far")[index])
    }

    /// Waits for an output, and lends its type, its shape and its row-major elements.
    pub fn output_bytes(&self, index: usize) -> Result<(DType, &[usize], &[u8])> {
        let output = self.delivered(index)?;
        Ok((output.dtype, &output.shape, output.bytes()?))
    }

    /// Waits for an output and returns its elements, which must be of type `T`.
    pub fn output<T: Element>(&self, index: usize) -> Result<Vec<T>> {
        let len = self.shape_of(index)?.iter().product();
        let mut values =
            bytemuck::try_zeroed_vec(len).map_err(|()| error!(OutOfMemory, "out of memory for {len} values"))?;
        self.read_output(index, &mut values)?;
        Ok(values)
    }

    /// Waits for an output and returns it, whatever its type.
    pub fn output_tensor(&self, index: usize) -> Result<Tensor> {
        let output = self.delivered(index)?;
        Tensor::build(output.dtype, &output.shape, |bytes| output.buffer().read(bytes))
    }

    /// Waits for an output and copies it into `values`, which must have its type and length.
    pub fn read_output<T: Element>(&self, index: usize, values: &mut [T]) -> Result<()> {
        check_type("output", &self.queue.network.output(index)?.name, self.type_of(index), T::DTYPE)?;
        self.read_output_bytes(index, bytemuck::cast_slice_mut(values))
    }

    /// As [`Self::read_output`], for any type.
    pub fn read_output_bytes(&self, index: usize, bytes: &mut [u8]) -> Result<()> {
        let network = &self.queue.network;
        let name = &network.output(index)?.name;
        // A wrong size is refused without waiting, where that can be told.
        if let Some(shape) = self.record.known_shape(network, index) {
            check_size("output", name, self.type_of(index), shape, bytes.len())?;
        }
        let output = self.delivered(index)?;
        check_size("output", name, output.dtype, &output.shape, bytes.len())?;
        output.buffer().read(bytes)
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

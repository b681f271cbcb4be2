//! The handle through which runs are submitted.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ports::{check_size, check_type};
use super::program::{Monitor, Network, Origin, Setup};
use super::queue::{Callback, Listener, Queue, Submission};
use super::record::{Goal, Source};
use super::{Device, Element, Port, Profiler, Run, Step, Tensor};
use crate::import::Request;
use crate::{Error, Result};

/// A compiled network with inputs and a queue of runs. Any method may be called from any thread.
///
/// Its *current run* is its newest or, inside one of its callbacks, that callback's run. Dropping it cancels its runs,
/// except those that another predictor reads from, and waits for its callbacks unless it happens inside one.
pub struct Predictor {
    pub(super) queue: Arc<Queue>,
    /// False for the stand-in that a callback is given.
    is_owner: bool,
}

fn no_run() -> Error {
    error!(NoRun, "the predictor has no run yet: call forward first")
}

impl Predictor {
    pub(super) fn compile(origin: Origin, request: Request) -> Result<Self> {
        let (network, program) = Network::compile(origin, request)?;
        Self::new(network, Arc::new(program).into())
    }

    pub(super) fn new(network: Arc<Network>, setup: Setup) -> Result<Self> {
        Ok(Self { queue: Queue::new(network, setup)?, is_owner: true })
    }

    pub(super) fn borrowing(queue: Arc<Queue>) -> Self {
        Self { queue, is_owner: false }
    }

    fn network(&self) -> &Network {
        &self.queue.network
    }

    /// The listed inputs in their order, then those whose shapes were inferred.
    pub fn inputs(&self) -> &[Port] {
        &self.network().inputs
    }

    /// The outputs, by index.
    pub fn outputs(&self) -> &[Port] {
        &self.network().outputs
    }

    /// One output, or an error that says how many there are.
    pub fn output_port(&self, index: usize) -> Result<&Port> {
        self.network().output(index)
    }

    /// The input or stored weight with this name.
    pub fn input_port(&self, name: &str) -> Result<Cow<'_, Port>> {
        Ok(self.network().target(name)?.port)
    }

    /// Where it computes.
    pub fn device(&self) -> Device {
        self.network().origin.device
    }

    /// The kernels of a run, in order.
    pub fn steps(&self) -> Result<Vec<Step>> {
        Ok(self.queue.setup().program.compiled(self.network())?.plan.steps().to_vec())
    }

    /// The bytes of activations and scratch space that it holds, as does each of its clones.
    pub fn arena_bytes(&self) -> Result<usize> {
        Ok(self.queue.setup().program.compiled(self.network())?.plan.arena_bytes())
    }

    /// Copies `values` as an input of later runs, without waiting for any run. The name of a stored weight replaces
    /// that weight, in this predictor alone.
    pub fn set_input<T: Element>(&self, name: &str, values: &[T]) -> Result<()> {
        check_type("input", &self.network().target(name)?.port, T::DTYPE)?;
        self.set_input_bytes(name, bytemuck::cast_slice(values))
    }

    /// As [`Self::set_input`], for any type.
    pub fn set_input_bytes(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let target = self.network().target(name)?;
        check_size("input", &target.port, bytes.len())?;
        let Some(index) = target.input else {
            let weight = Tensor::from_bytes(target.port.dtype, &target.port.shape, bytes)?;
            let replace = |request: &mut Request| drop(request.replaced_weights.insert(name.into(), weight));
            return self.queue.change_setup(|setup| setup.program = setup.program.variant(replace));
        };
        let mut buffer = self.queue.spare_input(index)?;
        Arc::get_mut(&mut buffer).expect("a spare is unused").write(bytes)?;
        self.queue.commit_input(index, buffer)
    }

    /// Makes an output of the current run of `source`, which may be this predictor, an input of later runs. It does
    /// not wait, and on one GPU the value stays there.
    pub fn set_input_from_output(&self, name: &str, source: &Self, output: usize) -> Result<()> {
        let index = self.network().input_index(name)?;
        let to = &self.inputs()[index];
        let from = source.output_port(output)?;
        ensure!(to.dtype == from.dtype, InvalidArgument, "input {name:?} is {}, not {}", to.dtype, from.dtype);
        check_size("input", to, from.byte_len())?;
        let record = source.queue.share_current(&self.queue)?.ok_or_else(no_run)?;
        self.queue.set_input(index, Source::Output(record, output, Arc::downgrade(&source.queue)))
    }

    /// Queues a run on the inputs as they stand. It waits only for a place in the queue, and never inside a callback.
    pub fn forward(&self) -> Result<Run> {
        self.submit(Submission { patient: true, ..Submission::default() })
    }

    /// As [`Self::forward`], but a full queue is the error [`QueueFull`](crate::ErrorCode::QueueFull).
    pub fn try_forward(&self) -> Result<Run> {
        self.submit(Submission::default())
    }

    /// As [`Self::try_forward`], and calls `callback` on a thread of the library's once the run has finished, well or
    /// badly. A predictor's callbacks come in order and never overlap.
    pub fn forward_then(&self, callback: impl FnOnce(&Self, Run) + Send + 'static) -> Result<Run> {
        self.submit(Submission { callback: Some(Callback::Closure(Box::new(callback))), ..Submission::default() })
    }

    pub(crate) fn forward_for(&self, listener: Arc<dyn Listener>, token: [usize; 2]) -> Result<Run> {
        self.submit(Submission { callback: Some(Callback::Listener(listener, token)), ..Submission::default() })
    }

    pub(super) fn submit(&self, submission: Submission) -> Result<Run> {
        Ok(Run::new(self.queue.clone(), self.queue.submit(submission)?))
    }

    /// The current run.
    pub fn current_run(&self) -> Result<Run> {
        Ok(Run::new(self.queue.clone(), self.queue.current()?.ok_or_else(no_run)?))
    }

    /// Whether reading any output of the current run would not wait. It clears the descriptor, and never waits.
    pub fn is_ready(&self) -> Result<bool> {
        self.queue.poll_current(Goal::End)
    }

    /// Whether reading this output of the current run would not wait. Never waits.
    pub fn is_output_ready(&self, index: usize) -> Result<bool> {
        self.output_port(index)?;
        self.queue.poll_current(Goal::Output(index))
    }

    /// Whether the current run, if any, finished within `limit`, well or badly. Does not wait for callbacks.
    pub fn wait(&self, limit: Option<Duration>) -> Result<bool> {
        let Some(record) = self.queue.current()? else { return Ok(true) };
        self.queue.wait(&record, Goal::End, limit.and_then(|limit| Instant::now().checked_add(limit)))
    }

    /// A descriptor that is readable while a run has finished since the last [`Self::is_ready`]. It stays the
    /// predictor's: watch it, but neither read nor close it.
    #[cfg(unix)]
    pub fn event_fd(&self) -> Result<std::os::fd::RawFd> {
        self.queue.descriptor()
    }

    /// Fails every unfinished run as cancelled, without waiting.
    pub fn cancel(&self) -> Result<()> {
        self.queue.cancel()
    }

    /// A further predictor that shares the weights as they stand and the compiled kernels, with fresh inputs and a
    /// queue of its own.
    pub fn try_clone(&self) -> Result<Self> {
        let mut program = self.queue.setup().program.clone();
        if program.request.every_layer {
            program = program.variant(|request| request.every_layer = false);
        }
        Self::new(self.queue.network.clone(), program.into())
    }

    /// A further predictor for other input shapes, which shares the weights as they stand. An input that is not named
    /// keeps its shape and value, unless its shape has to follow the new ones.
    pub fn reshape(&self, shapes: &[(&str, &[usize])]) -> Result<Self> {
        let old = Request { every_layer: false, ..self.queue.setup().program.request.clone() };
        let mut keeping = old.clone();
        let mut inferring = Request { shapes: Vec::new(), ..old };
        for &(name, shape) in shapes {
            inferring.shapes.push((name.into(), shape.into()));
            if let Some((_, listed)) = keeping.shapes.iter_mut().find(|(listed, _)| listed == name) {
                *listed = shape.into();
            } else {
                self.network().target(name)?;
                keeping.shapes.push((name.into(), shape.into()));
            }
        }
        let compile = |request| Self::compile(self.network().origin.clone(), request);
        let keeps_some = keeping.shapes.len() > shapes.len();
        let reshaped = match compile(keeping) {
            Err(error) if keeps_some => compile(inferring).map_err(|_| error),
            outcome => outcome,
        }?;
        for (index, port) in self.inputs().iter().enumerate() {
            let is_named = shapes.iter().any(|&(name, _)| name == port.name);
            let twin = reshaped.inputs().iter().position(|other| other == port).filter(|_| !is_named);
            let Some(twin) = twin else { continue };
            let value = self.queue.input(index);
            if let Source::Output(record, _, source) = &value
                && let Some(source) = source.upgrade()
            {
                source.share(record, &reshaped.queue);
            }
            reshaped.queue.set_input(twin, value)?;
        }
        Ok(reshaped)
    }

    /// Has later runs show `monitor` the name and value of every layer, and first of every input if `with_inputs`.
    /// It is called on the computing thread before the run finishes. Such runs are slower, as nothing is fused away.
    pub fn set_monitor(&self, with_inputs: bool, monitor: impl Fn(&str, Tensor) + Send + Sync + 'static) -> Result<()> {
        self.replace_monitor(Some(Arc::new(Monitor { show: Box::new(monitor), with_inputs })))
    }

    /// Undoes [`Self::set_monitor`] for later runs.
    pub fn remove_monitor(&self) -> Result<()> {
        self.replace_monitor(None)
    }

    fn replace_monitor(&self, monitor: Option<Arc<Monitor>>) -> Result<()> {
        self.queue.change_setup(|setup| {
            if setup.monitor.is_some() != monitor.is_some() {
                setup.program = setup.program.variant(|request| request.every_layer = monitor.is_some());
            }
            setup.monitor = monitor;
        })
    }

    /// Has later runs record their steps in `profiler`, or in none.
    pub fn set_profiler(&self, profiler: Option<&Profiler>) -> Result<()> {
        self.queue.change_setup(|setup| setup.profiler = profiler.cloned())
    }

    /// Does what dropping does, while other threads may still hold the predictor.
    pub(crate) fn close(&self) {
        self.queue.close();
    }
}

impl Drop for Predictor {
    fn drop(&mut self) {
        if self.is_owner {
            self.close();
        }
    }
}

impl fmt::Debug for Predictor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Predictor");
        fields
            .field("device", &self.device())
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish()
    }
}

//! The handle through which runs are submitted.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::network::{Network, Origin, Shape};
use super::planner::CompiledStage;
use super::program::{Monitor, Program, Setup};
use super::queue::{Callback, Listener, Patience, Queue, Submission};
use super::record::Goal;
use super::source::Content;
use super::{Device, Port, Profiler, Run, Statistics, Step, Tensor};
use crate::import::Request;
use crate::{DType, Error, Result};

/// A compiled network with inputs and a queue of runs. Any method may be called from any thread.
///
/// Its *current run* is the newest that [`Self::forward`] or one of its like has queued or, inside one of its callbacks, that callback's run. Dropping it cancels its runs,
/// except those that another predictor reads from, and waits for its callbacks unless it happens inside one.
pub struct Predictor {
    pub(super) queue: Arc<Queue>,
    /// False for the stand-in that a callback is given.
    is_owner: bool,
}

pub(super) fn no_run() -> Error {
    error!(NoRun, "the predictor has no run yet: call forward first")
}

impl Predictor {
    pub(super) fn compile(origin: Origin, request: Request) -> Result<Self> {
        let (network, program) = Program::create(origin, request)?;
        Self::new(network, Arc::new(program).into())
    }

    pub(super) fn new(network: Arc<Network>, setup: Setup) -> Result<Self> {
        Ok(Self { queue: Queue::new(network, setup)?, is_owner: true })
    }

    pub(super) fn network(&self) -> &Network {
        &self.queue.network
    }

    /// The listed inputs in their order, then the others, each with its shape at creation. An input that had none has
    /// 0 for each open size.
    pub fn inputs(&self) -> &[Port] {
        &self.network().inputs
    }

    /// The outputs by index, each with its shape for the inputs' shapes at creation. Where that is not known, each open
    /// size is 0.
    pub fn outputs(&self) -> &[Port] {
        &self.network().outputs
    }

    /// One output, or an error that says how many there are.
    pub fn output_port(&self, index: usize) -> Result<&Port> {
        self.network().output(index)
    }

    /// The shape of an output of the current run or, before any run, for the inputs as they stand. It waits only where
    /// the run alone can tell, and without a run that is the error [`NoRun`](crate::ErrorCode::NoRun).
    pub fn output_shape(&self, index: usize) -> Result<Vec<usize>> {
        self.shape_of(index).map(Shape::into_vec)
    }

    pub(crate) fn shape_of(&self, index: usize) -> Result<Shape> {
        let name = &self.output_port(index)?.name;
        if let Some(record) = self.queue.current()? {
            return Run::new(self.queue.clone(), record).shape_of(index);
        }
        let unknown = || error!(NoRun, "the shape of output {name:?} is known only from a run: call forward first");
        let shapes = self.standing_shapes().map_err(|_| unknown())?;
        let spec = &self.network().signature.outputs[index];
        if spec.has_shape && self.network().was_created_for(&shapes) {
            return Ok(spec.port.shape[..].into());
        }
        self.queue
            .setup()
            .program
            .planner(self.network())?
            .output_shape(self.network(), &shapes, index)?
            .ok_or_else(unknown)
    }

    /// The type of an output. Only a run can tell it where neither the file nor the shapes at creation do.
    pub(crate) fn type_of(&self, index: usize) -> Result<DType> {
        let declared = self.output_port(index)?.dtype;
        Ok(self.queue.current()?.and_then(|record| Some(record.outputs.get()?[index].dtype)).unwrap_or(declared))
    }

    pub(super) fn standing_shapes(&self) -> Result<Vec<Shape>> {
        (0..self.inputs().len()).map(|index| self.standing_shape(index)).collect()
    }

    fn first_stage(&self) -> Result<Arc<CompiledStage>> {
        self.queue.setup().program.planner(self.network())?.leading_stage(self.network(), &self.standing_shapes()?)
    }

    /// Where it computes.
    pub fn device(&self) -> Device {
        self.network().origin.device
    }

    /// The kernels of a run on the inputs' shapes as they stand, in order. Where shapes depend on the data, they are
    /// those up to the first such shape.
    pub fn steps(&self) -> Result<Vec<Step>> {
        Ok(self.first_stage()?.plan.as_ref().map(|plan| plan.steps().to_vec()).unwrap_or_default())
    }

    /// The bytes of activations and scratch space that those kernels take, in it and in each of its clones.
    pub fn arena_bytes(&self) -> Result<usize> {
        Ok(self.first_stage()?.arena_bytes())
    }

    /// Queues a run on the inputs as they stand. It waits only for a place in the queue, and never inside a callback.
    pub fn forward(&self) -> Result<Run> {
        self.enqueue(Submission { patience: Patience::Endless, ..Submission::default() })
    }

    /// As [`Self::forward`], but a full queue is the error [`QueueFull`](crate::ErrorCode::QueueFull).
    pub fn try_forward(&self) -> Result<Run> {
        self.enqueue(Submission::default())
    }

    /// As [`Self::try_forward`], and calls `callback` on a thread of the library's once the run has finished, well or
    /// badly. A predictor's callbacks come in order and never overlap.
    pub fn forward_then(&self, callback: impl FnOnce(&Self, Run) + Send + 'static) -> Result<Run> {
        let closure = Box::new(|queue: Arc<Queue>, record| {
            callback(&Self { queue: queue.clone(), is_owner: false }, Run::new(queue, record));
        });
        self.enqueue(Submission { callback: Some(Callback::Closure(closure)), ..Submission::default() })
    }

    pub(crate) fn forward_for(&self, listener: Arc<dyn Listener>, token: [usize; 2]) -> Result<Run> {
        self.enqueue(Submission { callback: Some(Callback::Listener(listener, token)), ..Submission::default() })
    }

    pub(super) fn enqueue(&self, submission: Submission) -> Result<Run> {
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

    /// An event that is signalled while a run has finished since the last [`Self::is_ready`]. It stays the
    /// predictor's: wait for it, but neither reset nor close it.
    #[cfg(windows)]
    pub fn event_handle(&self) -> Result<std::os::windows::io::RawHandle> {
        self.queue.descriptor()
    }

    /// Fails every unfinished run as cancelled, without waiting.
    pub fn cancel(&self) -> Result<()> {
        self.queue.cancel()
    }

    /// Has the requests that are queued now stop waiting for company, as when no other is to come soon. Never waits.
    pub fn flush(&self) -> Result<()> {
        self.queue.flush()
    }

    /// What it has done since its creation. A clone counts for itself.
    pub fn statistics(&self) -> Statistics {
        self.queue.statistics()
    }

    /// A further predictor that shares the weights as they stand and the compiled kernels, with fresh inputs, the
    /// same links of [`Self::link_state`], and a queue of its own.
    pub fn try_clone(&self) -> Result<Self> {
        let mut program = self.queue.setup().program.clone();
        if program.request.every_layer {
            program = program.variant(|request| request.every_layer = false);
        }
        let clone = Self::new(self.queue.network.clone(), program.into())?;
        for link in self.queue.with_links(|links, _| links.all().to_vec())? {
            clone.queue.with_links(|links, inputs| links.add(link, &clone.queue, inputs))?;
        }
        Ok(clone)
    }

    /// A further predictor for other input shapes, which shares the weights as they stand. An input that is not named
    /// keeps its shape and value, unless its shape has to follow the new ones.
    pub fn reshape(&self, shapes: &[(&str, &[usize])]) -> Result<Self> {
        let old = Request { every_layer: false, ..self.queue.setup().program.request.clone() };
        let mut keeping = old.clone();
        let mut inferring = Request { shapes: Vec::new(), ..old };
        let listed: HashMap<String, usize> = keeping.shapes.iter().map(|(name, _)| name.clone()).zip(0..).collect();
        for &(name, shape) in shapes {
            inferring.shapes.push((name.into(), shape.into()));
            if let Some(&position) = listed.get(name) {
                keeping.shapes[position].1 = shape.into();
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
        let named: HashSet<&str> = shapes.iter().map(|&(name, _)| name).collect();
        for (index, port) in self.inputs().iter().enumerate().filter(|(_, port)| !named.contains(&*port.name)) {
            let twin = reshaped.network().input_indices.get(&port.name).copied();
            let Some(twin) = twin.filter(|&twin| reshaped.inputs()[twin] == *port) else { continue };
            let value = self.queue.input(index);
            if let Content::Output(link) = &value.content
                && let Some(source) = link.queue.upgrade()
            {
                source.share(&link.record, &reshaped.queue);
            }
            reshaped.queue.set_input(twin, value)?;
        }
        Ok(reshaped)
    }

    /// Has later runs show `monitor` the name and value of every layer, and first of every input if `with_inputs`.
    /// It is called on the computing thread before the run finishes. Such runs are slower, as nothing is fused away.
    pub fn set_monitor(&self, with_inputs: bool, monitor: impl Fn(&str, Tensor) + Send + Sync + 'static) -> Result<()> {
        self.replace_monitor(Some(Arc::new(Monitor { show: Box::new(monitor), with_inputs })), false)
    }

    /// As [`Self::set_monitor`], with each layer's inputs before its outputs, or else the model's inputs first.
    pub(crate) fn monitor_all(&self, monitor: impl Fn(&str, Tensor) + Send + Sync + 'static) -> Result<()> {
        let layer_inputs = self.network().origin.model.shows_layer_inputs();
        let monitor = Monitor { show: Box::new(monitor), with_inputs: !layer_inputs };
        self.replace_monitor(Some(Arc::new(monitor)), layer_inputs)
    }

    /// Undoes [`Self::set_monitor`] for later runs.
    pub fn remove_monitor(&self) -> Result<()> {
        self.replace_monitor(None, false)
    }

    fn replace_monitor(&self, monitor: Option<Arc<Monitor>>, layer_inputs: bool) -> Result<()> {
        self.queue.change_setup(|setup| {
            if setup.monitor.is_some() != monitor.is_some() || setup.program.request.layer_inputs != layer_inputs {
                setup.program = setup.program.variant(|request| {
                    request.every_layer = monitor.is_some();
                    request.layer_inputs = layer_inputs;
                });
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

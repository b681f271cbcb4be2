//! Computes one run, stage by stage: gathers each one's buffers, calls the executor, and hands its results on.

mod progress;
mod ranged;
mod spares;

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::network::{Network, Shape};
use super::planner::{CompiledStage, Key};
use super::ports::{check_count, check_size, check_type};
use super::program::{Monitor, Setup};
use super::record::{Output, Record};
use super::source::{Content, Source};
use super::{Port, Profiler, Tensor, process, profile};
use crate::backend::{self, Buffer, Executor, Plan};
use crate::import::{Carried, Question, Sequel, TensorList};
use crate::{Error, Result};
use progress::Progress;
use spares::Spares;

/// One run, as the engine sees it.
pub(super) struct Task<'a> {
    pub network: &'a Arc<Network>,
    /// Tells handles apart in a profile.
    pub handle: u64,
    /// The key of the handle's random numbers.
    pub random_key: u64,
    pub setup: &'a Setup,
    /// All settled.
    pub inputs: &'a [Source],
    pub record: &'a Record,
    /// The caller's CUDA stream to order the run with.
    pub stream: Option<usize>,
    /// Called whenever the record has advanced before the run's end.
    pub announce: &'a dyn Fn(),
}

/// A handle's working memory. Whichever thread holds it computes the handle's next run.
#[derive(Default)]
pub(super) struct Engine {
    executor: Option<Box<dyn Executor>>,
    /// The plan that the executor is switched to.
    loaded: Option<Arc<dyn Plan>>,
    /// A byte for each check of a stage.
    checks: Vec<Arc<dyn Buffer>>,
    spares: Spares,
    shapes: Vec<Shape>,
    key: Key,
    /// The stage's inputs and results. Empty between runs, so that the buffers can be recycled.
    inputs: Vec<Arc<dyn Buffer>>,
    results: Vec<Arc<dyn Buffer>>,
    /// What loops have gathered.
    lists: Vec<TensorList>,
    /// Where the next stage's inputs and lists are put together.
    next_inputs: Vec<Arc<dyn Buffer>>,
    next_lists: Vec<TensorList>,
    idle_lists: Vec<TensorList>,
}

impl Engine {
    /// Gets the memory that a stage needs, unless it is there.
    pub fn load(&mut self, network: &Network, stage: &CompiledStage) -> Result<()> {
        while self.checks.len() < stage.checks.len() {
            self.checks.push(network.origin.allocate(1)?);
        }
        let is_new = |plan: &&Arc<dyn Plan>| !self.loaded.as_ref().is_some_and(|loaded| Arc::ptr_eq(loaded, plan));
        let Some(plan) = stage.plan.as_ref().filter(is_new) else { return Ok(()) };
        let _no_fork = process::delay_forks();
        self.loaded = None;
        match &mut self.executor {
            Some(executor) => executor.switch_to(plan)?,
            none => *none = Some(plan.clone().executor()?),
        }
        self.loaded = Some(plan.clone());
        Ok(())
    }

    /// Returns the compute time. `outputs` is memory from an earlier run. Never panics, so that every run finishes.
    pub fn run(&mut self, task: &Task, outputs: Vec<Output>) -> Result<Duration> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.try_run(task, outputs))).unwrap_or_else(|panic| {
            *self = Self::default();
            Err(Error::from_panic(panic))
        });
        self.inputs.clear();
        self.next_inputs.clear();
        self.results.clear();
        self.idle_lists.append(&mut self.lists);
        self.idle_lists.append(&mut self.next_lists);
        outcome
    }

    fn try_run(&mut self, task: &Task, mut outputs: Vec<Output>) -> Result<Duration> {
        let start = Instant::now();
        self.gather_shapes(task)?;
        let planner = task.setup.program.planner(task.network)?;
        // A run in the caller's stream could not be repeated.
        let ranged =
            task.stream.is_none().then(|| planner.ranged_run(task.network, &self.shapes, &mut self.key)).flatten();
        // A cache cannot grow in the caller's memory.
        let is_cache = |index: &usize| ranged.as_ref().is_some_and(|it| it.padding().outputs[*index].is_some());
        if let Some(ranged) = ranged.as_ref().filter(|_| !task.setup.bound_outputs.keys().any(is_cache)) {
            let planning = start.elapsed();
            if let Some(compute) = self.run_ranged(task, ranged, &mut outputs)? {
                return Ok(planning + compute);
            }
        }
        for source in task.inputs {
            let buffer = self.usable_buffer(task.network, source)?;
            self.inputs.push(buffer);
        }
        let mut stage = planner.first_stage(&self.shapes, &mut self.key)?;
        self.complete_inputs(task, &stage)?;
        let mut compute = start.elapsed();
        if let Some(monitor) = task.setup.monitor.as_ref().filter(|monitor| monitor.with_inputs) {
            show(monitor, task.record, stage.inputs[..task.inputs.len()].iter().zip(&self.inputs))?;
        }
        loop {
            compute += self.run_stage(task, &stage, &mut outputs)?;
            let Some(sequel) = &stage.sequel else { return Ok(compute) };
            let start = Instant::now();
            self.hand_on(task.network, &stage, sequel)?;
            let next = match sequel.question {
                Question::Output(index) => {
                    let buffer = &self.results[stage.checks.len() + index];
                    let copy;
                    let answer = if let Some(bytes) = buffer.host() {
                        bytes
                    } else {
                        copy = fetch(&stage.outputs[index], &**buffer)?;
                        copy.bytes()
                    };
                    planner.next_stage(sequel, answer, &mut self.key)?
                }
                Question::List(index) => planner.next_stage(sequel, self.lists[index].description(), &mut self.key)?,
            };
            stage = next;
            compute += start.elapsed();
        }
    }

    /// Fails with the cause of a failed run that an input comes from.
    fn gather_shapes(&mut self, task: &Task) -> Result<()> {
        self.shapes.clear();
        for (source, input) in task.inputs.iter().zip(&task.network.signature.inputs) {
            if let Content::Output(link) = &source.content {
                link.record.status()?;
                check_type("input", &input.port.name, input.port.dtype, link.output().dtype)?;
            }
            let shape = source.known_shape(input)?.ok_or_else(|| error!(Internal, "a run lacks an input"))?;
            self.shapes.push(shape.into());
        }
        Ok(())
    }

    /// The input's value where the device can read it.
    fn usable_buffer(&mut self, network: &Network, source: &Source) -> Result<Arc<dyn Buffer>> {
        let output = match &source.content {
            Content::Missing => bail!(Internal, "a run lacks an input"),
            Content::Initial(buffer) | Content::Buffer(buffer) => return Ok(buffer.clone()),
            Content::Output(link) => link.output(),
        };
        let value = output.buffer();
        if network.origin.backend.accepts(&**value) {
            return Ok(value.clone());
        }
        self.spares.holding(&network.origin, output.bytes()?)
    }

    /// Adds what the first stage takes besides the caller's values.
    fn complete_inputs(&mut self, task: &Task, stage: &CompiledStage) -> Result<()> {
        let origin = &task.network.origin;
        for (index, (port, shape)) in stage.inputs.iter().zip(&self.shapes).enumerate() {
            match task.inputs[index].content {
                _ if *port.shape == **shape => {}
                // Its shape has followed those of the others, and it has never been more than zeros.
                Content::Initial(_) if task.network.signature.inputs[index].initial.is_none() => {
                    self.inputs[index] = self.spares.zeroed(origin, port.byte_len())?;
                }
                _ => check_count("input", &port.name, port.dtype, &port.shape, shape.iter().product())?,
            }
        }
        if task.network.signature.draws_random_numbers {
            let counter = xxhash_rust::xxh3::xxh3_64(&task.record.number.to_le_bytes());
            self.inputs.push(self.spares.holding(origin, bytemuck::cast_slice(&[task.random_key, counter]))?);
        }
        Ok(())
    }

    fn run_stage(&mut self, task: &Task, stage: &Arc<CompiledStage>, outputs: &mut Vec<Output>) -> Result<Duration> {
        let Task { network, setup, record, .. } = *task;
        if record.is_finished() {
            return Err(Error::cancelled());
        }
        self.load(network, stage)?;
        self.results.clear();
        self.results.extend_from_slice(&self.checks[..stage.checks.len()]);
        if stage.sequel.is_none() {
            fit_outputs(network, setup, stage, outputs)?;
            let outputs = record.outputs.get_or_init(|| mem::take(outputs));
            self.results.extend(outputs.iter().map(|output| output.buffer().clone()));
        }
        for port in &stage.outputs[self.results.len() - stage.checks.len()..] {
            self.results.push(self.spares.take(&network.origin, port.byte_len())?);
        }
        self.execute(task, stage, None)
    }

    /// Replays the stage's plan on the inputs and results. `unconfirmed` outputs become the run's once its checks pass.
    fn execute(
        &mut self,
        task: &Task,
        stage: &Arc<CompiledStage>,
        unconfirmed: Option<Vec<Output>>,
    ) -> Result<Duration> {
        let Task { network, setup, record, .. } = *task;
        let Some(executor) = self.executor.as_mut().filter(|_| stage.plan.is_some()) else { return Ok(Duration::ZERO) };

        let progress = Progress::new(task, stage, &self.checks[..stage.checks.len()], unconfirmed);
        let profiler = setup.profiler.clone().or_else(Profiler::global);
        let mut timeline = profiler.map(|profiler| (profiler, Instant::now(), Vec::new()));
        let spans = timeline.as_mut().map(|(_, _, spans)| spans);
        let run = backend::Run { inputs: &self.inputs, results: &self.results, observer: &progress, spans };
        let outcome = executor.run(run);
        let compute = progress.conclude(outcome)?;

        if let Some((profiler, start, spans)) = timeline {
            let device = network.origin.device;
            profiler.add(profile::Sample { device, stage, handle: task.handle, run: record.number, start, spans });
        }
        if let Some(monitor) = &setup.monitor {
            let outputs = stage.outputs.iter().zip(&self.results[stage.checks.len()..]);
            show(monitor, record, outputs.skip(stage.outputs.len() - stage.layer_count))?;
        }
        Ok(compute)
    }

    /// Makes what the stage carries the inputs and the lists of the next one.
    fn hand_on(&mut self, network: &Network, stage: &CompiledStage, sequel: &Sequel) -> Result<()> {
        let outputs = &self.results[stage.checks.len()..];
        self.next_inputs.extend(sequel.tensors.iter().map(|carried| match *carried {
            Carried::Input(index) => self.inputs[index].clone(),
            Carried::Output(index) => outputs[index].clone(),
        }));
        mem::swap(&mut self.inputs, &mut self.next_inputs);
        self.next_inputs.clear();

        for (position, carried) in sequel.lists.iter().enumerate() {
            let mut list = self.idle_lists.pop().unwrap_or_default();
            list.clear();
            if let Some(earlier) = carried.earlier {
                let is_needed_again = sequel.lists[position + 1..].iter().any(|later| later.earlier == Some(earlier));
                if is_needed_again {
                    list.copy_from(&self.lists[earlier])?;
                } else {
                    mem::swap(&mut list, &mut self.lists[earlier]);
                }
            }
            for &index in &carried.appended {
                outputs[index].read(list.push(&stage.outputs[index])?)?;
            }
            self.next_lists.push(list);
        }
        self.idle_lists.append(&mut self.lists);
        mem::swap(&mut self.lists, &mut self.next_lists);
        if let Question::List(index) = sequel.question {
            self.inputs.push(self.spares.holding(&network.origin, self.lists[index].elements())?);
        }
        Ok(())
    }
}

/// Gives each output of the model its memory, for a last stage.
pub(super) fn fit_outputs(
    network: &Network,
    setup: &Setup,
    stage: &CompiledStage,
    outputs: &mut Vec<Output>,
) -> Result<()> {
    outputs.resize_with(network.outputs.len(), Output::blank);
    for (index, (output, port)) in outputs.iter_mut().zip(&stage.outputs).enumerate() {
        output.dtype = port.dtype;
        output.shape = port.shape[..].into();
        output.fetched.take();
        give_memory(network, setup, index, port, output)?;
    }
    Ok(())
}

/// The caller's memory if the output is bound, and otherwise its own.
fn give_memory(network: &Network, setup: &Setup, index: usize, port: &Port, output: &mut Output) -> Result<()> {
    output.bound = setup.bound_outputs.get(&index).cloned();
    match &output.bound {
        Some(bound) => check_size("output", &port.name, port.dtype, &port.shape, bound.capacity()),
        None => network.origin.fit(&mut output.own, port.byte_len()).map(drop),
    }
}

fn fetch(port: &Port, buffer: &dyn Buffer) -> Result<Tensor> {
    Tensor::build(port.dtype, &port.shape, |bytes| buffer.read(bytes))
}

fn show<'a>(
    monitor: &Monitor,
    record: &Record,
    values: impl Iterator<Item = (&'a Port, &'a Arc<dyn Buffer>)>,
) -> Result<()> {
    for (port, buffer) in values.take_while(|_| !record.is_finished()) {
        (monitor.show)(&port.name, fetch(port, &**buffer)?);
    }
    Ok(())
}

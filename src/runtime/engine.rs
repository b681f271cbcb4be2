//! Computes one run: gathers its buffers, calls the executor, and judges the checks.

use std::cell::{Cell, OnceCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::program::{Compiled, Monitor, Network, Program, Setup};
use super::record::{Record, Source};
use super::{Port, Profiler, Tensor, process, profile};
use crate::backend::{self, Buffer, Executor, Observer};
use crate::graph::Bytes;
use crate::{Error, ErrorCode, Result};

/// One run, as the engine sees it.
pub(super) struct Task<'a> {
    pub network: &'a Arc<Network>,
    /// Tells handles apart in a profile.
    pub handle: u64,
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
    loaded: Option<Loaded>,
    /// Empty between runs, so that the buffers can be recycled.
    inputs: Vec<Arc<dyn Buffer>>,
    results: Vec<Arc<dyn Buffer>>,
    /// By input, for values that come from another device.
    bridges: Vec<Option<Bridge>>,
}

struct Loaded {
    program: Arc<Program>,
    executor: Box<dyn Executor>,
    checks: Vec<Arc<dyn Buffer>>,
    /// Every layer's output, under a monitor.
    layers: Vec<Arc<dyn Buffer>>,
}

struct Bridge {
    host: Bytes,
    buffer: Arc<dyn Buffer>,
}

impl Engine {
    /// Gets the memory that runs of `program` need, unless it is there.
    pub fn load(&mut self, network: &Network, program: &Arc<Program>) -> Result<()> {
        if self.loaded.as_ref().is_some_and(|loaded| Arc::ptr_eq(&loaded.program, program)) {
            return Ok(());
        }
        // The old plan keeps its packed weights alive for the new one, and then makes room for the new arena.
        let compiled = program.compiled(network)?;
        self.loaded = None;
        let checks = compiled.checks.iter().map(|_| network.allocate(1)).collect::<Result<_>>()?;
        let layers = compiled.outputs[network.outputs.len()..].iter().map(|port| network.allocate(port.byte_len()));
        let layers = layers.collect::<Result<_>>()?;
        let _no_fork = process::delay_forks();
        self.loaded =
            Some(Loaded { program: program.clone(), executor: compiled.plan.clone().executor()?, checks, layers });
        Ok(())
    }

    /// Returns the compute time. Never panics, so that every run finishes.
    pub fn run(&mut self, task: &Task) -> Result<Duration> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.try_run(task))).unwrap_or_else(|panic| {
            self.loaded = None;
            Err(Error::from_panic(panic))
        });
        self.inputs.clear();
        self.results.clear();
        outcome
    }

    fn try_run(&mut self, task: &Task) -> Result<Duration> {
        let Task { network, setup, record, .. } = *task;
        self.gather_inputs(task)?;
        self.load(network, &setup.program)?;
        let compiled = setup.program.compiled(network)?;
        let loaded = self.loaded.as_mut().expect("just loaded");
        self.results.extend(loaded.checks.iter().chain(&record.outputs).chain(&loaded.layers).cloned());

        let progress = Progress {
            task,
            compiled,
            checks: &loaded.checks,
            checks_passed: Cell::new(0),
            outputs_delivered: Cell::new(0),
            failure: OnceCell::new(),
        };
        let profiler = setup.profiler.clone().or_else(Profiler::global);
        let mut timeline = profiler.map(|profiler| (profiler, Instant::now(), Vec::new()));
        let spans = timeline.as_mut().map(|(_, _, spans)| spans);
        let run = backend::Run { inputs: &self.inputs, results: &self.results, observer: &progress, spans };
        let outcome = loaded.executor.run(run);
        let compute = progress.conclude(outcome)?;

        if let Some((profiler, start, spans)) = timeline {
            profiler.add(profile::Sample { network, compiled, handle: task.handle, run: record.number, start, spans });
        }
        if let Some(monitor) = &setup.monitor {
            let inputs = network.inputs.iter().zip(&self.inputs).filter(|_| monitor.with_inputs);
            let layers = compiled.outputs[network.outputs.len()..].iter().zip(&loaded.layers);
            for (port, buffer) in inputs.chain(layers).take_while(|_| !record.is_finished()) {
                show(monitor, port, &**buffer)?;
            }
        }
        Ok(compute)
    }

    fn gather_inputs(&mut self, task: &Task) -> Result<()> {
        for (index, source) in task.inputs.iter().enumerate() {
            let buffer = match source {
                Source::Buffer(buffer) => buffer.clone(),
                Source::Output(record, output, _) => {
                    record.status()?;
                    let buffer = &record.outputs[*output];
                    if task.network.origin.backend.accepts(&**buffer) {
                        buffer.clone()
                    } else {
                        self.copy_through_host(task.network, index, &**buffer)?
                    }
                }
            };
            self.inputs.push(buffer);
        }
        Ok(())
    }

    fn copy_through_host(&mut self, network: &Network, input: usize, source: &dyn Buffer) -> Result<Arc<dyn Buffer>> {
        self.bridges.resize_with(network.inputs.len(), || None);
        let bytes = network.inputs[input].byte_len();
        let bridge = match &mut self.bridges[input] {
            Some(bridge) => bridge,
            none => none.insert(Bridge { host: Bytes::zeroed(bytes)?, buffer: network.allocate(bytes)? }),
        };
        source.read(&mut bridge.host)?;
        Arc::get_mut(&mut bridge.buffer).expect("runs let go of their buffers").write(&bridge.host)?;
        Ok(bridge.buffer.clone())
    }
}

fn show(monitor: &Monitor, port: &Port, buffer: &dyn Buffer) -> Result<()> {
    (monitor.show)(&port.name, Tensor::build(port.dtype, &port.shape, |bytes| buffer.read(bytes))?);
    Ok(())
}

/// Follows a run, and lets out the outputs that are safe to read before its end.
struct Progress<'a> {
    task: &'a Task<'a>,
    compiled: &'a Compiled,
    checks: &'a [Arc<dyn Buffer>],
    checks_passed: Cell<usize>,
    outputs_delivered: Cell<usize>,
    failure: OnceCell<Error>,
}

impl Progress<'_> {
    fn judge(&self, check: usize) -> Result<()> {
        let mut broken = [0];
        self.checks[check].read(&mut broken)?;
        if broken == [0] { Ok(()) } else { Err(Error::new(ErrorCode::RunFailed, &self.compiled.checks[check])) }
    }

    fn conclude(mut self, outcome: Result<Duration>) -> Result<Duration> {
        let compute = self.failure.take().map_or(outcome, Err)?;
        if self.checks_passed.get() < self.checks.len() {
            (0..self.checks.len()).try_for_each(|check| self.judge(check))?;
        }
        Ok(compute)
    }
}

impl Observer for Progress<'_> {
    fn is_cancelled(&self) -> bool {
        self.task.record.is_finished() || self.failure.get().is_some()
    }

    fn result_ready(&self, index: usize) {
        let Some(output) = index.checked_sub(self.checks.len()) else {
            match self.judge(index) {
                Ok(()) => self.checks_passed.update(|passed| passed + 1),
                Err(error) => drop(self.failure.set(error)),
            }
            return;
        };
        // The last output finishes the run, and a monitor sees a run before its reader does.
        let is_last = self.outputs_delivered.get() + 1 >= self.task.record.outputs.len();
        if self.checks_passed.get() == self.checks.len() && !is_last && self.task.setup.monitor.is_none() {
            self.outputs_delivered.update(|delivered| delivered + 1);
            self.task.record.deliver_early(output);
            (self.task.announce)();
        }
    }

    fn stream(&self) -> Option<usize> {
        self.task.stream
    }

    fn launched(&self) {
        if self.task.stream.is_some() {
            self.task.record.mark_launched();
            (self.task.announce)();
        }
    }
}

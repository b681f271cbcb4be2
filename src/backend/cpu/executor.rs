//! Replays a plan's instructions.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::kernel::{Context, Target};
use super::plan::{CpuPlan, Fork, Place};
use super::threads::Team;
use crate::Result;
use crate::backend::{Activity, Executor, HostBuffer, Observer, Plan, Run, Span, own_plan};
use crate::graph::Bytes;
use crate::lock::lock;

/// The addresses of one step's inputs. Those of a chain of layers take no allocation.
type Operands = SmallVec<[*const u8; 8]>;

pub struct CpuExecutor {
    plan: Arc<CpuPlan>,
    memory: Bytes,
    /// The addresses of the run's inputs and then its results.
    buffers: Vec<*mut u8>,
    operands: Operands,
}

// SAFETY: the addresses are only used within the run that stores them.
unsafe impl Send for CpuExecutor {}

impl CpuExecutor {
    pub fn new(plan: Arc<CpuPlan>) -> Result<Self> {
        Ok(Self { memory: plan.arena(0)?, plan, buffers: Vec::new(), operands: Operands::new() })
    }
}

/// The memory of one run.
struct Replay<'a> {
    plan: &'a CpuPlan,
    arena: *mut u8,
    buffers: &'a [*mut u8],
    start: Instant,
    spans: Option<Mutex<&'a mut Vec<Span>>>,
}

// SAFETY: the branches of a fork have places, and scratch space, of their own.
unsafe impl Sync for Replay<'_> {}

/// The threads of an instruction: all of a run's, or those of one branch.
struct Crew<'a> {
    team: &'a Team,
    branch: usize,
    seats: Range<usize>,
    observer: Option<&'a dyn Observer>,
}

impl Replay<'_> {
    fn address(&self, place: &Place) -> *mut u8 {
        match *place {
            Place::Input(index) => self.buffers[index],
            Place::Constant(ref tensor) => tensor.bytes().as_ptr().cast_mut(),
            Place::Result { index, offset } => self.buffers[self.plan.input_bytes.len() + index].wrapping_add(offset),
            Place::Arena { offset } => self.arena.wrapping_add(offset),
        }
    }

    fn now_us(&self) -> f64 {
        self.start.elapsed().as_secs_f64() * 1e6
    }

    fn execute(&self, index: usize, crew: &Crew<'_>, operands: &mut Operands) {
        let plan = self.plan;
        let instruction = &plan.instructions[index];
        let start_us = if self.spans.is_some() { self.now_us() } else { 0.0 };
        operands.clear();
        operands.extend(instruction.inputs.iter().map(|place| self.address(place).cast_const()));
        let context = Context {
            inputs: operands,
            output: self.address(&instruction.output),
            shared: self.arena.wrapping_add(plan.activation_bytes + crew.branch * plan.shared_bytes),
            scratch: self.arena.wrapping_add(plan.scratch_offset() + crew.seats.start * plan.scratch_bytes),
            scratch_bytes: plan.scratch_bytes,
            flushes_denormals: instruction.kernel.flushes_denormals(),
            target: Target { threads: crew.seats.len(), ..plan.target },
            team: crew.team,
            observer: crew.observer,
        };
        // SAFETY: the places and the scratch space were made for this kernel, the buffers have their planned sizes,
        // and the runtime leaves a result alone until it is ready.
        unsafe { instruction.kernel.run(&context) };
        if let Some(spans) = &self.spans {
            let span = Span { activity: Activity::Step(index), start_us, duration_us: self.now_us() - start_us };
            lock(spans).push(span);
        }
    }

    fn execute_fork(&self, fork: &Fork, team: &Team) {
        team.divide(&fork.seats, &|branch, team| {
            let crew = Crew { team, branch, seats: fork.seats[branch].clone(), observer: None };
            for &index in &fork.branches[branch] {
                self.execute(index, &crew, &mut Operands::new());
            }
        });
    }
}

impl Executor for CpuExecutor {
    fn switch_to(&mut self, plan: &Arc<dyn Plan>) -> Result<()> {
        let plan: Arc<CpuPlan> = own_plan(plan)?;
        if self.memory.len() < plan.arena_bytes() {
            // Fresh pages are not resident yet, so the old arena need not go first.
            self.memory = plan.arena(self.memory.len())?;
        }
        self.plan = plan;
        Ok(())
    }

    fn run(&mut self, mut run: Run<'_>) -> Result<Duration> {
        let plan = &*self.plan;
        let start = Instant::now();
        self.buffers.clear();
        for (buffers, sizes) in [(run.inputs, &plan.input_bytes), (run.results, &plan.result_bytes)] {
            ensure!(buffers.len() == sizes.len(), Internal, "a run has the wrong number of buffers");
            for (buffer, &bytes) in buffers.iter().zip(sizes) {
                let buffer = HostBuffer::of(&**buffer)?.content();
                ensure!(buffer.len() == bytes, Internal, "a run's buffer has the wrong size");
                self.buffers.push(buffer.as_ptr().cast());
            }
        }
        HostBuffer::ensure_apart(run.inputs, run.results)?;
        let team = Team::among(plan.parallel_runs, plan.target.threads)?;
        let spans = run.spans.take().map(Mutex::new);
        let replay = Replay { plan, arena: self.memory.as_mut_ptr(), buffers: &self.buffers, start, spans };
        let crew = Crew { team: &team, branch: 0, seats: 0..plan.target.threads, observer: Some(run.observer) };
        let mut forks = plan.forks.iter().peekable();
        let mut next = 0;
        run.observer.ensure_wanted()?;
        while next < plan.instructions.len() {
            let done = match forks.next_if(|fork| fork.instructions.start == next) {
                Some(fork) => {
                    replay.execute_fork(fork, &team);
                    fork.instructions.clone()
                }
                None => {
                    replay.execute(next, &crew, &mut self.operands);
                    next..next + 1
                }
            };
            next = done.end;
            // A kernel that was cancelled has left its output unfinished.
            run.observer.ensure_wanted()?;
            for &result in plan.instructions[done].iter().flat_map(|instruction| &instruction.completes) {
                run.observer.result_ready(result);
            }
        }
        Ok(start.elapsed())
    }
}

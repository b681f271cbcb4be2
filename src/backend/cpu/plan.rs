//! Gives each step's operands their places, and replays the steps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::kernel::{Context, Kernel, Target};
use super::steps::PreparedStep;
use super::threads::Team;
use crate::Result;
use crate::backend::memory_plan::{ConcatSlot, Lifetime, assign_offsets};
use crate::backend::{Activity, Executor, HostBuffer, Plan, Run, Span, Step, grown, own_plan};
use crate::graph::{Bytes, Graph, NodeId, Op, Tensor, ensure_fits};

const CACHE_LINE: usize = 64;

/// Where a node's buffer is.
#[derive(Clone)]
enum Place {
    Input(usize),
    Constant(Tensor),
    Result { index: usize, offset: usize },
    Arena { offset: usize },
}

struct Instruction {
    kernel: Box<dyn Kernel>,
    inputs: Vec<Place>,
    output: Place,
    /// The results that are complete after it.
    completes: Vec<usize>,
}

pub struct CpuPlan {
    target: Target,
    parallel_runs: usize,
    steps: Vec<Step>,
    instructions: Vec<Instruction>,
    input_bytes: Vec<usize>,
    result_bytes: Vec<usize>,
    /// Of the inputs and results that are caches, which are mostly room that takes no memory.
    cache_bytes: usize,
    /// An executor's memory holds the activations, the scratch space that threads share, and then each one's own.
    activation_bytes: usize,
    shared_bytes: usize,
    scratch_bytes: usize,
}

fn byte_len(graph: &Graph, id: NodeId) -> usize {
    graph[id].len() * graph[id].dtype.size()
}

/// The place of each node that a step touches, and the size of the arena.
fn assign_places(
    graph: &Graph,
    prepared_steps: &[PreparedStep],
    concat_slots: &[Option<ConcatSlot>],
) -> Result<(Vec<Place>, usize)> {
    let owner = |id: NodeId| concat_slots[id].map_or(id, |slot| slot.concat);
    let results = graph.result_indices();
    let mut blocks = Vec::new();
    let mut block_of = vec![None; graph.nodes.len()];
    let mut last_step = vec![0; graph.nodes.len()];
    for (step, prepared) in prepared_steps.iter().enumerate() {
        for &id in prepared.inputs.iter().chain([&prepared.output]) {
            last_step[owner(id)] = step;
        }
    }
    for (step, prepared) in prepared_steps.iter().enumerate() {
        // A dying input hands on its block. One that lies inside a concatenation has none.
        if let Some(input) = prepared.overwrites.filter(|&input| last_step[input] == step)
            && concat_slots[prepared.output].is_none()
            && results[prepared.output].is_none()
            && !prepared.inputs.iter().any(|&other| other != input && owner(other) == input)
        {
            block_of[prepared.output] = block_of[input];
        }
        let touched = prepared.inputs.iter().chain([&prepared.output]).map(|&id| owner(id));
        for id in touched.filter(|&id| graph[id].is_computed() && results[id].is_none()) {
            let block = *block_of[id].get_or_insert_with(|| {
                blocks.push(Lifetime { bytes: byte_len(graph, id), first: step, last: step });
                blocks.len() - 1
            });
            blocks[block].last = step;
        }
    }
    let (offsets, arena_bytes) = assign_offsets(&blocks, CACHE_LINE)?;
    let place = |id: NodeId| {
        let offset = concat_slots[id].map_or(0, |slot| slot.offset) * graph[id].dtype.size();
        match (graph[id].constant(), results[owner(id)]) {
            (Some(tensor), _) => Place::Constant(tensor.clone()),
            (_, Some(index)) => Place::Result { index, offset },
            _ => Place::Arena { offset: block_of[owner(id)].map_or(0, |block| offsets[block]) + offset },
        }
    };
    let mut places: Vec<Place> = (0..graph.nodes.len()).map(place).collect();
    for (index, input) in graph.inputs.iter().enumerate() {
        places[input.node] = Place::Input(index);
    }
    Ok((places, arena_bytes))
}

impl CpuPlan {
    pub fn new(
        graph: &Graph,
        prepared_steps: Vec<PreparedStep>,
        concat_slots: &[Option<ConcatSlot>],
        target: Target,
        parallel_runs: usize,
    ) -> Result<Self> {
        let (places, activation_bytes) = assign_places(graph, &prepared_steps, concat_slots)?;
        let results = graph.result_indices();
        let mut steps = Vec::new();
        let mut instructions = Vec::<Instruction>::new();
        for PreparedStep { kernel, inputs, output, layers, .. } in prepared_steps {
            if let Some(kernel) = kernel {
                steps.push(Step { kernel: kernel.name(), layers });
                // A constant that is misaligned in its file is copied now, and not by the first run.
                for tensor in inputs.iter().filter_map(|&id| graph[id].constant()) {
                    tensor.bytes();
                }
                let inputs = inputs.iter().map(|&id| places[id].clone()).collect();
                instructions.push(Instruction {
                    kernel,
                    inputs,
                    output: places[output].clone(),
                    completes: Vec::new(),
                });
            }
            if let Some(last) = instructions.last_mut() {
                last.completes.extend(results[output]);
            }
        }
        let most = |bytes: fn(&dyn Kernel) -> usize| {
            let most = instructions.iter().map(|instruction| bytes(&*instruction.kernel)).max();
            most.unwrap_or(0).next_multiple_of(2 * CACHE_LINE)
        };
        let is_cache = |&id: &NodeId| matches!(graph[id].op, Op::Append { .. });
        Ok(Self {
            target,
            parallel_runs,
            input_bytes: graph.inputs.iter().map(|input| byte_len(graph, input.node)).collect(),
            result_bytes: graph.results().map(|id| byte_len(graph, id)).collect(),
            cache_bytes: graph.results().filter(is_cache).map(|id| 2 * byte_len(graph, id)).sum(),
            activation_bytes,
            shared_bytes: most(|kernel| kernel.shared_bytes()),
            scratch_bytes: most(|kernel| kernel.scratch_bytes()),
            steps,
            instructions,
        })
    }
}

impl Plan for CpuPlan {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn arena_bytes(&self) -> usize {
        self.scratch_bytes.saturating_mul(self.target.threads).saturating_add(self.activation_bytes + self.shared_bytes)
    }

    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>> {
        let memory = self.arena(0)?;
        Ok(Box::new(CpuExecutor { plan: self, memory, buffers: Vec::new(), operands: Vec::new() }))
    }
}

impl CpuPlan {
    /// Memory for a run, in place of `outgrown` bytes.
    fn arena(&self, outgrown: usize) -> Result<Bytes> {
        let buffers = self.input_bytes.iter().chain(&self.result_bytes);
        let total = buffers.fold(self.arena_bytes(), |total, &bytes| total.saturating_add(bytes));
        ensure_fits(total.saturating_sub(self.cache_bytes))?;
        // Pages beyond the need cost nothing until a larger plan touches them.
        Bytes::zeroed(grown(outgrown, self.arena_bytes())).or_else(|_| Bytes::zeroed(self.arena_bytes()))
    }
}

struct CpuExecutor {
    plan: Arc<CpuPlan>,
    memory: Bytes,
    /// The addresses of the run's inputs and then its results, and those of one step's inputs.
    buffers: Vec<*mut u8>,
    operands: Vec<*const u8>,
}

// SAFETY: the addresses are only used within the run that stores them.
unsafe impl Send for CpuExecutor {}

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
        let arena = self.memory.as_mut_ptr();
        let address = |place: &Place| match *place {
            Place::Input(index) => self.buffers[index],
            Place::Constant(ref tensor) => tensor.bytes().as_ptr().cast_mut(),
            Place::Result { index, offset } => self.buffers[plan.input_bytes.len() + index].wrapping_add(offset),
            Place::Arena { offset } => arena.wrapping_add(offset),
        };
        let now_us = || start.elapsed().as_secs_f64() * 1e6;
        run.observer.ensure_wanted()?;
        for (index, instruction) in plan.instructions.iter().enumerate() {
            let start_us = if run.spans.is_some() { now_us() } else { 0.0 };
            self.operands.clear();
            self.operands.extend(instruction.inputs.iter().map(|place| address(place).cast_const()));
            let context = Context {
                inputs: &self.operands,
                output: address(&instruction.output),
                shared: arena.wrapping_add(plan.activation_bytes),
                scratch: arena.wrapping_add(plan.activation_bytes + plan.shared_bytes),
                scratch_bytes: plan.scratch_bytes,
                flushes_denormals: instruction.kernel.flushes_denormals(),
                target: plan.target,
                team: &team,
                observer: Some(run.observer),
            };
            // SAFETY: the places and the scratch space were made for this kernel, the buffers have their planned sizes,
            // and the runtime leaves a result alone until it is ready.
            unsafe { instruction.kernel.run(&context) };
            // A kernel that was cancelled has left its output unfinished.
            run.observer.ensure_wanted()?;
            if let Some(spans) = &mut run.spans {
                spans.push(Span { activity: Activity::Step(index), start_us, duration_us: now_us() - start_us });
            }
            for &result in instruction.completes.iter() {
                run.observer.result_ready(result);
            }
        }
        Ok(start.elapsed())
    }
}

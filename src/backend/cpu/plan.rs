//! Gives each step's operands their places, and each fork its branches.

use std::ops::Range;
use std::sync::Arc;

use super::executor::CpuExecutor;
use super::kernel::{Kernel, Target};
use super::steps::PreparedStep;
use crate::Result;
use crate::backend::memory_plan::{ConcatSlot, Lifetime, assign_offsets};
use crate::backend::{Executor, Plan, Step, grown};
use crate::graph::{Bytes, Graph, NodeId, Op, Tensor, ensure_fits};

const CACHE_LINE: usize = 64;

/// Where a node's buffer is.
#[derive(Clone)]
pub enum Place {
    Input(usize),
    Constant(Tensor),
    Result { index: usize, offset: usize },
    Arena { offset: usize },
}

pub struct Instruction {
    pub kernel: Box<dyn Kernel>,
    pub inputs: Vec<Place>,
    pub output: Place,
    /// The results that are complete after it.
    pub completes: Vec<usize>,
}

/// Consecutive instructions whose branches run side by side.
pub struct Fork {
    pub instructions: Range<usize>,
    /// For each branch, its threads and its instructions.
    pub seats: Vec<Range<usize>>,
    pub branches: Vec<Vec<usize>>,
}

pub struct CpuPlan {
    pub target: Target,
    pub parallel_runs: usize,
    steps: Vec<Step>,
    pub instructions: Vec<Instruction>,
    pub forks: Vec<Fork>,
    pub input_bytes: Vec<usize>,
    pub result_bytes: Vec<usize>,
    /// Of the inputs and results that are caches, which are mostly room that takes no memory.
    cache_bytes: usize,
    /// An executor's memory holds the activations, the scratch space that the threads of each branch share, and then
    /// each thread's own.
    pub activation_bytes: usize,
    pub shared_bytes: usize,
    pub most_branches: usize,
    pub scratch_bytes: usize,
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
    // The steps of a fork happen at one time.
    let mut times = Vec::with_capacity(prepared_steps.len());
    for together in prepared_steps.chunk_by(|a, b| a.fork().is_some() && a.fork() == b.fork()) {
        times.resize(times.len() + together.len(), times.len());
    }
    for (step, prepared) in prepared_steps.iter().enumerate() {
        for &id in prepared.inputs.iter().chain([&prepared.output]) {
            last_step[owner(id)] = step;
        }
    }
    for (step, prepared) in prepared_steps.iter().enumerate() {
        // A dying input hands on its block. One that lies inside a concatenation has none.
        if let Some(input) = prepared.overwrites.filter(|&input| last_step[input] == step)
            && prepared.branch.is_none()
            && concat_slots[prepared.output].is_none()
            && results[prepared.output].is_none()
            && !prepared.inputs.iter().any(|&other| other != input && owner(other) == input)
        {
            block_of[prepared.output] = block_of[input];
        }
        let touched = prepared.inputs.iter().chain([&prepared.output]).map(|&id| owner(id));
        for id in touched.filter(|&id| graph[id].is_computed() && results[id].is_none()) {
            let block = *block_of[id].get_or_insert_with(|| {
                blocks.push(Lifetime { bytes: byte_len(graph, id), first: times[step], last: times[step] });
                blocks.len() - 1
            });
            blocks[block].last = times[step];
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

fn forks_of(prepared_steps: &[PreparedStep]) -> Vec<Fork> {
    let mut forks = Vec::<Fork>::new();
    let mut latest = None;
    for (index, prepared) in prepared_steps.iter().filter(|prepared| prepared.kernel.is_some()).enumerate() {
        let Some(branch) = &prepared.branch else { continue };
        if latest.replace(branch.fork) != Some(branch.fork) {
            forks.push(Fork { instructions: index..index, seats: Vec::new(), branches: Vec::new() });
        }
        let Some(fork) = forks.last_mut() else { continue };
        fork.instructions.end = index + 1;
        match fork.seats.iter().position(|seats| *seats == branch.seats) {
            Some(known) => fork.branches[known].push(index),
            None => {
                fork.seats.push(branch.seats.clone());
                fork.branches.push(vec![index]);
            }
        }
    }
    forks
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
        let mut steps = Vec::with_capacity(prepared_steps.len());
        let mut instructions = Vec::<Instruction>::with_capacity(prepared_steps.len());
        let forks = forks_of(&prepared_steps);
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
            most_branches: forks.iter().map(|fork| fork.branches.len()).max().unwrap_or(1),
            steps,
            instructions,
            forks,
        })
    }
}

impl Plan for CpuPlan {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn arena_bytes(&self) -> usize {
        self.scratch_bytes.saturating_mul(self.target.threads).saturating_add(self.scratch_offset())
    }

    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>> {
        Ok(Box::new(CpuExecutor::new(self)?))
    }
}

impl CpuPlan {
    pub fn scratch_offset(&self) -> usize {
        self.activation_bytes + self.most_branches * self.shared_bytes
    }

    /// Memory for a run, in place of `outgrown` bytes.
    pub fn arena(&self, outgrown: usize) -> Result<Bytes> {
        let buffers = self.input_bytes.iter().chain(&self.result_bytes);
        let total = buffers.fold(self.arena_bytes(), |total, &bytes| total.saturating_add(bytes));
        ensure_fits(total.saturating_sub(self.cache_bytes))?;
        // Pages beyond the need cost nothing until a larger plan touches them.
        Bytes::zeroed(grown(outgrown, self.arena_bytes())).or_else(|_| Bytes::zeroed(self.arena_bytes()))
    }
}

//! An executor's memory, and a plan's graphs for the few sets of buffers that runs bring.

use std::sync::Arc;

use super::driver::{CudaGraph, DeviceMemory, Gpu, KernelNode, Stream};
use super::launch::{COUNTERS, Space};
use super::plan::{GpuPlan, Item};
use crate::Result;

/// Beyond this many sets of buffers, the graphs that were used longest ago are patched for the new set.
const MOST_SETS: usize = 4;
const COUNTER_BYTES: usize = 4 * COUNTERS;

/// The addresses of a slot's device side, and of its host side if the run copies that.
pub type Binding = [u64; 2];

struct Set {
    bindings: Vec<Binding>,
    /// Where the kernels note their times, or 0.
    times: u64,
    /// For each segment; `None` if it launches nothing.
    replays: Vec<Option<CudaGraph>>,
}

/// The counters, the activations, and the scratch space, for one plan at a time.
pub struct Arena {
    memory: DeviceMemory,
    pub bytes: usize,
}

impl Arena {
    /// The memory is ready for work that is put into `stream`.
    pub fn new(gpu: &'static Gpu, bytes: usize, stream: &Stream) -> Result<Self> {
        let memory = DeviceMemory::new(gpu, COUNTER_BYTES + bytes)?;
        // SAFETY: the range is within the memory, which waits for the GPU before it is freed.
        unsafe { stream.fill(memory.address(), 0, COUNTER_BYTES) }?;
        Ok(Self { memory, bytes })
    }
}

pub struct Replays {
    pub plan: Arc<GpuPlan>,
    arena: Arc<Arena>,
    /// The segment and index of each launch that names a slot.
    exposed: Vec<(usize, usize)>,
    /// The most recently used last.
    sets: Vec<Set>,
}

impl Replays {
    /// The arena is at least as large as the plan needs.
    pub fn new(plan: Arc<GpuPlan>, arena: Arc<Arena>) -> Self {
        let names_slot =
            |item: &Item| item.launch.spaces().any(|space| matches!(space, Space::Io(_) | Space::HostIo(_)));
        let places = plan.segments.iter().enumerate().flat_map(|(number, segment)| {
            segment.items.iter().enumerate().filter(|(_, item)| names_slot(item)).map(move |(index, _)| (number, index))
        });
        Self { exposed: places.collect(), plan, arena, sets: Vec::new() }
    }

    fn node(&self, item: &Item, bindings: &[Binding]) -> Result<KernelNode> {
        let arena = self.arena.memory.address();
        let base = |space| match space {
            Space::Counters => arena,
            Space::Arena => arena + COUNTER_BYTES as u64,
            Space::Scratch => arena + (COUNTER_BYTES + self.plan.activation_bytes) as u64,
            Space::Constant(index) => self.plan.constants[index].address(),
            Space::Io(slot) => bindings[slot][0],
            Space::HostIo(slot) => bindings[slot][1],
        };
        item.launch.bind(self.plan.link.gpu, item.function, item.order, &base)
    }

    fn build(&self, bindings: &[Binding], times: u64) -> Result<Set> {
        let mut clocks = (0..).map(|launch| if times == 0 { 0 } else { times + 16 * launch });
        let mut replays = Vec::new();
        for segment in &self.plan.segments {
            let nodes = segment
                .items
                .iter()
                .zip(&mut clocks)
                .map(|(item, times)| Ok(KernelNode { times, ..self.node(item, bindings)? }));
            replays.push(if segment.items.is_empty() {
                None
            } else {
                Some(CudaGraph::new(self.plan.link.gpu, nodes)?)
            });
        }
        Ok(Set { bindings: bindings.to_vec(), times, replays })
    }

    fn patch(&self, mut set: Set, bindings: &[Binding]) -> Result<Set> {
        let has_moved =
            |space| matches!(space, Space::Io(slot) | Space::HostIo(slot) if set.bindings[slot] != bindings[slot]);
        for &(segment, index) in &self.exposed {
            let item = &self.plan.segments[segment].items[index];
            if let Some(replay) = set.replays[segment].as_mut().filter(|_| item.launch.spaces().any(has_moved)) {
                replay.update(index, &self.node(item, bindings)?)?;
            }
        }
        set.bindings.copy_from_slice(bindings);
        Ok(set)
    }

    /// The graph of each segment. `times` is where a profiled run's kernels note their times, two words each, or 0.
    pub fn select(&mut self, bindings: &[Binding], times: u64) -> Result<&mut [Option<CudaGraph>]> {
        let set = match self.sets.iter().rposition(|set| set.bindings == bindings && set.times == times) {
            Some(found) => self.sets.remove(found),
            None => match (self.sets.len() == MOST_SETS).then(|| self.sets.remove(0)) {
                Some(oldest) if oldest.times == 0 && times == 0 => self.patch(oldest, bindings)?,
                _ => self.build(bindings, times)?,
            },
        };
        let index = self.sets.len();
        self.sets.push(set);
        Ok(&mut self.sets[index].replays)
    }
}

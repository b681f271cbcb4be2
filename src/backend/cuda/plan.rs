//! A lowered graph with its kernels loaded, its variants chosen and its constants on the device.

use std::sync::Arc;

use super::buffer::{Link, SMALL_BYTES};
use super::conv::Convolution;
use super::driver::{DeviceMemory, Function, Order};
use super::executor::GpuExecutor;
use super::kernel::Kernel;
use super::launch::{Address, Launch, Params, Space};
use super::lower::{self, Lowered, Work};
use super::{Cuda, workers};
use crate::Result;
use crate::backend::{Activity, Executor, Plan, Step};
use crate::graph::{Graph, NodeId, Op};

/// The buffers that one launch of `transfer.cu` copies.
const COPIES: usize = 4;

pub struct Item {
    pub launch: Launch,
    pub function: Function,
    pub order: Order,
    /// What it is in a profile.
    pub activities: Vec<Activity>,
}

/// Launches that are replayed as one graph.
pub struct Segment {
    pub items: Vec<Item>,
    /// The results that are complete after it; the small ones are then on the host too.
    pub results: Vec<usize>,
}

/// An input or a result.
pub struct IoSlot {
    pub bytes: usize,
    /// Whether runs copy it between host and device.
    pub crosses: bool,
    /// A cache is read and written, but stays on the device.
    pub is_cache: bool,
}

pub struct GpuPlan {
    pub link: Arc<Link>,
    pub segments: Vec<Segment>,
    /// The inputs, then the results.
    pub slots: Vec<IoSlot>,
    pub input_count: usize,
    /// The input of which the first segments each need only one more slice.
    pub sliced_input: Option<usize>,
    pub constants: Vec<Arc<DeviceMemory>>,
    pub activation_bytes: usize,
    pub scratch_bytes: usize,
    steps: Vec<Step>,
}

/// One launch that copies these slots, each with its size, to the device or to the host.
pub fn transfer(slots: &[(usize, usize)], to_device: bool) -> Result<Launch> {
    let mut params = Params::default();
    for copy in (0..COPIES).map(|index| slots.get(index)) {
        let side =
            |host| copy.map(|&(slot, _)| Address::from(if host { Space::HostIo(slot) } else { Space::Io(slot) }));
        params.pointer(side(!to_device)).pointer(side(to_device)).longs([copy.map_or(0, |copy| copy.1.div_ceil(16))]);
    }
    let words = slots.iter().map(|slot| slot.1.div_ceil(16)).max().unwrap_or(1);
    Launch::new(
        Kernel::new("transfer").define("COPIES", COPIES),
        params,
        [words.div_ceil(256), slots.len(), 1],
        [256, 1],
    )
}

fn slots_of(graph: &Graph, lazy_outputs: &[usize]) -> Vec<IoSlot> {
    let readers = graph.reader_counts();
    let mut is_cache = vec![false; graph.nodes.len()];
    for output in graph.outputs.iter().filter(|output| matches!(graph[output.node].op, Op::Append { .. })) {
        is_cache[output.node] = true;
        is_cache[graph[output.node].inputs[0].node] = true;
    }
    let slot = |node: NodeId, bytes: usize, is_wanted: bool| IoSlot {
        bytes,
        crosses: is_wanted && !is_cache[node],
        is_cache: is_cache[node],
    };
    let inputs = graph.inputs.iter().map(|input| slot(input.node, input.port.byte_len(), readers[input.node] > 0));
    let checks = graph.checks.iter().map(|check| slot(check.node, 1, true));
    let outputs = graph.outputs.iter().enumerate().map(|(index, output)| {
        slot(output.node, output.port.byte_len(), !output.is_carried && !lazy_outputs.contains(&index))
    });
    inputs.chain(checks).chain(outputs).collect()
}

impl GpuPlan {
    pub fn new(cuda: &Cuda, graph: &Graph) -> Result<Self> {
        let Lowered { segments, constants, arena_bytes, sliced_input } = lower::lower(graph, &cuda.target)?;
        let card = &cuda.target.card;
        ensure!(
            arena_bytes <= card.memory_bytes,
            OutOfMemory,
            "out of GPU memory: the network needs {arena_bytes} bytes"
        );
        let constants = workers::map(&constants.list, |constant| {
            cuda.constants.get_or_pack(constant.key(), || cuda.link.upload(constant.content()?.bytes()))
        })?;

        let mut convolutions: Vec<&Convolution> = Vec::new();
        let mut kernels: Vec<&Kernel> = Vec::new();
        for task in segments.iter().flat_map(|segment| &segment.tasks) {
            match &task.work {
                Work::Ready(launch) => kernels.push(&launch.kernel),
                Work::Convolution(convolution) => convolutions.push(convolution),
            }
        }
        let staples = [transfer(&[], true)?, lower::float_copy()?];
        kernels.extend(staples.iter().map(|launch| &*launch.kernel));
        let chosen =
            cuda.autotuner.choose(&convolutions, &kernels, &cuda.library, &|index| constants[index].address())?;
        cuda.library.load(chosen.iter().map(|launch| &*launch.kernel))?;

        let mut plan = Self {
            link: cuda.link.clone(),
            segments: Vec::new(),
            slots: slots_of(graph, &cuda.lazy_outputs),
            input_count: graph.inputs.len(),
            sliced_input,
            constants,
            activation_bytes: arena_bytes,
            scratch_bytes: 0,
            steps: Vec::new(),
        };
        let mut chosen = chosen.into_iter();
        let mut items = plan.transfers(cuda, 0..plan.input_count)?;
        for lower::Segment { tasks, results } in segments {
            for task in tasks {
                let launch = match task.work {
                    Work::Ready(launch) => launch,
                    Work::Convolution(_) => chosen.next().expect("there is a launch for each convolution"),
                };
                // There is one scratch space, so no two of its users may run side by side.
                let order = if launch.scratch_bytes > 0 { Order::After } else { task.order };
                plan.scratch_bytes = plan.scratch_bytes.max(launch.scratch_bytes);
                let activities = vec![Activity::Step(plan.steps.len())];
                plan.steps.push(Step { kernel: launch.label.clone(), layers: task.layers });
                items.push(Item { function: cuda.library.get(&launch.kernel)?, launch, order, activities });
            }
            items.extend(plan.transfers(cuda, results.iter().map(|index| plan.input_count + index))?);
            plan.segments.push(Segment { items: std::mem::take(&mut items), results });
        }
        Ok(plan)
    }

    /// The launches that copy the small ones among some inputs, or among some results.
    fn transfers(&self, cuda: &Cuda, slots: impl Iterator<Item = usize>) -> Result<Vec<Item>> {
        let crossing = slots.filter(|&slot| self.slots[slot].crosses).map(|slot| (slot, self.slots[slot].bytes));
        let small: Vec<_> = crossing.filter(|(_, bytes)| (1..=SMALL_BYTES).contains(bytes)).collect();
        let activity = |&(slot, _): &(usize, usize)| {
            slot.checked_sub(self.input_count).map_or(Activity::Upload(slot), Activity::Download)
        };
        let item = |(index, slots): (usize, &[(usize, usize)])| {
            let launch = transfer(slots, slots[0].0 < self.input_count)?;
            let order = if index == 0 { Order::After } else { Order::Beside };
            Ok(Item {
                function: cuda.library.get(&launch.kernel)?,
                launch,
                order,
                activities: slots.iter().map(activity).collect(),
            })
        };
        small.chunks(COPIES).enumerate().map(item).collect()
    }
}

impl Plan for GpuPlan {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn arena_bytes(&self) -> usize {
        self.activation_bytes + self.scratch_bytes
    }

    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>> {
        Ok(Box::new(GpuExecutor::new(self)?))
    }
}

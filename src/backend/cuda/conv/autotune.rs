//! Autotuning. Picks each convolution's variant: as the disk cache remembers it, by estimate, or by timing the likely ones.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use super::{Convolution, Epilogue, Operands, Variant};
use crate::Result;
use crate::backend::cuda::driver::{CudaGraph, DeviceMemory, Event, Gpu, Order, Stream};
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Address, COUNTERS, Launch, Params, Space};
use crate::backend::cuda::library::Library;
use crate::backend::cuda::operand::Operand;
use crate::lock::lock;

/// The variants that are timed for a layer.
const CANDIDATES: usize = 16;
/// Products below which a layer takes no longer than its launch, however it is tiled.
const TRIVIAL_PRODUCTS: usize = 1 << 18;
/// After a reshape a loaded kernel is kept, so that nothing is compiled or timed, unless the layer is estimated to
/// take longer than this many microseconds and another kernel to be a quarter faster.
const RESHAPE_MICROS: f64 = 250.0;
const RESHAPE_SLOWDOWN: f64 = 1.25;
/// A variant that is estimated to be this many times slower than the best is not timed.
const HOPELESS_SLOWDOWN: f64 = 1.6;
/// Launches are repeated for about this long, which outweighs the start of a graph.
const TRIAL_MICROS: f64 = 100.0;
const ROUNDS: usize = 3;

/// How variants are picked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tuning {
    #[default]
    Fastest,
    /// The variant with this number, counted round and round, so that tests reach them all.
    Numbered(usize),
}

impl Variant {
    fn to_bytes(self) -> [u8; 4] {
        [self.tile, self.split_k, self.resident, self.shifted.into()]
    }
}

impl Convolution {
    /// All that the best variant depends on but the size of the images. Batches within a factor of 8 count as one.
    fn layer_key(&self) -> String {
        let images = &self.operands.images;
        // Its macros hold the types and the epilogue.
        let kernel = self.kernel("", &mut Params::default());
        format!(
            "{:?}",
            (
                images.layout.shape[0].ilog(8),
                self.method,
                self.packing,
                self.window,
                images.element,
                self.operands.residual.is_some(),
                kernel,
            )
        )
    }

    fn key(&self) -> String {
        let images = &self.operands.images.layout;
        format!("{} {:?} {:?}", self.layer_key(), images.shape, images.strides)
    }

    /// The same work on memory of its own, at the start of the arena, and the bytes of that memory.
    fn isolated(&self) -> (Self, usize) {
        let mut copy = self.clone();
        let mut end = 0;
        let Operands { images, residual, out, .. } = &mut copy.operands;
        for operand in [images, out].into_iter().chain(residual) {
            let size = operand.element.size() as isize;
            let (low, high) = operand.layout.bounds();
            let start = end + (operand.base.offset + low * size) % 256 - low * size;
            *operand = Operand { base: Address::from(Space::Arena).plus(start), ..operand.clone() };
            end = ((start + (high + 1) * size) as usize).next_multiple_of(256) as isize;
        }
        if let Epilogue::Integers(epilogue) = &mut copy.epilogue {
            epilogue.isolate();
        }
        (copy, end as usize)
    }
}

/// A layer whose variants are to be timed.
struct Trial {
    key: String,
    arena_bytes: usize,
    /// How often a launch is repeated.
    repeats: usize,
    candidates: Vec<(Variant, Launch)>,
}

pub struct Autotuner {
    gpu: &'static Gpu,
    tuning: Tuning,
    /// The layers of earlier plans: these are being reshaped.
    planned: Mutex<HashSet<String>>,
}

impl Autotuner {
    pub fn new(gpu: &'static Gpu, tuning: Tuning) -> Self {
        Self { gpu, tuning, planned: Mutex::default() }
    }

    /// A launch for each convolution. `others` are compiled along with whatever has to be timed.
    pub fn choose(
        &self,
        convolutions: &[&Convolution],
        others: &[&Kernel],
        library: &Library,
        constant: &dyn Fn(usize) -> u64,
    ) -> Result<Vec<Launch>> {
        let card = &self.gpu.card;
        let keys: Vec<String> = convolutions.iter().map(|conv| format!("{} {}", card.name, conv.key())).collect();
        let mut chosen = HashMap::new();
        let mut trials = Vec::new();
        for (conv, key) in convolutions.iter().zip(&keys) {
            if chosen.contains_key(key) {
                continue;
            }
            let variants = conv.variants(card);
            ensure!(!variants.is_empty(), Unsupported, "no convolution kernel fits this GPU's shared memory");
            let known = self.without_timing(conv, key, &variants, library);
            chosen.insert(key.clone(), known.unwrap_or(variants[0].0));
            if known.is_none() {
                let (conv, arena_bytes) = conv.isolated();
                let likely =
                    variants.iter().take(CANDIDATES).filter(|(_, micros)| *micros < HOPELESS_SLOWDOWN * variants[0].1);
                let candidates =
                    likely.map(|&(variant, _)| Ok((variant, conv.launch(variant, card)?))).collect::<Result<_>>()?;
                let repeats = ((TRIAL_MICROS / variants[0].1) as usize).clamp(2, 12);
                trials.push(Trial { key: key.clone(), arena_bytes, repeats, candidates });
            }
        }
        let candidates = trials.iter().flat_map(|trial| &trial.candidates).map(|(_, launch)| &*launch.kernel);
        library.load(candidates.chain(others.iter().copied()))?;
        if !trials.is_empty() {
            let testbed = Testbed::new(self.gpu, &trials)?;
            for trial in trials {
                let fastest = testbed.fastest(&trial, library, constant)?;
                library.write_cached(&trial.key, &fastest.to_bytes());
                chosen.insert(trial.key, fastest);
            }
        }
        lock(&self.planned).extend(convolutions.iter().map(|conv| conv.layer_key()));
        convolutions.iter().zip(&keys).map(|(conv, key)| conv.launch(chosen[key], card)).collect()
    }

    /// The variant, unless it takes timing to know.
    fn without_timing(
        &self,
        conv: &Convolution,
        key: &str,
        variants: &[(Variant, f64)],
        library: &Library,
    ) -> Option<Variant> {
        if let Tuning::Numbered(number) = self.tuning {
            return Some(variants[number % variants.len()].0);
        }
        let remembered = library.read_cached(key);
        if let Some((variant, _)) =
            remembered.and_then(|bytes| variants.iter().find(|(v, _)| v.to_bytes()[..] == bytes))
        {
            return Some(*variant);
        }
        if lock(&self.planned).contains(&conv.layer_key()) {
            let bearable = variants
                .iter()
                .take_while(|(_, micros)| *micros < RESHAPE_MICROS.max(RESHAPE_SLOWDOWN * variants[0].1));
            let is_loaded = |variant: &Variant| {
                conv.launch(*variant, &self.gpu.card).is_ok_and(|l| library.find(&l.kernel).is_some())
            };
            if let Some(variant) = bearable.map(|(variant, _)| *variant).find(is_loaded) {
                return Some(variant);
            }
        }
        let products = conv.operands.out.layout.len().saturating_mul(conv.packing.depth());
        (products < TRIVIAL_PRODUCTS || variants.len() == 1).then_some(variants[0].0)
    }
}

/// The memory that variants are timed on: counters, then scratch space, then the arena.
struct Testbed {
    gpu: &'static Gpu,
    stream: Stream,
    memory: DeviceMemory,
    scratch_bytes: usize,
}

impl Testbed {
    const COUNTER_BYTES: usize = 4 * COUNTERS;

    fn new(gpu: &'static Gpu, trials: &[Trial]) -> Result<Self> {
        let launches = trials.iter().flat_map(|trial| &trial.candidates);
        let scratch_bytes = launches.map(|(_, launch)| launch.scratch_bytes).max().unwrap_or(0).next_multiple_of(256);
        let bytes = Self::COUNTER_BYTES + scratch_bytes + trials.iter().map(|c| c.arena_bytes).max().unwrap_or(0);
        let testbed = Self { gpu, stream: Stream::new(gpu)?, memory: DeviceMemory::new(gpu, bytes)?, scratch_bytes };
        // SAFETY: both ranges are within the memory, which waits for the GPU before it is freed.
        unsafe {
            // This byte makes small, ordinary numbers of every float type.
            testbed.stream.fill(testbed.memory.address(), 0x2b, bytes)?;
            testbed.stream.fill(testbed.memory.address(), 0, Self::COUNTER_BYTES)?;
        }
        Ok(testbed)
    }

    /// Times each candidate as it will run: in a graph, after a launch like itself.
    fn fastest(&self, trial: &Trial, library: &Library, constant: &dyn Fn(usize) -> u64) -> Result<Variant> {
        let base = |space| match space {
            Space::Constant(index) => constant(index),
            Space::Counters => self.memory.address(),
            Space::Scratch => self.memory.address() + Self::COUNTER_BYTES as u64,
            _ => self.memory.address() + (Self::COUNTER_BYTES + self.scratch_bytes) as u64,
        };
        let mut timings = Vec::new();
        for (variant, launch) in &trial.candidates {
            let function = library.get(&launch.kernel)?;
            let nodes = (0..trial.repeats).map(|_| launch.bind(self.gpu, function, Order::After, &base));
            timings.push(Timing {
                variant: *variant,
                graph: CudaGraph::new(self.gpu, nodes)?,
                start: Event::new(self.gpu)?,
                end: Event::new(self.gpu)?,
                least_micros: f64::MAX,
            });
        }
        for _ in 0..ROUNDS {
            for timing in &mut timings {
                self.stream.record(&timing.start)?;
                // SAFETY: `isolated` put the operands within the memory, and the caller holds the constants.
                unsafe { timing.graph.launch(&self.stream) }?;
                self.stream.record(&timing.end)?;
            }
            self.stream.finish()?;
            for timing in &mut timings {
                timing.least_micros = timing.least_micros.min(timing.end.micros_since(&timing.start)?);
            }
        }
        let fastest = timings.iter().min_by(|a, b| a.least_micros.total_cmp(&b.least_micros));
        Ok(fastest.map_or(trial.candidates[0].0, |timing| timing.variant))
    }
}

struct Timing {
    variant: Variant,
    graph: CudaGraph,
    start: Event,
    end: Event,
    least_micros: f64,
}

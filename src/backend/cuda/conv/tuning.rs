//! Picks each convolution's variant: as the disk cache remembers it, by estimate, or by timing the likely ones.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use super::{Convolution, Operands, Variant};
use crate::Result;
use crate::backend::cuda::driver::{DeviceMemory, Event, Gpu, Order, Replay, Stream};
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Address, COUNTERS, Launch, Space};
use crate::backend::cuda::library::Library;
use crate::backend::cuda::lower::Operand;
use crate::lock::lock;

/// The variants that are timed for a layer.
const CANDIDATES: usize = 16;
/// Products below which a layer takes no longer than its launch, however it is tiled.
const TRIVIAL_PRODUCTS: usize = 1 << 18;
/// After a reshape a loaded kernel is kept, so that nothing is compiled or timed, unless the layer is estimated to
/// take longer than this many microseconds and another kernel to be a quarter faster.
const RESHAPE_MICROS: f64 = 250.0;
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
        [self.tile, self.parts, self.resident, self.shifted.into()]
    }
}

impl Convolution {
    /// All that the best variant depends on but the size of the images. Batches within a factor of 8 count as one.
    fn layer_key(&self) -> String {
        let Operands { images, residual, out, .. } = &self.operands;
        let elements = (images.element, residual.as_ref().map(|residual| residual.element), out.element);
        format!(
            "{:?}",
            (
                images.layout.shape[0].ilog(8),
                self.method,
                self.packing,
                self.window,
                elements,
                &self.finish.activate,
                self.is_aligned()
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
        (copy, end as usize)
    }
}

/// A layer whose variants are to be timed.
struct Contest {
    key: String,
    arena_bytes: usize,
    /// How often a launch is repeated: enough to outweigh the start of a graph.
    repeats: usize,
    entrants: Vec<(Variant, Launch)>,
}

pub struct Tuner {
    gpu: &'static Gpu,
    tuning: Tuning,
    /// The layers of earlier plans: these are being reshaped.
    planned: Mutex<HashSet<String>>,
}

impl Tuner {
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
        let mut contests = Vec::new();
        for (conv, key) in convolutions.iter().zip(&keys) {
            if chosen.contains_key(key) {
                continue;
            }
            let variants = conv.variants(card);
            ensure!(!variants.is_empty(), Unsupported, "no convolution kernel fits this GPU's shared memory");
            let settled = self.settle(conv, key, &variants, library);
            chosen.insert(key.clone(), settled.unwrap_or(variants[0].0));
            if settled.is_none() {
                let (conv, arena_bytes) = conv.isolated();
                let likely = variants.iter().take(CANDIDATES).filter(|(_, micros)| *micros < 1.6 * variants[0].1);
                let entrants =
                    likely.map(|&(variant, _)| Ok((variant, conv.launch(variant, card)?))).collect::<Result<_>>()?;
                let repeats = ((100.0 / variants[0].1) as usize).clamp(2, 12);
                contests.push(Contest { key: key.clone(), arena_bytes, repeats, entrants });
            }
        }
        let entrants = contests.iter().flat_map(|contest| &contest.entrants).map(|(_, launch)| &*launch.kernel);
        library.load(entrants.chain(others.iter().copied()))?;
        if !contests.is_empty() {
            let track = Track::new(self.gpu, &contests)?;
            for contest in contests {
                let winner = track.race(&contest, library, constant)?;
                library.write_cached(&contest.key, &winner.to_bytes());
                chosen.insert(contest.key, winner);
            }
        }
        lock(&self.planned).extend(convolutions.iter().map(|conv| conv.layer_key()));
        convolutions.iter().zip(&keys).map(|(conv, key)| conv.launch(chosen[key], card)).collect()
    }

    /// The variant, unless it takes timing to know.
    fn settle(&self, conv: &Convolution, key: &str, variants: &[(Variant, f64)], library: &Library) -> Option<Variant> {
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
            let bearable = variants.iter().take_while(|(_, micros)| *micros < RESHAPE_MICROS.max(1.25 * variants[0].1));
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
struct Track {
    gpu: &'static Gpu,
    stream: Stream,
    memory: DeviceMemory,
    scratch_bytes: usize,
}

impl Track {
    const COUNTER_BYTES: usize = 4 * COUNTERS;

    fn new(gpu: &'static Gpu, contests: &[Contest]) -> Result<Self> {
        let launches = contests.iter().flat_map(|contest| &contest.entrants);
        let scratch_bytes = launches.map(|(_, launch)| launch.scratch_bytes).max().unwrap_or(0).next_multiple_of(256);
        let bytes = Self::COUNTER_BYTES + scratch_bytes + contests.iter().map(|c| c.arena_bytes).max().unwrap_or(0);
        let track = Self { gpu, stream: Stream::new(gpu)?, memory: DeviceMemory::new(gpu, bytes)?, scratch_bytes };
        // SAFETY: both ranges are within the memory, which waits for the GPU before it is freed.
        unsafe {
            // This byte makes small, ordinary numbers of every float type.
            track.stream.fill(track.memory.address(), 0x2b, bytes)?;
            track.stream.fill(track.memory.address(), 0, Self::COUNTER_BYTES)?;
        }
        Ok(track)
    }

    /// Times each entrant as it will run: in a graph, after a launch like itself.
    fn race(&self, contest: &Contest, library: &Library, constant: &dyn Fn(usize) -> u64) -> Result<Variant> {
        let base = |space| match space {
            Space::Constant(index) => constant(index),
            Space::Counters => self.memory.address(),
            Space::Scratch => self.memory.address() + Self::COUNTER_BYTES as u64,
            _ => self.memory.address() + (Self::COUNTER_BYTES + self.scratch_bytes) as u64,
        };
        let mut lanes = Vec::new();
        for (variant, launch) in &contest.entrants {
            let function = library.get(&launch.kernel)?;
            let calls = (0..contest.repeats).map(|_| launch.bind(self.gpu, function, Order::After, &base));
            lanes.push((
                *variant,
                Replay::new(self.gpu, calls)?,
                [Event::new(self.gpu)?, Event::new(self.gpu)?],
                f64::MAX,
            ));
        }
        for _ in 0..ROUNDS {
            for (_, replay, [start, end], _) in &mut lanes {
                self.stream.record(start)?;
                // SAFETY: `isolated` put the operands within the memory, and the caller holds the constants.
                unsafe { replay.launch(&self.stream) }?;
                self.stream.record(end)?;
            }
            self.stream.finish()?;
            for (_, _, [start, end], best) in &mut lanes {
                *best = best.min(end.micros_since(start)?);
            }
        }
        Ok(lanes.iter().min_by(|a, b| a.3.total_cmp(&b.3)).map_or(contest.entrants[0].0, |lane| lane.0))
    }
}

//! Compiles a stage for each set of shapes and each answer that runs bring, and keeps the recent ones.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use smallvec::SmallVec;

use super::lengths::Growth;
use super::network::{Network, Origin, Shape};
use super::padding::Padding;
use super::{Port, process};
use crate::backend::{self, Plan};
use crate::graph::{Graph, Node};
use crate::import::{LengthRange, Lowerer, RangedStage, Sequel, Signature, Stage};
use crate::lock::lock;
use crate::optimize::{KeptConstants, optimize};
use crate::{Error, ErrorCode, Result, sorting};

/// What a model's plans may take together, weights aside, before those that ran longest ago are dropped.
const MOST_BYTES: usize = 32 << 20;
const MOST_STAGES: usize = 1024;
/// These many stay whatever their size, so that a run's stages do not push each other out.
const FEWEST_STAGES: usize = 16;
/// An estimate of a step's kernel, places and names.
const BYTES_PER_STEP: usize = 1024;

/// The working memory of a plan for a range of lengths, beyond which it is not used for runs that are mostly padding.
const MOST_PADDED_BYTES: usize = 64 << 20;

/// Names a stage: the inputs' shapes for a first one, the sequel and its answer, or a range of shapes.
pub(super) type Key = SmallVec<[u8; 256]>;

/// The first byte of a key for a range of cache lengths.
const RANGED: u8 = 2;

pub(super) struct CompiledStage {
    /// Absent if the stage has no result.
    pub plan: Option<Arc<dyn Plan>>,
    /// The message for each check.
    pub checks: Vec<String>,
    pub inputs: Vec<Port>,
    /// The model's, or those for the sequel; and then, under a monitor, `layer_count` layers.
    pub outputs: Vec<Port>,
    pub layer_count: usize,
    pub sequel: Option<Sequel>,
    /// The model's last output, if it is also computed last.
    pub final_output: Option<usize>,
    /// If it serves a range of cache lengths. Its ports then have their padding.
    pub padding: Option<Padding>,
    /// What dropping it frees, about.
    bytes: usize,
    _folded: KeptConstants,
}

impl CompiledStage {
    fn new(origin: &Origin, stage: Stage) -> Result<Self> {
        Self::padded(origin, stage, &|_| Ok(None))
    }

    fn for_range(origin: &Origin, ranged: RangedStage, range: &LengthRange) -> Result<Self> {
        let RangedStage { stage, outputs, has_guessed_a_branch } = ranged;
        Self::padded(origin, stage, &|graph| {
            Padding::new(graph, range, outputs.clone(), has_guessed_a_branch).map(Some)
        })
    }

    fn padded(origin: &Origin, stage: Stage, padding: &dyn Fn(&Graph) -> Result<Option<Padding>>) -> Result<Self> {
        let Stage { mut graph, layer_count, sequel } = stage;
        let mut folded = origin.fold_cache.fold(&mut graph, backend::evaluate_constant)?;
        let mut graph = optimize(graph, backend::evaluate_constant)?;
        origin.fold_cache.share_rows(&mut graph, &mut folded);
        let own_constants = graph.nodes.iter().filter_map(Node::constant).filter(|tensor| !tensor.is_shared());
        let bytes = own_constants.map(|tensor| tensor.unaligned_bytes().len()).sum::<usize>()
            + BYTES_PER_STEP * graph.nodes.iter().filter(|node| node.is_computed()).count();
        let computed_last = (0..graph.outputs.len()).max_by_key(|&index| graph.outputs[index].node);
        Ok(Self {
            padding: padding(&graph)?,
            plan: graph.results().next().map(|_| origin.backend.compile(&graph)).transpose()?,
            checks: graph.checks.iter().map(|check| check.message.clone()).collect(),
            inputs: graph.inputs.iter().map(|input| input.port.clone()).collect(),
            outputs: graph.outputs.iter().map(|output| output.port.clone()).collect(),
            final_output: computed_last.filter(|index| index + 1 == graph.outputs.len() && sequel.is_none()),
            layer_count,
            sequel,
            bytes: bytes + folded.new_bytes,
            _folded: folded,
        })
    }

    pub fn arena_bytes(&self) -> usize {
        self.plan.as_ref().map_or(0, |plan| plan.arena_bytes())
    }

    /// The shape of an output of the model, if this stage settles it.
    pub fn output_shape(&self, index: usize) -> Option<&[usize]> {
        match &self.sequel {
            Some(sequel) => sequel.output_shapes[index].as_deref(),
            None => Some(&self.outputs[index].shape),
        }
    }
}

/// The plan for a range of cache lengths, and where in it a run lies.
pub(super) struct RangedRun {
    pub stage: Arc<CompiledStage>,
    /// How much shorter than the longest length the run's is.
    pub slack: usize,
}

impl RangedRun {
    pub fn padding(&self) -> &Padding {
        self.stage.padding.as_ref().expect("it was compiled for a range")
    }
}

/// Filled by the first thread that needs it, while others that do wait.
type Slot = Arc<OnceLock<Result<Arc<CompiledStage>>>>;

struct Entry {
    slot: Slot,
    last_use: u64,
    bytes: usize,
}

#[derive(Default)]
struct Cache {
    entries: HashMap<Box<[u8]>, Entry>,
    clock: u64,
    bytes: usize,
}

impl Cache {
    fn slot(&mut self, key: &[u8]) -> Slot {
        self.clock += 1;
        if let Some(entry) = self.entries.get_mut(key) {
            entry.last_use = self.clock;
            return entry.slot.clone();
        }
        let slot = Slot::default();
        self.entries.insert(key.into(), Entry { slot: slot.clone(), last_use: self.clock, bytes: 0 });
        slot
    }

    /// Counts a stage that has been compiled. Gives the entries that make way, to be dropped without the lock.
    fn account_for(&mut self, key: &[u8], bytes: usize) -> Vec<Entry> {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.bytes += bytes + key.len();
            self.bytes += bytes + key.len();
        }
        if self.bytes <= MOST_BYTES && self.entries.len() <= MOST_STAGES {
            return Vec::new();
        }
        // A quarter goes at once, so that sorting is rare.
        let ages = self.entries.values().map(|entry| (entry.last_use, entry.bytes)).collect();
        let ages = sorting::sorted(ages, |a: &(u64, usize), b| a.cmp(b));
        let mut count = ages.len();
        let mut newest_dropped = 0;
        for (last_use, bytes) in ages {
            if count <= FEWEST_STAGES || self.bytes <= MOST_BYTES / 4 * 3 && count <= MOST_STAGES / 4 * 3 {
                break;
            }
            count -= 1;
            self.bytes -= bytes;
            newest_dropped = last_use;
        }
        self.entries.extract_if(|_, entry| entry.last_use <= newest_dropped).map(|(_, entry)| entry).collect()
    }
}

/// The plans of one program, shared by a handle and its clones.
pub(super) struct Planner {
    origin: Origin,
    lowerer: Arc<dyn Lowerer>,
    /// For the shapes at creation. It is never dropped, and so keeps its packed weights for the others.
    at_creation: Option<(Key, Arc<CompiledStage>)>,
    cache: Mutex<Cache>,
}

pub(super) fn write_first_key<'a>(key: &mut Key, shapes: impl Iterator<Item = &'a [usize]>) {
    key.clear();
    key.push(0);
    for shape in shapes {
        key.push(shape.len() as u8);
        key.extend_from_slice(bytemuck::cast_slice(shape));
    }
}

impl Planner {
    /// The caller delays forks.
    pub fn new(
        origin: Origin,
        lowerer: Arc<dyn Lowerer>,
        signature: &Signature,
        first_stage: Option<Stage>,
    ) -> Result<Self> {
        let mut key = Key::new();
        write_first_key(&mut key, signature.inputs.iter().map(|input| &*input.port.shape));
        let compiled = first_stage.map(|stage| CompiledStage::new(&origin, stage)).transpose()?;
        let at_creation = compiled.map(|stage| (key, Arc::new(stage)));
        Ok(Self { origin, lowerer, at_creation, cache: Mutex::default() })
    }

    pub fn at_creation(&self) -> Option<&Arc<CompiledStage>> {
        self.at_creation.as_ref().map(|(_, stage)| stage)
    }

    /// `key` is scratch space.
    pub fn first_stage(&self, shapes: &[Shape], key: &mut Key) -> Result<Arc<CompiledStage>> {
        write_first_key(key, shapes.iter().map(Shape::as_slice));
        match &self.at_creation {
            Some((own, stage)) if own == key => Ok(stage.clone()),
            _ => self.stage(key, &|| CompiledStage::new(&self.origin, self.lower(shapes)?)),
        }
    }

    /// The first stage as the importer gives it. The caller delays forks.
    pub fn lower(&self, shapes: &[Shape]) -> Result<Stage> {
        self.lowerer.clone().first_stage(&shapes.iter().map(Shape::as_slice).collect::<Vec<_>>())
    }

    /// The plan that these shapes share with those of other cache lengths, if there can be one. `key` is scratch space.
    pub fn ranged_run(&self, network: &Network, shapes: &[Shape], key: &mut Key) -> Option<RangedRun> {
        let growth = Growth::guess(&network.signature.inputs, self.lowerer.cache_axes(), shapes)?;
        if !self.origin.backend.grows_caches() || network.was_created_for(shapes) {
            return None;
        }
        let mut interval = growth.widest_interval();
        loop {
            key.clear();
            key.push(RANGED);
            growth.write_key(interval, key);
            let compile = || {
                let range = growth.range(interval);
                CompiledStage::for_range(&self.origin, self.lowerer.clone().ranged_stage(&range)?, &range)
            };
            match self.stage(key, &compile) {
                Ok(stage) if interval.longest > 2 * growth.length && stage.arena_bytes() > MOST_PADDED_BYTES => {
                    interval = growth.narrower(interval)?;
                }
                Ok(stage) => return Some(RangedRun { stage, slack: interval.longest - growth.length }),
                Err(error) if error.code() == ErrorCode::InvalidModel => interval = growth.narrower(interval)?,
                Err(_) => return None,
            }
        }
    }

    /// The axis along which an input may be a cache.
    pub fn cache_axis(&self, input: usize) -> Option<usize> {
        *self.lowerer.cache_axes().get(input)?
    }

    /// The stage that a run on these shapes starts with.
    pub fn leading_stage(&self, network: &Network, shapes: &[Shape]) -> Result<Arc<CompiledStage>> {
        let key = &mut Key::new();
        self.ranged_run(network, shapes, key).map_or_else(|| self.first_stage(shapes, key), |ranged| Ok(ranged.stage))
    }

    /// The shape of an output, if those of the inputs settle it.
    pub fn output_shape(&self, network: &Network, shapes: &[Shape], index: usize) -> Result<Option<Shape>> {
        let key = &mut Key::new();
        let Some(ranged) = self.ranged_run(network, shapes, key) else {
            return Ok(self.first_stage(shapes, key)?.output_shape(index).map(Shape::from));
        };
        let padding = ranged.padding();
        Ok((!padding.has_guessed_a_branch)
            .then(|| padding.output_shape(index, &ranged.stage.outputs[index], ranged.slack)))
    }

    /// `key` is scratch space.
    pub fn next_stage(&self, sequel: &Sequel, answer: &[u8], key: &mut Key) -> Result<Arc<CompiledStage>> {
        key.clear();
        key.push(1);
        key.extend_from_slice(&sequel.id.to_ne_bytes());
        key.extend_from_slice(answer);
        // The model was sound up to here, so it is the run's data that does not fit.
        self.stage(key, &|| CompiledStage::new(&self.origin, sequel.rest.next_stage(answer)?)).map_err(|error| {
            match error.code() {
                ErrorCode::InvalidModel => Error::new(ErrorCode::RunFailed, error.message()),
                _ => error,
            }
        })
    }

    fn stage(&self, key: &[u8], compile: &dyn Fn() -> Result<CompiledStage>) -> Result<Arc<CompiledStage>> {
        let _no_fork = process::delay_forks();
        let slot = lock(&self.cache).slot(key);
        let mut is_new = false;
        let stage = slot.get_or_init(|| {
            is_new = true;
            compile().map(Arc::new)
        });
        let dropped = match stage {
            Ok(stage) if is_new => lock(&self.cache).account_for(key, stage.bytes),
            // Every later token would try the range again.
            Err(_) if is_new && key[0] == RANGED => lock(&self.cache).account_for(key, 0),
            // Memory that is lacking now may be there for the next run.
            Err(_) if is_new => lock(&self.cache).entries.remove(key).into_iter().collect(),
            _ => Vec::new(),
        };
        drop(dropped);
        stage.clone()
    }
}

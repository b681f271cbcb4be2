//! Reads a convolution's weights a panel at a time, and shares what is packed from them.

use std::sync::{Arc, Mutex};

use super::{Algorithm, Compiler, ConvDims, Problem};
use crate::Result;
use crate::backend::WeightCache;
use crate::backend::cpu::gemm::{PANEL, PackedMatrices, PackedShape, Packer};
use crate::backend::cpu::map::SharedMaps;
use crate::backend::cpu::recurrent;
use crate::backend::cpu::simd::Simd;
use crate::backend::disk_cache::DiskCache;
use crate::graph::{Bytes, Layout, Tensor};
use crate::lock::lock;

/// Everything that packed weights depend on.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    weights: u128,
    layout: Layout,
    scale: Option<u128>,
    groups: usize,
    strides: [usize; 2],
    algorithm: Algorithm,
    shape: PackedShape,
}

/// The packed weights of all plans of one back end.
#[derive(Default)]
pub struct PackedWeights {
    filters: WeightCache<Key, PackedMatrices>,
    /// The algorithms that some plan has chosen for weights with this fingerprint.
    pub(super) in_use: WeightCache<(u128, Algorithm), ()>,
    pub recurrent: recurrent::Cache,
    pub maps: SharedMaps,
}

impl PackedWeights {
    pub fn new(disk: Option<&Arc<DiskCache>>, simd: Simd) -> Self {
        let filters = WeightCache::with_disk(disk, &format!("filters {simd:?}"));
        Self { filters, ..Self::default() }
    }
}

pub struct Filters<'a> {
    pub dims: ConvDims,
    pub compiler: &'a Compiler<'a>,
    problem: &'a Problem<'a>,
    algorithm: Algorithm,
}

/// Taps and channels that are turned from filters into rows at a time, in the first-level cache.
const TRANSPOSED_ROWS: usize = 256;

/// The scaled weights of sixteen filters of one group, for some of its channels.
pub struct FilterPanel<'a> {
    pub group: usize,
    pub index: usize,
    first_channel: usize,
    taps: usize,
    rows: &'a [[f32; PANEL]],
}

impl FilterPanel<'_> {
    /// Each channel, with a row for each of its taps.
    #[inline(always)]
    pub fn channels(&self) -> impl Iterator<Item = (usize, &[[f32; PANEL]])> {
        (self.first_channel..).zip(self.rows.chunks_exact(self.taps))
    }
}

impl<'a> Filters<'a> {
    pub fn new(problem: &'a Problem<'a>, dims: ConvDims, algorithm: Algorithm, compiler: &'a Compiler<'a>) -> Self {
        Self { dims, compiler, problem, algorithm }
    }

    /// The matrices that `fill` makes of each panel of each group, unless some plan has them already.
    pub fn pack(
        &self,
        shape: PackedShape,
        fill: &(dyn Fn(&FilterPanel<'_>, &Packer) + Sync),
    ) -> Result<Arc<PackedMatrices>> {
        let problem = self.problem;
        let Compiler { costs, packed, team, .. } = self.compiler;
        let key = Key {
            weights: problem.weights.fingerprint(),
            layout: problem.weight_layout.clone(),
            scale: problem.conv.epilogue.scale.as_ref().map(Tensor::fingerprint),
            groups: problem.conv.groups,
            strides: problem.geometry.window.map(|window| window.stride),
            algorithm: self.algorithm,
            shape,
        };
        let restore = |bytes| {
            problem.weights.set_aside();
            PackedMatrices::restore(shape, bytes)
        };
        packed.filters.get_or_load(key, shape.bytes(), restore, || {
            let taps = problem.geometry.taps();
            let channels = if self.algorithm == Algorithm::Depthwise { 1 } else { self.dims.channels() };
            let together = (TRANSPOSED_ROWS / taps).clamp(1, channels);
            let tasks = self.dims.groups * shape.panels();
            let buffers = (0..costs.target.threads.min(tasks)).map(|_| Bytes::zeroed(together * taps * 4 * PANEL));
            let buffers = Mutex::new(buffers.collect::<Result<Vec<_>>>()?);
            let packed = PackedMatrices::pack(shape, costs.target.simd, team, |packer| {
                team.share(tasks, &|_, tasks| {
                    let Some(mut buffer) = lock(&buffers).pop() else { return };
                    for (group, index) in tasks.map(|task| (task / shape.panels(), task % shape.panels())) {
                        for first_channel in (0..channels).step_by(together) {
                            let rows = &mut buffer.elements_mut()[..together.min(channels - first_channel) * taps];
                            self.transpose(group, index, first_channel, rows);
                            fill(&FilterPanel { group, index, first_channel, taps, rows }, packer);
                        }
                    }
                });
            });
            problem.weights.set_aside();
            packed
        })
    }

    /// A matrix for each group, whose rows are the taps of each channel in turn.
    pub fn pack_in_order(&self, shape: PackedShape) -> Result<Arc<PackedMatrices>> {
        self.pack(shape, &|panel, packer| {
            for (row, &weights) in (panel.first_channel * panel.taps..).zip(panel.rows) {
                // SAFETY: this call alone has the panel.
                unsafe { packer.put(panel.group, panel.index, row, weights) };
            }
        })
    }

    /// Fills `rows` with the scaled weights of one panel's filters, from `first_channel` on.
    fn transpose(&self, group: usize, index: usize, first_channel: usize, rows: &mut [[f32; PANEL]]) {
        let Problem { conv, weights, weight_layout: layout, geometry, .. } = self.problem;
        let weights = weights.unaligned_floats();
        let scales = conv.epilogue.scale.as_ref().map(Tensor::elements::<f32>);
        let filters = self.dims.filters();
        let own_channels = layout.shape[3];
        let taps = geometry.taps();
        let merged = self.algorithm != Algorithm::Depthwise && self.dims.groups != conv.groups;
        let lanes = PANEL.min(filters - index * PANEL);
        let end_channel = first_channel + rows.len() / taps;
        if merged || lanes < PANEL {
            rows.fill([0.0; PANEL]);
        }
        for (lane, filter) in (group * filters + index * PANEL..).enumerate().take(lanes) {
            // In a merged group each filter has weights for its own channels only.
            let own = if merged { filter % filters / (geometry.filters / conv.groups) * own_channels } else { 0 };
            let channels = first_channel.max(own)..end_channel.min(own + own_channels);
            let scale = scales.map_or(1.0, |scales| scales[filter]);
            for tap in (0..taps).filter(|_| !channels.is_empty()) {
                let start =
                    layout.position(&[filter, tap / layout.shape[2], tap % layout.shape[2], channels.start - own]);
                let mut from = start;
                let mut to = (channels.start - first_channel) * taps + tap;
                for _ in channels.clone() {
                    rows[to][lane] = f32::from_ne_bytes(weights[from]) * scale;
                    from = from.wrapping_add_signed(layout.strides[3]);
                    to += taps;
                }
            }
        }
    }
}

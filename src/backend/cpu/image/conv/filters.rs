//! Reads a convolution's weights a panel at a time, and shares what is packed from them.

use std::sync::Arc;

use super::{Algorithm, Problem, Sizes, Workshop};
use crate::Result;
use crate::backend::WeightCache;
use crate::backend::cpu::gemm::{Matrices, PANEL, Packer, Shape};
use crate::graph::{Layout, Tensor};

/// Everything that packed weights depend on.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    weights: u128,
    layout: Layout,
    scale: Option<u128>,
    groups: usize,
    strides: [usize; 2],
    algorithm: Algorithm,
    shape: Shape,
}

/// The packed weights of all plans of one back end.
#[derive(Default)]
pub struct PackedWeights(WeightCache<Key, Matrices>);

pub struct Filters<'a> {
    pub sizes: Sizes,
    pub workshop: &'a Workshop<'a>,
    problem: &'a Problem<'a>,
    algorithm: Algorithm,
}

/// Sixteen filters of one group.
pub struct FilterPanel<'a> {
    pub group: usize,
    pub index: usize,
    weights: &'a [f32],
    strides: [isize; 3],
    starts: [isize; PANEL],
    scales: [f32; PANEL],
    /// Each filter has weights for so many of the group's channels, from its own first one; `None` if for all.
    channels: usize,
    first_channels: Option<[usize; PANEL]>,
}

impl FilterPanel<'_> {
    /// The scaled weights of one tap and channel.
    #[inline(always)]
    pub fn row(&self, y: usize, x: usize, channel: usize) -> [f32; PANEL] {
        let tap = y as isize * self.strides[0] + x as isize * self.strides[1];
        let mut row = [0.0; PANEL];
        let weight = |lane: usize, channel: usize| {
            self.weights[(self.starts[lane] + tap + channel as isize * self.strides[2]) as usize] * self.scales[lane]
        };
        match &self.first_channels {
            None => (0..PANEL).for_each(|lane| row[lane] = weight(lane, channel)),
            Some(firsts) => {
                let own = (0..PANEL).map(|lane| (lane, channel.wrapping_sub(firsts[lane])));
                own.filter(|&(_, channel)| channel < self.channels).for_each(|(lane, at)| row[lane] = weight(lane, at));
            }
        }
        row
    }
}

impl<'a> Filters<'a> {
    pub fn new(problem: &'a Problem<'a>, sizes: Sizes, algorithm: Algorithm, workshop: &'a Workshop<'a>) -> Self {
        Self { sizes, workshop, problem, algorithm }
    }

    /// The matrices that `fill` makes of each panel of each group, unless some plan has them already.
    pub fn pack(&self, shape: Shape, fill: &(dyn Fn(&FilterPanel<'_>, &Packer) + Sync)) -> Result<Arc<Matrices>> {
        let (problem, Workshop { machine, packed, team }) = (self.problem, self.workshop);
        let key = Key {
            weights: problem.weights.fingerprint(),
            layout: problem.weight_layout.clone(),
            scale: problem.conv.epilogue.scale.as_ref().map(Tensor::fingerprint),
            groups: problem.conv.groups,
            strides: problem.geometry.window.map(|window| window.stride),
            algorithm: self.algorithm,
            shape,
        };
        packed.0.get_or_pack(key, || {
            Matrices::pack(shape, machine.target.simd, team, |packer| {
                team.share(self.sizes.groups * shape.panels(), &|_, tasks| {
                    tasks.for_each(|task| fill(&self.panel(task / shape.panels(), task % shape.panels()), packer));
                });
            })
        })
    }

    fn panel(&self, group: usize, index: usize) -> FilterPanel<'a> {
        let Problem { conv, weights, weight_layout: layout, geometry, .. } = self.problem;
        let (filters, channels) = (self.sizes.filters(), layout.shape[3]);
        let scales = conv.epilogue.scale.as_ref().map(Tensor::elements::<f32>);
        // Lanes past the last filter read it again, and multiply by zero.
        let filter = |lane: usize| group * filters + (index * PANEL + lane).min(filters - 1);
        let scale = |lane| if index * PANEL + lane < filters { scales.map_or(1.0, |s| s[filter(lane)]) } else { 0.0 };
        let first_channel = |lane| filter(lane) % filters / (geometry.filters / conv.groups) * channels;
        let merged = self.algorithm != Algorithm::Depthwise && self.sizes.groups != conv.groups;
        FilterPanel {
            group,
            index,
            weights: weights.elements(),
            strides: [layout.strides[1], layout.strides[2], layout.strides[3]],
            starts: std::array::from_fn(|lane| layout.offset + filter(lane) as isize * layout.strides[0]),
            scales: std::array::from_fn(scale),
            channels,
            first_channels: merged.then(|| std::array::from_fn(first_channel)),
        }
    }
}

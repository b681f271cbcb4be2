//! Reads narrow weights a filter at a time, and shares what is packed from them.

use std::sync::{Arc, Mutex};

use super::constant;
use crate::Result;
use crate::backend::WeightCache;
use crate::backend::cpu::threads::Team;
use crate::backend::narrow_weights::NarrowWeights;
use crate::graph::{Bytes, Graph, Layout, Node, Op, Tensor, element_count};
use crate::lock::lock;
use crate::weak_table::wide_hash;

/// A convolution's weights `[filters, kernel h, kernel w, channels]`.
pub enum Weights<'a> {
    Codes(Box<NarrowWeights>),
    /// Of a product. To be rounded to 8 bits, with a scale for each filter.
    Floats {
        tensor: &'a Tensor,
        layout: &'a Layout,
    },
}

/// One filter. Its codes and zero points are unsigned: signed ones have been moved up by half of their range.
pub struct Filter {
    /// Tap after tap.
    pub codes: Vec<u8>,
    /// For each block.
    pub zero_points: Vec<u8>,
    pub scales: Vec<f32>,
}

impl<'a> Weights<'a> {
    pub fn of(graph: &'a Graph, node: &'a Node) -> Result<Self> {
        let Op::QuantizedConv(op) = &node.op else {
            return Ok(Self::Floats { tensor: constant(graph, node, 1)?, layout: &node.inputs[1].layout });
        };
        Ok(Self::Codes(Box::new(NarrowWeights::of(graph, node, op)?)))
    }

    pub fn codes(&self) -> Option<&NarrowWeights> {
        if let Self::Codes(codes) = self { Some(codes) } else { None }
    }

    fn shape(&self) -> &[usize] {
        match self {
            Self::Codes(codes) => codes.shape(),
            Self::Floats { layout, .. } => &layout.shape,
        }
    }

    /// The weights of one filter.
    pub fn depth(&self) -> usize {
        self.shape()[1..].iter().product()
    }

    pub fn bits(&self) -> usize {
        self.codes().map_or(8, NarrowWeights::bits)
    }

    /// The channels that share a scale.
    pub fn block(&self) -> usize {
        self.codes().map_or(self.shape()[3], |codes| codes.block)
    }

    pub fn blocks(&self) -> usize {
        self.codes().map_or(1, NarrowWeights::blocks)
    }

    /// The unsigned code in the middle of the range.
    pub fn middle(&self) -> u8 {
        1 << (self.bits() - 1)
    }

    pub fn has_one_zero_point(&self) -> bool {
        self.codes().is_none_or(NarrowWeights::has_one_zero_point)
    }

    pub fn is_symmetric(&self) -> bool {
        self.codes().is_none_or(NarrowWeights::is_symmetric)
    }

    pub fn zero_point(&self, filter: usize, block: usize) -> u8 {
        self.codes().map_or(self.middle(), |codes| codes.zero_point(filter, block))
    }

    pub fn read(&self, index: usize, filter: &mut Filter) {
        match self {
            Self::Codes(codes) => {
                for block in 0..codes.blocks() {
                    filter.zero_points[block] = codes.zero_point(index, block);
                    filter.scales[block] = codes.scale(index, block);
                }
                codes.read(index, &mut filter.codes);
            }
            Self::Floats { tensor, layout } => {
                let floats = tensor.unaligned_floats();
                let start = layout.position(&[index, 0, 0, 0]);
                let position = |channel: usize| start.wrapping_add_signed(channel as isize * layout.strides[3]);
                filter.zero_points[0] = self.middle();
                filter.scales[0] = round_floats(|at| f32::from_ne_bytes(floats[position(at)]), &mut filter.codes);
            }
        }
    }

    /// Equal for weights that are.
    fn fingerprint(&self) -> u128 {
        match self {
            Self::Codes(codes) => wide_hash(codes),
            Self::Floats { tensor, layout } => wide_hash(&(tensor.fingerprint(), layout)),
        }
    }

    fn set_aside(&self) {
        match self {
            Self::Codes(codes) => codes.tensors().into_iter().for_each(Tensor::set_aside),
            Self::Floats { tensor, .. } => tensor.set_aside(),
        }
    }
}

/// Fills `row` with codes around 128, and gives their scale: NaN if a weight is not finite.
fn round_floats(weight: impl Fn(usize) -> f32, row: &mut [u8]) -> f32 {
    // The bits of magnitudes are in their order, with NaN last.
    let greatest = f32::from_bits((0..row.len()).map(|channel| weight(channel).abs().to_bits()).fold(0, u32::max));
    let scale = greatest.max(1e-30) / 127.0;
    let factor = scale.recip();
    for (channel, code) in row.iter_mut().enumerate() {
        *code = (weight(channel) * factor + 128.5) as u8;
    }
    if greatest.is_finite() { scale } else { f32::NAN }
}

/// The order that a kernel wants its weights in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Arrangement {
    Strips {
        groups: usize,
        padded_depth: usize,
        run: usize,
    },
    Depthwise,
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    Columns,
    Halves,
    #[cfg(target_arch = "x86_64")]
    Winograd,
    Blocks {
        rounds: bool,
    },
}

/// Everything that packed weights depend on.
#[derive(PartialEq, Eq, Hash)]
pub struct WeightKey {
    fingerprint: u128,
    arrangement: Arrangement,
}

pub struct Packer<'a> {
    pub weights: &'a Weights<'a>,
    pub cache: &'a WeightCache<WeightKey, Bytes>,
    pub team: &'a Team,
}

impl Packer<'_> {
    /// `count` panels of `panel_bytes`, each zeroed and then given to `fill` with its index, unless some plan has them.
    pub fn pack(
        &self,
        arrangement: Arrangement,
        count: usize,
        panel_bytes: usize,
        fill: &(dyn Fn(usize, &mut [u8], &mut Filter) + Sync),
    ) -> Result<Arc<Bytes>> {
        let weights = self.weights;
        let key = WeightKey { fingerprint: weights.fingerprint(), arrangement };
        let len = element_count(&[count, panel_bytes])?;
        let done_with_source = |bytes| {
            weights.set_aside();
            bytes
        };
        self.cache.get_or_load(key, len, done_with_source, || {
            let mut bytes = Bytes::for_filling(len)?;
            let panels = Mutex::new(bytes.chunks_exact_mut(panel_bytes).enumerate());
            self.team.share(count, &|_, tasks| {
                let blocks = weights.blocks();
                let mut filter =
                    Filter { codes: vec![0; weights.depth()], zero_points: vec![0; blocks], scales: vec![0.0; blocks] };
                for _ in tasks {
                    let Some((index, panel)) = lock(&panels).next() else { return };
                    fill(index, panel, &mut filter);
                }
            });
            Ok(done_with_source(bytes))
        })
    }
}

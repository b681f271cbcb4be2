//! Reads narrow weights a filter at a time, and shares what is packed from them.

use std::sync::{Arc, Mutex};

use super::constant;
use crate::Result;
use crate::backend::WeightCache;
use crate::backend::cpu::threads::Team;
use crate::graph::quantized::{Codes, Packing, QuantizedConv};
use crate::graph::{Bytes, Graph, Layout, Node, Op, Tensor, element_count};
use crate::lock::lock;

/// A convolution's weights `[filters, kernel h, kernel w, channels]`.
pub enum Weights<'a> {
    Codes {
        op: &'a QuantizedConv,
        codes: &'a Tensor,
        zero_points: &'a Tensor,
        scales: &'a Tensor,
        scale_layout: &'a Layout,
    },
    /// To be rounded to 8 bits, with a scale for each filter.
    Floats { tensor: &'a Tensor, layout: &'a Layout },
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
        Ok(Self::Codes {
            op,
            codes: constant(graph, node, QuantizedConv::CODES)?,
            zero_points: constant(graph, node, QuantizedConv::ZERO_POINTS)?,
            scales: constant(graph, node, QuantizedConv::SCALES)?,
            scale_layout: &node.inputs[QuantizedConv::SCALES].layout,
        })
    }

    fn layout(&self) -> &Layout {
        match self {
            Self::Codes { op, .. } => &op.codes.layout,
            Self::Floats { layout, .. } => layout,
        }
    }

    /// The weights of one filter.
    pub fn depth(&self) -> usize {
        self.layout().shape[1..].iter().product()
    }

    pub fn bits(&self) -> usize {
        if let Self::Codes { op, .. } = self { op.codes.packing.bits } else { 8 }
    }

    /// The channels that share a scale.
    pub fn block(&self) -> usize {
        if let Self::Codes { op, .. } = self { op.block } else { self.layout().shape[3] }
    }

    pub fn blocks(&self) -> usize {
        self.layout().shape[3].div_ceil(self.block())
    }

    /// The unsigned code in the middle of the range.
    pub fn middle(&self) -> u8 {
        1 << (self.bits() - 1)
    }

    /// Whether the zero points are stored as a single one.
    pub fn has_one_zero_point(&self) -> bool {
        if let Self::Codes { op, .. } = self { op.zero_points.layout.distinct_len() == 1 } else { true }
    }

    /// Whether the first block of each filter has its zero point in the middle.
    pub fn is_symmetric(&self) -> bool {
        (0..self.layout().shape[0]).all(|filter| self.zero_point(filter, 0) == self.middle())
    }

    pub fn zero_point(&self, filter: usize, block: usize) -> u8 {
        let Self::Codes { op, zero_points, .. } = self else { return self.middle() };
        let Codes { packing, layout } = &op.zero_points;
        let zero_point = packing.read(zero_points.bytes(), layout.position(&[filter, block]));
        (zero_point - op.codes.packing.range().0) as u8
    }

    /// The stored scale of a block; floats have none.
    pub fn scale(&self, filter: usize, block: usize) -> f32 {
        let Self::Codes { scales, scale_layout, .. } = self else { return 1.0 };
        scales.get(scale_layout.position(&[filter, block])).as_f64() as f32
    }

    /// The stored scale of each filter's first block.
    pub fn first_scales(&self, filters: usize) -> Option<Vec<f32>> {
        let Self::Codes { scales, scale_layout, .. } = self else { return None };
        Some(scales.floats(scale_layout.offset as usize, scale_layout.strides[0], filters))
    }

    pub fn read(&self, index: usize, filter: &mut Filter) {
        for block in 0..self.blocks() {
            filter.zero_points[block] = self.zero_point(index, block);
            filter.scales[block] = self.scale(index, block);
        }
        let layout = self.layout();
        let step = layout.strides[3];
        let position = |start: usize, channel: usize| start.wrapping_add_signed(channel as isize * step);
        for (tap, row) in filter.codes.chunks_exact_mut(layout.shape[3]).enumerate() {
            let start = layout.position(&[index, tap / layout.shape[2], tap % layout.shape[2], 0]);
            match self {
                Self::Codes { op, codes, .. } => read_codes(op.codes.packing, codes.bytes(), start, step, row),
                Self::Floats { tensor, .. } => {
                    let floats = tensor.unaligned_floats();
                    let weight = |channel| f32::from_ne_bytes(floats[position(start, channel)]);
                    filter.scales[0] = round_floats(weight, row);
                }
            }
        }
    }

    fn tensors(&self) -> Vec<&Tensor> {
        match *self {
            Self::Codes { codes, zero_points, scales, .. } => vec![codes, zero_points, scales],
            Self::Floats { tensor, .. } => vec![tensor],
        }
    }
}

fn read_codes(packing: Packing, bytes: &[u8], start: usize, step: isize, row: &mut [u8]) {
    let sign = u8::from(packing.signed) << (packing.bits - 1);
    if packing.bits == 8 && step == 1 {
        for (code, byte) in row.iter_mut().zip(&bytes[start..]) {
            *code = byte ^ sign;
        }
    } else if packing.bits == 4 && step == 1 && start.is_multiple_of(2) && row.len().is_multiple_of(2) {
        for (pair, byte) in row.as_chunks_mut().0.iter_mut().zip(&bytes[start / 2..]) {
            *pair = [byte & 15 ^ sign, byte >> 4 ^ sign];
        }
    } else {
        for (channel, code) in row.iter_mut().enumerate() {
            *code = packing.read_unsigned(bytes, start.wrapping_add_signed(channel as isize * step));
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
    Halves,
    Census {
        groups: usize,
    },
    #[cfg(target_arch = "x86_64")]
    Winograd,
    Blocks {
        rounds: bool,
    },
}

/// Everything that packed weights depend on.
#[derive(PartialEq, Eq, Hash)]
pub struct WeightKey {
    fingerprints: Vec<u128>,
    layout: Layout,
    encoding: Option<(Packing, Codes, Layout, usize)>,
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
        let encoding = match *weights {
            Weights::Codes { op, scale_layout, .. } => {
                Some((op.codes.packing, op.zero_points.clone(), scale_layout.clone(), op.block))
            }
            Weights::Floats { .. } => None,
        };
        let fingerprints = weights.tensors().into_iter().map(Tensor::fingerprint).collect();
        let key = WeightKey { fingerprints, layout: weights.layout().clone(), encoding, arrangement };
        let len = element_count(&[count, panel_bytes])?;
        let done_with_source = |bytes| {
            weights.tensors().into_iter().for_each(Tensor::set_aside);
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

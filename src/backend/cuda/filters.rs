//! A convolution's weights, bias and slopes, packed as its kernel reads them.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::element::Element;
use super::operand::four;
use crate::Result;
use crate::graph::{Bytes, DType, Epilogue, Layout, Tensor};

/// A tile may reach this many filters past the last, so that much follows the weights, the bias and the slopes.
pub const OVERHANG: usize = 256;
/// The filters of a group are padded to a multiple of this, the narrowest tile.
pub const FILTER_BLOCK: usize = 32;

/// The weights of a matrix kernel: `[group][step][filter][row_bytes]`, each step's rows swizzled as in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// Of the images. Where those are codes, the weights are int8.
    pub element: Element,
    /// As in `Target`. Floats are rounded for a single pass.
    pub passes: usize,
    /// A power of two by which weights and bias are raised. The epilogue takes it out again.
    pub gain: u32,
    pub row_bytes: usize,
    /// Whether a step is one chunk of one tap's channels, ordered by tap row, chunk and tap column. Otherwise the
    /// steps cut up the whole of tap row, tap column and channel.
    pub by_taps: bool,
    /// The neighbouring filters that each thread is to end up with.
    pub vector: usize,
    /// Neighbouring groups that count as one, with zeros between them.
    pub merged: usize,
    /// After merging, as are the next two.
    pub groups: usize,
    pub channels: usize,
    pub filters: usize,
    pub taps: [usize; 2],
}

impl Packing {
    /// Elements of a row.
    pub fn chunk(&self) -> usize {
        self.row_bytes / self.element.size()
    }

    pub fn chunks(&self) -> usize {
        self.channels.div_ceil(self.chunk())
    }

    /// Terms of the sum.
    pub fn depth(&self) -> usize {
        self.taps[0] * self.taps[1] * self.channels
    }

    pub fn steps(&self) -> usize {
        if self.by_taps { self.taps[0] * self.taps[1] * self.chunks() } else { self.depth().div_ceil(self.chunk()) }
    }

    pub fn padded_filters(&self) -> usize {
        self.filters.next_multiple_of(FILTER_BLOCK)
    }

    pub fn bytes(&self) -> usize {
        (self.groups * self.steps() * self.padded_filters() + OVERHANG) * self.row_bytes
    }

    /// Where a term lies among a filter's steps.
    fn term(&self, tap: usize, channel: usize) -> usize {
        if !self.by_taps {
            return tap * self.channels + channel;
        }
        let columns = self.taps[1];
        let chunk = self.chunk();
        ((tap / columns * self.chunks() + channel / chunk) * columns + tap % columns) * chunk + channel % chunk
    }

    /// The column of the product that computes a filter. Of each eight columns a thread holds two (see `Fragment`).
    fn column(&self, filter: usize) -> usize {
        let lane = filter / self.vector % 4;
        let index = filter % self.vector;
        filter / (4 * self.vector) * (4 * self.vector) + index / 2 * 8 + lane * 2 + index % 2
    }

    fn encode(&self, values: &[f32], bytes: &mut Bytes) {
        match self.element {
            Element::HALF => bytes.elements_mut::<f16>().convert_from_f32_slice(values),
            Element::BFloat16 => bytes.elements_mut::<bf16>().convert_from_f32_slice(values),
            element if element.is_code() => {
                for (code, value) in bytes.elements_mut::<i8>().iter_mut().zip(values) {
                    *code = *value as i8;
                }
            }
            _ => {
                for (bits, value) in bytes.elements_mut::<u32>().iter_mut().zip(values) {
                    let rounds = self.passes == 1 && value.is_finite();
                    *bits = if rounds { (value.to_bits() + 0x1000) & !0x1fff } else { value.to_bits() };
                }
            }
        }
    }

    /// Writes whole filters, as those from `first` on.
    pub fn pack(&self, weights: &[f32], first: usize, scale: impl Fn(usize) -> f32, packed: &mut [u8]) -> Result<()> {
        let steps = self.steps();
        let own_channels = self.channels / self.merged;
        let own_filters = self.filters / self.merged;
        let mut floats = Bytes::zeroed(steps * self.chunk() * 4)?;
        let values = floats.elements_mut::<f32>();
        let mut encoded = Bytes::zeroed(steps * self.row_bytes)?;
        for (filter, weights) in weights.chunks_exact(self.depth() / self.merged).enumerate() {
            let group = (first + filter) / self.filters;
            let local = (first + filter) % self.filters;
            let scale = scale(filter);
            values.fill(0.0);
            for (tap, mut rest) in weights.chunks_exact(own_channels).enumerate() {
                let mut channel = local / own_filters * own_channels;
                while !rest.is_empty() {
                    let (piece, later) = rest.split_at(rest.len().min(self.chunk() - channel % self.chunk()));
                    for (to, x) in values[self.term(tap, channel)..].iter_mut().zip(piece) {
                        *to = x * scale;
                    }
                    rest = later;
                    channel += piece.len();
                }
            }
            self.encode(values, &mut encoded);
            let column = self.column(local);
            let swizzle = column * self.row_bytes / 128 % (self.row_bytes / 16);
            for (step, row) in encoded.chunks_exact(self.row_bytes).enumerate() {
                let start = ((group * steps + step) * self.padded_filters() + column) * self.row_bytes;
                for (index, chunk) in row.as_chunks::<16>().0.iter().enumerate() {
                    packed[start + (index ^ swizzle) * 16..][..16].copy_from_slice(chunk);
                }
            }
        }
        Ok(())
    }
}

/// The filters of one layer.
#[derive(Clone)]
pub struct Weights {
    pub tensor: Tensor,
    pub layout: Layout,
    pub epilogue: Epilogue,
}

impl Weights {
    /// Where the greatest weight of a layer must lie for half floats to hold the weights that matter.
    pub const HALF_RANGE: Range<f32> = 1e-4..6e4;
    /// Lifts the weights of a residual branch that LayerScale has made faint.
    pub const GAIN: u32 = 1 << 20;

    /// The greatest magnitudes of a layer's weights and of its scales.
    fn magnitudes(tensor: &Tensor, epilogue: &Epilogue) -> (f32, f32) {
        let weight = if tensor.dtype() == DType::F32 { tensor.greatest_magnitude() } else { 1.0 };
        (weight, epilogue.scale.as_ref().map_or(1.0, Tensor::greatest_magnitude))
    }

    /// Whether half floats can hold a layer's weights, with the gain if need be. Without a residual, a faint scale is
    /// more likely a sign of huge inputs.
    pub fn fit_halves(tensor: &Tensor, epilogue: &Epilogue, has_residual: bool) -> bool {
        let (weight, scale) = Self::magnitudes(tensor, epilogue);
        let fits = |magnitude: f32| Self::HALF_RANGE.contains(&magnitude);
        fits(weight * scale) || has_residual && fits(weight) && fits(weight * scale * Self::GAIN as f32)
    }

    pub fn needs_gain(&self) -> bool {
        let (weight, scale) = Self::magnitudes(&self.tensor, &self.epilogue);
        weight * scale < Self::HALF_RANGE.start
    }
}

impl Hash for Weights {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Epilogue { scale, bias, slopes, activation: _ } = &self.epilogue;
        let factors = [scale, bias, slopes].map(|tensor| tensor.as_ref().map(Tensor::fingerprint));
        (self.tensor.fingerprint(), &self.layout, factors).hash(state);
    }
}

/// On the device: the weights, then the bias, then the slopes.
#[derive(Clone, Hash)]
pub struct Filters {
    /// Of one layer, or of several whose filters follow each other.
    pub weights: Vec<Weights>,
    /// `None` for the depthwise kernels, which take floats as `[tap][channel]`.
    pub packing: Option<Packing>,
}

impl Filters {
    /// Where the bias starts, where the slopes start, and the end, in bytes.
    pub fn offsets(&self) -> [usize; 3] {
        let count: usize = self.weights.iter().map(|weights| weights.layout.shape[0]).sum();
        let plain_bytes = self.weights[0].layout.len() * 4;
        let weights = self.packing.map_or(plain_bytes, |packing| packing.bytes()).next_multiple_of(128);
        let vector = ((count + OVERHANG) * 4).next_multiple_of(128);
        [weights, weights + vector, weights + 2 * vector]
    }

    pub fn pack(&self) -> Result<Tensor> {
        Tensor::build(DType::U8, &[self.offsets()[2]], |bytes| {
            let mut first = 0;
            for weights in &self.weights {
                self.pack_layer(weights, first, bytes)?;
                weights.tensor.set_aside();
                first += weights.layout.shape[0];
            }
            Ok(())
        })
    }

    /// Writes a layer's filters, as those from `first` on.
    fn pack_layer(
        &self,
        Weights { tensor, layout, epilogue }: &Weights,
        first: usize,
        bytes: &mut Bytes,
    ) -> Result<()> {
        let weights = tensor.select(layout)?.cast(DType::F32)?;
        let weights = weights.elements::<f32>();
        let [count, rows, columns, _] = four(&layout.shape);
        let scales = epilogue.scale.as_ref().map(Tensor::elements::<f32>);
        let gain = self.packing.map_or(1.0, |packing| packing.gain as f32);
        let scale = |filter: usize| scales.map_or(1.0, |scales| scales[filter]) * gain;
        let [bias_at, slopes_at, _] = self.offsets();
        for (tensor, start) in [(&epilogue.bias, bias_at), (&epilogue.slopes, slopes_at)] {
            if let Some(tensor) = tensor {
                bytes[start + first * 4..][..count * 4].copy_from_slice(tensor.bytes());
            }
        }
        for bias in &mut bytes.elements_mut::<f32>()[bias_at / 4 + first..][..count] {
            *bias *= gain;
        }
        if let Some(packing) = &self.packing {
            return packing.pack(weights, first, scale, bytes);
        }
        let packed = bytes.elements_mut::<f32>();
        let taps = rows * columns;
        for (at, weight) in weights.iter().enumerate() {
            packed[at % taps * count + at / taps] = weight * scale(at / taps);
        }
        Ok(())
    }
}

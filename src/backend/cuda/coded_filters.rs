//! Weights that stay codes on the device, in the forms that the kernels read.

use super::filters::{OVERHANG, Packing};
use super::operand::four;
use crate::Result;
use crate::backend::narrow_weights::NarrowWeights;
use crate::graph::{DType, Tensor, Window};

/// Filters that are decoded at a time, which bounds the memory that packing takes.
const BATCH: usize = 64;

/// Steps from the zero point as int8, for the tensor cores. The images may have more channels, which get zeros.
#[derive(Clone, Hash)]
pub struct IntegerFilters {
    pub weights: NarrowWeights,
    pub packing: Packing,
}

impl IntegerFilters {
    pub fn pack(&self) -> Result<Tensor> {
        let [count, rows, columns, channels] = four(self.weights.shape());
        let padded_channels = self.packing.channels / self.packing.merged;
        let depth = rows * columns * padded_channels;
        let mut codes = vec![0; rows * columns * channels];
        let mut steps = vec![0.0; BATCH.min(count) * depth];
        Tensor::build(DType::U8, &[self.packing.bytes()], |packed| {
            for first in (0..count).step_by(BATCH) {
                let steps = &mut steps[..BATCH.min(count - first) * depth];
                for (filter, steps) in (first..).zip(steps.chunks_exact_mut(depth)) {
                    self.weights.read(filter, &mut codes);
                    let zero_point = f32::from(self.weights.zero_point(filter, 0));
                    for (steps, codes) in steps.chunks_exact_mut(padded_channels).zip(codes.chunks_exact(channels)) {
                        for (step, &code) in steps.iter_mut().zip(codes) {
                            *step = f32::from(code) - zero_point;
                        }
                    }
                }
                self.packing.pack(steps, first, |_| 1.0, packed)?;
            }
            self.weights.tensors().into_iter().for_each(Tensor::set_aside);
            Ok(())
        })
    }
}

/// The kinds of window along one axis, by how many of their taps lie before the image and how many after it.
#[derive(Clone, Copy, Hash)]
pub struct Border {
    pub most_before: usize,
    pub most_after: usize,
}

impl Border {
    pub fn of(window: Window) -> Self {
        let taps_within = |padding: usize| padding.div_ceil(window.dilation).min(window.size);
        Self { most_before: taps_within(window.pad_before), most_after: taps_within(window.pad_after) }
    }

    pub fn kinds(self) -> usize {
        (self.most_before + 1) * (self.most_after + 1)
    }

    /// The taps within the image, for each kind in turn.
    fn taps(self, size: usize) -> impl Iterator<Item = std::ops::Range<usize>> + Clone {
        (0..=self.most_before).flat_map(move |before| (0..=self.most_after).map(move |after| before..size - after))
    }
}

/// Each filter's steps summed over the taps within the image: `[kind along y][kind along x][filter]` of int32. Copies
/// pad with the code 0, so the images' zero point has to be taken from the other taps alone.
#[derive(Clone, Hash)]
pub struct WeightSums {
    pub weights: NarrowWeights,
    pub borders: [Border; 2],
}

impl WeightSums {
    /// Each kind starts on a whole vector.
    pub fn pitch(&self) -> usize {
        self.weights.shape()[0].next_multiple_of(4)
    }

    pub fn pack(&self) -> Result<Tensor> {
        let [count, rows, columns, channels] = four(self.weights.shape());
        let [y, x] = self.borders;
        let mut codes = vec![0; rows * columns * channels];
        Tensor::build(DType::I32, &[y.kinds() * x.kinds() * self.pitch() + OVERHANG], |bytes| {
            let table = bytes.elements_mut::<i32>();
            for filter in 0..count {
                self.weights.read(filter, &mut codes);
                let zero_point = i32::from(self.weights.zero_point(filter, 0));
                let total = |codes: &[u8]| codes.iter().map(|&code| i32::from(code) - zero_point).sum();
                let of_taps: Vec<i32> = codes.chunks_exact(channels).map(total).collect();
                let windows = y.taps(rows).flat_map(|ys| x.taps(columns).map(move |xs| (ys.clone(), xs)));
                for (kind, (ys, xs)) in windows.enumerate() {
                    let taps = ys.flat_map(|row| xs.clone().map(move |column| row * columns + column));
                    table[kind * self.pitch() + filter] = taps.map(|tap| of_taps[tap]).sum();
                }
            }
            Ok(())
        })
    }
}

/// The codes of a product with floats, as `CodedWeights` in `weights.cuh` reads them: codes, scales, zero points.
#[derive(Clone)]
pub struct BlockFilters {
    pub weights: NarrowWeights,
    /// Float32. Each filter's scales are multiplied by its factor.
    pub factors: Tensor,
    /// The filters with their padding.
    pub columns: usize,
}

impl BlockFilters {
    /// The terms that a thread takes at once, and that eight of them do.
    pub const UNIT: usize = 16;
    pub const STEP: usize = 8 * Self::UNIT;

    /// Codes of 2 bits are kept in 4.
    pub fn bits(&self) -> usize {
        self.weights.bits().max(4)
    }

    pub fn steps(&self) -> usize {
        self.weights.shape()[3].div_ceil(Self::STEP)
    }

    /// Where the scales start, where the zero points start, and the end, in bytes.
    pub fn offsets(&self) -> [usize; 3] {
        let codes = self.steps() * self.columns * Self::STEP * self.bits() / 8;
        let blocks = self.columns * self.weights.blocks();
        let zero_points = if self.weights.has_one_zero_point() { 0 } else { blocks };
        [codes, codes + 4 * blocks, codes + 4 * blocks + zero_points]
    }

    pub fn pack(&self) -> Result<Tensor> {
        let weights = &self.weights;
        let [count, _, _, depth] = four(weights.shape());
        let [scales_at, zero_points_at, end] = self.offsets();
        let step_bytes = Self::STEP * self.bits() / 8;
        let blocks = weights.blocks();
        let mut codes = vec![0; self.steps() * Self::STEP];
        Tensor::build(DType::U8, &[end], |bytes| {
            for (filter, factor) in self.factors.elements::<f32>()[..count].iter().enumerate() {
                weights.read(filter, &mut codes[..depth]);
                codes[depth..].fill(weights.zero_point(filter, blocks - 1));
                for (step, codes) in codes.chunks_exact(Self::STEP).enumerate() {
                    let packed = &mut bytes[(step * self.columns + filter) * step_bytes..][..step_bytes];
                    if self.bits() == 8 {
                        packed.copy_from_slice(codes);
                        continue;
                    }
                    for (byte, [low, high]) in packed.iter_mut().zip(codes.as_chunks().0) {
                        *byte = high << 4 | low;
                    }
                }
                for block in 0..blocks {
                    let index = filter * blocks + block;
                    let scale = weights.scale(filter, block) * factor;
                    bytes[scales_at + 4 * index..][..4].copy_from_slice(&scale.to_ne_bytes());
                    if end > zero_points_at {
                        bytes[zero_points_at + index] = weights.zero_point(filter, block);
                    }
                }
            }
            weights.tensors().into_iter().for_each(Tensor::set_aside);
            Ok(())
        })
    }
}

//! Reads the weights of a [`QuantizedConv`] a filter at a time, however the file has laid them out.

use std::hash::{Hash, Hasher};

use crate::Result;
use crate::graph::quantized::{Codes, Packing, QuantizedConv};
use crate::graph::{Graph, Layout, Node, Tensor};

/// Its codes and zero points are unsigned: signed ones have been moved up by half of their range.
#[derive(Clone)]
pub struct NarrowWeights {
    codes: Codes,
    zero_points: Codes,
    scale_layout: Layout,
    /// The channels that share a scale and a zero point.
    pub block: usize,
    code_bytes: Tensor,
    zero_point_bytes: Tensor,
    pub scales: Tensor,
}

impl NarrowWeights {
    pub fn of(graph: &Graph, node: &Node, op: &QuantizedConv) -> Result<Self> {
        let constant = |input: usize| {
            let tensor = graph[node.inputs[input].node].constant().cloned();
            tensor.ok_or_else(|| error!(Internal, "operand {input} is not constant"))
        };
        Ok(Self {
            codes: op.codes.clone(),
            zero_points: op.zero_points.clone(),
            scale_layout: node.inputs[QuantizedConv::SCALES].layout.clone(),
            block: op.block,
            code_bytes: constant(QuantizedConv::CODES)?,
            zero_point_bytes: constant(QuantizedConv::ZERO_POINTS)?,
            scales: constant(QuantizedConv::SCALES)?,
        })
    }

    /// Filters, rows, columns and channels.
    pub fn shape(&self) -> &[usize] {
        &self.codes.layout.shape
    }

    pub fn bits(&self) -> usize {
        self.codes.packing.bits
    }

    pub fn blocks(&self) -> usize {
        self.shape()[3].div_ceil(self.block)
    }

    /// The code in the middle of the range.
    pub fn middle(&self) -> u8 {
        1 << (self.bits() - 1)
    }

    /// Whether the zero points are stored as a single one.
    pub fn has_one_zero_point(&self) -> bool {
        self.zero_points.layout.distinct_len() == 1
    }

    /// Whether the first block of each filter has its zero point in the middle.
    pub fn is_symmetric(&self) -> bool {
        let Codes { packing, .. } = &self.zero_points;
        // A tensor remembers its bounds, which spares each new plan the search.
        let middle = f64::from(self.codes.packing.range().0) + f64::from(self.middle());
        if packing.bits == 8
            && self.zero_point_bytes.dtype() == packing.dtype()
            && self.zero_point_bytes.bounds() == (middle, middle)
        {
            return true;
        }
        (0..self.shape()[0]).all(|filter| self.zero_point(filter, 0) == self.middle())
    }

    pub fn zero_point(&self, filter: usize, block: usize) -> u8 {
        let Codes { packing, layout } = &self.zero_points;
        let zero_point = packing.read(self.zero_point_bytes.bytes(), layout.position(&[filter, block]));
        (zero_point - self.codes.packing.range().0) as u8
    }

    pub fn scale(&self, filter: usize, block: usize) -> f32 {
        self.scales.get(self.scale_layout.position(&[filter, block])).as_f64() as f32
    }

    /// The scale of each filter's first block.
    pub fn first_scales(&self) -> Vec<f32> {
        self.scales.floats(self.scale_layout.offset as usize, self.scale_layout.strides[0], self.shape()[0])
    }

    /// Fills `codes` with those of a filter, tap after tap.
    pub fn read(&self, filter: usize, codes: &mut [u8]) {
        let Codes { packing, layout } = &self.codes;
        for (tap, row) in codes.chunks_exact_mut(layout.shape[3]).enumerate() {
            let start = layout.position(&[filter, tap / layout.shape[2], tap % layout.shape[2], 0]);
            read_codes(*packing, self.code_bytes.bytes(), start, layout.strides[3], row);
        }
    }

    pub fn tensors(&self) -> [&Tensor; 3] {
        [&self.code_bytes, &self.zero_point_bytes, &self.scales]
    }
}

impl Hash for NarrowWeights {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let fingerprints = self.tensors().map(Tensor::fingerprint);
        (fingerprints, &self.codes, &self.zero_points, &self.scale_layout, self.block).hash(state);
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

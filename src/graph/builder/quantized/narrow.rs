//! Keeps weights narrow: a convolution that would read dequantised constants reads their codes.

use smallvec::smallvec;

use super::{Dequantized, HAS_KERNELS};
use crate::Result;
use crate::graph::quantized::{Affine, Codes, Packing, QuantizedConv};
use crate::graph::walk::Walk;
use crate::graph::{Conv, DType, Layout, NodeId, Op, Value, View, Window, coalesce};

/// Weights `[filters, kernel h, kernel w, channels]` as what they are decoded from.
struct Encoding {
    codes: Value,
    block: usize,
    /// `[filters, blocks]`
    scales: Value,
    zero_points: Value,
}

impl Value {
    /// The primitive for dense images `[n, h, w, c]` and constant weights `[filters, kernel h, kernel w, c / groups]`.
    pub(in crate::graph::builder) fn convolve(&self, weights: &Value, conv: Conv, shape: &[usize]) -> Result<Value> {
        if HAS_KERNELS
            && let Some(encoding) = weights.encoding()?
            && let Some(images) = self.as_images_for(&encoding, &conv)?
        {
            let (code_bytes, codes) = encoding.codes.stored_codes();
            let (zero_point_bytes, zero_points) = encoding.zero_points.stored_codes();
            let op = QuantizedConv {
                conv,
                codes,
                zero_points,
                block: encoding.block,
                may_round_images: false,
                rounding: None,
                residual: Affine::IDENTITY,
                output: None,
            };
            let image_scales = images.scale.widened()?.broadcast_to(&shape[3..])?;
            let inputs =
                [&images.codes, &code_bytes, &encoding.scales, &zero_point_bytes, &image_scales, &images.zero_point];
            return self.builder.compute(Op::QuantizedConv(Box::new(op)), &inputs, self.dtype, shape);
        }
        self.builder.compute(Op::Conv(Box::new(conv)), &[self, weights], self.dtype, shape)
    }

    /// Lets the product that has just given this value round its float operand to 8 bits, if its weights are narrow.
    pub fn permit_rounded_operand(&self) {
        if let Op::QuantizedConv(op) = &mut self.builder.0.borrow_mut().graph[self.view.node].op {
            op.may_round_images = true;
        }
    }

    /// The images as codes or else as they are, if the primitive takes them with such weights.
    fn as_images_for(&self, encoding: &Encoding, conv: &Conv) -> Result<Option<Dequantized>> {
        let [filters, _, _, channels] = encoding.codes.dims()?;
        let depth = encoding.codes.len() / filters;
        if encoding.block == channels
            && depth <= QuantizedConv::MOST_INTEGER_DEPTH
            && let Some(images) = self.dequantized()?
        {
            return Ok(Some(images));
        }
        if conv.window != [Window::POINT; 2] || conv.groups != 1 {
            return Ok(None);
        }
        let scale = self.builder.full(DType::F32, &[], 1.0)?;
        let zero_point = self.builder.full(DType::F32, &[], 0.0)?;
        Ok(Some(Dequantized { codes: self.clone(), scale, zero_point, affine: Some(Affine::IDENTITY) }))
    }

    fn encoding(&self) -> Result<Option<Encoding>> {
        let Some(dequantizer) = self.dequantizer() else { return Ok(None) };
        let stored = self.source(0);
        let scales = self.parameter(dequantizer.scale, DType::F32)?;
        let zero_points = self.parameter(dequantizer.zero_point, stored.dtype)?;
        let mut layouts = [Layout::dense(stored.shape()), scales.layout().clone(), zero_points.layout().clone()];
        coalesce(&mut layouts, 0);
        let [grid, scale_layout, zero_point_layout] = layouts;
        let channels = self.shape()[3];
        // A block is an axis of the map, if the channels have several.
        let blocks =
            grid.shape.iter().copied().filter(|&size| size < channels && size % QuantizedConv::BLOCK_UNIT == 0);
        let encoding = [channels].into_iter().chain(blocks).find_map(|block| {
            let walk = Walk::of(&in_blocks(self.layout(), block), &grid)?;
            Some(Encoding {
                codes: stored.viewed(self.layout().shifted(stored.layout().offset)),
                block,
                scales: scales.viewed(per_block(&walk, scales.view.node, &scale_layout)?),
                zero_points: zero_points.viewed(per_block(&walk, zero_points.view.node, &zero_point_layout)?),
            })
        });
        Ok(encoding)
    }

    /// The bytes that these codes lie in, and how.
    fn stored_codes(&self) -> (Value, Codes) {
        let unpacked = Packing { bits: 8, signed: self.dtype == DType::I8 };
        let packing = self.packing();
        let bytes = if packing.is_some() { self.source(0) } else { self.clone() };
        let first_code = packing.map_or(0, |packing| bytes.layout().offset * packing.per_byte() as isize);
        let len = self.builder.0.borrow().graph[bytes.view.node].len();
        let codes = Codes { packing: packing.unwrap_or(unpacked), layout: self.layout().shifted(first_code) };
        (bytes.viewed(Layout::dense(&[len])), codes)
    }
}

/// Weights as `[filters, kernel h, kernel w, blocks, block]`. The last block may reach past the channels.
fn in_blocks(weights: &Layout, block: usize) -> Layout {
    let mut layout = weights.clone();
    layout.shape[3] = weights.shape[3].div_ceil(block);
    layout.shape.push(block);
    layout.strides.insert(3, weights.strides[3] * block as isize);
    layout.strides = layout.axes().map(|(size, stride)| if size == 1 { 0 } else { stride }).collect();
    layout
}

/// A parameter of the map as `[filters, blocks]`, if it is the same for all taps and all channels of a block.
fn per_block(walk: &Walk, node: NodeId, parameter: &Layout) -> Option<Layout> {
    let Layout { shape, strides, offset } = walk.through(&View { node, layout: parameter.clone() }).layout;
    let [per_filter, 0, 0, per_block, 0] = strides[..] else { return None };
    Some(Layout { shape: smallvec![shape[0], shape[3]], strides: smallvec![per_filter, per_block], offset })
}

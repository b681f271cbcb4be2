//! The promises of a convolution whose weights are codes.

use super::{Operands, is_within};
use crate::Result;
use crate::graph::quantized::{Codes, QuantizedConv, is_bytes};
use crate::graph::{DType, Window};

impl Operands<'_> {
    pub(super) fn quantized_conv(&self, op: &QuantizedConv) -> Result<()> {
        self.expect_count(QuantizedConv::RESIDUAL, QuantizedConv::RESIDUAL + 1)?;
        let images = self.dtype(QuantizedConv::IMAGES);
        let shape @ [filters, height, width, channels] = self.filter_shape(&op.conv, images)?;
        let is_one_block = op.block == channels;
        let suits_images = match images {
            DType::U8 | DType::I8 => is_one_block && height * width * channels <= QuantizedConv::MOST_INTEGER_DEPTH,
            DType::F32 => op.conv.window == [Window::POINT; 2] && op.conv.groups == 1,
            _ => false,
        };
        let has_valid_blocks = is_one_block || op.block > 0 && op.block.is_multiple_of(QuantizedConv::BLOCK_UNIT);
        ensure!(
            suits_images && has_valid_blocks,
            Internal,
            "blocks of {} do not suit its images of {images}",
            op.block
        );
        let per_block = [filters, channels.div_ceil(op.block)];
        self.expect_codes(QuantizedConv::CODES, &op.codes, &shape)?;
        self.expect_codes(QuantizedConv::ZERO_POINTS, &op.zero_points, &per_block)?;
        let scales = if self.dtype(QuantizedConv::SCALES) == DType::F16 { DType::F16 } else { DType::F32 };
        self.expect(QuantizedConv::SCALES, scales, &per_block)?;
        self.expect(QuantizedConv::IMAGE_SCALES, DType::F32, &[filters])?;
        self.expect(QuantizedConv::IMAGE_ZERO_POINT, images, &[])?;
        if self.node.inputs.len() > QuantizedConv::RESIDUAL {
            let dtype = self.dtype(QuantizedConv::RESIDUAL);
            self.expect_residual(QuantizedConv::RESIDUAL, if is_bytes(dtype) { dtype } else { DType::F32 })?;
        }
        let fits = match self.node.dtype {
            DType::U8 | DType::I8 => op.output.is_some(),
            DType::I32 => op.output.is_none() && is_bytes(images),
            other => op.output.is_none() && other == DType::F32,
        };
        ensure!(fits, Internal, "its output stage does not give {}", self.node.dtype);
        Ok(())
    }

    fn expect_codes(&self, index: usize, Codes { packing, layout }: &Codes, shape: &[usize]) -> Result<()> {
        let bytes = &self.node.inputs[index];
        let fits = is_bytes(self.dtype(index))
            && self.graph.is_whole(bytes)
            && layout.shape[..] == *shape
            && is_within(layout, bytes.layout.len() * packing.per_byte());
        ensure!(fits, Internal, "operand {index} does not hold codes {shape:?} as {layout:?}");
        Ok(())
    }
}

//! Launches of the kernels for matrices that are not constant: products, and functions of rows.

use crate::Result;
use crate::backend::RowFunction;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Launch, Params, Space, needs_wide_indices};
use crate::backend::cuda::operand::Operand;
use crate::backend::cuda::row_order::RowOrder;
use crate::backend::cuda::target::Target;
use crate::graph::{Layout, coalesce};

/// Rows and columns of a block's share of a product.
const TILE: usize = 64;
/// The longest row that a warp holds in registers, with its scales and biases.
const LONGEST_LAYER_NORM: usize = 1536;
/// The elements that a thread takes of a shorter row.
const LAYER_NORM_SHARE: usize = 16;

pub(super) fn is_wide(inputs: &[Operand], out: &Operand) -> bool {
    needs_wide_indices(inputs.iter().chain([out]).map(|operand| &operand.layout))
}

pub fn matmul(target: &Target, inputs: &[Operand], out: &Operand) -> Result<Launch> {
    let a = &inputs[0].layout;
    let b = &inputs[1].layout;
    let wide = is_wide(inputs, out);
    let rank = a.rank() - 2;
    let rows = a.shape[rank];
    let depth = a.shape[rank + 1];
    let columns = b.shape[rank + 1];
    let order: Vec<usize> = (0..rank).collect();
    let mut batch: [Layout; 2] = [a.permuted(&order), b.permuted(&order)];
    let batch_rank = coalesce(&mut batch, rank).max(3);
    let tiles = [columns.div_ceil(TILE), rows.div_ceil(TILE)];
    let mut params = Params::with_indices(wide);
    params.pointer(out.address()).pointer(inputs[0].address()).pointer(inputs[1].address());
    params.nest(&batch, batch_rank).extents(tiles).indices([rows, columns, depth]);
    params.indices([a.strides[rank], a.strides[rank + 1], b.strides[rank + 1], b.strides[rank]]);
    let kernel = Kernel::new("matmul").define("WIDE", wide).define("PASSES", target.passes);
    Launch::new(kernel.define("RANK", batch_rank), params, [tiles[0] * tiles[1] * batch[0].len(), 1, 1], [128, 1])
}

/// Whether `layer_norm.cu` can normalise these rows. Only the length of real scales is sure to be the same in every request.
fn is_layer_norm(inputs: &[Operand], out: &Operand) -> bool {
    let length = inputs[0].layout.shape[1];
    let is_weight = |factor: &Operand| matches!(factor.base.space, Space::Constant(_));
    let is_aligned = |operand: &Operand| operand.address().is_aligned(4 * operand.element.size());
    let has_real_scale = inputs[1].layout.strides[0] == 1;
    let has_plain_bias = matches!(inputs[2].layout.strides[0], 0 | 1);
    let fits = length.is_multiple_of(4) && length <= LONGEST_LAYER_NORM && inputs.iter().chain([out]).all(is_aligned);
    fits && has_real_scale && has_plain_bias && inputs[1..].iter().all(is_weight)
}

fn layer_norm(epsilon: f32, center: bool, inputs: &[Operand], out: &Operand, order: &RowOrder) -> Result<Launch> {
    let rows = inputs[0].layout.shape[0];
    let length = inputs[0].layout.shape[1];
    let lanes = length.div_ceil(LAYER_NORM_SHARE).next_power_of_two().min(32);
    let mut params = Params::default();
    params
        .pointer(out.address())
        .pointer(inputs[0].address())
        .pointer(inputs[1].address())
        .pointer(inputs[2].address());
    params.ints([rows]).value(epsilon).value(u32::from(center));
    let kernel = order
        .describe(Kernel::new("layer_norm"), &mut params)
        .define("IN", inputs[0].element.name())
        .define("OUT", out.element.name())
        .define("LENGTH", length)
        .define("LANES", lanes)
        .define("BIAS_STRIDE", inputs[2].layout.strides[0]);
    Ok(Launch::new(kernel, params, [rows.div_ceil(128 / lanes), 1, 1], [128, 1])?.labelled("layer norm"))
}

pub fn rows(function: RowFunction, inputs: &[Operand], out: &Operand, order: &RowOrder) -> Result<Launch> {
    let rows = inputs[0].layout.shape[0];
    let length = inputs[0].layout.shape[1];
    let (label, epsilon, center, log) = match function {
        RowFunction::Softmax { log } => ("softmax", 0.0, false, log),
        RowFunction::Normalize { epsilon, center } if is_layer_norm(inputs, out) => {
            return layer_norm(epsilon, center, inputs, out, order);
        }
        RowFunction::Normalize { epsilon, center } => ("normalize", epsilon, center, false),
    };
    // A thread keeps eight elements in registers.
    let lanes = length.div_ceil(8).next_power_of_two().min(1024);
    let rows_a_block = 128usize.div_ceil(lanes);
    let wide = needs_wide_indices([&Layout::dense(&[length])]);
    let factors = [inputs.get(1), inputs.get(2)];
    let mut params = Params::with_indices(wide);
    params.pointer(out.address()).pointer(inputs[0].address());
    params.pointer(factors[0].map(Operand::address)).pointer(factors[1].map(Operand::address));
    params.longs([rows]).indices([length]).indices(factors.map(|factor| factor.map_or(0, |f| f.layout.strides[0])));
    params.value(epsilon).value(u32::from(center));
    let kernel = order
        .describe(Kernel::new("rows"), &mut params)
        .define("WIDE", wide)
        .define("IN", inputs[0].element.name())
        .define("OUT", out.element.name())
        .define("NORMALIZE", matches!(function, RowFunction::Normalize { .. }))
        .define("LOGARITHM", log);
    Ok(Launch::new(kernel, params, [rows.div_ceil(rows_a_block), 1, 1], [lanes, rows_a_block])?.labelled(label))
}

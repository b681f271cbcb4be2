//! Launches of attention on floats: `attention.cu`, and `attention_few.cu` for the few queries of a decoder's step.

use super::masks::{self, MASK, SUMMARY};
use super::matrices::is_wide;
use crate::Result;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Address, COUNTERS, Launch, Params, Space};
use crate::backend::cuda::operand::{Operand, four};
use crate::backend::cuda::row_order::RowOrder;
use crate::backend::cuda::target::Target;
use crate::graph::Attention;

/// The queries of a block of `attention.cu`, and the most of its columns.
const TILE: usize = 64;
/// With more queries to a head, tensor cores pay.
pub const MOST_FEW_QUERIES: usize = 4;
/// Of `attention_few.cu`: the keys and the threads of a block. One multiprocessor reads the cache slowly, so short
/// stretches spread even a short cache over many.
const STRETCH: usize = 64;
const THREADS: usize = 256;

/// What a launch of attention reads and writes.
pub struct Operands {
    /// Queries, keys, values, perhaps a mask, and perhaps its summary.
    pub inputs: Vec<Operand>,
    /// If keys and values are a cache.
    pub slack: Option<Operand>,
    pub out: Operand,
    /// Of the heads in `out`.
    pub order: RowOrder,
}

pub fn launch(target: &Target, op: Attention, Operands { inputs, slack, out, order }: &Operands) -> Result<Launch> {
    let [batch, queries, heads, columns] = four(&out.layout.shape);
    let [_, key_heads, keys, depth] = four(&inputs[1].layout.shape);
    ensure!(i32::try_from(queries.max(keys)).is_ok(), LimitExceeded, "too long for the GPU's attention");
    let wide = is_wide(inputs, out);
    let mut params = Params::with_indices(wide);
    params.pointer(out.address()).pointer(slack.as_ref().map(Operand::address));
    for input in (0..=MASK).map(|index| inputs.get(index)) {
        params.pointer(input.map(Operand::address));
        params.indices(input.map_or([0; 4], |input| four(&input.layout.strides)));
    }
    masks::describe_summary(inputs.get(SUMMARY), &mut params);
    params.indices([queries, keys, depth, columns, heads / key_heads]);
    params.value(op.scale).value(u32::from(op.zeroes_empty_rows));
    let has_few_queries = queries <= MOST_FEW_QUERIES && batch * heads * queries <= COUNTERS;
    let kernel = Kernel::new(if has_few_queries { "attention_few" } else { "attention" });
    let kernel = order.describe(kernel, &mut params).define("MASKED", inputs.len() > MASK);
    let kernel = kernel.define("WIDE", wide).define("OUT", out.element.name());
    params.align();

    if has_few_queries {
        let rows = batch * heads * queries;
        let stretches = keys.div_ceil(STRETCH);
        params.pointer(Address::from(Space::Scratch)).pointer(Address::from(Space::Counters));
        params.extents([stretches, heads, queries]);
        let kernel = kernel.define("STRETCH", STRETCH).define("THREADS", THREADS);
        let launch = Launch::new(kernel, params, [stretches * rows, 1, 1], [THREADS, 1])?;
        // A partial result is a peak, a total and the columns.
        return Ok(launch.with_scratch(4 * rows * stretches * (2 + columns)).labelled("attention of few queries"));
    }
    let width = if columns.max(depth) <= TILE / 2 { TILE / 2 } else { TILE };
    let tiles = [columns.div_ceil(width), queries.div_ceil(TILE), heads];
    params.extents(tiles);
    let kernel = kernel.define("COLUMNS", width).define("PASSES", target.passes);
    let mut launch = Launch::new(kernel, params, [tiles.iter().product::<usize>() * batch, 1, 1], [128, 1])?;
    launch.shared_bytes = 6 * TILE * 128;
    Ok(launch)
}

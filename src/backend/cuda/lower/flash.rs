//! Launches of attention on 16-bit operands: `flash_wgmma.cu` and `flash_mma.cu`.

use super::attention::Operands;
use super::masks::{self, MASK, SUMMARY};
use crate::Result;
use crate::backend::cuda::driver::TensorMap;
use crate::backend::cuda::kernel::{Kernel, Wgmma};
use crate::backend::cuda::launch::{Launch, Params};
use crate::backend::cuda::operand::{Operand, four};
use crate::backend::cuda::row_order::RowOrder;
use crate::backend::cuda::target::{Path, Target};
use crate::graph::{Attention, Layout, Node, Op};

/// A thread's share of wider results would not fit its registers.
const LARGEST_HEAD: usize = 256;
/// The elements that are copied at once.
const VECTOR: usize = 8;
/// The queries of a warpgroup.
const QUERIES: usize = 64;
/// Of `flash_wgmma.cu`: its barriers and counters.
const BARRIER_BYTES: usize = 128;
/// On an H100, two resident blocks with two long stages each beat one block, and three shorter stages, by over a tenth.
const STAGES: usize = 2;

/// The strides, with 0 for the axes that have one element.
fn strides_of(layout: &Layout) -> [isize; 4] {
    four(&Vec::from_iter(layout.axes().map(|(size, stride)| if size == 1 { 0 } else { stride })))
}

/// Whether the node is attention that these kernels can compute, if its queries, keys and values are narrow.
pub fn suits(node: &Node) -> bool {
    let Op::Attention(Attention { scale, is_padded: false, .. }) = node.op else { return false };
    let has_vectors = |layout: &Layout| {
        let [batch, head, row, _] = strides_of(layout);
        let steps = [batch, head, row, layout.offset, layout.shape[3] as isize];
        let has_own_rows = row != 0 || layout.shape[2] == 1;
        steps.iter().all(|&step| step >= 0 && step % VECTOR as isize == 0)
            && has_own_rows
            && layout.shape[3] <= LARGEST_HEAD
    };
    // Offsets within a tile of the mask have 32 bits.
    let mask_fits = node.inputs.get(MASK).is_none_or(|mask| strides_of(&mask.layout)[3].unsigned_abs() < 1 << 22);
    scale > 0.0 && mask_fits && node.inputs[..3].iter().all(|input| has_vectors(&input.layout))
}

struct Problem<'a> {
    op: Attention,
    /// Queries, keys and values.
    operands: &'a [Operand],
    mask: Option<&'a Operand>,
    summary: Option<&'a Operand>,
    out: &'a Operand,
    order: &'a RowOrder,
    depth: usize,
    columns: usize,
    query_count: usize,
    key_count: usize,
    /// Over the whole batch.
    head_count: usize,
}

pub fn launch(target: &Target, op: Attention, Operands { inputs, out, order, .. }: &Operands) -> Result<Launch> {
    let [batch, query_count, heads, columns] = four(&out.layout.shape);
    let [_, _, key_count, depth] = four(&inputs[1].layout.shape);
    let problem = Problem {
        op,
        operands: &inputs[..3],
        mask: inputs.get(MASK),
        summary: inputs.get(SUMMARY),
        out,
        order,
        depth,
        columns,
        query_count,
        key_count,
        head_count: batch * heads,
    };
    if target.path == Path::Wgmma { problem.by_wgmma(target) } else { problem.by_mma() }
}

impl Problem<'_> {
    /// Adds the `Problem` of `flash.cuh` to the parameters, and returns the kernel with that file's macros.
    fn describe(&self, name: &'static str, params: &mut Params, query_tiles: usize, keys: usize) -> Kernel {
        let [batch, head, row, column] = self.mask.map_or([0; 4], |mask| strides_of(&mask.layout));
        params.pointer(self.out.address()).pointer(self.mask.map(Operand::address));
        masks::describe_summary(self.summary, params.longs([batch, head, row]));
        let has_even_steps = [batch, head, row, self.key_count as isize].iter().all(|step| step % 2 == 0);
        let has_pairs = column == 1 && has_even_steps && self.mask.is_some_and(|mask| mask.address().is_aligned(8));
        params.ints([column]).value(u32::from(has_pairs));
        let heads = self.out.layout.shape[2];
        params.divisors([query_tiles, heads, heads / self.operands[1].layout.shape[1]]);
        params.ints([self.query_count, self.key_count]);
        params.value(self.op.scale).value(u32::from(self.op.zeroes_empty_rows));
        let kernel = self.order.describe(Kernel::new(name), params);
        params.align();
        kernel
            .define("OPERAND", self.operands[0].element.name())
            .define("OUT", self.out.element.name())
            .define("DEPTH", self.depth)
            .define("COLUMNS", self.columns)
            .define("KEYS", keys)
            .define("MASKED", self.mask.is_some())
    }

    fn by_mma(&self) -> Result<Launch> {
        // Two stages of the largest heads must fit the 99 kB of the smallest cards.
        let keys = match self.depth.max(self.columns) {
            ..=128 => 64,
            129..=192 => 32,
            _ => 16,
        };
        let mut params = Params::default();
        for operand in self.operands {
            params.pointer(operand.address()).longs(strides_of(&operand.layout).into_iter().take(3));
        }
        let query_tiles = self.query_count.div_ceil(QUERIES);
        let kernel = self.describe("flash_mma", &mut params, query_tiles, keys);
        let mut launch = Launch::new(kernel, params, [query_tiles * self.head_count, 1, 1], [128, 1])?;
        let pitch = |length: usize| 2 * length.next_multiple_of(16) + 16;
        launch.shared_bytes = QUERIES * pitch(self.depth) + 2 * keys * (pitch(self.depth) + pitch(self.columns));
        Ok(launch.labelled("attention mma"))
    }

    /// The kernel depends on the heads alone, and the size of its blocks on the request.
    fn by_wgmma(&self, target: &Target) -> Result<Launch> {
        let largest = self.depth.max(self.columns);
        let row_bytes = if largest <= 32 { 64 } else { 128 };
        let panel = row_bytes / 2;
        // Scores and results share the registers, of which two resident blocks leave a thread 128. So does a bias for
        // each head, which every tile has to read.
        let has_bias = self.mask.is_some_and(|mask| strides_of(&mask.layout)[1] != 0);
        let keys = if (33..=64).contains(&largest) && !has_bias { 128 } else { 64 };
        let resident = if largest <= 64 { 2 } else { 1 };
        let most_warpgroups = if (65..=128).contains(&largest) { 3 } else { 2 };
        // Warpgroups share the copies of keys and values, where that still leaves a block for each multiprocessor.
        let shared = self.query_count.div_ceil(QUERIES).min(most_warpgroups);
        let fills_card = self.query_count.div_ceil(QUERIES * shared) * self.head_count >= target.card.multiprocessors;
        let warpgroups = if fills_card { shared } else { 1 };
        let query_tiles = self.query_count.div_ceil(QUERIES * warpgroups);

        let mut params = Params::default();
        let mut steps = Vec::new();
        for (operand, rows) in self.operands.iter().zip([QUERIES, keys, keys]) {
            // TMA has no broadcast: such an axis gets one element, at which the kernel stays.
            let mut layout = operand.layout.clone();
            let strides = strides_of(&layout);
            for axis in (0..3).filter(|&axis| strides[axis] == 0) {
                layout.shape[axis] = 1;
                layout.strides[axis] = VECTOR as isize;
            }
            steps.extend([strides[1] != 0, strides[0] != 0]);
            params.tensor_map(
                TensorMap { element: operand.element, layout, row_bytes, rows, taps: None },
                operand.address(),
            );
        }
        let element = self.operands[0].element;
        let kernel = self
            .describe("flash_wgmma", &mut params, query_tiles, keys)
            .define("ROW_BYTES", row_bytes)
            .define("STAGES", STAGES)
            .define("THREADS", 128 * most_warpgroups)
            .define("RESIDENT", resident)
            .define("WGMMA_FIRST_SCORES(sums, a, b)", Wgmma::Replace.instruction(keys, element))
            .define("WGMMA_SCORES(sums, a, b)", Wgmma::Add.instruction(keys, element))
            .define("WGMMA_RESULTS(sums, a, b)", Wgmma::AddFromRegisters.instruction(panel, element));
        let used_stages = STAGES.min(self.key_count.div_ceil(keys));
        params.ints(steps).ints([used_stages]);

        let mut launch = Launch::new(kernel, params, [query_tiles * self.head_count, 1, 1], [128 * warpgroups, 1])?;
        let key_bytes = self.depth.div_ceil(panel) * row_bytes;
        let value_bytes = self.columns.div_ceil(panel) * row_bytes;
        launch.shared_bytes =
            used_stages * keys * (key_bytes + value_bytes) + warpgroups * QUERIES * key_bytes + BARRIER_BYTES;
        Ok(launch.labelled("attention wgmma"))
    }
}

//! Products of float rows with 4-bit or 8-bit weights that have a scale for each block of channels.
//!
//! A panel holds two vectors of filters. For each block it has their scales, their zero points unless all weights share
//! one, and their codes, so that a single row reads all weights as one stream. Each lane is a filter, and nothing is
//! summed across lanes.

mod floats;
mod rounded;

use std::sync::Arc;

use super::integer::interleave;
use super::output::Sums;
use super::weights::{Arrangement, Packer};
use super::{Layer, SLAB, Tiling};
use crate::Result;
use crate::backend::cpu::kernel::{Context, Kernel, Scratch};
use crate::backend::cpu::simd::integers::{IntegerIsa, Operands};
use crate::graph::Bytes;
use crate::graph::quantized::QuantizedConv;

/// Vectors of filters in a panel.
const WIDTH: usize = 2;
/// The most channels of a group, which is what a block is worked through in. Rounded activations have a scale for each.
const MOST_GROUP: usize = 32;
/// The most rows of a block of rows, and the rows that it comes in multiples of.
const MOST_ROWS: usize = 64;
const ROW_STEP: usize = 8;
/// About the products of one cycle, and the bytes of weights that one cycle fetches, for sharing out work.
const PRODUCTS_PER_CYCLE: usize = 32;
const BYTES_PER_CYCLE: usize = 4;

/// How the weights are packed.
#[derive(Clone, Copy)]
struct Format {
    /// In a word of nibbles, the low halves of the bytes are four channels, and the high halves the next four.
    has_nibbles: bool,
    depth: usize,
    blocks: usize,
    groups_per_block: usize,
    group: usize,
    lanes: usize,
    /// What has been subtracted from the unsigned codes.
    middle: u8,
    /// Unsigned; `None` if the panels hold zero points.
    zero_point: Option<u8>,
}

impl Format {
    fn groups(&self) -> usize {
        self.blocks * self.groups_per_block
    }

    /// Bytes of a block's scales and zero points.
    #[inline(always)]
    fn header_bytes(&self) -> usize {
        WIDTH * self.lanes * if self.zero_point.is_some() { 4 } else { 5 }
    }

    fn block_bytes(&self) -> usize {
        self.header_bytes()
            + WIDTH * self.lanes * self.groups_per_block * self.group / if self.has_nibbles { 2 } else { 1 }
    }

    /// The scales and the zero points of one vector of a block's filters.
    ///
    /// # Safety
    /// A block starts at `header`.
    #[inline(always)]
    unsafe fn parameters<I: IntegerIsa>(&self, isa: I, header: *const u8, vector: usize) -> (I::Vector, I::Vector) {
        // SAFETY: passed on to the caller.
        unsafe {
            let zero_points = match self.zero_point {
                Some(zero_point) => isa.splat(f32::from(zero_point) - f32::from(self.middle)),
                None => {
                    let bytes = isa.load_bytes(header.add((4 * WIDTH + vector) * I::LANES));
                    isa.to_floats(bytes) - isa.splat(self.middle.into())
                }
            };
            (isa.load(header.cast::<f32>().add(vector * I::LANES)), zero_points)
        }
    }
}

/// One panel of a product.
#[derive(Clone, Copy)]
struct Panel {
    /// Floats, or the records of rounded ones.
    rows: *const u8,
    row_count: usize,
    weights: *const u8,
    /// With a pitch of [`SLAB`]. Products are added to them.
    sums: *mut f32,
}

pub struct BlockProduct {
    layer: Layer,
    format: Format,
    bits: usize,
    /// Whether activations are rounded to 8 bits.
    rounds: bool,
    weights: Arc<Bytes>,
    tiling: Tiling,
}

impl BlockProduct {
    pub fn new(layer: Layer, packer: &Packer<'_>, rounds: bool) -> Result<Self> {
        let weights = packer.weights;
        let filters = layer.geometry.filters;
        let operands = if rounds { layer.unit.operands() } else { Operands::Mixed };
        let lanes = if rounds { layer.unit.lanes() } else { layer.target.simd.lanes() };
        let block = weights.block();
        let has_whole_groups = weights.blocks() == 1 || block.is_multiple_of(MOST_GROUP);
        let group = if has_whole_groups { MOST_GROUP } else { QuantizedConv::BLOCK_UNIT };
        let has_nibbles = weights.bits() <= 4;
        let format = Format {
            has_nibbles,
            depth: weights.depth(),
            blocks: weights.blocks(),
            groups_per_block: block.div_ceil(group),
            group,
            lanes,
            middle: if has_nibbles || operands == Operands::Mixed { 0 } else { 128 },
            zero_point: weights.has_one_zero_point().then(|| weights.zero_point(0, 0)),
        };
        let width = WIDTH * lanes;
        let panel_bytes = format.blocks * format.block_bytes();
        let packed = packer.pack(
            Arrangement::Blocks { rounds },
            filters.div_ceil(width),
            panel_bytes,
            &|index, panel, filter| {
                for lane in 0..width.min(filters - index * width) {
                    weights.read(index * width + lane, filter);
                    let blocks = panel.chunks_exact_mut(format.block_bytes()).zip(filter.codes.chunks(block));
                    for (number, (packed, codes)) in blocks.enumerate() {
                        let (header, packed) = packed.split_at_mut(format.header_bytes());
                        header[4 * lane..][..4].copy_from_slice(&filter.scales[number].to_ne_bytes());
                        if format.zero_point.is_none() {
                            header[4 * width + lane] = filter.zero_points[number];
                        }
                        if has_nibbles {
                            interleave_nibbles(codes, width, &mut packed[4 * lane..]);
                        } else {
                            interleave(
                                codes,
                                format.middle,
                                operands.depth(),
                                width,
                                &mut packed[operands.depth() * lane..],
                            );
                        }
                    }
                }
            },
        )?;
        let rows = layer.geometry.pixels();
        let cycles =
            (rows * filters).saturating_mul(format.depth) / PRODUCTS_PER_CYCLE + packed.len() / BYTES_PER_CYCLE;
        let tiling = Tiling::new(rows, ROW_STEP, MOST_ROWS, filters, layer.target.tasks_for(cycles));
        Ok(Self { layer, format, bits: weights.bits(), rounds, weights: packed, tiling })
    }

    /// # Safety
    /// As for [`Kernel::run`], with `scratch` this thread's own.
    unsafe fn task(&self, context: &Context<'_>, task: usize, scratch: &mut Scratch) {
        let Layer { target, unit, image_offset, .. } = self.layer;
        let format = &self.format;
        let pixels = self.tiling.rows(task);
        let floats = context.input::<f32>(0).wrapping_add(image_offset + pixels.start * format.depth);
        let sums = scratch.start::<f32>();
        let records = sums.wrapping_add(MOST_ROWS * SLAB).cast::<u8>();
        let width = WIDTH * format.lanes;
        let panel_bytes = format.blocks * format.block_bytes();
        // SAFETY: passed on to the caller; the scratch space holds the sums and the records.
        unsafe {
            if self.rounds && scratch.needs(self.tiling.row_block(task)) {
                rounded::round_rows(unit, format, floats, pixels.len(), records);
            }
            for filters in self.tiling.slabs(task) {
                sums.write_bytes(0, pixels.len() * SLAB);
                for first in filters.clone().step_by(width) {
                    let weights = self.weights[first / width * panel_bytes..].as_ptr();
                    let panel = Panel {
                        rows: records,
                        row_count: pixels.len(),
                        weights,
                        sums: sums.add(first - filters.start),
                    };
                    if self.rounds {
                        rounded::multiply(unit, format, panel);
                    } else {
                        floats::multiply(target.simd, format, Panel { rows: floats.cast(), ..panel });
                    }
                }
                let sums = Sums { start: sums.cast(), pitch: SLAB, are_floats: true, pixels: pixels.clone(), filters };
                self.layer.output.write(context, &sums);
            }
        }
    }
}

/// Puts a filter's codes into a lane of `[depth / 8, lanes]` words.
fn interleave_nibbles(codes: &[u8], lanes: usize, lane: &mut [u8]) {
    let mut put = |index: usize, eight: [u8; 8]| {
        let both = u64::from_le_bytes(eight);
        let word = (both | both >> 28) as u32;
        lane[4 * index * lanes..][..4].copy_from_slice(&word.to_le_bytes());
    };
    let (whole, rest) = codes.as_chunks();
    for (index, &eight) in whole.iter().enumerate() {
        put(index, eight);
    }
    if !rest.is_empty() {
        put(whole.len(), std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0)));
    }
}

impl Kernel for BlockProduct {
    fn name(&self) -> String {
        match self.rounds {
            true => format!("product int8 {}, int{} weights", self.layer.unit.name(), self.bits),
            false => format!("product f32, int{} weights", self.bits),
        }
    }

    fn scratch_bytes(&self) -> usize {
        let record_bytes = rounded::record_bytes(self.layer.unit.operands(), self.format.has_nibbles);
        let records = if self.rounds { self.tiling.most_rows() * self.format.groups() } else { 0 };
        4 * MOST_ROWS * SLAB + records * record_bytes
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // SAFETY: passed on to the caller; each task has results of its own.
        context.parallel(self.tiling.tasks(), |task, scratch| unsafe { self.task(context, task, scratch) });
    }
}

//! Kernels for narrow weights and for activations that are codes. `docs/quantization.md` says which runs when.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
mod blocks;
#[cfg(target_arch = "x86_64")]
mod clipped;
mod depthwise;
mod gemm;
mod halves;
#[cfg(target_arch = "aarch64")]
mod i8mm;
mod im2col;
mod integer;
mod matrix_unit;
mod output;
mod pooling;
mod weights;
#[cfg(target_arch = "x86_64")]
mod winograd;

use std::ops::Range;
use std::sync::Arc;

use self::blocks::BlockProduct;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use self::depthwise::columns::ColumnDepthwise;
use self::depthwise::floats::Depthwise;
use self::halves::HalfProduct;
use self::integer::IntegerConv;
use self::matrix_unit::MatrixUnit;
use self::output::{OutputStage, Tables};
use self::pooling::MaxPool;
use self::weights::{Packer, WeightKey, Weights};
use super::gemm::Arithmetic;
use super::image::Geometry;
use super::kernel::{Context, Kernel, Target, even_range};
use super::simd::integers::DotUnit;
use super::threads::Team;
use crate::Result;
use crate::backend::disk_cache::DiskCache;
use crate::backend::{CpuInt8, Options, Precision, Quantize, WeightCache};
use crate::graph::quantized::{QuantizedConv, is_bytes};
use crate::graph::{Bytes, DType, Graph, HalfFormat, Node, Op, Tensor, Window};

/// Filters whose sums are gathered before they go through the output stage: a cache line of codes.
const SLAB: usize = 64;

/// With fewer channels or filters, rounding a float product's activations takes about as long as multiplying them.
const LEAST_ROUNDED_SIZE: usize = 64;

/// Fewer float weights than this may stay in the cache, where widening them gains nothing.
const FEWEST_HALVED_WEIGHTS: usize = 64 << 10;

/// The quantised kernels of one back end, and their packed weights.
pub struct QuantizedKernels {
    target: Target,
    unit: DotUnit,
    highest: Option<CpuInt8>,
    quantize: Quantize,
    /// Whether float products have their own weights of 16 bits.
    multiplies_halves: bool,
    #[cfg(target_arch = "x86_64")]
    algorithms: crate::backend::Algorithms,
    packed: WeightCache<WeightKey, Bytes>,
    tables: WeightCache<u128, Tables>,
}

impl QuantizedKernels {
    pub fn new(target: Target, options: &Options, disk: Option<&Arc<DiskCache>>) -> Self {
        let unit = DotUnit::best(target.simd, options.cpu_int8);
        Self {
            target,
            unit,
            highest: options.cpu_int8,
            quantize: options.quantize,
            multiplies_halves: match options.precision {
                Precision::Bf16 => Arithmetic::Bf16.runs_on(target.simd),
                Precision::F16 => Arithmetic::F16.runs_on(target.simd),
                _ => false,
            },
            #[cfg(target_arch = "x86_64")]
            algorithms: options.algorithms,
            packed: WeightCache::with_disk(disk, &format!("codes {unit:?}")),
            tables: WeightCache::default(),
        }
    }

    /// Whether [`Self::prepare`] takes the node: it works on codes, or is a float product whose weights can be narrow.
    pub fn takes(&self, graph: &Graph, node: &Node) -> bool {
        node.works_on_codes() || self.rounds_floats(graph, node) || self.half_format(graph, node).is_some()
    }

    /// The type that holds the weights exactly, if the node is a large product with a matrix.
    fn half_format(&self, graph: &Graph, node: &Node) -> Option<HalfFormat> {
        let Op::Conv(conv) = &node.op else { return None };
        let weights = &node.inputs[1];
        let is_product = conv.window == [Window::POINT; 2] && conv.groups == 1 && node.shape[..2] == [1, 1];
        let is_large = weights.layout.len() >= FEWEST_HALVED_WEIGHTS;
        graph[weights.node].constant().filter(|_| is_product && is_large && !self.multiplies_halves)?.half_format()
    }

    fn rounds_floats(&self, graph: &Graph, node: &Node) -> bool {
        let Op::Conv(conv) = &node.op else { return false };
        let weights = &node.inputs[1];
        self.quantize == Quantize::Int8
            && conv.window == [Window::POINT; 2]
            && conv.groups == 1
            && weights.shape()[0].min(weights.shape()[3]) >= LEAST_ROUNDED_SIZE
            && graph[weights.node].constant().is_some_and(|weights| !weights.is_for_counting())
    }

    pub fn prepare(&self, graph: &Graph, node: &Node, geometry: Geometry, team: &Team) -> Result<Box<dyn Kernel>> {
        if let Op::Pool(_) = node.op {
            return Ok(Box::new(MaxPool::new(node, geometry, self.target.simd)));
        }
        let weights = Weights::of(graph, node)?;
        let packer = Packer { weights: &weights, cache: &self.packed, team };
        let layer = |scales_apply_to_sums: bool| -> Result<Layer> {
            let sum_scales = scales_apply_to_sums.then_some(&weights);
            let output = OutputStage::new(graph, node, &geometry, sum_scales, self.target.simd, &self.tables)?;
            let image_offset = node.inputs[0].layout.offset as usize;
            Ok(Layer { target: self.target, unit: self.unit, geometry, image_offset, output })
        };
        let Op::QuantizedConv(op) = &node.op else {
            if let Some(format) = self.half_format(graph, node).filter(|_| !self.rounds_floats(graph, node)) {
                return Ok(Box::new(HalfProduct::new(layer(false)?, &packer, format)?));
            }
            return Ok(Box::new(BlockProduct::new(layer(false)?, &packer, true)?));
        };
        let dtype = graph[node.inputs[QuantizedConv::IMAGES].node].dtype;
        if !is_bytes(dtype) {
            let rounds = op.may_round_images || self.quantize == Quantize::Int8;
            return Ok(Box::new(BlockProduct::new(layer(false)?, &packer, rounds)?));
        }
        let zero_point_offset = node.inputs[QuantizedConv::IMAGE_ZERO_POINT].layout.offset as usize;
        let images = ImageCodes { flip: flip_to_unsigned(dtype), zero_point_offset };
        let layer = layer(true)?;
        let groups = op.conv.groups;
        if node.dtype != DType::I32 && Depthwise::suits(&geometry, groups) {
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            if ColumnDepthwise::suits(&layer, &packer) {
                return Ok(Box::new(ColumnDepthwise::new(layer, images, &packer)?));
            }
            return Ok(Box::new(Depthwise::new(layer, images, &packer)?));
        }
        let may_use_matrices = self.highest.is_none_or(|highest| highest == CpuInt8::Matrix);
        let matrix_unit = may_use_matrices.then(|| MatrixUnit::detect(self.unit, weights.depth())).flatten();
        #[cfg(target_arch = "x86_64")]
        if self.algorithms == crate::backend::Algorithms::Fast
            && groups == 1
            && matrix_unit.is_none()
            && let Some(filters) = winograd::Filters::pack(&layer, &packer)?
        {
            return Ok(Box::new(winograd::Winograd::new(layer, images, filters)));
        }
        Ok(Box::new(IntegerConv::new(layer, images, groups, &packer, matrix_unit)?))
    }
}

/// What every kernel for a convolution holds.
struct Layer {
    target: Target,
    unit: DotUnit,
    geometry: Geometry,
    /// Elements from the start of the first input's buffer to the images.
    image_offset: usize,
    output: OutputStage,
}

/// How to read images that are codes.
#[derive(Clone, Copy)]
struct ImageCodes {
    /// The bits to flip in a code, and in the zero point, so that they are unsigned.
    flip: u8,
    zero_point_offset: usize,
}

impl ImageCodes {
    /// The byte that stands for 0, as the images hold it.
    ///
    /// # Safety
    /// The context is that of the node which these are the images of.
    unsafe fn zero_point(self, context: &Context<'_>) -> u8 {
        // SAFETY: the node's view lies within its buffer.
        unsafe { *context.input::<u8>(QuantizedConv::IMAGE_ZERO_POINT).add(self.zero_point_offset) }
    }
}

fn flip_to_unsigned(dtype: DType) -> u8 {
    if dtype == DType::I8 { 0x80 } else { 0 }
}

fn constant<'a>(graph: &'a Graph, node: &Node, input: usize) -> Result<&'a Tensor> {
    graph[node.inputs[input].node].constant().ok_or_else(|| error!(Internal, "operand {input} is not constant"))
}

/// A matrix of results cut into tasks: blocks of rows, whose activations a thread prepares once, by runs of slabs.
#[derive(Clone, Copy)]
struct Tiling {
    rows: usize,
    /// Each block but the last has a multiple of so many rows.
    row_step: usize,
    row_blocks: usize,
    filters: usize,
    slab_runs: usize,
}

impl Tiling {
    /// For blocks of at most `most_rows` rows, a multiple of `row_step`, and about so many tasks.
    fn new(rows: usize, row_step: usize, most_rows: usize, filters: usize, tasks: usize) -> Self {
        let slabs = filters.div_ceil(SLAB);
        let row_blocks = rows.div_ceil(most_rows).max((tasks / slabs).min(rows / (2 * row_step)));
        Self { rows, row_step, row_blocks, filters, slab_runs: tasks.div_ceil(row_blocks).min(slabs) }
    }

    fn tasks(&self) -> usize {
        self.row_blocks * self.slab_runs
    }

    fn most_rows(&self) -> usize {
        self.rows.div_ceil(self.row_step).div_ceil(self.row_blocks) * self.row_step
    }

    fn row_block(&self, task: usize) -> usize {
        task / self.slab_runs
    }

    fn rows(&self, task: usize) -> Range<usize> {
        let steps = even_range(self.rows.div_ceil(self.row_step), self.row_blocks, self.row_block(task));
        steps.start * self.row_step..self.rows.min(steps.end * self.row_step)
    }

    /// The filters of each slab of a task.
    fn slabs(&self, task: usize) -> impl Iterator<Item = Range<usize>> {
        let slabs = even_range(self.filters.div_ceil(SLAB), self.slab_runs, task % self.slab_runs);
        slabs.map(|slab| slab * SLAB..self.filters.min((slab + 1) * SLAB))
    }
}

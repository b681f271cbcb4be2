//! A convolution of codes with codes, as an int8 GEMM on blocks of im2col rows.
//!
//! With zero points `a` and `b`, `sum((x - a) * (w - b)) = sum(x * w) - a * sum(w - b) - b * sum(x)`. Packing finds the
//! second sum. The third is needed only for weights that are not symmetric.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

#[cfg(target_arch = "x86_64")]
use super::clipped::{self, ClippedRows};
use super::gemm::{self, Product};
use super::im2col::{PIECE, Patches};
use super::matrix_unit::MatrixUnit;
use super::output::Sums;
use super::weights::{Arrangement, Packer};
use super::{ImageCodes, Layer, SLAB, Tiling};
use crate::Result;
use crate::backend::cpu::kernel::{Context, Kernel, Scratch};
use crate::backend::cpu::simd::integers::{IntegerIsa, Operands};
use crate::backend::cpu::simd::with_isa;
use crate::graph::Bytes;

/// The most rows of a block, whose sums stay in the first-level cache beside a panel of weights.
const MOST_ROWS: usize = 64;
/// Without such sums, short rows come in blocks of this size, which spreads the cost of starting one.
const SHALLOW_BLOCK_BYTES: usize = 12 << 10;
/// About the products of one cycle, for sharing out work.
const PRODUCTS_PER_CYCLE: usize = 64;

pub struct IntegerConv {
    layer: Layer,
    images: ImageCodes,
    groups: usize,
    depth: usize,
    padded_depth: usize,
    lanes: usize,
    /// The strips of each group. A header holds each filter's `sum(w - b)`, and then each one's `b`.
    weights: Arc<Bytes>,
    strip_bytes: usize,
    is_symmetric: bool,
    /// Whether the microkernel writes results, so that no sums lie in memory.
    finishes_tiles: bool,
    tiling: Tiling,
    matrix_unit: Option<MatrixUnit>,
}

/// A thread's working memory.
struct Workspace {
    sums: *mut i32,
    /// Minus the sum of each row.
    row_totals: *mut i32,
    /// Where the dot product widens its operands.
    #[cfg(target_arch = "x86_64")]
    clipped: *mut u8,
    rows: *mut u8,
}

impl IntegerConv {
    pub fn new(
        layer: Layer,
        images: ImageCodes,
        groups: usize,
        packer: &Packer<'_>,
        matrix_unit: Option<MatrixUnit>,
    ) -> Result<Self> {
        let weights = packer.weights;
        let depth = weights.depth();
        let lanes = layer.unit.lanes();
        let filters = layer.geometry.filters / groups;
        let pixels = layer.geometry.pixels();
        // The weights are the same for every count of rows, so that all plans share them.
        let depth_step = matrix_unit.map_or(4, |unit| unit.demands().depth_step);
        let run = matrix_unit.map_or(4, |unit| unit.demands().run);
        let matrix_unit = matrix_unit.filter(|unit| pixels >= unit.demands().fewest_rows);
        let row_step = matrix_unit.map_or(gemm::TILE_ROWS, |unit| unit.demands().row_step);
        let padded_depth = depth.next_multiple_of(depth_step);
        let strips = filters.div_ceil(lanes);
        let middle = weights.middle();
        let arrangement = Arrangement::Strips { groups, padded_depth, run };
        let strip_bytes = lanes * (8 + padded_depth);
        let packed = packer.pack(arrangement, groups * strips, strip_bytes, &|index, strip, filter| {
            let (header, codes) = strip.split_at_mut(8 * lanes);
            let header: &mut [i32] = bytemuck::cast_slice_mut(header);
            let first = index % strips * lanes;
            for lane in 0..lanes.min(filters - first) {
                weights.read(index / strips * filters + first + lane, filter);
                let zero_point = i32::from(filter.zero_points[0]);
                header[lane] = filter.codes.iter().map(|&code| i32::from(code) - zero_point).sum();
                header[lanes + lane] = zero_point - i32::from(middle);
                interleave(&filter.codes, middle, run, lanes, &mut codes[lane * run..]);
            }
        })?;
        let cycles = (pixels * filters).saturating_mul(depth + 16) / PRODUCTS_PER_CYCLE;
        let tasks = layer.target.tasks_for(cycles.saturating_mul(groups)).div_ceil(groups);
        let is_symmetric = weights.is_symmetric();
        let multiplies_bytes = matrix_unit.is_none() && layer.unit.operands() != Operands::Widened;
        let finishes_tiles = is_symmetric && multiplies_bytes && layer.output.suits_tiles(filters);
        let most_rows = if finishes_tiles { MOST_ROWS.max(SHALLOW_BLOCK_BYTES / padded_depth) } else { MOST_ROWS };
        Ok(Self {
            images,
            groups,
            depth,
            padded_depth,
            lanes,
            weights: packed,
            strip_bytes,
            is_symmetric,
            finishes_tiles,
            tiling: Tiling::new(pixels, row_step, most_rows - most_rows % row_step, filters, tasks),
            matrix_unit,
            layer,
        })
    }

    fn operands(&self) -> Operands {
        self.layer.unit.operands()
    }

    fn block_bytes(&self) -> usize {
        self.tiling.most_rows() * self.padded_depth
    }

    fn clipped_bytes(&self) -> usize {
        #[cfg(target_arch = "x86_64")]
        if self.operands() == Operands::Widened {
            return clipped::scratch_bytes(self.block_bytes());
        }
        0
    }

    /// The bits to flip in the images' codes so that they are as signed or unsigned as the dot product wants.
    fn flip(&self) -> u8 {
        self.images.flip ^ self.operands().signed_offset()
    }

    fn workspace(&self, scratch: &Scratch) -> Workspace {
        let sums = scratch.start::<i32>();
        let row_totals = sums.wrapping_add(MOST_ROWS * SLAB);
        let clipped = row_totals.wrapping_add(MOST_ROWS).cast::<u8>();
        Workspace {
            sums,
            row_totals,
            #[cfg(target_arch = "x86_64")]
            clipped,
            rows: clipped.wrapping_add(self.clipped_bytes()),
        }
    }

    /// # Safety
    /// As for [`Kernel::run`], with `scratch` this thread's own.
    unsafe fn task(&self, context: &Context<'_>, group: usize, task: usize, scratch: &mut Scratch) {
        let geometry = &self.layer.geometry;
        let workspace = self.workspace(scratch);
        let pixels = self.tiling.rows(task);
        let images = context.input::<u8>(0).wrapping_add(self.layer.image_offset);
        let group_channels = geometry.channels / self.groups;
        let patches = Patches {
            geometry,
            start: images.wrapping_add(group * group_channels),
            end: images.wrapping_add(geometry.batch * geometry.input[0] * geometry.input[1] * geometry.channels),
            group_channels,
            // SAFETY: passed on to the caller.
            zero_point: unsafe { self.images.zero_point(context) },
        };
        let are_rows = geometry.is_pointwise() && self.groups == 1 && self.depth == self.padded_depth;
        let in_place = (are_rows && self.reads_within(&pixels)).then(|| images.wrapping_add(pixels.start * self.depth));
        let zero_point = patches.zero_point ^ self.images.flip;
        // SAFETY: passed on to the caller. What lies between the depth and its padding meets weights of zero.
        unsafe {
            if scratch.needs(group * self.tiling.row_blocks + self.tiling.row_block(task)) {
                if in_place.is_none() {
                    with_isa!(self.layer.target.simd, |_isa| patches.gather(
                        pixels.clone(),
                        workspace.rows,
                        self.padded_depth
                    ));
                }
                self.prepare(in_place.unwrap_or(workspace.rows), pixels.len(), zero_point, &workspace);
            }
            let (rows, offset) = self.prepared(in_place, &workspace);
            self.multiply(context, group, task, rows, i32::from(zero_point) - offset, &workspace);
        }
    }

    /// Whether the microkernel stays within the images if it reads these pixels where they are.
    fn reads_within(&self, pixels: &Range<usize>) -> bool {
        self.tiling.row_step == gemm::TILE_ROWS || pixels.len().is_multiple_of(self.tiling.row_step)
    }

    /// Brings rows of the images' codes into the form that the dot product wants. The zero point is unsigned.
    ///
    /// # Safety
    /// So many rows are readable, and the workspace is this thread's. They may be its own rows.
    #[allow(unused_variables, reason = "only x86-64 clips")]
    unsafe fn prepare(&self, rows: *const u8, count: usize, zero_point: u8, workspace: &Workspace) {
        let len = count * self.padded_depth;
        let flip = self.flip();
        // SAFETY: passed on to the caller. A unit that widens has AVX2.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if self.operands() == Operands::Widened {
                let codes = slice::from_raw_parts(rows, len);
                let target = workspace.clipped.cast();
                ClippedRows::write(target, codes, self.padded_depth, self.tiling.filters, flip, zero_point);
            }
            with_isa!(self.layer.target.simd, |_isa| {
                if !self.is_symmetric {
                    self.total_rows(rows, count, self.prepared(None, workspace).1, workspace.row_totals);
                }
                if flip != 0 && self.operands() != Operands::Widened {
                    workspace.rows.copy_from(rows, if rows == workspace.rows { 0 } else { len });
                    for code in slice::from_raw_parts_mut(workspace.rows, len) {
                        *code ^= flip;
                    }
                }
            });
        }
    }

    /// Where [`Self::prepare`] has left the rows, and by how much their numbers are less than the unsigned codes.
    ///
    /// # Safety
    /// That has been called with this workspace.
    #[inline(always)]
    unsafe fn prepared(&self, in_place: Option<*const u8>, workspace: &Workspace) -> (*const u8, i32) {
        #[cfg(target_arch = "x86_64")]
        if self.operands() == Operands::Widened {
            // SAFETY: passed on to the caller.
            return (workspace.clipped, unsafe { (*workspace.clipped.cast::<ClippedRows>()).lowest }.into());
        }
        (in_place.filter(|_| self.flip() == 0).unwrap_or(workspace.rows), self.operands().signed_offset().into())
    }

    /// Minus the sum of each row's unsigned codes, each less `offset`.
    ///
    /// # Safety
    /// So many rows of the images' codes are readable, and as many totals writable.
    #[inline(always)]
    unsafe fn total_rows(&self, rows: *const u8, count: usize, offset: i32, totals: *mut i32) {
        let flip = self.images.flip;
        for row in 0..count {
            // SAFETY: passed on to the caller.
            unsafe {
                let codes = slice::from_raw_parts(rows.add(row * self.padded_depth), self.depth);
                let total = codes.iter().fold(0i32, |total, &code| total.wrapping_add((code ^ flip).into()));
                *totals.add(row) = offset * self.depth as i32 - total;
            }
        }
    }

    /// # Safety
    /// As for [`Self::task`], once the rows and their totals are ready.
    unsafe fn multiply(
        &self,
        context: &Context<'_>,
        group: usize,
        task: usize,
        rows: *const u8,
        zero_point: i32,
        workspace: &Workspace,
    ) {
        let lanes = self.lanes;
        let strip_bytes = self.strip_bytes;
        let group_filters = self.tiling.filters;
        let pixels = self.tiling.rows(task);
        let matrix_unit = self.matrix_unit.map(MatrixUnit::ready);
        let pass = self.finishes_tiles.then(|| self.layer.output.pass(context, pixels.start, 0));
        let mut initial = [0; SLAB];
        let mut weight_zero_points = [0; SLAB];
        for filters in self.tiling.slabs(task) {
            let first_strip = group * group_filters.div_ceil(lanes) + filters.start / lanes;
            let strips = &self.weights[first_strip * strip_bytes..][..filters.len().div_ceil(lanes) * strip_bytes];
            with_isa!(self.layer.target.simd, |isa| for first in (0..filters.len()).step_by(lanes) {
                // SAFETY: a header has two vectors, and a slab whole ones.
                unsafe {
                    let header = strips.as_ptr().add(first / lanes * strip_bytes).cast::<i32>();
                    let taken = isa.multiply_words(isa.load_words(header), isa.splat_word(-zero_point));
                    isa.store_words(taken, initial.as_mut_ptr().add(first));
                    isa.store_words(isa.load_words(header.add(lanes)), weight_zero_points.as_mut_ptr().add(first));
                }
            });
            let product = Product {
                rows,
                row_pitch: self.padded_depth,
                row_count: pixels.len(),
                weights: strips[8 * lanes..].as_ptr(),
                strip_bytes,
                strips: strips.len() / strip_bytes,
                depth: self.padded_depth,
                initial: initial.as_ptr(),
                sums: workspace.sums,
            };
            let first = group * group_filters + filters.start;
            let filters = first..first + filters.len();
            if let Some(mut pass) = pass {
                pass.skip_columns(first);
                pass.columns = filters.len();
                // SAFETY: passed on to the caller.
                unsafe { gemm::multiply(self.layer.unit, product, Some(pass)) };
                continue;
            }
            let sums = Sums { start: workspace.sums, pitch: SLAB, are_floats: false, pixels: pixels.clone(), filters };
            // SAFETY: passed on to the caller.
            unsafe {
                match &matrix_unit {
                    Some(unit) => unit.multiply(product),
                    #[cfg(target_arch = "x86_64")]
                    None if self.operands() == Operands::Widened => clipped::multiply(self.layer.unit, product),
                    None => gemm::multiply(self.layer.unit, product, None),
                }
                if !self.is_symmetric {
                    with_isa!(self.layer.target.simd, |isa| add_outer_product(
                        isa,
                        &sums,
                        workspace.row_totals,
                        &weight_zero_points
                    ));
                }
                self.layer.output.write(context, &sums);
            }
        }
    }
}

/// Puts a filter's codes, less `middle`, into a lane of `[depth / step, lanes, step]`.
pub fn interleave(codes: &[u8], middle: u8, step: usize, lanes: usize, lane: &mut [u8]) {
    fn by<const STEP: usize>(codes: &[u8], middle: u8, lanes: usize, lane: &mut [u8]) {
        let (steps, rest) = codes.as_chunks::<STEP>();
        for (index, step) in steps.iter().enumerate() {
            lane[index * lanes * STEP..][..STEP].copy_from_slice(&step.map(|code| code.wrapping_sub(middle)));
        }
        for (index, code) in rest.iter().enumerate() {
            lane[steps.len() * lanes * STEP + index] = code.wrapping_sub(middle);
        }
    }
    match step {
        2 => by::<2>(codes, middle, lanes, lane),
        8 if cfg!(target_arch = "aarch64") => by::<8>(codes, middle, lanes, lane),
        _ => by::<4>(codes, middle, lanes, lane),
    }
}

/// # Safety
/// The sums are valid integers and this thread's, and there is a factor for each of their rows.
#[inline(always)]
unsafe fn add_outer_product<I: IntegerIsa>(isa: I, sums: &Sums, row_factors: *const i32, column_factors: &[i32; SLAB]) {
    for row in 0..sums.pixels.len() {
        for column in (0..sums.filters.len()).step_by(I::LANES) {
            // SAFETY: passed on to the caller.
            unsafe {
                let sum = sums.start.add(row * sums.pitch + column);
                let columns = isa.load_words(column_factors.as_ptr().add(column));
                let product = isa.multiply_words(isa.splat_word(*row_factors.add(row)), columns);
                isa.store_words(isa.add_words(isa.load_words(sum), product), sum);
            }
        }
    }
}

impl Kernel for IntegerConv {
    fn name(&self) -> String {
        format!("conv int8 {}", self.matrix_unit.map_or(self.layer.unit.name(), |unit| unit.demands().name))
    }

    fn scratch_bytes(&self) -> usize {
        4 * MOST_ROWS * (SLAB + 1) + self.clipped_bytes() + self.block_bytes() + PIECE
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let tasks = self.tiling.tasks();
        // SAFETY: passed on to the caller; each task has results of its own.
        context.parallel(self.groups * tasks, |task, scratch| unsafe {
            self.task(context, task / tasks, task % tasks, scratch)
        });
    }
}

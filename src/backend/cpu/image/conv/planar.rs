//! Convolution of an image with few channels, in any layout: a network's first layer reads the caller's NCHW directly.
//!
//! The input rows of a band are copied into padded planes, in which each row of a window is a run of the left matrix.

use std::ops::Range;
use std::sync::Arc;

use super::{CostModel, Filters, PackedConv};
use crate::Result;
use crate::backend::cpu::gemm::{self, Arithmetic, Next, PackedMatrices, PackedShape, Rows};
use crate::backend::cpu::image::{Geometry, Images, Layer, inside};

/// Output rows that are computed from one copy.
const BAND_ROWS: usize = 4;

pub struct Planar {
    conv: PackedConv,
    strides: [isize; 4],
    /// Of a padded plane.
    height: usize,
    width: usize,
    runs: Vec<usize>,
}

fn shape(geometry: &Geometry) -> PackedShape {
    PackedShape {
        arithmetic: Arithmetic::Plain,
        count: 1,
        depth: geometry.channels * geometry.taps(),
        columns: geometry.filters,
    }
}

impl Planar {
    pub(super) fn suits(geometry: &Geometry) -> bool {
        let modest = geometry.window.iter().all(|window| window.span() <= 32 && window.stride <= 32);
        geometry.channels <= 4 && geometry.window[1].dilation == 1 && geometry.output[1] >= 4 && modest
    }

    pub(super) fn cycles(geometry: &Geometry, costs: &CostModel) -> f32 {
        let copy = geometry.batch * geometry.input[0] * geometry.input[1] * geometry.channels;
        copy as f32 + costs.product_cycles(&shape(geometry), geometry.pixels(), geometry.output[1])
    }

    pub(super) fn pack(filters: &Filters<'_>) -> Result<Arc<PackedMatrices>> {
        filters.pack_in_order(shape(&filters.dims.geometry))
    }

    pub(super) fn new(conv: PackedConv, strides: Option<[isize; 4]>) -> Self {
        let Geometry { input, output, window: [vertical, horizontal], channels, .. } = conv.dims.geometry;
        let dense = [input[0] * input[1] * channels, input[1] * channels, channels, 1].map(|stride| stride as isize);
        let height = (BAND_ROWS.min(output[0]) - 1) * vertical.stride + vertical.span();
        let width = (output[1] - 1) * horizontal.stride + horizontal.size;
        let run = |index: usize| (index / vertical.size * height + index % vertical.size * vertical.dilation) * width;
        let runs = (0..channels * vertical.size).map(run).collect();
        Self { conv, strides: strides.unwrap_or(dense), height, width, runs }
    }

    /// Fills the planes for some output rows of an image.
    ///
    /// # Safety
    /// `input` is the view that the strides describe, `rows` are at most a band, and `planes` has
    /// [`Layer::scratch_floats`].
    unsafe fn copy_planes(&self, input: *const f32, image: usize, rows: Range<usize>, planes: *mut f32) {
        let geometry = self.geometry();
        let [per_image, per_row, per_pixel, per_channel] = self.strides;
        let [vertical, horizontal] = &geometry.window;
        let top = vertical.source(rows.start, 0);
        let left = horizontal.source(0, 0);
        let columns = inside(left, 1, self.width, geometry.input[1]);
        for channel in 0..geometry.channels {
            for row in 0..(rows.len() - 1) * vertical.stride + vertical.span() {
                let y = top + row as isize;
                let start = planes.wrapping_add((channel * self.height + row) * self.width);
                // SAFETY: the caller vouches for the planes.
                let line = unsafe { std::slice::from_raw_parts_mut(start, self.width) };
                if !(0..geometry.input[0] as isize).contains(&y) || columns.is_empty() {
                    line.fill(0.0);
                    continue;
                }
                line[..columns.start].fill(0.0);
                line[columns.end..].fill(0.0);
                let x = left + columns.start as isize;
                let first = image as isize * per_image + y * per_row + x * per_pixel + channel as isize * per_channel;
                let line = &mut line[columns.clone()];
                // SAFETY: these pixels are inside the image.
                unsafe {
                    if per_pixel == 1 {
                        input.offset(first).copy_to_nonoverlapping(line.as_mut_ptr(), line.len());
                    } else {
                        for (value, x) in line.iter_mut().zip(0..) {
                            *value = *input.offset(first + x * per_pixel);
                        }
                    }
                }
            }
        }
    }
}

impl Layer for Planar {
    fn name(&self) -> String {
        "conv planar".into()
    }

    fn geometry(&self) -> &Geometry {
        &self.conv.dims.geometry
    }

    fn scratch_floats(&self) -> usize {
        self.geometry().channels * self.height * self.width
    }

    fn cycles(&self) -> usize {
        self.conv.cycles
    }

    fn weight_bytes(&self) -> usize {
        self.conv.weights.shape().bytes()
    }

    unsafe fn rows(&self, images: &Images, mut rows: Range<usize>, scratch: *mut f32) {
        let PackedConv { target, weights, epilogue, .. } = &self.conv;
        let Geometry { output: [height, width], window: [vertical, horizontal], filters, .. } = *self.geometry();
        let mut panels = weights.panels(0, 0..filters);
        panels.next = Next::Floats(panels.start, 0);
        while !rows.is_empty() {
            let y = rows.start % height;
            let count = rows.len().min(height - y).min(BAND_ROWS);
            // SAFETY: passed on to the caller.
            unsafe {
                self.copy_planes(images.input, rows.start / height, y..y + count, scratch);
                for row in 0..count {
                    let start = scratch.add(row * vertical.stride * self.width);
                    let pixel = (rows.start + row) * width;
                    let left = Rows { start, pitch: horizontal.stride, count: width, runs: &self.runs };
                    gemm::multiply(target.simd, left, panels, epilogue.sink(images).at(pixel, 0));
                    epilogue.complete(target.simd, images, (pixel..pixel + width).into(), 0..filters);
                }
            }
            rows.start += count;
        }
    }
}

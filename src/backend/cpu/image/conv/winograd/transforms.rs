//! Takes rows of tiles from the input into a block's slots, and from the slots into the output.

use super::super::PackedConv;
use super::super::epilogue::Pixels;
use super::passes::{Level, Pass};
use super::tiling::TileRow;
use super::{Block, Winograd};
use crate::backend::cpu::gemm::PANEL;
use crate::backend::cpu::image::{Images, inside};
use crate::graph::Window;

/// Channels that are transformed together.
pub const CHUNK: usize = 64;

impl Winograd {
    /// Transforms the input of a row of tiles: down the columns that it spans, and then along each tile's rows.
    ///
    /// # Safety
    /// The images hold the tiles, which belong to the block. Their places in its slots are this thread's, and so is
    /// `halfway`, of [`Self::working_floats`].
    pub(super) unsafe fn forward(&self, images: &Images, block: &Block, tile_row: &TileRow, halfway: *mut f32) {
        let PackedConv { target, dims, .. } = &self.conv;
        let [vertical, horizontal] = &self.tiling.0;
        let geometry = &dims.geometry;
        let channels = dims.channels();
        let span = horizontal.span(tile_row.tiles.len());
        let left = horizontal.window.source(tile_row.first[1], 0);
        let row_step = vertical.window.stride * vertical.grids;
        let columns = inside(left, horizontal.grids, span, geometry.input[1]);
        let slots = block
            .slots
            .wrapping_add(self.lead * self.slot + (tile_row.tiles.start - block.tiles.start) * self.blocking.pitch);
        for phase in 0..vertical.phases {
            let top = vertical.window.source(tile_row.first[0], phase);
            let rows = inside(top, row_step, vertical.points, geometry.input[0]);
            let pixel = ((tile_row.image * geometry.input[0]) as isize + top) * geometry.input[1] as isize + left;
            let pixel = pixel + (columns.start * horizontal.grids) as isize;
            for channel in (0..channels).step_by(CHUNK) {
                let width = CHUNK.min(channels - channel);
                let first = pixel * geometry.channels as isize + (block.group * channels + channel) as isize;
                let pixel_step = horizontal.grids * geometry.channels;
                let line = span * width;
                let joined = if pixel_step == width { columns.len().max(1) } else { 1 };
                let down = Pass {
                    source: images.input.wrapping_offset(first),
                    outer: Level { count: 1, source: 0, target: 0 },
                    inner: Level { count: columns.len() / joined, source: pixel_step, target: width },
                    along: Level {
                        count: vertical.points,
                        source: row_step * geometry.input[1] * geometry.channels,
                        target: line,
                    },
                    width: joined * width,
                };
                // SAFETY: only pixels inside the image are read; the caller vouches for the scratch space.
                unsafe {
                    for padding in [0..columns.start, columns.end..span].into_iter().filter(|range| !range.is_empty()) {
                        for point in 0..vertical.points {
                            halfway.add(point * line + padding.start * width).write_bytes(0, padding.len() * width);
                        }
                    }
                    down.forward(target.simd, rows.clone(), halfway.add(columns.start * width));
                    let Window { stride, dilation, .. } = horizontal.window;
                    let joined = if width == channels && dilation == 1 { horizontal.phases } else { 1 };
                    for column in (0..horizontal.phases).step_by(joined) {
                        let across = Pass {
                            source: halfway.add(column * dilation * width),
                            outer: Level {
                                count: vertical.points,
                                source: line,
                                target: horizontal.points * self.slot,
                            },
                            inner: Level {
                                count: tile_row.tiles.len(),
                                source: horizontal.outputs * stride * width,
                                target: self.blocking.pitch,
                            },
                            along: Level { count: horizontal.points, source: stride * width, target: self.slot },
                            width: joined * width,
                        };
                        let at = (phase * horizontal.phases + column) * channels + channel;
                        across.forward(target.simd, 0..horizontal.points, slots.add(at));
                    }
                }
            }
        }
    }

    /// Interpolates the output of a row of tiles: down each tile's columns, and then along its rows.
    ///
    /// # Safety
    /// As for [`Self::forward`]. The block's products are complete, and the tiles' outputs are this thread's.
    pub(super) unsafe fn backward(&self, images: &Images, block: &Block, tile_row: &TileRow, halfway: *mut f32) {
        let PackedConv { target, dims, epilogue, .. } = &self.conv;
        let [vertical, horizontal] = &self.tiling.0;
        let [height, width] = dims.geometry.output;
        let pitch = self.blocking.pitch;
        let tiles = tile_row.outputs[1].div_ceil(horizontal.outputs);
        let pixel = (tile_row.image * height + tile_row.first[0]) * width + tile_row.first[1];
        let line = tiles * horizontal.points;
        let filters = block.group * dims.filters()..(block.group + 1) * dims.filters();
        let chunk = pitch.min(CHUNK);
        // SAFETY: only pixels inside the output are written; the caller vouches for the scratch space.
        unsafe {
            for filter in (0..filters.len()).step_by(CHUNK) {
                let count = CHUNK.min(filters.len() - filter);
                let down = Pass {
                    source: block.slots.add((tile_row.tiles.start - block.tiles.start) * pitch + filter),
                    outer: Level { count: horizontal.points, source: self.slot, target: 1 },
                    inner: Level { count: tiles, source: pitch, target: horizontal.points },
                    along: Level { count: vertical.points, source: horizontal.points * self.slot, target: line },
                    width: count.next_multiple_of(PANEL),
                };
                down.backward(target.simd, vertical.outputs, halfway, chunk);
                let across = Pass {
                    source: halfway,
                    outer: Level { count: tile_row.outputs[0], source: line * chunk, target: vertical.grids * width },
                    inner: Level {
                        count: tiles,
                        source: horizontal.points * chunk,
                        target: horizontal.outputs * horizontal.grids,
                    },
                    along: Level { count: horizontal.points, source: chunk, target: horizontal.grids },
                    width: count,
                };
                let sink = epilogue.sink(images).at(pixel, filters.start + filter);
                across.backward_into_sink(target.simd, horizontal.outputs, tile_row.outputs[1], sink);
            }
            for row in 0..tile_row.outputs[0] {
                let pixels = Pixels {
                    first: pixel + row * vertical.grids * width,
                    count: tile_row.outputs[1],
                    step: horizontal.grids,
                };
                epilogue.complete(target.simd, images, pixels, filters.clone());
            }
        }
    }
}

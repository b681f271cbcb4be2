//! Lays the codes under each window out as a row of a matrix.

use std::ops::Range;

use crate::backend::cpu::image::Geometry;

/// Runs are copied in pieces of so many bytes, the last of which may reach past the run's end.
pub const PIECE: usize = 32;

/// The images of one group of a convolution.
pub struct Patches<'a> {
    pub geometry: &'a Geometry,
    /// The group's first channel of the first pixel, and the end of all images.
    pub start: *const u8,
    pub end: *const u8,
    pub group_channels: usize,
    pub zero_point: u8,
}

impl Patches<'_> {
    /// Writes a row for each pixel of the output, in order.
    ///
    /// # Safety
    /// The images are valid, and the target has room for the rows and a [`PIECE`] more.
    #[inline(always)]
    pub unsafe fn gather(&self, pixels: Range<usize>, mut target: *mut u8, pitch: usize) {
        let [height, width] = self.geometry.output;
        let mut line = pixels.start / width;
        let mut x = pixels.start % width;
        let mut left = pixels.len();
        while left > 0 {
            let count = left.min(width - x);
            // SAFETY: passed on to the caller.
            unsafe { self.gather_line(line / height, line % height, x..x + count, target, pitch) };
            target = target.wrapping_add(count * pitch);
            left -= count;
            line += 1;
            x = 0;
        }
    }

    /// # Safety
    /// As for [`Self::gather`].
    #[inline(always)]
    unsafe fn gather_line(&self, image: usize, y: usize, columns: Range<usize>, target: *mut u8, pitch: usize) {
        let Geometry { input: [height, width], window: [vertical, horizontal], channels, .. } = *self.geometry;
        let tap_bytes = self.group_channels;
        let line_bytes = horizontal.size * tap_bytes;
        let taps_adjoin = horizontal.dilation == 1 && tap_bytes == channels;
        let lines = self.geometry.taps_inside(0, y);
        let first_line = self
            .start
            .wrapping_offset(((image * height) as isize + vertical.source(y, 0)) * (width * channels) as isize);
        let line_pitch = vertical.dilation * width * channels;
        // Whether each window that lies inside the image is one piece for each of its lines, as in a first layer.
        let last_line_end = first_line.wrapping_add((vertical.size - 1) * line_pitch + width * channels);
        let has_short_lines = taps_adjoin
            && line_bytes <= PIECE
            && lines.len() == vertical.size
            && last_line_end.wrapping_add(PIECE) <= self.end;
        for (row, x) in columns.enumerate() {
            let left = horizontal.source(x, 0);
            let corner = first_line.wrapping_offset(left * channels as isize);
            let row = target.wrapping_add(row * pitch);
            if has_short_lines && left >= 0 && left as usize + horizontal.size <= width {
                for line in 0..vertical.size {
                    // SAFETY: the images go on for a piece after the last line.
                    unsafe {
                        row.add(line * line_bytes).copy_from_nonoverlapping(corner.add(line * line_pitch), PIECE)
                    };
                }
                continue;
            }
            let taps = self.geometry.taps_inside(1, x);
            // SAFETY: only taps inside the image are read, and each run is written after those that it may overlap.
            unsafe {
                self.pad(row, lines.start * line_bytes);
                for line in lines.clone() {
                    let source = corner.wrapping_add(line * line_pitch);
                    let run = row.add(line * line_bytes);
                    if taps_adjoin && taps.len() == horizontal.size {
                        self.copy(source, run, line_bytes);
                        continue;
                    }
                    self.pad(run, taps.start * tap_bytes);
                    for tap in taps.clone() {
                        let source = source.wrapping_add(tap * horizontal.dilation * channels);
                        self.copy(source, run.add(tap * tap_bytes), tap_bytes);
                    }
                    self.pad(run.add(taps.end * tap_bytes), line_bytes - taps.end * tap_bytes);
                }
                self.pad(row.add(lines.end * line_bytes), (vertical.size - lines.end) * line_bytes);
            }
        }
    }

    /// # Safety
    /// `len` bytes of the images lie at `source`, and the target has room for a [`PIECE`] more.
    #[inline(always)]
    unsafe fn copy(&self, source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: whole pieces are read only where the images go on.
        unsafe {
            if len <= PIECE && source.wrapping_add(PIECE) <= self.end {
                target.copy_from_nonoverlapping(source, PIECE);
            } else {
                target.copy_from_nonoverlapping(source, len);
            }
        }
    }

    /// # Safety
    /// The target has room for `len` bytes and a [`PIECE`] more.
    #[inline(always)]
    unsafe fn pad(&self, target: *mut u8, len: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            if len > PIECE {
                target.write_bytes(self.zero_point, len);
            } else if len > 0 {
                target.write_bytes(self.zero_point, PIECE);
            }
        }
    }
}

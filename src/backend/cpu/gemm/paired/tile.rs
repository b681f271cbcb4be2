//! Prepares the rows of a tile for paired arithmetic, and forms its sums.

use super::super::grid::Prefetcher;
use super::super::prepared::{F32x16, Operands};
use super::super::{PANEL, PREPARED_ROWS, Rows, Sink, each_of_tile};
use super::{CHUNK, HEADER, ORDINARY_SQUARES, WIDTH, balance, chunk_width};
use crate::backend::cpu::simd::{Avx512, Isa, Vector, outlined};

/// Copies a row into its chunks, multiplied by the factors, and gives sums of their squares.
///
/// # Safety
/// The row has `depth` floats, and the factors and the chunks reach to the end of its last chunk.
#[inline(always)]
unsafe fn spread(isa: Avx512, row: *const f32, factors: *const f32, depth: usize, chunks: Chunks) -> F32x16 {
    let mut squares = [isa.zero(); 3];
    let mut target = chunks.first;
    let mut start = 0;
    // SAFETY: the caller vouches for `depth` activations, and for factors and chunks up to a whole one.
    unsafe {
        macro_rules! chunk {
            (|$member:ident| $load:expr) => {
                for ($member, squares) in squares.iter_mut().enumerate() {
                    let value = $load * isa.load(factors.add(start + $member * WIDTH));
                    value.store(target.add($member * WIDTH));
                    *squares = value.mul_add(value, *squares);
                }
            };
        }
        while start + CHUNK <= depth {
            chunk!(|member| isa.load(row.add(start + member * WIDTH)));
            start += CHUNK;
            target = target.wrapping_add(chunks.pitch);
        }
        let rest = depth % CHUNK;
        let width = chunk_width(rest, 0);
        if rest > 0 {
            chunk!(|member| {
                let count = width.min(rest.saturating_sub(member * width));
                isa.load_partial(row.wrapping_add(start + member * width), count)
            });
        }
    }
    squares[0] + squares[1] + squares[2]
}

/// The chunks of one row within its tile.
#[derive(Clone, Copy)]
struct Chunks {
    first: *mut f32,
    pitch: usize,
    count: usize,
}

impl Chunks {
    #[inline(always)]
    fn starts(self) -> impl Iterator<Item = *mut f32> {
        (0..self.count).map(move |chunk| self.first.wrapping_add(chunk * self.pitch))
    }

    /// Scales the chunks, and gives sums of `x y`.
    ///
    /// # Safety
    /// The chunks have been filled, and are this thread's.
    #[inline(always)]
    unsafe fn scale(self, isa: Avx512, factor: f32) -> F32x16 {
        let factor = isa.splat(factor);
        let mut products = isa.zero();
        for chunk in self.starts() {
            let mut members = [isa.zero(); 3];
            for (member, value) in members.iter_mut().enumerate() {
                // SAFETY: passed on to the caller.
                unsafe {
                    *value = isa.load(chunk.add(member * WIDTH)) * factor;
                    value.store(chunk.add(member * WIDTH));
                }
            }
            products = members[0].mul_add(members[1], products);
        }
        products
    }

    /// The scale and its inverse for a row that is zero, or whose mean square has left the range of floats.
    ///
    /// # Safety
    /// The chunks have been filled.
    #[inline(always)]
    unsafe fn balance(self, isa: Avx512, mean_square: f32, depth: usize) -> (f32, f32) {
        let with_gain = |gain: f32| {
            let mut squares = isa.zero();
            outlined!(isa, {
                for members in self.starts().flat_map(|chunk| (0..3).map(move |at| chunk.wrapping_add(at * WIDTH))) {
                    // SAFETY: passed on to the caller.
                    let value = unsafe { isa.load(members) } * isa.splat(gain);
                    squares = value.mul_add(value, squares);
                }
                squares.sum() / depth as f32
            })
        };
        balance(mean_square, with_gain)
    }
}

/// The rows of a tile that is being prepared.
#[derive(Clone, Copy)]
pub struct Tile {
    pub start: *mut f32,
    pub rows: usize,
    pub depth: usize,
}

impl Tile {
    #[inline(always)]
    fn chunks(self, row: usize) -> Chunks {
        let first = self.start.wrapping_add(WIDTH + row * CHUNK);
        Chunks { first, pitch: self.rows * CHUNK, count: self.depth.div_ceil(CHUNK) }
    }

    /// The first half of preparing: takes in the rows, and leaves the sums of their squares in the header.
    ///
    /// # Safety
    /// The rows are `depth` long, and the tile has room for them.
    #[inline(always)]
    pub unsafe fn fill(self, isa: Avx512, rows: Rows<'_>, factors: *const f32) {
        let mut squares = [isa.splat(1.0); PREPARED_ROWS];
        // SAFETY: passed on to the caller.
        unsafe {
            for (row, sum) in squares[..self.rows].iter_mut().enumerate() {
                *sum = spread(isa, rows.start.add(row * rows.pitch), factors, self.depth, self.chunks(row));
            }
            F32x16::sums_of_eight(squares).store(self.start);
        }
    }

    /// The second half: scales the rows, and completes the header.
    ///
    /// # Safety
    /// The tile has been filled.
    #[inline(always)]
    pub unsafe fn normalize(self, isa: Avx512) {
        let mut sums = [isa.zero(); PREPARED_ROWS];
        let mut inverses = [0.0; WIDTH];
        let least = isa.splat(ORDINARY_SQUARES.start);
        let most = isa.splat(ORDINARY_SQUARES.end);
        // SAFETY: passed on to the caller.
        unsafe {
            let squares = isa.load(self.start) * isa.splat((self.depth as f32).recip());
            let mut scales = squares.power_of_two_near_root();
            scales.inverse_of_power_of_two().write(&mut inverses);
            if least.less_equal(squares) & squares.less(most) != !0 {
                let mut lanes = [0.0; WIDTH];
                squares.write(&mut lanes);
                for row in 0..self.rows {
                    (lanes[row], inverses[row]) = self.chunks(row).balance(isa, lanes[row], self.depth);
                    lanes[PREPARED_ROWS + row] = lanes[row];
                }
                scales = isa.read(&lanes);
            }
            for (row, sum) in sums[..self.rows].iter_mut().enumerate() {
                *sum = self.chunks(row).scale(isa, inverses[row]);
            }
            F32x16::select(0xff, scales, (F32x16::sums_of_eight(sums) * scales).negated()).store(self.start);
        }
    }
}

/// The sums of a register tile, with their bias.
///
/// # Safety
/// The operands hold so many rows and panels.
#[inline(always)]
pub unsafe fn sums<const R: usize, const V: usize>(
    isa: Avx512,
    operands: Operands,
    sink: &Sink,
    ahead: &mut Prefetcher,
) -> [[F32x16; V]; R] {
    let Operands { tile, right: header, depth, .. } = operands;
    // SAFETY: passed on to the caller.
    unsafe {
        let mut sums = [operands.lines::<V>(isa, header); R];
        let mut right = header.add(HEADER * PANEL);
        let mut chunk = tile.add(WIDTH);
        let mut triples = depth.div_ceil(3);
        while triples > 0 {
            let width = triples.min(WIDTH);
            for index in 0..width {
                ahead.step::<true>();
                let left = |row: usize, member: usize| *chunk.add(row * CHUNK + member * WIDTH + index);
                let a = operands.lines::<V>(isa, right);
                let b = operands.lines::<V>(isa, right.add(PANEL));
                each_of_tile!(R, V, |row, vector| {
                    let x = isa.splat(left(row, 0));
                    let y = isa.splat(left(row, 1));
                    sums[row][vector] = (x + b[vector]).mul_add(y + a[vector], sums[row][vector]);
                });
                let c = operands.lines::<V>(isa, right.add(2 * PANEL));
                each_of_tile!(R, V, |row, vector| {
                    sums[row][vector] = isa.splat(left(row, 2)).mul_add(c[vector], sums[row][vector]);
                });
                right = right.add(3 * PANEL);
            }
            chunk = chunk.wrapping_add(R * CHUNK);
            triples -= width;
        }
        let scales = operands.lines::<V>(isa, header.add(PANEL));
        each_of_tile!(R, V, |row, vector| {
            let scale = isa.splat(*tile.add(row));
            let offset = isa.splat(*tile.add(PREPARED_ROWS + row));
            let bias = sink.bias(isa, vector * PANEL);
            sums[row][vector] = sums[row][vector].mul_add(scale, offset).mul_add(scales[vector], bias);
        });
        sums
    }
}

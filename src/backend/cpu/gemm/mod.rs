//! Products of rows of activations with matrices that are packed in panels of [`PANEL`] columns.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod matrices;
mod paired;
mod plain;
mod strided;

pub use matrices::{Matrices, Packer, Shape};
pub use strided::Strided;

use super::simd::{Isa, Simd, Vector, prefetch, with_isa};

/// Columns of a panel: one cache line, on every family of CPUs.
pub const PANEL: usize = 16;

/// The most rows of a tile in the arithmetics that prepare their rows.
const PREPARED_ROWS: usize = 16;

/// The floats of a right-hand matrix that are used by all rows before the next ones, which are fetched meanwhile.
const BLOCK_FLOATS: usize = 24 << 10;

/// How products are formed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    /// One multiply-add for each product.
    Plain,
    /// Two multiply-adds and two additions for three products, for cores with idle adders.
    Paired,
    /// Factors rounded to bfloat16, two products in one instruction.
    Bf16,
}

impl Arithmetic {
    pub fn runs_on(self, simd: Simd) -> bool {
        match self {
            Self::Plain => true,
            Self::Paired => simd.lanes() == PANEL,
            #[cfg(target_arch = "x86_64")]
            Self::Bf16 => bf16::is_available(simd),
            #[cfg(not(target_arch = "x86_64"))]
            Self::Bf16 => false,
        }
    }

    /// The most rows of a register tile.
    pub fn tile_rows(self, simd: Simd) -> usize {
        match self {
            Self::Plain => plain::tile_rows(simd.lanes()),
            Self::Paired | Self::Bf16 => PREPARED_ROWS,
        }
    }

    /// What follows a kernel's name in a profile.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Paired => " paired",
            Self::Bf16 => " bf16",
        }
    }
}

/// The left-hand matrix.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub start: *const f32,
    pub pitch: usize,
    pub count: usize,
    /// Each row consists of equally long runs at these offsets. Only plain arithmetic takes more than one.
    pub runs: &'a [usize],
}

impl Rows<'_> {
    pub fn new(start: *const f32, pitch: usize, count: usize) -> Self {
        Self { start, pitch, count, runs: &[0] }
    }
}

/// The right-hand matrix, or some of its panels.
#[derive(Clone, Copy)]
pub struct Panels {
    pub arithmetic: Arithmetic,
    pub start: *const f32,
    /// Floats from one panel to the next.
    pub pitch: usize,
    pub depth: usize,
    pub columns: usize,
    /// The panels that the thread will want after these.
    pub next: *const f32,
}

/// Where results go, and what happens to them on the way: `clamp(sum + bias + residual)`.
#[derive(Clone, Copy)]
pub struct Sink {
    pub output: *mut f32,
    pub pitch: usize,
    /// Null, or readable up to a whole panel.
    pub bias: *const f32,
    /// Null, or as many rows and columns as the output, which it may be.
    pub residual: *const f32,
    pub residual_pitch: usize,
    pub low: f32,
    pub high: f32,
}

impl Sink {
    /// Stores sums as they are.
    pub fn new(output: *mut f32, pitch: usize) -> Self {
        let (null, infinity) = (std::ptr::null(), f32::INFINITY);
        Self { output, pitch, bias: null, residual: null, residual_pitch: 0, low: -infinity, high: infinity }
    }

    /// The part that starts at this row and column.
    #[inline(always)]
    #[must_use]
    pub fn at(self, row: usize, column: usize) -> Self {
        let advance = |start: *const f32, by| if start.is_null() { start } else { start.wrapping_add(by) };
        Self {
            output: self.output.wrapping_add(row * self.pitch + column),
            bias: advance(self.bias, column),
            residual: advance(self.residual, row * self.residual_pitch + column),
            ..self
        }
    }

    /// Fetches the places of a tile while its sums are still being formed.
    #[inline(always)]
    fn prefetch(&self, rows: usize, columns: usize) {
        prefetch_tile(self.output, self.pitch, rows, columns);
        if !self.residual.is_null() && self.residual != self.output {
            prefetch_tile(self.residual, self.residual_pitch, rows, columns);
        }
    }

    /// # Safety
    /// The column is within the bias's panels.
    #[inline(always)]
    pub unsafe fn bias<I: Isa>(&self, isa: I, column: usize) -> I::Vector {
        // SAFETY: passed on to the caller.
        if self.bias.is_null() { isa.zero() } else { unsafe { isa.load(self.bias.add(column)) } }
    }

    /// Finishes and stores up to `count` sums that include their bias.
    ///
    /// # Safety
    /// They lie within the output and the residual.
    #[inline(always)]
    pub unsafe fn store<I: Isa>(&self, isa: I, mut sums: I::Vector, row: usize, column: usize, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            if !self.residual.is_null() {
                sums = sums + isa.load_up_to(self.residual.add(row * self.residual_pitch + column), count);
            }
            let clamped = sums.at_least(isa.splat(self.low)).at_most(isa.splat(self.high));
            clamped.store_up_to(self.output.add(row * self.pitch + column), count);
        }
    }

    /// Finishes and stores a register tile whose sums include their bias, or as many rows and columns of it as exist.
    ///
    /// # Safety
    /// As for [`Sink::store`].
    #[inline(always)]
    pub unsafe fn store_tile<I: Isa, const R: usize, const V: usize>(
        self,
        isa: I,
        mut tile: [[I::Vector; V]; R],
        rows: usize,
        columns: usize,
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            if rows < R || columns < V * I::LANES {
                // A copy, so that the tile itself can stay in registers.
                let mut copy = [[isa.zero(); V]; R];
                each_of_tile!(R, V, |row, vector| copy[row][vector] = tile[row][vector]);
                return self.store_edge(isa, copy[..rows.min(R)].as_flattened(), V, columns);
            }
            if !self.residual.is_null() {
                each_of_tile!(R, V, |row, vector| {
                    let residual = isa.load(self.residual.add(row * self.residual_pitch + vector * I::LANES));
                    tile[row][vector] = tile[row][vector] + residual;
                });
            }
            let (low, high) = (isa.splat(self.low), isa.splat(self.high));
            each_of_tile!(R, V, |row, vector| {
                let target = self.output.add(row * self.pitch + vector * I::LANES);
                tile[row][vector].at_least(low).at_most(high).store(target);
            });
        }
    }

    #[inline(always)]
    unsafe fn store_edge<I: Isa>(self, isa: I, tile: &[I::Vector], width: usize, columns: usize) {
        for (row, sums) in tile.chunks_exact(std::hint::black_box(width)).enumerate() {
            for (&sums, column) in sums.iter().zip((0..columns).step_by(I::LANES)) {
                // SAFETY: passed on to the caller.
                unsafe { self.store(isa, sums, row, column, columns - column) };
            }
        }
    }
}

#[inline(always)]
fn prefetch_tile(start: *const f32, pitch: usize, rows: usize, columns: usize) {
    if rows <= 6 && columns <= PANEL {
        (0..rows).for_each(|row| prefetch(start.wrapping_add(row * pitch)));
    } else {
        prefetch_large_tile(start, pitch, rows, columns);
    }
}

/// Out of line, so that its many addresses take no registers from the product.
#[inline(never)]
fn prefetch_large_tile(start: *const f32, pitch: usize, rows: usize, columns: usize) {
    for line in 0..columns / PANEL {
        (0..rows).for_each(|row| prefetch(start.wrapping_add(row * pitch + line * PANEL)));
    }
}

macro_rules! each_of_tile {
    ($rows:expr, $vectors:expr, |$row:ident, $vector:ident| $body:expr) => {
        for $row in 0..$rows {
            for $vector in 0..$vectors {
                $body;
            }
        }
    };
}
use each_of_tile;

/// Evaluates `$body` with the constant `$name` equal to `$value`, which is one of the listed numbers.
macro_rules! specialize {
    ($value:expr => $name:ident in [$($number:literal),+] $body:expr) => {
        match $value {
            $($number => {
                const $name: usize = $number;
                $body
            })+
            other => unreachable!("no kernel for a size of {other}"),
        }
    };
}
pub(super) use specialize;

/// One register tile's rows against a block of panels.
struct Strip<'a> {
    rows: Rows<'a>,
    panels: Panels,
    sink: Sink,
    /// How many tiles of so many rows follow each other. Only plain arithmetic takes more than one.
    tiles: usize,
    /// Floats of each run of a row.
    run_length: usize,
    /// For its share of the next block.
    ahead: Lookahead,
    /// Whether rows are so few that weights must arrive about as fast as memory can deliver them.
    hurried: bool,
}

/// Fetches a stretch of memory in several streams at once. One stream leaves most of a core's bandwidth unused, since
/// the hardware runs only a few lines ahead of each.
#[derive(Clone, Copy)]
struct Lookahead {
    at: *const f32,
    /// Bytes between the streams, and from step to step.
    apart: usize,
    step: usize,
}

impl Lookahead {
    #[inline(always)]
    fn fetch(&self, streams: std::ops::Range<usize>) {
        for stream in streams {
            prefetch(self.at.wrapping_byte_add(stream * self.apart));
        }
    }

    #[inline(always)]
    fn advance(&mut self, steps: usize) {
        self.at = self.at.wrapping_byte_add(steps * self.step);
    }
}

/// Multiplies rows, as [`Matrices::prepare`] left them, by panels.
///
/// # Safety
/// All three describe valid memory of matching sizes, and the arithmetic runs on `simd`.
pub unsafe fn multiply(simd: Simd, rows: Rows<'_>, panels: Panels, sink: Sink) {
    let tiles = rows.count.div_ceil(panels.arithmetic.tile_rows(simd));
    let together = if panels.arithmetic == Arithmetic::Plain { plain::MAX_PANELS } else { 1 };
    let block = (BLOCK_FLOATS / panels.pitch).max(1).next_multiple_of(together);
    let hurried = tiles == 1;
    // How many streams the kernel fetches, and in how many steps it goes through a panel.
    let (streams, steps) = match panels.arithmetic {
        Arithmetic::Plain => (plain::streams(simd.lanes()), panels.depth),
        Arithmetic::Paired => (paired::streams(hurried), panels.depth.div_ceil(3)),
        Arithmetic::Bf16 => (3, panels.depth.div_ceil(2)),
    };
    // The same tiles as `part` gives, by which rows are prepared.
    let (run_length, height, taller) = (panels.depth / rows.runs.len(), rows.count / tiles, rows.count % tiles);
    for column in (0..panels.columns).step_by(block * PANEL) {
        let start = panels.start.wrapping_add(column / PANEL * panels.pitch);
        let columns = (panels.columns - column).min(block * PANEL);
        let floats = columns.div_ceil(PANEL) * panels.pitch;
        let next = if column + columns < panels.columns { start.wrapping_add(floats) } else { panels.next };
        let (share, calls) = (4 * floats / tiles, columns.div_ceil(PANEL) * steps);
        let ahead = Lookahead { at: next, apart: share / streams, step: (share / streams).div_ceil(calls).min(64) };
        let joined = panels.arithmetic == Arithmetic::Plain && plain::joins_tiles(simd.lanes(), columns, panels.depth);
        let mut tile = 0;
        while tile < tiles {
            let (first, count) = (tile * height + tile.min(taller), height + usize::from(tile < taller));
            let strip = Strip {
                rows: Rows { start: rows.start.wrapping_add(first * rows.pitch), count, ..rows },
                panels: Panels { start, columns, ..panels },
                sink: sink.at(first, column),
                tiles: if !joined {
                    1
                } else if tile < taller {
                    taller
                } else {
                    tiles - taller
                },
                run_length,
                ahead: Lookahead { at: next.wrapping_byte_add(share * tile), ..ahead },
                hurried,
            };
            tile += strip.tiles;
            // SAFETY: the strip lies within what the caller vouches for.
            unsafe {
                match panels.arithmetic {
                    Arithmetic::Plain => with_isa!(simd, |isa| plain::multiply(isa, &strip)),
                    Arithmetic::Paired => with_isa!(simd, |isa| paired::multiply(isa, &strip)),
                    #[cfg(target_arch = "x86_64")]
                    Arithmetic::Bf16 => bf16::multiply(simd, &strip),
                    #[cfg(not(target_arch = "x86_64"))]
                    Arithmetic::Bf16 => unreachable!("bfloat16 needs AVX-512"),
                }
            }
        }
    }
}

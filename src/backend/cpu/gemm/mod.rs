//! Products of rows of activations with matrices that are packed in panels of [`PANEL`] columns.

#[cfg(target_arch = "x86_64")]
mod bf16;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod bf16_amx;
#[cfg(target_arch = "aarch64")]
mod f16;
mod grid;
mod matrices;
mod microkernel;
mod paired;
#[cfg(target_arch = "x86_64")]
mod prepared;
mod rounding;
mod sink;
mod strided;
mod tiles;

pub use matrices::{PackedMatrices, PackedShape, Packer};
pub use sink::Sink;
pub use strided::Strided;
pub use tiles::RowTiles;

use self::grid::{Grid, Prefetcher};
use super::simd::{Simd, with_isa};

/// Columns of a panel: one cache line, on every family of CPUs.
pub const PANEL: usize = 16;

/// The most rows of a tile in paired and bf16 arithmetic.
const PREPARED_ROWS: usize = 8;

/// A step of AMX reads so much that it takes this many steps of the prefetcher.
const AMX_FETCHES: usize = 6;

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
    /// The same factors in AMX's tiles.
    Bf16Amx,
    /// Factors rounded to float16, and summed as such over short stretches, in twice as many lanes of NEON.
    F16,
}

impl Arithmetic {
    pub fn runs_on(self, simd: Simd) -> bool {
        match self {
            Self::Plain => true,
            Self::Paired => simd.lanes() == PANEL,
            #[cfg(target_arch = "x86_64")]
            Self::Bf16 => bf16::is_available(simd),
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Bf16Amx => bf16_amx::is_available(simd),
            #[cfg(target_arch = "aarch64")]
            Self::F16 => f16::is_available(simd),
            _ => false,
        }
    }

    /// Whether its factors have 16 bits.
    pub fn is_narrow(self) -> bool {
        matches!(self, Self::Bf16 | Self::Bf16Amx | Self::F16)
    }

    /// The depth of its operands is padded with zeros to a multiple of this.
    pub fn depth_step(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Paired => 3,
            Self::Bf16 => 2,
            Self::Bf16Amx => 32,
            Self::F16 => 4,
        }
    }

    /// Whether it has a tile for so few columns.
    pub fn suits(self, columns: usize) -> bool {
        self == Self::Plain || columns > PANEL
    }

    /// The steps in which a kernel goes through a panel of this depth.
    fn steps(self, depth: usize) -> usize {
        let steps = depth.div_ceil(self.depth_step());
        if self == Self::Bf16Amx { AMX_FETCHES * steps } else { steps }
    }

    /// What follows a kernel's name in a profile.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Paired => " paired",
            Self::Bf16 => " bf16",
            Self::Bf16Amx => " bf16 amx",
            Self::F16 => " f16",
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
    /// The panels of the whole matrix.
    pub in_matrix: usize,
    /// Whether some cache is likely to hold them.
    pub are_cached: bool,
    /// What the thread will want after these.
    pub next: Next,
}

/// Memory that is fetched into the cache during a product.
#[derive(Clone, Copy)]
pub enum Next {
    /// The start of further panels of the same size.
    Panels(*const f32),
    /// A start, and a number of floats.
    Floats(*const f32, usize),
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

/// Multiplies rows, as [`PackedMatrices::prepare`] left them, by panels.
///
/// # Safety
/// All three describe valid memory of matching sizes, and the arithmetic runs on `simd` and suits the columns.
pub unsafe fn multiply(simd: Simd, rows: Rows<'_>, panels: Panels, sink: Sink) {
    let arithmetic = panels.arithmetic;
    let row_tiles = RowTiles::new(arithmetic, simd, rows.count, panels.in_matrix);
    let mut first = 0;
    let total = panels.columns.div_ceil(PANEL);
    // A single tile leaves no time for prefetches, and its own loads keep up unless it must wait for main memory.
    let is_streaming = row_tiles.tiles == 1 && (arithmetic == Arithmetic::Plain || panels.are_cached);
    let is_small = total * panels.pitch <= BLOCK_FLOATS;
    let block = if is_small { total } else { (BLOCK_FLOATS / panels.pitch).max(1).next_multiple_of(row_tiles.width) };
    while first < total {
        let end = if first + block + 1 < total { first + block } else { total };
        let (next, floats) = match panels.next {
            _ if is_streaming => (panels.start, 0),
            _ if end < total => (panels.start.wrapping_add(end * panels.pitch), (end - first) * panels.pitch),
            Next::Panels(next) => (next, (end - first) * panels.pitch),
            Next::Floats(next, floats) => (next, floats),
        };
        let steps = row_tiles.tiles * arithmetic.steps(panels.depth) * ((end - first) / row_tiles.width).max(1);
        let mut ahead = Prefetcher::new(next, floats, steps);
        while first < end {
            let start = panels.start.wrapping_add(first * panels.pitch);
            let columns = panels.columns - first * PANEL;
            let (width, groups) = row_tiles.next_columns(end - first, columns);
            for (tile, tiles) in row_tiles.heights() {
                let grid = Grid {
                    rows: Rows { start: rows.start.wrapping_add(tile.start * rows.pitch), count: tile.len(), ..rows },
                    panels: Panels { start, columns, ..panels },
                    sink: sink.at(tile.start, first * PANEL),
                    tiles,
                    width,
                    groups,
                };
                // SAFETY: the grid lies within what the caller vouches for.
                unsafe {
                    match (arithmetic, simd) {
                        (Arithmetic::Plain, _) => with_isa!(simd, |isa| microkernel::multiply(isa, &grid, &mut ahead)),
                        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
                        (Arithmetic::Bf16Amx, Simd::Avx512(isa)) => bf16_amx::multiply(isa, &grid, &mut ahead),
                        #[cfg(target_arch = "aarch64")]
                        (Arithmetic::F16, Simd::Neon(isa)) => f16::multiply(isa, &grid, &mut ahead),
                        #[cfg(target_arch = "x86_64")]
                        (_, Simd::Avx512(isa)) => prepared::multiply(isa, &grid, &mut ahead),
                        _ => unreachable!("{arithmetic:?} does not run on {simd:?}"),
                    }
                }
            }
            first += width * groups;
        }
    }
}

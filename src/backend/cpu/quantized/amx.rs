//! The int8 GEMM on Intel's AMX: tiles of 16 rows by 16 filters, 64 deep. Its weights are the strips of AVX-512 VNNI.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

use super::SLAB;
use super::gemm::Product;
use crate::backend::cpu::simd::prefetch;

pub(super) const TILE_ROWS: usize = 16;
pub const TILE_DEPTH: usize = 64;
const TILE_FILTERS: usize = 16;
/// Layers with shorter filters are small enough to stay in the cache.
const LEAST_PREFETCHED_DEPTH: usize = 512;

/// Proof that the CPU has AMX for int8, and that the process may use it.
#[derive(Clone, Copy)]
pub struct Amx(());

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

static WHOLE_TILES: Configuration = Configuration {
    palette: 1,
    reserved: [0; 15],
    row_bytes: [64, 64, 64, 64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0],
    rows: [16, 16, 16, 16, 16, 16, 16, 16, 0, 0, 0, 0, 0, 0, 0, 0],
};

impl Amx {
    /// Asks Linux for the tiles' state, which it refuses if a thread's signal stack is too small for that.
    /// Only for a CPU with AVX-512, which has the leaf of `cpuid` that is read.
    pub fn request() -> Option<Self> {
        use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
        const TILE_AND_INT8: u32 = 0b11 << 24;
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        const UNKNOWN: u8 = 2;
        // Not a lock, which a fork could leave shut. `cpuid` takes microseconds under a hypervisor.
        static IS_GRANTED: AtomicU8 = AtomicU8::new(UNKNOWN);
        if IS_GRANTED.load(Relaxed) == UNKNOWN {
            // SAFETY: neither call touches memory.
            let is_granted = unsafe {
                __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8
                    && libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0
            };
            IS_GRANTED.store(is_granted.into(), Relaxed);
        }
        (IS_GRANTED.load(Relaxed) == 1).then_some(Self(()))
    }

    /// Readies this thread's tile registers.
    pub fn configure(self) -> Tiles {
        // SAFETY: the process may use the tiles, and the configuration is a valid one.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &WHOLE_TILES, options(nostack, readonly, preserves_flags)) };
        Tiles(std::marker::PhantomData)
    }
}

/// This thread's tile registers, which the compiler never uses. Releasing them spares context switches their 8 kB.
pub struct Tiles(std::marker::PhantomData<*mut ()>);

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: the process may use the tiles.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}

macro_rules! load {
    ($tile:literal, $start:expr, $pitch:expr) => {
        asm!(concat!("tileloadd tmm", $tile, ", [{} + {} * 1]"), in(reg) $start, in(reg) $pitch,
            options(nostack, readonly, preserves_flags))
    };
}

macro_rules! store {
    ($tile:literal, $start:expr) => {
        asm!(concat!("tilestored [{} + {} * 1], tmm", $tile), in(reg) $start, in(reg) 4 * SLAB,
            options(nostack, preserves_flags))
    };
}

macro_rules! add_products {
    ($sums:literal, $rows:literal, $weights:literal) => {
        asm!(concat!("tdpbusd tmm", $sums, ", tmm", $rows, ", tmm", $weights), options(nostack, nomem, preserves_flags))
    };
}

impl Tiles {
    /// # Safety
    /// As for [`super::gemm::multiply`], with the count of rows rounded up to [`TILE_ROWS`], and a depth that is a
    /// multiple of [`TILE_DEPTH`].
    pub unsafe fn multiply(&self, product: Product) {
        let row_tiles = product.row_count.div_ceil(TILE_ROWS);
        let lines_ahead = if product.depth >= LEAST_PREFETCHED_DEPTH { TILE_FILTERS } else { 0 };
        for strip in (0..product.strips).step_by(2) {
            for tile in (0..row_tiles).step_by(2) {
                let part = Product {
                    rows: product.rows.wrapping_add(tile * TILE_ROWS * product.row_pitch),
                    weights: product.weights.wrapping_add(strip * product.strip_bytes),
                    initial: product.initial.wrapping_add(strip * TILE_FILTERS),
                    sums: product.sums.wrapping_add(tile * TILE_ROWS * SLAB + strip * TILE_FILTERS),
                    ..product
                };
                let ahead = part.weights.wrapping_add((2 + tile / 2) * product.strip_bytes);
                // SAFETY: passed on to the caller.
                unsafe { self.square(part, tile + 1 < row_tiles, strip + 1 < product.strips, ahead, lines_ahead) };
            }
        }
    }

    /// Up to two tiles of rows, in tiles 4 and 5, times up to two strips, in tiles 6 and 7. Each step fetches so many
    /// cache lines of a later strip.
    ///
    /// # Safety
    /// As for [`Self::multiply`].
    #[inline(always)]
    unsafe fn square(&self, product: Product, is_tall: bool, is_wide: bool, mut ahead: *const u8, lines_ahead: usize) {
        let Product { mut rows, row_pitch, mut weights, strip_bytes, initial, sums, .. } = product;
        let second_initial = initial.wrapping_add(if is_wide { TILE_FILTERS } else { 0 });
        // SAFETY: passed on to the caller.
        unsafe {
            load!(0, initial, 0usize);
            load!(1, second_initial, 0usize);
            load!(2, initial, 0usize);
            load!(3, second_initial, 0usize);
            for _ in 0..product.depth / TILE_DEPTH {
                for line in 0..lines_ahead {
                    prefetch(ahead.wrapping_add(64 * line).cast());
                }
                ahead = ahead.wrapping_add(64 * lines_ahead);
                load!(4, rows, row_pitch);
                load!(6, weights, 64usize);
                add_products!(0, 4, 6);
                if is_wide {
                    load!(7, weights.add(strip_bytes), 64usize);
                    add_products!(1, 4, 7);
                }
                if is_tall {
                    load!(5, rows.add(TILE_ROWS * row_pitch), row_pitch);
                    add_products!(2, 5, 6);
                    if is_wide {
                        add_products!(3, 5, 7);
                    }
                }
                rows = rows.add(TILE_DEPTH);
                weights = weights.add(TILE_DEPTH * TILE_FILTERS);
            }
            store!(0, sums);
            if is_wide {
                store!(1, sums.add(TILE_FILTERS));
            }
            if is_tall {
                store!(2, sums.add(TILE_ROWS * SLAB));
                if is_wide {
                    store!(3, sums.add(TILE_ROWS * SLAB + TILE_FILTERS));
                }
            }
        }
    }
}

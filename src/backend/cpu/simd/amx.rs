//! Intel's AMX: eight tile registers of up to 16 rows of 64 bytes, and products of whole tiles.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

pub(in crate::backend::cpu) const TILE_ROWS: usize = 16;
const ROW_BYTES: u16 = 64;

/// Proof that the CPU has AMX for int8 and bfloat16, and that the process may use it.
#[derive(Clone, Copy)]
pub struct Amx(());

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [[u16; 8]; 2],
    rows: [[u8; 8]; 2],
}

impl Amx {
    /// Asks Linux for the tiles' state, which it refuses if a thread's signal stack is too small for that.
    /// Only for a CPU with AVX-512, which has the leaf of `cpuid` that is read.
    pub fn request() -> Option<Self> {
        use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
        const TILES_INT8_AND_BF16: u32 = 0b1101 << 22;
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        const UNKNOWN: u8 = 2;
        // Not a lock, which a fork could leave shut. `cpuid` takes microseconds under a hypervisor.
        static IS_GRANTED: AtomicU8 = AtomicU8::new(UNKNOWN);
        if IS_GRANTED.load(Relaxed) == UNKNOWN {
            // SAFETY: neither call touches memory.
            let is_granted = unsafe {
                __cpuid_count(7, 0).edx & TILES_INT8_AND_BF16 == TILES_INT8_AND_BF16
                    && libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0
            };
            IS_GRANTED.store(is_granted.into(), Relaxed);
        }
        (IS_GRANTED.load(Relaxed) == 1).then_some(Self(()))
    }

    /// Readies this thread's tile registers for a square: rows in tiles 4 and 5, of these heights, times weights in
    /// tiles 6 and 7. The sums of the upper rows are tiles 0 and 1, and those of the lower ones 2 and 3.
    pub fn configure(self, heights: [usize; 2]) -> Tiles {
        let [upper, lower] = heights.map(|height| height.clamp(1, TILE_ROWS) as u8);
        let rows = [upper, upper, lower, lower, upper, lower, TILE_ROWS as u8, TILE_ROWS as u8];
        let configuration =
            Configuration { palette: 1, reserved: [0; 15], row_bytes: [[ROW_BYTES; 8], [0; 8]], rows: [rows, [0; 8]] };
        // SAFETY: the process may use the tiles, and the configuration is a valid one.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &configuration, options(nostack, readonly, preserves_flags)) };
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

/// Pitches are in bytes.
macro_rules! load {
    ($tile:literal, $start:expr, $pitch:expr) => {
        std::arch::asm!(concat!("tileloadd tmm", $tile, ", [{} + {} * 1]"), in(reg) $start, in(reg) $pitch,
            options(nostack, readonly, preserves_flags))
    };
}

macro_rules! store {
    ($tile:literal, $start:expr, $pitch:expr) => {
        std::arch::asm!(concat!("tilestored [{} + {} * 1], tmm", $tile), in(reg) $start, in(reg) $pitch,
            options(nostack, preserves_flags))
    };
}

/// One step of a square, with this instruction. The lower rows and the second weights are each an `Option`.
macro_rules! add_products {
    ($instruction:literal, [$upper:expr, $lower:expr], $row_pitch:expr, [$first:expr, $second:expr]) => {{
        $crate::backend::cpu::simd::amx::load!(4, $upper, $row_pitch);
        $crate::backend::cpu::simd::amx::load!(6, $first, 64usize);
        std::arch::asm!(concat!($instruction, " tmm0, tmm4, tmm6"), options(nostack, nomem, preserves_flags));
        if let Some(second) = $second {
            $crate::backend::cpu::simd::amx::load!(7, second, 64usize);
            std::arch::asm!(concat!($instruction, " tmm1, tmm4, tmm7"), options(nostack, nomem, preserves_flags));
        }
        if let Some(lower) = $lower {
            $crate::backend::cpu::simd::amx::load!(5, lower, $row_pitch);
            std::arch::asm!(concat!($instruction, " tmm2, tmm5, tmm6"), options(nostack, nomem, preserves_flags));
            if $second.is_some() {
                std::arch::asm!(concat!($instruction, " tmm3, tmm5, tmm7"), options(nostack, nomem, preserves_flags));
            }
        }
    }};
}
pub(crate) use {add_products, load, store};

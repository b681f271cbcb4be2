//! Instructions that multiply small matrices of bytes at once: AMX on Intel's cores, and `smmla` on Arm's.

use super::gemm::Product;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
use crate::backend::cpu::simd::amx::{Amx, TILE_ROWS, Tiles};
use crate::backend::cpu::simd::integers::DotUnit;

#[derive(Clone, Copy)]
pub enum MatrixUnit {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    Amx(Amx),
    #[cfg(target_arch = "aarch64")]
    I8mm(super::i8mm::I8mm),
}

/// What a unit asks of its operands.
pub struct Demands {
    pub name: &'static str,
    /// Filters are padded to a multiple of this.
    pub depth_step: usize,
    /// The weights of one filter that lie together in a strip.
    pub run: usize,
    /// It reads rows up to the next multiple of this.
    pub row_step: usize,
    /// With fewer rows the dot products are quicker, and can read the same strips.
    pub fewest_rows: usize,
}

/// A unit that this thread has made ready.
pub enum ReadyUnit {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    Amx(Tiles),
    #[cfg(target_arch = "aarch64")]
    I8mm(super::i8mm::I8mm),
}

#[allow(unused_variables, reason = "only some targets have a unit")]
impl MatrixUnit {
    /// The one that goes with these dot products, if it suits filters of this depth.
    pub fn detect(dot: DotUnit, depth: usize) -> Option<Self> {
        match dot {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            DotUnit::Avx512Vnni(_) if depth >= super::amx::TILE_DEPTH => Amx::request().map(Self::Amx),
            #[cfg(target_arch = "aarch64")]
            DotUnit::NeonDot(_) => super::i8mm::I8mm::detect().map(Self::I8mm),
            _ => None,
        }
    }

    pub fn demands(self) -> Demands {
        match self {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Amx(_) => {
                let depth_step = super::amx::TILE_DEPTH;
                Demands { name: "amx", depth_step, run: 4, row_step: TILE_ROWS, fewest_rows: TILE_ROWS / 2 }
            }
            #[cfg(target_arch = "aarch64")]
            Self::I8mm(_) => {
                use super::i8mm::{STEP, TILE_ROWS};
                Demands { name: "i8mm", depth_step: STEP, run: STEP, row_step: TILE_ROWS, fewest_rows: 0 }
            }
        }
    }

    pub fn ready(self) -> ReadyUnit {
        match self {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Amx(amx) => ReadyUnit::Amx(amx.configure([TILE_ROWS; 2])),
            #[cfg(target_arch = "aarch64")]
            Self::I8mm(unit) => ReadyUnit::I8mm(unit),
        }
    }
}

#[allow(unused_variables, reason = "only some targets have a unit")]
impl ReadyUnit {
    /// # Safety
    /// As for [`super::gemm::multiply`], with operands that meet the unit's [`Demands`].
    pub unsafe fn multiply(&self, product: Product) {
        match *self {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            // SAFETY: passed on to the caller.
            Self::Amx(ref tiles) => unsafe { super::amx::multiply(tiles, product) },
            #[cfg(target_arch = "aarch64")]
            // SAFETY: passed on to the caller.
            Self::I8mm(unit) => unsafe { unit.multiply(product) },
        }
    }
}

//! The inner loop of a matrix product on NEON, whose multiply-adds can take a factor from any lane of a register.
//!
//! One load then serves a row for four steps. Up to 24 sums and 6 rows leave two registers for weights, which take turns:
//! one loads while the other is multiplied, so that a core that runs in order does not wait.

use std::arch::aarch64::*;
use std::arch::asm;

/// The vectors of a tile's row, and the steps of one call.
const SIZE: usize = 4;

/// Takes four steps: of floats, or if `BYTES` of four signed bytes. `weights` gives the address for a step and a vector.
///
/// # Safety
/// `T` is a vector of NEON's, and `V` is [`SIZE`]. Each of the addresses has 16 bytes. `BYTES` needs `sdot`.
#[inline(always)]
pub unsafe fn lane_steps<T, const R: usize, const V: usize, const BYTES: bool>(
    sums: &mut [[T; V]; R],
    rows: [*const u8; R],
    weights: impl Fn(usize, usize) -> *const u8,
) {
    // SAFETY: passed on to the caller. The instructions touch only their registers, but count as reading memory, which
    // keeps the loads where they are written.
    unsafe {
        let sums = &mut *std::ptr::from_mut(sums).cast::<[[uint8x16_t; SIZE]; R]>();
        let mut next = vld1q_u8(weights(0, 0));
        let mut factors = [next; R];
        for (factors, row) in factors.iter_mut().zip(rows) {
            *factors = vld1q_u8(row);
        }
        macro_rules! step {
            ($lane:literal) => {
                for vector in 0..SIZE {
                    let current = next;
                    let following = SIZE.wrapping_mul($lane) + vector + 1;
                    if following < SIZE * SIZE {
                        next = vld1q_u8(weights(following / SIZE, following % SIZE));
                    }
                    for (sums, &factors) in sums.iter_mut().zip(&factors) {
                        if BYTES {
                            asm!(".arch_extension dotprod", concat!("sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[", $lane, "]"),
                                inout(vreg) sums[vector], in(vreg) current, in(vreg) factors,
                                options(nostack, preserves_flags));
                        } else {
                            asm!(concat!("fmla {0:v}.4s, {1:v}.4s, {2:v}.s[", $lane, "]"),
                                inout(vreg) sums[vector], in(vreg) current, in(vreg) factors,
                                options(nostack, preserves_flags));
                        }
                    }
                }
            };
        }
        step!(0);
        step!(1);
        step!(2);
        step!(3);
    }
}

//! Sorts integers that hold an element's rank above its position: all are distinct, so any sort of them is stable.

use super::{Dense, output_row};
use crate::backend::cpu::kernel::{Context, Kernel};
use crate::graph::DType;

pub struct Sort {
    pub descending: bool,
    pub dtype: DType,
    pub input: Dense,
    pub count: usize,
}

/// An integer that orders as the float does, with both zeros equal and NaN the greatest.
fn rank(x: f64) -> u64 {
    let bits = if x == 0.0 { 0 } else { x.to_bits() };
    if x.is_nan() { u64::MAX } else { bits ^ ((bits as i64 >> 63) as u64 | 1 << 63) }
}

impl Sort {
    /// # Safety
    /// As [`Kernel::run`], with `T` the input's type and `K` no larger than the scratch space allows.
    unsafe fn run_with<T: Copy + Sync, K: Ord + Copy + Into<u128>>(
        &self,
        context: &Context<'_>,
        key: impl Fn(T, usize) -> K + Sync,
        position_mask: u128,
    ) {
        // SAFETY: passed on to the caller.
        let (len, values) = (self.input.shape[1], unsafe { self.input.elements::<T>(context) });
        context.parallel_ranges(self.input.shape[0], 30 * len, |rows, scratch| {
            // SAFETY: the scratch space holds a key for each element of a row.
            let keys = unsafe { std::slice::from_raw_parts_mut(scratch.start::<K>(), len) };
            for row in rows {
                for ((slot, &x), at) in keys.iter_mut().zip(&values[row * len..]).zip(0..) {
                    *slot = key(x, at);
                }
                if self.count < len {
                    keys.select_nth_unstable(self.count);
                }
                keys[..self.count].sort_unstable();
                // SAFETY: each row belongs to one task.
                let positions = unsafe { output_row::<i64>(context, row, self.count) };
                for (at, &key) in positions.iter_mut().zip(&*keys) {
                    *at = (key.into() & position_mask) as i64;
                }
            }
        });
    }
}

impl Kernel for Sort {
    fn name(&self) -> String {
        "sort".into()
    }

    fn scratch_bytes(&self) -> usize {
        self.input.shape[1].saturating_mul(size_of::<u128>())
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // A float32 leaves the low 29 bits of its rank alike, which is room for the position.
        const SHORT: u64 = (1 << 29) - 1;
        let flip = if self.descending { u64::MAX } else { 0 };
        let long = |rank: u64, at: usize| u128::from(rank ^ flip) << 64 | at as u128;
        // SAFETY: passed on to the caller; each arm names the input's type.
        unsafe {
            match self.dtype {
                DType::F32 if self.input.shape[1] as u64 <= SHORT => {
                    self.run_with(context, |x: f32, at| (rank(x.into()) ^ flip) & !SHORT | at as u64, SHORT.into());
                }
                DType::F32 => self.run_with(context, |x: f32, at| long(rank(x.into()), at), u64::MAX.into()),
                DType::F64 => self.run_with(context, |x, at| long(rank(x), at), u64::MAX.into()),
                _ => self.run_with(context, |x: i64, at| long(x as u64 ^ 1 << 63, at), u64::MAX.into()),
            }
        }
    }
}

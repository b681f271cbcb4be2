//! Stable sorts of rows, and the selection of their first few elements.

use std::slice;

use super::{Dense, output_row, ranks};
use crate::backend::cpu::kernel::{Context, Kernel};
use crate::graph::DType;

/// Selecting is quicker than sorting all while less than one element in so many is wanted.
const SELECTED_SHARE: usize = 6;
/// The fewest further keys that are collected before the worst are dropped again.
const LEAST_SLACK: usize = 64;

pub struct Sort {
    pub descending: bool,
    pub dtype: DType,
    pub input: Dense,
    pub count: usize,
}

/// Writes the first positions in the order of ranks of 32 bits. `keys` has room for two for each element.
#[inline(always)]
fn order_narrow(ranks: impl ExactSizeIterator<Item = u32>, keys: &mut [u64], positions: &mut [i64]) {
    let len = ranks.len();
    let count = positions.len();
    if count >= len / SELECTED_SHARE {
        let (keys, spare) = keys.split_at_mut(len);
        for (position, (key, rank)) in keys.iter_mut().zip(ranks).enumerate() {
            *key = ranks::key(rank, position);
        }
        ranks::sort_in_position_order(keys, spare);
    } else {
        // Whenever the room is full the best stay, and the next best bounds all later candidates.
        let room = count + count.max(LEAST_SLACK);
        let mut bound = u64::MAX;
        let mut held = 0;
        for (position, rank) in ranks.enumerate() {
            let key = ranks::key(rank, position);
            keys[held] = key;
            held += usize::from(key < bound);
            if held == room {
                bound = *keys[..room].select_nth_unstable(count).1;
                held = count;
            }
        }
        ranks::sort_least(&mut keys[..held], count);
    }
    for (position, &key) in positions.iter_mut().zip(&*keys) {
        *position = ranks::position(key) as i64;
    }
}

impl Sort {
    /// Writes the first positions of one row.
    ///
    /// # Safety
    /// As [`Kernel::run`], and `scratch` is this thread's.
    unsafe fn order(&self, context: &Context<'_>, row: usize, scratch: *mut u64, positions: &mut [i64]) {
        let len = self.input.shape[1];
        let has_narrow_positions = u32::try_from(len).is_ok();
        let flip = if self.descending { u64::MAX } else { 0 };
        // SAFETY: each arm names the input's type, or one of its size. The scratch space has 16 bytes for each element.
        unsafe {
            let floats = || &self.input.elements::<f32>(context)[row * len..][..len];
            if self.dtype == DType::F32 && has_narrow_positions {
                let ranks = floats().iter().map(|&x| ranks::of_float(x) ^ flip as u32);
                return order_narrow(ranks, slice::from_raw_parts_mut(scratch, 2 * len), positions);
            }
            let words = self.input.start::<u64>(context).wrapping_add(row * len);
            let rank = |position: usize| match self.dtype {
                DType::F32 => u64::from(ranks::of_float(floats()[position])) ^ flip,
                DType::F64 => ranks::of_double(f64::from_bits(*words.add(position))) ^ flip,
                _ => *words.add(position) ^ 1 << 63 ^ flip,
            };
            // Masks and indices span little of their type.
            let least = (0..len).map(rank).min().unwrap_or(0);
            if has_narrow_positions && (0..len).all(|position| u32::try_from(rank(position) - least).is_ok()) {
                let ranks = (0..len).map(|position| (rank(position) - least) as u32);
                return order_narrow(ranks, slice::from_raw_parts_mut(scratch, 2 * len), positions);
            }
            let keys = slice::from_raw_parts_mut(scratch.cast::<u128>(), len);
            for (position, key) in keys.iter_mut().enumerate() {
                *key = u128::from(rank(position)) << 64 | position as u128;
            }
            ranks::sort_least(keys, self.count);
            for (position, &key) in positions.iter_mut().zip(&*keys) {
                *position = key as i64;
            }
        }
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
        let cycles = 4 * self.input.shape[1] + 30 * self.count;
        context.parallel_ranges(self.input.shape[0], cycles, |rows, scratch| {
            for row in rows {
                // SAFETY: passed on to the caller; each row belongs to one task.
                unsafe { self.order(context, row, scratch.start(), output_row(context, row, self.count)) };
            }
        });
    }
}

//! Scatters and running sums, in which each element may depend on the one before.

use std::ops::Add;

use super::{Dense, output_row};
use crate::backend::cpu::kernel::{Context, Kernel};
use crate::backend::cpu::map::{Class, Held, for_class};
use crate::graph::eval::ordering::scattered;
use crate::graph::{DType, ScatterOp};

pub struct Scatter {
    pub op: ScatterOp,
    pub dtype: DType,
    pub base: Dense,
    pub positions: Dense,
    pub updates: Dense,
}

impl Scatter {
    fn apply<T: Held>(&self, base: &[T], positions: &[i64], updates: &[T], result: &mut [T]) {
        result.copy_from_slice(base);
        for (&position, update) in positions.iter().zip(updates) {
            if let Some(element) = usize::try_from(position).ok().and_then(|position| result.get_mut(position)) {
                *element = match self.op {
                    ScatterOp::Replace => *update,
                    op => T::of(scattered(op, element.scalar(), update.scalar())),
                };
            }
        }
    }
}

impl Kernel for Scatter {
    fn name(&self) -> String {
        "scatter".into()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // SAFETY: positions are int64; the rest have the node's type, which is that of its class.
        unsafe {
            for_class!(Class::of(self.dtype), T => {
                let base = self.base.elements::<T>(context);
                let updates = self.updates.elements(context);
                self.apply(base, self.positions.elements(context), updates, output_row(context, 0, base.len()));
            });
        }
    }
}

pub struct CumulativeSum {
    pub dtype: DType,
    pub input: Dense,
}

/// Running sums over rows of `inner` values.
fn accumulate<T: Copy + Add<Output = T>>(values: &[T], inner: usize, sums: &mut [T]) {
    let (mut previous, rest) = sums.split_at_mut(inner);
    previous.copy_from_slice(&values[..inner]);
    if let [mut total] = *previous {
        for (sum, &value) in rest.iter_mut().zip(&values[1..]) {
            total = total + value;
            *sum = total;
        }
        return;
    }
    for (row, values) in rest.chunks_exact_mut(inner).zip(values[inner..].chunks_exact(inner)) {
        for ((sum, &before), &value) in row.iter_mut().zip(&*previous).zip(values) {
            *sum = before + value;
        }
        previous = row;
    }
}

impl CumulativeSum {
    /// # Safety
    /// As [`Kernel::run`], with `T` laid out as the node's type.
    unsafe fn run_as<T: Copy + Sync + Add<Output = T>>(&self, context: &Context<'_>) {
        let inner = self.input.shape[2];
        let block = self.input.shape[1] * self.input.shape[2];
        // SAFETY: passed on to the caller.
        let values = unsafe { self.input.elements::<T>(context) };
        context.parallel_ranges(self.input.shape[0], 3 * block, |blocks, _| {
            for number in blocks {
                // SAFETY: each block belongs to one task.
                let sums = unsafe { output_row::<T>(context, number, block) };
                accumulate(&values[number * block..][..block], inner, sums);
            }
        });
    }
}

impl Kernel for CumulativeSum {
    fn name(&self) -> String {
        "cumulative sum".into()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // SAFETY: passed on to the caller; each arm names the node's type.
        unsafe {
            match self.dtype {
                DType::F32 => self.run_as::<f32>(context),
                DType::F64 => self.run_as::<f64>(context),
                _ => self.run_as::<std::num::Wrapping<i64>>(context),
            }
        }
    }
}

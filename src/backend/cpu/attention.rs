//! Attention, a few queries of one head at a time, so that their scores never leave the cache.

use super::gemm::{self, PANEL, Rows, Sink, Strided};
use super::kernel::{Context, Kernel, Scratch, Target, even_range};
use super::rows::{exponentiate, keep_first};
use super::simd::{Isa, Simd, Vector, with_isa};
use crate::graph::{Layout, Node};

const BLOCK_QUERIES: usize = 24;

/// Its items are heads, through the whole batch, and then blocks of queries.
struct Attention {
    simd: Simd,
    scale: f32,
    /// Of the queries, keys, values and perhaps the mask.
    layouts: Vec<Layout>,
    /// Where the packed values, the scores and a copy of the queries start in the scratch space, and where it ends.
    offsets: [usize; 4],
}

pub fn prepare(node: &Node, scale: f32, target: Target) -> Box<dyn Kernel> {
    let keys = node.inputs[1].shape()[2];
    let depth = node.inputs[1].shape()[3];
    let width = node.inputs[2].shape()[3];
    let values = depth * keys.next_multiple_of(PANEL);
    let scores = values + keys * width.next_multiple_of(PANEL);
    let queries = scores + BLOCK_QUERIES * score_pitch(keys);
    let layouts = node.inputs.iter().map(|view| view.layout.clone()).collect();
    let offsets = [values, scores, queries, queries + BLOCK_QUERIES * depth];
    Box::new(Attention { simd: target.simd, scale, layouts, offsets })
}

/// An odd number of cache lines spreads the rows over the cache's sets.
fn score_pitch(keys: usize) -> usize {
    (keys.div_ceil(PANEL) | 1) * PANEL
}

impl Attention {
    fn blocks(&self) -> usize {
        self.layouts[0].shape[2].div_ceil(BLOCK_QUERIES)
    }

    /// Scales and masks one row of products, and gives the greatest score.
    ///
    /// # Safety
    /// `row` holds `keys` floats, rounded up to a whole panel, and the mask has `keys` floats at its stride.
    #[inline(always)]
    unsafe fn score<I: Isa>(&self, isa: I, row: *mut f32, keys: usize, mask: Option<(*const f32, isize)>) -> f32 {
        let mut scale = isa.splat(self.scale);
        let mut greatest = isa.splat(f32::NEG_INFINITY);
        // SAFETY: the caller vouches for both rows, and for the products up to a whole panel.
        unsafe {
            if let Some((mask, stride)) = mask.filter(|&(_, stride)| stride != 1) {
                for key in 0..keys {
                    *row.add(key) = *row.add(key) * self.scale + *mask.offset(key as isize * stride);
                }
                scale = isa.splat(1.0);
            }
            for at in (0..keys).step_by(I::LANES) {
                let added = match mask {
                    Some((mask, 1)) => isa.load_up_to(mask.add(at), keys - at),
                    _ => isa.zero(),
                };
                let scores = keep_first(isa, isa.load(row.add(at)).mul_add(scale, added), keys - at, f32::NEG_INFINITY);
                scores.store(row.add(at));
                greatest = greatest.at_least(scores);
            }
        }
        greatest.greatest()
    }

    /// # Safety
    /// As for [`Kernel::run`]. No other thread has this item.
    unsafe fn block(&self, context: &Context<'_>, item: usize, scratch: &mut Scratch) {
        let head = item / self.blocks();
        let heads = self.layouts[0].shape[1];
        let length = self.layouts[0].shape[2];
        let rows = even_range(length, self.blocks(), item % self.blocks());
        let matrix = |input: usize| Strided::of(context.input(input), &self.layouts[input], head);
        let queries = matrix(0).rows(rows.clone());
        let keys = matrix(1).transposed();
        let values = matrix(2);
        let mask = (self.layouts.len() > 3).then(|| matrix(3).rows(rows.clone()));
        let [count, width] = values.shape;
        let packed_keys = scratch.start::<f32>();
        let [packed_values, scores, copy, _] = self.offsets.map(|at| packed_keys.wrapping_add(at));
        let pitch = score_pitch(count);
        let sink =
            Sink::new(context.output(), heads * width).at(head / heads * length + rows.start, head % heads * width);
        // SAFETY: this block of the output is this thread's, and the scratch space has the size asked for.
        unsafe {
            if scratch.needs(head) {
                keys.pack(self.simd, packed_keys);
                values.pack(self.simd, packed_values);
            }
            gemm::multiply(self.simd, queries.as_left(copy), keys.panels(packed_keys), Sink::new(scores, pitch));
            // Each pass takes all rows, so that none waits for a result of its own.
            let results = &mut [0.0; BLOCK_QUERIES][..rows.len()];
            with_isa!(self.simd, |isa| {
                for (row, greatest) in results.iter_mut().enumerate() {
                    let mask = mask.map(|mask| (mask.at(row, 0), mask.strides[1]));
                    *greatest = self.score(isa, scores.add(row * pitch), count, mask);
                }
                for (row, result) in results.iter_mut().enumerate() {
                    let row = scores.add(row * pitch);
                    *result = exponentiate(isa, row, row, count, isa.splat(*result));
                }
            });
            gemm::multiply(self.simd, Rows::new(scores, pitch, rows.len()), values.panels(packed_values), sink);
            for (row, total) in results.iter().enumerate() {
                let mixed = std::slice::from_raw_parts_mut(sink.at(row, 0).output, width);
                let share = total.recip();
                for value in mixed.iter_mut() {
                    *value *= share;
                }
            }
        }
    }
}

impl Kernel for Attention {
    fn name(&self) -> String {
        "attention".into()
    }

    fn scratch_bytes(&self) -> usize {
        4 * self.offsets[3]
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let shape = &self.layouts[0].shape;
        let cycles = 200 + shape[2].min(BLOCK_QUERIES) * self.offsets[1] / PANEL;
        context.parallel_ranges(shape[0] * shape[1] * self.blocks(), cycles, |items, scratch| {
            for item in items {
                // SAFETY: passed on to the caller.
                unsafe { self.block(context, item, scratch) };
            }
        });
    }
}

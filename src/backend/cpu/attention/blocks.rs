//! Attention, a block of queries of one head at a time, so that their scores never leave the cache.

use super::{LINE_FLOATS, Operands};
use crate::backend::cpu::gemm::{self, PANEL, Panels, Rows, Sink, Strided};
use crate::backend::cpu::kernel::{Context, Kernel, Scratch, Target, even_range};
use crate::backend::cpu::rows::{each_vector, exponentiate, keep_first};
use crate::backend::cpu::simd::{Isa, Simd, Vector, prefetch, with_isa};

const BLOCK_QUERIES: usize = 24;
/// With no more keys than this, all operands are still in the second-level cache, and prefetches would only cost time.
const MOST_NEAR_KEY_FLOATS: usize = 40 << 10;

/// A key whose mask is this low has no weight beside one whose mask is above [`SHOWING`], whatever their likely scores.
const HIDING: f32 = -1e30;
const SHOWING: f32 = -1e29;

/// Its items are heads, through the whole batch, and then blocks of queries.
struct Attention {
    simd: Simd,
    operands: Operands,
    /// Where the packed values, the scores and a copy of the queries start in the scratch space, and where it ends.
    offsets: [usize; 4],
}

pub fn prepare(operands: Operands, target: Target) -> Box<dyn Kernel> {
    let keys = operands.most_keys();
    let values = operands.depth() * keys.next_multiple_of(PANEL);
    let scores = values + keys * operands.width().next_multiple_of(PANEL);
    let queries = scores + BLOCK_QUERIES * score_pitch(keys);
    let offsets = [values, scores, queries, queries + BLOCK_QUERIES * operands.depth()];
    Box::new(Attention { simd: target.simd, operands, offsets })
}

/// How many of the first keys have weight for some query. A causal mask leaves half of them, on average.
///
/// # Safety
/// The mask is valid.
#[inline(always)]
unsafe fn visible_keys(mask: Strided) -> usize {
    let [rows, keys] = mask.shape;
    let mut most = 0;
    for row in (0..rows).rev() {
        if most == keys || mask.strides[1] != 1 {
            return keys;
        }
        // SAFETY: passed on to the caller.
        let row = unsafe { std::slice::from_raw_parts(mask.at(row, 0), keys) };
        let is_hidden = |some: &&[f32]| some.iter().fold(true, |all, &added| all & (added <= HIDING));
        let rest = &row[..keys - PANEL * row.rchunks_exact(PANEL).take_while(is_hidden).count()];
        let last = rest.iter().rposition(|&added| added > HIDING || added.is_nan());
        most = most.max(last.filter(|&last| rest[last] > SHOWING).map_or(keys, |last| last + 1));
    }
    most
}

/// Asks for one of `parts` shares of a matrix's rows. Those of a head lie far apart, where no hardware prefetcher looks.
#[inline(always)]
fn prefetch_share(matrix: &Strided, part: usize, parts: usize) {
    for row in (part..matrix.shape[0]).step_by(parts) {
        for column in (0..matrix.shape[1]).step_by(LINE_FLOATS) {
            prefetch(matrix.at(row, column));
        }
    }
}

/// An odd number of cache lines spreads the rows over the cache's sets.
fn score_pitch(keys: usize) -> usize {
    (keys.div_ceil(PANEL) | 1) * PANEL
}

impl Attention {
    fn blocks(&self) -> usize {
        self.operands.query_count().div_ceil(BLOCK_QUERIES)
    }

    /// Scales and masks one row of products, and gives the greatest score.
    ///
    /// # Safety
    /// `row` holds `keys` floats, rounded up to a whole panel, and the mask has `keys` floats at its stride.
    #[inline(always)]
    unsafe fn score<I: Isa>(&self, isa: I, row: *mut f32, keys: usize, mask: Option<(*const f32, isize)>) -> f32 {
        let mut scale = isa.splat(self.operands.scale);
        let mut greatest = isa.splat(f32::NEG_INFINITY);
        // SAFETY: the caller vouches for both rows, and for the products up to a whole panel.
        unsafe {
            if let Some((mask, stride)) = mask.filter(|&(_, stride)| stride != 1) {
                for key in 0..keys {
                    *row.add(key) = *row.add(key) * self.operands.scale + *mask.offset(key as isize * stride);
                }
                scale = isa.splat(1.0);
            }
            each_vector!(isa, 0..keys, |at, count| {
                let added = match mask {
                    Some((mask, 1)) => isa.load_up_to(mask.add(at), count),
                    _ => isa.zero(),
                };
                let scores = keep_first(isa, isa.load(row.add(at)).mul_add(scale, added), count, f32::NEG_INFINITY);
                scores.store(row.add(at));
                greatest = greatest.at_least(scores);
            });
        }
        greatest.greatest()
    }

    /// What to fetch during an item: the next item's queries, and a share of the next head's keys and values.
    fn upcoming(&self, context: &Context<'_>, item: usize, count: usize) -> [Strided; 3] {
        let operands = &self.operands;
        let blocks = self.blocks();
        let next = (item + 1).min(operands.all_heads() * blocks - 1);
        let queries =
            operands.queries(context, next / blocks).rows(even_range(operands.query_count(), blocks, next % blocks));
        let key_head = (item / blocks + 1).min(operands.all_heads() - 1) / operands.group();
        let [keys, values] =
            operands.cache(context, key_head).map(|matrix| matrix.rows(even_range(count, blocks, item % blocks)));
        [queries, keys, values]
    }

    /// # Safety
    /// As for [`Kernel::run`]. There are `count` keys, and no other thread has this item.
    unsafe fn block(&self, context: &Context<'_>, item: usize, count: usize, scratch: &mut Scratch) {
        let head = item / self.blocks();
        let operands = &self.operands;
        let heads = operands.heads();
        let key_head = head / operands.group();
        let length = operands.query_count();
        let width = operands.width();
        let rows = even_range(length, self.blocks(), item % self.blocks());
        let queries = operands.queries(context, head).rows(rows.clone());
        let [keys, values] = operands.cache(context, key_head).map(|matrix| matrix.rows(0..count));
        let keys = keys.transposed();
        let mask = operands.mask(context, head).map(|mask| mask.rows(rows.clone()).columns(0..count));
        let is_far = operands.all_heads() * count * operands.depth() > MOST_NEAR_KEY_FLOATS;
        let upcoming = is_far.then(|| self.upcoming(context, item, count));
        let packed_keys = scratch.start::<f32>();
        let [packed_values, scores, copy, _] = self.offsets.map(|at| packed_keys.wrapping_add(at));
        let pitch = score_pitch(count);
        let sink =
            Sink::new(context.output(), heads * width).at(head / heads * length + rows.start, head % heads * width);
        // SAFETY: this block of the output is this thread's, and the scratch space has the size asked for.
        unsafe {
            if scratch.needs(key_head) {
                keys.pack(self.simd, packed_keys);
                values.pack(self.simd, packed_values);
            }
            let count = mask.map_or(count, |mask| with_isa!(self.simd, |_isa| visible_keys(mask)));
            let keys = keys.columns(0..count).panels(packed_keys);
            let values = Panels { depth: count, ..values.panels(packed_values) };
            gemm::multiply(self.simd, queries.as_left(copy), keys, Sink::new(scores, pitch));
            // Each pass takes all rows, so that none waits for a result of its own.
            let results = &mut [0.0; BLOCK_QUERIES][..rows.len()];
            with_isa!(self.simd, |isa| {
                for (row, greatest) in results.iter_mut().enumerate() {
                    let mask = mask.map(|mask| (mask.at(row, 0), mask.strides[1]));
                    *greatest = self.score(isa, scores.add(row * pitch), count, mask);
                }
                for (row, result) in results.iter_mut().enumerate() {
                    for matrix in upcoming.iter().flatten() {
                        prefetch_share(matrix, row, rows.len());
                    }
                    let row = scores.add(row * pitch);
                    *result = exponentiate(isa, row, row, count, isa.splat(*result));
                }
            });
            gemm::multiply(self.simd, Rows::new(scores, pitch, rows.len()), values, sink);
            with_isa!(self.simd, |isa| for (row, total) in results.iter().enumerate() {
                let mixed = sink.at(row, 0).output;
                let share = isa.splat(total.recip());
                each_vector!(isa, 0..width, |at, count| (isa.load_up_to(mixed.add(at), count) * share)
                    .store_up_to(mixed.add(at), count));
                if operands.gives_zeros(*total) {
                    mixed.write_bytes(0, width);
                }
            });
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
        let operands = &self.operands;
        // SAFETY: passed on to the caller.
        let keys = unsafe { operands.key_count(context) };
        let floats = keys.next_multiple_of(PANEL) * (operands.depth() + operands.width());
        let cycles = 200 + operands.query_count().min(BLOCK_QUERIES) * floats / PANEL;
        context.parallel_ranges(operands.all_heads() * self.blocks(), cycles, |items, scratch| {
            for item in items {
                // SAFETY: passed on to the caller.
                unsafe { self.block(context, item, keys, scratch) };
            }
        });
    }
}

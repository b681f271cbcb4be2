//! Attention of a few queries, as in Flash-Decoding (Dao et al., 2023).
//!
//! Memory sets the pace, so keys and values are read where they lie, and once for all the queries that share their
//! head. Each stretch of keys is a task, which leaves a partial result for each query; a last pass weighs those together.

use std::ops::Range;

use super::{LINE_FLOATS, Operands};
use crate::backend::cpu::gemm::Strided;
use crate::backend::cpu::kernel::{Context, Kernel, Target, even_range};
use crate::backend::cpu::rows::exponentiate;
use crate::backend::cpu::simd::{Isa, MAX_LANES, Simd, Vector, prefetch, with_isa};

/// With more queries to a head, packing its keys for a matrix product pays.
const MOST_QUERIES: usize = 8;
/// The keys of a stretch. Their values stay in the cache from one query to the next.
const STRETCH: usize = 128;
/// Keys that are multiplied together, so that their sums do not wait for each other.
const KEYS_AT_ONCE: usize = 4;

/// A partial result starts with a header, whose first two floats are the greatest score and the sum of the weights
/// relative to it. The weighted sum of the values follows.
const HEADER: usize = MAX_LANES;

struct FewQueries {
    simd: Simd,
    operands: Operands,
}

pub fn suits(operands: &Operands) -> bool {
    let has_whole_vectors = operands.depth().is_multiple_of(MAX_LANES) && operands.width().is_multiple_of(MAX_LANES);
    operands.query_count() <= MOST_QUERIES && has_whole_vectors
}

pub fn prepare(operands: Operands, target: Target) -> Box<dyn Kernel> {
    Box::new(FewQueries { simd: target.simd, operands })
}

/// The products of one query with some keys.
///
/// # Safety
/// Each has `depth` floats, a whole number of vectors.
#[inline(always)]
unsafe fn products<I: Isa>(
    isa: I,
    query: *const f32,
    keys: [*const f32; KEYS_AT_ONCE],
    depth: usize,
) -> [f32; KEYS_AT_ONCE] {
    let mut sums = [isa.zero(); KEYS_AT_ONCE];
    let mut at = 0;
    while at < depth {
        // SAFETY: passed on to the caller.
        unsafe {
            let features = isa.load(query.add(at));
            for (sum, key) in sums.iter_mut().zip(keys) {
                *sum = isa.load(key.add(at)).mul_add(features, *sum);
            }
        }
        at += I::LANES;
    }
    let mut totals = [0.0; KEYS_AT_ONCE];
    for (total, sum) in totals.iter_mut().zip(sums) {
        *total = sum.sum();
    }
    totals
}

/// Memory that is fetched bit by bit, while other work goes on.
struct Lookahead {
    next: *const f32,
    floats_per_step: usize,
}

impl Lookahead {
    #[inline(always)]
    fn step(&mut self) {
        let mut at = 0;
        while at < self.floats_per_step {
            prefetch(self.next.wrapping_add(at));
            at += LINE_FLOATS;
        }
        self.next = self.next.wrapping_add(self.floats_per_step);
    }
}

/// Stores `N` vectors of the weighted sum of the values, from `column` on, and gives their count of floats.
///
/// # Safety
/// There is a weight for each row of the values, and those columns exist in them and in `mixed`.
#[inline(always)]
unsafe fn mix<I: Isa, const N: usize>(
    isa: I,
    weights: *const f32,
    values: Strided,
    column: usize,
    mixed: *mut f32,
    ahead: &mut Lookahead,
) -> usize {
    let mut sums = [isa.zero(); N];
    // SAFETY: passed on to the caller.
    unsafe {
        for key in 0..values.shape[0] {
            if column == 0 {
                ahead.step();
            }
            let weight = isa.splat(*weights.add(key));
            let value = values.at(key, 0).add(column);
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = isa.load(value.add(vector * I::LANES)).mul_add(weight, *sum);
            }
        }
        for (vector, sum) in sums.into_iter().enumerate() {
            sum.store(mixed.add(column + vector * I::LANES));
        }
    }
    N * I::LANES
}

impl FewQueries {
    /// The queries that share one head of keys.
    fn rows(&self) -> usize {
        self.operands.group() * self.operands.query_count()
    }

    fn partial_floats(&self) -> usize {
        HEADER + self.operands.width()
    }

    /// Turns a row of products into weights, and fills the header of its partial result.
    ///
    /// # Safety
    /// `scores` has room for a stretch, and a product for each of `count` keys; the mask's row has those keys too.
    #[inline(always)]
    unsafe fn weigh<I: Isa>(&self, isa: I, scores: *mut f32, count: usize, mask: Option<Strided>, header: *mut f32) {
        // SAFETY: passed on to the caller.
        unsafe {
            let row = std::slice::from_raw_parts_mut(scores, count.next_multiple_of(I::LANES));
            let (true_scores, rest) = row.split_at_mut(count);
            rest.fill(f32::NEG_INFINITY);
            for score in true_scores.iter_mut() {
                *score *= self.operands.scale;
            }
            if let Some(mask) = mask {
                for (key, score) in true_scores.iter_mut().enumerate() {
                    *score += *mask.at(0, key);
                }
            }
            let mut greatest = isa.splat(f32::NEG_INFINITY);
            for scores in row.chunks_exact(I::LANES) {
                greatest = greatest.at_least(isa.read(scores));
            }
            let greatest = greatest.greatest();
            // A stretch that is hidden entirely has no weight, whatever the others hold.
            let shift = if greatest == f32::NEG_INFINITY { 0.0 } else { greatest };
            let total = exponentiate(isa, scores, scores, count, isa.splat(shift));
            header.cast::<[f32; 2]>().write([greatest, total]);
        }
    }

    /// Leaves the partial results of one stretch, one after the other.
    ///
    /// # Safety
    /// As for [`Kernel::run`]. The keys exist, and `scores` and the partial results are this thread's.
    #[inline(always)]
    unsafe fn stretch<I: Isa>(
        &self,
        isa: I,
        context: &Context<'_>,
        key_head: usize,
        keys: Range<usize>,
        scores: *mut f32,
        partials: *mut f32,
    ) {
        let operands = &self.operands;
        let queries = operands.query_count();
        let first_head = key_head * operands.group();
        let count = keys.len();
        let [all_keys, all_values] = operands.cache(context, key_head);
        let own_keys = all_keys.rows(keys.clone());
        let values = all_values.rows(keys.clone());
        let depth = operands.depth();
        let width = operands.width();
        let query_rows = scores.wrapping_add(self.rows() * STRETCH).cast::<*const f32>();
        // SAFETY: passed on to the caller. Past the last key, that key is multiplied again into the stretch's room.
        unsafe {
            for row in 0..self.rows() {
                *query_rows.add(row) = operands.queries(context, first_head + row / queries).at(row % queries, 0);
            }
            let mut ahead = Lookahead { next: values.start, floats_per_step: KEYS_AT_ONCE * width };
            for first in (0..count).step_by(KEYS_AT_ONCE) {
                ahead.step();
                let some = std::array::from_fn(|index| own_keys.at((first + index).min(count - 1), 0));
                for row in 0..self.rows() {
                    let products = products(isa, *query_rows.add(row), some, depth);
                    scores.add(row * STRETCH + first).cast::<[f32; KEYS_AT_ONCE]>().write(products);
                }
            }
            let mut ahead = Lookahead { next: all_keys.at(keys.end, 0), floats_per_step: depth.div_ceil(self.rows()) };
            for row in 0..self.rows() {
                let weights = scores.add(row * STRETCH);
                let partial = partials.add(row * self.partial_floats());
                let mask = operands.mask(context, first_head + row / queries);
                let mask = mask.map(|mask| mask.rows(row % queries..queries).columns(keys.clone()));
                self.weigh(isa, weights, count, mask, partial);
                let mixed = partial.add(HEADER);
                let mut column = 0;
                while column < width {
                    column += match (width - column) / I::LANES {
                        8.. => mix::<I, 8>(isa, weights, values, column, mixed, &mut ahead),
                        4.. => mix::<I, 4>(isa, weights, values, column, mixed, &mut ahead),
                        _ => mix::<I, 1>(isa, weights, values, column, mixed, &mut ahead),
                    };
                }
            }
        }
    }

    /// Writes the result of one query, which is numbered through all heads.
    ///
    /// # Safety
    /// As for [`Kernel::run`], once all partial results are there. No other thread has this query.
    #[inline(always)]
    unsafe fn combine<I: Isa>(&self, isa: I, context: &Context<'_>, query: usize, stretches: usize) {
        let operands = &self.operands;
        let queries = operands.query_count();
        let heads = operands.heads();
        let width = operands.width();
        let head = query / queries;
        let place = (head / heads * queries + query % queries) * heads + head % heads;
        let first = query / self.rows() * stretches * self.rows() + query % self.rows();
        let partial = |stretch: usize| {
            context.shared::<f32>().wrapping_add((first + stretch * self.rows()) * self.partial_floats())
        };
        // SAFETY: passed on to the caller. The header's first float becomes the stretch's factor.
        unsafe {
            let greatest = (0..stretches).fold(f32::NEG_INFINITY, |greatest, stretch| greatest.max(*partial(stretch)));
            let mut total = 0.0;
            for header in (0..stretches).map(partial) {
                *header = (*header - greatest).exp();
                total += *header * *header.add(1);
            }
            if operands.gives_zeros(total) {
                return context.output::<f32>().add(place * width).write_bytes(0, width);
            }
            for column in (0..width).step_by(I::LANES) {
                let mut sum = isa.zero();
                for header in (0..stretches).map(partial) {
                    sum = isa.load(header.add(HEADER + column)).mul_add(isa.splat(*header), sum);
                }
                (sum * isa.splat(total.recip())).store(context.output::<f32>().add(place * width + column));
            }
        }
    }
}

impl Kernel for FewQueries {
    fn name(&self) -> String {
        "attention of few queries".into()
    }

    /// The scores of each row, and then the address of each.
    fn scratch_bytes(&self) -> usize {
        self.rows() * (4 * STRETCH + size_of::<*const f32>())
    }

    fn shared_bytes(&self) -> usize {
        let operands = &self.operands;
        4 * operands.all_heads()
            * operands.query_count()
            * operands.most_keys().div_ceil(STRETCH)
            * self.partial_floats()
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let operands = &self.operands;
        // SAFETY: passed on to the caller.
        let keys = unsafe { operands.key_count(context) };
        let stretches = keys.div_ceil(STRETCH);
        let key_heads = operands.all_heads() / operands.group();
        // A float takes about a cycle to come from memory, and an eighth of one to be multiplied by each query.
        let floats = keys / stretches * (operands.depth() + operands.width());
        context.parallel_ranges(key_heads * stretches, floats + floats * self.rows() / 8, |items, scratch| {
            for item in items {
                let own_keys = even_range(keys, stretches, item % stretches);
                let partials = context.shared::<f32>().wrapping_add(item * self.rows() * self.partial_floats());
                // SAFETY: passed on to the caller; each item has partial results of its own.
                with_isa!(self.simd, |isa| unsafe {
                    self.stretch(isa, context, item / stretches, own_keys.clone(), scratch.start(), partials);
                });
            }
        });
        context.parallel_ranges(key_heads * self.rows(), stretches * operands.width() / 2, |queries, _| {
            with_isa!(self.simd, |isa| for query in queries.clone() {
                // SAFETY: passed on to the caller.
                unsafe { self.combine(isa, context, query, stretches) };
            });
        });
    }
}

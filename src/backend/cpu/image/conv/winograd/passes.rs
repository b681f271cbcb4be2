//! One-dimensional transforms of many short lines at once, with vectors along the channels.

use std::ops::Range;

use super::points::{self, MOST, MOST_UNTUNED};
use crate::backend::cpu::gemm::{Sink, specialize};
use crate::backend::cpu::simd::{Isa, Simd, Vector, with_isa};

/// One level of a loop nest: a count, and the steps of the source and the target.
#[derive(Clone, Copy)]
pub struct Level {
    pub count: usize,
    pub source: usize,
    pub target: usize,
}

/// The lines `outer x inner`, each of `along.count` points of `width` floats.
pub struct Pass {
    pub source: *const f32,
    pub outer: Level,
    pub inner: Level,
    pub along: Level,
    pub width: usize,
}

impl Pass {
    /// Transforms inputs into points. Inputs outside `valid` are zeros.
    ///
    /// # Safety
    /// The valid inputs are readable and all points writable.
    pub unsafe fn forward(&self, simd: Simd, valid: Range<usize>, target: *mut f32) {
        let mask = (1u32 << valid.end) - (1 << valid.start);
        specialize!(self.along.count => N in [1, 4, 6, 8, 10, 12] {
            // SAFETY: passed on to the caller.
            with_isa!(simd, |isa| unsafe { self.forward_lines::<_, N>(isa, mask, target) })
        })
    }

    /// Transforms points into `outputs` results for each line. The targets' steps count rows of `pitch` floats.
    ///
    /// # Safety
    /// The width is whole vectors, the points are readable and the results writable.
    pub unsafe fn backward(&self, simd: Simd, outputs: usize, target: *mut f32, pitch: usize) {
        specialize!(self.along.count => N in [1, 4, 6, 8, 10, 12] {
            let sink = Sink::new(target, pitch);
            // SAFETY: passed on to the caller.
            with_isa!(simd, |isa| unsafe { self.backward_lines::<_, N, false>(isa, outputs, usize::MAX, sink) })
        })
    }

    /// As [`Pass::backward`], through a sink. The lines of one `outer` have `total` results together.
    ///
    /// # Safety
    /// The points are readable up to a whole vector, and the results lie within the sink.
    pub unsafe fn backward_into_sink(&self, simd: Simd, outputs: usize, total: usize, sink: Sink) {
        specialize!(self.along.count => N in [1, 4, 6, 8, 10, 12] {
            // SAFETY: passed on to the caller.
            with_isa!(simd, |isa| unsafe { self.backward_lines::<_, N, true>(isa, outputs, total, sink) })
        })
    }

    /// The offsets of each line's source and target, and its place among the inner ones. One flat loop keeps the
    /// compiler from spending more on running sums of addresses than on the transform.
    #[inline(always)]
    fn lines(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let outer = self.outer;
        let inner = self.inner;
        let mut line = 0;
        let mut item = 0;
        (0..outer.count * inner.count).map(
            #[inline(always)]
            move |_| {
                let at = (line * outer.source + item * inner.source, line * outer.target + item * inner.target, item);
                item += 1;
                if item == inner.count {
                    item = 0;
                    line += 1;
                }
                at
            },
        )
    }

    /// # Safety
    /// As for [`Pass::forward`], with a bit of `mask` for each valid input.
    #[inline(always)]
    unsafe fn forward_lines<I: Isa, const N: usize>(&self, isa: I, mask: u32, target: *mut f32) {
        assert!(const { I::IS_TUNED || N <= MOST_UNTUNED });
        let Self { source, along, width, .. } = *self;
        for (from, to, _) in self.lines() {
            let mut at = 0;
            // Without masks, asking of each point whether it exists costs more than transforming it.
            while I::IS_TUNED && !I::HAS_MASKS && mask + 1 == 1 << N && at + I::LANES <= width {
                // SAFETY: all inputs are valid, and the vector is whole.
                unsafe {
                    let mut inputs = [isa.zero(); N];
                    for (point, input) in inputs.iter_mut().enumerate() {
                        *input = isa.load(source.wrapping_add(from + at).add(point * along.source));
                    }
                    for (point, value) in to_points(isa, inputs).into_iter().enumerate() {
                        value.store(target.add(to + at + point * along.target));
                    }
                }
                at += I::LANES;
            }
            while at < width {
                let source = source.wrapping_add(from + at);
                let target = target.wrapping_add(to + at);
                let mut inputs = [isa.zero(); N];
                for (point, input) in inputs.iter_mut().enumerate() {
                    if mask >> point & 1 == 1 {
                        // SAFETY: the input is valid.
                        *input = unsafe { isa.load_up_to(source.wrapping_add(point * along.source), width - at) };
                    }
                }
                for (point, value) in to_points(isa, inputs).into_iter().enumerate() {
                    // SAFETY: passed on to the caller.
                    unsafe { value.store_up_to(target.add(point * along.target), width - at) };
                }
                at += I::LANES;
            }
        }
    }

    /// # Safety
    /// As for [`Pass::backward_into_sink`] if `APPLIES_EPILOGUE`, else as for [`Pass::backward`].
    #[inline(always)]
    unsafe fn backward_lines<I: Isa, const N: usize, const APPLIES_EPILOGUE: bool>(
        &self,
        isa: I,
        outputs: usize,
        total: usize,
        sink: Sink,
    ) {
        assert!(const { I::IS_TUNED || N <= MOST_UNTUNED });
        let Self { source, along, width, .. } = *self;
        let powers = const { points::powers(N) };
        let pairs = (N - 1) / 2;
        for (from, first, item) in self.lines() {
            let count = outputs.min(total - item * outputs);
            let mut at = 0;
            while at < width {
                // SAFETY: passed on to the caller.
                unsafe {
                    let point = |index: usize| source.add(from + index * along.source + at);
                    // Even powers see the sum of the values at p and -p, and odd ones their difference.
                    let mut folded = [[isa.zero(); 2]; MOST / 2];
                    for (pair, folded) in folded[..pairs].iter_mut().enumerate() {
                        let plus = isa.load(point(2 * pair + 1));
                        let minus = isa.load(point(2 * pair + 2));
                        *folded = [plus + minus, plus - minus];
                    }
                    // Adding negative zero changes nothing, so the compiler drops it.
                    let bias = if APPLIES_EPILOGUE { sink.bias(isa, at) } else { isa.splat(-0.0) };
                    macro_rules! results {
                        ($($output:literal)+) => {$(
                            if $output < N.max(2) - 1 && $output < count {
                                let mut sum = if $output == 0 { bias + isa.load(point(0)) } else { bias };
                                if N > 1 && $output + 1 == outputs {
                                    sum = sum + isa.load(point(N - 1));
                                }
                                for pair in 0..pairs {
                                    sum = weighted(isa, folded[pair][$output % 2], powers[pair][$output], sum);
                                }
                                let row = first + $output * along.target;
                                if APPLIES_EPILOGUE {
                                    sink.store(isa, sum, row, at, width - at);
                                } else {
                                    sum.store(sink.output.add(row * sink.pitch + at));
                                }
                            }
                        )+};
                    }
                    results!(0 1 2 3 4 5 6 7 8 9 10);
                }
                at += I::LANES;
            }
        }
    }
}

/// `value * weight + sum`, for a weight that is known when compiling.
#[inline(always)]
fn weighted<I: Isa>(isa: I, value: I::Vector, weight: f32, sum: I::Vector) -> I::Vector {
    if weight == 1.0 { value + sum } else { value.mul_add(isa.splat(weight), sum) }
}

/// The sum of every other input from `first`, weighted by a polynomial of this degree whose leading coefficient is 1.
#[inline(always)]
fn alternate<I: Isa>(isa: I, inputs: &[I::Vector], first: usize, polynomial: &[f32], degree: usize) -> I::Vector {
    let mut sum = inputs[first + 2 * degree];
    for power in 0..degree {
        sum = weighted(isa, inputs[first + 2 * power], polynomial[power], sum);
    }
    sum
}

/// Each point weighs the inputs by the polynomial that vanishes at all other finite points.
#[inline(always)]
fn to_points<I: Isa, const N: usize>(isa: I, inputs: [I::Vector; N]) -> [I::Vector; N] {
    let mut values = inputs;
    if N > 1 {
        let pairs = (N - 1) / 2;
        let all = const { points::vanishing(N, usize::MAX) };
        let (others, powers) = const { (points::all_vanishing(N), points::powers(N)) };
        values[0] = alternate(isa, &inputs, 0, &all, pairs);
        values[N - 1] = alternate(isa, &inputs, 1, &all, pairs);
        for pair in 0..pairs {
            let even = alternate(isa, &inputs, 2, &others[pair], pairs - 1);
            let odd = alternate(isa, &inputs, 1, &others[pair], pairs - 1);
            values[2 * pair + 1] = weighted(isa, odd, powers[pair][1], even);
            values[2 * pair + 2] = weighted(isa, odd, -powers[pair][1], even);
        }
    }
    values
}

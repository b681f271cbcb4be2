//! The arithmetic of the cells, on one group of units of one sequence.
//!
//! A cell goes through its stages a vector at a time, so that the latencies of the group's vectors overlap. Lanes past
//! the layer's last unit are arbitrary, and reach no other.

use std::ops::Range;

use super::{Block, GROUP};
use crate::backend::cpu::simd::math::{exp, leaky, log, polynomial};
use crate::backend::cpu::simd::{Isa, Vector, outlined};
use crate::graph::{Cell, GateActivation, GateFunction, MemoryClip};

/// A group's numbers in an input that has a row of all hidden units for each gate.
#[derive(Clone, Copy)]
pub struct ByGate {
    pub start: *const f32,
    pub pitch: usize,
}

/// The state's products for each gate of a group. A cell works in them, and leaves its result in the first gate's.
pub struct Sums<'a, I> {
    isa: I,
    floats: &'a mut [f32],
    pitch: usize,
    units: usize,
}

/// Runs `$body` with `$at` at the start of each vector that holds some of the group's units.
macro_rules! each_vector {
    ($sums:expr, |$at:ident| $body:expr) => {
        for vector in 0..GROUP / I::LANES {
            let $at = vector * I::LANES;
            if $at >= $sums.units {
                break;
            }
            $body;
        }
    };
}

impl<'a, I: Isa> Sums<'a, I> {
    /// Each gate has `pitch` floats, in whole vectors, of which the first `units` count.
    #[inline(always)]
    pub fn new(isa: I, floats: &'a mut [f32], pitch: usize, units: usize) -> Self {
        Self { isa, floats, pitch, units }
    }

    #[inline(always)]
    fn get(&self, gate: usize, at: usize) -> I::Vector {
        self.isa.read(&self.floats[gate * self.pitch + at..][..I::LANES])
    }

    #[inline(always)]
    fn set(&mut self, gate: usize, at: usize, value: I::Vector) {
        value.write(&mut self.floats[gate * self.pitch + at..][..I::LANES]);
    }

    /// # Safety
    /// The input has that row, with the group's units.
    #[inline(always)]
    unsafe fn input(&self, input: ByGate, row: usize, at: usize) -> I::Vector {
        // SAFETY: passed on to the caller.
        unsafe { self.isa.load_up_to(input.start.add(row * input.pitch + at), self.units - at) }
    }

    /// Adds one of the input's rows to each of the first gates.
    ///
    /// # Safety
    /// The input has those rows, with the group's units.
    #[inline(always)]
    pub unsafe fn add(&mut self, input: ByGate, rows: &[usize]) {
        for (gate, &row) in rows.iter().enumerate() {
            // SAFETY: passed on to the caller.
            each_vector!(self, |at| self.set(gate, at, self.get(gate, at) + unsafe { self.input(input, row, at) }));
        }
    }

    /// Its code exists once for each family of CPUs.
    #[inline(always)]
    pub fn activate(&mut self, activation: &GateActivation, gates: Range<usize>) {
        let Self { isa, pitch, units, .. } = *self;
        let floats = &mut self.floats[gates.start * pitch..gates.end * pitch];
        outlined!(isa, {
            macro_rules! each {
                (|$x:ident| $value:expr) => {
                    for gate in floats.chunks_mut(pitch) {
                        for lanes in gate[..units.next_multiple_of(I::LANES)].chunks_exact_mut(I::LANES) {
                            let $x = isa.read(lanes);
                            $value.write(lanes);
                        }
                    }
                };
            }
            if activation.clip != f64::INFINITY {
                let clip = isa.splat(activation.clip as f32);
                each!(|x| x.at_least(clip.negated()).at_most(clip));
            }
            match activation.function {
                GateFunction::Sigmoid => each!(|x| sigmoid(x)),
                GateFunction::Tanh => each!(|x| tanh(x)),
                _ => each!(|x| rarer_function(activation, x)),
            }
        });
    }

    /// Updates the memory and leaves the output, from the sums for the input, forget and output gates and the candidate.
    ///
    /// # Safety
    /// `peepholes` has three rows, with the group's units.
    #[inline(always)]
    pub unsafe fn lstm(&mut self, cell: &Cell, peepholes: Option<ByGate>, memory: &mut Block) {
        let Cell::Lstm { activations: [gate, candidate, output], coupled, clip, .. } = cell else {
            unreachable!("the cell is an LSTM's");
        };
        // SAFETY: passed on to the caller.
        unsafe { self.peep(peepholes, 0..2, memory) };
        self.activate(candidate, 3..4);
        // The output gate's peephole sees the new memory.
        self.activate(gate, 0..if peepholes.is_some() { 2 } else { 3 });
        each_vector!(self, |at| {
            let admit = self.get(0, at);
            let retain = if *coupled { self.isa.splat(1.0) - admit } else { self.get(1, at) };
            let mixed = retain.mul_add(self.isa.read(&memory[at..]), admit * self.get(3, at));
            let new_memory = if let Some(clip) = clip { clipped(clip, mixed) } else { mixed };
            new_memory.write(&mut memory[at..]);
            self.set(3, at, new_memory);
        });
        if peepholes.is_some() {
            // SAFETY: passed on to the caller.
            unsafe { self.peep(peepholes, 2..3, memory) };
            self.activate(gate, 2..3);
        }
        self.activate(output, 3..4);
        each_vector!(self, |at| self.set(0, at, self.get(2, at) * self.get(3, at)));
    }

    /// # Safety
    /// As [`Sums::lstm`].
    #[inline(always)]
    unsafe fn peep(&mut self, peepholes: Option<ByGate>, gates: Range<usize>, memory: &Block) {
        let Some(peepholes) = peepholes else { return };
        for gate in gates {
            each_vector!(self, |at| {
                // SAFETY: passed on to the caller.
                let weights = unsafe { self.input(peepholes, gate, at) };
                self.set(gate, at, weights.mul_add(self.isa.read(&memory[at..]), self.get(gate, at)));
            });
        }
    }

    /// From a GRU's open reset and update gates: keeps the second, and leaves the first one's product with the state
    /// or, if there is none, with the candidate's sums.
    #[inline(always)]
    pub fn gru_reset(&mut self, state: Option<&Block>, update: &mut Block) {
        each_vector!(self, |at| {
            let scaled = if let Some(state) = state { self.isa.read(&state[at..]) } else { self.get(2, at) };
            self.set(0, at, self.get(0, at) * scaled);
            self.get(1, at).write(&mut update[at..]);
        });
    }

    /// Leaves a GRU's new state, from the whole sums of its candidate.
    #[inline(always)]
    pub fn gru_update(&mut self, candidate: &GateActivation, state: &Block, update: &Block) {
        self.activate(candidate, 0..1);
        each_vector!(self, |at| {
            let proposed = self.get(0, at);
            self.set(0, at, self.isa.read(&update[at..]).mul_add(self.isa.read(&state[at..]) - proposed, proposed));
        });
    }

    /// Copies the cell's result into a block, and its units alone to `output`.
    #[inline(always)]
    pub fn deliver(&self, block: &mut Block, mut output: Option<&mut [f32]>) {
        each_vector!(self, |at| {
            let result = self.get(0, at);
            result.write(&mut block[at..]);
            if let Some(output) = &mut output {
                result.write(&mut output[at..]);
            }
        });
    }
}

/// A minimax rational fit for |x| <= 8.7, within 3e-7 of the result. A step waits for its functions, and this has half
/// the latency of an exponential. It reaches 1 and never exceeds it, so a saturated gate keeps a memory as it is.
#[inline(always)]
fn tanh<V: Vector>(x: V) -> V {
    let x = x.at_least(x.constant(-8.7)).at_most(x.constant(8.7));
    let numerator = polynomial(x * x, [1.3962084e-8, 2.1043763e-5, 3.5219388e-3, 1.3403216e-1, 1.0]);
    let denominator = polynomial(x * x, [8.023896e-7, 3.3287573e-4, 2.5977226e-2, 4.6736538e-1, 1.0]);
    (x * numerator / denominator).at_least(x.constant(-1.0)).at_most(x.constant(1.0))
}

/// Within 2e-7.
#[inline(always)]
fn sigmoid<V: Vector>(x: V) -> V {
    let half = x.constant(0.5);
    tanh(x * half).mul_add(half, half)
}

#[inline(always)]
fn clipped<V: Vector>(clip: &MemoryClip, x: V) -> V {
    let low = x.constant(clip.low as f32);
    let clipped = x.at_least(low).at_most(x.constant(clip.high as f32));
    if clip.replaces_nan { V::select(x.equal(x), clipped, low) } else { clipped }
}

#[inline(always)]
fn rarer_function<V: Vector>(activation: &GateActivation, x: V) -> V {
    let alpha = x.constant(activation.alpha as f32);
    let beta = x.constant(activation.beta as f32);
    let zero = x.constant(0.0);
    let one = x.constant(1.0);
    match activation.function {
        GateFunction::Relu => x.at_least(zero),
        GateFunction::Affine => x.mul_add(alpha, beta),
        GateFunction::LeakyRelu => leaky(x, alpha),
        GateFunction::ThresholdedRelu => V::select(alpha.less(x), x, zero),
        GateFunction::ScaledTanh => alpha * tanh(beta * x),
        GateFunction::HardSigmoid => x.mul_add(alpha, beta).at_least(zero).at_most(one),
        GateFunction::Elu => V::select(x.less(zero), alpha * (exp(x) - one), x),
        GateFunction::Softsign => x / (one + x.abs()),
        GateFunction::Softplus => x.at_least(zero) + log(one + exp(x.abs().negated())),
        GateFunction::Sigmoid | GateFunction::Tanh => unreachable!("they have loops of their own"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::simd::{Simd, with_isa};

    #[test]
    fn gate_functions_are_accurate_and_saturate() {
        for simd in Simd::available() {
            let both = |x: f32| {
                let mut results = [0.0; 2];
                with_isa!(simd, |isa| {
                    tanh(isa.splat(x)).write(&mut results[..1]);
                    sigmoid(isa.splat(x)).write(&mut results[1..]);
                });
                results
            };
            for x in (-20_000..20_000).map(|step| step as f32 * 1e-3) {
                let [tanh, sigmoid] = both(x).map(f64::from);
                let exact = f64::from(x);
                assert!((tanh - exact.tanh()).abs() <= 4e-7 * exact.tanh().abs(), "tanh({x}) = {tanh}");
                assert!((sigmoid - 1.0 / (1.0 + (-exact).exp())).abs() <= 2e-7, "sigmoid({x}) = {sigmoid}");
            }
            assert_eq!([both(f32::INFINITY), both(-30.0)], [[1.0, 1.0], [-1.0, 0.0]], "{simd:?}");
            assert!(both(f32::NAN).iter().all(|result| result.is_nan()));
        }
    }
}

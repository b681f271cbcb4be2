//! The arithmetic of the cells, on one group of units of one sequence.

use std::ops::{Add, Mul, Sub};
use std::slice;

use super::GROUP;
use crate::backend::cpu::simd::math::{exp, leaky, log, sigmoid, tanh};
use crate::backend::cpu::simd::{Isa, Vector, outlined};
use crate::graph::{Cell, GateActivation, GateFunction, MemoryClip};

/// A number for each unit of a group. Those past the layer's last unit are arbitrary, and reach no other.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Block([f32; GROUP]);

macro_rules! block_operators {
    ($($operator:ident $method:ident),+) => {$(
        impl $operator for Block {
            type Output = Self;

            #[inline(always)]
            fn $method(mut self, other: Self) -> Self {
                for unit in 0..GROUP {
                    self.0[unit] = self.0[unit].$method(other.0[unit]);
                }
                self
            }
        }
    )+};
}
block_operators!(Add add, Sub sub, Mul mul);

impl Block {
    pub const ZEROS: Self = Self([0.0; GROUP]);
    const ONES: Self = Self([1.0; GROUP]);

    /// # Safety
    /// `len` is at most [`GROUP`], and so many floats are writable at `target`.
    #[inline(always)]
    pub unsafe fn write(&self, target: *mut f32, len: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            if len == GROUP {
                *target.cast::<Self>() = *self;
            } else {
                target.copy_from_nonoverlapping(self.0.as_ptr(), len);
            }
        }
    }
}

/// A group's numbers in an input that has a row of all hidden units for each gate.
pub struct ByGate {
    pub start: *const f32,
    pub pitch: usize,
    /// At most [`GROUP`].
    pub len: usize,
}

impl ByGate {
    /// # Safety
    /// The input has that row.
    #[inline(always)]
    pub unsafe fn read(&self, gate: usize) -> Block {
        // SAFETY: passed on to the caller.
        unsafe {
            let source = self.start.add(gate * self.pitch);
            if self.len == GROUP {
                return *source.cast::<Block>();
            }
            let mut block = Block::ZEROS;
            source.copy_to_nonoverlapping(block.0.as_mut_ptr(), self.len);
            block
        }
    }
}

/// Adds to each sum the row of its gate.
///
/// # Safety
/// The input has those rows.
#[inline(always)]
pub unsafe fn add_by_gate(sums: &mut [Block], input: &ByGate, gates: &[usize]) {
    for (sum, &gate) in sums.iter_mut().zip(gates) {
        // SAFETY: passed on to the caller.
        *sum = *sum + unsafe { input.read(gate) };
    }
}

/// Applies an activation in place. Its code exists once for each family of CPUs.
#[inline(always)]
pub fn activate<I: Isa>(isa: I, activation: &GateActivation, blocks: &mut [Block]) {
    outlined!(isa, {
        macro_rules! each {
            (|$x:ident| $value:expr) => {
                for block in blocks.iter_mut() {
                    for lanes in block.0.chunks_exact_mut(I::LANES) {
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

/// The new state, from the state's product in `sums`.
///
/// # Safety
/// `inputs` has a row.
#[inline(always)]
pub unsafe fn simple<I: Isa>(isa: I, activation: &GateActivation, inputs: &ByGate, sums: &mut [Block]) -> Block {
    // SAFETY: passed on to the caller.
    unsafe { add_by_gate(sums, inputs, &[0]) };
    activate(isa, activation, sums);
    sums[0]
}

/// Updates the memory and gives the output, from the state's products for the gates and the candidate in `sums`.
///
/// # Safety
/// `inputs` has four rows, and `peepholes` three.
#[inline(always)]
pub unsafe fn lstm<I: Isa>(
    isa: I,
    cell: &Cell,
    inputs: &ByGate,
    peepholes: Option<&ByGate>,
    sums: &mut [Block],
    memory: &mut Block,
) -> Block {
    let Cell::Lstm { gates, activations: [gate, candidate, output], coupled, clip } = cell else {
        unreachable!("the cell is an LSTM's");
    };
    // SAFETY: passed on to the caller.
    unsafe {
        add_by_gate(sums, inputs, gates);
        if let Some(peepholes) = peepholes {
            for (index, sum) in sums[..2].iter_mut().enumerate() {
                *sum = *sum + peepholes.read(index) * *memory;
            }
        }
        activate(isa, candidate, &mut sums[3..]);
        // The output gate's peephole sees the new memory.
        activate(isa, gate, &mut sums[..if peepholes.is_some() { 2 } else { 3 }]);
        let retain = if *coupled { Block::ONES - sums[0] } else { sums[1] };
        *memory = retain * *memory + sums[0] * sums[3];
        if let Some(clip) = clip {
            clip_memory(isa, clip, memory);
        }
        if let Some(peepholes) = peepholes {
            sums[2] = sums[2] + peepholes.read(2) * *memory;
            activate(isa, gate, &mut sums[2..3]);
        }
    }
    sums[3] = *memory;
    activate(isa, output, &mut sums[3..]);
    sums[2] * sums[3]
}

#[inline(always)]
fn clip_memory<I: Isa>(isa: I, clip: &MemoryClip, memory: &mut Block) {
    let low = isa.splat(clip.low as f32);
    for lanes in memory.0.chunks_exact_mut(I::LANES) {
        let x = isa.read(lanes);
        let clipped = x.at_least(low).at_most(isa.splat(clip.high as f32));
        if clip.replaces_nan { Vector::select(x.equal(x), clipped, low) } else { clipped }.write(lanes);
    }
}

/// A GRU's new state, from the whole sum of its candidate.
#[inline(always)]
pub fn gru_state<I: Isa>(isa: I, candidate: &GateActivation, mut sum: Block, update: &Block, state: &Block) -> Block {
    activate(isa, candidate, slice::from_mut(&mut sum));
    sum + *update * (*state - sum)
}

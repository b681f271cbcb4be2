//! The product of one sequence's state with one group's weights, which is bound by the weights' traffic.

use std::ops::Range;

use super::weights::Matrix;
use super::{Block, GROUP};
use crate::backend::cpu::gemm::PANEL;
use crate::backend::cpu::simd::{Isa, Vector, outlined};

/// Sums in flight that keep two multiply-add pipes of four cycles' latency busy.
const ACCUMULATORS: usize = 8;

/// Lets each weight that is loaded serve two steps.
///
/// When a sweep reaches a group, the groups before it already have their next state. The weights from those units are
/// therefore multiplied by both states, and the second sums are kept. The next sweep runs the other way, and needs only
/// the weights that are left. A thread thus reads one triangle of its own square of the matrix in each step.
pub struct Lookahead {
    /// Even steps sweep upwards.
    pub step: usize,
    /// Of all the groups that the sweep visits.
    pub own_units: Range<usize>,
    pub group_units: Range<usize>,
    pub next_state: *const f32,
    /// What the previous step has left for each of the group's gates, and this one leaves for the next.
    pub sums: *mut Block,
}

/// Sets `sums` to the products for each of the group's gates.
///
/// # Safety
/// `state` has the matrix's depth, `weights` is one packed group of it, and `sums` has a block for each gate. So has the
/// lookahead, whose next state is complete for the groups that the sweep has passed.
#[inline(always)]
pub unsafe fn multiply<I: Isa>(
    isa: I,
    state: *const f32,
    weights: *const f32,
    matrix: &Matrix,
    lookahead: Option<Lookahead>,
    sums: *mut Block,
) {
    let depth = matrix.depth;
    // SAFETY: passed on to the caller; all ranges lie within the depth.
    outlined!(isa, unsafe {
        for gate in 0..matrix.gates().len() {
            let gate_weights = Panels { start: weights.add(gate * depth * GROUP), pitch: depth * PANEL };
            let sum = sums.add(gate);
            *sum = [0.0; GROUP];
            let mut once = [0..depth, 0..0, 0..0];
            if let Some(Lookahead { step, own_units: own, group_units: group, next_state, sums }) = &lookahead {
                let sum_ahead = sums.add(gate);
                if *step > 0 {
                    *sum = *sum_ahead;
                }
                *sum_ahead = [0.0; GROUP];
                let passed = if step.is_multiple_of(2) { own.start..group.start } else { group.end..own.end };
                accumulate(isa, gate_weights, passed, [state, *next_state], [sum, sum_ahead]);
                let rest = if *step == 0 { group.start..own.end } else { group.clone() };
                once = [rest, own.end..depth, 0..own.start];
            }
            for units in once {
                accumulate(isa, gate_weights, units, [state], [sum]);
            }
        }
    });
}

/// The two panels of one gate.
#[derive(Clone, Copy)]
struct Panels {
    start: *const f32,
    pitch: usize,
}

/// Adds the products of each state's `units` with their weights to that state's sums.
///
/// # Safety
/// The panels and the states have those units, and the sums are writable.
#[inline(always)]
unsafe fn accumulate<I: Isa, const STATES: usize>(
    isa: I,
    panels: Panels,
    units: Range<usize>,
    states: [*const f32; STATES],
    sums: [*mut Block; STATES],
) {
    if units.is_empty() {
        return;
    }
    let vectors = GROUP / I::LANES;
    // Consecutive units go to separate sets of sums, where one set would be too few.
    let sets = (ACCUMULATORS / STATES / vectors).max(1);
    let mut totals = [[isa.zero(); ACCUMULATORS]; STATES];
    // SAFETY: passed on to the caller.
    unsafe {
        macro_rules! add_unit {
            ($unit:expr, $set:expr) => {
                for vector in 0..vectors {
                    let column = vector * I::LANES;
                    let weights =
                        isa.load(panels.start.add(column / PANEL * panels.pitch + $unit * PANEL + column % PANEL));
                    for state in 0..STATES {
                        let total = &mut totals[state][$set * vectors + vector];
                        *total = weights.mul_add(isa.splat(*states[state].add($unit)), *total);
                    }
                }
            };
        }
        let mut unit = units.start;
        while unit + sets <= units.end {
            for set in 0..sets {
                add_unit!(unit + set, set);
            }
            unit += sets;
        }
        while sets > 1 && unit < units.end {
            add_unit!(unit, 0);
            unit += 1;
        }
        for state in 0..STATES {
            for vector in 0..vectors {
                let place = sums[state].cast::<f32>().add(vector * I::LANES);
                let mut sum = isa.load(place);
                for set in 0..sets {
                    sum = sum + totals[state][set * vectors + vector];
                }
                sum.store(place);
            }
        }
    }
}

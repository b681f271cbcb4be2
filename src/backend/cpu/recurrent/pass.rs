//! One pass over a sequence: the products and the cells of each step, on the memory of one run.

use std::ops::Range;
use std::slice;

use super::cell::{ByGate, Sums};
use super::single::{self, Lookahead};
use super::{BLOCK_ROWS, Block, Float32, GROUP, MOST_GATES, Part, Product, Weights};
use crate::backend::cpu::gemm::{self, Next, PANEL, Panels, Rows, Sink};
use crate::backend::cpu::kernel::Context;
use crate::backend::cpu::simd::{Isa, prefetch};
use crate::graph::Cell;

/// How many sequences before its own cell a sequence's operands are fetched.
const ROWS_AHEAD: usize = 2;

/// The kernel with the memory of one run.
#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub kernel: &'a Float32,
    pub context: &'a Context<'a>,
}

/// One group of one sequence at one step.
#[derive(Clone, Copy)]
struct Site {
    step: usize,
    time: usize,
    row: usize,
    group: usize,
}

impl Pass<'_> {
    pub fn block(&self, place: usize) -> *mut Block {
        self.context.shared::<Block>().wrapping_add(place)
    }

    /// The state of one sequence before step number `step`.
    fn state(&self, step: usize, row: usize) -> *mut Block {
        self.block(self.kernel.places.states[step % 2] + row * self.kernel.sizes.width.div_ceil(GROUP))
    }

    /// One sequence's part of a buffer that has a number for each hidden unit.
    fn units(&self, place: usize, row: usize) -> *mut Block {
        self.block(place + row * self.kernel.sizes.hidden.div_ceil(GROUP))
    }

    /// Packs the weights that are not constant, and loads the initial states.
    ///
    /// # Safety
    /// As [`Kernel::run`](super::Kernel::run), and no thread is at work.
    pub unsafe fn start(&self) {
        let Float32 { simd, sizes, inputs, products, places, .. } = self.kernel;
        // SAFETY: the inputs are float32 of these sizes, and each place has room for what is put there.
        unsafe {
            for Product { matrix, weights } in products {
                if let Weights::PackedEachRun { place } = *weights {
                    self.context.parallel_ranges(matrix.groups(), 2 * GROUP * matrix.group_blocks(), |groups, _| {
                        matrix.pack(*simd, self.context.input(matrix.input), groups, self.block(place));
                    });
                }
            }
            for (row, state) in inputs.state.elements::<f32>(self.context).chunks(sizes.width).enumerate() {
                self.state(0, row).cast::<f32>().copy_from_nonoverlapping(state.as_ptr(), state.len());
            }
            let memories = inputs.memory.as_ref().map_or(&[][..], |memory| memory.elements::<f32>(self.context));
            for (row, memory) in memories.chunks(sizes.hidden).enumerate() {
                self.units(places.memory, row).cast::<f32>().copy_from_nonoverlapping(memory.as_ptr(), memory.len());
            }
        }
    }

    /// Writes the last states into the result.
    ///
    /// # Safety
    /// As [`Pass::start`].
    pub unsafe fn finish(&self) {
        let Float32 { recurrence, sizes, places, .. } = self.kernel;
        let result = self.context.output::<f32>();
        for row in 0..sizes.batch {
            // SAFETY: the result ends with a row of each state for each sequence.
            unsafe {
                let state = result.add(sizes.state_offset() + row * sizes.width);
                state.copy_from_nonoverlapping(self.state(sizes.steps, row).cast(), sizes.width);
                if recurrence.cell.has_memory() {
                    let memory = result.add(sizes.memory_offset() + row * sizes.hidden);
                    memory.copy_from_nonoverlapping(self.units(places.memory, row).cast(), sizes.hidden);
                }
            }
        }
    }

    /// One part of product number `index` of a step, and what the cell does after it.
    ///
    /// # Safety
    /// As [`Kernel::run`](super::Kernel::run). All earlier products are complete, no other thread has this part, and
    /// `sums` is this thread's scratch space.
    #[inline(always)]
    pub unsafe fn compute<I: Isa>(&self, isa: I, step: usize, index: usize, part: &Part, sums: *mut f32) {
        let kernel = self.kernel;
        let Product { matrix, weights } = &kernel.products[index];
        let groups = &part.groups[index];
        let time = kernel.recurrence.time(step, kernel.sizes.steps);
        let is_single = kernel.sizes.batch == 1;
        let packed = match weights {
            Weights::Packed(bytes) => bytes.as_ptr().cast::<Block>(),
            Weights::PackedEachRun { place } => self.block(*place),
        };
        let weights_at = |turn: usize| {
            let group = if step.is_multiple_of(2) { groups.start + turn } else { groups.end - 1 - turn };
            (group, packed.wrapping_add(group * matrix.group_blocks()).cast::<f32>())
        };
        for turn in 0..groups.len() {
            let (group, weights) = weights_at(turn);
            let units = matrix.units_of(group);
            let gate_pitch = if is_single { GROUP } else { units.next_multiple_of(PANEL) };
            let row_pitch = matrix.gates().len() * gate_pitch;
            for first in part.rows.clone().step_by(BLOCK_ROWS) {
                let rows = first..part.rows.end.min(first + BLOCK_ROWS);
                let left = if index == 0 { self.state(step, first) } else { self.units(kernel.places.halfway, first) };
                // SAFETY: the scratch space holds the gates of a block of rows, and the group is this thread's.
                unsafe {
                    if is_single {
                        self.fetch_operands(Site { step, time, row: 0, group });
                        let ahead = if kernel.looks_ahead { Some(self.lookahead(step, group, groups)) } else { None };
                        single::multiply(isa, left.cast(), weights, matrix, ahead, sums.cast());
                    } else {
                        let next_turn = (turn + usize::from(rows.end == part.rows.end)).min(groups.len() - 1);
                        let next = Next::Panels(weights_at(next_turn).1);
                        let left = Rows::new(left.cast(), matrix.depth.next_multiple_of(GROUP), rows.len());
                        let panels = Panels { next, ..matrix.panels(weights, gate_pitch) };
                        gemm::multiply(kernel.simd, left, panels, Sink::new(sums, row_pitch));
                    }
                    for row in rows.clone() {
                        if row + ROWS_AHEAD < rows.end {
                            self.fetch_operands(Site { step, time, row: row + ROWS_AHEAD, group });
                        }
                        let floats = slice::from_raw_parts_mut(sums.add((row - first) * row_pitch), row_pitch);
                        let sums = Sums::new(isa, floats, gate_pitch, units);
                        self.apply_cell(Site { step, time, row, group }, index == 0, sums);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn lookahead(&self, step: usize, group: usize, groups: &Range<usize>) -> Lookahead {
        let units = |groups: Range<usize>| groups.start * GROUP..self.kernel.sizes.width.min(groups.end * GROUP);
        Lookahead {
            step,
            own_units: units(groups.clone()),
            group_units: units(group..group + 1),
            next_state: self.state(step + 1, 0).cast(),
            sums: self.block(self.kernel.places.sums_ahead + group * MOST_GATES),
        }
    }

    /// Where the first gate's inputs of a site start.
    #[inline(always)]
    fn gate_inputs(&self, site: Site) -> *const f32 {
        let Float32 { recurrence, sizes, inputs, .. } = self.kernel;
        let row = (site.time * sizes.batch + site.row) * recurrence.cell.gates().len() * sizes.hidden;
        inputs.gate_inputs.start::<f32>(self.context).wrapping_add(row + site.group * GROUP)
    }

    #[inline(always)]
    fn output(&self, site: Site) -> *mut f32 {
        let sizes = &self.kernel.sizes;
        let row = (site.time * sizes.batch + site.row) * sizes.width;
        self.context.output::<f32>().wrapping_add(row + site.group * GROUP)
    }

    /// Has what a cell reads and writes in the long buffers fetched in advance.
    #[inline(always)]
    fn fetch_operands(&self, site: Site) {
        for line in [0, PANEL] {
            prefetch(self.output(site).wrapping_add(line));
            for gate in 0..self.kernel.recurrence.cell.gates().len() {
                prefetch(self.gate_inputs(site).wrapping_add(gate * self.kernel.sizes.hidden + line));
            }
        }
    }

    /// Applies the part of the cell that follows the first product of a step, or the second.
    ///
    /// # Safety
    /// As [`Pass::compute`], of whose part the site is.
    #[inline(always)]
    unsafe fn apply_cell<I: Isa>(&self, site: Site, is_first: bool, mut sums: Sums<'_, I>) {
        let Float32 { recurrence, sizes, inputs, places, products, .. } = self.kernel;
        let Site { step, time, row, group } = site;
        let ends_step = !is_first || products.len() == 1;
        let state = self.state(step, row).wrapping_add(group);
        let next_state = self.state(step + 1, row).wrapping_add(group);
        let memory = self.units(places.memory, row).wrapping_add(group);
        let gate_inputs = ByGate { start: self.gate_inputs(site), pitch: sizes.hidden };
        let of_group = |start: *const f32| ByGate { start: start.wrapping_add(group * GROUP), pitch: sizes.hidden };
        // SAFETY: the site's blocks are this thread's. A product's groups are those of the buffers that it touches.
        unsafe {
            let output = || slice::from_raw_parts_mut(self.output(site), GROUP.min(sizes.width - group * GROUP));
            if let Some(lengths) = &inputs.lengths
                && time as i64 >= *lengths.start::<i64>(self.context).add(row)
            {
                if ends_step {
                    *next_state = *state;
                    output().fill(0.0);
                }
                return;
            }
            match &recurrence.cell {
                Cell::Simple { activation } => {
                    sums.add(gate_inputs, &[0]);
                    sums.activate(activation, 0..1);
                }
                cell @ Cell::Lstm { gates, .. } if is_first => {
                    sums.add(gate_inputs, gates);
                    let peepholes = inputs.peepholes.as_ref().map(|weights| of_group(weights.start(self.context)));
                    sums.lstm(cell, peepholes, &mut *memory);
                }
                Cell::Lstm { .. } => {}
                Cell::Gru { gates, activations: [gate, candidate], reset_after } => {
                    if let Some(bias) = &inputs.state_bias {
                        sums.add(of_group(bias.start(self.context)), gates);
                    }
                    if is_first {
                        sums.add(gate_inputs, &gates[..2]);
                        sums.activate(gate, 0..2);
                        sums.gru_reset(if *reset_after { None } else { Some(&*state) }, &mut *memory);
                    }
                    if ends_step {
                        sums.add(gate_inputs, &gates[2..]);
                        sums.gru_update(candidate, &*state, &*memory);
                    }
                }
            }
            if ends_step {
                sums.deliver(&mut *next_state, Some(output()));
            } else {
                sums.deliver(&mut *self.units(places.halfway, row).add(group), None);
            }
        }
    }
}

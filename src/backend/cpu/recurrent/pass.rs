//! One pass over a sequence: the products and the cells of each step, on the memory of one run.

use std::ops::Range;
use std::slice;

use super::cell::{self, Block};
use super::single::{self, Lookahead};
use super::{BLOCK_ROWS, Float32, GROUP, MOST_GATES, Product, Weights};
use crate::backend::cpu::gemm::{self, PANEL, Rows, Sink};
use crate::backend::cpu::irregular::Dense;
use crate::backend::cpu::kernel::{Context, even_range};
use crate::backend::cpu::simd::{Isa, prefetch};
use crate::graph::Cell;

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
    /// As [`Kernel::run`](super::Kernel::run). All earlier products are complete, no other thread has this part, and `sums` is this
    /// thread's scratch space.
    #[inline(always)]
    pub unsafe fn compute<I: Isa>(&self, isa: I, step: usize, index: usize, part: usize, sums: *mut Block) {
        let kernel = self.kernel;
        let Product { matrix, weights } = &kernel.products[index];
        let groups = even_range(matrix.groups(), kernel.unit_parts, part % kernel.unit_parts);
        let rows = even_range(kernel.sizes.batch, kernel.row_parts, part / kernel.unit_parts);
        let time = kernel.recurrence.time(step, kernel.sizes.steps);
        let gates = matrix.gates().len();
        let packed = match weights {
            Weights::Packed(bytes) => bytes.as_ptr().cast::<Block>(),
            Weights::PackedEachRun { place } => self.block(*place),
        };
        let left = |row| if index == 0 { self.state(step, row) } else { self.units(kernel.places.halfway, row) };
        for turn in 0..groups.len() {
            let group = if step.is_multiple_of(2) { groups.start + turn } else { groups.end - 1 - turn };
            let weights = packed.wrapping_add(group * matrix.group_blocks()).cast::<f32>();
            for first in rows.clone().step_by(BLOCK_ROWS) {
                let block_rows = first..rows.end.min(first + BLOCK_ROWS);
                for row in block_rows.clone() {
                    self.fetch_operands(Site { step, time, row, group });
                }
                // SAFETY: the scratch space holds the gates of a block of rows, and the group is this thread's.
                unsafe {
                    if kernel.sizes.batch == 1 {
                        let ahead = kernel.looks_ahead.then(|| self.lookahead(step, group, &groups));
                        single::multiply(isa, left(0).cast(), weights, matrix, ahead, sums);
                    } else {
                        let pitch = matrix.depth.next_multiple_of(GROUP);
                        let left = Rows::new(left(first).cast(), pitch, block_rows.len());
                        gemm::multiply(
                            kernel.simd,
                            left,
                            matrix.panels(weights),
                            Sink::new(sums.cast(), gates * GROUP),
                        );
                    }
                    for row in block_rows {
                        let sums = slice::from_raw_parts_mut(sums.add((row - first) * gates), gates);
                        self.apply_cell(isa, Site { step, time, row, group }, index == 0, sums);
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

    /// Has what a cell reads and writes in the long buffers fetched during the product before it.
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
    unsafe fn apply_cell<I: Isa>(&self, isa: I, site: Site, is_first: bool, sums: &mut [Block]) {
        let Float32 { recurrence, sizes, inputs, places, .. } = self.kernel;
        let Site { step, time, row, group } = site;
        let ends_step = !is_first || !recurrence.has_second_product();
        // SAFETY: the site's blocks are this thread's, and the inputs have a number for each of its hidden units.
        unsafe {
            let state = self.state(step, row).wrapping_add(group);
            let next_state = self.state(step + 1, row).wrapping_add(group);
            let output_len = sizes.width.saturating_sub(group * GROUP).min(GROUP);
            if inputs.lengths.as_ref().is_some_and(|lengths| time as i64 >= lengths.elements::<i64>(self.context)[row])
            {
                if ends_step {
                    *next_state = *state;
                    self.output(site).write_bytes(0, output_len);
                }
                return;
            }
            let by_gate = |start: *const f32| cell::ByGate {
                start,
                pitch: sizes.hidden,
                len: sizes.hidden.saturating_sub(group * GROUP).min(GROUP),
            };
            let parameters = |input: &Dense| by_gate(input.start::<f32>(self.context).wrapping_add(group * GROUP));
            let gate_inputs = by_gate(self.gate_inputs(site));
            let memory = self.units(places.memory, row).wrapping_add(group);
            let fresh = match &recurrence.cell {
                Cell::Simple { activation } => cell::simple(isa, activation, &gate_inputs, sums),
                Cell::Lstm { .. } if !is_first => sums[0],
                cell @ Cell::Lstm { .. } => {
                    let peepholes = inputs.peepholes.as_ref().map(parameters);
                    cell::lstm(isa, cell, &gate_inputs, peepholes.as_ref(), sums, &mut *memory)
                }
                Cell::Gru { gates, activations: [gate, candidate], reset_after } => {
                    if let Some(bias) = &inputs.state_bias {
                        cell::add_by_gate(sums, &parameters(bias), gates);
                    }
                    if is_first {
                        cell::add_by_gate(&mut sums[..2], &gate_inputs, gates);
                        cell::activate(isa, gate, &mut sums[..2]);
                    }
                    let candidate_input = gate_inputs.read(gates[2]);
                    if *reset_after {
                        let sum = candidate_input + sums[0] * sums[2];
                        cell::gru_state(isa, candidate, sum, &sums[1], &*state)
                    } else if is_first {
                        *memory = sums[1];
                        sums[0] * *state
                    } else {
                        cell::gru_state(isa, candidate, candidate_input + sums[0], &*memory, &*state)
                    }
                }
            };
            if ends_step {
                *next_state = fresh;
                fresh.write(self.output(site), output_len);
            } else {
                *self.units(places.halfway, row).add(group) = fresh;
            }
        }
    }
}

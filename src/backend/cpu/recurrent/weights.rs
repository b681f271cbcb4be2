//! The state's weights, packed so that all gates of a group lie together: two panels for each gate, group by group.

use std::ops::Range;
use std::sync::Arc;

use super::{Block, GROUP, MOST_GATES};
use crate::Result;
use crate::backend::WeightCache;
use crate::backend::cpu::gemm::{PANEL, Panels, Strided};
use crate::backend::cpu::irregular::Dense;
use crate::backend::cpu::simd::Simd;
use crate::graph::{Bytes, Cell, Recurrence, RecurrenceInputs, RecurrenceSizes, Tensor, element_count};

/// Some blocks of rows of a dense input `[blocks * units, depth]`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Matrix {
    pub input: usize,
    offset: usize,
    gates: [usize; MOST_GATES],
    gate_count: usize,
    units: usize,
    pub depth: usize,
}

impl Matrix {
    fn new(input: &Dense, gates: &[usize], units: usize, depth: usize) -> Self {
        let mut padded = [0; MOST_GATES];
        padded[..gates.len()].copy_from_slice(gates);
        Self { input: input.index, offset: input.offset, gates: padded, gate_count: gates.len(), units, depth }
    }

    /// The matrices that a step multiplies by in turn.
    pub fn of(recurrence: &Recurrence, sizes: RecurrenceSizes, inputs: &RecurrenceInputs<Dense>) -> Vec<Self> {
        let of_gates = |gates: &[usize]| Self::new(&inputs.weights, gates, sizes.hidden, sizes.width);
        match (&recurrence.cell, &inputs.projection) {
            (Cell::Gru { gates, reset_after: false, .. }, _) => vec![of_gates(&gates[..2]), of_gates(&gates[2..])],
            (cell, Some(input)) => vec![of_gates(cell.gates()), Self::new(input, &[0], sizes.width, sizes.hidden)],
            (cell, None) => vec![of_gates(cell.gates())],
        }
    }

    /// The input's blocks, in the order in which they are packed.
    #[inline(always)]
    pub fn gates(&self) -> &[usize] {
        &self.gates[..self.gate_count]
    }

    #[inline(always)]
    pub fn groups(&self) -> usize {
        self.units.div_ceil(GROUP)
    }

    /// The size of one packed group.
    #[inline(always)]
    pub fn group_blocks(&self) -> usize {
        self.gate_count * self.depth
    }

    /// The packed size.
    pub fn blocks(&self) -> usize {
        self.groups() * self.group_blocks()
    }

    /// The units of a group that exist.
    #[inline(always)]
    pub fn units_of(&self, group: usize) -> usize {
        GROUP.min(self.units - group * GROUP)
    }

    /// The first `columns` of each gate, which are one panel or both, of the packed group that starts at `weights`.
    pub fn panels(&self, weights: *const f32, columns: usize) -> Panels {
        let matrix = Strided { start: weights, shape: [self.depth, self.gate_count * columns], strides: [0; 2] };
        Panels { pitch: self.depth * PANEL * (GROUP / columns), ..matrix.panels(weights) }
    }

    /// Packs some groups into their places. The columns past the last unit are left as they were.
    ///
    /// # Safety
    /// `buffer` is that of the input's node, and `packed` has room for [`Matrix::blocks`].
    pub unsafe fn pack(&self, simd: Simd, buffer: *const f32, groups: Range<usize>, packed: *mut Block) {
        for group in groups {
            let units = self.units_of(group);
            for (index, gate) in self.gates().iter().enumerate() {
                let start = buffer.wrapping_add(self.offset + (gate * self.units + group * GROUP) * self.depth);
                let source = Strided { start, shape: [self.depth, units], strides: [1, self.depth as isize] };
                // SAFETY: passed on to the caller.
                unsafe { source.pack(simd, packed.add(group * self.group_blocks() + index * self.depth).cast()) };
            }
        }
    }
}

/// The packed matrices of all plans of one back end, by the fingerprints of their tensors.
#[derive(Default)]
pub struct Cache(WeightCache<(u128, Matrix), Bytes>);

impl Cache {
    pub(super) fn get_or_pack(&self, matrix: &Matrix, tensor: &Tensor, simd: Simd) -> Result<Arc<Bytes>> {
        self.0.get_or_pack((tensor.fingerprint(), matrix.clone()), || {
            let mut packed = Bytes::for_filling(element_count(&[matrix.blocks(), size_of::<Block>()])?)?;
            let buffer = tensor.elements::<f32>().as_ptr();
            // SAFETY: the tensor is the buffer that the matrix's input views, and `packed` was made to measure.
            unsafe { matrix.pack(simd, buffer, 0..matrix.groups(), packed.as_mut_ptr().cast()) };
            tensor.set_aside();
            Ok(packed)
        })
    }
}

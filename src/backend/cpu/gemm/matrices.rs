//! Constant matrices in the form that their arithmetic reads.

use std::ops::Range;

use super::rounding::round_against_drift;
use super::{Arithmetic, Next, PANEL, Panels, Rows, paired};
use crate::Result;
use crate::backend::cpu::simd::{Simd, with_isa};
use crate::backend::cpu::threads::Team;
use crate::graph::{Bytes, element_count};

/// Several matrices of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PackedShape {
    pub arithmetic: Arithmetic,
    pub count: usize,
    pub depth: usize,
    pub columns: usize,
}

impl PackedShape {
    pub fn panels(&self) -> usize {
        self.columns.div_ceil(PANEL)
    }

    /// Cache lines of a panel.
    pub fn panel_lines(&self) -> usize {
        match self.arithmetic {
            Arithmetic::Plain => self.depth,
            Arithmetic::Paired => paired::HEADER + self.padded_depth(),
            Arithmetic::Bf16 | Arithmetic::Bf16Amx | Arithmetic::F16 => self.padded_depth() / 2,
        }
    }

    pub fn padded_depth(&self) -> usize {
        self.depth.next_multiple_of(self.arithmetic.depth_step())
    }

    /// Floats of a matrix before its panels.
    fn factor_floats(&self) -> usize {
        if self.arithmetic == Arithmetic::Paired { paired::factor_floats(self.depth) } else { 0 }
    }

    fn matrix_floats(&self) -> usize {
        self.factor_floats() + self.panels() * self.panel_lines() * PANEL
    }

    pub fn bytes(&self) -> usize {
        self.count.saturating_mul(4 * self.matrix_floats())
    }

    /// Floats of scratch space that [`PackedMatrices::prepare`] needs for each row.
    pub fn prepared_floats(&self) -> usize {
        match self.arithmetic {
            Arithmetic::Plain => 0,
            Arithmetic::Paired => paired::row_floats(self.depth),
            Arithmetic::Bf16 => self.panel_lines().next_multiple_of(PANEL),
            // An odd number of cache lines spreads a tile's rows over the cache's sets.
            Arithmetic::Bf16Amx => self.panel_lines() | PANEL,
            // A tile of few rows is read as if it had all, which reaches past its end.
            Arithmetic::F16 => self.panel_lines().next_multiple_of(PANEL) + PANEL,
        }
    }
}

pub struct PackedMatrices {
    shape: PackedShape,
    bytes: Bytes,
}

impl AsRef<[u8]> for PackedMatrices {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Takes the weights of [`PackedMatrices`] from several threads at once.
pub struct Packer {
    shape: PackedShape,
    start: *mut f32,
    /// For each row of a matrix, its cache line in a panel.
    lines: Vec<usize>,
    /// For bfloat16, the sum of the rounding errors of each column so far, by matrix and panel.
    drifts: *mut [f32; PANEL],
}

// SAFETY: the callers of `put` keep to separate panels.
unsafe impl Sync for Packer {}

impl Packer {
    /// Sets one row of one panel.
    ///
    /// # Safety
    /// The panel exists, and no other thread writes to it meanwhile.
    #[inline(always)]
    pub unsafe fn put(&self, matrix: usize, panel: usize, row: usize, weights: [f32; PANEL]) {
        let shape = &self.shape;
        let line = panel * shape.panel_lines() + self.lines[row];
        let offset = matrix * shape.matrix_floats() + shape.factor_floats() + line * PANEL;
        // SAFETY: passed on to the caller.
        let target = unsafe { &mut *self.start.add(offset).cast::<[u32; PANEL]>() };
        if cfg!(target_arch = "aarch64") && shape.arithmetic == Arithmetic::F16 {
            let rows: &mut [[half::f16; PANEL]; 2] = bytemuck::cast_mut(target);
            rows[row % 2] = weights.map(half::f16::from_f32);
        } else if shape.arithmetic.is_narrow() {
            // SAFETY: passed on to the caller.
            let drifts = unsafe { &mut *self.drifts.add(matrix * shape.panels() + panel) };
            for ((word, weight), drift) in target.iter_mut().zip(weights).zip(drifts) {
                *word |= u32::from(round_against_drift(weight, drift)) << (row % 2 * 16);
            }
        } else {
            *target = bytemuck::cast(weights);
        }
    }

    fn matrix(&self, index: usize) -> *mut f32 {
        self.start.wrapping_add(index * self.shape.matrix_floats())
    }
}

impl PackedMatrices {
    /// Has `fill` put each weight once; those that it leaves out are zeros.
    pub fn pack(shape: PackedShape, simd: Simd, team: &Team, fill: impl FnOnce(&Packer)) -> Result<Self> {
        let floats = shape.matrix_floats();
        let mut bytes = Bytes::for_filling(element_count(&[shape.count, floats, 4])?)?;
        let mut lines = Vec::new();
        lines.try_reserve_exact(shape.depth).map_err(|_| error!(OutOfMemory, "out of memory while packing weights"))?;
        lines.extend((0..shape.depth).map(|row| match shape.arithmetic {
            Arithmetic::Plain => row,
            Arithmetic::Paired => paired::HEADER + paired::slot(shape.depth, row),
            Arithmetic::Bf16 | Arithmetic::Bf16Amx | Arithmetic::F16 => row / 2,
        }));
        let rounded_panels = if shape.arithmetic.is_narrow() { shape.count * shape.panels() } else { 0 };
        let mut drifts = Bytes::zeroed(rounded_panels * 4 * PANEL)?;
        let packer = Packer { shape, start: bytes.as_mut_ptr().cast(), lines, drifts: drifts.as_mut_ptr().cast() };
        fill(&packer);
        if shape.arithmetic == Arithmetic::Paired {
            team.share(shape.count, &|_, matrices| {
                for index in matrices {
                    // SAFETY: each matrix goes to one thread.
                    let matrix = unsafe { std::slice::from_raw_parts_mut(packer.matrix(index), floats) };
                    let (factors, panels) = matrix.split_at_mut(shape.factor_floats());
                    let panels = panels.as_chunks_mut().0;
                    with_isa!(simd, |isa| paired::finish_matrix(isa, shape.depth, factors, panels, shape.columns));
                }
            });
        }
        Ok(Self { shape, bytes })
    }

    /// From the bytes of matrices that were packed in this shape.
    pub fn restore(shape: PackedShape, bytes: Bytes) -> Self {
        assert_eq!(bytes.len(), shape.bytes());
        Self { shape, bytes }
    }

    pub fn shape(&self) -> &PackedShape {
        &self.shape
    }

    fn matrix(&self, index: usize) -> *const f32 {
        self.bytes.as_ptr().cast::<f32>().wrapping_add(index * self.shape.matrix_floats())
    }

    /// Some columns of a matrix, from the start of a panel. What follows them in memory is expected to be used next.
    pub fn panels(&self, matrix: usize, columns: Range<usize>) -> Panels {
        let PackedShape { arithmetic, depth, .. } = self.shape;
        let pitch = self.shape.panel_lines() * PANEL;
        let start = self.matrix(matrix).wrapping_add(self.shape.factor_floats() + columns.start / PANEL * pitch);
        let next = Next::Panels(start.wrapping_add(columns.len().div_ceil(PANEL) * pitch));
        Panels {
            arithmetic,
            start,
            pitch,
            depth,
            columns: columns.len(),
            in_matrix: self.shape.panels(),
            are_cached: false,
            next,
        }
    }

    /// The rows that [`PackedMatrices::prepare`] returns for these arguments.
    pub fn prepared<'a>(&self, rows: Rows<'a>, scratch: *mut f32) -> Rows<'a> {
        match self.shape.arithmetic {
            Arithmetic::Plain => rows,
            _ => Rows::new(scratch, self.shape.prepared_floats(), rows.count),
        }
    }

    /// Brings rows into the form that a product with this matrix needs. Plain arithmetic reads them where they are.
    ///
    /// # Safety
    /// The rows are valid, `scratch` has [`PackedShape::prepared_floats`] for each, and the arithmetic runs on `simd`.
    pub unsafe fn prepare<'a>(&self, simd: Simd, matrix: usize, rows: Rows<'a>, scratch: *mut f32) -> Rows<'a> {
        match (self.shape.arithmetic, simd) {
            (Arithmetic::Plain, _) => {}
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            // SAFETY: passed on to the caller.
            (Arithmetic::Bf16Amx, Simd::Avx512(isa)) => unsafe {
                super::bf16_amx::prepare(isa, &self.shape, rows, scratch)
            },
            #[cfg(target_arch = "aarch64")]
            // SAFETY: passed on to the caller.
            (Arithmetic::F16, Simd::Neon(isa)) => unsafe { super::f16::prepare(isa, &self.shape, rows, scratch) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: passed on to the caller.
            (_, Simd::Avx512(isa)) => unsafe {
                let row_tiles = super::RowTiles::new(self.shape.arithmetic, simd, rows.count, self.shape.panels());
                super::prepared::prepare(isa, &self.shape, row_tiles, self.matrix(matrix), rows, scratch);
            },
            (arithmetic, _) => unreachable!("{arithmetic:?} does not run on {simd:?}, for matrix {matrix}"),
        }
        self.prepared(rows, scratch)
    }
}

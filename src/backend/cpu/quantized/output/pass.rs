//! The arithmetic from sums to results: over a matrix in memory, or over a microkernel's tile in its registers.

use crate::backend::cpu::simd::integers::IntegerIsa;
use crate::backend::cpu::simd::{Vector, prefetch, prefetch_for_writing};
use crate::backend::requantization::Rounding;
use crate::graph::DType;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Bytes,
    Floats,
}

impl Format {
    pub fn of(dtype: DType) -> Self {
        if dtype == DType::F32 { Self::Floats } else { Self::Bytes }
    }

    #[inline(always)]
    pub fn size(self) -> usize {
        if self == Self::Floats { 4 } else { 1 }
    }
}

/// What a pass does besides scaling, shifting and clamping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Steps {
    /// Whether the sums are integers.
    pub converts: bool,
    pub rounds: bool,
    pub residual: Option<Format>,
    pub output: Format,
}

/// The common ones get loops of their own, from which the choices are gone.
impl Steps {
    pub const PLAIN: Self = Self { converts: true, rounds: false, residual: None, output: Format::Bytes };
    pub const FROM_FLOATS: Self = Self { converts: false, ..Self::PLAIN };
    pub const TO_FLOATS: Self = Self { output: Format::Floats, ..Self::PLAIN };
    pub const WITH_RESIDUAL: Self = Self { rounds: true, residual: Some(Format::Bytes), ..Self::PLAIN };
}

/// The numbers that are the same for all filters.
#[derive(Clone, Copy)]
pub struct Numbers {
    pub rounding: Rounding,
    /// Each element `x` of the residual adds `x * factor + shift`, once the flip has made codes unsigned.
    pub residual_flip: u8,
    pub residual_factor: f32,
    pub residual_shift: f32,
    pub bounds: (f32, f32),
    pub zero_point: i32,
}

/// One pass over a matrix of sums. Pointers are to the first row and column that are left, and pitches are in bytes.
#[derive(Clone, Copy)]
pub struct Pass {
    pub steps: Steps,
    pub numbers: Numbers,
    pub columns: usize,
    /// Padded to whole vectors.
    pub factors: *const f32,
    pub biases: *const f32,
    pub residuals: *const u8,
    pub residual_pitch: usize,
    pub target: *mut u8,
    pub target_pitch: usize,
}

impl Pass {
    /// `steps` are its own.
    ///
    /// # Safety
    /// The pass has so many rows, whose results are this thread's. Rows of sums are whole vectors.
    #[inline(always)]
    pub unsafe fn over_matrix<I: IntegerIsa>(
        mut self,
        isa: I,
        steps: Steps,
        (mut sums, pitch): (*const i32, usize),
        rows: usize,
    ) {
        let columns = self.columns;
        let whole = columns - columns % I::LANES;
        for _ in 0..rows {
            // SAFETY: passed on to the caller.
            unsafe {
                let mut column = 0;
                while steps.output == Format::Bytes && column + 4 * I::LANES <= whole {
                    let mut four = [isa.zero(); 4];
                    for (index, vector) in four.iter_mut().enumerate() {
                        *vector = load_sums(isa, steps, sums.add(column + index * I::LANES));
                    }
                    self.write_four(isa, steps, four, column);
                    column += 4 * I::LANES;
                }
                while column < whole {
                    self.write(isa, steps, load_sums(isa, steps, sums.add(column)), column, I::LANES);
                    column += I::LANES;
                }
                if whole < columns {
                    self.write(isa, steps, load_sums(isa, steps, sums.add(whole)), whole, columns - whole);
                }
            }
            sums = sums.wrapping_add(pitch);
            self.skip_row();
        }
    }

    /// Whether [`Self::over_tile`] can take these steps for so many columns.
    pub fn suits_tiles<I: IntegerIsa>(_: I, steps: Steps, columns: usize) -> bool {
        let has_whole_stores = columns.is_multiple_of(I::LANES) || I::MASKS_BYTES && columns < 3 * I::LANES;
        has_whole_stores && matches!(steps, Steps::PLAIN | Steps::WITH_RESIDUAL)
    }

    /// Asks for the lines that the next rows will touch, which then arrive while their sums are formed.
    #[inline(always)]
    pub fn fetch_rows(&self, rows: usize) {
        for row in 0..rows {
            prefetch_for_writing(self.target.wrapping_add(row * self.target_pitch).cast());
            if self.steps.residual.is_some() {
                prefetch(self.residuals.wrapping_add(row * self.residual_pitch).cast());
            }
        }
    }

    /// Writes the results of the first rows, and takes those off.
    ///
    /// # Safety
    /// It [suits tiles](Self::suits_tiles), and has so many rows and vectors, whose results are this thread's.
    #[inline(always)]
    pub unsafe fn over_tile<I: IntegerIsa, const R: usize, const V: usize>(
        &mut self,
        isa: I,
        sums: &[[I::Words; V]; R],
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.steps.residual {
                None => self.tile_with(isa, Steps::PLAIN, sums),
                Some(_) => self.tile_with(isa, Steps::WITH_RESIDUAL, sums),
            }
        }
    }

    #[inline(always)]
    pub fn skip_columns(&mut self, columns: usize) {
        self.columns = self.columns.saturating_sub(columns);
        self.factors = self.factors.wrapping_add(columns);
        self.biases = self.biases.wrapping_add(columns);
        self.residuals = self.residuals.wrapping_add(columns * self.steps.residual.map_or(0, Format::size));
        self.target = self.target.wrapping_add(columns * self.steps.output.size());
    }

    #[inline(always)]
    fn skip_row(&mut self) {
        self.residuals = self.residuals.wrapping_add(self.residual_pitch);
        self.target = self.target.wrapping_add(self.target_pitch);
    }

    /// # Safety
    /// As for [`Self::over_tile`].
    #[inline(always)]
    unsafe fn tile_with<I: IntegerIsa, const R: usize, const V: usize>(
        &mut self,
        isa: I,
        steps: Steps,
        sums: &[[I::Words; V]; R],
    ) {
        // Written out, since sums that a loop picks would have to lie in memory.
        macro_rules! rows {
            ($($row:literal)*) => {$(
                if let Some(row) = sums.get($row) {
                    // SAFETY: passed on to the caller.
                    unsafe { self.tile_row(isa, steps, row) };
                }
            )*};
        }
        const { assert!(R <= 6) };
        rows!(0 1 2 3 4 5);
    }

    /// # Safety
    /// As for [`Self::over_tile`].
    #[inline(always)]
    unsafe fn tile_row<I: IntegerIsa, const V: usize>(&mut self, isa: I, steps: Steps, sums: &[I::Words; V]) {
        // SAFETY: passed on to the caller.
        unsafe {
            if let &[a, b, c, d] = &sums[..] {
                self.write_four(
                    isa,
                    steps,
                    [isa.to_floats(a), isa.to_floats(b), isa.to_floats(c), isa.to_floats(d)],
                    0,
                );
            } else {
                for (index, &sums) in sums.iter().enumerate() {
                    let column = index * I::LANES;
                    let may_be_short = I::MASKS_BYTES && index + 1 == V;
                    let count = if may_be_short { I::LANES.min(self.columns - column) } else { I::LANES };
                    self.write(isa, steps, isa.to_floats(sums), column, count);
                }
            }
        }
        self.skip_row();
    }

    /// `count` results of the first row, from `column` on, before they are rounded.
    ///
    /// # Safety
    /// They exist, and are at most a vector.
    #[inline(always)]
    unsafe fn results<I: IntegerIsa>(
        &self,
        isa: I,
        steps: Steps,
        sums: I::Vector,
        column: usize,
        count: usize,
    ) -> I::Vector {
        let Numbers { rounding, residual_flip, residual_factor, residual_shift, bounds, .. } = self.numbers;
        // SAFETY: factors and biases are padded to whole vectors, and the caller vouches for the rest.
        unsafe {
            let mut y = sums.mul_add(isa.load(self.factors.add(column)), isa.load(self.biases.add(column)));
            if steps.rounds {
                let kept = y.at_least(isa.splat(rounding.bounds.0)).at_most(isa.splat(rounding.bounds.1));
                y = kept.round_half_even().mul_add(isa.splat(rounding.factor), isa.splat(residual_shift));
            } else if steps.residual.is_some() {
                y = y + isa.splat(residual_shift);
            }
            if let Some(format) = steps.residual {
                let source = self.residuals.add(column * format.size());
                let residual = match format {
                    Format::Floats => isa.load_up_to(source.cast(), count),
                    Format::Bytes => {
                        let codes = isa.load_bytes_up_to(source, count);
                        isa.to_floats(isa.xor_words(codes, isa.splat_word(residual_flip.into())))
                    }
                };
                y = residual.mul_add(isa.splat(residual_factor), y);
            }
            y.at_least(isa.splat(bounds.0)).at_most(isa.splat(bounds.1))
        }
    }

    /// Stores what [`Self::results`] gives.
    ///
    /// # Safety
    /// As for that, and they are this thread's.
    #[inline(always)]
    unsafe fn write<I: IntegerIsa>(&self, isa: I, steps: Steps, sums: I::Vector, column: usize, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            let y = self.results(isa, steps, sums, column, count);
            let target = self.target.add(column * steps.output.size());
            if steps.output == Format::Floats {
                return y.store_up_to(target.cast(), count);
            }
            let codes = isa.add_words(isa.to_words(y), isa.splat_word(self.numbers.zero_point));
            isa.store_bytes_up_to(codes, target, count);
        }
    }

    /// Four vectors of codes fill one.
    ///
    /// # Safety
    /// As for [`Self::write`], and the results are bytes.
    #[inline(always)]
    unsafe fn write_four<I: IntegerIsa>(&self, isa: I, steps: Steps, [a, b, c, d]: [I::Vector; 4], column: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            let codes = [
                isa.to_words(self.results(isa, steps, a, column, I::LANES)),
                isa.to_words(self.results(isa, steps, b, column + I::LANES, I::LANES)),
                isa.to_words(self.results(isa, steps, c, column + 2 * I::LANES, I::LANES)),
                isa.to_words(self.results(isa, steps, d, column + 3 * I::LANES, I::LANES)),
            ];
            isa.store_codes(codes, self.numbers.zero_point, self.target.add(column));
        }
    }
}

/// # Safety
/// A whole vector is readable.
#[inline(always)]
unsafe fn load_sums<I: IntegerIsa>(isa: I, steps: Steps, sums: *const i32) -> I::Vector {
    // SAFETY: passed on to the caller.
    unsafe { if steps.converts { isa.to_floats(isa.load_words(sums)) } else { isa.load(sums.cast()) } }
}

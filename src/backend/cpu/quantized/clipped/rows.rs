//! Chooses the form of a block of rows, and writes it.

use std::arch::x86_64::*;

use super::{Form, Outlier};

const CHUNK: usize = 32;
/// With more outliers than one in so many codes, a form never pays.
const CODES_PER_OUTLIER: usize = 16;

/// Fewer filters do not repay a look at the codes.
const FEWEST_CLIPPED_FILTERS: usize = 32;

// Cycles on Zen 3. The first three are for a code of a row and 32 filters.
const QUAD_CYCLES: f32 = 0.82;
const PAIR_CYCLES: f32 = 1.0;
const WIDENED_CYCLES: f32 = 1.2;
/// To list an outlier, and to multiply it by 32 filters.
const LISTING_CYCLES: f32 = 14.0;
const OUTLIER_CYCLES: f32 = 5.0;

/// The start of a thread's scratch space, which the codes and the outliers follow.
#[repr(C, align(64))]
pub struct ClippedRows {
    pub(super) form: Form,
    /// What has been taken from every code.
    pub lowest: u8,
    /// The bytes of all rows, in whole chunks.
    pub(super) len: usize,
    pub(super) outliers: usize,
}

/// For rows of so many bytes in all. Either half is large enough for the odd codes, or for the outliers.
pub fn scratch_bytes(len: usize) -> usize {
    size_of::<ClippedRows>() + 2 * len.next_multiple_of(CHUNK)
}

/// Codes from `lowest` to `highest`.
#[derive(Clone, Copy)]
struct Window {
    lowest: u8,
    highest: u8,
}

impl Window {
    fn around(zero_point: u8, span: u8) -> Self {
        let lowest = zero_point.saturating_sub(span / 2).min(span.wrapping_neg());
        Self { lowest, highest: lowest + (span - 1) }
    }

    /// # Safety
    /// The CPU has AVX2.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn clip(self, codes: __m256i) -> __m256i {
        let at_least = _mm256_max_epu8(codes, _mm256_set1_epi8(self.lowest.cast_signed()));
        _mm256_min_epu8(at_least, _mm256_set1_epi8(self.highest.cast_signed()))
    }
}

/// A bit for each code that clipping has changed.
///
/// # Safety
/// The CPU has AVX2.
#[inline]
#[target_feature(enable = "avx2")]
fn changed(codes: __m256i, clipped: __m256i) -> u32 {
    !_mm256_movemask_epi8(_mm256_cmpeq_epi8(codes, clipped)).cast_unsigned()
}

/// Rows without gaps, a chunk at a time, as unsigned codes. The last chunk is filled up with the zero point.
struct Chunks<'a> {
    whole: &'a [[u8; CHUNK]],
    last: Option<[u8; CHUNK]>,
    flip: u8,
}

impl<'a> Chunks<'a> {
    fn new(codes: &'a [u8], flip: u8, zero_point: u8) -> Self {
        let (whole, rest) = codes.as_chunks();
        let last = (!rest.is_empty()).then(|| {
            let mut last = [zero_point ^ flip; CHUNK];
            last[..rest.len()].copy_from_slice(rest);
            last
        });
        Self { whole, last, flip }
    }

    /// `visit` also gets each chunk's offset.
    ///
    /// # Safety
    /// The CPU has AVX2.
    #[inline]
    #[target_feature(enable = "avx2,popcnt")]
    fn each(&self, mut visit: impl FnMut(usize, __m256i)) {
        let flip = _mm256_set1_epi8(self.flip.cast_signed());
        // One call, which is then inlined.
        for index in 0..self.whole.len() + usize::from(self.last.is_some()) {
            let Some(&chunk) = self.whole.get(index).or(self.last.as_ref()) else { return };
            visit(index * CHUNK, _mm256_xor_si256(bytemuck::cast(chunk), flip));
        }
    }

    /// How many codes lie outside each window.
    ///
    /// # Safety
    /// The CPU has AVX2.
    #[target_feature(enable = "avx2,popcnt")]
    fn outside(&self, windows: [Window; 2]) -> [usize; 2] {
        let mut counts = [0; 2];
        self.each(|_, codes| {
            for (count, window) in counts.iter_mut().zip(windows) {
                *count += changed(codes, window.clip(codes)).count_ones() as usize;
            }
        });
        counts
    }
}

fn cheapest(len: usize, filters: usize, [quad_outliers, pair_outliers]: [usize; 2]) -> Form {
    let columns = filters as f32 / 32.0;
    let cycles = |per_code: f32, outliers: usize| match outliers <= len / CODES_PER_OUTLIER {
        true => len as f32 * columns * per_code + outliers as f32 * (LISTING_CYCLES + columns * OUTLIER_CYCLES),
        false => f32::INFINITY,
    };
    let forms = [
        (Form::Quads, cycles(QUAD_CYCLES, quad_outliers)),
        (Form::Pairs, cycles(PAIR_CYCLES, pair_outliers)),
        (Form::Widened, cycles(WIDENED_CYCLES, 0)),
    ];
    forms.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).map_or(Form::Widened, |(form, _)| form)
}

impl ClippedRows {
    /// Prepares rows of `depth` codes for so many filters. `zero_point` is that of the codes once `flip` has made them
    /// unsigned.
    ///
    /// # Safety
    /// The CPU has AVX2. The target is aligned, has [`scratch_bytes`], and is this thread's. The depth is a multiple of 4.
    #[target_feature(enable = "avx2,popcnt")]
    pub unsafe fn write(target: *mut Self, codes: &[u8], depth: usize, filters: usize, flip: u8, zero_point: u8) {
        let chunks = Chunks::new(codes, flip, zero_point);
        let windows = [64, 128].map(|span| Window::around(zero_point, span));
        let form = if filters < FEWEST_CLIPPED_FILTERS {
            Form::Widened
        } else {
            cheapest(codes.len(), filters, chunks.outside(windows))
        };
        let len = codes.len().next_multiple_of(CHUNK);
        let first_half = target.wrapping_add(1).cast::<u8>();
        let second_half = first_half.wrapping_add(len);
        if form == Form::Widened {
            // SAFETY: each half holds all chunks, and the caller vouches for the target.
            unsafe {
                chunks.each(|at, codes| {
                    _mm256_storeu_si256(first_half.add(at).cast(), _mm256_and_si256(codes, _mm256_set1_epi16(0xff)));
                    _mm256_storeu_si256(second_half.add(at).cast(), _mm256_srli_epi16::<8>(codes));
                });
                return target.write(Self { form, lowest: 0, len, outliers: 0 });
            }
        }

        let window = windows[usize::from(form == Form::Pairs)];
        let lowest = _mm256_set1_epi8(window.lowest.cast_signed());
        let mut outliers = 0;
        let mut row = 0;
        let mut row_end = depth;
        chunks.each(|at, unsigned| {
            let clipped = window.clip(unsigned);
            // SAFETY: the first half holds all chunks.
            unsafe { _mm256_storeu_si256(first_half.add(at).cast(), _mm256_sub_epi8(clipped, lowest)) };
            let mut bits = changed(unsigned, clipped);
            while bits != 0 {
                let position = at + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                while position >= row_end {
                    row += 1;
                    row_end += depth;
                }
                let code = codes[position] ^ flip;
                let outlier = Outlier {
                    row,
                    step: ((position + depth - row_end) / 4) as u32,
                    magnitude: i32::from(code.abs_diff(code.clamp(window.lowest, window.highest)))
                        << (position % 4 * 8),
                    signs: if code < window.lowest { -1 } else { 0x0001_0001 },
                };
                // SAFETY: `cheapest` has seen that the second half holds them all.
                unsafe { second_half.cast::<Outlier>().add(outliers).write(outlier) };
                outliers += 1;
            }
        });
        // SAFETY: passed on to the caller.
        unsafe { target.write(Self { form, lowest: window.lowest, len, outliers }) };
    }
}

const _: () = assert!(size_of::<Outlier>() <= CODES_PER_OUTLIER);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_holds_its_zero_point_and_stays_within_a_byte() {
        for (zero_point, span) in (0..=255).flat_map(|zero_point| [(zero_point, 64), (zero_point, 128)]) {
            let Window { lowest, highest } = Window::around(zero_point, span);
            assert!((lowest..=highest).contains(&zero_point) && highest - lowest == span - 1, "{zero_point}");
        }
    }

    #[test]
    fn rarer_outliers_allow_a_quicker_form() {
        let forms = [[50, 5], [3000, 50], [9000, 4000]].map(|outliers| cheapest(16_384, 256, outliers));
        assert_eq!(forms, [Form::Quads, Form::Pairs, Form::Widened]);
    }
}

//! Transposition in blocks of four by four, with the vectors that every CPU of the architecture has.

/// Rows of adjacent floats.
#[derive(Clone, Copy)]
pub struct Block<P> {
    pub start: P,
    pub pitch: isize,
}

/// Copies each of the source's `rows` into a column of the target.
///
/// # Safety
/// The source has `rows` rows of `columns`, the target `columns` rows of `rows`, and they do not overlap.
pub unsafe fn transpose(source: Block<*const f32>, target: Block<*mut f32>, rows: usize, columns: usize) {
    let from = |row: usize, column: usize| source.start.wrapping_offset(row as isize * source.pitch + column as isize);
    let to = |row: usize, column: usize| target.start.wrapping_offset(column as isize * target.pitch + row as isize);
    // SAFETY: passed on to the caller.
    unsafe {
        if columns < 4 {
            for column in 0..columns {
                for row in 0..rows {
                    *to(row, column) = *from(row, column);
                }
            }
        } else if rows < 4 {
            for row in 0..rows {
                for column in 0..columns {
                    *to(row, column) = *from(row, column);
                }
            }
        } else {
            // The last blocks may overlap those before them. Sixteen rows fill a cache line of the target.
            for first in (0..rows).step_by(16) {
                for column in (0..columns).step_by(4).map(|column| column.min(columns - 4)) {
                    for row in (first..rows.min(first + 16)).step_by(4).map(|row| row.min(rows - 4)) {
                        let block = [0, 1, 2, 3].map(|at| from(row + at, column).cast::<[f32; 4]>().read());
                        for (at, line) in transposed(block).into_iter().enumerate() {
                            to(row, column + at).cast::<[f32; 4]>().write(line);
                        }
                    }
                }
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transposed(block: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    use std::arch::x86_64::{__m128, _MM_TRANSPOSE4_PS};
    let [mut a, mut b, mut c, mut d] = bytemuck::cast::<_, [__m128; 4]>(block);
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
    bytemuck::cast([a, b, c, d])
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn transposed(block: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    use std::arch::aarch64::{float32x4_t, vzip1q_f32, vzip2q_f32};
    // SAFETY: every AArch64 CPU has NEON.
    let zip = |[a, b, c, d]: [float32x4_t; 4]| unsafe {
        [vzip1q_f32(a, c), vzip2q_f32(a, c), vzip1q_f32(b, d), vzip2q_f32(b, d)]
    };
    bytemuck::cast(zip(zip(bytemuck::cast(block))))
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
#[inline(always)]
fn transposed(block: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    std::array::from_fn(|column| block.map(|row| row[column]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_is_transposed_within_its_bounds() {
        let source: Vec<f32> = (1..=40 * 23).map(|value| value as f32).collect();
        for (rows, columns) in (0..38).flat_map(|rows| (0..11).map(move |columns| (rows, columns))) {
            let mut target = vec![0.0; 11 * 41];
            let from = Block { start: source.as_ptr(), pitch: 23 };
            let to = Block { start: target.as_mut_ptr(), pitch: 41 };
            // SAFETY: both hold the largest of the sizes.
            unsafe { transpose(from, to, rows, columns) };
            for (index, &value) in target.iter().enumerate() {
                let row = index % 41;
                let column = index / 41;
                assert_eq!(value, if row < rows && column < columns { source[row * 23 + column] } else { 0.0 });
            }
        }
    }
}

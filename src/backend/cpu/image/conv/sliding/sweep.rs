//! Depthwise windows three pixels wide, swept along a row for one vector of channels at a time.
//!
//! The weights stay in registers for the whole row. Each column of the input is loaded once, and goes into the up to
//! three outputs that it belongs to.

use super::{Columns, Line};
use crate::backend::cpu::gemm::PANEL;
use crate::backend::cpu::simd::{Isa, Vector};

/// # Safety
/// The line has `ROWS` rows and no residual, and the channels are whole vectors.
#[inline(always)]
pub unsafe fn sweep<I: Isa, const ROWS: usize, const STRIDE: usize>(isa: I, channels: usize, line: &Line<'_>) {
    let Columns { offset, pitch, count, first, outputs } = line.columns;
    let sink = line.sink;
    let low = isa.splat(sink.low);
    let high = isa.splat(sink.high);
    for channel in (0..channels).step_by(I::LANES) {
        // SAFETY: only pixels inside the image are read, and only those inside the output are written.
        unsafe {
            let packed = line.weights.add(channel / PANEL * line.panel_pitch + channel % PANEL);
            let mut weights = [[isa.zero(); 3]; ROWS];
            let bias = sink.bias(isa, channel);
            for (tap, weight) in weights.as_flattened_mut().iter_mut().enumerate() {
                *weight = isa.load(packed.add(tap * PANEL));
            }
            let rows: [_; ROWS] = std::array::from_fn(|row| line.rows[row].wrapping_add(offset + channel));
            let mut x = first;
            let mut target = sink.output.add(channel);
            // Adds the next column to some sums, each with the weights of its own tap.
            macro_rules! add_column {
                ($($sum:ident $tap:literal),+) => {
                    if (x as usize) < count {
                        for (row, weights) in rows.iter().zip(&weights) {
                            let value = isa.load(row.add(x as usize * pitch));
                            $($sum = value.mul_add(weights[$tap], $sum);)+
                        }
                    }
                    x += 1;
                };
            }
            let mut this = bias;
            let mut next = bias;
            add_column!(this 0);
            if STRIDE == 1 {
                add_column!(this 1, next 0);
            }
            let mut left = outputs;
            while left > 0 {
                // Inside the image, three outputs in a row bring the sums back to the registers that they started in.
                while I::IS_TUNED && STRIDE == 1 && left >= 3 && x >= 0 && x as usize + 3 <= count {
                    let mut at = x as usize * pitch;
                    for _ in 0..3 {
                        let mut later = bias;
                        for (row, weights) in rows.iter().zip(&weights) {
                            let value = isa.load(row.add(at));
                            this = value.mul_add(weights[2], this);
                            next = value.mul_add(weights[1], next);
                            later = value.mul_add(weights[0], later);
                        }
                        this.at_least(low).at_most(high).store(target);
                        this = next.settled();
                        next = later.settled();
                        target = target.wrapping_add(sink.pitch);
                        at += pitch;
                    }
                    x += 3;
                    left -= 3;
                }
                if left == 0 {
                    break;
                }
                left -= 1;
                let mut later = bias;
                if STRIDE == 1 {
                    add_column!(this 2, next 1, later 0);
                } else {
                    add_column!(this 1);
                    add_column!(this 2, next 0);
                }
                this.at_least(low).at_most(high).store(target);
                this = next;
                next = later;
                target = target.wrapping_add(sink.pitch);
            }
        }
    }
}

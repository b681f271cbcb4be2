//! Rounds weights to bfloat16 so that the errors of a column nearly cancel. Activations are mostly positive, so their
//! sum would otherwise shift all results of the column alike, and no pooling would average that away.

use half::bf16;

/// The share of the errors so far that one weight leans against. More would make each weight's own error larger.
const LEANING: f32 = 0.08;

/// The bits of one of the two bfloat16 numbers around the weight. `drift` is the sum of the column's errors.
#[inline(always)]
pub fn round_against_drift(weight: f32, drift: &mut f32) -> u16 {
    // No more than half a step, so that a weight that needs no rounding gets none.
    let reach = weight.abs() / 512.0;
    let rounded = bf16::from_f32(weight - (*drift * LEANING).max(-reach).min(reach));
    let error = rounded.to_f32() - weight;
    if !error.is_finite() {
        return bf16::from_f32(weight).to_bits();
    }
    *drift += error;
    rounded.to_bits()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(weight: f32, drift: &mut f32) -> f32 {
        bf16::from_bits(round_against_drift(weight, drift)).to_f32()
    }

    #[test]
    fn errors_cancel_even_where_the_nearest_numbers_all_lie_on_one_side() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut drift = 0.0;
        let mut total = 0.0;
        let step = 1.0 / 128.0;
        for _ in 0..2000 {
            let weight = 1.0 + step * (f32::from(rng.u8(..128)) + 0.2);
            let error = rounded(weight, &mut drift) - weight;
            assert!(error.abs() < step);
            total += error;
        }
        // Rounding to the nearest would be off by 400 steps.
        assert!(total.abs() < 6.0 * step, "{total}");
    }

    #[test]
    fn exact_weights_stay_as_they_are() {
        for weight in (0..=u16::MAX).map(|bits| bf16::from_bits(bits).to_f32()) {
            for before in [-1e30, 1e30] {
                let mut drift = before;
                let result = rounded(weight, &mut drift);
                assert!(drift == before && (result == weight || result.is_nan() && weight.is_nan()), "{weight}");
            }
        }
    }
}

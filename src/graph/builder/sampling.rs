//! Interpolation: at positions known at creation, or computed by the network.

use super::Value;
use crate::Result;
use crate::graph::DType;

/// Up to this many taps are spelled out, so that they fuse with the operations around them.
const UNROLLED_TAPS: usize = 4;
/// Floats in a typical vector register.
const VECTOR: usize = 8;

/// How each output along one axis mixes the inputs.
#[derive(Clone, Debug)]
pub struct Taps {
    /// The number of taps of every output.
    pub width: usize,
    /// Each output's taps in turn: an input position, which is clamped to the axis, and its weight.
    pub taps: Vec<(i64, f64)>,
}

impl Value {
    /// Resamples one axis. The result is a float even if this value is not; resize axis by axis, then convert.
    pub fn resample(&self, axis: usize, taps: &Taps) -> Result<Value> {
        let Taps { width, ref taps } = *taps;
        ensure!(width > 0 && taps.len().is_multiple_of(width), Internal, "{} taps in rows of {width}", taps.len());
        let x = self.to_float()?;
        let shape = [taps.len() / width, width];
        // A few channels, such as the scores of classes, fill vectors badly. Planes are cheapest to make while small.
        let innermost = x.layout().memory_order().last().map_or(VECTOR, |&axis| x.shape()[axis]);
        let is_ragged = innermost < 4 * VECTOR && !innermost.is_multiple_of(VECTOR);
        let x = if is_ragged && shape[0] >= 2 * x.size(axis)? { x.dense()? } else { x };
        let sources = self.builder.tabulate(DType::I64, &shape, |index| taps[index].0)?;
        let weights = self.builder.tabulate(x.dtype, &shape, |index| taps[index].1)?;
        if width > UNROLLED_TAPS {
            let trailing = vec![1; self.rank().saturating_sub(axis + 1)];
            let weighted = x.take(axis, &sources)?.mul(weights.reshape_axes(2..2, &trailing)?)?;
            return weighted.sum(&[axis + 1], false);
        }
        let term = |tap| x.take(axis, &sources.at(1, tap)?)?.mul(weights.at(1, tap)?.along(axis, x.rank())?);
        (1..width).try_fold(term(0)?, |sum, tap| sum.add(term(tap)?))
    }

    /// Resamples several axes, listed from the outermost. An inner axis is gathered element by element, so it is
    /// resampled while the tensor is small: last if it shrinks, and first if it grows.
    pub fn resample_axes(&self, axes: &[(usize, Taps)]) -> Result<Value> {
        let grows = |(axis, Taps { width, taps }): &&(usize, Taps)| taps.len() > width * self.shape()[*axis];
        let mut order = axes.iter().filter(|axis| !grows(axis)).chain(axes.iter().rev().filter(grows));
        order.try_fold(self.clone(), |x, (axis, taps)| x.resample(*axis, taps))
    }

    /// Interpolates linearly along each listed axis, at fractional coordinates shaped as for [`Self::gather`].
    /// Elements outside the tensor count as zeros.
    pub fn sample_linear(&self, coordinates: &[(usize, &Value)]) -> Result<Value> {
        let x = self.to_float()?;
        // Each corner is its index on the axes so far, and its weight.
        let mut corners = vec![(Vec::new(), self.builder.full(x.dtype, &[], 1)?)];
        for &(axis, coordinate) in coordinates {
            let coordinate = coordinate.convert(x.dtype)?;
            let below = coordinate.floor()?;
            let fraction = coordinate.sub(&below)?;
            let mut extended = Vec::new();
            for (index, share) in [(below.clone(), fraction.subtracted_from(1.0)?), (below.add(1.0)?, fraction)] {
                let inside = index.greater_equal(0.0)?.and(&index.less(x.size(axis)? as f64)?)?;
                let share = share.keep_where(&inside, 0.0)?;
                for (indices, weight) in &corners {
                    extended.push(([&indices[..], &[(axis, index.clone())]].concat(), weight.mul(&share)?));
                }
            }
            corners = extended;
        }
        let term = |(indices, weight): &(Vec<(usize, Value)>, Value)| {
            x.gather(&indices.iter().map(|(axis, index)| (*axis, index)).collect::<Vec<_>>())?.mul(weight)
        };
        corners[1..].iter().try_fold(term(&corners[0])?, |sum, corner| sum.add(term(corner)?))?.convert(self.dtype)
    }
}

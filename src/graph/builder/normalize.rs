//! Softmax and the normalisation layers.

use super::Value;
use crate::Result;
use crate::graph::{Op, ReduceOp};

impl Value {
    /// Softmax along an axis, or its logarithm.
    pub fn softmax(&self, axis: usize, log: bool) -> Result<Value> {
        self.size(axis)?;
        if self.is_f32() && (axis + 1 == self.rank() || self.lies_innermost(&[axis])) {
            return self
                .by_rows(&[axis], |rows| self.builder.compute(Op::Softmax { log }, &[rows], self.dtype, rows.shape()));
        }
        let x = self.to_float()?;
        let greatest = x.reduce(ReduceOp::Max, &[axis], true)?;
        let powers = x.sub(&greatest)?.exp()?;
        let total = powers.sum(&[axis], true)?;
        if log { x.sub(&greatest)?.sub(total.log()?)? } else { powers.div(total)? }.convert(self.dtype)
    }

    /// Normalises over distinct axes: subtracts the mean if `center`, divides by `sqrt(mean of squares + epsilon)`,
    /// then multiplies by `scale` and adds `bias`, which broadcast against this value and may be of another type.
    pub fn normalize(
        &self,
        axes: &[usize],
        epsilon: f64,
        center: bool,
        scale: Option<&Value>,
        bias: Option<&Value>,
    ) -> Result<Value> {
        for &axis in axes {
            self.size(axis)?;
        }
        let x = self.to_float()?;
        let spread = |factor: Option<&Value>| factor.map(|f| f.convert(x.dtype)?.broadcast_to(x.shape())).transpose();
        let mut scale = spread(scale)?;
        let mut bias = spread(bias)?;
        let mut result = if x.is_f32() && !x.is_empty() && (axes.len() == 1 || x.lies_innermost(axes)) {
            let row_scale = x.take_row(&mut scale, axes, 1.0)?;
            let row_bias = x.take_row(&mut bias, axes, 0.0)?;
            let op = Op::Normalize { epsilon: epsilon as f32, center };
            x.with_innermost(axes)?
                .by_rows(axes, |rows| x.builder.compute(op, &[rows, &row_scale, &row_bias], x.dtype, rows.shape()))?
        } else {
            // Centred twice, so that each copy fuses into its reader instead of being stored.
            let mean = center.then(|| x.mean(axes, true)).transpose()?;
            let centered = || mean.as_ref().map_or(Ok(x.clone()), |mean| x.sub(mean));
            let deviation = centered()?.square()?.mean(axes, true)?.add(epsilon)?.sqrt()?;
            centered()?.mul(deviation.reciprocal()?)?
        };
        if let Some(scale) = scale {
            result = result.mul(scale)?;
        }
        if let Some(bias) = bias {
            result = result.add(bias)?;
        }
        result.convert(self.dtype)
    }

    /// Takes a factor that is the same for every row along `axes`, as one dense row; else gives the neutral row.
    fn take_row(&self, factor: &mut Option<Value>, axes: &[usize], neutral: f64) -> Result<Value> {
        let same_for_all = |factor: &mut Value| {
            factor.layout().axes().enumerate().all(|(a, (size, stride))| axes.contains(&a) || size == 1 || stride == 0)
        };
        let factor = factor.take_if(same_for_all).map_or_else(|| self.full_like(neutral), Ok)?;
        factor.viewed(factor.layout().permuted(axes)).flatten()?.dense()
    }

    /// The value with these axes innermost in memory. If that takes a copy, later element-wise steps read it too.
    fn with_innermost(&self, axes: &[usize]) -> Result<Value> {
        if self.lies_innermost(axes) {
            return Ok(self.clone());
        }
        let copy = self.by_rows(axes, |rows| Ok(rows.clone()))?;
        self.builder.0.borrow_mut().transposed.insert(self.view.clone(), copy.view.clone());
        Ok(copy)
    }

    /// Whether these axes, in this order, are the innermost in memory.
    fn lies_innermost(&self, axes: &[usize]) -> bool {
        let significant = |axes: &[usize]| axes.iter().copied().filter(|&a| self.shape()[a] > 1).collect::<Vec<_>>();
        significant(&self.layout().memory_order()).ends_with(&significant(axes))
    }

    /// Normalises each sample of `[batch, channels, ..]` over each of `groups` runs of channels.
    pub fn group_norm(&self, groups: usize, epsilon: f64) -> Result<Value> {
        let channels = self.size(1)?;
        ensure!(groups > 0 && channels.is_multiple_of(groups), InvalidModel, "{self:?} does not form {groups} groups");
        let grouped = self.reshape_axes(1..2, &[groups, channels / groups])?;
        grouped.normalize(&grouped.all_axes()[2..], epsilon, true, None, None)?.reshape(self.shape())
    }

    /// Divides `[batch, channels, ..]` by `(bias + alpha * mean of squares) ^ beta`, over `size` channels around each.
    pub fn local_response_norm(&self, size: usize, alpha: f64, beta: f64, bias: f64) -> Result<Value> {
        ensure!(size > 0, InvalidModel, "a window of channels cannot be empty");
        let x = self.to_float()?;
        let channels = self.size(1)?;
        let [before, after] = [(size - 1) / 2, size / 2].map(|reach| reach.min(channels));
        let zeros = |count: usize| x.slice(1, 0..count)?.full_like(0);
        // Joining and slicing keep the channels contiguous, where padding would gather them one by one.
        let squares = Value::concat(&[zeros(before)?, x.square()?, zeros(after)?], 1)?;
        let shifted = |shift: usize| squares.slice(1, shift..shift + channels);
        let sums = (1..=before + after).try_fold(shifted(0)?, |sum, shift| sum.add(shifted(shift)?))?;
        let base = sums.mul(alpha / size as f64)?.add(bias)?;
        let divisor = if beta == 0.75 { base.mul(base.sqrt()?)?.sqrt()? } else { base.pow(beta)? };
        x.div(divisor)?.convert(self.dtype)
    }

    /// Batch normalisation by stored statistics: `[scale, bias, mean, variance]`, each as long as `axis`.
    pub fn batch_norm(&self, axis: usize, parameters: [&Value; 4], epsilon: f64) -> Result<Value> {
        let x = self.to_float()?;
        let channels = self.size(axis)?;
        let [scale, bias, mean, variance] = parameters.map(|parameter| {
            ensure!(parameter.len() == channels, InvalidModel, "{parameter:?} does not fit {channels} channels");
            parameter.convert(x.dtype)?.along(axis, x.rank())
        });
        let factor = scale?.div(variance?.add(epsilon)?.sqrt()?)?;
        x.mul(&factor)?.add(bias?.sub(mean?.mul(&factor)?)?)?.convert(self.dtype)
    }
}

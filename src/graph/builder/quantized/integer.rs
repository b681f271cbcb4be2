//! Exact int32 sums of products of codes, each less its zero point.

use std::ops::Range;

use crate::Result;
use crate::graph::quantized::{QuantizedConv, is_bytes};
use crate::graph::{DType, Op, Value, Window};

/// Float32 holds any sum of so many products of 8-bit codes exactly.
const EXACT_DEPTH: usize = 256;
/// A power of two on one operand that keeps sums finite on a device that stores them as float16.
pub(super) const HEADROOM: f64 = 4096.0;

impl Value {
    /// As [`Self::conv`], on codes. The zero points broadcast against their operands.
    pub fn integer_conv(
        &self,
        weights: &Value,
        zero_points: [&Value; 2],
        windows: &[Window],
        groups: usize,
    ) -> Result<Value> {
        let images = self.steps_from(zero_points[0])?;
        let weights = weights.steps_from(zero_points[1])?;
        let product = images.conv(&weights, windows, groups)?;
        match product.as_integer_sums() {
            Some(sums) => Ok(sums),
            None => images.exact_conv(&weights, windows, groups),
        }
    }

    /// As [`Self::matmul`], on codes. The zero points broadcast against their operands.
    pub fn integer_matmul(&self, other: &Value, zero_points: [&Value; 2]) -> Result<Value> {
        let left = self.steps_from(zero_points[0])?;
        let right = other.steps_from(zero_points[1])?;
        if let Some(sums) = left.matmul(&right)?.as_integer_sums() {
            return Ok(sums);
        }
        let columns = left.rank() - 1;
        let rows = right.rank().saturating_sub(2);
        let left = left.div(HEADROOM)?;
        sum_in_parts(left.shape()[columns], EXACT_DEPTH, |part| {
            left.slice(columns, part.clone())?.matmul(&right.slice(rows, part)?)
        })
    }

    /// The int32 convolution of floats that are whole numbers of at most 255.
    pub(super) fn exact_conv(&self, weights: &Value, windows: &[Window], groups: usize) -> Result<Value> {
        let taps: usize = windows.iter().map(|window| window.size).product();
        if taps > EXACT_DEPTH {
            return self.convert(DType::I32)?.conv(&weights.convert(DType::I32)?, windows, groups);
        }
        let channels = weights.size(1)?;
        let grouped = self.div(HEADROOM)?.reshape_axes(1..2, &[groups, channels])?;
        sum_in_parts(channels, EXACT_DEPTH / taps, |part| {
            grouped.slice(2, part.clone())?.merge_axes(1..3)?.conv(&weights.slice(1, part)?, windows, groups)
        })
    }

    fn steps_from(&self, zero_point: &Value) -> Result<Value> {
        ensure!(is_bytes(self.dtype), InvalidModel, "expected uint8 or int8, found {}", self.dtype);
        let steps = self.dequantize(&self.builder.full(DType::F32, &[], 1.0)?, zero_point)?;
        ensure!(steps.shape() == self.shape(), InvalidModel, "the zero point {zero_point:?} does not fit {self:?}");
        Ok(steps)
    }

    /// Makes the product that has just given this value keep its sums as int32, if it multiplies codes.
    fn as_integer_sums(&self) -> Option<Value> {
        let graph = &mut self.builder.0.borrow_mut().graph;
        let node = &graph[self.view.node];
        if !matches!(node.op, Op::QuantizedConv(_)) || !is_bytes(graph[node.inputs[QuantizedConv::IMAGES].node].dtype) {
            return None;
        }
        graph[self.view.node].dtype = DType::I32;
        Some(self.clone().labelled(DType::I32))
    }
}

/// Adds up, as int32, the float products over parts of `0..depth`, which come divided by [`HEADROOM`].
fn sum_in_parts(depth: usize, most: usize, product: impl Fn(Range<usize>) -> Result<Value>) -> Result<Value> {
    let part = |start: usize| product(start..depth.min(start + most))?.mul(HEADROOM)?.convert(DType::I32);
    (most..depth).step_by(most).try_fold(part(0)?, |total, start| total.add(part(start)?))
}

//! Random numbers as a function of a key and a counter, so that every device draws the same ones in any order.
//! The function follows Widynski's Squares generator (arXiv 2004.06278), with signed division in place of shifts.

use super::Value;
use crate::Result;
use crate::graph::{DType, Layout, UnaryOp};

const HALF_WORD: i64 = 1 << 32;
/// How many different numbers are drawn: each, and its distance from 1, is a float32.
const LEVELS: i64 = 1 << 23;

impl Value {
    /// Float32 numbers strictly between 0 and 1. This value is the int64 key, and they follow the counter `first`.
    pub fn uniform_numbers(&self, first: &Value, shape: &[usize]) -> Result<Value> {
        let mut counter = first.clone();
        for (axis, (size, stride)) in Layout::dense(shape).axes().enumerate() {
            counter = counter.add(self.builder.iota(DType::I64, size, axis, shape.len())?.mul(stride as i64)?)?;
        }
        let start = counter.mul(self)?;
        let next = start.add(self)?;
        let mut mixed = start.clone();
        for addend in [&start, &next, &start] {
            let square = mixed.mul(&mixed)?.add(addend)?;
            mixed = square.mul(HALF_WORD)?.add(square.div(HALF_WORD)?)?;
        }
        let level = mixed.mul(&mixed)?.add(&next)?.div(HALF_WORD)?.floor_mod(LEVELS)?;
        level.cast(DType::F32)?.add(0.5)?.mul(1.0 / LEVELS as f64)
    }

    /// As [`Self::uniform_numbers`], from the standard normal distribution by the Box-Muller transform.
    pub fn normal_numbers(&self, first: &Value, shape: &[usize]) -> Result<Value> {
        let pairs = self.uniform_numbers(first, &[&[2], shape].concat())?;
        let radius = pairs.at(0, 0)?.log()?.mul(-2.0)?.sqrt()?;
        radius.mul(pairs.at(0, 1)?.mul(std::f64::consts::TAU)?.unary(UnaryOp::Cos)?)
    }
}

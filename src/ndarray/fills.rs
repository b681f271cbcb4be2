//! The operators that only fill an array. No network has them, but MXNet's C++ package sets arrays up with them.

use std::f64::consts::TAU;
use std::sync::atomic::{AtomicU64, Ordering};

use xxhash_rust::xxh3::xxh3_64;

use super::array::Array;
use super::launcher::Value;
use crate::Result;
use crate::runtime::Tensor;

/// How many random numbers the process has drawn. As in MXNet, each process draws the same ones.
static DRAWN: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
pub enum Fill {
    Constant,
    Uniform,
    Normal,
}

/// The random number with this index, strictly between 0 and 1.
fn uniform(index: u64) -> f64 {
    const BITS: u32 = f32::MANTISSA_DIGITS - 1;
    ((xxh3_64(&index.to_le_bytes()) >> (u64::BITS - BITS)) as f64 + 0.5) / f64::from(1 << BITS)
}

/// The same from the standard normal distribution, by the Box-Muller transform. It uses two indices.
fn normal(index: u64) -> f64 {
    libm::sqrt(-2.0 * libm::log(uniform(index))) * libm::cos(TAU * uniform(index + 1))
}

impl Fill {
    pub const ALL: [(&str, Self); 3] =
        [("_set_value", Self::Constant), ("_random_uniform", Self::Uniform), ("_random_normal", Self::Normal)];

    /// Its attributes by position, each with its default.
    pub fn attributes(self) -> &'static [(&'static str, f64)] {
        match self {
            Self::Constant => &[("src", 0.0)],
            Self::Uniform => &[("low", 0.0), ("high", 1.0)],
            Self::Normal => &[("loc", 0.0), ("scale", 1.0)],
        }
    }

    fn numbers(self, attributes: &[(&str, &str)]) -> Result<[f64; 2]> {
        let mut numbers = [0.0; 2];
        for (number, &(_, default)) in numbers.iter_mut().zip(self.attributes()) {
            *number = default;
        }
        // The array that is filled settles these three.
        for &(key, text) in attributes.iter().filter(|(key, _)| !matches!(*key, "shape" | "dtype" | "ctx")) {
            let Some(position) = self.attributes().iter().position(|&(known, _)| known == key) else {
                bail!(Unsupported, "the attribute {key} = {text:?} is unknown");
            };
            let number = text.trim().parse();
            numbers[position] =
                number.map_err(|_| error!(InvalidArgument, "attribute {key} = {text:?} is no number"))?;
        }
        Ok(numbers)
    }

    pub fn apply(self, attributes: &[(&str, &str)], array: &Array) -> Result<()> {
        let [first, second] = self.numbers(attributes)?;
        let needed = if matches!(self, Self::Constant) { 0 } else { 2 * array.len() as u64 };
        let start = DRAWN.fetch_add(needed, Ordering::Relaxed);
        let element = |position: usize| {
            let index = start + 2 * position as u64;
            match self {
                Self::Constant => first,
                Self::Uniform => first + (second - first) * uniform(index),
                Self::Normal => first + second * normal(index),
            }
        };
        array.assign(Value::Tensor(Tensor::from_fn(array.dtype(), array.shape(), element)?))
    }
}

//! What a plan keeps on the device: constants as they are, and packed filters.

use std::collections::HashMap;

use super::coded_filters::{BlockFilters, IntegerFilters, WeightSums};
use super::filters::Filters;
use super::launch::{Address, Space};
use crate::Result;
use crate::graph::Tensor;
use crate::weak_table::wide_hash;

#[derive(Clone)]
pub enum Constant {
    Plain(Tensor),
    Filters(Box<Filters>),
    IntegerFilters(Box<IntegerFilters>),
    WeightSums(Box<WeightSums>),
    BlockFilters(Box<BlockFilters>),
}

/// Equal for constants whose bytes on the device are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(u128);

impl Constant {
    pub fn key(&self) -> Key {
        match self {
            Self::Plain(tensor) => Key(tensor.fingerprint()),
            Self::Filters(filters) => Key(wide_hash(filters)),
            Self::IntegerFilters(filters) => Key(wide_hash(filters)),
            Self::WeightSums(sums) => Key(wide_hash(sums)),
            Self::BlockFilters(filters) => Key(wide_hash(&(&filters.weights, filters.factors.fingerprint()))),
        }
    }

    /// What the device is to hold.
    pub fn content(&self) -> Result<Tensor> {
        match self {
            Self::Plain(tensor) => Ok(tensor.clone()),
            Self::Filters(filters) => filters.pack(),
            Self::IntegerFilters(filters) => filters.pack(),
            Self::WeightSums(sums) => sums.pack(),
            Self::BlockFilters(filters) => filters.pack(),
        }
    }
}

/// The distinct constants of a plan.
#[derive(Default)]
pub struct Constants {
    pub list: Vec<Constant>,
    indices: HashMap<Key, usize>,
}

impl Constants {
    pub fn add(&mut self, constant: Constant) -> Address {
        let index = *self.indices.entry(constant.key()).or_insert(self.list.len());
        if index == self.list.len() {
            self.list.push(constant);
        }
        Space::Constant(index).into()
    }
}

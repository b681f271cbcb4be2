//! What a plan keeps on the device: constants as they are, and packed filters.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use super::filters::Filters;
use super::launch::{Address, Space};
use crate::Result;
use crate::graph::{Layout, Tensor};

#[derive(Clone)]
pub enum Constant {
    Plain(Tensor),
    /// The elements of a view, without gaps.
    Selected(Tensor, Layout),
    Filters(Box<Filters>),
}

/// Equal for constants whose bytes on the device are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(u128);

impl Constant {
    pub fn key(&self) -> Key {
        match self {
            Self::Plain(tensor) => Key(tensor.fingerprint()),
            Self::Selected(tensor, layout) => Key(wide_hash(&(tensor.fingerprint(), layout))),
            Self::Filters(filters) => Key(wide_hash(filters)),
        }
    }

    /// What the device is to hold.
    pub fn content(&self) -> Result<Tensor> {
        match self {
            Self::Plain(tensor) => Ok(tensor.clone()),
            Self::Selected(tensor, layout) => tensor.select(layout),
            Self::Filters(filters) => filters.pack(),
        }
    }
}

/// A hash that is long enough to stand for its value.
fn wide_hash(value: &impl Hash) -> u128 {
    struct Wide(xxhash_rust::xxh3::Xxh3);
    impl Hasher for Wide {
        fn write(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }

        fn finish(&self) -> u64 {
            self.0.digest()
        }
    }
    let mut hasher = Wide(Default::default());
    value.hash(&mut hasher);
    hasher.0.digest128()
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

//! The operators, a file a family. Each is a row in its family's table, and reads all of its attributes.

mod attention;
mod bits;
mod constants;
mod control;
mod detection;
mod elementwise;
mod grids;
mod heads;
mod indexing;
mod linear;
mod losses;
mod microsoft;
mod ml;
mod ngrams;
mod normalize;
mod recurrent;
mod reduce;
mod resize;
mod shapes;
mod signal;
mod windows;
mod withdrawn;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::call::{Call, Item};
use super::source::Body;
use crate::Result;
use crate::graph::Value;

#[derive(Clone, Copy)]
pub enum Lowering {
    One(fn(&Call) -> Result<Value>),
    /// May leave off trailing outputs that the model does not take.
    Many(fn(&Call) -> Result<Vec<Value>>),
    /// One result that need not be a tensor.
    Item(fn(&Call) -> Result<Item>),
    /// The results are those of the subgraph that it picks.
    Branch(for<'a> fn(&Call<'a>) -> Result<&'a Body>),
}

type Table = &'static [(&'static str, Lowering)];

const FAMILIES: &[Table] = &[
    attention::OPERATORS,
    bits::OPERATORS,
    constants::OPERATORS,
    control::OPERATORS,
    detection::OPERATORS,
    elementwise::OPERATORS,
    grids::OPERATORS,
    indexing::OPERATORS,
    linear::OPERATORS,
    losses::OPERATORS,
    microsoft::attention::OPERATORS,
    microsoft::decoding::OPERATORS,
    microsoft::fused::OPERATORS,
    microsoft::normalize::OPERATORS,
    ml::features::OPERATORS,
    ml::linear::OPERATORS,
    ml::svm::OPERATORS,
    ml::trees::OPERATORS,
    ngrams::OPERATORS,
    normalize::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    resize::OPERATORS,
    shapes::OPERATORS,
    signal::OPERATORS,
    windows::OPERATORS,
    withdrawn::OPERATORS,
];

/// Whether the operator meant something else in this early opset, in a way that no attribute shows.
pub fn is_superseded(name: &str, opset: i64) -> bool {
    let first_followed = match name {
        "LpPool" | "GlobalLpPool" | "Pad" | "Split" => 2,
        "Concat" => 4,
        "Reshape" => 5,
        "Cast" | "Selu" | "Tile" => 6,
        "BatchNormalization" | "Dropout" | "GRU" | "LSTM" | "PRelu" | "RNN" | "Upsample" => 7,
        _ => 1,
    };
    opset < first_followed
}

pub fn names() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().copied().flatten().map(|&(name, _)| name)
}

pub fn find(name: &str) -> Option<Lowering> {
    static BY_NAME: LazyLock<BTreeMap<&str, Lowering>> =
        LazyLock::new(|| FAMILIES.iter().copied().flatten().copied().collect());
    BY_NAME.get(name).copied()
}

//! The operators, a file a family. Each is a row in its family's table, and reads all of its attributes.

mod attention;
mod bits;
mod constants;
mod control;
mod data_shapes;
mod detection;
mod elementwise;
mod grids;
mod heads;
mod indexing;
mod linear;
mod linear_attention;
mod losses;
mod microsoft;
mod ml;
mod ngrams;
mod normalize;
mod packing;
#[cfg(feature = "quantized")]
mod quantized;
mod random;
pub mod ranged;
mod recurrent;
mod reduce;
mod resize;
mod sequences;
mod shapes;
mod signal;
mod windows;
mod withdrawn;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::call::Call;
use super::translate::{Site, Translator};
use crate::Result;
use crate::graph::Value;
use crate::import::script::{Item, Register};

#[derive(Clone, Copy)]
pub enum Lowering {
    One(fn(&Call) -> Result<Value>),
    /// May leave off trailing outputs that the model does not take.
    Many(fn(&Call) -> Result<Vec<Value>>),
    /// Results that need not be tensors, or whose sizes depend on the data.
    Items(fn(&Call) -> Result<Vec<Item>>),
    /// Gets a key and a counter as its first input, before those of the node.
    Random(fn(&Call) -> Result<Value>),
    /// Writes its own part of the script, once for all shapes.
    Control(fn(&mut Translator, &Site) -> Result<Vec<Register>>),
}

type Table = &'static [(&'static str, Lowering)];

const FAMILIES: &[Table] = &[
    attention::OPERATORS,
    bits::OPERATORS,
    constants::OPERATORS,
    control::OPERATORS,
    data_shapes::OPERATORS,
    detection::OPERATORS,
    elementwise::OPERATORS,
    grids::OPERATORS,
    indexing::OPERATORS,
    linear::OPERATORS,
    linear_attention::OPERATORS,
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
    #[cfg(feature = "quantized")]
    quantized::blocks::OPERATORS,
    #[cfg(feature = "quantized")]
    quantized::conversion::OPERATORS,
    #[cfg(feature = "quantized")]
    quantized::layers::OPERATORS,
    #[cfg(feature = "quantized")]
    quantized::products::OPERATORS,
    random::OPERATORS,
    packing::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    resize::OPERATORS,
    sequences::OPERATORS,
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
        "Scan" => 9,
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

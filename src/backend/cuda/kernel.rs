//! The sources in `kernels/`, and their variants.

use std::fmt::{Display, Write};
use std::ops::Range;
use std::sync::LazyLock;

use xxhash_rust::xxh3::Xxh3;

use super::element::Element;
use crate::graph::Activation;

macro_rules! embed {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("../../../kernels/", $name)))),*] };
}

pub const SOURCES: &[(&str, &str)] = &embed![
    "activations.cuh",
    "append.cu",
    "attention.cu",
    "attention.cuh",
    "attention_few.cu",
    "common.cuh",
    "conv_tiles.cu",
    "conv_wgmma.cu",
    "cumsum.cu",
    "depthwise.cu",
    "depthwise.cuh",
    "depthwise_large.cu",
    "epilogue.cuh",
    "expression.cuh",
    "flash.cuh",
    "flash_mma.cu",
    "flash_wgmma.cu",
    "hopper.cuh",
    "layer_norm.cu",
    "map.cu",
    "matmul.cu",
    "nms.cu",
    "nms.cuh",
    "pool.cu",
    "recurrence.cu",
    "reduce.cu",
    "region_pool.cu",
    "row_order.cuh",
    "rows.cu",
    "scalar.cuh",
    "scatter.cu",
    "select_boxes.cu",
    "selected_rows.cu",
    "sort.cu",
    "team.cuh",
    "tiles.cuh",
    "transfer.cu",
];

/// Products are fused with sums only where a kernel says so, so that element-wise results equal the CPU's.
pub const OPTIONS: [&str; 3] = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space"];

/// Changes with any source or compiler option.
pub static SOURCES_HASH: LazyLock<u128> = LazyLock::new(|| {
    let mut hash = Xxh3::new();
    for text in SOURCES.iter().map(|source| source.1).chain(OPTIONS) {
        hash.update(text.as_bytes());
    }
    hash.digest128()
});

/// A kernel's file, and the text before it that picks a variant. That text holds nothing from a model but structure,
/// and nothing that depends on the size of an image, so that a reshaped network needs no new kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub name: &'static str,
    prelude: String,
}

impl Kernel {
    pub fn new(name: &'static str) -> Self {
        Self { name, prelude: String::new() }
    }

    #[must_use]
    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        let _ = writeln!(self.prelude, "#define {name} {value}");
        self
    }

    /// Adds generated code, which sees only the macros that were defined before it.
    #[must_use]
    pub fn with_code(mut self, code: &str) -> Self {
        self.prelude.push_str(code);
        self
    }

    pub fn entry(&self) -> String {
        format!("mxpred_{}", self.name)
    }

    /// `params_bytes` is the size of its parameters as the host lays them out.
    #[must_use]
    pub fn taking(mut self, params_bytes: usize) -> Self {
        self.prelude.insert_str(0, &format!("#define PARAMS_BYTES {params_bytes}\n"));
        self
    }

    pub fn source(&self) -> String {
        format!("#define ENTRY {}\n{}#include \"{}.cu\"\n", self.entry(), self.prelude, self.name)
    }
}

/// The function of `activations.cuh` that computes an activation, and its arguments after the first.
pub fn activation_call(activation: Activation) -> (&'static str, Vec<f32>) {
    match activation {
        Activation::Clamp { low, high } => ("clamp", vec![low, high]),
        Activation::LeakyRelu { slope } => ("leaky_relu", vec![slope]),
        Activation::Sigmoid => ("sigmoid", vec![]),
        Activation::Tanh => ("tanh", vec![]),
        Activation::Silu => ("silu", vec![]),
        Activation::HardSwish => ("hard_swish", vec![]),
        Activation::Gelu => ("gelu", vec![]),
        Activation::GeluTanh => ("gelu_tanh", vec![]),
    }
}

/// What a `wgmma` instruction multiplies, and what it does with the sums.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wgmma {
    /// Adds the product of two matrices in shared memory, whose rows run along the sum.
    Add,
    /// The same, in the place of the sums.
    Replace,
    /// Adds the product of four registers and a matrix in shared memory whose columns run along the sum.
    AddFromRegisters,
}

impl Wgmma {
    /// The body of a macro of `(sums, a, b)`. It must name every register, which C++ cannot do in a loop.
    pub fn instruction(self, columns: usize, element: Element) -> String {
        let (depth, kind, transposes) = match element {
            Element::HALF => (16, "f16", ", 0, 0"),
            Element::BFloat16 => (16, "bf16", ", 0, 0"),
            _ => (8, "tf32", ""),
        };
        let count = columns / 2;
        let list = |range: Range<usize>, item: &dyn Fn(usize) -> String| Vec::from_iter(range.map(item)).join(", ");
        let numbered = |range| list(range, &|i| format!("%{i}"));
        let access = if self == Self::Replace { '=' } else { '+' };
        let sums = list(0..count, &|i| format!("\"{access}f\"(sums[{i}])"));
        let keeps = u8::from(self != Self::Replace);
        let (operands, a) = if self == Self::AddFromRegisters {
            let operands = format!("{{{}}}, %{}, 1, 1, 1, 1", numbered(count..count + 4), count + 4);
            (operands, list(0..4, &|i| format!("\"r\"(a[{i}])")))
        } else {
            (format!("{}, {keeps}, 1, 1{transposes}", numbered(count..count + 2)), "\"l\"(a)".to_owned())
        };
        format!(
            "asm volatile(\"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{kind}.{kind} {{{}}}, {operands};\" \
             : {sums} : {a}, \"l\"(b))",
            numbered(0..count)
        )
    }
}

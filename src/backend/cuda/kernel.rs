//! The sources in `kernels/`, and their variants.

use std::fmt::{Display, Write};
use std::ops::Range;
use std::sync::LazyLock;

use xxhash_rust::xxh3::Xxh3;

use super::element::Element;
use crate::graph::{Activation, DType};

macro_rules! embed {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("../../../kernels/", $name)))),*] };
}

pub const SOURCES: &[(&str, &str)] = &embed![
    "activations.cuh",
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
    "few_rows.cu",
    "flash.cuh",
    "flash_mma.cu",
    "flash_wgmma.cu",
    "fragment.cuh",
    "hopper.cuh",
    "joined.cu",
    "layer_norm.cu",
    "map.cu",
    "mask_summary.cu",
    "mask_summary.cuh",
    "matmul.cu",
    "nms.cu",
    "nms.cuh",
    "pool.cu",
    "recurrence.cu",
    "reduce.cu",
    "region_pool.cu",
    "requantize.cuh",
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
    "unpack.cu",
    "weights.cuh",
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
    /// The size of its parameters as the host lays them out.
    params_bytes: usize,
}

impl Kernel {
    pub fn new(name: &'static str) -> Self {
        Self { name, prelude: String::new(), params_bytes: 0 }
    }

    /// One that runs each of these, whose files end in `JOINABLE_KERNEL`. The headers that they share come first.
    pub fn joining<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let headers = "#include \"expression.cuh\"\n#include \"weights.cuh\"\n";
        let mut joined = Self::new("joined").define("JOINED", true).with_code(headers);
        let mut calls = String::new();
        for (number, Self { name, prelude, .. }) in parts.enumerate() {
            let _ = writeln!(joined.prelude, "namespace part{number} {{\n{prelude}#include \"{name}.cu\"\n}}");
            for name in prelude.lines().filter_map(|line| line.strip_prefix("#define ")?.split(' ').next()) {
                let _ = writeln!(joined.prelude, "#undef {name}");
            }
            let _ = write!(calls, "each({number}) ");
        }
        joined.define("PARTS(each)", calls)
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

    #[must_use]
    pub fn taking(self, params_bytes: usize) -> Self {
        Self { params_bytes, ..self }
    }

    pub fn source(&self) -> String {
        let Self { name, prelude, params_bytes } = self;
        format!(
            "#define ENTRY {}\n#define PARAMS_BYTES {params_bytes}\n{prelude}#include \"{name}.cu\"\n",
            self.entry()
        )
    }
}

/// The function of `activations.cuh` that computes an activation, and its arguments after the first. A result
/// that `is_narrowed` to 16 bits at once may come from a quicker one.
pub fn activation_call(activation: Activation, is_narrowed: bool) -> (&'static str, Vec<f32>) {
    match activation {
        Activation::Swish { slope } if is_narrowed => ("quick_swish", vec![slope]),
        Activation::Gelu if is_narrowed => ("quick_gelu", vec![]),
        Activation::GeluTanh if is_narrowed => ("quick_gelu_tanh", vec![]),
        Activation::Clamp { low, high } => ("clamp", vec![low, high]),
        Activation::LeakyRelu { slope } => ("leaky_relu", vec![slope]),
        Activation::Sigmoid => ("sigmoid", vec![]),
        Activation::Tanh => ("tanh", vec![]),
        Activation::Swish { slope } => ("swish", vec![slope]),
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
        // What follows the descriptors: signs of the operands, and whether they are transposed.
        let (shape_and_types, options) = match element {
            Element::HALF => ("k16.f32.f16.f16", ", 1, 1, 0, 0"),
            Element::BFloat16 => ("k16.f32.bf16.bf16", ", 1, 1, 0, 0"),
            Element::Plain(DType::U8) => ("k32.s32.u8.s8", ""),
            Element::Plain(DType::I8) => ("k32.s32.s8.s8", ""),
            _ => ("k8.f32.tf32.tf32", ", 1, 1"),
        };
        let register = if element.is_code() { 'r' } else { 'f' };
        let count = columns / 2;
        let list = |range: Range<usize>, item: &dyn Fn(usize) -> String| Vec::from_iter(range.map(item)).join(", ");
        let numbered = |range| list(range, &|i| format!("%{i}"));
        let access = if self == Self::Replace { '=' } else { '+' };
        let sums = list(0..count, &|i| format!("\"{access}{register}\"(sums[{i}])"));
        let keeps = u8::from(self != Self::Replace);
        let (operands, a) = if self == Self::AddFromRegisters {
            let operands = format!("{{{}}}, %{}, 1, 1, 1, 1", numbered(count..count + 4), count + 4);
            (operands, list(0..4, &|i| format!("\"r\"(a[{i}])")))
        } else {
            (format!("{}, {keeps}{options}", numbered(count..count + 2)), "\"l\"(a)".to_owned())
        };
        format!(
            "asm volatile(\"wgmma.mma_async.sync.aligned.m64n{columns}{shape_and_types} {{{}}}, {operands};\" \
             : {sums} : {a}, \"l\"(b))",
            numbered(0..count)
        )
    }
}

//! What a back end is opened with, after the runtime has merged creation options, variables and defaults.

use std::path::PathBuf;

/// The narrowest arithmetic that is permitted. Where the device lacks it, float32 runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Full float32: the default on a CPU.
    F32,
    /// Products with 10-bit mantissas on tensor cores: the default on a GPU.
    Tf32,
    /// IEEE half precision, accumulated in float32.
    F16,
    /// Brain float, accumulated in float32.
    Bf16,
}

/// Which ways of forming a sum of products are permitted.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Algorithms {
    /// Also those that trade multiplications for additions, in layers where their rounding does no harm.
    #[default]
    Fast,
    /// Every sum is formed from its own products alone: no Winograd and no paired arithmetic.
    Direct,
}

/// Whether a float model's products with constant weights may run in integers.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Quantize {
    /// Only what the model itself quantises.
    #[default]
    None,
    /// Weights are rounded to 8 bits as they are packed, and activations in each run.
    Int8,
}

/// Instructions that multiply 8-bit integers on a CPU, from the slowest to the fastest. All give the same sums.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CpuInt8 {
    /// Those that every CPU of the family has.
    Plain,
    /// Dot products of four bytes: VNNI, or Arm's `sdot`.
    Dot,
    /// Products of whole tiles: AMX.
    Matrix,
}

/// A family of CPU kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CpuIsa {
    /// Portable code.
    Scalar,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// x86-64 with AVX-512.
    Avx512,
    /// 64-bit Arm.
    Neon,
}

#[derive(Clone, Debug)]
pub struct Options {
    /// Which GPU; the CPU ignores it.
    pub device_id: usize,
    /// Threads that compute one run on the CPU, the one inside `Executor::run` included. At least 1.
    pub threads: usize,
    /// How many runs compute side by side, each with that many threads. At least 1.
    pub parallel_runs: usize,
    pub precision: Precision,
    pub algorithms: Algorithms,
    pub quantize: Quantize,
    /// The highest family to use; `None` for the best that the CPU has.
    pub cpu_isa: Option<CpuIsa>,
    /// The highest kind to use; `None` for the best that the family has on this CPU.
    pub cpu_int8: Option<CpuInt8>,
    /// Where compiled kernels and tuning results are kept; `None` to keep nothing.
    pub cache_dir: Option<PathBuf>,
    /// Whether the CPU's packed weights are kept there too.
    pub caches_weights: bool,
    /// The most bytes that kernels may take there, and weights as well.
    pub cache_limit: u64,
    /// Indices in `Graph::outputs` that stay on the device until they are read.
    pub lazy_outputs: Vec<usize>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device_id: 0,
            threads: 1,
            parallel_runs: 1,
            precision: Precision::F32,
            algorithms: Algorithms::Fast,
            quantize: Quantize::None,
            cpu_isa: None,
            cpu_int8: None,
            cache_dir: None,
            caches_weights: false,
            cache_limit: 4 << 30,
            lazy_outputs: Vec::new(),
        }
    }
}

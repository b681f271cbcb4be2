//! Creation with options, from memory or from files.

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

use super::arguments::{self, array, optional_path, path, text, texts, widen};
use super::guard::guard;
use super::predictor::{PredictorHandle, register};
use crate::Result;
use crate::runtime::{Algorithms, Builder, CpuInt8, CpuIsa, Model, Precision, Quantize};

/// Values of `dev_type`.
#[repr(C)]
pub enum DeviceKind {
    Cpu = 1,
    Cuda = 2,
}

/// Values of `MXPredOptions.precision`. Each permits and never demands: where the device lacks it, float32 runs.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum PrecisionOption {
    /// As `MXPRED_PRECISION` says; else float32 on a CPU and tf32 on a GPU.
    Default = 0,
    F32 = 1,
    Tf32 = 2,
    F16 = 3,
    Bf16 = 4,
}

/// Values of `MXPredOptions.cpu_isa`: the highest family of CPU kernels to use.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum IsaOption {
    /// As `MXPRED_CPU_ISA` says; else the best that the CPU has.
    Default = 0,
    Scalar = 1,
    Avx2 = 2,
    Avx512 = 3,
    Neon = 4,
}

/// Values of `MXPredOptions.algorithms`.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum AlgorithmsOption {
    /// As `MXPRED_ALGORITHMS` says; else fast.
    Default = 0,
    /// Winograd's algorithms too, in layers where their rounding does no harm.
    Fast = 1,
    /// Every sum is formed from its own products alone.
    Direct = 2,
}

/// Values of `MXPredOptions.quantize`.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum QuantizeOption {
    /// As `MXPRED_QUANTIZE` says; else none.
    Default = 0,
    None = 1,
    /// A float model's products with constant weights may run in int8.
    Int8 = 2,
}

/// Values of `MXPredOptions.cpu_int8`: the highest kind of instructions to multiply 8-bit integers with.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum CpuInt8Option {
    /// As `MXPRED_CPU_INT8` says; else the best that the CPU has.
    Default = 0,
    Plain = 1,
    /// VNNI, or Arm's `sdot`.
    Dot = 2,
    /// AMX.
    Matrix = 3,
}

const QUANTIZATIONS: [(c_int, Option<Quantize>); 3] = [
    (QuantizeOption::Default as c_int, None),
    (QuantizeOption::None as c_int, Some(Quantize::None)),
    (QuantizeOption::Int8 as c_int, Some(Quantize::Int8)),
];

const CPU_INT8: [(c_int, Option<CpuInt8>); 4] = [
    (CpuInt8Option::Default as c_int, None),
    (CpuInt8Option::Plain as c_int, Some(CpuInt8::Plain)),
    (CpuInt8Option::Dot as c_int, Some(CpuInt8::Dot)),
    (CpuInt8Option::Matrix as c_int, Some(CpuInt8::Matrix)),
];

const ALGORITHMS: [(c_int, Option<Algorithms>); 3] = [
    (AlgorithmsOption::Default as c_int, None),
    (AlgorithmsOption::Fast as c_int, Some(Algorithms::Fast)),
    (AlgorithmsOption::Direct as c_int, Some(Algorithms::Direct)),
];

const PRECISIONS: [(c_int, Option<Precision>); 5] = [
    (PrecisionOption::Default as c_int, None),
    (PrecisionOption::F32 as c_int, Some(Precision::F32)),
    (PrecisionOption::Tf32 as c_int, Some(Precision::Tf32)),
    (PrecisionOption::F16 as c_int, Some(Precision::F16)),
    (PrecisionOption::Bf16 as c_int, Some(Precision::Bf16)),
];

const ISAS: [(c_int, Option<CpuIsa>); 5] = [
    (IsaOption::Default as c_int, None),
    (IsaOption::Scalar as c_int, Some(CpuIsa::Scalar)),
    (IsaOption::Avx2 as c_int, Some(CpuIsa::Avx2)),
    (IsaOption::Avx512 as c_int, Some(CpuIsa::Avx512)),
    (IsaOption::Neon as c_int, Some(CpuIsa::Neon)),
];

const DTYPE_OF_MODEL: c_int = -1;

/// An input or an output.
#[repr(C)]
pub struct MXPredTensorInfo {
    pub name: *const c_char,
    /// An `MXPRED_DTYPE`. At creation `MXPRED_DTYPE_AUTO` leaves the choice to the model.
    pub dtype: c_int,
    pub ndim: u32,
    pub shape: *const u32,
}

/// Options at creation. Start from `MXPRED_OPTIONS_INIT`: a field that is 0 or NULL has its default, and one that is
/// set wins over its environment variable. Later versions only add fields at the end.
#[repr(C)]
pub struct MXPredOptions {
    /// `sizeof(MXPredOptions)`, which tells the library what fields the caller knows.
    pub struct_size: usize,
    /// An `MXPRED_DEVICE`; the CPU by default.
    pub dev_type: c_int,
    /// Which GPU.
    pub dev_id: c_int,
    /// Threads that compute on the CPU (`MXPRED_NUM_THREADS`). Runs side by side divide them.
    pub num_threads: u32,
    /// Places in the handle's queue; by default 4, times `max_batch`, times `parallel_runs`.
    pub queue_depth: u32,
    /// An `MXPRED_PRECISION`.
    pub precision: c_int,
    /// An `MXPRED_CPU_ISA`.
    pub cpu_isa: c_int,
    /// The folder for compiled kernels and tuning results and, if it is named, packed weights (`MXPRED_CACHE_DIR`).
    pub cache_dir: *const c_char,
    /// Inner layers to use in place of the model's own outputs.
    pub output_keys: *const *const c_char,
    pub num_output_keys: usize,
    /// Indices of outputs that are copied back from a GPU only when they are read.
    pub lazy_outputs: *const u32,
    pub num_lazy_outputs: usize,
    /// An `MXPRED_ALGORITHMS`.
    pub algorithms: c_int,
    /// An `MXPRED_QUANTIZE`.
    pub quantize: c_int,
    /// An `MXPRED_CPU_INT8`.
    pub cpu_int8: c_int,
    /// Not 0 to have an output that comes straight from `NonMaxSuppression` hold only the selected boxes.
    pub true_box_count: c_int,
    /// Has the random operators draw the same numbers in each handle's first run, second run and so on. With 0 each
    /// handle draws its own.
    pub seed: u64,
    /// Requests that differ only along the first axis are merged, up to this many samples (`MXPRED_MAX_BATCH`).
    pub max_batch: u32,
    /// How many requests, or batches of them, compute side by side (`MXPRED_PARALLEL_RUNS`).
    pub parallel_runs: u32,
    /// The longest that a request waits for others to be merged with (`MXPRED_MAX_DELAY_US`).
    pub max_delay_us: u64,
    /// The most MiB that weights may take in the cache, and kernels as well (`MXPRED_CACHE_LIMIT_MB`).
    pub cache_limit_mb: u64,
}

/// The size of the first version of `MXPredOptions`.
const FIRST_OPTIONS_SIZE: usize = std::mem::offset_of!(MXPredOptions, num_lazy_outputs) + size_of::<usize>();

fn decode<T: Copy>(value: c_int, name: &str, choices: &[(c_int, T)]) -> Result<T> {
    let choice = choices.iter().find(|&&(number, _)| number == value);
    choice
        .map(|&(_, choice)| choice)
        .ok_or_else(|| error!(InvalidArgument, "option {name} has the unknown value {value}"))
}

impl MXPredOptions {
    /// Reads options of any version. Fields that the caller lacks are zero; those that we lack must be.
    unsafe fn read(pointer: *const Self) -> Result<Self> {
        // SAFETY: zeros are valid in every field, and the caller vouches for as many bytes as its first field says.
        unsafe {
            let mut options: Self = std::mem::zeroed();
            if pointer.is_null() {
                return Ok(options);
            }
            let size = pointer.cast::<usize>().read();
            ensure!(
                (FIRST_OPTIONS_SIZE..=4096).contains(&size),
                InvalidArgument,
                "options.struct_size is {size}: start from MXPRED_OPTIONS_INIT"
            );
            let known = size.min(size_of::<Self>());
            let newer = array(pointer.cast::<u8>().add(known), size - known, "options")?;
            ensure!(newer.iter().all(|&byte| byte == 0), Unsupported, "an option needs a newer version of the library");
            pointer.cast::<u8>().copy_to_nonoverlapping((&raw mut options).cast(), known);
            Ok(options)
        }
    }

    unsafe fn apply(&self, mut builder: Builder) -> Result<Builder> {
        if self.dev_type != 0 {
            builder = builder.device(arguments::device(self.dev_type, self.dev_id)?);
        }
        if self.num_threads != 0 {
            builder = builder.threads(self.num_threads as usize);
        }
        if self.queue_depth != 0 {
            builder = builder.queue_depth(self.queue_depth as usize);
        }
        if self.true_box_count != 0 {
            builder = builder.true_box_count();
        }
        if self.seed != 0 {
            builder = builder.seed(self.seed);
        }
        if self.max_batch != 0 {
            builder = builder.max_batch(self.max_batch as usize);
        }
        if self.parallel_runs != 0 {
            builder = builder.parallel_runs(self.parallel_runs as usize);
        }
        if self.max_delay_us != 0 {
            builder = builder.max_delay(Duration::from_micros(self.max_delay_us));
        }
        if self.cache_limit_mb != 0 {
            builder = builder.cache_limit_mb(usize::try_from(self.cache_limit_mb).unwrap_or(usize::MAX));
        }
        builder = decode(self.precision, "precision", &PRECISIONS)?.into_iter().fold(builder, Builder::precision);
        builder = decode(self.algorithms, "algorithms", &ALGORITHMS)?.into_iter().fold(builder, Builder::algorithms);
        builder = decode(self.quantize, "quantize", &QUANTIZATIONS)?.into_iter().fold(builder, Builder::quantize);
        builder = decode(self.cpu_int8, "cpu_int8", &CPU_INT8)?.into_iter().fold(builder, Builder::cpu_int8);
        builder = decode(self.cpu_isa, "cpu_isa", &ISAS)?.into_iter().fold(builder, Builder::cpu_isa);
        // SAFETY: the caller vouches for the pointers.
        unsafe {
            builder = optional_path(self.cache_dir, "cache_dir")?.into_iter().fold(builder, Builder::cache_dir);
            builder = texts(self.output_keys, self.num_output_keys, "output_keys")?
                .into_iter()
                .fold(builder, Builder::output);
            let lazy = widen(array(self.lazy_outputs, self.num_lazy_outputs, "lazy_outputs")?);
            Ok(lazy.into_iter().fold(builder, Builder::lazy_output))
        }
    }
}

/// The model in the caller's memory.
pub unsafe fn parse(symbol: *const c_char, param_bytes: *const c_void, param_size: usize) -> Result<Model> {
    // SAFETY: the caller vouches for the pointers.
    unsafe { Model::from_bytes(arguments::symbol(symbol), array(param_bytes.cast(), param_size, "param_bytes")?) }
}

/// The model in the caller's files.
pub unsafe fn open(symbol_path: *const c_char, weights_path: *const c_char) -> Result<Model> {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        Model::from_files(optional_path(symbol_path, "symbol_path")?.as_deref(), &path(weights_path, "weights_path")?)
    }
}

unsafe fn create(
    load: impl FnOnce() -> Result<Model>,
    (inputs, num_inputs): (*const MXPredTensorInfo, usize),
    options: *const MXPredOptions,
    out: *mut PredictorHandle,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let out = arguments::out(out, "out")?;
        let mut builder = MXPredOptions::read(options)?.apply(load()?.predictor())?;
        for input in array(inputs, num_inputs, "inputs")? {
            let name = text(input.name, "an input's name")?;
            builder = builder.input(name, &widen(array(input.shape, input.ndim as usize, "an input's shape")?));
            if input.dtype != DTYPE_OF_MODEL {
                builder = builder.input_type(name, arguments::dtype(input.dtype, name)?);
            }
        }
        out.write(register(builder.build()?)?);
        Ok(())
    })
}

/// Compiles a model from memory, which the caller may then reuse. Waits for no run.
///
/// `param_bytes` holds `.params` or safetensors weights or, if `symbol_json_str` is NULL, an ONNX model. An ONNX model needs
/// no input listed, and an MXNet model none whose shape follows from others. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredCreateWithOptions(
    symbol_json_str: *const c_char,
    param_bytes: *const c_void,
    param_size: usize,
    inputs: *const MXPredTensorInfo,
    num_inputs: usize,
    options: *const MXPredOptions,
    out: *mut PredictorHandle,
) -> c_int {
    // SAFETY: the arguments are the caller's own.
    unsafe { create(|| parse(symbol_json_str, param_bytes, param_size), (inputs, num_inputs), options, out) }
}

/// As `MXPredCreateWithOptions`, from files; `symbol_path` is NULL for ONNX. Waits for no run.
///
/// The weights are mapped, so their file must not be changed in place while a handle made from it lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredCreateFromFiles(
    symbol_path: *const c_char,
    weights_path: *const c_char,
    inputs: *const MXPredTensorInfo,
    num_inputs: usize,
    options: *const MXPredOptions,
    out: *mut PredictorHandle,
) -> c_int {
    // SAFETY: the arguments are the caller's own.
    unsafe { create(|| open(symbol_path, weights_path), (inputs, num_inputs), options, out) }
}

//! What the library, a model file and a predictor can tell of themselves.

use std::ffi::{c_char, c_int};

use super::arguments::{self, out, text};
use super::asynchronous::answer;
use super::creation::{DeviceKind, MXPredTensorInfo, open};
use super::guard::{guard, lend_text};
use super::ports::CPort;
use super::predictor::PredictorHandle;
use crate::Result;
use crate::runtime::{Summary, available_threads, gpus};

/// A device that predictors can be created on.
#[repr(C)]
pub struct MXPredDeviceInfo {
    /// An `MXPRED_DEVICE`.
    pub dev_type: c_int,
    pub dev_id: c_int,
    /// A GPU's memory; 0 for the CPU.
    pub memory_bytes: u64,
    /// The cores that the process may use; 0 for a GPU.
    pub num_threads: u32,
    /// A GPU's compute capability times ten, such as 90; 0 for the CPU.
    pub compute_capability: u32,
    pub name: [c_char; 128],
}

fn devices() -> Vec<MXPredDeviceInfo> {
    let device = |kind: DeviceKind, dev_id: usize, text: &str| {
        let mut name = [0; 128];
        for (slot, byte) in name[..127].iter_mut().zip(text.bytes()) {
            *slot = byte as c_char;
        }
        let dev_type = kind as c_int;
        let dev_id = dev_id as c_int;
        MXPredDeviceInfo { dev_type, dev_id, memory_bytes: 0, num_threads: 0, compute_capability: 0, name }
    };
    let cpu = MXPredDeviceInfo { num_threads: available_threads() as u32, ..device(DeviceKind::Cpu, 0, "CPU") };
    let gpus = gpus().into_iter().enumerate().map(|(index, gpu)| MXPredDeviceInfo {
        memory_bytes: gpu.memory_bytes,
        compute_capability: gpu.compute_capability.0 * 10 + gpu.compute_capability.1,
        ..device(DeviceKind::Cuda, index, &gpu.name)
    });
    std::iter::once(cpu).chain(gpus).collect()
}

/// The library's version, such as "1.2.3". Never waits.
#[unsafe(no_mangle)]
pub extern "C" fn MXPredGetVersion() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// How many devices there are: the CPU, and each GPU that the driver shows. Waits for no run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetDeviceCount(count: *mut u32) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for the pointer.
        unsafe { out(count, "count") }?.write(devices().len() as u32);
        Ok(())
    })
}

/// Describes one device; the first is the CPU. Waits for no run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetDeviceInfo(index: u32, info: *mut MXPredDeviceInfo) -> c_int {
    guard(|| {
        let mut devices = devices();
        ensure!(
            (index as usize) < devices.len(),
            InvalidArgument,
            "there is no device {index}: the count is {}",
            devices.len()
        );
        // SAFETY: the caller vouches for the pointer.
        unsafe { out(info, "info") }?.write(devices.swap_remove(index as usize));
        Ok(())
    })
}

fn to_json(summary: &Summary) -> String {
    let inputs = summary.inputs.iter().map(|input| {
        serde_json::json!({"name": input.name, "dtype": input.dtype.map(|dtype| dtype.name()), "shape": input.shape})
    });
    let json = serde_json::json!({
        "inputs": inputs.collect::<Vec<_>>(),
        "operators": summary.operators,
        "unsupported": summary.unsupported,
        "weight_bytes": summary.weight_bytes,
    });
    json.to_string()
}

/// Describes a model's files without compiling them; `symbol_path` is NULL for ONNX. Waits for no run.
///
/// The JSON has `inputs` (each with `name`, `dtype` and `shape`, null where the file leaves it open), `operators`
/// (a count for each), `unsupported` and `weight_bytes`. The text lasts until this thread next asks for one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredDescribeFiles(
    symbol_path: *const c_char,
    weights_path: *const c_char,
    json: *mut *const c_char,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        arguments::out(json, "json")?.write(lend_text(&to_json(&open(symbol_path, weights_path)?.summary())));
        Ok(())
    })
}

fn describe(port: &CPort) -> MXPredTensorInfo {
    let CPort { name, dtype, shape } = port;
    MXPredTensorInfo { name: name.as_ptr(), dtype: *dtype, ndim: shape.len() as u32, shape: shape.as_ptr() }
}

fn input(ports: &[CPort], index: u32) -> Result<&CPort> {
    ports
        .get(index as usize)
        .ok_or_else(|| error!(InvalidArgument, "there is no input {index}: the count is {}", ports.len()))
}

/// How many inputs there are: those listed at creation, then those whose shapes were inferred. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetInputCount(handle: PredictorHandle, count: *mut u32) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(handle, (count, "count"), |predictor| Ok(predictor.inputs().len() as u32)) }
}

/// Describes one input as it was at creation; if it had no shape then, each open size is 0. Never waits.
///
/// The name and the shape last until the handle is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetInputInfo(handle: PredictorHandle, index: u32, info: *mut MXPredTensorInfo) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(handle, (info, "info"), |predictor| input(&predictor.c_ports().inputs, index).map(describe)) }
}

/// Describes what `MXPredSetInput` takes under `key`: an input, or a stored weight. Never waits.
///
/// The shape is the one that stands. It and the name last until the handle is freed, or this call gives another.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredFindInput(
    handle: PredictorHandle,
    key: *const c_char,
    info: *mut MXPredTensorInfo,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        answer(handle, (info, "info"), |predictor| {
            let port = predictor.input_port(text(key, "key")?)?;
            let ndim = port.shape.len() as u32;
            predictor.c_ports().with_target(&port, |found, shape| MXPredTensorInfo { ndim, shape, ..describe(found) })
        })
    }
}

/// How many outputs there are. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetOutputCount(handle: PredictorHandle, count: *mut u32) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(handle, (count, "count"), |predictor| Ok(predictor.outputs().len() as u32)) }
}

/// Describes one output for the inputs' shapes at creation; a size that those leave open is 0. Never waits.
///
/// The name and the shape last until the handle is freed. `MXPredGetOutputShape` gives the shape in the current run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetOutputInfo(
    handle: PredictorHandle,
    index: u32,
    info: *mut MXPredTensorInfo,
) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(handle, (info, "info"), |predictor| predictor.c_output(index).map(describe)) }
}

/// How many kernels a run is made of after fusion, copies aside, up to the first shape that depends on the data.
/// Waits for no run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetStepCount(handle: PredictorHandle, count: *mut u32) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(handle, (count, "count"), |predictor| Ok(predictor.steps()?.len() as u32)) }
}

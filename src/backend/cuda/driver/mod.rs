//! Owning wrappers of the driver's and NVRTC's handles. All calls into either library are in this folder.
//!
//! The library works in each GPU's primary context, which it shares with the host program. Every operation makes that
//! context current only while it lasts, and for that long relaxes the thread's stream capture mode: the host program
//! may be capturing a graph in global mode, which forbids allocations and waits on every thread that has not.

mod graph;
mod memory;
mod nvrtc;
mod stream;
mod sys;
mod tensor_map;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::ptr;
use std::sync::{Mutex, OnceLock};

pub use graph::{CudaGraph, Function, KernelNode, Order};
pub use memory::{DeviceMemory, PinnedMemory};
pub use nvrtc::Nvrtc;
pub use stream::{Event, Pitched, Stream};
use sys::{CUdevice_attribute as Attribute, CUresult, CUstreamCaptureMode as CaptureMode};
pub use tensor_map::{Taps, TensorMap};

use crate::Result;
use crate::lock::lock;

/// The oldest driver, as CUDA numbers its versions.
const OLDEST_DRIVER: i32 = 12000;
/// The first driver whose graphs can launch a kernel before its predecessor ends.
const OVERLAPPING_DRIVER: i32 = 12030;

/// The error for a failed call; `action` completes "cannot ...".
fn check(status: CUresult, action: &str) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(error!(OutOfMemory, "out of GPU memory: cannot {action}")),
        _ => {
            let mut text = ptr::null();
            // SAFETY: the driver stores either null or a static string.
            let text = unsafe {
                sys::cuGetErrorString(status, &mut text);
                if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
            };
            Err(error!(Device, "CUDA cannot {action}: {} (error {})", text.to_string_lossy(), status as u32))
        }
    }
}

/// The value that a call stores through its first argument.
///
/// # Safety
/// All zeros must be a valid `T`.
unsafe fn fetch<T>(action: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    // SAFETY: the caller vouches for it.
    let mut value = unsafe { std::mem::zeroed() };
    check(call(&mut value), action)?;
    Ok(value)
}

/// Loads and starts the driver, and returns its version: 12040 for CUDA 12.4.
pub fn start() -> Result<i32> {
    static VERSION: OnceLock<Result<i32>> = OnceLock::new();
    // SAFETY: the library is known to be present before the first call, and to be recent before any but the oldest.
    let start = || unsafe {
        sys::load()?;
        let version: i32 = fetch("read the driver's version", |out| sys::cuDriverGetVersion(out))?;
        let major = version / 1000;
        let minor = version % 1000 / 10;
        ensure!(version >= OLDEST_DRIVER, Device, "the GPU driver supports CUDA {major}.{minor}, but 12.0 is needed");
        check(sys::cuInit(0), "start the GPU driver")?;
        Ok(version)
    };
    VERSION.get_or_init(start).clone()
}

pub fn device_count() -> Result<usize> {
    start()?;
    // SAFETY: the driver has started.
    Ok(unsafe { fetch::<i32>("count the GPUs", |out| sys::cuDeviceGetCount(out)) }? as usize)
}

/// What kernels are chosen and compiled by.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Card {
    pub name: String,
    /// Ten times the compute capability: 90 for Hopper.
    pub generation: u32,
    pub memory_bytes: usize,
    pub multiprocessors: usize,
    /// The most shared memory of a block.
    pub shared_bytes: usize,
    /// Whether a kernel can start while its predecessor runs.
    pub overlaps: bool,
}

impl Card {
    /// Needs no context, and so takes no memory on the GPU.
    pub fn query(number: usize) -> Result<Self> {
        let count = device_count()?;
        ensure!(number < count, Device, "there is no GPU number {number}: this machine has {count}");
        let action = "query the GPU";
        let device = number as sys::CUdevice;
        let mut name = [0 as c_char; 256];
        // SAFETY: the device exists, and the name keeps its last zero.
        unsafe {
            let number =
                |of| fetch::<i32>(action, |out| sys::cuDeviceGetAttribute(out, of, device)).map(|n| n as usize);
            check(sys::cuDeviceGetName(name.as_mut_ptr(), 255, device), action)?;
            let generation = 10 * number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            Ok(Self {
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                generation: generation as u32,
                memory_bytes: fetch(action, |out| sys::cuDeviceTotalMem_v2(out, device))?,
                multiprocessors: number(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                shared_bytes: number(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
                overlaps: generation >= 90 && start()? >= OVERLAPPING_DRIVER,
            })
        }
    }
}

/// A handle that the driver lets any thread use.
#[derive(Clone, Copy)]
struct Shared<T>(T);

// SAFETY: the driver's handles are not tied to a thread, and it locks what they refer to. The exception is graphs,
// which `CudaGraph` changes only through `&mut`.
unsafe impl<T> Send for Shared<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<*mut T> {}

/// A GPU's primary context. It is kept until the process ends, since making it again takes most of a second.
pub struct Gpu {
    pub number: usize,
    pub card: Card,
    context: Shared<sys::CUcontext>,
}

impl Gpu {
    pub fn open(number: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &'static Gpu>> = Mutex::new(BTreeMap::new());
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.get(&number) {
            return Ok(gpu);
        }
        let card = Card::query(number)?;
        // SAFETY: the device exists.
        let context = unsafe { fetch("open the GPU", |out| sys::cuDevicePrimaryCtxRetain(out, number as i32)) }?;
        Ok(open.entry(number).or_insert(Box::leak(Box::new(Self { number, card, context: Shared(context) }))))
    }

    fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is never released.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.context.0) }, "use the GPU")?;
        let mut capture_mode = CaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps the thread's mode with a valid one.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut capture_mode) };
        Ok(Entered { capture_mode, thread: PhantomData })
    }

    /// Makes a call in this GPU's context.
    fn call(&self, action: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        let _entered = self.enter()?;
        check(call(), action)
    }

    /// [`fetch`] in this GPU's context.
    ///
    /// # Safety
    /// All zeros must be a valid `T`.
    unsafe fn fetch<T>(&self, action: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for it.
        unsafe { fetch(action, call) }
    }

    /// Destroys something. That fails only once the context is broken or gone, as at exit or in a forked child.
    fn release(&self, call: impl FnOnce() -> CUresult) {
        let _ = self.call("release", call);
    }
}

/// Gives the thread its former context and capture mode back when dropped.
struct Entered {
    capture_mode: CaptureMode,
    thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: `enter` took the mode from this thread, and pushed a context on it.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        }
    }
}

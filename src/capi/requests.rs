//! Inputs that bring their own shapes, and runs that have handles of their own.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use smallvec::SmallVec;

use super::arguments::{self, array, null, out, text};
use super::guard::{guard, last_code, set_last_error};
use super::handles::{self, Object};
use super::ports::{CPorts, CShape, c_shape};
use super::predictor::{PredictorHandle, find};
use crate::runtime::{Listener, Run, Tensor, TensorRef};
use crate::{DType, Result};

/// A value with its shape. The elements are row-major, and `data` may be NULL if there is none.
#[repr(C)]
pub struct MXPredTensor {
    pub name: *const c_char,
    /// An `MXPRED_DTYPE`.
    pub dtype: c_int,
    pub ndim: u32,
    pub shape: *const u32,
    pub data: *const c_void,
}

/// A run from `MXPredSubmit`. It keeps its outputs until `MXPredRunFree`, whatever happens to its predictor.
pub type MXPredRunHandle = *mut c_void;

/// Hears that a run has finished. `status` is 0, or the `MXPRED_ERROR` of the failure that `MXGetLastError` then names.
///
/// It is called once, on a thread of the library's that does not compute, and may read and free its run.
pub type MXPredRunCallback = Option<unsafe extern "C" fn(run: MXPredRunHandle, status: c_int, user_data: *mut c_void)>;

type Callback = unsafe extern "C" fn(MXPredRunHandle, c_int, *mut c_void);

struct RunEntry {
    handle: usize,
    run: Run,
    /// For the outputs' names.
    ports: Arc<CPorts>,
    /// The outputs' shapes, once C has borrowed them.
    shapes: Box<[OnceLock<CShape>]>,
}

impl Object for RunEntry {
    const NAME: &str = "run";
}

impl Listener for RunEntry {
    fn finished(self: Arc<Self>, status: Result<()>, [callback, user_data]: [usize; 2]) {
        set_last_error(status.as_ref().err());
        // SAFETY: the token is the one that `MXPredRunSetCallback` made, whose caller vouched for both parts.
        unsafe {
            let callback = std::mem::transmute::<*const (), Callback>(std::ptr::with_exposed_provenance(callback));
            let handle = std::ptr::without_provenance_mut(self.handle);
            callback(handle, last_code(), std::ptr::with_exposed_provenance_mut(user_data));
        }
    }
}

/// A caller's tensor with its sizes as Rust has them.
struct Argument<'a> {
    name: &'a str,
    dtype: DType,
    shape: SmallVec<[usize; 6]>,
    bytes: &'a [u8],
}

impl Argument<'_> {
    /// # Safety
    /// The tensor's pointers are null, or valid for what its other fields say while the result is used.
    unsafe fn read(tensor: &MXPredTensor) -> Result<Self> {
        // SAFETY: the caller vouches for the pointers.
        unsafe {
            let name = text(tensor.name, "a tensor's name")?;
            let in_context = |error: crate::Error| error.context(format_args!("input {name:?}"));
            let dtype = arguments::dtype(tensor.dtype, name)?;
            let rank = tensor.ndim as usize;
            ensure!(rank <= crate::graph::limits::RANK, InvalidArgument, "input {name:?} cannot have {rank} axes");
            let sizes = array(tensor.shape, rank, "shape").map_err(in_context)?;
            let shape: SmallVec<_> = sizes.iter().map(|&size| size as usize).collect();
            let len = Tensor::byte_count(dtype, &shape).map_err(in_context)?;
            Ok(Self { name, dtype, shape, bytes: array(tensor.data.cast(), len, "data").map_err(in_context)? })
        }
    }

    fn borrow(&self) -> TensorRef<'_> {
        TensorRef::from_bytes(self.name, self.dtype, &self.shape, self.bytes)
    }
}

/// A negative timeout is none.
fn limit(timeout_us: i64) -> Option<Duration> {
    u64::try_from(timeout_us).ok().map(Duration::from_micros)
}

/// Copies a value and its shape as an input of later runs. Waits for no run.
///
/// A wrong type, rank or fixed size is refused and changes nothing. Inputs may disagree with each other while they are
/// being set; only a run on them fails. `MXPredSetInput` then expects the count of this shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredSetInputTensor(handle: PredictorHandle, tensor: *const MXPredTensor) -> c_int {
    guard(|| {
        let predictor = find(handle)?;
        // SAFETY: the caller vouches for the tensor.
        let tensor = unsafe { Argument::read(tensor.as_ref().ok_or_else(|| null("tensor"))?) }?;
        predictor.set_input_tensor(tensor.borrow())
    })
}

/// Copies `count` inputs and queues a run on them, in one call, so that threads can share a handle without a lock.
///
/// An input that is not listed has its standing value, and must have been given one. Neither the standing values nor
/// the current run change. Waits for a place in the queue for `timeout_us` (without limit if that is negative, and not
/// at all inside a callback), and then fails with `MXPRED_ERROR_QUEUE_FULL`. Free the run with `MXPredRunFree`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredSubmit(
    handle: PredictorHandle,
    inputs: *const MXPredTensor,
    count: usize,
    timeout_us: i64,
    out: *mut MXPredRunHandle,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let predictor = find(handle)?;
        let out = arguments::out(out, "out")?;
        let arguments = array(inputs, count, "inputs")?.iter().map(|tensor| Argument::read(tensor));
        let arguments = arguments.collect::<Result<SmallVec<[_; 8]>>>()?;
        let tensors: SmallVec<[_; 8]> = arguments.iter().map(Argument::borrow).collect();
        let run = predictor.submit(&tensors, limit(timeout_us))?;
        let shapes = predictor.outputs().iter().map(|_| OnceLock::new()).collect();
        out.write(handles::insert(|handle| RunEntry { handle, run, ports: predictor.ports.clone(), shapes }));
        Ok(())
    })
}

/// Waits until the run has finished, well or badly, or for `timeout_us` if that is not negative; 0 polls.
///
/// A timeout is no error: it sets `*ready` to 0 and changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredRunWait(run: MXPredRunHandle, timeout_us: i64, ready: *mut c_int) -> c_int {
    guard(|| {
        let entry = handles::get::<RunEntry>(run)?;
        // SAFETY: the caller vouches for the pointer.
        let ready = unsafe { out(ready, "ready") }?;
        ready.write(entry.run.wait_timeout(limit(timeout_us).unwrap_or(Duration::MAX))?.into());
        Ok(())
    })
}

/// Waits for one output, and lends its name, shape and elements until `MXPredRunFree`. A failed run reports why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredRunGetOutput(run: MXPredRunHandle, index: u32, out: *mut MXPredTensor) -> c_int {
    guard(|| {
        let entry = handles::get::<RunEntry>(run)?;
        // SAFETY: the caller vouches for the pointer.
        let out = unsafe { arguments::out(out, "out") }?;
        let index = index as usize;
        let (dtype, shape, bytes) = entry.run.output_bytes(index)?;
        let shape = c_shape(shape)?;
        let shape = entry.shapes[index].get_or_init(|| shape);
        out.write(MXPredTensor {
            name: entry.ports.outputs[index].name.as_ptr(),
            dtype: dtype.flag(),
            ndim: shape.len() as u32,
            shape: shape.as_ptr(),
            data: bytes.as_ptr().cast(),
        });
        Ok(())
    })
}

/// Gives the run its one callback, which comes even if the run has finished already. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredRunSetCallback(
    run: MXPredRunHandle,
    callback: MXPredRunCallback,
    user_data: *mut c_void,
) -> c_int {
    guard(|| {
        let entry = handles::get::<RunEntry>(run)?;
        let callback = callback.ok_or_else(|| null("callback"))?;
        entry.run.tell(entry.clone(), [(callback as *const ()).expose_provenance(), user_data.expose_provenance()])
    })
}

/// Fails the run with `MXPRED_ERROR_CANCELLED`, unless it has finished, and leaves the others. Never waits.
#[unsafe(no_mangle)]
pub extern "C" fn MXPredRunCancel(run: MXPredRunHandle) -> c_int {
    guard(|| handles::get::<RunEntry>(run).map(|entry| entry.run.cancel()))
}

/// Waits for the run, and gives how long it was queued and how long it computed. A failed run reports why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredRunGetTime(run: MXPredRunHandle, queued_us: *mut f64, compute_us: *mut f64) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe { super::asynchronous::write_time(&handles::get::<RunEntry>(run)?.run, queued_us, compute_us) })
}

/// Invalidates the run's handle, and cancels the run if it is unfinished. A callback that was set still comes.
/// Never waits.
#[unsafe(no_mangle)]
pub extern "C" fn MXPredRunFree(run: MXPredRunHandle) -> c_int {
    guard(|| {
        if let Some(entry) = handles::remove::<RunEntry>(run)? {
            entry.run.cancel();
        }
        Ok(())
    })
}

//! Submitting without waiting, and learning of the result.

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

use super::arguments::{self, text};
use super::guard::{guard, last_code};
use super::predictor::{Entry, PredictorHandle, find, register};
use crate::Result;
use crate::runtime::Run;

/// Hears that a run has finished. `status` is 0, or the `MXPRED_ERROR` of its failure.
///
/// It is called exactly once for each accepted run, on a thread of the library's that does not compute. A handle's
/// callbacks come in order and never overlap. Inside, the handle's current run is the callback's own:
/// `MXPredGetOutput` gives its outputs at once, and `MXGetLastError` its failure. Any function may be called there.
pub type MXPredCallback = Option<unsafe extern "C" fn(handle: PredictorHandle, status: c_int, user_data: *mut c_void)>;

/// Answers a question about a predictor through an out-parameter.
pub unsafe fn answer<T>(
    handle: PredictorHandle,
    (pointer, name): (*mut T, &str),
    question: impl FnOnce(&Entry) -> Result<T>,
) -> c_int {
    guard(|| {
        let predictor = find(handle)?;
        // SAFETY: the caller vouches for the pointer.
        let out = unsafe { arguments::out(pointer, name) }?;
        out.write(question(&predictor)?);
        Ok(())
    })
}

/// The `MXPRED_ERROR` of this thread's last failed call, or 0 if there was none. Never waits.
#[unsafe(no_mangle)]
pub extern "C" fn MXPredGetLastErrorCode() -> c_int {
    last_code()
}

/// Queues a run on the inputs as they stand. `callback` may be NULL.
///
/// Never waits: with no place free it fails with `MXPRED_ERROR_QUEUE_FULL`, and the callback is not called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredForwardAsync(
    handle: PredictorHandle,
    callback: MXPredCallback,
    user_data: *mut c_void,
) -> c_int {
    guard(|| match callback {
        // SAFETY: the caller vouches for the callback and its data.
        Some(callback) => unsafe { find(handle)?.forward_calling(callback, user_data) },
        None => find(handle)?.try_forward().map(drop),
    })
}

/// Sets `*ready` to 1 if `MXPredGetOutput` would not wait for any output, and else to 0. Never waits.
///
/// That includes the time before any run and after a failed one. It also clears the handle's descriptor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredIsReady(handle: PredictorHandle, ready: *mut c_int) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(handle, (ready, "ready"), |predictor| predictor.is_ready().map(c_int::from)) }
}

/// Sets `*ready` to 1 if `MXPredGetOutput` would not wait for this output, and else to 0. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredIsOutputReady(handle: PredictorHandle, index: u32, ready: *mut c_int) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(handle, (ready, "ready"), |predictor| predictor.is_output_ready(index as usize).map(c_int::from)) }
}

/// Waits until the current run has finished, well or badly, or for `timeout_us` if that is not negative.
///
/// A timeout is no error: it sets `*ready` to 0 and changes nothing. Does not wait for callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredWait(handle: PredictorHandle, timeout_us: i64, ready: *mut c_int) -> c_int {
    let limit = u64::try_from(timeout_us).ok().map(Duration::from_micros);
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(handle, (ready, "ready"), |predictor| predictor.wait(limit).map(c_int::from)) }
}

/// Gives a descriptor that is readable while a run has finished since the last `MXPredIsReady`. Never waits.
///
/// Watch it with poll, epoll or any event loop, but neither read nor close it: `MXPredFree` closes it.
/// Windows has `MXPredGetEventHandle` in its place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetEventFd(handle: PredictorHandle, fd: *mut c_int) -> c_int {
    #[cfg(unix)]
    let descriptor = |predictor: &Entry| predictor.event_fd();
    #[cfg(not(unix))]
    let descriptor = |_: &Entry| Err(error!(Unsupported, "this system has no descriptors: use MXPredGetEventHandle"));
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(handle, (fd, "fd"), descriptor) }
}

/// On Windows, gives the `HANDLE` of an event that is signalled while a run has finished since the last
/// `MXPredIsReady`. Never waits.
///
/// Wait for it with `WaitForMultipleObjects` or its like, but neither reset nor close it: `MXPredFree` closes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetEventHandle(handle: PredictorHandle, event: *mut *mut c_void) -> c_int {
    #[cfg(windows)]
    let find_event = |predictor: &Entry| predictor.event_handle();
    #[cfg(not(windows))]
    let find_event = |_: &Entry| Err(error!(Unsupported, "only Windows has event handles: use MXPredGetEventFd"));
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(handle, (event, "event"), find_event) }
}

/// Fails every unfinished run with `MXPRED_ERROR_CANCELLED`; their callbacks still come. Never waits.
#[unsafe(no_mangle)]
pub extern "C" fn MXPredCancel(handle: PredictorHandle) -> c_int {
    guard(|| find(handle)?.cancel())
}

/// Makes a further handle that shares the weights as they stand and the compiled kernels, with inputs as after
/// creation, and outputs and a queue of its own. Waits for no run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredClone(handle: PredictorHandle, out: *mut PredictorHandle) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(handle, (out, "out"), |predictor| register(predictor.try_clone()?)) }
}

/// Makes output `index` of the current run of `source` the input `key` of later runs. Never waits.
///
/// The type must match. An ONNX input with open axes takes the output's shape; for any other the count must match. On
/// one GPU the value never leaves it. Neither later runs of the source nor
/// freeing it change the value; if that run fails, so do its readers. The source may be the handle itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredSetInputFromOutput(
    handle: PredictorHandle,
    key: *const c_char,
    source: PredictorHandle,
    index: u32,
) -> c_int {
    // SAFETY: the caller vouches for the key.
    guard(|| find(handle)?.set_input_from_output(unsafe { text(key, "key") }?, &**find(source)?, index as usize))
}

/// Links output `index` to the input `key` for good, as for a decoder's cache or a recurrent state. Waits for no run.
///
/// Each run that `MXPredForward` or one of its like queues from now on makes that output of its own the input of later
/// runs, as `MXPredSetInputFromOutput` would. Once a run has failed or been cancelled, and those queued behind it, the
/// input goes back to what that run was given. A cache that has no value yet starts empty, for a batch of one. Clones
/// that are made later have the same links, each with a state of its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredLinkState(handle: PredictorHandle, key: *const c_char, index: u32) -> c_int {
    // SAFETY: the caller vouches for the key.
    guard(|| find(handle)?.link_state(unsafe { text(key, "key") }?, index as usize))
}

/// Gives each linked input of later runs its value after creation, or an empty cache. Never waits.
#[unsafe(no_mangle)]
pub extern "C" fn MXPredResetState(handle: PredictorHandle) -> c_int {
    guard(|| find(handle)?.reset_state())
}

/// Waits for the current run, and gives how long it was queued and how long it computed.
///
/// Neither depends on when the caller looked. A failed run reports its failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetRunTime(handle: PredictorHandle, queued_us: *mut f64, compute_us: *mut f64) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe { write_time(&find(handle)?.current_run()?, queued_us, compute_us) })
}

/// # Safety
/// Each pointer is null or writable.
pub unsafe fn write_time(run: &Run, queued_us: *mut f64, compute_us: *mut f64) -> Result<()> {
    // SAFETY: the caller vouches for the pointer.
    let queued = unsafe { arguments::out(queued_us, "queued_us") }?;
    // SAFETY: as above.
    let compute = unsafe { arguments::out(compute_us, "compute_us") }?;
    let time = run.time()?;
    queued.write(time.queued.as_secs_f64() * 1e6);
    compute.write(time.compute.as_secs_f64() * 1e6);
    Ok(())
}

//! An array as C holds it, and learning that it is ready without waiting.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use super::arguments::{self, narrow, null};
use super::guard::{guard, last_code, set_last_error};
use super::handles::{self, Handle, Object};
use crate::Result;
use crate::ndarray::Array;

/// cbindgen:ignore
pub type NDArrayHandle = Handle;

/// Hears that an array is ready. `status` is 0, or the `MXPRED_ERROR` of the failure that `MXGetLastError` then names.
pub type MXPredArrayCallback =
    Option<unsafe extern "C" fn(array: NDArrayHandle, status: c_int, user_data: *mut c_void)>;

#[derive(Default)]
pub struct ArrayEntry {
    /// Empty from `MXNDArrayCreateNone` until an operator's output goes there.
    pub array: OnceLock<Array>,
    /// Read as `int` or as `uint32_t`, which agree on these values.
    shape: OnceLock<Result<Vec<c_int>>>,
}

impl Object for ArrayEntry {
    const NAME: &str = "array";
}

impl ArrayEntry {
    /// Its sizes, which last as long as it does.
    pub fn c_shape(&self) -> Result<&[c_int]> {
        let Some(array) = self.array.get() else { return Ok(&[]) };
        self.shape.get_or_init(|| narrow(array.shape())).as_deref().map_err(Clone::clone)
    }
}

pub fn register(array: Array) -> NDArrayHandle {
    handles::insert(|_| ArrayEntry { array: array.into(), shape: OnceLock::new() })
}

/// `None` for an array without shape and type.
pub fn find_any(handle: NDArrayHandle) -> Result<Option<Array>> {
    Ok(handles::get::<ArrayEntry>(handle)?.array.get().cloned())
}

pub fn find(handle: NDArrayHandle) -> Result<Array> {
    find_any(handle)?.ok_or_else(|| error!(InvalidArgument, "the array has no shape yet: nothing was written to it"))
}

/// Sets `*ready` to 1 if `MXNDArrayWaitToRead` would not wait, and else to 0. Never waits.
///
/// That includes an array whose writer has failed, which reading it then reports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredArrayIsReady(array: NDArrayHandle, ready: *mut c_int) -> c_int {
    guard(|| {
        let array = find_any(array)?;
        // SAFETY: the caller vouches for the pointer.
        unsafe { arguments::out(ready, "ready") }?.write(array.is_none_or(|array| array.is_ready()).into());
        Ok(())
    })
}

/// Calls `callback` once, when the run that now writes the array has finished. Never waits.
///
/// It comes on a thread of the library's that does not compute, even if the array or its executor is freed meanwhile.
/// If the array is ready already, it may come on this thread before the call returns. Any function may be called
/// there. An array takes any number of callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredArraySetCallback(
    array: NDArrayHandle,
    callback: MXPredArrayCallback,
    user_data: *mut c_void,
) -> c_int {
    guard(|| {
        let callback = callback.ok_or_else(|| null("callback"))?;
        let (handle, user_data) = (array.addr(), user_data.expose_provenance());
        find(array)?.then(move |status| {
            if let Err(error) = &status {
                set_last_error(Some(error));
            }
            let code = if status.is_ok() { 0 } else { last_code() };
            let user_data = std::ptr::with_exposed_provenance_mut(user_data);
            // SAFETY: the caller vouches that the callback takes these on any thread.
            unsafe { callback(std::ptr::without_provenance_mut(handle), code, user_data) };
        })
    })
}

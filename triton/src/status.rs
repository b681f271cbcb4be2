//! Failures on their way from the server and to it.

use std::ffi::{CStr, CString};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use mxpred::{Error, ErrorCode, Result};

use crate::sys::{self, Status};

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidArgument, message)
}

/// Turns a panic into a failure, since the server's process is not ours to end.
pub fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::from_panic(panic)))
}

fn c_message(error: &Error) -> CString {
    CString::new(error.message().replace('\0', " ")).expect("no NUL is left")
}

pub fn to_server(outcome: Result<()>) -> Status {
    let Err(error) = outcome else { return ptr::null_mut() };
    let code = match error.code() {
        ErrorCode::InvalidArgument | ErrorCode::InvalidModel | ErrorCode::RunFailed | ErrorCode::LimitExceeded => {
            sys::ERROR_INVALID_ARGUMENT
        }
        ErrorCode::Unsupported => sys::ERROR_UNSUPPORTED,
        ErrorCode::OutOfMemory | ErrorCode::QueueFull => sys::ERROR_UNAVAILABLE,
        ErrorCode::Io => sys::ERROR_NOT_FOUND,
        _ => sys::ERROR_INTERNAL,
    };
    // SAFETY: the server copies the text.
    unsafe { sys::TRITONSERVER_ErrorNew(code, c_message(&error).as_ptr()) }
}

/// # Safety
/// The status is null, or a failure that the caller owns and gives up.
pub unsafe fn check(status: Status) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: the text lasts until the failure is deleted.
    unsafe {
        let message = CStr::from_ptr(sys::TRITONSERVER_ErrorMessage(status)).to_string_lossy().into_owned();
        sys::TRITONSERVER_ErrorDelete(status);
        Err(Error::new(ErrorCode::Internal, message))
    }
}

/// The answer that a function of the server's writes through a pointer.
///
/// # Safety
/// `call` gives a status as [`check`] takes it.
pub unsafe fn ask<T: Default>(call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    let mut answer = T::default();
    // SAFETY: passed on to the caller.
    unsafe { check(call(&raw mut answer)) }.map(|()| answer)
}

/// Puts a failure that no client can be told of into the server's log.
pub fn log(outcome: Result<()>) {
    if let Err(error) = outcome {
        // SAFETY: both texts last for the call, and its failure is ours.
        drop(unsafe {
            check(sys::TRITONSERVER_LogMessage(sys::LOG_ERROR, c"mxpred".as_ptr(), 0, c_message(&error).as_ptr()))
        });
    }
}

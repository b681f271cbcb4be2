//! One of the server's requests: its inputs, and the response that it is owed.

use std::borrow::Cow;
use std::ffi::CStr;
use std::ptr;

use mxpred::runtime::TensorRef;
use mxpred::{DType, Error, ErrorCode, Result};

use crate::status::{ask, caught, check, invalid, log, to_server};
use crate::{sys, types};

/// Dropping it gives it back to the server.
pub struct Request(*mut sys::Request);

pub struct Input<'a> {
    pub name: Cow<'a, str>,
    dtype: DType,
    pub shape: Vec<usize>,
    bytes: Cow<'a, [u8]>,
}

pub struct Response(*mut sys::Response);

impl Input<'_> {
    pub fn tensor(&self) -> TensorRef<'_> {
        TensorRef::from_bytes(&self.name, self.dtype, &self.shape, &self.bytes)
    }
}

/// # Safety
/// `start` has that many elements for as long as the result is used. It may be null if there is none.
unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: passed on to the caller.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

fn on_gpu(name: &str) -> Error {
    Error::new(ErrorCode::Unsupported, format!("{name:?} is in GPU memory, and this back end takes only the host's"))
}

impl Request {
    /// # Safety
    /// The server has handed the request over.
    pub unsafe fn take(request: *mut sys::Request) -> Self {
        Self(request)
    }

    pub fn raw(&self) -> *mut sys::Request {
        self.0
    }

    pub fn inputs(&self) -> Result<Vec<Input<'_>>> {
        // SAFETY: the request is live.
        let count = unsafe { ask(|out| sys::TRITONBACKEND_RequestInputCount(self.0, out)) }?;
        (0..count).map(|index| self.input(index)).collect()
    }

    fn input(&self, index: u32) -> Result<Input<'_>> {
        let mut name = ptr::null();
        let mut dtype = 0;
        let mut sizes = ptr::null();
        let mut rank = 0;
        // SAFETY: the request is live, and owns what its inputs point to.
        unsafe {
            let input = ask(|out| sys::TRITONBACKEND_RequestInputByIndex(self.0, index, out))?;
            let pieces = ask(|out| {
                let no_len = ptr::null_mut();
                sys::TRITONBACKEND_InputProperties(input, &mut name, &mut dtype, &mut sizes, &mut rank, no_len, out)
            })?;
            let name = CStr::from_ptr(name).to_string_lossy();
            let dtype =
                types::from_number(dtype).ok_or_else(|| invalid(format!("{name:?} has an unsupported type")))?;
            let shape = slice(sizes, rank as usize).iter().map(|&size| size as usize).collect();
            let mut bytes = Cow::Borrowed(&[][..]);
            for piece in 0..pieces {
                let mut start = ptr::null();
                let mut memory = sys::MEMORY_CPU;
                let len =
                    ask(|out| sys::TRITONBACKEND_InputBuffer(input, piece, &mut start, out, &mut memory, &mut 0))?;
                if memory == sys::MEMORY_GPU {
                    return Err(on_gpu(&name));
                }
                let part = slice(start, len as usize);
                if bytes.is_empty() {
                    bytes = Cow::Borrowed(part);
                } else {
                    bytes.to_mut().extend_from_slice(part);
                }
            }
            Ok(Input { name, dtype, shape, bytes })
        }
    }

    pub fn wanted_outputs(&self) -> Result<Vec<&CStr>> {
        // SAFETY: the request is live, and owns the names.
        unsafe {
            let count = ask(|out| sys::TRITONBACKEND_RequestOutputCount(self.0, out))?;
            let name = |index| ask(|out| sys::TRITONBACKEND_RequestOutputName(self.0, index, out));
            (0..count).map(|index| Ok(CStr::from_ptr(name(index)?))).collect()
        }
    }

    /// Sends what `fill` puts into the response, or else its failure. Returns whether the client got an answer.
    pub fn respond(&self, fill: impl FnOnce(&Response) -> Result<()>) -> Result<bool> {
        // SAFETY: the request is live.
        let response = Response(unsafe { ask(|out| sys::TRITONBACKEND_ResponseNew(out, self.0)) }?);
        let failure = to_server(caught(|| fill(&response)));
        // SAFETY: sending takes the response over, but leaves the failure ours.
        unsafe {
            let sent = check(sys::TRITONBACKEND_ResponseSend(response.0, sys::RESPONSE_IS_FINAL, failure));
            let has_succeeded = check(failure).is_ok();
            sent.map(|()| has_succeeded)
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: the request is ours, and nothing borrows from it any more.
        log(unsafe { check(sys::TRITONBACKEND_RequestRelease(self.0, sys::RELEASE_ALL)) });
    }
}

impl Response {
    pub fn add_output(&self, name: &CStr, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<()> {
        let sizes: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        let rank = sizes.len() as u32;
        let mut memory = sys::MEMORY_CPU;
        // SAFETY: the response is live, and the buffer that it lends has the length that was asked for.
        unsafe {
            let output = ask(|out| {
                sys::TRITONBACKEND_ResponseOutput(
                    self.0,
                    out,
                    name.as_ptr(),
                    types::number(dtype),
                    sizes.as_ptr(),
                    rank,
                )
            })?;
            let start =
                ask(|out| sys::TRITONBACKEND_OutputBuffer(output, out, bytes.len() as u64, &mut memory, &mut 0))?;
            if memory == sys::MEMORY_GPU {
                return Err(on_gpu(&name.to_string_lossy()));
            }
            if !bytes.is_empty() {
                start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            }
        }
        Ok(())
    }
}

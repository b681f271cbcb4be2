//! `libtriton_mxpred.so`: the functions that Triton Inference Server calls in a back end. See `docs/triton.md`.
//!
//! Each is given live objects of the server's. It calls those of one instance one at a time, and finalises a model
//! after its instances.

#![cfg(target_os = "linux")]
#![allow(non_snake_case, clippy::missing_safety_doc, reason = "the names are fixed, and the one rule stands above")]

mod completion;
mod config;
mod files;
mod instance;
mod model;
mod request;
mod status;
mod sys;
mod types;

use std::ffi::c_void;

use mxpred::runtime::Device;
use mxpred::{Error, ErrorCode, Result};

use instance::Instance;
use model::ServedModel;
use request::Request;
use status::{ask, caught, check, to_server};
use sys::Status;

fn guard(work: impl FnOnce() -> Result<()>) -> Status {
    to_server(caught(work))
}

/// # Safety
/// `state` is null, as after a failed initialisation, or a `Box<T>` that nothing uses any more.
unsafe fn drop_state<T>(state: *mut c_void) {
    if !state.is_null() {
        // SAFETY: passed on to the caller.
        drop(unsafe { Box::from_raw(state.cast::<T>()) });
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn TRITONBACKEND_Initialize(_: *mut sys::Backend) -> Status {
    guard(|| {
        let mut major = 0;
        // SAFETY: both pointers are to live values.
        let minor = unsafe { ask(|out| sys::TRITONBACKEND_ApiVersion(&raw mut major, out)) }?;
        let (our_major, our_minor) = sys::API_VERSION;
        if major == our_major && minor >= our_minor {
            return Ok(());
        }
        let message = format!("the server's back-end API is {major}.{minor}, and mxpred needs {our_major}.{our_minor}");
        Err(Error::new(ErrorCode::Unsupported, message))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn TRITONBACKEND_ModelInitialize(model: *mut sys::Model) -> Status {
    // SAFETY: the model is live.
    guard(|| unsafe {
        let state = Box::new(ServedModel::load(model)?);
        check(sys::TRITONBACKEND_ModelSetState(model, Box::into_raw(state).cast()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn TRITONBACKEND_ModelFinalize(model: *mut sys::Model) -> Status {
    // SAFETY: the state is the one that initialising set, and the model's instances are gone.
    guard(|| unsafe { ask(|out| sys::TRITONBACKEND_ModelState(model, out)).map(|it| drop_state::<ServedModel>(it)) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn TRITONBACKEND_ModelInstanceInitialize(instance: *mut sys::Instance) -> Status {
    // SAFETY: the instance is live, and its model has been initialised.
    guard(|| unsafe {
        let model = ask(|out| sys::TRITONBACKEND_ModelInstanceModel(instance, out))?;
        let model = &*ask(|out| sys::TRITONBACKEND_ModelState(model, out))?.cast::<ServedModel>();
        let device = match ask(|out| sys::TRITONBACKEND_ModelInstanceKind(instance, out))? {
            sys::INSTANCE_ON_GPU => {
                Device::Cuda(ask(|out| sys::TRITONBACKEND_ModelInstanceDeviceId(instance, out))? as usize)
            }
            _ => Device::Cpu,
        };
        let state = Box::new(Instance::new(instance, model, device)?);
        check(sys::TRITONBACKEND_ModelInstanceSetState(instance, Box::into_raw(state).cast()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn TRITONBACKEND_ModelInstanceFinalize(instance: *mut sys::Instance) -> Status {
    // SAFETY: the state is the one that initialising set, and no batch is under way.
    guard(|| unsafe {
        ask(|out| sys::TRITONBACKEND_ModelInstanceState(instance, out)).map(|it| drop_state::<Instance>(it))
    })
}

/// The requests stay the server's if this fails, so it must not once it has taken them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn TRITONBACKEND_ModelInstanceExecute(
    instance: *mut sys::Instance,
    requests: *const *mut sys::Request,
    count: u32,
) -> Status {
    // SAFETY: the instance has been initialised, and the server hands over that many requests, at least one.
    guard(|| unsafe {
        let state = &*ask(|out| sys::TRITONBACKEND_ModelInstanceState(instance, out))?.cast::<Instance>();
        let requests = std::slice::from_raw_parts(requests, count as usize);
        let requests = requests.iter().map(|&request| Request::take(request)).collect();
        status::log(caught(|| {
            state.execute(requests);
            Ok(())
        }));
        Ok(())
    })
}

//! Binding a symbol to arrays, and running it.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use super::lending::ListOut;
use super::symbols;
use crate::Result;
use crate::capi::arguments::{self, array};
use crate::capi::arrays;
use crate::capi::guard::guard;
use crate::capi::handles::{self, Handle, Object};
use crate::ndarray::{Array, Context, Executor};

impl Object for Executor {
    const NAME: &str = "executor";
}

pub unsafe fn find_arrays(handles: *const Handle, count: usize, name: &str) -> Result<Vec<Array>> {
    let find = |(index, &handle)| arrays::find(handle).map_err(|error| error.context(format_args!("{name}[{index}]")));
    // SAFETY: the caller vouches for `count` handles.
    unsafe { array(handles, count, name) }?.iter().enumerate().map(find).collect()
}

/// Gradients are never computed, so their arrays are not looked at. MXNet's C++ package asks for them by default.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXExecutorBind(
    symbol: Handle,
    dev_type: c_int,
    dev_id: c_int,
    len: u32,
    in_args: *const Handle,
    _arg_grad_store: *const Handle,
    _grad_req_type: *const u32,
    aux_states_len: u32,
    aux_states: *const Handle,
    out: *mut Handle,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let symbol = Arc::unwrap_or_clone(symbols::find(symbol)?);
        let out = arguments::out(out, "out")?;
        let place = (arguments::device(dev_type, dev_id)?, Context { dev_type, dev_id });
        let arguments = find_arrays(in_args, len as usize, "in_args")?;
        let states = find_arrays(aux_states, aux_states_len as usize, "aux_states")?;
        let executor = Executor::bind(symbol, place, arguments, states)?;
        out.write(handles::insert(|_| executor));
        Ok(())
    })
}

/// The whole symbol runs on one device and in memory of its own, so the groups and the other executor change nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXExecutorBindEX(
    symbol: Handle,
    dev_type: c_int,
    dev_id: c_int,
    _num_map_keys: u32,
    _map_keys: *const *const c_char,
    _map_dev_types: *const c_int,
    _map_dev_ids: *const c_int,
    len: u32,
    in_args: *const Handle,
    gradients: *const Handle,
    requests: *const u32,
    aux_len: u32,
    aux_states: *const Handle,
    _shared_exec: Handle,
    out: *mut Handle,
) -> c_int {
    // SAFETY: the arguments are the caller's own.
    unsafe { MXExecutorBind(symbol, dev_type, dev_id, len, in_args, gradients, requests, aux_len, aux_states, out) }
}

#[unsafe(no_mangle)]
pub extern "C" fn MXExecutorForward(handle: Handle, is_train: c_int) -> c_int {
    guard(|| handles::get::<Executor>(handle)?.forward(is_train != 0))
}

#[unsafe(no_mangle)]
pub extern "C" fn MXExecutorBackward(handle: Handle, _len: u32, _head_grads: *const Handle) -> c_int {
    guard(|| handles::get::<Executor>(handle)?.backward())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXExecutorOutputs(handle: Handle, out_size: *mut u32, out: *mut *const Handle) -> c_int {
    guard(|| {
        let executor = handles::get::<Executor>(handle)?;
        // SAFETY: the caller vouches for the pointers.
        let out = unsafe { ListOut::new(out_size, out) }?;
        out.lend(executor.outputs().iter().cloned().map(arrays::register).collect());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn MXExecutorFree(handle: Handle) -> c_int {
    guard(|| handles::remove::<Executor>(handle).map(drop))
}

//! MXNet's data iterators, of which there are none. Programs that have a use for them beside predicting still link.

use std::ffi::{c_char, c_int, c_void};

use super::lending::ListOut;
use crate::capi::guard::guard;
use crate::capi::handles::Handle;

fn refuse() -> c_int {
    guard(|| bail!(Unsupported, "mxpred has no data iterators: fill arrays with MXNDArraySyncCopyFromCPU"))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXListDataIters(out_size: *mut u32, out_array: *mut *const Handle) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe { ListOut::new(out_size, out_array) }.map(|out| out.give(&[])))
}

#[unsafe(no_mangle)]
pub extern "C" fn MXDataIterGetIterInfo(
    _creator: Handle,
    _name: *mut c_void,
    _description: *mut c_void,
    _num_args: *mut u32,
    _arg_names: *mut c_void,
    _arg_type_infos: *mut c_void,
    _arg_descriptions: *mut c_void,
) -> c_int {
    refuse()
}

#[unsafe(no_mangle)]
pub extern "C" fn MXDataIterCreateIter(
    _creator: Handle,
    _num_param: u32,
    _keys: *const *const c_char,
    _vals: *const *const c_char,
    _out: *mut Handle,
) -> c_int {
    refuse()
}

#[unsafe(no_mangle)]
pub extern "C" fn MXDataIterFree(handle: Handle) -> c_int {
    if handle.is_null() { 0 } else { refuse() }
}

#[unsafe(no_mangle)]
pub extern "C" fn MXDataIterBeforeFirst(_handle: Handle) -> c_int {
    refuse()
}

#[unsafe(no_mangle)]
pub extern "C" fn MXDataIterNext(_handle: Handle, _out: *mut c_int) -> c_int {
    refuse()
}

#[unsafe(no_mangle)]
pub extern "C" fn MXDataIterGetData(_handle: Handle, _out: *mut Handle) -> c_int {
    refuse()
}

#[unsafe(no_mangle)]
pub extern "C" fn MXDataIterGetLabel(_handle: Handle, _out: *mut Handle) -> c_int {
    refuse()
}

#[unsafe(no_mangle)]
pub extern "C" fn MXDataIterGetPadNum(_handle: Handle, _pad: *mut c_int) -> c_int {
    refuse()
}

#[unsafe(no_mangle)]
pub extern "C" fn MXDataIterGetIndex(_handle: Handle, _out_index: *mut *mut u64, _out_size: *mut u64) -> c_int {
    refuse()
}

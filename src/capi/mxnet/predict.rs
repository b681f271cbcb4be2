//! The classic ways to use a predictor.

use std::ffi::{c_char, c_int, c_void};

use crate::capi::arguments::{array, array_mut, byte_len, count, out, text};
use crate::capi::arrays;
use crate::capi::guard::{c_string, guard, last_message};
use crate::capi::handles::Handle;
use crate::capi::predictor::{self, PredictorHandle, find};
use crate::ndarray::Array;

#[unsafe(no_mangle)]
pub extern "C" fn MXGetLastError() -> *const c_char {
    last_message()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetOutputShape(
    handle: PredictorHandle,
    index: u32,
    shape_data: *mut *const u32,
    shape_ndim: *mut u32,
) -> c_int {
    guard(|| {
        let predictor = find(handle)?;
        // SAFETY: the caller vouches for the pointers.
        let (data, ndim) = unsafe { (out(shape_data, "shape_data")?, out(shape_ndim, "shape_ndim")?) };
        let shape = predictor.shape_of(index as usize)?;
        data.write(predictor.c_ports().lend_output_shape(index as usize, &shape)?);
        ndim.write(shape.len() as u32);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetOutputType(handle: PredictorHandle, index: u32, out_dtype: *mut c_int) -> c_int {
    guard(|| {
        let dtype = find(handle)?.type_of(index as usize)?.flag();
        // SAFETY: the caller vouches for the pointer.
        unsafe { out(out_dtype, "out_dtype") }?.write(dtype);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredSetInput(
    handle: PredictorHandle,
    key: *const c_char,
    data: *const u8,
    size: u32,
) -> c_int {
    // SAFETY: the caller vouches for the key, and for `size` elements of the input's type.
    guard(|| unsafe {
        let predictor = find(handle)?;
        let key = text(key, "key")?;
        predictor.set_input_bytes(key, array(data, byte_len(size as usize, predictor.input_type(key)?)?, "data")?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn MXPredForward(handle: PredictorHandle) -> c_int {
    guard(|| find(handle)?.forward().map(drop))
}

/// A fused plan has no layers to step through, so the steps are the outputs: step 0 submits, and each waits for one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredPartialForward(handle: PredictorHandle, step: c_int, step_left: *mut c_int) -> c_int {
    guard(|| {
        let predictor = find(handle)?;
        let step = count(step, "step")?;
        // SAFETY: the caller vouches for the pointer.
        let step_left = unsafe { out(step_left, "step_left") }?;
        let run = if step == 0 { predictor.forward() } else { predictor.current_run() }?;
        let left = predictor.outputs().len().saturating_sub(step + 1);
        if left == 0 { run.wait() } else { run.wait_for_output(step) }?;
        step_left.write(left as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetOutput(handle: PredictorHandle, index: u32, data: *mut u8, size: u32) -> c_int {
    guard(|| {
        let predictor = find(handle)?;
        let index = index as usize;
        let len = byte_len(size as usize, predictor.type_of(index)?)?;
        // SAFETY: the caller vouches for `size` elements of the output's type.
        let bytes = unsafe { array_mut(data, len, "data") }?;
        predictor.current_run()?.read_output_bytes(index, bytes)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredSetMonitorCallback(
    handle: PredictorHandle,
    callback: Option<unsafe extern "C" fn(*const c_char, Handle, *mut c_void)>,
    callback_handle: *mut c_void,
    monitor_all: u8,
) -> c_int {
    guard(|| {
        let predictor = find(handle)?;
        let Some(callback) = callback else { return predictor.remove_monitor() };
        let user_data = callback_handle.expose_provenance();
        let show = move |name: &str, tensor| {
            let user_data = std::ptr::with_exposed_provenance_mut(user_data);
            // SAFETY: the caller vouches that the callback takes these on any thread.
            unsafe { callback(c_string(name).as_ptr(), arrays::register(Array::holding(tensor)), user_data) };
        };
        if monitor_all != 0 { predictor.monitor_all(show) } else { predictor.set_monitor(false, show) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn MXPredFree(handle: PredictorHandle) -> c_int {
    guard(|| predictor::free(handle))
}

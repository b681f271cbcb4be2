//! Inputs and outputs without the copy.

use std::ffi::{c_char, c_int, c_void};

use super::arguments::{byte_len, null, text};
use super::asynchronous::answer;
use super::guard::guard;
use super::handles::with_locked;
use super::predictor::{Entry, PredictorHandle, find};
use crate::runtime::MappedInput;

fn take_mapped(predictor: &Entry, key: &str) -> Option<MappedInput> {
    with_locked(&predictor.mapped, |mapped| {
        let index = mapped.iter().position(|input| input.port().name == key)?;
        Some(mapped.swap_remove(index))
    })
}

/// Gives a buffer of the library's, pinned on a GPU, to write the input `key` into. Waits for no run.
///
/// Fill all of it and call `MXPredCommitInput`, which saves the copy that `MXPredSetInput` makes. The pointer is valid
/// until then, and the next value needs a new call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredMapInput(handle: PredictorHandle, key: *const c_char, data: *mut *mut c_void) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        answer(handle, (data, "data"), |predictor| {
            let key = text(key, "key")?;
            let mut input = take_mapped(predictor, key).map_or_else(|| predictor.map_input(key), Ok)?;
            let pointer = input.bytes_mut()?.as_mut_ptr();
            with_locked(&predictor.mapped, |mapped| mapped.push(input));
            Ok(pointer.cast())
        })
    }
}

/// Makes the buffer from `MXPredMapInput` the input `key` of later runs. Waits for no run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredCommitInput(handle: PredictorHandle, key: *const c_char) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for the key.
        let (predictor, key) = (find(handle)?, unsafe { text(key, "key") }?);
        let unmapped = || error!(InvalidArgument, "input {key:?} is not mapped: call MXPredMapInput first");
        take_mapped(&predictor, key).ok_or_else(unmapped)?.commit()
    })
}

/// Has later runs read the input `key` in place from `size` elements, until it is set again. Waits for no run.
///
/// They are in the memory of the predictor's device: host memory for the CPU, and device memory for a GPU. Each run
/// reads what is there when it starts.
/// The memory must stay allocated and unchanged while a run that reads it is unfinished. After `MXPredCancel` that
/// lasts until a later run has finished or `MXPredFree` has returned; with `parallel_runs`, until the latter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredBindInput(
    handle: PredictorHandle,
    key: *const c_char,
    device_data: *const c_void,
    size: usize,
) -> c_int {
    // SAFETY: the caller vouches for the key and the device memory.
    guard(|| unsafe {
        let predictor = find(handle)?;
        let key = text(key, "key")?;
        if device_data.is_null() {
            return Err(null("device_data"));
        }
        predictor.bind_input(key, device_data.expose_provenance() as u64, byte_len(size, predictor.input_type(key)?)?)
    })
}

/// Has later runs write output `index` to `size` elements of its device's memory; NULL undoes that. Waits for no run.
///
/// Each run overwrites it, also for a handle that took it with `MXPredSetInputFromOutput`, and it is copied only if it
/// is read. It must last as for `MXPredBindInput`, and while that output can be read or is an input. It must not
/// overlap an input or another output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredBindOutput(
    handle: PredictorHandle,
    index: u32,
    device_data: *mut c_void,
    size: usize,
) -> c_int {
    guard(|| {
        let predictor = find(handle)?;
        let index = index as usize;
        if device_data.is_null() {
            return predictor.unbind_output(index);
        }
        let bytes = byte_len(size, predictor.output_port(index)?.dtype)?;
        // SAFETY: the caller vouches for the device memory.
        unsafe { predictor.bind_output(index, device_data.expose_provenance() as u64, bytes) }
    })
}

/// As `MXPredForward`, with the run placed in a `cudaStream_t`: after the work that is in it now, and before any that
/// follows. Waits until the run is launched, and so for the handle's earlier runs, but not for its end.
///
/// NULL is the legacy default stream. To order with an event, have the stream wait for it or record it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredForwardOnStream(handle: PredictorHandle, stream: *mut c_void) -> c_int {
    // SAFETY: the caller vouches for the stream.
    guard(|| unsafe { find(handle)?.forward_on_stream(stream.expose_provenance()) }.map(drop))
}

//! Profiles of runs.

use std::ffi::{c_char, c_int, c_void};

use super::arguments;
use super::guard::{guard, lend_text};
use super::handles::{self, Object};
use super::predictor::{PredictorHandle, find};
use crate::runtime::Profiler;

/// Records how long each step and copy of a run takes. Several predictors can share one, and so one time axis.
pub type MXPredProfilerHandle = *mut c_void;

impl Object for Profiler {
    const NAME: &str = "profiler";
}

/// Makes an empty profiler. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredProfilerCreate(out: *mut MXPredProfilerHandle) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for the pointer.
        unsafe { arguments::out(out, "out") }?.write(handles::insert(|_| Profiler::new()));
        Ok(())
    })
}

/// Has the handle's later runs recorded in `profiler`, or in none if that is NULL. Never waits.
#[unsafe(no_mangle)]
pub extern "C" fn MXPredSetProfiler(handle: PredictorHandle, profiler: MXPredProfilerHandle) -> c_int {
    guard(|| {
        let profiler = (!profiler.is_null()).then(|| handles::get::<Profiler>(profiler)).transpose()?;
        find(handle)?.set_profiler(profiler.as_deref())
    })
}

unsafe fn render(profiler: MXPredProfilerHandle, text: *mut *const c_char, format: fn(&Profiler) -> String) -> c_int {
    guard(|| {
        let profiler = handles::get::<Profiler>(profiler)?;
        // SAFETY: the caller vouches for the pointer.
        unsafe { arguments::out(text, "text") }?.write(lend_text(&format(&profiler)));
        Ok(())
    })
}

/// Gives a table of the finished runs: the mean time of each step, with the model's layers that it computes.
///
/// The text lasts until this thread next asks for one. Waits for no run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredProfilerGetTable(profiler: MXPredProfilerHandle, text: *mut *const c_char) -> c_int {
    // SAFETY: the arguments are the caller's own.
    unsafe { render(profiler, text, Profiler::table) }
}

/// Gives the finished runs as a Chrome trace, which Perfetto opens, with copies and compute on separate tracks.
///
/// The text lasts until this thread next asks for one. Waits for no run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredProfilerGetTrace(profiler: MXPredProfilerHandle, text: *mut *const c_char) -> c_int {
    // SAFETY: the arguments are the caller's own.
    unsafe { render(profiler, text, Profiler::chrome_trace) }
}

/// Frees a profiler; NULL is allowed. Predictors that still have it record in vain. Never waits.
#[unsafe(no_mangle)]
pub extern "C" fn MXPredProfilerFree(profiler: MXPredProfilerHandle) -> c_int {
    guard(|| handles::remove::<Profiler>(profiler).map(drop))
}

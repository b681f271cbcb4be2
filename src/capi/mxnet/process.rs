//! The companions that concern the whole process: version, shutdown and MXNet's profiler.

use std::ffi::{c_char, c_int};
use std::path::PathBuf;
use std::sync::Mutex;

use crate::capi::arguments::{self, array, path, texts};
use crate::capi::guard::guard;
use crate::capi::handles::with_locked;
use crate::runtime::{Profiler, gpus, wait_for_all};

/// The MXNet release whose interface this is.
const MXNET_VERSION: c_int = 10901;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXGetVersion(out: *mut c_int) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for the pointer.
        unsafe { arguments::out(out, "out") }?.write(MXNET_VERSION);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXGetGPUCount(out: *mut c_int) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for the pointer.
        unsafe { arguments::out(out, "out") }?.write(gpus().len() as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn MXNDArrayWaitAll() -> c_int {
    guard(|| {
        wait_for_all();
        crate::ndarray::settle_exposed();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn MXNotifyShutdown() -> c_int {
    MXNDArrayWaitAll()
}

struct Session {
    profiler: Profiler,
    file: PathBuf,
    running: bool,
    paused: bool,
}

static SESSION: Mutex<Option<Session>> = Mutex::new(None);

/// Changes the profiler's state, and has runs follow it.
fn with_session<T>(change: impl FnOnce(&mut Session) -> T) -> T {
    let fresh = || Session { profiler: Profiler::new(), file: "profile.json".into(), running: false, paused: false };
    Profiler::change_global(|global| {
        with_locked(&SESSION, |session| {
            let session = session.get_or_insert_with(fresh);
            let result = change(session);
            *global = (session.running && !session.paused).then(|| session.profiler.clone());
            result
        })
    })
}

/// MXNet's other keys choose among kinds of events that a predictor does not have.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSetProfilerConfig(
    num_params: c_int,
    keys: *const *const c_char,
    vals: *const *const c_char,
) -> c_int {
    // SAFETY: the caller vouches for `num_params` strings in each array.
    guard(|| unsafe {
        let count = arguments::count(num_params, "num_params")?;
        let keys = texts(keys, count, "keys")?;
        let values = array(vals, count, "vals")?;
        if let Some(index) = keys.iter().rposition(|&key| key == "filename") {
            let file = path(values[index], "the filename")?;
            with_session(|session| session.file = file);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn MXSetProfilerState(state: c_int) -> c_int {
    guard(|| {
        ensure!(matches!(state, 0 | 1), InvalidArgument, "state must be 0 (stop) or 1 (run), not {state}");
        with_session(|session| (session.running, session.paused) = (state == 1, false));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn MXProfilePause(paused: c_int) -> c_int {
    guard(|| {
        with_session(|session| session.paused = paused != 0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn MXDumpProfile(finished: c_int) -> c_int {
    guard(|| {
        wait_for_all();
        let (profiler, file) = with_session(|session| (session.profiler.clone(), session.file.clone()));
        std::fs::write(&file, profiler.chrome_trace()).map_err(|cause| error!(Io, "cannot write {file:?}: {cause}"))?;
        if finished != 0 {
            with_session(|session| (session.running, session.profiler) = (false, Profiler::new()));
        }
        Ok(())
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn runs_follow_the_session_while_threads_switch_it() {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for state in (0..4000).map(|round| round % 2).rev() {
                        assert_eq!(MXSetProfilerState(state), 0);
                        let (records, runs) = Profiler::change_global(|global| {
                            (global.is_some(), with_locked(&SESSION, |session| session.as_ref().unwrap().running))
                        });
                        assert_eq!(records, runs);
                    }
                });
            }
        });
    }
}

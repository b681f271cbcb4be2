//! Sets aside, for the length of a call, those states of the caller's thread that Rust code cannot run under.

use crate::backend::float_mode::FloatMode;

pub struct Shelter {
    /// Unmasked float exceptions would raise `SIGFPE`. The threads that a call starts inherit the default too.
    _floats: FloatMode,
    #[cfg(all(unix, not(target_os = "android")))]
    _cancellation: cancellation::Deferred,
}

impl Shelter {
    pub fn enter() -> Self {
        Self {
            _floats: FloatMode::standard(),
            #[cfg(all(unix, not(target_os = "android")))]
            _cancellation: cancellation::Deferred::new(),
        }
    }
}

/// `pthread_cancel` unwinds the stack, which ends the process when it meets `catch_unwind`. Android lacks it.
#[cfg(all(unix, not(target_os = "android")))]
mod cancellation {
    use std::ffi::c_int;

    const PTHREAD_CANCEL_DISABLE: c_int = if cfg!(target_vendor = "apple") { 0 } else { 1 };

    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
    }

    pub struct Deferred(c_int);

    impl Deferred {
        pub fn new() -> Self {
            let mut previous = 0;
            pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut previous);
            Self(previous)
        }
    }

    impl Drop for Deferred {
        fn drop(&mut self) {
            pthread_setcancelstate(self.0, &mut 0);
        }
    }
}

//! The primitives that a queue is built from: the standard ones, or loom's when its logic is model-checked.

#[cfg(loom)]
pub(super) use checked::*;
#[cfg(not(loom))]
pub(super) use real::*;

#[cfg(not(loom))]
mod real {
    use std::sync::PoisonError;
    pub use std::sync::{Condvar, Mutex, MutexGuard};
    pub use std::thread::JoinHandle;
    pub use std::thread_local;
    use std::time::Instant;

    pub(crate) use crate::backend::thread::spawn;

    pub fn wait<'a, T>(condvar: &Condvar, guard: MutexGuard<'a, T>, deadline: Option<Instant>) -> MutexGuard<'a, T> {
        let Some(deadline) = deadline else { return condvar.wait(guard).unwrap_or_else(PoisonError::into_inner) };
        let limit = deadline.saturating_duration_since(Instant::now());
        condvar.wait_timeout(guard, limit).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Asks that waking this thread never take the core from its waker, who would then not return from submitting
    /// before a time slice of the run is over. The thread's share of the processor stays the same.
    pub fn spare_the_waking_thread() {
        #[cfg(target_os = "linux")]
        // SAFETY: both calls concern this thread alone, and zeros are valid parameters.
        unsafe {
            if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
                libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
            }
        }
    }
}

#[cfg(loom)]
mod checked {
    use std::time::Instant;

    pub use loom::sync::{Condvar, Mutex, MutexGuard};
    pub use loom::thread::JoinHandle;
    pub use loom::thread_local;

    pub fn spawn(_: &str, _: usize, work: impl FnOnce() + Send + 'static) -> crate::Result<JoinHandle<()>> {
        Ok(loom::thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap())
    }

    pub fn wait<'a, T>(condvar: &Condvar, guard: MutexGuard<'a, T>, _: Option<Instant>) -> MutexGuard<'a, T> {
        condvar.wait(guard).unwrap()
    }

    pub fn spare_the_waking_thread() {}
}

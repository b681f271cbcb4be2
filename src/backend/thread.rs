//! Starts the library's threads.

use std::thread::{Builder, JoinHandle};

use crate::Result;

/// Starts a thread to which none of the host program's signals is delivered.
pub fn spawn(name: &str, stack_bytes: usize, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let builder = Builder::new().name(name.into()).stack_size(stack_bytes);
    with_signals_blocked(|| builder.spawn(work)).map_err(|cause| error!(OutOfMemory, "cannot start a thread: {cause}"))
}

/// A thread inherits its starter's mask, and so is covered from its first instruction.
#[cfg(unix)]
pub fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP};
    // SAFETY: zeros are a valid signal set, and each call gets pointers to live ones.
    let previous = unsafe {
        let mut blocked = std::mem::zeroed();
        let mut previous = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        // These are about the thread itself: crash reporters and profilers need them.
        for signal in [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP] {
            libc::sigdelset(&mut blocked, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut previous);
        previous
    };
    let result = work();
    // SAFETY: `previous` is the set that the call above filled.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &previous, std::ptr::null_mut()) };
    result
}

#[cfg(not(unix))]
pub fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    work()
}

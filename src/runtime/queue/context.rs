//! On whose behalf the current thread is calling.

use std::cell::Cell;

use super::sync::thread_local;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Context {
    /// A thread of the host program, which may wait and compute.
    Caller,
    /// The notifier of the queue with this id.
    Callback(u64),
    /// A thread that computes for the queue with this id, and so can call only from a monitor.
    Monitor(u64),
}

#[cfg(not(loom))]
thread_local!(static CURRENT: Cell<Context> = const { Cell::new(Context::Caller) });
#[cfg(loom)]
thread_local!(static CURRENT: Cell<Context> = Cell::new(Context::Caller));

/// Restores the context that it holds.
pub(super) struct Entered(Context);

impl Context {
    pub fn current() -> Self {
        CURRENT.with(Cell::get)
    }

    pub fn enter(self) -> Entered {
        Entered(CURRENT.with(|current| current.replace(self)))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.with(|current| current.set(self.0));
    }
}

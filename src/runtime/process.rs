//! What concerns every queue at once: waiting for all of them, `fork` and `exit`.

use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak};
use std::time::Instant;

use super::queue::Queue;
use crate::lock::lock;

static QUEUES: Mutex<Vec<Weak<Queue>>> = Mutex::new(Vec::new());
static FORK_GATE: RwLock<()> = RwLock::new(());

/// Keeps `fork` waiting while this thread uses locks that a child would otherwise inherit shut.
/// It must not be nested, nor taken with a queue locked.
pub(super) fn delay_forks() -> RwLockReadGuard<'static, ()> {
    #[cfg(all(unix, not(loom)))]
    hooks::watch_forks();
    FORK_GATE.read().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn register(queue: &Arc<Queue>) {
    #[cfg(all(unix, not(loom)))]
    if queue.network.origin.device.is_gpu() {
        hooks::watch_exit();
    }
    let mut queues = lock(&QUEUES);
    // Sweeping only when the list would grow keeps this constant on average.
    if queues.len() == queues.capacity() {
        queues.retain(|queue| queue.strong_count() > 0);
    }
    queues.push(Arc::downgrade(queue));
}

fn drain(chosen: impl Fn(&Queue) -> bool, deadline: Option<Instant>) {
    let queues: Vec<_> = lock(&QUEUES).iter().filter_map(Weak::upgrade).collect();
    for queue in queues.iter().filter(|queue| chosen(queue)) {
        queue.drain(deadline);
    }
}

/// Waits until the runs that any predictor has queued so far have finished.
pub fn wait_for_all() {
    drain(|_| true, None);
}

#[cfg(all(unix, not(loom)))]
mod hooks {
    use std::cell::Cell;
    use std::mem::ManuallyDrop;
    use std::sync::{MutexGuard, Once, RwLockWriteGuard};
    use std::time::Duration;

    use super::super::queue::Frozen;
    use super::*;

    const PATIENCE_AT_EXIT: Duration = Duration::from_secs(5);

    /// Every lock of the runtime, held across a fork so that the child inherits whole data.
    struct Standstill {
        frozen: Vec<Frozen<'static>>,
        _list: MutexGuard<'static, Vec<Weak<Queue>>>,
        _gate: RwLockWriteGuard<'static, ()>,
        /// Last, as `frozen` borrows from them.
        _queues: Vec<Arc<Queue>>,
    }

    thread_local! {
        // Without a destructor, so that it also serves a thread that is ending.
        static STANDSTILL: Cell<Option<ManuallyDrop<Standstill>>> = const { Cell::new(None) };
    }

    pub fn watch_forks() {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            // SAFETY: the handlers stay loaded for as long as they are registered.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
    }

    extern "C" fn before_fork() {
        let gate = FORK_GATE.write().unwrap_or_else(PoisonError::into_inner);
        let list = lock(&QUEUES);
        let queues: Vec<_> = list.iter().filter_map(Weak::upgrade).collect();
        // SAFETY: the `Arc`s go into the same value as the borrows, and are dropped after them.
        let frozen = queues.iter().map(|queue| unsafe { &*Arc::as_ptr(queue) }.freeze()).collect();
        STANDSTILL.set(Some(ManuallyDrop::new(Standstill { frozen, _list: list, _gate: gate, _queues: queues })));
    }

    extern "C" fn in_parent() {
        drop(STANDSTILL.take().map(ManuallyDrop::into_inner));
    }

    extern "C" fn in_child() {
        if let Some(mut standstill) = STANDSTILL.take().map(ManuallyDrop::into_inner) {
            standstill.frozen.drain(..).for_each(Frozen::restart_in_child);
        }
    }

    /// The CUDA driver tears itself down at exit, under any thread that is still inside it. This handler is
    /// registered after the driver's, so it runs before.
    pub fn watch_exit() {
        extern "C" fn at_exit() {
            drain(|queue| queue.network.origin.device.is_gpu(), Some(Instant::now() + PATIENCE_AT_EXIT));
        }
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            // SAFETY: the handler stays loaded for as long as it is registered.
            unsafe { libc::atexit(at_exit) };
        });
    }
}

//! Keeps a helper on the process's cores, and off the core of the thread that it helps.
//!
//! Linux often queues a woken thread behind its waker while another core is idle, above all in a virtual machine, and
//! takes milliseconds to part the two: longer than many runs. Where other work has the other cores, though, sharing
//! one is the lesser evil.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::machine::CoreSet;

/// A thread that is kept off its core for longer has met other work there.
const LOST_CORE_US: u64 = 700;
/// Once that has happened twice within this time, the cores count as crowded for as long again.
const CROWDED_US: u64 = 30_000;

/// Remembers whether other work competes for the cores.
pub struct Crowding {
    epoch: Instant,
    suspected_until_us: AtomicU64,
    until_us: AtomicU64,
}

impl Crowding {
    pub fn new() -> Self {
        Self { epoch: Instant::now(), suspected_until_us: AtomicU64::new(0), until_us: AtomicU64::new(0) }
    }

    fn now_us(&self) -> u64 {
        self.epoch.elapsed().as_micros() as u64
    }

    pub fn is_crowded(&self) -> bool {
        self.now_us() < self.until_us.load(Relaxed)
    }

    /// Offers this thread's core, and notes if it is long in coming back, unless it `went_to_us`.
    pub fn yield_core(&self, went_to_us: impl FnOnce() -> bool) {
        let start = self.now_us();
        std::thread::yield_now();
        let end = self.now_us();
        if end - start > LOST_CORE_US && !went_to_us() && end < self.suspected_until_us.swap(end + CROWDED_US, Relaxed)
        {
            self.until_us.store(end + CROWDED_US, Relaxed);
        }
    }
}

/// The core that this thread is on, where the system tells.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub fn current_core() -> Option<usize> {
    // SAFETY: the call has no precondition.
    usize::try_from(unsafe { libc::sched_getcpu() }).ok()
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn current_core() -> Option<usize> {
    None
}

/// Moves this thread to any other core that it may use, and leaves its affinity as it was. False if there is none.
pub fn leave_core(core: usize) -> bool {
    CoreSet::of_this_thread()
        .is_some_and(|allowed| allowed.without(core).apply_to_this_thread() && allowed.apply_to_this_thread())
}

/// A helper serves every thread of the process, but inherits the affinity of the one that happened to start it.
pub struct Affinity {
    main_thread: Option<CoreSet>,
}

impl Affinity {
    pub fn widen_to_process() -> Self {
        let main_thread = CoreSet::of_main_thread();
        if let Some(cores) = CoreSet::of_process() {
            cores.apply_to_this_thread();
        }
        Self { main_thread }
    }

    /// Takes in the cores that the main thread has gained since, as it does when it was pinned only for a while.
    pub fn follow_process(&mut self) {
        if CoreSet::of_main_thread() != self.main_thread {
            *self = Self::widen_to_process();
        }
    }
}

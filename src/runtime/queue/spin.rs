//! Short waits without sleeping, granted only while a core is free for them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::state::Role;
use crate::backend;
use crate::runtime::Device;

/// Threads of all queues that are computing or spinning.
static OCCUPIED: AtomicUsize = AtomicUsize::new(0);

fn cores() -> usize {
    // Not a lock, which a fork could leave shut.
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Ordering::Relaxed) == 0 {
        CORES.store(backend::cpu::available_threads(), Ordering::Relaxed);
    }
    CORES.load(Ordering::Relaxed)
}

#[cfg(all(unix, not(loom)))]
pub(super) fn forget_other_threads() {
    OCCUPIED.store(0, Ordering::Relaxed);
}

/// Counts some cores as taken while it lives.
pub(super) struct Occupied {
    count: usize,
    total: usize,
}

impl Occupied {
    pub fn new(count: usize) -> Self {
        Self { count, total: OCCUPIED.fetch_add(count, Ordering::Relaxed).wrapping_add(count) }
    }
}

impl Drop for Occupied {
    fn drop(&mut self) {
        OCCUPIED.fetch_sub(self.count, Ordering::Relaxed);
    }
}

pub(super) struct Permit {
    _core: Occupied,
    limit: Duration,
}

impl Permit {
    pub fn request(role: Role, device: Device) -> Option<Self> {
        // On a CPU, about as long as sleeping and waking would take. A GPU's runs leave the host's cores idle.
        let limit = match (device.is_gpu(), role) {
            (false, _) => Duration::from_micros(60),
            (true, Role::Caller) => Duration::from_millis(10),
            (true, Role::Driver | Role::Notifier) => Duration::from_millis(2),
        };
        // Our own threads leave a core to the caller that they wait for.
        let available = cores() - usize::from(role != Role::Caller);
        let core = Occupied::new(1);
        (core.total <= available && !cfg!(loom)).then_some(Self { _core: core, limit })
    }

    /// Whether `done` came true in time.
    pub fn spin(self, deadline: Option<Instant>, done: impl Fn() -> bool) -> bool {
        let end = Instant::now() + self.limit;
        let end = deadline.map_or(end, |deadline| deadline.min(end));
        loop {
            for _ in 0..64 {
                if done() {
                    return true;
                }
                std::hint::spin_loop();
            }
            if Instant::now() >= end {
                return false;
            }
            // The thread that we wait for may have been put on this very core.
            std::thread::yield_now();
        }
    }
}

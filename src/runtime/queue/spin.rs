//! Short waits without sleeping, granted only while a core is free for them.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::state::Role;
use crate::backend;
use crate::runtime::Device;

/// Threads of all queues that are computing or spinning.
static OCCUPIED: AtomicUsize = AtomicUsize::new(0);

/// A yield that takes longer gave the core to other work. Linux's time slices start at 750 microseconds.
const LOST_CORE: Duration = Duration::from_micros(500);
/// How long a thread sleeps in place of spinning after it has lost its core: at first, and at most.
const SHORTEST_BAN: Duration = Duration::from_millis(4);
const LONGEST_BAN: Duration = Duration::from_secs(1);

/// A time in which a thread does not spin. On a busy core a yield costs another's whole time slice, while a sleeper
/// that is woken runs at once.
#[derive(Clone, Copy)]
struct Ban {
    until: Instant,
    length: Duration,
}

thread_local! {
    static BAN: Cell<Option<Ban>> = const { Cell::new(None) };
}

impl Ban {
    fn is_in_force() -> bool {
        BAN.get().is_some_and(|ban| Instant::now() < ban.until)
    }

    /// A stray interruption costs a short ban. A core that is still busy when a ban ends earns a much longer one.
    fn impose(lost_at: Instant, now: Instant) {
        let length = match BAN.get() {
            Some(last) if lost_at < last.until + last.length.max(4 * SHORTEST_BAN) => {
                (16 * last.length).min(LONGEST_BAN)
            }
            _ => SHORTEST_BAN,
        };
        BAN.set(Some(Self { until: now + length, length }));
    }
}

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
        if Ban::is_in_force() {
            return None;
        }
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
            let before = Instant::now();
            if before >= end {
                return false;
            }
            // The thread that we wait for may have been put on this very core.
            std::thread::yield_now();
            let after = Instant::now();
            if after - before > LOST_CORE {
                Ban::impose(before, after);
                return done();
            }
        }
    }
}

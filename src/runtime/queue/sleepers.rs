//! Counts the threads of one role that sleep, and decides how they are woken.

use std::mem;

/// Waking a crowd takes as long as a batch on a GPU, so the thread that rings leaves it to the first that it wakes.
const MOST_WOKEN_DIRECTLY: usize = if cfg!(loom) { 1 } else { 4 };

#[derive(Clone, Copy)]
pub(super) enum Waking {
    Nobody,
    One,
    All,
}

#[derive(Default)]
pub(super) struct Sleepers {
    count: usize,
    /// Whether any has lain down since the last waking.
    need_waking: bool,
    /// The next one to get up wakes the others.
    relay: bool,
}

impl Sleepers {
    pub fn lie_down(&mut self) {
        self.count += 1;
        self.need_waking = true;
    }

    /// Whether this thread has to wake the others.
    pub fn get_up(&mut self) -> bool {
        self.count -= 1;
        mem::take(&mut self.relay)
    }

    pub fn need_waking(&self) -> bool {
        self.need_waking
    }

    pub fn take_waking(&mut self) -> Waking {
        if !mem::take(&mut self.need_waking) {
            return Waking::Nobody;
        }
        self.relay = self.count > MOST_WOKEN_DIRECTLY;
        if self.relay { Waking::One } else { Waking::All }
    }
}

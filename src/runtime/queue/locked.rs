//! A queue's lock, and sleeping and waking under it. Threads are woken only once the lock is free for them.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use super::sleepers::Waking;
use super::state::{Role, State};
use super::sync::{self, Condvar, MutexGuard};
use super::{Queue, spin};

/// Tells the threads of one role that the state has changed.
#[derive(Default)]
pub(super) struct Bell {
    /// For those that spin. It is only a hint: they look at the state under the lock.
    rings: AtomicU32,
    sleepers: Condvar,
}

pub(super) type Bells = [Bell; 3];

pub(super) struct Locked<'a> {
    queue: &'a Queue,
    /// Absent only inside this file's methods.
    guard: Option<MutexGuard<'a, State>>,
}

impl Queue {
    fn guard(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn lock(&self) -> Locked<'_> {
        Locked { queue: self, guard: Some(self.guard()) }
    }
}

impl Locked<'_> {
    /// Rings the bells that are due, and returns whom to wake.
    fn ring_bells(&mut self) -> [Waking; 3] {
        Role::ALL.map(|role| {
            if !mem::take(&mut self.rung[role as usize]) {
                return Waking::Nobody;
            }
            self.queue.bells[role as usize].rings.fetch_add(1, Ordering::Relaxed);
            self.sleepers[role as usize].take_waking()
        })
    }

    fn notify(&self, wakings: [Waking; 3]) {
        for (bell, waking) in self.queue.bells.iter().zip(wakings) {
            match waking {
                Waking::Nobody => {}
                Waking::One => bell.sleepers.notify_one(),
                Waking::All => bell.sleepers.notify_all(),
            }
        }
    }

    #[inline]
    fn release(&mut self) {
        if self.rung == [false; 3] && !self.has_due_wakers() {
            self.guard = None;
        } else {
            self.release_and_wake();
        }
    }

    fn release_and_wake(&mut self) {
        loop {
            let wakings = self.ring_bells();
            let waker = self.take_due_waker();
            self.guard = None;
            self.notify(wakings);
            let Some(waker) = waker else { return };
            waker.wake();
            self.guard = Some(self.queue.guard());
        }
    }

    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.release();
        let result = work();
        self.guard = Some(self.queue.guard());
        result
    }

    /// Waits for a change: by spinning while `may_spin`, which that clears if it was in vain, and else asleep.
    pub fn pause(&mut self, role: Role, deadline: Option<Instant>, may_spin: &mut bool) {
        if *may_spin {
            *may_spin = self.spin(role, deadline);
        } else {
            self.sleep(role, deadline);
        }
    }

    /// Whether the role's bell rang within a short while.
    fn spin(&mut self, role: Role, deadline: Option<Instant>) -> bool {
        let rings = &self.queue.bells[role as usize].rings;
        let seen = rings.load(Ordering::Relaxed);
        let device = self.queue.network.origin.device;
        let Some(permit) = spin::Permit::request(role, device) else { return false };
        self.unlocked(|| permit.spin(deadline, || rings.load(Ordering::Relaxed) != seen))
    }

    /// Sleeps until the role's bell rings or the deadline passes, or for no reason.
    pub fn sleep(&mut self, role: Role, deadline: Option<Instant>) {
        // Whoever is due is woken first. That opens the lock, so the caller has to look at the state again.
        if self.owes_a_wake() {
            return self.unlocked(|| ());
        }
        self.ring_bells();
        let condition = &self.queue.bells[role as usize].sleepers;
        self.sleepers[role as usize].lie_down();
        let guard = self.guard.take().expect("the lock is held");
        self.guard = Some(sync::wait(condition, guard, deadline));
        if self.sleepers[role as usize].get_up() {
            self.unlocked(|| condition.notify_all());
        }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if self.guard.is_some() {
            self.release();
        }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.guard.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.guard.as_mut().expect("the lock is held")
    }
}

/// A queue held still across a fork.
#[cfg(all(unix, not(loom)))]
pub(in crate::runtime) struct Frozen<'a>(MutexGuard<'a, State>);

#[cfg(all(unix, not(loom)))]
impl Queue {
    pub(in crate::runtime) fn freeze(&self) -> Frozen<'_> {
        Frozen(self.guard())
    }
}

#[cfg(all(unix, not(loom)))]
impl Frozen<'_> {
    pub fn restart_in_child(mut self) {
        self.0.restart_in_child();
        spin::forget_other_threads();
    }
}

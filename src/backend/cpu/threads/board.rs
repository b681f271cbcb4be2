//! One parallel section: who takes part, and which tasks are left.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::{Backoff, Crew};
use crate::lock::lock;

/// The most shares that a section's tasks are dealt into.
const SHARES: usize = 32;

/// The bit of `Board::state` that says that more helpers may join. The bits below count those inside.
const OPEN: usize = 1 << 24;

/// Consecutive tasks, as two 32-bit bounds. Its own thread takes from the front, so it tends to get the same part of an
/// image in every layer, and finds it in its cache. Others take the back half, and so have consecutive tasks too.
#[derive(Default)]
#[repr(align(128))]
struct Share(AtomicU64);

fn packed(tasks: &Range<usize>) -> u64 {
    tasks.start as u64 | (tasks.end as u64) << 32
}

fn unpacked(bounds: u64) -> Range<usize> {
    bounds as u32 as usize..(bounds >> 32) as usize
}

impl Share {
    /// The tasks that it had, if `change` gave it others.
    fn update(&self, change: impl Fn(Range<usize>) -> Option<Range<usize>>) -> Option<Range<usize>> {
        self.0.fetch_update(Relaxed, Relaxed, |bounds| change(unpacked(bounds)).as_ref().map(packed)).ok().map(unpacked)
    }

    fn take_first(&self) -> Option<usize> {
        self.update(|tasks| (!tasks.is_empty()).then(|| tasks.start + 1..tasks.end)).map(|tasks| tasks.start)
    }

    fn take_back_half(&self) -> Option<Range<usize>> {
        let middle = |tasks: &Range<usize>| tasks.start + tasks.len() / 2;
        let tasks = self.update(|tasks| (!tasks.is_empty()).then(|| tasks.start..middle(&tasks)))?;
        Some(middle(&tasks)..tasks.end)
    }

    /// False if another thread of the same share has just refilled it.
    fn refill(&self, tasks: &Range<usize>) -> bool {
        self.update(|own| own.is_empty().then(|| tasks.clone())).is_some()
    }
}

/// The tasks that one thread draws.
pub struct Tasks<'a> {
    private: Range<usize>,
    shares: &'a [Share],
    home: usize,
}

impl Tasks<'_> {
    pub(super) fn alone(count: usize) -> Self {
        Self { private: 0..count, shares: &[], home: 0 }
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        if !self.private.is_empty() || self.shares.is_empty() {
            return self.private.next();
        }
        let share = |distance: usize| &self.shares[(self.home + distance) % self.shares.len()];
        if let Some(task) = share(0).take_first() {
            return Some(task);
        }
        let mut stolen = (1..self.shares.len()).find_map(|distance| share(distance).take_back_half())?;
        let task = stolen.next();
        if !stolen.is_empty() && !share(0).refill(&stolen) {
            self.private = stolen;
        }
        task
    }
}

pub struct Posting {
    pub crew: Crew,
    /// As in the board.
    pub invited: Option<u64>,
    /// The threads that the tasks are dealt to, and the tasks.
    pub expected: usize,
    pub count: usize,
}

/// Lives on the host's stack.
struct Section<'a> {
    work: &'a (dyn Fn(usize, Tasks<'_>) + Sync),
    shares: &'a [Share],
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Section<'_> {
    fn work(&self, seat: usize) {
        let tasks = Tasks { private: 0..0, shares: self.shares, home: seat };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (self.work)(seat, tasks))) {
            *lock(&self.panic) = Some(panic);
        }
    }
}

/// Every helper writes it twice in a section, so it has a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
struct State(AtomicUsize);

#[derive(Default)]
pub struct Board {
    reserved: AtomicBool,
    state: State,
    /// The fields of the latest section's [`Crew`].
    threads: AtomicUsize,
    first_helper: AtomicUsize,
    teams: AtomicUsize,
    /// 0 if any helper of the crew may join. Otherwise a bit for the host, and for each seat that still may.
    invited: AtomicU64,
    section: UnsafeCell<*const ()>,
    shares: [Share; SHARES],
}

// SAFETY: `section` is written only by the thread that reserved the board, while it is closed, and read only by helpers that
// found it open when they were counted in `state`.
unsafe impl Sync for Board {}

impl Board {
    pub fn reserve(&self) -> bool {
        !self.reserved.load(Relaxed) && !self.reserved.swap(true, Acquire)
    }

    /// What the latest section asked for. Outside that section it is only a hint.
    pub fn crew(&self) -> Crew {
        let [threads, first_helper, teams] =
            [&self.threads, &self.first_helper, &self.teams].map(|it| it.load(Relaxed));
        Crew { threads, first_helper, teams }
    }

    /// Runs a section on a board that this thread has reserved, and frees the board.
    pub fn host(
        &self,
        Posting { crew, invited, expected, count }: Posting,
        work: &(dyn Fn(usize, Tasks<'_>) + Sync),
        announce: impl FnOnce(),
        withdraw: impl FnOnce(),
    ) {
        let shares = &self.shares[..expected.min(SHARES)];
        let bound = |index: usize| (count as u64 * index as u64).div_ceil(shares.len() as u64) as usize;
        for (index, share) in shares.iter().enumerate() {
            share.0.store(packed(&(bound(index)..bound(index + 1))), Relaxed);
        }
        let section = Section { work, shares, panic: Mutex::new(None) };
        // SAFETY: the board is reserved and closed, and the last section's helpers have left.
        unsafe { *self.section.get() = (&raw const section).cast() };
        self.threads.store(crew.threads, Relaxed);
        self.first_helper.store(crew.first_helper, Relaxed);
        self.teams.store(crew.teams, Relaxed);
        self.invited.store(invited.map_or(0, |seats| seats | 1), Relaxed);
        self.state.0.fetch_or(OPEN, Release);
        announce();
        section.work(0);
        self.close();
        withdraw();
        let mut backoff = Backoff::default();
        let mut patient = true;
        while self.state.0.load(Acquire) != 0 {
            patient = patient && backoff.pause(|| ());
            if !patient {
                // The helper may have lost its core, and can have this one.
                std::thread::sleep(Duration::from_micros(20));
            }
        }
        self.reserved.store(false, Release);
        if let Some(panic) = section.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
    }

    /// Outside a section it is only a hint.
    fn seat_of(&self, helper: usize) -> Option<usize> {
        let crew = self.crew();
        let invited = self.invited.load(Relaxed);
        let is_wanted =
            |seat: usize| invited == 0 || invited.checked_shr(seat as u32).is_some_and(|bits| bits & 1 == 1);
        Some(helper.checked_sub(crew.first_helper)? + 1).filter(|&seat| seat < crew.threads && is_wanted(seat))
    }

    fn is_open(&self) -> bool {
        self.state.0.load(Relaxed) & OPEN != 0
    }

    fn close(&self) {
        if self.is_open() {
            self.state.0.fetch_and(!OPEN, Relaxed);
        }
    }

    /// Has the helper of this index take part in the section, if it is open and of its crew.
    ///
    /// A helper has the same seat in every section, and so finds its scratch space in its own cache.
    pub fn join(&self, helper: usize) -> bool {
        if self.seat_of(helper).is_none() || !self.is_open() {
            return false;
        }
        // An addition never has to be tried again, however many helpers come at once.
        let has_entered = self.state.0.fetch_add(1, Acquire) & OPEN != 0;
        // Only now is the crew certain to be this section's.
        let seat = self.seat_of(helper).filter(|_| has_entered);
        if let Some(seat) = seat {
            let is_invited = self.invited.load(Relaxed) != 0;
            if is_invited {
                self.invited.fetch_and(!(1 << seat), Relaxed);
            }
            // SAFETY: the host keeps the section alive while any helper is counted inside.
            unsafe { &*(*self.section.get()).cast::<Section<'_>>() }.work(seat);
            // No task is left, unless others have been invited for their own.
            if !is_invited {
                self.close();
            }
        }
        self.state.0.fetch_sub(1, Release);
        seat.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_is_done_takes_consecutive_tasks_from_another() {
        let shares = [0..2, 2..10].map(|tasks| Share(packed(&tasks).into()));
        let tasks = Tasks { private: 0..0, shares: &shares, home: 0 };
        assert_eq!(tasks.collect::<Vec<_>>(), [0, 1, 6, 7, 8, 9, 4, 5, 3, 2]);
    }
}

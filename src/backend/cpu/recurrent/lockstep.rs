//! Rounds of work with a barrier between them, for threads that may come late or never.
//!
//! Each round has the same parts. A thread claims its home part, and then any that nobody has claimed, so it only ever
//! waits for a part that another thread is working on. Where all are present a round costs each of them one cache line.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Pauses after which the thread that is waited for has probably lost its core: some tens of microseconds.
const PATIENT_SPINS: u32 = 2000;

/// Twice the rounds that a part has completed, plus one while it is claimed. Each has a pair of cache lines to itself.
#[repr(C)]
pub struct Progress {
    count: AtomicUsize,
    padding: [u8; 128 - size_of::<AtomicUsize>()],
}

/// Completes a part's round, or after a panic all its rounds, so that no thread waits for ever.
struct Claim<'a> {
    progress: &'a Progress,
    count_after: usize,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.progress.count.store(self.count_after, Release);
    }
}

pub struct Lockstep<'a> {
    parts: &'a [Progress],
}

impl Lockstep<'_> {
    /// # Safety
    /// `memory` is aligned, has room for `parts`, and is used for nothing else while the result lives.
    pub unsafe fn new(memory: *mut Progress, parts: usize) -> Self {
        // SAFETY: passed on to the caller; zeros are a valid `Progress`.
        unsafe {
            memory.write_bytes(0, parts);
            Self { parts: std::slice::from_raw_parts(memory, parts) }
        }
    }

    /// Returns once all `rounds` are complete. Among all threads that take part, `work(round, part)` is called once for
    /// each part of each round, and sees all that earlier rounds wrote.
    pub fn take_part(&self, home: usize, rounds: usize, work: &dyn Fn(usize, usize)) {
        // A part that has completed a round proves that all rounds before that one are over.
        let first = (self.parts[home].count.load(Acquire) / 2).saturating_sub(1);
        for round in first..rounds {
            let open = 2 * round;
            for part in (home..self.parts.len()).chain(0..home) {
                let progress = &self.parts[part];
                let is_open = progress.count.load(Relaxed) == open;
                if is_open && progress.count.compare_exchange(open, open + 1, Acquire, Relaxed).is_ok() {
                    let mut claim = Claim { progress, count_after: usize::MAX };
                    work(round, part);
                    claim.count_after = open + 2;
                }
            }
            for progress in self.parts {
                let mut spins = 0;
                while progress.count.load(Acquire) < open + 2 {
                    if spins < PATIENT_SPINS {
                        spins += 1;
                        std::hint::spin_loop();
                    } else {
                        std::thread::yield_now();
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    const PARTS: usize = 3;
    const ROUNDS: usize = 300;

    fn fresh() -> [Progress; PARTS] {
        std::array::from_fn(|_| Progress { count: AtomicUsize::new(0), padding: [0; _] })
    }

    #[test]
    fn rounds_keep_their_order_with_any_number_of_threads() {
        for threads in 1..=PARTS {
            let lockstep = &Lockstep { parts: &fresh() };
            let done: &[AtomicUsize; PARTS] = &Default::default();
            let work = &|round: usize, part: usize| {
                assert!(done.iter().all(|rounds| rounds.load(Relaxed) >= round));
                assert_eq!(done[part].fetch_add(1, Relaxed), round);
            };
            std::thread::scope(|scope| {
                for home in 0..threads {
                    scope.spawn(move || lockstep.take_part(home, ROUNDS, work));
                }
            });
            lockstep.take_part(PARTS - 1, ROUNDS, &|_, _| panic!("a latecomer found work"));
            assert!(done.iter().all(|rounds| rounds.load(Relaxed) == ROUNDS));
        }
    }

    #[test]
    fn a_panic_leaves_nobody_waiting() {
        let lockstep = Lockstep { parts: &fresh() };
        assert!(catch_unwind(AssertUnwindSafe(|| lockstep.take_part(0, ROUNDS, &|_, _| panic!()))).is_err());
        lockstep.take_part(1, ROUNDS, &|_, part| assert_ne!(part, 0));
    }
}

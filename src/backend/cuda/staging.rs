//! Copies between the caller's memory and pinned memory. One core moves a fraction of what the bus can, so a large
//! copy is shared among the CPU's helper threads, and each finished stretch is passed on while the rest is copied.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::Result;
use crate::backend::cpu::threads::Team;

/// What a thread copies at a time.
const PIECE_BYTES: usize = 128 << 10;
/// Waking a helper pays for no less than this.
const BYTES_A_THREAD: usize = 1 << 20;
/// More threads than this only contend for the memory bus.
const MOST_THREADS: usize = 12;
/// The least that is passed on at once, but for the end: each upload costs the host some microseconds.
const STRETCH_BYTES: usize = 256 << 10;

/// Copies `source` to `target`, and has `pass_on` called with the start and length of stretches that cover it in order.
pub fn copy(
    target: &mut [u8],
    source: &[u8],
    threads: usize,
    pass_on: &(dyn Fn(usize, usize) -> Result<()> + Sync),
) -> Result<()> {
    let len = source.len();
    if len <= STRETCH_BYTES {
        target.copy_from_slice(source);
        return pass_on(0, len);
    }
    let done: Vec<AtomicBool> = (0..len.div_ceil(PIECE_BYTES)).map(|_| AtomicBool::new(false)).collect();
    let pieces = Mutex::new(target.chunks_mut(PIECE_BYTES).zip(source.chunks(PIECE_BYTES)).zip(&done));
    // The pieces that were passed on, and how that went.
    let progress = Mutex::new((0, Ok(())));
    let advance = || {
        let (passed, outcome) = &mut *progress.lock().unwrap_or_else(PoisonError::into_inner);
        let ready = *passed + done[*passed..].iter().take_while(|done| done.load(Ordering::Acquire)).count();
        let (start, end) = (len.min(*passed * PIECE_BYTES), len.min(ready * PIECE_BYTES));
        // Stretches grow, since by then the bus has a backlog and fewer, longer copies serve it better.
        if outcome.is_ok() && end > start && (end == len || end - start >= STRETCH_BYTES.max(start / 4)) {
            (*passed, *outcome) = (ready, pass_on(start, end - start));
        }
    };
    let threads = threads.min(len / BYTES_A_THREAD).clamp(1, MOST_THREADS);
    Team::new(threads)?.share(threads, &|seat, tasks| {
        let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
        for ((target, source), done) in std::iter::from_fn(next) {
            target.copy_from_slice(source);
            done.store(true, Ordering::Release);
            if seat == 0 {
                advance();
            }
        }
        tasks.for_each(drop);
    });
    advance();
    progress.into_inner().unwrap_or_else(PoisonError::into_inner).1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretches_cover_the_copy_in_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (len, threads) in [(1, 1), (STRETCH_BYTES + 1, 1), (3 * PIECE_BYTES, 4), (5 * BYTES_A_THREAD + 7, 4)] {
            let (mut source, mut target, end) = (vec![0; len], vec![0; len], Mutex::new(0));
            rng.fill(&mut source);
            let pass_on = |start, count| {
                assert_eq!(std::mem::replace(&mut *end.lock().unwrap(), start + count), start);
                Ok(())
            };
            copy(&mut target, &source, threads, &pass_on).unwrap();
            assert!(target == source && *end.lock().unwrap() == len);
        }
    }

    #[test]
    fn a_failed_upload_is_reported() {
        let source = vec![1; 4 * STRETCH_BYTES];
        assert!(copy(&mut source.clone(), &source, 1, &|_, _| Err(error!(Device, "lost"))).is_err());
    }
}

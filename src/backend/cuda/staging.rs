//! Copies between the caller's memory and pinned memory. One core moves a fraction of what the bus can, so a large
//! copy is shared among the CPU's helper threads, and each finished stretch is passed on while the rest is copied.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::Result;
use crate::backend::cpu::threads::Team;
use crate::lock::lock;

/// What a thread copies at a time.
const PIECE_BYTES: usize = 32 << 10;
/// A helper pays for no less than this.
const BYTES_A_THREAD: usize = 128 << 10;
/// More threads than this only contend for the memory bus.
const MOST_THREADS: usize = 12;
/// The least that is passed on at once, but for the end: each upload costs the host some microseconds.
const STRETCH_BYTES: usize = 256 << 10;
/// One core's cache holds a copy up to this size.
const CACHED_BYTES: usize = 1 << 20;

type PassOn<'a> = &'a (dyn Fn(Range<usize>) -> Result<()> + Sync);

/// The copies of one back end.
pub struct Staging {
    threads: usize,
    /// Copies to pinned memory that are under way.
    callers: AtomicUsize,
}

impl Staging {
    pub fn new(threads: usize) -> Self {
        Self { threads, callers: AtomicUsize::new(0) }
    }

    /// Has `pass_on` called with stretches that cover the copy in order.
    pub fn to_pinned(&self, target: &mut [u8], source: &[u8], pass_on: PassOn) -> Result<()> {
        let is_alone = self.callers.fetch_add(1, Ordering::Relaxed) == 0;
        let outcome = if is_alone {
            // The GPU reads memory about twice as fast as it collects lines from the caches of several cores.
            let method = if self.threads > 1 || source.len() > CACHED_BYTES { stream } else { <[u8]>::copy_from_slice };
            copy(method, target, source, self.threads, pass_on)
        } else {
            // The other callers keep the bus busy, and would only meet at the driver's lock with each stretch.
            stream(target, source);
            pass_on(0..source.len())
        };
        self.callers.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    pub fn to_caller(&self, target: &mut [u8], source: &[u8]) -> Result<()> {
        copy(<[u8]>::copy_from_slice, target, source, self.threads, &|_| Ok(()))
    }
}

/// Copies with stores that neither fetch nor keep the target's cache lines.
#[cfg(target_arch = "x86_64")]
fn stream(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::*;

    /// # Safety
    /// The CPU has AVX-512, the target is aligned to cache lines, and the caller fences afterwards.
    #[target_feature(enable = "avx512f")]
    fn by_lines(target: &mut [[u8; 64]], source: &[[u8; 64]]) {
        for (to, from) in target.iter_mut().zip(source) {
            // SAFETY: both are a whole line, the target an aligned one, and the caller fences.
            unsafe { _mm512_stream_si512(to.as_mut_ptr().cast(), _mm512_loadu_si512(from.as_ptr().cast())) };
        }
    }

    let start = target.as_ptr().align_offset(64).min(target.len());
    let len = target.len();
    let end = len - (len - start) % 64;
    target[..start].copy_from_slice(&source[..start]);
    target[end..].copy_from_slice(&source[end..]);
    let target = &mut target[start..end];
    let source = &source[start..end];
    // SAFETY: every x86-64 has SSE2, the target is aligned, and the fence comes before any other access to it.
    unsafe {
        if is_x86_feature_detected!("avx512f") {
            by_lines(target.as_chunks_mut().0, source.as_chunks().0);
        } else {
            for (to, from) in target.as_chunks_mut::<16>().0.iter_mut().zip(source.as_chunks::<16>().0) {
                _mm_stream_si128(to.as_mut_ptr().cast(), _mm_loadu_si128(from.as_ptr().cast()));
            }
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn stream(target: &mut [u8], source: &[u8]) {
    target.copy_from_slice(source);
}

fn copy(method: fn(&mut [u8], &[u8]), target: &mut [u8], source: &[u8], threads: usize, pass_on: PassOn) -> Result<()> {
    let len = source.len();
    if len <= STRETCH_BYTES {
        target.copy_from_slice(source);
        return pass_on(0..len);
    }
    let done: Vec<AtomicBool> = (0..len.div_ceil(PIECE_BYTES)).map(|_| AtomicBool::new(false)).collect();
    // Pieces are drawn in order, so that the finished ones form a stretch. No two threads meet at a lock.
    let targets: Vec<_> = target.chunks_mut(PIECE_BYTES).map(Mutex::new).collect();
    let next = AtomicUsize::new(0);
    // The pieces that were passed on, and how that went.
    let progress = Mutex::new((0, Ok(())));
    let advance = || {
        let (passed, outcome) = &mut *lock(&progress);
        let ready = *passed + done[*passed..].iter().take_while(|done| done.load(Ordering::Acquire)).count();
        let start = len.min(*passed * PIECE_BYTES);
        let end = len.min(ready * PIECE_BYTES);
        // Stretches grow, since by then the bus has a backlog and fewer, longer copies serve it better.
        if outcome.is_ok() && end > start && (end == len || end - start >= STRETCH_BYTES.max(start / 4)) {
            *passed = ready;
            *outcome = pass_on(start..end);
        }
    };
    let threads = threads.min(len / BYTES_A_THREAD).clamp(1, MOST_THREADS);
    Team::new(threads)?.share(threads, &|seat, tasks| {
        loop {
            let piece = next.fetch_add(1, Ordering::Relaxed);
            if piece >= done.len() {
                break;
            }
            let mut target = lock(&targets[piece]);
            let source = &source[piece * PIECE_BYTES..][..target.len()];
            method(&mut target, source);
            done[piece].store(true, Ordering::Release);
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
        for (len, threads) in [(1, 1), (STRETCH_BYTES + 1, 1), (9 * PIECE_BYTES, 4), (CACHED_BYTES + 7, 4)] {
            let mut source = vec![0; len];
            let mut target = vec![0; len];
            let end = Mutex::new(0);
            rng.fill(&mut source);
            let pass_on = |stretch: Range<usize>| {
                assert_eq!(std::mem::replace(&mut *end.lock().unwrap(), stretch.end), stretch.start);
                Ok(())
            };
            Staging::new(threads).to_pinned(&mut target, &source, &pass_on).unwrap();
            assert!(target == source && *end.lock().unwrap() == len);
        }
    }

    #[test]
    fn a_failed_upload_is_reported() {
        let source = vec![1; 4 * STRETCH_BYTES];
        assert!(Staging::new(1).to_pinned(&mut source.clone(), &source, &|_| Err(error!(Device, "lost"))).is_err());
    }

    #[test]
    fn a_copy_beside_another_is_one_stretch() {
        let staging = Staging::new(2);
        let source: Vec<u8> = (0..4 * STRETCH_BYTES + 3).map(|at| (at % 251) as u8).collect();
        let meanwhile = |_| {
            let mut target = vec![0; source.len()];
            let stretches = Mutex::new(Vec::new());
            staging.to_pinned(&mut target, &source, &|stretch| {
                stretches.lock().unwrap().push((stretch.start, stretch.end));
                Ok(())
            })?;
            assert!(target == source && *stretches.lock().unwrap() == [(0, source.len())]);
            Ok(())
        };
        staging.to_pinned(&mut [0], &[1], &meanwhile).unwrap();
    }
}

//! Copies between the caller's memory and pinned memory. One core moves a fraction of what the bus can, so a large
//! copy is shared among the CPU's helper threads, and each finished stretch is passed on while the rest is copied.

use std::ops::Range;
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

/// From this size on the copy goes past the caches: the GPU reads memory faster than it snoops many cores.
const STREAMED_BYTES: usize = 2 << 20;

type PassOn<'a> = &'a (dyn Fn(Range<usize>) -> Result<()> + Sync);

/// Has `pass_on` called with stretches that cover the copy in order.
pub fn to_pinned(target: &mut [u8], source: &[u8], threads: usize, pass_on: PassOn) -> Result<()> {
    let method = if source.len() >= STREAMED_BYTES { stream } else { <[u8]>::copy_from_slice };
    copy(method, target, source, threads, pass_on)
}

pub fn from_pinned(target: &mut [u8], source: &[u8], threads: usize) -> Result<()> {
    copy(<[u8]>::copy_from_slice, target, source, threads, &|_| Ok(()))
}

/// Copies with stores that neither fetch nor keep the target's cache lines.
#[cfg(target_arch = "x86_64")]
fn stream(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
    let (before, vectors, after) = bytemuck::pod_align_to_mut::<u8, __m128i>(target);
    before.copy_from_slice(&source[..before.len()]);
    after.copy_from_slice(&source[source.len() - after.len()..]);
    for (vector, bytes) in vectors.iter_mut().zip(source[before.len()..].as_chunks::<16>().0) {
        // SAFETY: every x86-64 has SSE2, the target is aligned, and the fence comes before any other access.
        unsafe { _mm_stream_si128(vector, bytemuck::cast(*bytes)) };
    }
    // SAFETY: as above.
    unsafe { _mm_sfence() };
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
    let pieces = Mutex::new(target.chunks_mut(PIECE_BYTES).zip(source.chunks(PIECE_BYTES)).zip(&done));
    // The pieces that were passed on, and how that went.
    let progress = Mutex::new((0, Ok(())));
    let advance = || {
        let (passed, outcome) = &mut *progress.lock().unwrap_or_else(PoisonError::into_inner);
        let ready = *passed + done[*passed..].iter().take_while(|done| done.load(Ordering::Acquire)).count();
        let (start, end) = (len.min(*passed * PIECE_BYTES), len.min(ready * PIECE_BYTES));
        // Stretches grow, since by then the bus has a backlog and fewer, longer copies serve it better.
        if outcome.is_ok() && end > start && (end == len || end - start >= STRETCH_BYTES.max(start / 4)) {
            (*passed, *outcome) = (ready, pass_on(start..end));
        }
    };
    let threads = threads.min(len / BYTES_A_THREAD).clamp(1, MOST_THREADS);
    Team::new(threads)?.share(threads, &|seat, tasks| {
        let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
        for ((target, source), done) in std::iter::from_fn(next) {
            method(target, source);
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
            let pass_on = |stretch: Range<usize>| {
                assert_eq!(std::mem::replace(&mut *end.lock().unwrap(), stretch.end), stretch.start);
                Ok(())
            };
            to_pinned(&mut target, &source, threads, &pass_on).unwrap();
            assert!(target == source && *end.lock().unwrap() == len);
        }
    }

    #[test]
    fn a_failed_upload_is_reported() {
        let source = vec![1; 4 * STRETCH_BYTES];
        assert!(to_pinned(&mut source.clone(), &source, 1, &|_| Err(error!(Device, "lost"))).is_err());
    }
}

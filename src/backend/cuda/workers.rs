//! Short-lived threads for the work of creation: compiling kernels and packing weights.

use std::panic::resume_unwind;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::Result;
use crate::backend::cpu::available_threads;
use crate::backend::thread::with_signals_blocked;

/// The compiler recurses deeply, and callers may have little stack.
const STACK_BYTES: usize = 32 << 20;
/// Each compilation takes about 100 MB.
const MOST_THREADS: usize = 16;

/// `work` of each item, in order, or the first failure.
pub fn map<T: Sync, R: Send + Sync>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let results: Vec<OnceLock<Result<R>>> = items.iter().map(|_| OnceLock::new()).collect();
    share(items.len(), &|index| _ = results[index].set(work(&items[index])))?;
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

fn share(count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
    if count == 0 {
        return Ok(());
    }
    let next = AtomicUsize::new(0);
    let serve = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            if index >= count {
                return;
            }
            task(index);
        }
    };
    thread::scope(|scope| {
        let mut workers = Vec::new();
        with_signals_blocked(|| {
            for _ in 0..available_threads().min(MOST_THREADS).min(count) {
                let builder = thread::Builder::new().name("mxpred-build".into()).stack_size(STACK_BYTES);
                workers.extend(builder.spawn_scoped(scope, serve));
            }
        });
        ensure!(!workers.is_empty(), OutOfMemory, "cannot start a thread to build the network");
        for worker in workers {
            worker.join().unwrap_or_else(|panic| resume_unwind(panic));
        }
        Ok(())
    })
}

//! Once a few runs have been made, a run allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use mxpred::Result;

use crate::affine;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn steady_runs_allocate_nothing() -> Result<()> {
    let first = affine("product").build()?;
    let second = first.try_clone()?;
    let allocations_in_some_runs = || {
        let before = ALLOCATIONS.load(Relaxed);
        for _ in 0..200 {
            first.set_input("data", &[1f32, 2.0])?;
            first.forward()?;
            first.forward()?;
            second.set_input_from_output("data", &first, 0)?;
            second.forward()?.read_output(0, &mut [0f32; 2])?;
        }
        Ok(ALLOCATIONS.load(Relaxed) - before)
    };
    // The count covers every thread, so it is clean only once the pools are full and the other tests are done.
    let mut last = 0;
    for _ in 0..2000 {
        last = allocations_in_some_runs()?;
        if last == 0 {
            return Ok(());
        }
    }
    panic!("200 rounds still make {last} allocations");
}

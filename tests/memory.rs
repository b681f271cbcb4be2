//! What runs, clones and new shapes allocate. The counts cover the whole process, so this program has a single test.

#![cfg(feature = "onnx")]

#[allow(dead_code)]
#[path = "onnx/writer.rs"]
mod writer;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use mxpred::DType::{F32, I64};
use mxpred::Result;
use mxpred::runtime::{Builder, Model, TensorRef};
use writer::Onnx;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        BYTES.fetch_add(layout.size(), Relaxed);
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

fn counted(counter: &AtomicUsize, work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let before = counter.load(Relaxed);
    work()?;
    Ok(counter.load(Relaxed) - before)
}

fn begin(model: &Onnx) -> Result<Builder> {
    Ok(Model::from_bytes(None, &model.bytes())?.predictor().threads(1))
}

/// How many buffers the pools need depends on how threads meet, so a rare meeting may still add one.
fn assert_steady(what: &str, mut round: impl FnMut(usize) -> Result<()>) -> Result<()> {
    (0..200).try_for_each(&mut round)?;
    let allocations = counted(&ALLOCATIONS, || (0..1000).try_for_each(round))?;
    assert!(allocations < 25, "1000 rounds of {what} make {allocations} allocations");
    Ok(())
}

fn runs_on_shapes_seen_before_allocate_nothing() -> Result<()> {
    let model = Onnx::new(17).weight("w", "f32(2,2)").input("x", F32, "n,2").graph("y=MatMul x w");
    let first = begin(&model)?.input("x", &[1, 2]).build()?;
    let second = first.try_clone()?;
    assert_steady("chained runs", |_| {
        first.set_input("x", &[1f32, 2.0])?;
        first.forward()?;
        first.forward()?;
        second.set_input_from_output("x", &first, 0)?;
        second.forward()?.read_output(0, &mut [0f32; 2])
    })?;
    assert_steady("requests", |round| {
        let rows = round % 7;
        first.submit(&[TensorRef::new("x", &[rows, 2], &[1f32; 14][..2 * rows])], None)?.output_bytes(0).map(drop)
    })?;
    let model = Onnx::new(17).body("body", "i,on,sum", "next=Add sum 1.0", "on,next,next").input("trips", I64, "1");
    let looping = begin(&model.graph("last,all=Loop trips _ 0.0 body=$body; y=NonZero all"))?.build()?;
    assert_steady("loops", |round| looping.submit(&[TensorRef::new("trips", &[1], &[round as i64 % 5])], None)?.wait())
}

fn weights_are_folded_and_packed_once() -> Result<()> {
    // Under the size at which memory comes from the system in place of the allocator.
    const WEIGHT_BYTES: usize = 4 * 512 * 512;
    let model = Onnx::new(17).weight("w", "f32(512,512)").input("x", F32, "n,512");
    let built = begin(&model.graph("half=Mul w 0.5; y=MatMul x half"))?.input("x", &[20, 512]).build()?;
    let x = vec![1f32; 30 * 512];
    let run = |rows: usize| built.submit(&[TensorRef::new("x", &[rows, 512], &x[..rows * 512])], None)?.wait();
    // A model that meets a second shape starts to keep what it folds.
    run(21)?;
    let clone = counted(&BYTES, || built.try_clone()?.forward()?.wait())?;
    let reshaped = counted(&BYTES, || built.reshape(&[("x", &[22, 512])])?.forward()?.wait())?;
    let new_shape = counted(&BYTES, || run(23))?;
    for (what, bytes) in [("a clone", clone), ("a reshaped handle", reshaped), ("a new shape", new_shape)] {
        assert!(bytes < WEIGHT_BYTES / 2, "{what} takes {bytes} bytes");
    }
    Ok(())
}

#[test]
fn memory_is_used_again() -> Result<()> {
    runs_on_shapes_seen_before_allocate_nothing()?;
    weights_are_folded_and_packed_once()
}

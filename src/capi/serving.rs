//! What a server asks of a handle besides its requests.

use std::ffi::c_int;

use super::arguments::null;
use super::guard::guard;
use super::predictor::{PredictorHandle, find};

/// Counts of one handle's runs since its creation. They only rise, so two readings give a rate. Later versions only add
/// fields at the end.
#[repr(C)]
pub struct MXPredStatistics {
    /// Runs that were queued. Those that none of the next three counts are unfinished.
    pub submitted: u64,
    pub succeeded: u64,
    /// For any reason but the next.
    pub failed: u64,
    pub cancelled: u64,
    /// Computations that succeeded, each for one run or for several merged ones.
    pub batches: u64,
    /// Element i counts the batches of 2^i to 2^(i + 1) - 1 runs; the last also all larger ones.
    pub batch_sizes: [u64; 12],
    /// Summed over the runs that succeeded.
    pub queued_us: f64,
    /// Summed over the batches, so that merged runs count once.
    pub compute_us: f64,
}

/// Fills the first `size` bytes of `out`: pass `sizeof *out`. Fields that the library lacks become 0. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredGetStatistics(
    handle: PredictorHandle,
    out: *mut MXPredStatistics,
    size: usize,
) -> c_int {
    guard(|| {
        let counts = find(handle)?.statistics();
        if out.is_null() {
            return Err(null("out"));
        }
        ensure!((1..=4096).contains(&size), InvalidArgument, "size is {size}: pass sizeof(MXPredStatistics)");
        let statistics = MXPredStatistics {
            submitted: counts.submitted,
            succeeded: counts.succeeded,
            failed: counts.failed,
            cancelled: counts.cancelled,
            batches: counts.batches,
            batch_sizes: counts.batch_sizes,
            queued_us: counts.queued.as_secs_f64() * 1e6,
            compute_us: counts.compute.as_secs_f64() * 1e6,
        };
        let out = out.cast::<u8>();
        // SAFETY: the caller vouches for `size` bytes, and the struct has no padding.
        unsafe {
            out.write_bytes(0, size);
            out.copy_from_nonoverlapping((&raw const statistics).cast(), size.min(size_of_val(&statistics)));
        }
        Ok(())
    })
}

/// Has the requests that are queued now stop waiting for company, as when no other is to come soon. Never waits.
#[unsafe(no_mangle)]
pub extern "C" fn MXPredFlush(handle: PredictorHandle) -> c_int {
    guard(|| find(handle)?.flush())
}

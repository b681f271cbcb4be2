//! What a predictor has done so far.

use std::time::Duration;

use super::RunTime;
use crate::{ErrorCode, Result};

/// Counts of one predictor's runs since its creation. They only rise, so two readings give a rate.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Runs that were queued. Those that none of the next three counts are unfinished.
    pub submitted: u64,
    /// Runs that gave their outputs.
    pub succeeded: u64,
    /// Runs that failed for any reason but the next.
    pub failed: u64,
    /// Runs that were cancelled, or that read from one that was.
    pub cancelled: u64,
    /// Computations that succeeded, each for one run or for several merged ones.
    pub batches: u64,
    /// Element `i` counts the batches of `2^i` to `2^(i + 1) - 1` runs; the last also all larger ones.
    pub batch_sizes: [u64; 12],
    /// Summed over the runs that succeeded.
    pub queued: Duration,
    /// Summed over the batches, so that merged runs count once.
    pub compute: Duration,
}

impl Statistics {
    pub(super) fn count_run(&mut self, outcome: &Result<RunTime>) {
        match outcome {
            Ok(time) => {
                self.succeeded += 1;
                self.queued += time.queued;
            }
            Err(error) if error.code() == ErrorCode::Cancelled => self.cancelled += 1,
            Err(_) => self.failed += 1,
        }
    }

    pub(super) fn count_batch(&mut self, runs: usize, compute: Duration) {
        self.batches += 1;
        self.batch_sizes[(runs.ilog2() as usize).min(self.batch_sizes.len() - 1)] += 1;
        self.compute += compute;
    }
}

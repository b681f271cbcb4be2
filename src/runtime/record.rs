//! The results of a run, which outlive its place in the queue for as long as anything refers to them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::program::{Network, Setup};
use super::queue::Queue;
use crate::Result;
use crate::backend::Buffer;

/// Where a run's time went. Neither figure depends on when it is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunTime {
    /// From submission to the start of the work.
    pub queued: Duration,
    /// The work itself; on a GPU, as the device measured it.
    pub compute: Duration,
}

pub(super) struct Record {
    /// Counts a handle's runs from 1.
    pub number: u64,
    /// Where its outputs are: in `own`, or in device memory of the caller's.
    pub outputs: Vec<Arc<dyn Buffer>>,
    own: Vec<Arc<dyn Buffer>>,
    /// Whether it has been ordered with the caller's stream.
    launched: AtomicBool,
    /// Which outputs can be read before the run has finished.
    early: Vec<AtomicBool>,
    /// Set when the run finishes, with its queue locked. A cancelled run finishes before its executor stops.
    pub outcome: OnceLock<Result<RunTime>>,
}

impl Record {
    pub fn allocate(network: &Network) -> Result<Arc<Self>> {
        let own = network.outputs.iter().map(|port| network.allocate(port.byte_len())).collect::<Result<Vec<_>>>()?;
        Ok(Arc::new(Self {
            number: 0,
            outputs: own.clone(),
            own,
            launched: AtomicBool::new(false),
            early: network.outputs.iter().map(|_| AtomicBool::new(false)).collect(),
            outcome: OnceLock::new(),
        }))
    }

    pub fn reset(&mut self, number: u64, setup: &Setup) {
        self.number = number;
        for (index, (output, own)) in self.outputs.iter_mut().zip(&self.own).enumerate() {
            *output = setup.bound_outputs.get(&index).unwrap_or(own).clone();
        }
        *self.launched.get_mut() = false;
        for early in &mut self.early {
            *early.get_mut() = false;
        }
        self.outcome.take();
    }

    pub fn deliver_early(&self, output: usize) {
        self.early[output].store(true, Ordering::Release);
    }

    pub fn mark_launched(&self) {
        self.launched.store(true, Ordering::Release);
    }

    pub fn is_launched(&self) -> bool {
        self.launched.load(Ordering::Acquire)
    }

    pub fn is_finished(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub fn has_reached(&self, goal: Goal) -> bool {
        self.is_finished() || matches!(goal, Goal::Output(index) if self.early[index].load(Ordering::Acquire))
    }

    /// The failure, if the run has finished with one.
    pub fn status(&self) -> Result<()> {
        match self.outcome.get() {
            Some(Err(error)) => Err(error.clone()),
            _ => Ok(()),
        }
    }
}

/// A point in a run that can be waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Goal {
    Output(usize),
    End,
}

/// The value of an input.
#[derive(Clone)]
pub(super) enum Source {
    Buffer(Arc<dyn Buffer>),
    /// An output of a run, which may not have finished yet, and the queue of that run.
    Output(Arc<Record>, usize, Weak<Queue>),
}

impl Source {
    pub fn is_settled(&self) -> bool {
        match self {
            Self::Buffer(_) => true,
            Self::Output(record, ..) => record.is_finished(),
        }
    }
}

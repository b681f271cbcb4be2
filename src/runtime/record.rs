//! The results of a run, which outlive its place in the queue for as long as anything refers to them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::network::{Network, Shape};
use crate::backend::Buffer;
use crate::graph::Bytes;
use crate::{DType, Result};

/// Where a run's time went. Neither figure depends on when it is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunTime {
    /// From submission to the start of the work.
    pub queued: Duration,
    /// The work itself, with the planning of new shapes; on a GPU, as the device measured it.
    pub compute: Duration,
}

/// One output of a run.
pub(super) struct Output {
    pub dtype: DType,
    pub shape: Shape,
    /// The record's own memory, which its later runs use again.
    pub own: Option<Arc<dyn Buffer>>,
    /// What takes its place: device memory of the caller's, or a cache that grows in place.
    pub bound: Option<Arc<dyn Buffer>>,
    /// Made for a caller who borrows an output that is not in host memory.
    pub fetched: OnceLock<Result<Bytes>>,
}

impl Output {
    pub fn blank() -> Self {
        Self { dtype: DType::F32, shape: Shape::new(), own: None, bound: None, fetched: OnceLock::new() }
    }

    pub fn buffer(&self) -> &Arc<dyn Buffer> {
        self.bound.as_ref().or(self.own.as_ref()).expect("the engine gave it memory")
    }

    /// Its elements, once they are ready.
    pub fn bytes(&self) -> Result<&[u8]> {
        if let Some(bytes) = self.buffer().host() {
            return Ok(bytes);
        }
        let fetched = self.fetched.get_or_init(|| {
            let mut bytes = Bytes::for_filling(self.shape.iter().product::<usize>() * self.dtype.size())?;
            self.buffer().read(&mut bytes)?;
            Ok(bytes)
        });
        fetched.as_deref().map_err(Clone::clone)
    }
}

#[derive(Default)]
pub(super) struct Record {
    /// Counts a handle's runs from 1.
    pub number: u64,
    /// Whether it brought its own inputs. Such a run is nobody's current run, and outlives its predictor.
    pub is_request: bool,
    /// The shapes of its inputs; fewer than there are inputs if one was still to come from another run.
    pub input_shapes: Vec<Shape>,
    /// Set before its last stage starts.
    pub outputs: OnceLock<Vec<Output>>,
    /// Whether it has been ordered with the caller's stream.
    launched: AtomicBool,
    /// Whether it was given a callback.
    pub has_callback: AtomicBool,
    /// Which outputs can be read before the run has finished.
    early: Vec<AtomicBool>,
    /// Set when the run finishes, with its queue locked. A cancelled run finishes before its executor stops.
    pub outcome: OnceLock<Result<RunTime>>,
}

impl Record {
    /// Makes it that of a new run, and gives the memory of its outputs for that run to fill.
    pub fn reset(&mut self, number: u64, output_count: usize) -> Vec<Output> {
        self.number = number;
        self.input_shapes.clear();
        *self.launched.get_mut() = false;
        self.early.clear();
        self.early.resize_with(output_count, AtomicBool::default);
        self.outcome.take();
        self.outputs.take().unwrap_or_default()
    }

    /// The inputs' shapes, if they were known when it was submitted.
    pub fn known_input_shapes(&self, network: &Network) -> Option<&[Shape]> {
        (self.input_shapes.len() == network.inputs.len()).then_some(&self.input_shapes)
    }

    /// An output's shape, if that takes neither planning nor waiting.
    pub fn known_shape<'a>(&'a self, network: &'a Network, index: usize) -> Option<&'a [usize]> {
        if let Some(outputs) = self.outputs.get() {
            return Some(&outputs[index].shape);
        }
        let spec = &network.signature.outputs[index];
        (spec.has_shape && network.was_created_for(self.known_input_shapes(network)?)).then_some(&spec.port.shape)
    }

    pub fn output_count(&self) -> usize {
        self.early.len()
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

//! Computes several requests as one run: joins their inputs along the first axis, and deals the outputs out again.

use std::collections::HashMap;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use xxhash_rust::xxh3::Xxh3Default;

use super::engine::{Engine, Task};
use super::network::{Network, Shape};
use super::planner::Planner;
use super::process;
use super::queue::OwnInput;
use super::record::{Output, Record};
use super::source::{Content, Source};
use crate::backend::{self, Buffer};
use crate::lock::lock;
use crate::optimize::is_stack_of;
use crate::{Error, Result};

/// Verdicts that a program keeps before it forgets them all.
const MOST_VERDICTS: usize = 4096;

/// How a request can be part of a batch.
#[derive(Clone)]
pub(super) struct Stackable {
    /// For each input, whether the request brought it. Those are joined, and the others shared.
    is_stacked: SmallVec<[bool; 16]>,
    /// The size of the first axis of each that it brought.
    pub samples: usize,
    /// A hash of the shapes without those sizes.
    pub kind: u128,
}

impl Stackable {
    /// No input is chained. `None` if the shapes rule it out. Whether the model allows it is for [`Verdicts`] to say.
    pub fn of(network: &Network, inputs: &[Source], own: &[OwnInput]) -> Option<Self> {
        let samples = *own.first()?.shape.first()?;
        let mut is_stacked = SmallVec::from_elem(false, inputs.len());
        for input in own {
            let fixed_sizes = &network.signature.inputs[input.index].fixed_sizes;
            let is_open = fixed_sizes.as_ref().is_none_or(|sizes| sizes.first() == Some(&None));
            is_stacked[input.index] = (is_open && input.shape.first() == Some(&samples)).then_some(true)?;
        }
        let mut kind = Xxh3Default::new();
        for (source, &is_stacked) in inputs.iter().zip(&is_stacked) {
            (is_stacked, &source.shape[usize::from(is_stacked)..]).hash(&mut kind);
        }
        let may_merge = samples > 0 && !network.signature.draws_random_numbers;
        may_merge.then(|| Self { is_stacked, samples, kind: kind.digest128() })
    }

    /// Whether two requests of its kind have the same standing values.
    pub fn shares_inputs(&self, a: &[Source], b: &[Source]) -> bool {
        let is_same = |a: &Source, b: &Source| buffer_of(a).zip(buffer_of(b)).is_some_and(|(a, b)| Arc::ptr_eq(a, b));
        a.iter().zip(b).zip(&self.is_stacked).all(|((a, b), &is_stacked)| is_stacked || is_same(a, b))
    }

    fn shapes(&self, inputs: &[Source], samples: usize) -> Vec<Shape> {
        let mut shapes: Vec<Shape> = inputs.iter().map(|source| source.shape.clone()).collect();
        for (shape, _) in shapes.iter_mut().zip(&self.is_stacked).filter(|(_, is_stacked)| **is_stacked) {
            shape[0] = samples;
        }
        shapes
    }
}

fn buffer_of(source: &Source) -> Option<&Arc<dyn Buffer>> {
    match &source.content {
        Content::Initial(buffer) | Content::Buffer(buffer) => Some(buffer),
        _ => None,
    }
}

/// By kind of request and number of samples, whether a program gives each sample the answer that it would get alone.
#[derive(Default)]
pub(super) struct Verdicts(Mutex<HashMap<(u128, usize), bool>>);

impl Verdicts {
    fn allow(&self, planner: &Planner, request: &Member, samples: usize) -> bool {
        if samples == 1 {
            return true;
        }
        let _no_fork = process::delay_forks();
        let key = (request.stackable.kind, samples);
        if let Some(&verdict) = lock(&self.0).get(&key) {
            return verdict;
        }
        let lower = |samples| {
            let stage = planner.lower(&request.stackable.shapes(&request.inputs, samples)).ok()?;
            stage.sequel.is_none().then_some(stage.graph)
        };
        let verdict = lower(samples).and_then(|batch| Some((batch, lower(1)?))).is_some_and(|(batch, single)| {
            is_stack_of(&batch, &single, samples, &request.stackable.is_stacked, backend::evaluate_constant)
        });
        let mut verdicts = lock(&self.0);
        if verdicts.len() == MOST_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(key, verdict);
        verdict
    }
}

/// One of the requests in a batch.
pub(super) struct Member {
    pub record: Arc<Record>,
    pub stackable: Stackable,
    pub inputs: Vec<Source>,
    /// Memory from an earlier run, and after a success its part of the batch's outputs.
    pub outputs: Vec<Output>,
}

/// How a batch went. Unless it succeeded, its requests have yet to be computed.
pub(super) enum BatchOutcome {
    Succeeded(Duration),
    /// The model's samples may affect each other.
    NotProven,
    Failed,
}

/// The memory for batches, beside an engine's.
#[derive(Default)]
pub(super) struct Merger {
    joined: Vec<Option<Arc<dyn Buffer>>>,
}

impl Merger {
    /// `task` has the record of the whole batch, and no inputs. Never panics.
    pub fn run(
        &mut self,
        engine: &mut Engine,
        task: &Task,
        outputs: Vec<Output>,
        members: &mut [Member],
    ) -> BatchOutcome {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.try_run(engine, task, outputs, members)));
        outcome.unwrap_or_else(|panic| Err(Error::from_panic(panic))).unwrap_or(BatchOutcome::Failed)
    }

    fn try_run(
        &mut self,
        engine: &mut Engine,
        task: &Task,
        outputs: Vec<Output>,
        members: &mut [Member],
    ) -> Result<BatchOutcome> {
        let start = Instant::now();
        let program = &task.setup.program;
        let planner = program.planner(task.network)?;
        let sizes = || members.iter().map(|member| member.stackable.samples);
        let total = sizes().sum();
        // A request of several samples is itself a batch, which must also be what its samples are alone.
        if !sizes().chain([total]).all(|samples| program.verdicts.allow(planner, &members[0], samples)) {
            return Ok(BatchOutcome::NotProven);
        }
        let inputs = self.join(task.network, members, total)?;
        let joining = start.elapsed();
        let compute = engine.run(&Task { inputs: &inputs, ..*task }, outputs)?;
        let start = Instant::now();
        deal_out(task.network, task.record.outputs.get().expect("the run has succeeded"), members, total)?;
        Ok(BatchOutcome::Succeeded(joining + compute + start.elapsed()))
    }

    fn join(&mut self, network: &Network, members: &[Member], total: usize) -> Result<Vec<Source>> {
        let first = &members[0];
        let mut inputs = first.inputs.clone();
        self.joined.resize(inputs.len(), None);
        for (index, input) in inputs.iter_mut().enumerate().filter(|&(index, _)| first.stackable.is_stacked[index]) {
            let sample_bytes = input.shape[1..].iter().product::<usize>() * network.inputs[index].dtype.size();
            let joined = network.origin.fit(&mut self.joined[index], total.saturating_mul(sample_bytes))?;
            let parts = members.iter().map(|member| {
                (
                    &**buffer_of(&member.inputs[index]).expect("a request owns it"),
                    member.stackable.samples * sample_bytes,
                )
            });
            joined.join(&parts.collect::<SmallVec<[_; 64]>>())?;
            input.shape[0] = total;
            input.content = Content::Buffer(self.joined[index].clone().expect("it has just been fitted"));
        }
        Ok(inputs)
    }
}

fn deal_out(network: &Network, outputs: &[Output], members: &mut [Member], total: usize) -> Result<()> {
    let mut samples_before = 0;
    for member in members {
        let samples = member.stackable.samples;
        member.outputs.resize_with(outputs.len(), Output::blank);
        for (part, whole) in member.outputs.iter_mut().zip(outputs) {
            let bytes = whole.bytes()?;
            let sample_bytes = bytes.len() / total;
            let bytes = &bytes[samples_before * sample_bytes..][..samples * sample_bytes];
            *part = Output { dtype: whole.dtype, shape: whole.shape.clone(), own: part.own.take(), ..Output::blank() };
            part.shape[0] = whole.shape[0] / total * samples;
            network.origin.fit(&mut part.own, bytes.len())?.write(bytes)?;
        }
        samples_before += samples;
    }
    Ok(())
}

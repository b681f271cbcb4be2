//! Which runs a thread computes next, alone or as a batch, and what becomes of them afterwards.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::state::{Job, Role, State};
use crate::runtime::RunTime;
use crate::runtime::engine::Engine;
use crate::runtime::merging::{BatchOutcome, Member, Merger};
use crate::runtime::program::Setup;
use crate::runtime::record::{Output, Record};
use crate::runtime::source::Source;
use crate::{Error, Result};

/// The search for company looks at this many runs for each sample of a batch, however deep the queue is.
const SEARCHED_PER_SAMPLE: usize = 16;
/// Runs can pass so many kinds of request that wait for company.
const MOST_WAITING_KINDS: usize = 8;
/// Kinds of request that a queue remembers as not proven, before it forgets them all.
const MOST_LONE_KINDS: usize = 4096;

/// The memory for one computation at a time. A queue has one for each run that it has computed side by side.
#[derive(Default)]
pub(super) struct Lane {
    pub engine: Engine,
    pub merger: Merger,
    /// Those of its last batch.
    outputs: Vec<Output>,
}

/// For how long there is nothing to compute.
pub(super) enum Idle {
    UntilRung,
    /// Then a request has waited long enough for company.
    Until(Instant),
}

/// What a thread takes out of the state to compute a run or a batch.
pub(super) struct Claim {
    pub lane: Box<Lane>,
    /// A batch has one of its own, which finishes only if all its members are cancelled.
    pub record: Arc<Record>,
    pub inputs: Vec<Source>,
    pub outputs: Vec<Output>,
    pub setup: Arc<Setup>,
    pub stream: Option<usize>,
    /// Empty for a run that is computed alone.
    pub members: Vec<Member>,
    started: Instant,
}

impl State {
    /// The positions of the runs that could start now, oldest first.
    fn startable(&self) -> impl Iterator<Item = usize> {
        let searched = match (self.busy_lanes < self.serving.parallel_runs, self.serving.reorders()) {
            (false, _) => 0,
            (true, false) => 1,
            (true, true) => usize::MAX,
        };
        let mut order_is_held = self.ordered_run.is_some();
        let mut may_start = move |job: &Job| {
            !job.is_ordered || !mem::replace(&mut order_is_held, true) && job.inputs.iter().all(Source::is_settled)
        };
        let waiting = self.unfinished.iter().enumerate().filter(|(_, job)| !job.is_claimed).take(searched);
        let wanted = waiting.take_while(|(_, job)| !self.closed || job.record.number <= self.taken_through);
        wanted.filter_map(move |(position, job)| may_start(job).then_some(position))
    }

    /// Makes sure that a run which can start does.
    pub fn hurry(&mut self) {
        if self.startable().next().is_some() {
            self.ring(Role::Driver);
        }
    }

    /// Tells `found` the position of each later run that joins this one. Returns whether there is room for more.
    fn find_company(&self, first: usize, mut found: impl FnMut(usize)) -> bool {
        let leader = &self.unfinished[first];
        let Some(stackable) = leader.stackable.as_ref().filter(|it| !self.lone_kinds.contains(&it.kind)) else {
            return false;
        };
        let mut samples = stackable.samples;
        let mut most = leader.most_samples;
        let later = self.unfinished.iter().enumerate().skip(first + 1).filter(|(_, job)| !job.is_claimed);
        for (position, job) in later.take(SEARCHED_PER_SAMPLE * most) {
            let Some(other) = job.stackable.as_ref().filter(|other| other.kind == stackable.kind) else { continue };
            if !Arc::ptr_eq(&job.setup, &leader.setup) || !stackable.shares_inputs(&leader.inputs, &job.inputs) {
                continue;
            }
            samples += other.samples;
            most = most.min(job.most_samples);
            if samples > most {
                return false;
            }
            found(position);
        }
        // What is left of a batch that failed has waited already.
        samples < most && most == self.serving.max_batch
    }

    /// Until when this run waits for company, if it does.
    fn awaits_company(&self, position: usize) -> Option<Instant> {
        if self.serving.max_delay.is_zero() || self.closed || self.places_taken() >= self.serving.queue_depth {
            return None;
        }
        let job = &self.unfinished[position];
        let end = job.submitted + self.serving.max_delay;
        let may_wait = job.record.number > self.flushed_through && Instant::now() < end;
        (may_wait && self.find_company(position, drop)).then_some(end)
    }

    /// The position of the oldest run that can start and waits for no company.
    fn choose(&self) -> Result<usize, Idle> {
        let mut idle = Idle::UntilRung;
        let mut waiting_kinds = SmallVec::<[u128; MOST_WAITING_KINDS]>::new();
        for position in self.startable() {
            let kind = self.unfinished[position].stackable.as_ref().map(|stackable| stackable.kind);
            if kind.is_some_and(|kind| waiting_kinds.contains(&kind)) {
                continue;
            }
            let Some(end) = self.awaits_company(position) else { return Ok(position) };
            if waiting_kinds.is_empty() {
                idle = Idle::Until(end);
            }
            waiting_kinds.extend(kind);
            if waiting_kinds.len() == MOST_WAITING_KINDS {
                break;
            }
        }
        Err(idle)
    }

    pub fn claim(&mut self) -> Result<Claim, Idle> {
        let first = self.choose()?;
        let mut positions = Vec::new();
        self.find_company(first, |position| positions.push(position));
        let lane = self.idle_lanes.pop().unwrap_or_default();
        self.busy_lanes += 1;
        let claim = if positions.is_empty() {
            self.claim_alone(lane, first)
        } else {
            positions.insert(0, first);
            self.claim_batch(lane, &positions)
        };
        self.hurry();
        Ok(claim)
    }

    fn claim_alone(&mut self, lane: Box<Lane>, position: usize) -> Claim {
        let job = &mut self.unfinished[position];
        job.is_claimed = true;
        if job.is_ordered {
            self.ordered_run = Some(job.record.number);
        }
        Claim {
            lane,
            record: job.record.clone(),
            inputs: mem::take(&mut job.inputs),
            outputs: mem::take(&mut job.outputs),
            setup: job.setup.clone(),
            stream: job.stream,
            members: Vec::new(),
            started: Instant::now(),
        }
    }

    fn claim_batch(&mut self, mut lane: Box<Lane>, positions: &[usize]) -> Claim {
        let leader = &self.unfinished[positions[0]];
        let setup = leader.setup.clone();
        let mut record = Record::default();
        record.reset(leader.record.number, leader.record.output_count());
        let record = Arc::new(record);
        let mut members = Vec::with_capacity(positions.len());
        for &position in positions {
            let job = &mut self.unfinished[position];
            job.is_claimed = true;
            job.batch = Some(record.clone());
            members.push(Member {
                record: job.record.clone(),
                stackable: job.stackable.clone().expect("it was found as company"),
                inputs: mem::take(&mut job.inputs),
                outputs: mem::take(&mut job.outputs),
            });
        }
        let outputs = mem::take(&mut lane.outputs);
        Claim { lane, record, inputs: Vec::new(), outputs, setup, stream: None, members, started: Instant::now() }
    }

    /// Whether the executor is done with an ordered run, or will never see it.
    pub fn has_let_go_of(&self, record: &Record) -> bool {
        record.is_finished() && self.ordered_run != Some(record.number)
    }

    pub fn complete_alone(&mut self, claim: Claim, compute: Result<Duration>) {
        self.ordered_run.take_if(|number| *number == claim.record.number);
        self.recycle(claim.inputs);
        if let Ok(compute) = compute {
            self.statistics.count_batch(1, compute);
        }
        if let Some(position) = self.position_of(&claim.record) {
            let queued = claim.started - self.unfinished[position].submitted;
            self.finish(position, compute.map(|compute| RunTime { queued, compute }));
        }
        self.release(claim.lane);
    }

    /// A batch that did not succeed puts its members back. After a failure they go on in halves, until the one that
    /// caused it fails alone.
    pub fn complete_batch(&mut self, mut claim: Claim, outcome: BatchOutcome) {
        let total: usize = claim.members.iter().map(|member| member.stackable.samples).sum();
        match outcome {
            BatchOutcome::Succeeded(compute) => self.statistics.count_batch(claim.members.len(), compute),
            BatchOutcome::NotProven => {
                if self.lone_kinds.len() == MOST_LONE_KINDS {
                    self.lone_kinds.clear();
                }
                self.lone_kinds.insert(claim.members[0].stackable.kind);
            }
            BatchOutcome::Failed => {}
        }
        for member in claim.members {
            let Some(position) = self.position_of(&member.record) else {
                self.recycle(member.inputs);
                continue;
            };
            let job = &mut self.unfinished[position];
            job.batch = None;
            job.inputs = member.inputs;
            if let BatchOutcome::Succeeded(compute) = outcome {
                member.record.outputs.get_or_init(|| member.outputs);
                let queued = claim.started - job.submitted;
                self.finish(position, Ok(RunTime { queued, compute }));
            } else {
                job.outputs = member.outputs;
                job.is_claimed = false;
                job.most_samples = total / 2;
            }
        }
        claim.lane.outputs = Arc::get_mut(&mut claim.record).and_then(|it| it.outputs.take()).unwrap_or_default();
        self.release(claim.lane);
    }

    /// Stops the batch that a cancelled run was in, unless another run still wants it.
    pub fn leave_batch(&self, batch: &Arc<Record>) {
        let is_member = |job: &Job| job.batch.as_ref().is_some_and(|other| Arc::ptr_eq(other, batch));
        if !self.unfinished.iter().any(is_member) {
            batch.outcome.get_or_init(|| Err(Error::cancelled()));
        }
    }

    fn release(&mut self, lane: Box<Lane>) {
        // A fork from inside a monitor has reset the count.
        self.busy_lanes = self.busy_lanes.saturating_sub(1);
        self.idle_lanes.push(lane);
        self.ring(Role::Caller);
        if self.closed {
            self.wind_down();
        }
    }
}

//! The data under a queue's lock, and every change to it that does not wait.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::descriptor::News;
use super::pool::Pool;
use super::sync::JoinHandle;
use crate::backend::Buffer;
use crate::runtime::engine::Engine;
use crate::runtime::program::{Network, Setup};
use crate::runtime::record::{Record, Source};
use crate::runtime::{Predictor, Run, RunTime};
use crate::{Error, Result};

/// A caller that waits for a run this soon after submitting it had nothing else to do meanwhile.
/// A model check must not depend on the clock.
const PROMPT: Duration = if cfg!(loom) { Duration::MAX } else { Duration::from_micros(50) };

/// Hears of many runs, so that none of them needs an allocation of its own.
pub(crate) trait Listener: Send + Sync {
    fn finished(self: Arc<Self>, status: Result<()>, token: [usize; 2]);
}

type Closure = Box<dyn FnOnce(&Predictor, Run) + Send>;

pub(in crate::runtime) enum Callback {
    Closure(Closure),
    Listener(Arc<dyn Listener>, [usize; 2]),
}

/// How a run's submitter wants it followed up.
#[derive(Default)]
pub(in crate::runtime) struct Submission {
    /// Whether to wait for a place in a full queue, which is never done inside a callback.
    pub patient: bool,
    pub callback: Option<Callback>,
    /// A CUDA stream to order the run with. Submitting then returns only once that is done.
    pub stream: Option<usize>,
}

/// The kinds of thread that sleep on a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Caller,
    Driver,
    Notifier,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Caller, Self::Driver, Self::Notifier];
}

/// An unfinished run.
struct Job {
    record: Arc<Record>,
    inputs: Vec<Source>,
    setup: Arc<Setup>,
    submission: Submission,
    submitted: Instant,
}

/// What a thread takes out of the state to compute a run.
pub(super) struct Claim {
    pub engine: Box<Engine>,
    pub record: Arc<Record>,
    pub inputs: Vec<Source>,
    pub setup: Arc<Setup>,
    pub stream: Option<usize>,
    pub queued: Duration,
}

pub(super) struct State {
    pub inputs: Vec<Source>,
    pub setup: Arc<Setup>,
    pub closed: bool,

    /// Oldest first. Only the first can be under way.
    unfinished: VecDeque<Job>,
    /// Absent while a thread computes.
    engine: Option<Box<Engine>>,
    last_claimed: u64,
    pub newest: Option<Arc<Record>>,
    /// The number of the last run that another handle reads from.
    pub taken_through: u64,

    /// Finished runs whose callbacks have not started.
    callbacks: VecDeque<(Arc<Record>, Callback)>,
    pub calling_back: Option<Arc<Record>>,
    /// Each with the number of the run that it waits for.
    wakers: Vec<(u64, Waker)>,
    pub news: News,

    pub input_buffers: Vec<Pool<dyn Buffer>>,
    pub records: Pool<Record>,
    spare_lists: Vec<Vec<Source>>,

    pub driver: Option<JoinHandle<()>>,
    pub notifier: Option<JoinHandle<()>>,
    /// How many forks lie behind this copy of the state. Workers of an earlier generation stop.
    pub generation: u32,
    /// Since the driver last looked, a caller came at once to compute its own run.
    pub caller_is_prompt: bool,
    /// The driver will look again shortly without being woken.
    pub driver_naps: bool,
    /// By role: who has to look at the state again, and who must be woken for that.
    pub rung: [bool; 3],
    pub asleep: [bool; 3],
}

impl State {
    pub fn new(network: &Network, setup: Setup, engine: Box<Engine>, record: Arc<Record>) -> Self {
        let mut records = Pool::default();
        records.keep(record);
        Self {
            inputs: network.initial_inputs.iter().cloned().map(Source::Buffer).collect(),
            setup: Arc::new(setup),
            closed: false,
            unfinished: VecDeque::new(),
            engine: Some(engine),
            last_claimed: 0,
            newest: None,
            taken_through: 0,
            callbacks: VecDeque::new(),
            calling_back: None,
            wakers: Vec::new(),
            news: News::default(),
            input_buffers: network.inputs.iter().map(|_| Pool::default()).collect(),
            records,
            spare_lists: Vec::new(),
            driver: None,
            notifier: None,
            generation: 0,
            caller_is_prompt: false,
            driver_naps: false,
            rung: [false; 3],
            asleep: [false; 3],
        }
    }

    pub fn ring(&mut self, role: Role) {
        self.rung[role as usize] = true;
    }

    pub fn is_empty(&self) -> bool {
        self.unfinished.is_empty()
    }

    pub fn places_taken(&self) -> usize {
        self.unfinished.len() + self.callbacks.len()
    }

    /// A blank record for the next run, which must then be enqueued.
    pub fn take_record(&mut self) -> Option<Arc<Record>> {
        let number = self.newest.as_ref().map_or(0, |record| record.number) + 1;
        // If only the pool holds the newest record besides, the next run can take its place and its memory.
        self.newest.take_if(|record| Arc::strong_count(record) == 2);
        let mut record = self.records.take_unused()?;
        Arc::get_mut(&mut record).expect("it is unused").reset(number, &self.setup);
        Some(record)
    }

    pub fn enqueue(&mut self, record: Arc<Record>, submission: Submission) -> Arc<Record> {
        // Waking the driver takes a system call, which is wasted if the caller computes the run as it did the last.
        let caller_may_come =
            self.driver_naps && self.is_empty() && submission.callback.is_none() && !self.news.is_watched();
        let mut inputs = self.spare_lists.pop().unwrap_or_default();
        inputs.extend_from_slice(&self.inputs);
        let setup = self.setup.clone();
        self.unfinished.push_back(Job { record: record.clone(), inputs, setup, submission, submitted: Instant::now() });
        self.records.keep(record.clone());
        self.newest = Some(record.clone());
        if !caller_may_come {
            self.hurry();
        }
        record
    }

    fn can_start(&self) -> bool {
        self.engine.is_some() && self.unfinished.front().is_some_and(|job| job.inputs.iter().all(Source::is_settled))
    }

    /// Makes sure that a run which can start does.
    pub fn hurry(&mut self) {
        if self.can_start() {
            self.ring(Role::Driver);
        }
    }

    pub fn note_willing_caller(&mut self) {
        self.caller_is_prompt = self.unfinished.front().is_some_and(|job| job.submitted.elapsed() < PROMPT);
        self.driver_naps &= self.caller_is_prompt;
    }

    pub fn next_is_taken(&self) -> bool {
        self.unfinished.front().is_some_and(|job| job.record.number <= self.taken_through)
    }

    pub fn claim(&mut self) -> Option<Claim> {
        if !self.can_start() {
            return None;
        }
        let job = self.unfinished.front_mut()?;
        self.last_claimed = job.record.number;
        Some(Claim {
            engine: self.engine.take()?,
            record: job.record.clone(),
            inputs: mem::take(&mut job.inputs),
            setup: job.setup.clone(),
            stream: job.submission.stream,
            queued: job.submitted.elapsed(),
        })
    }

    /// Whether the executor is done with the run, or will never see it.
    pub fn has_let_go_of(&self, record: &Record) -> bool {
        record.is_finished() && (self.engine.is_some() || self.last_claimed != record.number)
    }

    pub fn complete(&mut self, claim: Claim, compute: Result<Duration>) {
        self.engine = Some(claim.engine);
        self.recycle(claim.inputs);
        self.ring(Role::Caller);
        if !claim.record.is_finished() {
            self.finish_oldest(compute.map(|compute| RunTime { queued: claim.queued, compute }));
        }
        if self.closed {
            self.wind_down();
        }
    }

    fn recycle(&mut self, mut inputs: Vec<Source>) {
        inputs.clear();
        if inputs.capacity() > 0 {
            self.spare_lists.push(inputs);
        }
    }

    fn finish_oldest(&mut self, outcome: Result<RunTime>) {
        let job = self.unfinished.pop_front().expect("a run is unfinished");
        self.recycle(job.inputs);
        // First, since whoever sees the outcome may look at the descriptor without taking the lock.
        self.news.raise();
        job.record.outcome.set(outcome).expect("a run finishes once");
        self.ring(Role::Caller);
        if let Some(callback) = job.submission.callback {
            self.callbacks.push_back((job.record, callback));
            self.ring(Role::Notifier);
        }
    }

    pub fn cancel_all(&mut self) {
        while !self.is_empty() {
            self.finish_oldest(Err(Error::cancelled()));
        }
    }

    pub fn close(&mut self) {
        self.closed = true;
        self.news = News::default();
        self.wind_down();
    }

    /// Runs finish in order, so those of a freed handle are cancelled once the ones that were taken are through.
    fn wind_down(&mut self) {
        if !self.next_is_taken() {
            self.cancel_all();
        }
        for role in Role::ALL {
            self.ring(role);
        }
    }

    pub fn owes_callbacks(&self) -> bool {
        !self.callbacks.is_empty() || self.unfinished.iter().any(|job| job.submission.callback.is_some())
    }

    /// Whether no callback or monitor is left to call, and no work goes on but for other handles.
    pub fn has_wound_down(&self) -> bool {
        let monitored = self.unfinished.iter().any(|job| job.setup.monitor.is_some());
        let stopping = self.is_empty() && self.engine.is_none();
        !(self.owes_callbacks() || self.calling_back.is_some() || monitored || stopping)
    }

    /// Gives up the run's place, and makes it the current run of the callback.
    pub fn start_callback(&mut self) -> Option<(Arc<Record>, Callback)> {
        let (record, callback) = self.callbacks.pop_front()?;
        self.calling_back = Some(record.clone());
        self.ring(Role::Caller);
        Some((record, callback))
    }

    pub fn wake_when_finished(&mut self, record: &Record, waker: &Waker) {
        let known = self.wakers.iter().any(|(number, other)| *number == record.number && other.will_wake(waker));
        if !record.is_finished() && !known {
            self.wakers.push((record.number, waker.clone()));
        }
        self.hurry();
    }

    /// Keeps a run going for another queue, even if this one is freed.
    pub fn hand_out(&mut self, record: &Record, reader: &Waker) {
        self.taken_through = self.taken_through.max(record.number);
        self.wake_when_finished(record, reader);
    }

    pub fn has_wakers(&self) -> bool {
        !self.wakers.is_empty()
    }

    fn due_waker(&self) -> Option<usize> {
        let oldest = self.unfinished.front().map_or(u64::MAX, |job| job.record.number);
        self.wakers.iter().position(|&(number, _)| number < oldest)
    }

    pub fn take_due_waker(&mut self) -> Option<Waker> {
        self.due_waker().map(|due| self.wakers.swap_remove(due).1)
    }

    /// Whether a sleeping thread or a waker has yet to be woken.
    pub fn owes_a_wake(&self) -> bool {
        self.due_waker().is_some() || self.rung.iter().zip(self.asleep).any(|(&rung, asleep)| rung && asleep)
    }

    /// Starts afresh in a forked child. What belongs to the parent's threads is leaked, never run or dropped.
    #[cfg(all(unix, not(loom)))]
    pub fn restart_in_child(&mut self) {
        self.news = News::default();
        self.cancel_all();
        for (_, callback) in self.callbacks.drain(..) {
            mem::forget(callback);
        }
        mem::forget((self.driver.take(), self.notifier.take(), mem::take(&mut self.wakers)));
        self.engine.get_or_insert_default();
        self.generation += 1;
        (self.calling_back, self.driver_naps, self.rung, self.asleep) = (None, false, [false; 3], [false; 3]);
    }
}

//! The data under a queue's lock, and every change to it that does not wait.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::Queue;
use super::descriptor::News;
use super::dispatch::Lane;
use super::pool::Pool;
use super::sleepers::Sleepers;
use super::sync::JoinHandle;
use crate::backend::Buffer;
use crate::runtime::merging::Stackable;
use crate::runtime::network::{Network, Shape};
use crate::runtime::program::Setup;
use crate::runtime::record::{Output, Record};
use crate::runtime::settings::Serving;
use crate::runtime::source::{Content, Source};
use crate::runtime::state_links::StateLinks;
use crate::runtime::{RunTime, Statistics};
use crate::{Error, Result};

/// A caller that waits for a run this soon after submitting it had nothing else to do meanwhile.
/// A model check must not depend on the clock.
const PROMPT: Duration = if cfg!(loom) { Duration::MAX } else { Duration::from_micros(50) };

/// Hears of many runs, so that none of them needs an allocation of its own.
pub(crate) trait Listener: Send + Sync {
    fn finished(self: Arc<Self>, status: Result<()>, token: [usize; 2]);
}

type Closure = Box<dyn FnOnce(Arc<Queue>, Arc<Record>) + Send>;

pub(in crate::runtime) enum Callback {
    Closure(Closure),
    Listener(Arc<dyn Listener>, [usize; 2]),
}

/// How long submitting waits for a place in a full queue. It never does inside a callback.
#[derive(Clone, Copy, Default)]
pub(in crate::runtime) enum Patience {
    #[default]
    None,
    Until(Instant),
    Endless,
}

/// What a run's submitter brings, and how it wants the run followed up.
#[derive(Default)]
pub(in crate::runtime) struct Submission<'a> {
    pub patience: Patience,
    pub callback: Option<Callback>,
    /// A CUDA stream to order the run with. Submitting then returns only once that is done.
    pub stream: Option<usize>,
    /// For a request: the inputs that are its own, in the order of their indices.
    pub inputs: Option<&'a [OwnInput]>,
}

pub(in crate::runtime) struct OwnInput {
    pub index: usize,
    pub shape: Shape,
    pub buffer: Arc<dyn Buffer>,
}

/// One of a queue's threads.
#[derive(Default)]
pub(super) struct Worker {
    /// It may have ended by itself.
    pub thread: Option<JoinHandle<()>>,
    pub is_running: bool,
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
pub(super) struct Job {
    pub record: Arc<Record>,
    /// Empty while a thread has claimed it, as are the outputs.
    pub inputs: Vec<Source>,
    pub outputs: Vec<Output>,
    pub setup: Arc<Setup>,
    callback: Option<Callback>,
    pub stream: Option<usize>,
    pub submitted: Instant,
    pub is_claimed: bool,
    /// Ordered runs compute one at a time, oldest first. Only a request can be any other.
    pub is_ordered: bool,
    pub stackable: Option<Stackable>,
    /// The largest batch that it may be part of.
    pub most_samples: usize,
    /// The record of the batch that is computing it.
    pub batch: Option<Arc<Record>>,
}

pub(super) struct State {
    pub inputs: Vec<Source>,
    pub links: StateLinks,
    pub setup: Arc<Setup>,
    pub closed: bool,

    pub serving: Serving,
    pub statistics: Statistics,

    /// Oldest first.
    pub unfinished: VecDeque<Job>,
    #[allow(clippy::vec_box, reason = "a lane is large, and moves with each run")]
    pub idle_lanes: Vec<Box<Lane>>,
    pub busy_lanes: usize,
    /// The number of the ordered run that a thread is computing. It may have been cancelled.
    pub ordered_run: Option<u64>,
    /// Runs up to this number wait for no company.
    pub flushed_through: u64,
    /// The kinds of request that could not be proven to merge, and so wait for none either.
    pub lone_kinds: HashSet<u128>,
    pub last_submitted: u64,
    /// The current run: the newest that is no request.
    pub newest: Option<Arc<Record>>,
    /// The number of the last run that another handle reads from.
    pub taken_through: u64,

    /// Finished runs whose callbacks have not started.
    callbacks: VecDeque<(Arc<Record>, Callback)>,
    pub calling_back: Option<Arc<Record>>,
    /// Each with the number of the run that it waits for.
    wakers: Vec<(u64, Waker)>,
    /// Those whose runs have finished.
    due_wakers: Vec<Waker>,
    pub news: News,

    pub input_buffers: Vec<Pool<dyn Buffer>>,
    pub records: Pool<Record>,
    spare_lists: Vec<Vec<Source>>,

    /// At most one for each lane.
    pub drivers: Vec<Worker>,
    pub notifier: Worker,
    /// How many forks lie behind this copy of the state. Workers of an earlier generation stop.
    pub generation: u32,
    /// Since the driver last looked, a caller came at once to compute its own run.
    pub caller_is_prompt: bool,
    /// The driver will look again shortly without being woken.
    pub driver_naps: bool,
    /// By role: who has to look at the state again.
    pub rung: [bool; 3],
    pub sleepers: [Sleepers; 3],
}

impl State {
    pub fn new(network: &Network, setup: Setup, lane: Box<Lane>, record: Record) -> Self {
        let serving = network.origin.serving;
        let depth = serving.queue_depth;
        let mut records = Pool::for_queue_depth(depth);
        records.keep(Arc::new(record));
        Self {
            inputs: (0..network.inputs.len()).map(|index| Source::initial(network, index)).collect(),
            links: StateLinks::default(),
            setup: Arc::new(setup),
            closed: false,
            unfinished: VecDeque::new(),
            serving,
            statistics: Statistics::default(),
            idle_lanes: vec![lane],
            busy_lanes: 0,
            ordered_run: None,
            flushed_through: 0,
            lone_kinds: HashSet::new(),
            last_submitted: 0,
            newest: None,
            taken_through: 0,
            callbacks: VecDeque::new(),
            calling_back: None,
            wakers: Vec::new(),
            due_wakers: Vec::new(),
            news: News::default(),
            input_buffers: network.inputs.iter().map(|_| Pool::for_queue_depth(depth)).collect(),
            records,
            spare_lists: Vec::new(),
            drivers: Vec::new(),
            notifier: Worker::default(),
            generation: 0,
            caller_is_prompt: false,
            driver_naps: false,
            rung: [false; 3],
            sleepers: Default::default(),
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

    /// Refuses a run that would lack an input. A request does not settle for the zeros that an input starts with.
    pub fn ensure_inputs(&self, network: &Network, own: Option<&[OwnInput]>) -> Result<()> {
        for (index, (source, input)) in self.inputs.iter().zip(&network.signature.inputs).enumerate() {
            let is_lacking = match source.content {
                Content::Missing => true,
                Content::Initial(_) => own.is_some() && input.is_read && input.initial.is_none(),
                _ => false,
            };
            let is_brought = || own.is_some_and(|own| own.binary_search_by_key(&index, |input| input.index).is_ok());
            ensure!(!is_lacking || is_brought(), InvalidArgument, "input '{}' has never been set", input.port.name);
        }
        Ok(())
    }

    /// The standing inputs, with a request's own in their places.
    fn inputs_for(&mut self, own: &[OwnInput]) -> Vec<Source> {
        let mut inputs = self.spare_lists.pop().unwrap_or_default();
        inputs.extend_from_slice(&self.inputs);
        for OwnInput { index, shape, buffer } in own {
            self.input_buffers[*index].keep(buffer.clone());
            inputs[*index] = Source { shape: shape.clone(), content: Content::Buffer(buffer.clone()) };
        }
        inputs
    }

    pub fn enqueue(&mut self, network: &Network, submission: Submission) -> Arc<Record> {
        let Submission { callback, stream, inputs: own, .. } = submission;
        // Waking the driver takes a system call, which is wasted if the caller computes the run as it did the last.
        let caller_may_come = self.driver_naps && self.is_empty() && callback.is_none() && !self.news.is_watched();
        self.links.undo_failures(&mut self.inputs);
        let inputs = self.inputs_for(own.unwrap_or_default());
        // A current run that nothing else refers to leaves its memory to the run that takes its place.
        self.newest.take_if(|newest| own.is_none() && self.records.would_reuse(newest));
        let mut record = self.records.take_unused().unwrap_or_default();
        let blank = Arc::get_mut(&mut record).expect("it is unused");
        self.last_submitted += 1;
        let outputs = blank.reset(self.last_submitted, network.outputs.len());
        blank.is_request = own.is_some();
        *blank.has_callback.get_mut() = callback.is_some();
        let shapes = inputs.iter().zip(&network.signature.inputs).map(|(source, input)| source.known_shape(input));
        blank.input_shapes.extend(shapes.map_while(|shape| shape.ok()?.map(Shape::from)));

        let setup = self.setup.clone();
        // A monitor and a bound output serve one run at a time, and a chained input waits its turn.
        let is_ordered = own.is_none()
            || !self.serving.reorders()
            || setup.monitor.is_some()
            || !setup.bound_outputs.is_empty()
            || inputs.iter().any(|source| matches!(source.content, Content::Output(_)));
        let may_merge = !is_ordered && self.serving.max_batch > 1;
        let job = Job {
            record: record.clone(),
            stackable: own.filter(|_| may_merge).and_then(|own| Stackable::of(network, &inputs, own)),
            inputs,
            outputs,
            setup,
            callback,
            stream,
            submitted: Instant::now(),
            is_claimed: false,
            is_ordered,
            most_samples: self.serving.max_batch,
            batch: None,
        };
        self.statistics.submitted += 1;
        self.unfinished.push_back(job);
        self.records.keep(record.clone());
        if own.is_none() {
            self.newest = Some(record.clone());
            self.links.follow(&record, &mut self.inputs);
        }
        if !caller_may_come {
            self.hurry();
        }
        record
    }

    pub fn position_of(&self, record: &Record) -> Option<usize> {
        self.unfinished.binary_search_by_key(&record.number, |job| job.record.number).ok()
    }

    /// The newest unfinished run up to this number.
    pub fn unfinished_through(&self, number: u64) -> Option<Arc<Record>> {
        self.unfinished.iter().rev().map(|job| &job.record).find(|record| record.number <= number).cloned()
    }

    /// Gives a run that has none its callback, which is due at once if the run has finished.
    pub fn add_callback(&mut self, record: &Arc<Record>, callback: Callback) {
        record.has_callback.store(true, Ordering::Relaxed);
        match self.position_of(record) {
            Some(position) => self.unfinished[position].callback = Some(callback),
            None => self.callbacks.push_back((record.clone(), callback)),
        }
        self.ring(Role::Notifier);
        self.hurry();
    }

    pub fn note_willing_caller(&mut self) {
        self.caller_is_prompt = self.unfinished.front().is_some_and(|job| job.submitted.elapsed() < PROMPT);
        self.driver_naps &= self.caller_is_prompt;
    }

    pub fn next_is_taken(&self) -> bool {
        self.unfinished.front().is_some_and(|job| job.record.number <= self.taken_through)
    }

    pub fn recycle(&mut self, mut inputs: Vec<Source>) {
        inputs.clear();
        if inputs.capacity() > 0 {
            self.spare_lists.push(inputs);
        }
    }

    pub fn finish(&mut self, position: usize, outcome: Result<RunTime>) {
        let job = self.unfinished.remove(position).expect("the run is unfinished");
        self.recycle(job.inputs);
        self.statistics.count_run(&outcome);
        if let Some(batch) = &job.batch {
            self.leave_batch(batch);
        }
        // First, since whoever sees the outcome may look at the descriptor without taking the lock.
        self.news.raise();
        job.record.outcome.set(outcome).expect("a run finishes once");
        self.ring(Role::Caller);
        let waiting = self.wakers.extract_if(.., |(number, _)| *number == job.record.number);
        self.due_wakers.extend(waiting.map(|(_, waker)| waker));
        if let Some(callback) = job.callback {
            self.callbacks.push_back((job.record, callback));
            self.ring(Role::Notifier);
        }
    }

    pub fn cancel_all(&mut self) {
        while !self.is_empty() {
            self.finish(0, Err(Error::cancelled()));
        }
    }

    pub fn cancel(&mut self, record: &Record) {
        if let Some(position) = self.position_of(record) {
            self.finish(position, Err(Error::cancelled()));
            // It may have held up the next one by waiting for its sources.
            self.hurry();
            if self.closed {
                self.wind_down();
            }
        }
    }

    pub fn close(&mut self) {
        self.closed = true;
        self.news = News::default();
        self.wind_down();
    }

    /// The runs of a freed handle are cancelled once the ones that were taken are through.
    pub fn wind_down(&mut self) {
        if !self.next_is_taken() {
            self.cancel_all();
        }
        for role in Role::ALL {
            self.ring(role);
        }
    }

    pub fn owes_callbacks(&self) -> bool {
        !self.callbacks.is_empty() || self.unfinished.iter().any(|job| job.callback.is_some())
    }

    /// Whether no callback or monitor is left to call, and no work goes on but for other handles.
    pub fn has_wound_down(&self) -> bool {
        let monitored = self.unfinished.iter().any(|job| job.setup.monitor.is_some());
        let stopping = self.is_empty() && self.busy_lanes > 0;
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

    pub fn has_due_wakers(&self) -> bool {
        !self.due_wakers.is_empty()
    }

    pub fn take_due_waker(&mut self) -> Option<Waker> {
        self.due_wakers.pop()
    }

    /// Whether a sleeping thread or a waker has yet to be woken.
    pub fn owes_a_wake(&self) -> bool {
        self.has_due_wakers() || self.rung.iter().zip(&self.sleepers).any(|(&rung, it)| rung && it.need_waking())
    }

    /// Starts afresh in a forked child. What belongs to the parent's threads is leaked, never run or dropped.
    #[cfg(all(unix, not(loom)))]
    pub fn restart_in_child(&mut self) {
        use std::mem;
        self.news = News::default();
        self.cancel_all();
        for (_, callback) in self.callbacks.drain(..) {
            mem::forget(callback);
        }
        mem::forget((mem::take(&mut self.drivers), mem::take(&mut self.notifier), mem::take(&mut self.due_wakers)));
        self.busy_lanes = 0;
        self.ordered_run = None;
        self.generation += 1;
        self.calling_back = None;
        self.driver_naps = false;
        self.rung = [false; 3];
        self.sleepers = Default::default();
    }
}

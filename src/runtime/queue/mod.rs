//! A handle's queue: who computes its runs, who hears of them, and who waits for whom.
//!
//! One mutex guards all of it, is never held during a copy, a computation or a callback, and never together with
//! another queue's. Three kinds of thread meet here: callers; *drivers*, which compute runs; and the *notifier*,
//! which calls callbacks. A caller that can only wait for a run's end computes the run itself if it comes first.

mod context;
mod descriptor;
mod dispatch;
mod locked;
mod pool;
mod sleepers;
mod spin;
mod state;
mod sync;
mod workers;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Wake, Waker};
use std::time::Instant;

#[cfg(all(unix, not(loom)))]
pub(super) use locked::Frozen;
pub(crate) use state::Listener;
pub(super) use state::{Callback, OwnInput, Patience, Submission};

use super::engine::fit_outputs;
use super::network::{Network, Shape};
use super::program::Setup;
use super::record::{Goal, Record};
use super::source::{Content, Source};
use super::state_links::StateLinks;
use super::{Statistics, process};
use crate::backend::Buffer;
use crate::{Error, Result};
use context::Context;
use dispatch::Lane;
use locked::{Bells, Locked};
use state::{Role, State};

pub(super) struct Queue {
    pub network: Arc<Network>,
    /// Unique in the process.
    id: u64,
    /// Odd, as the generator of random numbers wants it.
    random_key: u64,
    state: sync::Mutex<State>,
    bells: Bells,
}

fn freed() -> Error {
    error!(InvalidHandle, "the predictor's handle was freed")
}

impl Queue {
    /// Gets the memory for a first run now, so that a lack of it shows at creation.
    pub fn new(network: Arc<Network>, setup: Setup) -> Result<Arc<Self>> {
        static IDS: AtomicU64 = AtomicU64::new(1);
        let mut lane = Box::<Lane>::default();
        let mut record = Record::default();
        if let Some(stage) = setup.program.planner(&network)?.at_creation() {
            lane.engine.load(&network, stage)?;
            if stage.sequel.is_none() {
                let mut outputs = Vec::new();
                fit_outputs(&network, &setup, stage, &mut outputs)?;
                record.outputs = outputs.into();
            }
        }
        let state = sync::Mutex::new(State::new(&network, setup, lane, record));
        let id = IDS.fetch_add(1, Ordering::Relaxed);
        let seed = network.origin.seed.unwrap_or_else(|| RandomState::new().hash_one(id));
        let random_key = xxhash_rust::xxh3::xxh3_64(&seed.to_le_bytes()) | 1;
        let queue = Arc::new(Self { network, id, random_key, state, bells: Bells::default() });
        process::register(&queue);
        Ok(queue)
    }

    fn lock_open(&self) -> Result<Locked<'_>> {
        let state = self.lock();
        if state.closed { Err(freed()) } else { Ok(state) }
    }

    /// The current run, which the callbacks of a freed handle may still read.
    fn current_in<'a>(&self, state: &'a State) -> Result<Option<&'a Arc<Record>>> {
        if state.calling_back.is_some() && Context::current() == Context::Callback(self.id) {
            return Ok(state.calling_back.as_ref());
        }
        if state.closed { Err(freed()) } else { Ok(state.newest.as_ref()) }
    }

    pub fn current(&self) -> Result<Option<Arc<Record>>> {
        Ok(self.current_in(&self.lock())?.cloned())
    }

    pub fn setup(&self) -> Arc<Setup> {
        self.lock().setup.clone()
    }

    pub fn change_setup(&self, change: impl FnOnce(&mut Setup)) -> Result<()> {
        let mut state = self.lock_open()?;
        let old = state.setup.clone();
        change(Arc::make_mut(&mut state.setup));
        // The old one may own a plan or a closure of the caller's, which must not be dropped under the lock.
        drop(state);
        drop(old);
        Ok(())
    }

    pub fn input(&self, index: usize) -> Source {
        let state = &mut *self.lock();
        state.links.undo_failures(&mut state.inputs);
        state.inputs[index].clone()
    }

    pub fn set_input(&self, index: usize, source: Source) -> Result<()> {
        let old = std::mem::replace(&mut self.lock_open()?.inputs[index], source);
        drop(old);
        Ok(())
    }

    /// Works on the standing links together with the standing inputs.
    pub fn with_links<T>(&self, work: impl FnOnce(&mut StateLinks, &mut [Source]) -> T) -> Result<T> {
        let state = &mut *self.lock_open()?;
        Ok(work(&mut state.links, &mut state.inputs))
    }

    /// The shape that the input stands at; `None` if it has none, or is to take one from a run that is under way.
    pub fn input_shape(&self, index: usize) -> Option<Shape> {
        let state = &mut *self.lock();
        state.links.undo_failures(&mut state.inputs);
        state.inputs[index].known_shape(&self.network.signature.inputs[index]).ok()?.map(Shape::from)
    }

    /// A buffer of this length that nothing else refers to, for [`Self::commit_input`] or for a request.
    pub fn spare_input(&self, index: usize, bytes: usize) -> Result<Arc<dyn Buffer>> {
        let mut spare = self.lock_open()?.input_buffers[index].take_unused();
        self.network.origin.fit(&mut spare, bytes)?;
        Ok(spare.expect("it has just been fitted"))
    }

    pub fn commit_input(&self, index: usize, shape: Shape, buffer: Arc<dyn Buffer>) -> Result<()> {
        let mut state = self.lock_open()?;
        state.input_buffers[index].keep(buffer.clone());
        let old = std::mem::replace(&mut state.inputs[index], Source { shape, content: Content::Buffer(buffer) });
        drop(state);
        drop(old);
        Ok(())
    }

    /// Keeps one of its runs going for another queue, which is woken when that run finishes.
    pub fn share(&self, record: &Record, reader: &Arc<Self>) {
        self.lock().hand_out(record, &Waker::from(reader.clone()));
    }

    pub fn submit(self: &Arc<Self>, submission: Submission) -> Result<Arc<Record>> {
        if submission.stream.is_none() {
            return self.enqueue(submission);
        }
        self.refuse_own_monitor()?;
        let record = self.enqueue(submission)?;
        // Not even freeing the handle ends this wait early: the stream is the caller's again only afterwards.
        let mut state = self.lock();
        let mut may_spin = true;
        while !record.is_launched() && !state.has_let_go_of(&record) {
            state.pause(Role::Caller, None, &mut may_spin);
        }
        if record.is_launched() { Ok(record) } else { record.status().map(|()| record) }
    }

    fn refuse_own_monitor(&self) -> Result<()> {
        let is_own = Context::current() == Context::Monitor(self.id);
        ensure!(!is_own, InvalidArgument, "a monitor cannot wait for its own predictor");
        Ok(())
    }

    fn enqueue(self: &Arc<Self>, submission: Submission) -> Result<Arc<Record>> {
        let depth = self.network.origin.serving.queue_depth;
        let mut state = self.lock();
        loop {
            if state.closed {
                return Err(freed());
            }
            state.ensure_inputs(&self.network, submission.inputs)?;
            if state.places_taken() < depth {
                break;
            }
            let deadline = match submission.patience {
                Patience::Endless if Context::current() == Context::Caller => None,
                Patience::Until(end) if Context::current() == Context::Caller && Instant::now() < end => Some(end),
                _ => bail!(QueueFull, "queue full: all {depth} places of the handle are taken"),
            };
            state.hurry();
            state.sleep(Role::Caller, deadline);
        }
        self.start_driver(&mut state)?;
        if submission.callback.is_some() {
            self.start_notifier(&mut state)?;
        }
        Ok(state.enqueue(&self.network, submission))
    }

    /// Gives a run its one callback. That works after the run's end too, and after the handle's.
    pub fn add_callback(self: &Arc<Self>, record: &Arc<Record>, callback: Callback) -> Result<()> {
        let mut state = self.lock();
        ensure!(!record.has_callback.load(Ordering::Relaxed), InvalidArgument, "the run has a callback already");
        self.start_notifier(&mut state)?;
        state.add_callback(record, callback);
        Ok(())
    }

    /// Whether the current run has reached the goal. Asking for the end also clears the descriptor.
    pub fn poll_current(&self, goal: Goal) -> Result<bool> {
        let mut state = self.lock();
        let reached = self.current_in(&state)?.is_none_or(|record| record.has_reached(goal));
        if goal == Goal::End {
            state.news.clear();
        }
        state.hurry();
        Ok(reached)
    }

    /// Whether the run has finished; if not, `waker` is woken when it has.
    pub fn poll(&self, record: &Record, waker: &Waker) -> bool {
        self.lock().wake_when_finished(record, waker);
        record.is_finished()
    }

    /// Whether the run reached the goal before the deadline.
    pub fn wait(&self, record: &Record, goal: Goal, deadline: Option<Instant>) -> Result<bool> {
        if record.has_reached(goal) {
            return Ok(true);
        }
        self.refuse_own_monitor()?;
        let waits_for_end = goal == Goal::End || Some(goal) == self.network.final_output.map(Goal::Output);
        // Where runs finish out of order, a caller could be kept by another's run long after its own has ended.
        let keeps_order = !self.network.origin.serving.reorders();
        let may_compute = waits_for_end && keeps_order && deadline.is_none() && Context::current() == Context::Caller;

        let mut state = self.lock();
        if may_compute {
            state.note_willing_caller();
        }
        let mut may_spin = true;
        let reached = loop {
            if state.closed && !record.is_request {
                break Err(freed());
            }
            if record.has_reached(goal) {
                break Ok(true);
            }
            // Freeing the handle must wake this thread, yet does not stop a run that another handle took.
            if may_compute && !state.next_is_taken() && self.compute_next(&mut state).is_ok() {
                continue;
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break Ok(false);
            }
            state.hurry();
            state.pause(Role::Caller, deadline, &mut may_spin);
        };
        state.hurry();
        reached
    }

    /// Waits for the runs that are queued now, whatever becomes of them.
    pub fn drain(&self, deadline: Option<Instant>) {
        let last = self.lock().last_submitted;
        loop {
            let Some(record) = self.lock().unfinished_through(last) else { return };
            if self.wait(&record, Goal::End, deadline) != Ok(true) {
                return;
            }
        }
    }

    pub fn descriptor(&self) -> Result<descriptor::Raw> {
        let mut state = self.lock_open()?;
        state.hurry();
        state.news.descriptor()
    }

    pub fn flush(&self) -> Result<()> {
        let mut state = self.lock_open()?;
        state.flushed_through = state.last_submitted;
        state.hurry();
        Ok(())
    }

    pub fn statistics(&self) -> Statistics {
        self.lock().statistics
    }

    pub fn cancel(&self) -> Result<()> {
        self.lock_open()?.cancel_all();
        Ok(())
    }

    pub fn cancel_run(&self, record: &Record) {
        if !record.is_finished() {
            self.lock().cancel(record);
        }
    }

    /// Frees the handle. Outside callbacks it returns once no code of the caller's can be called any more.
    pub fn close(&self) {
        let Ok(mut state) = self.lock_open() else { return };
        state.close();
        if Context::current() != Context::Caller {
            return;
        }
        while !state.has_wound_down() {
            state.sleep(Role::Caller, None);
        }
        // Runs that another handle took keep the drivers going without us.
        let is_empty = state.is_empty();
        let drivers: Vec<_> = state.drivers.iter_mut().filter_map(|it| it.thread.take().filter(|_| is_empty)).collect();
        let notifier = state.notifier.thread.take();
        drop(state);
        for thread in drivers.into_iter().chain(notifier) {
            drop(thread.join());
        }
    }
}

/// A queue is woken when a run that it reads from has finished.
impl Wake for Queue {
    fn wake(self: Arc<Self>) {
        self.lock().hurry();
    }
}

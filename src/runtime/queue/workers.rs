//! A queue's drivers and its notifier, each started by a run that needs it and gone after a short rest.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::Context;
use super::dispatch::{Idle, Lane};
use super::locked::Locked;
use super::state::{Callback, Role, Worker};
use super::{Queue, spin, sync};
use crate::Result;
use crate::runtime::engine::Task;
use crate::runtime::record::Record;

/// Callbacks and monitors get the stack that a C program expects of a thread.
const STACK_BYTES: usize = 8 << 20;

/// The longest that a run waits to start when a caller breaks its habit of computing its own runs.
const NAP: Duration = Duration::from_millis(1);

/// A thread that has had no work for this long ends, so that an idle handle holds none.
const REST: Duration = Duration::from_secs(2);

impl Worker {
    fn start(&mut self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.thread = Some(sync::spawn(name, STACK_BYTES, work)?);
        self.is_running = true;
        Ok(())
    }
}

/// Waits for work as [`Locked::pause`] does. False once the thread has slept through its rest since `idle_since`.
fn await_work(state: &mut Locked, role: Role, idle_since: &mut Option<Instant>, may_spin: &mut bool) -> bool {
    let end = *idle_since.get_or_insert_with(Instant::now) + REST;
    let has_rested = !cfg!(loom) && Instant::now() >= end;
    if has_rested && state.is_empty() {
        return false;
    }
    state.pause(role, Some(if has_rested { Instant::now() + REST } else { end }), may_spin);
    true
}

impl Queue {
    /// Starts a driver for a run that is about to be queued, unless enough are there.
    pub(super) fn start_driver(self: &Arc<Self>, state: &mut Locked) -> Result<()> {
        let running = state.drivers.iter().filter(|driver| driver.is_running).count();
        if running == state.serving.parallel_runs || running > state.unfinished.len() + state.busy_lanes {
            return Ok(());
        }
        if running == state.drivers.len() {
            state.drivers.push(Worker::default());
        }
        let index = state.drivers.iter().position(|driver| !driver.is_running).expect("one is not running");
        let queue = self.clone();
        let generation = state.generation;
        state.drivers[index].start("mxpred-driver", move || queue.drive(index, generation))
    }

    pub(super) fn start_notifier(self: &Arc<Self>, state: &mut Locked) -> Result<()> {
        if state.notifier.is_running {
            return Ok(());
        }
        let queue = self.clone();
        let generation = state.generation;
        state.notifier.start("mxpred-notifier", move || queue.notify(generation))
    }

    /// Computes the oldest run that can start on this thread, together with its company.
    pub(super) fn compute_next(&self, state: &mut Locked) -> Result<(), Idle> {
        let mut claim = state.claim()?;
        let task = Task {
            network: &self.network,
            handle: self.id,
            random_key: self.random_key,
            setup: &claim.setup,
            inputs: &claim.inputs,
            record: &claim.record,
            stream: claim.stream,
            announce: &|| self.lock().ring(Role::Caller),
        };
        let outputs = mem::take(&mut claim.outputs);
        let Lane { engine, merger, .. } = &mut *claim.lane;
        if claim.members.is_empty() {
            let compute = state.unlocked(|| self.while_computing(|| engine.run(&task, outputs)));
            state.complete_alone(claim, compute);
        } else {
            let members = &mut claim.members;
            let outcome = state.unlocked(|| self.while_computing(|| merger.run(engine, &task, outputs, members)));
            state.complete_batch(claim, outcome);
        }
        Ok(())
    }

    fn while_computing<T>(&self, work: impl FnOnce() -> T) -> T {
        let origin = &self.network.origin;
        let _cores = spin::Occupied::new(if origin.device.is_gpu() { 1 } else { origin.threads });
        let _context = Context::Monitor(self.id).enter();
        work()
    }

    fn drive(&self, index: usize, generation: u32) {
        let on_gpu = self.network.origin.device.is_gpu();
        if !on_gpu {
            sync::spare_the_waking_thread();
        }
        let mut state = self.lock();
        let mut may_spin = false;
        let mut idle_since = None;
        let mut seen = state.last_submitted;
        while state.generation == generation && !(state.closed && state.is_empty()) {
            // Runs that their callers compute count as work too, or each would start a driver anew.
            if mem::replace(&mut seen, state.last_submitted) != seen {
                idle_since = None;
            }
            let outcome = self.compute_next(&mut state);
            if let Err(Idle::Until(end)) = outcome {
                state.pause(Role::Driver, Some(end), &mut may_spin);
            } else if outcome.is_ok() {
                may_spin = true;
                idle_since = None;
            } else if !on_gpu && mem::take(&mut state.caller_is_prompt) {
                may_spin = false;
                state.driver_naps = true;
                state.sleep(Role::Driver, Some(Instant::now() + NAP));
                state.driver_naps = false;
            } else {
                // A GPU's driver stays awake for the next run even if a caller was quicker to take this one.
                let stay_awake = on_gpu && !may_spin && idle_since.is_none();
                may_spin |= stay_awake;
                if !await_work(&mut state, Role::Driver, &mut idle_since, &mut may_spin) {
                    break;
                }
            }
        }
        if state.generation == generation {
            state.drivers[index].is_running = false;
        }
    }

    fn notify(self: Arc<Self>, generation: u32) {
        let _context = Context::Callback(self.id).enter();
        let mut state = self.lock();
        let mut may_spin = false;
        let mut idle_since = None;
        while state.generation == generation && (!state.closed || state.owes_callbacks()) {
            if let Some((record, callback)) = state.start_callback() {
                // The callback's panic is its author's business, and must not cost later runs their callbacks.
                state.unlocked(|| drop(catch_unwind(AssertUnwindSafe(|| self.call_back(record, callback)))));
                state.calling_back = None;
                if state.closed {
                    state.ring(Role::Caller);
                }
                may_spin = true;
                idle_since = None;
            } else if !await_work(&mut state, Role::Notifier, &mut idle_since, &mut may_spin) {
                break;
            }
        }
        if state.generation == generation {
            state.notifier.is_running = false;
        }
    }

    fn call_back(self: &Arc<Self>, record: Arc<Record>, callback: Callback) {
        match callback {
            Callback::Closure(closure) => closure(self.clone(), record),
            Callback::Listener(listener, token) => listener.finished(record.status(), token),
        }
    }
}

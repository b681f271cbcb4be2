//! A queue's two threads, each started by the first run that needs it.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::Context;
use super::locked::Locked;
use super::state::{Callback, Role};
use super::{Queue, spin, sync};
use crate::Result;
use crate::runtime::engine::Task;
use crate::runtime::record::Record;
use crate::runtime::{Predictor, Run};

/// Callbacks and monitors get the stack that a C program expects of a thread.
const STACK_BYTES: usize = 8 << 20;

/// The longest that a run waits to start when a caller breaks its habit of computing its own runs.
const NAP: Duration = Duration::from_millis(1);

impl Queue {
    pub(super) fn start_workers(self: &Arc<Self>, state: &mut Locked, with_notifier: bool) -> Result<()> {
        let generation = state.generation;
        if state.driver.is_none() {
            let queue = self.clone();
            state.driver = Some(sync::spawn("mxpred-driver", STACK_BYTES, move || queue.drive(generation))?);
        }
        if with_notifier && state.notifier.is_none() {
            let queue = self.clone();
            state.notifier = Some(sync::spawn("mxpred-notifier", STACK_BYTES, move || queue.notify(generation))?);
        }
        Ok(())
    }

    /// Computes the oldest run on this thread, if it can start.
    pub(super) fn compute_next(&self, state: &mut Locked) -> bool {
        let Some(mut claim) = state.claim() else { return false };
        let compute = state.unlocked(|| {
            let origin = &self.network.origin;
            let _cores = spin::Occupied::new(if origin.device.is_gpu() { 1 } else { origin.threads });
            let _context = Context::Monitor(self.id).enter();
            claim.engine.run(&Task {
                network: &self.network,
                handle: self.id,
                setup: &claim.setup,
                inputs: &claim.inputs,
                record: &claim.record,
                stream: claim.stream,
                announce: &|| self.lock().ring(Role::Caller),
            })
        });
        state.complete(claim, compute);
        true
    }

    fn drive(&self, generation: u32) {
        let on_gpu = self.network.origin.device.is_gpu();
        if !on_gpu {
            sync::spare_the_waking_thread();
        }
        let mut state = self.lock();
        let mut may_spin = false;
        while state.generation == generation && !(state.closed && state.is_empty()) {
            if self.compute_next(&mut state) {
                may_spin = true;
            } else if !on_gpu && mem::take(&mut state.caller_is_prompt) {
                (state.driver_naps, may_spin) = (true, false);
                state.sleep(Role::Driver, Some(Instant::now() + NAP));
                state.driver_naps = false;
            } else {
                // A GPU's driver stays awake for the next run even if a caller was quicker to take this one.
                let stay_awake = on_gpu && !may_spin;
                state.pause(Role::Driver, None, &mut may_spin);
                may_spin |= stay_awake;
            }
        }
    }

    fn notify(self: Arc<Self>, generation: u32) {
        let _context = Context::Callback(self.id).enter();
        let mut state = self.lock();
        let mut may_spin = false;
        while state.generation == generation && (!state.closed || state.owes_callbacks()) {
            if let Some((record, callback)) = state.start_callback() {
                // The callback's panic is its author's business, and must not cost later runs their callbacks.
                state.unlocked(|| drop(catch_unwind(AssertUnwindSafe(|| self.call_back(record, callback)))));
                state.calling_back = None;
                if state.closed {
                    state.ring(Role::Caller);
                }
                may_spin = true;
            } else {
                state.pause(Role::Notifier, None, &mut may_spin);
            }
        }
    }

    fn call_back(self: &Arc<Self>, record: Arc<Record>, callback: Callback) {
        match callback {
            Callback::Closure(closure) => closure(&Predictor::borrowing(self.clone()), Run::new(self.clone(), record)),
            Callback::Listener(listener, token) => listener.finished(record.status(), token),
        }
    }
}

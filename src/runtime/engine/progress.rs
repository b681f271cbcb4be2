//! Follows a stage, judges its checks, and lets out the outputs that are safe to read before the run's end.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::time::Duration;

use super::Task;
use crate::backend::{Buffer, Observer};
use crate::runtime::planner::CompiledStage;
use crate::runtime::record::Output;
use crate::{Error, ErrorCode, Result};

pub(super) struct Progress<'a> {
    task: &'a Task<'a>,
    stage: &'a CompiledStage,
    checks: &'a [Arc<dyn Buffer>],
    checks_passed: Cell<usize>,
    outputs_delivered: Cell<usize>,
    failure: OnceCell<Error>,
    /// The outputs of a plan that may prove not to fit the run. They become the record's once all checks have passed.
    unconfirmed: Cell<Option<Vec<Output>>>,
}

impl<'a> Progress<'a> {
    pub fn new(
        task: &'a Task<'a>,
        stage: &'a CompiledStage,
        checks: &'a [Arc<dyn Buffer>],
        unconfirmed: Option<Vec<Output>>,
    ) -> Self {
        Self {
            task,
            stage,
            checks,
            checks_passed: Cell::new(0),
            outputs_delivered: Cell::new(0),
            failure: OnceCell::new(),
            unconfirmed: Cell::new(unconfirmed),
        }
    }

    fn confirm_outputs(&self) {
        if let Some(outputs) = self.unconfirmed.take() {
            self.task.record.outputs.get_or_init(|| outputs);
        }
    }

    fn judge(&self, check: usize) -> Result<()> {
        let mut broken = [0];
        self.checks[check].read(&mut broken)?;
        if broken == [0] { Ok(()) } else { Err(Error::new(ErrorCode::RunFailed, &self.stage.checks[check])) }
    }

    pub fn conclude(mut self, outcome: Result<Duration>) -> Result<Duration> {
        let compute = self.failure.take().map_or(outcome, Err)?;
        if self.checks_passed.get() < self.checks.len() {
            (0..self.checks.len()).try_for_each(|check| self.judge(check))?;
        }
        self.confirm_outputs();
        Ok(compute)
    }
}

impl Observer for Progress<'_> {
    fn is_cancelled(&self) -> bool {
        self.task.record.is_finished() || self.failure.get().is_some()
    }

    fn result_ready(&self, index: usize) {
        let Some(output) = index.checked_sub(self.checks.len()) else {
            match self.judge(index) {
                Ok(()) => self.checks_passed.update(|passed| passed + 1),
                Err(error) => drop(self.failure.set(error)),
            }
            return;
        };
        // The last output finishes the run, and a monitor sees a run before its reader does.
        let is_last = self.outputs_delivered.get() + 1 >= self.task.network.outputs.len();
        let may_deliver = self.stage.sequel.is_none() && self.task.setup.monitor.is_none();
        if self.checks_passed.get() == self.checks.len() && !is_last && may_deliver {
            self.confirm_outputs();
            self.outputs_delivered.update(|delivered| delivered + 1);
            self.task.record.deliver_early(output);
            (self.task.announce)();
        }
    }

    fn stream(&self) -> Option<usize> {
        self.task.stream
    }

    fn launched(&self) {
        if self.task.stream.is_some() && self.stage.sequel.is_none() {
            self.task.record.mark_launched();
            (self.task.announce)();
        }
    }
}

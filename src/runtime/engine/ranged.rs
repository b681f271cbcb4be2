//! Computes a run with the plan for its range of cache lengths: pads its inputs, and lets its caches grow in place.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::{Engine, Task, give_memory};
use crate::backend::Buffer;
use crate::backend::cache_buffer::{CacheBuffer, spread, with_content};
use crate::graph::ensure_fits;
use crate::runtime::padding::{PaddedInput, Padding, rows_of};
use crate::runtime::planner::{CompiledStage, RangedRun};
use crate::runtime::record::Output;
use crate::runtime::source::Content;
use crate::{ErrorCode, Result};

impl Engine {
    /// `None` if a check has failed, or memory is short. That may be due to the plan's assumptions or to its padding,
    /// so the plan for the run's own shapes has to tell.
    pub(super) fn run_ranged(
        &mut self,
        task: &Task,
        ranged: &RangedRun,
        outputs: &mut Vec<Output>,
    ) -> Result<Option<Duration>> {
        let RangedRun { stage, slack } = ranged;
        self.fit_ranged_outputs(task, ranged, outputs)?;
        let outcome = self
            .load(task.network, stage)
            .and_then(|()| self.pad_inputs(task, stage, ranged.padding(), *slack, outputs))
            .and_then(|()| self.execute(task, stage, Some(mem::take(outputs))));
        let may_be_the_plan = |code| matches!(code, ErrorCode::RunFailed | ErrorCode::OutOfMemory);
        match outcome {
            Err(error) if may_be_the_plan(error.code()) && task.record.outputs.get().is_none() => {
                self.inputs.clear();
                self.results.clear();
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// Gives the outputs their shapes, and memory to those that are no caches.
    fn fit_ranged_outputs(&mut self, task: &Task, ranged: &RangedRun, outputs: &mut Vec<Output>) -> Result<()> {
        let stage = &ranged.stage;
        let padding = ranged.padding();
        let mut cache_bytes = 0usize;
        outputs.resize_with(stage.outputs.len(), Output::blank);
        for (index, (output, port)) in outputs.iter_mut().zip(&stage.outputs).enumerate() {
            output.dtype = port.dtype;
            output.shape = padding.output_shape(index, port, ranged.slack);
            output.fetched.take();
            if padding.outputs[index].is_some() {
                output.own = None;
                cache_bytes = cache_bytes.saturating_add(output.shape.iter().product::<usize>() * port.dtype.size());
            } else {
                give_memory(task.network, task.setup, index, port, output)?;
            }
        }
        ensure_fits(cache_bytes).map_err(|error| error.context("the caches have outgrown the memory"))
    }

    /// Sets the plan's inputs and results, and gives the outputs that are caches their memory.
    fn pad_inputs(
        &mut self,
        task: &Task,
        stage: &CompiledStage,
        padding: &Padding,
        slack: usize,
        outputs: &mut [Output],
    ) -> Result<()> {
        let origin = &task.network.origin;
        let checks = stage.checks.len();
        let slack_buffer = self.spares.holding(origin, &(slack as i64).to_ne_bytes())?;
        self.results.clear();
        self.results.extend_from_slice(&self.checks[..checks]);
        // The places of the caches are taken below.
        for (output, padded) in outputs.iter().zip(&padding.outputs) {
            self.results.push(if padded.is_some() { &slack_buffer } else { output.buffer() }.clone());
        }
        for ((source, port), padded) in task.inputs.iter().zip(&stage.inputs).zip(&padding.inputs) {
            let Some(PaddedInput { padded, grows_into }) = *padded else {
                let buffer = self.usable_buffer(task.network, source)?;
                self.inputs.push(buffer);
                continue;
            };
            let value: &dyn Buffer = match &source.content {
                Content::Missing => bail!(Internal, "a run lacks an input"),
                Content::Initial(buffer) | Content::Buffer(buffer) => &**buffer,
                Content::Output(link) => &**link.output().buffer(),
            };
            let (rows, place_bytes) = rows_of(port, padded.axis);
            let row_bytes = (padded.longest - slack) * place_bytes;
            let Some(index) = grows_into else {
                let fill = |buffer: &mut dyn Buffer| {
                    let bytes = buffer.host_mut()?;
                    bytes.fill(0);
                    with_content(value, rows.count * row_bytes, &mut |dense| {
                        spread(dense, rows, bytes);
                        Ok(())
                    })?;
                    buffer.filled()
                };
                self.inputs.push(self.spares.filled(origin, port.byte_len(), &fill)?);
                continue;
            };
            let output = &mut outputs[index];
            let new_bytes = output.shape[padded.axis] * place_bytes - row_bytes;
            let cache = CacheBuffer::after(&*origin.backend, value, row_bytes, new_bytes, rows, output.bound.take())
                .map_err(|error| error.context(format_args!("the cache '{}'", port.name)))?;
            self.inputs.push(cache.memory());
            self.results[checks + index] = cache.memory();
            output.bound = Some(Arc::new(cache));
        }
        self.inputs.push(slack_buffer);
        Ok(())
    }
}

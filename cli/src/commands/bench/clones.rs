//! One thread that keeps a run in flight on each of several predictors.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use mxpred::runtime::{Predictor, Run};

use super::{Times, copy_outputs};
use crate::data::sample::Sample;

pub const PHASES: [&str; 5] = ["set_input", "submit", "queued", "compute", "latency"];

/// A request that was submitted and has not been read.
struct Request<'a> {
    predictor: &'a Predictor,
    run: Run,
    began: Instant,
    set_input: Duration,
    submit: Duration,
}

impl<'a> Request<'a> {
    fn submit(predictor: &'a Predictor, sample: &Sample) -> Result<Self> {
        let began = Instant::now();
        sample.feed(predictor)?;
        let set_input = began.elapsed();
        let run = predictor.forward()?;
        Ok(Self { predictor, run, began, set_input, submit: began.elapsed() - set_input })
    }

    /// Copies the outputs, and gives the times of the [`PHASES`]. The next run can then reuse this one's buffers.
    fn finish(self, outputs: &mut [Vec<u8>]) -> Result<Times> {
        copy_outputs(&self.run, outputs)?;
        let latency = self.began.elapsed();
        let time = self.run.time()?;
        Ok(vec![self.set_input, self.submit, time.queued, time.compute, latency])
    }
}

/// Keeps every predictor busy from one thread, caller's memory to caller's memory. Gives each request's [`PHASES`].
pub fn measure(predictors: &[Predictor], sample: &Sample, period: Duration) -> Result<Vec<Times>> {
    let mut outputs = vec![Vec::new(); predictors[0].outputs().len()];
    let start = Instant::now();
    let mut in_flight = VecDeque::new();
    for predictor in predictors {
        in_flight.push_back(Request::submit(predictor, sample)?);
    }
    let mut times = Vec::new();
    while let Some(request) = in_flight.pop_front() {
        let predictor = request.predictor;
        times.push(request.finish(&mut outputs)?);
        if start.elapsed() < period {
            in_flight.push_back(Request::submit(predictor, sample)?);
        }
    }
    Ok(times)
}

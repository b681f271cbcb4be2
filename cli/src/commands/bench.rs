//! `mxpred bench`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, value_parser};
use mxpred::runtime::{Predictor, Run};
use serde_json::json;

use crate::data::sample::{Sample, SampleArguments};
use crate::model::ModelArguments;
use crate::report::Reporter;

const PERCENTILES: [(&str, f64); 5] = [("min", 0.0), ("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)];
const PHASES: [&str; 5] = ["set_input", "submit", "queued", "compute", "latency"];

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// How long to measure, after warming up for a tenth of that
    #[arg(long, default_value = "2", value_parser = seconds)]
    seconds: Duration,
    /// Requests in flight, each on a clone of the predictor
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    in_flight: u16,
    #[command(flatten)]
    sample: SampleArguments,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub fn main(arguments: &Arguments, reporter: Reporter) -> Result<()> {
    let (predictor, sample) = arguments.sample.prepare(&arguments.model.load()?, reporter)?;
    let mut predictors = vec![predictor];
    for _ in 1..arguments.in_flight {
        predictors.push(predictors[0].try_clone()?);
    }
    measure(&predictors, &sample, arguments.seconds / 10)?;
    let start = Instant::now();
    let requests = measure(&predictors, &sample, arguments.seconds)?;
    let runs = requests.len();
    let rate = requests.len() as f64 / start.elapsed().as_secs_f64();

    let mut data = json!({ "runs": runs, "in_flight": arguments.in_flight, "runs_per_second": rate });
    let mut lines = vec![
        format!("{runs} runs, {} in flight, {rate:.1} runs/s", arguments.in_flight),
        PERCENTILES.iter().fold(format!("{:10}", "ms"), |line, (name, _)| format!("{line}{name:>11}")),
    ];
    for (index, phase) in PHASES.iter().enumerate() {
        let mut times: Vec<Duration> = requests.iter().map(|request| request[index]).collect();
        times.sort_unstable();
        let mut line = format!("{phase:10}");
        for (name, share) in PERCENTILES {
            let milliseconds = times[(share * (runs - 1) as f64).round() as usize].as_secs_f64() * 1e3;
            line += &format!("{milliseconds:>11.4}");
            data[format!("{phase}_ms")][name] = json!(milliseconds);
        }
        lines.push(line);
    }
    reporter.result(&lines, &data)
}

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
    fn finish(self, outputs: &mut [Vec<u8>]) -> Result<[Duration; 5]> {
        for (index, bytes) in outputs.iter_mut().enumerate() {
            let (_, _, output) = self.run.output_bytes(index)?;
            output.clone_into(bytes);
        }
        let latency = self.began.elapsed();
        let time = self.run.time()?;
        Ok([self.set_input, self.submit, time.queued, time.compute, latency])
    }
}

/// Keeps every predictor busy from one thread, caller's memory to caller's memory. Gives each request's [`PHASES`].
fn measure(predictors: &[Predictor], sample: &Sample, period: Duration) -> Result<Vec<[Duration; 5]>> {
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

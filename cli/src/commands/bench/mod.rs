//! `mxpred bench`.

mod clients;
mod clones;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use mxpred::runtime::{Builder, Predictor, Run};
use serde_json::{Value, json};

use crate::data::sample::{Sample, SampleArguments};
use crate::model::ModelArguments;
use crate::report::Reporter;

const PERCENTILES: [(&str, f64); 5] = [("min", 0.0), ("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)];
const CLIENTS_FOR_A_RATE: u16 = 64;

/// How long each phase of one run took.
type Times = Vec<Duration>;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// How long to measure, after warming up for a tenth of that
    #[arg(long, default_value = "2", value_parser = seconds)]
    seconds: Duration,
    /// Requests in flight, each on a clone of the predictor
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..), conflicts_with = "load")]
    in_flight: u16,
    #[command(flatten)]
    sample: SampleArguments,
    #[command(flatten)]
    load: LoadArguments,
}

/// With any of these, threads submit requests to one predictor.
#[derive(Args, Default, PartialEq)]
#[group(id = "load", multiple = true)]
#[command(next_help_heading = "Serving")]
struct LoadArguments {
    /// Threads that each submit a request, wait for its answer, and start over [default: 1, or 64 with --rate]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    clients: Option<u16>,
    /// Requests a second, arriving at random whether or not earlier ones have been answered
    #[arg(long, value_parser = rate)]
    rate: Option<f64>,
    /// Merge requests, up to this many samples [default: MXPRED_MAX_BATCH, or 1]
    #[arg(long, value_name = "SAMPLES")]
    max_batch: Option<usize>,
    /// The longest that a request waits for company [default: MXPRED_MAX_DELAY_US, or 0]
    #[arg(long, value_name = "MICROSECONDS")]
    max_delay_us: Option<u64>,
    /// Runs that compute side by side and divide the threads [default: MXPRED_PARALLEL_RUNS, or 1]
    #[arg(long, value_name = "RUNS")]
    parallel_runs: Option<usize>,
}

impl LoadArguments {
    fn apply(&self, mut builder: Builder) -> Builder {
        if let Some(samples) = self.max_batch {
            builder = builder.max_batch(samples);
        }
        if let Some(microseconds) = self.max_delay_us {
            builder = builder.max_delay(Duration::from_micros(microseconds));
        }
        if let Some(runs) = self.parallel_runs {
            builder = builder.parallel_runs(runs);
        }
        builder
    }
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

fn rate(text: &str) -> Result<f64> {
    let rate: f64 = text.parse()?;
    ensure!(rate.is_finite() && rate > 0.0, "a rate is a positive number");
    Ok(rate)
}

/// The runs of the measured period.
struct Measurement {
    heading: String,
    data: Value,
    phases: &'static [&'static str],
    runs: Vec<Times>,
    elapsed: Duration,
}

pub fn main(arguments: &Arguments, reporter: Reporter) -> Result<()> {
    let mut model = arguments.model.load()?;
    model.options = arguments.load.apply(model.options);
    let (predictor, sample) = arguments.sample.prepare(&model, reporter)?;
    let measurement = if arguments.load == LoadArguments::default() {
        measure_clones(arguments, predictor, &sample)?
    } else {
        measure_clients(arguments, &predictor, &sample)?
    };
    report(measurement, reporter)
}

fn measure_clones(arguments: &Arguments, predictor: Predictor, sample: &Sample) -> Result<Measurement> {
    let mut predictors = vec![predictor];
    for _ in 1..arguments.in_flight {
        predictors.push(predictors[0].try_clone()?);
    }
    clones::measure(&predictors, sample, arguments.seconds / 10)?;
    let start = Instant::now();
    let runs = clones::measure(&predictors, sample, arguments.seconds)?;
    let heading = format!("{} in flight", arguments.in_flight);
    let data = json!({ "in_flight": arguments.in_flight });
    Ok(Measurement { elapsed: start.elapsed(), heading, data, phases: &clones::PHASES, runs })
}

fn measure_clients(arguments: &Arguments, predictor: &Predictor, sample: &Sample) -> Result<Measurement> {
    let rate = arguments.load.rate;
    let clients = arguments.load.clients.unwrap_or(if rate.is_some() { CLIENTS_FOR_A_RATE } else { 1 });
    let load = clients::Load { predictor, sample, clients, rate };
    load.measure(arguments.seconds / 10)?;
    let batches_before = predictor.statistics().batches;
    let start = Instant::now();
    let runs = load.measure(arguments.seconds)?;
    let elapsed = start.elapsed();
    let runs_per_batch = runs.len() as f64 / (predictor.statistics().batches - batches_before) as f64;
    let arrivals = rate.map_or(String::new(), |rate| format!(", {rate} arrivals/s"));
    let heading = format!("{clients} clients{arrivals}, {runs_per_batch:.1} runs a batch");
    let data = json!({ "clients": clients, "arrivals_per_second": rate, "runs_per_batch": runs_per_batch });
    Ok(Measurement { elapsed, heading, data, phases: &clients::PHASES, runs })
}

fn report(Measurement { heading, mut data, phases, runs, elapsed }: Measurement, reporter: Reporter) -> Result<()> {
    let count = runs.len();
    let rate = count as f64 / elapsed.as_secs_f64();
    data["runs"] = json!(count);
    data["runs_per_second"] = json!(rate);
    let mut lines = vec![
        format!("{count} runs, {heading}, {rate:.1} runs/s"),
        PERCENTILES.iter().fold(format!("{:10}", "ms"), |line, (name, _)| format!("{line}{name:>11}")),
    ];
    for (index, phase) in phases.iter().enumerate() {
        let mut times: Vec<Duration> = runs.iter().map(|run| run[index]).collect();
        times.sort_unstable();
        let mut line = format!("{phase:10}");
        for (name, share) in PERCENTILES {
            let milliseconds = times[(share * (count - 1) as f64).round() as usize].as_secs_f64() * 1e3;
            line += &format!("{milliseconds:>11.4}");
            data[format!("{phase}_ms")][name] = json!(milliseconds);
        }
        lines.push(line);
    }
    reporter.result(&lines, &data)
}

/// Into the caller's memory, as a program would.
fn copy_outputs(run: &Run, outputs: &mut [Vec<u8>]) -> Result<()> {
    for (index, bytes) in outputs.iter_mut().enumerate() {
        let (_, _, output) = run.output_bytes(index)?;
        output.clone_into(bytes);
    }
    Ok(())
}

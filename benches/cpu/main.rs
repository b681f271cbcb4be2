//! Times the CPU back end on well-known architectures with random weights. `make bench` runs it.

mod layers;
mod networks;

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mxpred::backend::{Buffer, CpuIsa, Observer, Options, Plan, Precision, Run, cpu};
use mxpred::graph::{Graph, Op, eval};
use mxpred::optimize::optimize;

const USAGE: &str =
    "arguments: [NETWORK]... [--threads N] [--batch N] [--seconds S] [--avx2 | --scalar] [--bf16] [--steps]";

struct Settings {
    names: Vec<String>,
    threads: Vec<usize>,
    batch: usize,
    time: Duration,
    options: Options,
    steps: bool,
}

fn settings() -> Result<Settings, Box<dyn Error>> {
    let mut threads = vec![1, cpu::available_threads()];
    threads.dedup();
    let time = Duration::from_secs(1);
    let options = Options::default();
    let mut settings = Settings { names: Vec::new(), threads, batch: 1, time, options, steps: false };
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        let mut value = || arguments.next().ok_or(USAGE);
        match &*argument {
            "--threads" => settings.threads = vec![value()?.parse()?],
            "--batch" => settings.batch = value()?.parse()?,
            "--seconds" => settings.time = Duration::try_from_secs_f64(value()?.parse()?)?,
            "--avx2" => settings.options.cpu_isa = Some(CpuIsa::Avx2),
            "--scalar" => settings.options.cpu_isa = Some(CpuIsa::Scalar),
            "--bf16" => settings.options.precision = Precision::Bf16,
            "--steps" => settings.steps = true,
            // Cargo passes it to every benchmark.
            "--bench" => {}
            name if networks::ALL.iter().any(|(known, _)| *known == name) => settings.names.push(argument),
            _ => return Err(format!("{USAGE}; networks: {}", networks::ALL.map(|(name, _)| name).join(", ")).into()),
        }
    }
    Ok(settings)
}

struct Unobserved;

impl Observer for Unobserved {
    fn is_cancelled(&self) -> bool {
        false
    }

    fn result_ready(&self, _: usize) {}
}

/// The value that this share of the samples does not exceed.
fn quantile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share) as usize]
}

/// Two for each product in the definitions of the convolutions and the products with weights.
fn operations(graph: &Graph) -> f64 {
    let convolutions = graph.nodes.iter().filter(|node| matches!(node.op, Op::Conv(_)));
    convolutions.map(|node| (2 * node.len() * node.inputs[1].shape()[1..].iter().product::<usize>()) as f64).sum()
}

fn print_steps(plan: &dyn Plan, times: &mut [Vec<f64>]) {
    // Steps of one kind and size share a row.
    let mut rows: Vec<(String, usize, Vec<f64>)> = Vec::new();
    for (step, times) in plan.steps().iter().zip(times) {
        let label = format!("{} [{}]", step.kernel, step.layers.join(", "));
        match rows.iter_mut().find(|row| row.0 == label) {
            Some((_, count, all)) => {
                *count += 1;
                all.append(times);
            }
            None => rows.push((label, 1, std::mem::take(times))),
        }
    }
    for (label, count, times) in &mut rows {
        println!("{:9.1} us (least {:7.1}) x{count:<2} {label}", quantile(times, 0.5), quantile(times, 0.0));
    }
}

fn measure(name: &str, graph: &Graph, threads: usize, settings: &Settings) -> mxpred::Result<()> {
    let backend = cpu::open(&Options { threads, ..settings.options.clone() })?;
    let start = Instant::now();
    let plan = backend.compile(graph)?;
    let compile_ms = start.elapsed().as_secs_f64() * 1e3;
    let mut executor = plan.clone().executor()?;
    let mut input = backend.allocate(graph.inputs[0].port.byte_len())?;
    let mut rng = fastrand::Rng::with_seed(2);
    for bytes in input.host_mut()?.chunks_exact_mut(4) {
        bytes.copy_from_slice(&rng.f32().to_ne_bytes());
    }
    let inputs: [Arc<dyn Buffer>; 1] = [input.into()];
    let results = [backend.allocate(graph.outputs[0].port.byte_len())?.into()];
    let mut runs = Vec::new();
    let mut steps = vec![Vec::new(); plan.steps().len()];
    let start = Instant::now();
    while runs.len() < 5 || start.elapsed() < settings.time {
        let mut timeline = Vec::new();
        let spans = settings.steps.then_some(&mut timeline);
        runs.push(
            executor.run(Run { inputs: &inputs, results: &results, observer: &Unobserved, spans })?.as_secs_f64() * 1e3,
        );
        for (times, span) in steps.iter_mut().zip(timeline) {
            times.push(span.duration_us);
        }
    }
    // The first run touches its memory for the first time.
    let [low, median, high] = [0.1, 0.5, 0.9].map(|share| quantile(&mut runs[1..], share));
    let rate = operations(graph) / median / 1e6;
    println!("{name:13} {threads:7} {median:9.3} {low:9.3} {high:9.3} {rate:8.0} {compile_ms:10.1}");
    if settings.steps {
        print_steps(&*plan, &mut steps);
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let settings = settings()?;
    println!("network       threads median ms       10%       90%  GFLOP/s compile ms");
    for (name, make) in networks::ALL {
        if settings.names.is_empty() || settings.names.iter().any(|wanted| wanted == name) {
            let graph = optimize(make(settings.batch)?, eval::evaluate)?;
            settings.threads.iter().try_for_each(|&threads| measure(name, &graph, threads, &settings))?;
        }
    }
    Ok(())
}

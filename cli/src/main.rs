//! The `mxpred` command. It exits with 0 on success, 1 on a failure and 2 on a mistake in its arguments.

#![forbid(unsafe_code)]

mod commands;
mod data;
mod input_files;
mod model;
mod report;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use commands::{bench, devices, inspect, profile, run};
use report::Reporter;

/// Inspects, runs, times and profiles MXNet and ONNX models.
#[derive(Parser)]
#[command(name = "mxpred", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON, one object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Show a model's inputs, outputs, operators and memory, and what it uses that is unsupported
    Inspect(inspect::Arguments),
    /// Run a model on .npy or .npz files, on JPEG or PNG images, or on a folder of them
    Run(run::Arguments),
    /// Time a model on random inputs, or on those of some files
    Bench(bench::Arguments),
    /// Time each step of a model on random inputs, or on those of some files
    Profile(profile::Arguments),
    /// List the devices that models can run on
    Devices,
}

fn main() -> ExitCode {
    let Arguments { command, json } = Arguments::parse();
    let reporter = Reporter { json };
    let outcome = match command {
        Command::Inspect(arguments) => inspect::main(&arguments, reporter),
        Command::Run(arguments) => run::main(&arguments, reporter),
        Command::Bench(arguments) => bench::main(&arguments, reporter),
        Command::Profile(arguments) => profile::main(&arguments, reporter),
        Command::Devices => devices::main(reporter),
    };
    match outcome {
        Err(error) if !report::is_closed_pipe(&error) => {
            reporter.failure(&error);
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

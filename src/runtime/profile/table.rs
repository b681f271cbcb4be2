//! A profile as totals for each step.

use std::fmt::Write;

use super::Subject;
use crate::runtime::Step;

/// The time of one step or copy over all profiled runs of one predictor.
#[non_exhaustive]
#[derive(Clone, Debug)]
pub struct Row {
    /// Tells predictors apart.
    pub predictor: u64,
    /// For a copy, the kernel is `upload` or `download` and the layer is the input or output.
    pub step: Step,
    /// How many runs it took part in.
    pub runs: u64,
    /// Microseconds over all of them.
    pub total_us: f64,
    last_run: u64,
}

impl Row {
    pub(super) fn new(predictor: u64, step: Step) -> Self {
        Self { predictor, step, runs: 0, total_us: 0.0, last_run: 0 }
    }

    /// A step may come in several pieces within one run.
    pub(super) fn add(&mut self, run: u64, duration_us: f64) {
        self.runs += u64::from(std::mem::replace(&mut self.last_run, run) != run);
        self.total_us += duration_us;
    }

    /// Microseconds in one run.
    pub fn mean_us(&self) -> f64 {
        self.total_us / self.runs as f64
    }
}

pub(super) fn render(subjects: &[Subject]) -> String {
    let mut text = String::new();
    for subject in subjects {
        let rows = || subject.rows.iter().filter(|row| row.runs > 0);
        let runs = rows().map(|row| row.runs).max().unwrap_or(0);
        let total_us: f64 = rows().map(|row| row.total_us).sum();
        let width = rows().map(|row| row.step.kernel.len()).fold("kernel".len(), usize::max);
        let _ = writeln!(text, "predictor {} on {}, runs: {runs}", subject.handle, subject.device);
        let _ = writeln!(text, "{:>12} {:>6}  {:width$}  layers", "mean us", "share", "kernel");
        for row in rows() {
            let mean = row.mean_us();
            let share = 100.0 * row.total_us / total_us.max(f64::MIN_POSITIVE);
            // A model's names must not reach a terminal as control characters.
            let layers: Vec<_> = row.step.layers.iter().map(|name| name.escape_debug().to_string()).collect();
            let _ = writeln!(text, "{mean:12.1} {share:5.1}%  {:width$}  {}", row.step.kernel, layers.join(" "));
        }
        let _ = writeln!(text, "{:12.1} in all", total_us / runs.max(1) as f64);
    }
    text
}

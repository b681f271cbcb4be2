//! Collects the timelines of runs, and presents them as a table or as a trace.

mod table;
mod trace;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

pub use table::Row;

use super::planner::CompiledStage;
use super::process::delay_forks;
use super::{Device, Step};
use crate::backend::{Activity, Span};
use crate::lock::lock;

/// A trace stops growing at this many spans; the table goes on.
const TRACE_SPANS: usize = 1 << 20;

/// Stages whose rows a profile finds without looking at their steps again.
const REMEMBERED_STAGES: usize = 64;

static GLOBAL: Mutex<Option<Profiler>> = Mutex::new(None);
/// Spares unprofiled runs the lock.
static HAS_GLOBAL: AtomicBool = AtomicBool::new(false);

/// Records how long each step and copy of a run takes. Several predictors can share one, and so one time axis.
#[derive(Clone, Default)]
pub struct Profiler(Arc<Mutex<Log>>);

/// One stage of a run, as the engine reports it.
pub(super) struct Sample<'a> {
    pub device: Device,
    pub stage: &'a Arc<CompiledStage>,
    pub handle: u64,
    pub run: u64,
    pub start: Instant,
    pub spans: Vec<Span>,
}

#[derive(Default)]
struct Log {
    subjects: Vec<Subject>,
    timelines: Vec<Timeline>,
    spans: usize,
}

/// A step's kernel and layers, and how many steps of its plan before it have the same.
type RowKey = (String, Vec<Arc<str>>, usize);

/// The runs of one handle. It holds names only, so that a profile keeps no model alive.
struct Subject {
    handle: u64,
    device: Device,
    /// A step has one row for all shapes and all trips of a loop.
    rows: Vec<Row>,
    row_indices: HashMap<RowKey, usize>,
    /// For the stages that ran lately: the rows of their uploads, steps and downloads.
    stages: Vec<(Weak<CompiledStage>, Vec<usize>)>,
}

struct Timeline {
    subject: usize,
    run: u64,
    start: Instant,
    /// Each with its row.
    spans: Vec<(Span, usize)>,
}

impl Subject {
    fn add_rows(&mut self, stage: &CompiledStage) -> Vec<usize> {
        let copy = |kernel: &str, name: &str| Step { kernel: kernel.into(), layers: vec![name.into()] };
        let uploads = stage.inputs.iter().map(|port| copy("upload", &port.name));
        let results = stage.checks.iter().map(|_| "check").chain(stage.outputs.iter().map(|port| &*port.name));
        let steps = stage.plan.iter().flat_map(|plan| plan.steps()).cloned();
        let mut repeats = HashMap::new();
        let mut rows = Vec::new();
        for step in uploads.chain(steps).chain(results.map(|name| copy("download", name))) {
            let repeat = repeats.entry((step.kernel.clone(), step.layers.clone(), 0)).or_insert(0);
            let key = (step.kernel.clone(), step.layers.clone(), *repeat);
            *repeat += 1;
            let row = *self.row_indices.entry(key).or_insert(self.rows.len());
            if row == self.rows.len() {
                self.rows.push(Row::new(self.handle, step));
            }
            rows.push(row);
        }
        rows
    }

    /// Counts the sample's spans, and gives each with its row.
    fn add(&mut self, sample: &Sample) -> Vec<(Span, usize)> {
        let stage = sample.stage;
        let known = self.stages.iter().position(|(other, _)| other.as_ptr() == Arc::as_ptr(stage));
        let position = known.unwrap_or_else(|| {
            let rows = self.add_rows(stage);
            self.stages.truncate(REMEMBERED_STAGES - 1);
            self.stages.insert(0, (Arc::downgrade(stage), rows));
            0
        });
        let rows = &self.stages[position].1;
        let first_download = rows.len() - stage.checks.len() - stage.outputs.len();
        let row_of = |span: &Span| match span.activity {
            Activity::Upload(input) => rows[input],
            Activity::Step(step) => rows[stage.inputs.len() + step],
            Activity::Download(result) => rows[first_download + result],
        };
        let spans: Vec<_> = sample.spans.iter().map(|span| (*span, row_of(span))).collect();
        for (span, row) in &spans {
            self.rows[*row].add(sample.run, span.duration_us);
        }
        spans
    }
}

impl Profiler {
    /// An empty profile.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has every predictor that has no profiler of its own record in this one, or in none.
    pub fn set_global(profiler: Option<&Self>) {
        Self::change_global(|global| *global = profiler.cloned());
    }

    /// No other change, and no fork, comes between what `change` reads and what it leaves.
    pub(crate) fn change_global<T>(change: impl FnOnce(&mut Option<Self>) -> T) -> T {
        let _no_fork = delay_forks();
        let mut global = lock(&GLOBAL);
        let result = change(&mut global);
        HAS_GLOBAL.store(global.is_some(), Ordering::Relaxed);
        result
    }

    pub(super) fn global() -> Option<Self> {
        let _no_fork = HAS_GLOBAL.load(Ordering::Relaxed).then(delay_forks)?;
        lock(&GLOBAL).clone()
    }

    fn with_log<T>(&self, work: impl FnOnce(&mut Log) -> T) -> T {
        let _no_fork = delay_forks();
        work(&mut lock(&self.0))
    }

    pub(super) fn add(&self, sample: Sample) {
        self.with_log(|log| {
            let Sample { handle, device, run, start, .. } = sample;
            let subject = log.subjects.iter().rposition(|other| other.handle == handle).unwrap_or(log.subjects.len());
            if subject == log.subjects.len() {
                let (rows, row_indices, stages) = Default::default();
                log.subjects.push(Subject { handle, device, rows, row_indices, stages });
            }
            let spans = log.subjects[subject].add(&sample);
            if log.spans < TRACE_SPANS {
                log.spans += spans.len().max(1);
                log.timelines.push(Timeline { subject, run, start, spans });
            }
        });
    }

    /// Forgets the runs so far, such as those that warmed up.
    pub fn clear(&self) {
        self.with_log(|log| *log = Log::default());
    }

    /// Each step and copy that happened, by predictor and in the order of a run.
    pub fn rows(&self) -> Vec<Row> {
        self.with_log(|log| {
            log.subjects.iter().flat_map(|subject| &subject.rows).filter(|row| row.runs > 0).cloned().collect()
        })
    }

    /// The rows as text, a table for each predictor.
    pub fn table(&self) -> String {
        self.with_log(|log| table::render(&log.subjects))
    }

    /// The runs in Chrome's trace format, which Perfetto opens. Compute, uploads and downloads each have a track.
    pub fn chrome_trace(&self) -> String {
        self.with_log(|log| trace::render(log))
    }
}

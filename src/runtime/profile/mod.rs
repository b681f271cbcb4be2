//! Collects the timelines of runs, and presents them as a table or as a trace.

mod table;
mod trace;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

pub use table::Row;

use super::process::delay_forks;
use super::program::{Compiled, Network};
use super::{Device, Step};
use crate::backend::{Activity, Plan, Span};
use crate::lock::lock;

/// A trace stops growing at this many spans; the table goes on.
const TRACE_SPANS: usize = 1 << 20;

static GLOBAL: Mutex<Option<Profiler>> = Mutex::new(None);
/// Spares unprofiled runs the lock.
static HAS_GLOBAL: AtomicBool = AtomicBool::new(false);

/// Records how long each step and copy of a run takes. Several predictors can share one, and so one time axis.
#[derive(Clone, Default)]
pub struct Profiler(Arc<Mutex<Log>>);

/// One run, as the engine reports it.
pub(super) struct Sample<'a> {
    pub network: &'a Network,
    pub compiled: &'a Compiled,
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

/// A plan as run by one handle. It holds names only, so that a profile keeps no model alive.
struct Subject {
    handle: u64,
    plan: Weak<dyn Plan>,
    device: Device,
    /// The uploads, then the steps, then the downloads.
    rows: Vec<Row>,
    first_step: usize,
    first_download: usize,
}

struct Timeline {
    subject: usize,
    run: u64,
    start: Instant,
    spans: Vec<Span>,
}

impl Subject {
    fn new(sample: &Sample) -> Self {
        let Sample { network, compiled, handle, .. } = *sample;
        let copy = |kernel: &str, name: &str| Step { kernel: kernel.into(), layers: vec![name.into()] };
        let uploads = network.inputs.iter().map(|port| copy("upload", &port.name));
        let results = compiled.checks.iter().map(|_| "check").chain(compiled.outputs.iter().map(|port| &*port.name));
        let steps =
            uploads.chain(compiled.plan.steps().iter().cloned()).chain(results.map(|name| copy("download", name)));
        Self {
            handle,
            plan: Arc::downgrade(&compiled.plan),
            device: network.origin.device,
            rows: steps.map(|step| Row::new(handle, step)).collect(),
            first_step: network.inputs.len(),
            first_download: network.inputs.len() + compiled.plan.steps().len(),
        }
    }

    fn row_of(&self, activity: Activity) -> usize {
        match activity {
            Activity::Upload(input) => input,
            Activity::Step(step) => self.first_step + step,
            Activity::Download(result) => self.first_download + result,
        }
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
            let plan = Arc::downgrade(&sample.compiled.plan);
            let known =
                log.subjects.iter().rposition(|other| other.handle == sample.handle && other.plan.ptr_eq(&plan));
            let index = known.unwrap_or_else(|| {
                log.subjects.push(Subject::new(&sample));
                log.subjects.len() - 1
            });
            let subject = &mut log.subjects[index];
            for span in &sample.spans {
                let row = subject.row_of(span.activity);
                subject.rows[row].add(sample.run, span.duration_us);
            }
            if log.spans < TRACE_SPANS {
                log.spans += sample.spans.len().max(1);
                log.timelines.push(Timeline {
                    subject: index,
                    run: sample.run,
                    start: sample.start,
                    spans: sample.spans,
                });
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

//! A profile in Chrome's trace event format: a process for each predictor, with tracks for compute and copies.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};

use super::Log;
use crate::backend::Activity;
use crate::sorting;

/// Spans on one track must not overlap, so each kind of activity gets as many lanes as it needs.
#[derive(Default)]
struct Lanes {
    ends_us: Vec<f64>,
}

impl Lanes {
    /// The first lane that is free at `start_us`, and whether it is new.
    fn place(&mut self, start_us: f64, end_us: f64) -> (usize, bool) {
        let free = self.ends_us.iter().position(|&end| end <= start_us);
        let lane = free.unwrap_or(self.ends_us.len());
        self.ends_us.resize(self.ends_us.len().max(lane + 1), 0.0);
        self.ends_us[lane] = end_us;
        (lane, free.is_none())
    }
}

const KINDS: [&str; 3] = ["upload", "compute", "download"];

fn kind_of(activity: Activity) -> usize {
    match activity {
        Activity::Upload(_) => 0,
        Activity::Step(_) => 1,
        Activity::Download(_) => 2,
    }
}

pub(super) fn render(log: &Log) -> String {
    let origin = log.timelines.iter().map(|timeline| timeline.start).min();
    let mut spans = Vec::with_capacity(log.spans);
    for timeline in &log.timelines {
        let offset_us = (timeline.start - origin.unwrap_or(timeline.start)).as_secs_f64() * 1e6;
        spans.extend(timeline.spans.iter().map(|(span, row)| (offset_us + span.start_us, timeline, span, *row)));
    }
    let spans = sorting::sorted(spans, |a, b| a.0.total_cmp(&b.0));
    let first_us = spans.first().map_or(0.0, |span| span.0);

    let mut text = String::from("{\"traceEvents\":[");
    let mut separator = "";
    let mut emit = |event: Value| {
        let _ = write!(text, "{}\n{event}", std::mem::replace(&mut separator, ","));
    };
    for subject in &log.subjects {
        let name = format!("predictor {} on {}", subject.handle, subject.device);
        emit(json!({"ph": "M", "name": "process_name", "pid": subject.handle, "args": {"name": name}}));
    }
    let mut tracks: HashMap<_, Lanes> = HashMap::new();
    for (start_us, timeline, span, row) in spans {
        let subject = &log.subjects[timeline.subject];
        let pid = subject.handle;
        let kind = kind_of(span.activity);
        let step = &subject.rows[row].step;
        // Whole nanoseconds, so that rounding cannot make neighbours overlap.
        let [start, end] = [start_us, start_us + span.duration_us].map(|us| ((us - first_us) * 1e3).round() / 1e3);
        let (lane, is_new) = tracks.entry((pid, kind)).or_default().place(start, end);
        let tid = 1 + lane * KINDS.len() + kind;
        if is_new {
            emit(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": KINDS[kind]}}));
        }
        let layers: Vec<&str> = step.layers.iter().map(|name| &**name).collect();
        emit(json!({
            "ph": "X", "cat": KINDS[kind], "name": layers.first().unwrap_or(&&*step.kernel), "pid": pid, "tid": tid,
            "ts": start, "dur": ((end - start) * 1e3).round() / 1e3,
            "args": {"kernel": step.kernel, "layers": layers, "run": timeline.run},
        }));
    }
    text + "\n]}\n"
}

//! One instance of a model, which answers a batch of the server's requests at a time.

use mxpred::Result;
use mxpred::runtime::{Device, Predictor, Run};

use crate::model::{ServedModel, output_index};
use crate::request::{Input, Request, Response};
use crate::status::{caught, check, log};
use crate::sys;

pub struct Instance {
    raw: *mut sys::Instance,
    predictor: Predictor,
    has_batches: bool,
    scalars: Vec<String>,
}

/// The clock that the server's statistics go by.
fn now_ns() -> u64 {
    let mut time = libc::timespec::default();
    // SAFETY: the pointer is to a live value.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Instance {
    /// # Safety
    /// `raw` outlives the result.
    pub unsafe fn new(raw: *mut sys::Instance, model: &ServedModel, device: Device) -> Result<Self> {
        let predictor = model.predictor(device)?;
        Ok(Self { raw, predictor, has_batches: model.config.has_batches(), scalars: model.file.scalar_inputs.clone() })
    }

    /// Gives the run, and the request's number of samples.
    fn submit(&self, request: &Request) -> Result<(Run, usize)> {
        let mut inputs = request.inputs()?;
        let samples = inputs.first().and_then(|input| input.shape.first().copied()).filter(|_| self.has_batches);
        for input in &mut inputs {
            if input.shape == [1] && self.scalars.iter().any(|name| *name == input.name) {
                input.shape.clear();
            }
        }
        let tensors: Vec<_> = inputs.iter().map(Input::tensor).collect();
        Ok((self.predictor.submit(&tensors, None)?, samples.unwrap_or(1)))
    }

    /// Each request becomes one of the library's, which merges those that it can and lets a bad one fail alone.
    pub fn execute(&self, requests: Vec<Request>) {
        let start = now_ns();
        let runs: Vec<_> = requests.iter().map(|request| caught(|| self.submit(request))).collect();
        let samples = runs.iter().flatten().map(|&(_, samples)| samples as u64).sum();
        log(self.predictor.flush());
        let compute_start = now_ns();
        let mut compute_end = compute_start;
        for (request, run) in requests.into_iter().zip(runs) {
            let run = run.and_then(|(run, _)| run.wait().map(|()| run));
            compute_end = now_ns();
            let sent = request.respond(|response| self.fill(response, &request, &run?));
            let has_succeeded = sent == Ok(true);
            log(sent.map(drop));
            // SAFETY: the instance and the request are live.
            log(unsafe {
                let report = sys::TRITONBACKEND_ModelInstanceReportStatistics;
                check(report(self.raw, request.raw(), has_succeeded, start, compute_start, compute_end, now_ns()))
            });
        }
        // SAFETY: the instance is live.
        log(unsafe {
            let report = sys::TRITONBACKEND_ModelInstanceReportBatchStatistics;
            check(report(self.raw, samples, start, compute_start, compute_end, now_ns()))
        });
    }

    fn fill(&self, response: &Response, request: &Request, run: &Run) -> Result<()> {
        for name in request.wanted_outputs()? {
            let (dtype, shape, bytes) = run.output_bytes(output_index(&self.predictor, &name.to_string_lossy())?)?;
            let shape = if shape.is_empty() { &[1] } else { shape };
            response.add_output(name, dtype, shape, bytes)?;
        }
        Ok(())
    }
}

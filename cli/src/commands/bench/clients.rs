//! Threads that submit requests to one predictor, as a server's do.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mxpred::runtime::Predictor;

use super::{Times, copy_outputs};
use crate::data::sample::Sample;

pub const PHASES: [&str; 4] = ["submit", "queued", "compute", "latency"];

/// The moments at which requests arrive: a Poisson process.
struct Arrivals {
    per_second: f64,
    rng: fastrand::Rng,
    next: Duration,
}

impl Arrivals {
    fn take(&mut self) -> Duration {
        let due = self.next;
        let gap = -(1.0 - self.rng.f64()).ln() / self.per_second;
        self.next = due.saturating_add(Duration::try_from_secs_f64(gap).unwrap_or(Duration::MAX));
        due
    }
}

pub struct Load<'a> {
    pub predictor: &'a Predictor,
    pub sample: &'a Sample,
    pub clients: u16,
    /// Requests a second. Without it, each client asks again as soon as it has its answer.
    pub rate: Option<f64>,
}

impl Load<'_> {
    /// Gives each request's [`PHASES`].
    pub fn measure(&self, period: Duration) -> Result<Vec<Times>> {
        let rng = fastrand::Rng::with_seed(0);
        let arrivals = self.rate.map(|per_second| Mutex::new(Arrivals { per_second, rng, next: Duration::ZERO }));
        let start = Instant::now();
        let times = thread::scope(|scope| {
            let serve = || self.be_a_client(arrivals.as_ref(), start, period);
            let clients: Vec<_> =
                (0..self.clients).map(|_| thread::Builder::new().spawn_scoped(scope, serve)).collect();
            let mut times = Vec::new();
            for client in clients {
                times.extend(client.context("cannot start a client")?.join().expect("a client does not panic")?);
            }
            anyhow::Ok(times)
        })?;
        // The quiet after the last arrival belongs to the period too.
        thread::sleep(period.saturating_sub(start.elapsed()));
        Ok(times)
    }

    fn be_a_client(&self, arrivals: Option<&Mutex<Arrivals>>, start: Instant, period: Duration) -> Result<Vec<Times>> {
        let inputs = self.sample.tensors();
        let mut outputs = vec![Vec::new(); self.predictor.outputs().len()];
        let mut times = Vec::new();
        while times.is_empty() || start.elapsed() < period {
            let due = arrivals.map_or(start.elapsed(), |it| it.lock().expect("nothing panics under it").take());
            if arrivals.is_some() && due > period {
                break;
            }
            thread::sleep(due.saturating_sub(start.elapsed()));
            let began = Instant::now();
            let run = self.predictor.submit(&inputs, None)?;
            let submit = began.elapsed();
            copy_outputs(&run, &mut outputs)?;
            // From when it was due, so that waiting for a free client counts, as it would for a user.
            let latency = start.elapsed() - due;
            let time = run.time()?;
            times.push(vec![submit, time.queued, time.compute, latency]);
        }
        Ok(times)
    }
}

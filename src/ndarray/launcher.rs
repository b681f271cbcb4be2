//! Queues runs on the values of arrays.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::Result;
use crate::lock::lock;
use crate::runtime::{Builder, Port, Predictor, Run, Tensor};

/// How many of a launcher's runs may be unfinished before it waits.
const MOST_UNFINISHED: usize = 4;
/// The launcher waits for runs and never for callbacks, which may themselves launch. So these get places of their own.
const QUEUE_DEPTH: usize = 1024;

type Waiter = Box<dyn FnOnce(Result<()>) + Send>;

/// What an array holds at one moment.
#[derive(Clone)]
pub enum Value {
    Tensor(Tensor),
    Output(Arc<Writer>, usize),
}

impl Value {
    /// Waits for its writer.
    pub fn tensor(&self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor.clone()),
            Self::Output(writer, index) => writer.run.output_tensor(*index),
        }
    }
}

/// A run whose outputs are the values of arrays.
pub struct Writer {
    pub run: Run,
    /// Dropping it would cancel the run.
    _predictor: Arc<Predictor>,
    /// Who is to hear of the run's end; `None` once they have.
    waiters: Mutex<Option<Vec<Waiter>>>,
}

impl Writer {
    /// Calls `waiter` on a thread of the library's when the run has finished, or at once if others have been told.
    pub fn then(self: &Arc<Self>, waiter: Waiter) -> Result<()> {
        let mut guard = lock(&self.waiters);
        let Some(waiters) = &mut *guard else {
            drop(guard);
            waiter(self.run.wait());
            return Ok(());
        };
        if waiters.is_empty() {
            let writer = self.clone();
            self.run.then(move |run| {
                let waiters = lock(&writer.waiters).take();
                for waiter in waiters.into_iter().flatten() {
                    waiter(run.wait());
                }
            })?;
        }
        waiters.push(waiter);
        Ok(())
    }
}

pub struct Launcher {
    predictor: Arc<Predictor>,
    /// Oldest first.
    unfinished: VecDeque<Run>,
}

impl Launcher {
    pub fn new(builder: Builder) -> Result<Self> {
        Ok(Self { predictor: Arc::new(builder.queue_depth(QUEUE_DEPTH).build()?), unfinished: VecDeque::new() })
    }

    pub fn inputs(&self) -> &[Port] {
        self.predictor.inputs()
    }

    pub fn outputs(&self) -> &[Port] {
        self.predictor.outputs()
    }

    /// Queues a run on a value for each of the first inputs.
    pub fn launch(&mut self, values: &[Value]) -> Result<Arc<Writer>> {
        self.unfinished.retain(|run| !run.is_ready());
        if self.unfinished.len() >= MOST_UNFINISHED {
            // Its failure is for its readers.
            let _ = self.unfinished[0].wait();
        }
        for (port, value) in self.predictor.inputs().iter().zip(values) {
            match value {
                Value::Tensor(tensor) => self.predictor.set_input_bytes(&port.name, tensor.bytes()),
                Value::Output(writer, index) => self.predictor.set_input_from_run(&port.name, &writer.run, *index),
            }?;
        }
        let run = self.predictor.try_forward()?;
        self.unfinished.push_back(run.clone());
        Ok(Arc::new(Writer { run, _predictor: self.predictor.clone(), waiters: Mutex::new(Some(Vec::new())) }))
    }
}

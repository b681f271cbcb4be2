//! A network of single bytes: input `x` gives the outputs `x + 1`, early, and `x + 2`. Its shape may be any of one element.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use crate::backend::{self, Backend, Buffer, Executor, Observer, Plan, Step};
use crate::graph::{Builder, Graph};
use crate::import::{self, InputSpec, Lowerer, Opened, OutputSpec, Request, Signature, Stage};
use crate::runtime::network::Origin;
use crate::runtime::settings::Serving;
use crate::runtime::{Device, Port, Predictor, Run, Summary, Tensor, TensorRef};
use crate::{DType, Result};

/// The input that fails the network's check.
pub const FORBIDDEN: u8 = 200;

/// Is called in each run, between its two outputs.
type Midway = dyn Fn(&dyn Observer) + Send + Sync;

#[derive(Clone)]
struct Mock(Arc<Midway>);

struct Byte(Arc<AtomicU8>);

fn cell(buffer: &Arc<dyn Buffer>) -> &AtomicU8 {
    &(&**buffer as &dyn Any).downcast_ref::<Byte>().unwrap().0
}

impl Buffer for Byte {
    fn capacity(&self) -> usize {
        1
    }

    fn resize(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn host(&self) -> Option<&[u8]> {
        None
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.store(bytes[0], Relaxed);
        Ok(())
    }

    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        bytes[0] = self.0.load(Relaxed);
        Ok(())
    }
}

impl Executor for Mock {
    fn switch_to(&mut self, _: &Arc<dyn Plan>) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, run: backend::Run<'_>) -> Result<Duration> {
        let x = || cell(&run.inputs[0]).load(Relaxed);
        for (index, value) in [u8::from(x() == FORBIDDEN), x() + 1].into_iter().enumerate() {
            cell(&run.results[index]).store(value, Relaxed);
            run.observer.result_ready(index);
        }
        self.0(run.observer);
        ensure!(!run.observer.is_cancelled(), Cancelled, "stopped");
        // The input is read again, which shows if it was overwritten meanwhile.
        cell(&run.results[2]).store(x() + 2, Relaxed);
        run.observer.result_ready(2);
        Ok(Duration::from_secs(7))
    }
}

impl Plan for Mock {
    fn steps(&self) -> &[Step] {
        &[]
    }

    fn arena_bytes(&self) -> usize {
        0
    }

    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>> {
        Ok(Box::new(Self::clone(&self)))
    }
}

impl Backend for Mock {
    fn compile(&self, _: &Graph) -> Result<Arc<dyn Plan>> {
        Ok(Arc::new(self.clone()))
    }

    fn allocate(&self, _: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(Byte(Arc::default())))
    }

    fn accepts(&self, _: &dyn Buffer) -> bool {
        true
    }

    /// Device memory is an `AtomicU8` in an `Arc`.
    fn bind(&self, address: u64, _: usize) -> Result<Box<dyn Buffer>> {
        let pointer = std::ptr::with_exposed_provenance::<AtomicU8>(address as usize);
        // SAFETY: the tests bind only what `Arc::as_ptr` gave them, while they hold that `Arc`.
        unsafe {
            Arc::increment_strong_count(pointer);
            Ok(Box::new(Byte(Arc::from_raw(pointer))))
        }
    }
}

impl Lowerer for Mock {
    /// Only the graph's ports count, since the mock's plan is made by hand.
    fn first_stage(self: Arc<Self>, shapes: &[&[usize]]) -> Result<Stage> {
        let builder = Builder::new();
        let x = builder.input("x", DType::U8, shapes[0], None)?;
        builder.check(&x, "forbidden")?;
        builder.output("early", &x)?;
        builder.output("late", &x)?;
        Ok(Stage { graph: builder.finish(), layer_count: 0, sequel: None })
    }
}

impl import::Model for Mock {
    fn open(self: Arc<Self>, _: &Request) -> Result<Opened> {
        let port = |name: &str| Port { name: name.into(), dtype: DType::U8, shape: vec![1] };
        let input = InputSpec {
            port: port("x"),
            has_shape: true,
            fixed_sizes: None,
            follows_source: true,
            is_read: true,
            initial: None,
        };
        let outputs = ["early", "late"].map(|name| OutputSpec { port: port(name), has_shape: true });
        let signature = Signature { inputs: vec![input], outputs: outputs.into(), draws_random_numbers: false };
        Ok(Opened { signature, first_stage: Some(self.clone().first_stage(&[&[1]])?), lowerer: self })
    }

    fn weight(&self, _: &str) -> Option<&Tensor> {
        None
    }

    fn summary(&self) -> Summary {
        Summary::default()
    }
}

pub fn predictor(device: Device, depth: usize, midway: impl Fn(&dyn Observer) + Send + Sync + 'static) -> Predictor {
    let mock = Arc::new(Mock(Arc::new(midway)));
    let origin = Origin {
        model: mock.clone(),
        backend: mock,
        fold_cache: Arc::default(),
        device,
        threads: 1,
        serving: Serving { queue_depth: depth, ..Serving::default() },
        seed: None,
    };
    Predictor::compile(origin, Request::default()).unwrap()
}

/// A predictor whose runs take no time.
pub fn instant(depth: usize) -> Predictor {
    predictor(Device::Cpu, depth, |_| ())
}

pub fn set(predictor: &Predictor, x: u8) -> &Predictor {
    predictor.set_input("x", &[x]).unwrap();
    predictor
}

pub fn request(predictor: &Predictor, x: u8) -> Run {
    predictor.submit(&[TensorRef::new("x", &[1], &[x])], None).unwrap()
}

pub fn read(run: &Run, output: usize) -> Result<u8> {
    Ok(run.output::<u8>(output)?[0])
}

//! Real graphs on the reference back end, with a look at each computation. Inputs are `x`, of any number of rows, and
//! one number `offset`.

use std::sync::Arc;
use std::time::Duration;

use crate::backend::{self, Backend, Buffer, Executor, Observer, Plan, Step};
use crate::graph::{Builder, Graph, Value};
use crate::import::{self, InputSpec, Lowerer, Opened, OutputSpec, Request, Signature, Stage};
use crate::runtime::network::Origin;
use crate::runtime::settings::Serving;
use crate::runtime::{Device, Port, Predictor, Run, Summary, Tensor, TensorRef};
use crate::{DType, ErrorCode, Result};

/// The row that fails the network's check.
pub const BAD: i64 = -1;

/// Gives `y` for `x`, to which the offset is then added.
pub type Network = fn(&Value) -> Result<Value>;
/// Is shown all of `x` before each computation.
type Watcher = dyn Fn(&[i64], &dyn Observer) + Send + Sync;

pub fn doubled(x: &Value) -> Result<Value> {
    x.mul(2)
}

struct Model(Network);

impl Lowerer for Model {
    fn first_stage(self: Arc<Self>, shapes: &[&[usize]]) -> Result<Stage> {
        let builder = Builder::new();
        let x = builder.input("x", DType::I64, shapes[0], None)?;
        let offset = builder.input("offset", DType::I64, &[], None)?;
        builder.check(&x.equal(BAD)?, "a bad row")?;
        builder.output("y", &self.0(&x)?.add(offset)?)?;
        Ok(Stage { graph: builder.finish(), layer_count: 0, sequel: None })
    }
}

impl import::Model for Model {
    fn open(self: Arc<Self>, _: &Request) -> Result<Opened> {
        let port = |name: &str, shape: &[usize]| Port { name: name.into(), dtype: DType::I64, shape: shape.into() };
        let input = |port: Port| InputSpec {
            initial: Tensor::from_slice(&port.shape, &[0i64]).ok(),
            port,
            has_shape: true,
            fixed_sizes: None,
            follows_source: true,
            is_read: true,
        };
        let inputs = vec![input(port("x", &[1])), input(port("offset", &[]))];
        let outputs = vec![OutputSpec { port: port("y", &[1]), has_shape: true }];
        let signature = Signature { inputs, outputs, draws_random_numbers: false };
        Ok(Opened { signature, first_stage: Some(self.clone().first_stage(&[&[1]])?), lowerer: self })
    }

    fn weight(&self, _: &str) -> Option<&Tensor> {
        None
    }

    fn summary(&self) -> Summary {
        Summary::default()
    }
}

/// A back end, or one of its plans.
struct Watched<T: ?Sized>(Arc<T>, Arc<Watcher>);

impl Backend for Watched<dyn Backend> {
    fn compile(&self, graph: &Graph) -> Result<Arc<dyn Plan>> {
        Ok(Arc::new(Watched(self.0.compile(graph)?, self.1.clone())))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        self.0.allocate(bytes)
    }

    fn accepts(&self, buffer: &dyn Buffer) -> bool {
        self.0.accepts(buffer)
    }
}

impl Plan for Watched<dyn Plan> {
    fn steps(&self) -> &[Step] {
        &[]
    }

    fn arena_bytes(&self) -> usize {
        0
    }

    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>> {
        Ok(Box::new(self))
    }
}

impl Executor for Arc<Watched<dyn Plan>> {
    fn switch_to(&mut self, plan: &Arc<dyn Plan>) -> Result<()> {
        let plan: Arc<dyn std::any::Any + Send + Sync> = plan.clone();
        *self = plan.downcast().unwrap();
        Ok(())
    }

    fn run(&mut self, run: backend::Run<'_>) -> Result<Duration> {
        self.1(bytemuck::cast_slice(run.inputs[0].host().unwrap()), run.observer);
        self.0.clone().executor()?.run(run)
    }
}

pub fn predictor(
    serving: Serving,
    network: Network,
    watcher: impl Fn(&[i64], &dyn Observer) + Send + Sync + 'static,
) -> Predictor {
    let reference = backend::open(backend::Device::Reference, &backend::Options::default()).unwrap();
    let origin = Origin {
        model: Arc::new(Model(network)),
        backend: Arc::new(Watched(reference, Arc::new(watcher))),
        fold_cache: Arc::default(),
        device: Device::Reference,
        threads: 1,
        serving,
        seed: None,
    };
    Predictor::compile(origin, Request::default()).unwrap()
}

pub fn submit(predictor: &Predictor, x: &[i64]) -> Run {
    predictor.submit(&[TensorRef::new("x", &[x.len()], x)], None).unwrap()
}

pub fn answer(run: &Run) -> Result<Vec<i64>, ErrorCode> {
    run.wait().and_then(|()| run.output(0)).map_err(|error| error.code())
}

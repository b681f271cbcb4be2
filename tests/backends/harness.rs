//! Builds small networks with seeded data, runs them, and compares.

use std::cell::RefCell;
use std::sync::Arc;

use fastrand::Rng;
use mxpred::backend::{self, Backend, Buffer, CpuIsa, Device, Observer, Options, Plan, Run};
use mxpred::graph::{Builder, DType, Graph, Tensor, Value};
use mxpred::{Result, optimize::optimize};

/// A back end with its options.
#[derive(Clone, Debug)]
pub struct Subject {
    pub device: Device,
    pub options: Options,
}

impl Subject {
    pub fn reference() -> Self {
        Self { device: Device::Reference, options: Options::default() }
    }

    /// Each family of kernels, alternating between one thread and several.
    pub fn cpus() -> Vec<Self> {
        let families = backend::cpu::available_isas().into_iter();
        let subject = |(isa, threads): (CpuIsa, usize)| Self {
            device: Device::Cpu,
            options: Options { cpu_isa: Some(isa), threads, ..Options::default() },
        };
        families.rev().zip([3, 1].into_iter().cycle()).map(subject).collect()
    }

    pub fn gpus() -> Vec<Self> {
        let cache_dir = Some(std::env::temp_dir().join("mxpred-tests"));
        vec![Self { device: Device::Cuda, options: Options { cache_dir, threads: 4, ..Options::default() } }]
    }

    /// The results of the second of two runs, which meets whatever the first left behind.
    pub fn run(&self, graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let backend = backend::open(self.device, &self.options)?;
        self.run_plan(&*backend, backend.compile(graph)?, graph, inputs)
    }

    pub fn run_plan(
        &self,
        backend: &dyn Backend,
        plan: Arc<dyn Plan>,
        graph: &Graph,
        inputs: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        let mut executor = plan.executor()?;
        let filled = |bytes: &[u8]| -> Result<Arc<dyn Buffer>> {
            let mut buffer = backend.allocate(bytes.len())?;
            buffer.write(bytes).map(|()| buffer.into())
        };
        let inputs = inputs.iter().map(|input| filled(input.bytes())).collect::<Result<Vec<_>>>()?;
        let poisoned = graph.outputs.iter().map(|output| filled(&vec![0x7b; output.port.byte_len()]));
        let results = poisoned.collect::<Result<Vec<_>>>()?;
        for _ in 0..if self.device == Device::Reference { 1 } else { 2 } {
            executor.run(Run { inputs: &inputs, results: &results, observer: &Patient, spans: None })?;
        }
        let outputs = graph.outputs.iter().map(|output| &output.port).zip(&results);
        outputs.map(|(port, buffer)| Tensor::build(port.dtype, &port.shape, |bytes| buffer.read(bytes))).collect()
    }
}

pub struct Patient;

impl Observer for Patient {
    fn is_cancelled(&self) -> bool {
        false
    }

    fn result_ready(&self, _: usize) {}
}

/// A network under construction, with the data for its inputs.
pub struct Net {
    pub builder: Builder,
    pub rng: RefCell<Rng>,
    inputs: RefCell<Vec<Tensor>>,
}

impl Net {
    pub fn new(seed: u64) -> Self {
        Self { builder: Builder::new(), rng: Rng::with_seed(seed).into(), inputs: RefCell::default() }
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.rng.borrow_mut().usize(..choices.len())]
    }

    pub fn between(&self, low: usize, high: usize) -> usize {
        self.rng.borrow_mut().usize(low..=high)
    }

    pub fn uniform(&self, dtype: DType, shape: &[usize], low: f64, high: f64) -> Tensor {
        Tensor::from_fn(dtype, shape, |_| low + (high - low) * self.rng.borrow_mut().f64()).unwrap()
    }

    pub fn fed(&self, tensor: Tensor) -> Value {
        let name = format!("input{}", self.inputs.borrow().len());
        let value = self.builder.input(&name, tensor.dtype(), tensor.shape(), None).unwrap();
        self.inputs.borrow_mut().push(tensor);
        value
    }

    pub fn input(&self, shape: &[usize]) -> Value {
        self.fed(self.uniform(DType::F32, shape, -1.0, 1.0))
    }

    pub fn weights(&self, shape: &[usize]) -> Value {
        self.builder.constant(self.uniform(DType::F32, shape, -0.5, 0.5)).unwrap()
    }

    /// The graph with these outputs, and its inputs.
    pub fn finish(self, outputs: &[Value]) -> (Graph, Vec<Tensor>) {
        outputs.iter().try_for_each(|value| self.builder.output("output", value).map(drop)).unwrap();
        (self.builder.finish(), self.inputs.into_inner())
    }
}

pub fn optimized(graph: Graph) -> Graph {
    optimize(graph, backend::evaluate_constant).unwrap()
}

/// Holds the subjects to the reference on the network that `build` makes from each seed.
pub fn check(subjects: &[Subject], seeds: u64, build: impl Fn(&Net) -> Result<Vec<Value>>) {
    for seed in 0..seeds {
        let net = Net::new(seed);
        let outputs = build(&net).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        let (graph, inputs) = net.finish(&outputs);
        let expected = Subject::reference().run(&graph, &inputs).unwrap();
        let graph = optimized(graph);
        for subject in subjects {
            let place = format!("seed {seed} on {:?} {:?}", subject.device, subject.options.cpu_isa);
            let actual = subject.run(&graph, &inputs).unwrap_or_else(|error| panic!("{place}: {error}"));
            for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                assert_close(actual, expected, &format!("{place}, output {index}"));
            }
        }
    }
}

/// Integers must be equal. Each float is judged against its own size plus the typical one.
pub fn assert_close(actual: &Tensor, expected: &Tensor, place: &str) {
    assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()), "{place}");
    let tolerance = match expected.dtype() {
        DType::F16 => 2e-3,
        DType::F32 => 1e-4,
        DType::F64 => 1e-10,
        _ => 0.0,
    };
    assert_within(tolerance, actual, expected, place);
}

pub fn assert_within(tolerance: f64, actual: &Tensor, expected: &Tensor, place: &str) {
    let mut sizes: Vec<f64> = expected.scalars().map(|x| x.as_f64().abs()).filter(|x| x.is_finite()).collect();
    sizes.sort_by(f64::total_cmp);
    let typical = sizes.get(sizes.len() * 9 / 10).map_or(1.0, |size| size.max(0.1));
    for (index, (got, want)) in actual.scalars().zip(expected.scalars()).enumerate() {
        let a = got.as_f64();
        let b = want.as_f64();
        let close =
            got == want || a.is_nan() && b.is_nan() || b.is_finite() && (a - b).abs() < tolerance * (b.abs() + typical);
        assert!(close, "{place}: element {index} of {expected:?} is {got:?}, expected {want:?}");
    }
}

/// Declares functions of `&[Subject]` as tests of the optimiser alone, of the CPU and of the GPU.
macro_rules! on_every_backend {
    ($($name:ident),+ $(,)?) => {
        mod optimized_reference {
            $(#[test] fn $name() { super::$name(&[crate::harness::Subject::reference()]) })+
        }
        mod cpu {
            $(#[test] fn $name() { super::$name(&crate::harness::Subject::cpus()) })+
        }
        mod gpu {
            $(#[test] #[ignore = "needs a GPU"] fn $name() { super::$name(&crate::harness::Subject::gpus()) })+
        }
    };
}

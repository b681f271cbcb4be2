//! Buffers, graphs and profiles, on a GPU.

use std::cell::RefCell;
use std::sync::Arc;

use mxpred::ErrorCode;
use mxpred::backend::{self, Activity, Backend, Buffer, Device, Observer, Options, Run};
use mxpred::graph::Graph;

use crate::harness::{Net, Patient, Subject, optimized};

fn open(lazy_outputs: Vec<usize>) -> Arc<dyn Backend> {
    backend::open(Device::Cuda, &Options { lazy_outputs, ..Subject::gpus().remove(0).options }).unwrap()
}

/// `x + 1`, and then `2 * (x + 1)` backwards.
fn two_outputs(len: usize) -> Graph {
    let net = Net::new(0);
    let first = net.input(&[len]).add(1.0).unwrap();
    let second = first.flip(0).unwrap().mul(2.0).unwrap();
    optimized(net.finish(&[first, second]).0)
}

fn filled(backend: &dyn Backend, len: usize, value: f32) -> Arc<dyn Buffer> {
    let mut buffer = backend.allocate(4 * len).unwrap();
    buffer.write(bytemuck::cast_slice(&vec![value; len])).unwrap();
    buffer.into()
}

fn holds(buffer: &dyn Buffer, len: usize, value: f32) -> bool {
    let mut values = vec![f32::NAN; len];
    buffer.read(bytemuck::cast_slice_mut(&mut values)).unwrap();
    values.iter().all(|&x| x == value)
}

#[test]
#[ignore = "needs a GPU"]
fn runs_follow_their_buffers_small_and_large() {
    for (len, lazy_outputs) in [(5, vec![]), (5, vec![0]), (700_001, vec![]), (700_001, vec![0])] {
        let backend = open(lazy_outputs);
        let mut executor = backend.compile(&two_outputs(len)).unwrap().executor().unwrap();
        let mut input: Arc<dyn Buffer> = backend.allocate(4 * len).unwrap().into();
        assert!(holds(&*input, len, 0.0));
        // More sets than there are graphs, each run feeding the next.
        let mut kept = Vec::new();
        for round in 1..12 {
            let results = [(); 2].map(|()| filled(&*backend, len, -1.0));
            executor.run(Run { inputs: &[input], results: &results, observer: &Patient, spans: None }).unwrap();
            assert!(holds(&*results[0], len, round as f32) && holds(&*results[1], len, 2.0 * round as f32));
            input = results[0].clone();
            kept.push(results);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_early_result_is_announced_and_profiled() {
    struct Listener(RefCell<Vec<usize>>);
    impl Observer for Listener {
        fn is_cancelled(&self) -> bool {
            false
        }

        fn result_ready(&self, index: usize) {
            self.0.borrow_mut().push(index);
        }
    }
    let backend = open(Vec::new());
    let len = 100_000;
    let listener = Listener(RefCell::default());
    let mut spans = Vec::new();
    let mut executor = backend.compile(&two_outputs(len)).unwrap().executor().unwrap();
    let inputs = [filled(&*backend, len, 1.0)];
    let results = [(); 2].map(|()| filled(&*backend, len, 0.0));
    executor.run(Run { inputs: &inputs, results: &results, observer: &listener, spans: Some(&mut spans) }).unwrap();
    assert_eq!(*listener.0.borrow(), [0]);
    let expected =
        [Activity::Upload(0), Activity::Step(0), Activity::Step(1), Activity::Download(0), Activity::Download(1)];
    assert_eq!(spans.iter().map(|span| span.activity).collect::<Vec<_>>(), expected);
    assert!(spans[1].start_us < spans[2].start_us && spans.iter().all(|span| span.duration_us > 0.0), "{spans:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_chain_of_kernels_needs_little_stack() {
    let build_and_run = || {
        let net = Net::new(0);
        let sums = (0..9000).try_fold(net.input(&[2, 3]), |x, _| x.softmax(1, false)).unwrap();
        let (graph, inputs) = net.finish(&[sums]);
        let results = Subject::gpus()[0].run(&optimized(graph), &inputs).unwrap();
        assert!(results[0].elements::<f32>().iter().all(|x| (x - 1.0 / 3.0).abs() < 1e-6));
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(build_and_run).unwrap().join().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn memory_is_refused_clearly_and_given_back() {
    let total = backend::gpus()[0].memory_bytes as usize;
    let backend = open(Vec::new());
    let error = backend.allocate(total + 1).err().unwrap();
    assert!(error.code() == ErrorCode::OutOfMemory && error.message().contains("GPU memory"), "{error}");
    for _ in 0..10 {
        backend.allocate(total / 8).unwrap();
    }
    let missing = backend::open(Device::Cuda, &Options { device_id: 99, ..Options::default() }).err().unwrap();
    assert!(missing.message().contains("no GPU number 99"), "{missing}");
    assert_eq!(backend.bind(0x1000, 16).err().unwrap().code(), ErrorCode::InvalidArgument);
}

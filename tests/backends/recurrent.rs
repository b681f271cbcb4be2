//! Recurrent layers.

use std::cell::Cell as Counter;
use std::sync::Arc;

use mxpred::backend::{self, Buffer, Observer, Run};
use mxpred::graph::{Cell, DType, GateActivation, GateFunction, Graph, MemoryClip, Recurrent, Value};
use mxpred::{ErrorCode, Result};

use crate::harness::{Net, Subject, check, optimized};

on_every_backend!(every_kind_of_cell, single_sequences, large_batches, layers_side_by_side, nothing_to_do);

/// Simple, LSTM, projected LSTM, and GRU with its reset after and before the product.
pub const KINDS: usize = 5;
const LSTM: usize = 1;
const PROJECTED_LSTM: usize = 2;

#[derive(Clone, Copy)]
pub struct Layer {
    pub kind: usize,
    pub dtype: DType,
    pub steps: usize,
    pub batch: usize,
    pub hidden: usize,
    /// Whether its activations and options are drawn at random.
    pub is_unusual: bool,
}

impl Layer {
    pub fn plain(kind: usize, steps: usize, batch: usize, hidden: usize) -> Self {
        Self { kind, dtype: DType::F32, steps, batch, hidden, is_unusual: false }
    }

    fn chance(&self, net: &Net) -> bool {
        self.is_unusual && net.pick(&[true, false])
    }

    fn activation(&self, net: &Net, usual: GateFunction) -> GateActivation {
        use GateFunction::*;
        if !self.chance(net) {
            return usual.into();
        }
        let function =
            net.pick(&[Relu, Affine, LeakyRelu, ThresholdedRelu, ScaledTanh, HardSigmoid, Elu, Softsign, Softplus]);
        // Rounding must not decide on which side of the threshold a sum falls.
        let alpha = if function == ThresholdedRelu { 0.0 } else { 0.4 };
        GateActivation { function, alpha, beta: 0.6, clip: net.pick(&[0.7, f64::INFINITY]) }
    }

    fn cell(&self, net: &Net) -> Cell {
        let sigmoid = self.activation(net, GateFunction::Sigmoid);
        let tanh = || self.activation(net, GateFunction::Tanh);
        match self.kind {
            0 => Cell::Simple { activation: tanh() },
            LSTM | PROJECTED_LSTM => Cell::Lstm {
                gates: net.pick(&[[0, 1, 3, 2], [0, 2, 1, 3]]),
                activations: [sigmoid, tanh(), tanh()],
                coupled: self.chance(net),
                clip: self.chance(net).then(|| MemoryClip { low: -0.3, high: 0.5, replaces_nan: self.chance(net) }),
            },
            kind => Cell::Gru {
                gates: net.pick(&[[0, 1, 2], [1, 0, 2]]),
                activations: [sigmoid, tanh()],
                reset_after: kind == 3,
            },
        }
    }

    /// The last states, and then the outputs.
    pub fn build(&self, net: &Net) -> Result<Vec<Value>> {
        let Self { kind, dtype, steps, batch, hidden, .. } = *self;
        let input = |shape: &[usize]| net.fed(net.uniform(dtype, shape, -1.0, 1.0));
        let weights = |shape: &[usize]| {
            let bound = (shape[shape.len() - 1] as f64).sqrt().recip();
            let tensor = net.uniform(dtype, shape, -bound, bound);
            if self.chance(net) { net.fed(tensor) } else { net.builder.constant(tensor).unwrap() }
        };
        let cell = self.cell(net);
        let rows = cell.gates().len() * hidden;
        let width = if kind == PROJECTED_LSTM { net.pick(&[hidden.div_ceil(3), hidden + 35]) } else { hidden };
        let biases = [weights(&[rows]), weights(&[rows])];
        let projection = (kind == PROJECTED_LSTM).then(|| weights(&[width, hidden]));
        let lengths = self.chance(net).then(|| net.fed(net.uniform(DType::I32, &[batch], -2.0, steps as f64 + 3.0)));
        let layer = Recurrent {
            cell,
            input_weights: &weights(&[rows, 7]),
            state_weights: &weights(&[rows, width]),
            biases: (!self.chance(net)).then_some(biases.each_ref()),
            peepholes: (cell.has_memory() && self.chance(net)).then(|| [(); 3].map(|()| input(&[hidden]))),
            projection: projection.as_ref(),
            lengths: lengths.as_ref(),
            reverse: net.pick(&[true, false]),
        };
        let mut initial = vec![input(&[batch, width])];
        initial.extend(cell.has_memory().then(|| input(&[batch, hidden])));
        let (outputs, mut last) = layer.run(&input(&[steps, batch, 7]), &initial)?;
        last.push(outputs);
        Ok(last)
    }
}

fn any_kind(net: &Net) -> usize {
    net.between(0, KINDS - 1)
}

fn every_kind_of_cell(subjects: &[Subject]) {
    check(subjects, 60, |net| {
        let layer = Layer::plain(any_kind(net), net.between(1, 5), net.pick(&[1, 2, 7]), net.pick(&[1, 5, 32, 33, 70]));
        Layer { dtype: net.pick(&[DType::F32, DType::F32, DType::F32, DType::F64]), is_unusual: true, ..layer }
            .build(net)
    });
}

/// Large enough for several threads, and for more steps than lie between two looks at cancellation.
fn single_sequences(subjects: &[Subject]) {
    check(subjects, 12, |net| {
        let [steps, hidden] = net.pick(&[[1, 128], [2, 200], [7, 161], [6, 256], [3, 530]]);
        Layer::plain(any_kind(net), steps, 1, hidden).build(net)
    });
    check(subjects, 2, |net| Layer::plain(LSTM, 1700, 1, 40).build(net));
}

fn large_batches(subjects: &[Subject]) {
    check(subjects, 10, |net| {
        let [batch, hidden] = net.pick(&[[25, 100], [150, 20], [300, 9], [9, 270]]);
        Layer { is_unusual: true, ..Layer::plain(any_kind(net), 3, batch, hidden) }.build(net)
    });
}

fn layers_side_by_side(subjects: &[Subject]) {
    check(subjects, 3, |net| {
        let layers = (0..5).map(|_| Layer::plain(any_kind(net), 9, 2, 48).build(net));
        Ok(layers.collect::<Result<Vec<_>>>()?.concat())
    });
}

fn nothing_to_do(subjects: &[Subject]) {
    for [steps, batch] in [[0, 2], [3, 0]] {
        check(subjects, 3, |net| Layer::plain(any_kind(net), steps, batch, 4).build(net));
    }
}

fn small_lstm(steps: usize) -> Graph {
    let net = Net::new(0);
    let outputs = Layer::plain(LSTM, steps, 1, 4).build(&net).unwrap();
    optimized(net.finish(&outputs).0)
}

#[test]
fn the_graph_does_not_grow_with_the_steps() {
    assert_eq!(small_lstm(10).nodes.len(), small_lstm(10_000).nodes.len());
}

/// Cancels the run once it has been asked so many times.
struct Countdown(Counter<usize>);

impl Observer for Countdown {
    fn is_cancelled(&self) -> bool {
        self.0.replace(self.0.get().saturating_sub(1)) == 0
    }

    fn result_ready(&self, index: usize) {
        panic!("result {index} comes from a loop that was cancelled");
    }
}

#[test]
fn a_long_loop_is_cancelled_between_its_steps() {
    let graph = small_lstm(60_000);
    let subject = Subject::cpus().remove(0);
    let backend = backend::open(subject.device, &subject.options).unwrap();
    let plan = backend.compile(&graph).unwrap();
    // More than the plan asks between its kernels.
    let observer = Countdown(Counter::new(plan.steps().len() + 3));
    let buffer = |bytes: usize| -> Arc<dyn Buffer> { backend.allocate(bytes).unwrap().into() };
    let inputs: Vec<_> = graph.inputs.iter().map(|input| buffer(input.port.byte_len())).collect();
    let results: Vec<_> = graph.outputs.iter().map(|output| buffer(output.port.byte_len())).collect();
    let run = Run { inputs: &inputs, results: &results, observer: &observer, spans: None };
    assert_eq!(plan.executor().unwrap().run(run).unwrap_err().code(), ErrorCode::Cancelled);
}

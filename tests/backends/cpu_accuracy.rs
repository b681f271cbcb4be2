//! The CPU's fast algorithms stay away from layers whose small values matter, and from no others.

use mxpred::Result;
use mxpred::backend::{Algorithms, Options, cpu};
use mxpred::graph::{DType, PoolKind, ReduceOp, Tensor, UnaryOp, Value, Window};

use crate::harness::{Net, Subject, check, optimized};

const CHANNELS: usize = 24;
const SIDE: usize = 16;
const WINDOW: [Window; 2] = [Window { size: 3, stride: 1, dilation: 1, pad_before: 1, pad_after: 1 }; 2];

type Reader = fn(&Net, &Value) -> Result<Value>;

/// Zeros, but for a few large pixels.
fn sparse_image(net: &Net) -> Value {
    let pixel = |index: usize| if index % (SIDE * SIDE) % 53 == 7 { 1e3 * net.rng.borrow_mut().f64() } else { 0.0 };
    net.fed(Tensor::from_fn(DType::F32, &[1, CHANNELS, SIDE, SIDE], pixel).unwrap())
}

fn conv(net: &Net, x: &Value) -> Result<Value> {
    x.conv(&net.weights(&[CHANNELS, CHANNELS, 3, 3]), &WINDOW, 1)
}

fn biased_conv(net: &Net, x: &Value) -> Result<Value> {
    conv(net, x)?.add(net.weights(&[CHANNELS, 1, 1]))
}

fn winograd_layers(algorithms: Algorithms, build: impl Fn(&Net) -> Result<Value>) -> usize {
    let net = Net::new(0);
    let output = build(&net).unwrap();
    let backend = cpu::open(&Options { algorithms, ..Options::default() }).unwrap();
    let plan = backend.compile(&optimized(net.finish(&[output]).0)).unwrap();
    plan.steps().iter().map(|step| step.kernel.matches("winograd").count()).sum()
}

fn length(x: &Value) -> Result<Value> {
    x.square()?.sum(&[1], true)?.sqrt()
}

const SENSITIVE: [Reader; 16] = [
    |_, x| x.relu()?.sqrt(),
    |_, x| x.abs()?.add(1e-6)?.unary(UnaryOp::Log),
    |_, x| x.abs()?.binary(mxpred::graph::BinaryOp::Pow, 0.3),
    |_, x| x.div(length(x)?.clamp(1e-12, f64::INFINITY)?),
    |_, x| x.div(x.square()?.mean(&[1], true)?.add(1e-8)?.sqrt()?),
    |_, x| x.unary(UnaryOp::Sign),
    |_, x| x.greater(0.0),
    |_, x| x.sigmoid()?.greater(0.5),
    |_, x| x.clamp(-0.5, 0.5)?.add(128.0)?.floor(),
    |_, x| x.cast(DType::Bool),
    |_, x| x.keep_where(&x.greater(0.0)?, -1.0),
    |_, x| x.reduce(ReduceOp::ArgMax, &[1], false),
    |_, x| x.relu()?.pool(PoolKind::Max, &WINDOW, &[SIDE, SIDE])?.transposed()?.sqrt(),
    |_, x| Value::concat(&[x.relu()?, x.square()?], 1)?.sum(&[1], false)?.sqrt(),
    |net, x| conv(net, &x.relu()?)?.greater(0.0),
    |net, x| {
        let blur = net.builder.constant(net.uniform(DType::F32, &[CHANNELS, 1, 3, 3], 0.0, 1.0))?;
        x.abs()?.conv(&blur, &WINDOW, CHANNELS)?.sqrt()
    },
];

#[test]
fn readers_that_magnify_noise_get_exact_zeros() {
    for (index, read) in SENSITIVE.into_iter().enumerate() {
        let network = |net: &Net| read(net, &conv(net, &sparse_image(net))?);
        assert_eq!(winograd_layers(Algorithms::Fast, network), 0, "reader {index}");
        // A unit input keeps the rounding of sums that nearly cancel within the tolerance.
        check(&Subject::cpus()[..1], 1, |net| {
            let one_channel = Tensor::from_fn(DType::F32, &[CHANNELS, 1, 1], |channel| i64::from(channel == 0))?;
            let x = sparse_image(net).mul(net.builder.constant(one_channel)?)?;
            Ok(vec![read(net, &conv(net, &x)?)?])
        });
    }
}

#[test]
fn weights_of_one_sign_give_sums_of_that_sign() {
    let blur = |net: &Net| {
        let weights = net.uniform(DType::F32, &[CHANNELS, CHANNELS, 3, 3], 0.0, 0.2);
        sparse_image(net).conv(&net.builder.constant(weights)?, &WINDOW, 1)
    };
    assert_eq!(winograd_layers(Algorithms::Fast, blur), 0);
    check(&Subject::cpus(), 1, |net| Ok(vec![blur(net)?.sqrt()?]));
}

/// It takes paired arithmetic to get this wrong: an AMD CPU with AVX-512, or `MXPRED_CPU_ARITHMETIC=paired`.
#[test]
fn a_log_mel_spectrogram_keeps_its_quiet_bands() {
    check(&Subject::cpus()[..1], 1, |net| {
        let power = Tensor::from_fn(DType::F32, &[64, 257], |at| (7.0 - (at % 257) as f64 / 6.0).exp())?;
        let triangle = |at: usize| (1.0 - ((at / 80) as f64 - 3.1 * (at % 80) as f64).abs() / 3.1).max(0.0);
        let bands = net.fed(power).matmul(&net.builder.tabulate(DType::F32, &[257, 80], triangle)?)?;
        Ok(vec![bands.add(1e-10)?.unary(UnaryOp::Log)?])
    });
}

#[test]
fn ordinary_readers_keep_the_fast_algorithms() {
    let ordinary: [Reader; 8] = [
        |_, x| x.relu()?.softmax(1, false),
        |_, x| x.elu(1.0),
        |_, x| x.mish(),
        |_, x| x.div(7.0)?.unary(UnaryOp::RoundHalfEven)?.cast(DType::I8),
        |_, x| x.group_norm(4, 1e-5),
        |_, x| x.group_norm(CHANNELS, 1e-5),
        |net, x| x.add(net.weights(&[CHANNELS, 1, 1]))?.relu()?.local_response_norm(5, 1e-4, 0.75, 2.0),
        |net, x| x.add(net.weights(&[CHANNELS, 1, 1]))?.sigmoid()?.greater(0.3),
    ];
    for (index, read) in ordinary.into_iter().enumerate() {
        let network = |net: &Net| read(net, &conv(net, &sparse_image(net))?);
        assert_eq!(winograd_layers(Algorithms::Fast, network), 1, "reader {index}");
        assert_eq!(winograd_layers(Algorithms::Direct, network), 0, "reader {index}");
    }
}

#[test]
fn a_normalised_embedding_costs_only_its_last_layer() {
    let network = |net: &Net| {
        let x = (0..3).try_fold(sparse_image(net), |x, _| biased_conv(net, &x)?.add(&x)?.relu())?;
        x.div(length(&x)?)
    };
    assert_eq!(winograd_layers(Algorithms::Fast, network), 2);
}

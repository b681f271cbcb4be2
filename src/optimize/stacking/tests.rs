//! Networks that must be proven, networks that must not, and random ones whose proofs are held to their values.

use super::is_stack_of;
use crate::Result;
use crate::graph::{Builder, DType, Graph, PadMode, PoolKind, ReduceOp, Tensor, Value, Window, eval};

type Network<'a> = &'a dyn Fn(&Value) -> Result<Value>;

const SAMPLE: [usize; 3] = [4, 6, 2];
const THREE_WIDE: Window = Window { size: 3, stride: 1, dilation: 1, pad_before: 1, pad_after: 1 };

fn lower(network: Network, samples: usize) -> Result<Graph> {
    let builder = Builder::new();
    let x = builder.input("x", DType::F32, &[&[samples], &SAMPLE[..]].concat(), None)?;
    builder.output("y", &network(&x)?)?;
    Ok(builder.finish())
}

fn is_proven(network: Network, samples: usize) -> bool {
    is_stack_of(&lower(network, samples).unwrap(), &lower(network, 1).unwrap(), samples, &[true], eval::evaluate)
}

fn weights(x: &Value, shape: &[usize]) -> Result<Value> {
    x.builder().tabulate(DType::F32, shape, |index| (index * 7 % 5) as f64 - 2.0)
}

fn batch(x: &Value) -> usize {
    x.shape()[0]
}

fn sample_numbers(x: &Value, dtype: DType) -> Result<Value> {
    x.builder().iota(dtype, batch(x), 0, x.rank())
}

#[test]
fn networks_that_keep_samples_apart_are_proven() {
    let networks: [(&str, Network); 14] = [
        ("convolution", &|x| x.conv(&weights(x, &[5, 4, 3, 3])?, &[THREE_WIDE; 2], 1)?.relu()),
        ("pooling", &|x| x.pool(PoolKind::Max, &[THREE_WIDE; 2], &[6, 2])?.mean(&[2, 3], false)),
        ("dense", &|x| x.merge_axes(1..4)?.matmul(&weights(x, &[48, 3])?)?.softmax(1, false)),
        ("attention", &|x| x.matmul(&x.transposed()?)?.softmax(3, false)?.matmul(x)?.swap_axes(1, 2)?.merge_axes(2..4)),
        ("heads in the batch", &|x| {
            let heads = x.swap_axes(1, 2)?.merge_axes(0..2)?;
            heads.matmul(&heads.transposed()?)?.reshape(&[batch(x), 96])
        }),
        ("time first", &|x| {
            let rows = x.swap_axes(0, 1)?.reshape(&[4 * batch(x), 12])?;
            rows.matmul(&weights(x, &[12, 3])?)?.reshape(&[4, batch(x), 3])?.swap_axes(0, 1)
        }),
        ("joining", &|x| Value::concat(&[x.slice(1, 1..3)?, x.flip(2)?.exp()?], 1)),
        ("a joined constant", &|x| Value::concat(&[weights(x, &[1, 1, 6, 2])?.tile(0, batch(x))?, x.clone()], 1)),
        ("padding", &|x| x.pad(&[(0, 0), (0, 0), (2, 1), (1, 1)], PadMode::Reflect)),
        ("a table", &|x| weights(x, &[9, 3])?.take(0, x)),
        ("own positions", &|x| x.gather(&[(2, &x.argsort(2, true, 3)?)])),
        ("own number", &|x| x.gather(&[(0, &sample_numbers(x, DType::I64)?)])),
        ("running sums", &|x| x.cumulative_sum(2)),
        ("statistics", &|x| x.group_norm(2, 1e-5)),
    ];
    for (name, network) in networks {
        for samples in [2, 3, 4, 6] {
            assert!(is_proven(network, samples), "{name} with {samples} samples");
        }
    }
}

#[test]
fn networks_whose_answers_depend_on_the_batch_are_not() {
    let networks: [(&str, Network); 15] = [
        ("the greatest of all", &|x| x.sub(x.reduce(ReduceOp::Max, &[0], true)?)),
        ("softmax over samples", &|x| x.softmax(0, false)),
        ("running sums over samples", &|x| x.cumulative_sum(0)),
        ("sorted samples", &|x| x.gather(&[(0, &x.argsort(0, true, batch(x))?)])),
        ("reversed samples", &|x| x.flip(0)),
        ("the first sample", &|x| x.add(x.slice(0, 0..1)?)),
        ("the batch's size", &|x| x.div(batch(x) as f64)),
        ("a sample's place", &|x| x.add(sample_numbers(x, DType::F32)?)),
        ("a chosen sample", &|x| x.gather(&[(0, x)])),
        ("a slice by size", &|x| x.slice(2, batch(x) - 1..batch(x))),
        ("similarities", &|x| x.merge_axes(1..4).and_then(|rows| rows.matmul(&rows.transposed()?)?.matmul(&rows))),
        ("a window over samples", &|x| {
            x.swap_axes(0, 2)?.conv(&weights(x, &[4, 4, 3, 3])?, &[THREE_WIDE; 2], 1)?.swap_axes(0, 2)
        }),
        ("samples dealt out again", &|x| x.swap_axes(0, 1)?.reshape(x.shape())),
        ("another order for one", &|x| if batch(x) == 1 { x.flip(1) } else { Ok(x.clone()) }),
        ("samples not first", &|x| x.swap_axes(0, 1)),
    ];
    for (name, network) in networks {
        for samples in [2, 3, 4, 6] {
            assert!(!is_proven(network, samples), "{name} with {samples} samples");
        }
    }
}

#[test]
fn a_standing_input_serves_every_sample_only_if_it_is_broadcast() {
    let lower = |samples: usize, standing: usize, network: &dyn Fn(Value, Value) -> Result<Value>| {
        let builder = Builder::new();
        let x = builder.input("x", DType::F32, &[samples, 3], None).unwrap();
        let offset = builder.input("offset", DType::F32, &[standing, 3], None).unwrap();
        builder.output("y", &network(x, offset).unwrap()).unwrap();
        builder.finish()
    };
    let is_proven = |standing, network| {
        is_stack_of(&lower(2, standing, network), &lower(1, standing, network), 2, &[true, false], eval::evaluate)
    };
    assert!(is_proven(1, &|x, offset| x.add(offset.softmax(1, false)?)));
    assert!(!is_proven(2, &|x, offset| x.add(offset.slice(0, 0..batch(&x))?)));
}

fn run(graph: &Graph, input: &[f32]) -> Vec<f32> {
    let mut values: Vec<Tensor> = Vec::new();
    for (id, node) in graph.nodes.iter().enumerate() {
        let buffers: Vec<Tensor> = node.inputs.iter().map(|view| values[view.node].clone()).collect();
        let is_input = id == graph.inputs[0].node;
        let value = if is_input { Tensor::from_slice(&node.shape, input) } else { eval::evaluate(node, &buffers) };
        values.push(value.unwrap());
    }
    values[graph.outputs[0].node].elements().to_vec()
}

/// A few operations on any axes, the samples' among them. A seed makes the same choices for every batch size.
fn random_network(x: &Value, seed: u64) -> Result<Value> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut y = x.clone();
    for _ in 0..rng.usize(1..6) {
        let [a, b] = [rng.usize(..4), rng.usize(..4)];
        let size = y.shape()[a];
        y = match rng.usize(..11) {
            0 => y.swap_axes(a, b)?,
            1 => y.swap_axes(a, b)?.reshape(y.shape())?,
            2 => y.merge_axes(a.min(2)..a.min(2) + 2)?.unsqueeze(b)?,
            3 => y.flip(a)?,
            4 => y.slice(a, size / 2..size)?,
            5 => y.sub(y.reduce(ReduceOp::Max, &[a], true)?)?,
            6 => y.cumulative_sum(a)?,
            7 => Value::concat(&[y.neg()?, y.clone()], a)?,
            8 => y.gather(&[(a, &y)])?,
            9 => y.matmul(&weights(x, &[y.shape()[3], 2])?)?,
            _ => y.add(x.builder().iota(DType::F32, size, a, 4)?)?,
        };
    }
    Ok(y)
}

#[test]
fn what_is_proven_of_a_random_network_is_true() {
    let sample_len: usize = SAMPLE.iter().product();
    let (mut proven, mut mixing) = (0, 0);
    for seed in 0..1500 {
        let network = |x: &Value| random_network(x, seed);
        let samples = 2 + seed as usize % 3;
        let mut rng = fastrand::Rng::with_seed(seed);
        let input: Vec<f32> = (0..samples * sample_len).map(|_| f32::from(rng.i8(-9..10))).collect();
        let single = lower(&network, 1).unwrap();
        let alone: Vec<f32> = input.chunks(sample_len).flat_map(|sample| run(&single, sample)).collect();
        let agrees = run(&lower(&network, samples).unwrap(), &input) == alone;
        let is_proven = is_proven(&network, samples);
        assert!(agrees || !is_proven, "seed {seed}");
        proven += usize::from(is_proven);
        mixing += usize::from(!agrees);
    }
    assert!(proven > 300 && mixing > 300, "{proven} were proven, and {mixing} mix their samples");
}

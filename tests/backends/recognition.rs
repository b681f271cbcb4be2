//! Layers that are spelled out in small operations: what they leave to compute, and that their answers stand.

use std::f64::consts::SQRT_2;

use mxpred::Result;
use mxpred::graph::{DType, Tensor, UnaryOp, Value};

use crate::fusion::steps;
use crate::harness::{Net, Subject, check, optimized};

on_every_backend!(
    activations_keep_their_answers,
    normalizations_keep_their_answers,
    attention_keeps_its_answers,
    attention_skips_only_keys_without_weight,
    attention_keeps_rows_that_two_masks_hide
);

type Formula = fn(&Value) -> Result<Value>;

const ACTIVATIONS: [Formula; 9] = [
    |x| x.mul(x.div(SQRT_2)?.unary(UnaryOp::Erf)?.add(1.0)?)?.mul(0.5),
    |x| x.mul(0.5)?.mul(x.mul(SQRT_2.recip())?.unary(UnaryOp::Erf)?.add(1.0)?),
    |x| x.mul(0.5)?.mul(x.add(x.pow(3.0)?.mul(0.044715)?)?.mul(0.7978846)?.tanh()?.add(1.0)?),
    |x| x.mul(0.7978846)?.mul(x.mul(x)?.mul(0.044715)?.add(1.0)?)?.tanh()?.add(1.0)?.mul(0.5)?.mul(x),
    |x| x.sigmoid()?.mul(x),
    |x| x.mul(1.702)?.sigmoid()?.mul(x),
    |x| x.mul(x.mul(1.0 / 6.0)?.add(0.5)?.clamp(0.0, 1.0)?),
    |x| x.mul(x.add(3.0)?.clamp(0.0, 6.0)?)?.div(6.0),
    |x| x.add(3.0)?.clamp(0.0, 6.0)?.div(6.0)?.mul(x),
];

const LOOKALIKES: [Formula; 7] = [
    |x| x.mul(x.div(1.4)?.unary(UnaryOp::Erf)?.add(1.0)?)?.mul(0.5),
    |x| x.mul(x.div(SQRT_2)?.unary(UnaryOp::Erf)?.add(1.0)?),
    |x| x.mul(1.702)?.add(0.1)?.sigmoid()?.mul(x),
    |x| x.sigmoid()?.mul(x.flip(1)?),
    |x| x.mul(x.mul(0.2)?.add(0.5)?.clamp(0.0, 1.0)?),
    |x| x.mul(x.add(3.0)?.relu()?)?.div(6.0),
    |x| x.abs()?.add(0.5)?.pow(-0.5)?.add(x.pow(2.0)?)?.add(x.abs()?.add(1.0)?.pow(-3.0)?),
];

fn dense(net: &Net, x: &Value, outputs: usize) -> Result<Value> {
    x.matmul(&net.weights(&[x.shape()[x.rank() - 1], outputs]))?.add(net.weights(&[outputs]))
}

fn after_a_layer(net: &Net, formula: Formula) -> Result<Vec<Value>> {
    Ok(vec![formula(&dense(net, &net.input(&[5, 64]), 9)?)?])
}

#[test]
fn an_activation_joins_the_layer_before_it() {
    for (index, formula) in ACTIVATIONS.into_iter().enumerate() {
        assert_eq!(steps(|net| after_a_layer(net, formula)), ["conv"], "activation {index}");
    }
    for (index, formula) in LOOKALIKES.into_iter().enumerate() {
        assert_eq!(steps(|net| after_a_layer(net, formula)), ["conv", "map"], "lookalike {index}");
    }
}

fn activations_keep_their_answers(subjects: &[Subject]) {
    for formula in ACTIVATIONS.into_iter().chain(LOOKALIKES) {
        check(subjects, 1, |net| after_a_layer(net, formula));
    }
}

type Normalization = fn(&Value, &[usize]) -> Result<Value>;

fn centered(x: &Value, axes: &[usize]) -> Result<Value> {
    x.sub(x.mean(axes, true)?)
}

const NORMALIZATIONS: [Normalization; 4] = [
    |x, axes| centered(x, axes).and_then(|y| y.div(y.pow(2.0)?.mean(axes, true)?.add(1e-2)?.sqrt()?)),
    |x, axes| centered(x, axes)?.mul(centered(x, axes)?.square()?.mean(axes, true)?.add(1e-2)?.pow(-0.5)?),
    |x, axes| x.pow(2.0)?.mean(axes, true)?.add(1e-2)?.sqrt()?.reciprocal()?.mul(x),
    |x, axes| x.div(x.mul(x)?.mean(axes, true)?.sqrt()?),
];

#[test]
fn a_normalization_with_its_scale_and_bias_is_one_step() {
    for (index, normalization) in NORMALIZATIONS.into_iter().enumerate() {
        for (shape, axes) in [(&[2, 3, 8][..], &[2][..]), (&[1, 1, 8], &[2]), (&[2, 3, 8], &[1, 2])] {
            let layer = |net: &Net| {
                let row = || net.weights(&shape[axes[0]..]);
                Ok(vec![row().mul(normalization(&net.input(shape), axes)?)?.add(row())?])
            };
            assert_eq!(steps(layer), ["normalize"], "spelling {index} over {axes:?} of {shape:?}");
        }
    }
}

fn normalizations_keep_their_answers(subjects: &[Subject]) {
    check(subjects, 80, |net| {
        let shape = [net.between(1, 3), net.pick(&[1, 4]), 4];
        let x = net.input(&shape).permute(&net.pick(&[[0, 1, 2], [0, 2, 1], [2, 0, 1]]))?;
        let x = if net.pick(&[true, false]) { x.flip(2)? } else { x };
        let axes = net.pick(&[&[2][..], &[1], &[1, 2], &[0, 1, 2]]);
        let normalized = net.pick(&NORMALIZATIONS)(&x, axes)?;
        let factor = |axis| net.weights(&[x.shape()[axis]]).along(axis, 3);
        let affine = normalized.add(factor(net.between(0, 2))?)?.mul(factor(net.between(0, 2))?)?;
        // The variance of something else, and a mean along other axes, are no normalisation.
        let mixed = centered(&x, &[0])?.div(centered(&x, axes)?.square()?.mean(axes, true)?.add(1.0)?.sqrt()?)?;
        Ok(if net.pick(&[true, false]) { vec![affine, mixed] } else { vec![affine, normalized] })
    });
}

/// From queries and transposed keys, and a boolean mask `[batch, 1, 1, keys]`, to the weights of the values.
type Weights = fn(&Net, &Value, &Value, &Value) -> Result<Value>;

fn additive(allowed: &Value, fill: f64) -> Result<Value> {
    allowed.builder().full(DType::F32, &[], 0)?.keep_where(allowed, fill)
}

fn guarded(weights: Value) -> Result<Value> {
    weights.replace_where(&weights.is_nan()?, 0.0)
}

fn multiplied(queries: &Value, keys: &Value, mask: &Value) -> Result<Value> {
    queries.matmul(keys)?.keep_where(mask, -1e18)?.softmax(3, false)?.mul(mask)
}

fn causal(net: &Net, scores: &Value) -> Result<Value> {
    let [_, _, queries, keys] = scores.dims()?;
    net.builder.tabulate(DType::Bool, &[queries, keys], |index| i64::from(index % keys <= index / keys))
}

/// As transformers spells a mask of padding.
fn for_every_query(net: &Net, scores: &Value, allowed: &Value) -> Result<Value> {
    net.builder.iota(DType::I64, scores.shape()[2], 2, 4)?.greater_equal(0)?.and(allowed)
}

const LOWEST: f64 = f32::MIN as f64;

/// Each with the number of maps that it leaves around the primitive.
const ATTENTIONS: [(Weights, usize); 12] = [
    (|_, q, k, _| q.matmul(k)?.softmax(3, false), 0),
    (|_, q, k, mask| q.matmul(k)?.div(2.0)?.add(additive(mask, LOWEST)?)?.softmax(3, false), 1),
    (|_, q, k, mask| guarded(q.mul(0.7)?.matmul(&k.mul(0.7)?)?.add(additive(mask, LOWEST)?)?.softmax(3, false)?), 1),
    (|_, q, k, mask| guarded(additive(mask, f64::NEG_INFINITY)?.add(q.matmul(k)?)?.softmax(3, false)?), 1),
    (|_, q, k, mask| q.matmul(k)?.replace_where(&mask.not()?, LOWEST)?.mul(0.5)?.softmax(3, false), 1),
    (|_, q, k, mask| q.matmul(k)?.keep_where(mask, -1e18)?.softmax(3, false)?.keep_where(mask, 0.0), 1),
    (
        |net, q, k, _| {
            q.matmul(k).and_then(|s| guarded(s.keep_where(&causal(net, &s)?, f64::NEG_INFINITY)?.softmax(3, false)?))
        },
        0,
    ),
    (
        |net, q, k, mask| {
            q.matmul(k)
                .and_then(|s| s.keep_where(&causal(net, &s)?, -1e18)?.add(additive(mask, -1e30)?)?.softmax(3, false))
        },
        2,
    ),
    (|_, q, k, mask| multiplied(q, k, &mask.cast(DType::F32)?), 1),
    // A temperature for each head, as Swin v2 has.
    (|net, q, k, _| q.matmul(k)?.mul(0.5)?.mul(net.weights(&[q.shape()[1], 1, 1]))?.softmax(3, false), 1),
    (
        |net, q, k, mask| {
            q.matmul(k).and_then(|s| s.add(additive(&for_every_query(net, &s, mask)?, LOWEST)?)?.softmax(3, false))
        },
        1,
    ),
    // A bias for each head, then a mask for each of two windows, as Swin has.
    (
        |net, q, k, _| {
            let scores = q.matmul(k)?;
            let [batch, heads, queries, keys] = scores.dims()?;
            let windows = scores.add(net.weights(&[heads, queries, keys]))?.reshape_axes(0..1, &[batch / 2, 2])?;
            windows.add(net.weights(&[2, 1, queries, keys]))?.merge_axes(0..2)?.softmax(3, false)
        },
        0,
    ),
];

const NOT_ATTENTION: [Weights; 6] = [
    |net, q, k, mask| {
        q.matmul(k)?.add(additive(mask, -4.0)?)?.mul(net.weights(&[q.shape()[1], 1, 1]))?.softmax(3, false)
    },
    |_, q, k, mask| multiplied(q, k, &mask.cast(DType::F32)?.mul(2.0)?),
    |_, q, k, _| q.matmul(k)?.softmax(2, false),
    |_, q, k, _| q.matmul(k)?.tanh()?.softmax(3, false),
    |_, q, k, mask| q.matmul(k)?.keep_where(mask, -3.0)?.softmax(3, false),
    |_, q, k, mask| q.matmul(k)?.softmax(3, false)?.keep_where(mask, 0.0),
];

/// Heads are split off and joined again as in a transformer. The first sample has every key masked.
fn attend(net: &Net, [batch, heads, queries, keys, features]: [usize; 5], weights: Weights) -> Result<Value> {
    let split = |length| net.input(&[batch, length, heads, features]).swap_axes(1, 2);
    let q = split(queries)?;
    let k = split(keys)?;
    let v = split(keys)?;
    let allowed = |index: usize| i64::from(index >= keys && index % keys % 3 != 2);
    let mask = net.fed(mxpred::graph::Tensor::from_fn(DType::Bool, &[batch, 1, 1, keys], allowed)?);
    // One exporter merges the batch axes of the keys to transpose them, which copies them.
    let k = k.merge_axes(0..2)?.transposed()?.reshape_axes(0..1, &[batch, heads])?;
    weights(net, &q, &k, &mask)?.matmul(&v)?.swap_axes(1, 2)?.merge_axes(2..4)
}

#[test]
fn attention_is_one_step_besides_its_mask() {
    for (index, (weights, maps)) in ATTENTIONS.into_iter().enumerate() {
        let mut steps = steps(|net| Ok(vec![attend(net, [4, 3, 5, 6, 8], weights)?]));
        steps.sort_unstable();
        assert_eq!(steps, [vec!["attention"], vec!["map"; maps]].concat(), "spelling {index}");
    }
    for (index, weights) in NOT_ATTENTION.into_iter().enumerate() {
        assert!(!steps(|net| Ok(vec![attend(net, [4, 3, 5, 5, 8], weights)?])).contains(&"attention"), "{index}");
    }
}

/// As in the non-local blocks of convolutional networks.
fn channels_first(net: &Net) -> Result<Vec<Value>> {
    let features = |positions| net.input(&[2, positions, 8]).transposed();
    let scores = features(5)?.transposed()?.matmul(&features(7)?)?.add(net.weights(&[5, 7]))?;
    Ok(vec![features(7)?.matmul(&scores.softmax(2, false)?.transposed()?)?.transposed()?])
}

#[test]
fn attention_may_keep_its_channels_first() {
    assert_eq!(steps(channels_first), ["attention"]);
}

#[test]
fn weights_that_are_read_elsewhere_are_not_computed_twice() {
    let both = |net: &Net| {
        let weights = net.input(&[2, 4, 8]).matmul(&net.input(&[2, 8, 4]))?.softmax(2, false)?;
        Ok(vec![weights.matmul(&net.input(&[2, 4, 8]))?, weights])
    };
    assert_eq!(steps(both), ["matmul", "softmax", "matmul"]);
}

#[test]
fn a_mask_of_padding_does_not_grow_with_the_queries() {
    let net = Net::new(0);
    let output = attend(&net, [2, 1, 50, 60, 1], ATTENTIONS[10].0).unwrap();
    let graph = optimized(net.finish(&[output]).0);
    assert_eq!(graph.nodes.iter().map(|node| node.len()).max(), Some(2 * 60));
}

/// Each head of keys and values serves two of queries.
fn grouped_queries(net: &Net) -> Result<Vec<Value>> {
    let heads = |count, length| net.input(&[2, length, count, 16]).swap_axes(1, 2);
    let scores = heads(6, net.pick(&[1, 30]))?.matmul(&heads(3, 20)?.repeat(1, 2)?.transposed()?)?;
    Ok(vec![scores.softmax(3, false)?.matmul(&heads(3, 20)?.repeat(1, 2)?)?.swap_axes(1, 2)?])
}

#[test]
fn heads_that_queries_share_are_not_copied() {
    assert_eq!(steps(grouped_queries), ["attention"]);
}

#[test]
fn layers_share_a_mask_that_each_of_them_builds() {
    let layers = |net: &Net| {
        let allowed = net.fed(net.uniform(DType::Bool, &[2, 1, 4], 0.0, 1.0));
        let layer =
            |x: Value, _| x.matmul(&x.transposed()?)?.add(additive(&allowed, LOWEST)?)?.softmax(2, false)?.matmul(&x);
        Ok(vec![(0..3).try_fold(net.input(&[2, 4, 8]), layer)?])
    };
    assert_eq!(steps(layers), ["map", "attention", "attention", "attention"]);
}

/// Scores of hundreds, which -1e9 does not absorb, under two masks that together hide whole rows.
fn attention_keeps_rows_that_two_masks_hide(subjects: &[Subject]) {
    type Hide = fn(&Value, &Value, &Value) -> Result<Value>;
    let spellings: [(Hide, bool); 7] = [
        (|s, past, mask| s.keep_where(past, -1e9)?.keep_where(mask, -1e9)?.softmax(3, false), true),
        (|s, past, mask| s.keep_where(past, -1e10)?.keep_where(mask, -1e9)?.mul(0.5)?.softmax(3, false), true),
        (|s, past, mask| s.keep_where(mask, -1e9)?.keep_where(past, -1e12)?.softmax(3, false), true),
        (|s, past, mask| s.keep_where(mask, -1e9)?.keep_where(past, LOWEST)?.softmax(3, false), true),
        (|s, past, mask| s.keep_where(mask, -1e9)?.add(additive(past, -1e4)?)?.softmax(3, false), false),
        (|s, past, mask| s.add(additive(past, -1e12)?)?.keep_where(mask, -1e9)?.softmax(3, false), false),
        (
            |s, past, mask| s.keep_where(mask, -1e9)?.keep_where(past, -1e9)?.softmax(3, false)?.keep_where(past, 0.0),
            false,
        ),
    ];
    for (index, (hide, fuses)) in spellings.into_iter().enumerate() {
        let network = |net: &Net| {
            // Whole numbers, so that every device forms the same scores.
            let whole = |shape| net.fed(net.uniform(DType::I32, shape, -12.0, 12.0).cast(DType::F32).unwrap());
            let scores = whole(&[2, 1, 5, 8]).matmul(&whole(&[2, 1, 8, 5]))?;
            let allowed = mxpred::graph::Tensor::from_fn(DType::Bool, &[2, 1, 1, 5], |at| i64::from(at >= 7))?;
            Ok(vec![hide(&scores, &causal(net, &scores)?, &net.fed(allowed))?.matmul(&net.input(&[2, 1, 5, 4]))?])
        };
        check(subjects, 2, network);
        assert_eq!(steps(network).contains(&"attention"), fuses, "spelling {index}");
    }
}

/// Few queries and many, over one stretch of keys and several. Each query sees a run of keys, which may be empty.
fn attention_skips_only_keys_without_weight(subjects: &[Subject]) {
    check(subjects, 12, |net| {
        let queries = net.pick(&[1, 3, 8, 9, 50]);
        let keys = net.pick(&[5, 128, 129, 300]);
        let [depth, width] = net.pick(&[[16, 16], [64, 80], [32, 20]]);
        let fill = net.pick(&[f64::NEG_INFINITY, LOWEST]);
        let longest = net.between(1, keys);
        let run =
            |_| net.between(0, longest / 2)..net.between(if fill == LOWEST { 0 } else { longest / 2 + 1 }, longest);
        let runs: Vec<_> = (0..queries).map(run).collect();
        let added = |at: usize| if runs[at / keys].contains(&(at % keys)) { 0.0 } else { fill };
        let mask = net.fed(Tensor::from_fn(DType::F32, &[queries, keys], added)?);
        let scores = net.input(&[2, 3, queries, depth]).matmul(&net.input(&[2, 3, keys, depth]).transposed()?)?;
        Ok(vec![scores.add(mask)?.softmax(3, false)?.matmul(&net.input(&[2, 3, keys, width]))?])
    });
}

fn attention_keeps_its_answers(subjects: &[Subject]) {
    for weights in ATTENTIONS.map(|(weights, _)| weights).into_iter().chain(NOT_ATTENTION) {
        check(subjects, 8, |net| {
            let sizes =
                [net.pick(&[2, 4]), net.pick(&[1, 3]), net.pick(&[1, 5]), net.pick(&[1, 5, 19]), net.pick(&[1, 8, 16])];
            Ok(vec![attend(net, sizes, weights)?])
        });
    }
    check(subjects, 1, channels_first);
    check(subjects, 4, grouped_queries);
    // No batch axes, or three, with keys and values that are shared or lie transposed.
    check(subjects, 24, |net| {
        let batch = net.pick(&[&[][..], &[3], &[2, 2, 3]]);
        let shared = &batch[net.between(0, batch.len())..];
        let input = |batch: &[usize], rows, columns| match net.pick(&[true, false]) {
            true => Ok(net.input(&[batch, &[rows, columns]].concat())),
            false => net.input(&[batch, &[columns, rows]].concat()).transposed(),
        };
        let scores = input(batch, 4, 6)?.matmul(&input(shared, 6, 5)?)?.add(input(shared, 4, 5)?)?;
        Ok(vec![scores.softmax(batch.len() + 1, false)?.matmul(&input(shared, 5, 3)?)?])
    });
}

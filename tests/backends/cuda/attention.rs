//! Layers of attention, with the masks and the layouts that exporters give them.

use mxpred::Result;
use mxpred::graph::{DType, Tensor, UnaryOp, Value};

use super::networks::dense;
use crate::harness::Net;

#[derive(Clone, Copy)]
pub enum Mask {
    None,
    /// Learnt, as in Swin, and not stored along the keys.
    Bias,
    Causal,
    /// The lowest float over the end of one sample, and over all of the next.
    Padding,
    /// The lowest float outside a window around the diagonal, and over whole rows at the end.
    Sliding,
    /// Causal over a sample that is padded on the left. The first rows have no key, and give zeros.
    LeftPadded,
    /// Causal, and falling with the distance, so that a tile holds many numbers.
    Sloped,
}

/// The sizes of a layer of attention.
#[derive(Clone, Copy)]
pub struct Heads {
    pub depth: usize,
    pub columns: usize,
    pub queries: usize,
    /// `None` for self-attention.
    pub keys: Option<usize>,
    /// Those of keys and values, for four of queries.
    pub key_heads: usize,
    pub mask: Mask,
}

const HEADS: usize = 4;

impl Heads {
    pub fn of(depth: usize, queries: usize, mask: Mask) -> Self {
        Self { depth, columns: depth, queries, keys: None, key_heads: HEADS, mask }
    }
}

fn masked_softmax(net: &Net, scores: &Value, mask: Mask) -> Result<Value> {
    let [batch, _, queries, keys] = scores.dims()?;
    let lowest = f64::from(f32::MIN);
    let hiding = |shape: &[usize], fill: f64, hides: &dyn Fn(usize, usize) -> bool| {
        let added = |at: usize| if hides(at / keys, at % keys) { fill } else { 0.0 };
        scores.add(net.fed(Tensor::from_fn(DType::F32, shape, added)?))?.softmax(3, false)
    };
    match mask {
        Mask::None => scores.softmax(3, false),
        Mask::Bias => scores.add(net.weights(&[queries, keys, HEADS]).move_axis(2, 0)?)?.softmax(3, false),
        Mask::Causal => hiding(&[queries, keys], f64::NEG_INFINITY, &|query, key| key > query),
        Mask::Padding => {
            hiding(&[batch, 1, 1, keys], lowest, &|sample, key| sample == 1 || sample == 0 && key > keys / 3)
        }
        Mask::Sliding => {
            hiding(&[queries, keys], lowest, &|query, key| query.abs_diff(key) > 30 || query + 3 > queries)
        }
        Mask::Sloped => {
            let added =
                |at: usize| (at / keys).checked_sub(at % keys).map_or(lowest, |distance| -0.02 * distance as f64);
            scores.add(net.fed(Tensor::from_fn(DType::F32, &[queries, keys], added)?))?.softmax(3, false)
        }
        Mask::LeftPadded => {
            let hides = |row: usize, key: usize| key > row % queries || row < queries && key < keys / 2;
            let weights = hiding(&[batch, 1, queries, keys], f64::NEG_INFINITY, &hides)?;
            weights.replace_where(&weights.is_nan()?, 0.0)
        }
    }
}

/// The result `[batch, heads, queries, columns]`, and the keys.
fn attend_by_heads(net: &Net, batch: usize, sizes: Heads) -> Result<[Value; 2]> {
    let x = net.input(&[batch, sizes.queries, 40]);
    let memory = sizes.keys.map_or(x.clone(), |keys| net.input(&[batch, keys, 40]));
    let project = |x: &Value, heads: usize, size: usize| {
        dense(net, x, heads * size)?.reshape(&[batch, x.shape()[1], heads, size])?.swap_axes(1, 2)
    };
    let repeated = |x: &Value| x.repeat(1, HEADS / sizes.key_heads);
    let queries = project(&x, HEADS, sizes.depth)?;
    let keys = project(&memory, sizes.key_heads, sizes.depth)?;
    let scores = queries.matmul(&repeated(&keys)?.transposed()?)?.mul(4.0 / (sizes.depth as f64).sqrt())?;
    let values = repeated(&project(&memory, sizes.key_heads, sizes.columns)?)?;
    Ok([masked_softmax(net, &scores, sizes.mask)?.matmul(&values)?, keys])
}

pub fn attend(net: &Net, batch: usize, sizes: Heads) -> Result<Value> {
    attend_by_heads(net, batch, sizes)?[0].swap_axes(1, 2)?.merge_axes(2..4)
}

const MASKS: [Mask; 8] =
    [Mask::None, Mask::None, Mask::Bias, Mask::Causal, Mask::Padding, Mask::Sliding, Mask::LeftPadded, Mask::Sloped];

/// Attention on projections, which can be narrow.
pub fn attention(net: &Net) -> Result<Vec<Value>> {
    let depth = net.pick(&[8, 24, 32, 40, 64, 64, 64, 80, 128, 160, 256]);
    let length = || net.pick(&[2, 49, 64, 65, 128, 197, 300]);
    let sizes = Heads {
        depth,
        columns: net.pick(&[depth, depth, depth, 48]),
        queries: length(),
        keys: net.pick(&[None, Some(length())]),
        key_heads: net.pick(&[HEADS, HEADS, 2, 1]),
        mask: net.pick(&MASKS),
    };
    let mixed = attend(net, net.between(1, 2), sizes)?;
    Ok(vec![if net.between(0, 3) == 0 { mixed } else { dense(net, &mixed, 16)? }])
}

/// Sequences that are long enough to have open tiles, hidden ones and mixed ones under each mask.
pub fn long_masks(net: &Net) -> Result<Vec<Value>> {
    let depth = net.pick(&[16, 64, 64, 72]);
    let queries = net.pick(&[130, 321, 448]);
    let keys = net.pick(&[None, None, Some(200), Some(1100)]);
    let layer = |&mask| attend(net, 2, Heads { columns: 16, keys, ..Heads::of(depth, queries, mask) });
    MASKS[3..].iter().map(layer).collect()
}

/// So many heads that warpgroups share blocks, with keys enough to go round the ring.
pub fn many_heads(net: &Net) -> Result<Vec<Value>> {
    let layer = |(depth, mask)| {
        attend(net, 17, Heads { columns: 16, keys: Some(390), ..Heads::of(depth, net.pick(&[130, 200]), mask) })
    };
    [(16, Mask::Causal), (40, Mask::None), (40, Mask::Sliding), (72, Mask::Padding)].into_iter().map(layer).collect()
}

/// As PyTorch's `MultiheadAttention`, which puts positions before samples.
pub fn positions_first(net: &Net) -> Result<Vec<Value>> {
    let sizes = Heads::of(net.pick(&[16, 64]), net.pick(&[3, 70]), net.pick(&[Mask::None, Mask::LeftPadded]));
    let [mixed, _] = attend_by_heads(net, 3, sizes)?;
    Ok(vec![dense(net, &mixed.move_axis(2, 0)?.reshape(&[3 * sizes.queries, HEADS * sizes.depth])?, 16)?])
}

/// A decoder's prompt, whose keys are an output too.
pub fn prompt(net: &Net) -> Result<Vec<Value>> {
    let sizes = Heads { key_heads: 2, ..Heads::of(32, net.between(128, 200), Mask::Causal) };
    let [mixed, keys] = attend_by_heads(net, 1, sizes)?;
    Ok(vec![dense(net, &mixed.swap_axes(1, 2)?.merge_axes(2..4)?, 16)?, keys.reshape(&[2 * sizes.queries, 32])?])
}

/// Attention on normalised rows, whose values the projection raises by `gain` and the next layer lowers again.
pub fn normalized_with_gain(net: &Net, gain: f64) -> Result<Vec<Value>> {
    let tokens = net.pick(&[20, 150]);
    let x = net.input(&[2, tokens, 48]).normalize(&[2], 1e-5, true, Some(&net.weights(&[48])), None)?;
    let project = |gain: f64| dense(net, &x, 64)?.mul(gain)?.reshape(&[2, tokens, 2, 32])?.swap_axes(1, 2);
    let turned = project(1.0)?.mul(net.input(&[tokens, 32]).unary(UnaryOp::Cos)?)?;
    let weights = turned.matmul(&project(1.0)?.transposed()?)?.softmax(3, false)?;
    let mixed = weights.matmul(&project(gain)?.add(net.weights(&[32]).mul(gain)?)?)?.swap_axes(1, 2)?;
    Ok(vec![dense(net, &mixed.merge_axes(2..4)?.mul(gain.recip())?, 16)?])
}

/// Values within the range of half floats, and far outside it.
pub fn normalized(net: &Net) -> Result<Vec<Value>> {
    [1.0, 1e6, 1e-7].into_iter().map(|gain| Ok(normalized_with_gain(net, gain)?.remove(0))).collect()
}

//! What the optimiser leaves to compute, by counting.

use mxpred::Result;
use mxpred::graph::{DType, PadMode, Value, Window};

use crate::harness::{Net, optimized};

pub fn steps(build: impl FnOnce(&Net) -> Result<Vec<Value>>) -> Vec<&'static str> {
    let net = Net::new(0);
    let outputs = build(&net).unwrap();
    let graph = optimized(net.finish(&outputs).0);
    graph.nodes.iter().filter(|node| node.is_computed()).map(|node| node.op.name()).collect()
}

fn conv(net: &Net, x: &Value, filters: usize) -> Result<Value> {
    x.conv(&net.weights(&[filters, x.shape()[1], 1, 1]), &[Window::POINT; 2], 1)
}

#[test]
fn a_residual_block_is_its_convolutions() {
    for channels in [2, 15, 16, 17] {
        let block = |net: &Net| {
            let x = conv(net, &net.input(&[2, 6, 5, 3]).move_axis(3, 1)?, channels)?.relu()?;
            let [scale, bias, mean, variance] = [(); 4].map(|()| net.weights(&[channels]));
            let y = conv(net, &x, channels)?.batch_norm(1, [&scale, &bias, &mean, &variance.abs()?], 1e-3)?;
            Ok(vec![x.add(y)?.relu()?.min(6.0)?.move_axis(1, 3)?])
        };
        assert_eq!(steps(block), ["conv", "conv"]);
    }
}

#[test]
fn layout_changes_only_at_the_ends_of_a_network() {
    let network = |net: &Net| {
        let x = conv(net, &net.input(&[1, 3, 4, 4]).sub(0.5)?, 8)?;
        let upsampled = Value::concat(&[conv(net, &x, 4)?, x], 1)?.repeat(2, 2)?.repeat(3, 2)?;
        let shuffled = upsampled.reshape_axes(1..2, &[3, 4])?.swap_axes(1, 2)?.merge_axes(1..3)?;
        Ok(vec![conv(net, &shuffled, 5)?])
    };
    assert_eq!(steps(network), ["map", "conv", "conv", "concat", "map", "conv", "map"]);
}

#[test]
fn zero_padding_joins_the_convolution_after_it() {
    let padded = |mode| {
        steps(|net| {
            let x = net.input(&[1, 4, 4, 8]).move_axis(3, 1)?.pad(&[(0, 0), (0, 0), (0, 1), (2, 1)], mode)?;
            Ok(vec![conv(net, &x, 8)?.move_axis(1, 3)?])
        })
    };
    assert_eq!(padded(PadMode::ZEROS), ["conv"]);
    assert_eq!(padded(PadMode::Constant(1.into())), ["map", "conv"]);
}

#[test]
fn an_element_wise_chain_is_one_step() {
    let chain = |net: &Net| {
        let x = net.input(&[4, 6]).exp()?.transposed()?.flatten()?;
        Ok(vec![x.mul(x.sigmoid()?)?.cast(DType::I32)?.add(1)?])
    };
    assert_eq!(steps(chain), ["map"]);
    assert_eq!(steps(|net| Ok(vec![net.input(&[4, 6]).sub(1.0)?.square()?.sum(&[1], false)?])), ["reduce"]);
}

#[test]
fn work_is_not_repeated_for_a_broadcast() {
    assert_eq!(steps(|net| Ok(vec![net.input(&[4, 1]).exp()?.mul(net.input(&[4, 100]))?])), ["map", "map"]);
}

#[test]
fn outputs_are_computed_in_their_order() {
    let network = |net: &Net| {
        let x = net.input(&[4, 6]);
        let late = x.softmax(1, false)?;
        Ok(vec![x.relu()?, late])
    };
    assert_eq!(steps(network), ["map", "softmax"]);
}

#[test]
fn a_long_chain_needs_no_stack() {
    let chain = || steps(|net| Ok(vec![(0..20_000).try_fold(net.input(&[3]), |x, _| x.add(1.0))?])).len();
    let count = std::thread::Builder::new().stack_size(128 << 10).spawn(chain).unwrap().join().unwrap();
    assert!(count < 500, "{count} steps");
}

#[test]
fn equal_folded_constants_take_memory_once() {
    const LEN: usize = 5000;
    let graph = || {
        let net = Net::new(0);
        let table = net.weights(&[LEN]);
        let x = net.input(&[LEN]);
        let layer = |x: &Value| x.mul(table.add(1.0).unwrap()).unwrap();
        net.finish(&[layer(&layer(&x))]).0
    };
    let cache = mxpred::optimize::FoldCache::default();
    let plans = [(); 3].map(|()| cache.fold(&mut graph(), mxpred::backend::evaluate_constant).unwrap());
    // A model's first plan keeps nothing.
    assert_eq!(plans.each_ref().map(|plan| plan.new_bytes), [0, 4 * LEN, 0]);
}

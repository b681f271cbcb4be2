//! The builder's lowerings against the definitions that they stand for.

use mxpred::Result;
use mxpred::graph::{DType, Layout, PadMode, PoolKind, Taps, Tensor, Value};

use crate::harness::{Net, Subject, assert_close};
use crate::layers::{images, kernel, pool_kind};

/// The two values that `build` gives must be equal on the reference back end.
fn agree(seeds: u64, build: impl Fn(&Net) -> Result<[Value; 2]>) {
    for seed in 0..seeds {
        let net = Net::new(seed);
        let values = build(&net).unwrap().map(|value| value.cast(DType::F32).unwrap());
        let (graph, inputs) = net.finish(&values);
        let results = Subject::reference().run(&graph, &inputs).unwrap();
        assert_close(&results[0], &results[1], &format!("seed {seed}"));
    }
}

fn literal(net: &Net, shape: &[usize], values: &[f32]) -> Value {
    net.builder.constant(Tensor::from_slice(shape, values).unwrap()).unwrap()
}

/// Float64 takes another way altogether: unfolded windows and plain reductions.
#[test]
fn convolutions_and_pools_agree_with_their_float64_forms() {
    agree(40, |net| {
        let groups = net.between(1, 2);
        let (x, windows) = images(net, 2 * groups);
        let weights = kernel(net, [3 * groups, 2], &windows);
        Ok([
            x.conv(&weights, &windows, groups)?,
            x.cast(DType::F64)?.conv(&weights.cast(DType::F64)?, &windows, groups)?,
        ])
    });
    agree(40, |net| {
        let (x, windows) = images(net, 3);
        let kind = pool_kind(net);
        let counts = x.window_counts(&windows)?;
        // Windows of nothing but padding differ in the lowest float of each type.
        let floor = if kind == PoolKind::Max { -9.0 } else { f64::NEG_INFINITY };
        Ok([
            x.pool(kind, &windows, &counts)?.max(floor)?,
            x.cast(DType::F64)?.pool(kind, &windows, &counts)?.max(floor)?,
        ])
    });
}

#[test]
fn padding_that_joins_a_convolution_changes_nothing() {
    agree(20, |net| {
        let (x, windows) = images(net, 2);
        let widths: Vec<_> = (0..x.rank()).map(|axis| if axis < 2 { (0, 0) } else { (net.pick(&[0, 3]), 1) }).collect();
        let padded = x.pad(&widths, PadMode::ZEROS)?;
        let weights = kernel(net, [3, 2], &windows);
        Ok([padded.conv(&weights, &windows, 1)?, padded.mul(1.0)?.conv(&weights, &windows, 1)?])
    });
}

#[test]
fn a_reduction_in_two_stages_equals_one_over_merged_axes() {
    agree(1, |net| {
        let x = net.input(&[20, 3, 4]);
        Ok([x.mean(&[0, 2], false)?, x.swap_axes(0, 1)?.merge_axes(1..3)?.mean(&[1], false)?])
    });
}

/// For any `x` and `y`, `<conv(x), y> = <x, conv_transpose(y)>`.
#[test]
fn transposed_convolution_is_the_adjoint() {
    agree(80, |net| {
        let groups = net.between(1, 2);
        let (x, windows) = images(net, 2 * groups);
        let weights = kernel(net, [3 * groups, 2], &windows);
        let forward = x.conv(&weights, &windows, groups)?;
        let y = net.input(forward.shape());
        let backward = y.conv_transpose(&weights, &windows, groups, &x.shape()[2..])?;
        Ok([forward.mul(&y)?.sum(&y.all_axes(), false)?, backward.mul(&x)?.sum(&x.all_axes(), false)?])
    });
}

#[test]
fn einsum_follows_its_subscripts() {
    agree(1, |net| {
        let a = net.input(&[2, 3, 4, 5]);
        let b = net.input(&[3, 6, 5]);
        Ok([Value::einsum("...ij, ...kj -> ...ki", &[a.clone(), b.clone()])?, b.matmul(&a.transposed()?)?])
    });
    agree(1, |net| {
        let a = literal(net, &[2, 2], &[1.0, 2.0, 3.0, 4.0]);
        let v = literal(net, &[2], &[10.0, 100.0]);
        Ok([Value::einsum("ii,i,j", &[a, v.clone(), v])?, literal(net, &[2], &[4100.0, 41000.0])])
    });
}

#[test]
fn pad_modes_continue_the_axis() {
    let cases = [
        (PadMode::Constant(9.into()), [9.0, 9.0, 9.0, 1.0, 2.0, 3.0, 9.0]),
        (PadMode::Edge, [1.0, 1.0, 1.0, 1.0, 2.0, 3.0, 3.0]),
        (PadMode::Reflect, [2.0, 3.0, 2.0, 1.0, 2.0, 3.0, 2.0]),
        (PadMode::Wrap, [1.0, 2.0, 3.0, 1.0, 2.0, 3.0, 1.0]),
    ];
    for (mode, expected) in cases {
        agree(1, |net| Ok([literal(net, &[3], &[1.0, 2.0, 3.0]).pad(&[(3, 1)], mode)?, literal(net, &[7], &expected)]));
    }
}

#[test]
fn a_reshape_is_a_view_exactly_where_strides_allow() {
    let channels_last = Layout::dense(&[2, 4, 5, 6]).permuted(&[0, 3, 1, 2]);
    let view = channels_last.reshaped(&[2, 3, 2, 20]).unwrap();
    assert!(view.positions().eq(channels_last.positions()));
    assert_eq!(channels_last.reshaped(&[2, 120]), None);
}

#[test]
fn mistakes_name_their_shapes() {
    let net = Net::new(0);
    let x = net.input(&[2, 3]);
    let message = |result: Result<Value>| result.unwrap_err().to_string();
    assert_eq!(message(x.add(net.input(&[4]))), "shapes [2, 3] and [4] cannot be broadcast together");
    assert_eq!(message(x.matmul(&x)), "cannot multiply matrices [2, 3] and [2, 3]");
    assert_eq!(message(x.sum(&[2], false)), "axis 2 is out of range for shape [2, 3]");
    assert!(message(x.broadcast_to(&[usize::MAX, 2, 3])).contains("too large for memory"));
}

#[test]
fn the_inner_axis_is_resampled_while_the_image_is_small() {
    let taps = |inputs: usize, outputs: usize| {
        let taps = (0..2 * outputs).map(|at| ((at / 2 * inputs / outputs + at % 2) as i64, [0.25, 0.75][at % 2]));
        Taps { width: 2, taps: taps.collect() }
    };
    for (from, to, halfway) in [([5, 7], [11, 13], [5, 13]), ([11, 13], [5, 7], [5, 13]), ([5, 13], [11, 7], [5, 7])] {
        let axes = [0, 1].map(|axis| (axis, taps(from[axis], to[axis])));
        let net = Net::new(0);
        let resized = net.input(&from).resample_axes(&axes).unwrap();
        let lens: Vec<usize> = net.finish(&[resized]).0.nodes.iter().map(|node| node.len()).collect();
        let other_way = from[0] * from[1] * to[0] * to[1] / (halfway[0] * halfway[1]);
        assert!(lens.contains(&(halfway[0] * halfway[1])) && !lens.contains(&other_way), "{from:?} to {to:?}");
        agree(2, |net| {
            let x = net.input(&from);
            Ok([x.resample_axes(&axes)?, x.resample(0, &axes[0].1)?.resample(1, &axes[1].1)?])
        });
    }
}

//! What the CPU's planner fuses and shares, by counting, at sizes where it does so.

use std::sync::Arc;

use mxpred::Result;
use mxpred::backend::{Options, Plan, Precision, cpu};
use mxpred::graph::{Activation, DType, Nms, PoolKind, Value, Window};

use crate::harness::{Net, Subject, assert_within, check, optimized};

/// The network's plan for one thread, once its results have matched the reference.
fn checked_plan(build: impl Fn(&Net) -> Result<Vec<Value>>) -> Arc<dyn Plan> {
    check(&Subject::cpus(), 1, &build);
    let net = Net::new(0);
    let outputs = build(&net).unwrap();
    cpu::open(&Options::default()).unwrap().compile(&optimized(net.finish(&outputs).0)).unwrap()
}

fn kernels(plan: &dyn Plan) -> Vec<&str> {
    plan.steps().iter().map(|step| &*step.kernel).collect()
}

fn windows(size: usize, stride: usize) -> [Window; 2] {
    [Window { size, stride, dilation: 1, pad_before: size / 2, pad_after: size / 2 }; 2]
}

fn conv(net: &Net, x: &Value, filters: usize, size: usize, groups: usize) -> Result<Value> {
    x.conv(&net.weights(&[filters, x.shape()[1] / groups, size, size]), &windows(size, 1), groups)
}

fn channels_last_input(net: &Net, side: usize, channels: usize) -> Result<Value> {
    net.input(&[1, side, side, channels]).move_axis(3, 1)
}

#[test]
fn a_first_layer_reads_planes_and_feeds_its_pooling() {
    let plan = checked_plan(|net| {
        let x = conv(net, &net.input(&[2, 3, 41, 45]), 32, 1, 1)?.relu()?;
        Ok(vec![x.pool(PoolKind::Max, &windows(3, 2), &[21, 23])?.move_axis(1, 3)?])
    });
    assert_eq!(kernels(&*plan), ["conv planar + pool max"]);
}

#[test]
fn an_inverted_residual_is_one_step_whose_wide_images_never_exist() {
    let plan = checked_plan(|net| {
        let x = channels_last_input(net, 48, 8)?;
        let mixed = conv(net, &conv(net, &x, 48, 1, 1)?.relu()?, 48, 3, 48)?.relu()?;
        Ok(vec![conv(net, &mixed, 8, 1, 1)?.add(&x)?.move_axis(1, 3)?])
    });
    assert_eq!(plan.steps().len(), 1, "{:?}", kernels(&*plan));
    assert!(plan.arena_bytes() < 48 * 48 * 48 * 4 / 4);
}

#[test]
fn a_factor_and_an_addend_after_the_activation_need_no_step() {
    for activation in [Activation::HardSwish, Activation::RELU] {
        let plan = checked_plan(|net| {
            let x =
                conv(net, &channels_last_input(net, 48, 8)?, 48, 1, 1)?.activate(activation)?.mul(1.5)?.add(-0.25)?;
            Ok(vec![conv(net, &x, 48, 3, 48)?.activate(activation)?.add(2.0)?.move_axis(1, 3)?])
        });
        assert_eq!(kernels(&*plan), ["conv pointwise + conv depthwise"]);
    }
}

#[test]
fn an_activation_that_has_another_reader_is_not_rescaled() {
    checked_plan(|net| {
        let x = conv(net, &channels_last_input(net, 6, 8)?, 20, 1, 1)?.relu()?.move_axis(1, 3)?;
        Ok(vec![x.mul(3.0)?.add(1.0)?, x])
    });
}

#[test]
fn a_strided_layer_reads_the_rows_of_the_one_before_from_the_cache() {
    let plan = checked_plan(|net| {
        let x = conv(net, &net.input(&[1, 3, 70, 72]), 16, 1, 1)?.relu()?;
        Ok(vec![x.conv(&net.weights(&[32, 16, 3, 3]), &windows(3, 2), 1)?.move_axis(1, 3)?])
    });
    assert_eq!(kernels(&*plan), ["conv planar + conv gathered"]);
}

#[test]
fn branches_write_straight_into_their_concatenation() {
    let plan = checked_plan(|net| {
        let x = channels_last_input(net, 9, 20)?;
        let pooled = x.pool(PoolKind::Max, &windows(3, 1), &[9, 9])?;
        let inner = Value::concat(&[conv(net, &x, 17, 3, 1)?, conv(net, &x, 20, 3, 20)?], 1)?;
        Ok(vec![Value::concat(&[conv(net, &x, 5, 1, 1)?, inner, pooled], 1)?.move_axis(1, 3)?])
    });
    assert_eq!(plan.steps().len(), 4, "{:?}", kernels(&*plan));
}

fn with_threads(threads: usize) -> Vec<Subject> {
    let with = |subject: Subject| Subject { options: Options { threads, ..subject.options }, ..subject };
    Subject::cpus().into_iter().map(with).collect()
}

/// Branches of several layers, with residuals, shared scratch space, and a reader of two of them.
#[test]
fn many_threads_run_branches_side_by_side() {
    for threads in [4, 7, 16] {
        check(&with_threads(threads), 4, |net| {
            let side = net.pick(&[7, 14]);
            let x = conv(net, &channels_last_input(net, side, 24)?, 32, 1, 1)?.relu()?;
            let deep = conv(net, &conv(net, &x, 32, 3, 1)?.add(&x)?.relu()?, 48, 3, 1)?;
            let wide = conv(net, &conv(net, &x, 40, 1, 1)?.relu()?, 48, 3, 1)?;
            let pooled = conv(net, &x.pool(PoolKind::Max, &windows(3, 1), &[side, side])?, 16, 1, 1)?;
            let joined = Value::concat(&[conv(net, &x, 8, 1, 1)?, deep, wide, pooled], 1)?;
            Ok(vec![conv(net, &joined, 16, 1, 1)?.add(conv(net, &joined.relu()?, 16, 1, 1)?)?])
        });
    }
}

#[test]
fn many_threads_share_out_the_channels_of_a_small_image() {
    check(&with_threads(16), 6, |net| {
        let channels = net.pick(&[200, 256, 331]);
        let y = conv(net, &channels_last_input(net, 7, channels)?, channels, net.pick(&[3, 4, 5]), channels)?;
        let y = y.add(net.weights(&[channels]).along(1, 4)?)?.activate(Activation::SILU)?;
        Ok(vec![y.mean(&[2, 3], false)?])
    });
}

#[test]
fn many_threads_do_not_meet_between_a_depthwise_layer_and_the_next() {
    let network =
        |net: &Net| Ok(vec![conv(net, &conv(net, &channels_last_input(net, 14, 96)?, 96, 3, 96)?, 24, 1, 1)?]);
    check(&with_threads(16), 1, network);
    let net = Net::new(0);
    let outputs = network(&net).unwrap();
    let backend = cpu::open(&Options { threads: 16, ..Options::default() }).unwrap();
    let plan = backend.compile(&optimized(net.finish(&outputs).0)).unwrap();
    assert!(kernels(&*plan)[0].starts_with("conv depthwise + conv pointwise"), "{:?}", kernels(&*plan));
}

#[test]
fn a_sum_takes_the_place_of_its_residual_unless_that_is_still_needed() {
    let arena_bytes = |needed_later: bool| {
        let plan = checked_plan(|net| {
            let wide = conv(net, &channels_last_input(net, 16, 8)?, 96, 1, 1)?;
            let sum = conv(net, &conv(net, &wide, 8, 1, 1)?, 96, 1, 1)?.add(&wide)?;
            let later = needed_later.then(|| wide.mul(&sum)).transpose()?;
            Ok([conv(net, &sum, 8, 1, 1)?].into_iter().chain(later).collect())
        });
        plan.arena_bytes()
    };
    let image_bytes = 16 * 16 * 96 * 4;
    assert!(arena_bytes(false) < 2 * image_bytes);
    assert!(arena_bytes(true) >= 2 * image_bytes);
}

#[test]
fn a_large_matrix_meets_one_row_unpacked() {
    let plan = checked_plan(|net| {
        let shortcut = net.input(&[1, 9]).matmul(&net.weights(&[9, 1901]))?;
        let sum = net.input(&[1, 500]).matmul(&net.weights(&[1901, 500]).transposed()?)?.add(&shortcut)?;
        Ok(vec![sum.matmul(&net.weights(&[1901, 3]))?])
    });
    assert!(kernels(&*plan).contains(&"conv matrix-vector"), "{:?}", kernels(&*plan));
}

#[test]
fn layers_that_count_are_exact() {
    let plan = checked_plan(|net| {
        let mask = net.input(&[1, 16, 30, 30]).greater(0.99)?.cast(DType::F32)?;
        let counts =
            mask.conv(&net.builder.constant(net.uniform(DType::F32, &[16, 16, 3, 3], 41.0, 41.0))?, &windows(3, 1), 1)?;
        Ok(vec![counts.div(41.0)?.floor()?.cast(DType::I32)?])
    });
    assert!(kernels(&*plan).iter().all(|kernel| !kernel.contains("winograd")), "{:?}", kernels(&*plan));
}

#[test]
fn a_window_that_lies_mostly_in_the_padding_skips_it() {
    let plan = checked_plan(|net| {
        let window = Window { size: 3, stride: 1, dilation: 12, pad_before: 12, pad_after: 12 };
        let x = channels_last_input(net, 15, 64)?.conv(&net.weights(&[64, 64, 3, 3]), &[window; 2], 1)?;
        Ok(vec![x.move_axis(1, 3)?])
    });
    assert!(kernels(&*plan)[0].starts_with("conv per-tap"), "{:?}", kernels(&*plan));
}

#[test]
fn products_of_wide_types_have_a_kernel_of_their_own() {
    let sizes = [[1, 9, 40], [40, 9, 1], [7, 257, 9], [97, 3, 12], [5, 4, 263], [2, 2, 2]];
    for (dtype, [rows, depth, columns]) in
        [DType::F64, DType::I64].into_iter().flat_map(|it| sizes.map(|size| (it, size)))
    {
        let plan = checked_plan(|net| {
            let input = |shape: &[usize]| net.fed(net.uniform(dtype, shape, -9.0, 9.0));
            let batched = input(&[2, 1, rows, depth]).matmul(&input(&[3, depth, columns]))?;
            let transposed =
                input(&[depth, rows]).transposed()?.matmul(&input(&[columns, depth]).flip(1)?.transposed()?)?;
            Ok(vec![batched, transposed])
        });
        assert_eq!(
            kernels(&*plan).iter().filter(|&&kernel| kernel == "matmul wide").count(),
            2,
            "{:?}",
            kernels(&*plan)
        );
    }
}

#[test]
fn scores_are_selected_from_and_looked_up_where_they_lie() {
    let plan = checked_plan(|net| {
        let scores = net.input(&[1, 700, 24]).slice(2, 4..24)?.transposed()?;
        let least = net.builder.full(DType::F32, &[], 0.9)?;
        let rule = Nms { threshold: 0.5, inclusive: false };
        let selected = net.input(&[1, 700, 4]).select_boxes(&scores, Some(&least), rule, 3)?;
        // Some positions lie outside the table.
        let positions = net.fed(net.uniform(DType::I64, &[50], -2000.0, 16000.0));
        Ok(vec![selected, scores.flatten()?.take(0, &positions)?])
    });
    assert_eq!(kernels(&*plan), ["select boxes", "map"]);
}

/// On a CPU that lacks a type, float32 runs in its place.
#[test]
fn narrow_arithmetic_stays_within_its_precision() {
    for (precision, tolerance) in [(Precision::Bf16, 4e-2), (Precision::F16, 1e-2)] {
        for (side, channels, size, filters) in [(9, 130, 1, 81), (7, 70, 3, 48), (4, 257, 1, 33), (13, 64, 1, 64)] {
            let net = Net::new(0);
            let y = conv(&net, &channels_last_input(&net, side, channels).unwrap(), filters, size, 1).unwrap();
            let (graph, inputs) = net.finish(&[y.relu().unwrap()]);
            let expected = Subject::reference().run(&graph, &inputs).unwrap();
            let graph = optimized(graph);
            for mut subject in Subject::cpus() {
                subject.options.precision = precision;
                let actual = subject.run(&graph, &inputs).unwrap();
                assert_within(tolerance, &actual[0], &expected[0], &format!("{subject:?}"));
            }
        }
    }
}

#[test]
#[cfg(target_arch = "aarch64")]
fn float16_runs_where_arm_has_it_unless_the_weights_do_not_fit() {
    for (scale, fits) in [(1.0, true), (1e-5, false), (1e5, false)] {
        let net = Net::new(0);
        let y = net.input(&[60, 256]).matmul(&net.weights(&[256, 64]).mul(scale).unwrap()).unwrap();
        let options = Options { precision: Precision::F16, ..Options::default() };
        let plan = cpu::open(&options).unwrap().compile(&optimized(net.finish(&[y]).0)).unwrap();
        let expected = fits && std::arch::is_aarch64_feature_detected!("fp16");
        assert_eq!(kernels(&*plan).contains(&"conv pointwise f16"), expected, "{:?}", kernels(&*plan));
    }
}

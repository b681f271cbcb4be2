//! What can be checked without a GPU: how graphs are planned, and that NVRTC compiles every kernel.

use std::collections::BTreeSet;

use mxpred::Result;
use mxpred::backend::Precision;
use mxpred::backend::cuda::offline::{self, Sketch};
use mxpred::graph::{BinaryOp, DType, PoolKind, UnaryOp, Value, Window};

use super::attention::{self, Heads, Mask, attend};
use super::narrow_networks::{coded_matrix, integer_block, integer_layers};
use super::networks::{self, Build, conv, pointwise, same};
use super::steps;
use crate::harness::{Net, optimized};
use crate::recurrent::{self, Layer};

fn sketch(
    generation: u32,
    precision: Precision,
    variants: usize,
    build: impl Fn(&Net) -> Result<Vec<Value>>,
) -> Vec<Sketch> {
    let net = Net::new(1);
    let outputs = build(&net).unwrap();
    offline::sketch(&optimized(net.finish(&outputs).0), generation, precision, variants).unwrap()
}

fn every_type(net: &Net) -> Result<Vec<Value>> {
    let mut outputs = Vec::new();
    for dtype in DType::ALL {
        let x = net.fed(net.uniform(dtype, &[5], 0.0, 2.0));
        let mut y = x.binary(BinaryOp::Max, x.flip(0)?)?.take(0, &x.cast(DType::I64)?)?;
        if dtype != DType::Bool {
            y = y.div(&x)?.binary(BinaryOp::Rem, &x)?.abs()?.unary(UnaryOp::Sign)?.unary(UnaryOp::Neg)?;
        }
        if dtype.is_float() {
            y = y
                .unary(UnaryOp::ErfInv)?
                .unary(UnaryOp::RoundHalfAway)?
                .tanh()?
                .sigmoid()?
                .binary(BinaryOp::Pow, &x)?;
        }
        outputs.push(y.keep_where(&x.greater(&y)?, &x)?);
    }
    Ok(outputs)
}

fn recurrences(net: &Net) -> Result<Vec<Value>> {
    let mut outputs = Vec::new();
    for kind in 0..recurrent::KINDS {
        let dtype = if kind == 2 { DType::F64 } else { DType::F32 };
        outputs.extend(Layer { dtype, is_unusual: true, ..Layer::plain(kind, 3, 2, 20) }.build(net)?);
    }
    Ok(outputs)
}

fn separable(net: &Net) -> Result<Vec<Value>> {
    Ok(vec![pointwise(net, &conv(net, &net.input(&[1, 32, 9, 9]), 32, [same(3); 2], 32)?.relu()?, 16)?])
}

fn depthwise(net: &Net) -> Result<Vec<Value>> {
    Ok(vec![conv(net, &conv(net, &net.input(&[1, 8, 9, 9]), 8, [same(7); 2], 8)?, 8, [same(5); 2], 8)?])
}

fn layer_norm(net: &Net) -> Result<Vec<Value>> {
    Ok(vec![net.input(&[5, 96]).normalize(&[1], 1e-5, true, Some(&net.weights(&[96])), Some(&net.weights(&[96])))?])
}

fn coded_products(net: &Net) -> Result<Vec<Value>> {
    let weights = coded_matrix(net, 64, 40)?;
    [1, 70].into_iter().map(|rows| net.input(&[rows, 64]).matmul(&weights)).collect()
}

fn one_query_and_many(net: &Net) -> Result<Vec<Value>> {
    let sizes = Heads { keys: Some(300), ..Heads::of(12, 1, Mask::Padding) };
    Ok(vec![attend(net, 1, sizes)?, attend(net, 1, Heads { queries: 70, ..sizes })?])
}

/// Compiles the networks' kernels, and returns the names of those.
fn compile(generation: u32, precision: Precision, variants: usize, builds: &[Build]) -> BTreeSet<&'static str> {
    let launches: Vec<Sketch> =
        builds.iter().flat_map(|build| sketch(generation, precision, variants, build)).collect();
    let compiled = offline::compile(&launches, generation).unwrap();
    for kernel in &compiled {
        let faults = ["warning", "Performance Loss"].iter().any(|fault| kernel.report.contains(fault));
        assert!(!faults, "{} for sm_{generation}: {}", kernel.label, kernel.report);
    }
    compiled.iter().map(|kernel| kernel.name).collect()
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kernel() {
    use attention::*;
    use networks::*;
    let irregular: [Build; 4] = [long_axes, detection, every_type, recurrences];
    let mut names = compile(
        90,
        Precision::F16,
        1,
        &[&irregular[..], &[stems, separable, depthwise, branches, transformer, attention, layer_norm]].concat(),
    );
    names.extend(compile(90, Precision::Tf32, usize::MAX, &[wide_layers]));
    names.extend(compile(90, Precision::Tf32, 1, &[ranking, steps::projections, one_query_and_many]));
    names.extend(compile(90, Precision::F16, 1, &[integer_block, coded_products, gates, long_masks]));
    names.extend(compile(90, Precision::Bf16, 1, &[narrow_layers]));
    names.extend(compile(
        80,
        Precision::F16,
        1,
        &[wide_layers, transformer, attention, shifted_windows, integer_layers],
    ));
    names.extend(compile(120, Precision::Bf16, 1, &[narrow_layers, attention, gates]));
    names.extend(compile(75, Precision::F16, 1, &[branches, transformer, integer_layers, coded_products]));
    assert_eq!(names, offline::kernel_names().collect());
}

#[test]
fn branches_run_side_by_side_and_join_in_place() {
    let launches = sketch(90, Precision::F16, 1, networks::branches);
    let beside: Vec<bool> = launches[..5].iter().map(|launch| launch.beside).collect();
    assert_eq!(beside, [false, false, true, true, false]);
    assert!(launches[0].label.contains("gather"), "the first layer reads the input as it is");
    assert!(launches.iter().all(|launch| launch.label != "copy"));
}

#[test]
fn a_large_batch_repeats_its_first_layers_and_copies_nothing() {
    let labels: Vec<_> =
        sketch(90, Precision::F16, 1, networks::sliced_batch).into_iter().map(|launch| launch.label).collect();
    assert_eq!(labels.iter().filter(|label| label.contains("gather")).count(), 4, "{labels:?}");
    let tokens = sketch(90, Precision::F16, 1, networks::sliced_tokens);
    assert_eq!(kinds(&tokens).iter().filter(|&&kind| kind == "attention").count(), 4, "{:?}", kinds(&tokens));
    assert_eq!(labels.iter().filter(|label| *label == "copy").count(), 0, "{labels:?}");
}

fn kinds(launches: &[Sketch]) -> Vec<&str> {
    launches.iter().filter_map(|launch| launch.label.split(' ').next()).collect()
}

#[test]
fn a_block_of_shifted_windows_copies_nothing_and_projects_once() {
    let launches = sketch(90, Precision::F16, 1, |net| {
        let x = net.input(&[2, 8, 12, 40]);
        Ok(vec![networks::windowed_block(net, &networks::windowed_block(net, &x, 4)?, 4)?])
    });
    assert_eq!(kinds(&launches)[..8], ["layer", "conv", "attention", "conv"].repeat(2));
    assert_eq!(launches[2].label, "attention wgmma");
}

#[test]
fn a_gated_layer_is_one_product() {
    for is_one_product in [false, true] {
        let launches = sketch(90, Precision::F16, 1, |net| {
            Ok(vec![networks::gated_layer(net, &net.input(&[50, 64]), 96, is_one_product)?])
        });
        assert_eq!(kinds(&launches), ["conv", "transfer"]);
        assert!(launches[0].label.starts_with("conv gated"));
    }
}

#[test]
fn attention_copies_neither_shared_heads_nor_its_result() {
    let launches = sketch(90, Precision::F16, 1, |net| {
        Ok(vec![attend(net, 2, Heads { key_heads: 2, ..Heads::of(32, 50, Mask::LeftPadded) })?])
    });
    assert_eq!(kinds(&launches), ["conv", "mask", "attention", "transfer"]);
    assert!(!kinds(&sketch(90, Precision::F16, 1, attention::positions_first)).contains(&"map"));
}

#[test]
fn a_prompt_attends_in_half_floats_although_its_keys_are_an_output() {
    assert!(sketch(90, Precision::F16, 1, attention::prompt).iter().any(|launch| launch.label == "attention wgmma"));
}

#[test]
fn attention_takes_half_floats_by_default_only_where_they_have_the_range() {
    let is_narrow = |precision, build: &dyn Fn(&Net) -> Result<Vec<Value>>| {
        sketch(90, precision, 1, build).iter().any(|launch| launch.label == "attention wgmma")
    };
    for (gain, fits) in [(1.0, true), (1e6, false), (1e-7, false)] {
        assert_eq!(is_narrow(Precision::Tf32, &|net| attention::normalized_with_gain(net, gain)), fits, "{gain}");
    }
    assert!(!is_narrow(Precision::F32, &|net| attention::normalized_with_gain(net, 1.0)));
    assert!(!is_narrow(Precision::Tf32, &attention::prompt), "nothing bounds what is not normalised");
}

#[test]
fn products_take_half_floats_by_default_only_where_they_have_the_range() {
    let in_halves = |precision, gain| -> Vec<bool> {
        let launches = sketch(90, precision, 1, |net| Ok(vec![networks::feed_forward(net, 70, gain)?]));
        let products = launches.iter().filter(|launch| launch.label.starts_with("conv"));
        products.map(|launch| launch.source().contains("#define OPERAND Half")).collect()
    };
    assert_eq!(in_halves(Precision::Tf32, 1.0), [true; 4]);
    for gain in [3e4, 1e-4] {
        assert_eq!(in_halves(Precision::Tf32, gain), [false, false, true, true], "{gain}");
    }
    assert_eq!(in_halves(Precision::F32, 1.0), [false; 4]);
    let unnormalized = sketch(90, Precision::Tf32, 1, networks::wide_layers);
    assert!(unnormalized.iter().all(|launch| !launch.source().contains("Half")));
}

#[test]
fn only_a_mask_that_heads_share_is_summed_up() {
    let is_summed_up = |queries, mask| {
        let launches = sketch(90, Precision::F16, 1, |net| Ok(vec![attend(net, 2, Heads::of(32, queries, mask))?]));
        kinds(&launches).contains(&"mask")
    };
    assert!(is_summed_up(200, Mask::Causal) && is_summed_up(20, Mask::Padding));
    assert!(!is_summed_up(2, Mask::Causal) && !is_summed_up(200, Mask::Bias));
}

#[test]
fn activations_stay_codes_through_a_residual_block() {
    let launches = sketch(90, Precision::F32, 1, integer_block);
    let layers: Vec<_> = launches.iter().filter(|launch| launch.label.starts_with("conv int8")).collect();
    assert_eq!(kinds(&launches), ["map", "conv", "max", "conv", "conv", "conv", "map", "transfer"]);
    assert!(layers.len() == 4 && layers[1..].iter().all(|layer| layer.label.contains("wgmma")));
}

#[test]
fn narrow_weights_are_unpacked_only_for_many_rows() {
    let launches = sketch(90, Precision::F16, 1, coded_products);
    assert_eq!(kinds(&launches), ["product,", "unpack", "conv,", "transfer"]);
}

#[test]
fn the_parts_of_a_decoders_layer_are_two_launches_each() {
    let gated = sketch(90, Precision::F16, 1, |net| Ok(vec![steps::gated_block(net, &net.input(&[1, 64]), 96)?]));
    let labels = |launches: &[Sketch]| Vec::from_iter(launches[..2].iter().map(|launch| launch.label.clone()));
    assert_eq!(labels(&gated), ["product of few rows, 2 joined", "product of few rows"]);
    let projections = sketch(90, Precision::F16, 1, steps::projections);
    assert_eq!(labels(&projections), ["product of few rows, 3 joined", "map and append, 3 joined"]);
}

#[test]
fn a_faint_residual_branch_multiplies_in_half_floats() {
    let launches = sketch(90, Precision::F16, 1, networks::layer_scale);
    let last = launches.iter().rfind(|launch| launch.label.starts_with("conv")).unwrap().source();
    assert!(last.contains("#define OPERAND Half") && last.contains("#define GAIN 1048576"), "{last}");
}

#[test]
fn attention_does_not_depend_on_the_length_of_the_sequence() {
    for generation in [80, 90] {
        let sources = |batch, queries| -> BTreeSet<String> {
            let sizes = Heads::of(64, queries, Mask::Padding);
            let launches = sketch(generation, Precision::F16, 1, |net| Ok(vec![attend(net, batch, sizes)?]));
            launches.iter().filter(|launch| launch.label.starts_with("attention")).map(Sketch::source).collect()
        };
        assert_eq!(sources(1, 7).len(), 1);
        assert_eq!(sources(1, 7), sources(40, 301));
    }
}

#[test]
fn a_depthwise_layer_joins_a_narrow_pointwise_one() {
    let launches = sketch(90, Precision::F16, 1, separable);
    assert_eq!(launches.iter().filter(|launch| launch.label.starts_with("conv")).count(), 1);
}

#[test]
fn long_rankings_keep_float_accuracy_by_default() {
    let is_exact = |precision, build: Build| sketch(90, precision, 1, build)[0].label.contains("three-pass");
    assert!(is_exact(Precision::Tf32, networks::ranking));
    assert!(!is_exact(Precision::F16, networks::ranking));
}

#[test]
fn shallow_products_keep_float_accuracy_by_default() {
    let is_exact = |channels| {
        let launches =
            sketch(90, Precision::Tf32, 1, |net| Ok(vec![pointwise(net, &net.input(&[1, channels, 5, 5]), 32)?]));
        launches.iter().any(|launch| launch.label.contains("three-pass"))
    };
    assert!(is_exact(4));
    assert!(!is_exact(64));
}

#[test]
fn thin_layers_beside_depthwise_ones_keep_float_accuracy_by_default() {
    let exactness = |precision, groups| -> Vec<bool> {
        let launches = sketch(90, precision, 1, |net| {
            let x = pointwise(net, &conv(net, &net.input(&[1, 64, 5, 5]), 64, [same(3); 2], groups)?.relu()?, 256)?;
            Ok(vec![pointwise(net, &x.relu()?, 256)?])
        });
        let products = launches.iter().filter(|launch| launch.label.contains("mma"));
        products.map(|launch| launch.label.contains("three-pass")).collect()
    };
    assert_eq!(exactness(Precision::Tf32, 64), [true, false]);
    assert_eq!(exactness(Precision::F16, 64), [false, false]);
    assert_eq!(exactness(Precision::Tf32, 1), [false, false, false]);
}

#[test]
fn feature_maps_are_narrow_and_coordinates_are_not() {
    let launches = sketch(90, Precision::F16, 1, |net| {
        let features = pointwise(net, &net.input(&[1, 3, 8, 8]), 32)?.relu()?;
        Ok(vec![pointwise(net, &features, 8)?.exp()?.mul(640.0)?])
    });
    let is_narrow = |launch: &Sketch| launch.source().contains("#define OUT Half");
    assert_eq!(launches[..3].iter().map(is_narrow).collect::<Vec<_>>(), [true, false, false]);
}

#[test]
fn kernels_do_not_depend_on_the_size_of_the_image() {
    let sources = |height: usize, width: usize| -> BTreeSet<String> {
        let launches = sketch(90, Precision::Tf32, usize::MAX, |net| {
            let x = conv(net, &net.input(&[1, 3, height, width]), 10, [same(3); 2], 1)?;
            let windows = [Window { size: 2, stride: 2, ..Window::POINT }; 2];
            let x = conv(net, &x.pool(PoolKind::Max, &windows, &x.window_counts(&windows)?)?, 16, [same(3); 2], 1)?;
            let x = conv(net, &x, 16, [same(3); 2], 16)?;
            Ok(vec![pointwise(net, &x, 2)?.softmax(1, false)?, pointwise(net, &x, 4)?.exp()?])
        });
        launches.iter().map(Sketch::source).collect()
    };
    assert_eq!(sources(48, 64), sources(301, 187));
}

#[test]
fn a_recurrent_layer_is_one_launch_of_one_kernel_at_any_length() {
    let source = |steps: usize, batch: usize| {
        let mut launches = sketch(90, Precision::Tf32, 1, |net| Layer::plain(1, steps, batch, 64).build(net));
        launches.retain(|launch| launch.label == "recurrence");
        assert_eq!(launches.len(), 1);
        launches[0].source()
    };
    assert_eq!(source(1, 1), source(500, 40));
}

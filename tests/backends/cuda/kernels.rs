//! Every path and precision against the reference, going through the variants of each convolution.

use mxpred::backend::Precision;
use mxpred::backend::cuda::{self, Path, Tuning};

use super::attention::*;
use super::narrow_networks::*;
use super::networks::*;
use super::steps::*;
use crate::harness::{Net, Subject, assert_within, optimized};

fn check(path: Path, precision: Precision, seeds: usize, build: Build) {
    // A large odd step visits the variants of a short list and of a long one evenly.
    check_variants(path, precision, seeds, build, |seed| (3 * seed..3 * seed + 3).map(|round| round * 7919).collect());
}

/// `variants` gives the numbers of those to try for a seed. Number 0 stands for the autotuner's choice.
fn check_variants(path: Path, precision: Precision, seeds: usize, build: Build, variants: fn(usize) -> Vec<usize>) {
    let mut subject = Subject::gpus().remove(0);
    subject.options.precision = precision;
    let tolerance = match precision {
        Precision::F32 => 1e-4,
        Precision::Tf32 | Precision::F16 => 6e-3,
        Precision::Bf16 => 5e-2,
    };
    for seed in 0..seeds {
        let net = Net::new(seed as u64);
        let outputs = build(&net).unwrap();
        let (graph, inputs) = net.finish(&outputs);
        let expected = Subject::reference().run(&graph, &inputs).unwrap();
        let graph = optimized(graph);
        for (round, variant) in variants(seed).into_iter().enumerate() {
            let tuning = if variant == 0 { Tuning::Fastest } else { Tuning::Numbered(variant) };
            let backend = cuda::open_with(&subject.options, path, tuning).unwrap();
            let plan = backend.compile(&graph).unwrap();
            let kernels: Vec<_> = plan.steps().iter().map(|step| step.kernel.clone()).collect();
            if round > 0 && !kernels.iter().any(|kernel| kernel.starts_with("conv")) {
                break;
            }
            let place = format!("seed {seed}, round {round}, {kernels:?}");
            let actual = subject.run_plan(&*backend, plan, &graph, &inputs).unwrap_or_else(|e| panic!("{place}: {e}"));
            for (actual, expected) in actual.iter().zip(&expected) {
                let tolerance = if expected.dtype().is_float() { tolerance } else { 0.0 };
                assert_within(tolerance, actual, expected, &place);
            }
        }
    }
}

/// Declares a test for each network, with its number of seeds.
macro_rules! on_path {
    ($module:ident, $path:ident, $precision:ident: $($network:ident * $seeds:literal),+) => {
        mod $module {
            use super::*;
            $(
                #[test]
                #[ignore = "needs a GPU"]
                fn $network() {
                    check(Path::$path, Precision::$precision, $seeds, super::$network)
                }
            )+
        }
    };
}

on_path!(plain, Plain, F32:
    wide_layers * 5, narrow_layers * 5, grouped_layers * 6, stems * 4, inverted_residuals * 3, branches * 1,
    transformer * 8, long_axes * 2, detection * 2);
on_path!(mma_tf32, Mma, Tf32: wide_layers * 5, narrow_layers * 5, grouped_layers * 4, stems * 4, transformer * 8);
on_path!(mma_f16, Mma, F16:
    wide_layers * 5, narrow_layers * 5, grouped_layers * 4, stems * 4, inverted_residuals * 3, branches * 1);
on_path!(mma_bf16, Mma, Bf16: narrow_layers * 2, branches * 1);
on_path!(wgmma_tf32, Wgmma, Tf32:
    ranking * 6, wide_layers * 14, narrow_layers * 10, grouped_layers * 8, many_tiles * 2, sliced_batch * 1,
    stems * 4, inverted_residuals * 3, branches * 2);
on_path!(wgmma_f16, Wgmma, F16:
    wide_layers * 14, narrow_layers * 10, grouped_layers * 8, many_tiles * 2, sliced_batch * 1, stems * 6,
    inverted_residuals * 8, extreme_weights * 1, faint_spectrum * 1, branches * 2, transformer * 3);
on_path!(wgmma_bf16, Wgmma, Bf16: wide_layers * 2, stems * 1, inverted_residuals * 1, branches * 1, transformer * 1);

on_path!(plain_blocks, Plain, F32: attention * 4, patches * 8, large_depthwise * 8);
on_path!(mma_f16_blocks, Mma, F16: attention * 30, many_heads * 1, patches * 2);
on_path!(mma_bf16_blocks, Mma, Bf16: attention * 5);
on_path!(wgmma_f16_blocks, Wgmma, F16: attention * 40, many_heads * 1, patches * 12, large_depthwise * 10);
on_path!(wgmma_bf16_blocks, Wgmma, Bf16: attention * 8, patches * 2, large_depthwise * 2);

on_path!(plain_masks, Plain, F32: long_masks * 3, positions_first * 6);
on_path!(mma_f16_masks, Mma, F16: long_masks * 5, positions_first * 3, prompt * 1);
on_path!(wgmma_tf32_masks, Wgmma, Tf32: long_masks * 3, normalized * 3);
on_path!(mma_tf32_masks, Mma, Tf32: normalized * 2);
on_path!(wgmma_f16_masks, Wgmma, F16: long_masks * 8, positions_first * 6, prompt * 2);

on_path!(plain_gates, Plain, F32: gates * 6);
on_path!(mma_f16_gates, Mma, F16: gates * 8);
on_path!(wgmma_tf32_gates, Wgmma, Tf32: gates * 6, feed_forwards * 3);
on_path!(mma_tf32_gates, Mma, Tf32: feed_forwards * 2);
on_path!(wgmma_f16_gates, Wgmma, F16: gates * 14);

on_path!(plain_fusions, Plain, F32: shifted_windows * 6, sliced_tokens * 2);
on_path!(mma_f16_fusions, Mma, F16: shifted_windows * 3, layer_scale * 2);
on_path!(wgmma_f16_fusions, Wgmma, F16: shifted_windows * 8, layer_scale * 4, sliced_tokens * 2);

on_path!(plain_codes, Plain, F32: integer_layers * 10, integer_block * 1, coded_weights * 10);
on_path!(mma_codes, Mma, F32: integer_layers * 20, integer_block * 2);
on_path!(wgmma_codes, Wgmma, F32: integer_layers * 40, integer_block * 4);
on_path!(mma_f16_codes, Mma, F16: coded_weights * 10);
on_path!(wgmma_tf32_codes, Wgmma, Tf32: coded_weights * 10);
on_path!(wgmma_f16_codes, Wgmma, F16: coded_weights * 20);

on_path!(plain_steps, Plain, F32: few_rows * 16, projections * 2);
on_path!(wgmma_f16_steps, Wgmma, F16: few_rows * 16, projections * 1, rotary_angles * 1);
on_path!(wgmma_bf16_steps, Wgmma, Bf16: few_rows * 3);

#[test]
#[ignore = "needs a GPU"]
fn every_variant_of_a_tall_product() {
    for precision in [Precision::F16, Precision::Tf32] {
        check_variants(Path::Wgmma, precision, 1, tall_product, |_| (0..36).collect());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_variant_of_a_tall_gate() {
    check_variants(Path::Wgmma, Precision::F16, 1, tall_gate, |_| (0..24).collect());
}

//! Every algorithm, in every arithmetic and on every family of CPUs, against the definition.

use fastrand::Rng;

use super::*;
use crate::backend::Precision;
use crate::backend::cpu::image::{Chain, Link, Pooling};
use crate::backend::cpu::kernel::{Context, Kernel};
use crate::backend::cpu::simd::Simd;
use crate::graph::eval::evaluate;
use crate::graph::{Activation, Bytes, DType, Epilogue, Node, Op, Pool, PoolKind, View, Window};

/// Fills the gaps between the pixels of an output, which must stay as they are.
const UNTOUCHED: f32 = 12345.0;

fn random(rng: &mut Rng, shape: &[usize], low: f32, high: f32) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |_| f64::from(low + (high - low) * rng.f32())).unwrap()
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// One node, with its operands after the first.
struct Case {
    geometry: Geometry,
    op: Op,
    operands: Vec<Tensor>,
    fits_float16: bool,
}

impl Case {
    fn geometry(shape: &[usize], window: [Window; 2], filters: usize) -> Geometry {
        let count = |axis: usize| {
            let window: Window = window[axis];
            (shape[axis + 1] + window.pad_before + window.pad_after).saturating_sub(window.span()) / window.stride + 1
        };
        let input = [shape[1], shape[2]];
        let output = [count(0), count(1)];
        Geometry { batch: shape[0], input, output, window, channels: shape[3], filters, output_pitch: filters }
    }

    fn conv(rng: &mut Rng, shape: &[usize], window: [Window; 2], groups: usize, filters: usize) -> Self {
        let geometry = Self::geometry(shape, window, filters);
        let mut per_filter = |low, high| rng.bool().then(|| random(rng, &[filters], low, high));
        let scale = per_filter(0.1, 3.0);
        let bias = per_filter(-1.0, 1.0);
        let slopes = per_filter(0.0, 0.5);
        let activation = pick(rng, &[None, None, Some(Activation::RELU), Some(Activation::SILU)]);
        let epilogue = Epilogue { scale, bias, slopes: slopes.filter(|_| activation.is_none()), activation };
        let weight_shape = [filters, window[0].size, window[1].size, shape[3] / groups];
        let bound = (weight_shape[1..].iter().product::<usize>() as f32).sqrt().recip();
        let mut operands = vec![random(rng, &weight_shape, -bound, bound)];
        operands.extend(rng.bool().then(|| random(rng, &[geometry.pixels() * filters], -1.0, 1.0)));
        Self { geometry, op: Op::Conv(Box::new(Conv { window, groups, epilogue })), operands, fits_float16: true }
    }

    fn expected(&self, input: &Tensor) -> Tensor {
        let buffers: Vec<Tensor> = [input].into_iter().chain(&self.operands).cloned().collect();
        let inputs = buffers.iter().map(|tensor| View { node: 0, layout: Layout::dense(tensor.shape()) }).collect();
        let Geometry { batch, output: [height, width], filters, .. } = self.geometry;
        let shape = vec![batch, height, width, filters];
        evaluate(&Node { op: self.op.clone(), inputs, dtype: DType::F32, shape, layers: Vec::new() }, &buffers).unwrap()
    }

    /// The layers that can compute it and that `wanted` accepts.
    fn layers(&self, target: Target, mut wanted: impl FnMut(Algorithm) -> bool) -> Vec<Box<dyn Layer>> {
        let conv = match &self.op {
            Op::Conv(conv) => conv,
            Op::Pool(pool) => {
                return vec![Box::new(Pooling { simd: target.simd, geometry: self.geometry, kind: pool.kind })];
            }
            _ => unreachable!(),
        };
        let mut arithmetics = Arithmetics::with_setting(target.simd, Precision::F32, "").unwrap();
        arithmetics.usable = vec![Arithmetic::Plain, Arithmetic::Paired, Arithmetic::Bf16, Arithmetic::Bf16Amx];
        arithmetics.usable.extend(self.fits_float16.then_some(Arithmetic::F16));
        arithmetics.usable.retain(|arithmetic| arithmetic.runs_on(target.simd));
        let costs = CostModel::new(target, arithmetics, 0);
        let weights = &self.operands[0];
        let team = Team::new(target.threads).unwrap();
        let weight_layout = &Layout::dense(weights.shape());
        let problem =
            Problem { geometry: self.geometry, conv, weights, weight_layout, input_strides: None, rescaling: None };
        let compiler = Compiler { costs: &costs, permitted: &[], packed: &PackedWeights::default(), team: &team };
        let candidates = problem.candidates(&costs).into_iter().filter(|&(algorithm, _)| wanted(algorithm));
        // So many cycles that even small layers are cut into tasks.
        candidates.map(|(algorithm, _)| problem.prepare_with(algorithm, 1 << 20, &compiler).unwrap()).collect()
    }
}

/// Runs the layers as one chain, and compares with the expected pixels.
fn check(cases: &[Case], layers: Vec<Box<dyn Layer>>, input: &Tensor, expected: &Tensor, target: Target) {
    let mut inputs = vec![input.bytes().as_ptr()];
    let links = cases.iter().zip(layers).map(|(case, layer)| {
        inputs.extend(case.operands.get(1).map(|residual| residual.bytes().as_ptr()));
        Link { layer, residual: case.operands.get(1).map(|_| (inputs.len() - 1, 0)) }
    });
    let chain = Chain::new(links.collect(), 0, target.threads);
    let geometry = cases[cases.len() - 1].geometry;
    let mut output = vec![UNTOUCHED; geometry.pixels() * geometry.output_pitch + PANEL];
    let scratch_bytes = chain.scratch_bytes().next_multiple_of(64);
    // Scratch space starts as NaN, and ends in bytes that must stay so.
    let mut memory =
        [chain.shared_bytes(), scratch_bytes * target.threads].map(|len| Bytes::zeroed(len + 256).unwrap());
    for bytes in memory.iter_mut() {
        bytes.fill(0xff);
    }
    let context = Context {
        inputs: &inputs,
        output: output.as_mut_ptr().cast(),
        shared: memory[0].as_mut_ptr(),
        scratch: memory[1].as_mut_ptr(),
        scratch_bytes,
        flushes_denormals: true,
        target,
        team: &Team::new(target.threads).unwrap(),
        observer: None,
    };
    // SAFETY: all buffers have the sizes that the geometries give.
    unsafe { chain.run(&context) };
    let what = format!("{} on {target:?} for {geometry:?}", chain.name());
    assert!(memory.iter().all(|bytes| bytes.ends_with(&[0xff; 256])), "{what} overran its scratch space");
    let mut error = 0.0;
    let mut norm = 1e-12;
    for (pixel, expected) in
        output.chunks_mut(geometry.output_pitch).zip(expected.elements::<f32>().chunks(geometry.filters))
    {
        for (got, &expected) in pixel.iter_mut().zip(expected) {
            error += (f64::from(std::mem::replace(got, UNTOUCHED)) - f64::from(expected)).powi(2);
            norm += f64::from(expected).powi(2);
        }
    }
    assert!(output.iter().all(|&value| value == UNTOUCHED), "{what} wrote outside its pixels");
    let error = (error / norm).sqrt();
    let tolerance = match () {
        () if what.contains("bf16") => 2e-2,
        () if what.contains("f16") => 5e-3,
        () => 3e-5,
    };
    assert!(error < tolerance, "{what} is off by {error}");
}

fn targets(rng: &mut Rng) -> Vec<Target> {
    Simd::available().into_iter().map(|simd| Target { simd, threads: rng.usize(1..4) }).collect()
}

fn check_algorithms(rng: &mut Rng, mut case: Case, input: &Tensor) {
    case.geometry.output_pitch += pick(rng, &[0, 5]);
    let expected = case.expected(input);
    for target in targets(rng) {
        for layer in case.layers(target, |algorithm| !matches!(algorithm, Algorithm::Winograd(..)) || rng.u8(..4) == 0)
        {
            check(std::slice::from_ref(&case), vec![layer], input, &expected, target);
        }
    }
}

fn random_window(rng: &mut Rng) -> Window {
    let size = pick(rng, &[1, 1, 2, 3, 3, 3, 4, 5, 7]);
    let stride = pick(rng, &[1, 1, 1, 2, 2, 3]);
    let pad_before = rng.usize(..=size);
    let pad_after = rng.usize(..=size);
    Window { size, stride, dilation: pick(rng, &[1, 1, 1, 2, 3]), pad_before, pad_after }
}

fn square(size: usize, stride: usize) -> [Window; 2] {
    [Window { size, stride, dilation: 1, pad_before: size / 2, pad_after: size / 2 }; 2]
}

#[test]
fn every_algorithm_matches_the_definition() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..150 {
        let window = if rng.u8(..6) == 0 { square(1, 1) } else { [random_window(rng), random_window(rng)] };
        let (groups, channels, filters) = match rng.u8(..4) {
            0 => (pick(rng, &[3, 16, 35, 64]), 1, pick(rng, &[1, 1, 1, 2])),
            1 => (pick(rng, &[2, 6]), pick(rng, &[2, 9]), pick(rng, &[4, 18])),
            _ => (1, pick(rng, &[1, 3, 16, 17, 50, 70]), pick(rng, &[1, 15, 16, 33, 81])),
        };
        let shape = [rng.usize(1..3), rng.usize(1..12), rng.usize(1..24), groups * channels];
        let case = Case::conv(rng, &shape, window, groups, groups * filters);
        let input = random(rng, &shape, -1.0, 2.0);
        check_algorithms(rng, case, &input);
    }
}

#[test]
fn windows_that_lie_mostly_in_the_padding_match_the_definition() {
    let rng = &mut Rng::with_seed(9);
    for (shape, dilation, groups, filters) in [
        ([1, 15, 17, 40], 12, 1, 70),
        ([3, 15, 17, 8], 16, 2, 36),
        ([2, 5, 4, 33], 36, 1, 300),
        ([1, 2, 2, 5], 1, 1, 3),
        ([1, 3, 3, 5], 2, 1, 288),
    ] {
        let window = Window { size: 3, stride: 1, dilation, pad_before: dilation, pad_after: dilation };
        let case = Case::conv(rng, &shape, [window; 2], groups, filters);
        assert!(PerTap::suits(&ConvDims::new(case.geometry, groups)));
        let input = random(rng, &shape, -1.0, 2.0);
        check_algorithms(rng, case, &input);
    }
}

/// The choice needs no hardware, since the candidates come with their costs.
#[test]
fn readers_and_weights_rule_out_fast_algorithms() {
    use {Algorithm::*, Arithmetic::*};
    let rng = &mut Rng::with_seed(10);
    let conv = Conv { window: square(3, 1), groups: 1, epilogue: Epilogue::default() };
    let shape = [8, 3, 3, 8];
    let choice = |weights: &Tensor, permitted: Permitted, by_speed: &[Algorithm], is_paired_forced: bool| {
        let geometry = Case::geometry(&[1, 8, 8, 8], conv.window, 8);
        let weight_layout = &Layout::dense(&shape);
        let problem = Problem { geometry, conv: &conv, weights, weight_layout, input_strides: None, rescaling: None };
        let candidates = by_speed.iter().zip(1..).map(|(&algorithm, place)| (algorithm, place as f32 * 1e6));
        problem.choose(candidates.collect(), permitted, is_paired_forced, &|_| false).unwrap().0
    };
    let trained = random(rng, &shape, -1.0, 1.0);
    let positive = random(rng, &shape, 0.0, 1.0);
    let negative = random(rng, &shape, -1.0, 0.0);
    let sparse = Tensor::from_fn(DType::F32, &shape, |at| if at % 5 == 0 { rng.f64() - 0.5 } else { 0.0 }).unwrap();
    let whole = Tensor::from_fn(DType::F32, &shape, |_| rng.i64(-3..3)).unwrap();

    let on_amd = [Winograd(Paired, [6, 6]), Winograd(Plain, [6, 6]), Im2col(Paired), Im2col(Plain)];
    assert_eq!(choice(&trained, Permitted::ALL, &on_amd, false), on_amd[0]);
    assert_eq!(choice(&trained, Permitted { winograd: false, paired: true }, &on_amd, false), Im2col(Paired));
    assert_eq!(choice(&trained, Permitted::NONE, &on_amd, true), Im2col(Plain));
    for weights in [&positive, &negative, &sparse, &whole] {
        assert_eq!(choice(weights, Permitted::ALL, &on_amd, true), Im2col(Plain));
    }
    assert_eq!(choice(&trained, Permitted::ALL, &[Im2col(Plain), Im2col(Paired)], true), Im2col(Paired));

    let in_bf16 = [Winograd(Bf16, [4, 4]), Im2col(Bf16), Im2col(Plain)];
    assert_eq!(choice(&trained, Permitted::ALL, &in_bf16, false), in_bf16[0]);
    assert_eq!(choice(&trained, Permitted::NONE, &in_bf16, false), Im2col(Bf16));
    assert_eq!(choice(&positive, Permitted::ALL, &in_bf16, false), Im2col(Bf16));
    assert_eq!(choice(&whole, Permitted::ALL, &in_bf16, false), Im2col(Plain));
}

#[test]
fn paired_arithmetic_is_forced_only_where_it_can_run() {
    for simd in Simd::available() {
        let with = |setting| Arithmetics::with_setting(simd, Precision::F32, setting).map(|it| it.usable);
        let expected = Arithmetic::Paired.runs_on(simd).then(|| vec![Arithmetic::Plain, Arithmetic::Paired]);
        assert_eq!(with("paired").ok(), expected);
        assert_eq!(with("plain").unwrap(), [Arithmetic::Plain]);
        assert!(with("fastest").is_err());
    }
}

#[test]
fn narrow_groups_match_the_definition() {
    let rng = &mut Rng::with_seed(6);
    for (groups, channels, filters) in [(13, 8, 8), (8, 4, 4), (6, 3, 5), (2, 16, 24), (10, 1, 2)] {
        for (stride, width) in [(1, 14), (1, 10), (2, 28), (2, 5)] {
            let shape = [1, 4, width, groups * channels];
            let case = Case::conv(rng, &shape, square(3, stride), groups, groups * filters);
            let input = random(rng, &shape, -1.0, 2.0);
            check_algorithms(rng, case, &input);
        }
    }
}

#[test]
fn depthwise_windows_match_the_definition_in_whole_vectors_and_on_dilated_grids() {
    let rng = &mut Rng::with_seed(7);
    for (size, stride, dilation) in
        [(3, 1, 1), (3, 2, 1), (3, 1, 2), (3, 1, 5), (5, 1, 2), (7, 1, 3), (3, 2, 2), (5, 2, 1)]
    {
        for (width, channels) in [(1, 16), (2, 32), (9, 16), (24, 48), (17, 20), (19, 64), (3, 128)] {
            let pad_before = rng.usize(..=size * dilation);
            let pad_after = rng.usize(..=size * dilation);
            let window = [square(3, stride)[0], Window { size, stride, dilation, pad_before, pad_after }];
            let shape = [1, 5, width, channels];
            let case = Case::conv(rng, &shape, window, channels, channels);
            let input = random(rng, &shape, -1.0, 2.0);
            check_algorithms(rng, case, &input);
        }
    }
}

#[test]
fn every_tile_of_rows_and_panels_matches_the_definition() {
    let rng = &mut Rng::with_seed(8);
    for (rows, filters) in (1..=17).flat_map(|rows| [8, 17, 32, 45, 64, 80, 97].map(|filters| (rows, filters))) {
        let shape = [1, 1, rows, pick(rng, &[1, 2, 31, 48, 49, 97])];
        // Rows of zeros have no scale of their own.
        let is_zero: Vec<bool> = (0..rows).map(|_| rng.u8(..8) == 0).collect();
        let value = |index: usize| if is_zero[index / shape[3]] { 0.0 } else { f64::from(rng.f32() + 0.5) };
        let input = Tensor::from_fn(DType::F32, &shape, value).unwrap();
        let case = Case::conv(rng, &shape, square(1, 1), 1, filters);
        check_algorithms(rng, case, &input);
    }
}

#[test]
fn deep_rows_and_many_blocks_match_the_definition() {
    let rng = &mut Rng::with_seed(2);
    for (shape, size, filters) in
        [([1, 5, 5, 520], 3, 20), ([1, 1, 17, 4800], 1, 40), ([1, 1, 1, 1001], 1, 931), ([1, 9, 31, 200], 1, 230)]
    {
        let case = Case::conv(rng, &shape, square(size, 1), 1, filters);
        let input = random(rng, &shape, 0.0, 1.0);
        check_algorithms(rng, case, &input);
    }
}

#[test]
fn small_layers_match_the_definition_on_many_threads() {
    let rng = &mut Rng::with_seed(13);
    for (shape, size, filters) in [([1, 7, 7, 40], 3, 150), ([1, 14, 14, 64], 1, 256), ([2, 5, 9, 24], 3, 64)] {
        let case = Case::conv(rng, &shape, square(size, 1), 1, filters);
        let input = random(rng, &shape, -1.0, 2.0);
        let expected = case.expected(&input);
        for threads in [7, 16] {
            let target = Target { simd: Simd::best(None), threads };
            for layer in case.layers(target, |_| true) {
                check(std::slice::from_ref(&case), vec![layer], &input, &expected, target);
            }
        }
    }
}

#[test]
fn accuracy_does_not_depend_on_the_scales_of_rows_and_channels() {
    let rng = &mut Rng::with_seed(3);
    for overall in [1e-25f32, 1e-6, 1.0, 1e8, 1e25] {
        let shape = [1, 1, 20, 100];
        let scales = random(rng, &[100], -12.0, 12.0);
        let scale = |index: usize| scales.elements::<f32>()[index % 100].exp();
        let input = Tensor::from_fn(DType::F32, &shape, |index| f64::from(rng.f32() * scale(index) * overall)).unwrap();
        let weights =
            Tensor::from_fn(DType::F32, &[32, 1, 1, 100], |index| f64::from((rng.f32() - 0.5) / scale(index))).unwrap();
        let op = Op::Conv(Box::new(Conv { window: square(1, 1), groups: 1, epilogue: Epilogue::default() }));
        check_algorithms(
            rng,
            Case {
                geometry: Case::geometry(&shape, square(1, 1), 32),
                op,
                operands: vec![weights],
                fits_float16: false,
            },
            &input,
        );
    }
}

fn random_pool(rng: &mut Rng, shape: &[usize], window: [Window; 2]) -> Case {
    let count_padding = rng.bool();
    let kind = pick(rng, &[PoolKind::Max, PoolKind::Sum, PoolKind::Average { count_padding }]);
    Case {
        geometry: Case::geometry(shape, window, shape[3]),
        op: Op::Pool(Pool { window, kind }),
        operands: Vec::new(),
        fits_float16: true,
    }
}

#[test]
fn pooling_matches_the_definition() {
    let rng = &mut Rng::with_seed(4);
    for _ in 0..150 {
        let shape = [rng.usize(1..3), rng.usize(1..12), rng.usize(1..20), pick(rng, &[1, 7, 16, 50, 133])];
        let window = [random_window(rng), random_window(rng)];
        let case = random_pool(rng, &shape, window);
        let input = random(rng, &shape, -2.0, 1.0);
        check_algorithms(rng, case, &input);
    }
}

#[test]
fn maxima_of_two_by_two_match_the_definition() {
    let rng = &mut Rng::with_seed(11);
    for (stride, dilation, padding) in [(2, 1, 0), (1, 1, 1), (2, 3, 1)] {
        let shape = [2, 7, 9, 32];
        let window = [Window { size: 2, stride, dilation, pad_before: padding, pad_after: padding }; 2];
        let op = Op::Pool(Pool { window, kind: PoolKind::Max });
        let case = Case { geometry: Case::geometry(&shape, window, 32), op, operands: Vec::new(), fits_float16: true };
        let input = random(rng, &shape, -2.0, 1.0);
        check_algorithms(rng, case, &input);
    }
}

#[test]
fn an_algorithm_in_use_is_kept_unless_it_is_much_slower() {
    let conv = Conv { window: square(3, 1), groups: 1, epilogue: Epilogue::default() };
    let weights = &random(&mut Rng::with_seed(12), &[8, 3, 3, 8], -1.0, 1.0);
    let geometry = Case::geometry(&[1, 8, 8, 8], conv.window, 8);
    let weight_layout = &Layout::dense(weights.shape());
    let problem = Problem { geometry, conv: &conv, weights, weight_layout, input_strides: None, rescaling: None };
    let quickest = Algorithm::Winograd(Arithmetic::Plain, [6, 6]);
    let in_use = Algorithm::Winograd(Arithmetic::Plain, [4, 4]);
    for (cycles, expected) in [(1.1e6, in_use), (2e6, quickest)] {
        let candidates = vec![(quickest, 1e6), (in_use, cycles)];
        let choice = problem.choose(candidates, Permitted::ALL, false, &|algorithm| algorithm == in_use);
        assert_eq!(choice.unwrap().0, expected);
    }
}

#[test]
fn chains_match_their_layers_in_turn() {
    let rng = &mut Rng::with_seed(5);
    for _ in 0..30 {
        let shape = [rng.usize(1..3), rng.usize(10..40), rng.usize(20..80), pick(rng, &[3, 8])];
        let input = random(rng, &shape, -1.0, 1.0);
        let window = square(pick(rng, &[1, 3, 3]), pick(rng, &[1, 1, 2]));
        let mut cases = vec![Case::conv(rng, &shape, window, 1, 20)];
        let mut expected = cases[0].expected(&input);
        for _ in 0..rng.usize(1..4) {
            let shape = expected.shape().to_vec();
            let window = square(rng.usize(2..6), rng.usize(1..3));
            cases.push(match rng.u8(..5) {
                0 => random_pool(rng, &shape, window),
                1 => Case::conv(rng, &shape, square(1, 1), 1, 9),
                2 => Case::conv(rng, &shape, window, shape[3], shape[3]),
                3 => {
                    let window = [random_window(rng), random_window(rng)];
                    Case::conv(rng, &shape, window, 1, 16)
                }
                _ => {
                    let window = [random_window(rng), window[1]];
                    Case::conv(rng, &shape, window, shape[3], shape[3])
                }
            });
            expected = cases[cases.len() - 1].expected(&expected);
        }
        for target in targets(rng) {
            let layers = cases.iter().enumerate().map(|(index, case)| {
                let mut layers = case.layers(target, |_| true);
                layers.retain(|layer| if index == 0 { layer.row_step().is_some() } else { layer.reads_rings() });
                layers.swap_remove(rng.usize(..layers.len()))
            });
            check(&cases, layers.collect(), &input, &expected, target);
        }
    }
}

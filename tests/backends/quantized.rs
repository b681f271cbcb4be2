//! Narrow weights and codes between layers, against the same networks in float operators.

use mxpred::Result;
use mxpred::backend::{self, CpuInt8, Device, Options, Quantize};
use mxpred::graph::quantized::Packing;
use mxpred::graph::{Activation, DType, Graph, HalfFormat, PoolKind, Tensor, Value, Window};
use mxpred::optimize::define_in_floats;

use crate::harness::{Net, Subject, assert_close, assert_within, optimized};
use crate::spelling::{BYTES, Spelling};

fn built(seed: u64, is_plain: bool, build: impl Fn(&Spelling) -> Result<Value>) -> (Graph, Vec<Tensor>) {
    let net = Net::new(seed);
    let output = build(&Spelling { net: &net, is_plain }).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    net.finish(&[output])
}

/// Each CPU subject with each kind of integer instructions. Those that the CPU lacks repeat a lower one.
fn with_every_dot(subjects: &[Subject]) -> Vec<Subject> {
    let mut all = Vec::new();
    for subject in subjects {
        let count = if subject.device == Device::Cpu { 3 } else { 1 };
        for &kind in &[CpuInt8::Plain, CpuInt8::Dot, CpuInt8::Matrix][..count] {
            all.push(Subject { options: Options { cpu_int8: Some(kind), ..subject.options.clone() }, ..*subject });
        }
    }
    all
}

/// Holds the subjects, and the float definition of the optimised graph, to the plain spelling.
fn check(subjects: &[Subject], seeds: u64, tolerance: f64, build: impl Fn(&Spelling) -> Result<Value>) {
    for seed in 0..seeds {
        let (plain, inputs) = built(seed, true, &build);
        let expected = &Subject::reference().run(&plain, &inputs).unwrap()[0];
        let graph = optimized(built(seed, false, &build).0);
        assert!(graph.nodes.iter().any(|node| node.works_on_codes()), "seed {seed}: nothing stayed narrow");
        let tolerance = if expected.dtype().is_float() { tolerance } else { 0.0 };
        for subject in with_every_dot(subjects) {
            let Options { cpu_isa, cpu_int8, .. } = subject.options;
            let place = format!("seed {seed} on {:?} {cpu_isa:?} {cpu_int8:?}", subject.device);
            assert_within(tolerance, &subject.run(&graph, &inputs).unwrap()[0], expected, &place);
            if subject.device == Device::Reference {
                let defined = define_in_floats(graph.clone(), backend::evaluate_constant, &|_, _| false).unwrap();
                assert!(!defined.nodes.iter().any(|node| node.works_on_codes()), "{place}");
                assert_within(tolerance, &subject.run(&defined, &inputs).unwrap()[0], expected, &place);
            }
        }
    }
}

fn convolutions(subjects: &[Subject]) {
    check(subjects, 70, 1e-5, |it| {
        let groups = it.net.pick(&[1, 1, 1, 2]);
        let channels = groups * it.net.pick(&[1, 3, 4, 9, 16, 24]);
        let filters = groups * it.net.pick(&[1, 7, 16, 17, 40, 65]);
        let x = it.images([it.net.between(1, 2), channels, it.net.between(5, 7), it.net.between(5, 9)])?;
        it.tail(it.conv(&x, filters, [it.window(), it.window()], groups)?)
    });
}

/// On both sides of the sizes from which Winograd's algorithm is used.
fn three_by_three_convolutions(subjects: &[Subject]) {
    check(subjects, 18, 1e-5, |it| {
        let (channels, filters) = it.net.pick(&[(16, 5), (16, 24), (32, 32), (32, 40), (32, 67)]);
        let x = it.images([it.net.between(1, 2), channels, it.net.between(13, 16), it.net.between(13, 22)])?;
        let windows = [(); 2].map(|()| Window { size: 3, stride: 1, dilation: 1, ..it.window() });
        it.tail(it.conv(&x, filters, windows, 1)?)
    });
}

/// Winograd's algorithm has 26 bits for a sum. These filters reach just short of that, or past it.
fn three_by_three_sums_are_exact(subjects: &[Subject]) {
    let alone = |subject: &Subject| Subject { options: Options { threads: 1, ..subject.options.clone() }, ..*subject };
    let subjects: Vec<Subject> = subjects.iter().map(alone).collect();
    for heaviest in [114, 115] {
        check(&subjects, 1, 0.0, |it| {
            let builder = &it.net.builder;
            let weight = |index: usize| [114, 115, -114][index / (9 * 128) % 3];
            let weights = builder.tabulate(DType::I8, &[32, 128, 3, 3], |index| weight(index).min(heaviest))?;
            let x =
                it.net.fed(Tensor::from_fn(DType::U8, &[1, 128, 14, 14], |index| 255 - i64::from(index % 997 == 0))?);
            let windows = [Window { size: 3, ..Window::POINT }; 2];
            if it.is_plain {
                return x.convert(DType::I32)?.conv(&weights.convert(DType::I32)?, &windows, 1);
            }
            x.integer_conv(
                &weights,
                [&builder.full(DType::U8, &[], 0)?, &builder.full(DType::I8, &[], 0)?],
                &windows,
                1,
            )
        });
    }
}

fn pointwise_convolutions(subjects: &[Subject]) {
    check(subjects, 40, 1e-5, |it| {
        let x = it.images([1, it.net.pick(&[4, 30, 64, 128, 130]), 1, it.net.pick(&[1, 2, 5, 16, 33, 64, 80, 131])])?;
        it.tail(it.conv(&x, it.net.pick(&[8, 31, 48, 64, 72]), [Window::POINT; 2], 1)?)
    });
}

fn depthwise_convolutions(subjects: &[Subject]) {
    check(subjects, 50, 1e-5, |it| {
        let channels = it.net.pick(&[2, 13, 16, 24, 67]);
        let x = it.images([it.net.between(1, 2), channels, it.net.pick(&[5, 7, 17]), it.net.between(5, 16)])?;
        it.tail(it.conv(&x, channels, [it.window(), it.window()], channels)?)
    });
}

/// With symmetric weights and codes for results, as in a calibrated MobileNet.
fn three_by_three_depthwise_convolutions(subjects: &[Subject]) {
    check(subjects, 30, 0.0, |it| {
        let channels = it.net.pick(&[5, 16, 32, 50, 64, 96, 144]);
        let x = it.images([it.net.between(1, 2), channels, it.net.between(5, 9), it.net.between(3, 9)])?;
        let windows = [Window { size: 3, ..it.window() }, Window { size: 3, dilation: 1, ..it.window() }];
        let y = it.bias(&x.conv(&it.symmetric_weights(&[channels, 1, 3, 3])?, &windows, channels)?)?;
        Ok(it.requantize(&y.clamp(-1.25, 6.0)?)?[1].clone())
    });
}

/// Their tiles go from sums to codes in registers.
fn symmetric_convolutions(subjects: &[Subject]) {
    check(subjects, 30, 0.0, |it| {
        let groups = it.net.pick(&[1, 1, 2]);
        let channels = it.net.pick(&[3, 16, 40]);
        let filters = groups * it.net.pick(&[16, 24, 32, 48, 64, 112]);
        let x = it.images([1, groups * channels, it.net.between(1, 9), it.net.between(1, 9)])?;
        let y = x.conv(&it.symmetric_weights(&[filters, channels, 1, 1])?, &[Window::POINT; 2], groups)?;
        let [y, codes] = it.requantize(&it.bias(&y)?)?;
        if it.net.pick(&[true, false]) {
            return Ok(codes);
        }
        Ok(it.requantize(&y.add(it.images(y.dims()?)?)?.relu()?)?[1].clone())
    });
}

/// The scale of the activations, which only a run tells, times one for each filter or for all.
fn products_with_dynamic_scales(subjects: &[Subject]) {
    check(subjects, 12, 1e-5, |it| {
        let columns = it.net.pick(&[1, 5, 70]);
        let x = it.net.input(&[it.net.between(1, 9), 40]).add(it.net.pick(&[-2.0, 0.0, 2.0]))?;
        let [codes, scale, zero_point] = x.quantize_by_range()?;
        let weights = it.net.builder.constant(it.random_codes(DType::I8, &[40, columns]))?;
        let sums = match it.is_plain {
            true => codes
                .convert(DType::F32)?
                .sub(zero_point.convert(DType::F32)?)?
                .matmul(&weights.convert(DType::F32)?)?,
            false => codes.integer_matmul(&weights, [&zero_point, &it.net.builder.full(DType::I8, &[], 0)?])?,
        };
        let scales = scale.mul(it.scales(1.0 / 128.0, it.net.pick(&[&[][..], &[columns]]))?)?;
        it.bias(&sums.convert(DType::F32)?.mul(scales)?)
    });
}

fn pooling_and_joining(subjects: &[Subject]) {
    check(subjects, 24, 0.0, |it| {
        let x = it.images([it.net.between(1, 2), it.net.pick(&[3, 16, 83]), 7, 6])?;
        let windows = [Window { size: 3, stride: 2, dilation: 1, pad_before: 1, pad_after: 1 }; 2];
        let pooled = x.pool(PoolKind::Max, &windows, &[4, 3])?;
        let branch =
            || Ok::<_, mxpred::Error>(it.requantize(&it.conv(&pooled, 20, [Window::POINT; 2], 1)?)?[0].clone());
        let joined = Value::concat(&[branch()?, pooled.clone(), branch()?], 1)?;
        Ok(it.requantize(&joined)?[1].clone())
    });
}

/// Past 2^24, where float32 would round them, and with zero points that only a run tells.
fn integer_sums_are_exact(subjects: &[Subject]) {
    check(subjects, 16, 0.0, |it| {
        let [left, right] = [(); 2].map(|()| it.net.pick(&BYTES));
        let depth = it.net.pick(&[5, 257, 1501]);
        let columns = it.net.pick(&[3, 33]);
        let x = it.net.fed(it.random_codes(left, &[it.net.between(1, 9), depth]));
        let weights = it.net.builder.constant(it.random_codes(right, &[depth, columns]))?;
        let x_zero = it.net.fed(Tensor::from_fn(left, &[], |_| left.range().0)?);
        let weight_zero = it.net.builder.tabulate(right, &[columns], |column| right.range().1 - column as f64)?;
        if !it.is_plain {
            return x.integer_matmul(&weights, [&x_zero, &weight_zero]);
        }
        let steps = |codes: &Value, zero: &Value| codes.convert(DType::I32)?.sub(zero.convert(DType::I32)?);
        steps(&x, &x_zero)?.matmul(&steps(&weights, &weight_zero)?)
    });
}

fn block_product(it: &Spelling) -> Result<Value> {
    let packing = Packing { bits: it.net.pick(&[2, 4, 4, 8, 8]), signed: it.net.pick(&[true, false]) };
    let filters = it.net.pick(&[1, 15, 32, 33, 70]);
    let blocks = it.net.between(1, 3);
    let block = it.net.pick(&[16, 32, 32, 48, 128]);
    let depth = blocks * block - it.net.pick(&[0, 0, 5]);
    let zero_points = it.constant_codes(packing, it.net.pick(&[&[][..], &[filters, blocks, 1]]))?;
    let scales = it.scales(f64::from(1 << packing.bits).recip(), &[filters, blocks, 1])?;
    let weights = it.dequantize(&it.constant_codes(packing, &[filters, blocks, block])?, &scales, &zero_points)?;
    let x = it.net.input(&[it.net.pick(&[1, 1, 2, 7, 15, 70]), depth]);
    x.matmul(&weights.merge_axes(1..3)?.slice(1, 0..depth)?.transposed()?)
}

fn blocks_of_weights(subjects: &[Subject]) {
    check(subjects, 50, 1e-4, |it| {
        let y = it.bias(&block_product(it)?)?;
        y.add(it.net.input(y.shape()))?.activate(Activation::Gelu)
    });
}

fn blocks_of_weights_with_rounded_activations(subjects: &[Subject]) {
    check(subjects, 50, 0.02, |it| block_product(it).inspect(Value::permit_rounded_operand));
}

/// In any layout, with NaN, and also where a cast is not of whole numbers.
fn maps_between_codes(subjects: &[Subject]) {
    crate::harness::check(subjects, 30, |net| {
        let it = Spelling { net: &Net::new(net.between(0, 1000) as u64), is_plain: false };
        let dtype = net.pick(&BYTES);
        let shape = [net.pick(&[1, 3, 40]), net.pick(&[2, 17, 1100])];
        let number = |dtype, number: f64| net.builder.full(dtype, &[], number);
        let scale = number(DType::F32, 0.25)?;
        let zero_point = net.fed(it.random_codes(dtype, &[]));
        let x = net.fed(it.random_codes(dtype, &shape)).dequantize(&scale, &zero_point)?;
        let codes =
            x.mul(1.5)?.replace_where(&x.equal(0.25)?, f64::NAN)?.quantize(&scale, &zero_point, dtype.range())?;
        let cut = x.clamp(0.0, 100.5)?.convert(dtype)?;
        let wrapped = x.mul(9.0)?.clamp(-300.0, 300.0)?.convert(dtype)?;
        let again = x.quantize(&number(DType::F32, 0.5)?, &number(dtype, 3.0)?, dtype.range())?.to_float()?;
        Ok(vec![if net.pick(&[true, false]) { codes.transposed()? } else { codes }, cut, wrapped, again])
    });
}

on_every_backend!(
    maps_between_codes,
    convolutions,
    three_by_three_convolutions,
    three_by_three_sums_are_exact,
    pointwise_convolutions,
    depthwise_convolutions,
    three_by_three_depthwise_convolutions,
    symmetric_convolutions,
    products_with_dynamic_scales,
    pooling_and_joining,
    integer_sums_are_exact,
    blocks_of_weights,
    blocks_of_weights_with_rounded_activations,
);

fn kernels(graph: &Graph, options: &Options) -> Vec<String> {
    let plan = backend::open(Device::Cpu, options).unwrap().compile(graph).unwrap();
    plan.steps().iter().map(|step| step.kernel.clone()).collect()
}

#[test]
fn a_residual_block_is_one_step_for_each_layer() {
    let (graph, _) = built(1, false, |it| {
        let same = [Window { size: 3, stride: 1, dilation: 1, pad_before: 1, pad_after: 1 }; 2];
        let x = it.images([1, 16, 8, 8])?.pool(PoolKind::Max, &same, &[8, 8])?;
        let [y, _] = it.requantize(&it.conv(&x, 16, same, 16)?.relu()?)?;
        let [y, _] = it.requantize(&it.conv(&y, 16, same, 1)?)?;
        it.requantize(&y.add(&x)?.relu()?)?[1].move_axis(1, 3)
    });
    let kernels = kernels(&optimized(graph), &Options::default());
    let expected = ["max pool int8", "depthwise int8", "conv int8"];
    assert!(
        kernels.len() == 3 && kernels.iter().zip(expected).all(|(name, start)| name.starts_with(start)),
        "{kernels:?}"
    );
}

#[test]
fn a_float_product_is_rounded_only_where_that_is_permitted() {
    for (seed, subject) in (0..).zip(with_every_dot(&Subject::cpus())) {
        let net = Net::new(seed);
        let rows = net.pick(&[1, 9, 70]);
        let y = net.input(&[rows, 100]).matmul(&net.weights(&[100, 70])).unwrap();
        let y = y.mul(net.weights(&[70])).unwrap().add(net.input(&[rows, 70])).unwrap().relu().unwrap();
        let (graph, inputs) = net.finish(&[y]);
        let expected = &Subject::reference().run(&graph, &inputs).unwrap()[0];
        let graph = optimized(graph);
        assert_close(&subject.run(&graph, &inputs).unwrap()[0], expected, "in floats");
        let subject = Subject { options: Options { quantize: Quantize::Int8, ..subject.options }, ..subject };
        assert!(kernels(&graph, &subject.options)[0].starts_with("product int8"));
        assert_within(0.03, &subject.run(&graph, &inputs).unwrap()[0], expected, "in int8");
    }
}

#[test]
fn rounded_activations_pass_on_what_is_not_finite() {
    for subject in with_every_dot(&Subject::cpus()) {
        let (graph, _) = built(0, false, |it| {
            let weights = it.weights(&[8, 64])?.transposed()?;
            it.net.input(&[4, 64]).matmul(&weights).inspect(Value::permit_rounded_operand)
        });
        let first_of_row = [f64::NAN, f64::INFINITY, 0.0, 1e-42];
        let x = Tensor::from_fn(DType::F32, &[4, 64], |at| if at % 64 == 0 { first_of_row[at / 64] } else { 0.0 });
        let y = subject.run(&optimized(graph), &[x.unwrap()]).unwrap().remove(0);
        let (spoilt, clean) = y.elements::<f32>().split_at(16);
        assert!(spoilt.iter().all(|y| !y.is_finite()) && clean.iter().all(|y| y.abs() < 1e-30), "{spoilt:?} {clean:?}");
    }
}

/// Weights that are all numbers of a type of 16 bits, with zeros and that type's smallest among them.
fn halves(net: &Net, shape: &[usize], is_bfloat: bool) -> Result<Value> {
    let drawn = net.uniform(DType::F32, shape, -0.5, 0.5);
    let weight = |index: usize| {
        let x = drawn.elements::<f32>()[index] * [1.0, 1.0, 1e-5, 0.0][index % 7 % 4];
        f64::from(if is_bfloat { half::bf16::from_f32(x).to_f32() } else { half::f16::from_f32(x).to_f32() })
    };
    net.builder.constant(Tensor::from_fn(DType::F32, shape, weight)?)
}

#[test]
fn a_shallow_product_with_narrow_floats_gets_its_transposed_rows() {
    let network = |net: &Net| Ok(vec![net.input(&[4, 8]).transposed()?.matmul(&halves(net, &[4, 16384], true)?)?]);
    crate::harness::check(&Subject::cpus(), 1, network);
}

#[test]
fn floats_of_sixteen_bits_stay_narrow() {
    let cases = [(1, 130, 513), (3, 1601, 47), (4, 769, 96), (200, 64, 1030)];
    for (index, (rows, depth, filters)) in cases.into_iter().enumerate() {
        for (is_bfloat, name) in [(true, "product f32, bf16 weights"), (false, "product f32, f16 weights")] {
            let network = |net: &Net| {
                let weights = match index % 2 {
                    0 => halves(net, &[depth, filters], is_bfloat)?,
                    _ => halves(net, &[filters, depth], is_bfloat)?.transposed()?,
                };
                let scaled = net.input(&[rows, depth]).matmul(&weights)?.mul(0.3)?.add(net.weights(&[filters]))?;
                Ok(vec![scaled.add(net.input(&[rows, filters]))?.activate(Activation::SILU)?])
            };
            crate::harness::check(&Subject::cpus(), 1, network);
            let net = Net::new(0);
            let outputs = network(&net).unwrap();
            assert_eq!(kernels(&optimized(net.finish(&outputs).0), &Options::default()), [name]);
        }
    }
}

#[test]
fn one_weight_that_needs_more_bits_keeps_all_wide() {
    let format = |odd: f32| Tensor::from_fn(DType::F32, &[3000], |at| f64::from(if at == 2999 { odd } else { 0.75 }));
    let least_float16 = 0.5f32.powi(24);
    for (odd, expected) in [
        (-3e38f32.log2().floor().exp2(), Some(HalfFormat::Bfloat16)),
        (65504.0, Some(HalfFormat::Float16)),
        (-1023.0 * least_float16, Some(HalfFormat::Float16)),
        (2047.0 * least_float16 / 2.0, None),
        (2.0 * 65504.0, None),
        (0.1, None),
    ] {
        assert_eq!(format(odd).unwrap().half_format(), expected, "{odd}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn three_by_three_layers_get_their_own_kernels() {
    let (graph, _) = built(0, false, |it| {
        let windows = [Window { size: 3, ..Window::POINT }; 2];
        let x = it.images([1, 64, 16, 16])?.conv(&it.symmetric_weights(&[64, 1, 3, 3])?, &windows, 64)?;
        it.requantize(&x)?[0].conv(&it.symmetric_weights(&[32, 64, 3, 3])?, &windows, 1)
    });
    let options = Options { threads: 1, cpu_int8: Some(CpuInt8::Dot), ..Options::default() };
    let plan = backend::open(Device::Cpu, &options).unwrap().compile(&optimized(graph)).unwrap();
    let has = |name: &str| plan.steps().iter().any(|step| step.kernel == name);
    assert_eq!(has("conv int8 winograd 4x4"), is_x86_feature_detected!("avx2"));
    let vnni_kinds = [is_x86_feature_detected!("avxvnni"), is_x86_feature_detected!("avx512vnni")];
    assert_eq!(has("depthwise int8 vnni"), vnni_kinds.contains(&true));
}

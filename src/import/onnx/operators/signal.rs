//! Fourier transforms, as products with a matrix, and their windows. They suit the short frames of audio front ends.

use std::f64::consts::TAU;

use super::Lowering::One;
use super::Table;
use crate::Result;
use crate::graph::{DType, PadMode, Scalar, Value, Window};
use crate::import::onnx::call::{Call, present};
use crate::import::onnx::tensors::sizes;

pub const OPERATORS: Table = &[
    ("BlackmanWindow", One(|call| cosine_window(call, [0.42, 0.5, 0.08]))),
    ("DFT", One(dft)),
    ("HammingWindow", One(hamming_window)),
    ("HannWindow", One(|call| cosine_window(call, [0.5, 0.5, 0.0]))),
    ("MelWeightMatrix", One(mel_weight_matrix)),
    ("STFT", One(stft)),
];

/// The matrix of a transform this long takes 512 MB.
const LONGEST_TRANSFORM: usize = 8192;

/// The mel scale is linear below this frequency, and logarithmic above it.
const MEL_BREAK_HERTZ: f64 = 700.0;

fn known_size(call: &Call, index: usize, role: &str) -> Result<Option<usize>> {
    call.known_scalar(index, role)?.map(|size| Ok(sizes(&[size.as_i64()])?[0])).transpose()
}

fn hamming_window(call: &Call) -> Result<Value> {
    let (alpha, beta) = if call.opset() < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    cosine_window(call, [call.attribute_or("alpha", alpha)?, call.attribute_or("beta", beta)?, 0.0])
}

fn cosine_window(call: &Call, [constant, first, second]: [f64; 3]) -> Result<Value> {
    let size = sizes(&[call.required_scalar(0, "size")?.as_i64()])?[0];
    let period = size as f64 - if call.attribute_or("periodic", true)? { 0.0 } else { 1.0 };
    call.builder.tabulate(call.dtype("output_datatype")?.unwrap_or(DType::F32), &[size], |index| {
        let angle = TAU * index as f64 / period;
        constant - first * angle.cos() + second * (2.0 * angle).cos()
    })
}

/// Triangular filters, whose corners are whole bins that lie evenly on the mel scale.
fn mel_weight_matrix(call: &Call) -> Result<Value> {
    let filters = present(known_size(call, 0, "num_mel_bins")?, "num_mel_bins")?;
    let length = present(known_size(call, 1, "dft_length")?, "dft_length")?;
    let sample_rate = call.required_scalar(2, "sample_rate")?.as_f64();
    let lowest = call.required_scalar(3, "lower_edge_hertz")?.as_f64();
    let highest = call.required_scalar(4, "upper_edge_hertz")?.as_f64();
    let bins = length / 2 + 1;
    let bin_at = |hertz: f64| ((length as f64 + 1.0) * hertz / sample_rate).floor();
    let fits = [lowest, highest].iter().all(|&hertz| (0.0..bins as f64).contains(&bin_at(hertz)));
    ensure!(fits, InvalidModel, "{lowest} to {highest} Hz is outside the spectrum at a sample rate of {sample_rate}");
    // The scale's constant factor cancels.
    let mel = |hertz: f64| (hertz / MEL_BREAK_HERTZ).ln_1p();
    let step = (mel(highest) - mel(lowest)) / (filters as f64 + 2.0);
    let corner = |index: usize| bin_at(MEL_BREAK_HERTZ * (mel(lowest) + index as f64 * step).exp_m1());
    call.builder.tabulate(call.dtype("output_datatype")?.unwrap_or(DType::F32), &[bins, filters], |index| {
        let bin = (index / filters) as f64;
        let [start, peak, end] = [0, 1, 2].map(|offset| corner(index % filters + offset));
        let foot = if bin < peak { start } else { end };
        if bin == peak {
            1.0
        } else if start < bin && bin < end {
            (bin - foot) / (peak - foot)
        } else {
            0.0
        }
    })
}

#[derive(Clone, Copy)]
struct Fourier {
    length: usize,
    inverse: bool,
    /// Forward, only the bins up to the Nyquist frequency are given; inverse, only they are taken.
    one_sided: bool,
}

impl Fourier {
    /// Transforms `[.., samples, parts]`, where the parts are real or real and imaginary.
    fn apply(self, x: &Value) -> Result<Value> {
        let Self { length, inverse, one_sided } = self;
        let axis = x.axis(-2)?;
        let parts = x.size(x.axis(-1)?)?;
        ensure!(length > 0 && matches!(parts, 1 | 2), InvalidModel, "cannot transform {x:?} to length {length}");
        ensure!(length <= LONGEST_TRANSFORM, Unsupported, "it is longer than {LONGEST_TRANSFORM} samples");
        let half = length / 2 + 1;
        let to_real = inverse && one_sided;
        let samples = x.size(axis)?.min(if to_real { half } else { length });
        let results = [if one_sided && !inverse { half } else { length }, if to_real { 1 } else { 2 }];
        let columns = results[0] * results[1];
        let matrix = x.builder().tabulate(x.dtype(), &[samples * parts, columns], |index| {
            let row = index / columns;
            let column = index % columns;
            let sample = row / parts;
            let bin = column / results[1];
            let angle = TAU * (sample * bin % length) as f64 / length as f64 * if inverse { 1.0 } else { -1.0 };
            // A bin stands for its mirror image too, unless it is its own.
            let copies = if to_real && sample != 0 && 2 * sample != length { 2.0 } else { 1.0 };
            let rotation = match (row % parts, column % results[1]) {
                (0, 1) => angle.sin(),
                (1, 0) => -angle.sin(),
                _ => angle.cos(),
            };
            rotation * if inverse { copies / length as f64 } else { 1.0 }
        })?;
        x.slice(axis, 0..samples)?.merge_axes(axis..axis + 2)?.matmul(&matrix)?.reshape_axes(axis..axis + 1, &results)
    }
}

fn dft(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let axis = if call.opset() < 20 {
        call.axis(x, 1)?
    } else {
        x.axis(call.known_scalar(2, "axis")?.map_or(-2, Scalar::as_i64))?
    };
    let size = x.size(axis)?;
    let inner = x.axis(-2)?;
    let inverse = call.flag("inverse")?;
    let one_sided = call.flag("onesided")?;
    ensure!(axis <= inner, InvalidModel, "its axis is that of the real and imaginary parts");
    let length = known_size(call, 1, "dft_length")?.unwrap_or(if inverse && one_sided {
        2 * size.saturating_sub(1)
    } else {
        size
    });
    Fourier { length, inverse, one_sided }.apply(&x.move_axis(axis, inner)?)?.move_axis(inner, axis)
}

fn stft(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let window = call.optional_input(2)?;
    // PyTorch leaves off the axis of the parts.
    let x = if x.rank() == 2 { x.unsqueeze(2)? } else { x.clone() };
    let [_, samples, _] = x.dims()?;
    let stride = sizes(&[call.required_scalar(1, "frame_step")?.as_i64()])?[0];
    let length = known_size(call, 3, "frame_length")?.or(window.map(Value::len)).unwrap_or(samples);
    let frames = x.swap_axes(1, 2)?.unfold(&[Window { size: length, stride, ..Window::POINT }], PadMode::ZEROS)?;
    let frames = frames.permute(&[0, 3, 2, 1])?;
    let frames = window.map_or(Ok(frames.clone()), |window| frames.mul(window.reshape(&[length, 1])?))?;
    Fourier { length, inverse: false, one_sided: call.attribute_or("onesided", true)? }.apply(&frames)
}

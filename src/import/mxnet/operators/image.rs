//! Preprocessing of pictures, `[height, width, channels]` with or without a batch axis in front.

use std::f64::consts::PI;

use super::elementwise::map;
use super::sampling::taps;
use super::{Layer, Operator, op};
use crate::Result;
use crate::graph::{DType, Taps, UnaryOp, Value, element_count};

/// OpenCV resizes bytes with weights that are whole multiples of the inverse of this.
const FIXED_ONE: f64 = 2048.0;

pub const OPERATORS: &[Operator] = &[
    op("_image_to_tensor _npx__image_to_tensor", to_tensor),
    map("_image_normalize _npx__image_normalize", normalize).with("mean std"),
    op("_image_crop _npx__image_crop", crop).with("x y width height"),
    op("_image_resize _npx__image_resize", resize).with("size keep_ratio interp"),
    map("_image_flip_left_right _npx__image_flip_left_right", |n| n.data()?.flip(first_axis(n)? + 1)),
    map("_image_flip_top_bottom _npx__image_flip_top_bottom", |n| n.data()?.flip(first_axis(n)?)),
];

/// The first axis after the batch.
fn first_axis(n: &Layer) -> Result<usize> {
    let rank = n.data()?.rank();
    ensure!(rank == 3 || rank == 4, InvalidModel, "expected a picture of 3 axes, or a batch of them");
    Ok(rank - 3)
}

fn to_tensor(n: &Layer) -> Result<Value> {
    let first = first_axis(n)?;
    n.data()?.convert(DType::F32)?.div(255.0)?.move_axis(first + 2, first)
}

/// Here the channels come first.
fn normalize(n: &Layer) -> Result<Value> {
    let x = n.data()?.to_float()?;
    let axis = first_axis(n)?;
    let channels = x.size(axis)?;
    let per_channel = |key: &str, default: f64| {
        let numbers = n.get(key, vec![default])?;
        if numbers.len() != 1 && numbers.len() < channels.max(1) {
            return Err(n.invalid(key, format_args!("expected one number, or one for each of {channels} channels")));
        }
        n.builder.tabulate(x.dtype(), &[numbers.len().min(channels)], |channel| numbers[channel])?.along(axis, x.rank())
    };
    x.sub(per_channel("mean", 0.0)?)?.div(per_channel("std", 1.0)?)?.convert(n.data()?.dtype())
}

fn crop(n: &Layer) -> Result<Value> {
    let first = first_axis(n)?;
    let rows = n.data()?.slice_by(first, n.required("y")?, n.required("height")?, 1)?;
    rows.slice_by(first + 1, n.required("x")?, n.required("width")?, 1)
}

/// OpenCV's interpolations, which MXNet resizes with.
#[derive(Clone, Copy, PartialEq)]
enum Interpolation {
    Nearest,
    Linear,
    Cubic,
    /// The mean of the covered area, when neither axis grows.
    Area,
    /// What stands in for that when one does.
    AreaEnlarging,
    Lanczos,
}

impl Interpolation {
    fn taps(self, inputs: usize, outputs: usize) -> Result<Taps> {
        let growth = outputs as f64 / inputs as f64;
        let scale = growth.recip();
        let around_center = |width: usize, weight: &dyn Fn(f64, usize) -> f64| {
            taps(outputs, width, |output, tap| {
                let center = f64::from(((output as f64 + 0.5) * scale - 0.5) as f32);
                (center.floor() as i64 + 1 - width as i64 / 2 + tap as i64, weight(center - center.floor(), tap))
            })
        };
        let linear = |fraction: f64, tap: usize| if tap == 0 { 1.0 - fraction } else { fraction };
        match self {
            Self::Nearest => taps(outputs, 1, |output, _| ((output as f64 * scale) as i64, 1.0)),
            Self::Linear => around_center(2, &linear),
            Self::Cubic => around_center(4, &|fraction, tap| cubic((tap as f64 - 1.0 - fraction).abs())),
            Self::Lanczos => around_center(8, &|fraction, tap| {
                let weight = |tap: usize| lanczos(tap as f64 - 3.0 - fraction);
                weight(tap) / (0..8).map(weight).sum::<f64>()
            }),
            Self::Area => taps(outputs, inputs.div_ceil(outputs) + 1, |output, tap| {
                let start = output as f64 * scale;
                let pixel = start.floor() + tap as f64;
                (pixel as i64, ((start + scale).min(pixel + 1.0) - start.max(pixel)).max(0.0) / scale)
            }),
            Self::AreaEnlarging => taps(outputs, 2, |output, tap| {
                let pixel = (output as f64 * scale).floor();
                let overhang = (output as f64 + 1.0 - (pixel + 1.0) * growth) as f32;
                (pixel as i64 + tap as i64, linear(overhang.max(0.0).fract().into(), tap))
            }),
        }
    }
}

/// Keys's kernel with a = -0.75.
fn cubic(distance: f64) -> f64 {
    if distance <= 1.0 {
        (1.25 * distance - 2.25) * distance * distance + 1.0
    } else {
        -0.75 * (((distance - 5.0) * distance + 8.0) * distance - 4.0)
    }
}

fn lanczos(distance: f64) -> f64 {
    let sinc = |x: f64| if x.abs() < 1e-9 { 1.0 } else { libm::sin(PI * x) / (PI * x) };
    sinc(distance) * sinc(distance / 4.0)
}

fn target_size(n: &Layer, [height, width]: [usize; 2]) -> Result<[usize; 2]> {
    match n.list::<usize>("size")?[..] {
        [short @ (1..)] if n.flag("keep_ratio")? => {
            Ok([height, width].map(|side| side.saturating_mul(short) / height.min(width)))
        }
        [both @ (1..)] => Ok([both, both]),
        [columns @ (1..), rows @ (1..)] => Ok([rows, columns]),
        _ => Err(n.invalid("size", "expected one or two sizes of at least 1")),
    }
}

fn resize(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let first = first_axis(n)?;
    ensure!(!x.is_empty(), InvalidModel, "the picture is empty");
    let inputs = [x.size(first)?, x.size(first + 1)?];
    let outputs = target_size(n, inputs)?;
    element_count(&outputs)?;
    let method = match n.choice("interp", &["1", "0", "2", "3", "4"])? {
        "0" => Interpolation::Nearest,
        "1" => Interpolation::Linear,
        "2" => Interpolation::Cubic,
        "3" if outputs[0] <= inputs[0] && outputs[1] <= inputs[1] => Interpolation::Area,
        "3" => Interpolation::AreaEnlarging,
        _ => Interpolation::Lanczos,
    };
    if inputs == outputs {
        return Ok(x.clone());
    }
    let mut rows = method.taps(inputs[0], outputs[0])?;
    let mut columns = method.taps(inputs[1], outputs[1])?;
    if x.dtype() == DType::U8 && method != Interpolation::Area {
        for (_, weight) in rows.taps.iter_mut().chain(&mut columns.taps) {
            *weight = (*weight * FIXED_ONE).round_ties_even() / FIXED_ONE;
        }
    }
    let narrowed = x.resample(first + 1, &columns)?;
    if x.dtype() == DType::U8 && matches!(method, Interpolation::Linear | Interpolation::AreaEnlarging) {
        return blend_byte_rows(&narrowed, first, &rows);
    }
    let resized = narrowed.resample(first, &rows)?;
    if x.dtype().is_float() {
        return Ok(resized);
    }
    let halves = method == Interpolation::Area && inputs == outputs.map(|size| 2 * size);
    let rounded = resized.unary(if halves { UnaryOp::RoundHalfAway } else { UnaryOp::RoundHalfEven })?;
    let (lowest, highest) = x.dtype().range();
    rounded.clamp(lowest, highest)?.convert(x.dtype())
}

/// The second pass of a linear resize of bytes, which drops low bits just where OpenCV does.
fn blend_byte_rows(narrowed: &Value, axis: usize, rows: &Taps) -> Result<Value> {
    let builder = narrowed.builder();
    let count = rows.taps.len() / 2;
    let fixed = narrowed.mul(FIXED_ONE / 16.0)?.cast(DType::I32)?;
    let term = |tap: usize| {
        let sources = builder.tabulate(DType::I64, &[count], |row| rows.taps[2 * row + tap].0)?;
        let weights = builder.tabulate(DType::I32, &[count], |row| rows.taps[2 * row + tap].1 * FIXED_ONE)?;
        fixed.take(axis, &sources)?.mul(weights.along(axis, fixed.rank())?)?.div(1 << 16)
    };
    term(0)?.add(term(1)?)?.add(2)?.div(4)?.convert(DType::U8)
}

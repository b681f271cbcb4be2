//! Resizing, one axis at a time, at positions that are known at creation.

use super::Lowering::One;
use super::Table;
use super::shapes::axes_or_all;
use crate::Result;
use crate::graph::{DType, Taps, UnaryOp, Value, element_count};
use crate::import::onnx::call::Call;
use crate::import::onnx::tensors::sizes;

pub const OPERATORS: Table = &[("Resize", One(resize)), ("Upsample", One(resize))];

type Pick = fn(f64, f64) -> f64;
type Rounding = fn(f32) -> f32;

/// How an output's position maps to a position in the input.
#[derive(Clone, Copy, PartialEq)]
enum Transform {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    HalfPixelForNearest,
    AlignCorners,
    Asymmetric,
    CropAndResize,
}

/// One axis that is resized.
struct Axis {
    index: usize,
    input: usize,
    output: usize,
    /// The scale as a fraction, so that positions that should be whole numbers are.
    scale: (f64, f64),
    /// The part of the input to cover, from 0 to 1.
    region: (f64, f64),
    transform: Transform,
}

impl Axis {
    fn scale(&self) -> f64 {
        self.scale.0 / self.scale.1
    }

    fn source(&self, position: usize) -> f64 {
        let position = position as f64;
        let input = self.input as f64;
        let output = self.output as f64;
        let unscaled = |position: f64| position * self.scale.1 / self.scale.0;
        let (start, end) = self.region;
        match self.transform {
            Transform::PytorchHalfPixel | Transform::AlignCorners if self.output == 1 => 0.0,
            Transform::CropAndResize if self.output == 1 => (start + end) / 2.0 * (input - 1.0),
            Transform::HalfPixel | Transform::PytorchHalfPixel => unscaled(position + 0.5) - 0.5,
            Transform::HalfPixelSymmetric => (input - unscaled(output)) / 2.0 + unscaled(position + 0.5) - 0.5,
            Transform::HalfPixelForNearest => unscaled(position + 0.5),
            Transform::Asymmetric => unscaled(position),
            Transform::AlignCorners | Transform::CropAndResize => {
                start * (input - 1.0) + position * (end - start) * (input - 1.0) / (output - 1.0)
            }
        }
    }

    fn is_unchanged(&self) -> bool {
        self.input == self.output && self.scale() == 1.0 && self.region == (0.0, 1.0)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Nearest,
    Linear,
    Cubic,
}

struct Filter {
    mode: Mode,
    cubic_coefficient: f64,
    antialias: bool,
    exclude_outside: bool,
}

impl Filter {
    fn weight(&self, distance: f64) -> f64 {
        let x = distance.abs();
        let a = self.cubic_coefficient;
        match self.mode {
            Mode::Cubic if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            Mode::Cubic if x < 2.0 => a * (x - 1.0) * (x - 2.0) * (x - 2.0),
            _ => (1.0 - x).max(0.0),
        }
    }

    fn taps(&self, axis: &Axis) -> Result<Taps> {
        // Antialiasing stretches the filter over all the inputs that an output stands for.
        let density = if self.antialias { axis.scale().min(1.0) } else { 1.0 };
        let radius = (if self.mode == Mode::Cubic { 2.0 } else { 1.0 } / density).ceil() as i64;
        let width = (radius as usize).saturating_mul(2);
        let mut taps = Vec::new();
        let count = element_count(&[axis.output, width])?;
        taps.try_reserve_exact(count).map_err(|_| error!(OutOfMemory, "out of memory for {count} filter taps"))?;
        for position in 0..axis.output {
            let source = axis.source(position);
            for tap in (1 - radius..=radius).map(|step| (source.floor() as i64).saturating_add(step)) {
                let counts = !self.exclude_outside || (0..axis.input as i64).contains(&tap);
                taps.push((tap, if counts { self.weight((tap as f64 - source) * density) } else { 0.0 }));
            }
            let row = &mut taps[position * width..];
            let total: f64 = row.iter().map(|&(_, weight)| weight).sum();
            row.iter_mut().filter(|_| total != 0.0).for_each(|(_, weight)| *weight /= total);
        }
        Ok(Taps { width, taps })
    }
}

/// The floats of an optional input; an empty tensor also stands for none.
fn known_floats(call: &Call, index: usize, role: &str) -> Result<Vec<f64>> {
    Ok(call.known_list(index, role)?.unwrap_or_default().into_iter().map(|number| number.as_f64()).collect())
}

/// Before opset 11 positions are simply divided by the scale.
fn is_early(call: &Call) -> bool {
    call.opset() < 11
}

fn transform(call: &Call) -> Result<Transform> {
    let options = [
        ("half_pixel", Transform::HalfPixel),
        ("half_pixel_symmetric", Transform::HalfPixelSymmetric),
        ("pytorch_half_pixel", Transform::PytorchHalfPixel),
        ("tf_half_pixel_for_nn", Transform::HalfPixelForNearest),
        ("align_corners", Transform::AlignCorners),
        ("asymmetric", Transform::Asymmetric),
        ("tf_crop_and_resize", Transform::CropAndResize),
    ];
    if is_early(call) { Ok(Transform::Asymmetric) } else { call.choice("coordinate_transformation_mode", &options) }
}

fn resized_axes(call: &Call, x: &Value) -> Result<Vec<Axis>> {
    let listed = axes_or_all(x, call.attribute("axes")?)?;
    let transform = transform(call)?;
    let scales = match call.opset() {
        ..9 => call.required::<&[f32]>("scales")?.iter().map(|&scale| scale.into()).collect(),
        9 | 10 => known_floats(call, 1, "scales")?,
        _ => known_floats(call, 2, "scales")?,
    };
    let wanted = sizes(&call.known_ints(3, "sizes")?.unwrap_or_default())?;
    let count = listed.len();
    let one_is_given = [(count, 0), (0, count)].contains(&(scales.len(), wanted.len()));
    ensure!(one_is_given, InvalidModel, "it needs {count} scales or sizes, and has {scales:?} and {wanted:?}");
    ensure!(scales.iter().all(|&scale| scale > 0.0), InvalidModel, "its scales {scales:?} are not all positive");
    let region = if transform == Transform::CropAndResize { known_floats(call, 1, "roi")? } else { Vec::new() };
    ensure!(
        region.is_empty() || region.len() == 2 * count,
        InvalidModel,
        "its roi {region:?} does not fit {count} axes"
    );
    let policies: [(_, Option<Pick>); 3] =
        [("stretch", None), ("not_larger", Some(f64::min)), ("not_smaller", Some(f64::max))];
    let ratios = wanted.iter().zip(&listed).map(|(&size, &axis)| size as f64 / x.shape()[axis] as f64);
    let common_scale = call.choice("keep_aspect_ratio_policy", &policies)?.and_then(|pick| ratios.reduce(pick));
    let axis = |(place, index): (usize, usize)| {
        let input = x.shape()[index];
        let (output, scale) = match (scales.get(place), common_scale) {
            // In float32, where 10 * 0.7 is 7 and not just under it.
            (Some(&scale), _) => ((input as f64 * scale) as f32 as usize, (scale, 1.0)),
            (None, Some(scale)) => ((input as f64 * scale).round() as usize, (scale, 1.0)),
            (None, None) => (wanted[place], (wanted[place] as f64, input as f64)),
        };
        let region = if region.is_empty() { (0.0, 1.0) } else { (region[place], region[count + place]) };
        Axis { index, input, output, scale, region, transform }
    };
    Ok(listed.into_iter().enumerate().map(axis).filter(|axis| !axis.is_unchanged()).collect())
}

fn resize(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let modes =
        [("nearest", Mode::Nearest), ("linear", Mode::Linear), ("bilinear", Mode::Linear), ("cubic", Mode::Cubic)];
    let filter = Filter {
        mode: call.choice("mode", &modes)?,
        cubic_coefficient: call.attribute_or("cubic_coeff_a", -0.75)?,
        antialias: call.flag("antialias")?,
        exclude_outside: call.flag("exclude_outside")?,
    };
    let roundings: [(_, Rounding); 4] = [
        ("round_prefer_floor", |x| (x - 0.5).ceil()),
        ("round_prefer_ceil", |x| (x + 0.5).floor()),
        ("floor", f32::floor),
        ("ceil", f32::ceil),
    ];
    let round = call.choice("nearest_mode", &roundings)?;
    let outside = call.attribute_or("extrapolation_value", 0.0)?;
    let axes = resized_axes(call, x)?;
    let mut shape = x.shape().to_vec();
    for axis in axes.iter() {
        shape[axis.index] = axis.output;
    }
    if element_count(&shape)? == 0 {
        return call.builder.full(x.dtype(), &shape, 0);
    }
    let mut result = x.clone();
    let mut filtered = Vec::new();
    for axis in &axes {
        let early_round = if axis.scale() < 1.0 { f32::ceil } else { f32::floor };
        match filter.mode {
            Mode::Nearest => result = nearest(&result, axis, if is_early(call) { early_round } else { round })?,
            Mode::Linear | Mode::Cubic => filtered.push((axis.index, filter.taps(axis)?)),
        }
    }
    result = result.resample_axes(&filtered)?;
    for axis in axes.iter().filter(|axis| axis.transform == Transform::CropAndResize) {
        let is_inside = |position| i64::from((0.0..=axis.input as f64 - 1.0).contains(&axis.source(position)));
        let inside = call.builder.tabulate(DType::Bool, &[axis.output], is_inside)?;
        result = result.keep_where(&inside.along(axis.index, x.rank())?, outside)?;
    }
    if result.dtype() != x.dtype() {
        let (lowest, highest) = x.dtype().range();
        result = result.unary(UnaryOp::RoundHalfEven)?.clamp(lowest, highest)?;
    }
    result.convert(x.dtype())
}

fn nearest(x: &Value, axis: &Axis, round: Rounding) -> Result<Value> {
    let source = |position| (round(axis.source(position) as f32) as i64).min(axis.input as i64 - 1).max(0);
    let sources = x.builder().tabulate(DType::I64, &[axis.output], source)?;
    let times = axis.output.checked_div(axis.input).filter(|times| times * axis.input == axis.output);
    // Plain repetition needs no table of positions.
    match times.filter(|times| (0..axis.output).all(|position| source(position) == (position / times) as i64)) {
        Some(times) => x.repeat(axis.index, times),
        None => x.take(axis.index, &sources),
    }
}

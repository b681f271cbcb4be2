//! What `quantize_model` and `quantize_net` save. A quantised tensor is three outputs: its codes, and the least and the
//! greatest real value that they can stand for. Codes are symmetric around 0, so only the larger magnitude counts.
//!
//! Each operator dequantises, calls its float form and quantises again, in which the builder finds what can stay narrow.
//! Where MXNet passes int32 sums on, the value here is the float32 that they stand for.

use super::{Layer, Lowering, Operator, multi, op};
use crate::Result;
use crate::graph::quantized::is_bytes;
use crate::graph::{DType, ReduceOp, Value};
use crate::import::mxnet::fused::{PER_FILTER, UNSIGNED};

const OUTPUTS: &str = "output min_output max_output";
const CALIBRATED: &str = "out_type min_calib_range max_calib_range";

const ROWS: &[Operator] = &[
    multi("_contrib_quantize_v2", quantize).with(CALIBRATED).outputs(OUTPUTS),
    op("_contrib_dequantize", |n| Quantized::at(n, 0, 1)?.real(Levels::Half)).with("out_type"),
    multi("_contrib_requantize", requantize).with(CALIBRATED).outputs(OUTPUTS),
    multi("_contrib_quantized_conv", |n| product(n, "Convolution"))
        .with("kernel stride dilate pad num_filter num_group no_bias layout")
        .weights(1..2)
        .outputs(OUTPUTS),
    multi("_contrib_quantized_fully_connected", |n| product(n, "FullyConnected"))
        .with("num_hidden no_bias flatten")
        .weights(1..2)
        .outputs(OUTPUTS),
    multi("_contrib_quantized_pooling", pooling)
        .with("kernel pool_type global_pool pooling_convention stride pad p_value count_include_pad layout")
        .outputs(OUTPUTS),
    multi("_contrib_quantized_act", activation).with("act_type").outputs(OUTPUTS),
    multi("_contrib_quantized_flatten", flatten).outputs(OUTPUTS),
    multi("_contrib_quantized_concat", concat).with("dim").outputs(OUTPUTS),
    multi("_contrib_quantized_elemwise_add", add).with("min_calib_range max_calib_range").outputs(OUTPUTS),
    multi("_contrib_quantized_elemwise_mul", multiply)
        .with("min_calib_range max_calib_range enable_float_output")
        .outputs(OUTPUTS),
    multi("_contrib_quantized_batch_norm", batch_norm)
        .with("eps momentum fix_gamma use_global_stats output_mean_var axis min_calib_range max_calib_range")
        .weights(1..5)
        .outputs(OUTPUTS),
    multi("_contrib_quantized_embedding", embedding)
        .with("input_dim output_dim dtype sparse_grad")
        .weights(1..2)
        .outputs(OUTPUTS),
    multi("_sg_mkldnn_conv", fused_output)
        .with("quantized with_bn with_act with_relu with_sum with_postsum_act with_postsum_relu min_calib_range max_calib_range")
        .outputs(OUTPUTS),
    multi("_sg_mkldnn_fully_connected", fused_output)
        .with("quantized with_eltwise with_relu enable_float_output channel_wise_quantize min_calib_range max_calib_range")
        .outputs(OUTPUTS),
];

pub const OPERATORS: &[Operator] = if cfg!(feature = "quantized") { ROWS } else { &[] };

/// Where the end of a range falls among the codes. MXNet's operators do not agree.
#[derive(Clone, Copy)]
enum Levels {
    /// On the last code.
    Whole,
    /// Half a step beyond it.
    Half,
}

/// The ends of a range, which broadcast against its tensor.
#[derive(Clone)]
struct Range {
    low: Value,
    high: Value,
}

impl Range {
    fn calibrated(n: &Layer) -> Result<Option<Self>> {
        let end = |key: &str| {
            let end = n.optional::<f64>(key)?;
            if end.is_some_and(|end| !(end as f32).is_finite()) {
                return Err(n.invalid(key, "expected a finite number"));
            }
            end.map(|end| n.builder.full(DType::F32, &[], end)).transpose()
        };
        Ok(end("min_calib_range")?.zip(end("max_calib_range")?).map(|(low, high)| Self { low, high }))
    }

    /// The calibrated range or else that of the values, of each filter's if the node asks for that.
    fn of(n: &Layer, real: &Value) -> Result<Self> {
        if let Some(range) = Self::calibrated(n)? {
            return Ok(range);
        }
        let is_per_filter = n.flag(PER_FILTER)?;
        let axes = real.all_axes().split_off(usize::from(is_per_filter).min(real.rank()));
        let end = |op| real.reduce(op, &axes, is_per_filter);
        Ok(Self { low: end(ReduceOp::Min)?, high: end(ReduceOp::Max)? })
    }

    fn around_zero(high: Value) -> Result<Self> {
        Ok(Self { low: high.neg()?, high })
    }

    fn magnitude(&self) -> Result<Value> {
        self.low.abs()?.max(self.high.abs()?)
    }

    /// The scale and the zero point for codes of this type.
    fn encoding(&self, dtype: DType, levels: Levels) -> Result<[Value; 2]> {
        /// Keeps the scale of a tensor of zeros positive.
        const LEAST_MAGNITUDE: f64 = 1e-30;
        let builder = self.low.builder();
        let steps = dtype.range().1 + if matches!(levels, Levels::Half) { 0.5 } else { 0.0 };
        let mut scale = self.magnitude()?.max(LEAST_MAGNITUDE)?.div(steps)?;
        if scale.len() == 1
            && let Some(known) = scale.to_tensor()?
        {
            let number = known.get(0).as_f64();
            ensure!(number.is_finite(), InvalidModel, "a quantised tensor's range reaches {number}");
            scale = builder.constant(known.reshaped(&[])?)?;
        }
        Ok([scale, builder.full(dtype, &[], 0)?])
    }
}

struct Quantized {
    /// Codes, or the floats that int32 sums stand for.
    values: Value,
    range: Range,
}

impl Quantized {
    /// The input `values`, whose range is the input `low` and the next.
    fn at(n: &Layer, values: usize, low: usize) -> Result<Self> {
        let end = |position: usize| {
            let end = n.input(position)?.convert(DType::F32)?;
            if n.flag(PER_FILTER)? { Ok(end) } else { end.reshape(&[]) }
        };
        Ok(Self { values: n.input(values)?.clone(), range: Range { low: end(low)?, high: end(low + 1)? } })
    }

    fn from_real(real: &Value, range: Range, dtype: DType, levels: Levels) -> Result<Self> {
        ensure!(is_bytes(dtype), InvalidModel, "expected int8 or uint8, found {dtype}");
        let [scale, zero_point] = range.encoding(dtype, levels)?;
        Ok(Self { values: real.quantize(&scale, &zero_point, dtype.range())?, range })
    }

    /// In the place of int32 sums, with the range that gives those a scale of 1.
    fn from_sums(real: Value) -> Result<Self> {
        let high = real.builder().full(DType::F32, &[], DType::I32.range().1)?;
        Ok(Self { values: real, range: Range::around_zero(high)? })
    }

    /// Codes of this type if the node has been calibrated, and else sums.
    fn from_result(n: &Layer, real: Value, dtype: DType) -> Result<Self> {
        match Range::calibrated(n)? {
            Some(range) => Self::from_real(&real, range, dtype, Levels::Half),
            None => Self::from_sums(real),
        }
    }

    fn real(&self, levels: Levels) -> Result<Value> {
        let dtype = self.values.dtype();
        if dtype.is_float() {
            return self.values.convert(DType::F32);
        }
        ensure!(is_bytes(dtype) || dtype == DType::I32, InvalidModel, "expected quantised data, found {dtype}");
        let [scale, zero_point] = self.range.encoding(dtype, levels)?;
        self.values.dequantize(&scale, &zero_point)
    }

    fn outputs(self) -> Result<Vec<Value>> {
        Ok(vec![self.values, self.range.low, self.range.high])
    }
}

/// The first result of a float operator on other inputs, with this node's attributes.
fn in_floats(n: &Layer, name: &str, inputs: &[Value]) -> Result<Value> {
    let layer = Layer { inputs, ..*n };
    match super::find(name).map(|operator| operator.lowering) {
        Some(Lowering::One(lower)) => lower(&layer),
        Some(Lowering::Several(lower)) => Ok(lower(&layer)?.swap_remove(0)),
        _ => bail!(Internal, "{name} is not an operator"),
    }
}

fn out_type(n: &Layer) -> Result<DType> {
    Ok(match n.choice("out_type", &["int8", "uint8", "auto"])? {
        "uint8" => DType::U8,
        "auto" if n.has("max_calib_range") && n.get("min_calib_range", -1.0)? >= 0.0 => DType::U8,
        _ => DType::I8,
    })
}

fn quantize(n: &Layer) -> Result<Vec<Value>> {
    let data = n.data()?;
    if is_bytes(data.dtype()) {
        let end = |end: f64| n.builder.full(DType::F32, &[], end);
        let high = data.dtype().range().1 + 0.5;
        let unscaled = Range { low: end(if data.dtype() == DType::I8 { -high } else { 0.0 })?, high: end(high)? };
        return Quantized { values: data.clone(), range: Range::calibrated(n)?.unwrap_or(unscaled) }.outputs();
    }
    let real = data.convert(DType::F32)?;
    let dtype = out_type(n)?;
    let range = Range::of(n, &real)?;
    let range = if dtype == DType::I8 { Range::around_zero(range.magnitude()?)? } else { range };
    Quantized::from_real(&real, range, dtype, Levels::Half)?.outputs()
}

fn requantize(n: &Layer) -> Result<Vec<Value>> {
    let real = Quantized::at(n, 0, 1)?.real(Levels::Whole)?;
    let dtype = out_type(n)?;
    let mut range = Range::around_zero(Range::of(n, &real)?.magnitude()?)?;
    if dtype == DType::U8 {
        range.low = range.low.full_like(0)?;
    }
    Quantized::from_real(&real, range, dtype, Levels::Whole)?.outputs()
}

/// The data, the weights and any bias come first, and then the range of each.
fn product(n: &Layer, name: &str) -> Result<Vec<Value>> {
    let count = if n.flag("no_bias")? { 2 } else { 3 };
    let real = |position: usize| Quantized::at(n, position, count + 2 * position)?.real(Levels::Whole);
    Quantized::from_sums(in_floats(n, name, &(0..count).map(real).collect::<Result<Vec<_>>>()?)?)?.outputs()
}

fn pooling(n: &Layer) -> Result<Vec<Value>> {
    let x = Quantized::at(n, 0, 1)?;
    let pooled = in_floats(n, "Pooling", &[x.real(Levels::Half)?])?;
    Quantized::from_real(&pooled, x.range, x.values.dtype(), Levels::Half)?.outputs()
}

fn activation(n: &Layer) -> Result<Vec<Value>> {
    n.required_choice("act_type", &["relu"])?;
    let x = Quantized::at(n, 0, 1)?;
    Quantized::from_real(&x.real(Levels::Half)?.relu()?, x.range, x.values.dtype(), Levels::Half)?.outputs()
}

fn flatten(n: &Layer) -> Result<Vec<Value>> {
    Quantized { values: super::shape::flatten(n.data()?)?, ..Quantized::at(n, 0, 1)? }.outputs()
}

fn concat(n: &Layer) -> Result<Vec<Value>> {
    let count = n.inputs.len() / 3;
    let zero = n.builder.full(DType::F32, &[], 0)?;
    let mut range = Range { low: zero.clone(), high: zero };
    let mut dtype = DType::U8;
    let mut parts = Vec::new();
    for position in 0..count {
        let part = Quantized::at(n, position, count + 2 * position)?;
        range = Range { low: range.low.min(&part.range.low)?, high: range.high.max(&part.range.high)? };
        dtype = if part.values.dtype() == DType::U8 { dtype } else { DType::I8 };
        parts.push(part.real(Levels::Half)?);
    }
    let joined = Value::concat(&parts, n.axis("dim", 1, n.data()?)?)?;
    Quantized::from_real(&joined, range, dtype, Levels::Half)?.outputs()
}

fn real_pair(n: &Layer) -> Result<[Value; 2]> {
    Ok([Quantized::at(n, 0, 2)?.real(Levels::Half)?, Quantized::at(n, 1, 4)?.real(Levels::Half)?])
}

fn add(n: &Layer) -> Result<Vec<Value>> {
    let [left, right] = real_pair(n)?;
    let is_unsigned = n.inputs[..2].iter().all(|codes| codes.dtype() == DType::U8);
    Quantized::from_result(n, left.add(right)?, if is_unsigned { DType::U8 } else { DType::I8 })?.outputs()
}

fn multiply(n: &Layer) -> Result<Vec<Value>> {
    let [left, right] = real_pair(n)?;
    let product = left.mul(right)?;
    if n.flag("enable_float_output")? {
        Ok(vec![product])
    } else {
        Quantized::from_result(n, product, DType::I8)?.outputs()
    }
}

fn batch_norm(n: &Layer) -> Result<Vec<Value>> {
    let range = Range::calibrated(n)?.ok_or_else(|| error!(InvalidModel, "it has not been calibrated"))?;
    let x = Quantized::at(n, 0, 5)?.real(Levels::Half)?;
    // This form reads its scale even where `fix_gamma` is set.
    let parameters = [1, 2, 3, 4].map(|position| n.inputs[position].convert(DType::F32));
    let [scale, bias, mean, variance] = parameters;
    let y = x.batch_norm(n.axis("axis", 1, &x)?, [&scale?, &bias?, &mean?, &variance?], n.get("eps", 1e-3)?)?;
    Quantized::from_real(&y, range, DType::I8, Levels::Half)?.outputs()
}

fn embedding(n: &Layer) -> Result<Vec<Value>> {
    let table = Quantized::at(n, 1, 2)?;
    Quantized { values: table.values.take(0, n.data()?)?, ..table }.outputs()
}

/// The end of a fused node, whose subgraph has become nodes of their own. Its one input is their result.
fn fused_output(n: &Layer) -> Result<Vec<Value>> {
    let is_unsigned = n.optional::<bool>(UNSIGNED)?.ok_or_else(|| error!(InvalidModel, "it has no subgraph"))?;
    let real = n.data()?.clone();
    if !n.flag("quantized")? || n.flag("enable_float_output")? {
        return Ok(vec![real]);
    }
    Quantized::from_result(n, real, if is_unsigned { DType::U8 } else { DType::I8 })?.outputs()
}

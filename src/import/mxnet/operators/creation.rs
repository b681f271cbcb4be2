//! Tensors that are known at creation.

use std::f64::consts::TAU;

use super::elementwise::map;
use super::{Attributes, Layer, Operator, op};
use crate::Result;
use crate::graph::{DType, Scalar, Value, element_count};
use crate::import::mxnet::inference;

const RANGE: &str = "start stop step repeat infer_range dtype";

pub const OPERATORS: &[Operator] = &[
    op("_zeros _npi_zeros _zeros_without_dtype", |n| full(n, 0.0)).with("shape dtype").open(open_shape),
    op("_ones _npi_ones", |n| full(n, 1.0)).with("shape dtype").open(open_shape),
    op("_full _npi_full", |n| full(n, n.required("value")?)).with("shape dtype value").open(open_shape),
    map("zeros_like _np_zeros_like", |n| n.data()?.full_like(0)),
    map("ones_like _np_ones_like", |n| n.data()?.full_like(1)),
    map("_npi_full_like", full_like).with("fill_value dtype"),
    op("_arange _npi_arange", arange).with(RANGE).open(open_range),
    op("_contrib_arange_like _npx_arange_like", arange_like).with("start step repeat axis"),
    op("_linspace _npi_linspace", |n| spaced(n, |x| x)).with("start stop num endpoint dtype"),
    op("_npi_logspace", logspace).with("start stop num endpoint base dtype"),
    op("_eye", |n| eye(n, n.required("N")?, n.optional("M")?.filter(|&columns| columns > 0))).with("N M k dtype"),
    op("_npi_eye", |n| eye(n, n.required("N")?, n.optional("M")?)).with("N M k dtype"),
    op("_npi_identity", |n| eye(n, n.tuple::<usize, 2>("shape", None)?[0], None)).with("shape dtype"),
    op("_npi_indices", indices).with("dimensions dtype"),
    op("_npi_hanning", |n| cosine_window(n, [0.5, 0.5, 0.0])).with("M dtype"),
    op("_npi_hamming", |n| cosine_window(n, [0.54, 0.46, 0.0])).with("M dtype"),
    op("_npi_blackman", |n| cosine_window(n, [0.42, 0.5, 0.08])).with("M dtype"),
];

fn dtype(n: &Layer) -> Result<DType> {
    if n.text("dtype") == Some("-1") { Ok(DType::F32) } else { n.get("dtype", DType::F32) }
}

fn open_shape(attributes: &Attributes, numpy_shapes: bool) -> Result<Option<Vec<usize>>> {
    let shape = inference::partial_shape(attributes, "shape")?;
    let is_open = match attributes.optional::<Vec<i64>>("shape")? {
        Some(sizes) if numpy_shapes => sizes.iter().any(|&size| size < 0),
        _ => !inference::is_complete(&shape),
    };
    Ok(is_open.then_some(shape))
}

fn full(n: &Layer, value: f64) -> Result<Value> {
    let shape = n.inferred_shape.map_or_else(|| n.list("shape"), |shape| Ok(shape.to_vec()))?;
    n.builder.full(dtype(n)?, &shape, value)
}

fn full_like(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    n.builder.full(n.get("dtype", x.dtype())?, x.shape(), n.required::<f64>("fill_value")?)
}

fn open_range(attributes: &Attributes, _: bool) -> Result<Option<Vec<usize>>> {
    Ok((attributes.flag("infer_range")? && attributes.text("stop").is_none()).then(|| vec![0]))
}

/// As in MXNet, start and step are converted to the type first.
fn progression(n: &Layer, dtype: DType, shape: &[usize], start: f64) -> Result<Value> {
    let [start, step] = [start, n.get("step", 1.0)?].map(|number| Scalar::Float(number).cast(dtype).as_f64());
    let repeat = n.positive("repeat", Some(1))?;
    n.builder.tabulate(dtype, shape, |index| start + (index / repeat) as f64 * step)
}

fn arange(n: &Layer) -> Result<Value> {
    let start: f64 = n.required("start")?;
    if let Some(shape) = n.inferred_shape {
        return progression(n, dtype(n)?, shape, start);
    }
    let (start, stop) = n.optional("stop")?.map_or((0.0, start), |stop| (start, stop));
    let count = ((stop - start) / n.get("step", 1.0)?).ceil();
    ensure!(count.is_finite(), InvalidModel, "the range from {start} to {stop} has no end at this step");
    progression(n, dtype(n)?, &[(count as usize).saturating_mul(n.positive("repeat", Some(1))?)], start)
}

fn arange_like(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let shape = if n.text("axis").is_some() { &x.shape()[n.axis("axis", 0, x)?..][..1] } else { x.shape() };
    progression(n, x.dtype(), shape, n.get("start", 0.0)?)
}

/// A function of evenly spaced numbers.
fn spaced(n: &Layer, function: impl Fn(f64) -> f64) -> Result<Value> {
    let start: f64 = n.required("start")?;
    let stop: f64 = n.required("stop")?;
    let count: usize = n.required("num")?;
    let intervals = count.saturating_sub(n.get("endpoint", true)?.into());
    let step = if intervals > 0 { (stop - start) / intervals as f64 } else { 0.0 };
    n.builder.tabulate(dtype(n)?, &[count], |index| function(start + index as f64 * step))
}

fn logspace(n: &Layer) -> Result<Value> {
    let base = n.get("base", 10.0)?;
    spaced(n, |exponent| libm::pow(base, exponent))
}

fn eye(n: &Layer, rows: usize, columns: Option<usize>) -> Result<Value> {
    let columns = columns.unwrap_or(rows);
    let offset = n.get("k", 0i64)?;
    let element = |index: usize| i64::from((index / columns) as i64 + offset == (index % columns) as i64);
    n.builder.tabulate(dtype(n)?, &[rows, columns], element)
}

fn indices(n: &Layer) -> Result<Value> {
    let shape = n.required::<Vec<usize>>("dimensions")?;
    let dtype = n.get("dtype", DType::I32)?;
    element_count(&shape)?;
    let positions = |axis: usize| n.builder.iota(dtype, shape[axis], axis, shape.len())?.broadcast_to(&shape);
    Value::stack(&(0..shape.len()).map(positions).collect::<Result<Vec<_>>>()?, 0)
}

fn cosine_window(n: &Layer, [offset, first, second]: [f64; 3]) -> Result<Value> {
    let count = usize::try_from(n.required::<i64>("M")?).unwrap_or(0);
    n.builder.tabulate(dtype(n)?, &[count], |index| {
        let angle = TAU * index as f64 / (count - 1) as f64;
        if count == 1 { 1.0 } else { offset - first * libm::cos(angle) + second * libm::cos(2.0 * angle) }
    })
}

//! What prepares a model's features, and what wraps its results.

use super::{floats, integers, samples};
use crate::graph::{DType, PadMode, ReduceOp, Scalar, Tensor, Value};
use crate::import::onnx::call::Call;
use crate::import::onnx::operators::Lowering::One;
use crate::import::onnx::operators::Table;
use crate::import::onnx::operators::indexing::checked_from_zero;
use crate::import::onnx::operators::reduce::lp_norm;
use crate::{Result, sorting};

pub const OPERATORS: Table = &[
    ("ai.onnx.ml.ArrayFeatureExtractor", One(extract_features)),
    ("ai.onnx.ml.Binarizer", One(binarize)),
    ("ai.onnx.ml.FeatureVectorizer", One(join_features)),
    ("ai.onnx.ml.Imputer", One(impute)),
    ("ai.onnx.ml.LabelEncoder", One(encode_labels)),
    ("ai.onnx.ml.Normalizer", One(normalize)),
    ("ai.onnx.ml.OneHotEncoder", One(encode_one_hot)),
    ("ai.onnx.ml.Scaler", One(scale)),
    ("ai.onnx.ml.ZipMap", One(zip_map)),
];

/// The matrix stands for the maps: its columns are in the order of the labels.
fn zip_map(call: &Call) -> Result<Value> {
    call.ignore(&["classlabels_int64s", "classlabels_strings"]);
    samples(call)
}

fn extract_features(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let x = if x.rank() == 1 { x.unsqueeze(0)? } else { x.clone() };
    let last = x.axis(-1)?;
    x.take(last, &checked_from_zero(call, &call.input(1)?.flatten()?, x.size(last)?, "a feature")?)
}

fn binarize(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    x.to_float()?.greater(call.attribute_or("threshold", 0.0)?)?.convert(x.dtype())
}

/// Each input is cut, or padded with zeros, to its stated number of features.
fn join_features(call: &Call) -> Result<Value> {
    let inputs = call.inputs()?;
    let widths: Vec<usize> = call.required("inputdimensions")?;
    ensure!(widths.len() == inputs.len(), InvalidModel, "{widths:?} does not fit its {} inputs", inputs.len());
    let part = |(x, width): (&Value, usize)| {
        let rows = if x.rank() < 2 { x.along(1, 2)? } else { x.merge_axes(1..x.rank())? };
        rows.convert(DType::F32)?.pad(&[(0, 0), (0, width as i64 - rows.size(1)? as i64)], PadMode::ZEROS)
    };
    Value::concat(&inputs.iter().zip(widths).map(part).collect::<Result<Vec<_>>>()?, 1)
}

/// A list with one number for all features of `x`, or one for each, in the type of `x`.
fn per_feature(x: &Value, list: &Tensor, name: &str) -> Result<Value> {
    let axis = usize::from(x.rank() > 1);
    let len = list.len();
    ensure!(len == 1 || len == x.size(axis)?, InvalidModel, "the {len} numbers of its {name} do not fit {x:?}");
    x.builder().constant(list.clone())?.convert(x.dtype())?.along(axis, x.rank())
}

fn impute(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let missing_float = call.attribute_or("replaced_value_float", 0.0)?;
    let missing_integer = call.attribute_or("replaced_value_int64", 0_i64)?;
    let [for_floats, for_integers] =
        &*call.tables(|| Ok([floats(call, "imputed_value_floats")?, integers(call, "imputed_value_int64s")?]))?;
    let is_missing = match x.dtype().is_float() {
        true if missing_float.is_nan() => x.is_nan()?,
        true => x.equal(missing_float)?,
        false => x.convert(DType::I64)?.equal(missing_integer)?,
    };
    let imputed = if x.dtype().is_float() { for_floats } else { for_integers };
    x.replace_where(&is_missing, per_feature(x, imputed, "imputed values")?)
}

fn scale(call: &Call) -> Result<Value> {
    let [offsets, scales] = &*call.tables(|| Ok([floats(call, "offset")?, floats(call, "scale")?]))?;
    let mut x = call.input(0)?.to_float()?;
    if !offsets.is_empty() {
        x = x.sub(per_feature(&x, offsets, "offset")?)?;
    }
    if !scales.is_empty() {
        x = x.mul(per_feature(&x, scales, "scale")?)?;
    }
    x.convert(DType::F32)
}

fn normalize(call: &Call) -> Result<Value> {
    let x = samples(call)?.convert(DType::F32)?;
    let norm = match call.choice("norm", &[("MAX", None), ("L1", Some(1)), ("L2", Some(2))])? {
        Some(p) => lp_norm(&x, &[1], p)?,
        None => x.reduce(ReduceOp::Max, &[1], true)?,
    };
    x.div(norm.keep_where(&norm, 1.0)?)?.reshape(call.input(0)?.shape())
}

fn encode_one_hot(call: &Call) -> Result<Value> {
    ensure!(call.attribute::<&[String]>("cats_strings")?.is_none(), Unsupported, "its categories are strings");
    let allows_unknown = call.attribute_or("zeros", true)?;
    let categories = call.tables(|| integers(call, "cats_int64s"))?;
    let x = call.input(0)?;
    let matches = x.cast(DType::I64)?.unsqueeze(x.rank())?.equal(call.builder.constant((*categories).clone())?)?;
    if !allows_unknown {
        call.forbid(&matches.reduce(ReduceOp::Max, &[x.rank()], false)?.not()?, "a category is not known")?;
    }
    matches.convert(DType::F32)
}

/// A map between numbers, for binary search.
struct Encoding {
    /// Ascending, without NaN.
    keys: Tensor,
    /// One for each key, then the default, then that of NaN.
    values: Tensor,
}

impl Encoding {
    fn of(call: &Call) -> Result<Self> {
        let list = |role: &str| {
            let typed = [floats(call, &format!("{role}_floats"))?, integers(call, &format!("{role}_int64s"))?];
            let tensor = call.attribute::<Result<Tensor>>(&format!("{role}_tensor"))?.transpose()?;
            let list = tensor.or(typed.into_iter().find(|list| !list.is_empty()));
            list.ok_or_else(|| error!(Unsupported, "its {role} are not numbers"))
        };
        let keys = list("keys")?;
        let values = list("values")?;
        ensure!(keys.len() == values.len(), InvalidModel, "it has {} keys and {} values", keys.len(), values.len());
        call.ignore(&["default_string"]);
        let default_float = Scalar::Float(call.attribute_or("default_float", -0.0)?);
        let default_integer = Scalar::Int(call.attribute_or("default_int64", -1)?);
        let stated = call.attribute::<Result<Tensor>>("default_tensor")?.transpose()?;
        let default = stated.and_then(|tensor| tensor.scalars().next());
        let default = default.unwrap_or(if values.dtype().is_float() { default_float } else { default_integer });

        let is_nan = |entry: &usize| keys.get(*entry).as_f64().is_nan();
        let for_nan = (0..keys.len()).rfind(is_nan).map_or(default, |entry| values.get(entry));
        // The sort is stable and the search finds the last of equal keys, which is the one that binds.
        let order = sorting::sorted((0..keys.len()).filter(|entry| !is_nan(entry)).collect(), |&a, &b| {
            match (keys.get(a), keys.get(b)) {
                (Scalar::Int(a), Scalar::Int(b)) => a.cmp(&b),
                (a, b) => (a.as_f64() + 0.0).total_cmp(&(b.as_f64() + 0.0)),
            }
        });
        let value = |place: usize| match order.get(place) {
            Some(&entry) => values.get(entry),
            None if place == order.len() => default,
            None => for_nan,
        };
        Ok(Self {
            keys: Tensor::from_fn(keys.dtype(), &[order.len()], |place| keys.get(order[place]))?,
            values: Tensor::from_fn(values.dtype(), &[order.len() + 2], value)?,
        })
    }
}

fn encode_labels(call: &Call) -> Result<Value> {
    let encoding = call.tables(|| Encoding::of(call))?;
    let x = call.input(0)?;
    let count = encoding.keys.len();
    let keys = call.builder.constant(encoding.keys.clone())?;
    let mut place = call.builder.full(DType::I64, x.shape(), 0)?;
    if count > 0 {
        // The last key that is not above each element, a bit at a time.
        for bit in (0..count.next_power_of_two().ilog2()).rev() {
            let further = place.add(1_i64 << bit)?.min(count as i64 - 1)?;
            place = further.keep_where(&keys.take(0, &further)?.less_equal(x)?, &place)?;
        }
        place = place.keep_where(&keys.take(0, &place)?.equal(x)?, count as i64)?;
    }
    call.builder.constant(encoding.values.clone())?.take(0, &place.replace_where(&x.is_nan()?, count as i64 + 1)?)
}

//! From a model's raw scores to its outputs.

use std::f64::consts::{PI, SQRT_2};

use super::integers;
use crate::Result;
use crate::graph::{DType, ReduceOp, Tensor, UnaryOp, Value};
use crate::import::onnx::call::Call;

#[derive(Clone, Copy, PartialEq)]
pub enum PostTransform {
    None,
    Softmax,
    Logistic,
    /// Softmax over the scores that are not zero.
    SoftmaxZero,
    Probit,
}

impl PostTransform {
    /// In the order by which `TreeEnsemble` numbers them.
    pub const NAMED: [(&str, Self); 5] = [
        ("NONE", Self::None),
        ("SOFTMAX", Self::Softmax),
        ("LOGISTIC", Self::Logistic),
        ("SOFTMAX_ZERO", Self::SoftmaxZero),
        ("PROBIT", Self::Probit),
    ];

    pub fn of(call: &Call) -> Result<Self> {
        call.choice("post_transform", &Self::NAMED)
    }

    /// Transforms `[samples, scores]`.
    pub fn apply(self, scores: &Value) -> Result<Value> {
        /// Scores up to this size count as zero.
        const NEGLIGIBLE: f64 = 1e-7;
        match self {
            Self::None => Ok(scores.clone()),
            Self::Softmax => scores.softmax(1, false),
            Self::Logistic => scores.sigmoid(),
            Self::SoftmaxZero => {
                scores.keep_where(&scores.abs()?.greater(NEGLIGIBLE)?, f64::NEG_INFINITY)?.softmax(1, false)
            }
            Self::Probit => probit(scores),
        }
    }

    /// The scores of two classes, from the second one's `[samples, 1]`.
    pub fn apply_to_binary(self, score: &Value, is_probability: bool) -> Result<Value> {
        let first = if is_probability { score.subtracted_from(1.0)? } else { score.neg()? };
        self.apply(&Value::concat(&[first, score.clone()], 1)?)
    }
}

/// By Winitzki's closed form of the inverse error function, as in the standard's reference and in ONNX Runtime.
fn probit(probability: &Value) -> Result<Value> {
    const A: f64 = 0.147;
    let x = probability.mul(2.0)?.sub(1.0)?;
    let log = x.square()?.neg()?.unary(UnaryOp::Log1p)?;
    let shift = log.mul(0.5)?.add(2.0 / (PI * A))?;
    let magnitude = shift.square()?.sub(log.div(A)?)?.sqrt()?.sub(shift)?.relu()?.sqrt()?;
    magnitude.mul(x.unary(UnaryOp::Sign)?)?.mul(SQRT_2)
}

/// A classifier's int64 labels. For strings they are the positions in its list.
pub struct Labels(Tensor);

impl Labels {
    /// `numbers` names the attribute that holds them if they are integers.
    pub fn of(call: &Call, numbers: &str) -> Result<Self> {
        let numbers = integers(call, numbers)?;
        let strings: &[String] = call.attribute_or("classlabels_strings", &[][..])?;
        ensure!(numbers.is_empty() != strings.is_empty(), InvalidModel, "it needs one list of class labels");
        if strings.is_empty() {
            return Ok(Self(numbers));
        }
        Tensor::from_fn(DType::I64, &[strings.len()], |position| position as i64).map(Self)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// For each row of `[samples, classes]`, the label of its first greatest score.
    pub fn of_greatest(&self, scores: &Value) -> Result<Value> {
        let count = self.count();
        ensure!(scores.size(1)? == count, InvalidModel, "its {count} labels do not fit the scores {scores:?}");
        scores.builder().constant(self.0.clone())?.take(0, &scores.reduce(ReduceOp::ArgMax, &[1], false)?)
    }

    /// The second label where `[samples, 1]` is true, else the first. A model with one label gives 1 and 0.
    pub fn of_decision(&self, is_positive: &Value) -> Result<Value> {
        let class = is_positive.flatten()?.convert(DType::I64)?;
        if self.count() == 2 { class.builder().constant(self.0.clone())?.take(0, &class) } else { Ok(class) }
    }
}

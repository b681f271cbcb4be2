//! Linear models.

use super::scores::{Labels, PostTransform};
use super::{float_samples, floats, weight_rows};
use crate::Result;
use crate::graph::{Tensor, Value};
use crate::import::onnx::call::Call;
use crate::import::onnx::operators::Lowering::{Many, One};
use crate::import::onnx::operators::Table;

pub const OPERATORS: Table =
    &[("ai.onnx.ml.LinearClassifier", Many(classifier)), ("ai.onnx.ml.LinearRegressor", One(regressor))];

struct Linear {
    coefficients: Tensor,
    intercepts: Tensor,
    transform: PostTransform,
}

impl Linear {
    fn of(call: &Call) -> Result<Self> {
        let transform = PostTransform::of(call)?;
        Ok(Self { coefficients: floats(call, "coefficients")?, intercepts: floats(call, "intercepts")?, transform })
    }

    fn scores(&self, x: &Value, count: usize) -> Result<Value> {
        // ONNX Runtime ignores coefficients beyond those that the input needs, and its own sample model has such.
        let needed = count.saturating_mul(x.size(1)?).min(self.coefficients.len());
        let coefficients = x.builder().constant(self.coefficients.clone())?.slice(0, 0..needed)?;
        let scores = x.matmul(&weight_rows(x, &coefficients, count)?.transposed()?)?;
        if self.intercepts.is_empty() {
            return Ok(scores);
        }
        scores.add(x.builder().constant(self.intercepts.reshaped(&[count])?)?)
    }
}

fn regressor(call: &Call) -> Result<Value> {
    let targets = call.attribute_or("targets", 1)?;
    let model = call.tables(|| Linear::of(call))?;
    model.transform.apply(&model.scores(&float_samples(call)?, targets)?)
}

fn classifier(call: &Call) -> Result<Vec<Value>> {
    // It tells how the model was trained; `post_transform` has the consequence.
    call.ignore(&["multi_class"]);
    let (model, labels) = &*call.tables(|| Ok((Linear::of(call)?, Labels::of(call, "classlabels_ints")?)))?;
    let x = float_samples(call)?;
    let is_binary = labels.count() <= 2 && model.coefficients.len() == x.size(1)? && model.intercepts.len() <= 1;
    if !is_binary {
        let scores = model.scores(&x, labels.count())?;
        return Ok(vec![labels.of_greatest(&scores)?, model.transform.apply(&scores)?]);
    }
    let score = model.scores(&x, 1)?;
    let scores = match labels.count() {
        1 => model.transform.apply(&score)?,
        _ => model
            .transform
            .apply_to_binary(&score, matches!(model.transform, PostTransform::None | PostTransform::Probit))?,
    };
    Ok(vec![labels.of_decision(&score.greater(0.0)?)?, scores])
}

//! Support vector machines, as libsvm defines them.

use std::cmp::Ordering;

use super::scores::{Labels, PostTransform};
use super::{float_samples, floats, weight_rows};
use crate::Result;
use crate::graph::{DType, ReduceOp, Tensor, Value};
use crate::import::onnx::call::Call;
use crate::import::onnx::operators::Lowering::{Many, One};
use crate::import::onnx::operators::Table;
use crate::import::onnx::operators::shapes::split_into;

pub const OPERATORS: Table =
    &[("ai.onnx.ml.SVMClassifier", Many(classifier)), ("ai.onnx.ml.SVMRegressor", One(regressor))];

#[derive(Clone, Copy)]
enum Kernel {
    Linear,
    Polynomial,
    Rbf,
    Sigmoid,
}

struct Machine {
    kernel: Kernel,
    gamma: f64,
    offset: f64,
    degree: f64,
    /// Empty for a linear model, whose coefficients apply to the features themselves.
    support_vectors: Tensor,
    coefficients: Tensor,
    intercepts: Tensor,
    transform: PostTransform,
}

impl Machine {
    fn of(call: &Call) -> Result<Self> {
        let kernels = [
            ("LINEAR", Kernel::Linear),
            ("POLY", Kernel::Polynomial),
            ("RBF", Kernel::Rbf),
            ("SIGMOID", Kernel::Sigmoid),
        ];
        let parameters: &[f32] = call.attribute_or("kernel_params", &[][..])?;
        ensure!(matches!(parameters.len(), 0 | 3), InvalidModel, "attribute 'kernel_params' is {parameters:?}");
        let parameter = |index: usize| parameters.get(index).map_or(0.0, |&number| number.into());
        let intercepts = floats(call, "rho")?;
        ensure!(!intercepts.is_empty(), InvalidModel, "'rho' is missing");
        Ok(Self {
            kernel: call.choice("kernel_type", &kernels)?,
            gamma: parameter(0),
            offset: parameter(1),
            degree: parameter(2),
            support_vectors: floats(call, "support_vectors")?,
            coefficients: floats(call, "coefficients")?,
            intercepts,
            transform: PostTransform::of(call)?,
        })
    }

    /// The kernel between each sample and each of the `count` support vectors.
    fn similarities(&self, x: &Value, count: usize) -> Result<Value> {
        let dots = || products(x, &self.support_vectors, count);
        match self.kernel {
            Kernel::Linear => dots(),
            Kernel::Polynomial => dots()?.mul(self.gamma)?.add(self.offset)?.pow(self.degree),
            Kernel::Sigmoid => dots()?.mul(self.gamma)?.add(self.offset)?.tanh(),
            Kernel::Rbf => {
                // Expanding the square into products would lose small distances between large features.
                let differences = x.unsqueeze(1)?.sub(rows(x, &self.support_vectors, count)?)?;
                differences.square()?.sum(&[2], false)?.mul(-self.gamma)?.exp()
            }
        }
    }
}

fn rows(x: &Value, weights: &Tensor, count: usize) -> Result<Value> {
    weight_rows(x, &x.builder().constant(weights.clone())?, count)
}

/// The products of each sample with each of `count` rows of weights.
fn products(x: &Value, weights: &Tensor, count: usize) -> Result<Value> {
    x.matmul(&rows(x, weights, count)?.transposed()?)
}

fn regressor(call: &Call) -> Result<Value> {
    let count: usize = call.attribute_or("n_supports", 0)?;
    let is_one_class = call.flag("one_class")?;
    let machine = call.tables(|| Machine::of(call))?;
    let x = float_samples(call)?;
    let terms = if count == 0 { x } else { machine.similarities(&x, count)? };
    let score = products(&terms, &machine.coefficients, 1)?.add(machine.intercepts.get(0))?;
    machine.transform.apply(&if is_one_class {
        score.full_like(1)?.keep_where(&score.greater(0.0)?, -1.0)?
    } else {
        score
    })
}

/// One machine for each pair of classes, in the order (0, 1), (0, 2), .., (1, 2), ..
struct Classifier {
    machine: Machine,
    labels: Labels,
    vectors_per_class: Vec<usize>,
    /// Platt's scaling of each pair's decision into a probability. Both are empty if the model gives none.
    slopes: Tensor,
    shifts: Tensor,
}

impl Classifier {
    fn of(call: &Call) -> Result<Self> {
        Ok(Self {
            machine: Machine::of(call)?,
            labels: Labels::of(call, "classlabels_ints")?,
            vectors_per_class: call.attribute_or("vectors_per_class", Vec::new())?,
            slopes: floats(call, "prob_a")?,
            shifts: floats(call, "prob_b")?,
        })
    }

    /// `[samples, pairs]`, positive where a pair's first class wins.
    fn decisions(&self, x: &Value) -> Result<Value> {
        let classes = self.labels.count();
        let intercepts = &self.machine.intercepts;
        let fits = self.vectors_per_class.len() == classes && intercepts.len() == classes * (classes - 1) / 2;
        ensure!(fits, InvalidModel, "attributes 'vectors_per_class' and 'rho' do not fit {classes} classes");
        let count = self.vectors_per_class.iter().fold(0_usize, |count, &more| count.saturating_add(more));
        let similarities = self.machine.similarities(x, count)?;
        let coefficients = rows(&similarities, &self.machine.coefficients, classes - 1)?;
        // What the vectors of each class add to its contest with each of the others.
        let mut shares = Vec::new();
        let per_class = |matrix| split_into(matrix, 1, &self.vectors_per_class);
        for (similarities, coefficients) in per_class(&similarities)?.iter().zip(per_class(&coefficients)?) {
            shares.push(similarities.matmul(&coefficients.transposed()?)?);
        }
        let mut decisions = Vec::new();
        let all_shares = Value::stack(&shares, 1)?;
        for (class, own) in shares.iter().enumerate().take(classes - 1) {
            let of_later_classes = all_shares.at(2, class)?.slice(1, class + 1..classes)?;
            decisions.push(own.slice(1, class..classes - 1)?.add(of_later_classes)?);
        }
        Value::concat(&decisions, 1)?.add(x.builder().constant(intercepts.clone())?)
    }

    /// `[samples, classes, classes]` from each pair's share for its first class. The second has the rest of 1.
    fn tournament(&self, first_shares: &Value) -> Result<Value> {
        let classes = self.labels.count();
        let pairs = first_shares.size(1)?;
        let pair = |first: usize, second: usize| first * (2 * classes - first - 1) / 2 + second - first - 1;
        let sources = first_shares.builder().tabulate(DType::I64, &[classes, classes], |index| {
            let row = index / classes;
            let column = index % classes;
            (match row.cmp(&column) {
                Ordering::Less => pair(row, column),
                Ordering::Greater => pairs + pair(column, row),
                Ordering::Equal => 2 * pairs,
            }) as i64
        })?;
        let zeros = first_shares.slice(1, 0..1)?.full_like(0)?;
        Value::concat(&[first_shares.clone(), first_shares.subtracted_from(1.0)?, zeros], 1)?.take(1, &sources)
    }

    fn probabilities(&self, decisions: &Value) -> Result<Value> {
        const LEAST_PROBABILITY: f64 = 1e-7;
        let per_pair = |list: &Tensor| decisions.builder().constant(list.reshaped(&[decisions.size(1)?])?);
        let logits = decisions.mul(per_pair(&self.slopes)?)?.add(per_pair(&self.shifts)?)?;
        couple(&self.tournament(&logits.neg()?.sigmoid()?.clamp(LEAST_PROBABILITY, 1.0 - LEAST_PROBABILITY)?)?)
    }
}

/// Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004): coordinate descent on
/// `p' Q p`. Each sample stops where libsvm would, since that is early enough to show in the third digit.
fn couple(pairwise: &Value) -> Result<Value> {
    /// Of 7,500 random problems with 2 to 20 classes, none needed more than 5.
    const SWEEPS: usize = 8;
    const TOLERANCE: f64 = 0.005;
    let [samples, classes, _] = pairwise.dims()?;
    let builder = pairwise.builder();
    let class = builder.iota(DType::I64, classes, 1, 2)?;
    let diagonal = pairwise.square()?.sum(&[1], false)?;
    let is_diagonal = class.equal(class.transposed()?)?;
    let q = diagonal.unsqueeze(1)?.keep_where(&is_diagonal, pairwise.mul(pairwise.transposed()?)?.neg()?)?;
    let mut p = builder.full(DType::F32, &[samples, classes], 1.0 / classes as f64)?;
    for _ in 0..SWEEPS {
        let mut gradient = q.mul(p.unsqueeze(1)?)?.sum(&[2], false)?;
        let error = gradient.sub(p.mul(&gradient)?.sum(&[1], true)?)?.abs()?.reduce(ReduceOp::Max, &[1], true)?;
        let has_converged = error.less(TOLERANCE / classes as f64)?;
        for index in 0..classes {
            let own = |x: &Value| x.slice(1, index..index + 1);
            let objective = p.mul(&gradient)?.sum(&[1], true)?;
            let step = objective.sub(own(&gradient)?)?.div(own(&diagonal)?)?.replace_where(&has_converged, 0.0)?;
            let total = step.add(1.0)?;
            p = p.add(step.keep_where(&class.equal(index as i64)?, 0.0)?)?.div(&total)?;
            gradient = gradient.add(step.mul(q.at(1, index)?)?)?.div(total)?;
        }
    }
    Ok(p)
}

fn classifier(call: &Call) -> Result<Vec<Value>> {
    let model = call.tables(|| Classifier::of(call))?;
    let Classifier { machine, labels, .. } = &*model;
    let x = float_samples(call)?;
    if model.vectors_per_class.iter().all(|&count| count == 0) {
        let scores = products(&x, &machine.coefficients, labels.count())?.add(machine.intercepts.get(0))?;
        return Ok(vec![labels.of_greatest(&scores)?, machine.transform.apply(&scores)?]);
    }
    let decisions = model.decisions(&x)?;
    let wins = model.tournament(&decisions.greater(0.0)?.convert(DType::F32)?)?.sum(&[2], false)?;
    let scores = if !model.slopes.is_empty() {
        machine.transform.apply(&model.probabilities(&decisions)?)?
    } else if labels.count() == 2 {
        machine.transform.apply_to_binary(&decisions, false)?
    } else {
        machine.transform.apply(&decisions)?
    };
    Ok(vec![labels.of_greatest(&wins)?, scores])
}

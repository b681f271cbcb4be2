//! The losses that training leaves at the end of a network. Most pass their input on, and never read their label.

use super::elementwise::{identity, map};
use super::shape::flatten;
use super::{Attributes, Layer, Operator, op};
use crate::Result;
use crate::graph::{DType, PadMode, ReduceOp, Value};
use crate::import::mxnet::inference::{self, Shapes};

/// The logarithm of a probability of zero. It is finite, so that differences of two are too.
const IMPOSSIBLE: f64 = -1e30;

pub const OPERATORS: &[Operator] = &[
    op("SoftmaxOutput Softmax", softmax_output)
        .with("grad_scale ignore_label multi_output use_ignore preserve_shape normalization out_grad smooth_alpha")
        .reading(1)
        .infer(class_labels),
    op("SVMOutput", identity).with("margin regularization_coefficient use_linear").reading(1).infer(class_labels),
    op("LinearRegressionOutput MAERegressionOutput", identity).with("grad_scale").reading(1).infer(inference::same),
    op("LogisticRegressionOutput", |n| n.data()?.sigmoid()).with("grad_scale").reading(1).infer(inference::same),
    map("MakeLoss make_loss", identity).with("grad_scale valid_thresh normalization"),
    map("IdentityAttachKLSparseReg", identity).with("sparseness_target penalty momentum").reading(1),
    op("softmax_cross_entropy", cross_entropy).infer(|_, shapes| inference::second_without(shapes, -1)),
    op("CTCLoss ctc_loss _contrib_CTCLoss _contrib_ctc_loss", ctc_loss)
        .with("use_data_lengths use_label_lengths blank_label")
        .infer(sequence_labels),
];

fn class_labels(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    inference::like_first(attributes, shapes)?;
    inference::second_without(shapes, if attributes.flag("multi_output")? { 1 } else { -1 })
}

/// Nothing tells how long the labels are, so ones that the caller leaves out have a single place.
fn sequence_labels(_: &Attributes, shapes: &mut Shapes) -> Result<()> {
    if let [_, batch @ (1..), _] = shapes.input(0)[..] {
        shapes.fill_input(1, &[batch, 1]);
        for lengths in 2..4 {
            shapes.fill_input(lengths, &[batch]);
        }
    }
    Ok(())
}

fn softmax_output(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    match (n.flag("multi_output")?, n.flag("preserve_shape")?) {
        (true, _) => x.softmax(1, false),
        (false, preserve) if preserve || x.rank() == 1 => x.softmax(x.axis(-1)?, false),
        (false, _) => flatten(x)?.softmax(1, false)?.reshape(x.shape()),
    }
}

fn cross_entropy(n: &Layer) -> Result<Value> {
    let [batch, _] = n.data()?.dims()?;
    let likelihoods = n.data()?.softmax(1, false)?.gather(&[(1, &n.input(1)?.reshape(&[batch, 1])?)])?;
    likelihoods.max(1e-8)?.log()?.sum(&[0, 1], false)?.neg()
}

/// `log(sum(exp(term)))`.
fn log_sum(terms: &[Value]) -> Result<Value> {
    let greatest = terms[1..].iter().try_fold(terms[0].clone(), |greatest, term| greatest.max(term))?;
    let sum = terms.iter().try_fold(greatest.full_like(0)?, |sum, term| sum.add(term.sub(&greatest)?.exp()?))?;
    sum.log()?.add(greatest)
}

/// The forward algorithm over each label sequence with blanks around its labels. As in MXNet, a sequence too long
/// for its data costs nothing.
fn ctc_loss(n: &Layer) -> Result<Value> {
    let scores = n.data()?.convert(DType::F32)?.softmax(2, true)?;
    let labels = n.input(1)?.cast(DType::I64)?;
    let [steps, batch, classes] = scores.dims()?;
    let [_, places] = labels.dims()?;
    let blank_is_first = n.choice("blank_label", &["first", "last"])? == "first";
    let blank = if blank_is_first { 0 } else { classes as i64 - 1 };
    let filler = if blank_is_first { 0 } else { -1 };
    let lengths = |position: usize| n.input(position)?.cast(DType::I64)?.reshape(&[batch, 1]);
    let data_lengths = n.flag("use_data_lengths")?.then(|| lengths(2)).transpose()?;
    let label_lengths = if n.flag("use_label_lengths")? {
        lengths(2 + usize::from(data_lengths.is_some()))?
    } else {
        let fillers = n.builder.iota(DType::I64, places, 1, 2)?.keep_where(&labels.equal(filler)?, places as i64)?;
        fillers.reduce(ReduceOp::Min, &[1], true)?
    };

    let pairs = Value::stack(&[labels.full_like(blank)?, labels], 2)?.reshape(&[batch, 2 * places])?;
    let states = pairs.pad(&[(0, 0), (0, 1)], PadMode::Constant(blank.into()))?;
    let shifted = |value: &Value, by: i64, fill: f64| value.pad(&[(0, 0), (by, -by)], PadMode::Constant(fill.into()));
    let can_skip = states.not_equal(shifted(&states, 2, blank as f64)?)?;
    let emissions = scores.gather(&[(2, &states.unsqueeze(0)?)])?;
    let start = |state: usize| if state == 0 { 0.0 } else { IMPOSSIBLE };
    let mut paths = n.builder.tabulate(DType::F32, &[2 * places + 1], start)?.broadcast_to(states.shape())?;
    for step in 0..steps {
        let skips = shifted(&paths, 2, IMPOSSIBLE)?.keep_where(&can_skip, IMPOSSIBLE)?;
        let next = log_sum(&[paths.clone(), shifted(&paths, 1, IMPOSSIBLE)?, skips])?.add(emissions.at(0, step)?)?;
        paths = match &data_lengths {
            Some(lengths) => next.keep_where(&lengths.greater(step as i64)?, &paths)?,
            None => next,
        };
    }

    let last = label_lengths.mul(2)?;
    let endings = [paths.gather(&[(1, &last)])?, shifted(&paths, 1, IMPOSSIBLE)?.gather(&[(1, &last)])?];
    let likelihood = log_sum(&endings)?.flatten()?;
    likelihood.neg()?.keep_where(&likelihood.greater(IMPOSSIBLE / 2.0)?, 0.0)?.convert(n.data()?.dtype())
}

//! Einstein summation, as a sequence of matrix products.

use super::Value;
use crate::Result;

/// A letter, or one of the axes that `...` stands for, counted from the last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Ellipsis(std::cmp::Reverse<usize>),
    Letter(char),
}

/// A value with a distinct label on each axis.
struct Term {
    value: Value,
    labels: Vec<Label>,
}

/// The labels of one operand. `ellipsis_rank` gives the number of axes in `...` from the number of letters.
fn parse(subscripts: &str, ellipsis_rank: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = subscripts.split_once("...").map_or((subscripts, None), |(b, a)| (b, Some(a)));
    let letters = |text: &str| -> Result<Vec<Label>> {
        ensure!(text.chars().all(|c| c.is_ascii_alphabetic()), InvalidModel, "bad einsum subscripts '{subscripts}'");
        Ok(text.chars().map(Label::Letter).collect())
    };
    let mut labels = letters(before)?;
    if let Some(after) = after {
        labels.extend(
            (0..ellipsis_rank(before.len() + after.len())).rev().map(|i| Label::Ellipsis(std::cmp::Reverse(i))),
        );
        labels.extend(letters(after)?);
    }
    Ok(labels)
}

impl Term {
    /// Takes the diagonal where a label repeats.
    fn new(mut value: Value, mut labels: Vec<Label>) -> Result<Self> {
        for axis in (0..labels.len()).rev() {
            if let Some(first) = labels[..axis].iter().position(|&label| label == labels[axis]) {
                ensure!(value.shape()[first] == value.shape()[axis], InvalidModel, "{value:?} has no such diagonal");
                value = value.diagonal(first, axis)?;
                labels.remove(axis);
            }
        }
        Ok(Self { value, labels })
    }

    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn size(&self, label: Label) -> usize {
        self.axis(label).map_or(1, |axis| self.value.shape()[axis])
    }

    /// Sums over the labels that are not needed.
    fn keeping(mut self, needed: impl Fn(Label) -> bool) -> Result<Self> {
        let axes: Vec<usize> = (0..self.labels.len()).filter(|&axis| !needed(self.labels[axis])).collect();
        self.labels.retain(|&label| needed(label));
        Ok(Self { value: self.value.sum(&axes, false)?, labels: self.labels })
    }

    /// The axes in the order of `labels`, which must be this term's.
    fn arranged(&self, labels: &[Label]) -> Result<Value> {
        self.value.permute(&labels.iter().filter_map(|&label| self.axis(label)).collect::<Vec<_>>())
    }

    fn contract(self, other: Self, needed: impl Fn(Label) -> bool) -> Result<Self> {
        let left = self.keeping(|label| needed(label) || other.labels.contains(&label))?;
        let right = other.keeping(|label| needed(label) || left.labels.contains(&label))?;
        let (shared, rows): (Vec<Label>, Vec<Label>) = left.labels.iter().partition(|l| right.labels.contains(l));
        let (batch, inner): (Vec<Label>, Vec<Label>) = shared.iter().partition(|&&label| needed(label));
        let columns: Vec<Label> = right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let size = |&label: &Label| if left.size(label) == 1 { right.size(label) } else { left.size(label) };
        let matrices = |term: &Self, first: &[Label], second: &[Label]| {
            let shape = batch.iter().map(|&label| term.size(label)).chain(first.iter().chain(second).map(size));
            let value = term.arranged(&[&batch, first, second].concat())?.broadcast_to(&shape.collect::<Vec<_>>())?;
            let split = batch.len() + first.len();
            value.merge_axes(split..value.rank())?.merge_axes(batch.len()..split)
        };
        let a = matrices(&left, &rows, &inner)?;
        let b = matrices(&right, &inner, &columns)?;
        let product = if inner.is_empty() { a.mul(&b)? } else { a.matmul(&b)? };
        let labels = [&batch[..], &rows, &columns].concat();
        Ok(Self { value: product.reshape(&labels.iter().map(size).collect::<Vec<_>>())?, labels })
    }
}

impl Value {
    /// NumPy's `einsum`. Operands are contracted from left to right.
    pub fn einsum(equation: &str, operands: &[Value]) -> Result<Value> {
        let equation: String = equation.chars().filter(|c| !c.is_whitespace()).collect();
        let (sources, target) = equation.split_once("->").map_or((&equation[..], None), |(s, t)| (s, Some(t)));
        let count = operands.len();
        ensure!(sources.split(',').count() == count, InvalidModel, "einsum '{equation}' does not have {count} terms");
        let mut terms = Vec::new();
        let mut all = Vec::new();
        for (subscripts, value) in sources.split(',').zip(operands) {
            let labels = parse(subscripts, |letters| value.rank().saturating_sub(letters))?;
            ensure!(labels.len() == value.rank(), InvalidModel, "subscripts '{subscripts}' do not fit {value:?}");
            all.extend(&labels);
            terms.push(Term::new(value.clone(), labels)?);
        }
        all.sort_unstable();
        let groups = || all.chunk_by(|a: &Label, b| a == b);
        let is_ellipsis = |group: &&[Label]| matches!(group[0], Label::Ellipsis(_));
        let output = match target {
            Some(subscripts) => parse(subscripts, |_| groups().filter(is_ellipsis).count())?,
            None => groups().filter(|group| is_ellipsis(group) || group.len() == 1).map(|group| group[0]).collect(),
        };
        let distinct = output.iter().enumerate().all(|(i, label)| all.contains(label) && !output[..i].contains(label));
        ensure!(distinct, InvalidModel, "the result of einsum '{equation}' has an unknown or repeated subscript");
        terms.reverse();
        let mut result = terms.pop().ok_or_else(|| error!(InvalidModel, "einsum needs an operand"))?;
        while let Some(next) = terms.pop() {
            let needed = |label| output.contains(&label) || terms.iter().any(|term| term.labels.contains(&label));
            result = result.contract(next, needed)?;
        }
        result.keeping(|label| output.contains(&label))?.arranged(&output)
    }
}

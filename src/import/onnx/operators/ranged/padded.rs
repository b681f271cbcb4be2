//! Operators on padded tensors. Most keep padding and true elements apart by themselves; those that sum along a padded
//! axis first fill the padding with what changes no sum.

use super::{End, RangedCall, Sizes};
use crate::Result;
use crate::graph::Value;
use crate::import::LengthRange;
use crate::import::onnx::operators::elementwise;
use crate::import::script::{Item, uneven};

pub fn lower(node: &RangedCall) -> Result<Item> {
    let call = node.call;
    let is_first_alone = node.has_ranged_only(&[0]);
    match call.operator() {
        "Cast" | "CastLike" | "Trilu" => as_it_is(node, Sizes::AsData),
        "Squeeze" | "Transpose" | "Unsqueeze" if is_first_alone => as_it_is(node, Sizes::AsData),
        "CumSum" if is_first_alone && !call.flag("reverse")? => as_it_is(node, Sizes::AsData),
        "Flatten" | "Reshape" => reshape(node),
        "Concat" => concat(node),
        "MatMul" => matmul(node),
        "ReduceSum" if is_first_alone => {
            let fills: Vec<_> = node.padded_axes(0).into_iter().map(|axis| (0, axis)).collect();
            after_clearing(node, &fills, 0.0)
        }
        "Softmax" => softmax(node),
        name if elementwise::OPERATORS.iter().any(|(known, _)| *known == name) => as_it_is(node, Sizes::AsData),
        _ => Err(node.refusal()),
    }
}

/// For an operator whose true results read only true elements, at places that do not depend on the length.
pub fn as_it_is(node: &RangedCall, sizes: Sizes) -> Result<Item> {
    let [shortest, longest] = node.at_both_ends(sizes)?;
    node.lengths.padded_like(longest, &shortest)
}

/// Each size of a shape must be fixed, or that of a padded axis.
fn expect_shape(node: &RangedCall, index: usize) -> Result<()> {
    let is_even = |&[shortest, longest]: &[i64; 2]| {
        shortest == longest || shortest >= LengthRange::LEAST as i64 && longest - shortest == node.lengths.span as i64
    };
    if node.numbers(index)?.iter().all(is_even) { Ok(()) } else { Err(uneven("a shape")) }
}

/// For an operator that spreads a value over the shape in input `shape`.
pub fn shaped(node: &RangedCall, shape: usize) -> Result<Item> {
    expect_shape(node, shape)?;
    let mut inputs =
        [node.inputs_at(End::Shortest, Sizes::AsConstants)?, node.inputs_at(End::Longest, Sizes::AsConstants)?];
    if shape > 0 && node.ranged(0).is_some_and(|spread| !spread.is_padded()) {
        let data = node.data(0)?;
        for inputs in &mut inputs {
            inputs[0] = Item::Tensor(data.clone());
        }
    }
    let [shortest, longest] = inputs.map(|inputs| node.lower_on(inputs));
    node.lengths.padded_like(longest?.swap_remove(0), &shortest?[0])
}

/// Each padded axis must stay an axis of its own, with as many elements before it.
pub fn reshape(node: &RangedCall) -> Result<Item> {
    let Some(input) = node.ranged(0).filter(|input| input.is_padded()) else { return Err(node.refusal()) };
    if node.call.input_count() > 1 {
        expect_shape(node, 1)?;
    }
    let [shortest, longest] = node.at_both_ends(Sizes::AsConstants)?;
    let places = |shortest: &Value, longest: &Value| -> Vec<[usize; 2]> {
        let shape = longest.shape();
        let padded = (0..shape.len()).filter(|&axis| shortest.shape()[axis] != shape[axis]);
        padded.map(|axis| [shape[..axis].iter().product(), shape[axis]]).collect()
    };
    if shortest.rank() != longest.rank() || places(&shortest, &longest) != places(&input.shortest, &input.longest) {
        return Err(node.refusal());
    }
    node.lengths.padded_like(longest, &shortest)
}

fn concat(node: &RangedCall) -> Result<Item> {
    let count = node.call.input_count();
    let parts = (0..count).map(|index| node.data(index)).collect::<Result<Vec<_>>>()?;
    if parts.iter().any(|part| part.rank() != parts[0].rank()) {
        return Err(node.refusal());
    }
    let axis = parts[0].axis(node.call.required("axis")?)?;
    if (0..count - 1).all(|index| !node.padded_axes(index).contains(&axis)) {
        return as_it_is(node, Sizes::AsData);
    }
    if node.padded_axes(0) != [axis] || (1..count).any(|index| !node.padded_axes(index).is_empty()) {
        return Err(node.refusal());
    }
    let new = Value::concat(&parts[1..], axis)?;
    node.lengths.padded(parts[0].append(&new, axis, &node.lengths.slack)?, &[axis])
}

/// As [`as_it_is`], once the padding of each listed input along its listed axis is `fill`.
fn after_clearing(node: &RangedCall, axes: &[(usize, usize)], fill: f64) -> Result<Item> {
    let shortest = node.lower_on(node.inputs_at(End::Shortest, Sizes::AsData)?)?;
    let mut inputs = node.inputs_at(End::Longest, Sizes::AsData)?;
    for &(index, axis) in axes {
        inputs[index] = Item::Tensor(inputs[index].tensor()?.cleared(axis, &node.lengths.slack, fill)?);
    }
    node.lengths.padded_like(node.lower_on(inputs)?.swap_remove(0), &shortest[0])
}

fn matmul(node: &RangedCall) -> Result<Item> {
    let summed = [(0, node.data(0)?.axis(-1)?), (1, node.data(1)?.rank().saturating_sub(2))];
    let is_padded = node.padded_axes(0).contains(&summed[0].1);
    after_clearing(node, if is_padded { &summed } else { &[] }, 0.0)
}

fn softmax(node: &RangedCall) -> Result<Item> {
    let call = node.call;
    let scores = node.data(0)?;
    // Before opset 13, all axes from the named one on count as one.
    let is_single = call.opset() >= 13;
    let first = call.axis(&scores, if is_single { -1 } else { 1 })?;
    let is_summed = |&axis: &usize| axis == first || axis > first && !is_single;
    let summed: Vec<_> = node.padded_axes(0).into_iter().filter(is_summed).map(|axis| (0, axis)).collect();
    after_clearing(node, &summed, f64::NEG_INFINITY)
}

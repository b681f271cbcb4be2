//! Shape arithmetic. What is linear in sizes is known at every length once it is known at both ends.

use super::{End, RangedCall, Sizes};
use crate::Result;
use crate::graph::{DType, Value};
use crate::import::script::{Item, uneven, whole_numbers};

/// A tensor with more numbers is data, and no shape.
pub const MOST_NUMBERS: usize = 64;

/// Sizes stay below this, so that they fit int32, and the product of two cannot wrap.
const SIZE_LIMIT: u64 = 1 << 31;

/// The results, if the node computes sizes or constants from sizes and constants.
pub fn lower(node: &RangedCall) -> Result<Option<Vec<Item>>> {
    let call = node.call;
    let is_list = |index: usize| match call.item(index) {
        Item::Ranged(ranged) => !ranged.is_padded(),
        Item::Tensor(value) => value.is_constant() && value.len() <= MOST_NUMBERS && !value.dtype().is_float(),
        item => matches!(item, Item::Absent),
    };
    let is_linear = match call.operator() {
        "Shape" => true,
        _ if !(0..call.input_count()).all(is_list) => false,
        "Concat" | "Neg" => true,
        "Add" | "Sub" => has_small_operands(node)?,
        "Mul" => (node.has_ranged_only(&[0]) || node.has_ranged_only(&[1])) && has_small_operands(node)?,
        "Cast" => matches!(call.dtype("to")?, Some(DType::I32 | DType::I64)),
        "Where" => node.has_ranged_only(&[1, 2]),
        "Expand" | "Flatten" | "Gather" | "Reshape" | "Slice" | "Split" | "Squeeze" | "Transpose" | "Unsqueeze" => {
            node.has_ranged_only(&[0])
        }
        "Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual" | "Max" | "Min" if call.input_count() == 2 => {
            expect_one_order(node)?;
            true
        }
        _ => false,
    };
    if !is_linear {
        return Ok(None);
    }
    let shortest = node.lower_on(node.inputs_at(End::Shortest, Sizes::AsConstants)?)?;
    let longest = node.lower_on(node.inputs_at(End::Longest, Sizes::AsConstants)?)?;
    let item = |(shortest, longest): (Value, Value)| {
        if longest.len() > MOST_NUMBERS {
            return Err(node.refusal());
        }
        let mut numbers = whole_numbers(&shortest)?.into_iter().zip(whole_numbers(&longest)?);
        let is_even = |(first, last): (i64, i64)| {
            let is_small = first.unsigned_abs().max(last.unsigned_abs()) < SIZE_LIMIT;
            first == last || is_small && (last - first) % node.lengths.span as i64 == 0
        };
        if !numbers.all(is_even) {
            return Err(node.refusal());
        }
        node.lengths.sizes(shortest, longest)
    };
    shortest.into_iter().zip(longest).map(item).collect::<Result<_>>().map(Some)
}

/// Whether both operands are of int64, and too small for a sum or a product to wrap.
fn has_small_operands(node: &RangedCall) -> Result<bool> {
    let is_wide = |index| match node.call.item(index) {
        Item::Ranged(sizes) => sizes.longest.dtype() == DType::I64,
        _ => true,
    };
    let numbers = [node.numbers(0)?, node.numbers(1)?].concat();
    Ok(is_wide(0) && is_wide(1) && numbers.as_flattened().iter().all(|number| number.unsigned_abs() < SIZE_LIMIT))
}

/// Two operands that are in the same order at both ends are so at every length.
fn expect_one_order(node: &RangedCall) -> Result<()> {
    let orders = |end: End| -> Result<[Vec<i64>; 2]> {
        let inputs = node.inputs_at(end, Sizes::AsConstants)?;
        let left = inputs[0].tensor()?;
        let right = inputs[1].tensor()?;
        Ok([whole_numbers(&left.less(right)?)?, whole_numbers(&left.equal(right)?)?])
    };
    if orders(End::Shortest)? == orders(End::Longest)? { Ok(()) } else { Err(uneven("a comparison")) }
}

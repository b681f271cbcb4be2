//! Attention operators whose past keys and values are padded. They mind the slack themselves.

use super::{End, RangedCall, Sizes};
use crate::Result;
use crate::import::onnx::caches::LENGTH_AXIS;
use crate::import::script::Item;

/// An operator's inputs besides its caches, by what they mean for a range of lengths.
struct Roles {
    /// Masks and biases, whose last axis runs along the keys.
    per_key: &'static [usize],
    /// The number of keys after the step.
    total: Option<usize>,
    /// Those with which the new keys need not follow the past ones.
    refused: &'static [usize],
}

fn roles(operator: &str) -> Roles {
    match operator {
        "com.microsoft.GroupQueryAttention" => Roles { per_key: &[10], total: Some(6), refused: &[16] },
        "com.microsoft.MultiHeadAttention" => Roles { per_key: &[4, 5], total: None, refused: &[8, 9] },
        _ => Roles { per_key: &[3], total: None, refused: &[6] },
    }
}

pub fn over_caches(node: &RangedCall, pasts: [usize; 2]) -> Result<Vec<Item>> {
    let call = node.call;
    let Roles { per_key, total, refused } = roles(call.operator());
    let is_given = |index: &usize| !matches!(call.item(*index), Item::Absent);
    let has_caches = pasts.iter().all(|&past| node.padded_axes(past) == [LENGTH_AXIS]);
    if !has_caches || refused.iter().any(is_given) || (3..call.output_count()).any(|output| call.wants(output)) {
        return Err(node.refusal());
    }
    let mut inputs = node.inputs_at(End::Longest, Sizes::AsData)?;
    if let Some(total) = total {
        inputs[total] = Item::Tensor(node.ranged(total).ok_or_else(|| node.refusal())?.longest.clone());
    }
    let results =
        call.with_inputs(inputs, &|call| call.with_slack(&node.lengths.slack, &|call| node.lower_call(call)))?;

    let keys = results[1].size(LENGTH_AXIS)? as i64;
    let keys = [keys - node.lengths.span as i64, keys];
    for index in (0..call.input_count()).filter(|index| is_given(index) && !pasts.contains(index)) {
        let fits = if per_key.contains(&index) {
            let last = node.data(index)?.axis(-1)?;
            last > 0 && node.padded_axes(index) == [last] && node.size(index, last)? == keys
        } else if total == Some(index) {
            node.numbers(index)? == [keys]
        } else {
            node.padded_axes(index).is_empty()
        };
        if !fits {
            return Err(node.refusal());
        }
    }
    let mut items = vec![Item::Tensor(results[0].clone())];
    for present in &results[1..3] {
        items.push(node.lengths.padded(present.clone(), &[LENGTH_AXIS])?);
    }
    Ok(items)
}

//! Lowers a node that reads something which depends on the length of a cache, for a whole range of lengths.
//!
//! Each rule gives, in the true part of its results, exactly what the operator gives at each length of the range. A node
//! without a rule is `Unsupported`, and the model is then planned for each length, as for any other shape.

mod attention;
mod indexing;
mod padded;
mod sizes;

use super::Lowering;
use crate::Result;
use crate::graph::Value;
use crate::import::onnx::caches::past_inputs;
use crate::import::onnx::call::Call;
use crate::import::script::{Item, Lengths, Ranged, whole_numbers};

/// A number at the shortest length and at the longest.
type Ends = [i64; 2];

/// A node with some [`Ranged`] input.
struct RangedCall<'a, 'node> {
    call: &'a Call<'node>,
    lowering: Lowering,
    lengths: Lengths,
}

pub fn lower(call: &Call, lowering: Lowering) -> Result<Vec<Item>> {
    let lengths = call.lengths().ok_or_else(|| error!(Internal, "no input depends on the length"))?.clone();
    let node = RangedCall { call, lowering, lengths };
    if let Some(pasts) = past_inputs(call.operator()).filter(|pasts| !node.padded_axes(pasts[0]).is_empty()) {
        return attention::over_caches(&node, pasts);
    }
    if let Some(items) = sizes::lower(&node)? {
        return Ok(items);
    }
    let item = match call.operator() {
        "Gather" => indexing::gather(&node),
        "Range" => indexing::range(&node),
        "ScatterND" => indexing::scatter(&node),
        "Slice" => indexing::slice(&node),
        "ConstantOfShape" => padded::shaped(&node, 0),
        "Expand" => padded::shaped(&node, 1),
        _ if call.operator() == "Reshape" && node.ranged(1).is_some() => padded::reshape(&node),
        _ if (0..call.input_count()).all(|index| node.padded_axes(index).is_empty()) => {
            return Ok(node
                .lower_on(node.inputs_at(End::Longest, Sizes::AsData)?)?
                .into_iter()
                .map(Item::Tensor)
                .collect());
        }
        _ => padded::lower(&node),
    };
    Ok(vec![item?])
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    Shortest,
    Longest,
}

/// What an operator gets for an input of sizes.
#[derive(Clone, Copy, PartialEq)]
enum Sizes {
    AsConstants,
    AsData,
}

impl RangedCall<'_, '_> {
    fn refusal(&self) -> crate::Error {
        error!(Unsupported, "it has no rule for these inputs over a range of lengths")
    }

    fn ranged(&self, index: usize) -> Option<&Ranged> {
        if let Item::Ranged(ranged) = self.call.item(index) { Some(ranged) } else { None }
    }

    fn padded_axes(&self, index: usize) -> Vec<usize> {
        self.ranged(index).map_or(Vec::new(), |ranged| ranged.padded_axes().into_vec())
    }

    /// Whether no other input than these depends on the length.
    fn has_ranged_only(&self, indices: &[usize]) -> bool {
        (0..self.call.input_count()).all(|index| indices.contains(&index) || self.ranged(index).is_none())
    }

    /// An input as a run has it, padding included.
    fn data(&self, index: usize) -> Result<Value> {
        match self.ranged(index) {
            Some(padded) if padded.is_padded() => Ok(padded.longest.clone()),
            Some(sizes) => sizes.in_run(),
            None => self.call.input(index).cloned(),
        }
    }

    /// The numbers of an input that is sizes or a constant.
    fn numbers(&self, index: usize) -> Result<Vec<Ends>> {
        let [shortest, longest] = match self.ranged(index) {
            Some(padded) if padded.is_padded() => return Err(self.refusal()),
            Some(sizes) => [&sizes.shortest, &sizes.longest],
            None => [self.call.input(index)?; 2],
        };
        if longest.len() > sizes::MOST_NUMBERS || longest.dtype().is_float() {
            return Err(self.refusal());
        }
        Ok(whole_numbers(shortest)?.into_iter().zip(whole_numbers(longest)?).map(Ends::from).collect())
    }

    /// The size of an input's axis.
    fn size(&self, index: usize, axis: usize) -> Result<Ends> {
        Ok(match self.ranged(index) {
            Some(ranged) => [ranged.shortest.size(axis)? as i64, ranged.longest.size(axis)? as i64],
            None => [self.call.input(index)?.size(axis)? as i64; 2],
        })
    }

    fn inputs_at(&self, end: End, sizes: Sizes) -> Result<Vec<Item>> {
        let at_end = |index: usize| {
            Ok(match self.ranged(index) {
                Some(ranged) if sizes == Sizes::AsData && !ranged.is_padded() => Item::Tensor(ranged.in_run()?),
                Some(ranged) if end == End::Shortest => Item::Tensor(ranged.shortest.clone()),
                Some(ranged) => Item::Tensor(ranged.longest.clone()),
                None => self.call.item(index).clone(),
            })
        };
        (0..self.call.input_count()).map(at_end).collect()
    }

    /// The operator's usual lowering.
    fn lower_call(&self, call: &Call) -> Result<Vec<Value>> {
        match self.lowering {
            Lowering::One(lower) => lower(call).map(|value| vec![value]),
            Lowering::Many(lower) => lower(call),
            _ => Err(self.refusal()),
        }
    }

    fn lower_on(&self, inputs: Vec<Item>) -> Result<Vec<Value>> {
        self.call.with_inputs(inputs, &|call| self.lower_call(call))
    }

    /// The first result at the shortest length and at the longest.
    fn at_both_ends(&self, sizes: Sizes) -> Result<[Value; 2]> {
        let first_result = |end| Ok::<_, crate::Error>(self.lower_on(self.inputs_at(end, sizes)?)?.swap_remove(0));
        Ok([first_result(End::Shortest)?, first_result(End::Longest)?])
    }
}

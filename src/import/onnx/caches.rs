//! Finds the inputs that may be caches: those with an open axis along which a node appends to them.
//!
//! It is a guess, which decides only what is worth trying for a range of lengths.

use std::collections::HashMap;

use super::source::{Attribute, Node, Source};
use crate::import::InputSpec;

/// The axis of the length in the caches of attention operators.
pub const LENGTH_AXIS: usize = 2;

/// The inputs of an attention operator that are its past keys and values. The present ones are outputs 1 and 2.
pub fn past_inputs(operator: &str) -> Option<[usize; 2]> {
    match operator {
        "Attention" => Some([4, 5]),
        "com.microsoft.GroupQueryAttention" => Some([3, 4]),
        "com.microsoft.MultiHeadAttention" => Some([6, 7]),
        _ => None,
    }
}

/// The values that a node appends to, each with the axis.
fn appended_to(node: &Node) -> Vec<(&str, i64)> {
    let input = |index: usize| node.inputs.get(index).map(String::as_str);
    if let Some(pasts) = past_inputs(&node.operator) {
        return pasts.into_iter().filter_map(input).map(|name| (name, LENGTH_AXIS as i64)).collect();
    }
    match (node.operator.as_str(), &node.attributes[..], input(0)) {
        ("Concat", [(_, Attribute::Int(axis))], Some(name)) => vec![(name, *axis)],
        _ => Vec::new(),
    }
}

/// For each input, the axis along which it may be a cache.
pub fn cache_axes(source: &Source, inputs: &[InputSpec]) -> Vec<Option<usize>> {
    let mut appended = HashMap::new();
    let mut bodies = vec![&source.main];
    while let Some(body) = bodies.pop() {
        for node in &body.nodes {
            appended.extend(appended_to(node));
            bodies.extend(node.subgraphs());
        }
    }
    let open_axis = |input: &InputSpec| {
        let sizes = input.fixed_sizes.as_ref()?;
        let axis = *appended.get(input.port.name.as_str())?;
        let axis = usize::try_from(if axis < 0 { axis + sizes.len() as i64 } else { axis }).ok()?;
        (sizes.get(axis)?.is_none() && input.port.dtype.is_float()).then_some(axis)
    };
    inputs.iter().map(open_axis).collect()
}

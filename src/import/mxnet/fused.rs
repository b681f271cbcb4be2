//! oneDNN's fused nodes, `_sg_mkldnn_conv` and `_sg_mkldnn_fully_connected`. Each carries a subgraph of float operators,
//! which is spliced into the symbol. In a quantised one, the subgraph's operands are dequantised first, and float weights
//! are rounded to int8 as MXNet rounds them when it binds. The node itself stays, to quantise the result.

use super::attributes::Attributes;
use super::symbol::{Entry, Node, Symbol};
use crate::Result;

/// An attribute of ours: the ranges of a tensor that is quantised or dequantised are those of its filters.
pub const PER_FILTER: &str = "__per_filter__";
/// An attribute of ours on a fused node: whether its last operator gives no negative number.
pub const UNSIGNED: &str = "__unsigned__";

/// The position of the weights among the inputs of a fused node and of its subgraph.
const WEIGHTS: usize = 1;

pub fn is_fused(operator: &str) -> bool {
    cfg!(feature = "quantized") && matches!(operator, "_sg_mkldnn_conv" | "_sg_mkldnn_fully_connected")
}

/// Adds the subgraph's nodes to the symbol, and leaves `node` with their result as its only input.
pub fn splice(symbol: &mut Symbol, node: &mut Node, subgraph: Vec<Node>, result: Entry) -> Result<()> {
    let count = subgraph.iter().filter(|inner| inner.operator.is_none()).count();
    let mut operands = real_operands(symbol, node, count)?.into_iter();
    let is_unsigned = is_never_negative(&subgraph[result.node])?;
    // For each node of the subgraph: the operand that a variable stands for, or the first output of an operator.
    let mut placed = Vec::<Entry>::new();
    let outer = |placed: &[Entry], entry: Entry| Entry {
        output: placed[entry.node].output.saturating_add(entry.output),
        ..placed[entry.node]
    };
    for mut inner in subgraph {
        if inner.operator.is_none() {
            placed.extend(operands.next());
            continue;
        }
        inner.inputs = inner.inputs.iter().map(|&entry| outer(&placed, entry)).collect();
        placed.push(symbol.add(inner));
    }
    node.inputs = vec![outer(&placed, result)];
    node.attributes.set(UNSIGNED, if is_unsigned { "true" } else { "false" });
    Ok(())
}

/// The floats for the subgraph's `count` variables. After those inputs, the node has a range for each that is codes.
fn real_operands(symbol: &mut Symbol, node: &Node, count: usize) -> Result<Vec<Entry>> {
    let attributes = &node.attributes;
    let is_quantized = attributes.flag("quantized")?;
    let has_float_weights =
        node.operator.as_deref() == Some("_sg_mkldnn_conv") || attributes.flag("channel_wise_quantize")?;
    let coded = match (is_quantized, has_float_weights) {
        (false, _) => Vec::new(),
        (true, false) => (0..count).collect(),
        (true, true) if attributes.flag("with_sum")? => vec![0, count.saturating_sub(1)],
        (true, true) => vec![0],
    };
    let expected = count + 2 * coded.len();
    let found = node.inputs.len();
    ensure!(
        count > WEIGHTS && found == expected,
        InvalidModel,
        "it has {found} inputs, and its subgraph needs {expected}"
    );

    let mut add = |operator: &str, inputs: Vec<Entry>, is_per_filter: bool| {
        let mut attributes = Attributes::default();
        attributes.set(PER_FILTER, if is_per_filter { "true" } else { "false" });
        let name = format!("{}{operator}", node.name).into();
        symbol.add(Node { operator: Some(operator.into()), name, attributes, inputs, subgraphs: Vec::new() })
    };
    let mut operands = node.inputs[..count].to_vec();
    for (&position, range) in coded.iter().zip(node.inputs[count..].chunks(2)) {
        operands[position] = add("_contrib_dequantize", vec![operands[position], range[0], range[1]], false);
    }
    // MXNet rounds after folding any batch normalisation in, which only scales each filter.
    if is_quantized && has_float_weights {
        let codes = add("_contrib_quantize_v2", vec![operands[WEIGHTS]], true);
        operands[WEIGHTS] = add("_contrib_dequantize", (0..3).map(|output| Entry { output, ..codes }).collect(), true);
    }
    Ok(operands)
}

fn is_never_negative(node: &Node) -> Result<bool> {
    Ok(match node.operator.as_deref() {
        Some("Activation") => matches!(node.attributes.text("act_type"), Some("relu" | "sigmoid" | "softrelu")),
        Some("clip") => node.attributes.get("a_min", -1.0)? == 0.0,
        Some("square" | "sqrt" | "exp" | "abs") => true,
        _ => false,
    })
}

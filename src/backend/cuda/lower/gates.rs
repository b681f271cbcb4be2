//! Makes one product of a gated layer, `activate(x * A) * (x * B)`, as in SwiGLU and GLU. Its two factors then never
//! reach memory.

use std::collections::HashMap;

use crate::backend::cuda::conv::{Gating, Layer};
use crate::backend::cuda::element::Element;
use crate::backend::cuda::filters::FILTER_BLOCK;
use crate::graph::{Activation, BinaryOp, DType, Graph, Instr, Map, Node, NodeId, Op, Reg, View, Window};

/// Some of the filters of a plain product, perhaps activated.
struct Factor {
    product: NodeId,
    first_filter: usize,
    activation: Option<Activation>,
}

/// The first of the `filters` neighbouring columns that a view takes from each row of a product.
fn first_filter(product: &Node, view: &View, filters: usize) -> Option<usize> {
    let rows = product.len() / product.shape[3];
    let matrix = (view.layout.len() == rows * filters).then(|| view.layout.reshaped(&[rows, filters]))??;
    let first = matrix.offset as usize;
    (*matrix.strides == [product.shape[3] as isize, 1] && first + filters <= product.shape[3]).then_some(first)
}

fn factor(graph: &Graph, map: &Node, register: Reg) -> Option<Factor> {
    let Op::Map(Map { expr, .. }) = &map.op else { return None };
    let (load, applied) = match expr.code[register].0 {
        Instr::Activate(activation, x) => (expr.code[x].0, Some(activation)),
        other => (other, None),
    };
    let Instr::Load(input) = load else { return None };
    let view = &map.inputs[input];
    let product = &graph[view.node];
    let (Op::Conv(conv), [_, _]) = (&product.op, &product.inputs[..]) else { return None };
    let is_plain = conv.window == [Window::POINT; 2] && conv.groups == 1 && conv.epilogue.slopes.is_none();
    let activation = conv.epilogue.activation.or(applied);
    let is_activated_once = conv.epilogue.activation.is_none() || applied.is_none();
    let first_filter = first_filter(product, view, map.len() * product.shape[3] / product.len())?;
    (is_plain && is_activated_once).then_some(Factor { product: view.node, first_filter, activation })
}

/// The activated factor and the linear one, if the node multiplies two such.
fn factors(graph: &Graph, node: &Node) -> Option<[Factor; 2]> {
    let Op::Map(Map { expr, reduction: None }) = &node.op else { return None };
    let &(Instr::Binary(BinaryOp::Mul, a, b), DType::F32) = expr.code.last()? else { return None };
    match [factor(graph, node, a)?, factor(graph, node, b)?] {
        _ if node.dtype != DType::F32 => None,
        [gate, linear @ Factor { activation: None, .. }] | [linear @ Factor { activation: None, .. }, gate] => {
            Some([gate, linear])
        }
        _ => None,
    }
}

/// Where the linear factor's weights lie, if the factors are two whole products of one input or the halves of one.
fn gating(graph: &Graph, gate: &Factor, linear: &Factor, filters: usize) -> Option<Gating> {
    let [own, other] = [gate, linear].map(|factor| &graph[factor.product]);
    if gate.product == linear.product {
        let are_halves = own.shape[3] == 2 * filters && gate.first_filter.abs_diff(linear.first_filter) == filters;
        let first_filters = [gate.first_filter, linear.first_filter];
        return (are_halves && filters.is_multiple_of(FILTER_BLOCK)).then_some(Gating::Halves { first_filters });
    }
    let are_twins = own.shape[3] == filters && own.shape == other.shape && own.inputs[0] == other.inputs[0];
    Layer::of(graph, linear.product).filter(|_| are_twins).map(|layer| Gating::Partner(Box::new(layer)))
}

/// Puts a gate's product in the place of the map that multiplies it, and returns the gatings by those places. Only
/// products that are free, and `multiplied` in one type, take part.
pub fn fuse(
    graph: &mut Graph,
    multiplied: &mut [Element],
    is_free: impl Fn(&Graph, NodeId) -> bool,
) -> HashMap<NodeId, Gating> {
    let readers = graph.reader_counts();
    let mut gatings = HashMap::new();
    for id in 0..graph.nodes.len() {
        let Some([gate, linear]) = factors(graph, &graph[id]) else { continue };
        let products = [gate.product, linear.product];
        let may_join = |&product: &NodeId| {
            let has_rows = graph[product].inputs[0].layout.is_dense();
            readers[product] == 1 && has_rows && !gatings.contains_key(&product) && is_free(graph, product)
        };
        let mut fused = graph[gate.product].clone();
        fused.shape[3] = graph[id].len() * fused.shape[3] / fused.len();
        // A narrower layer would leave most of a tile idle.
        let pays = fused.shape[3] > FILTER_BLOCK
            && multiplied[gate.product] == multiplied[linear.product]
            && products.iter().all(may_join);
        let Some(gating) = pays.then(|| gating(graph, &gate, &linear, fused.shape[3])).flatten() else { continue };
        if let Op::Conv(conv) = &mut fused.op {
            conv.epilogue.activation = gate.activation;
        }
        fused.layers = graph[id].layers.clone();
        for product in products {
            fused.inherit_layers(&graph[product]);
            graph[product].retire();
        }
        graph[id] = fused;
        multiplied[id] = multiplied[gate.product];
        gatings.insert(id, gating);
    }
    gatings
}

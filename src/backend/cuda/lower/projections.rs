//! Makes one product of the projections of attention's queries, keys and values (a fused QKV), where they share an input.

use std::collections::HashMap;

use crate::backend::cuda::conv::Layer;
use crate::backend::cuda::element::Element;
use crate::backend::cuda::row_order::RowOrder;
use crate::graph::{Graph, Layout, NodeId, Op, View, Window};

/// The layout of a view of a matrix of `columns`, once those lie from `first` on in a matrix of `all_columns`.
fn widened(layout: &Layout, columns: usize, first: usize, all_columns: usize) -> Option<Layout> {
    let columns = columns as isize;
    let moved = |step: isize| step / columns * all_columns as isize + step % columns;
    let reach: isize = layout.axes().map(|(size, stride)| (size as isize - 1) * (stride % columns)).sum();
    let stays_in_row = layout.offset % columns + reach < columns && layout.strides.iter().all(|&stride| stride >= 0);
    let strides = layout.strides.iter().map(|&stride| moved(stride)).collect();
    stays_in_row.then(|| Layout { shape: layout.shape.clone(), strides, offset: moved(layout.offset) + first as isize })
}

/// The input of the plain product that `view` reads.
fn projected<'a>(graph: &'a Graph, view: &View) -> Option<&'a View> {
    let node = &graph[view.node];
    let (Op::Conv(conv), [images, _]) = (&node.op, &node.inputs[..]) else { return None };
    let is_linear = conv.epilogue.activation.is_none() && conv.epilogue.slopes.is_none();
    let is_dense = conv.window == [Window::POINT; 2] && conv.groups == 1 && images.layout.is_dense();
    // One of few channels might have taken in a depthwise layer.
    let is_wide = node.shape[3] > 1 && images.shape()[3] > Layer::FUSED_CHANNELS;
    (is_linear && is_dense && is_wide).then_some(images)
}

/// Widens the first of each set of projections, and returns for those nodes the layers of the others.
/// Those that have `orders` are left alone, and so is one that is `multiplied` in another type than the keys.
pub fn merge(
    graph: &mut Graph,
    multiplied: &[Element],
    orders: &HashMap<NodeId, RowOrder>,
) -> HashMap<NodeId, Vec<Layer>> {
    let readers = graph.reader_counts();
    let mut merged = HashMap::new();
    for id in 0..graph.nodes.len() {
        if !matches!(graph[id].op, Op::Attention(_)) {
            continue;
        }
        let inputs = &graph[id].inputs;
        let is_sole_use = |view: &View| {
            !orders.contains_key(&view.node)
                && multiplied[view.node] == multiplied[inputs[1].node]
                && readers[view.node] == 1
                && inputs.iter().filter(|other| other.node == view.node).count() == 1
        };
        let source = |index: usize| projected(graph, &inputs[index]).filter(|_| is_sole_use(&inputs[index]));
        // In cross-attention the queries have another source than the keys.
        let mut members: Vec<usize> =
            (0..3).filter(|&index| source(index).is_some() && source(index) == source(1)).collect();
        members.sort_by_key(|&index| inputs[index].node);
        let nodes: Vec<NodeId> = members.iter().map(|&index| inputs[index].node).collect();
        let columns: Vec<usize> = nodes.iter().map(|&node| graph[node].shape[3]).collect();
        let all_columns = columns.iter().sum();
        let layout = |place: usize| {
            widened(&inputs[members[place]].layout, columns[place], columns[..place].iter().sum(), all_columns)
        };
        let Some(layouts) = (0..members.len()).map(layout).collect::<Option<Vec<_>>>() else { continue };
        let [first, others @ ..] = &nodes[..] else { continue };

        merged.insert(*first, others.iter().filter_map(|&other| Layer::of(graph, other)).collect());
        graph[*first].shape[3] = all_columns;
        for &other in others {
            let absorbed = graph[other].clone();
            graph[*first].inherit_layers(&absorbed);
            graph[other].retire();
        }
        for (index, layout) in members.into_iter().zip(layouts) {
            graph[id].inputs[index] = View { node: *first, layout };
        }
    }
    merged
}

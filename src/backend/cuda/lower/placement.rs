//! Where each node's buffer lies.

use super::codes;
use super::schedule::{Schedule, schedule};
use super::storage::Storage;
use crate::Result;
use crate::backend::cuda::constant::{Constant, Constants};
use crate::backend::cuda::conv::WORD_CHANNELS;
use crate::backend::cuda::element::Element;
use crate::backend::cuda::launch::{Address, Space};
use crate::backend::cuda::operand::Operand;
use crate::backend::memory_plan::{ConcatSlot, Lifetime, assign_concat_slots, assign_offsets, input_slots};
use crate::graph::{Graph, Layout, Node, NodeId, Op, View};

/// Whole lines of the L2 cache.
const ALIGNMENT: usize = 256;

/// The layout of `shape` in a part of a concatenation, if strides can express it.
fn layout_in(slot: ConcatSlot, shape: &[usize]) -> Option<Layout> {
    let rows = shape.iter().product::<usize>() / slot.row;
    Layout { shape: [rows, slot.row][..].into(), strides: [slot.pitch as isize, 1][..].into(), offset: 0 }
        .reshaped(shape)
}

fn can_write(node: &Node, slot: ConcatSlot) -> bool {
    slot.is_contiguous()
        || match node.op {
            Op::Conv(_) | Op::QuantizedConv(_) | Op::Pool(_) => node.shape[3] == slot.row,
            Op::Map(_) => layout_in(slot, &node.shape).is_some(),
            Op::Concat { .. } => true,
            _ => false,
        }
}

pub struct Placement<'a> {
    graph: &'a Graph,
    pub elements: Vec<Element>,
    pub multiplied: Vec<Element>,
    concat_slots: Vec<Option<ConcatSlot>>,
    /// `None` for constants, which get theirs when a kernel reads them as they are.
    bases: Vec<Option<Address>>,
    pub schedule: Schedule,
    pub arena_bytes: usize,
}

impl<'a> Placement<'a> {
    /// A segment ends after each node of `breaks`.
    pub fn new(graph: &'a Graph, storage: Storage, breaks: &[NodeId]) -> Result<Self> {
        let Storage { elements, multiplied } = storage;
        // Attention reads whole vectors of its narrow operands and writes pairs, which a slot might misalign.
        let mut is_aligned = vec![false; graph.nodes.len()];
        let is_flash =
            |node: &Node| matches!(node.op, Op::Attention(_)) && elements[node.inputs[0].node] != Element::FLOAT;
        for (id, node) in graph.nodes.iter().enumerate().filter(|(_, node)| is_flash(node)) {
            for touched in node.inputs[..3].iter().map(|input| input.node).chain([id]) {
                is_aligned[touched] = true;
            }
        }
        let mut is_read_in_words = vec![false; graph.nodes.len()];
        for node in graph.nodes.iter().filter(|node| codes::multiplies_codes(graph, node)) {
            is_read_in_words[node.inputs[0].node] = true;
        }
        let concat_slots = assign_concat_slots(graph, |id, slot| {
            let misaligns = is_aligned[id] || is_read_in_words[id] && !slot.offset.is_multiple_of(WORD_CHANNELS);
            elements[id] == elements[slot.concat] && !misaligns && can_write(&graph[id], slot)
        });
        let readers = graph.reader_counts();
        let is_needed = |id: NodeId| graph[id].is_computed() && readers[id] > 0;
        let is_joined =
            |id| matches!(graph[id].op, Op::Concat { .. }) && copied_parts(graph, &concat_slots, id).is_empty();
        let schedule = schedule(graph, breaks, |id| is_needed(id) && !graph[id].is_empty() && !is_joined(id));

        let mut bases = vec![None; graph.nodes.len()];
        for (port, id) in graph.inputs.iter().map(|input| input.node).chain(graph.results()).enumerate() {
            bases[id] = Some(Address::from(Space::Io(port)));
        }
        let owner = |id: NodeId| concat_slots[id].map_or(id, |slot| slot.concat);
        let mut spans = vec![(usize::MAX, 0); graph.nodes.len()];
        for id in (0..graph.nodes.len()).filter(|&id| is_needed(id)) {
            for touched in graph[id].inputs.iter().map(|input| input.node).chain([id]) {
                let (first, last) = &mut spans[owner(touched)];
                *first = schedule.steps[id].min(*first);
                *last = schedule.steps[id].max(*last);
            }
        }
        let owners: Vec<_> = (0..graph.nodes.len())
            .filter(|&id| is_needed(id) && concat_slots[id].is_none() && bases[id].is_none())
            .collect();
        let lifetime = |&id: &NodeId| Lifetime {
            bytes: graph[id].len() * elements[id].size(),
            first: spans[id].0,
            last: spans[id].1,
        };
        let (offsets, arena_bytes) = assign_offsets(&owners.iter().map(lifetime).collect::<Vec<_>>(), ALIGNMENT)?;
        for (id, offset) in owners.into_iter().zip(offsets) {
            bases[id] = Some(Address::from(Space::Arena).plus(offset as isize));
        }
        for (id, slot) in concat_slots.iter().enumerate().filter_map(|(id, slot)| Some((id, (*slot)?))) {
            bases[id] = bases[slot.concat].map(|base| base.plus((slot.offset * elements[id].size()) as isize));
        }
        Ok(Self { graph, elements, multiplied, concat_slots, bases, schedule, arena_bytes })
    }

    /// What a node writes; `None` if a run need not compute it.
    pub fn result(&self, id: NodeId) -> Option<Operand> {
        let node = &self.graph[id];
        let base = self.bases[id].filter(|_| node.is_computed() && !node.is_empty())?;
        let layout = self.concat_slots[id].and_then(|slot| layout_in(slot, &node.shape));
        Some(Operand { base, element: self.elements[id], layout: layout.unwrap_or_else(|| Layout::dense(&node.shape)) })
    }

    pub fn operand(&self, view: &View, constants: &mut Constants) -> Result<Operand> {
        let base = match (self.bases[view.node], self.graph[view.node].constant()) {
            (Some(base), _) => base,
            (None, Some(tensor)) => constants.add(Constant::Plain(tensor.clone())),
            (None, None) => bail!(Internal, "node {} is read but has no place", view.node),
        };
        Ok(Operand { base, element: self.elements[view.node], layout: view.layout.clone() })
    }

    /// The inputs of a concatenation that were not written in place, each with where it goes.
    pub fn concat_copies(&self, id: NodeId) -> Result<Vec<(&'a View, Operand)>> {
        let copy = |(view, slot): (&'a View, ConcatSlot)| {
            let (base, layout) = self.bases[slot.concat].zip(layout_in(slot, view.shape()))?;
            let layout = Layout { offset: slot.offset as isize, ..layout };
            Some((view, Operand { base, element: self.elements[slot.concat], layout }))
        };
        let copies: Option<_> = copied_parts(self.graph, &self.concat_slots, id).into_iter().map(copy).collect();
        copies.ok_or_else(|| error!(Internal, "a part of concatenation {id} has no place"))
    }
}

fn copied_parts<'a>(graph: &'a Graph, concat_slots: &[Option<ConcatSlot>], id: NodeId) -> Vec<(&'a View, ConcatSlot)> {
    let parts = graph[id].inputs.iter().zip(input_slots(graph, id, concat_slots[id]));
    parts.filter(|(view, slot)| concat_slots[view.node] != Some(*slot)).collect()
}

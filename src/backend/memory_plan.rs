//! Where activations live: in one arena that they share by lifetime, or straight in the concatenation that reads them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::graph::{Graph, NodeId, Op, limits};
use crate::{Result, sorting};

/// A block that is needed from step `first` to step `last`, both included.
#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// Placing the largest blocks first takes quadratic time, so it is tried for no more than these.
const MOST_BLOCKS_BY_SIZE: usize = 1000;

/// The offset of each block, a multiple of `alignment`, and the size of the arena.
pub fn assign_offsets(blocks: &[Lifetime], alignment: usize) -> Result<(Vec<usize>, usize)> {
    let padded = |block: &Lifetime| Lifetime { bytes: block.bytes.max(1).next_multiple_of(alignment), ..*block };
    let blocks: Vec<Lifetime> = blocks.iter().map(padded).collect();
    let by_birth = place_by_birth(&blocks)?;
    let by_size = (blocks.len() <= MOST_BLOCKS_BY_SIZE).then(|| place_by_size(&blocks));
    Ok(by_size.filter(|by_size| by_size.1 < by_birth.1).unwrap_or(by_birth))
}

/// Puts each block, from the largest on, as low as those that live at the same time allow.
fn place_by_size(blocks: &[Lifetime]) -> (Vec<usize>, usize) {
    let order = sorting::positions_by_key(blocks.len(), |block| Reverse(blocks[block].bytes));
    // `placed` is in the order of the offsets.
    let mut offsets = vec![0usize; blocks.len()];
    let mut placed = Vec::<usize>::new();
    let mut len = 0;
    for block in order {
        let Lifetime { bytes, first, last } = blocks[block];
        let mut start = 0usize;
        for &other in placed.iter().filter(|&&other| blocks[other].first <= last && first <= blocks[other].last) {
            if start.saturating_add(bytes) <= offsets[other] {
                break;
            }
            start = start.max(offsets[other].saturating_add(blocks[other].bytes));
        }
        offsets[block] = start;
        len = start.saturating_add(bytes).max(len);
        placed.insert(placed.partition_point(|&other| offsets[other] < start), block);
    }
    (offsets, len)
}

/// Goes through the steps, as an allocator would.
fn place_by_birth(blocks: &[Lifetime]) -> Result<(Vec<usize>, usize)> {
    let size = |block: usize| blocks[block].bytes;
    let by_birth = sorting::positions_by_key(blocks.len(), |block| (blocks[block].first, Reverse(size(block))));
    let mut arena = Arena::default();
    let mut offsets = vec![0; blocks.len()];
    let mut alive = BTreeSet::new();
    for block in by_birth {
        while let Some(&(_, dead)) = alive.first().filter(|&&(last, _)| last < blocks[block].first) {
            arena.release(offsets[dead], size(dead));
            alive.pop_first();
        }
        offsets[block] = arena.claim(size(block));
        alive.insert((blocks[block].last, block));
        let limit = limits::ALLOCATION_BYTES;
        ensure!(
            arena.len as u64 <= limit,
            OutOfMemory,
            "the network needs more memory than the limit of {limit} bytes"
        );
    }
    Ok((offsets, arena.len))
}

/// A best-fit allocator of offsets.
#[derive(Default)]
struct Arena {
    len: usize,
    gap_sizes: BTreeMap<usize, usize>,
    gaps_by_size: BTreeSet<(usize, usize)>,
}

impl Arena {
    fn claim(&mut self, size: usize) -> usize {
        if let Some(&(room, start)) = self.gaps_by_size.range((size, 0)..).next() {
            self.take_gap(start);
            self.release(start + size, room - size);
            return start;
        }
        let start = self.take_gap_ending_at(self.len);
        self.len = start.saturating_add(size);
        start
    }

    fn release(&mut self, start: usize, size: usize) {
        if size > 0 {
            let end = start + size + self.take_gap(start + size);
            let start = self.take_gap_ending_at(start);
            self.gap_sizes.insert(start, end - start);
            self.gaps_by_size.insert((end - start, start));
        }
    }

    /// Removes the gap that starts here, and gives its size.
    fn take_gap(&mut self, start: usize) -> usize {
        let size = self.gap_sizes.remove(&start).unwrap_or(0);
        self.gaps_by_size.remove(&(size, start));
        size
    }

    /// Removes the gap that ends here, and gives its start.
    fn take_gap_ending_at(&mut self, end: usize) -> usize {
        match self.gap_sizes.range(..end).next_back() {
            Some((&start, &size)) if start + size == end => end - self.take_gap(start),
            _ => end,
        }
    }
}

/// A node's place inside the buffer of a concatenation: rows of `row` elements, `pitch` apart, from `offset` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConcatSlot {
    /// The outermost concatenation, which has a buffer of its own.
    pub concat: NodeId,
    pub offset: usize,
    pub row: usize,
    pub pitch: usize,
}

impl ConcatSlot {
    /// Whether the rows follow each other without gaps, so that any node can write and read them.
    pub fn is_contiguous(&self) -> bool {
        self.row == self.pitch
    }
}

/// Where each input of the concatenation `id` goes, given the slot of the concatenation itself.
pub fn input_slots(graph: &Graph, id: NodeId, slot: Option<ConcatSlot>) -> Vec<ConcatSlot> {
    let Op::Concat { axis } = graph[id].op else { return Vec::new() };
    let rows: usize = graph[id].shape[..axis].iter().product();
    let own_pitch = graph[id].len() / rows;
    let (concat, mut offset) = slot.map_or((id, 0), |slot| (slot.concat, slot.offset));
    let pitch = slot.filter(|slot| !slot.is_contiguous()).map_or(own_pitch, |slot| slot.pitch);
    let slots = graph[id].inputs.iter().map(|input| {
        let row = input.layout.len() / rows;
        offset += row;
        ConcatSlot { concat, offset: offset - row, row, pitch: if rows == 1 { row } else { pitch } }
    });
    slots.collect()
}

/// For each node, the part of a concatenation that it writes in place of a buffer of its own. The concatenation
/// then copies only those inputs that were not written in their slot. `can_write` is asked about every candidate; a slot that
/// is not contiguous is only offered to a node that nothing else reads.
pub fn assign_concat_slots(graph: &Graph, can_write: impl Fn(NodeId, ConcatSlot) -> bool) -> Vec<Option<ConcatSlot>> {
    let results = graph.result_indices();
    let mut concat_slots = vec![None; graph.nodes.len()];
    let mut uses = vec![0; graph.nodes.len()];
    for input in graph.nodes.iter().flat_map(|node| &node.inputs) {
        uses[input.node] += 1;
    }
    for id in (0..graph.nodes.len()).rev() {
        for (view, slot) in graph[id].inputs.iter().zip(input_slots(graph, id, concat_slots[id])) {
            let source = &graph[view.node];
            let same_rows = match source.op {
                Op::Concat { axis } => source.shape[axis..].iter().product::<usize>() == slot.row,
                _ => true,
            };
            let reachable = slot.is_contiguous() || uses[view.node] == 1 && same_rows;
            let free = source.is_computed() && results[view.node].is_none() && concat_slots[view.node].is_none();
            if free && reachable && graph.is_whole(view) && can_write(view.node, slot) {
                concat_slots[view.node] = Some(slot);
            }
        }
    }
    concat_slots
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_that_live_together_never_overlap() {
        let mut rng = fastrand::Rng::with_seed(1);
        let block = |_| {
            let first = rng.usize(..100);
            Lifetime { bytes: rng.usize(..5000), first, last: first + rng.usize(..10) }
        };
        let blocks: Vec<Lifetime> = (0..MOST_BLOCKS_BY_SIZE + 1).map(block).collect();
        assert_apart(&blocks);
        assert_apart(&blocks[..400]);
    }

    fn assert_apart(blocks: &[Lifetime]) {
        let (offsets, len) = assign_offsets(blocks, 64).unwrap();
        for (i, a) in blocks.iter().enumerate() {
            assert!(offsets[i] % 64 == 0 && offsets[i] + a.bytes <= len);
            for (j, b) in blocks[..i].iter().enumerate() {
                let apart = offsets[i] + a.bytes <= offsets[j] || offsets[j] + b.bytes <= offsets[i];
                assert!(apart || a.last < b.first || b.last < a.first, "{a:?} meets {b:?}");
            }
        }
    }

    #[test]
    fn an_early_small_block_leaves_no_hole() {
        let blocks = [(64, 0, 1), (64, 1, 2), (640, 2, 3)].map(|(bytes, first, last)| Lifetime { bytes, first, last });
        assert_eq!(assign_offsets(&blocks, 64).unwrap().1, 704);
    }

    #[test]
    fn a_chain_needs_two_blocks() {
        let chain: Vec<Lifetime> = (0..50).map(|step| Lifetime { bytes: 640, first: step, last: step + 1 }).collect();
        assert_eq!(assign_offsets(&chain, 64).unwrap().1, 1280);
    }
}

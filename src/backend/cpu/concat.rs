//! Copies those inputs of a concatenation that were not written in place.

use super::kernel::{Context, Kernel};
use crate::backend::memory_plan::{ConcatSlot, input_slots};
use crate::graph::{Graph, Layout, NodeId, Op, coalesce};

/// One input, and where it is read and written. Both layouts have at least one axis.
struct Piece {
    input: usize,
    layouts: [Layout; 2],
}

struct Concat {
    element_bytes: usize,
    pieces: Vec<Piece>,
}

/// `None` if nothing is left to copy.
pub fn prepare(graph: &Graph, id: NodeId, concat_slots: &[Option<ConcatSlot>]) -> Option<Box<dyn Kernel>> {
    let node = &graph[id];
    let own_offset = concat_slots[id].map_or(0, |slot| slot.offset);
    let Op::Concat { axis } = node.op else { return None };
    let slots = node.inputs.iter().zip(input_slots(graph, id, concat_slots[id])).enumerate();
    let pieces =
        slots.filter(|(_, (view, slot))| concat_slots[view.node] != Some(*slot)).map(|(input, (view, slot))| {
            let mut target = Layout { offset: (slot.offset - own_offset) as isize, ..Layout::dense(view.shape()) };
            for stride in &mut target.strides[..axis] {
                *stride = *stride / slot.row as isize * slot.pitch as isize;
            }
            let mut layouts = [view.layout.clone(), target];
            coalesce(&mut layouts, 0);
            if layouts[0].rank() == 0 {
                layouts = layouts.map(|layout| Layout { offset: layout.offset, ..Layout::dense(&[1]) });
            }
            Piece { input, layouts }
        });
    let pieces: Vec<Piece> = pieces.collect();
    (!pieces.is_empty()).then(|| Box::new(Concat { element_bytes: node.dtype.size(), pieces }) as _)
}

impl Piece {
    /// # Safety
    /// As for [`Kernel::run`]. `T` has the size of an element.
    unsafe fn copy<T: Copy>(&self, context: &Context<'_>) {
        let [source, target] = &self.layouts;
        let last = self.layouts[0].rank() - 1;
        let len = source.shape[last];
        let steps = [source.strides[last], target.strides[last]];
        let cycles = 10 + if steps == [1, 1] { len * size_of::<T>() / 16 } else { 2 * len };
        context.parallel_ranges(source.len() / len, cycles, |rows, _| {
            for mut row in rows {
                let mut from = source.offset;
                let mut to = target.offset;
                for axis in (0..last).rev() {
                    let at = if axis == 0 { row } else { row % source.shape[axis] } as isize;
                    from += at * source.strides[axis];
                    to += at * target.strides[axis];
                    row /= source.shape[axis];
                }
                // SAFETY: the layouts lie within their buffers, and each row goes to one thread.
                unsafe {
                    let from = context.input::<T>(self.input).offset(from);
                    let to = context.output::<T>().offset(to);
                    if steps == [1, 1] {
                        from.copy_to_nonoverlapping(to, len);
                    } else {
                        for at in 0..len as isize {
                            *to.offset(at * steps[1]) = *from.offset(at * steps[0]);
                        }
                    }
                }
            }
        });
    }
}

impl Kernel for Concat {
    fn name(&self) -> String {
        "concat".into()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        for piece in &self.pieces {
            // SAFETY: passed on to the caller.
            unsafe {
                match self.element_bytes {
                    1 => piece.copy::<u8>(context),
                    2 => piece.copy::<u16>(context),
                    4 => piece.copy::<u32>(context),
                    _ => piece.copy::<u64>(context),
                }
            }
        }
    }
}

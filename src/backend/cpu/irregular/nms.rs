//! Non-maximum suppression. Each box meets only the boxes kept so far, which lie field by field for vector loops.

use super::{Dense, output_row};
use crate::backend::cpu::kernel::{Context, Kernel};
use crate::graph::Nms;
use crate::graph::eval::ordering::overlaps;

/// Kept boxes that are compared without a branch between them.
const BLOCK: usize = 16;

pub struct Suppression {
    pub rule: Nms,
    pub boxes: Dense,
    pub classes: Dense,
    pub count: usize,
}

/// The four coordinates and the class of some kept boxes.
type Block = [[f32; BLOCK]; 5];

impl Suppression {
    fn blocks(&self) -> usize {
        self.count.min(self.classes.shape[1]).div_ceil(BLOCK)
    }

    fn keep(&self, boxes: &[[f32; 4]], classes: &[f32], blocks: &mut [Block], positions: &mut [i64]) {
        positions.fill(-1);
        let mut kept = 0usize;
        for (position, (&corners, &class)) in boxes.iter().zip(classes).enumerate().filter(|(_, (_, c))| **c >= 0.0) {
            let suppresses = |[x1, y1, x2, y2, classes]: &Block| {
                let hit = |i: usize| (classes[i] == class) & overlaps(self.rule, [x1[i], y1[i], x2[i], y2[i]], corners);
                classes.iter().fold(false, |any, &own| any | (own == class))
                    && (0..BLOCK).fold(false, |any, i| any | hit(i))
            };
            if blocks[..kept.div_ceil(BLOCK)].iter().any(suppresses) {
                continue;
            }
            let block = &mut blocks[kept / BLOCK];
            if kept.is_multiple_of(BLOCK) {
                *block = [[-1.0; BLOCK]; 5];
            }
            for (field, x) in block.iter_mut().zip(corners.into_iter().chain([class])) {
                field[kept % BLOCK] = x;
            }
            positions[kept] = position as i64;
            kept += 1;
            if kept == self.count {
                break;
            }
        }
    }
}

impl Kernel for Suppression {
    fn name(&self) -> String {
        "nms".into()
    }

    fn scratch_bytes(&self) -> usize {
        self.blocks() * size_of::<Block>()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // SAFETY: both inputs are float32.
        let (boxes, classes) = unsafe { (self.boxes.elements(context).as_chunks().0, self.classes.elements(context)) };
        let len = self.classes.shape[1];
        context.parallel_ranges(self.classes.shape[0], 100 * len, |rows, scratch| {
            // SAFETY: that is the size of the scratch space.
            let blocks = unsafe { std::slice::from_raw_parts_mut(scratch.start(), self.blocks()) };
            for row in rows {
                // SAFETY: each row belongs to one task.
                let positions = unsafe { output_row(context, row, self.count) };
                self.keep(&boxes[row * len..][..len], &classes[row * len..], blocks, positions);
            }
        });
    }
}

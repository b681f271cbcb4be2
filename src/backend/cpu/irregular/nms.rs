//! Non-maximum suppression. Each box meets only the boxes kept so far.

use std::slice;

use super::overlaps::{Block, Kept};
use super::{Dense, output_row, ranks};
use crate::backend::cpu::kernel::{Context, Kernel, Scratch};
use crate::backend::cpu::simd::{Isa, Simd, Vector, with_isa};
use crate::graph::Nms;

/// Scores that are passed over together if none exceeds the threshold.
const STRETCH: usize = 32;
/// How many more candidates are put in order than can be selected, and then than were before.
const SURPLUS: usize = 4;

/// Of boxes that are in order already.
pub struct Suppression {
    pub rule: Nms,
    pub simd: Simd,
    pub boxes: Dense,
    pub classes: Dense,
    pub count: usize,
}

impl Suppression {
    fn blocks(&self) -> usize {
        Kept::blocks_for(self.count.min(self.classes.shape[1]))
    }

    fn keep(&self, boxes: &[[f32; 4]], classes: &[f32], blocks: &mut [Block], positions: &mut [i64]) {
        positions.fill(-1);
        let mut kept = Kept::new(self.rule, self.simd, blocks);
        for (position, (&corners, &class)) in boxes.iter().zip(classes).enumerate() {
            if kept.len() == self.count {
                break;
            }
            if class >= 0.0 && kept.offer(corners, class) {
                positions[kept.len() - 1] = position as i64;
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
            let blocks = unsafe { slice::from_raw_parts_mut(scratch.start(), self.blocks()) };
            for row in rows {
                // SAFETY: each row belongs to one task.
                let positions = unsafe { output_row(context, row, self.count) };
                self.keep(&boxes[row * len..][..len], &classes[row * len..], blocks, positions);
            }
        });
    }
}

/// Of boxes with a score for each class. Only those that pass the threshold are ranked, and only as far as needed.
pub struct Selection {
    pub rule: Nms,
    pub simd: Simd,
    pub boxes: Dense,
    pub scores: Dense,
    pub least_score: Option<Dense>,
    pub most: usize,
}

/// Writes the keys of the scores that exceed `least`, and returns their number.
#[inline(always)]
fn collect_passing<I: Isa>(isa: I, scores: &[f32], least: Option<f32>, keys: &mut [u64]) -> usize {
    let mut count = 0;
    for (first, stretch) in (0..).step_by(STRETCH).zip(scores.chunks(STRETCH)) {
        if let (Some(least), Ok(stretch)) = (least, <&[f32; STRETCH]>::try_from(stretch)) {
            let mut any = isa.zero();
            for at in (0..STRETCH).step_by(I::LANES) {
                any = Vector::select(isa.splat(least).less(isa.read(&stretch[at..])), isa.splat(1.0), any);
            }
            if any.greatest() == 0.0 {
                continue;
            }
        }
        // Without a branch, which the scores would make unpredictable.
        for (position, &score) in (first..).zip(stretch) {
            keys[count] = position as u64;
            count += usize::from(least.is_none_or(|least| score > least));
        }
    }
    for key in &mut keys[..count] {
        *key = ranks::key(!ranks::of_float(scores[*key as usize]), *key as usize);
    }
    count
}

impl Selection {
    fn lists(&self) -> usize {
        self.scores.shape[0] * self.scores.shape[1]
    }

    fn len(&self) -> usize {
        self.scores.shape[2]
    }

    fn blocks(&self) -> usize {
        Kept::blocks_for(self.most.min(self.len()))
    }

    /// Writes the positions of one class's selected boxes, and returns their number.
    ///
    /// # Safety
    /// The scratch space has the size that the kernel asked for.
    unsafe fn select(
        &self,
        boxes: &[[f32; 4]],
        scores: &[f32],
        least: Option<f32>,
        scratch: &Scratch,
        positions: &mut [u32],
    ) -> usize {
        // SAFETY: passed on to the caller.
        let blocks = unsafe { slice::from_raw_parts_mut(scratch.start::<Block>(), self.blocks()) };
        // SAFETY: the keys follow the blocks.
        let keys =
            unsafe { slice::from_raw_parts_mut(scratch.start::<Block>().add(self.blocks()).cast(), 2 * self.len()) };
        let (keys, spare) = keys.split_at_mut(self.len());
        let count = with_isa!(self.simd, |isa| collect_passing(isa, scores, least, keys));
        let keys = &mut keys[..count];
        let mut kept = Kept::new(self.rule, self.simd, blocks);
        let mut sorted = 0;
        for next in 0..count {
            if kept.len() == self.most {
                break;
            }
            if next == sorted {
                sorted = sorted.max(self.most).saturating_mul(SURPLUS).min(count);
                if next == 0 && sorted == count {
                    ranks::sort_in_position_order(keys, spare);
                } else {
                    ranks::sort_least(&mut keys[next..], sorted - next);
                }
            }
            let position = ranks::position(keys[next]);
            if kept.offer(boxes[position], 0.0) {
                positions[kept.len() - 1] = position as u32;
            }
        }
        kept.len()
    }
}

impl Kernel for Selection {
    fn name(&self) -> String {
        "select boxes".into()
    }

    fn scratch_bytes(&self) -> usize {
        self.blocks() * size_of::<Block>() + 2 * self.len() * size_of::<u64>()
    }

    /// For each image and class, how many boxes were selected and then their positions.
    fn shared_bytes(&self) -> usize {
        self.lists() * (1 + self.most) * size_of::<u32>()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let classes = self.scores.shape[1];
        let len = self.len();
        let record = |list: usize| context.shared::<u32>().wrapping_add(list * (1 + self.most));
        // SAFETY: all inputs are float32, each record belongs to one task, and the result has `most` rows for each.
        unsafe {
            let boxes = self.boxes.elements(context).as_chunks().0;
            let scores = self.scores.elements::<f32>(context);
            let least = self.least_score.as_ref().map(|least| least.elements::<f32>(context)[0]);
            context.parallel_ranges(self.lists(), 2 * len, |lists, scratch| {
                for list in lists {
                    let positions = slice::from_raw_parts_mut(record(list).add(1), self.most);
                    let scores = &scores[list * len..][..len];
                    *record(list) =
                        self.select(&boxes[list / classes * len..], scores, least, scratch, positions) as u32;
                }
            });
            let rows = output_row::<[i64; 3]>(context, 0, self.lists() * self.most);
            let mut selected = 0;
            for list in 0..self.lists() {
                for &position in slice::from_raw_parts(record(list).add(1), *record(list) as usize) {
                    rows[selected] = [(list / classes) as i64, (list % classes) as i64, position.into()];
                    selected += 1;
                }
            }
            rows[selected..].as_flattened_mut().fill(-1);
        }
    }
}

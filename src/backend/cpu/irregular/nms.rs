//! Non-maximum suppression. Each box meets only the boxes kept so far.

use std::slice;

use super::overlaps::{Block, Kept};
use super::{Dense, output_row, ranks};
use crate::backend::cpu::kernel::{Context, Kernel, Scratch};
use crate::backend::cpu::simd::{Isa, Simd, Vector, with_isa};
use crate::graph::{Layout, Nms};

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
    /// Of input 1. Either a class's scores lie side by side or, if there is a threshold, a box's.
    pub scores: Layout,
    pub least_score: Option<Dense>,
    pub most: usize,
}

/// One class's scores of one image.
#[derive(Clone, Copy)]
struct List<'a> {
    /// From its first score to its last.
    span: &'a [f32],
    step: usize,
}

/// Whether any of a whole stretch of scores exceeds `least`.
#[inline(always)]
fn any_passes<I: Isa>(isa: I, stretch: &[f32; STRETCH], least: f32) -> bool {
    let mut any = isa.zero();
    for at in (0..STRETCH).step_by(I::LANES) {
        any = Vector::select(isa.splat(least).less(isa.read(&stretch[at..])), isa.splat(1.0), any);
    }
    any.greatest() != 0.0
}

/// For each class, sets its mark to whether any of these boxes' scores exceeds `least`. A box's scores lie side by side.
#[inline(always)]
fn mark_classes<I: Isa>(isa: I, boxes: &[f32], step: usize, least: f32, marks: &mut [f32]) {
    for (first, marks) in (0..).step_by(I::LANES).zip(marks.chunks_mut(I::LANES)) {
        let mut any = isa.zero();
        for scores in boxes[first..].chunks(step) {
            any = Vector::select(isa.splat(least).less(isa.read(scores)), isa.splat(1.0), any);
        }
        any.write(marks);
    }
}

/// Writes the keys of the scores that exceed `least`, and returns their number. `may_pass` is asked of each stretch.
#[inline(always)]
fn collect_passing(list: List<'_>, least: Option<f32>, may_pass: impl Fn(usize) -> bool, keys: &mut [u64]) -> usize {
    let len = keys.len();
    let mut count = 0;
    for stretch in 0..len.div_ceil(STRETCH) {
        if !may_pass(stretch) {
            continue;
        }
        // Without a branch, which the scores would make unpredictable.
        for position in stretch * STRETCH..len.min((stretch + 1) * STRETCH) {
            keys[count] = position as u64;
            count += usize::from(least.is_none_or(|least| list.span[position * list.step] > least));
        }
    }
    for key in &mut keys[..count] {
        *key = ranks::key(!ranks::of_float(list.span[*key as usize * list.step]), *key as usize);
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

    /// The distance between one class's scores.
    fn step(&self) -> usize {
        if self.len() == 1 { 1 } else { self.scores.strides[2] as usize }
    }

    /// For each image, each stretch and each class, where a class's scores lie apart.
    fn mark_count(&self) -> usize {
        if self.step() == 1 { 0 } else { self.lists() * self.len().div_ceil(STRETCH) }
    }

    /// `count` scores from that of this class and box on.
    ///
    /// # Safety
    /// The context is the node's, and so many floats lie within the view's bounds.
    unsafe fn span<'a>(&self, context: &Context<'a>, coordinates: [usize; 3], count: usize) -> &'a [f32] {
        // SAFETY: passed on to the caller.
        unsafe { slice::from_raw_parts(context.input::<f32>(1).add(self.scores.position(&coordinates)), count) }
    }

    /// Finds the stretches in which each class has a score above `least`, in one pass through memory.
    ///
    /// # Safety
    /// As for [`Kernel::run`], with the marks at the start of the shared space.
    unsafe fn mark_stretches(&self, context: &Context<'_>, least: f32) {
        let classes = self.scores.shape[1];
        let stretches = self.len().div_ceil(STRETCH);
        context.parallel_ranges(self.mark_count() / classes, STRETCH * classes / 4, |items, _| {
            with_isa!(self.simd, |isa| for item in items {
                let first = item % stretches * STRETCH;
                let floats = (STRETCH.min(self.len() - first) - 1) * self.step() + classes;
                // SAFETY: the span ends with the last class of a box, and each item has marks of its own.
                unsafe {
                    let marks = slice::from_raw_parts_mut(context.shared::<f32>().add(item * classes), classes);
                    mark_classes(
                        isa,
                        self.span(context, [item / stretches, 0, first], floats),
                        self.step(),
                        least,
                        marks,
                    );
                }
            });
        });
    }

    /// Writes the positions of one class's selected boxes, and returns their number. `marks` start with that of its
    /// first stretch, if there are any.
    ///
    /// # Safety
    /// The scratch space has the size that the kernel asked for.
    unsafe fn select(
        &self,
        boxes: &[[f32; 4]],
        list: List<'_>,
        marks: &[f32],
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
        let count = with_isa!(self.simd, |isa| collect_passing(
            list,
            least,
            #[inline(always)]
            |stretch| match (least, list.span[stretch * STRETCH..].first_chunk()) {
                _ if !marks.is_empty() => marks[stretch * self.scores.shape[1]] != 0.0,
                (Some(least), Some(scores)) => any_passes(isa, scores, least),
                _ => true,
            },
            keys
        ));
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

    /// The marks. Then, for each image and class, how many boxes were selected and their positions.
    fn shared_bytes(&self) -> usize {
        (self.mark_count() + self.lists() * (1 + self.most)) * size_of::<u32>()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let classes = self.scores.shape[1];
        let len = self.len();
        let record = |list: usize| context.shared::<u32>().wrapping_add(self.mark_count() + list * (1 + self.most));
        // SAFETY: all inputs are float32, each record belongs to one task, and the result has `most` rows for each.
        unsafe {
            let boxes = self.boxes.elements(context).as_chunks().0;
            let least = self.least_score.as_ref().map(|least| least.elements::<f32>(context)[0]);
            if let Some(least) = least.filter(|_| self.mark_count() > 0) {
                self.mark_stretches(context, least);
            }
            context.parallel_ranges(self.lists(), 2 * len, |lists, scratch| {
                let marks = slice::from_raw_parts(context.shared::<f32>(), self.mark_count());
                for list in lists {
                    let positions = slice::from_raw_parts_mut(record(list).add(1), self.most);
                    let image = list / classes;
                    let class = list % classes;
                    let span = self.span(context, [image, class, 0], (len - 1) * self.step() + 1);
                    let scores = List { span, step: self.step() };
                    let marks = marks.get(image * len.div_ceil(STRETCH) * classes + class..).unwrap_or_default();
                    *record(list) = self.select(&boxes[image * len..], scores, marks, least, scratch, positions) as u32;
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

//! The boxes that non-maximum suppression has kept so far, field by field for vector loops.

use crate::backend::cpu::simd::{Isa, Simd, Vector, with_isa};
use crate::graph::Nms;

/// Kept boxes that are compared without a branch between them.
const BLOCK: usize = 32;
/// The class of a place that holds no box yet, and the overlap of boxes whose classes differ.
const NONE: f32 = -1.0;

/// The four coordinates, the area and the class of some kept boxes.
pub type Block = [[f32; BLOCK]; 6];

pub struct Kept<'a> {
    rule: Nms,
    simd: Simd,
    blocks: &'a mut [Block],
    len: usize,
}

impl<'a> Kept<'a> {
    pub fn blocks_for(boxes: usize) -> usize {
        boxes.div_ceil(BLOCK)
    }

    pub fn new(rule: Nms, simd: Simd, blocks: &'a mut [Block]) -> Self {
        Self { rule, simd, blocks, len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Keeps a box, unless a kept one of its class overlaps it too much. Decides as `eval::ordering::overlaps` does.
    pub fn offer(&mut self, [x1, y1, x2, y2]: [f32; 4], class: f32) -> bool {
        let area = (x2 - x1).max(0.0) * (y2 - y1).max(0.0);
        // An edge that is NaN does not bound an intersection.
        let [low_x, low_y] = [x1, y1].map(|low| low.max(f32::NEG_INFINITY));
        let [high_x, high_y] = [x2, y2].map(|high| high.min(f32::INFINITY));
        let fields = [low_x, low_y, high_x, high_y, area, class];
        if with_isa!(self.simd, |isa| self.suppresses(isa, fields)) {
            return false;
        }
        let block = &mut self.blocks[self.len / BLOCK];
        if self.len.is_multiple_of(BLOCK) {
            *block = [[NONE; BLOCK]; 6];
        }
        for (field, x) in block.iter_mut().zip(fields) {
            field[self.len % BLOCK] = x;
        }
        self.len += 1;
        true
    }

    #[inline(always)]
    fn suppresses<I: Isa>(&self, isa: I, [x1, y1, x2, y2, area, class]: [f32; 6]) -> bool {
        let zero = isa.zero();
        for [left, top, right, bottom, areas, classes] in &self.blocks[..Self::blocks_for(self.len)] {
            let mut greatest = isa.splat(NONE);
            for at in (0..BLOCK).step_by(I::LANES) {
                let width =
                    isa.read(&right[at..]).at_most(isa.splat(x2)) - isa.read(&left[at..]).at_least(isa.splat(x1));
                let height =
                    isa.read(&bottom[at..]).at_most(isa.splat(y2)) - isa.read(&top[at..]).at_least(isa.splat(y1));
                let shared = width.at_least(zero) * height.at_least(zero);
                let union = isa.read(&areas[at..]) + isa.splat(area) - shared;
                let ratio = Vector::select(zero.less(union), shared / union, zero);
                let is_rival = isa.read(&classes[at..]).equal(isa.splat(class));
                greatest = greatest.at_least(Vector::select(is_rival, ratio, isa.splat(NONE)));
            }
            let ratio = greatest.greatest();
            if ratio != NONE && (ratio > self.rule.threshold || self.rule.inclusive && ratio == self.rule.threshold) {
                return true;
            }
        }
        false
    }
}

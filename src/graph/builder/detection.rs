//! The primitives behind detection heads.

use super::Value;
use crate::Result;
use crate::graph::{DType, Nms, Op, RegionMode};

impl Value {
    /// Non-maximum suppression of these boxes, `[batch, n, 4]` and best first, with `classes` that broadcast to
    /// `[batch, n]`. Gives the int64 positions of the first `count` kept boxes, then -1. See [`Op::Nms`].
    pub fn suppress_overlaps(&self, classes: &Value, nms: Nms, count: usize) -> Result<Value> {
        let [batch, boxes, corners] = self.dims()?;
        ensure!(corners == 4, InvalidModel, "boxes {self:?} do not have 4 coordinates");
        if boxes == 0 {
            return self.builder.full(DType::I64, &[batch, count], -1);
        }
        let classes = classes.convert(DType::F32)?.broadcast_to(&[batch, boxes])?.dense()?;
        self.builder.compute(
            Op::Nms(nms),
            &[&self.convert(DType::F32)?.dense()?, &classes],
            DType::I64,
            &[batch, count],
        )
    }

    /// Non-maximum suppression of these boxes, `[batch, n, 4]`, for each class of `scores`, `[batch, classes, n]`. Gives
    /// int64 `[batch * classes * most, 3]`: `image, class, box` of each selected box, then -1. See [`Op::SelectBoxes`].
    pub fn select_boxes(&self, scores: &Value, least_score: Option<&Value>, nms: Nms, most: usize) -> Result<Value> {
        let [batch, classes, count] = scores.dims()?;
        ensure!(self.shape() == [batch, count, 4], InvalidModel, "boxes {self:?} do not fit scores {scores:?}");
        ensure!(u32::try_from(count).is_ok(), LimitExceeded, "{count} boxes are too many to select from");
        let shape = [batch, classes, most, 3];
        if count == 0 {
            return self.builder.full(DType::I64, &shape, -1)?.merge_axes(0..3);
        }
        let least_score = least_score.map(|least| least.reshape(&[])).transpose()?;
        let inputs = [self, scores].into_iter().chain(&least_score).map(|input| input.convert(DType::F32)?.dense());
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let inputs: Vec<&Value> = inputs.iter().collect();
        self.builder.compute(Op::SelectBoxes(nms), &inputs, DType::I64, &shape)?.merge_axes(0..3)
    }

    /// Pools these images, `[batch, channels, height, width]`, over grids of points. The fields of the grids are those
    /// of [`Op::RegionPool`], and broadcast to one shape; the result has that shape and then the channels.
    pub fn pool_regions(&self, mode: RegionMode, fields: [&Value; 9]) -> Result<Value> {
        let [_, channels, _, _] = self.dims()?;
        let grids =
            fields.iter().try_fold(Vec::new(), |shape, field| super::broadcast_shapes(&shape, field.shape()))?;
        let shape = [&grids[..], &[channels]].concat();
        if self.is_empty() {
            return self.builder.full(self.dtype, &shape, 0);
        }
        let fields = fields.iter().map(|field| field.convert(DType::F32)?.broadcast_to(&grids));
        let regions = Value::stack(&fields.collect::<Result<Vec<_>>>()?, grids.len())?;
        let regions = regions.dense()?.merge_axes(0..grids.len())?;
        let images = self.convert(DType::F32)?.move_axis(1, 3)?.dense()?;
        let stored = [regions.shape()[0], channels];
        let pooled = self.builder.compute(Op::RegionPool(mode), &[&images, &regions], DType::F32, &stored)?;
        pooled.convert(self.dtype)?.reshape(&shape)
    }
}

//! The operators of detection heads.

use super::Lowering::One;
use super::Table;
use super::indexing::checked;
use crate::Result;
use crate::graph::{DType, Nms, RegionMode, Scalar, Value};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[("RoiAlign", One(roi_align))];

fn roi_align(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let mode = call.choice("mode", &[("avg", RegionMode::BilinearMean), ("max", RegionMode::BilinearMax)])?;
    let transforms = [("half_pixel", true), ("output_half_pixel", false)];
    let half_pixel = call.opset() >= 16 && call.choice("coordinate_transformation_mode", &transforms)?;
    let samples = call.attribute_or("sampling_ratio", 0_i64)?;
    let images = checked(call, call.input(2)?, x.size(0)?)?.along(0, 3)?;
    let corners = call.input(1)?.reshape(&[images.len(), 4])?.convert(DType::F32)?;
    let corners = corners.mul(call.attribute_or("spatial_scale", 1.0)?)?.sub(if half_pixel { 0.5 } else { 0.0 })?;
    // The first point of each bin along an axis, the distance between its points, and their number.
    let points = |axis: usize, bins: usize| -> Result<[Value; 3]> {
        let start = corners.at(1, 2 - axis)?.along(0, 3)?;
        let length = corners.at(1, 4 - axis)?.along(0, 3)?.sub(&start)?;
        let bin = if half_pixel { length } else { length.max(1.0)? }.div(bins as f64)?;
        let count = if samples > 0 { bin.full_like(samples)? } else { bin.ceil()? };
        let step = bin.div(count.max(1.0)?)?;
        let first = bin.mul(call.builder.iota(DType::F32, bins, axis, 3)?)?.add(start)?.add(step.mul(0.5)?)?;
        Ok([first, step, count])
    };
    let [y, down, rows] = points(1, call.attribute_or("output_height", 1)?)?;
    let [left, across, columns] = points(2, call.attribute_or("output_width", 1)?)?;
    let zero = call.builder.full(DType::F32, &[], 0)?;
    x.pool_regions(mode, [&images, &y, &left, &down, &zero, &zero, &across, &rows, &columns])?.move_axis(3, 1)
}

/// Boxes as their least and then their greatest corner.
fn ordered_corners(call: &Call) -> Result<Value> {
    let boxes = call.input(0)?;
    let first = boxes.slice(2, 0..2)?;
    let second = boxes.slice(2, 2..4)?;
    if call.flag("center_point_box")? {
        let half = second.mul(0.5)?;
        return Value::concat(&[first.sub(&half)?, first.add(&half)?], 2);
    }
    Value::concat(&[first.min(&second)?, first.max(&second)?], 2)
}

/// The result has a row for every box that could be selected. Those that are come first, and the rest are -1.
pub(super) fn padded_selection(call: &Call) -> Result<Value> {
    let boxes = call.input(0)?;
    let scores = call.input(1)?;
    let [batch, _, count] = scores.dims()?;
    ensure!(boxes.shape() == [batch, count, 4], InvalidModel, "boxes {boxes:?} do not fit scores {scores:?}");
    let most =
        call.known_scalar(2, "max_output_boxes_per_class")?.map_or(0, Scalar::as_i64).clamp(0, count as i64) as usize;
    let threshold = call.known_scalar(3, "iou_threshold")?.map_or(0.0, Scalar::as_f64) as f32;

    let nms = Nms { threshold, inclusive: false };
    ordered_corners(call)?.select_boxes(scores, call.optional_input(4)?, nms, most)
}

//! The region proposals of Faster R-CNN. Corners are pixels, so a box is one wider than their difference.

use super::boxes::{halves, join, limited, pick_rows};
use super::{Attributes, Layer, Operator, multi};
use crate::Result;
use crate::graph::{DType, Nms, UnaryOp, Value};
use crate::import::mxnet::inference::Shapes;

pub const OPERATORS: &[Operator] = &[multi("_contrib_Proposal _contrib_MultiProposal", proposals)
    .with("rpn_pre_nms_top_n rpn_post_nms_top_n threshold rpn_min_size scales ratios feature_stride output_score iou_loss")
    .outputs("output score")
    .infer(infer_image_info)];

fn infer_image_info(_: &Attributes, shapes: &mut Shapes) -> Result<()> {
    if let Some(&batch) = shapes.input(0).first() {
        shapes.fill_input(2, &[batch, 3]);
    }
    Ok(())
}

/// The corners of each ratio and scale around each cell: `[height, width, anchors, 4]`.
fn anchors(n: &Layer, [height, width]: [usize; 2], stride: f64) -> Result<Value> {
    let ratios: Vec<f64> = n.get("ratios", vec![0.5, 1.0, 2.0])?;
    let scales: Vec<f64> = n.get("scales", vec![4.0, 8.0, 16.0, 32.0])?;
    let count = ratios.len().saturating_mul(scales.len());
    let channels = n.data()?.size(1)?;
    ensure!(channels / 2 == count, InvalidModel, "{channels} channels are not two scores for each of {count} anchors");
    n.builder.tabulate(DType::F32, &[height, width, count, 4], |index| {
        let cell = index / 4 / count;
        let anchor = index / 4 % count;
        let coordinate = index % 4;
        let ratio = ratios[anchor / scales.len()] as f32;
        let scale = scales[anchor % scales.len()];
        let across = (((stride * stride) as f32 / ratio).floor().sqrt() + 0.5).floor();
        let is_x = coordinate % 2 == 0;
        let side = if is_x { across } else { (across * ratio + 0.5).floor() };
        let position = if is_x { cell % width } else { cell / width };
        let half = (f64::from(side) * scale - 1.0) / 2.0;
        position as f64 * stride + (stride - 1.0) / 2.0 + if coordinate < 2 { -half } else { half }
    })
}

fn regress(n: &Layer, anchors: &Value, deltas: &Value) -> Result<Value> {
    if n.flag("iou_loss")? {
        return anchors.add(deltas);
    }
    let (low, high) = halves(anchors)?;
    let (shift, growth) = halves(deltas)?;
    let size = high.sub(&low)?.add(1.0)?;
    let center = shift.mul(&size)?.add(low.add(&high)?.mul(0.5)?)?;
    let half = growth.exp()?.mul(&size)?.sub(1.0)?.mul(0.5)?;
    join(&[center.sub(&half)?, center.add(&half)?])
}

/// The corners `[batch, n, 4]` and scores `[batch, n]` of all anchors. Those that are too small, or lie in the padding
/// of the image, score -1.
fn candidates(n: &Layer) -> Result<(Value, Value)> {
    let [batch, channels, height, width] = n.data()?.dims()?;
    let stride = n.positive("feature_stride", Some(16))? as f64;
    let anchors = anchors(n, [height, width], stride)?;
    let count = channels / 2;
    let scores = n.data()?.convert(DType::F32)?.slice(1, count..2 * count)?.move_axis(1, 3)?.unsqueeze(4)?;
    let deltas = n.shaped(1, "box deltas", &[batch, 4 * count, height, width])?.convert(DType::F32)?;
    let deltas = deltas.move_axis(1, 3)?.reshape_axes(3..4, &[count, 4])?;
    // Each image's height, width and scale.
    let info = n.shaped(2, "image sizes", &[batch, 3])?.convert(DType::F32)?.reshape(&[batch, 1, 1, 1, 3])?;
    let field = |index: usize| info.slice(4, index..index + 1);

    let last_pixel = info.slice(4, 0..2)?.flip(4)?.tile(4, 2)?.sub(1.0)?;
    let (low, high) = halves(&regress(n, &anchors, &deltas)?.min(last_pixel)?.relu()?)?;
    let smallest = field(2)?.mul(n.get("rpn_min_size", 16.0)?)?;
    let short = high.sub(&low)?.add(1.0)?.less(&smallest)?;
    let small = short.slice(4, 0..1)?.or(&short.slice(4, 1..2)?)?;
    let margin = smallest.mul(0.5)?.keep_where(&small, 0.0)?;
    let outside = |side: usize, cells: usize| {
        n.builder.iota(DType::F32, cells, side + 1, 5)?.greater_equal(field(side)?.div(stride)?.unary(UnaryOp::Trunc)?)
    };
    let scores = scores.replace_where(&small.or(&outside(0, height)?.or(&outside(1, width)?)?)?, -1.0)?;
    Ok((join(&[low.sub(&margin)?, high.add(&margin)?])?.merge_axes(1..4)?, scores.merge_axes(1..5)?))
}

/// Rows of image and corners. If too few boxes survive, they repeat.
fn proposals(n: &Layer) -> Result<Vec<Value>> {
    let (boxes, scores) = candidates(n)?;
    let [batch, count] = scores.dims()?;
    let wanted = n.positive("rpn_post_nms_top_n", Some(300))?;
    let top = limited(n, "rpn_pre_nms_top_n", 6000, count)?;
    let order = scores.argsort(1, true, top)?;
    let (low, high) = halves(&pick_rows(&boxes, &order)?)?;
    let nms = Nms { threshold: n.get("threshold", 0.7)? as f32, inclusive: false };
    let one_class = n.builder.full(DType::F32, &[], 0)?;
    let kept = join(&[low, high.add(1.0)?])?.suppress_overlaps(&one_class, nms, wanted.min(top))?;
    let survivors = kept.greater_equal(0)?.cast(DType::I64)?.sum(&[1], true)?;
    let cycle = n.builder.iota(DType::I64, wanted, 1, 2)?.floor_mod(survivors)?;
    let chosen = order.gather(&[(1, &kept.gather(&[(1, &cycle)])?)])?;

    let images = n.builder.iota(DType::F32, batch, 0, 3)?.broadcast_to(&[batch, wanted, 1])?;
    let mut outputs = vec![join(&[images, pick_rows(&boxes, &chosen)?])?];
    if n.flag("output_score")? {
        outputs.push(pick_rows(&scores.unsqueeze(2)?, &chosen)?);
    }
    outputs.iter().map(|output| output.merge_axes(0..2)?.convert(n.data()?.dtype())).collect()
}

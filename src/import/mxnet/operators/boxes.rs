//! Anchors, decoding and non-maximum suppression, as in SSD and YOLO. A box is four numbers along the last axis.

use super::{Layer, Operator, op};
use crate::Result;
use crate::graph::{DType, Nms, ReduceOp, ScatterOp, Value};

pub const OPERATORS: &[Operator] = &[
    op("_contrib_MultiBoxPrior _npx_multibox_prior", priors).with("sizes ratios clip steps offsets"),
    op("_contrib_MultiBoxDetection _npx_multibox_detection", detections)
        .with("clip threshold background_id nms_threshold force_suppress variances nms_topk"),
    op("_contrib_box_nms _contrib_box_non_maximum_suppression", box_nms).with(
        "overlap_thresh valid_thresh topk coord_start score_index id_index background_id force_suppress in_format \
         out_format",
    ),
    op("_contrib_box_iou", box_iou).with("format"),
    op("_contrib_box_decode", box_decode).with("std0 std1 std2 std3 clip format"),
];

/// The two pairs of each box: its corners, or its centre and its size.
pub fn halves(boxes: &Value) -> Result<(Value, Value)> {
    let last = boxes.axis(-1)?;
    ensure!(boxes.size(last)? == 4, InvalidModel, "boxes {boxes:?} do not have 4 coordinates");
    Ok((boxes.slice(last, 0..2)?, boxes.slice(last, 2..4)?))
}

/// Joins along the last axis.
pub fn join(parts: &[Value]) -> Result<Value> {
    Value::concat(parts, parts[0].axis(-1)?)
}

fn to_corners(boxes: &Value) -> Result<Value> {
    let (center, size) = halves(boxes)?;
    let half = size.mul(0.5)?;
    join(&[center.sub(&half)?, center.add(&half)?])
}

fn to_center(boxes: &Value) -> Result<Value> {
    let (low, high) = halves(boxes)?;
    join(&[low.add(&high)?.mul(0.5)?, high.sub(&low)?])
}

fn is_centered(n: &Layer, key: &str) -> Result<bool> {
    Ok(n.choice(key, &["corner", "center"])? == "center")
}

/// Moves and scales anchors, given by centre and size, by scaled offsets. Gives corners.
fn decode(offsets: &Value, anchors: &Value, scales: [f64; 4], largest_growth: f64) -> Result<Value> {
    let (shift, growth) = halves(&offsets.mul(offsets.builder().tabulate(offsets.dtype(), &[4], |i| scales[i])?)?)?;
    let (center, size) = halves(anchors)?;
    let center = shift.mul(&size)?.add(center)?;
    let half = growth.min(largest_growth)?.exp()?.mul(&size)?.mul(0.5)?;
    join(&[center.sub(&half)?, center.add(&half)?])
}

fn box_decode(n: &Layer) -> Result<Value> {
    let scales = [n.get("std0", 1.0)?, n.get("std1", 1.0)?, n.get("std2", 1.0)?, n.get("std3", 1.0)?];
    let anchors =
        if n.choice("format", &["center", "corner"])? == "center" { n.operand(1)? } else { to_center(&n.operand(1)?)? };
    decode(n.data()?, &anchors, scales, n.optional("clip")?.filter(|&clip| clip > 0.0).unwrap_or(f64::INFINITY))
}

fn box_iou(n: &Layer) -> Result<Value> {
    let corners = |boxes: &Value| halves(&if is_centered(n, "format")? { to_corners(boxes)? } else { boxes.clone() });
    let (left, right) = n.pair()?;
    let last = left.axis(-1)?;
    let left = corners(&left.reshape_axes(last..last, &vec![1; right.axis(-1)?])?)?;
    let right = corners(&right)?;
    let area = |low: &Value, high: &Value| {
        let sides = high.sub(low)?.relu()?;
        sides.reduce(ReduceOp::Product, &[sides.axis(-1)?], false)
    };
    let shared = area(&left.0.max(&right.0)?, &left.1.min(&right.1)?)?;
    let union = area(&left.0, &left.1)?.add(area(&right.0, &right.1)?)?.sub(&shared)?;
    shared.div(union)?.keep_where(&shared.greater(0.0)?, 0.0)
}

/// Every size at the first ratio, then the first size at every other ratio, around each pixel.
fn priors(n: &Layer) -> Result<Value> {
    let height = n.data()?.size(2)?;
    let width = n.data()?.size(3)?;
    let sizes: Vec<f64> = n.get("sizes", vec![1.0])?;
    let ratios: Vec<f64> = n.get("ratios", vec![1.0])?;
    ensure!(!sizes.is_empty() && !ratios.is_empty(), InvalidModel, "sizes and ratios must not be empty");
    let shapes = sizes.iter().map(|&size| (size, ratios[0])).chain(ratios[1..].iter().map(|&ratio| (sizes[0], ratio)));
    let aspect = height as f64 / width as f64;
    let halves: Vec<_> =
        shapes.map(|(size, ratio)| [size * aspect * ratio.sqrt() / 2.0, size / ratio.sqrt() / 2.0]).collect();
    let steps = n.tuple("steps", Some([-1.0; 2]))?;
    let offsets = n.tuple("offsets", Some([0.5; 2]))?;
    let steps = if steps.iter().all(|&step| step > 0.0) { steps } else { [1.0 / height as f64, 1.0 / width as f64] };
    let clip = n.flag("clip")?;
    let corners = n.builder.tabulate(n.data()?.dtype(), &[height, width, halves.len(), 4], |index| {
        let pixel = index / 4 / halves.len();
        let shape = index / 4 % halves.len();
        let coordinate = index % 4;
        let (position, axis) = if coordinate % 2 == 0 { (pixel % width, 1) } else { (pixel / width, 0) };
        let half = halves[shape][coordinate % 2];
        let corner = (position as f64 + offsets[axis]) * steps[axis] + if coordinate < 2 { -half } else { half };
        if clip { corner.clamp(0.0, 1.0) } else { corner }
    })?;
    corners.merge_axes(0..3)?.unsqueeze(0)
}

/// The rows of `[batch, n, fields]` at the positions `[batch, k]`.
pub fn pick_rows(rows: &Value, positions: &Value) -> Result<Value> {
    rows.gather(&[(1, &positions.unsqueeze(2)?)])
}

/// The positions of the `count` best valid scores of `[batch, n]`, followed by invalid ones if there are too few.
fn best(scores: &Value, valid: &Value, count: usize) -> Result<Value> {
    scores.keep_where(valid, f64::NEG_INFINITY)?.argsort(1, true, count)
}

/// How many of `count` boxes an attribute lets through: all unless it is positive.
pub fn limited(n: &Layer, key: &str, default: i64, count: usize) -> Result<usize> {
    Ok(usize::try_from(n.get(key, default)?).ok().filter(|&limit| limit > 0).map_or(count, |limit| limit.min(count)))
}

/// Rows of class, score and corners. As in MXNet the valid ones come first, the best of them sorted, and a box that
/// is suppressed or not among the best keeps its row with a class of -1.
fn detections(n: &Layer) -> Result<Value> {
    let [batch, classes, count] = n.data()?.dims()?;
    let foreground = n.data()?.slice(1, 1..classes)?;
    let scores = foreground.reduce(ReduceOp::Max, &[1], false)?;
    let ids = foreground.reduce(ReduceOp::ArgMax, &[1], false)?.convert(scores.dtype())?;
    let valid = scores.greater_equal(n.get("threshold", 0.01)?)?;
    let offsets = n.operand(1)?.reshape(&[batch, count, 4])?;
    let anchors = n.operand(2)?.reshape(&[count, 4])?;
    let variances = n.tuple("variances", Some([0.1, 0.1, 0.2, 0.2]))?;
    let boxes = decode(&offsets, &to_center(&anchors)?, variances, f64::INFINITY)?;
    let boxes = if n.get("clip", true)? { boxes.clamp(0.0, 1.0)? } else { boxes };
    let rows = join(&[ids.unsqueeze(2)?, scores.unsqueeze(2)?, boxes])?.keep_where(&valid.unsqueeze(2)?, -1.0)?;
    let threshold = n.get("nms_threshold", 0.5)? as f32;
    if threshold <= 0.0 || threshold > 1.0 {
        return pick_rows(&rows, &valid.argsort(1, true, count)?);
    }

    let top = limited(n, "nms_topk", -1, count)?;
    let mut order = best(&scores, &valid, top)?;
    if top < count {
        order = Value::concat(&[order, valid.argsort(1, true, count)?.slice(1, top..count)?], 1)?;
    }
    let rows = pick_rows(&rows, &order)?;
    let candidates = rows.slice(1, 0..top)?;
    let ids = rows.at(2, 0)?;
    let groups = if n.flag("force_suppress")? { candidates.at(2, 0)?.min(0.0)? } else { candidates.at(2, 0)? };
    let kept = candidates.slice(2, 2..6)?.suppress_overlaps(&groups, Nms { threshold, inclusive: true }, top)?;
    let ids = ids.full_like(-1)?.scatter(&[(1, &kept)], &ids.gather(&[(1, &kept)])?, ScatterOp::Replace)?;
    join(&[ids.unsqueeze(2)?, rows.slice(2, 1..6)?])
}

/// The kept rows come first, best first; the others are all -1.
fn box_nms(n: &Layer) -> Result<Value> {
    let data = n.data()?;
    let rows = data.to_float()?.merge_axes(0..data.axis(-2)?)?;
    let [batch, count, fields] = rows.dims()?;
    let start = n.get("coord_start", 2usize)?;
    let top = usize::try_from(n.get("topk", -1i64)?).map_or(count, |top| top.min(count));
    if top == 0 {
        return Ok(data.clone());
    }
    let scores = rows.at(2, n.get("score_index", 1)?)?;
    let mut valid = scores.greater(n.get("valid_thresh", 0.0)?)?;
    let mut groups = n.builder.full(DType::I64, &[batch, count], 0)?;
    if let Ok(field) = usize::try_from(n.get("id_index", -1i64)?) {
        let ids = rows.at(2, field)?;
        valid = valid.and(&ids.not_equal(n.get("background_id", -1.0)?)?)?;
        if !n.flag("force_suppress")? {
            groups = ids;
        }
    }

    let order = best(&scores, &valid, top)?;
    let ids = groups.gather(&[(1, &order)])?.cast(DType::I32)?;
    // Negative groups mark the boxes to leave out, so negative classes take the odd numbers.
    let groups =
        ids.abs()?.mul(2)?.add(ids.less(0)?.cast(DType::I32)?)?.keep_where(&valid.gather(&[(1, &order)])?, -1)?;
    let candidates = pick_rows(&rows, &order)?;
    let centered = is_centered(n, "in_format")?;
    let boxes = candidates.slice_by(2, start, 4, 1)?;
    let corners = if centered { to_corners(&boxes)? } else { boxes.clone() };
    let nms = Nms { threshold: n.get("overlap_thresh", 0.5)? as f32, inclusive: false };
    let kept = corners.suppress_overlaps(&groups, nms, top)?;

    let candidates = if centered == is_centered(n, "out_format")? {
        candidates
    } else {
        // MXNet takes a box whose first coordinate is negative for a removed one, and does not convert it.
        let converted = if centered { corners } else { to_center(&boxes)? };
        let converted = converted.replace_where(&boxes.slice(2, 0..1)?.less(0.0)?, &boxes)?;
        join(&[candidates.slice(2, 0..start)?, converted, candidates.slice(2, start + 4..fields)?])?
    };
    let survivors = pick_rows(&candidates, &kept)?.keep_where(&kept.greater_equal(0)?.unsqueeze(2)?, -1.0)?;
    let rest = n.builder.full(rows.dtype(), &[batch, count - top, fields], -1)?;
    Value::concat(&[survivors, rest], 1)?.convert(data.dtype())?.reshape(data.shape())
}

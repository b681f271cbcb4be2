//! What each primitive means, written to be slow and obvious. It is the oracle for the back ends.

mod map;
pub mod ordering;
mod quantized;
pub mod recurrence;
pub mod region;
pub mod scalar;
mod sums;

use super::quantized::is_bytes;
use super::{Layout, Node, Op, Tensor};
use crate::Result;

/// Computes a node from the whole buffers of the nodes that its inputs view, one for each input.
pub type Evaluator = fn(&Node, &[Tensor]) -> Result<Tensor>;

/// The [`Evaluator`] that defines the primitives. Sums are taken in float64.
pub fn evaluate(node: &Node, buffers: &[Tensor]) -> Result<Tensor> {
    let selected = || node.inputs.iter().zip(buffers).map(|(view, buffer)| buffer.select(&view.layout));
    let inputs = if matches!(node.op, Op::Map(_)) { Vec::new() } else { selected().collect::<Result<_>>()? };
    let shape = &node.shape[..];
    match &node.op {
        Op::Input => bail!(Internal, "an input has no value before a run"),
        Op::Constant(tensor) => Ok(tensor.clone()),
        Op::Map(map) => map::evaluate(map, node, buffers),
        Op::Concat { axis } => concat(node, *axis, &inputs),
        Op::Conv(conv) => sums::conv(conv, &inputs, shape),
        Op::QuantizedConv(conv) => quantized::conv(conv, &inputs, node),
        Op::Pool(pool) if is_bytes(node.dtype) => quantized::pool(&inputs[0], |images| sums::pool(pool, images, shape)),
        Op::Pool(pool) => sums::pool(pool, &inputs[0], shape),
        Op::MatMul => sums::matmul(&inputs[0], &inputs[1], shape),
        Op::Softmax { log } => sums::softmax(&inputs[0], *log),
        Op::Normalize { epsilon, center } => sums::normalize(&inputs, *epsilon, *center),
        Op::Attention(op) => sums::attention(&inputs, *op, shape),
        Op::Append { axis, end } => append(node, *axis, *end, &inputs),
        Op::Sort { descending } => ordering::sort(&inputs[0], *descending, shape),
        Op::Scatter(op) => ordering::scatter(*op, &inputs),
        Op::CumulativeSum => ordering::cumulative_sum(&inputs[0]),
        Op::Nms(nms) => ordering::nms(*nms, &inputs, shape),
        Op::SelectBoxes(nms) => ordering::select_boxes(*nms, &inputs, shape),
        Op::Recurrence(layer) => recurrence::evaluate(layer, node, &inputs),
        Op::RegionPool(mode) => region::pool(*mode, &inputs, shape),
    }
}

fn concat(node: &Node, axis: usize, parts: &[Tensor]) -> Result<Tensor> {
    let outer: usize = node.shape[..axis].iter().product();
    Tensor::build(node.dtype, &node.shape, |bytes| {
        let mut written = 0;
        for row in 0..outer {
            for part in parts {
                let len = part.bytes().len() / outer;
                bytes[written..][..len].copy_from_slice(&part.bytes()[row * len..][..len]);
                written += len;
            }
        }
        Ok(())
    })
}

fn append(node: &Node, axis: usize, end: usize, inputs: &[Tensor]) -> Result<Tensor> {
    let [cache, new, slack] = inputs else { bail!(Internal, "an append lacks an input") };
    let rows: usize = node.shape[..axis].iter().product();
    let pitch = cache.bytes().len() / rows;
    let last_start = (end - new.shape()[axis]) as i64;
    let start = (last_start - slack.get(0).as_i64().clamp(0, last_start)) as usize * (pitch / node.shape[axis]);
    Tensor::build(node.dtype, &node.shape, |bytes| {
        bytes.copy_from_slice(cache.bytes());
        for (row, new) in bytes.chunks_exact_mut(pitch).zip(new.bytes().chunks_exact(new.bytes().len() / rows)) {
            row[start..][..new.len()].copy_from_slice(new);
        }
        Ok(())
    })
}

/// The coordinates of a row-major position.
fn unravel<const N: usize>(mut position: usize, shape: &[usize]) -> [usize; N] {
    let mut coordinates = [0; N];
    for axis in (0..N).rev() {
        coordinates[axis] = position % shape[axis];
        position /= shape[axis];
    }
    coordinates
}

/// A float32 tensor read by coordinates.
struct Floats<'a> {
    elements: &'a [f32],
    layout: Layout,
}

impl<'a> Floats<'a> {
    fn of(tensor: &'a Tensor) -> Self {
        Self { elements: tensor.elements(), layout: Layout::dense(tensor.shape()) }
    }

    fn size(&self, axis: usize) -> usize {
        self.layout.shape[axis]
    }

    fn at(&self, coordinates: &[usize]) -> f64 {
        self.elements[self.layout.position(coordinates)].into()
    }

    /// The elements from these coordinates on.
    fn from(&self, coordinates: &[usize]) -> &'a [f32] {
        &self.elements[self.layout.position(coordinates)..]
    }
}

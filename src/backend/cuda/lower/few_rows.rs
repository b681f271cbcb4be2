//! Launches of `few_rows.cu`: a decoder's step, and any other product that only streams its weights.

use super::expression::{MapInput, generate};
use crate::Result;
use crate::backend::cuda::conv::{Convolution, Epilogue, Operands};
use crate::backend::cuda::driver::Card;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Launch, Params};
use crate::backend::cuda::operand::Operand;
use crate::graph::quantized::is_bytes;
use crate::graph::{DType, Expr, Graph, Node, Window};

/// With more rows, reading them from shared memory takes longer than the weights take to arrive.
const MOST_ROWS: usize = 4;
/// Leaves room for a second block on a large card.
const MOST_SHARED_BYTES: usize = 100 << 10;
const STATIC_SHARED_BYTES: usize = 1 << 10;
/// The units of weights that a thread asks for at once, about.
const HELD_UNITS: usize = 12;
/// A block has eight warps, each of which takes four columns and eight units at a time.
const WARP_BITS: usize = 3;

/// The rows that a kernel is compiled for, and the terms of each.
#[derive(Clone, Copy)]
pub struct RowShape {
    pub rows: usize,
    pub depth: usize,
}

impl RowShape {
    /// Of a node that is a product of few float rows with constant weights.
    pub fn of(card: &Card, graph: &Graph, node: &Node) -> Option<Self> {
        let conv = node.convolution()?;
        let images = &node.inputs[0];
        let shape = Self { rows: images.shape()[..3].iter().product(), depth: images.shape()[3] };
        let is_product = conv.window == [Window::POINT; 2] && conv.groups == 1 && !is_bytes(graph[images.node].dtype);
        let fits = shape.shared_bytes() <= MOST_SHARED_BYTES.min(card.shared_bytes - STATIC_SHARED_BYTES);
        (is_product && images.layout.is_dense() && shape.rows <= MOST_ROWS && fits).then_some(shape)
    }

    pub fn padded_rows(self) -> usize {
        if self.rows == 1 { 1 } else { MOST_ROWS }
    }

    fn shared_bytes(self) -> usize {
        4 * self.padded_rows() * self.depth.next_multiple_of(16)
    }
}

/// How the kernel comes by its rows. Each source has the shape `[rows, depth]`.
pub struct Rows {
    pub shape: RowShape,
    pub expr: Expr,
    pub sources: Vec<MapInput>,
    pub normalization: Option<Normalization>,
}

pub struct Normalization {
    pub epsilon: f32,
    pub center: bool,
    /// Constants.
    pub gains: Operand,
    pub shifts: Operand,
}

/// Of a warp's number, the bits that pick columns. Wide blocks repeat less of the work on the rows, but there must be
/// blocks enough for the card. A thread's weights should all be on their way before the kernel's turn comes, unless the
/// blocks would then take turns themselves.
fn column_bits(card: &Card, columns: usize, units: usize) -> usize {
    let suits = |&bits: &usize| {
        let blocks = columns >> (2 + bits);
        let units_a_thread = units.div_ceil(8 << (WARP_BITS - bits));
        blocks >= card.multiprocessors || blocks >= card.multiprocessors / 2 && units_a_thread <= HELD_UNITS
    };
    (1..=WARP_BITS).rfind(suits).unwrap_or(0)
}

fn has_whole_vectors(source: &Operand) -> bool {
    let [(rows, row_stride), (depth, step)] =
        [0, 1].map(|axis| (source.layout.shape[axis], source.layout.strides[axis]));
    let is_aligned = source.address().is_aligned((4 * source.element.size()).min(16));
    is_aligned && step == 1 && depth.is_multiple_of(4) && (rows == 1 || row_stride % 4 == 0)
}

pub fn launch(card: &Card, conv: &Convolution, Rows { shape, expr, sources, normalization }: &Rows) -> Result<Launch> {
    let Epilogue::Floats(epilogue) = &conv.epilogue else { bail!(Internal, "a product of few rows has codes") };
    let Operands { residual, out, .. } = &conv.operands;
    let normalization = normalization.as_ref();
    let mut params = Params::default();
    let code = generate(expr, sources, DType::F32, false, &mut params);
    let (weights, terms) = conv.describe_weights(&mut params);
    let columns = conv.packing.padded_filters();
    let column_bits = column_bits(card, columns, shape.depth.div_ceil(terms));

    params.pointer(out.address()).pointer(residual.as_ref().map(Operand::address));
    params.pointer(epilogue.bias).pointer(epilogue.activating.slopes);
    params.pointer(normalization.map(|it| it.gains.address())).pointer(normalization.map(|it| it.shifts.address()));
    for axis in 0..2 {
        params.ints(sources.iter().map(|source| source.operand.layout.strides[axis]));
    }
    params.ints([normalization.map_or(0, |it| it.gains.layout.strides[0])]);
    params.ints([shape.rows, conv.packing.filters, out.pitch(), column_bits]);
    let [first, second] = epilogue.activating.arguments();
    params.value(normalization.map_or(0.0, |it| it.epsilon)).value(first).value(second);

    let kernel = Kernel::new("few_rows")
        .with_code(&code)
        .define("INPUTS", sources.len())
        .define("WHOLE", sources.iter().all(|source| has_whole_vectors(&source.operand)))
        .define("ROWS", shape.padded_rows())
        .define("DEPTH", shape.depth)
        .define("NORMALIZES", normalization.is_some())
        .define("CENTERS", normalization.is_some_and(|it| it.center))
        .define("SHIFT_STRIDE", normalization.map_or(0, |it| it.shifts.layout.strides[0]))
        .define("WEIGHTS", weights)
        .define("OUT", out.element.name())
        .define("RESIDUAL", residual.as_ref().unwrap_or(out).element.name())
        .define("ACTIVATE", epilogue.activating.expression(false))
        .define("SLOPES", epilogue.activating.slopes.is_some())
        .define("GAIN", epilogue.gain);
    let mut launch = Launch::new(kernel, params, [columns >> (2 + column_bits), 1, 1], [256, 1])?;
    launch.shared_bytes = shape.shared_bytes();
    Ok(launch.labelled(format!("product{} of few rows", conv.arithmetic())).joinable())
}

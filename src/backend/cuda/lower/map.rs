//! Launches of `map.cu` and `reduce.cu`.

use super::expression::{MapInput, binary, generate};
use crate::Result;
use crate::backend::cuda::driver::Card;
use crate::backend::cuda::element::Element;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Address, Launch, Params, Space, needs_wide_indices};
use crate::backend::cuda::operand::Operand;
use crate::graph::{BinaryOp, DType, Expr, Instr, Layout, ReduceOp, Reduction, coalesce};

/// Elements that a thread takes at once.
const VECTOR: usize = 4;
const LONG_VECTOR: usize = 8;
const THREADS: usize = 256;
/// Shorter nests are padded to these ranks: few kernels then serve all shapes.
const RANK: usize = 4;
const REDUCTION_RANK: usize = 3;
/// The blocks of a long reduction for each multiprocessor: fewer keep too few loads in flight to fill the memory bus.
const RESIDENT_BLOCKS: usize = 6;

/// The axes of `range` in every layout, or one axis of size 1 if there is none.
fn axes_of(layouts: &[Layout], range: std::ops::Range<usize>) -> Vec<Layout> {
    let order: Vec<usize> = range.collect();
    layouts.iter().map(|layout| if order.is_empty() { Layout::dense(&[1]) } else { layout.permuted(&order) }).collect()
}

/// The input that reads the most memory.
fn largest(inputs: &[Layout]) -> Option<usize> {
    (0..inputs.len()).rev().max_by_key(|&input| inputs[input].distinct_len())
}

fn contiguous_axis(layout: &Layout) -> Option<usize> {
    layout.axes().rposition(|(size, stride)| stride == 1 && size > 1)
}

/// One axis of a nest, cut into vectors.
struct VectorAxis {
    length: usize,
    steps: Vec<isize>,
}

impl VectorAxis {
    fn cut(layouts: &mut [Layout], axis: usize, vector: usize) -> Self {
        let length = layouts[0].shape[axis];
        let steps = layouts.iter().map(|layout| layout.strides[axis]).collect();
        for layout in layouts {
            layout.shape[axis] = length.div_ceil(vector);
            layout.strides[axis] *= vector as isize;
        }
        Self { length, steps }
    }

    fn write(&self, params: &mut Params) {
        params.indices([self.length]).indices(self.steps.iter().copied());
    }
}

fn layouts_of(sources: &[MapInput], last: Layout) -> Vec<Layout> {
    sources.iter().map(|source| source.operand.layout.clone()).chain([last]).collect()
}

/// Whether an operand that a nest meets in this layout is aligned long vectors along an axis.
fn has_long_vectors(operand: &Operand, layout: &Layout, axis: usize) -> bool {
    let size = operand.element.size();
    let word = (LONG_VECTOR * size).min(16);
    let keeps_alignment =
        |(other, stride): (usize, &isize)| other == axis || (stride.unsigned_abs() * size).is_multiple_of(word);
    let is_whole = layout.strides[axis] == 1 && layout.shape[axis].is_multiple_of(LONG_VECTOR);
    is_whole && operand.address().is_aligned(word) && layout.strides.iter().enumerate().all(keeps_alignment)
}

/// A launch of `map.cu` that may still get more parameters.
pub struct MapLaunch {
    pub kernel: Kernel,
    pub params: Params,
    threads: usize,
}

impl MapLaunch {
    pub fn new(expr: &Expr, sources: &[MapInput], dtype: DType, out: &Operand, may_be_long: bool) -> Self {
        let mut layouts = layouts_of(sources, out.layout.clone());
        let wide = needs_wide_indices(&layouts);
        let rank = coalesce(&mut layouts, out.layout.rank());
        let mut layouts = axes_of(&layouts, 0..rank);
        let last = layouts[0].rank() - 1;
        let lead = largest(&layouts[..sources.len()]).filter(|&input| layouts[input].strides[last].abs() > 1);
        let axis = lead.and_then(|input| contiguous_axis(&layouts[input])).unwrap_or(last);
        let suits = |(source, layout): (&MapInput, &Layout)| {
            layout.strides[axis] == 0 || has_long_vectors(&source.operand, layout, axis)
        };
        let is_long = may_be_long
            && has_long_vectors(out, &layouts[sources.len()], axis)
            && sources.iter().zip(&layouts).all(suits);
        let vectors = VectorAxis::cut(&mut layouts, axis, if is_long { LONG_VECTOR } else { VECTOR });
        let shape = &layouts[0].shape;
        let threads = layouts[0].len();
        let rank = rank.max(RANK);

        let mut params = Params::with_indices(wide);
        let code = generate(expr, sources, dtype.widened(), out.element.size() < dtype.size(), &mut params);
        vectors.write(params.pointer(out.address()).nest(&layouts, rank));
        params.extents([shape[axis + 1..].iter().product(), shape[axis]]).indices([threads, is_long.into()]);
        let kernel = Kernel::new("map").define("WIDE", wide).with_code(&code).define("OUT", out.element.name());
        let kernel = kernel.define("INPUTS", sources.len()).define("RANK", rank).define("MAY_BE_LONG", may_be_long);
        Self { kernel, params, threads }
    }

    pub fn finish(self) -> Result<Launch> {
        Launch::flat(self.kernel, self.params, self.threads)
    }
}

pub fn map(expr: &Expr, sources: &[MapInput], dtype: DType, out: &Operand) -> Result<Launch> {
    // Long vectors would spread the single loads of a gather over more cache lines.
    let gathers = (0..sources.len()).any(|input| expr.gathers(input));
    MapLaunch::new(expr, sources, dtype, out, !gathers).finish()
}

/// The expression that gives its one input.
pub fn identity(dtype: DType) -> Expr {
    Expr { code: vec![(Instr::Load(0), dtype)] }
}

pub fn copy(from: Operand, dtype: DType, to: &Operand) -> Result<Launch> {
    Ok(map(&identity(dtype), &[MapInput { operand: from, buffer_len: 0 }], dtype, to)?.labelled("copy"))
}

/// The copy of floats that transposes images. A network that was created for 1x1 results lacks it until it is reshaped.
pub fn float_copy() -> Result<Launch> {
    let any = Operand { base: Space::Arena.into(), element: Element::FLOAT, layout: Layout::dense(&[1]) };
    copy(any.clone(), DType::F32, &any)
}

/// The lowest and the highest value of a type that is reduced.
fn extremes(dtype: DType) -> [&'static str; 2] {
    match dtype {
        DType::I64 => ["-0x7fffffffffffffffll - 1", "0x7fffffffffffffffll"],
        _ => ["-INFINITE", "INFINITE"],
    }
}

/// `COMBINE` and `IDENTITY`.
fn combination(op: ReduceOp, dtype: DType) -> (String, &'static str) {
    let [lowest, highest] = extremes(dtype);
    let by = |op| binary(op, "a", "b");
    match op {
        ReduceOp::Max => (by(BinaryOp::Max), lowest),
        ReduceOp::Min => (by(BinaryOp::Min), highest),
        ReduceOp::Sum | ReduceOp::Mean => (by(BinaryOp::Add), "0"),
        ReduceOp::Product => (by(BinaryOp::Mul), "1"),
        ReduceOp::ArgMax => ("a > b".to_owned(), lowest),
        ReduceOp::ArgMin => ("a < b".to_owned(), highest),
    }
}

/// How many threads of a block, and how many blocks, share each result: enough to fill the card.
fn sharing(card: &Card, results: usize, terms: usize, across: bool) -> (usize, usize) {
    let wanted = (card.multiprocessors * 2 * THREADS).div_ceil(results).next_power_of_two();
    // Neighbouring threads should read whole sectors, whichever side they are on.
    let lanes = if across { wanted.min(THREADS / results.next_power_of_two().min(8)) } else { wanted.max(32) };
    let lanes = lanes.min(THREADS).min(terms.next_power_of_two());
    let blocks = results.div_ceil(THREADS / lanes);
    let splits =
        if terms / lanes > 16 { (RESIDENT_BLOCKS * card.multiprocessors / blocks).min(terms / lanes / 4) } else { 1 };
    (lanes, splits.max(1))
}

pub fn reduce(
    card: &Card,
    expr: &Expr,
    reduction: &Reduction,
    sources: &[MapInput],
    dtype: DType,
    out: &Operand,
) -> Result<Launch> {
    let positions = Layout::dense(&reduction.shape);
    let shape = [&out.layout.shape[..], &positions.shape].concat();
    let strides = [&out.layout.strides[..], &positions.strides].concat();
    let mut layouts = layouts_of(sources, Layout { shape: shape.into(), strides: strides.into(), offset: 0 });
    let wide = needs_wide_indices(&layouts);
    let boundary = coalesce(&mut layouts, out.layout.rank());
    let rank = layouts[0].rank();
    let lead_axis = largest(&layouts[..sources.len()]).and_then(|input| contiguous_axis(&layouts[input]));
    let across = lead_axis.filter(|&axis| axis < boundary);
    let mut kept = axes_of(&layouts, 0..boundary);
    let mut reduced = axes_of(&layouts, boundary..rank);
    if let Some(axis) = across {
        let order: Vec<usize> = (0..boundary).filter(|&other| other != axis).chain([axis]).collect();
        kept = kept.iter().map(|layout| layout.permuted(&order)).collect();
    }
    let side = if across.is_some() { &mut kept } else { &mut reduced };
    let last = side[0].rank() - 1;
    let vectors = VectorAxis::cut(side, last, VECTOR);
    let results = kept[0].len();
    let terms = reduced[0].len();
    let (lanes, splits) = sharing(card, results, terms, across.is_some());
    let blocks = results.div_ceil(THREADS / lanes);
    let ranks = [&kept, &reduced].map(|l| l[0].rank().max(REDUCTION_RANK));

    let finds_position = matches!(reduction.op, ReduceOp::ArgMax | ReduceOp::ArgMin);
    let value = if finds_position { expr.dtype() } else { dtype.widened() };
    let mut params = Params::with_indices(wide);
    let code = generate(expr, sources, value, false, &mut params);
    params.pointer(out.address()).pointer(Address::from(Space::Scratch)).pointer(Address::from(Space::Counters));
    vectors.write(params.nest(&kept, ranks[0]).nest(&reduced, ranks[1]));
    params.indices([results, terms, positions.len()]).ints([lanes, usize::from(across.is_some())]);
    let (combine, identity) = combination(reduction.op, value);
    let kernel = Kernel::new("reduce")
        .define("WIDE", wide)
        .with_code(&code)
        .define("OUT", out.element.name())
        .define("INPUTS", sources.len())
        .define("RANK", ranks[0])
        .define("REDUCED_RANK", ranks[1])
        .define("COMBINE", combine)
        .define("IDENTITY", identity)
        .define("MEAN", reduction.op == ReduceOp::Mean)
        .define("POSITION", finds_position);
    // A share is a value and perhaps a position.
    let scratch = if splits > 1 { blocks * (THREADS / lanes) * splits * VECTOR * 16 } else { 0 };
    Ok(Launch::new(kernel, params, [blocks, splits, 1], [THREADS, 1])?.with_scratch(scratch))
}

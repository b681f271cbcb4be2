//! `softmax(queries x keys) x values`, with any scaling and masking of the scores in between.

use super::terms::{self, Operation, Patterns, Term};
use super::{add_node, usable};
use crate::Result;
use crate::graph::eval::Evaluator;
use crate::graph::{BinaryOp, DType, Expr, Graph, Instr, Layout, Map, NodeId, Op, Scalar, View};
use crate::optimize::tidy;

/// Operations that a rule looks through on one path.
const MOST_STEPS: usize = 8;
/// Adding a number this low does what putting it in a score's place does: it swallows the score.
const MASKING: f64 = -1e9;

/// One step from the product to the softmax.
enum Step {
    Scale(f64),
    Add(Term),
    /// The score stays where the condition is `keeps`, and is `fill` elsewhere.
    Mask {
        condition: Term,
        keeps: bool,
        fill: f64,
    },
}

pub struct Found {
    /// Queries `[batch.., t, d]`, keys `[batch.., s, d]` and values `[batch.., s, e]`.
    operands: [View; 3],
    /// The factor that queries and keys came with.
    scale: f64,
    steps: Vec<Step>,
    /// Whether a query whose keys are all masked gives zeros, and not NaN.
    zeroes_empty_rows: bool,
}

pub fn find(patterns: &Patterns<'_>, id: NodeId) -> Option<Found> {
    let (Op::MatMul, [weights, values]) = (&patterns.graph[id].op, &patterns.graph[id].inputs[..]) else { return None };
    let (scores, cleared) = softmax_input(patterns, Term::View(weights.clone()))?;
    let (product, mut steps) = trace_scores(patterns, &scores, MOST_STEPS)?;
    let zeroes_empty_rows = match cleared {
        Cleared::Nothing => false,
        Cleared::NotANumber => true,
        Cleared::Masked(cleared, kept) => {
            // Clearing weights that are masked anyway only changes the rows that have no others.
            let Some(Step::Mask { condition, keeps, fill }) = steps.last_mut() else { return None };
            (*condition == cleared && *keeps == kept).then(|| *fill = f64::NEG_INFINITY)?;
            true
        }
    };
    let (queries, keys) = factors(patterns, &product)?;
    let ((queries, query_scale), (keys, key_scale)) = (unscaled(patterns, queries), unscaled(patterns, keys));
    let (values, _) =
        Some(unscaled(patterns, values.clone())).filter(|&(_, scale)| scale == 1.0).unwrap_or((values.clone(), 1.0));
    let found = Found { operands: [queries, keys, values], scale: query_scale * key_scale, steps, zeroes_empty_rows };
    (found.total_scale().is_normal() && found.total_scale() > 0.0).then_some(found)
}

/// Which weights are set to zero after the softmax.
enum Cleared {
    Nothing,
    NotANumber,
    /// Those where the condition differs from the flag.
    Masked(Term, bool),
}

/// What the softmax behind these weights reads, if it runs along their last axis and nothing else needs it.
fn softmax_input(patterns: &Patterns<'_>, mut weights: Term) -> Option<(Term, Cleared)> {
    let (mut cleared, mut readers) = (Cleared::Nothing, 1);
    for _ in 0..MOST_STEPS {
        if patterns.reader_count(&weights) != std::mem::replace(&mut readers, 1) {
            return None;
        }
        let View { node, layout } = weights.view()?;
        if let (Op::Softmax { log: false }, [rows]) = (&patterns.graph[*node].op, &patterns.graph[*node].inputs[..]) {
            in_blocks(layout, &rows.shape()[1..])?;
            return Some((terms::through(layout, rows), cleared));
        }
        weights = match (patterns.open(&weights)?, &cleared) {
            (Operation::Copy(x) | Operation::RoundToF16(x), _) => x,
            (Operation::Select(condition, Term::Number(0.0), x), Cleared::Nothing)
                if is_nan_test(patterns, &condition, &x) =>
            {
                (cleared, readers) = (Cleared::NotANumber, 2);
                x
            }
            (Operation::Select(condition, a, b), Cleared::Nothing) => {
                let (x, keeps, 0.0) = kept_and_fill(a, b)? else { return None };
                cleared = Cleared::Masked(condition, keeps);
                x
            }
            _ => return None,
        };
    }
    None
}

fn is_nan_test(patterns: &Patterns<'_>, condition: &Term, x: &Term) -> bool {
    matches!(patterns.open(condition), Some(Operation::Binary(BinaryOp::NotEqual, a, b)) if a == *x && b == *x)
}

/// Of a choice between a term and a number: the term, the condition's value that picks it, and the number.
fn kept_and_fill(if_true: Term, if_false: Term) -> Option<(Term, bool, f64)> {
    match (if_true, if_false) {
        (x, Term::Number(fill)) => Some((x, true, fill)),
        (Term::Number(fill), x) => Some((x, false, fill)),
        _ => None,
    }
}

/// The product that the scores come from, and the steps since.
fn trace_scores(patterns: &Patterns<'_>, scores: &Term, steps_left: usize) -> Option<(View, Vec<Step>)> {
    let view = scores.view().filter(|_| patterns.reader_count(scores) == 1)?;
    if matches!(patterns.graph[view.node].op, Op::MatMul) {
        return Some((view.clone(), Vec::new()));
    }
    let (operation, steps_left) = (patterns.open(scores)?, steps_left.checked_sub(1)?);
    let before = |earlier: &Term, step: Step| {
        let (product, mut steps) = trace_scores(patterns, earlier, steps_left)?;
        steps.push(step);
        Some((product, steps))
    };
    if let Some((x, factor)) = operation.scaling() {
        return before(x, Step::Scale(factor));
    }
    match operation {
        Operation::Binary(BinaryOp::Add, a, b) => before(&a, Step::Add(b.clone())).or_else(|| before(&b, Step::Add(a))),
        Operation::Select(condition, a, b) => {
            let (x, keeps, fill) = kept_and_fill(a, b).filter(|&(.., fill)| fill <= MASKING)?;
            before(&x, Step::Mask { condition, keeps, fill })
        }
        _ => None,
    }
}

/// If the layout's last axes are whole blocks of this shape of its buffer: its other axes, counted in such blocks.
fn in_blocks(layout: &Layout, block: &[usize]) -> Option<Layout> {
    let (outer, len) = (layout.rank().checked_sub(block.len())?, block.iter().product::<usize>() as isize);
    let inner = Layout { shape: layout.shape[outer..].to_vec(), strides: layout.strides[outer..].to_vec(), offset: 0 };
    let Layout { mut shape, mut strides, offset } = terms::without_idle_strides(layout.clone());
    shape.truncate(outer);
    strides.truncate(outer);
    let aligned =
        inner.shape == block && inner.is_dense() && strides.iter().chain([&offset]).all(|step| step % len == 0);
    aligned.then(|| Layout {
        shape,
        strides: strides.iter().map(|stride| stride / len).collect(),
        offset: offset / len,
    })
}

/// The queries and keys of a product, over the batch axes of the view of it.
fn factors(patterns: &Patterns<'_>, product: &View) -> Option<(View, View)> {
    let node = &patterns.graph[product.node];
    let batch = in_blocks(&product.layout, &node.shape[node.shape.len() - 2..])?;
    let factor = |input: &View| {
        let matrix = Layout::dense(&input.shape()[input.shape().len() - 2..]);
        let len = matrix.len() as isize;
        let strides = batch.strides.iter().map(|stride| stride * len).chain(matrix.strides).collect();
        let loops = Layout { shape: [&batch.shape[..], &matrix.shape].concat(), strides, offset: batch.offset * len };
        terms::through(&loops, input).view().cloned()
    };
    let (queries, mut keys) = (factor(&node.inputs[0])?, factor(&node.inputs[1])?);
    keys.layout.shape.swap(batch.rank(), batch.rank() + 1);
    keys.layout.strides.swap(batch.rank(), batch.rank() + 1);
    Some((queries, keys))
}

fn has_dense_rows(layout: &Layout) -> bool {
    layout.axes().next_back().is_some_and(|(size, stride)| size == 1 || stride == 1)
        && layout.strides.iter().all(|&s| s >= 0)
}

/// The operand before the copies and constant factors that it went through, and the product of those factors.
fn unscaled(patterns: &Patterns<'_>, view: View) -> (View, f64) {
    let earlier = |(view, scale): &(View, f64)| {
        let operation = patterns.open(&Term::View(view.clone()))?;
        let (x, factor) = operation.scaling()?;
        Some((x.view()?.clone(), scale * factor))
    };
    let stages = std::iter::successors(Some((view.clone(), 1.0)), earlier).take(MOST_STEPS);
    stages.filter(|(view, _)| has_dense_rows(&view.layout)).last().unwrap_or((view, 1.0))
}

impl Found {
    fn total_scale(&self) -> f32 {
        let factor = |step: &Step| if let Step::Scale(factor) = step { *factor } else { 1.0 };
        (self.scale * self.steps.iter().map(factor).product::<f64>()) as f32
    }

    pub fn replace(self, graph: &mut Graph, id: NodeId, evaluate: Evaluator) -> Result<()> {
        let mask = self.mask(graph, id, evaluate)?;
        let guarded = self.zeroes_empty_rows && mask.as_ref().is_some_and(|mask| may_hide_whole_rows(graph, mask));
        let op = Op::Attention { scale: self.total_scale() };
        let [batch, heads] = batch_and_heads(&self.operands[0].layout);
        let mut inputs = Vec::new();
        for (index, view) in self.operands.into_iter().chain(mask).enumerate() {
            let shape = [&[batch, heads], &view.shape()[view.shape().len() - 2..]].concat();
            let fits = view.layout.reshaped(&shape).is_some_and(|layout| index == 3 || has_dense_rows(&layout));
            let View { node, layout } = usable(graph, id, view, fits);
            let mut layout = layout.reshaped(&shape).ok_or_else(|| error!(Internal, "a copy is not contiguous"))?;
            if shape[3] == 1 {
                layout.strides[3] = 1;
            }
            graph.fold(node, evaluate)?;
            inputs.push(View { node, layout });
        }
        let stored = [batch, inputs[0].shape()[2], heads, inputs[2].shape()[3]];
        let View { node, layout } = add_node(graph, id, op, inputs, &stored);
        let layout = layout.permuted(&[0, 2, 1, 3]);
        let mut expr = Expr::default();
        let result = expr.push(Instr::Load(0), DType::F32);
        if guarded {
            let is_nan = expr.push(Instr::Binary(BinaryOp::NotEqual, result, result), DType::Bool);
            let zero = expr.push(Instr::Const(Scalar::Float(0.0)), DType::F32);
            expr.push(Instr::Select(is_nan, zero, result), DType::F32);
        }
        let root = &mut graph[id];
        (root.op, root.shape) = (Op::Map(Map { expr, reduction: None }), layout.shape.clone());
        root.inputs = vec![View { node, layout }];
        Ok(())
    }

    /// What the steps make of scores that are all zero: the one mask that stands for them all.
    fn mask(&self, graph: &mut Graph, id: NodeId, evaluate: Evaluator) -> Result<Option<View>> {
        let Some(first) = self.steps.iter().position(|step| !matches!(step, Step::Scale(_))) else { return Ok(None) };
        let (mut expr, mut inputs) = (Expr::default(), Vec::new());
        let mut push_term = |expr: &mut Expr, term: &Term, dtype: DType| {
            let view = match term.clone() {
                Term::Number(number) => return Ok(expr.push(Instr::Const(Scalar::Float(number).cast(dtype)), dtype)),
                Term::View(view) => view,
                Term::Nested { outer, inner } => {
                    let node = usable(graph, id, inner, false).node;
                    (graph[node].op, graph[node].dtype) = (Op::Map(load(dtype)), dtype);
                    graph.fold(node, evaluate)?;
                    View { node, layout: outer }
                }
            };
            inputs.push(view);
            Ok::<_, crate::Error>(expr.push(Instr::Load(inputs.len() - 1), dtype))
        };
        let mut mask = push_term(&mut expr, &Term::Number(0.0), DType::F32)?;
        for step in &self.steps[first..] {
            let mut number = |number: f64| push_term(&mut expr, &Term::Number(number), DType::F32);
            let instr = match *step {
                Step::Scale(factor) => Instr::Binary(BinaryOp::Mul, mask, number(factor)?),
                Step::Add(ref term) => Instr::Binary(BinaryOp::Add, mask, push_term(&mut expr, term, DType::F32)?),
                Step::Mask { ref condition, keeps, fill } => {
                    let (fill, condition) = (number(fill)?, push_term(&mut expr, condition, DType::Bool)?);
                    if keeps { Instr::Select(condition, mask, fill) } else { Instr::Select(condition, fill, mask) }
                }
            };
            mask = expr.push(instr, DType::F32);
        }
        // Along an axis where nothing varies, one element serves.
        let full = graph[id].inputs[0].shape().to_vec();
        let varies = |axis: usize| inputs.iter().any(|view| view.layout.strides[axis] != 0);
        let shape: Vec<usize> = (0..full.len()).map(|axis| if varies(axis) { full[axis] } else { 1 }).collect();
        inputs.iter_mut().for_each(|view| view.layout.shape.clone_from(&shape));
        let whole = add_node(graph, id, Op::Map(Map { expr, reduction: None }), inputs, &shape);
        tidy::drop_unused(&mut graph[whole.node]);
        let mut mask = graph[whole.node].copied_view().cloned().unwrap_or(whole);
        graph.fold(mask.node, evaluate)?;
        mask.layout.shape = full;
        Ok(Some(mask))
    }
}

fn load(dtype: DType) -> Map {
    Map { expr: Expr { code: vec![(Instr::Load(0), dtype)] }, reduction: None }
}

/// The primitive stores heads within positions, which undoes a split into heads for free. So the last batch axis
/// counts as the heads, unless it is the only one and the queries do not interleave it.
fn batch_and_heads(queries: &Layout) -> [usize; 2] {
    match (&queries.shape[..], &queries.strides[..]) {
        (&[batch, _, _], &[outer, inner, _]) if outer > inner => [batch, 1],
        (&[ref batch @ .., heads, _, _], _) => [batch.iter().product(), heads],
        _ => [1, 1],
    }
}

/// Whether some row of the mask might be minus infinity throughout.
fn may_hide_whole_rows(graph: &Graph, mask: &View) -> bool {
    let is_open = |value: Scalar| value.as_f64() > f64::NEG_INFINITY;
    match &graph[mask.node].op {
        Op::Constant(tensor) => {
            let mut distinct = mask.layout.clone();
            distinct.shape = mask.layout.axes().map(|(size, stride)| if stride == 0 { 1 } else { size }).collect();
            let (row_len, mut positions) = (distinct.shape[distinct.rank() - 1], distinct.positions());
            (0..distinct.len() / row_len)
                .any(|_| positions.by_ref().take(row_len).filter(|&at| is_open(tensor.get(at))).count() == 0)
        }
        Op::Map(Map { expr, reduction: None }) => {
            let is_open = |register: usize| matches!(expr.code[register].0, Instr::Const(value) if is_open(value));
            !matches!(expr.code[expr.code.len() - 1].0, Instr::Select(_, a, b) if is_open(a) && is_open(b))
        }
        _ => true,
    }
}

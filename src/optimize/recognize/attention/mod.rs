//! `softmax(queries x keys) x values`, with any scaling and masking of the scores in between.

mod padding;
mod rewrite;

use super::terms::{self, Operation, Patterns, Term};
use crate::graph::{BinaryOp, DType, Layout, NodeId, Op, View};

/// Operations that a rule looks through on one path.
const MOST_STEPS: usize = 8;
/// A number this low in a score's place gives it no weight, as adding it does.
const MASKING: f64 = -1e9;
/// A number this low stays as it is when any likely score is added to it in float32.
const ABSORBING: f64 = -1e15;

/// One step from the product to the softmax.
enum ScoreOp {
    Scale(f64),
    Add(Term),
    /// The score stays where the condition is `keeps`, and is `fill` elsewhere.
    Mask {
        condition: Term,
        keeps: bool,
        fill: f64,
    },
}

pub struct AttentionMatch {
    /// Queries `[batch.., t, d]`, keys `[batch.., s, d]` and values `[batch.., s, e]`.
    operands: [View; 3],
    /// The factor that queries and keys came with.
    scale: f64,
    /// What multiplies the products of each query, as a learnt temperature of each head does.
    query_factors: Option<View>,
    steps: Vec<ScoreOp>,
    /// Whether a query whose keys are all masked gives zeros, and not NaN.
    zeroes_empty_rows: bool,
    /// Whether the result is `[batch.., e, t]`.
    is_transposed: bool,
    /// How many of the last keys are padding, if they are a cache.
    slack: Option<View>,
}

pub fn find(patterns: &Patterns<'_>, id: NodeId, has_caches: bool) -> Option<AttentionMatch> {
    let (Op::MatMul, [left, right]) = (&patterns.graph[id].op, &patterns.graph[id].inputs[..]) else { return None };
    if has_caches
        && let Some((weights, slack)) = padding::uncleared(patterns, left, 0)
        && let Some((values, _)) = padding::uncleared(patterns, right, 1).filter(|(_, own)| *own == slack)
    {
        return find_product(patterns, weights, values, Some(slack));
    }
    // Networks that keep their channels first multiply the values by the weights, both transposed.
    find_product(patterns, left.clone(), right.clone(), None).or_else(|| {
        let found = find_product(patterns, transposed(right.clone()), transposed(left.clone()), None)?;
        Some(AttentionMatch { is_transposed: true, ..found })
    })
}

fn transposed(mut view: View) -> View {
    let last = view.layout.rank() - 1;
    view.layout.shape.swap(last - 1, last);
    view.layout.strides.swap(last - 1, last);
    view
}

fn find_product(patterns: &Patterns<'_>, weights: View, values: View, slack: Option<View>) -> Option<AttentionMatch> {
    let (scores, cleared) = softmax_input(patterns, Term::View(weights))?;
    let Scores { product, query_factors, mut steps } = trace_scores(patterns, &scores, MOST_STEPS)?;
    if slack.is_some() {
        let ScoreOp::Mask { condition, keeps: true, fill: f64::NEG_INFINITY } = steps.pop()? else { return None };
        padding::slack_of(patterns.graph, &condition, 0).filter(|own| Some(own) == slack.as_ref())?;
    }
    make_fills_absorbing(&mut steps)?;
    let zeroes_empty_rows = match (cleared, steps.split_last_mut()) {
        (Cleared::Nothing, _) => false,
        (Cleared::NotANumber, _) => true,
        // Clearing weights that are masked anyway only changes the rows that have no others, unless an earlier mask
        // can hide those others as deeply: the cleared weights then still take their share of the row.
        (cleared, Some((ScoreOp::Mask { condition, keeps, fill }, earlier)))
            if cleared.is_by(patterns, condition, *keeps) && earlier.iter().all(|step| step.stays_above(*fill)) =>
        {
            *fill = f64::NEG_INFINITY;
            true
        }
        _ => return None,
    };
    let (queries, keys) = factors(patterns, &product)?;
    let (queries, query_scale) = unscaled(patterns, queries);
    let (keys, key_scale) = unscaled(patterns, keys);
    let (earlier_values, value_scale) = unscaled(patterns, values.clone());
    let operands = [queries, keys, if value_scale == 1.0 { earlier_values } else { values }];
    let found = AttentionMatch {
        operands,
        scale: query_scale * key_scale,
        query_factors,
        steps,
        zeroes_empty_rows,
        is_transposed: false,
        slack,
    };
    (found.total_scale().is_normal() && found.total_scale() > 0.0).then_some(found)
}

/// The primitive adds its mask to a score, where a [`ScoreOp::Mask`] replaces the score. In a row that is hidden entirely
/// the two agree only if the fill absorbs the score. Lowering all fills by one factor achieves that, and keeps their
/// order. It would not keep their order with what a [`ScoreOp::Add`] hides, so then there is no result.
fn make_fills_absorbing(steps: &mut [ScoreOp]) -> Option<()> {
    const FACTOR: f64 = (1 << 24) as f64;
    if !steps.iter().any(|step| matches!(step, ScoreOp::Mask { fill, .. } if *fill > ABSORBING)) {
        return Some(());
    }
    for step in steps {
        match step {
            ScoreOp::Add(_) => return None,
            ScoreOp::Mask { fill, .. } if fill.is_finite() => *fill = (*fill * FACTOR).max(f32::MIN.into()),
            ScoreOp::Mask { .. } | ScoreOp::Scale(_) => {}
        }
    }
    Some(())
}

impl ScoreOp {
    /// Whether the fill that it puts in a score's place, if any, outweighs `later_fill` entirely.
    fn stays_above(&self, later_fill: f64) -> bool {
        !matches!(self, Self::Mask { fill, .. } if *fill <= later_fill && later_fill.is_finite())
    }
}

/// Which weights are set to zero after the softmax.
enum Cleared {
    Nothing,
    NotANumber,
    /// Those where the condition differs from the flag.
    Selected(Term, bool),
    /// Those where this factor, which is 0 or 1, is 0.
    Multiplied(Term),
}

impl Cleared {
    /// Whether they are exactly those where the condition is not `keeps`.
    fn is_by(&self, patterns: &Patterns<'_>, condition: &Term, keeps: bool) -> bool {
        let as_float = || if let Operation::Cast(x) = patterns.open(condition)? { Some(x) } else { None };
        match self {
            Self::Selected(own, own_keeps) => own == condition && *own_keeps == keeps,
            Self::Multiplied(factor) => keeps && as_float().as_ref() == Some(factor),
            Self::Nothing | Self::NotANumber => false,
        }
    }
}

/// Whether the term is made of booleans by casts, copies and products.
fn is_zero_or_one(patterns: &Patterns<'_>, term: &Term, steps_left: usize) -> bool {
    let node = match term {
        Term::Number(number) => return [0.0, 1.0].contains(number),
        Term::View(view) | Term::Nested { inner: view, .. } => view.node,
    };
    let holds = |term: &Term| steps_left > 0 && is_zero_or_one(patterns, term, steps_left - 1);
    match patterns.open(&patterns.root(node)) {
        _ if patterns.graph[node].dtype == DType::Bool => true,
        Some(Operation::Copy(x) | Operation::Cast(x)) => holds(&x),
        Some(Operation::Binary(BinaryOp::Mul, a, b)) => holds(&a) && holds(&b),
        _ => false,
    }
}

/// What the softmax behind these weights reads, if it runs along their last axis and nothing else needs it.
fn softmax_input(patterns: &Patterns<'_>, mut weights: Term) -> Option<(Term, Cleared)> {
    let mut cleared = Cleared::Nothing;
    let mut readers = 1;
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
                cleared = Cleared::NotANumber;
                readers = 2;
                x
            }
            (Operation::Select(condition, a, b), Cleared::Nothing) => {
                let (x, keeps, 0.0) = kept_and_fill(a, b)? else { return None };
                cleared = Cleared::Selected(condition, keeps);
                x
            }
            (Operation::Binary(BinaryOp::Mul, a, b), Cleared::Nothing) => {
                let (factor, x) = if is_zero_or_one(patterns, &a, MOST_STEPS) { (a, b) } else { (b, a) };
                cleared = is_zero_or_one(patterns, &factor, MOST_STEPS).then_some(Cleared::Multiplied(factor))?;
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

/// The product that scores come from, and what has happened to them since.
struct Scores {
    product: View,
    query_factors: Option<View>,
    steps: Vec<ScoreOp>,
}

fn trace_scores(patterns: &Patterns<'_>, scores: &Term, steps_left: usize) -> Option<Scores> {
    let view = scores.view().filter(|_| patterns.reader_count(scores) == 1)?;
    if matches!(patterns.graph[view.node].op, Op::MatMul) {
        return Some(Scores { product: view.clone(), query_factors: None, steps: Vec::new() });
    }
    let operation = patterns.open(scores)?;
    let steps_left = steps_left.checked_sub(1)?;
    let before = |earlier: &Term, step: ScoreOp| {
        let mut scores = trace_scores(patterns, earlier, steps_left)?;
        scores.steps.push(step);
        Some(scores)
    };
    if let Some((x, factor)) = operation.scaling() {
        return before(x, ScoreOp::Scale(factor));
    }
    match operation {
        Operation::Binary(BinaryOp::Add, a, b) => {
            before(&a, ScoreOp::Add(b.clone())).or_else(|| before(&b, ScoreOp::Add(a)))
        }
        Operation::Binary(BinaryOp::Mul, Term::View(a), Term::View(b)) => {
            let (earlier, factors) = if a.layout.strides.last() == Some(&0) { (b, a) } else { (a, b) };
            let scores = trace_scores(patterns, &Term::View(earlier), steps_left)?;
            let is_plain =
                scores.query_factors.is_none() && scores.steps.iter().all(|step| matches!(step, ScoreOp::Scale(_)));
            let is_alike_for_all_keys = factors.layout.strides.last() == Some(&0);
            (is_plain && is_alike_for_all_keys).then_some(Scores { query_factors: Some(factors), ..scores })
        }
        Operation::Select(condition, a, b) => {
            let (x, keeps, fill) = kept_and_fill(a, b).filter(|&(.., fill)| fill <= MASKING)?;
            before(&x, ScoreOp::Mask { condition, keeps, fill })
        }
        _ => None,
    }
}

/// If the layout's last axes are whole blocks of this shape of its buffer: its other axes, counted in such blocks.
fn in_blocks(layout: &Layout, block: &[usize]) -> Option<Layout> {
    let outer = layout.rank().checked_sub(block.len())?;
    let len = block.iter().product::<usize>() as isize;
    let inner = Layout { shape: layout.shape[outer..].into(), strides: layout.strides[outer..].into(), offset: 0 };
    let Layout { mut shape, mut strides, offset } = terms::without_idle_strides(layout.clone());
    shape.truncate(outer);
    strides.truncate(outer);
    let aligned =
        *inner.shape == *block && inner.is_dense() && strides.iter().chain([&offset]).all(|step| step % len == 0);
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
        let loops =
            Layout { shape: [&batch.shape[..], &matrix.shape].concat().into(), strides, offset: batch.offset * len };
        terms::through(&loops, input).view().cloned()
    };
    Some((factor(&node.inputs[0])?, transposed(factor(&node.inputs[1])?)))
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
    let forms = std::iter::successors(Some((view.clone(), 1.0)), earlier).take(MOST_STEPS);
    forms.filter(|(view, _)| has_dense_rows(&view.layout)).last().unwrap_or((view, 1.0))
}

impl AttentionMatch {
    fn total_scale(&self) -> f32 {
        let factor = |step: &ScoreOp| if let ScoreOp::Scale(factor) = step { *factor } else { 1.0 };
        (self.scale * self.steps.iter().map(factor).product::<f64>()) as f32
    }
}

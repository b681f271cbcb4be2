//! Decision trees as tables, which all samples walk in all trees at once, a level at a time.

use std::collections::VecDeque;

use crate::Result;
use crate::graph::{DType, ReduceOp, Scalar, ScatterOp, Tensor, Value};

/// Where a branch leads.
#[derive(Clone, Copy)]
pub enum Target {
    Leaf(usize),
    Split(usize),
}

/// Every kind of test is a comparison with four outcomes.
#[derive(Clone, Copy)]
pub struct Split {
    pub feature: usize,
    pub threshold: f64,
    /// For a feature that is below the threshold, equal to it, above it, and NaN.
    pub next: [Target; 4],
}

/// What a leaf gives to one of the model's scores.
pub struct Vote {
    pub leaf: usize,
    pub score: usize,
    pub weight: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Aggregate {
    Sum,
    Average,
    Min,
    Max,
}

impl Aggregate {
    fn neutral(self) -> f64 {
        match self {
            Self::Sum | Self::Average => 0.0,
            Self::Min => f64::INFINITY,
            Self::Max => f64::NEG_INFINITY,
        }
    }

    fn combine(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Sum | Self::Average => a + b,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
        }
    }
}

/// Trees as a file describes them. Every index in them is in range.
pub struct Trees {
    pub roots: Vec<Target>,
    pub splits: Vec<Split>,
    pub leaf_count: usize,
    pub votes: Vec<Vote>,
    /// The types that thresholds and weights came in.
    pub threshold_dtype: DType,
    pub weight_dtype: DType,
}

impl Trees {
    /// The most splits on a path, by Kahn's topological order.
    fn depth(&self) -> Result<usize> {
        let followers = |split: usize| {
            self.splits[split]
                .next
                .into_iter()
                .filter_map(|next| if let Target::Split(next) = next { Some(next) } else { None })
        };
        let mut waiting = vec![0_usize; self.splits.len()];
        for next in (0..self.splits.len()).flat_map(followers) {
            waiting[next] += 1;
        }
        // In a queue, the last branch to arrive at a split is the deepest.
        let mut ready: VecDeque<_> =
            (0..waiting.len()).filter(|&split| waiting[split] == 0).map(|split| (split, 1)).collect();
        let mut deepest = 0;
        while let Some((split, depth)) = ready.pop_front() {
            deepest = depth;
            for next in followers(split) {
                waiting[next] -= 1;
                if waiting[next] == 0 {
                    ready.push_back((next, depth + 1));
                }
            }
        }
        ensure!(waiting.iter().all(|&count| count == 0), InvalidModel, "the branches of a tree form a cycle");
        Ok(deepest)
    }
}

/// The nodes are numbered leaves first. A leaf leads to itself, so every walk can take as many steps as the longest.
pub struct Forest {
    roots: Tensor,
    features: Tensor,
    thresholds: Tensor,
    /// `[nodes, 4]`, as [`Split::next`].
    next: Tensor,
    depth: usize,
    features_read: usize,
    /// `[leaves, scores]`; or `[leaves, votes]`, if `voted_scores` tells whose they are.
    weights: Tensor,
    voted_scores: Option<Tensor>,
    score_count: usize,
    aggregate: Aggregate,
}

impl Forest {
    pub fn new(trees: &Trees, score_count: usize, aggregate: Aggregate) -> Result<Self> {
        let leaves = trees.leaf_count;
        let nodes = leaves + trees.splits.len();
        let number = |target| match target {
            Target::Leaf(leaf) => leaf as i64,
            Target::Split(split) => (leaves + split) as i64,
        };
        let split = |node: usize| match node.checked_sub(leaves) {
            Some(split) => trees.splits[split],
            None => Split { feature: 0, threshold: 0.0, next: [Target::Leaf(node); 4] },
        };
        let (weights, voted_scores) = leaf_tables(trees, score_count, aggregate)?;
        Ok(Self {
            roots: Tensor::from_fn(DType::I64, &[1, trees.roots.len()], |tree| number(trees.roots[tree]))?,
            features: Tensor::from_fn(DType::I64, &[nodes], |node| split(node).feature as i64)?,
            thresholds: Tensor::from_fn(trees.threshold_dtype, &[nodes], |node| split(node).threshold)?,
            next: Tensor::from_fn(DType::I64, &[nodes, 4], |index| number(split(index / 4).next[index % 4]))?,
            depth: trees.depth()?,
            features_read: trees.splits.iter().map(|split| split.feature + 1).max().unwrap_or(0),
            weights,
            voted_scores,
            score_count,
            aggregate,
        })
    }

    /// The leaf `[samples, trees]` at which each walk ends.
    fn leaves(&self, x: &Value) -> Result<Value> {
        let [samples, features] = x.dims()?;
        let read = self.features_read;
        ensure!(read <= features, InvalidModel, "its trees read {read} features, and its input has {features}");
        let table = |tensor: &Tensor| x.builder().constant(tensor.clone());
        let is_double = [x.dtype(), self.thresholds.dtype()].contains(&DType::F64);
        let x = x.convert(if is_double { DType::F64 } else { DType::F32 })?;
        let mut nodes = table(&self.roots)?.broadcast_to(&[samples, self.roots.len()])?;
        for _ in 0..self.depth {
            let value = x.gather(&[(1, &table(&self.features)?.take(0, &nodes)?)])?;
            let threshold = table(&self.thresholds)?.take(0, &nodes)?.convert(x.dtype())?;
            let mut outcome = nodes.full_like(3)?;
            for (number, holds) in
                (0..).zip([value.less(&threshold)?, value.equal(&threshold)?, value.greater(&threshold)?])
            {
                outcome = outcome.replace_where(&holds, number)?;
            }
            nodes = table(&self.next)?.gather(&[(0, &nodes), (1, &outcome)])?;
        }
        Ok(nodes)
    }

    /// `[samples, scores]`, in float64 if the samples or the weights are. A score without a vote is 0.
    pub fn scores(&self, x: &Value) -> Result<Value> {
        let leaves = self.leaves(x)?;
        let at_leaves = |tensor: &Tensor| x.builder().constant(tensor.clone())?.take(0, &leaves);
        let is_double = [x.dtype(), self.weights.dtype()].contains(&DType::F64);
        let weights = at_leaves(&self.weights)?.convert(if is_double { DType::F64 } else { DType::F32 })?;
        let neutral = self.aggregate.neutral();
        let (reduce, scatter) = match self.aggregate {
            Aggregate::Sum | Aggregate::Average => (ReduceOp::Sum, ScatterOp::Add),
            Aggregate::Min => (ReduceOp::Min, ScatterOp::Min),
            Aggregate::Max => (ReduceOp::Max, ScatterOp::Max),
        };
        let scores = match &self.voted_scores {
            None => weights.reduce(reduce, &[1], false)?,
            Some(voted) => {
                let start = x.builder().full(weights.dtype(), &[x.size(0)?, self.score_count], neutral)?;
                start.scatter(&[(1, &at_leaves(voted)?.merge_axes(1..3)?)], &weights.merge_axes(1..3)?, scatter)?
            }
        };
        match self.aggregate {
            Aggregate::Sum => Ok(scores),
            Aggregate::Average => scores.div(self.roots.len() as f64),
            Aggregate::Min | Aggregate::Max => scores.replace_where(&scores.equal(neutral)?, 0.0),
        }
    }
}

/// [`Forest::weights`] and [`Forest::voted_scores`].
fn leaf_tables(trees: &Trees, score_count: usize, aggregate: Aggregate) -> Result<(Tensor, Option<Tensor>)> {
    /// Rows of all scores are quicker to sum, but a boosted tree votes for only one of what may be thousands.
    const MOST_SCORES_PER_VOTE: usize = 16;
    let mut by_leaf: Vec<Vec<&Vote>> = vec![Vec::new(); trees.leaf_count];
    for vote in &trees.votes {
        by_leaf[vote.leaf].push(vote);
    }
    let most_votes = by_leaf.iter().map(Vec::len).max().unwrap_or(0);
    if score_count > most_votes * MOST_SCORES_PER_VOTE {
        let shape = [trees.leaf_count, most_votes];
        let vote = |index: usize| by_leaf[index / most_votes].get(index % most_votes);
        let weight = |index| vote(index).map_or(aggregate.neutral(), |vote| vote.weight);
        let score = |index| vote(index).map_or(0, |vote| vote.score as i64);
        return Ok((
            Tensor::from_fn(trees.weight_dtype, &shape, weight)?,
            Some(Tensor::from_fn(DType::I64, &shape, score)?),
        ));
    }
    let dtype = trees.weight_dtype;
    let weights = Tensor::build(dtype, &[trees.leaf_count, score_count], |bytes| {
        for index in 0..trees.leaf_count * score_count {
            Scalar::Float(aggregate.neutral()).write(dtype, bytes, index);
        }
        for vote in &trees.votes {
            let index = vote.leaf * score_count + vote.score;
            let so_far = Scalar::read(dtype, bytes, index).as_f64();
            Scalar::Float(aggregate.combine(so_far, vote.weight)).write(dtype, bytes, index);
        }
        Ok(())
    })?;
    Ok((weights, None))
}

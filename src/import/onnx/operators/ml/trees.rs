//! Tree ensembles: the regressor and the classifier, and `TreeEnsemble`, which replaced both in version 5.

use std::collections::{HashMap, HashSet};

use super::forest::{Aggregate, Forest, Split, Target, Trees, Vote};
use super::scores::{Labels, PostTransform};
use super::{floats, samples};
use crate::graph::{DType, Tensor, Value};
use crate::import::onnx::call::Call;
use crate::import::onnx::operators::Lowering::{Many, One};
use crate::import::onnx::operators::Table;
use crate::{Result, sorting};

pub const OPERATORS: Table = &[
    ("ai.onnx.ml.TreeEnsemble", One(ensemble)),
    ("ai.onnx.ml.TreeEnsembleClassifier", Many(classifier)),
    ("ai.onnx.ml.TreeEnsembleRegressor", One(regressor)),
];

/// Whether each test holds for a feature below, at and above its threshold. `TreeEnsemble` numbers them in this order.
const COMPARISONS: [(&str, [bool; 3]); 6] = [
    ("BRANCH_LEQ", [true, true, false]),
    ("BRANCH_LT", [true, false, false]),
    ("BRANCH_GTE", [false, true, true]),
    ("BRANCH_GT", [false, false, true]),
    ("BRANCH_EQ", [false, true, false]),
    ("BRANCH_NEQ", [true, false, true]),
];

/// One inner node of a tree, without its test.
#[derive(Clone, Copy)]
struct Branch {
    feature: usize,
    if_true: Target,
    if_false: Target,
    missing_is_true: bool,
}

impl Branch {
    fn comparing(self, threshold: f64, holds: [bool; 3]) -> Split {
        // Of all comparisons with NaN, only "not equal" holds.
        let holds_for_nan = holds[0] && holds[2];
        let [below, equal, above] = if threshold.is_nan() { [holds_for_nan; 3] } else { holds };
        let outcomes = [below, equal, above, holds_for_nan || self.missing_is_true];
        let next = outcomes.map(|holds| if holds { self.if_true } else { self.if_false });
        Split { feature: self.feature, threshold: if threshold.is_nan() { 0.0 } else { threshold }, next }
    }

    /// A binary search among ascending numbers, whose later splits it adds to `splits`.
    fn searching(self, members: &[f64], splits: &mut Vec<Split>) -> Split {
        if members.is_empty() {
            return self.comparing(0.0, [false; 3]);
        }
        let middle = members.len() / 2;
        let mut split = self.comparing(members[middle], [false, true, false]);
        for (outcome, rest) in [(0, &members[..middle]), (2, &members[middle + 1..])] {
            if !rest.is_empty() {
                let later = self.searching(rest, splits);
                split.next[outcome] = Target::Split(splits.len());
                splits.push(later);
            }
        }
        split
    }
}

/// A list of integers, which must have `len` of them.
fn list<'a>(call: &Call<'a>, name: &str, len: usize) -> Result<&'a [i64]> {
    let list: &[i64] = call.attribute_or(name, &[][..])?;
    expect_len(name, list.len(), len).map(|()| list)
}

fn expect_len(name: &str, actual: usize, expected: usize) -> Result<()> {
    ensure!(actual == expected, InvalidModel, "attribute '{name}' has {actual} entries, not {expected}");
    Ok(())
}

fn index(number: i64, count: usize, what: &str) -> Result<usize> {
    let index = usize::try_from(number).ok().filter(|&index| index < count);
    index.ok_or_else(|| error!(InvalidModel, "it has no {what} {number}"))
}

/// Floats from an attribute, or from its twin that may be of float64.
fn numbers(call: &Call, name: &str) -> Result<Tensor> {
    let list = floats(call, name)?;
    let Some(tensor) = call.attribute::<Result<Tensor>>(&format!("{name}_as_tensor"))?.transpose()? else {
        return Ok(list);
    };
    tensor.reshaped(&[tensor.len()])
}

/// The type in which a table holds these numbers exactly.
fn table_dtype(numbers: &Tensor) -> DType {
    if numbers.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
}

/// The attributes that both forms have for each node.
struct Nodes<'a> {
    features: &'a [i64],
    true_ids: &'a [i64],
    false_ids: &'a [i64],
    /// May be empty.
    missing_is_true: &'a [i64],
}

impl<'a> Nodes<'a> {
    fn of(call: &Call<'a>, count: usize) -> Result<Self> {
        // They only tell which branch is the likelier.
        call.ignore(&["nodes_hitrates", "nodes_hitrates_as_tensor"]);
        Ok(Self {
            features: list(call, "nodes_featureids", count)?,
            true_ids: list(call, "nodes_truenodeids", count)?,
            false_ids: list(call, "nodes_falsenodeids", count)?,
            missing_is_true: call.attribute_or("nodes_missing_value_tracks_true", &[][..])?,
        })
    }

    fn branch(&self, node: usize, if_true: Target, if_false: Target) -> Result<Branch> {
        let feature = index(self.features[node], i32::MAX as usize, "feature")?;
        let missing_is_true = self.missing_is_true.get(node).is_some_and(|&flag| flag != 0);
        Ok(Branch { feature, if_true, if_false, missing_is_true })
    }
}

/// Trees whose nodes, leaves included, are named by a tree's id and their own. The votes' attributes have a `prefix`.
fn trees_by_id(call: &Call, prefix: &str, score_count: usize) -> Result<Trees> {
    let modes: &[String] = call.required("nodes_modes")?;
    let nodes = Nodes::of(call, modes.len())?;
    let tree_ids = list(call, "nodes_treeids", modes.len())?;
    let node_ids = list(call, "nodes_nodeids", modes.len())?;
    let thresholds = numbers(call, "nodes_values")?;
    expect_len("nodes_values", thresholds.len(), modes.len())?;

    let mut targets = HashMap::new();
    let mut seen_trees = HashSet::new();
    let mut roots = Vec::new();
    let mut leaf_count = 0;
    for (node, mode) in modes.iter().enumerate() {
        let target = if mode == "LEAF" { Target::Leaf(leaf_count) } else { Target::Split(node - leaf_count) };
        leaf_count += usize::from(mode == "LEAF");
        let is_new = targets.insert((tree_ids[node], node_ids[node]), target).is_none();
        ensure!(is_new, InvalidModel, "tree {} has two nodes {}", tree_ids[node], node_ids[node]);
        if seen_trees.insert(tree_ids[node]) {
            roots.push(target);
        }
    }
    let find = |tree: i64, id: i64| {
        targets.get(&(tree, id)).copied().ok_or_else(|| error!(InvalidModel, "tree {tree} has no node {id}"))
    };

    let mut splits = Vec::new();
    for (node, mode) in modes.iter().enumerate().filter(|(_, mode)| *mode != "LEAF") {
        let comparison = COMPARISONS.iter().find(|(name, _)| name == mode);
        let &(_, holds) = comparison.ok_or_else(|| error!(Unsupported, "attribute 'nodes_modes' has '{mode}'"))?;
        let if_true = find(tree_ids[node], nodes.true_ids[node])?;
        let if_false = find(tree_ids[node], nodes.false_ids[node])?;
        splits.push(nodes.branch(node, if_true, if_false)?.comparing(thresholds.get(node).as_f64(), holds));
    }

    let weights = numbers(call, &format!("{prefix}_weights"))?;
    let vote_trees = list(call, &format!("{prefix}_treeids"), weights.len())?;
    let vote_nodes = list(call, &format!("{prefix}_nodeids"), weights.len())?;
    let vote_scores = list(call, &format!("{prefix}_ids"), weights.len())?;
    let mut votes = Vec::new();
    for (vote, weight) in weights.scalars().enumerate() {
        // Old converters also give weights to inner nodes, where no walk ends.
        if let Target::Leaf(leaf) = find(vote_trees[vote], vote_nodes[vote])? {
            votes.push(Vote { leaf, score: index(vote_scores[vote], score_count, prefix)?, weight: weight.as_f64() });
        }
    }
    Ok(Trees {
        roots,
        splits,
        leaf_count,
        votes,
        threshold_dtype: table_dtype(&thresholds),
        weight_dtype: table_dtype(&weights),
    })
}

/// Trees whose splits and leaves are named by their positions in separate lists.
fn trees_by_position(call: &Call, score_count: usize) -> Result<Trees> {
    let tensor = |name| call.required::<Result<Tensor>>(name)?;
    let thresholds = tensor("nodes_splits")?;
    let count = thresholds.len();
    let modes = tensor("nodes_modes")?;
    expect_len("nodes_modes", modes.len(), count)?;
    let nodes = Nodes::of(call, count)?;
    let true_is_leaf = list(call, "nodes_trueleafs", count)?;
    let false_is_leaf = list(call, "nodes_falseleafs", count)?;
    let weights = tensor("leaf_weights")?;
    let leaf_count = weights.len();
    let target = |id: i64, is_leaf: i64| match is_leaf {
        0 => index(id, count, "node").map(Target::Split),
        _ => index(id, leaf_count, "leaf").map(Target::Leaf),
    };
    let members = call.attribute::<Result<Tensor>>("membership_values")?.transpose()?;
    let members: Vec<f64> = members.iter().flat_map(Tensor::scalars).map(|member| member.as_f64()).collect();
    let mut sets = members.split(|member| member.is_nan());

    let mut splits = vec![Split { feature: 0, threshold: 0.0, next: [Target::Leaf(0); 4] }; count];
    for node in 0..count {
        let if_true = target(nodes.true_ids[node], true_is_leaf[node])?;
        let if_false = target(nodes.false_ids[node], false_is_leaf[node])?;
        let branch = nodes.branch(node, if_true, if_false)?;
        let mode = index(modes.get(node).as_i64(), COMPARISONS.len() + 1, "mode")?;
        splits[node] = match COMPARISONS.get(mode) {
            Some(&(_, holds)) => branch.comparing(thresholds.get(node).as_f64(), holds),
            None => {
                let set = sets.next().ok_or_else(|| error!(InvalidModel, "node {node} has no membership values"))?;
                branch.searching(&sorting::sorted(set.to_vec(), f64::total_cmp), &mut splits)
            }
        };
    }

    let vote = |(leaf, &score): (usize, &i64)| {
        Ok(Vote { leaf, score: index(score, score_count, "target")?, weight: weights.get(leaf).as_f64() })
    };
    let votes = list(call, "leaf_targetids", leaf_count)?.iter().enumerate().map(vote).collect::<Result<_>>()?;
    let roots = call.required::<&[i64]>("tree_roots")?.iter().map(|&root| target(root, 0)).collect::<Result<_>>()?;
    Ok(Trees {
        roots,
        splits,
        leaf_count,
        votes,
        threshold_dtype: table_dtype(&thresholds),
        weight_dtype: table_dtype(&weights),
    })
}

fn ensemble(call: &Call) -> Result<Value> {
    let transform = index(call.attribute_or("post_transform", 0)?, PostTransform::NAMED.len(), "post_transform")?;
    let forest = call.tables(|| {
        let aggregates = [Aggregate::Average, Aggregate::Sum, Aggregate::Min, Aggregate::Max];
        let aggregate =
            aggregates[index(call.attribute_or("aggregate_function", 1)?, aggregates.len(), "aggregate_function")?];
        let score_count = call.required("n_targets")?;
        Forest::new(&trees_by_position(call, score_count)?, score_count, aggregate)
    })?;
    let x = samples(call)?;
    PostTransform::NAMED[transform].1.apply(&forest.scores(&x)?)?.convert(x.dtype())
}

/// The forest's scores on top of the base values, if there are any.
fn based_scores(call: &Call, forest: &Forest, base: &Tensor) -> Result<Value> {
    let scores = forest.scores(&samples(call)?)?;
    if base.is_empty() {
        return Ok(scores);
    }
    expect_len("base_values", base.len(), scores.size(1)?)?;
    scores.add(call.builder.constant(base.clone())?.convert(scores.dtype())?)
}

fn regressor(call: &Call) -> Result<Value> {
    let transform = PostTransform::of(call)?;
    let (forest, base) = &*call.tables(|| {
        let aggregates = [
            ("SUM", Aggregate::Sum),
            ("AVERAGE", Aggregate::Average),
            ("MIN", Aggregate::Min),
            ("MAX", Aggregate::Max),
        ];
        let aggregate = call.choice("aggregate_function", &aggregates)?;
        let score_count = call.attribute_or("n_targets", 1)?;
        let forest = Forest::new(&trees_by_id(call, "target", score_count)?, score_count, aggregate)?;
        Ok((forest, numbers(call, "base_values")?))
    })?;
    transform.apply(&based_scores(call, forest, base)?)?.convert(DType::F32)
}

/// What a classifier's votes add up to.
#[derive(Clone, Copy, PartialEq)]
enum Scores {
    PerClass,
    /// One number, for the second of two classes.
    Probability,
    Margin,
}

struct Classifier {
    forest: Forest,
    base: Tensor,
    labels: Labels,
    scores: Scores,
    transform: PostTransform,
}

impl Classifier {
    fn of(call: &Call) -> Result<Self> {
        let labels = Labels::of(call, "classlabels_int64s")?;
        let transform = PostTransform::of(call)?;
        let mut base = numbers(call, "base_values")?;
        let mut trees = trees_by_id(call, "class", labels.count())?;
        let is_binary = labels.count() == 2 && trees.votes.windows(2).all(|pair| pair[0].score == pair[1].score);
        // Converters do not say which of the two it is. Like ONNX Runtime, we tell by the weights' signs.
        let scores = match transform {
            _ if !is_binary => Scores::PerClass,
            PostTransform::Probit => Scores::Probability,
            PostTransform::None if trees.votes.iter().all(|vote| vote.weight >= 0.0) => Scores::Probability,
            _ => Scores::Margin,
        };
        if is_binary {
            for vote in &mut trees.votes {
                vote.score = 0;
            }
            if base.len() == 2 {
                base = Tensor::from_fn(base.dtype(), &[1], |_| base.get(1))?;
            }
        }
        let forest = Forest::new(&trees, if is_binary { 1 } else { labels.count() }, Aggregate::Sum)?;
        Ok(Self { forest, base, labels, scores, transform })
    }
}

fn classifier(call: &Call) -> Result<Vec<Value>> {
    let model = call.tables(|| Classifier::of(call))?;
    let raw = based_scores(call, &model.forest, &model.base)?;
    if model.scores == Scores::PerClass {
        return Ok(vec![model.labels.of_greatest(&raw)?, model.transform.apply(&raw)?.convert(DType::F32)?]);
    }
    let is_probability = model.scores == Scores::Probability;
    let label = model.labels.of_decision(&raw.greater(if is_probability { 0.5 } else { 0.0 })?)?;
    Ok(vec![label, model.transform.apply_to_binary(&raw, is_probability)?.convert(DType::F32)?])
}

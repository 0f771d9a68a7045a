//! Tree ensembles, in their two forms: lists over all nodes, and `TreeEnsemble`'s lists over branches and over leaves.

use std::collections::{HashMap, HashSet};

use ferrule_graph::{BinaryOp, DType, Result, Scalar, Var};

use super::forest::{Branch, Forest, Test, TreeNode};
use super::scores::{Transform, class_labels, labelled};
use super::{features, optional_list};
use crate::error::{ensure, invalid};
use crate::lower::Call;
use crate::ops::{Operator, biased, many, one};

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    many("ai.onnx.ml.TreeEnsembleClassifier", classifier),
    one("ai.onnx.ml.TreeEnsembleRegressor", regressor),
    one("ai.onnx.ml.TreeEnsemble", ensemble),
];

/// The tests, in the order of their codes.
const TESTS: [(&str, Test); 7] = [
    ("BRANCH_LEQ", Test::AtMost),
    ("BRANCH_LT", Test::Less),
    ("BRANCH_GTE", Test::AtLeast),
    ("BRANCH_GT", Test::Greater),
    ("BRANCH_EQ", Test::Equal),
    ("BRANCH_NEQ", Test::Unequal),
    ("BRANCH_MEMBER", Test::Equal),
];

/// The code of the test whose values are a list of their own.
const MEMBER: i64 = 6;

/// How the trees' values are combined, and whether that is then divided by their number, in the order of the codes.
const AGGREGATES: [(&str, (BinaryOp, bool)); 4] = [
    ("AVERAGE", (BinaryOp::Add, true)),
    ("SUM", (BinaryOp::Add, false)),
    ("MIN", (BinaryOp::Min, false)),
    ("MAX", (BinaryOp::Max, false)),
];

/// A list of numbers, which may also be given as a tensor. It must have `len` elements, if that is known.
fn numbers<T>(c: &Call<'_, '_>, name: &str, len: Option<usize>, convert: fn(Scalar) -> T) -> Result<Vec<T>> {
    let list = optional_list(c, &[name, &format!("{name}_as_tensor")])?;
    let numbers: Vec<T> = list.iter().flat_map(|list| list.scalars().map(convert)).collect();
    ensure!(
        len.is_none_or(|len| len == numbers.len()),
        "{name} has {} elements, unlike the other lists",
        numbers.len()
    );
    Ok(numbers)
}

fn by_code<T: Copy>(choices: &[(&str, T)], code: i64, name: &str) -> Result<T> {
    choices.get(code as usize).map(|(_, choice)| *choice).ok_or_else(|| invalid!("{name} cannot be {code}"))
}

/// The branch at each position of the lists, with its children as they are listed. Its test is still to be set.
fn branches(c: &Call<'_, '_>, values: &str, len: usize) -> Result<Vec<Branch>> {
    c.ignore(&["nodes_hitrates", "nodes_hitrates_as_tensor"]);
    let integers = |name: &str| numbers(c, name, Some(len), Scalar::to_i64);
    let features = integers("nodes_featureids")?;
    let if_true = integers("nodes_truenodeids")?;
    let if_false = integers("nodes_falsenodeids")?;
    let values = numbers(c, values, Some(len), Scalar::to_f64)?;
    let is_nan_true = numbers(c, "nodes_missing_value_tracks_true", None, Scalar::to_bool)?;
    let branch = |i: usize| Branch {
        feature: features[i],
        test: Test::AtMost,
        values: vec![values[i]],
        is_nan_true: is_nan_true.get(i) == Some(&true),
        if_true: if_true[i] as usize,
        if_false: if_false[i] as usize,
    };
    Ok((0..len).map(branch).collect())
}

/// The older form, whose attributes for the leaves start with `prefix`.
fn listed_forest(c: &Call<'_, '_>, prefix: &str, targets: usize) -> Result<Forest> {
    let modes = c.texts("nodes_modes")?.unwrap_or_default();
    let trees = numbers(c, "nodes_treeids", Some(modes.len()), Scalar::to_i64)?;
    let ids = numbers(c, "nodes_nodeids", Some(modes.len()), Scalar::to_i64)?;
    let positions: HashMap<(i64, i64), usize> = trees.iter().copied().zip(ids).zip(0..).collect();
    let position = |tree: i64, id: i64| {
        positions.get(&(tree, id)).copied().ok_or_else(|| invalid!("tree {tree} has no node {id}"))
    };
    let mut nodes = Vec::new();
    let mut is_child = vec![false; modes.len()];
    for ((branch, mode), &tree) in branches(c, "nodes_values", modes.len())?.into_iter().zip(modes).zip(&trees) {
        let Some(&(_, test)) = TESTS.iter().find(|(name, _)| name == mode) else {
            ensure!(mode == "LEAF", "a node cannot have the mode {mode:?}");
            nodes.push(TreeNode::Leaf(Vec::new()));
            continue;
        };
        let if_true = position(tree, branch.if_true as i64)?;
        let if_false = position(tree, branch.if_false as i64)?;
        is_child[if_true] = true;
        is_child[if_false] = true;
        nodes.push(TreeNode::Branch(Branch { test, if_true, if_false, ..branch }));
    }
    let weights = numbers(c, &format!("{prefix}_weights"), None, Scalar::to_f64)?;
    let of_leaves = |name: &str| numbers(c, &format!("{prefix}_{name}"), Some(weights.len()), Scalar::to_i64);
    let places = of_leaves("treeids")?.into_iter().zip(of_leaves("nodeids")?);
    for ((tree, id), (target, &weight)) in places.zip(of_leaves("ids")?.into_iter().zip(&weights)) {
        if let TreeNode::Leaf(entries) = &mut nodes[position(tree, id)?] {
            entries.push((target as usize, weight));
        }
    }
    let mut rooted = HashSet::new();
    let roots = (0..nodes.len()).filter(|&node| !is_child[node] && rooted.insert(trees[node])).collect();
    ensure!(trees.iter().all(|tree| rooted.contains(tree)), "a tree leads in a circle");
    Ok(Forest { nodes, roots, targets })
}

fn aggregated<'g>(c: &Call<'_, 'g>, forest: &Forest, (combine, averages): (BinaryOp, bool)) -> Result<Var<'g>> {
    let scores = forest.predict(features(c)?, combine)?;
    if averages { scores / forest.roots.len() as i64 } else { Ok(scores) }
}

fn base_values<'g>(c: &Call<'_, 'g>) -> Result<Option<Var<'g>>> {
    Ok(optional_list(c, &["base_values", "base_values_as_tensor"])?.map(|values| c.g.constant(values)))
}

fn regressor<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let forest = listed_forest(c, "target", c.count("n_targets", Some(1))?)?;
    let aggregate = c.choice("aggregate_function", &[&AGGREGATES[1..], &AGGREGATES[..1]].concat())?;
    let scores = biased(aggregated(c, &forest, aggregate)?, base_values(c)?)?;
    Transform::of(c)?.apply(scores)?.cast(DType::F32)
}

fn classifier<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let labels = class_labels(c)?;
    let transform = Transform::of(c)?;
    let sums = listed_forest(c, "class", labels.len())?.predict(features(c)?, BinaryOp::Add)?;
    let scored: HashSet<i64> = numbers(c, "class_ids", None, Scalar::to_i64)?.into_iter().collect();
    if labels.len() != 2 || scored.len() != 1 {
        let scores = biased(sums, base_values(c)?)?;
        return labelled(labels, scores.argmax(1)?, transform.apply(scores)?);
    }
    // Of two classes, one score is that of the second, whichever it is listed for.
    let base = base_values(c)?.map(|values| values.i(0)).transpose()?;
    let score = biased(sums.sum(&[1])?, base)?;
    let are_positive = numbers(c, "class_weights", None, Scalar::to_f64)?.iter().all(|&weight| weight >= 0.0);
    let is_probability = are_positive && transform != Transform::Logistic;
    let is_second = score.greater(if is_probability { 0.5 } else { 0.0 })?;
    labelled(labels, is_second, transform.apply_to_binary(score.unsqueeze(1)?, is_probability)?)
}

fn ensemble<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let modes = numbers(c, "nodes_modes", None, Scalar::to_i64)?;
    let is_true_leaf = numbers(c, "nodes_trueleafs", Some(modes.len()), Scalar::to_bool)?;
    let is_false_leaf = numbers(c, "nodes_falseleafs", Some(modes.len()), Scalar::to_bool)?;
    let members = numbers(c, "membership_values", None, Scalar::to_f64)?;
    let mut sets = members.split(|value| value.is_nan());
    // The leaves follow the branches.
    let place = |id: usize, is_leaf: bool| if is_leaf { id.saturating_add(modes.len()) } else { id };
    let mut nodes = Vec::new();
    for (i, mut branch) in branches(c, "nodes_splits", modes.len())?.into_iter().enumerate() {
        branch.test = by_code(&TESTS, modes[i], "a node's mode")?;
        branch.if_true = place(branch.if_true, is_true_leaf[i]);
        branch.if_false = place(branch.if_false, is_false_leaf[i]);
        if modes[i] == MEMBER {
            let set = sets.next().filter(|set| !set.is_empty());
            branch.values = set.ok_or_else(|| invalid!("membership_values lacks the set of node {i}"))?.into();
        }
        nodes.push(TreeNode::Branch(branch));
    }
    let weights = numbers(c, "leaf_weights", None, Scalar::to_f64)?;
    let targets = numbers(c, "leaf_targetids", Some(weights.len()), Scalar::to_i64)?;
    nodes.extend(
        targets.into_iter().zip(weights).map(|(target, weight)| TreeNode::Leaf(vec![(target as usize, weight)])),
    );
    let roots = numbers(c, "tree_roots", None, |root| root.to_i64() as usize)?;
    let forest = Forest { nodes, roots, targets: c.count("n_targets", Some(1))? };
    let scores = aggregated(c, &forest, by_code(&AGGREGATES, c.int("aggregate_function", 1)?, "aggregate_function")?)?;
    by_code(&Transform::ALL, c.int("post_transform", 0)?, "post_transform")?.apply(scores)?.cast(c.input(0)?.dtype())
}

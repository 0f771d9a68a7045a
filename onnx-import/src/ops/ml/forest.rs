//! Turns decision trees with any kind of test into the tables of an [`Algorithm::TreeEnsemble`], which has one.

use std::collections::HashMap;

use ferrule_graph::{Algorithm, BinaryOp, DType, Result, Tensor, Var, limits, shape, tensor_core};

use crate::error::{ensure, invalid};

/// The most nodes of all trees together.
const MAX_NODES: usize = 1 << 28;

/// What a branch asks of a feature.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Test {
    AtMost,
    Less,
    AtLeast,
    Greater,
    /// Whether it equals any of the values.
    Equal,
    Unequal,
}

pub(super) enum TreeNode {
    /// Targets, and what each gets.
    Leaf(Vec<(usize, f64)>),
    Branch(Branch),
}

pub(super) struct Branch {
    pub(super) feature: i64,
    pub(super) test: Test,
    /// At least one.
    pub(super) values: Vec<f64>,
    pub(super) is_nan_true: bool,
    pub(super) if_true: usize,
    pub(super) if_false: usize,
}

/// Trees, whose nodes refer to each other by position.
pub(super) struct Forest {
    pub(super) nodes: Vec<TreeNode>,
    pub(super) roots: Vec<usize>,
    pub(super) targets: usize,
}

#[derive(Default)]
struct Tables {
    is_f64: bool,
    nodes: Vec<[i32; 4]>,
    thresholds: Vec<f64>,
    /// The position of each leaf in the forest, and its tree.
    leaves: Vec<(usize, usize)>,
}

impl Forest {
    /// The trees' values for `[rows, features]`, combined. A target that no leaf gives anything has 0.
    pub(super) fn predict<'g>(&self, x: Var<'g>, combine: BinaryOp) -> Result<Var<'g>> {
        let g = x.builder();
        ensure!(!self.roots.is_empty(), "it has no tree");
        for node in &self.nodes {
            if let TreeNode::Branch(Branch { feature, .. }) = *node {
                let is_there = (0..1 << 30).contains(&feature) && g.assume_at_most(feature + 1, x.size(1)?);
                ensure!(is_there, "a tree tests feature {feature} of {}", g.display_shape(&x.shape()));
            }
        }
        let mut tables = Tables { is_f64: x.dtype() == DType::F64, ..Tables::default() };
        let roots = (0..self.roots.len()).map(|tree| tables.add_tree(self, tree)).collect::<Result<Vec<_>>>()?;
        let depth = tables.depth()?;
        let identity = match combine {
            BinaryOp::Min => f64::INFINITY,
            BinaryOp::Max => f64::NEG_INFINITY,
            _ => 0.0,
        };
        let (firsts, values) = self.values(&tables.leaves, combine, identity)?;
        let trees = roots.iter().zip(firsts).flat_map(|(&root, first)| [root as i32, first as i32]);
        let inputs = [
            x,
            g.constant(Tensor::new([tables.nodes.len(), 4], tables.nodes.into_flattened())?),
            g.constant(Tensor::vector(tables.thresholds).cast(x.dtype())?),
            g.constant(Tensor::new([roots.len(), 2], trees.collect())?),
            g.constant(values.cast(x.dtype())?),
        ];
        let shape = shape![x.size(0)?, self.targets];
        let scores = g.algorithm(Algorithm::TreeEnsemble { combine, depth }, &inputs, x.dtype(), shape)?;
        if combine == BinaryOp::Add { Ok(scores) } else { (!scores.equal(identity)?)?.select(scores, 0) }
    }

    /// The first target of each tree, and the values of its `leaves` from that one on.
    fn values(&self, leaves: &[(usize, usize)], combine: BinaryOp, identity: f64) -> Result<(Vec<usize>, Tensor)> {
        let entries = |leaf: usize| if let TreeNode::Leaf(entries) = &self.nodes[leaf] { &entries[..] } else { &[] };
        let mut spans = vec![(usize::MAX, 0); self.roots.len()];
        for &(leaf, tree) in leaves {
            for &(target, _) in entries(leaf) {
                ensure!(target < self.targets, "a leaf is for target {target} of {}", self.targets);
                spans[tree] = (spans[tree].0.min(target), spans[tree].1.max(target + 1));
            }
        }
        let width = spans.iter().map(|(first, end)| end.saturating_sub(*first)).fold(1, usize::max);
        let firsts: Vec<usize> = spans.iter().map(|(first, _)| (self.targets - width).min(*first)).collect();
        limits::check_table(&[leaves.len(), width].into())?;
        let (mut values, _charge) = tensor_core::limits::reserve(leaves.len() * width)?;
        values.resize(leaves.len() * width, identity);
        for (row, &(leaf, tree)) in values.chunks_mut(width).zip(leaves) {
            for &(target, weight) in entries(leaf) {
                let value = &mut row[target - firsts[tree]];
                *value = match combine {
                    BinaryOp::Min => value.min(weight),
                    BinaryOp::Max => value.max(weight),
                    _ => *value + weight,
                };
            }
        }
        Ok((firsts, Tensor::new([leaves.len(), width], values)?))
    }
}

impl Tables {
    /// Adds a tree level by level, so that its most visited nodes lie together. Returns its root.
    fn add_tree(&mut self, forest: &Forest, tree: usize) -> Result<usize> {
        tensor_core::limits::check()?;
        let root = self.reserve();
        let mut queue = vec![(forest.roots[tree], root)];
        let mut places = HashMap::from([queue[0]]);
        let mut next = 0;
        while let Some(&(source, place)) = queue.get(next) {
            next += 1;
            if self.nodes.len() > MAX_NODES {
                return Err(limits::exceeded("a tree ensemble", MAX_NODES, "nodes"));
            }
            let TreeNode::Branch(branch) = forest.nodes.get(source).ok_or_else(|| invalid!("a tree lacks a node"))?
            else {
                self.nodes[place] = [0, place as i32, place as i32, self.leaves.len() as i32];
                self.leaves.push((source, tree));
                continue;
            };
            let [if_true, if_false] = [branch.if_true, branch.if_false].map(|child| {
                *places.entry(child).or_insert_with(|| {
                    queue.push((child, self.reserve()));
                    self.nodes.len() - 1
                })
            });
            self.add_branch(place, branch, if_true, if_false);
        }
        Ok(root)
    }

    fn reserve(&mut self) -> usize {
        self.nodes.push([0, 0, 0, -1]);
        self.thresholds.push(0.0);
        self.nodes.len() - 1
    }

    fn add_branch(&mut self, place: usize, branch: &Branch, if_true: usize, if_false: usize) {
        let Branch { feature, test, is_nan_true, .. } = *branch;
        let value = branch.values[0];
        match test {
            Test::AtMost => self.split(place, feature, self.at_most(value), [if_true, if_false], !is_nan_true),
            Test::Less => self.split(place, feature, self.below(value), [if_true, if_false], !is_nan_true),
            Test::AtLeast => self.split(place, feature, self.below(value), [if_false, if_true], is_nan_true),
            Test::Greater => self.split(place, feature, self.at_most(value), [if_false, if_true], is_nan_true),
            Test::Unequal => self.search(place, feature, &[value], [if_true, if_false], false),
            Test::Equal => {
                let mut sorted = branch.values.clone();
                sorted.sort_by(f64::total_cmp);
                self.search(place, feature, &sorted, [if_false, if_true], is_nan_true);
            }
        }
    }

    /// Makes the node at `place` lead to the second of `next` if the feature is greater than `threshold`.
    fn split(&mut self, place: usize, feature: i64, threshold: f64, next: [usize; 2], is_nan_greater: bool) {
        self.nodes[place] = [2 * feature as i32 + i32::from(is_nan_greater), next[0] as i32, next[1] as i32, -1];
        self.thresholds[place] = threshold;
    }

    /// Makes it lead to the second of `next` if the feature is among the `sorted` values, by a binary search.
    fn search(&mut self, place: usize, feature: i64, sorted: &[f64], next: [usize; 2], is_nan_among: bool) {
        let (lower, upper) = sorted.split_at(sorted.len().div_ceil(2));
        let middle = lower[lower.len() - 1];
        let left = self.reserve();
        let mut right = next[0];
        if upper.is_empty() {
            self.split(left, feature, self.below(middle), next, is_nan_among);
        } else {
            right = self.reserve();
            self.search(left, feature, lower, next, is_nan_among);
            self.search(right, feature, upper, next, is_nan_among);
        }
        self.split(place, feature, self.at_most(middle), [left, right], false);
    }

    /// The greatest feature that is at most `value`.
    fn at_most(&self, value: f64) -> f64 {
        let rounded = value as f32;
        if self.is_f64 { value } else { if f64::from(rounded) > value { rounded.next_down() } else { rounded }.into() }
    }

    /// The greatest feature that is less than `value`.
    fn below(&self, value: f64) -> f64 {
        self.at_most(value.next_down())
    }

    /// The longest way down, by Kahn's topological sort.
    fn depth(&self) -> Result<usize> {
        let children = |node: usize| if self.nodes[node][3] < 0 { &self.nodes[node][1..3] } else { &[] };
        let mut parents = vec![0u32; self.nodes.len()];
        for &child in (0..self.nodes.len()).flat_map(children) {
            parents[child as usize] += 1;
        }
        let mut ready: Vec<usize> = (0..self.nodes.len()).filter(|&node| parents[node] == 0).collect();
        let mut depths = vec![0; self.nodes.len()];
        while let Some(node) = ready.pop() {
            for child in children(node).iter().map(|&child| child as usize) {
                depths[child] = depths[child].max(depths[node] + 1);
                parents[child] -= 1;
                if parents[child] == 0 {
                    ready.push(child);
                }
            }
        }
        ensure!(parents.iter().all(|&left| left == 0), "a tree leads in a circle");
        Ok(depths.into_iter().fold(0, usize::max))
    }
}

//! The summary of a module's function, part of which is copied from the source model into the module's metadata.

use std::collections::{BTreeMap, HashSet};

use crate::Result;
use crate::graph::module::Module;
use crate::graph::{Graph, Node, Op, Source, Summary};

/// The part of a summary that a module's metadata keeps for each function.
#[derive(Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
struct SourceInfo {
    producer: String,
    header: BTreeMap<String, String>,
    properties: BTreeMap<String, String>,
    opsets: BTreeMap<String, i64>,
    operators: BTreeMap<String, usize>,
}

fn key(function: &str) -> String {
    format!("source of {function}")
}

pub(super) fn of_function(module: &Module, name: &str, function: &dyn Source) -> Result<Summary> {
    let variants = function.variants()?;
    let source_info = module.metadata.get(&key(name)).and_then(|text| serde_json::from_str(text).ok());
    let SourceInfo { producer, header, properties, opsets, operators } =
        source_info.unwrap_or_else(|| SourceInfo { operators: count_operators(&variants), ..SourceInfo::default() });
    let mut summary = Summary::default();
    summary.producer = producer;
    summary.header = header;
    summary.properties = properties;
    summary.opsets = opsets;
    summary.operators = operators;
    let mut weights = HashSet::new();
    collect_weights(&variants, &mut weights)?;
    summary.nodes = summary.operators.values().fold(0, |sum, count| sum.saturating_add(*count));
    summary.weight_bytes = weights.iter().map(|(_, len)| *len as u64).sum();
    summary.functions = module.names().map(Into::into).collect();
    summary.variants = variants.len();
    summary.tunings = module.tunings.len();
    Ok(summary)
}

pub(super) fn store(summary: &Summary, module: &mut Module, function: &str) {
    let Summary { producer, header, properties, opsets, operators, .. } = summary.clone();
    let source_info = SourceInfo { producer, header, properties, opsets, operators };
    module.metadata.insert(key(function), serde_json::to_string(&source_info).expect("all keys are strings"));
}

fn count_operators(variants: &[Graph]) -> BTreeMap<String, usize> {
    let nodes =
        variants.iter().take(1).flat_map(Graph::nodes).filter(|node| !matches!(node.op(), Op::Input | Op::Constant(_)));
    let mut counts = BTreeMap::new();
    for origin in nodes.flat_map(Node::origins).collect::<HashSet<_>>() {
        *counts.entry(origin.operator().to_owned()).or_default() += 1;
    }
    counts
}

/// Adds the address and the length of each weight, so that one which variants share counts once and is not read.
fn collect_weights(variants: &[Graph], weights: &mut HashSet<(usize, usize)>) -> Result<()> {
    for node in variants.iter().flat_map(Graph::nodes) {
        match node.op() {
            Op::Constant(tensor) => {
                weights.insert((tensor.bytes().as_ptr().addr(), tensor.bytes().len()));
            }
            Op::Control(control) => {
                for body in control.bodies().iter() {
                    collect_weights(&body.variants()?, weights)?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}

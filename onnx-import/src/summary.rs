//! What a model holds and what it needs, found without lowering it.

use std::collections::{BTreeMap, BTreeSet};

use ferrule_graph::Summary;

use crate::file::{Body, Document};
use crate::ops;

pub(crate) fn of(document: &Document) -> Summary {
    let mut summary = Summary::default();
    count(&document.main, &mut summary.operators);
    for function in document.functions.values() {
        count(&function.body, &mut summary.operators);
    }
    summary.nodes = summary.operators.values().sum();
    summary.producer = document.producer.clone();
    summary.header = document.header.clone();
    summary.properties = document.properties.clone();
    summary.opsets = document.opsets.clone();
    summary.weight_bytes = document.weight_bytes;
    summary.external_files = document.external_files.clone();
    summary.unsupported = [newer_opsets(document), missing_operators(document), unsupported_ports(document)].concat();
    summary
}

fn count(body: &Body, operators: &mut BTreeMap<String, usize>) {
    for node in &body.nodes {
        *operators.entry(node.callee.clone()).or_default() += 1;
        for body in node.subgraphs() {
            count(body, operators);
        }
    }
}

fn newer_opsets(document: &Document) -> Vec<String> {
    let all = document.functions.values().map(|function| &function.opsets).chain([&document.opsets]);
    let newest = all.filter_map(|opsets| opsets.get("")).max().filter(|&&version| version > ops::NEWEST_OPSET);
    newest.map(|version| format!("opset {version} (the newest known is {})", ops::NEWEST_OPSET)).into_iter().collect()
}

/// Functions that are never called do not count.
fn missing_operators(document: &Document) -> Vec<String> {
    let mut missing = BTreeSet::new();
    let mut called = BTreeSet::new();
    let mut bodies = vec![&document.main];
    while let Some(body) = bodies.pop() {
        for node in &body.nodes {
            bodies.extend(node.subgraphs());
            if let Some(function) = document.functions.get(&node.callee) {
                if called.insert(&node.callee) {
                    bodies.push(&function.body);
                }
            } else if !document.registered.contains_key(&node.callee) && ops::find(&node.callee).is_none() {
                missing.insert(&node.callee);
            }
        }
    }
    missing.into_iter().map(|name| format!("operator {}", name.escape_debug())).collect()
}

fn unsupported_ports(document: &Document) -> Vec<String> {
    let inputs = document.main.inputs.iter().filter(|input| !document.main.weights.contains_key(&input.port.name));
    let ports = inputs.map(|port| ("input", port)).chain(document.main.outputs.iter().map(|port| ("output", port)));
    let describe = |(kind, declared): (&str, &crate::file::Declared)| {
        Some(format!("type {} of {kind} {:?}", declared.unsupported_type.as_ref()?, declared.port.name))
    };
    ports.filter_map(describe).collect()
}

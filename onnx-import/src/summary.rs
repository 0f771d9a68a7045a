//! What a model holds and what it needs, found without lowering it.

use std::collections::{BTreeMap, BTreeSet};

use crate::file::{Body, Document};
use crate::ops;

/// Facts about a model's file. They are known even if the model cannot run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The version of the file format.
    pub ir_version: i64,
    /// The name and version of the program that wrote it.
    pub producer: String,
    /// The ONNX fields `producer_name`, `domain`, `model_version`, `doc_string`, `graph.name` and `graph.doc_string`.
    pub header: BTreeMap<String, String>,
    /// What the exporter has noted in `metadata_props`, such as the names of classes.
    pub properties: BTreeMap<String, String>,
    /// The version of each operator set, by domain. The default domain is `""`.
    pub opsets: BTreeMap<String, i64>,
    /// The number of nodes, those of subgraphs and functions included.
    pub nodes: usize,
    /// The number of nodes of each operator. Those of another domain are named as in `com.microsoft.Gelu`.
    pub operators: BTreeMap<String, usize>,
    /// The bytes of all stored tensors.
    pub weight_bytes: u64,
    /// The files beside the model that hold weights.
    pub external_files: Vec<String>,
    /// Each operator, opset and type of an input or output that ferrule lacks, as in `operator Frobnicate`.
    pub unsupported: Vec<String>,
}

impl Summary {
    pub(crate) fn of(document: &Document) -> Self {
        let mut operators = BTreeMap::new();
        count(&document.main, &mut operators);
        document.functions.values().for_each(|function| count(&function.body, &mut operators));
        Self {
            ir_version: document.ir_version,
            producer: document.producer.clone(),
            header: document.header.clone(),
            properties: document.properties.clone(),
            opsets: document.opsets.clone(),
            nodes: operators.values().sum(),
            operators,
            weight_bytes: document.weight_bytes,
            external_files: document.external_files.clone(),
            unsupported: [newer_opsets(document), missing_operators(document), foreign_ports(document)].concat(),
        }
    }
}

fn count(body: &Body, operators: &mut BTreeMap<String, usize>) {
    for node in &body.nodes {
        *operators.entry(node.callee.clone()).or_default() += 1;
        node.subgraphs().for_each(|body| count(body, operators));
    }
}

fn newer_opsets(document: &Document) -> Vec<String> {
    let all = document.functions.values().map(|function| &function.opsets).chain([&document.opsets]);
    let newest = all.filter_map(|opsets| opsets.get("")).max().filter(|&&version| version > ops::NEWEST_OPSET);
    newest.map(|version| format!("opset {version} (the newest known is {})", ops::NEWEST_OPSET)).into_iter().collect()
}

/// Functions that nothing calls may need what they like.
fn missing_operators(document: &Document) -> Vec<String> {
    let (mut missing, mut called) = (BTreeSet::new(), BTreeSet::new());
    let mut bodies = vec![&document.main];
    while let Some(body) = bodies.pop() {
        for node in &body.nodes {
            bodies.extend(node.subgraphs());
            match document.functions.get(&node.callee) {
                Some(function) => bodies.extend(called.insert(&node.callee).then_some(&function.body)),
                None if document.registered.contains_key(&node.callee) => {}
                None => missing.extend(ops::find(&node.callee).is_none().then_some(&node.callee)),
            }
        }
    }
    missing.into_iter().map(|name| format!("operator {}", name.escape_debug())).collect()
}

fn foreign_ports(document: &Document) -> Vec<String> {
    let inputs = document.main.inputs.iter().filter(|input| !document.main.weights.contains_key(&input.port.name));
    let ports = inputs.map(|port| ("input", port)).chain(document.main.outputs.iter().map(|port| ("output", port)));
    let describe = |(role, declared): (&str, &crate::file::Declared)| {
        Some(format!("type {} of {role} {:?}", declared.foreign.as_ref()?, declared.port.name))
    };
    ports.filter_map(describe).collect()
}

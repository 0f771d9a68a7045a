//! Facts about a model's file.

use std::collections::{BTreeMap, HashSet};

use crate::Result;
use crate::graph::{Graph, Node, Op, Source};
use crate::runtime::module::Module;

/// Facts about a model's file. They are known even if the model cannot run.
///
/// A module remembers the producer, header, properties, opsets and operators of the file that it was compiled from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The name and version of the program that exported the model.
    pub producer: String,
    /// The ONNX fields `producer_name`, `domain`, `model_version`, `doc_string`, `graph.name` and `graph.doc_string`.
    pub header: BTreeMap<String, String>,
    /// What the exporter has noted in `metadata_props`, such as the names of classes.
    pub properties: BTreeMap<String, String>,
    /// The version of each ONNX operator set, by domain. The default domain is `""`.
    pub opsets: BTreeMap<String, i64>,
    /// The number of nodes, those of subgraphs and functions included.
    pub nodes: usize,
    /// The number of nodes of each operator.
    pub operators: BTreeMap<String, usize>,
    /// The bytes of all stored tensors.
    pub weight_bytes: u64,
    /// Each operator, opset and type of an input or output that ferrule lacks, as in `operator Frobnicate`.
    pub unsupported: Vec<String>,
    /// In a module, the names of all its functions. Otherwise empty.
    pub functions: Vec<String>,
    /// In a module, the number of this function's variants.
    pub variants: usize,
    /// In a module, the number of tuning results.
    pub tunings: usize,
}

/// The part of a summary that a module's metadata keeps for each function.
#[derive(Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
struct Remembered {
    producer: String,
    header: BTreeMap<String, String>,
    properties: BTreeMap<String, String>,
    opsets: BTreeMap<String, i64>,
    operators: BTreeMap<String, usize>,
}

fn key(function: &str) -> String {
    format!("source of {function}")
}

impl Summary {
    #[cfg(feature = "onnx")]
    pub(super) fn of_onnx(summary: &crate::onnx::Summary) -> Self {
        let crate::onnx::Summary {
            producer,
            header,
            properties,
            opsets,
            nodes,
            operators,
            weight_bytes,
            unsupported,
            ..
        } = summary.clone();
        Self { producer, header, properties, opsets, nodes, operators, weight_bytes, unsupported, ..Self::default() }
    }

    pub(super) fn of_function(module: &Module, name: &str, function: &dyn Source) -> Result<Self> {
        let variants = function.variants()?;
        let remembered = module.metadata.get(&key(name)).and_then(|text| serde_json::from_str(text).ok());
        let Remembered { producer, header, properties, opsets, operators } =
            remembered.unwrap_or_else(|| Remembered { operators: count_operators(&variants), ..Remembered::default() });
        let mut weights = HashSet::new();
        collect_weights(&variants, &mut weights)?;
        Ok(Self {
            producer,
            header,
            properties,
            opsets,
            nodes: operators.values().fold(0, |sum, count| sum.saturating_add(*count)),
            operators,
            weight_bytes: weights.iter().map(|(_, len)| *len as u64).sum(),
            unsupported: Vec::new(),
            functions: module.names().map(Into::into).collect(),
            variants: variants.len(),
            tunings: module.tunings.len(),
        })
    }

    pub(super) fn remember_in(&self, module: &mut Module, function: &str) {
        let Self { producer, header, properties, opsets, operators, .. } = self.clone();
        module.metadata.insert(
            key(function),
            serde_json::json!(Remembered { producer, header, properties, opsets, operators }).to_string(),
        );
    }
}

fn count_operators(variants: &[Graph]) -> BTreeMap<String, usize> {
    let work =
        variants.iter().take(1).flat_map(Graph::nodes).filter(|node| !matches!(node.op(), Op::Input | Op::Constant(_)));
    let mut counts = BTreeMap::new();
    for origin in work.flat_map(Node::origins).collect::<HashSet<_>>() {
        *counts.entry(origin.operator().to_owned()).or_default() += 1;
    }
    counts
}

/// Adds the address and the length of each weight, so that one which variants share counts once and is not read.
fn collect_weights(variants: &[Graph], weights: &mut HashSet<(usize, usize)>) -> Result<()> {
    for node in variants.iter().flat_map(Graph::nodes) {
        match node.op() {
            Op::Constant(tensor) => weights.extend([(tensor.bytes().as_ptr().addr(), tensor.bytes().len())]),
            Op::Control(control) => {
                control.bodies().iter().try_for_each(|body| collect_weights(&body.variants()?, weights))?;
            }
            _ => {}
        }
    }
    Ok(())
}

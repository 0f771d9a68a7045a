//! Facts about a model's file, as an importer or a module gives them.

use std::collections::BTreeMap;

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
    /// The number of nodes of each operator. Those of another domain are named as in `com.microsoft.Gelu`.
    pub operators: BTreeMap<String, usize>,
    /// The bytes of all stored tensors.
    pub weight_bytes: u64,
    /// The files beside the model that hold weights.
    pub external_files: Vec<String>,
    /// Each operator, opset and type of an input or output that ferrule lacks, as in `operator Frobnicate`.
    pub unsupported: Vec<String>,
    /// In a module, the names of all its functions. Otherwise empty.
    pub functions: Vec<String>,
    /// In a module, the number of this function's variants.
    pub variants: usize,
    /// In a module, the number of tuning results.
    pub tunings: usize,
}

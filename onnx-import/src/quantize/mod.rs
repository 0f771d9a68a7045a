//! Writing a model with quantised weights, in the forms that ONNX Runtime runs too.

mod rounding;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use ferrule_graph::{DType, Result, Tensor};

pub use rounding::Deviation;

use self::rounding::{BLOCK, round_blocks, round_channels};
use crate::error::ensure;
use crate::file::{self, Attribute, Document, Node, Patch, proto};
use crate::{Error, Model};

/// Smaller weights gain nothing.
const MIN_WEIGHTS: usize = 64;

/// The operators whose weights are quantised, each with the inputs that those are.
const WEIGHTS: [(&str, &[usize]); 8] = [
    ("Conv", &[1]),
    ("ConvTranspose", &[1]),
    ("GRU", &[1, 2]),
    ("Gather", &[0]),
    ("Gemm", &[1]),
    ("LSTM", &[1, 2]),
    ("MatMul", &[0, 1]),
    ("RNN", &[1, 2]),
];

/// The first operator set whose `DequantizeLinear` takes a scale for each channel. Older models get ONNX Runtime's.
const PER_CHANNEL_OPSET: i64 = 13;
const MICROSOFT: &str = "com.microsoft";

/// The kind of an attribute that is an integer.
const INT_KIND: i32 = 2;

/// What a model becomes. Weights that it does not name get 8 bits and a scale for each channel, and are floats once loaded.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Quantization {
    /// Products with a matrix become `MatMulNBits`, with so many bits, 4 or 8, and a scale for 32 weights.
    Weights(usize),
    /// Convolutions and products work on 8 bits, between `QuantizeLinear` and `DequantizeLinear`. This is the lowest and the
    /// highest value of each of the [activations](Model::activations).
    Int8(BTreeMap<String, [f32; 2]>),
}

impl Model {
    /// The values whose ranges [`Quantization::Int8`] needs.
    pub fn activations(&self) -> Vec<String> {
        let main = &self.document.main;
        let mut names = Vec::new();
        for node in main.nodes.iter().filter(|node| runs_in_int8(&self.document, node)) {
            names.push(&node.inputs[0]);
            if node.callee == "Conv" {
                let mut readers = main.nodes.iter().filter(|other| other.reads().any(|name| *name == node.outputs[0]));
                names.push(match (readers.next(), readers.next()) {
                    (Some(only), None) if matches!(&*only.callee, "Relu" | "Clip") => &only.outputs[0],
                    _ => &node.outputs[0],
                });
            }
        }
        let mut seen = HashSet::new();
        names.into_iter().filter(|&name| seen.insert(name)).cloned().collect()
    }

    /// Like [`save`](Self::save), with the main graph quantised. Gives what that has done to each weight. Above 2 GiB, weights go
    /// to a second file, whose name has `.data` appended.
    pub fn save_quantized(&self, path: impl AsRef<Path>, quantization: &Quantization) -> crate::Result<Vec<Deviation>> {
        let path = path.as_ref();
        let mut quantizer = Quantizer {
            document: &self.document,
            patch: Patch::default(),
            deviations: Vec::new(),
            converted: HashMap::new(),
            names: self
                .document
                .main
                .nodes
                .iter()
                .flat_map(|node| node.reads().chain(&node.outputs))
                .cloned()
                .collect(),
        };
        quantizer.patch.data_file = path.file_name().and_then(|name| Some(format!("{}.data", name.to_str()?)));
        let outputs: Vec<&String> = self.outputs.iter().map(|port| &port.name).collect();
        self.document.reading(|| quantizer.run(quantization, &outputs)).map_err(|cause| Error::in_file(None, cause))?;
        self.save_patched(path, &quantizer.patch)?;
        Ok(quantizer.deviations)
    }
}

fn weight(document: &Document, node: &Node, input: usize) -> Option<Tensor> {
    let tensor = document.main.stored(node.inputs.get(input)?)?.tensor().ok()?;
    let is_float = matches!(tensor.dtype(), DType::F32 | DType::F16);
    (is_float && tensor.shape().rank() >= 2 && tensor.len() >= MIN_WEIGHTS && !node.outputs.is_empty())
        .then_some(tensor)
}

fn number(node: &Node, name: &str) -> Option<f32> {
    match node.attributes.iter().find(|(own, _)| own == name)? {
        (_, Attribute::Int(value)) => Some(*value as f32),
        (_, Attribute::Float(value)) => Some(*value),
        _ => None,
    }
}

/// The axis of a node's weight that has its output channels.
fn channel_axis(node: &Node, input: usize, rank: usize) -> usize {
    match &*node.callee {
        "MatMul" if input == 1 => rank - 1,
        "Gemm" => usize::from(number(node, "transB").unwrap_or(0.0) == 0.0),
        "ConvTranspose" | "GRU" | "LSTM" | "RNN" => 1,
        _ => 0,
    }
}

fn is_plain_product(document: &Document, node: &Node) -> bool {
    let has = |name: &str, usual: f32| number(node, name).unwrap_or(usual) == usual;
    let is_plain = has("transA", 0.0) && has("alpha", 1.0) && has("beta", 1.0);
    let has_matrix = weight(document, node, 1).is_some_and(|tensor| tensor.shape().rank() == 2);
    matches!(&*node.callee, "MatMul" | "Gemm") && is_plain && has_matrix
}

fn runs_in_int8(document: &Document, node: &Node) -> bool {
    let has_f32 = weight(document, node, 1).is_some_and(|tensor| tensor.dtype() == DType::F32);
    has_f32 && (node.callee == "Conv" || is_plain_product(document, node))
}

fn new_node(domain: &str, operator: &str, inputs: &[&str], output: &str, ints: &[(&str, usize)]) -> proto::Node {
    let attribute = |&(name, value): &(&str, usize)| proto::Attribute {
        name: name.into(),
        int: Some(value as i64),
        kind: INT_KIND,
        ..Default::default()
    };
    proto::Node {
        input: inputs.iter().map(|&name| name.into()).collect(),
        output: vec![output.into()],
        op_type: operator.into(),
        domain: domain.into(),
        attribute: ints.iter().map(attribute).collect(),
        ..Default::default()
    }
}

/// What a value has become.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Form {
    Blocks { axis: usize },
    Channels { axis: usize, is_int8: bool },
    Activation,
}

struct Quantizer<'a> {
    document: &'a Document,
    patch: Patch,
    deviations: Vec<Deviation>,
    /// The names that stand for a value in a form.
    converted: HashMap<(&'a str, Form), Vec<String>>,
    names: HashSet<String>,
}

impl<'a> Quantizer<'a> {
    fn run(&mut self, quantization: &Quantization, outputs: &[&String]) -> Result<()> {
        let main = &self.document.main;
        let mut still_read: HashSet<String> = outputs.iter().map(|&name| name.clone()).collect();
        for node in &main.nodes {
            let inputs = match quantization {
                &Quantization::Weights(bits) if is_plain_product(self.document, node) => self.product(node, bits)?,
                Quantization::Weights(_) => self.inputs_of(node, None)?,
                Quantization::Int8(ranges) => self.inputs_of(node, Some(ranges))?,
            };
            still_read.extend(inputs.into_iter().chain(node.subgraphs().flat_map(|body| body.captures.clone())));
        }
        ensure!(!self.deviations.is_empty(), "its main graph has no float weights to quantise");
        let weights = self.deviations.iter().map(|deviation| deviation.name.clone());
        self.patch.dropped_weights = weights.filter(|name| !still_read.contains(name)).collect();
        Ok(())
    }

    fn new_name(&mut self, old: &str, suffix: &str) -> String {
        let mut name = format!("{old}_{suffix}");
        while self.document.main.weights.contains_key(&name) || !self.names.insert(name.clone()) {
            name.push('_');
        }
        name
    }

    fn new_weight(&mut self, old: &str, suffix: &str, tensor: Tensor) -> String {
        let name = self.new_name(old, suffix);
        self.patch.weights.push((name.clone(), tensor));
        name
    }

    fn quantizing_domain(&self) -> &'static str {
        if self.document.opsets.get("").is_some_and(|&opset| opset >= PER_CHANNEL_OPSET) { "" } else { MICROSOFT }
    }

    /// Replaces a product by `MatMulNBits`, and gives the inputs that it still reads.
    fn product(&mut self, node: &'a Node, bits: usize) -> Result<Vec<String>> {
        ensure!(bits == 4 || bits == 8, "weights get 4 or 8 bits, not {bits}");
        let name = &node.inputs[1];
        let tensor = weight(self.document, node, 1).expect("a plain product has one");
        let axis = channel_axis(node, 1, 2);
        let key = (name.as_str(), Form::Blocks { axis });
        if !self.converted.contains_key(&key) {
            let (codes, scales, deviation) = round_blocks(name, &tensor, axis, bits)?;
            let names = vec![self.new_weight(name, "codes", codes), self.new_weight(name, "scales", scales)];
            self.converted.insert(key, names);
            self.deviations.push(deviation);
        }
        let output = &node.outputs[0];
        let bias = node.inputs.get(2).filter(|name| !name.is_empty());
        let product = if bias.is_some() { self.new_name(output, "product") } else { output.clone() };
        let inputs = [&*node.inputs[0], &self.converted[&key][0], &self.converted[&key][1]];
        let shape = tensor.shape();
        let ints = [("K", shape[1 - axis]), ("N", shape[axis]), ("bits", bits), ("block_size", BLOCK)];
        let mut nodes = vec![new_node(MICROSOFT, "MatMulNBits", &inputs, &product, &ints)];
        nodes.extend(bias.map(|bias| new_node("", "Add", &[&product, bias], output, &[])));
        self.patch.before.insert(output.clone(), nodes);
        self.patch.dropped_nodes.insert(output.clone());
        Ok([&node.inputs[0]].into_iter().chain(bias).cloned().collect())
    }

    /// Has a node read the quantised form of each input that has one, and gives what it reads then.
    fn inputs_of(&mut self, node: &'a Node, ranges: Option<&BTreeMap<String, [f32; 2]>>) -> Result<Vec<String>> {
        let mut inputs = node.inputs.clone();
        let Some(own_name) = node.outputs.first().filter(|name| !name.is_empty()) else { return Ok(inputs) };
        let weights = WEIGHTS.iter().find(|(operator, _)| *operator == node.callee).map_or(&[][..], |own| own.1);
        for (position, name) in node.inputs.iter().enumerate() {
            if let Some(tensor) = weight(self.document, node, position).filter(|_| weights.contains(&position)) {
                let is_int8 = ranges.is_some() && position == 1 && runs_in_int8(self.document, node);
                let axis = channel_axis(node, position, tensor.shape().rank());
                inputs[position] = self.channels(name, &tensor, axis, is_int8)?;
            } else if let Some(&range) = ranges.and_then(|ranges| ranges.get(name)) {
                inputs[position] = self.activation(name, range, own_name)?;
            }
        }
        if inputs != node.inputs {
            self.patch.inputs.insert(own_name.clone(), inputs.clone());
        }
        Ok(inputs)
    }

    fn channels(&mut self, name: &'a str, tensor: &Tensor, axis: usize, is_int8: bool) -> Result<String> {
        let key = (name, Form::Channels { axis, is_int8 });
        if let Some(names) = self.converted.get(&key) {
            return Ok(names[0].clone());
        }
        let (codes, scales, deviation) = round_channels(name, tensor, axis)?;
        let codes = self.new_weight(name, "codes", codes);
        let result = self.new_name(name, "rounded");
        if is_int8 {
            let zeros = self.new_weight(name, "zeros", Tensor::zeros(DType::I8, [scales.len()])?);
            let scales = self.new_weight(name, "scales", scales.reshape([scales.len()])?);
            let inputs = [&*codes, &scales, &zeros];
            let node = new_node(self.quantizing_domain(), "DequantizeLinear", &inputs, &result, &[("axis", axis)]);
            self.patch.first.push(node);
        } else {
            // These two take every float type, in every operator set.
            let scales = self.new_weight(name, "scales", scales);
            let floats = self.new_name(name, "floats");
            let to = file::code(tensor.dtype()) as usize;
            self.patch.first.push(new_node("", "Cast", &[&codes], &floats, &[("to", to)]));
            self.patch.first.push(new_node("", "Mul", &[&floats, &scales], &result, &[]));
        }
        self.deviations.push(deviation);
        self.converted.insert(key, vec![result.clone()]);
        Ok(result)
    }

    fn activation(&mut self, name: &'a str, [lowest, highest]: [f32; 2], first_reader: &str) -> Result<String> {
        let key = (name, Form::Activation);
        if let Some(names) = self.converted.get(&key) {
            return Ok(names[0].clone());
        }
        let lowest = lowest.min(0.0);
        let width = highest.max(0.0) - lowest;
        ensure!(width.is_finite(), "{name:?} is not finite for the inputs that it is calibrated on");
        let scale = if (width / 255.0).is_normal() { width / 255.0 } else { 1.0 };
        let zero = self.new_weight(name, "zero", Tensor::scalar((-lowest / scale).round() as u8));
        let scale = self.new_weight(name, "scale", Tensor::scalar(scale));
        let codes = self.new_name(name, "codes");
        let result = self.new_name(name, "rounded");
        let nodes = [
            new_node(self.quantizing_domain(), "QuantizeLinear", &[name, &scale, &zero], &codes, &[]),
            new_node(self.quantizing_domain(), "DequantizeLinear", &[&codes, &scale, &zero], &result, &[]),
        ];
        self.patch.before.entry(first_reader.into()).or_default().extend(nodes);
        self.converted.insert(key, vec![result.clone()]);
        Ok(result)
    }
}

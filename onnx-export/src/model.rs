//! The main graph: its inputs, its outputs and its opsets.

use std::collections::HashMap;

use ferrule_graph::{DType, Error, Graph, RandomState, Result, Size, Source, Tensor};

use crate::control_flow::{Argument, fixed_sizes, output, output_shapes, variants};
use crate::proto::{self, Attribute, Dimension, ValueInfo};
use crate::types::{self, carrier};
use crate::writer::{Name, Shared, Writer};

/// The labels of free sizes. Runtimes take two axes with one label to be equal, so only equal sizes share one.
#[derive(Default)]
struct Labels(HashMap<Vec<Size>, String>);

impl Labels {
    /// `shapes` are those of one port in the variants.
    fn dimensions(&mut self, shapes: &[&[Size]]) -> Vec<Dimension> {
        let mut dimensions = Vec::new();
        for (axis, value) in fixed_sizes(shapes).into_iter().enumerate() {
            let sizes: Vec<Size> = shapes.iter().map(|shape| shape[axis].clone()).collect();
            dimensions.push(Dimension { value, label: if value.is_some() { None } else { Some(self.of(sizes)) } });
        }
        dimensions
    }

    /// The label of the size that is each of `sizes` in its variant.
    fn of(&mut self, sizes: Vec<Size>) -> String {
        let mut label = sizes.iter().find(|size| size.known().is_none()).map(Size::to_string).unwrap_or_default();
        while !self.0.contains_key(&sizes) && (label.is_empty() || self.0.values().any(|taken| *taken == label)) {
            label = format!("{label}_{}", self.0.len());
        }
        self.0.entry(sizes).or_insert(label).clone()
    }
}

/// An input of some variants, with its shape in each of those.
struct Input<'g> {
    name: &'g str,
    dtype: DType,
    shapes: Vec<&'g [Size]>,
}

fn inputs(variants: &[Graph]) -> Vec<Input<'_>> {
    let mut inputs: Vec<Input<'_>> = Vec::new();
    let mut positions = HashMap::new();
    for graph in variants {
        for (own, (name, node)) in graph.inputs().enumerate() {
            let position = *positions.entry(name).or_insert(inputs.len());
            if position == inputs.len() {
                inputs.push(Input { name, dtype: node.dtype(), shapes: Vec::new() });
            }
            inputs[position].shapes.push(graph.declared_shape(own));
        }
    }
    inputs
}

/// The model without its initialisers, and those.
pub(crate) fn translate(source: &dyn Source) -> Result<(proto::Model, Vec<(String, Tensor)>)> {
    let variants = variants(source)?;
    let first = &variants[0];
    let ports = inputs(&variants);
    let mut shared = Shared::default();
    // An output may have the name of an input only if it is that input.
    let is_passed_on = |name: &str, position: usize| {
        variants.iter().all(|graph| graph.inputs().any(|(own, input)| own == name && input == output(graph, position)))
    };
    let own_outputs = first.outputs().enumerate().filter(|&(position, (name, _))| !is_passed_on(name, position));
    for name in ports.iter().map(|port| port.name).chain(own_outputs.map(|(_, (name, _))| name)) {
        if name.is_empty() || !shared.reserved.insert(name.into()) {
            return Err(Error::Invalid(format!(
                "ONNX needs a name of its own for each input and output, and {name:?} is none"
            )));
        }
    }

    let writer = Writer::new(&shared);
    let mut labels = Labels::default();
    let mut inputs = Vec::new();
    let mut arguments = Vec::new();
    for Input { name, dtype, shapes } in ports {
        let is_optional = shapes.len() < variants.len() && name != RandomState::INPUT;
        let value = if name == RandomState::INPUT {
            writer.random_state()
        } else if is_optional {
            let sizes = fixed_sizes(&shapes).into_iter().map(|value| Dimension { value, label: None }).collect();
            inputs.push(ValueInfo::new(name, writer.type_code(dtype), sizes).optional());
            name.into()
        } else {
            inputs.push(ValueInfo::new(name, writer.type_code(dtype), labels.dimensions(&shapes)));
            writer.retype(name, dtype, carrier(dtype))
        };
        arguments.push(Argument { name: name.into(), value, is_optional });
    }
    let results = writer.call(&variants, &arguments, variants.len() > 1)?;
    let mut outputs = Vec::new();
    for (position, ((name, node), result)) in first.outputs().zip(results).enumerate() {
        if !is_passed_on(name, position) {
            writer.push(
                "Identity",
                &[&writer.retype(&result, carrier(node.dtype()), node.dtype())],
                Vec::new(),
                &[name.into()],
            );
        }
        let sizes = labels.dimensions(&output_shapes(&variants, position));
        outputs.push(ValueInfo::new(name, writer.type_code(node.dtype()), sizes));
    }
    let graph = writer.finish(inputs, outputs);

    let version = shared.opset.get().max(types::BASE_OPSET);
    let mut opsets = vec![proto::Opset { domain: String::new(), version }];
    if shared.uses_microsoft.get() {
        opsets.push(proto::Opset { domain: "com.microsoft".into(), version: 1 });
    }
    let model = proto::Model {
        // Opset 21 came with version 10 of the format, and each of 23 to 25 with another.
        ir_version: (version - 12).max(10),
        producer_name: "ferrule".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph,
        opsets,
    };
    let mut initializers: Vec<_> = shared.initializers.into_inner().into_iter().collect();
    initializers.sort_by_key(|(_, (position, _))| *position);
    Ok((model, initializers.into_iter().map(|(tensor, (_, name))| (name, tensor)).collect()))
}

impl Writer<'_> {
    /// Three words that the runtime draws anew in each call.
    fn random_state(&self) -> Name {
        let attributes = vec![
            Attribute::of_int("dtype", self.type_code(DType::F64).into()),
            Attribute::of_float("high", u32::MAX as f32),
            Attribute::of_ints("shape", [3]),
        ];
        self.retype(&self.op_with("RandomUniform", &[], attributes), DType::F64, carrier(DType::U32))
    }
}

//! Ports that are maps. Only the operators of classical models make or read one, and their attributes name its keys.
//! So a map is a tensor with a position for each key, and its port [has the keys](Port::keys).

use ferrule_graph::{DType, Dim, Port, Result, Tensor};

use super::{Attribute, Body, Node};

/// What a port's type is called while its keys are not known.
pub(super) const TYPE_NAME: &str = "map";

/// The most keys that a sparse `CastMap` may have.
const MAX_KEYS: i64 = 1 << 24;

/// Gives each map among the ports its keys, if a node names them.
pub(super) fn resolve(body: &mut Body) -> Result<()> {
    let inputs = body.inputs.iter_mut().map(|declared| (declared, true));
    for (declared, is_input) in inputs.chain(body.outputs.iter_mut().map(|declared| (declared, false))) {
        if declared.unsupported_type.as_deref() != Some(TYPE_NAME) {
            continue;
        }
        let port = &mut declared.port;
        let Some(keys) = if is_input { keys_read(&body.nodes, port) } else { keys_made(&body.nodes, &port.name) }?
        else {
            continue;
        };
        let columns = if keys.is_empty() { Dim::Free(String::new()) } else { Dim::Fixed(keys.len()) };
        port.shape = Some(if is_input { vec![columns] } else { vec![Dim::Free(String::new()), columns] }.into());
        port.sequence = false;
        port.keys = Some(keys);
        declared.unsupported_type = None;
    }
    Ok(())
}

/// The keys of an output.
fn keys_made<'a>(nodes: &'a [Node], mut name: &'a String) -> Result<Option<Tensor>> {
    for node in nodes.iter().rev() {
        match (node.callee.as_str(), node.inputs.first()) {
            _ if !node.outputs.contains(name) => {}
            ("Identity", Some(input)) => name = input,
            ("ai.onnx.ml.ZipMap", _) => return listed_keys(node),
            _ => break,
        }
    }
    Ok(None)
}

/// The keys of an input, on which all its readers must agree.
fn keys_read(nodes: &[Node], port: &Port) -> Result<Option<Tensor>> {
    let keys_of = |node: &Node| match node.callee.as_str() {
        "ai.onnx.ml.DictVectorizer" if !port.sequence => listed_keys(node),
        "ai.onnx.ml.CastMap" if !port.sequence => {
            let attribute = |name: &str| node.attributes.iter().find(|(own, _)| own == name).map(|(_, value)| value);
            let count = match (attribute("map_form"), attribute("max_map")) {
                (Some(Attribute::Text(form)), Some(&Attribute::Int(count @ 1..=MAX_KEYS))) if form == "SPARSE" => count,
                (Some(Attribute::Text(form)), _) if form != "DENSE" => return Ok(None),
                _ => 0,
            };
            Ok(Some(Tensor::from_fn(DType::I64, [count as usize], |key| key as i64)?))
        }
        _ => Ok(None),
    };
    let mut all =
        nodes.iter().filter(|node| node.inputs.contains(&port.name)).map(keys_of).collect::<Result<Vec<_>>>()?;
    all.dedup();
    Ok(if all.len() == 1 { all.remove(0) } else { None })
}

/// The one list among a node's attributes that is not empty.
fn listed_keys(node: &Node) -> Result<Option<Tensor>> {
    for (_, attribute) in &node.attributes {
        match attribute {
            Attribute::Ints(keys) if !keys.is_empty() => return Ok(Some(Tensor::vector(keys.clone()))),
            Attribute::Texts(keys) if !keys.is_empty() => return Ok(Some(Tensor::from_strings([keys.len()], keys)?)),
            _ => {}
        }
    }
    Ok(None)
}

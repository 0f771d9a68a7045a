//! Seeded inputs that a model accepts, for timing it.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap, HashSet};

use ferrule_runtime::graph::{DType, Graph, Node, Op, Port, Shape, Source, Tensor};
use ferrule_runtime::{Error, Result, tensor_core};

use super::sizes::DynamicSizes;
use super::{Inputs, Ports, Role};

/// Adds to `given` a seeded random tensor for each input that has one of `shapes`, or is required.
///
/// A dynamic axis takes the size of a known axis with the same label. Failing that, its size is 1 for a batch, 0 for
/// a decoder's KV cache, 224 for an image's side and 128 for anything else.
///
/// Floats lie in [0, 1). Integers that index a table lie within it, and others are 0 or 1, except that the usual
/// names get what they mean: a `mask` is all ones, `position`s count up, and `length`s are the sequence's length.
/// A sequence gets the items `name[i]` that have a shape, or else one.
pub fn random(model: &dyn Source, shapes: &[(String, Shape)], mut given: Inputs) -> Result<Inputs> {
    let signature = model.signature();
    let ports = Ports::of(&signature);
    let mut known = BTreeMap::new();
    let given_shapes = given.iter().map(|(name, tensor)| (name.clone(), tensor.shape().clone()));
    for (name, shape) in shapes.iter().cloned().chain(given_shapes) {
        let name = ports.full_name(&name)?;
        if let Some(other) = known.get(&name)
            && *other != shape
        {
            return Err(Error::Input(format!("input {name:?} has the shape {shape}, but {other} was asked for")));
        }
        known.insert(name, shape);
    }
    let sizes = DynamicSizes::new(&signature.inputs, &known);
    let graph = LazyCell::new(|| model.graph(None).ok());
    let mut by_port = HashMap::<&str, Vec<(String, Shape)>>::new();
    for (name, shape) in known {
        by_port.entry(&ports.get(&name)?.name).or_default().push((name, shape));
    }
    let present: HashSet<String> = given.iter().map(|(name, _)| name.clone()).collect();
    for port in &signature.inputs {
        let mut missing = by_port.remove(&*port.name).unwrap_or_default();
        if missing.is_empty() && !port.optional {
            missing.push((ports.full_name(&port.name)?, sizes.shape(port)?));
        }
        missing.retain(|(name, _)| !present.contains(name));
        for (name, shape) in missing {
            let rows = || table_rows(graph.as_ref()?, &name);
            let tensor = fill(port, shape, &sizes, given.len() as u64, rows);
            let tensor = tensor.map_err(|error| Error::Input(format!("input {name:?}: {error}")))?;
            given.push((name, tensor));
        }
    }
    Ok(given)
}

fn fill(
    port: &Port,
    shape: Shape,
    sizes: &DynamicSizes<'_>,
    seed: u64,
    table_rows: impl FnOnce() -> Option<u64>,
) -> tensor_core::Result<Tensor> {
    let dtype = port.dtype.unwrap_or(DType::F32);
    let row = shape.last().copied().unwrap_or(1);
    let noise = |index: usize| split_mix(seed << 48 ^ index as u64);
    match Role::of(&port.name, dtype) {
        _ if dtype == DType::String => {
            Tensor::from_strings(&shape, (0..shape.elements()).map(|index| (noise(index) % 100).to_string()))
        }
        Some(Role::Mask) => Tensor::from_fn(dtype, shape, |_| 1i64),
        Some(Role::Positions) => Tensor::from_fn(dtype, shape, |index| (sizes.past + index % row) as i64),
        Some(Role::Lengths) => Tensor::from_fn(dtype, shape, |_| sizes.sequence as i64),
        None if dtype.is_float() => Tensor::from_fn(dtype, shape, |i| (noise(i) >> 40) as f64 / f64::from(1 << 24)),
        None if dtype == DType::Bool => Tensor::zeros(dtype, shape),
        None => {
            let limit = table_rows().unwrap_or(2).clamp(1, 1 << (dtype.bits() - 1).min(31));
            Tensor::from_fn(dtype, shape, |index| (noise(index) % limit) as i64)
        }
    }
}

/// The output of the SplitMix64 generator after `step` steps.
fn split_mix(step: u64) -> u64 {
    let x = step.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// The length of the shortest embedding table that the input indexes, directly or through views and casts.
fn table_rows(graph: &Graph, name: &str) -> Option<u64> {
    let (_, input) = graph.inputs().find(|(input, _)| *input == name)?;
    let is_input = |mut node: Node<'_>| {
        while matches!(node.op(), Op::View(_)) || node.op().name() == "Cast" {
            node = node.input(0);
        }
        node.value() == input.value()
    };
    let rows = graph.nodes().filter_map(|node| match node.op() {
        Op::Gather { axis } if is_input(node.input(1)) => Some(node.input(0).shape()[*axis].known().unwrap_or(1)),
        _ => None,
    });
    rows.min().map(i64::unsigned_abs)
}

#[cfg(test)]
mod tests {
    use ferrule_runtime::graph::{Builder, shape};

    use super::*;

    /// A decoder's inputs, with a vocabulary of 50.
    fn decoder() -> Graph {
        let g = Builder::new();
        let batch = g.symbol("batch");
        let new = g.symbol("sequence");
        let ids = g.input("input_ids", DType::I32, shape![batch.clone(), new.clone()]).unwrap();
        g.input("attention_mask", DType::I64, shape![batch.clone(), g.symbol("total")]).unwrap();
        g.input("position_ids", DType::I64, shape![batch.clone(), new]).unwrap();
        g.input("cache", DType::F32, shape![batch, 2, g.symbol("past"), 4]).unwrap();
        let table = g.constant(Tensor::zeros(DType::F32, [50, 8]).unwrap());
        g.output("rows", table.gather(0, ids.cast(DType::I64).unwrap()).unwrap()).unwrap();
        g.finish()
    }

    fn shapes(inputs: &Inputs) -> Vec<Vec<usize>> {
        inputs.iter().map(|(_, tensor)| tensor.shape().to_vec()).collect()
    }

    #[test]
    fn defaults_are_valid_and_repeatable() {
        let inputs = random(&decoder(), &[], Vec::new()).unwrap();
        assert_eq!(shapes(&inputs), [&[1, 128][..], &[1, 128], &[1, 128], &[1, 2, 0, 4]]);
        let ids = inputs[0].1.to_vec::<i32>().unwrap();
        assert!(ids.iter().all(|id| (0..50).contains(id)) && ids.iter().any(|&id| id > 40), "{ids:?}");
        assert_eq!(inputs[1].1.to_vec::<i64>().unwrap(), [1; 128]);
        assert_eq!(inputs, random(&decoder(), &[], Vec::new()).unwrap());
    }

    #[test]
    fn other_inputs_follow_the_known_shapes() {
        let ids = vec![("input_ids".to_string(), Tensor::zeros(DType::I32, [2, 3]).unwrap())];
        let inputs = random(&decoder(), &[("cache".into(), [2, 2, 5, 4].into())], ids.clone()).unwrap();
        assert_eq!(shapes(&inputs), [&[2, 3][..], &[2, 8], &[2, 3], &[2, 2, 5, 4]]);
        assert_eq!(inputs[0], ids[0]);
        assert_eq!(inputs[2].1.to_vec::<i64>().unwrap(), [5, 6, 7, 5, 6, 7]);
        assert!(inputs[3].1.to_vec::<f32>().unwrap().iter().all(|x| (0.0..1.0).contains(x)));

        let clash = random(&decoder(), &[("input_ids".into(), [1, 3].into())], ids).unwrap_err();
        assert!(clash.to_string().contains("[2, 3], but [1, 3] was asked for"), "{clash}");
    }
}

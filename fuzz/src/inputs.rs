//! Inputs for a model whose signature the fuzzer has changed.

use ferrule_runtime::graph::{DType, Dim, Example, Port, Scalar, Shape, Signature, Tensor};

/// Larger inputs take time and find nothing more.
const MAX_ELEMENTS: usize = 1 << 16;

/// Inputs that fit `signature`, with the sizes and values of those that are `given` as far as they can have them.
/// Each free size is `free` instead, if there is one.
pub(crate) fn fitting(signature: &Signature, given: &Example, free: Option<usize>) -> Option<Example> {
    let mut inputs = Example::new();
    for port in &signature.inputs {
        let names = if port.sequence { vec![port.item(0), port.item(1)] } else { vec![port.name.clone()] };
        for name in names.into_iter().filter(|name| !port.optional || given.contains_key(name)) {
            let tensor = tensor(port, given.get(&name), free)?;
            inputs.insert(name, tensor);
        }
    }
    Some(inputs)
}

fn tensor(port: &Port, given: Option<&Tensor>, free: Option<usize>) -> Option<Tensor> {
    let dtype = port.dtype.or(given.map(Tensor::dtype)).unwrap_or(DType::F32);
    let size = |(axis, dim): (usize, &Dim)| match dim {
        Dim::Fixed(size) => *size,
        _ => free.or(given.and_then(|given| given.shape().get(axis).copied())).unwrap_or(3),
    };
    let declared = port.shape.as_ref().map(|dims| dims.iter().enumerate().map(size).collect());
    let shape: Shape = declared.or(given.map(|given| given.shape().clone())).unwrap_or([2, 3].into());
    let element = |index: usize| match given.filter(|given| !given.is_empty()) {
        Some(given) => given.at(index % given.len()),
        None => Scalar::Int([1, 0, 2, 1, 3][index % 5]),
    };
    if shape.elements() > MAX_ELEMENTS {
        return None;
    }
    Tensor::from_fn(dtype, shape, element).ok()
}

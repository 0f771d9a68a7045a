//! Tiny ONNX models and tensors, written field by field.

use ferrule_api::{DType, Tensor};

fn varint(value: u64) -> Vec<u8> {
    if value < 0x80 { vec![value as u8] } else { [vec![value as u8 | 0x80], varint(value >> 7)].concat() }
}

fn integer(field: u64, value: i64) -> Vec<u8> {
    [varint(field << 3), varint(value as u64)].concat()
}

fn bytes(field: u64, value: impl AsRef<[u8]>) -> Vec<u8> {
    [&varint(field << 3 | 2), &varint(value.as_ref().len() as u64), value.as_ref()].concat()
}

/// A `TensorProto` of `f32` or `i64`.
pub(crate) fn tensor(name: &str, tensor: &Tensor) -> Vec<u8> {
    let dims = tensor.shape().iter().flat_map(|&size| integer(1, size as i64)).collect();
    [dims, integer(2, if tensor.dtype() == DType::F32 { 1 } else { 7 }), bytes(8, name), bytes(9, tensor.bytes())]
        .concat()
}

/// A `ValueInfoProto` of floats, with space-separated sizes or labels.
fn value(name: &str, dims: &str) -> Vec<u8> {
    let dim = |dim: &str| bytes(1, dim.parse().map_or_else(|_| bytes(2, dim), |size| integer(1, size)));
    let shape: Vec<u8> = dims.split(' ').flat_map(dim).collect();
    [bytes(1, name), bytes(2, bytes(1, [integer(1, 1), bytes(2, shape)].concat()))].concat()
}

/// A `SequenceProto` of tensors.
pub(crate) fn sequence(items: &[Tensor]) -> Vec<u8> {
    [bytes(1, "sequence"), integer(2, 1), items.iter().flat_map(|item| bytes(3, tensor("", item))).collect()].concat()
}

/// A `ValueInfoProto` of a sequence of floats.
fn sequence_value(name: &str) -> Vec<u8> {
    [bytes(1, name), bytes(2, bytes(4, bytes(1, bytes(1, integer(1, 1)))))].concat()
}

// The fields of a graph.

fn input(name: &str, dims: &str) -> Vec<u8> {
    bytes(11, value(name, dims))
}

fn output(name: &str, dims: &str) -> Vec<u8> {
    bytes(12, value(name, dims))
}

fn sizes(name: &str, sizes: &[i64]) -> Vec<u8> {
    bytes(5, tensor(name, &Tensor::vector(sizes.to_vec())))
}

/// A node that is named after its output.
fn node_with(operator: &str, inputs: &str, output: &str, attribute: Vec<u8>) -> Vec<u8> {
    let inputs = inputs.split(' ').flat_map(|name| bytes(1, name)).collect();
    bytes(1, [inputs, bytes(2, output), bytes(3, format!("make_{output}")), bytes(4, operator), attribute].concat())
}

fn node(operator: &str, inputs: &str, output: &str) -> Vec<u8> {
    node_with(operator, inputs, output, Vec::new())
}

fn model(graph: &[Vec<u8>]) -> Vec<u8> {
    [integer(1, 8), bytes(7, graph.concat()), bytes(8, integer(2, 17))].concat()
}

/// `y = operator(x)` of three floats.
pub(crate) fn unary(operator: &str) -> Vec<u8> {
    model(&[input("x", "3"), node(operator, "x", "y"), output("y", "3")])
}

/// A copy of an image whose channels come last.
pub(crate) fn channels_last() -> Vec<u8> {
    model(&[input("x", "n height width 3"), node("Identity", "x", "y"), output("y", "n height width 3")])
}

/// A `Relu` whose input, output, node and size are all called after `name`, which has no space.
pub(crate) fn named_after(name: &str) -> Vec<u8> {
    let [x, y] = ["x", "y"].map(|port| format!("{name}{port}"));
    model(&[input(&x, name), node("Relu", &x, &y), output(&y, name)])
}

/// Two inputs and two outputs of `n` × 2 floats.
pub(crate) fn sum_and_product() -> Vec<u8> {
    let ports = [input("a", "n 2"), input("b", "n 2"), output("sum", "n 2"), output("product", "n 2")];
    model(&[ports.concat(), node("Add", "a b", "sum"), node("Mul", "a b", "product")])
}

/// `longer` is the sequence `list` with the tensor `x` at its end.
pub(crate) fn append() -> Vec<u8> {
    let ports = [bytes(11, sequence_value("list")), input("x", "n"), bytes(12, sequence_value("longer"))];
    model(&[ports.concat(), node("SequenceInsert", "list x", "longer")])
}

/// `y` is `x` in the shape of the input `shape`, which is a list of any length.
pub(crate) fn reshape_to_input() -> Vec<u8> {
    let list = [bytes(1, "shape"), bytes(2, bytes(1, [integer(1, 7), bytes(2, bytes(1, bytes(2, "rank")))].concat()))];
    let any = [bytes(1, "y"), bytes(2, bytes(1, integer(1, 1)))];
    model(&[input("x", "n"), bytes(11, list.concat()), node("Reshape", "x shape", "y"), bytes(12, any.concat())])
}

/// Two operators that do not exist.
pub(crate) fn unknown_operators() -> Vec<u8> {
    model(&[input("x", "3"), node("Frobnicate", "x", "t"), node("Twiddle", "t", "y"), output("y", "3")])
}

/// `y = x + w` of three floats, with `w` in the file `weights.bin`.
pub(crate) fn external_weights() -> Vec<u8> {
    let location = bytes(13, [bytes(1, "location"), bytes(2, "weights.bin")].concat());
    let weights = bytes(5, [integer(1, 3), integer(2, 1), bytes(8, "w"), location, integer(14, 1)].concat());
    model(&[input("x", "3"), weights, node("Add", "x w", "y"), output("y", "3")])
}

/// A pixel shuffle from 4 × 2 × 2 to 1 × 4 × 4, with those sizes inside its Reshapes.
pub(crate) fn fixed_pixel_shuffle() -> Vec<u8> {
    let order = [0, 1, 4, 2, 5, 3].map(|axis| integer(8, axis)).concat();
    model(&[
        input("x", "batch 4 2 2"),
        sizes("split", &[-1, 1, 2, 2, 2, 2]),
        sizes("joined", &[-1, 1, 4, 4]),
        node("Reshape", "x split", "blocks"),
        node_with("Transpose", "blocks", "mixed", bytes(5, [bytes(1, "perm"), order, integer(20, 7)].concat())),
        node("Reshape", "mixed joined", "y"),
        output("y", "batch 1 4 4"),
    ])
}

/// A Reshape that holds for six elements only.
pub(crate) fn fixed_reshape() -> Vec<u8> {
    model(&[input("x", "6"), sizes("grid", &[2, 3]), node("Reshape", "x grid", "y"), output("y", "2 3")])
}

"""Files to refuse. No case's name contains its word, so quoting the path is not enough."""

from __future__ import annotations

import io
import pickle
import zipfile
from collections.abc import Sequence

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    numpy_helper,
)

from .build import (
    FLOAT,
    BadFile,
    Dims,
    f32,
    i64,
    info,
    make_external,
    make_model,
    node,
)

BAD_INPUT = f32([1, 2, 3, 4])


def small_model(nodes: Sequence[NodeProto], *weights: TensorProto, opset: int = 17, result: Dims = (4,)) -> bytes:
    """A model from x, four floats, to y."""
    graph = helper.make_graph(nodes, "main", [info("x", [4])], [info("y", result)], weights)
    return bytes(make_model(graph, opset).SerializeToString())


def wire_field(number: int, payload: bytes) -> bytes:
    """A length-delimited protobuf field, for messages too deep for the protobuf library."""
    header = bytearray([number << 3 | 2])
    length = len(payload)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + payload


def download_cut_short() -> BadFile:
    """A file that ends in the middle of its weights is reported as truncated."""
    w = numpy_helper.from_array(np.ones((4, 64), np.float32), "w")
    whole = small_model([node("MatMul", "x w", "y")], w, result=[64])
    return BadFile(whole[: len(whole) // 2], "truncated")


def zero_bytes() -> BadFile:
    """An empty file is reported as such, although protobuf reads it as a valid message."""
    return BadFile(b"", "empty")


def pointer_file() -> BadFile:
    """A Git LFS pointer is recognised."""
    return BadFile(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize 14000000\n".encode(), "lfs"
    )


def web_page() -> BadFile:
    """An HTML page saved in place of the model is recognised."""
    return BadFile(b"\n<!DOCTYPE html>\n<html><head><title>Sign in</title></head><body></body></html>\n", "html")


def training_checkpoint() -> BadFile:
    """A PyTorch zip checkpoint is recognised."""
    members = {"data.pkl": pickle.dumps({}, 2), "byteorder": b"little", "data/0": bytes(16), "version": b"3\n"}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
    return BadFile(buffer.getvalue(), "pytorch")


def external_file_missing() -> BadFile:
    """A missing data file is named."""
    w = numpy_helper.from_array(BAD_INPUT, "w")
    make_external(w, location="weights.bin", offset=0, length=16)
    return BadFile(small_model([node("Add", "x w", "y")], w), "weights.bin")


def external_file_outside_folder() -> BadFile:
    """A data file outside the model's folder is named and not read, even though it exists."""
    w = numpy_helper.from_array(BAD_INPUT, "w")
    data = make_external(w, location="../neighbour.bin", offset=0, length=16)
    return BadFile(small_model([node("Add", "x w", "y")], w), "neighbour.bin", {"../neighbour.bin": data})


def unknown_operator() -> BadFile:
    """An unknown operator is named."""
    return BadFile(small_model([node("Frobnicate", "x", "y")]), "frobnicate")


def from_the_future() -> BadFile:
    """An opset newer than any supported one is refused, even if the operators look familiar."""
    return BadFile(small_model([node("Relu", "x", "y")], opset=999), "opset")


def nodes_feed_each_other() -> BadFile:
    """A cycle is reported as a cycle."""
    return BadFile(small_model([node("Add", "x b", "a"), node("Relu", "a", "b"), node("Neg", "b", "y")]), "cycle")


def undefined_input() -> BadFile:
    """A value that nothing defines is named."""
    return BadFile(small_model([node("Add", "x ghost_value", "y")]), "ghost_value")


def raw_data_too_short() -> BadFile:
    """A tensor with fewer bytes than its dimensions need is named."""
    w = TensorProto(name="stunted_weight", data_type=FLOAT, dims=[4], raw_data=bytes(12))
    return BadFile(small_model([node("Add", "x stunted_weight", "y")], w), "stunted_weight")


def element_count_overflows() -> BadFile:
    """A tensor is named whose element count wraps round in 64 bits to fit its data."""
    w = TensorProto(name="vast_weight", data_type=FLOAT, dims=[2**62 + 1, 4], raw_data=bytes(16))
    return BadFile(small_model([node("Add", "x vast_weight", "y")], w, result=[None, 4]), "vast_weight")


def petabyte_fill() -> BadFile:
    """A petabyte result gives an error that names the operator, not an abort."""
    shape = numpy_helper.from_array(i64([2**23, 2**23, 4]), "shape")
    nodes = [node("ConstantOfShape", "shape", "zeros"), node("Add", "zeros x", "y")]
    return BadFile(small_model(nodes, shape, result=[None, None, 4]), "constantofshape")


def subgraphs_200_deep() -> BadFile:
    """Subgraphs nested 200 deep meet a nesting limit before they exhaust the stack."""

    def leaf(name: str) -> GraphProto:
        return helper.make_graph([node("Neg", "x", name)], name, [], [info(name, [4])])

    graph = leaf("v200").SerializeToString()
    for depth in reversed(range(200)):
        name = f"v{depth}"
        then_branch = AttributeProto(name="then_branch", type=AttributeProto.GRAPH).SerializeToString()
        then_branch += wire_field(AttributeProto.G_FIELD_NUMBER, graph)
        choice = node("If", "always", name, else_branch=leaf(f"else{depth}")).SerializeToString()
        choice += wire_field(NodeProto.ATTRIBUTE_FIELD_NUMBER, then_branch)
        shell = helper.make_graph([], name, [], [info(name, [4])])
        if depth == 0:
            shell.input.append(info("x", [4]))
            shell.initializer.append(numpy_helper.from_array(np.array(True), "always"))
        graph = wire_field(GraphProto.NODE_FIELD_NUMBER, choice) + shell.SerializeToString()
    header = ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 17)]).SerializeToString()
    return BadFile(header + wire_field(ModelProto.GRAPH_FIELD_NUMBER, graph), "nest")


CASES = [
    download_cut_short,
    zero_bytes,
    pointer_file,
    web_page,
    training_checkpoint,
    external_file_missing,
    external_file_outside_folder,
    unknown_operator,
    from_the_future,
    nodes_feed_each_other,
    undefined_input,
    raw_data_too_short,
    element_count_overflows,
    petabyte_fill,
    subgraphs_200_deep,
]

"""Operators and graphs with attributes, shapes and opsets drawn at random, and ONNX Runtime's results for them."""

from . import fused, graphs, layers, quantized, tensors
from .sampling import Maker, case_of

MAKERS: list[Maker] = [*tensors.MAKERS, *layers.MAKERS, *quantized.MAKERS, *fused.MAKERS, graphs.network]

__all__ = ["MAKERS", "case_of"]

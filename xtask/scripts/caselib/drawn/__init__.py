"""Single operators with attributes, shapes and opsets drawn at random, and ONNX Runtime's results for them."""

from . import fused, layers, quantized, tensors
from .trial import case_of

MAKERS = [*tensors.MAKERS, *layers.MAKERS, *quantized.MAKERS, *fused.MAKERS]

__all__ = ["MAKERS", "case_of"]

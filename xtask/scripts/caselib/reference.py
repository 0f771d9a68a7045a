"""Operators in plain numpy, for the expected outputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .build import Array


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0.0, -x.astype(np.float64))))


def softmax(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    powers = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def standardise(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    wide = x.astype(np.float64)
    return np.asarray((wide - wide.mean(axis, keepdims=True)) / np.sqrt(wide.var(axis, keepdims=True) + 1e-5))


def pad2d(x: Array, pads: Sequence[int], value: float = 0.0) -> Array:
    """Pads the last two axes of an NCHW array by (top, left, bottom, right)."""
    return np.pad(x, [(0, 0), (0, 0), (pads[0], pads[2]), (pads[1], pads[3])], constant_values=value)


def windows(x: Array, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int] = (1, 1)) -> Array:
    """The sliding windows of an NCHW array, as [N, C, out H, out W, kernel H, kernel W]."""
    span = tuple((size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True))
    view = sliding_window_view(x, (1, 1, *span))[:, :, :, :, 0, 0]
    return view[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]


def conv2d(
    x: Array,
    w: Array,
    pads: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
) -> Array:
    patches = windows(pad2d(x.astype(np.float64), pads), w.shape[2:], strides, dilations)
    pairs = zip(np.split(patches, group, axis=1), np.split(w, group), strict=True)
    return np.concatenate([np.einsum("nchwij,mcij->nmhw", p, k) for p, k in pairs], axis=1)

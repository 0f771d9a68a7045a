"""Copies a feed whose memory a tensor cannot share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def dense(value: Any, declared: np.dtype[Any] | None) -> NDArray[Any]:
    """A contiguous, aligned array. Python's numbers take the declared type; whatever has a type keeps it."""
    array = np.asarray(value)
    if declared is not None and not hasattr(value, "dtype") and array.dtype.kind in "biuf":
        given = array
        with np.errstate(invalid="ignore"):
            array = given.astype(declared)
        if declared.kind in "biu" and not np.array_equal(array, given):
            raise ValueError(f"{declared} cannot hold these values")
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A"])

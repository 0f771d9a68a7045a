"""Converts what a tensor cannot share its memory with: scattered arrays, strings, maps and shapes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InputError


def dense(value: Any, declared: np.dtype[Any] | None) -> NDArray[Any]:
    """A contiguous, aligned array. Python's numbers take the declared type; whatever has a type keeps it."""
    array = np.asarray(value)
    if declared is not None and not hasattr(value, "dtype") and array.dtype.kind in "biuf":
        given = array
        with np.errstate(invalid="ignore"):
            array = given.astype(declared)
        if declared.kind in "biu" and not np.array_equal(array, given):
            raise ValueError(f"{declared} cannot hold these values")
    if array.dtype.kind in "OUST":
        array = array.astype(object)
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A"])


def strings(array: NDArray[Any]) -> list[str]:
    """The elements of an array of strings. Bytes are read as UTF-8."""
    texts: list[str] = []
    for item in array.ravel().tolist():
        if not isinstance(item, (str, bytes)):
            raise TypeError(f"an array of objects must hold strings, not {type(item).__name__}")
        texts.append(item.decode() if isinstance(item, bytes) else item)
    return texts


def of_strings(texts: list[str], shape: list[int]) -> NDArray[np.object_]:
    """An array of Python's strings."""
    return np.array(texts, dtype=object).reshape(shape)


def map_values(mapping: Mapping[Any, Any], keys: NDArray[Any], holds_strings: bool) -> list[Any]:
    """The value of each key, where a missing one is zero or empty. Without keys, all values by ascending key."""
    return [mapping.get(key, "" if holds_strings else 0) for key in keys.tolist() or sorted(mapping)]


def maps(rows: NDArray[Any], keys: NDArray[Any]) -> list[dict[Any, Any]]:
    """One map for each row."""
    names = keys.tolist()
    return [dict(zip(names, row, strict=True)) for row in rows.tolist()]


def sizes(shape: Iterable[Any]) -> list[int]:
    """A shape as Python's integers."""
    try:
        numbers = [operator.index(size) for size in shape]
    except TypeError:
        raise InputError(f"a shape must hold integers, unlike {shape!r}") from None
    if not all(0 <= size < 2**63 for size in numbers):
        raise InputError(f"a size of {numbers} is negative or too large")
    return numbers

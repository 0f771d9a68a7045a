"""Models of one operator each, at realistic sizes.

A family is a function of a scale that yields its cases. At scale 1 a case moves some 400,000 elements or does as much
work, and its work grows in proportion to the scale.
"""

from __future__ import annotations

from collections.abc import Iterator

from . import classical, elementwise, layers, movement, selection
from .case import Case


def cases(scale: float) -> Iterator[Case]:
    for module in (elementwise, movement, selection, layers, classical):
        for family in module.FAMILIES:
            yield from family(scale)

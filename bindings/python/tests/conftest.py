"""Tests that take `device` run on the CPU and on Vulkan. `-k "not vulkan"` leaves out those that need a driver."""

from __future__ import annotations

import pytest


@pytest.fixture(params=["cpu", "vulkan"])
def device(request: pytest.FixtureRequest) -> str:
    return str(request.param)

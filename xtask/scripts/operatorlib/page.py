"""The table of the operators' costs."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from .case import Case
from .cost import Cost

# A cost is a cliff if it is this many times the peer's, and more than the slack above it.
CLIFF = 2
SLACK_MS = 0.02
SLACK_MIB = 20


@dataclass(frozen=True)
class Row:
    """Each pair is at scale 1 and at scale 10."""

    case: Case
    ours: Sequence[Cost]
    theirs: Sequence[Cost]
    traffic_ms: float  # what moving the larger case's operands and results takes outside the caches

    @property
    def time_ratios(self) -> list[float]:
        return [ours.ms / theirs.ms for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    def cliffs(self) -> list[str]:
        pairs = list(zip(self.ours, self.theirs, strict=True))
        expected_ms = max(self.case.growth * self.ours[0].ms, self.traffic_ms)
        found = {
            "time": any(ours.ms > CLIFF * theirs.ms + SLACK_MS for ours, theirs in pairs),
            "memory": any(ours.mib > CLIFF * theirs.mib + SLACK_MIB for ours, theirs in pairs),
            "growth": self.ours[1].ms > CLIFF * expected_ms + SLACK_MS,
        }
        return [name for name, is_found in found.items() if is_found]

    def line(self) -> str:
        small, large = self.time_ratios
        ours, theirs = self.ours[1], self.theirs[1]
        return (
            f"| {self.case.op} | {self.case.label} | {self.ours[0].ms:.3f} | {small:.2f} | {ours.ms:.2f} | {large:.2f} "
            f"| {ours.first_ms:.0f} / {theirs.first_ms:.0f} | {ours.mib:.0f} / {theirs.mib:.0f} "
            f"| {', '.join(self.cliffs())} |"
        )


HEADING = """\
| Operator | Case | ms | Ratio | ms at 10× | Ratio | First run, ms | MiB | Cliff |
| --- | --- | --: | --: | --: | --: | --: | --: | --- |"""


def summary(rows: Sequence[Row]) -> str:
    mean = statistics.geometric_mean(max(ratio, 1e-3) for row in rows for ratio in row.time_ratios)
    operators = len({row.case.op for row in rows})
    cliffs = sum(bool(row.cliffs()) for row in rows)
    return (
        f"Over {len(rows)} cases of {operators} operators, the geometric mean of the ratios is **{mean:.2f}**. "
        f"Cliffs: {cliffs}."
    )


def render(rows: Sequence[Row], method: str) -> str:
    by_operator = groupby(sorted(rows, key=lambda row: row.case.op), key=lambda row: row.case.op)
    worst = [max(group, key=lambda row: (bool(row.cliffs()), max(row.time_ratios))) for _, group in by_operator]
    lines = "\n".join(row.line() for row in worst)
    return f"""\
# Operator costs

`cargo xtask bench --operators` writes this page. It runs each operator as a model of its own, in
[several shapes](../xtask/scripts/operatorlib) and at two sizes: about 400,000 elements, and ten times that.
{method}

{summary(rows)}

The table has each operator's worst case. A ratio is ferrule's time over ONNX Runtime's, so less is better. The time
from the file to the first result and the growth of the process's peak memory are at the larger size, ferrule's before
ONNX Runtime's. A cliff is over {CLIFF} times ONNX Runtime's time or memory, beyond {1e3 * SLACK_MS:.0f} µs and
{SLACK_MIB} MiB, or a time that grows over {CLIFF} times as fast as the work, beyond what leaving the caches explains.

{HEADING}
{lines}
"""

"""The tables of results, in Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from .engines import Timing


@dataclass(frozen=True)
class Figures:
    timing: Timing
    error: float  # the distance from the result in f64, as a share of that result's norm


Row = dict[str, Figures | str]  # for each engine, its figures or why it has none
TITLES = {
    "graph": "CUDA graph",
    "compile": "torch.compile",
    "webgpu": "WebGPU",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "Geometric mean": statistics.geometric_mean,
    "Median": statistics.median,
}


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def milliseconds(figures: Figures | str) -> str:
    return f"{figures.timing.ms:.3g}" if isinstance(figures, Figures) else "error"


def error(figures: Figures | str) -> str:
    return f"{figures.error:.0e}".replace("e-0", "e-") if isinstance(figures, Figures) else "–"


def speed(ours: Figures | str, theirs: Figures | str) -> float | None:
    if isinstance(ours, Figures) and isinstance(theirs, Figures):
        return theirs.timing.ms / ours.timing.ms
    return None


def ratio(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}×"


def render(rows: dict[str, Row], precision: str, peers: list[str]) -> str:
    """ferrule beside `peers` at one precision. Errors are ferrule's and the last peer's."""
    titles = [TITLES[peer] for peer in peers]
    heading = [f"`{precision}`, ms", "ferrule", *titles, *(f"Speed against {title}" for title in titles), "Errors"]
    lines = [line(heading), line(["---", *["--:"] * (len(heading) - 1)])]
    speeds: list[list[float | None]] = []
    for name, row in rows.items():
        ours = row[f"ferrule {precision}"]
        theirs = [row[f"{peer} {precision}"] for peer in peers]
        speeds.append([speed(ours, figures) for figures in theirs])
        times = [milliseconds(figures) for figures in [ours, *theirs]]
        lines.append(line([name, *times, *map(ratio, speeds[-1]), f"{error(ours)} / {error(theirs[-1])}"]))
    columns = [[value for value in column if value] for column in zip(*speeds, strict=True)]
    for title, summary in SUMMARIES.items():
        cells = [f"**{ratio(summary(column) if column else None)}**" for column in columns]
        lines.append(line([f"**{title}**", *[""] * (1 + len(peers)), *cells, ""]))
    return "\n".join(lines)

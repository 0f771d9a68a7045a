#!/usr/bin/env python3
"""Compare the scattering example with sasmodels, whose kernels need a C compiler.

scattering.py check PROGRAM [--device D] [--cases N]    random parameters, in one and two dimensions
scattering.py bench PROGRAM [--device D]                a dispersed cylinder, against one thread
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from functools import cache
from typing import Any

import numpy as np

TOLERANCE = 1e-7
CUTOFF = 1e-5
SIZES = {"sphere": ["radius"], "cylinder": ["radius", "length"], "ellipsoid": ["radius_polar", "radius_equatorial"]}
Parameters = dict[str, float]


@cache
def peer_model(particle: str) -> Any:
    os.environ |= {"SAS_OPENCL": "none", "OMP_NUM_THREADS": "1"}
    from sasmodels.core import load_model

    return load_model(particle, dtype="double", platform="dll")


def peer(particle: str, parameters: Parameters, q: list[np.ndarray]) -> np.ndarray:
    from sasmodels.direct_model import call_kernel

    return np.asarray(call_kernel(peer_model(particle).make_kernel(q), dict(parameters), cutoff=CUTOFF))


def ours(program: list[str], particle: str, parameters: Parameters, q: list[np.ndarray]) -> dict[str, Any]:
    flags = ["--q"] if len(q) == 1 else ["--qx", "--qy"]
    points = [f"{flag}={','.join(map(repr, values.tolist()))}" for flag, values in zip(flags, q, strict=True)]
    words = [f"{name}={value!r}" for name, value in parameters.items()]
    report: dict[str, Any] = json.loads(subprocess.check_output([*program, particle, *words, *points, "--json"]))
    return report


def converged(particle: str, parameters: Parameters, q: np.ndarray) -> np.ndarray:
    """Where sasmodels' average over orientations is exact, for every size of the dispersion.

    It takes 20, 76 or 500 directions as q times a half-size passes 10 and 100, which is too few just below each step.
    """
    largest = [parameters[name] * (1 + 3 * parameters.get(f"{name}_pd", 0)) for name in SIZES[particle]]
    smallest = [parameters[name] * max(1 - 3 * parameters.get(f"{name}_pd", 0), 0) for name in SIZES[particle]]
    scale = [1, 0.5] if particle == "cylinder" else [1, 1]
    high, low = (q * max(size * own for size, own in zip(sizes, scale, strict=False)) for sizes in (largest, smallest))
    is_exact = (high < 6) | ((low > 10) & (high < 50)) | ((low > 100) & (high < 350))
    return np.asarray(is_exact | (particle == "sphere"))


def draw(rng: np.random.Generator, particle: str, is_planar: bool) -> Parameters:
    parameters = {"scale": rng.uniform(0.1, 2), "background": rng.choice([0, 0.02]), "sld": rng.uniform(-1, 8)}
    angles = ["theta", "phi"] if particle != "sphere" else []
    for name in SIZES[particle] + angles:
        parameters[name] = rng.uniform(-170, 170) if name in angles else 10 ** rng.uniform(1, 2.8)
        if rng.random() < 0.6:
            widest = 70 if name in angles else 0.5 if is_planar or particle == "sphere" else 0.1
            parameters |= {f"{name}_pd": rng.uniform(0, widest), f"{name}_pd_n": rng.integers(3, 14)}
    return {name: int(value) if name.endswith("_n") else float(value) for name, value in parameters.items()}


def check(program: list[str], cases: int) -> bool:
    rng = np.random.default_rng(0)
    worst = 0.0
    compared = 0
    for case in range(cases):
        particle = list(SIZES)[case % 3]
        is_planar = case % 2 == 1
        parameters = draw(rng, particle, is_planar)
        q = list(rng.uniform(-0.2, 0.2, (2, 40))) if is_planar else [np.geomspace(1e-4, 0.8, 40)]
        errors = np.abs(
            np.array(ours(program, particle, parameters, q)["intensity"]) / peer(particle, parameters, q) - 1
        )
        errors = errors if is_planar else errors[converged(particle, parameters, q[0])]
        if not errors.max() <= TOLERANCE:
            print(f"{particle} {parameters} in {len(q)}-D is off by {errors.max():.1e}")
        worst = float(np.max([worst, errors.max()]))
        compared = compared + len(errors)
    print(f"{compared} points of {cases} cases differ from sasmodels by at most {worst:.1e}")
    return worst <= TOLERANCE


def bench(program: list[str]) -> bool:
    parameters: Parameters = {"radius_pd": 0.1, "radius_pd_n": 35, "length_pd": 0.1, "length_pd_n": 35}
    for spacing, q in ("even", np.linspace(0.001, 0.5, 1000)), ("logarithmic", np.geomspace(0.001, 0.5, 1000)):
        peer("cylinder", {}, [q])
        started = time.perf_counter()
        peer("cylinder", parameters, [q])
        peer_ms = (time.perf_counter() - started) * 1e3
        report = ours([*program, "--threads", "1", "--runs", "5"], "cylinder", parameters, [q])
        print(
            f"{spacing} q: sasmodels {peer_ms:.0f} ms, ferrule {report['median_ms']:.1f} ms "
            f"({peer_ms / report['median_ms']:.1f}x) in {report['peak_memory_bytes'] / 1e6:.0f} MB"
        )
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["check", "bench"])
    parser.add_argument("program")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", type=int, default=60)
    args = parser.parse_args()
    program = [args.program, "--device", args.device]
    sys.exit(not (check(program, args.cases) if args.command == "check" else bench(program)))


if __name__ == "__main__":
    main()

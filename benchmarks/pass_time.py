"""How long compiling takes, on the workloads and on generated graphs of growing size.

    python -m benchmarks.pass_time [WORKLOAD...] [--nodes 3000 30000]

With neither, it does both. Nothing is verified or measured. Exits 1 if a generated graph takes more
than 10 s for each 3,000 nodes.
"""

from __future__ import annotations

import argparse
import sys
import time
from itertools import pairwise
from typing import Any

import numpy as np
import onnx

import onnx_memopt
from benchmarks.harness import print_header, print_row
from benchmarks.workloads import WORKLOADS

LIMIT_SECONDS_PER_NODE = 10 / 3000
WIDTH, HIDDEN = 8, 128
BLOCK = """
    norm{i} = LayerNormalization(h{i}, gain)
    wide{i} = MatMul(norm{i}, up)
    active{i} = Relu(wide{i})
    gate{i} = MatMul(norm{i}, gate)
    open{i} = Sigmoid(gate{i})
    gated{i} = Mul(active{i}, open{i})
    narrow{i} = MatMul(gated{i}, down)
    biased{i} = Add(narrow{i}, bias{i})
    scaled{i} = Mul(biased{i}, gain)
    h{j} = Add(h{i}, scaled{i})
"""


def deep_network(nodes: int) -> onnx.ModelProto:
    """Gated residual blocks of ten nodes each."""
    blocks = nodes // 10
    body = "".join(BLOCK.format(i=i, j=i + 1) for i in range(blocks))
    tokens = f"float[batch, sequence, {WIDTH}]"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> deep ({tokens} h0) => ({tokens} h{blocks})'
        f"{{{body}}}"
    )
    shapes = {"up": (WIDTH, HIDDEN), "gate": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    vectors = dict.fromkeys(["gain", *(f"bias{i}" for i in range(blocks))], (WIDTH,))
    rng = np.random.default_rng(0)
    for name, shape in (shapes | vectors).items():
        array = rng.standard_normal(shape, np.float32) / 10
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def time_passes(label: str, model: Any, **options: Any) -> float:
    """Print a row for the model, and return the seconds that it took."""
    start = time.perf_counter()
    report = onnx_memopt.optimize(model, verify=False, measure=False, **options).report
    seconds = time.perf_counter() - start
    slowest = sorted(report.passes, key=lambda each: -each.seconds)[:3]
    print_row(label, f"{seconds:.1f}", ", ".join(f"{p.name} {p.seconds:.1f}" for p in slowest))
    return seconds


def flag_options(flags: tuple[str, ...]) -> dict[str, Any]:
    following = dict(pairwise((*flags, "")))
    return {
        "external_data": "--external-data" in flags,
        "runtime_ops": "--runtime-ops" in flags,
        "budget": following.get("--budget"),
        "max_slowdown": float(following.get("--max-slowdown", 0)) or None,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--nodes", type=int, nargs="+", default=[])
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}")
    if not args.names and not args.nodes:
        args.names, args.nodes = list(WORKLOADS), [3000, 30_000]

    print_header("Model", "Seconds", "Of which")
    for name in args.names:
        workload = WORKLOADS[name]
        feed, options = workload.feed(workload.shape), flag_options(workload.flags)
        time_passes(name, workload.path, inputs=feed, **options)
    holds = True
    for nodes in args.nodes:
        seconds = time_passes(
            f"{nodes:,} nodes", deep_network(nodes), shapes={"h0": (64, 2048, WIDTH)}
        )
        holds &= seconds <= LIMIT_SECONDS_PER_NODE * nodes
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())

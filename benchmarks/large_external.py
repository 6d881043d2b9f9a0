"""The tool's own peak memory on a model with 3 GB of external weights.

    python -m benchmarks.large_external [--gigabytes 3] [--exact] [--keep DIR]

The model has an embedding that is also stored transposed, and one matrix stored twice, so the
passes must read those to the end. It needs twice its size on disk. Exits 1 at 400 MiB or more.
With `--exact` every weight is exact in float16, and a budget has them stored so.
"""

from __future__ import annotations

import argparse
import math
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks import harness

LIMIT_MIB = 400
VOCABULARY, WIDTH, HIDDEN = 32_768, 2048, 8192
BAND = 256  # Weights are written this many rows at a time.


def bands(
    rows: int, columns: int, offset: int, unit: float, *, turned: bool
) -> Iterator[np.ndarray]:
    """A matrix whose elements follow from their position, so that its transpose is cheap too."""
    steps = (37, 101) if turned else (101, 37)
    across = np.arange(columns, dtype=np.int32) * steps[1] + offset
    for top in range(0, rows, BAND):
        down = np.arange(top, top + BAND, dtype=np.int32)[:, None] * steps[0]
        yield ((down + across) % 1009 - 504).astype(np.float32) * np.float32(unit)


def write_model(folder: Path, gigabytes: float, unit: float) -> Path:
    layers = max(
        2, math.ceil((gigabytes * 1e9 / 4 - 2 * VOCABULARY * WIDTH) / (2 * WIDTH * HIDDEN))
    )
    weights = {"table": (VOCABULARY, WIDTH, 0), "head": (WIDTH, VOCABULARY, 0)}
    lines = ["h0 = Gather(table, ids)"]
    for i in range(layers):
        weights |= {f"up{i}": (WIDTH, HIDDEN, max(i, 1)), f"down{i}": (HIDDEN, WIDTH, 500 + i)}
        lines += [
            f"wide{i} = MatMul(h{i}, up{i})\nactive{i} = Relu(wide{i})",
            f"narrow{i} = MatMul(active{i}, down{i})\nh{i + 1} = Add(h{i}, narrow{i})",
        ]
    body = "\n".join([*lines, f"logits = MatMul(h{layers}, head)"])
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> large (int64[batch, sequence] ids)'
        f" => (float[batch, sequence, {VOCABULARY}] logits) {{{body}}}"
    )
    with (folder / "large.data").open("wb") as file:
        for name, (rows, columns, offset) in weights.items():
            tensor = model.graph.initializer.add(
                name=name,
                dims=(rows, columns),
                data_type=onnx.TensorProto.FLOAT,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            place = {"location": "large.data", "offset": file.tell(), "length": 4 * rows * columns}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            for band in bands(rows, columns, offset, unit, turned=name == "head"):
                file.write(band.data)
    (folder / "large.onnx").write_bytes(model.SerializeToString())
    return folder / "large.onnx"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=3.0)
    parser.add_argument("--exact", action="store_true", help="weights that 16 bits hold")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the models there")
    args = parser.parse_args()
    with harness.work_folder(args.keep, "large") as folder:
        model = write_model(folder, args.gigabytes, 2**-17 if args.exact else 1e-5)
        start = time.perf_counter()
        flags = ["--shape", "2x1024", "--no-verify", "--no-measure"]
        flags += ["--budget", f"{0.7 * args.gigabytes:g}GB"] * args.exact
        print(harness.run_module("onnx_memopt", model, "-o", folder / "out.onnx", *flags))
        seconds = time.perf_counter() - start
        weights_gb = (folder / "large.data").stat().st_size / 1e9
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    harness.print_header("Weights, GB", "The tool's peak, MiB", "Seconds")
    harness.print_row(f"{weights_gb:.1f}", f"{peak_mib:.0f}", f"{seconds:.0f}")
    return 0 if peak_mib < LIMIT_MIB else 1


if __name__ == "__main__":
    sys.exit(main())

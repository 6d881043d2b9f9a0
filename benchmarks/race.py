"""One file's run time as a share of another's, printed as one JSON line.

    python -m benchmarks.race ORIGINAL.onnx RESULT.onnx FEED.npz LIMIT

The two take turns in one process, for longer while the share may be above LIMIT.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable

import numpy as np
import onnxruntime as ort

from benchmarks.measure import THREADS
from benchmarks.workloads import Feed
from onnx_memopt.validate.job import Timing
from onnx_memopt.validate.race import CONFIRMING_PAIRS, WARM_UP_RUNS, run_race


def timer(model: str, feed: Feed) -> Callable[[], Timing]:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    # Otherwise the idle model's threads spin on the cores that the other needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])

    def run_seconds() -> Timing:
        start = time.perf_counter()
        session.run(None, feed)
        return Timing(time.perf_counter() - start)

    return run_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("original", "result", "feed"):
        parser.add_argument(name)
    parser.add_argument("limit", type=float)
    args = parser.parse_args()
    feed = dict(np.load(args.feed))
    original, result = timer(args.original, feed), timer(args.result, feed)
    cold = [original() for _ in range(WARM_UP_RUNS)], [result() for _ in range(WARM_UP_RUNS)]
    race = run_race(original, result, args.limit, cold, CONFIRMING_PAIRS)
    print(json.dumps(vars(race)))


if __name__ == "__main__":
    main()

"""The differential fuzzer's long mode: rewrite drawn graphs by force, and compare on the runtime.

    python -m benchmarks.fuzz [--graphs 5000] [--seed 0] [--kind KIND] [--portable]

A chain is a few calls of any operators, a network is deep in windowed ones, and a hazard is a
pattern that rewrites easily get wrong. One chain in eight is a hazard.
`--seed N --graphs 1` repeats a finding. The exit code is 1 if there was one.
"""

from __future__ import annotations

import argparse
import collections
import sys

from tests.fuzz.campaign import outcomes
from tests.fuzz.differences import KINDS
from tests.fuzz.portability import OLD_VERSIONS, install_old_runtimes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=5000, help="how many to tile")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--kind", choices=KINDS, default="chain", help="what to draw")
    parser.add_argument(
        "--portable",
        action="store_true",
        help="also hold results to onnx.checker, to a save and reload by the runtime, and to "
        f"runtimes {', '.join(OLD_VERSIONS)}, which are installed under ~/.cache on first use",
    )
    arguments = parser.parse_args()
    if arguments.portable:
        install_old_runtimes()
    counts: collections.Counter[str] = collections.Counter()
    for outcome in outcomes(arguments.seed, arguments.kind, is_portable=arguments.portable):
        counts.update({"drawn", *outcome.rewrites, *outcome.checks})
        counts.update(comparisons=outcome.comparisons, excused=outcome.excused)
        counts.update(faults=outcome.fault is not None)
        if outcome.fault:
            print(f"seed {outcome.seed}: {outcome.fault}", flush=True)
        if counts["tile"] + counts["faults"] >= arguments.graphs:
            break
    print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    return int(counts["faults"] > 0)


if __name__ == "__main__":
    sys.exit(main())

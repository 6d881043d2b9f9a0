"""Peak memory of a decoder against the length of its prompt, beside chunking by hand.

    python -m benchmarks.prompt_sweep MODEL.onnx [--tokens 512 1024 ...] [-- FLAGS OF onnx-memopt]

docs/language-models.md says how to export a model. It is optimised twice, for 2,048 tokens: as it
is, and with only the last token's logits. Each cell is the peak over the prompt and ten steps, the
time of the prompt, and that of a step. Exits 1 if a result generates other tokens.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.generation import feed_of
from benchmarks.harness import StepError, print_header, print_row
from onnx_memopt.analysis.sizes import resolve_sizes
from onnx_memopt.modelio import load_model

CHUNK_TOKENS = 256
CELL = "{peak_mib:,.0f} MiB, {prompt_s:.1f} s, {step_s:.3f} s"
LAST_TOKEN = ("--slice-output", "logits[:, -1:]")


def sweep(args: argparse.Namespace, folder: Path) -> bool:
    original, whole, last = args.model.resolve(), folder / "whole.onnx", folder / "last.onnx"
    shapes = resolve_sizes(load_model(original)).shapes
    empty = {n: np.zeros(s, np.float32) for n, s in shapes.items() if n.startswith("past_key")}

    def saved_prompt(tokens: int) -> Path:
        ids = np.resize(np.random.default_rng(0).integers(300, 4000, 97), (1, tokens))
        np.savez(folder / "prompt.npz", **feed_of(list(shapes), ids, empty))
        return folder / "prompt.npz"

    for result, flags in ((whole, ()), (last, LAST_TOKEN)):
        harness.optimise(original, result, saved_prompt(args.optimise_for), *flags, *args.flags)
    print_header("Tokens", "Original", "By hand, in chunks", "Optimised", "With the last logits")
    are_same = True
    for tokens in sorted(args.tokens):
        ways = [(original,), (original, "--chunk", CHUNK_TOKENS), (whole,), (last,)]
        skipped, prompt = int(tokens > args.longest_original), saved_prompt(tokens)
        runs = [
            json.loads(harness.run_module("benchmarks.generation", model, prompt, *flags))
            for model, *flags in ways[skipped:]
        ]
        are_same &= all(run["tokens"] == runs[0]["tokens"] for run in runs[-2:])
        cells = map(CELL.format_map, runs)
        print_row(f"{tokens:,}", *[""] * skipped, *cells)
    return are_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs="*", help="for onnx-memopt, after --")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 1024, 2048, 4096, 8192])
    parser.add_argument("--optimise-for", type=int, default=2048, metavar="TOKENS")
    parser.add_argument("--longest-original", type=int, default=4096, metavar="TOKENS")
    args = parser.parse_intermixed_args()
    try:
        with harness.work_folder(None, "sweep") as folder:
            are_same = sweep(args, folder)
    except StepError as failure:
        sys.exit(str(failure))
    print(f"\nThe results generate {'the same' if are_same else 'OTHER'} tokens.")
    return 0 if are_same else 1


if __name__ == "__main__":
    sys.exit(main())

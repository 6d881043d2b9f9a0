"""Peak memory and times of a decoder over a prompt and ten greedy steps, as one JSON line.

    python -m benchmarks.generation MODEL.onnx PROMPT.npz [--chunk 256]

The model has the inputs and outputs that Optimum and onnxruntime-genai write.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time

import numpy as np
import onnxruntime as ort

from benchmarks.measure import THREADS, HostMeter

STEPS = 10
Feed = dict[str, np.ndarray]


def feed_of(names: list[str], ids: np.ndarray, cache: Feed) -> Feed:
    past = next(iter(cache.values())).shape[2]
    places = np.arange(past + ids.shape[1])[None]
    made = {"input_ids": ids, "attention_mask": np.ones_like(places)}
    made |= {"position_ids": places[:, past:], **cache}
    return {name: made[name] for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--chunk", type=int, help="feed the prompt so many tokens at a time")
    args = parser.parse_args()
    prompt = dict(np.load(args.prompt))
    cache = {name: array for name, array in prompt.items() if name.startswith("past_key_values")}
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    meter = HostMeter()
    session = ort.InferenceSession(args.model, options, ["CPUExecutionProvider"])
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in cache)]

    def next_token(ids: np.ndarray) -> int:
        logits, *present = session.run(wanted, feed_of(list(prompt), ids, cache))
        cache.update(zip(cache, present, strict=True))
        return int(logits[0, -1].argmax())

    ids, start = prompt["input_ids"], time.perf_counter()
    chunk = args.chunk or ids.shape[1]
    tokens = [next_token(ids[:, at : at + chunk]) for at in range(0, ids.shape[1], chunk)][-1:]
    prompt_s = time.perf_counter() - start
    steps_s = []
    for _ in range(STEPS):
        start = time.perf_counter()
        tokens.append(next_token(np.array([tokens[-1:]])))
        steps_s.append(time.perf_counter() - start)
    times = {"prompt_s": prompt_s, "step_s": statistics.median(steps_s)}
    print(json.dumps({"peak_mib": meter.peak_mib(), **times, "tokens": tokens}))


if __name__ == "__main__":
    main()

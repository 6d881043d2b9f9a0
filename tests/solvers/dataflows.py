"""Dataflows for the solvers' tests, and a naive count of their peaks."""

import random

from onnx_memopt.solvers.dataflow import Dataflow, FlowStep


def flow_of(steps, tensor_bytes, outputs, buffer_of=None):
    blocks = [range(index, index + 1) for index in range(len(steps))]
    buffer_of = buffer_of or list(range(len(tensor_bytes)))
    return Dataflow(steps, blocks, buffer_of, tensor_bytes, frozenset(outputs))


def random_flow(seed, count):
    """Steps with views, overwrites, scratch, several results, and some that cannot be repeated."""
    rng = random.Random(seed)
    steps, sizes, buffer_of = [], [], []
    for _ in range(count):
        reads = tuple(
            rng.sample(range(len(sizes)), min(len(sizes), rng.choice([0, 1, 1, 2, 2, 3])))
        )
        kind = rng.choice(["plain"] * 3 + ["pair", "view", "overwrite"]) if reads else "plain"
        first = len(sizes)
        if kind == "view":
            reads = reads[:1]
            sizes.append(0)
            buffer_of.append(buffer_of[reads[0]])
        else:
            for _ in range(2 if kind == "pair" else 1):
                buffer_of.append(len(sizes))
                sizes.append(
                    sizes[buffer_of[reads[0]]] if kind == "overwrite" else rng.randint(1, 99)
                )
        steps.append(
            FlowStep(
                reads,
                tuple(range(first, len(sizes))),
                scratch_bytes=0 if kind == "view" else rng.choice([0, 0, 0, 40]),
                overwrites=kind == "overwrite",
                seconds=rng.uniform(1, 5),
                repeatable=kind == "view" or rng.random() < 0.9,
            )
        )
    return flow_of(steps, sizes, {len(sizes) - 1, rng.randrange(len(sizes))}, buffer_of)


def training_chain(layers):
    """Layer i's gradient reads the one above it and the activation that entered layer i."""
    steps = [
        FlowStep((index - 1,) if index else (), (index,), seconds=1.0) for index in range(layers)
    ]
    for index in range(layers, 2 * layers - 1):
        steps.append(FlowStep((index - 1, 2 * layers - 2 - index), (index,), seconds=1.0))
    return flow_of(steps, [1] * len(steps), {len(steps) - 1})


def naive_peak(flow, order):
    steps = [flow.steps[index] for block in order for index in flow.blocks[block]]
    peak = 0
    for now, step in enumerate(steps):
        later = {flow.buffer_of[t] for s in steps[now + 1 :] for t in s.reads}
        later |= {flow.buffer_of[t] for t in flow.outputs}
        read = {flow.buffer_of[t] for t in step.reads}
        alive = {t for s in steps[:now] for t in s.writes} & (later | read) | set(step.writes)
        if step.overwrites and flow.buffer_of[step.reads[0]] not in later:
            alive.remove(flow.buffer_of[step.reads[0]])
        peak = max(peak, step.scratch_bytes + sum(flow.tensor_bytes[t] for t in alive))
    return peak


def all_orders(producers, done=()):
    if len(done) == len(producers):
        yield done
    for block, needs in enumerate(producers):
        if block not in done and set(needs) <= set(done):
            yield from all_orders(producers, (*done, block))


def is_valid(flow, order):
    position = {block: index for index, block in enumerate(order)}
    return sorted(order) == list(range(len(flow.blocks))) and all(
        position[producer] < position[block]
        for block in order
        for producer in flow.producers[block]
    )

import math
import weakref

import numpy as np
import pytest

from onnx_memopt import InputError, Session
from onnx_memopt.runtime.evicting.policy import (
    Evictor,
    Machine,
    Storage,
    Task,
    cost_over_size_and_staleness,
)
from onnx_memopt.runtime.executor import BudgetError
from tests.helpers import parse, signal
from tests.plan_helpers import random_model
from tests.runtime.session_helpers import assert_agrees, one_thread, open_session

FEED = {"x": signal(256, 16)}
TENSOR = 256 * 16 * 4
WEIGHTS = {
    "w": (16, 16),
    "zero": np.array([0]),
    "one": np.array([1]),
    "eight": np.array([8]),
    "half": np.array([0.5], np.float32),
}


def there_and_back(layer, layers=8):
    """Each layer makes `{out}` from `{inp}`, and `{saved}` for the way back."""
    lines, current = ["h0 = Neg(x)"], f"h{layers}"
    for i in range(layers):
        lines.append(layer.format(inp=f"h{i}", out=f"h{i + 1}", saved=f"s{i}", t=f"t{i}"))
    for i in reversed(range(layers)):
        lines.append(f"m{i} = MatMul({current}, w)\ng{i} = Add(m{i}, s{i})")
        current = f"g{i}"
    body = "\n".join(lines)
    return parse(f"g (float[n, 16] x) => (float[n, 16] g0) {{ {body} }}", WEIGHTS)


PLAIN = "{saved} = MatMul({inp}, w)\n{out} = Tanh({saved})"
LAYERS = {
    "plain": PLAIN,
    "in place": "{t} = MatMul({inp}, w)\n{saved} = Tanh({t})\n{out} = MatMul({saved}, w)",
    "residual": "{saved} = MatMul({inp}, w)\n{t} = Tanh({saved})\n{out} = Add({t}, {inp})",
    "views": "{t} = Sin({inp})\n{t}s = Shape({inp})\n{t}f = Flatten<axis = 0>({t})\n"
    "{saved} = Reshape({t}f, {t}s)\n{t}c = Cos({t}f)\n{out} = Reshape({t}c, {t}s)",
    "slices": "{t} = Concat<axis = 0>({inp}, {inp})\n{t}n = Shape<end = 1>({inp})\n"
    "{saved} = Slice({t}, zero, {t}n, zero)\n{out} = Sin({saved})",
    "several outputs": "{t} = Concat<axis = 1>({inp}, x)\n{t}s = Sin({t})\n"
    "{saved}, {t}r = Split<axis = 1, num_outputs = 2>({t}s)\n{out} = Add({t}r, {saved})",
    "sizes from the data": "{t}m = ReduceMax<keepdims = 0>(x, one)\n{t}e = Equal({t}m, {t}m)\n"
    "{saved} = Compress<axis = 0>({inp}, {t}e)\n{out} = Sin({saved})",
}


def squeezed(model, feed, options=None, **keywords):
    """A Session at the least budget that it names."""
    options, budget = options or one_thread(), 1
    for _ in range(20):
        session = Session(model, options, budget=budget, evict=True, **keywords)
        try:
            session.run(None, feed)
        except BudgetError as error:
            assert error.least_bytes > budget
            budget = error.least_bytes
        else:
            return session, budget
    pytest.fail("no budget did")


@pytest.mark.parametrize("kind", LAYERS)
def test_values_survive_eviction(kind):
    model = there_and_back(LAYERS[kind])
    session, budget = squeezed(model, FEED)
    assert_agrees(session, model, FEED)
    assert session.stats.evictions > 0 and session.stats.recomputations > 0
    assert session.stats.peak_bytes <= budget < 8 * TENSOR


@pytest.mark.parametrize(
    "seed", [*range(200, 206), *(pytest.param(s, marks=pytest.mark.slow) for s in range(206, 240))]
)
def test_random_graphs_at_their_least_budget(seed):
    model, feed = random_model(seed, 24), {"x": signal(64, 8)}
    assert_agrees(squeezed(model, feed)[0], model, feed)


def test_a_large_budget_evicts_nothing_and_releases_at_once():
    session = open_session(there_and_back(PLAIN), budget="1GiB", evict=True)
    session.run(None, FEED)
    assert (session.stats.evictions, session.stats.recomputations) == (0, 0)
    held = session.stats.peak_bytes - session._loaded.program.weight_bytes
    assert held == (8 + 2) * TENSOR  # What is saved, and one step's two tensors.


def test_the_named_budget_works_at_once_and_less_does_not():
    model = there_and_back(PLAIN)
    with pytest.raises(BudgetError, match=r"least that would do is \d+ bytes") as refusal:
        open_session(model, budget="1KiB", evict=True).run(None, FEED)
    least = refusal.value.least_bytes
    assert_agrees(open_session(model, budget=least, evict=True), model, FEED)
    with pytest.raises(BudgetError):
        open_session(model, budget=int(least * 0.97), evict=True).run(None, FEED)


def test_a_random_result_is_never_drawn_again():
    layers = "\n".join(f"h{i + 1} = Sin(h{i})" for i in range(6))
    back = "\n".join(f"g{i} = Max(g{i + 1}, h{i})" for i in reversed(range(6)))
    text = f"""g (float[n, 16] x) => (float[n, 16] noise, float[n, 16] g0) {{
        r = RandomNormalLike(x)
        h0 = Exp(r)
        noise = Neg(r)
        {layers}
        g6 = Cos(h6)
        {back}
    }}"""
    session, _ = squeezed(parse(text), FEED)
    noise, got = session.run(None, FEED)
    chain = [np.exp(-noise)]
    for _ in range(6):
        chain.append(np.sin(chain[-1]))
    np.testing.assert_allclose(got, np.max([*chain[:6], np.cos(chain[6])], axis=0), atol=1e-4)
    assert session.stats.recomputations > 0


def test_the_heuristic_can_be_replaced():
    model, offered = there_and_back(PLAIN), set()

    def newest_first(candidate):
        offered.add(candidate.name)
        return candidate.stale_seconds

    default, other = (
        open_session(model, budget=7 * TENSOR, evict=True, heuristic=h)
        for h in (None, newest_first)
    )
    for session in (default, other):
        assert_agrees(session, model, FEED)
    assert other.stats.recomputations != default.stats.recomputations
    assert "s0" in offered and not offered & {"x", "w"}


def test_memory_really_stays_within_the_budget(monkeypatch):
    session = open_session(there_and_back(LAYERS["several outputs"]), budget=9 * TENSOR, evict=True)
    device = type(session._loaded.program.device)
    allocate, blocks, most = device.allocate, [], []

    def counted(self, nbytes):
        memory = allocate(self, nbytes)
        blocks.append((weakref.ref(memory.owner), nbytes))
        most.append(sum(size for owner, size in blocks if owner() is not None))
        return memory

    monkeypatch.setattr(device, "allocate", counted)
    for rows in (256, 200, 256):
        session.run(None, {"x": signal(rows, 16)})
    assert 4 * TENSOR < max(most) <= 9 * TENSOR


@pytest.mark.parametrize("keywords", [{"evict": True}, {"heuristic": len}, {"budget": "lots"}])
def test_bad_arguments_are_refused(keywords):
    with pytest.raises(InputError):
        open_session(there_and_back(PLAIN, 1), **keywords)


def test_a_model_that_cannot_be_planned_cannot_evict():
    model = parse("g (string[n] x) => (string[n] y) { y = Identity(x) }")
    with pytest.raises(InputError, match="need a plan, but 'x' is no tensor"):
        open_session(model, budget="1GiB", evict=True)


def chain(length):
    """Tasks forward, then backward; each backward one needs its forward twin."""
    tasks = [Task(1.0, [index - 1] if index else [], [index]) for index in range(2 * length)]
    for index in range(length - 1):
        tasks[2 * length - 2 - index].needs.insert(0, index)
    storages = [Storage(str(index), 1, index) for index in range(2 * length)]
    for index, task in enumerate(tasks):
        for need in task.needs:
            storages[need].readers.append(index)
    return tasks, storages


@pytest.mark.parametrize("length", [64, 256])
def test_twice_the_square_root_of_the_memory_costs_under_two_more_passes(length):
    room = 2 * math.isqrt(length)
    evictor = Evictor(*chain(length), room, cost_over_size_and_staleness, Machine())
    evictor.run()
    assert evictor.peak_bytes <= room
    assert evictor.recomputations < 2 * length


def test_a_long_chain_is_recomputed_without_recursion():
    length = 3000
    tasks = [Task(1.0, [index - 1] if index else [], [index]) for index in range(length)]
    tasks += [Task(1.0, [], [length]), Task(1.0, [length - 1], [length + 1])]
    storages = [Storage("", 1, index, [index + 1]) for index in range(length - 1)]
    storages += [Storage("", 1, length - 1, [length + 1]), Storage("", 2, length)]
    storages.append(Storage("", 1, length + 1))
    evictor = Evictor(tasks, storages, 2, lambda candidate: 0, Machine())
    evictor.run()
    assert evictor.recomputations == length

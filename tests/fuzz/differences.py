"""Rewriting one drawn graph by force, and holding the result against the original."""

import contextlib
import functools
import math
import os
import sys
import tempfile
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnx.reference import ReferenceEvaluator

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.flat import can_write_out, written_out
from onnx_memopt.emit.folding import fold_weights_in
from onnx_memopt.emit.hiding import hide_all_sizes
from onnx_memopt.emit.portability import make_portable
from onnx_memopt.emit.skipping import skip_hidden_keys
from onnx_memopt.emit.views import settle_views
from onnx_memopt.emit.wrap import can_wrap, result_places, wrap
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.passes.canonicalise.concatenations import can_split_readers, split_readers
from onnx_memopt.passes.canonicalise.fused_attention import can_spell_out, spell_out
from onnx_memopt.passes.canonicalise.quantisers import settled
from onnx_memopt.passes.canonicalise.resizing import can_gather, gather_rows
from onnx_memopt.passes.tile.growth import Grower
from onnx_memopt.passes.tile.region import build_region, keeping_inputs
from onnx_memopt.passes.tile.rewrite import apply_region
from onnx_memopt.search.offers import Site
from onnx_memopt.target.timeline import build_timeline
from tests.fuzz.branches import Branched
from tests.fuzz.graphs import Chain
from tests.fuzz.hazards import Hazard
from tests.fuzz.networks import Network
from tests.fuzz.portability import Portability
from tests.helpers import session, small_inputs
from tests.tiling import carried_forms, forms_in, random_stream, stream_forms

_SEEDS_FOR_A_HAZARD = 8


def _chain_or_hazard(seed):
    """Hazards take even seeds, since the odd ones give each operator its turn."""
    turn, rest = divmod(seed, _SEEDS_FOR_A_HAZARD)
    return Hazard(seed, turn) if rest == 2 else Chain(seed)


KINDS = {
    "chain": _chain_or_hazard,
    "hazard": lambda seed: Hazard(seed, seed),
    "branched": Branched,
    "network": Network,
}
_REWRITES, _REWRITES_OF_A_HAZARD = 2, 3
_SENTINEL_GAP = 1e4
_NUDGES = 6
_MOST_FLAT_TILES = 4
_SEEDS_FOR_A_FLAT_REWRITE, _SEEDS_FOR_DECLARED_OUTPUTS = 4, 5
_SEEDS_FOR_A_RELEASE, _SEEDS_FOR_FIXED_SHAPES = 3, 9


@dataclass
class Outcome:
    seed: int
    operators: list[str] = field(default_factory=list)
    rewrites: list[str] = field(default_factory=list)
    """The kinds applied (`tile`, `spell_out`, `gather`, `wrap`), and the forms of the loops."""
    checks: list[str] = field(default_factory=list)
    """The kind of hazard, if it is one, and the steps of portability that the original passes."""
    comparisons: int = 0
    excused: int = 0
    """Comparisons that differ only where the original does when its floats are nudged."""
    fault: str | None = None
    """A difference, with the graph that shows it."""


def sizes_of(feed):
    return Sizes({name: array.shape for name, array in feed.items()})


def assert_shapes_hold(model, feeds):
    """Compute each inferred shape in the graph, and compare it with the real one."""
    model = model.clone()
    shapes, builder = infer_shapes(model, sizes_of(feeds[0])), Builder(model)
    values = [v for node in model.graph for v in node.outputs if v.name]
    values = [value for value in values if shapes.dims(value) is not None]
    if not values:
        return values
    inferred = [builder.op("Identity", builder.vector(shapes.dims(value))) for value in values]
    for value in inferred:
        value.dtype = ir.DataType.INT64
    model.graph.extend(builder.nodes)
    model.graph.outputs[:] = [*values, *inferred]
    running = session(model)
    for feed in feeds:
        results = running.run(None, feed)
        for value, real, lengths in zip(values, results, results[len(values) :], strict=False):
            where = f"{value.name} at {sizes_of(feed).shapes}"
            assert real.shape == tuple(lengths), f"{where} is {real.shape}, not {lengths}"
            assert shapes.dtype(value) in (None, ir.DataType.from_numpy(real.dtype)), where
            assert feed is not feeds[0] or shapes.concrete(value) in (None, real.shape), where
    return values


def _spelled_out(model, sizes):
    shapes = infer_shapes(model, sizes)
    nodes = [node for node in model.graph if can_spell_out(node, shapes)]
    for node in nodes:
        spell_out(model, shapes, node)
    return bool(nodes)


def _gathered(model, sizes):
    shapes = infer_shapes(model, sizes)
    nodes = [node for node in model.graph if can_gather(node, shapes)]
    for node in nodes:
        gather_rows(model, shapes, node)
    return bool(nodes)


def _cuts(placement, axis):
    return any(cut and cut.axis == axis for cut in placement.outputs)


def _tiled(model, sizes, rng, forms, among=None, is_short=False, axis=None):
    """Around any node of any scope, along any axis, with ends and tiles of any size."""
    shapes = infer_shapes(model, sizes)
    nodes = model.graph.all_nodes() if among is None else among
    nodes = [node for node in nodes if (shapes.nbytes(node.outputs[0]) or 0) > 64]
    for seed in rng.sample(nodes, min(len(nodes), 4)):
        timeline = build_timeline(seed.graph, shapes)
        grower, step, count = Grower(timeline, shapes), timeline.step_of[seed], len(timeline.order)
        growths = list(grower.growths(seed))
        growths = [growth for _, growth in rng.sample(growths, len(growths))]
        growths.sort(key=lambda growth: not _cuts(growth.placements[seed], axis))
        for growth in growths:
            part = range(rng.randint(0, step), rng.randint(step + 1, count))
            span = rng.choice([part, range(count)])
            if is_short:
                span = range(max(step - rng.randint(0, 6), 0), min(step + rng.randint(1, 6), count))
            region = build_region(grower, growth, seed, span, rng.choice([0, math.inf]))
            if region and span.stop % 2 and (keeping := keeping_inputs(grower, region)):
                region = keeping[span.start % len(keeping)]
                forms.add("kept for the next loop")
            if region is not None:
                # The planner keeps tiles this long.
                units = [
                    rng.randint(1, 4) * 2 ** (s.least_units > 1) * s.least_units
                    for s in region.stages
                ]
                is_flat = "flat" in forms and all(
                    can_write_out(n, shapes) for n in region.placements
                )
                streams = [None if is_flat else random_stream(s, rng) for s in region.stages]
                if is_flat:
                    least = [(s.units.hint or 0) // _MOST_FLAT_TILES for s in region.stages]
                    units = list(map(max, units, least))
                forms.update(carried_forms(region))
                forms.update(form for stream in streams if stream for form in stream_forms(stream))
                apply_region(
                    model,
                    timeline,
                    shapes,
                    region,
                    units,
                    moves_filters=True,
                    streams=streams,
                    is_flat=is_flat,
                )
                model.graph.sort()
                return True
    return False


def _summed(model, sizes):
    shapes = infer_shapes(model, sizes)
    site = Site(model, Goal(sizes), shapes, build_timeline(model.graph, shapes))
    joins = [node for node in model.graph if can_split_readers(site, node)]
    for node in joins:
        split_readers(site, node)
    model.graph.sort()
    return bool(joins)


def release_all(model, sizes):
    """Hide the sizes of every tensor of every graph that runs."""
    shapes = infer_shapes(model, sizes)
    timelines = [build_timeline(model.graph, shapes)]
    known = timelines[0].known.copy()
    for timeline in timelines:
        timelines += timeline.body_of.values()
        hide_all_sizes(model, timeline, shapes, known, 1)
    model.graph.sort()


def _wrapped(model, original, sizes, rng):
    """At times with the original as its small path, which some of the feeds then take."""
    shapes, reserved_bytes = infer_shapes(model, sizes), rng.choice([0, 64])
    copy = settled(original.clone(), sizes)
    beside = infer_shapes(copy, sizes)
    small = small_inputs(copy, beside, rng.choice([0.3, 0.99, 3]))
    is_possible = can_wrap(copy, beside) and small.live_bytes.value is None
    is_possible &= result_places(copy.graph) == result_places(model.graph)
    path = (copy, beside) if is_possible and rng.random() < 0.6 else None
    return wrap(
        model,
        shapes,
        moves_filters=True,
        reserved_bytes=reserved_bytes,
        small=small,
        small_path=path,
    )


def _written_out(model, forms):
    """The model as a file would hold it, and its forms. `flat` stays only if a loop was."""
    written = written_out(model, Goal())
    return written, sorted((forms - {"flat"} if written is model else forms) | forms_in(model))


def _rewritten(model, sizes, rng, forms):
    result = settled(model.clone(), sizes)
    applied = {
        "spell_out": rng.random() < 0.7 and _spelled_out(result, sizes),
        "gather": any(n.op_type == "Resize" for n in result.graph)
        and rng.random() < 0.7
        and _gathered(result, sizes),
        "tile": _tiled(result, sizes, rng, forms),
        "tile again": rng.random() < 0.2 and _tiled(result, sizes, rng, forms),
    }
    result, forms = _written_out(result, forms)
    applied["skip"] = skip_hidden_keys(result, Goal(sizes), infer_shapes(result, sizes))
    applied["wrap"] = rng.random() < 0.2 and _wrapped(result, model, sizes, rng)
    return result, [*(kind for kind, is_applied in applied.items() if is_applied), *forms]


def _rewritten_in_loops(model, sizes, rng, forms):
    """One loop or several in a row, and at times another inside one of them."""
    result, loops = settled(model.clone(), sizes), rng.choice([1, 1, 2, 3])
    if rng.random() < 0.3 and _gathered(result, sizes):
        forms.add("gather")
    if rng.random() < 0.5 and _summed(result, sizes):
        forms.add("sum of parts")
    for _ in range(loops):
        # Loops read the stacks of others mostly where both cut the first spatial axis.
        axis, is_short = rng.choice([2, 2, None]), loops > 1 and rng.random() < 0.7
        if _tiled(result, sizes, rng, forms, _windowed(result.graph), is_short, axis):
            forms.add("tile")
    inner = (node for node in result.graph.all_nodes() if node.graph is not result.graph)
    if rng.random() < 0.3:
        _tiled(result, sizes, rng, forms, _windowed(inner))
    result, forms = _written_out(result, forms)
    if rng.random() < 0.2 and _wrapped(result, model, sizes, rng):
        forms.append("wrap")
    return result, forms


def _windowed(nodes):
    return [node for node in nodes if node.op_type.endswith(("Conv", "Pool", "Resize"))]


@contextlib.contextmanager
def _captured_errors():
    """The runtime logs straight to the descriptor."""
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def load(model):
    """A session, and the warnings that loading gave."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 2
    with _captured_errors() as log:
        data = ir.to_proto(model).SerializeToString()
        running = ort.InferenceSession(data, options, ["CPUExecutionProvider"])
        log.seek(0)
        return running, log.read()


def _run(running, feed):
    options = ort.RunOptions()
    options.log_severity_level = 4
    return running.run(None, feed, options)


def _scale(wanted):
    """The largest magnitude below the first wide gap. A value above that is its own scale."""
    own = np.abs(np.nan_to_num(wanted, posinf=0, neginf=0))
    sizes = np.unique(own[own > 0])
    gaps = np.flatnonzero(sizes[1:] / _SENTINEL_GAP > np.maximum(sizes[:-1], 1))
    return np.maximum(own, sizes[gaps[0]] if gaps.size else sizes.max(initial=0))


def _apart(wanted, got, share):
    if wanted.dtype.kind != "f":
        return wanted != got
    wanted, got = wanted.astype(float), got.astype(float)
    return ~np.isclose(got, wanted, 0, share * _scale(wanted), equal_nan=True)


def _nudged(feed, seed, step):
    rng = np.random.default_rng(seed)
    return {
        name: np.asarray(a * (1 + step * rng.choice([-1, 1], a.shape)), a.dtype)
        if a.dtype.kind == "f"
        else a
        for name, a in feed.items()
    }


def _in_double(model, feed):
    """The standard's own answer, for where the original's is its rounding. Or else None."""
    wide = {name: a.astype(float) if a.dtype.kind == "f" else a for name, a in feed.items()}
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        return ReferenceEvaluator(ir.to_proto(model)).run(None, wide)


def _gaps_of_labels(model, index, feed, labels):
    """For an ArgMax: how far the original's score at each label is below its best, as a share."""
    node = model.graph.outputs[index].producer()
    if node is None or node.op_type != "ArgMax":
        return None
    model.graph.outputs.append(node.inputs[0])
    scores, axis = _run(session(model), feed)[-1], node.attributes.get_int("axis", 0)
    best = scores.max(axis, keepdims=True)
    picked = np.take_along_axis(scores, labels.reshape(best.shape), axis)
    return np.abs((best - picked) / best).reshape(labels.shape)


def _compare(chain, feed, is_half, original, result):
    """Returns whether a difference was excused, as where a threshold magnifies rounding."""
    where, is_excused = sizes_of(feed).shapes, False
    share, step = (2e-3, 1e-3) if is_half else (1e-4, 4e-6)
    for index, (wanted, got) in enumerate(zip(original, result, strict=True)):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), (
            f"output {index} is {got.shape}, not {wanted.shape}, at {where}"
        )
        wrong = _apart(wanted, got, share)
        if is_half and all(np.isfinite(array).all() for array in feed.values()):
            # Where the runtime rounds to float16, and so overflows, depends on a node's neighbours.
            is_integer = wanted.dtype.kind == "i"
            is_lost = wanted == np.iinfo(wanted.dtype).min if is_integer else ~np.isfinite(wanted)
            is_excused |= bool((wrong & is_lost).any())
            wrong &= ~is_lost
        for seed in range(_NUDGES):
            if wrong.any():
                is_excused = True
                nudge = functools.partial(_nudged, seed=seed, step=step)
                moved = _run(session(chain.model(nudge)), nudge(feed))[index]
                wrong &= ~_apart(wanted, moved, share / 2)
        if wrong.any() and (gaps := _gaps_of_labels(chain.model(), index, feed, got)) is not None:
            wrong &= ~(gaps <= np.finfo(np.float32).eps)
        # A hazard is where the runtime departs from the standard, and a result must do so too.
        if (
            wrong.any()
            and not isinstance(chain, Hazard)
            and (exact := _in_double(chain.model(), feed))
        ):
            wrong &= _apart(exact[index].astype(got.dtype), got, share)
        assert not wrong.any(), (
            f"output {index} has {got[wrong][:3]} for {wanted[wrong][:3]} "
            f"in {wrong.sum()} of {wrong.size} places, at {where}"
        )
    return is_excused


def _runs_on(running, feed):
    """Without an error, and without finding its own inferred shapes to be wrong."""
    with _captured_errors() as log:
        try:
            _run(running, feed)
        except Exception:  # the runtime's errors share no base class
            return False
        return not log.tell()


def examine(seed, kind="chain", on_rewriting=lambda: None, *, is_portable=False):
    """`on_rewriting` is called once the original has run: a later crash is the rewrite's."""
    chain, outcome = KINDS[kind](seed), Outcome(seed)
    rewritten = _rewritten_in_loops if kind == "network" else _rewritten
    if chain.last is None:
        return outcome
    model, outcome.operators = chain.model(), chain.operators
    original, warnings = load(model)
    feeds = [trial.feed for trial in chain.trials if _runs_on(original, trial.feed)]
    if not feeds:
        return outcome
    if seed % _SEEDS_FOR_FIXED_SHAPES == 0:
        feeds = feeds[:1]
        for value in (each for each in model.graph.inputs if each.name in feeds[0]):
            value.shape = ir.Shape(feeds[0][value.name].shape)
        original, warnings = load(model)
    if seed % _SEEDS_FOR_DECLARED_OUTPUTS == 0:  # Exporters write those of their example.
        for value, array in zip(model.graph.outputs, _run(original, feeds[0]), strict=True):
            value.shape = ir.Shape(array.shape)
        original, warnings = load(model)
        if not (feeds := [feed for feed in feeds if _runs_on(original, feed)]):
            return outcome
    values = [*feeds[0].values(), *chain.trials[0].values.values()]
    is_half = any(array.dtype == np.float16 for array in values)
    is_hazard, portability = isinstance(chain, Hazard), None
    outcome.checks += [chain.name] if is_hazard else []
    if is_portable:
        compare = functools.partial(_compare, chain, feeds[0], is_half)
        portability = Portability(model, feeds[0], _run(original, feeds[0]), compare)
        outcome.checks += portability.passed
    on_rewriting()
    try:
        assert_shapes_hold(model, feeds)
        # Flat tiles are many nodes to load, so only some graphs get them.
        flat = [{"flat"}] if is_hazard or seed % _SEEDS_FOR_A_FLAT_REWRITE == 0 else []
        count = _REWRITES_OF_A_HAZARD if is_hazard else _REWRITES
        for forms in [*(set() for _ in range(count)), *flat]:
            result, kinds = rewritten(model, sizes_of(feeds[0]), chain.random, forms)
            outcome.rewrites += kinds
            if kinds and seed % _SEEDS_FOR_A_RELEASE == 0 and "wrap" not in kinds:
                release_all(result, sizes_of(feeds[0]))
            fold_weights_in(result, external_data=False)
            settle_views(result, sizes_of(feeds[0]))
            make_portable(result, sizes_of(feeds[0]))
            if kinds:
                running, new_warnings = load(result)
                assert warnings or not new_warnings, new_warnings
                for feed in feeds:
                    both = _run(original, feed), _run(running, feed)
                    outcome.excused += _compare(chain, feed, is_half, *both)
                    outcome.comparisons += 1
                if portability:
                    portability.hold(result)
    except Exception as error:
        graph = "\n  ".join([f"opset {chain.opset}, {np.dtype(chain.real)}", *chain.lines])
        outcome.fault = f"{type(error).__name__}: {error}\n  after {outcome.rewrites}, {graph}"
    return outcome

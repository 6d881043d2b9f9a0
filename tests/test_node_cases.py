"""ONNX's own node tests give their expected outputs after `optimize`, and through `Session`.

A case counts if the stock runtime passes it. Making all the cases takes longer than running most,
so the default run makes those of a few operators only.
"""

import functools
import importlib
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.backend.test.case import node as node_cases

from onnx_memopt import Session, optimize
from onnx_memopt.validate import child, worker
from tests.files import SQUEEZED
from tests.helpers import session

QUICK = (
    *("if_", "loop", "scan", "lstm", "sequence_map", "optionalgetelement", "string_concat"),
    *("softmax", "reshape", "split", "nonzero", "topk", "dropout", "dynamicquantizelinear"),
)
SHARDS = 2


@pytest.fixture(autouse=True)
def sample_in_this_process(monkeypatch):
    """Starting a child for each sample run would take most of the time."""
    monkeypatch.setattr(
        child.Child, "_ask", lambda _, request, *__: worker.Worker().answer(request)
    )


def make_cases(modules=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow and divide by zero on purpose.
        if modules is None:
            return node_cases.collect_testcases(None)
        for name in modules:
            importlib.import_module(f"{node_cases.__name__}.{name}")
    return node_cases._NodeTestCases


# Once all are made, the quick ones could no longer be told apart.
QUICK_CASES = list(make_cases(QUICK))


def plain(content):
    if isinstance(content, onnx.TensorProto):
        return onnx.numpy_helper.to_array(content)
    return np.asarray(content) if isinstance(content, np.generic) else content


def assert_close(got, wanted, case):
    if wanted is None:
        assert got is None
    elif isinstance(wanted, list):
        for a, b in zip(got, wanted, strict=True):
            assert_close(a, plain(b), case)
    elif wanted.dtype.kind in "OU":
        np.testing.assert_array_equal(got, wanted)
    else:
        np.testing.assert_allclose(got, wanted, case.rtol, case.atol)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)


def faults_of(case):
    """What goes wrong with a case; None if the stock runtime fails it too."""
    inputs, outputs = ([*map(plain, side)] for side in case.data_sets[0])
    feed = {info.name: x for info, x in zip(case.model.graph.input, inputs, strict=False)}
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4

    @functools.cache
    def optimised():
        return optimize(case.model, inputs=feed, **SQUEEZED).to_proto()

    faults = []
    for way, open_session in (
        ("stock", lambda: session(case.model)),
        ("optimize", lambda: session(optimised())),
        ("Session", lambda: Session(case.model, options)),
    ):
        try:
            assert_close(open_session().run(None, feed), outputs, case)
        except Exception as error:  # The runtime's errors share no base class.
            if way == "stock":
                return None
            faults.append(f"{case.name} through {way}: {error!r:.200}")
    return faults


def assert_all_pass(cases, least):
    counted = [faults for faults in map(faults_of, cases) if faults is not None]
    assert [fault for faults in counted for fault in faults] == []
    assert len(counted) >= least


def test_the_cases_of_a_few_operators():
    assert_all_pass(QUICK_CASES, 60)


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_all_cases(shard):
    assert_all_pass(make_cases()[shard::SHARDS], 1400 // SHARDS)

"""The fuzzer's quick mode. `python -m benchmarks.fuzz` goes on from the same seeds."""

import collections
import contextlib
import itertools

import pytest

from tests.fuzz.campaign import outcomes
from tests.fuzz.differences import examine
from tests.fuzz.graphs import OPERATORS
from tests.fuzz.hazards import HAZARDS

LOOP_FORMS = {
    *("carried rows", "unpadded convolution", "remade skip", "nested"),
    *("joined in one copy", "read from a stack", "blocked tile", "flat", "kept for the next loop"),
}


def test_no_loop_around_windows_changes_an_output():
    """Draws until it has seen every form."""
    missing = set(LOOP_FORMS)
    with contextlib.closing(outcomes(kind="network")) as stream:
        for outcome in itertools.islice(stream, 80):
            assert outcome.fault is None, f"seed {outcome.seed}: {outcome.fault}"
            assert not outcome.excused, f"seed {outcome.seed}"
            missing -= set(outcome.rewrites)
            if not missing:
                break
    assert not missing


def test_no_forced_rewrite_changes_an_output():
    """Gives each operator its turn, and then draws until it has seen every kind of rewrite."""
    wanted = collections.Counter(["tile again", "spell_out", "wrap", "flat"] * 5)
    wanted.update(["skip", "add", "resume", "pick", "recurrence"])
    found, graphs = [], collections.Counter()
    with contextlib.closing(outcomes()) as stream:
        for outcome in itertools.islice(stream, 3 * len(OPERATORS)):
            found.append(outcome)
            graphs.update(set(outcome.rewrites))
            if len(found) >= 2 * len(OPERATORS) and graphs >= wanted:
                break
    assert [f"seed {each.seed}: {each.fault}" for each in found if each.fault] == []
    assert {name for each in found for name in each.operators} == set(OPERATORS)
    assert {name for each in found for name in each.checks} == set(HAZARDS)
    assert graphs["tile"] >= 0.7 * len(found)
    assert not wanted - graphs
    assert sum(each.excused for each in found) <= 0.01 * sum(each.comparisons for each in found)


def test_no_loop_around_a_branch_or_an_inner_loop_changes_an_output():
    with contextlib.closing(outcomes(kind="branched")) as stream:
        found = list(itertools.islice(stream, 30))
    assert [f"seed {each.seed}: {each.fault}" for each in found if each.fault] == []
    assert sum("tile" in each.rewrites for each in found) >= 15


@pytest.mark.parametrize("seed", [3570, 5388, 5749, 9267])
def test_earlier_findings_stay_mended(seed):
    """Tied labels; a float16 Transpose's Shape; LogSoftmax of infinity; a hidden shape."""
    assert examine(seed).fault is None

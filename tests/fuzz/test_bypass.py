"""The fuzzer's loops, each behind an If that takes the original nodes for small inputs."""

import dataclasses

import pytest

from onnx_memopt.goal import Goal
from onnx_memopt.passes.tile.bypass import Small, SmallInputCosts
from onnx_memopt.passes.tile.rewrite import apply_region
from onnx_memopt.search.analysed import Further
from onnx_memopt.search.offers import Site
from tests.fuzz import differences


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 400), marks=pytest.mark.slow)])
def test_neither_branch_changes_an_output(seeds, monkeypatch):
    bypasses = []

    def apply(model, timeline, shapes, region, *sizes, **options):
        further = Further(shapes, frozenset([timeline.graph]), None, 1)
        bypass = SmallInputCosts(
            Site(model, Goal(), shapes, timeline, 0, [further]), region
        ).bypass(1)
        if bypass:
            small = Small(bypass.small.measured, bypass.small.most_elements // 2)
            bypass = dataclasses.replace(bypass, small=small)
            bypasses.append(bypass)
        apply_region(model, timeline, shapes, region, *sizes, bypass=bypass, **options)

    monkeypatch.setattr(differences, "apply_region", apply)
    faults = {seed: differences.examine(seed).fault for seed in seeds}
    assert {seed: fault for seed, fault in faults.items() if fault} == {}
    assert len(bypasses) > len(seeds) / 2

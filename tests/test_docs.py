"""Runs the Python examples of the manual, and follows its links."""

import re
import runpy
import shutil

import pytest

from onnx_memopt.cli import optimize, verify
from onnx_memopt.runtime import operators
from tests.files import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def own_registries():
    """Examples register operators, which other tests must not find."""
    before = dict(operators._OPERATORS)
    yield
    operators._OPERATORS.clear()
    operators._OPERATORS.update(before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLES.search(p.read_text("utf-8"))], ids=name_of
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch, own_registries):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "examples.py"
    script.write_text("\n".join(EXAMPLES.findall(page.read_text("utf-8"))), "utf-8")
    assert runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_flag_is_documented():
    helps = "".join(command.make_parser().format_help() for command in (optimize, verify))
    page = (ROOT / "docs" / "cli.md").read_text("utf-8")
    assert {flag for flag in re.findall(r"--[a-z-]+", helps) if flag not in page} == set()

import os
import re
import shutil
import subprocess
import sys
import tomllib

import onnx
import pytest

from models import example
from onnx_memopt import __version__
from tests.files import EXAMPLE, ROOT, listing

SOURCES = {"onnx_memopt": "onnx_memopt", "onnx_memopt.passes": "passes"}


def test_every_package_is_listed():
    """One that is missing would be left out of the wheel in silence."""
    found = {
        ".".join([package, *file.parent.relative_to(ROOT / folder).parts])
        for package, folder in SOURCES.items()
        for file in (ROOT / folder).rglob("*.py")
    }
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert found == set(listed)


def test_the_example_is_what_its_script_makes():
    assert onnx.load(EXAMPLE) == example.build()


def checkout_without_links(source):
    """As Git makes it on Windows, where a link is a text file."""
    for folder in SOURCES.values():
        left_out = shutil.ignore_patterns("__pycache__", "passes")
        shutil.copytree(ROOT / folder, source / folder, ignore=left_out)
    (source / "onnx_memopt" / "passes").write_text("../passes")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    return source


def test_a_checkout_without_links_imports_its_own_passes(tmp_path):
    command = [sys.executable, "-c", "import onnx_memopt.passes as p; print(p.__file__)"]
    found = subprocess.check_output(command, cwd=checkout_without_links(tmp_path), text=True)
    assert found.strip() == str(tmp_path / "passes" / "__init__.py")


@pytest.mark.slow
def test_a_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path):
    source, site = checkout_without_links(tmp_path / "source"), tmp_path / "site"
    wanted = {
        os.path.join(*package.split("."), file.relative_to(source / folder))  # noqa: PTH118
        for package, folder in SOURCES.items()
        for file in (source / folder).rglob("*.*")
    }
    install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", site, source]
    subprocess.run([sys.executable, "-m", *install], check=True)
    assert listing(site) == ["bin", "onnx_memopt", f"onnx_memopt-{__version__}.dist-info"]
    assert {str(f.relative_to(site)) for f in (site / "onnx_memopt").rglob("*.*")} == wanted

    flags = ["-o", "out.onnx", "--dim=batch=2", "--no-measure", "--report=report.html"]
    environment = {**os.environ, "PYTHONPATH": str(site)}
    command = [sys.executable, site / "bin" / "onnx-memopt", EXAMPLE, *flags]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "out.onnx").exists()


def test_no_dependency_is_pinned_or_imported_by_a_private_name():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [requirement for requirement in wanted if "==" in requirement] == []
    private = re.compile(r"^\s*(?:from|import) [\w.]+(?:\._| import _)[a-zA-Z].*", re.MULTILINE)
    files = (file for folder in SOURCES.values() for file in (ROOT / folder).rglob("*.py"))
    assert [line for file in files for line in private.findall(file.read_text("utf-8"))] == []

import gc
import os
import subprocess
import sys
import tempfile

from onnx_memopt import Session
from onnx_memopt.modelio.workspace import workspace
from tests.files import EXAMPLE, listing, proto

DIES = """
import os
from onnx_memopt.modelio.workspace import workspace
with workspace() as folder:
    (folder / "model").touch()
    os._exit(0)
"""


def test_only_the_folder_of_a_dead_run_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "onnx-memopt-checkout").mkdir()
    with workspace() as living:
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", DIES], env=environment, check=True)
        assert len(list(tmp_path.glob("*/model"))) == 1
        with workspace() as later:
            assert listing(tmp_path) == sorted([living.name, later.name, "onnx-memopt-checkout"])
    assert listing(tmp_path) == ["onnx-memopt-checkout"]


SESSION_DIES = """
import os, sys, onnx_memopt
session = onnx_memopt.Session(open(sys.argv[1], "rb").read())
os._exit(0)
"""


def test_a_session_clears_a_killed_ones_folders_and_then_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", SESSION_DIES, EXAMPLE], env=environment, check=True)
    left = set(tmp_path.glob("onnx-memopt-*"))
    session = Session(proto())
    own = set(tmp_path.glob("onnx-memopt-*"))
    assert left and own and left.isdisjoint(own)
    del session
    gc.collect()
    assert not list(tmp_path.glob("onnx-memopt-*"))

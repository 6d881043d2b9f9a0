import os
import subprocess
import sys
import tempfile

from onnx_memopt.validate.workspace import workspace
from tests.files import listing

DIES = """
import os
from onnx_memopt.validate.workspace import workspace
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

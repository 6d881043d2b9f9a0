import contextlib
import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_memopt.errors import InputError
from onnx_memopt.modelio import load_model, save, save_model, to_proto
from tests.files import listing, proto, run_file, write
from tests.helpers import run, signal, weight

FEED = {"x": signal(3, 8)}
BRANCHES = """
g (float[N, 8] x, bool c) => (float[N, 512] y) {
    y = If<then_branch = a () => (float[N, 512] p) { p = MatMul(x, up) },
           else_branch = b () => (float[N, 512] q) {
               k = Constant<value = float {0}>()
               q = MatMul(x, k)
           }>(c)
}"""


def nested_weights():
    """One tensor as an initializer of one branch and a Constant of the other."""
    model = load_model(proto(BRANCHES, {"up": (8, 512)}))
    up = model.graph.initializers.pop("up")
    branches = model.graph[0].attributes
    branches["then_branch"].value.register_initializer(up)
    branches["else_branch"].value[0].attributes["value"] = ir.AttrTensor("value", up.const_value)
    return model


def other_model():
    return proto(weights={"up": weight("a", (8, 512)), "down": weight("b", (512, 8))})


def test_streamed_bytes_are_what_protobuf_writes(tmp_path):
    model = nested_weights()
    assert save_model(model, tmp_path / "out.onnx") == [tmp_path / "out.onnx"]
    assert (tmp_path / "out.onnx").read_bytes() == to_proto(model).SerializeToString()


def test_a_shared_tensor_is_written_once(tmp_path):
    _, data = save_model(nested_weights(), tmp_path / "out.onnx", True)
    assert data.stat().st_size == 8 * 512 * 4
    for branch in (True, False):
        (got,) = run_file(tmp_path / "out.onnx", {**FEED, "c": np.array(branch)})
        np.testing.assert_allclose(got, FEED["x"] @ weight("up", (8, 512)), atol=1e-5)


def test_external_weights_are_page_aligned_and_shapes_stay_inside(tmp_path):
    weights = {"up": (8, 100), "down": (100, 8), "sizes": np.arange(300)}
    save_model(load_model(proto(weights=weights)), tmp_path / "out.onnx", True)
    stored = onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer
    offsets = [[e.value for e in t.external_data if e.key == "offset"] for t in stored]
    assert offsets == [["0"], ["4096"], []]


def test_only_weights_of_64_kib_are_aligned_so_far(tmp_path):
    weights = {"up": (8, 100), "down": (100, 8), "a": (16_385,), "b": (256,), "c": (16_384,)}
    save_model(load_model(proto(weights=weights)), tmp_path / "out.onnx", True)
    stored = onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer
    offsets = [int(e.value) for t in stored for e in t.external_data if e.key == "offset"]
    assert offsets == [0, 4096, 65_536, 135_168, 196_608]


def test_weights_stay_as_they_came_until_they_pass_the_limit(tmp_path, monkeypatch):
    external = load_model(write(proto(), tmp_path / "é 模型.onnx", "poids é"))
    written = save_model(external, tmp_path / "new folder" / "é.onnx")
    assert [path.name for path in written] == ["é.onnx", "é.onnx.data"]
    assert len(save_model(external, tmp_path / "embedded.onnx", False)) == 1
    monkeypatch.setattr(save, "MAX_PROTO_BYTES", 60_000)
    assert len(save_model(load_model(proto()), tmp_path / "large.onnx")) == 2


def test_saving_over_the_input_keeps_the_model_usable(tmp_path):
    original = proto()
    original.graph.initializer.insert(0, onnx.numpy_helper.from_array(np.ones(3), "shifts_offsets"))
    path = write(original, tmp_path / "m.onnx", "m.onnx.data")
    model = load_model(path)
    for target in (path, path, tmp_path / "again.onnx"):
        save_model(model, target)
        np.testing.assert_array_equal(run_file(target, FEED), run(proto(), FEED))
    assert listing(tmp_path) == ["again.onnx", "again.onnx.data", "m.onnx", "m.onnx.data"]


def test_the_data_of_a_renamed_input_is_not_overwritten(tmp_path):
    source = write(proto(), tmp_path / "backup.onnx", "m.onnx.data")
    data = (tmp_path / "m.onnx.data").read_bytes()
    assert save_model(load_model(source), tmp_path / "m.onnx")[1].name == "m.onnx.1.data"
    with pytest.raises(InputError, match="already uses that file"):
        save_model(load_model(source), tmp_path / "m.onnx.data")
    assert (tmp_path / "m.onnx.data").read_bytes() == data


def test_saving_over_links_leaves_the_cache_alone(tmp_path):
    blobs = write(proto(), tmp_path / "blobs" / "m.onnx", "m.onnx.data").parent
    stored = {path: path.read_bytes() for path in blobs.iterdir()}
    for path in stored:
        (tmp_path / path.name).symlink_to(path)
    save_model(load_model(tmp_path / "m.onnx"), tmp_path / "m.onnx")
    assert {path: path.read_bytes() for path in blobs.iterdir()} == stored
    np.testing.assert_array_equal(run_file(tmp_path / "m.onnx", FEED), run(proto(), FEED))


def test_an_existing_output_gives_the_same_bytes_and_keeps_its_mode(tmp_path):
    model, path = load_model(proto()), tmp_path / "out.onnx"
    first = [file.read_bytes() for file in save_model(model, path, True)]
    path.chmod(0o640)
    assert [file.read_bytes() for file in save_model(model, path, True)] == first
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_at_any_step_leaves_the_earlier_model_or_the_new(
    tmp_path, monkeypatch, external, failure
):
    earlier, new = run(other_model(), FEED)[0], run(proto(), FEED)[0]

    def which(folder):
        (got,) = run_file(folder / "out.onnx", FEED)
        return [np.array_equal(got, wanted) for wanted in (earlier, new)].index(True)

    outcomes = []
    for failing_step in itertools.count():
        folder = tmp_path / str(failing_step)
        save_model(load_model(other_model()), folder / "out.onnx", True)
        steps = itertools.count()

        def faulty(real, folder=folder, steps=steps, failing_step=failing_step):
            def call(*arguments):
                if next(steps) == failing_step:
                    shutil.copytree(folder, tmp_path / f"killed{failing_step}")
                    raise failure
                return real(*arguments)

            return call

        with monkeypatch.context() as patch, contextlib.suppress(InputError, KeyboardInterrupt):
            patch.setattr(os, "fsync", faulty(os.fsync))
            patch.setattr(Path, "replace", faulty(Path.replace))
            save_model(load_model(proto()), folder / "out.onnx", external)
            break
        outcomes.append(which(folder))
        assert which(tmp_path / f"killed{failing_step}") == outcomes[-1]
        if outcomes[-1] == 0:
            assert listing(folder) == ["out.onnx", "out.onnx.data"]
    assert which(folder) == 1
    assert outcomes == ([0, 0, 0, 0, 1, 1] if external else [0, 0])


@pytest.mark.parametrize("target", [".", "file/out.onnx"])
def test_an_impossible_place_is_refused(tmp_path, target):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write"):
        save_model(load_model(proto()), tmp_path / target)


COPY = """
import sys
from onnx_memopt.modelio import load_model, save_model
from onnx_memopt.validate.meters import host_meter
meter = host_meter()
save_model(load_model(sys.argv[1]), sys.argv[2], durable=False)
print(meter.peak_bytes())
"""


@pytest.mark.slow
@pytest.mark.parametrize(("data_file", "copies"), [(None, 2.2), ("weights", 0.1)])
def test_weights_are_held_at_most_twice_and_external_ones_never(tmp_path, data_file, copies):
    weights = {f"w{i}": np.ones(2**20, np.float32) for i in range(24)}
    path = write(
        proto(weights={"up": (8, 4), "down": (4, 8), **weights}), tmp_path / "m", data_file
    )
    peak_bytes = subprocess.check_output([sys.executable, "-c", COPY, path, tmp_path / "out"])
    assert int(peak_bytes) < copies * 24 * 2**22

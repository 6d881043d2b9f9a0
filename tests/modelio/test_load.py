import contextlib
import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_memopt import limits
from onnx_memopt.errors import InputError
from onnx_memopt.modelio import load_model, to_proto
from tests.files import proto, write
from tests.helpers import weight


def refusal(source):
    with pytest.raises(InputError) as caught:
        load_model(source)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (proto().SerializeToString()[:999], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04....", "PyTorch checkpoint"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x14\0\0\0ORTM", ".ort format"),
        (onnx.numpy_helper.from_array(np.ones(3)).SerializeToString(), "no graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "model.onnx")


def test_a_folder_or_a_missing_file_is_refused(tmp_path):
    write(proto(), tmp_path / "inside.onnx")
    assert "inside.onnx" in refusal(tmp_path)
    assert "No such file" in refusal(tmp_path / "absent.onnx")
    assert "not int" in refusal(3)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("a = Add(x, b) b = Tanh(a) y = Relu(b)", "cycle: 'a' -> 'b' -> 'a'"),
        ("y = Add(x, gone)", "reads 'gone', which nothing defines"),
        ("y = Relu(x) y = Tanh(x)", "'y' is defined twice"),
        ("z = Relu(x)", "makes its output 'y'"),
    ],
)
def test_a_broken_graph_is_refused(nodes, cause):
    header = '<ir_version: 8, opset_import: ["": 18]> g (float[N] x) => (float[N] y)'
    assert cause in refusal(onnx.parser.parse_model(f"{header} {{ {nodes} }}"))


def relocated(folder, location):
    path = write(proto(), folder / "inner" / "model.onnx", "weights")
    (folder / "secret").write_bytes((folder / "inner" / "weights").read_bytes())
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    return write(model, path)


@pytest.mark.parametrize(
    "location", ["../secret", "a/../../secret", "{folder}/secret", "C:\\x", ""]
)
def test_data_never_resolves_outside_the_folder(tmp_path, location):
    path = relocated(tmp_path, location.format(folder=tmp_path))
    assert "not a file inside the model's folder" in refusal(path)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_the_folder_is_followed(tmp_path, link):
    path = relocated(tmp_path, "link")
    link(tmp_path / "secret", path.with_name("link"))
    up = load_model(path).graph.initializers["up"].const_value
    assert isinstance(up, ir.ExternalTensor)
    np.testing.assert_array_equal(up.numpy(), weight("up", (8, 1024)))


def test_missing_short_or_odd_data_files_are_refused(tmp_path):
    path = write(proto(), tmp_path / "model.onnx", "weights")
    assert "give the model's path" in refusal(onnx.load(path, load_external_data=False))
    os.truncate(tmp_path / "weights", 65_000)
    assert "cut short" in refusal(path)
    (tmp_path / "weights").unlink()
    assert "No such file" in refusal(path)
    (tmp_path / "weights").mkdir()
    assert "ordinary file" in refusal(path)


@pytest.mark.parametrize(
    ("dims", "cause"),
    [([2**30, 2**30], "beyond the limit"), ([-1], "impossible"), ([2**35], "does not fit")],
)
def test_a_declared_size_is_not_believed(dims, cause):
    model = proto()
    model.graph.initializer.add(name="huge", data_type=onnx.TensorProto.FLOAT, dims=dims)
    assert cause in refusal(model)


def calling(levels, calls_each, last="Relu"):
    """Functions that each call the next one several times."""
    model = proto("g (float[N] x) => (float[N] y) { y = local.F0(x) }", {})
    for level in range(levels):
        callee = f"local.F{level + 1}" if level + 1 < levels else last
        calls = " ".join(f"v{i + 1} = {callee}(v{i})" for i in range(calls_each))
        header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
        text = f"{header} F{level} (v0) => (v{calls_each}) {{ {calls} }}"
        model.functions.append(onnx.parser.parse_function(text))
    return model


def test_functions_count_as_what_they_expand_to():
    assert len(load_model(calling(5, 10)).functions) == 5
    assert f"{limits.MAX_NODES:,} nodes" in refusal(calling(20, 10))
    assert "nested beyond" in refusal(calling(limits.MAX_NESTING + 1, 1))
    assert "calls itself" in refusal(calling(2, 1, last="local.F0"))


def test_a_long_chain_needs_no_recursion():
    nodes = " ".join(f"v{i + 1} = Neg(v{i})" for i in reversed(range(3000)))
    model = load_model(proto(f"g (float[N] v0) => (float[N] v3000) {{ {nodes} }}", {}))
    assert [node.output[0] for node in to_proto(model).graph.node[:2]] == ["v1", "v2"]


@pytest.mark.parametrize("kind", ["proto", "ir", "external"])
def test_the_source_is_not_changed_through_the_copy(tmp_path, kind):
    source = ir.load(write(proto(), tmp_path / "m.onnx", "w")) if kind == "external" else proto()
    source = ir.from_proto(source) if kind == "ir" else source

    def snapshot():
        if kind == "proto":
            return source.SerializeToString()
        return str(source), [value.const_value.name for value in source.graph.initializers.values()]

    before, copy = snapshot(), load_model(source)
    copy.graph.initializers["up"].name = "renamed"
    renamed = next(t for t in to_proto(copy).graph.initializer if t.name == "renamed")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(renamed), weight("up", (8, 1024)))
    assert snapshot() == before


SMALL = proto(
    """g (float[N, 2] x, bool c) => (float[N, 2] y) {
        k = Constant<value = float[2] {1, 2}>()
        y = If<then_branch = a () => (float[N, 2] p) { p = MatMul(x, w) },
               else_branch = b () => (float[N, 2] q) { q = Add(x, k) }>(c)
    }""",
    {"w": (2, 2)},
).SerializeToString()


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(SMALL) - 1), st.integers(0, 255)), max_size=3))
def test_damaged_bytes_load_or_give_an_input_error(damage):
    data = bytearray(SMALL)
    for position, byte in damage:
        data[position] = byte
    with contextlib.suppress(InputError):
        assert to_proto(load_model(bytes(data)).clone()).graph.output

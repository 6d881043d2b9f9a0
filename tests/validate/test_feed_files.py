import contextlib
import io
import pickle

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_memopt.errors import InputError
from onnx_memopt.validate.feed_files import read_feed
from tests.helpers import parse, signal

TWO = parse('g (float[N, 2] "a:0", int64[N] ids) => (float y) { y = Identity("a:0") }')
ONE = parse("g (float[N, 2] x) => (float y) { y = Identity(x) }")
FEED = {"a:0": signal(3, 2), "ids": np.arange(3)}


def assert_feed(got, wanted):
    assert got.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


def test_an_archive_gives_every_input(tmp_path):
    np.savez_compressed(tmp_path / "my feed.npz", **FEED)
    assert_feed(read_feed(TWO, tmp_path / "my feed.npz"), FEED)


def test_arrays_are_named_by_prefix_or_by_file(tmp_path):
    np.save(tmp_path / "12:30.npy", np.asfortranarray(FEED["a:0"]).astype(">f4"))
    np.save(tmp_path / "ids.npy", FEED["ids"])
    assert_feed(read_feed(TWO, [f"a:0:{tmp_path / '12:30.npy'}", tmp_path / "ids.npy"]), FEED)


def test_a_single_input_needs_no_name(tmp_path):
    np.save(tmp_path / "any.npy", FEED["a:0"])
    np.savez(tmp_path / "any.npz", FEED["a:0"])
    for name in ("any.npy", "any.npz"):
        assert_feed(read_feed(ONE, tmp_path / name), {"x": FEED["a:0"]})


@pytest.mark.parametrize("names", [("", ""), ("a:0", "ids"), ("ids", "a:0"), ("x", "y")])
def test_a_test_data_folder_goes_by_name_or_else_by_position(tmp_path, names):
    (tmp_path / "test_data_set_0").mkdir()
    for index, (name, by_position) in enumerate(zip(names, FEED.values(), strict=True)):
        tensor = onnx.numpy_helper.from_array(FEED.get(name, by_position), name)
        (tmp_path / "test_data_set_0" / f"input_{index}.pb").write_bytes(tensor.SerializeToString())
    assert_feed(read_feed(TWO, tmp_path), FEED)


def test_text_and_bfloat16_survive_numpy_files(tmp_path):
    model = parse("g (string[N] words, bfloat16[N] x) => (float y) { y = Identity(x) }")
    half = np.array([1.5, -2], model.graph.inputs[1].dtype.numpy())
    np.savez(tmp_path / "feed.npz", words=np.array(["grün", ""]), x=half)
    wanted = {"words": np.array(["grün", ""], object), "x": half}
    assert_feed(read_feed(model, tmp_path / "feed.npz"), wanted)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(tmp_path):
    payload = np.array([Touches(tmp_path / "ran")], object)
    np.savez(tmp_path / "a.npz", x=payload)
    np.save(tmp_path / "b.npy", payload)
    (tmp_path / "c.npy").write_bytes(pickle.dumps(payload))
    for name in ("a.npz", "b.npy", "c.npy"):
        with pytest.raises(InputError, match=r"never unpickled|not a NumPy file"):
            read_feed(ONE, tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"z": np.ones(1)}, r"no input 'z'; its inputs are: 'a:0' \(float, Nx2\), 'ids'"),
        ({"a:0": np.ones((3, 2))}, "takes float32, not float64"),
        ({"ids": np.ones((3, 2), np.int64)}, "its rank is 1"),
        ({"ids": [[1], [2, 3]]}, "not an array"),
        ("absent.npz", "cannot read absent.npz: No such file"),
        ("ids:absent.npy", "cannot read absent.npy"),
    ],
)
def test_a_wrong_input_is_told_what_is_valid(source, message):
    with pytest.raises(InputError, match=message):
        read_feed(TWO, source)


def archive():
    file = io.BytesIO()
    np.savez(file, **FEED)
    return file.getvalue()


@given(st.integers(0, len(archive()) - 1), st.integers(0, 255), st.booleans())
def test_a_damaged_archive_is_read_or_refused(tmp_path_factory, position, byte, is_cut):
    data = bytearray(archive())
    data[position] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    path.write_bytes(data[:position] if is_cut else data)
    with contextlib.suppress(InputError):
        for name, array in read_feed(TWO, path).items():
            np.testing.assert_array_equal(array, FEED[name])

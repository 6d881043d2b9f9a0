"""Small models on disk, for the tests of loading, validation and the command line."""

from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from tests.helpers import parse

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "models" / "example.onnx"
SQUEEZED = {"budget": 1, "max_slowdown": 100, "verify": False, "measure": False}

MLP = """
mlp (float[N, 8] x) => (float[N, 8] y) {
    wide = MatMul(x, up)
    h = Tanh(wide)
    y = MatMul(h, down)
}"""


def proto(text=MLP, weights=None, **options):
    """4096 rows make each of the default graph's two intermediates 16 MiB."""
    weights = {"up": (8, 1024), "down": (1024, 8)} if weights is None else weights
    model = ir.to_proto(parse(text, weights, **options))
    del model.graph.value_info[:]
    return model


def normalised_cnn():
    """A map is either held across its statistic, or computed again."""
    text = """g (float[1, 1, H, W] x) => (float[1, 1, H, W] y) {
        a = Conv(x, first) b = Conv<pads = [1, 1, 1, 1]>(a, w)
        c = InstanceNormalization(b, gain, gain) d = Conv<pads = [1, 1, 1, 1]>(c, w)
        y = Conv(d, last) }"""
    weights = {"first": (32, 1, 1, 1), "w": (32, 32, 3, 3), "gain": (32,), "last": (1, 32, 1, 1)}
    return proto(text, weights)


def write(model, path, data_file=None):
    """Write a proto unchecked; with `data_file`, its weights go there."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    path.parent.mkdir(parents=True, exist_ok=True)
    if data_file:
        with (path.parent / data_file).open("wb") as file:
            for tensor in copy.graph.initializer:
                entries = {"location": data_file, "offset": file.tell()}
                entries["length"] = file.write(tensor.raw_data)
                for key, value in entries.items():
                    tensor.external_data.add(key=key, value=str(value))
                tensor.data_location = tensor.EXTERNAL
                tensor.ClearField("raw_data")
    path.write_bytes(copy.SerializeToString())
    return path


def run_file(path, feed):
    return ort.InferenceSession(str(path), providers=["CPUExecutionProvider"]).run(None, feed)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())

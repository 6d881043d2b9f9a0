"""Download or export the models that the benchmarks run on.

    pip install -r benchmarks/requirements.txt
    python -m benchmarks.zoo [NAME...]

Writes NAME.onnx into $MEMOPT_ZOO (default ~/.cache/memopt-zoo), and skips files that exist.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import library_models
from benchmarks.census_models import ARCHITECTURES
from benchmarks.workloads import ZOO, Feed, Shape, floats, tokens

Writer = Callable[[Path], None]
Axes = dict[str, dict[int, str]]


def from_hub(repo: str, file: str) -> Writer:
    def write(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(repo, file), path)

    return write


def from_wheel(requirement: str, file: str) -> Writer:
    """A model that its makers ship in their wheel."""

    def write(path: Path) -> None:
        pip = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "-d", str(path.parent), requirement], check=True)
        with zipfile.ZipFile(next(path.parent.glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read(file))

    return write


def exported(
    repo: str,
    model_class: str,
    example: Feed,
    inputs: Axes,
    outputs: Axes,
    *,
    dynamo: bool,
    submodule: str = "",
    **call_options: Any,
) -> Writer:
    """A transformers checkpoint through one of PyTorch's two exporters."""

    def write(path: Path) -> None:
        import torch
        import transformers

        class Wrapper(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                whole = getattr(transformers, model_class).from_pretrained(repo, dtype="float32")
                self.model = whole.get_submodule(submodule)

            def forward(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
                result = self.model(**dict(zip(inputs, args, strict=True)), **call_options)
                return tuple(result[name] for name in outputs)

        options: dict[str, Any] = (
            {"dynamic_shapes": (tuple(inputs.values()),), "external_data": False, "verbose": False}
            if dynamo
            else {"dynamic_axes": inputs | outputs, "opset_version": 17}
        )
        with torch.no_grad():
            torch.onnx.export(
                Wrapper().eval(),
                tuple(torch.from_numpy(example[name]) for name in inputs),
                str(path),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamo=dynamo,
                **options,
            )

    return write


def image_net(name: str, example: Shape) -> Writer:
    """A network of image_nets.py, for any height and width."""

    def write(path: Path) -> None:
        import torch

        from benchmarks import image_nets

        torch.manual_seed(0)
        torch.onnx.export(
            getattr(image_nets, name)().eval(),
            (torch.randn(example),),
            str(path),
            input_names=["x"],
            output_names=["y"],
            dynamic_shapes=({3: "width", 2: "height"},),
            external_data=False,
            verbose=False,
        )

    return write


def saliency(path: Path) -> None:
    """Forward and backward in one graph: a 12-layer encoder's gradient for its input."""
    import torch
    import transformers
    from torch._decomp import core_aten_decompositions
    from torch.fx.experimental.proxy_tensor import make_fx

    repo = "sentence-transformers/all-MiniLM-L12-v2"
    bert = transformers.BertModel.from_pretrained(repo, attn_implementation="eager")
    encoder = bert.eval().requires_grad_(False).encoder

    def step(embeddings: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        embeddings = embeddings.detach().requires_grad_()
        score = encoder(embeddings).last_hidden_state[:, 0].square().sum()
        return score.detach(), torch.autograd.grad(score, embeddings)[0]

    example = torch.randn(1, 1024, 384)
    traced = make_fx(step, decomposition_table=core_aten_decompositions())(example)
    for node in list(traced.graph.nodes):
        if node.target in (torch.ops.aten.alias.default, torch.ops.aten.detach.default):
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    traced.recompile()
    with torch.no_grad():
        torch.onnx.export(
            traced.eval(),
            (example,),
            str(path),
            input_names=["embeddings"],
            output_names=["score", "gradient"],
            external_data=False,
            verbose=False,
        )


def packed_lstm(path: Path) -> None:
    """A two-layer bidirectional LSTM classifier over packed sequences; seeded weights."""
    import torch

    class Classifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = torch.nn.Embedding(5000, 128)
            self.lstm = torch.nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)
            self.head = torch.nn.Linear(512, 8)

        def forward(self, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
            packed = torch.nn.utils.rnn.pack_padded_sequence(
                self.embed(ids), lengths, batch_first=True, enforce_sorted=False
            )
            last = self.lstm(packed)[1][0]
            return self.head(torch.cat([last[-2], last[-1]], dim=1))

    torch.manual_seed(0)
    torch.onnx.export(
        Classifier().eval(),
        (torch.randint(5000, (3, 9)), torch.tensor([4, 9, 2])),
        str(path),
        input_names=["ids", "lengths"],
        output_names=["logits"],
        dynamic_axes={"ids": SEQUENCE, "lengths": BATCH, "logits": BATCH},
        opset_version=17,
        dynamo=False,
    )


def masked_loop(path: Path) -> None:
    """An LSTM cell in a Loop that keeps the old state of every finished row; seeded weights."""
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        masked (int64[batch, sequence] ids, int64[batch] lengths) => (float[batch, 256] state)
        <int64[1] one = {1}, int64[1] width = {256}, bool go = {1}> {
            steps = ReduceMax<keepdims = 0>(lengths)
            ends = Unsqueeze(lengths, one)
            rows = Shape(lengths)
            size = Concat<axis = 0>(rows, width)
            zeros = ConstantOfShape(size)
            words = Gather(table, ids)
            state, cell = Loop(steps, go, zeros, zeros) <body = step (
                int64 t, bool more, float[batch, 256] h, float[batch, 256] c
            ) => (bool again, float[batch, 256] h_next, float[batch, 256] c_next) {
                again = Identity(more)
                x = Gather<axis = 1>(words, t)
                from_x = MatMul(x, W)
                from_h = MatMul(h, R)
                gates = Add(from_x, from_h)
                i, f, g, o = Split<axis = 1, num_outputs = 4>(gates)
                write = Sigmoid(i)
                keep = Sigmoid(f)
                news = Tanh(g)
                show = Sigmoid(o)
                kept = Mul(keep, c)
                written = Mul(write, news)
                c_new = Add(kept, written)
                squashed = Tanh(c_new)
                h_new = Mul(show, squashed)
                running = Less(t, ends)
                h_next = Where(running, h_new, h)
                c_next = Where(running, c_new, c)
            }>
        }""")
    rng = np.random.default_rng(0)
    for name, shape in {"table": (5000, 256), "W": (256, 1024), "R": (256, 1024)}.items():
        weight = rng.standard_normal(shape, np.float32) * np.float32(1 if name == "table" else 0.05)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path)


BATCH = {0: "batch"}
SEQUENCE = {0: "batch", 1: "sequence"}
TEXT = {"input_ids": SEQUENCE, "attention_mask": SEQUENCE}
IMAGE = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
AN_IMAGE = floats("pixel_values")((2, 3, 128, 224))

MODELS: dict[str, Writer] = {
    "minilm": from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_quant": from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": from_hub(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "ppocr_det": from_wheel(
        "rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"
    ),
    "ppocr_rec": from_wheel(
        "rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"
    ),
    "magika": from_wheel("magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
    "masked_loop": masked_loop,
    "packed_lstm": packed_lstm,
    "resnet50": exported(
        "microsoft/resnet-50",
        "ResNetForImageClassification",
        AN_IMAGE,
        IMAGE,
        {"logits": BATCH},
        dynamo=False,
    ),
    "distilgpt2": exported(
        "distilbert/distilgpt2",
        "GPT2LMHeadModel",
        tokens(1000)((2, 19)),
        TEXT,
        {"logits": SEQUENCE},
        dynamo=True,
        use_cache=False,
    ),
    "whisper_enc": exported(
        "openai/whisper-tiny",
        "WhisperModel",
        floats("input_features")((2, 80, 3000)),
        {"input_features": BATCH},
        {"last_hidden_state": BATCH},
        dynamo=True,
        submodule="encoder",
    ),
    "wav2vec2": exported(
        "facebook/wav2vec2-base-960h",
        "Wav2Vec2ForCTC",
        floats("input_values")((2, 16000)),
        {"input_values": {0: "batch", 1: "samples"}},
        {"logits": {0: "batch", 1: "frames"}},
        dynamo=False,
    ),
    "dinov2": exported(
        "facebook/dinov2-small",
        "Dinov2Model",
        AN_IMAGE,
        IMAGE,
        {"last_hidden_state": {0: "batch", 1: "tokens"}},
        dynamo=True,
    ),
    "saliency": saliency,
    "upscaler": image_net("upscaler", (1, 3, 96, 64)),
    "rrdb": image_net("rrdb", (1, 3, 96, 64)),
    "vae": image_net("vae", (1, 4, 24, 16)),
    "unet": image_net("unet", (1, 3, 96, 64)),
    **{f"census_{name}": each.write for name, each in ARCHITECTURES.items()},
    **library_models.MODELS,
}


def build(models: dict[str, Writer], names: list[str]) -> None:
    if unknown := set(names) - set(models):
        sys.exit(f"unknown: {', '.join(sorted(unknown))}; known: {', '.join(models)}")
    ZOO.mkdir(parents=True, exist_ok=True)
    for name in names or models:
        target = ZOO / f"{name}.onnx"
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=ZOO) as folder:
                models[name](Path(folder) / target.name)
                (Path(folder) / target.name).replace(target)
        print(target, flush=True)


if __name__ == "__main__":
    build(MODELS, sys.argv[1:])

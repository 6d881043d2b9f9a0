"""The architectures of the census: transformers' own code, narrow, shallow and seeded."""

# ruff: noqa: C408  (settings read best as keywords)

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.workloads import Feed, Shape, floats, pixels, tokens


@dataclass(frozen=True)
class Architecture:
    model_class: str  # in transformers; "Class:submodule" exports a part
    config: dict[str, Any]
    feed: Callable[[Shape], Feed]
    shape: Shape
    odd_shape: Shape | None = None  # without one, it is exported with fixed shapes
    dynamo: bool = False
    shrink: float = 6  # target: original peak / optimised peak, at least

    def write(self, path: Path) -> None:
        import torch
        import transformers

        name, _, submodule = self.model_class.partition(":")
        kind = getattr(transformers, name)
        torch.manual_seed(0)
        model = kind(kind.config_class(**self.config)).eval().get_submodule(submodule)
        small = self.odd_shape or self.shape
        example = {key: torch.from_numpy(array) for key, array in self.feed(small).items()}

        class FirstOutput(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *args: torch.Tensor) -> torch.Tensor:
                result = self.model(**dict(zip(example, args, strict=True)))
                return result if isinstance(result, torch.Tensor) else result[0]

        dynamic = {
            i: f"d{i}" for i, (a, b) in enumerate(zip(self.shape, small, strict=True)) if a != b
        }
        options: dict[str, Any] = (
            {"dynamic_shapes": ((dynamic,) * len(example),), "external_data": False}
            if self.dynamo
            else {"dynamic_axes": dict.fromkeys(example, dynamic), "opset_version": 17}
        )
        with torch.no_grad():
            # Without real batch statistics the signal dies out, and any output would pass.
            batch_norms = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d)
            if norms := [each for each in model.modules() if isinstance(each, batch_norms)]:
                for norm in norms:
                    norm.train().momentum = 1.0
                    torch.nn.init.ones_(norm.weight)
                FirstOutput()(*map(torch.from_numpy, self.feed((2, *small[1:])).values()))
            torch.onnx.export(
                FirstOutput().eval(),
                tuple(example.values()),
                str(path),
                input_names=list(example),
                output_names=["output"],
                dynamo=self.dynamo,
                **options,
            )


BLOCKS = dict(hidden_size=256, num_attention_heads=4, num_hidden_layers=3, intermediate_size=1024)
ENCODER = BLOCKS | dict(vocab_size=1000, max_position_embeddings=8192)
SPECIAL = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
DECODER = ENCODER | SPECIAL | dict(num_key_value_heads=2, head_dim=64, use_cache=False)
SPEECH = BLOCKS | dict(conv_dim=(128,) * 7, mask_time_prob=0.0)
CONVNEXT = dict(hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2])
SWIN = dict(embed_dim=48, depths=[2, 2, 2, 2], num_heads=[3, 6, 12, 24])


def text(length: int = 4096) -> tuple[Any, ...]:
    return tokens(1000), (1, length), (2, 301)


def audio(samples: int = 960_000) -> tuple[Any, ...]:
    return floats("input_values"), (1, samples), (2, 40_001)


def image(side: int, *, fixed: bool = False) -> tuple[Any, ...]:
    return pixels, (1, 3, side, side), None if fixed else (2, 3, 160, 224)


# fmt: off
ARCHITECTURES = {
    "deberta": Architecture("DebertaV2Model", ENCODER | dict(
        relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"],
        position_biased_input=False, share_att_key=True, norm_rel_ebd="layer_norm",
        max_position_embeddings=512), *text(3072), shrink=15),
    "mpnet": Architecture("MPNetModel", ENCODER, *text(), shrink=25),
    "modernbert": Architecture("ModernBertModel", ENCODER | SPECIAL | dict(
        cls_token_id=1, sep_token_id=2), *text(), dynamo=True, shrink=25),
    "xlnet": Architecture("XLNetModel", dict(
        vocab_size=1000, d_model=256, n_head=4, n_layer=3, d_inner=1024, use_mems_eval=False),
        *text(2048), shrink=10),
    "llama": Architecture("LlamaForCausalLM", DECODER, *text(), dynamo=True, shrink=25),
    "gemma2": Architecture("Gemma2ForCausalLM", DECODER | dict(sliding_window=512), *text(),
        dynamo=True, shrink=25),
    "bloom": Architecture("BloomForCausalLM", dict(
        vocab_size=1000, hidden_size=256, n_head=4, n_layer=3, use_cache=False),
        *text(), shrink=28),
    "swin": Architecture("SwinModel", SWIN, *image(1344, fixed=True), shrink=12),
    "convnext": Architecture("ConvNextForImageClassification",
        CONVNEXT | dict(layer_scale_init_value=0.5), *image(2048), shrink=9),
    "segformer": Architecture("SegformerForSemanticSegmentation", dict(num_labels=19),
        *image(1024), shrink=13),
    "deeplab": Architecture("MobileNetV2ForSemanticSegmentation", dict(
        output_stride=16, num_labels=21, tf_padding=False), *image(2048), shrink=9),
    "bit": Architecture("BitForImageClassification", dict(
        hidden_sizes=[128, 256, 512, 1024], depths=[1, 2, 2, 1], embedding_size=32), *image(2048),
        shrink=4),
    "mobilevit": Architecture("MobileViTForImageClassification", dict(
        hidden_sizes=[48, 64, 80], neck_hidden_sizes=[16, 16, 24, 48, 64, 80, 320],
        expand_ratio=2.0), *image(768, fixed=True), shrink=9),
    "depth_anything": Architecture("DepthAnythingForDepthEstimation", dict(
        backbone_config=dict(
            model_type="dinov2", hidden_size=192, num_attention_heads=3, num_hidden_layers=4,
            image_size=518, patch_size=14, out_indices=[1, 2, 3, 4], reshape_hidden_states=False),
        reassemble_hidden_size=192, neck_hidden_sizes=[24, 48, 96, 192], fusion_hidden_size=32,
        head_hidden_size=16), *image(980, fixed=True), shrink=4),
    "sam": Architecture("SamVisionModel", dict(
        hidden_size=192, num_attention_heads=3, num_hidden_layers=4, mlp_dim=768,
        global_attn_indexes=[1, 3], initializer_range=0.02), *image(1024, fixed=True), shrink=16),
    "videomae": Architecture("VideoMAEForVideoClassification", BLOCKS | dict(num_frames=32),
        pixels, (1, 32, 3, 224, 224), shrink=5),
    "swin2sr": Architecture("Swin2SRForImageSuperResolution", dict(
        embed_dim=60, depths=[2, 2], num_heads=[6, 6], upsampler="pixelshuffledirect",
        image_size=320), *image(320, fixed=True), shrink=14),
    "conformer": Architecture("Wav2Vec2ConformerModel",
        SPEECH | dict(position_embeddings_type="relative"), *audio(640_000), shrink=8),
    "hubert": Architecture("HubertModel", SPEECH | dict(
        feat_extract_norm="layer", do_stable_layer_norm=True), *audio(), dynamo=True, shrink=15),
    "hifigan": Architecture("SpeechT5HifiGan", dict(upsample_initial_channel=128),
        floats("spectrogram"), (1, 4000, 80), (2, 61, 80), shrink=10),
}
# fmt: on

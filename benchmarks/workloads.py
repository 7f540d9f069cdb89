"""The models that the benchmarks use, and how each peer exports them.

Stable Diffusion's architectures and the hybrid decoders get seeded random weights, which time the
same as trained ones.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import onnxruntime
import torch
import transformers
from storage import WORK, Rebuild, kept, kept_export, output_of

from export_model.execution.layer_timing import processor_name
from export_model.exporters.spec import CaptureSpec
from export_model.inference.tensors import as_tensors
from export_model.kinds import Request
from export_model.models.lookup import specify

_OPTIMUM = """
import sys, diffusers
from optimum.exporters.onnx import export
from optimum.exporters.onnx.model_configs import UNetOnnxConfig
from pathlib import Path
unet = diffusers.UNet2DConditionModel.from_pretrained(sys.argv[1])
unet.register_to_config(requires_aesthetics_score=False, text_encoder_projection_dim=768)
config = UNetOnnxConfig(unet.config, task="semantic-segmentation")
export(unet, config, Path(sys.argv[2]), opset=config.DEFAULT_ONNX_OPSET)
"""


def _sd15() -> Any:
    return diffusers.UNet2DConditionModel(
        sample_size=64, cross_attention_dim=768, attention_head_dim=8
    )


def _sdxl() -> Any:
    return diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )


def _vae() -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        sample_size=512,
    )


_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
"""Those of SmolLM2's tokenizer, which the seeded decoders get."""


def _qwen3_5() -> Any:
    """Qwen3.5's layers, 12 with the gated delta rule and 4 with attention. Vision is a stub."""
    text = transformers.Qwen3_5TextConfig(
        **_IDS,
        vocab_size=49152,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=16,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    )
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 1024}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision, tie_word_embeddings=True
    )
    return transformers.Qwen3_5ForConditionalGeneration(config)


def _lfm2() -> Any:
    """10 layers with a short convolution, and 6 with attention."""
    config = transformers.Lfm2Config(
        **_IDS,
        vocab_size=65536,
        hidden_size=1024,
        intermediate_size=6656,
        num_hidden_layers=16,
        num_attention_heads=16,
        num_key_value_heads=8,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
        tie_word_embeddings=True,
    )
    return transformers.Lfm2ForCausalLM(config)


def _granite() -> Any:
    """28 layers with Mamba 2, and 4 with attention."""
    config = transformers.GraniteMoeHybridConfig(
        **_IDS,
        vocab_size=100352,
        hidden_size=768,
        shared_intermediate_size=2048,
        num_local_experts=0,
        num_experts_per_tok=0,
        num_hidden_layers=32,
        num_attention_heads=12,
        num_key_value_heads=4,
        layer_types=["attention" if n in (10, 13, 17, 27) else "mamba" for n in range(32)],
        mamba_n_heads=48,
        mamba_d_head=32,
        mamba_d_state=128,
        position_embedding_type="nope",
        tie_word_embeddings=True,
    )
    return transformers.GraniteMoeHybridForCausalLM(config)


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    source: str | Callable[[], Any]
    shape: dict[str, int]
    without_head: bool = False
    """Use the checkpoint as `AutoModel` saves it."""
    tokenizer: str | None = None
    """The checkpoint whose tokenizer a seeded model gets."""

    @property
    def is_seeded(self) -> bool:
        return not isinstance(self.source, str)

    def checkpoint(self, seed: int = 0) -> str:
        def save_seeded(folder: Path) -> None:
            torch.manual_seed(seed)
            self.source().save_pretrained(folder)
            if self.tokenizer is not None:
                transformers.AutoTokenizer.from_pretrained(self.tokenizer).save_pretrained(folder)

        def save_without_head(folder: Path) -> None:
            for auto_class in (transformers.AutoModel, transformers.AutoTokenizer):
                auto_class.from_pretrained(self.source).save_pretrained(folder)

        if self.is_seeded:
            return str(kept(f"{self.name}-seed{seed}", save_seeded))
        if self.without_head:
            return str(kept(f"{self.name}-checkpoint", save_without_head))
        return self.source

    def spec(self, static: bool = True) -> CaptureSpec:
        return specify(
            Request(self.kind, self.checkpoint(), shape=self.shape if static else {}, static=static)
        )

    def command(
        self, folder: Path, *options: str, static: bool = False, seed: int = 0
    ) -> list[str]:
        shape = [f"--shape={name}={size}" for name, size in self.shape.items()] if static else []
        model = ["--model", self.checkpoint(seed), "-o", str(folder), "--json"]
        return [sys.executable, "-m", "export_model", self.kind, *model, *shape, *options]

    def ours(self, label: str, *options: str, static: bool = False) -> tuple[Path, dict[str, Any]]:
        folder = WORK / f"{self.name}-{label}"
        report = json.loads(output_of(self.command(folder, *options, static=static)))
        return folder / "model.onnx", report

    def kept_ours(self, label: str, *options: str, static: bool = False, rebuild: Rebuild) -> Path:
        """Return the folder of our export, which may be from an earlier run."""
        folder = WORK / f"{self.name}-{label}"
        return kept_export(folder, self.command(folder, *options, static=static), rebuild)

    def stock(self, static: bool = True) -> Path:
        """`torch.onnx.export` with its defaults."""

        def export(folder: Path) -> None:
            spec = self.spec(static)
            # As a user would: the typical size, and a batch of 2 so that it stays dynamic.
            usual = Request(self.kind, self.checkpoint(), shape={"batch": 2}, static=True)
            example = spec.example if static else specify(usual).example
            dynamic = [
                dict.fromkeys(spec.dynamic[name], torch.export.Dim.DYNAMIC) or None
                for name in spec.example
            ]
            torch.onnx.export(
                Flat(spec).eval(),
                tuple(as_tensors(example).values()),
                folder / "model.onnx",
                input_names=list(spec.example),
                dynamic_shapes=None if static else (tuple(dynamic),),
                verbose=False,
            )

        return kept(f"{self.name}-stock{'' if static else '-dynamic'}", export) / "model.onnx"

    def fp32_graph(self) -> Path:
        """The stock graph with dynamic shapes. `torch.onnx.export` fails on T5, which gets ours."""
        if self.name == "flan-t5":
            return self.ours("fp32", "--no-validate")[0]
        return self.stock(static=False)

    def by_optimum(self, python: str) -> Path:
        """optimum-onnx's export of a UNet. `python` is the interpreter of its own environment."""

        def export(folder: Path) -> None:
            output_of([python, "-c", _OPTIMUM, self.checkpoint(), folder / "model.onnx"])

        return kept(f"{self.name}-optimum", export) / "model.onnx"


class Flat(torch.nn.Module):
    """The model with the same inputs and outputs as our export of it."""

    def __init__(self, spec: CaptureSpec) -> None:
        super().__init__()
        self.model, self.spec = spec.module.get(), spec

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(
            self.spec.call(self.model, dict(zip(self.spec.example, inputs, strict=True))).values()
        )


_LATENT = {"batch": 1, "height": 64, "width": 64}
_BERT, _SENTENCE = "google-bert/bert-base-uncased", {"batch": 1, "sequence": 128}
WORKLOADS = {
    each.name: each
    for each in [
        Workload(
            "ddpm",
            "diffusers-unet",
            "google/ddpm-cifar10-32",
            {"batch": 4, "height": 32, "width": 32},
        ),
        Workload("sd15", "diffusers-unet", _sd15, _LATENT | {"sequence": 77}),
        Workload("vae", "diffusers-vae-decoder", _vae, _LATENT),
        Workload(
            "sdxl",
            "diffusers-unet",
            _sdxl,
            {"batch": 1, "height": 128, "width": 128, "sequence": 77},
        ),
        Workload("vit", "transformers", "google/vit-base-patch16-224", {"batch": 1}),
        Workload("bert", "transformers", _BERT, _SENTENCE),
        Workload("bert-encoder", "transformers", _BERT, _SENTENCE, without_head=True),
        Workload("e5", "transformers", "intfloat/e5-small-v2", _SENTENCE),
        Workload("smollm2", "transformers", _SMOLLM2, {}),
        Workload("qwen3.5", "transformers", _qwen3_5, {}, tokenizer=_SMOLLM2),
        Workload("lfm2", "transformers", _lfm2, {}, tokenizer=_SMOLLM2),
        Workload("granite", "transformers", _granite, {}, tokenizer=_SMOLLM2),
        Workload(
            "resnet",
            "transformers",
            "microsoft/resnet-50",
            {"batch": 1, "height": 224, "width": 224},
        ),
        Workload("flan-t5", "transformers", "google/flan-t5-small", _SENTENCE),
        Workload("minilm", "transformers", "sentence-transformers/all-MiniLM-L6-v2", _SENTENCE),
        Workload(
            "sst2",
            "transformers",
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            _SENTENCE,
        ),
    ]
}


def machine() -> str:
    versions = f"torch {torch.__version__}, onnxruntime {onnxruntime.__version__}"
    return f"{processor_name()}, {versions}"


def table(head: list[str], rows: list[list[Any]]) -> None:
    """Print a Markdown table."""
    table_head(head)
    for row in rows:
        table_row(row)
    print()


def table_head(head: list[str]) -> None:
    table_row(head)
    table_row(["---"] * len(head))


def table_row(row: list[Any]) -> None:
    print("| " + " | ".join(map(str, row)) + " |", flush=True)

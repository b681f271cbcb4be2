#!/usr/bin/env python3
"""Exports real networks with both of torch.onnx.export's exporters, for compare_onnx.py.

    torch_exports.py FOLDER [-k TEXT]

Needs: pip install torch timm transformers onnx onnxscript. Trained weights come from Hugging Face. Each export is
FOLDER/NETWORK.EXPORTER/model.onnx, with its inputs in inputs*.npz; one that is already there is kept.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
import transformers

EXPORTERS = ("torchscript", "dynamo")


@dataclass
class Network:
    module: torch.nn.Module
    # The first is the one to export with; the others differ in the sizes of `free_axes`.
    samples: list[dict[str, torch.Tensor]]
    free_axes: dict[int, str]


class FirstOutput(torch.nn.Module):
    """Gives a transformers model positional inputs and one tensor as its result."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, first: torch.Tensor, second: torch.Tensor | None = None) -> torch.Tensor:
        return self.model(**dict(zip(self.names, (first, second), strict=False)))[0]


def images(module: torch.nn.Module) -> Network:
    return Network(module, [{"pixels": torch.randn(batch, 3, 224, 224)} for batch in (2, 1)], {0: "batch"})


def random_images(name: str) -> Network:
    """Freshly made blocks are often scaled to almost nothing, which would hide their mistakes."""
    module = timm.create_model(name)
    for key, parameter in module.named_parameters():
        if parameter.ndim == 1:
            torch.nn.init.uniform_(parameter, *((-0.2, 0.2) if key.endswith("bias") else (0.5, 1.0)))
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        module(torch.randn(2, 3, 224, 224))  # sets BatchNorm's statistics
    return images(module)


def text(model: transformers.PreTrainedModel) -> Network:
    model.config.use_cache = False
    samples = []
    for batch, length in ((2, 16), (1, 37)):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[-1, -3:] = 0
        samples.append({"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask})
    return Network(FirstOutput(model, list(samples[0])), samples, {0: "batch", 1: "length"})


def vit() -> Network:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return images(FirstOutput(model, ["pixel_values"]))


def whisper_encoder() -> Network:
    encoder = transformers.AutoModel.from_pretrained("openai/whisper-tiny").get_encoder()
    return Network(FirstOutput(encoder, ["input_features"]), [{"features": torch.randn(1, 80, 3000)}], {})


NETWORKS: dict[str, Callable[[], Network]] = {
    "distilbert": lambda: text(transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")),
    "distilgpt2": lambda: text(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")),
    "whisper_encoder": whisper_encoder,
    "vit": vit,
    "resnet50": lambda: images(timm.create_model("resnet50.a1_in1k", pretrained=True)),
    "convnext": lambda: random_images("convnext_tiny"),
    "efficientnet": lambda: random_images("efficientnet_b0"),
    "swin": lambda: random_images("swin_tiny_patch4_window7_224"),
}


def export(network: Network, exporter: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    names, inputs = list(network.samples[0]), tuple(network.samples[0].values())
    module, path = network.module.eval(), folder / "model.onnx"
    if exporter == "dynamo":
        shapes = [dict.fromkeys(network.free_axes, torch.export.Dim.DYNAMIC)] * len(names)
        torch.onnx.export(module, inputs, path, input_names=names, dynamo=True, dynamic_shapes=shapes, verbose=False)
    else:
        axes = dict.fromkeys(names, network.free_axes)
        torch.onnx.export(module, inputs, path, input_names=names, dynamo=False, dynamic_axes=axes)
    for index, sample in enumerate(network.samples):
        np.savez(folder / f"inputs{index}.npz", allow_pickle=False, **{key: x.numpy() for key, x in sample.items()})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-k", default="", help="only exports whose name holds this text")
    args = parser.parse_args()
    for name, make in NETWORKS.items():
        for exporter in EXPORTERS:
            folder = args.folder / f"{name}.{exporter}"
            if args.k in folder.name and not (folder / "inputs0.npz").exists():
                torch.manual_seed(0)
                export(make(), exporter, folder)
                print(f"wrote {folder}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())

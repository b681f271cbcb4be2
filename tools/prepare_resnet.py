#!/usr/bin/env python3
"""Gathers what c_examples/classify_photo.c needs in one folder: timm's ResNet-18 weights as they are published, a
symbol that reads them by their own names, ImageNet's labels, and a photograph cropped as timm crops it.

Needs: pip install huggingface_hub pillow scikit-image
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from symbol_writer import Symbol

MODEL = "timm/resnet18.a1_in1k"
# timm's repository lists no labels; this one has the same thousand classes in the same order.
LABELS = "microsoft/resnet-50"
SIDE, CROP_SHARE = 224, 0.95


def resnet18() -> str:
    symbol = Symbol()

    def conv_norm(x: int, conv: str, norm: str, filters: int, size: int, stride: int) -> int:
        window = {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2, size // 2)}
        weight = symbol.variable(f"{conv}.weight")
        x = symbol.add("Convolution", conv, [x, weight], num_filter=filters, no_bias=True, **window)
        statistics = [symbol.variable(f"{norm}.{part}") for part in ("weight", "bias", "running_mean", "running_var")]
        return symbol.add("BatchNorm", norm, [x, *statistics], eps=1e-5, fix_gamma=False)

    def relu(x: int, name: str) -> int:
        return symbol.add("Activation", name, [x], act_type="relu")

    x = relu(conv_norm(symbol.variable("data"), "conv1", "bn1", 64, 7, 2), "act1")
    x = symbol.add("Pooling", "maxpool", [x], pool_type="max", kernel=(3, 3), stride=(2, 2), pad=(1, 1))
    for stage, filters in enumerate((64, 128, 256, 512), 1):
        for block in (0, 1):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = relu(conv_norm(x, f"{name}.conv1", f"{name}.bn1", filters, 3, stride), f"{name}.act1")
            y = conv_norm(y, f"{name}.conv2", f"{name}.bn2", filters, 3, 1)
            if stride > 1:
                x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", filters, 1, stride)
            x = relu(symbol.add("elemwise_add", f"{name}.add", [y, x]), f"{name}.act2")
    x = symbol.add("Pooling", "global_pool", [x], pool_type="avg", kernel=(1, 1), global_pool=True)
    x = symbol.add("FullyConnected", "fc", [x, *map(symbol.variable, ("fc.weight", "fc.bias"))], num_hidden=1000)
    return symbol.json(symbol.add("softmax", "probabilities", [x]))


def photograph(path: Path | None) -> Image.Image:
    """The user's photograph, upright, or else Stefan van der Walt's cat (CC0) that scikit-image ships."""
    if path is None:
        from skimage import data

        return Image.fromarray(data.chelsea())
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def cropped(image: Image.Image) -> Image.Image:
    short_side = int(SIDE / CROP_SHARE)
    width, height = (short_side * side // min(image.size) for side in image.size)
    left, top = round((width - SIDE) / 2), round((height - SIDE) / 2)
    return image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + SIDE, top + SIDE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photo", type=Path, nargs="?")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    try:
        cropped(photograph(args.photo)).save(args.folder / "photo.ppm")
    except OSError as error:
        sys.exit(f"cannot read the photograph: {error}")
    shutil.copyfile(hf_hub_download(MODEL, "model.safetensors"), args.folder / "model.safetensors")
    labels = json.loads(Path(hf_hub_download(LABELS, "config.json")).read_text())["id2label"]
    (args.folder / "labels.txt").write_text("".join(f"{labels[str(number)]}\n" for number in range(len(labels))))
    (args.folder / "symbol.json").write_text(resnet18())


if __name__ == "__main__":
    main()

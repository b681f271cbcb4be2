#!/usr/bin/env python3
"""Writes well-known image classifiers with random weights as ONNX files, for `make compare`.

    export_classifiers.py FOLDER

Needs: pip install torch torchvision onnx. Nothing is downloaded.
"""

import argparse
from pathlib import Path

import torch
import torchvision

IMAGE_SIDES = {"inception_v3": 299, "mobilenet_v2": 224, "resnet18": 224, "resnet50": 224, "squeezenet1_1": 224}


def export(name: str, side: int, folder: Path) -> None:
    options = {"init_weights": False, "aux_logits": False} if name == "inception_v3" else {}
    network = torchvision.models.get_model(name, **options)
    images = torch.rand(2, 3, side, side)
    # Statistics from one batch keep the activations of random weights from vanishing or overflowing.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        network.train()(images)
    torch.onnx.export(
        network.eval(),
        (images[:1],),
        folder / f"{name}.onnx",
        input_names=["images"],
        dynamic_axes={"images": {0: "batch"}},
        dynamo=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for name, side in IMAGE_SIDES.items():
        export(name, side, folder)


if __name__ == "__main__":
    main()

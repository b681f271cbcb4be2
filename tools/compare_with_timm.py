#!/usr/bin/env python3
"""Checks the probabilities that `make resnet` printed against timm's own, from the uncropped photograph on.

    make -s resnet | tools/compare_with_timm.py [PHOTO]

Needs: pip install timm scikit-image
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

import timm
import torch

from prepare_resnet import MODEL, photograph

TOLERANCE = 1e-4


def main() -> int:
    ours = {int(label): float(share) for share, label in re.findall(r"([\d.]+) +class +(\d+)", sys.stdin.read())}
    model = timm.create_model(f"hf_hub:{MODEL}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        theirs = model(transform(photograph(Path(sys.argv[1]) if sys.argv[1:] else None))[None])[0].softmax(0)
    if list(ours) != theirs.topk(5).indices.tolist():
        print(f"the best classes are {list(ours)}, and timm's {theirs.topk(5).indices.tolist()}")
        return 1
    difference = max(abs(share - float(theirs[label])) for label, share in ours.items())
    print(f"the same five classes; the probabilities differ by at most {difference:.1e}")
    return int(difference > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

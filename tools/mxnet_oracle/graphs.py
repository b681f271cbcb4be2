#!/usr/bin/env python3
"""Runs the random graphs of tests/mxnet through a library and through MXNet 1.9.1, which this Python must have.

cargo test --test mxnet -- --ignored write_the_graphs
graphs.py LIB.so target/tmp/random-graphs
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import sys
from pathlib import Path

# MXNet reads this as it loads. Its fusion gives wrong answers.
os.environ["MXNET_SUBGRAPH_BACKEND"] = "NONE"

import client
import mxnet as mx

TOLERANCE = 2e-4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", type=Path)
    parser.add_argument("graphs", type=Path)
    parser.add_argument("--gpu", action="store_true", help="run the library on CUDA; set MXPRED_PRECISION=f32")
    arguments = parser.parse_args()
    library, agreed, failed = ctypes.CDLL(str(arguments.library.resolve())), 0, 0
    for folder in sorted(arguments.graphs.iterdir()):
        symbol, weights = (folder / "symbol.json").read_bytes(), (folder / "weights.params").read_bytes()
        inputs = {name: array.asnumpy() for name, array in mx.nd.load(str(folder / "inputs.params")).items()}
        model = symbol, weights, inputs, len(json.loads(symbol)["heads"])
        try:
            pairs = zip(
                client.predict(library, *model, 2 if arguments.gpu else 1),
                client.predict(mx.base._LIB, *model),
                strict=False,
            )
            error = max(client.distance(found, expected) for found, expected in pairs)
            fault = f"differs by {error:.2g}" if error > TOLERANCE else None
        except client.Refused as refusal:
            fault = f"refused: {' '.join(str(refusal).split())[-300:]}"
        if fault:
            print(f"{folder.name}: {fault}")
        agreed, failed = agreed + (not fault), failed + bool(fault)
    print(f"{agreed} graphs agree, {failed} do not")
    return int(failed > 0 or agreed == 0)


if __name__ == "__main__":
    sys.exit(main())

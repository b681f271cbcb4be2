#!/usr/bin/env python3
"""Times a library beside MXNet 1.9.1, which this Python must have, on the same threads.

    bench.py LIB.so CASES... [-k TEXT] [--threads N]

CASES are folders or .zip files. A case is a folder in one, with a case.json:

    {"symbol": FILE, "weights": FILE, "inputs": {NAME: TENSOR}, "outputs": [one item for each]}

"random_weights": {KEY: TENSOR} may stand for "weights". A TENSOR is {"file": a .npy}, {"shape", "mean", "std"} or
{"shape", "low", "high", "whole"}, with an optional "dtype". A time is the median of set, forward and get, through the
predict API. MXNet runs as it comes, with oneDNN and its fusion.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import io
import json
import os
import statistics
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import client
import numpy as np

Folder = Path | zipfile.Path
ROUNDS = 2


def cases(folder: Folder) -> Iterator[Folder]:
    if (folder / "case.json").exists():
        yield folder
        return
    children: list[Folder] = [child for child in folder.iterdir() if child.is_dir()]
    for child in sorted(children, key=lambda each: each.name):
        yield from cases(child)


def tensor(folder: Folder, description: dict[str, Any], numbers: np.random.Generator) -> np.ndarray:
    if "file" in description:
        values = np.load(io.BytesIO((folder / description["file"]).read_bytes()))
    elif "std" in description:
        values = numbers.standard_normal(description["shape"], np.float32) * description["std"] + description["mean"]
    else:
        values = numbers.uniform(description["low"], description["high"], description["shape"]).astype(np.float32)
    return np.ascontiguousarray(np.floor(values) if description.get("whole") else values, description.get("dtype"))


def measure(folder: Folder, libraries: list[ctypes.CDLL], clock: Callable[[], float], seconds: float) -> list[float]:
    """The median time of each library. They take turns, so that a drifting machine affects them alike."""
    case, numbers = json.loads((folder / "case.json").read_text()), np.random.default_rng(0)
    inputs, drawn = (
        {key: tensor(folder, each, numbers) for key, each in case.get(group, {}).items()}
        for group in ("inputs", "random_weights")
    )
    weights = (folder / case["weights"]).read_bytes() if "weights" in case else client.params_file(drawn)
    # MXNet reads the V3 layout only in NumPy mode.
    libraries[1].MXSetIsNumpyShape(int(weights[24:28] == b"\xca\xfa\x93\xf9"), ctypes.byref(ctypes.c_int()))
    predictors = [
        client.Predictor(library, (folder / case["symbol"]).read_bytes(), weights, inputs) for library in libraries
    ]
    outputs = [predictors[0].empty_output(index) for index in range(len(case["outputs"]))]
    times: list[list[float]] = [[] for _ in predictors]
    for predictor in predictors:
        predictor.run(outputs)
    for _ in range(ROUNDS):
        for predictor, samples in zip(predictors, times, strict=True):
            # Lets the other library's workers stop spinning.
            time.sleep(0.02)
            deadline = clock() + seconds / ROUNDS
            while (start := clock()) < deadline:
                predictor.run(outputs)
                samples.append(clock() - start)
    for predictor in predictors:
        predictor.free()
    return [statistics.median(samples) for samples in times]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", type=Path)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("-k", default="", help="only the cases whose name holds this text")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="to time each library on each case")
    parser.add_argument(
        "--cpu-time", action="store_true", help="count processor time: for one thread on a busy machine"
    )
    arguments = parser.parse_args()
    os.environ.update(
        dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MXPRED_NUM_THREADS"), str(arguments.threads))
    )
    package = importlib.util.find_spec("mxnet")
    if package is None or package.origin is None:
        sys.exit("this Python has no MXNet: pip install mxnet==1.9.1 numpy==1.23.5")
    libraries = [
        ctypes.CDLL(str(path)) for path in (arguments.library.resolve(), Path(package.origin).with_name("libmxnet.so"))
    ]
    clock, ratios = time.process_time if arguments.cpu_time else time.perf_counter, []
    print(f"{'network':40}{'ours, ms':>12}{'MXNet, ms':>12}{'ratio':>8}")
    for path in arguments.cases:
        for folder in cases(zipfile.Path(path) if path.suffix == ".zip" else path):
            if arguments.k in (name := f"{path.stem}/{folder.name}"):
                ours, theirs = measure(folder, libraries, clock, arguments.seconds)
                ratios.append(theirs / ours)
                print(f"{name:40}{ours * 1e3:12.3f}{theirs * 1e3:12.3f}{ratios[-1]:8.2f}", flush=True)
    if not ratios:
        sys.exit("no case was found")
    slower = sum(ratio < 1 for ratio in ratios)
    print(f"geometric mean ratio {statistics.geometric_mean(ratios):.2f}; {slower} of {len(ratios)} slower than MXNet")
    return 0


if __name__ == "__main__":
    sys.exit(main())

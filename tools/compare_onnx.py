#!/usr/bin/env python3
"""Runs the exports of torch_exports.py through the library and through ONNX Runtime, and compares the answers.

    compare_onnx.py LIB.so FOLDER [-k TEXT] [--device gpu] [--tolerance 5e-3]

Needs: pip install numpy onnxruntime. Each model is created from its path for its first inputs, and reshaped for the
others. The error is ||got - want|| / ||want||, for the worst output.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from binding import DEVICES, Library, LibraryError, relative_error


def compare(library: Library, folder: Path, device: str) -> tuple[float, int]:
    """The worst error over the folder's inputs, and the steps of a run."""
    samples = [dict(np.load(path)) for path in sorted(folder.glob("inputs*.npz"))]
    peer = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    handles = [library.create(folder / "model.onnx", samples[0], device)]
    try:
        handles.extend(library.reshape(handles[0], inputs) for inputs in samples[1:])
        errors = [
            relative_error(got, want)
            for handle, inputs in zip(handles, samples, strict=True)
            for got, want in zip(library.run(handle, inputs), peer.run(None, inputs), strict=True)
        ]
        return max(errors), library.count("MXPredGetStepCount", handles[0])
    finally:
        for handle in handles:
            library.call("MXPredFree", handle)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lib", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-k", default="", help="only exports whose name holds this text")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--tolerance", type=float, default=2e-4)
    args = parser.parse_args()
    library = Library(args.lib)
    passed = 0
    folders = [path.parent for path in sorted(args.folder.glob("*/inputs0.npz")) if args.k in path.parent.name]
    for folder in folders:
        try:
            error, steps = compare(library, folder, args.device)
            verdict = f"{'ok  ' if error <= args.tolerance else 'FAIL'} error {error:.1e}, {steps} steps"
            passed += error <= args.tolerance
        except LibraryError as refusal:
            verdict = f"FAIL {refusal}"
        print(f"{folder.name:30} {verdict}", flush=True)
    print(f"{passed} of {len(folders)} agree")
    return 0 if folders and passed == len(folders) else 1


if __name__ == "__main__":
    sys.exit(main())

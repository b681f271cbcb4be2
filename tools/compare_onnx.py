#!/usr/bin/env python3
"""Runs the exports of torch_exports.py through the library and through ONNX Runtime, and compares the answers.

    compare_onnx.py LIB.so FOLDER [-k TEXT] [--device gpu] [--tolerance 5e-3]

Needs: pip install numpy onnxruntime. Each model is created from its path for its first inputs, and reshaped for the
others. The error is ||got - want|| / ||want||, for the worst output.
"""

from __future__ import annotations

import argparse
import ctypes as c
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

DEVICES = {"cpu": 1, "gpu": 2}
DTYPES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")

Inputs = dict[str, np.ndarray]


class TensorInfo(c.Structure):
    _fields_ = (("name", c.c_char_p), ("dtype", c.c_int), ("ndim", c.c_uint32), ("shape", c.POINTER(c.c_uint32)))


class Options(c.Structure):
    """MXPredOptions. Zeros ask for the defaults."""

    _fields_ = (("struct_size", c.c_size_t), ("dev_type", c.c_int), ("other_fields", c.c_int * 15))


class LibraryError(Exception):
    pass


def array(kind: Any, values: Any) -> Any:
    return (kind * len(values))(*values)


class Library:
    def __init__(self, path: Path) -> None:
        self.functions = c.CDLL(str(path.resolve()))
        self.functions.MXGetLastError.restype = c.c_char_p

    def call(self, name: str, *arguments: object) -> None:
        if self.functions[name](*arguments) != 0:
            raise LibraryError(self.functions.MXGetLastError().decode())

    def create(self, model: Path, inputs: Inputs, device: str) -> c.c_void_p:
        infos = [
            TensorInfo(key.encode(), DTYPES.index(x.dtype.name), x.ndim, array(c.c_uint32, x.shape))
            for key, x in inputs.items()
        ]
        options, handle = Options(c.sizeof(Options), DEVICES[device]), c.c_void_p()
        listed = array(TensorInfo, infos), c.c_size_t(len(infos))
        self.call("MXPredCreateFromFiles", None, bytes(model), *listed, c.byref(options), c.byref(handle))
        return handle

    def reshape(self, handle: c.c_void_p, inputs: Inputs) -> c.c_void_p:
        keys = array(c.c_char_p, [key.encode() for key in inputs])
        starts = array(c.c_uint32, np.cumsum([0, *(x.ndim for x in inputs.values())]))
        sizes, reshaped = array(c.c_uint32, [size for x in inputs.values() for size in x.shape]), c.c_void_p()
        self.call("MXPredReshape", len(inputs), keys, starts, sizes, handle, c.byref(reshaped))
        return reshaped

    def run(self, handle: c.c_void_p, inputs: Inputs) -> list[np.ndarray]:
        for key, x in inputs.items():
            self.call("MXPredSetInput", handle, key.encode(), c.c_void_p(x.ctypes.data), x.size)
        self.call("MXPredForward", handle)
        outputs, info = [], TensorInfo()
        for index in range(self.count("MXPredGetOutputCount", handle)):
            self.call("MXPredGetOutputInfo", handle, index, c.byref(info))
            outputs.append(np.empty(info.shape[: info.ndim], DTYPES[info.dtype]))
            self.call("MXPredGetOutput", handle, index, c.c_void_p(outputs[-1].ctypes.data), outputs[-1].size)
        return outputs

    def count(self, function: str, handle: c.c_void_p) -> int:
        count = c.c_uint32()
        self.call(function, handle, c.byref(count))
        return count.value


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    if got.shape != want.shape or got.dtype != want.dtype:
        return np.inf
    difference, size = (float(np.linalg.norm(x)) for x in (got.astype(np.float64) - want, want.astype(np.float64)))
    return np.inf if np.isnan(difference) else difference / max(size, 1e-30)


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
    library, passed = Library(args.lib), 0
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

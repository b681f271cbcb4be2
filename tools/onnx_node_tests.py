#!/usr/bin/env python3
"""Runs the ONNX standard's node tests whose inputs and outputs are tensors of the library's types.

    onnx_node_tests.py LIB.so [-k TEXT] [--constants] [--device gpu]

Needs: pip install numpy onnx onnxruntime. It lists each test that is refused or wrong, and fails if one is wrong.
"""

from __future__ import annotations

import argparse
import collections
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from binding import DEVICES, DTYPES, Inputs, Library, LibraryError
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

UNSUPPORTED = 4  # MXPRED_ERROR_UNSUPPORTED
# Their recorded answers come from NumPy's generator, so only shapes and types are compared.
RANDOM = ("test_bernoulli", "test_training_dropout")


def as_array(value: Any) -> np.ndarray:
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def has_our_types(graph: onnx.GraphProto) -> bool:
    numbers = [value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]]
    return all(number and onnx.helper.tensor_dtype_to_np_dtype(number).name in DTYPES for number in numbers)


def run(library: Library, model: onnx.ModelProto, inputs: Inputs, device: str = "cpu") -> list[np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        onnx.save(model, path)
        handle = library.create(path, inputs, device)
        try:
            return library.run(handle, {name: x.copy(order="C") for name, x in inputs.items()})
        finally:
            library.functions.MXPredFree(handle)


def difference(got: np.ndarray, want: np.ndarray, relative: float = 2e-4) -> str | None:
    if got.shape != want.shape or got.dtype != want.dtype:
        return f"{got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    if want.dtype.kind == "f":
        relative, absolute = (4e-3, 2e-3) if want.dtype == np.float16 else (relative, 1e-5)
        agrees = np.isclose(got, want, relative, absolute, equal_nan=True)
    else:
        agrees = np.asarray(got == want)
    return None if agrees.all() else f"{got[~agrees][:4]}, not {want[~agrees][:4]}"


def verdict(library: Library, test: Any, constants: bool, device: str) -> tuple[str, str]:
    graph = test.model.graph
    given, wanted = test.data_sets[0]
    inputs = {value.name: as_array(x) for value, x in zip(graph.input, given, strict=False)}
    for name in list(inputs)[1:] if constants else []:
        graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    try:
        outputs = run(library, test.model, inputs, device)
    except LibraryError as error:
        return "refused" if library.functions.MXPredGetLastErrorCode() == UNSUPPORTED else "wrong", str(error)
    for got, want in zip(outputs, map(as_array, wanted), strict=True):
        if test.name.startswith(RANDOM):
            got, want = np.zeros_like(got), np.zeros_like(want)
        if fault := difference(got, want, test.rtol):
            return "wrong", fault
    return "passed", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lib", type=Path)
    parser.add_argument("-k", default="", help="only tests whose name holds this text")
    parser.add_argument("--constants", action="store_true", help="store all inputs but the first as weights")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    args = parser.parse_args()
    os.environ["MXPRED_PRECISION"] = "f32"
    library = Library(args.lib)
    with warnings.catch_warnings(action="ignore"):
        named = [test for test in collect_testcases() if args.k in test.name]
    tests = [test for test in named if test.model and has_our_types(test.model.graph)]
    counts: collections.Counter[str] = collections.Counter()
    for test in tests:
        kind, cause = verdict(library, test, args.constants, args.device)
        counts[kind] += 1
        if kind != "passed":
            print(f"{kind} {test.name}: {cause}", flush=True)
    print(f"{counts['passed']} passed, {counts['refused']} refused, {counts['wrong']} wrong")
    return 0 if counts["passed"] and not counts["wrong"] else 1


if __name__ == "__main__":
    sys.exit(main())

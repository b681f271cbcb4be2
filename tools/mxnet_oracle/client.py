"""A ctypes client of the predict API, for mxpred and for MXNet's own library."""

from __future__ import annotations

import ctypes as c
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Arrays = Mapping[str, np.ndarray]

# The position of a type is its flag.
DTYPES = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]


class Refused(Exception):
    """A call failed; the text is the library's message."""


def params_file(arrays: Arrays) -> bytes:
    """A .params file, in the layout that can hold scalars if there are any."""
    blob = struct.pack("<3Q", 0x112, 0, len(arrays))
    for array in arrays.values():
        blob += struct.pack("<3I", 0xF993FAC9 if array.ndim else 0xF993FACA, 0, array.ndim)
        blob += struct.pack(f"<{array.ndim}q3i", *array.shape, 1, 0, DTYPES.index(array.dtype.name)) + array.tobytes()
    keys = [key.encode() for key in arrays]
    return blob + struct.pack("<Q", len(keys)) + b"".join(struct.pack("<Q", len(key)) + key for key in keys)


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    """The relative error in the Euclidean norm; infinite unless types, shapes, NaNs and infinities agree."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return np.inf
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True) or not np.isfinite(found[finite]).all():
        return np.inf
    found, expected = found[finite].astype(float), expected[finite].astype(float)
    scale = max(np.abs(expected).max(initial=0), 1e-2)
    return float(np.linalg.norm((found - expected) / scale) / max(float(np.linalg.norm(expected / scale)), 1))


def c_array(kind: Any, items: Iterable[Any]) -> Any:
    items = list(items)
    return (kind * len(items))(*items)


class Predictor:
    """One handle, whose inputs have the names, shapes and types of the given arrays."""

    def __init__(self, library: c.CDLL, symbol: bytes, weights: bytes, inputs: Arrays, device: int = 1) -> None:
        self.library, self.handle, self.inputs = library, c.c_void_p(), inputs
        library.MXGetLastError.restype = c.c_char_p
        keys = c_array(c.c_char_p, (key.encode() for key in inputs))
        ends = c_array(c.c_uint32, np.cumsum([0, *(array.ndim for array in inputs.values())]))
        sizes = c_array(c.c_uint32, (size for array in inputs.values() for size in array.shape))
        flags = c_array(c.c_int, (DTYPES.index(array.dtype.name) for array in inputs.values()))
        shapes, types = (len(inputs), keys, ends, sizes), (len(inputs), keys, flags)
        self.call("MXPredCreateEx", symbol, weights, len(weights), device, 0, *shapes, *types, c.byref(self.handle))

    def call(self, function: str, *arguments: Any) -> None:
        if getattr(self.library, function)(*arguments) != 0:
            raise Refused(self.library.MXGetLastError().decode(errors="replace"))

    def empty_output(self, index: int) -> np.ndarray:
        sizes, rank = c.POINTER(c.c_uint32)(), c.c_uint32()
        self.call("MXPredGetOutputShape", self.handle, index, c.byref(sizes), c.byref(rank))
        # MXNet writes the type at the output's index, and mxpred at 0.
        flags = c_array(c.c_int, [0] * (index + 1))
        self.call("MXPredGetOutputType", self.handle, index, flags)
        return np.empty(sizes[: rank.value] if rank.value else (), DTYPES[max(flags)])

    def run(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        """Sets the inputs, runs, and fills the given arrays."""
        for key, array in self.inputs.items():
            self.call("MXPredSetInput", self.handle, key.encode(), c.c_void_p(array.ctypes.data), array.size)
        self.call("MXPredForward", self.handle)
        for index, array in enumerate(outputs):
            self.call("MXPredGetOutput", self.handle, index, c.c_void_p(array.ctypes.data), array.size)
        return outputs

    def free(self) -> None:
        self.call("MXPredFree", self.handle)


def predict(
    library: c.CDLL, symbol: bytes, weights: bytes, inputs: Arrays, count: int, device: int = 1
) -> list[np.ndarray]:
    """The first `count` outputs of one run."""
    predictor = Predictor(library, symbol, weights, inputs, device)
    try:
        return predictor.run([predictor.empty_output(index) for index in range(count)])
    finally:
        predictor.free()

"""The library's C interface for NumPy arrays, as far as the tools that compare it with its peers need it."""

from __future__ import annotations

import ctypes as c
from pathlib import Path
from typing import Any

import numpy as np

DEVICES = {"cpu": 1, "gpu": 2}
DTYPES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")
DTYPE_FLAGS = {np.dtype(name): flag for flag, name in enumerate(DTYPES)}
NO_TIMEOUT = c.c_int64(-1)

Inputs = dict[str, np.ndarray]


class TensorInfo(c.Structure):
    _fields_ = (("name", c.c_char_p), ("dtype", c.c_int), ("ndim", c.c_uint32), ("shape", c.POINTER(c.c_uint32)))


class Tensor(c.Structure):
    _fields_ = (*TensorInfo._fields_, ("data", c.c_void_p))


class Options(c.Structure):
    """MXPredOptions. Zeros ask for the defaults."""

    _fields_ = (
        ("struct_size", c.c_size_t),
        ("dev_type", c.c_int),
        ("dev_id_to_cpu_isa", c.c_int * 5),
        ("cache_dir_to_num_lazy_outputs", c.c_size_t * 5),
        ("algorithms_to_cpu_int8", c.c_int * 3),
        ("true_box_count", c.c_int),
    )


class LibraryError(Exception):
    pass


def array(kind: Any, values: Any) -> Any:
    return (kind * len(values))(*values)


class Library:
    def __init__(self, path: Path) -> None:
        self.functions = c.CDLL(str(path.resolve()))
        self.functions.MXGetLastError.restype = c.c_char_p

    def call(self, name: str, *arguments: object) -> None:
        if getattr(self.functions, name)(*arguments) != 0:
            raise LibraryError(self.functions.MXGetLastError().decode())

    def create(self, model: Path, inputs: Inputs, device: str) -> c.c_void_p:
        infos = [
            TensorInfo(key.encode(), DTYPES.index(x.dtype.name), x.ndim, array(c.c_uint32, x.shape))
            for key, x in inputs.items()
        ]
        options = Options(c.sizeof(Options), DEVICES[device], true_box_count=1)
        handle = c.c_void_p()
        listed = array(TensorInfo, infos), c.c_size_t(len(infos))
        self.call("MXPredCreateFromFiles", None, bytes(model), *listed, c.byref(options), c.byref(handle))
        return handle

    def reshape(self, handle: c.c_void_p, inputs: Inputs) -> c.c_void_p:
        keys = array(c.c_char_p, [key.encode() for key in inputs])
        starts = array(c.c_uint32, np.cumsum([0, *(x.ndim for x in inputs.values())]))
        sizes = array(c.c_uint32, [size for x in inputs.values() for size in x.shape])
        reshaped = c.c_void_p()
        self.call("MXPredReshape", len(inputs), keys, starts, sizes, handle, c.byref(reshaped))
        return reshaped

    def run(self, handle: c.c_void_p, inputs: Inputs) -> list[np.ndarray]:
        tensors = [
            Tensor(key.encode(), DTYPE_FLAGS[x.dtype], x.ndim, array(c.c_uint32, x.shape), x.ctypes.data)
            for key, x in inputs.items()
        ]
        run = c.c_void_p()
        self.call("MXPredSubmit", handle, array(Tensor, tensors), c.c_size_t(len(tensors)), NO_TIMEOUT, c.byref(run))
        try:
            return [self.output(run, index) for index in range(self.count("MXPredGetOutputCount", handle))]
        finally:
            self.call("MXPredRunFree", run)

    def output(self, run: c.c_void_p, index: int) -> np.ndarray:
        lent = Tensor()
        self.call("MXPredRunGetOutput", run, index, c.byref(lent))
        output = np.empty(lent.shape[: lent.ndim], DTYPES[lent.dtype])
        c.memmove(output.ctypes.data, lent.data, output.nbytes)
        return output

    def count(self, function: str, handle: c.c_void_p) -> int:
        count = c.c_uint32()
        self.call(function, handle, c.byref(count))
        return count.value


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    if got.shape != want.shape or got.dtype != want.dtype:
        return np.inf
    # Infinities and NaNs that both have in the same places are no error.
    same = (got == want) | ((got != got) & (want != want))
    difference = float(np.linalg.norm(got[~same].astype(np.float64) - want[~same]))
    size = float(np.linalg.norm(want[np.isfinite(want)].astype(np.float64)))
    return np.inf if np.isnan(difference) else difference / max(size, 1e-30)

"""Seeded choices from which a variation builds one small MXNet symbol and its inputs."""

from __future__ import annotations

import random
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import mxnet as mx
import numpy as np

T = TypeVar("T")
Symbol = Any  # MXNet ships no type annotations.
Shape = tuple[int, ...]

FLOATS = ("float32", "float32", "float32", "float64", "float16")
INTEGERS = ("int32", "int64", "int8", "uint8")
NUMBERS = FLOATS + INTEGERS


class Draw:
    """The choices of one case. `arrays` collects the values of the variables that it made."""

    def __init__(self, seed: str, numpy_mode: bool = False) -> None:
        self.random = random.Random(seed)
        self.numbers = np.random.RandomState(zlib.crc32(seed.encode()))
        self.numpy_mode = numpy_mode
        self.arrays: dict[str, np.ndarray] = {}

    def integer(self, low: int, high: int) -> int:
        return self.random.randint(low, high)

    def integers(self, count: int, low: int, high: int) -> Shape:
        return tuple(self.integer(low, high) for _ in range(count))

    def flag(self) -> bool:
        return self.random.random() < 0.5

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def some(self, **attributes: Any) -> dict[str, Any]:
        """Each attribute, or its default."""
        return {key: value for key, value in attributes.items() if self.random.random() < 0.6}

    def shape(self, lowest_rank: int = 1, highest_rank: int = 4) -> Shape:
        return self.integers(self.integer(lowest_rank, highest_rank), 1, 4)

    def broadcastable(self, shape: Shape) -> Shape:
        """A shape that broadcasts to the given one."""
        return tuple(self.pick(1, size, size) for size in shape[self.integer(0, max(len(shape) - 1, 0)) :])

    def axis(self, rank: int) -> int:
        return self.integer(-rank, rank - 1)

    def axes(self, rank: int, count: int | None = None) -> Shape:
        """Distinct axes in any order, some of them negative."""
        chosen = self.random.sample(range(rank), self.integer(1, rank) if count is None else count)
        return tuple(axis - self.pick(0, rank) for axis in chosen)

    def values(self, shape: Sequence[int], low: float = -2, high: float = 2) -> np.ndarray:
        """Distinct numbers, short ones where there are few."""
        count = int(np.prod(shape))
        steps = 100 if count < (high - low) * 100 else 100_000
        grid = self.random.sample(range(round(low * steps), round(high * steps)), count)
        return np.reshape(grid, shape) / steps

    def given(self, values: Any, dtype: str = "float32") -> Symbol:
        name = f"x{len(self.arrays)}"
        self.arrays[name] = np.asarray(values).astype(dtype)
        variable = mx.sym.var(name)
        return variable.as_np_ndarray() if self.numpy_mode else variable

    def data(self, shape: Sequence[int], dtype: str = "float32", low: float = -2, high: float = 2) -> Symbol:
        if dtype == "bool":
            return self.whole(shape, 0, 1, dtype)
        if dtype in INTEGERS:
            return self.whole(shape, 0 if dtype == "uint8" or low >= 0 else -5, 5, dtype)
        return self.given(self.values(shape, low, high), dtype)

    def whole(self, shape: Sequence[int], low: int, high: int, dtype: str = "float32") -> Symbol:
        return self.given(self.numbers.randint(low, high + 1, shape), dtype)


Variation = Callable[[Draw], Symbol]
# A variation that serves several operators.
Family = Callable[[Draw, Any], Symbol]

VARIATIONS: dict[str, Variation] = {}


def variation(build: Variation) -> Variation:
    """Registers a function under its own name."""
    VARIATIONS[build.__name__] = build
    return build


def each(names: str | Iterable[str], namespace: Any = mx.sym) -> Callable[[Family], Family]:
    """Registers a function once for each named operator, which it is given."""
    prefix = {mx.sym.np: "np.", mx.sym.np.linalg: "np.", mx.sym.npx: "npx."}.get(namespace, "")

    def bind(build: Family, name: str) -> Variation:
        if name.startswith("_contrib_"):
            return lambda d: build(d, getattr(mx.sym.contrib, name.removeprefix("_contrib_")))
        if name.startswith("_image_"):
            return lambda d: build(d, getattr(mx.sym.image, name.removeprefix("_image_")))
        return lambda d: build(d, getattr(mx.sym._internal if name.startswith("_") else namespace, name))

    def register(build: Family) -> Family:
        for name in names.split() if isinstance(names, str) else names:
            VARIATIONS[prefix + name] = bind(build, name)
        return build

    return register

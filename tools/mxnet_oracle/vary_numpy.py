"""Variations of what Gluon exports in NumPy mode."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from draw import FLOATS, INTEGERS, NUMBERS, Draw, Symbol, each

NP, NPX = mx.sym.np, mx.sym.npx
WIDE = ("float32", "float32", "float64")
SIGNED = (*FLOATS, "int32", "int64")


@each(
    "arccos arccosh arcsin arcsinh arctan arctanh cbrt cos cosh degrees exp expm1 log log10 log1p log2 radians "
    "reciprocal sin sinh sqrt tan tanh",
    NP,
)
@each("relu sigmoid erf erfinv gamma gammaln batch_flatten shape_array dropout", NPX)
def float_function(d: Draw, op: Any) -> Symbol:
    return op(d.data(d.shape(0, 3), d.pick(*FLOATS)))


@each("absolute ceil fix floor logical_not negative rint sign square trunc copy around zeros_like ones_like", NP)
def number_function(d: Draw, op: Any) -> Symbol:
    attributes = d.some(decimals=d.integer(-1, 1)) if op.__name__ == "around" else {}
    return op(
        d.given(d.numbers.randint(-60, 60, d.shape(0, 3)) / 4, d.pick(*(WIDE if attributes else SIGNED))), **attributes
    )


@each("isfinite isinf isnan isneginf isposinf nan_to_num", NP)
def special_values(d: Draw, op: Any) -> Symbol:
    attributes = d.some(nan=1.5, posinf=7, neginf=-8) if op.__name__ == "nan_to_num" else {}
    return op(d.given([np.nan, np.inf, -np.inf, 0, 1.5], d.pick(*FLOATS)), **attributes)


def operands(d: Draw, dtypes: tuple[str, ...], numbers: tuple[float, ...]) -> list[Any]:
    """Two tensors of any of these types, or a tensor and a number in either order."""
    shape, dtype = d.shape(0, 3), d.pick(*dtypes)
    left = d.data(d.broadcastable(shape), dtype)
    if d.flag():
        return [left, d.whole(d.broadcastable(shape), 1, 3, d.pick(dtype, dtype, *dtypes))]
    if dtype == "bool":
        # MXNet misreads booleans that it compares with a number.
        return [left, d.data(shape, dtype)]
    return d.pick([left, d.pick(*numbers)], [d.pick(*numbers), left])


@each("add subtract multiply true_divide mod maximum minimum equal not_equal greater greater_equal less less_equal", NP)
def arithmetic(d: Draw, op: Any) -> Symbol:
    return op(*operands(d, (*NUMBERS, "bool"), (1, 2, 2.5, 3.0)))


@each("power hypot arctan2 copysign ldexp", NP)
def float_arithmetic(d: Draw, op: Any) -> Symbol:
    return op(*operands(d, FLOATS, (2, -1.5, 0.5, 3)))


@each("bitwise_and bitwise_or bitwise_xor lcm", NP)
def integer_arithmetic(d: Draw, op: Any) -> Symbol:
    return op(*operands(d, (d.pick(*INTEGERS, "bool"),), (1, 6, 13)))


@each("bitwise_not", NP)
def bitwise_not(d: Draw, op: Any) -> Symbol:
    return op(d.data(d.shape(0, 2), d.pick(*INTEGERS, "bool")))


@each("where", NP)
def where(d: Draw, op: Any) -> Symbol:
    shape, dtype = d.shape(0, 3), d.pick(*SIGNED)
    condition = d.whole(d.broadcastable(shape), 0, 1, d.pick("bool", "float32", "int32"))
    return op(condition, *(d.data(d.broadcastable(shape), dtype) if d.flag() else number for number in (2.5, -3)))


@each("sum prod mean max min any all var std", NP)
def reduction(d: Draw, op: Any) -> Symbol:
    shape = d.shape(1, 3)
    attributes = d.some(axis=d.pick(d.axes(len(shape)), d.axis(len(shape)), ()), keepdims=d.flag())
    if op.__name__ in ("sum", "prod", "mean", "var", "std") and d.flag():
        attributes["dtype"] = d.pick(*WIDE)
    if op.__name__ in ("var", "std"):
        return op(d.data(shape, d.pick(*WIDE)), **attributes, **d.some(ddof=1))
    return op(d.data(shape, d.pick(*SIGNED, "bool")), **attributes)


@each("argmax argmin cumsum sort argsort diff repeat", NP)
def along_an_axis(d: Draw, op: Any) -> Symbol:
    shape = d.integers(d.integer(1, 3), 2, 4)
    extra: dict[str, Any] = {"diff": d.some(n=d.integer(0, 2)), "repeat": {"repeats": 2}}
    data = d.given(d.values(shape) * 100, d.pick(*WIDE, "int32"))
    return op(data, **d.some(axis=d.pick(None, d.axis(len(shape)))), **extra.get(op.__name__, {}))


@each("average", NP)
def average(d: Draw, op: Any) -> Symbol:
    shape = d.shape(1, 3)
    axis = d.axis(len(shape))
    weights = {"weights": d.data(d.pick(shape, (shape[axis],)), low=0.5, high=3)} if d.flag() else {}
    return op(d.data(shape), **d.some(axis=axis, returned=d.flag()), **weights)


@each("norm", NP.linalg)
def norm(d: Draw, op: Any) -> Symbol:
    shape = d.shape(1, 3)
    axes = d.axes(len(shape), min(len(shape), d.integer(1, 2)))
    order = d.pick(None, 1, -1, "inf", "-inf", *((0, 2, 3) if len(axes) == 1 else ("fro",)))
    return op(d.data(shape), ord=order, axis=axes if order is not None or d.flag() else None, keepdims=d.flag())


@each("trace diagonal diag diagflat tril", NP)
def diagonals(d: Draw, op: Any) -> Symbol:
    if op.__name__ in ("trace", "diagonal"):
        shape = d.shape(2, 3)
        axes = d.axes(len(shape), 2)
        return op(d.data(shape), offset=d.integer(-1, 1), axis1=axes[0], axis2=axes[1])
    return op(d.data(d.integers(d.integer(1, 2), 2, 3), d.pick(*SIGNED)), k=d.integer(-1, 1))


@each("reshape", NP)
def reshape(d: Draw, op: Any) -> Symbol:
    return op(d.data((2, 3, 2)), d.pick((-1,), 12, (3, -1), (2, 1, 6))) if d.flag() else op(d.data((1, 1)), ())


@each("reshape", NPX)
def reshape_by_codes(d: Draw, op: Any) -> Symbol:
    codes = [(-2, -1), (-4,), (-5, -4), (-2, -3, -5), (-6, 1, -1, -4), (-2, -2, -2, -6, 2, -1), (-1, -2), (4, -1)]
    return op(d.data((2, 1, 3, 2)), d.pick(*codes), **d.some(reverse=d.flag()))


@each("transpose swapaxes moveaxis expand_dims squeeze flip roll rot90 tile broadcast_to ravel", NP)
def rearranging(d: Draw, op: Any) -> Symbol:
    shape = d.shape(1, 3)
    rank, axes = len(shape), d.axes(len(shape))
    arguments: dict[str, list[Any]] = {
        "transpose": [d.pick(None, d.axes(rank, rank))],
        "swapaxes": [d.axis(rank), d.axis(rank)],
        "moveaxis": [axes, d.axes(rank, len(axes))],
        "expand_dims": [d.axis(rank + 1)],
        "squeeze": [tuple(axis for axis in axes if shape[axis] == 1) or None],
        "flip": [d.pick(None, axes)],
        "roll": d.pick([d.integer(-5, 5)], [2, axes], [d.integers(len(axes), -5, 5), axes]),
        "rot90": [d.integer(-3, 4), d.axes(rank, min(rank, 2))],
        "tile": [d.integers(d.integer(1, 3), 1, 2)],
        "broadcast_to": [(2, *(d.pick(-2, 2 if size == 1 else size) for size in shape))],
    }
    return op(d.data(shape, d.pick(*SIGNED)), *arguments.get(op.__name__, []))


@each("atleast_1d atleast_2d atleast_3d", NP)
def at_least(d: Draw, op: Any) -> Symbol:
    return op(*(d.data(d.shape(0, 3)) for _ in range(d.integer(1, 2))))


@each("pad", NP)
def pad(d: Draw, op: Any) -> Symbol:
    shape = d.integers(d.integer(1, 2), 3, 4)
    mode = d.pick("constant", "edge", "reflect", "symmetric", "maximum", "minimum")
    attributes = {"constant_values": 1.5} if mode == "constant" else {}
    return op(d.data(shape), tuple(d.integers(2, 0, 2) for _ in shape), mode=mode, **attributes)


@each("concatenate stack vstack hstack dstack column_stack append", NP)
def joining(d: Draw, op: Any) -> Symbol:
    shape, dtype = d.shape(0, 3), d.pick(*SIGNED)
    parts = [d.data(shape, dtype) for _ in range(2)]
    if op.__name__ == "append":
        return op(*parts, **d.some(axis=0))
    if op.__name__ in ("concatenate", "stack"):
        return op(parts, **d.some(axis=d.pick(None, d.axis(len(shape) or 1))))
    return op(parts)


@each("split array_split hsplit vsplit dsplit", NP)
def splitting(d: Draw, op: Any) -> Symbol:
    shape = (4,) * d.integer(1, 3)
    attributes = d.some(axis=d.axis(len(shape))) if op.__name__ in ("split", "array_split") else {}
    return op(d.data(shape), d.pick(2, 3, 4, (1, 3), (2,)), **attributes)


@each("take", NP)
def take(d: Draw, op: Any) -> Symbol:
    shape = d.shape(1, 3)
    indices = d.whole(d.shape(0, 2), -4, 4, "int64")
    return op(d.data(shape), indices, mode=d.pick("clip", "wrap"), **d.some(axis=d.axis(len(shape))))


@each("clip", NP)
def clip(d: Draw, op: Any) -> Symbol:
    return op(d.data(d.shape(0, 3), d.pick(*SIGNED)), *d.pick((-1, 1), (None, 0.5), (0, None)))


@each("dot matmul inner outer", NP)
def products(d: Draw, op: Any) -> Symbol:
    batch, dtype = d.shape(1, 2), d.pick(*WIDE)
    left = d.pick((), (3,), (2, 3), (*d.broadcastable(batch), 2, 3))
    right = d.pick((), (3,), (3, 3), (*d.broadcastable(batch), 3, 2))
    return op(d.data(left, dtype), d.data(right, dtype))


@each("tensordot", NP)
def tensordot(d: Draw, op: Any) -> Symbol:
    axes = d.pick(0, 1, 2, ((0, 2), (2, 1)), ((-1,), (2,)), ((1,), (0,)))
    return op(d.data((2, 2, 2)), d.data((2, 2, 2)), axes)


@each("einsum", NP)
def einsum(d: Draw, op: Any) -> Symbol:
    equation = d.pick("ij,jk", "ii", "ii->i", "ij->", "bij,bkj->bik", "...i,...i->...", "i,j,jk->ki", "ij...->j...i")
    sizes = dict(zip("bijk.", d.integers(5, 1, 3), strict=False))
    terms = equation.split("->")[0].replace("...", ".").split(",")
    return op(equation, *(d.data([sizes[letter] for letter in term]) for term in terms), optimize=d.flag())


@each("zeros ones full full_like arange linspace logspace eye identity indices hanning hamming blackman", NP)
def creating(d: Draw, op: Any) -> Symbol:
    if op.__name__ == "full_like":
        return op(d.data(d.shape(0, 2)), 2.5, **d.some(dtype="int32"))
    arguments: dict[str, list[Any]] = {
        "zeros": [d.shape(0, 2)],
        "ones": [d.shape(0, 2)],
        "full": [d.shape(0, 2), 2.5],
        "arange": d.pick([4], [1, 6], [5, 0, -1.5]),
        "linspace": [1, 3, d.integer(1, 4), d.flag()],
        "logspace": [0, 2, d.integer(1, 4), d.flag(), d.pick(2.0, 10.0)],
        "eye": [3, d.pick(None, 2, 4), d.integer(-1, 1)],
        "indices": [d.shape(1, 2)],
    }
    return op(
        *arguments.get(op.__name__, [d.integer(1, 5)]),
        **d.some(dtype=d.pick(*WIDE, *(["int32"] if op.__name__ in arguments else []))),
    )


@each("softmax log_softmax pick topk one_hot arange_like constraint_check", NPX)
def extensions(d: Draw, op: Any) -> Symbol:
    shape = d.integers(d.integer(1, 2), 2, 4)
    if op.__name__ == "pick":
        return op(d.data(shape), d.whole(shape[:-1], 0, 3))
    if op.__name__ == "one_hot":
        return op(d.whole(shape[1:], 0, 3), depth=3)
    if op.__name__ == "constraint_check":
        return op(d.whole(shape, 1, 1, "bool"))
    return op(d.data(shape))

"""Variations of the classic element-wise, reducing, shaping, indexing and matrix operators."""

from __future__ import annotations

from typing import Any

import numpy as np
from draw import FLOATS, NUMBERS, Draw, Shape, Symbol, each

COMPARISONS = "equal not_equal greater greater_equal lesser lesser_equal logical_and logical_or logical_xor".split()
INDICES = ("float32", "float32", "int32", "int64", "float64")
WIDE = ("float32", "float32", "float64")


@each(
    "arccos arccosh arcsin arcsinh arctan arctanh cbrt cos cosh degrees erf erfinv exp expm1 gamma gammaln log log10 "
    "log1p log2 radians rcbrt reciprocal rsqrt sigmoid sin sinh softsign sqrt tan tanh _contrib_div_sqrt_dim"
)
def float_function(d: Draw, op: Any) -> Symbol:
    return op(d.data(d.shape(), d.pick(*FLOATS)))


@each(
    "abs ceil fix floor logical_not negative relu rint round sign square trunc zeros_like ones_like identity BlockGrad "
    "make_loss Flatten shape_array size_array _contrib_round_ste _contrib_sign_ste"
)
def number_function(d: Draw, op: Any) -> Symbol:
    dtype = d.pick(*NUMBERS)
    return op(d.given(d.numbers.randint(0 if dtype == "uint8" else -12, 12, d.shape()) / 4, dtype))


@each(
    ["elemwise_add", "elemwise_sub", "elemwise_mul", "_maximum", "_minimum", "_mod", "_identity_with_attr_like_rhs"]
    + [f"_{name}" for name in COMPARISONS]
)
def same_shapes(d: Draw, op: Any) -> Symbol:
    shape, dtype = d.shape(), d.pick(*NUMBERS)
    return op(d.data(shape, dtype), d.data(shape, dtype))


@each(f"broadcast_{name}" for name in ["add", "sub", "mul", "maximum", "minimum", "mod", *COMPARISONS])
def broadcasting(d: Draw, op: Any) -> Symbol:
    shape, dtype = d.shape(), d.pick(*NUMBERS)
    return op(d.data(d.broadcastable(shape), dtype), d.data(d.broadcastable(shape), dtype))


@each("elemwise_div _power _hypot broadcast_div broadcast_power broadcast_hypot")
def positive_right(d: Draw, op: Any) -> Symbol:
    shape, dtype = d.shape(), d.pick(*FLOATS, "int32", "int64")
    return op(d.data(shape, dtype), d.whole(shape, 1, 3, dtype))


@each(
    f"_{name}_scalar"
    for name in [*"plus minus rminus mul div rdiv mod rmod power rpower hypot maximum minimum".split(), *COMPARISONS]
)
def with_scalar(d: Draw, op: Any) -> Symbol:
    dtype = d.pick(*FLOATS, "int32", "int64")
    data = d.whole(d.shape(), 1, 3, dtype) if d.flag() or "int" in dtype else d.data(d.shape(), dtype)
    return op(data, scalar=d.pick(1, 2, 2.5, -1.5, 3), **d.some(is_int=False))


@each("clip hard_sigmoid smooth_l1 _contrib_quadratic _contrib_gradientmultiplier")
def parametric(d: Draw, op: Any) -> Symbol:
    attributes = {
        "clip": {"a_min": d.pick(-1, -0.5, 2), "a_max": d.pick(0.7, 1, 3)},
        "hard_sigmoid": d.some(alpha=0.4, beta=0.3),
        "quadratic": d.some(a=2, b=-1.5, c=3),
    }.get(op.__name__, {"scalar": d.pick(0.5, 1, 2)})
    return op(d.data(d.shape(), d.pick(*(NUMBERS if op.__name__ == "clip" else FLOATS))), **attributes)


@each("Cast amp_cast")
def cast(d: Draw, op: Any) -> Symbol:
    return op(d.data(d.shape(), d.pick(*NUMBERS), 0, 9), dtype=d.pick(*(NUMBERS if op.__name__ == "Cast" else FLOATS)))


@each("amp_multicast")
def multicast(d: Draw, op: Any) -> Symbol:
    return op(*(d.data(d.shape(), d.pick(*FLOATS)) for _ in range(3)), num_outputs=3, **d.some(cast_narrow=d.flag()))


@each("cast_storage")
def cast_storage(d: Draw, op: Any) -> Symbol:
    return op(d.data(d.shape()), stype="default")


@each("add_n")
def add_n(d: Draw, op: Any) -> Symbol:
    shape, dtype = d.shape(), d.pick(*NUMBERS)
    return op(*(d.data(shape, dtype) for _ in range(d.integer(1, 5))))


@each("where")
def where(d: Draw, op: Any) -> Symbol:
    shape, dtype = d.shape(), d.pick(*NUMBERS)
    return op(d.whole(d.pick(shape, shape[:1]), 0, 1, d.pick(*NUMBERS)), d.data(shape, dtype), d.data(shape, dtype))


@each("sum mean prod max min nansum nanprod")
def reduction(d: Draw, op: Any) -> Symbol:
    shape, dtype = d.shape(), d.pick(*FLOATS, "int32", "int64")
    values = d.values(shape)
    if "float" in dtype and d.flag():
        values.flat[d.integer(0, values.size - 1)] = np.nan
    axis = d.pick(d.axes(len(shape)), d.axis(len(shape)), (), None)
    return op(d.given(values, dtype), **d.some(axis=axis, keepdims=d.flag(), exclude=d.flag()))


@each("norm")
def norm(d: Draw, op: Any) -> Symbol:
    shape = d.shape()
    axis = d.axes(len(shape), min(len(shape), d.integer(1, 2)))
    attributes = d.some(ord=d.pick(1, 2), axis=axis, keepdims=d.flag(), out_dtype=d.pick(*FLOATS))
    return op(d.data(shape, d.pick(*FLOATS)), **attributes)


@each("moments")
def moments(d: Draw, op: Any) -> Symbol:
    shape = d.shape()
    return op(d.data(shape, d.pick(*WIDE)), **d.some(axes=d.axes(len(shape)), keepdims=d.flag()))


@each("argmax argmin")
def position(d: Draw, op: Any) -> Symbol:
    shape = d.shape()
    return op(d.data(shape, d.pick(*NUMBERS)), axis=d.axis(len(shape)), **d.some(keepdims=d.flag()))


@each("argmax_channel")
def argmax_channel(d: Draw, op: Any) -> Symbol:
    return op(d.data(d.shape(2, 2), d.pick(*FLOATS)))


@each("sort argsort topk")
def ordering(d: Draw, op: Any) -> Symbol:
    shape = d.shape()
    axis = d.pick(None, d.axis(len(shape)), -1)
    attributes = {"axis": str(axis), **d.some(is_ascend=d.flag())}
    if op.__name__ != "sort":
        attributes |= d.some(dtype=d.pick(*INDICES))
    if op.__name__ == "topk":
        k = d.integer(0, shape[axis or 0])
        attributes |= d.some(k=k, ret_typ=d.pick("value", "indices", "mask", "both"))
    return op(d.given(d.values(shape) * 100, d.pick(*INDICES)), **attributes)


@each("cumsum")
def cumsum(d: Draw, op: Any) -> Symbol:
    shape = d.shape()
    return op(d.data(shape, d.pick(*NUMBERS)), **d.some(axis=d.axis(len(shape)), dtype=d.pick(*INDICES)))


@each("Reshape")
def reshape(d: Draw, op: Any) -> Symbol:
    codes = [(0, -1), (-2,), (-3, -2), (0, -3), (-4, 1, -1, -2), (0, 0, -4, -1, 2), (-1, 0, 0), (2, -2, 1), (4, -1)]
    spelled = {"shape": d.pick(*codes), **d.some(reverse=d.flag())}
    legacy = d.pick({"target_shape": d.pick((0, 4), (2, 0, 2))}, {"target_shape": (0, 0, 2), "keep_highest": True})
    data = d.data((2, 3, 4), d.pick(*NUMBERS))
    attributes: Any = d.pick(spelled, spelled, legacy)
    return op(data, **attributes)


@each("reshape_like")
def reshape_like(d: Draw, op: Any) -> Symbol:
    ranges = {"lhs_begin": d.pick(1, -2), "lhs_end": d.pick(2, -1), "rhs_begin": 1, "rhs_end": d.pick(3, -1)}
    return op(d.data((2, 6, 2)), d.data((2, 2, 3, 2)), **d.pick({}, ranges, {"lhs_begin": 1, "rhs_begin": -3}))


@each("transpose SwapAxis expand_dims squeeze reverse repeat tile diag")
def rearranging(d: Draw, op: Any) -> Symbol:
    shape = d.shape()
    rank = len(shape)
    ones = tuple(axis for axis in d.axes(rank) if shape[axis] == 1)
    attributes: dict[str, Any] = {
        "transpose": d.some(axes=tuple(axis % rank for axis in d.axes(rank, rank))),
        "SwapAxis": d.some(dim1=d.axis(rank), dim2=d.axis(rank)),
        "expand_dims": {"axis": d.axis(rank + 1)},
        "squeeze": {"axis": ones} if ones else {},
        "reverse": {"axis": tuple(axis % rank for axis in d.axes(rank))},
        "repeat": {"repeats": d.integer(1, 3), **d.some(axis=d.axis(rank))},
        "tile": {"reps": d.integers(d.integer(1, 4), 1, 2)},
        "diag": d.some(k=d.integer(-1, 1))
        | dict(zip(("axis1", "axis2"), d.axes(rank, 2) if rank > 1 else (), strict=False)),
    }
    return op(d.data(shape, d.pick(*NUMBERS)), **attributes[op.__name__])


@each("depth_to_space space_to_depth")
def blocks(d: Draw, op: Any) -> Symbol:
    return op(d.data((d.integer(1, 2), 4 * d.integer(1, 2), 2, 2 * d.integer(1, 2))), block_size=d.integer(1, 2))


@each("broadcast_to broadcast_axis broadcast_like")
def widening(d: Draw, op: Any) -> Symbol:
    shape = d.shape()
    axes = d.axes(len(shape))
    wide = sorted(axis % len(shape) for axis in axes)
    data = d.data([1 if axis in wide else size for axis, size in enumerate(shape)], d.pick(*NUMBERS))
    if op.__name__ == "broadcast_to":
        return op(data, shape=[size if axis in wide else d.pick(0, size) for axis, size in enumerate(shape)])
    if op.__name__ == "broadcast_axis":
        return op(data, axis=wide, size=[shape[axis] for axis in wide])
    return op(data, d.data(shape), **d.pick({}, {"lhs_axes": axes, "rhs_axes": axes[::-1]}))


@each("Concat stack _rnn_param_concat")
def joining(d: Draw, op: Any) -> Symbol:
    shape, dtype, count = list(d.shape()), d.pick(*NUMBERS), d.integer(1, 3)
    if op.__name__ == "stack":
        return op(*(d.data(shape, dtype) for _ in range(count)), **d.some(axis=d.axis(len(shape) + 1)))
    axis, parts = d.axis(len(shape)), []
    for _ in range(count):
        shape[axis] = d.integer(1, 3)
        parts.append(d.data(shape, dtype))
    return op(*parts, dim=axis)


@each("SliceChannel _split_v2")
def splitting(d: Draw, op: Any) -> Symbol:
    shape, count = list(d.shape()), d.integer(1, 3)
    squeeze = len(shape) > 1 and d.flag()
    axis = d.axis(len(shape))
    shape[axis] = count * (1 if squeeze else 2)
    parts: dict[str, Any] = {"num_outputs": count}
    if op.__name__ == "_split_v2":
        parts = d.pick({"indices": (), "sections": count}, {"indices": tuple(range(count))})
    return op(d.data(shape, d.pick(*NUMBERS)), axis=axis, squeeze_axis=squeeze, **parts)


def ranges(d: Draw, shape: Shape) -> tuple[dict[str, Any], Shape]:
    """The attributes of a slice that is not empty, and its shape."""
    while True:
        ends = [[d.pick(None, d.integer(-size, size)) for _ in range(2)] for size in shape[: d.integer(1, len(shape))]]
        slices = [slice(begin, end, d.pick(None, 1, 2, -1, -2)) for begin, end in ends]
        if (picked := np.empty(shape)[tuple(slices)]).size:
            begin, end, step = zip(*((each.start, each.stop, each.step) for each in slices), strict=False)
            return {"begin": begin, "end": end, "step": step}, picked.shape


@each("slice _slice_assign _slice_assign_scalar")
def slicing(d: Draw, op: Any) -> Symbol:
    shape, dtype = d.shape(), d.pick(*NUMBERS)
    attributes, picked = ranges(d, shape)
    if op.__name__ == "_slice_assign":
        return op(d.data(shape, dtype), d.data(picked, dtype), **attributes)
    return op(d.data(shape, dtype), **attributes, **({} if op.__name__ == "slice" else d.some(scalar=7.5)))


@each("slice_axis")
def slice_axis(d: Draw, op: Any) -> Symbol:
    shape = d.integers(d.integer(1, 3), 3, 4)
    return op(d.data(shape), axis=d.axis(len(shape)), begin=d.pick(0, 1, -3), end=d.pick("None", 2, 3, -1))


@each("slice_like")
def slice_like(d: Draw, op: Any) -> Symbol:
    shape = d.shape()
    return op(d.data(shape), d.data([d.integer(1, size) for size in shape]), **d.some(axes=d.axes(len(shape))))


@each("Pad")
def pad(d: Draw, op: Any) -> Symbol:
    rank = d.integer(2, 3)
    data = d.data(d.integers(2, 1, 2) + d.integers(rank, 3, 4), d.pick(*FLOATS))
    widths = (0, 0, 0, 0) + d.integers(2 * rank, 0, 2)
    return op(data, mode=d.pick("constant", "edge", "reflect"), pad_width=widths, **d.some(constant_value=1.5))


@each("take")
def take(d: Draw, op: Any) -> Symbol:
    shape = d.shape()
    indices = d.given(d.values(d.shape(1, 2), -6, 6), d.pick(*INDICES))
    return op(d.data(shape, d.pick(*NUMBERS)), indices, **d.some(axis=d.axis(len(shape)), mode=d.pick("clip", "wrap")))


@each("Embedding _contrib_SparseEmbedding")
def embedding(d: Draw, op: Any) -> Symbol:
    dtype = d.pick(*FLOATS)
    indices = d.whole(d.shape(1, 3), -1, 5, d.pick(*INDICES))
    return op(indices, d.data((5, 3), dtype), input_dim=5, output_dim=3, dtype=dtype)


@each("pick")
def pick(d: Draw, op: Any) -> Symbol:
    shape = d.shape()
    axis = d.axis(len(shape))
    indices = d.whole(np.delete(shape, axis).tolist() or [1], -5, 5, d.pick(*INDICES))
    return op(d.data(shape, d.pick(*NUMBERS)), indices, axis=axis, **d.some(keepdims=d.flag(), mode="wrap"))


@each("batch_take")
def batch_take(d: Draw, op: Any) -> Symbol:
    shape = d.shape(2, 2)
    return op(d.data(shape, d.pick(*NUMBERS)), d.whole(shape[:-1], -1, 4, "int32"))


@each("one_hot")
def one_hot(d: Draw, op: Any) -> Symbol:
    attributes = d.some(on_value=3.5, off_value=1, dtype=d.pick(*NUMBERS))
    return op(d.whole(d.shape(1, 2), -1, 4, d.pick(*INDICES)), depth=d.integer(1, 4), **attributes)


@each("gather_nd scatter_nd")
def coordinates(d: Draw, op: Any) -> Symbol:
    shape, dtype, picks = d.shape(), d.pick(*NUMBERS), d.shape(1, 2)
    depth = d.integer(1, len(shape))
    low = -1 if op.__name__ == "gather_nd" else 0
    indices = [d.numbers.randint(low * size, size, picks) for size in shape[:depth]]
    if op.__name__ == "gather_nd":
        return op(d.data(shape, dtype), d.given(indices, d.pick(*INDICES)))
    return op(d.data(picks + shape[depth:], dtype), d.given(indices, d.pick(*INDICES)), shape=shape)


@each("_contrib_index_copy")
def index_copy(d: Draw, op: Any) -> Symbol:
    rest, dtype = d.shape(0, 2), d.pick(*FLOATS, "int32")
    return op(d.data((4, *rest), dtype), d.given(d.random.sample(range(4), 2), "int64"), d.data((2, *rest), dtype))


@each("_contrib_index_array")
def index_array(d: Draw, op: Any) -> Symbol:
    shape = d.shape(1, 3)
    return op(d.data(shape), **d.some(axes=d.axes(len(shape))))


@each("ravel_multi_index unravel_index")
def raveling(d: Draw, op: Any) -> Symbol:
    shape, dtype = d.shape(), d.pick(*INDICES)
    spelled = (d.pick(-1, shape[0]), *shape[1:])
    if op.__name__ == "unravel_index":
        return op(d.whole(d.shape(1, 1), 0, int(np.prod(shape)) - 1, dtype), shape=spelled)
    return op(d.given([d.numbers.randint(0, size, 3) for size in shape], dtype), shape=spelled)


@each("_histogram")
def histogram(d: Draw, op: Any) -> Symbol:
    dtype = d.pick(*WIDE)
    data = d.given(d.numbers.randint(-8, 8, d.shape()) / 4, dtype)
    return op(data, d.given([-1, 0, 0.25, 1.5], dtype)) if d.flag() else op(data, bin_cnt=4, range=(-1, d.pick(1, 1.7)))


@each("_zeros _ones _full _eye _arange _linspace")
def creating(d: Draw, op: Any) -> Symbol:
    attributes: dict[str, Any] = {
        "_full": {"shape": d.shape(), "value": 2.5},
        "_eye": {"N": 3, **d.some(M=d.integer(0, 4), k=d.integer(-2, 2))},
        "_arange": {"start": d.pick(1, 2.5), **d.some(stop=7, step=d.pick(1, 2, 1.5), repeat=2)},
        "_linspace": {"start": 1, "stop": d.pick(0.5, 9), "num": d.integer(1, 5), **d.some(endpoint=d.flag())},
    }.get(op.__name__, {"shape": d.shape()})
    return op(**attributes, **d.some(dtype=d.pick(*(INDICES if op.__name__ == "_arange" else NUMBERS))))


@each("_contrib_arange_like")
def arange_like(d: Draw, op: Any) -> Symbol:
    shape = d.shape()
    attributes = d.some(start=1.5, step=2.5, repeat=d.integer(1, 2), axis=d.axis(len(shape)))
    return op(d.data(shape, d.pick(*INDICES)), **attributes)


@each("dot")
def dot(d: Draw, op: Any) -> Symbol:
    left, right, dtype, flips = (*d.shape(0, 2), 3), (3, *d.shape(0, 2)), d.pick(*WIDE), (d.flag(), d.flag())
    left = (3, *left[:-1]) if flips[0] else left
    right = (*right[1:], 3) if flips[1] else right
    return op(d.data(left, dtype), d.data(right, dtype), transpose_a=flips[0], transpose_b=flips[1])


@each("batch_dot linalg_gemm linalg_gemm2")
def batched(d: Draw, op: Any) -> Symbol:
    batch, (m, k, n), dtype, flips = d.shape(0, 2), d.integers(3, 1, 3), d.pick(*WIDE), (d.flag(), d.flag())
    attributes: dict[str, Any] = {"transpose_a": flips[0], "transpose_b": flips[1]}
    place = len(batch)
    if op.__name__ != "batch_dot":
        place = d.integer(0, len(batch))
        attributes |= {"axis": place - d.pick(0, len(batch) + 2), **d.some(alpha=1.5)}
    matrices = [(k, m) if flips[0] else (m, k), (n, k) if flips[1] else (k, n)]
    if op.__name__ == "linalg_gemm":
        matrices.append((m, n))
        attributes |= d.some(beta=-2)
    return op(*(d.data((*batch[:place], a, *batch[place:], b), dtype) for a, b in matrices), **attributes)


@each("khatri_rao")
def khatri_rao(d: Draw, op: Any) -> Symbol:
    return op(*(d.data((d.integer(1, 3), 2)) for _ in range(d.integer(1, 3))))

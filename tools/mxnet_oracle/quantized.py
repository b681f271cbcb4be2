#!/usr/bin/env python3
"""Quantises small networks with MXNet 1.9.1, which this Python must have, and runs them there.

quantized.py compare LIB.so    checks a library against MXNet's answers, and gives both errors against float32
quantized.py record FILE       writes the cases, for tests/mxnet
"""

from __future__ import annotations

import ctypes
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# It comes first, since it sets the variables that MXNet reads as it loads.
from operators import Case, as_mxnet, compact, recording  # isort: skip

import client
import mxnet as mx
import numpy as np
from mxnet.contrib import quantization

TOLERANCE = 0.03
sym = mx.sym


def convolution(x: Any, name: str, filters: int, size: int = 3, groups: int = 1, normalised: bool = True) -> Any:
    window = {"kernel": (size, size), "pad": (size // 2, size // 2)}
    x = sym.Convolution(x, num_filter=filters, num_group=groups, no_bias=normalised, name=name, **window)
    return sym.BatchNorm(x, fix_gamma=False, name=f"{name}_norm") if normalised else x


def relu(x: Any) -> Any:
    return sym.Activation(x, act_type="relu")


def pool(x: Any, kind: str) -> Any:
    return sym.Pooling(x, kernel=(2, 2), stride=(2, 2), pool_type=kind)


def head(x: Any) -> Any:
    hidden = relu(sym.FullyConnected(sym.Flatten(x), num_hidden=8, name="hidden"))
    return sym.FullyConnected(hidden, num_hidden=5, name="scores")


def residual_network(x: Any) -> Any:
    stem = pool(relu(convolution(x, "stem", 4)), "max")
    depthwise = sym.clip(convolution(stem, "depthwise", 4, groups=4), 0, 6)
    block = relu(sym.elemwise_add(convolution(depthwise, "pointwise", 4, 1), stem))
    left = relu(convolution(block, "left", 2, 1, normalised=False))
    joined = sym.concat(left, convolution(block, "right", 2, normalised=False))
    return head(pool(sym.BatchNorm(sym.elemwise_add(joined, block), fix_gamma=False, name="lone"), "avg"))


def plain_network(x: Any) -> Any:
    stem = relu(convolution(x, "stem", 4, normalised=False))
    return head(sym.elemwise_add(pool(stem, "max"), pool(stem, "avg")))


def lone_convolution(x: Any) -> Any:
    """Unfused, MXNet scales its sums for int8 data and takes uint8 alone, which doubles them. So this network is held
    to float32, and the others keep their unfused convolutions in float32."""
    return convolution(x, "lone", 3, normalised=False)


def text_network(x: Any) -> Any:
    words, gates = (sym.Embedding(x, input_dim=6, output_dim=8, name=name) for name in ("words", "gates"))
    return sym.FullyConnected(sym.elemwise_mul(words, gates), num_hidden=5, name="scores")


# Each network with whether oneDNN fuses it, the calibration, the type and the granularity.
VARIATIONS: list[tuple[Callable[[Any], Any], bool, str, str, str]] = [
    (residual_network, True, "naive", "auto", "tensor-wise"),
    (residual_network, True, "naive", "int8", "channel-wise"),
    (plain_network, True, "none", "int8", "tensor-wise"),
    (plain_network, False, "naive", "auto", "tensor-wise"),
    (plain_network, False, "none", "int8", "tensor-wise"),
    (lone_convolution, False, "naive", "auto", "tensor-wise"),
    (text_network, True, "naive", "auto", "tensor-wise"),
    (text_network, False, "none", "int8", "tensor-wise"),
]


def run(symbol: Any, weights: dict[str, Any], data: np.ndarray) -> np.ndarray:
    values = {**weights, "data": as_mxnet(data)}
    arguments = {name: values[name] for name in symbol.list_arguments()}
    states = {name: values[name] for name in symbol.list_auxiliary_states()}
    result: np.ndarray = symbol.bind(mx.cpu(), arguments, aux_states=states, grad_req="null").forward()[0].asnumpy()
    return result


def weight(random: np.random.RandomState, name: str, shape: tuple[int, ...]) -> Any:
    if name.endswith(("gamma", "var")):
        values = random.uniform(0.5, 1.5, shape)
    else:
        values = random.randn(*shape) * (1.3 / np.sqrt(np.prod(shape[1:])) if len(shape) > 1 else 0.1)
    if len(shape) > 1 and not name.startswith(("words", "gates")):
        # Without VNNI, oneDNN saturates the sum of two neighbouring products, so one of each two is zero.
        values[:, 1::2] = 0
        values *= 1.4
    return mx.nd.array(values.round(3))


def cases() -> Iterator[tuple[Case, np.ndarray]]:
    """Each quantised network, with the answer of the float one."""
    for seed, (network, fuses, calibration, dtype, granularity) in enumerate(VARIATIONS):
        random = np.random.RandomState(seed)
        numbers = random.randint(0, 6, (2, 3)) if network is text_network else random.rand(2, 2, 4, 4).round(2)
        data = numbers.astype(np.float32)
        symbol = network(sym.var("data"))
        shapes, _, state_shapes = symbol.infer_shape(data=data.shape)
        named_shapes = zip(symbol.list_arguments(), shapes, strict=True)
        arguments = {name: weight(random, name, shape) for name, shape in named_shapes if name != "data"}
        states = {
            name: weight(random, name, shape)
            for name, shape in zip(symbol.list_auxiliary_states(), state_shapes, strict=True)
        }
        quantise = quantization.quantize_model_mkldnn if fuses else quantization.quantize_model
        quantised, new_arguments, new_states = quantise(
            symbol,
            arguments,
            states,
            label_names=None,
            excluded_sym_names=[] if fuses else ["stem"],
            calib_mode=calibration,
            calib_data=mx.io.NDArrayIter(data, batch_size=len(data)),
            quantized_dtype=dtype,
            quantize_mode="full",
            quantize_granularity=granularity,
        )
        weights = {**new_arguments, **new_states}
        stored = {name: array.asnumpy() for name, array in weights.items()}
        name = f"{network.__name__}/{'fused' if fuses else 'unfused'}/{calibration}/{dtype}/{granularity}"
        exact = run(symbol, {**arguments, **states}, data)
        expected = exact if network is lone_convolution else run(quantised, weights, data)
        yield Case(name, compact(quantised), {"data": data}, stored, [expected]), exact


def compare(path: Path) -> int:
    library = ctypes.CDLL(str(path.resolve()))
    failures = 0
    for case, exact in cases():
        symbol = json.dumps(case.symbol).encode()
        [found] = client.predict(library, symbol, client.params_file(case.weights), case.inputs, 1, 1)
        distance = client.distance(found, case.outputs[0])
        failures += distance > TOLERANCE
        ours, theirs = (client.distance(answer, exact) for answer in (found, case.outputs[0]))
        print(f"{case.seed}: {distance:.4f} from MXNet; from float32 {ours:.4f}, and MXNet {theirs:.4f}")
    return int(failures > 0)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("compare", "record"):
        sys.exit(__doc__)
    if sys.argv[1] == "compare":
        sys.exit(compare(Path(sys.argv[2])))
    Path(sys.argv[2]).write_text("".join(recording(case) for case, _ in cases()))

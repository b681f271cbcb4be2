#!/usr/bin/env python3
"""Runs seeded variations of every operator through MXNet 1.9.1, which this Python must have.

operators.py compare LIB.so [-k TEXT] [--draws N]    checks a library against MXNet's answers
operators.py record FOLDER                           writes a few small cases of each, for tests/mxnet
"""

from __future__ import annotations

import argparse
import ctypes
import importlib
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# MXNet reads these as it loads. Its fusion gives wrong answers, and one thread lets it be forked.
os.environ.update(MXNET_SUBGRAPH_BACKEND="NONE", MXNET_ENGINE_TYPE="NaiveEngine", OMP_NUM_THREADS="1")

import client
import mxnet as mx
import numpy as np
from draw import VARIATIONS, Draw

for module in ("vary_tensors", "vary_layers", "vary_numpy"):
    importlib.import_module(module)

RECORDED_DRAWS = 24
# An operator gets cases until they hold this many numbers, or until it has this many cases.
RECORDED_NUMBERS = 400
RECORDED_CASES = 4


@dataclass
class Case:
    seed: str
    symbol: dict[str, Any]
    inputs: dict[str, np.ndarray]
    weights: dict[str, np.ndarray]
    outputs: list[np.ndarray]

    def size(self) -> int:
        return sum(array.size for array in [*self.inputs.values(), *self.weights.values(), *self.outputs])

    def features(self) -> set[str]:
        """What the case exercises: operators, attributes with their words, and types."""
        found = {str(array.dtype) for array in self.inputs.values() if array.dtype.kind != "f"}
        for node in self.symbol["nodes"]:
            words = {key: value if value.isidentifier() else "" for key, value in node.get("attrs", {}).items()}
            found |= {node["op"], *(f"{key}={value}" for key, value in words.items())}
        return found


def compact(symbol: Any) -> dict[str, Any]:
    """The symbol's JSON without what loading ignores."""
    document = json.loads(symbol.tojson(remove_amp_cast=False))
    for node in document["nodes"]:
        node["inputs"] = [entry[:2] for entry in node["inputs"]]
        if node["op"] == "null":
            node.pop("attrs", None)
            del node["inputs"]
    return {"nodes": document["nodes"], "heads": [entry[:2] for entry in document["heads"]], "attrs": document["attrs"]}


def is_numpy(name: str) -> bool:
    return name.startswith(("np.", "npx."))


def as_mxnet(array: np.ndarray) -> Any:
    return mx.nd.array(array, dtype=array.dtype)


def answer(name: str, seed: str) -> Case:
    draw = Draw(seed, is_numpy(name))
    with mx.np_shape(draw.numpy_mode), mx.name.NameManager():
        built = VARIATIONS[name](draw)
        parts = [
            part.as_nd_ndarray() if draw.numpy_mode else part
            for part in (built if isinstance(built, (list, tuple)) else [built])
        ]
        symbol, inputs = mx.sym.Group(parts), dict(draw.arrays)
        if name in ("np.hstack", "np.dstack"):
            # An executor cannot infer their shapes, so they run as Gluon runs them.
            return Case(
                seed, compact(symbol), inputs, {}, [mx.nd.CachedOp(symbol)(*map(as_mxnet, inputs.values())).asnumpy()]
            )
        shapes = {key: array.shape for key, array in inputs.items()}
        executor = symbol.simple_bind(mx.cpu(), "null", {key: array.dtype for key, array in inputs.items()}, **shapes)
        weights = {}
        for key, array in {**executor.arg_dict, **executor.aux_dict}.items():
            if key not in inputs and not key.endswith("label"):
                weights[key] = draw.values(array.shape, 0.1 if key.endswith("var") else -1, 1).astype(array.dtype)
            array._sync_copyfrom(inputs.get(key, weights.get(key, np.zeros(array.shape))))
        return Case(seed, compact(symbol), inputs, weights, [output.asnumpy() for output in executor.forward()])


def send_answers(name: str, draws: range, pipe: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for number in draws:
        try:
            pipe.send(answer(name, f"{name}/{number}"))
        except Exception:  # noqa: BLE001 - MXNet refuses what it lacks with errors of every class.
            pipe.send(None)


def answers(name: str, draws: int) -> Iterator[Case]:
    """The draws that MXNet accepts. It runs in a child, since some crash it."""
    done = 0
    while done < draws:
        reader, writer = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(
            target=send_answers, args=(name, range(done, draws), writer)
        )
        child.start()
        writer.close()
        try:
            while done < draws:
                done += 1
                if case := reader.recv():
                    yield case
        except EOFError:
            pass
        child.join()


def fault(library: ctypes.CDLL, case: Case, device: int) -> str | None:
    symbol, weights = json.dumps(case.symbol).encode(), client.params_file(case.weights)
    try:
        outputs = client.predict(library, symbol, weights, case.inputs, len(case.outputs), device)
    except client.Refused as error:
        return str(error)
    halves = any(array.dtype == np.float16 for array in [*case.inputs.values(), *case.outputs])
    for found, expected in zip(outputs, case.outputs, strict=True):
        if client.distance(found, expected) > (1e-2 if halves else 1e-4):
            return " against ".join(
                f"{each.dtype}{each.shape} {each.ravel()[:12].tolist()}" for each in (found, expected)
            )
    return None


def compare(arguments: argparse.Namespace) -> int:
    library, total, failed = ctypes.CDLL(str(arguments.path.resolve())), 0, 0
    for name in (name for name in VARIATIONS if arguments.k in name):
        cases = list(answers(name, arguments.draws))
        faults = [(case, text) for case in cases if (text := fault(library, case, 2 if arguments.gpu else 1))]
        total, failed = total + len(cases), failed + len(faults) + (not cases)
        if faults or 4 * len(cases) < arguments.draws:
            print(f"{name}: {len(faults)} of the {len(cases)} draws that MXNet accepts differ")
        for case, text in sorted(faults, key=lambda each: each[0].size())[:3]:
            attributes = [node.get("attrs", {}) for node in case.symbol["nodes"] if node["op"] != "null"][-1]
            inputs = [f"{array.dtype}{array.shape}" for array in case.inputs.values()]
            print(f"  {case.seed} {attributes} {inputs}\n    {text}")
    print(f"{total} cases, {failed} failures")
    return int(failed > 0)


def encode(array: np.ndarray) -> list[Any]:
    words = (f"{float(value):.6g}" if array.dtype.kind == "f" else str(int(value)) for value in array.ravel())
    return [array.dtype.name, array.shape, " ".join(words)]


def choose(cases: list[Case]) -> list[Case]:
    """Small cases that are not trivial, each with something that those before it lack."""
    chosen: list[Case] = []
    seen: set[str] = set()
    cases = [case for case in cases if case.outputs[0].size > 2] or cases
    while cases and len(chosen) < RECORDED_CASES and sum(case.size() for case in chosen) < RECORDED_NUMBERS:
        best = max(cases, key=lambda case: len(case.features() - seen) / (case.size() + 40))
        if best.features() <= seen:
            break
        chosen.append(best)
        seen |= best.features()
    return chosen


def recording(case: Case) -> str:
    arrays = {
        group: {key: encode(array) for key, array in getattr(case, group).items()} for group in ("inputs", "weights")
    }
    line = {"seed": case.seed, "symbol": case.symbol, **arrays, "outputs": list(map(encode, case.outputs))}
    return json.dumps(line, separators=(",", ":")) + "\n"


def record(arguments: argparse.Namespace) -> int:
    """Variations that -k leaves out keep the cases that they have."""
    for file, numpy_mode in ((arguments.path / "classic.jsonl", False), (arguments.path / "numpy.jsonl", True)):
        old, new = file.read_text().splitlines(keepends=True) if file.exists() else [], []
        for name in (name for name in VARIATIONS if is_numpy(name) == numpy_mode):
            if arguments.k in name:
                new += [recording(case) for case in choose(list(answers(name, RECORDED_DRAWS)))]
            else:
                new += [line for line in old if line.startswith(f'{{"seed":"{name}/')]
        file.write_text("".join(new))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("compare", "record"))
    parser.add_argument("path", type=Path)
    parser.add_argument("-k", default="", help="only the variations whose name holds this text")
    parser.add_argument("--draws", type=int, default=30, help="of each variation")
    parser.add_argument("--gpu", action="store_true", help="run the library on CUDA; set MXPRED_PRECISION=f32")
    arguments = parser.parse_args()
    return compare(arguments) if arguments.action == "compare" else record(arguments)


if __name__ == "__main__":
    sys.exit(main())

#!/usr/bin/env python3
"""Times ONNX models on the CPU beside ONNX Runtime and OpenVINO, and checks the answers.

    compare.py LIB.so MODEL.onnx... [--size batch=4] [--shape input=1,3,224,224] [--inputs FILE.npz] [--threads 1 2]

Needs: pip install numpy onnxruntime openvino. `make compare MODEL=... ARGS=...` installs them and runs this.

Each engine has a process of its own, and they take turns, so that a slow spell of the machine meets them all. A time is
the median over the turns, from NumPy arrays to NumPy arrays. The ratio is the median over the turns of the fastest
peer's time over mxpred's. The error is ||got - want|| / ||want|| against ONNX Runtime, for the worst output; an engine
that errs by more than the tolerance is not timed. The status is 1 if that is mxpred, or if it cannot run a model.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from binding import Inputs, Library, relative_error

TURN_SECONDS = 0.1
# An engine's threads spin for a while after its last run, and must be asleep before the next engine's turn.
REST_SECONDS = 0.05
OURS = "mxpred"
REFERENCE = "ONNX Runtime"
NUMPY_NAMES = {"float": "float32", "double": "float64"}

Outputs = list[np.ndarray]
Predict = Callable[[], Outputs]


class ComparisonError(Exception):
    pass


def open_mxpred(library_path: Path, model: Path, inputs: Inputs, threads: int) -> Predict:
    os.environ["MXPRED_NUM_THREADS"] = str(threads)
    library = Library(library_path)
    handle = library.create(model, inputs, "cpu")
    return lambda: library.run(handle, inputs)


def open_onnxruntime(_: Path, model: Path, inputs: Inputs, threads: int) -> Predict:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def open_openvino(_: Path, model: Path, inputs: Inputs, threads: int) -> Predict:
    # With this module absent, importing OpenVINO sends no usage statistics.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    # It is faster when it knows the shapes, as mxpred does here.
    network.reshape({port.any_name: list(inputs[port.any_name].shape) for port in network.inputs})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(inputs, share_inputs=True).to_tuple())


OPENERS = {OURS: open_mxpred, REFERENCE: open_onnxruntime, "OpenVINO": open_openvino}


def time_one_turn(predict: Predict) -> float:
    """The median seconds of a run, after one that wakes the threads and fills the caches."""
    predict()
    seconds: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while not seconds or time.perf_counter() < end:
        start = time.perf_counter()
        predict()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def serve(parent: Connection, name: str, library: Path, model: Path, inputs: Inputs, threads: int) -> None:
    """An engine's process: sends its answer, and then a time whenever it is asked."""
    try:
        predict = OPENERS[name](library, model, inputs, threads)
        parent.send(predict())
        while parent.recv():
            parent.send(time_one_turn(predict))
    except Exception as error:
        parent.send(ComparisonError(" ".join(str(error).split())))


class Engine:
    def __init__(self, name: str, library: Path, model: Path, inputs: Inputs, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, other_end = context.Pipe()
        self.process = context.Process(target=serve, args=(other_end, name, library, model, inputs, threads))
        self.process.start()
        other_end.close()

    def receive(self) -> Any:
        try:
            message = self.connection.recv()
        except EOFError:
            raise ComparisonError("its process ended") from None
        if isinstance(message, ComparisonError):
            raise message
        return message

    def take_turn(self) -> float:
        time.sleep(REST_SECONDS)
        self.connection.send(True)
        return self.receive()

    def close(self) -> None:
        self.process.terminate()
        self.process.join()


def make_inputs(model: Path, args: argparse.Namespace) -> Inputs:
    """The arrays of --inputs and, for the other inputs, seeded noise in [0, 1) or, for integers, ones."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    try:
        ports = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).get_inputs()
    except Exception as error:
        raise ComparisonError(f"{REFERENCE}, which gives the expected answers, cannot load it: {error}") from None
    given = dict(np.load(args.inputs)) if args.inputs else {}
    shapes = dict(args.shape)
    sizes = dict(args.size)
    names = {port.name for port in ports}
    axes = {size for port in ports for size in port.shape if isinstance(size, str)}
    if unknown := ({*given, *shapes} - names) | (set(sizes) - axes):
        raise ComparisonError(f"{sorted(unknown)} are not among its inputs {sorted(names)} or axes {sorted(axes)}")

    rng = np.random.default_rng(0)
    inputs = {}
    for port in ports:
        element = port.type.removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype(NUMPY_NAMES.get(element, element))
        if port.name in given:
            inputs[port.name] = given[port.name].astype(dtype, order="C")
            continue
        shape = shapes.get(port.name, [sizes.get(size, size) for size in port.shape])
        if shape and not isinstance(shape[0], int):
            shape[0] = 1
        if not all(isinstance(size, int) for size in shape):
            raise ComparisonError(f"input '{port.name}' is {shape}: give --size AXIS=N or --shape {port.name}=SIZES")
        inputs[port.name] = np.asarray(rng.random(shape) if dtype.kind == "f" else np.ones(shape), dtype)
    return inputs


def worst_error(got: Outputs, want: Outputs) -> float:
    return max(map(relative_error, got, want)) if len(got) == len(want) else np.inf


def compare(model: Path, inputs: Inputs, threads: int, args: argparse.Namespace) -> float:
    """Prints a line for each engine, and gives the ratio."""
    with ExitStack() as stack:
        engines = {}
        answers = {}
        for name in OPENERS:
            engines[name] = stack.enter_context(closing(Engine(name, args.lib, model, inputs, threads)))
            try:
                answers[name] = engines[name].receive()
            except ComparisonError as error:
                if name in (OURS, REFERENCE):
                    raise ComparisonError(f"{name}: {error}") from None
                print(f"  {name:13} left out: {error}")

        errors = {name: worst_error(answer, answers[REFERENCE]) for name, answer in answers.items()}
        if errors[OURS] > args.tolerance:
            raise ComparisonError(f"{OURS} differs from {REFERENCE} by {errors[OURS]:.1e}")
        turns: dict[str, list[float]] = {name: [] for name, error in errors.items() if error <= args.tolerance}
        for _ in range(args.turns):
            for name, seconds in turns.items():
                seconds.append(engines[name].take_turn())

    for name, difference in errors.items():
        timing = f"{1e3 * statistics.median(turns[name]):10.3f} ms" if name in turns else f"{'left out':>13}"
        print(f"  {name:13} {timing}   error {difference:.1e}")
    ours = turns.pop(OURS)
    fastest_peer = min(turns.values(), key=statistics.median)
    ratios = sorted(peer / own for peer, own in zip(fastest_peer, ours, strict=True))
    lower_quartile, ratio, upper_quartile = statistics.quantiles(ratios, n=4)
    print(f"  {'ratio':13} {ratio:10.2f}      half of the turns from {lower_quartile:.2f} to {upper_quartile:.2f}")
    return ratio


def named_size(text: str) -> tuple[str, int]:
    name, size = text.rsplit("=", 1)
    return name, int(size)


def named_shape(text: str) -> tuple[str, list[int]]:
    name, sizes = text.rsplit("=", 1)
    return name, [int(size) for size in sizes.split(",") if size]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lib", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--size", type=named_size, action="append", default=[], help="AXIS=N; a first axis is else 1")
    parser.add_argument("--shape", type=named_shape, action="append", default=[], help="INPUT=1,3,224,224")
    parser.add_argument("--inputs", type=Path, help="an .npz file with arrays under the names of their inputs")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="default: 1 2")
    parser.add_argument("--turns", type=int, default=20, help="default: 20")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="default: 1e-3")
    args = parser.parse_args()
    if args.turns < 3:
        parser.error("--turns must be at least 3")

    ratios = []
    status = 0
    for model in args.models:
        try:
            inputs = make_inputs(model, args)
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
            for threads in args.threads:
                print(f"{model.name} on {shapes}; threads: {threads}", flush=True)
                ratios.append(compare(model, inputs, threads, args))
        except ComparisonError as error:
            print(f"{model}: {error}", file=sys.stderr)
            status = 1
    if len(ratios) > 1:
        print(f"geometric mean of {len(ratios)} ratios: {statistics.geometric_mean(ratios):.2f}")
    return status


if __name__ == "__main__":
    sys.exit(main())

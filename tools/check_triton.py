"""Starts Triton with our back end on loopback, and holds what its client gets to the library's own answers.

`make test-triton` runs it. Needs: pip install 'tritonclient[http]' onnx
"""

from __future__ import annotations

import argparse
import ctypes as c
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import tritonclient.http as http
from binding import Library, TensorInfo, array
from onnx import TensorProto, helper, numpy_helper
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

ROOT = Path(__file__).resolve().parent.parent
DIGITS = ROOT / "models/digits"
CLIENTS = 16
PATIENCE_SECONDS = 120
# What the server's allocator and its threads' stacks may still gain once the load has settled.
MOST_GROWTH_KB = 8192
TABLE = np.arange(200, dtype=np.float32).reshape(50, 4)
# Triton then waits until its batch is full, so that a test knows which requests meet.
FULL_BATCHES = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 20000000 }"


def onnx_model(nodes: list[Any], inputs: list[Any], outputs: list[str], **constants: np.ndarray) -> bytes:
    weights = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "check", inputs, list(map(helper.make_empty_tensor_value_info, outputs)), weights)
    model: bytes = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    return model


def write_repository(folder: Path) -> None:
    node, value = helper.make_node, helper.make_tensor_value_info
    ids = value("ids", TensorProto.INT64, ["batch", "length"])
    look_up = onnx_model([node("Gather", ["table", "ids"], ["y"])], [ids], ["y"], table=TABLE)
    mixing = onnx_model([node("Softmax", ["x"], ["y"], axis=0)], [value("x", TensorProto.FLOAT, ["batch", 4])], ["y"])
    search = onnx_model(
        [node("Greater", ["x", "least"], ["keep"]), node("Compress", ["x", "keep"], ["y"])],
        [value("x", TensorProto.FLOAT, ["n"]), value("least", TensorProto.FLOAT, [])],
        ["y", "keep"],
    )
    ours = 'backend: "mxpred" instance_group { kind: KIND_CPU } '
    models = {
        "bare.mxpred": (look_up, None),
        "look_up": (look_up, ours + FULL_BATCHES),
        "mixing": (mixing, ours + FULL_BATCHES),
        "search": (search, ours),
        "damaged": (look_up[:40], ours),
        "misspelt": (look_up, ours + 'parameters { key: "thread" value { string_value: "1" } }'),
        "mistyped": (look_up, ours + 'output { name: "y" data_type: TYPE_INT32 dims: [-1, -1, 4] }'),
    }
    for name, (model, config) in models.items():
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "1/net.onnx").write_bytes(model)
        if config:
            (folder / name / "config.pbtxt").write_text(config)
    (folder / "digits/1").mkdir(parents=True)
    for file in DIGITS.glob("digits-*"):
        shutil.copy(file, folder / "digits/1")
    shutil.copy(ROOT / "triton/digits.pbtxt", folder / "digits/config.pbtxt")


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self.process, self.port = process, port

    def client(self) -> Any:
        """Each thread needs its own. The server cannot stop before all are closed."""
        return http.InferenceServerClient(f"127.0.0.1:{self.port}", network_timeout=PATIENCE_SECONDS)

    def is_live(self) -> bool:
        try:
            with self.client() as client:
                return bool(client.is_server_live())
        except ConnectionRefusedError:
            return False

    def wait_until(self, is_so: Callable[[], bool], what: str) -> None:
        end = time.monotonic() + PATIENCE_SECONDS
        while not is_so():
            assert self.process.poll() is None and time.monotonic() < end, f"waited in vain for {what}"
            time.sleep(0.02)

    def status(self, field: str) -> int:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field))


@contextmanager
def started(program: Path, backends: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        repository, log = Path(folder, "repository"), Path(folder, "log")
        write_repository(repository)
        command = [ROOT / "triton/start.sh", program, backends, repository, port, "--model-control-mode=explicit"]
        with log.open("wb") as output:
            server = Server(subprocess.Popen(list(map(str, command)), stdout=output, stderr=output), port)
        try:
            server.wait_until(server.is_live, "the server")
            yield server
            server.process.terminate()
            assert server.process.wait(PATIENCE_SECONDS) == 0, "the server did not end well"
        except BaseException:
            server.process.kill()
            print(*[line for line in log.read_text().splitlines() if line[:1] not in "|+"][-20:], sep="\n")
            raise


def infer(client: Any, model: str, **inputs: np.ndarray) -> Any:
    tensors = [http.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)) for name, x in inputs.items()]
    for tensor, x in zip(tensors, inputs.values(), strict=True):
        tensor.set_data_from_numpy(x)
    return client.infer(model, tensors)


def failure_of(call: Callable[..., object], *arguments: object) -> str:
    try:
        call(*arguments)
    except InferenceServerException as error:
        return str(error)
    raise AssertionError(f"no failure with {arguments}")


def outlines(tensors: list[dict[str, Any]]) -> list[tuple[str, str, list[int]]]:
    return [(tensor["name"], tensor["data_type"], tensor["dims"]) for tensor in tensors]


def check_completion(client: Any) -> None:
    client.load_model("bare.mxpred")
    config = client.get_model_config("bare.mxpred")
    assert config["max_batch_size"] == 4 and "dynamic_batching" in config, config
    assert outlines(config["input"]) == [("ids", "TYPE_INT64", [-1])], config
    assert outlines(config["output"]) == [("y", "TYPE_FP32", [-1, -1])], config
    ids = np.array([[3, 1, 4], [1, 5, 9]])
    np.testing.assert_array_equal(infer(client, "bare.mxpred", ids=ids).as_numpy("y"), TABLE[ids])

    client.load_model("digits")
    assert outlines(client.get_model_config("digits")["output"]) == [("probabilities_output", "TYPE_FP32", [10])]

    client.load_model("search")
    x = np.array([1, -2, 3, 0, 7, 2], np.float32)
    for least in (0, 100):
        result = infer(client, "search", x=x, least=np.array([least], np.float32))
        np.testing.assert_array_equal(result.as_numpy("y"), x[x > least])
        np.testing.assert_array_equal(result.as_numpy("keep"), x > least)


def check_refusals(client: Any) -> None:
    for model, words in [("damaged", "ONNX"), ("misspelt", 'no parameter "thread"'), ("mistyped", "not int32")]:
        message = failure_of(client.load_model, model)
        assert words in message, message


def check_batches(server: Server, client: Any) -> None:
    client.load_model("look_up")
    client.load_model("mixing")

    def look_up(ids: np.ndarray) -> np.ndarray:
        with server.client() as own:
            return np.asarray(infer(own, "look_up", ids=ids).as_numpy("y"))

    def mix(x: np.ndarray) -> np.ndarray:
        with server.client() as own:
            return np.asarray(infer(own, "mixing", x=x).as_numpy("y"))

    with ThreadPoolExecutor(4) as pool:
        bad = pool.submit(failure_of, look_up, np.array([[7, 999]]))
        good = [np.array([[first, 2]]) for first in range(3)]
        np.testing.assert_array_equal(list(pool.map(look_up, good)), TABLE[np.array(good)])
        assert "out of range" in bad.result(), bad.result()
        # Alone, each row is all of its softmax.
        np.testing.assert_allclose(list(pool.map(mix, TABLE[:4, None])), np.ones((4, 1, 4)), rtol=1e-5)

    def counts() -> tuple[int, int, int]:
        statistics = client.get_inference_statistics("look_up")["model_stats"][0]
        requests = statistics["inference_stats"]
        return statistics["execution_count"], requests["success"]["count"], requests["fail"]["count"]

    server.wait_until(lambda: counts() == (1, 3, 1), "one batch of three answers and a failure")


def answers_of(library: Library, images: np.ndarray) -> np.ndarray:
    handle = c.c_void_p()
    files = bytes(DIGITS / "digits-symbol.json"), bytes(DIGITS / "digits-0000.params")
    data = TensorInfo(b"data", 0, 2, array(c.c_uint32, (1, 64)))
    library.call("MXPredCreateFromFiles", *files, c.byref(data), c.c_size_t(1), None, c.byref(handle))
    return np.concatenate([library.run(handle, {"data": image[None]})[0] for image in images])


def check_load(server: Server, control: Any, library: Library, seconds: float) -> None:
    images = np.ascontiguousarray(np.loadtxt(DIGITS / "held-out.txt", np.float32)[:, 1:])
    expected = answers_of(library, images)
    stop = Event()
    answered, refused = [0] * CLIENTS, [0] * CLIENTS

    def be_a_client(number: int) -> None:
        with server.client() as client:
            ask(client, number)

    def ask(client: Any, number: int) -> None:
        random = np.random.default_rng(number)
        while not stop.is_set():
            rows = random.integers(len(images), size=random.integers(1, 5))
            try:
                got = infer(client, "digits", data=images[rows]).as_numpy("probabilities_output")
            except InferenceServerException as error:
                assert any(words in str(error) for words in ("no available versions", "stopping", "not ready")), error
                refused[number] += 1
                time.sleep(0.01)
                continue
            np.testing.assert_allclose(got, expected[rows], atol=1e-4)
            answered[number] += 1

    def serve_everyone(seconds: float) -> None:
        time.sleep(seconds)
        before = list(answered)
        server.wait_until(lambda: all(np.greater(answered, before)) or stop.is_set(), "an answer to each client")

    def is_unloaded() -> bool:
        index = control.get_model_repository_index()
        return any(model["name"] == "digits" and model["state"] == "UNAVAILABLE" for model in index)

    def reload() -> None:
        before = sum(refused)
        control.unload_model("digits")
        server.wait_until(lambda: is_unloaded() and sum(refused) > before, "the unloading")
        control.load_model("digits")

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(be_a_client, number) for number in range(CLIENTS)]
        for client in clients:
            client.add_done_callback(lambda _: stop.set())
        try:
            serve_everyone(seconds / 4)
            assert sum(refused) == 0, "a request was refused while the model was loaded"
            memory = []
            for _ in range(3):
                reload()
                serve_everyone(seconds / 4)
                memory.append(server.status("VmRSS"))
        finally:
            stop.set()
            for client in clients:
                client.result()
    statistics = control.get_inference_statistics("digits")["model_stats"][0]
    merged = statistics["inference_stats"]["success"]["count"] / statistics["execution_count"]
    print(f"{sum(answered)} answers, {merged:.2f} a batch, {sum(refused)} refused while unloaded, resident kB {memory}")
    assert memory[-1] - memory[0] <= MOST_GROWTH_KB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="the tritonserver program")
    parser.add_argument("backends", type=Path, help="the folder with mxpred/libtriton_mxpred.so")
    parser.add_argument("library", type=Path, help="libmxpred.so, for the answers to expect")
    parser.add_argument("--seconds", type=float, default=60, help="how long the load lasts")
    arguments = parser.parse_args()
    with started(arguments.server, arguments.backends) as server, server.client() as client:
        check_completion(client)
        check_refusals(client)
        check_batches(server, client)
        check_load(server, client, Library(arguments.library), arguments.seconds)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Fills in the answers of tests/onnx/cases.txt, whose notation tests/onnx/writer.rs describes.

    record_onnx_cases.py tests/onnx/cases.txt

Needs: pip install numpy onnx onnxruntime. A line that lacks an answer gets ONNX Runtime's or, where that does not run
the operator, the answer of the standard's reference implementation.
"""

from __future__ import annotations

import ast
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

TYPES = {"f32": "float32", "f64": "float64", "f16": "float16", "u8": "uint8"}
TYPES |= {"i8": "int8", "i32": "int32", "i64": "int64", "bool": "bool"}
NIBBLES = {"i4": onnx.TensorProto.INT4, "u4": onnx.TensorProto.UINT4}
LAST_ML_OPSET = 5
TENSOR = re.compile(r"!?(\w+)\(([\d,]*)\)(?:\[(.*)\])?")


def tensor(word: str, seed: int) -> np.ndarray:
    if word[1:3] in NIBBLES:
        low_halves = tensor(f"u8{word[3:]}", seed) & 15
        return low_halves.view(helper.tensor_dtype_to_np_dtype(NIBBLES[word[1:3]]))
    if not (match := TENSOR.fullmatch(word)):
        return np.array(ast.literal_eval(word), np.float32 if "." in word else np.int64)
    dtype, shape = np.dtype(TYPES[match[1]]), [int(size) for size in match[2].split(",") if size]
    if match[3] is not None:
        return np.array([float(number) for number in match[3].split(",") if number]).astype(dtype).reshape(shape)
    numbers = (np.arange(np.prod(shape, dtype=int)) + 13 * seed) * 37 % 101 - 50
    return (numbers / 32 if dtype.kind == "f" else numbers).astype(dtype).reshape(shape)


def model_of(opset: int, text: str) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    nodes, fed, literals = [], {}, 0
    for statement in text.split(";"):
        head, *words = statement.split()
        outputs, operator = head.split("=")
        inputs, attributes = [], {}
        for word in words:
            key, _, value = word.partition("=")
            if value:
                is_tensor = TENSOR.fullmatch(value)
                attributes[key] = numpy_helper.from_array(tensor(value, 0)) if is_tensor else ast.literal_eval(value)
            elif word.isidentifier():
                inputs.append(word.strip("_"))
            else:
                name, literal, literals = f"#{literals}", tensor(word, literals), literals + 1
                if word[0].isalpha():
                    fed[name] = literal
                else:
                    nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(literal)))
                inputs.append(name)
        domain, _, operator = operator.rpartition(".")
        results = [name.strip("_") for name in outputs.split(",")]
        nodes.append(helper.make_node(operator, inputs, results, domain=domain, **attributes))
    ports = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in fed.items()
    ]
    wanted = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output if name]
    if nodes[-1].op_type == "MultiHeadAttention":  # ONNX Runtime cannot infer the type of its scores.
        wanted = [helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, None) for value in wanted]
    graph = helper.make_graph(nodes, "case", ports, wanted)
    # A line's opset is that of ai.onnx.ml if it is one of that domain's few, and else the standard's.
    is_ml_opset = opset <= LAST_ML_OPSET and "ai.onnx.ml" in text
    versions = {"": 18 if is_ml_opset else opset, "ai.onnx.ml": opset if is_ml_opset else 3, "com.microsoft": 1}
    opsets = [helper.make_opsetid(*entry) for entry in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), fed


def answer(opset: int, text: str) -> str:
    model, fed = model_of(opset, text)
    try:
        outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, fed)
    except Exception as error:  # noqa: BLE001 - its errors share no other base class
        print(f"using the reference for {text}: {str(error)[:200]}", file=sys.stderr)
        outputs = ReferenceEvaluator(model).run(None, fed)
    names = {name: short for short, name in TYPES.items()}
    return " ".join(
        f"{names[y.dtype.name]}({','.join(map(str, y.shape))})[{','.join(f'{float(x):.5g}' for x in y.flat)}]"
        for y in map(np.asarray, outputs)
    )


def main(path: Path) -> None:
    onnxruntime.set_default_logger_severity(4)
    lines = path.read_text().splitlines()
    for index, line in enumerate(lines):
        if not line.startswith("#") and line.count("|") == 1:
            opset, text = line.split("|")
            lines[index] = f"{line} | {answer(int(opset), text)}"
    path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))

"""Writes MXNet symbol JSON without MXNet."""

from __future__ import annotations

import json


class Symbol:
    """A graph whose nodes are known by their numbers."""

    def __init__(self) -> None:
        self.nodes: list[dict[str, object]] = []

    def add(self, op: str, name: str, inputs: list[int], **attributes: object) -> int:
        node: dict[str, object] = {"op": op, "name": name, "inputs": [[source, 0, 0] for source in inputs]}
        if attributes:
            node["attrs"] = {key: str(value) for key, value in attributes.items()}
        self.nodes.append(node)
        return len(self.nodes) - 1

    def variable(self, name: str) -> int:
        return self.add("null", name, [])

    def json(self, head: int) -> str:
        variables = [number for number, node in enumerate(self.nodes) if node["op"] == "null"]
        nodes = ",\n    ".join(map(json.dumps, self.nodes))
        return (
            f'{{\n  "nodes": [\n    {nodes}\n  ],\n  "arg_nodes": {variables},\n  "heads": [[{head}, 0, 0]],\n'
            '  "attrs": {"mxnet_version": ["int", 10901]}\n}\n'
        )

#!/usr/bin/env python3
"""Trains the network in models/digits, and writes it in MXNet's formats with the images that it never saw.

Needs: pip install scikit-learn
"""

from __future__ import annotations

import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from symbol_writer import Symbol

FOLDER = Path(__file__).parent.parent / "models/digits"
FULL_INK = 16


def params_bytes(arrays: dict[str, NDArray[np.float64]]) -> bytes:
    """A .params file of dense float32 arrays."""
    list_magic, array_magic, dense, cpu, float32 = 0x112, 0xF993FAC9, 0, 1, 0
    data = struct.pack("<3Q", list_magic, 0, len(arrays))
    for array in arrays.values():
        data += struct.pack("<IiI", array_magic, dense, array.ndim) + np.array(array.shape, "<i8").tobytes()
        data += struct.pack("<3i", cpu, 0, float32) + array.astype("<f4").tobytes()
    data += struct.pack("<Q", len(arrays))
    for name in arrays:
        data += struct.pack("<Q", len(name)) + name.encode()
    return data


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(images, labels, test_size=360, random_state=0)
    network = MLPClassifier((128, 64), alpha=1e-2, max_iter=600, random_state=0).fit(train / FULL_INK, train_labels)

    symbol, arrays = Symbol(), {}
    x = symbol.add("_div_scalar", "scale", [symbol.variable("data")], scalar=FULL_INK)
    for layer, (weight, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True), 1):
        if layer > 1:
            x = symbol.add("Activation", f"relu{layer - 1}", [x], act_type="relu")
        parameters = {f"fc{layer}_weight": weight.T, f"fc{layer}_bias": bias}
        x = symbol.add("FullyConnected", f"fc{layer}", [x, *map(symbol.variable, parameters)], num_hidden=len(bias))
        arrays.update({f"arg:{name}": array for name, array in parameters.items()})

    (FOLDER / "digits-symbol.json").write_text(symbol.json(symbol.add("softmax", "probabilities", [x])))
    (FOLDER / "digits-0000.params").write_bytes(params_bytes(arrays))
    np.savetxt(FOLDER / "held-out.txt", np.column_stack([test_labels, test]), fmt="%d")
    print(f"{(network.predict(test / FULL_INK) == test_labels).sum()} of {len(test)} held-out images are right")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Gathers what c_examples/generate.c needs in one folder: SmolLM2 as an ONNX file, the text of each token, and the
tokens of a prompt. The model is converted once, by ONNX Runtime's builder.

Needs: pip install torch transformers onnx onnxscript onnxruntime-genai
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Of each entry of the vocabulary, as in generate.c.
TOKEN_BYTES = 256


def convert(folder: Path, weights: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", MODEL, "-o", str(folder)]
        options = ["-p", weights, "-e", "cpu", "-c", cache, "--extra_options", "hf_token=false"]
        outcome = subprocess.run(builder + options, capture_output=True, text=True, check=False)
    if outcome.returncode:
        sys.exit(outcome.stderr)


def token_texts(tokenizer: Any) -> list[bytes]:
    """A byte-level vocabulary spells each byte as a character: itself if that prints, and else one from 256 on."""
    printing = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printing]
    byte_of = {chr(byte): byte for byte in printing} | {chr(256 + at): byte for at, byte in enumerate(others)}
    spellings = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    texts = [bytes(byte_of[character] for character in spelling) for spelling in spellings]
    texts[tokenizer.eos_token_id] = b""
    return texts


def prompt_tokens(tokenizer: Any, prompt: str) -> list[int]:
    chat = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return list(tokenizer.encode(text, add_special_tokens=False))


def prepare(folder: Path, weights: str, prompt: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "model.onnx").exists():
        convert(folder, weights)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    entries = (bytes([len(text)]) + text.ljust(TOKEN_BYTES - 1, b"\0") for text in token_texts(tokenizer))
    (folder / "vocabulary.bin").write_bytes(b"".join(entries))
    np.array(prompt_tokens(tokenizer, prompt), np.int64).tofile(folder / "prompt.bin")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompt")
    parser.add_argument("--weights", choices=["fp32", "int4"], default="fp32")
    args = parser.parse_args()
    prepare(args.folder, args.weights, args.prompt)


if __name__ == "__main__":
    main()

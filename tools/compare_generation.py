#!/usr/bin/env python3
"""Holds the greedy text of c_examples/generate.c, from the float32 SmolLM2, to that of transformers.

Needs what prepare_generation.py needs.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prepare_generation import MODEL, prepare, prompt_tokens

TOKENS = 100
PROMPTS = (
    "Explain in detail how a refrigerator works.",
    "Write a long story about a lighthouse keeper and her cat.",
    "Write a Python function that merges two sorted lists, and explain each line.",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("device")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    failures = 0
    for prompt in PROMPTS:
        prepare(args.folder, "fp32", prompt)
        command = [args.program, args.device, args.folder, str(TOKENS)]
        text = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.decode(errors="replace")
        given = torch.tensor([prompt_tokens(tokenizer, prompt)])
        whole = model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=TOKENS, do_sample=False)
        answer = whole[0, given.shape[1] :]
        decoded = tokenizer.decode(answer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        expected = f"{decoded}\n"
        print(f"{'same' if text == expected else 'DIFFERENT'} for {len(answer)} tokens: {prompt}")
        if text != expected:
            print(f"ours:\n{text}theirs:\n{expected}")
            failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

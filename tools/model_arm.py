#!/usr/bin/env python3
"""Holds the inner loops of the Arm kernels to llvm-mca's models of some cores. The figures are modelled: they assume
that every load hits the first-level cache.

For each kind of multiply-add it takes the loop of the library that does the most of them in one pass, which is the
largest register tile of that arithmetic's matrix product. It fails if such a loop touches the stack, or stays too far
below a core's peak.

Needs llvm-objdump and llvm-mca, of version 19 or later.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

FEATURES = "+fullfp16,+dotprod,+i8mm"
# The share of its peak that each core must reach. The A55 runs in order, and loses cycles to every load.
CORES = {"cortex-a55": 0.6, "cortex-a76": 0.85, "neoverse-n1": 0.85, "neoverse-v1": 0.85, "neoverse-v2": 0.85}
PASSES = 100


@dataclass(frozen=True)
class Kind:
    name: str
    pattern: str
    products: int
    # An instruction with a place for its sum, from which a loop at the peak is made.
    sample: str
    cores: tuple[str, ...] = tuple(CORES)


KINDS = [
    Kind("float32", r"fmla\s+v\d+\.4s, v\d+\.4s, v\d+\.s\[", 4, "fmla v{}.4s, v0.4s, v1.s[0]"),
    Kind("float16", r"fmla\s+v\d+\.8h", 8, "fmla v{}.8h, v0.8h, v1.h[0]"),
    Kind("int8, sdot", r"sdot\s", 16, "sdot v{}.4s, v0.16b, v1.16b"),
    Kind("int8, i8mm", r"smmla\s", 32, "smmla v{}.4s, v0.16b, v1.16b", ("neoverse-v1", "neoverse-v2")),
]


def output_of(command: list[str], text: str = "") -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def innermost_loops(listing: str) -> Iterator[list[str]]:
    """Each stretch without a branch that ends in a branch to its own start."""
    stretch: dict[int, str] = {}
    for line in re.finditer(r"^\s*([0-9a-f]+):\s+([^/<\n]+)", listing, re.MULTILINE):
        address, instruction = int(line[1], 16), line[2].strip()
        if not re.match(r"(b|bl|br|blr|ret|b\.\w+|cbn?z|tbn?z)\b", instruction):
            stretch[address] = instruction
            continue
        target = re.search(r"0x([0-9a-f]+)$", instruction)
        if target and (start := int(target[1], 16)) in stretch:
            yield [*(text for at, text in stretch.items() if at >= start), instruction[: target.start()] + "start"]
        stretch = {}


def count(kind: Kind, loop: list[str]) -> int:
    return sum(bool(re.match(kind.pattern, instruction)) for instruction in loop)


def products_per_cycle(kind: Kind, loop: list[str], core: str, suffix: str) -> float:
    command = [f"llvm-mca{suffix}", "-mtriple=aarch64", f"-mcpu={core}", f"-mattr={FEATURES}", f"-iterations={PASSES}"]
    report = output_of(command, "\n".join(["start:", *loop]))
    cycles = int(re.findall(r"Total Cycles:\s+(\d+)", report)[0])
    return PASSES * count(kind, loop) * kind.products / cycles


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", help="an optimised build for aarch64")
    parser.add_argument("--suffix", default="", help="of LLVM's programs, such as -19")
    parser.add_argument("--show", action="store_true", help="print the loops too")
    args = parser.parse_args()
    listing = output_of([f"llvm-objdump{args.suffix}", "-d", "--no-show-raw-insn", f"--mattr={FEATURES}", args.library])
    loops = list(innermost_loops(listing))
    passed = True
    print("modelled multiply-adds a cycle, of the peak")
    for kind in KINDS:
        loop = max(loops, key=lambda loop: (count(kind, loop), -len(loop)))
        spills = sum("[sp" in instruction for instruction in loop)
        print(f"{kind.name}: {count(kind, loop)} of {len(loop)} instructions, {spills} on the stack")
        if args.show:
            print("\n".join(loop))
        passed &= spills == 0
        for core in kind.cores:
            rate = products_per_cycle(kind, loop, core, args.suffix)
            peak = products_per_cycle(kind, [kind.sample.format(at) for at in range(8, 32)], core, args.suffix)
            print(f"  {core:12} {rate:5.1f} of {peak:5.1f}  {rate / peak:.0%}")
            passed &= rate >= CORES[core] * peak
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

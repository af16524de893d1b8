"""Turns how often each PTX instruction ran into how often each machine instruction did."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.gpu_checks import compiler, ptx_parser

# One of these in PTX becomes one machine instruction, so their numbers show how often ptxas repeated a block.
_PTX_LANDMARKS = {"ld", "st", "red", "atom", "fma", "shfl"}
_MACHINE_LANDMARKS = {"LDG", "LDS", "STG", "STS", "RED", "REDG", "ATOMG", "FFMA", "DFMA", "SHFL"}


@dataclasses.dataclass(frozen=True)
class MachineCode:
    """`code` has each opcode, with the position of the PTX instruction that it came from."""

    code: list[tuple[int, str]]
    registers: int
    static_shared_bytes: int


def _numbered(ptx: str) -> str:
    """`ptx` with each instruction's position, from 1, as its source line."""
    text = re.sub(r"//.*|^\s*\.loc\s.*", "", ptx, flags=re.MULTILINE)
    text = re.split(r"^\s*\.(?:section|file)\s", text, flags=re.MULTILINE)[0]
    start = text.index("{", text.index(".entry")) + 1
    lines = itertools.count(1)

    def number(statement: str) -> str:
        labels = re.match(r"(?:[\s{}]|[\w$]+:(?!:))*", statement)[0]
        rest = statement.removeprefix(labels)
        if not rest or rest.startswith("."):
            return statement
        return f"{labels}\n.loc 1 {next(lines)} 0\n{rest}"

    return text[:start] + ";".join(map(number, text[start:].split(";"))) + '\n.file 1 "kernel"\n'


def _opcodes(listing: str) -> list[tuple[int, str]]:
    code = []
    position = 0
    for line in listing.splitlines():
        if re.match(r"\$__internal|\$.*slowpath", line):  # Subroutines for rare operands, such as a subnormal divisor.
            break
        source = re.search(r'File ".*kernel", line (\d+)', line)
        instruction = re.match(r"\s*/\*\w+\*/\s+(?:@\S+\s+)?(\w+)", line)
        if source:
            position = int(source[1]) - 1
        elif instruction and instruction[1] != "NOP":
            code.append((position, instruction[1]))
    return code


@functools.lru_cache(maxsize=64)
def assemble(ptx: str) -> MachineCode:
    """Compiles one kernel with line numbers, and reads its machine code."""
    tools = compiler.toolkit_folder() / "bin"
    target = re.search(r"^\.target (\w+)", ptx, re.MULTILINE)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(_numbered(ptx))
        run = functools.partial(subprocess.run, cwd=folder, check=True, capture_output=True, text=True)
        log = run([tools / "ptxas", f"-arch={target}", "-v", "-lineinfo", "kernel.ptx", "-o", "kernel.bin"]).stderr
        listing = run([tools / "nvdisasm", "--print-line-info", "--print-code", "kernel.bin"]).stdout
    shared = re.search(r"(\d+) bytes smem", log)
    return MachineCode(
        code=_opcodes(listing),
        registers=int(re.search(r"Used (\d+) registers", log)[1]),
        static_shared_bytes=int(shared[1]) if shared else 0,
    )


def _copies(program: ptx_parser.Program, machine: MachineCode, runs: np.ndarray) -> np.ndarray:
    """For each PTX instruction, how many copies of its basic block ptxas made as it unrolled loops."""
    landmarks = collections.Counter(position for position, opcode in machine.code if opcode in _MACHINE_LANDMARKS)
    after_branches = [position + 1 for position, instruction in enumerate(program.code) if instruction.op == "bra"]
    starts = sorted({0, len(runs), *program.labels.values(), *after_branches})
    copies = np.ones(len(runs))
    for start, end in itertools.pairwise(starts):
        found = [landmarks[k] for k in range(start, end) if landmarks[k] and program.code[k].op in _PTX_LANDMARKS]
        if found:
            copies[start:end] = statistics.median(found)
        elif start and runs[start] == runs[start - 1]:
            copies[start:end] = copies[start - 1]
    return copies


def executed(program: ptx_parser.Program, machine: MachineCode, runs: np.ndarray) -> collections.Counter[str]:
    """How often warps ran each opcode, given how often they ran each PTX instruction."""
    weights = runs / _copies(program, machine, runs)
    opcodes: collections.Counter[str] = collections.Counter()
    for position, opcode in machine.code:
        opcodes[opcode] += weights[min(position, len(runs) - 1)]
    return opcodes

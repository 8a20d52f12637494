"""Reads a cubin's machine code, as nvdisasm prints it."""

import re
import sysconfig
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from volume import run

NVDISASM = next(Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/bin/nvdisasm"), None)
LINE = re.compile(r"^(\.L_\w+):|^\s+/\*\w+\*/\s+(@\S+ )?([\w.]+)([^;\n]*);", re.M)


class Instruction(NamedTuple):
    opcode: str
    operands: str
    is_conditional: bool


class Kernel:
    def __init__(self, text: str) -> None:
        self.code: list[Instruction] = []
        self.labels: dict[str, int] = {}
        for label, predicate, opcode, operands in LINE.findall(text):
            if label:
                self.labels[label] = len(self.code)
            else:
                tests = bool(predicate or re.match(r" !?U?[PR]\d|.*~URZ", operands))
                self.code.append(Instruction(opcode, operands, tests))

    def successors(self, at: int) -> list[int]:
        """A call is taken to return."""
        opcode, operands, is_conditional = self.code[at]
        if not opcode.startswith(("BRA", "BRX", "EXIT", "RET")):
            return [at + 1]
        targets = [self.labels[label] for label in re.findall(r"\.L_\w+", operands)]
        return targets + [at + 1] * (is_conditional and opcode.startswith(("BRA", "EXIT")))

    def loop(self, through: str, avoiding: tuple[str, ...]) -> list[str]:
        """The opcodes on all the ways from the one `through` back to it that have no `avoiding`."""
        forward, backward = defaultdict(list), defaultdict(list)
        for at, instruction in enumerate(self.code):
            if not instruction.opcode.startswith(avoiding):
                for to in self.successors(at):
                    forward[at].append(to)
                    backward[to].append(at)

        def reach(edges: dict[int, list[int]]) -> set[int]:
            seen, todo = set(), [start]
            while todo:
                fresh = set(edges[todo.pop()]) - seen
                seen |= fresh
                todo += fresh
            return seen

        (start,) = (at for at, line in enumerate(self.code) if line.opcode == through)
        return [self.code[at].opcode for at in reach(forward) & reach(backward)]

    def bursts_of_wide_loads(self) -> list[int]:
        """The lengths of the runs of 16-byte loads that are issued before any of them is used."""
        bursts, pending = [], set[int]()
        for opcode, operands, is_conditional in self.code:
            registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
            if pending and (pending & set(registers) or (opcode == "BRA" and not is_conditional)):
                bursts.append(len(pending) // 4)
                pending = set()
            if re.fullmatch(r"LDG?\.E\.128", opcode):
                pending |= set(range(registers[0], registers[0] + 4))
        return bursts


def kernels(cubin: Path) -> dict[str, Kernel]:
    parts = re.split(r"^\.text\.(\w+):$", run(NVDISASM, "-c", cubin).stdout, flags=re.M)
    return {name: Kernel(text) for name, text in zip(parts[1::2], parts[2::2], strict=True)}

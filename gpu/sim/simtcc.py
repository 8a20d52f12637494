#!/usr/bin/env python3
"""Compiles CUDA C++ for the SIMT simulator: simtcc.py g++ [FLAGS] -c -o OBJECT SOURCE

The compiler preprocesses the source. Then the three things that no macro can express are
rewritten, each within its own lines: launches, __shared__ variables and __global__ functions.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

INCLUDE = Path(__file__).parent / "include"
PREPROCESS = [
    f"-I{INCLUDE}",
    "-DGNV_SIMULATED",
    '-DGNV_ARCH_PRIMITIVES="simt_arch.h"',
    "-include",
    "cuda_runtime.h",
]
# Lanes are converged when their return addresses are equal, so calls must stay as the source has
# them: neither copied, nor merged, nor turned into jumps.
KEEP_CALL_SITES = """-fno-omit-frame-pointer -fno-optimize-sibling-calls -fno-thread-jumps
    -fno-crossjumping -fno-tree-tail-merge -fno-tree-ch -fno-unswitch-loops -fno-split-loops
    -fno-split-paths -fno-peel-loops -fno-ipa-icf -freorder-blocks-algorithm=simple""".split()
COMPILE = [*KEEP_CALL_SITES, "-fno-strict-aliasing", "-Wno-unknown-pragmas"]

NOT_CODE = re.compile(
    r"""^\#.*                                     # line markers and pragmas
      | R"(?P<tag>[^(\s"]*)\((?s:.*?)\)(?P=tag)"  # raw strings
      | "(?!C")(?:\\.|[^"\\\n])*"
      | (?P<keep>"C"|\b\d[\w.]*'[\w.']*)          # a linkage, and digit separators
      | '(?:\\.|[^'\\\n])+'""",
    re.MULTILINE | re.VERBOSE,
)
BRACKETS = re.compile(r"[(\[{]|[)\]}]")
ATTRIBUTE = re.compile(r"\b(?:__attribute__|alignas)\s*\(")

Edit = tuple[int, int, str]  # start, end, replacement


def blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def only_code(text: str) -> str:
    """The text with literals and directives blanked, at the same offsets."""
    return NOT_CODE.sub(lambda m: m["keep"] or blank(m[0]), text)


def after_bracket(code: str, start: int) -> int:
    """The offset after the bracket that closes the one at `start`."""
    depth = 0
    for match in BRACKETS.finditer(code, start):
        depth += 1 if match[0] in "([{" else -1
        if depth == 0:
            return match.end()
    raise ValueError("a bracket is never closed")


def statement_start(code: str, at: int) -> int:
    return max(code.rfind(mark, 0, at) for mark in ";{}") + 1


def without_attributes(code: str) -> str:
    while match := ATTRIBUTE.search(code):
        code = code[: match.start()] + " " + code[after_bracket(code, match.end() - 1) :]
    return code


def kernel_start(code: str, at: int) -> int:
    """Walks back from <<< over a name such as a::b<c, 4>, table[i] or (*pointer)."""
    depth = parens = 0
    at = len(code[:at].rstrip())
    while at:
        char = code[at - 1]
        if depth or parens or char in ")]":
            parens += (char in ")]") - (char in "([")
            depth += 0 if parens else (char == ">") - (char == "<")
            if char == "(" and not depth and not parens:
                return at - 1
        elif code.endswith("->", 0, at) or code.endswith("::", 0, at):
            at -= 1
        elif char == ">":
            depth = 1
        elif not (char.isalnum() or char in "_."):
            break
        at -= 1
    return at


def launches(code: str) -> Iterator[Edit]:
    for match in re.finditer(r"(?<!operator)<<<(.*?)>>>(?=\s*\()", code, re.DOTALL):
        start = kernel_start(code, match.start())
        kernel = " ".join(code[start : match.start()].split())
        resolve = f"[&](auto simt_one) -> decltype(simt_one({kernel})) "
        resolve += f"{{ return simt_one({kernel}); }}"
        yield start, start, f' ::simt::launcher("{kernel}", {resolve}, [=](auto... simt_args) {{ '
        yield match.start(), match.start(1), "(simt_args...); }, ::simt::Config("
        yield match.end(1), match.end(), "))"


def shared_variables(code: str) -> Iterator[Edit]:
    """The declaration becomes a struct's members, and each name a reference into the block's."""
    for number, match in enumerate(re.finditer(r"\b__shared__\b", code)):
        start, end = statement_start(code, match.start()), code.index(";", match.end())
        declaration = code[start:end]
        first = start + len(declaration) - len(declaration.lstrip())
        declarators = re.sub(r"\[[^]]*\]", "", without_attributes(declaration))
        names = re.findall(r"(\w+)\s*(?:,|$)", re.sub(r"(?s)<.*>", " ", declarators))
        tag = f"simt_shared_{number}"
        if re.search(r"\bextern\b", declaration):
            element = re.sub(r"\b(extern|__shared__)\b|\w+\s*\[\s*\]", " ", declaration)
            element = " ".join(without_attributes(element).split())
            pointer = f"auto *const {names[0]} = ({element} *)::simt::shared_memory(nullptr, 0)"
            yield first, end, pointer + "\n" * code.count("\n", first, end)
            continue
        yield first, first, f"struct {tag} {{ "
        for word in re.finditer(r"\b(static|__shared__)\b", declaration):
            yield start + word.start(), start + word.end(), ""
        references = (f"auto &{name} = ::simt::shared<{tag}>().{name}" for name in names)
        yield end, end, "; }; " + "; ".join(references)


def kernels(code: str) -> Iterator[Edit]:
    """Registers the kernels with C linkage: cuModuleGetFunction() finds only those by name."""
    c_blocks = [
        range(match.end(), after_bracket(code, match.end() - 1))
        for match in re.finditer(r'extern\s*"C"\s*\{', code)
    ]
    for match in re.finditer(r"\b__global__\b([^;{]*)([;{])", code):
        yield match.start(), match.start(1), ""
        before = code[statement_start(code, match.start()) : match.start()]
        has_c_linkage = '"C"' in before or any(match.start() in block for block in c_blocks)
        name = re.search(r"(\w+)\s*\(", without_attributes(match[1]))
        if name and has_c_linkage and match[2] == "{":
            end = after_bracket(code, match.start(2))
            binder = f"[](void **simt_p) {{ return ::simt::bind_array({name[1]}, simt_p); }}"
            call = f'::simt::register_kernel("{name[1]}", {binder})'
            yield end, end, f" [[maybe_unused]] static const bool simt_has_{name[1]} = {call};"


def rewrite(text: str) -> str:
    code = only_code(text)
    pieces, done = [], 0
    for start, end, new in sorted([*launches(code), *shared_variables(code), *kernels(code)]):
        pieces += [text[done:start], new]
        done = end
    return "".join(pieces) + text[done:]


def main(args: list[str]) -> int:
    if len(args) < 5 or args[-4:-2] != ["-c", "-o"]:
        sys.exit(__doc__)
    *compiler, _, _, output, source = args
    depend = [flag for flag in compiler if flag in ("-MD", "-MMD", "-MP")]
    compiler = [flag for flag in compiler if flag not in depend]
    if depend:
        depend += ["-MT", output, "-MF", str(Path(output).with_suffix(".d"))]
    command = [*compiler, *PREPROCESS, *depend, "-E", "-x", "c++", source]
    expanded = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if expanded.returncode:
        return expanded.returncode
    try:
        text = rewrite(expanded.stdout.decode("latin-1"))
    except (ValueError, IndexError) as error:
        sys.exit(f"simtcc.py: {source}: cannot parse a kernel or a __shared__ variable: {error}")
    command = [*compiler, *COMPILE, "-c", "-o", output, "-x", "c++-cpp-output", "-"]
    return subprocess.run(command, input=text.encode("latin-1"), check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

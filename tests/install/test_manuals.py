"""Keeps the man pages and the completion in step with --help, and the manual's links whole."""

import os
import re

import manual
import pytest
from volume import BUILD, ROOT, run

PROGRAMS = sorted(path.name for path in (BUILD / "bin").iterdir() if path.name != "key.gpunvme")
COMPLETION = ROOT / "packaging/completion"
VERSION = re.search(r'GNV_VERSION_STRING "(.*)"', (ROOT / "include/gpunvme.h").read_text())[1]
EVERYWHERE = {"--help", "--version", "-h", "-V"}


def help_of(program, *words):
    return run(BUILD / "bin" / program, *words, "--help").stdout


def flags(text):
    text = re.sub("`.*?`", "", text)  # other programs' flags
    return set(re.findall(r"(?<![\w-])(?:--[a-z][a-z-]*|-[A-Za-z]\b)", text)) | EVERYWHERE


def commands():
    return re.findall(r"^usage: gpunvme (\S+)", help_of("gpunvme"), re.M)


def mount_options():
    return set(re.findall(r"^  ([a-z_]+=?)", help_of("mount.gpunvme").split("\nOPTIONS")[1], re.M))


def invocations():
    return [[name] for name in PROGRAMS if name != "gpunvme"] + [["gpunvme", c] for c in commands()]


@pytest.fixture(scope="module")
def manuals(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    run("make", "-C", ROOT, f"B={os.path.relpath(BUILD, ROOT)}", "install", f"PREFIX={prefix}")
    assert sorted(os.listdir(prefix / "bin")) == sorted(os.listdir(BUILD / "bin"))
    return prefix / "share/man"


def section(manuals, program, heading):
    [page] = manuals.glob(f"man[18]/{program}.[18]")
    text = re.sub(".\b", "", run("mandoc", "-Tascii", "-Owidth=1000", page).stdout)
    return re.search(rf"^ {{0,3}}{heading}\n(.*?)^ {{0,3}}\S", text, re.M | re.S)[1]


def test_every_program_and_command_has_help_and_a_version():
    for program, *words in [["gpunvme"], ["key.gpunvme"], *invocations()]:
        assert help_of(program, *words).startswith("usage: ")
        assert run(BUILD / "bin" / program, *words, "--version").stdout.endswith(f" {VERSION}\n")


def test_the_pages_are_sound(manuals):
    pages = [page for page in manuals.glob("*/*") if not page.is_symlink()]
    assert len(pages) == len(PROGRAMS) + 1
    faults = run("mandoc", "-Tlint", "-Wwarning", *pages, check=False).stdout.splitlines()
    assert [fault for fault in faults if "date in the future" not in fault] == []
    assert not any(re.search(r"@\S+@", page.read_text()) for page in pages)


def test_every_link_in_the_installed_manual_leads_somewhere(manuals):
    folder = manuals.parent / "doc/gpunvme"
    assert len(manual.pages(folder)) == len(manual.pages())
    assert manual.broken_links(folder) == []


def test_the_pages_have_the_flags_of_the_help_and_no_others(manuals):
    for program, *words in invocations():
        documented = section(manuals, program, words[0] if words else "OPTIONS")
        assert flags(documented) == flags(help_of(program, *words)), (program, words)
    page = (manuals / "man1/gpunvme.1").read_text()
    assert sorted(re.findall(r"^\.SS (.*)", page, re.M)) == sorted(commands())
    documented = section(manuals, "mount.gpunvme", "MOUNT OPTIONS")
    assert mount_options() <= set(re.findall(r"^ {7}([a-z_]+=?)", documented, re.M))


def test_the_pages_have_every_function_and_every_variable(manuals):
    symbols = run("nm", "-D", "--defined-only", BUILD / "lib/libgpunvme.so").stdout
    functions = re.findall(r" T (gnv_\w+)@@GPUNVME_\d", symbols)
    kernels = (ROOT / "include/gpunvme_device.cuh").read_text()
    functions += re.findall(r"^GNV_INLINE .*?(gnv_\w+)\(", kernels, re.M)
    assert {"gnv_open", "gnv_read"} < set(functions)
    for name in functions:
        assert re.search(rf"[ *]{name}\(.", (manuals / f"man3/{name}.3").read_text()), name
    sources = "".join(path.read_text() for path in (ROOT / "gpu").rglob("*.c"))
    variables = set(re.findall(r'"(GPUNVME_[A-Z_]+)"', sources))
    assert variables == set(re.findall(r"GPUNVME_\w+", section(manuals, "gpunvme", "ENVIRONMENT")))


# Each calls the completion as its shell would, and prints what is offered.
SHELLS = {
    "bash": f"""
        . "{COMPLETION}/gpunvme"
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        function=$(complete -p "${{1##*/}}" | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        "$function" "$1" "${{@: -1}}" "${{@: -2:1}}"
        printf '%s\\n' "${{COMPREPLY[@]}}"
    """,
    "zsh": f"""
        compadd() {{ print -l -- ${{(M)@[${{@[(i)--]}}+1,-1]:#$PREFIX*}} }}
        compset() {{ [[ $PREFIX == ${{~2}}* ]] && PREFIX=${{PREFIX##${{~2}}}} }}
        _files() {{ }}
        words=("$@") CURRENT=$# PREFIX=$@[-1]
        file="{COMPLETION}/_gpunvme"
        head -1 $file | grep -qwF -- ${{1:t}} && () {{ . $file }}
    """,
}


@pytest.mark.parametrize("shell", SHELLS)
def test_completion_offers_what_the_help_has(shell):
    def offers(program, *words):
        result = run(shell, "-c", SHELLS[shell], shell, BUILD / "bin" / program, *words)
        assert result.stderr == ""
        return set(result.stdout.split())

    for program, *words in invocations():
        long_flags = {flag for flag in flags(help_of(program, *words)) if flag.startswith("--")}
        assert offers(program, *words, "--") == long_flags, (program, words)
    assert offers("gpunvme", "") == set(commands())
    assert offers("gpunvme", "-") == {"--help", "--version"}
    assert offers("gpunvme", "key", "ch") == {"change"}
    assert "--new-key-file" in offers("gpunvme", "key", "change", "--n")
    assert offers("gpunvme", "cat", "") == offers("mkfs.gpunvme", "-f", "") == set()
    assert offers("mount.gpunvme", "-o", "") == mount_options()
    assert offers("mount.gpunvme", "-o", "ro,ca") in ({"ro,cache="}, {"cache="})

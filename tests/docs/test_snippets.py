"""Runs the code in README.md and docs/ against the build in build/.

A page's Python blocks are one program. Each C++ block is a whole program if it has a main, and
otherwise the body of one. Errors carry the page's name and line numbers. A C++ block that opens
with a file's name is left to test_worked_kernel.py, and the course to test_course.py.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = ROOT / "build/lib"
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"// ([\w/]+\.(?:h|cpp|cu))\n")
MAIN = """#include <pullback/pullback.h>
#include <iostream>
using namespace pullback;
int main() {{
{}
}}
"""


def blocks(page, language):
    """Each block's first line number and its code."""
    words = page.read_text()
    for block in FENCED.finditer(words):
        indent, tag, code = block.groups()
        if tag == language:
            yield words.count("\n", 0, block.start(3)) + 1, re.sub(f"(?m)^{indent}", "", code)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page, "python"))], ids=name)
def test_python(page, tmp_path):
    program = ""
    for line, code in blocks(page, "python"):
        program += "\n" * (line - 1 - program.count("\n")) + code
    script = tmp_path / page.name
    script.write_text(program)
    assert subprocess.run([sys.executable, script], cwd=tmp_path, timeout=300).returncode == 0


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(f'#line {line} "{name(page)}"\n{code}', id=f"{name(page)}:{line}")
        for page in PAGES
        for line, code in blocks(page, "cpp")
        if not FILE_NAME.match(code)
    ],
)
def test_cpp(source, tmp_path):
    program = source if re.search(r"\bint main\(", source) else MAIN.format(source)
    (tmp_path / "snippet.cpp").write_text(program)
    includes = [f"-I{folder}" for folder in ROOT.glob("*/include")]
    links = [f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", "-lpullback"]
    if "distributed::" in source:
        links.append("-lpullback_mpi")
    for command in ["c++", "-std=c++20", *includes, "snippet.cpp", *links], ["./a.out"]:
        assert subprocess.run(command, cwd=tmp_path, timeout=300).returncode == 0

"""docs/api.md, and the script that writes it from the docstrings."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import pullback as pb

SCRIPT = Path(__file__).parents[2] / "scripts" / "write_reference.py"


@pytest.fixture(scope="module")
def writer():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def test_every_public_name_has_a_docstring(writer):
    missing = writer.undocumented()
    assert not missing, f"Give these a docstring, then run ./dev reference: {missing}"


def test_a_missing_docstring_is_noticed(writer, monkeypatch):
    monkeypatch.setattr(pb.nn.Linear.forward, "__doc__", None)
    assert writer.undocumented() == ["pullback.nn.Linear.forward"]


def test_the_page_is_up_to_date(writer):
    if writer.PAGE.read_text(encoding="utf-8") != writer.reference():
        pytest.fail("docs/api.md does not match the docstrings. Run ./dev reference.")


def test_the_page_has_no_block_that_the_snippet_test_would_run(writer):
    assert set(re.findall(r"```(\w+)", writer.reference())) == {"text"}


@pytest.mark.parametrize(
    ("docstring", "blocks"),
    [
        ("x**2 * y, but `x**2 * y`", [r"x\*\*2 \* y, but `x**2 * y`"]),
        ("[N, C](x) <b> _a_ keep_dims", [r"\[N, C\](x) \<b\> \_a\_ keep_dims"]),
        ("- a\n- b\n1. c", [r"\- a - b 1. c"]),
        ("It is:\n\n    a * b\n      * c", ["It is:", "```text\na * b\n  * c\n```"]),
    ],
)
def test_a_docstring_renders_as_written(writer, docstring, blocks):
    assert writer.to_markdown(docstring) == blocks

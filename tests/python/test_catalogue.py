"""No public op is missing from the C++ catalogue or from the reference page."""

import inspect
import re
from pathlib import Path

import pullback as pb

ROOT = Path(__file__).parents[2]

NOT_OPS = {
    *("tensor", "from_dlpack", "save", "load"),
    *("devices", "device_name", "synchronize", "get_num_threads", "set_num_threads"),
    *("live_bytes", "empty_cache", "get_stream", "set_stream"),
    *("gradients", "grad", "value_and_grad", "vjp", "jvp", "jacobian", "no_grad", "custom_op"),
    *("is_recording", "gradcheck", "tape", "named", "detect_nan", "recompute"),
}
# Python spells these as x[...] and x.mT.
NAMELESS = {"slice", "take_where", "matrix_transpose"}


def public_ops():
    functions = {name for name in pb.__all__ if inspect.isroutine(getattr(pb, name))}
    return (functions - NOT_OPS) | set(pb.linalg.__all__)


def test_catalogue_lists_exactly_the_public_ops():
    sources = "".join(path.read_text() for path in (ROOT / "tests/catalogue").glob("*.cpp"))
    assert sorted(re.findall(r'\bOp\{"(\w+)"', sources)) == sorted(public_ops() | NAMELESS)


def test_reference_page_names_every_op():
    code = re.findall(r"`+([^`]+)`+", (ROOT / "docs/ops.md").read_text())
    assert public_ops() - set(re.findall(r"\w+", " ".join(code))) == set()

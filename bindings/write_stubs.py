"""Writes _core.pyi beside the compiled module, from the signatures that the bindings declare."""

import importlib
import inspect
import sys
import textwrap
import types
from pathlib import Path
from typing import Any

HEADER = """\
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

from numpy.typing import ArrayLike, NDArray

from ._dtypes import DType, DTypeLike

TensorLike: TypeAlias = Tensor | ArrayLike
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | Tensor | NDArray[Any]
__version__: str

def __getattr__(name: str) -> Any: ...
"""

ATTRIBUTES = {
    "shape": "tuple[int, ...]",
    "ndim": "int",
    "size": "int",
    "dtype": "DType",
    "device": "str",
    "requires_grad": "bool",
    "is_parameter": "bool",
    "T": "Tensor",
    "mT": "Tensor",
}
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"]


def stub(name: str, parameters: str, result: str, doc: str | None) -> str:
    body = f'"""{doc}"""' if doc else "..."
    return f"def {name}({parameters}) -> {result}:\n{textwrap.indent(body, '    ')}\n"


def annotated(parameters: list[str], annotations: list[str]) -> str:
    """A parameter list with types. `parameters` are like "x", "*", "*xs" or "stride=(1, 1)"."""
    remaining = iter(annotations)
    parts = []
    for parameter in parameters:
        name, _, default = parameter.partition("=")
        annotation = "" if name == "*" else next(remaining)
        if name.startswith("*"):  # C++ takes one list, but Python annotates its items.
            annotation = annotation.removeprefix("Iterable[").removesuffix("]")
        typed = name if name in ("*", "self") else f"{name}: {annotation}"
        parts.append(f"{typed} = {default}" if default else typed)
    return ", ".join(parts)


def tensor_slots(tensor: type) -> list[str]:
    """Stubs for the attributes and operators that tensor_type.cpp adds without `def`."""
    lines = ["grad: Tensor | None\n", "def __getitem__(self, index: Any) -> Tensor: ...\n"]
    for name, result in ATTRIBUTES.items():
        lines.append("@property\n" + stub(name, "self", result, getattr(tensor, name).__doc__))
        if name == "requires_grad":
            lines.append(f"@{name}.setter\n" + stub(name, "self, value: bool", "None", None))
    for name in [*ARITHMETIC, *(f"r{op}" for op in ARITHMETIC), "lt", "le", "gt", "ge"]:
        lines.append(f"def __{name}__(self, other: Any, /) -> Tensor: ...\n")
    for name in ["eq", "ne"]:
        lines.append(f"def __{name}__(self, other: object, /) -> Any: ...\n")
    for name in ["neg", "pos", "abs", "invert"]:
        lines.append(f"def __{name}__(self) -> Tensor: ...\n")
    return lines


def load_core(package: Path) -> Any:
    """Imports the compiled module alone, without running the package's __init__."""
    sys.modules["pullback"] = types.ModuleType("pullback")
    sys.modules["pullback"].__path__ = [str(package)]
    return importlib.import_module("pullback._core")


def main(package: Path) -> None:
    core = load_core(package)
    stubs_by_class = {
        "": [HEADER],
        "Tensor": tensor_slots(core.Tensor),
        "Random": ["def __init__(self, seed: SupportsIndex = 0) -> None: ...\n"],
    }
    for class_name, name, parameters, annotations, result in core._definitions():
        doc = getattr(getattr(core, class_name, core), name).__doc__
        line = stub(name, annotated(parameters, annotations), result, doc)
        stubs_by_class.setdefault(class_name, []).append(line)
    parts = stubs_by_class.pop("")
    for class_name, lines in stubs_by_class.items():
        doc = f'"""{inspect.getdoc(getattr(core, class_name)) or class_name}"""\n'
        parts.append(f"class {class_name}:\n" + textwrap.indent("\n".join([doc, *lines]), "    "))
    public = [name for name in dir(core) if not name.startswith("_")]
    (package / "_core.pyi").write_text("\n".join([*parts, f"__all__ = {public}\n"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

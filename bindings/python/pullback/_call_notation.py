"""Writes a call as the tape viewer shows it, with $0, $1 and so on in the places of its tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._core import Tensor
from ._dtypes import DType

_MAX_OPERANDS = 10  # A notation numbers them with one digit.
_MAX_LISTED = 8  # A longer list ends in "...".


def of_call(
    name: str, is_method: bool, arguments: list[Any], options: dict[str, Any]
) -> tuple[str, list[Any]]:
    """The notation of `name(*arguments, **options)`, and its operands."""
    operands: list[Any] = []
    words = [_write(x, operands) for x in arguments]
    words += [f"{key}={_write(x, operands)}" for key, x in options.items()]
    receiver = f"{words.pop(0)}." if is_method else ""
    return f"{receiver}{name}({', '.join(words)})", operands


def of_subscript(x: Tensor, index: Any) -> tuple[str, list[Any]]:
    """The notation of `x[index]`, and its operands."""
    operands = [x]
    items = index if isinstance(index, tuple) and index else [index]
    return f"$0[{', '.join(_write(item, operands) for item in items)}]", operands


def _write(value: Any, operands: list[Any]) -> str:
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    if (isinstance(value, Tensor) or is_array) and len(operands) < _MAX_OPERANDS:
        # Tensors have no unsigned integers, and an op may take some as indices or as a shape.
        operands.append(value.astype(np.int64) if is_array and value.dtype.kind == "u" else value)
        return f"${len(operands) - 1}"
    if isinstance(value, list | tuple):
        items = [_write(item, operands) for item in value[:_MAX_LISTED]]
        joined = ", ".join([*items, "..."] if len(value) > _MAX_LISTED else items)
        return f"[{joined}]" if isinstance(value, list) else f"({joined}{',' * (len(value) == 1)})"
    if isinstance(value, slice):
        ends = [value.start, value.stop, *([] if value.step is None else [value.step])]
        return ":".join("" if end is None else _write(end, operands) for end in ends)
    if isinstance(value, str):
        return ascii(value)
    return str(value) if isinstance(value, int | float | np.generic | DType | None) else "..."

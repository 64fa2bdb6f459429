"""The types that an operator's parameters may have, and what each is in PyTorch's schemas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Pair = int | Sequence[int]  # one number for both axes, or (h, w)
Size = Sequence[int] | torch.Tensor  # lengths, which may be symbolic
Levels = Sequence[Sequence[int]] | torch.Tensor  # a pair (H, W) for each level


def _number(value: Any) -> Any:
    is_boxed = not isinstance(value, (int, float, torch.SymInt, torch.SymFloat))
    return value.item() if is_boxed and hasattr(value, "item") else value


def _numbers(value: Any) -> Any:
    # A tensor is read with `item`, which tracers notice, and not with `tolist`, which they miss.
    is_sequence = isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) > 0
    return [_number(n) for n in value] if is_sequence else [_number(value)]


def _pair(value: Any) -> Any:
    numbers = _numbers(value)
    return numbers * 2 if len(numbers) == 1 else numbers


def _dtype(value: Any) -> Any:
    return value if isinstance(value, torch.dtype) else getattr(torch, str(value).split(".")[-1])


def levels_tensor(levels: Any) -> Any:
    """Levels are an operand, because a tracer cannot read them from a tensor. Anything but pairs is
    left as it is, for the op to explain.
    """
    if isinstance(levels, torch.Tensor) or not hasattr(levels, "__len__") or len(levels) == 0:
        return levels
    pairs = [_numbers(level) for level in levels]
    for pair in pairs:
        if len(pair) != 2 or not all(isinstance(n, (int, torch.SymInt)) for n in pair):
            return levels
    return torch.tensor(pairs, dtype=torch.int64, device="cpu")


class Kind(NamedTuple):
    schema: str
    convert: Callable[[Any], Any] | None = None  # from any form that the eager op takes


# By the text of a parameter's annotation.
KINDS = {
    "Tensor": Kind("Tensor"),
    "Tensor | None": Kind("Tensor?"),
    "Levels": Kind("Tensor"),
    "str": Kind("str"),
    "int": Kind("int", _number),
    "float": Kind("float", _number),
    "bool | None": Kind("bool?", _number),
    "Pair": Kind("int[]", _pair),
    "Size": Kind("SymInt[]", _numbers),
    "int | Size | None": Kind("SymInt[]?", _numbers),
    "float | Sequence[float] | None": Kind("float[]?", _numbers),
    "torch.dtype | None": Kind("ScalarType?", _dtype),
    "torch.device | str": Kind("str", str),
}

"""The seven element types."""

from __future__ import annotations

import builtins
import functools
import importlib
from typing import Any, TypeAlias

import numpy as np


class DType:
    """The type of a tensor's elements, such as `pullback.float32`.

    It has a `name` and an `itemsize` in bytes, and compares equal to its name and to NumPy's dtype
    of that name. A `dtype` argument accepts any of the three.
    """

    def __init__(self, name: str, itemsize: int) -> None:
        self.name = name
        self.itemsize = itemsize

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The matching NumPy dtype, through which NumPy accepts a `DType` as one of its own. For
        bfloat16 it needs the package ml_dtypes.
        """
        if self.name != "bfloat16":
            return np.dtype(self.name)
        try:
            found: np.dtype[Any] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
        except ImportError:
            raise TypeError(
                "NumPy has no bfloat16. Install ml_dtypes, or convert with astype(float32)."
            ) from None
        return found

    def __eq__(self, other: object) -> builtins.bool:
        return self.name == name_of(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"pullback.{self.name}"

    def __reduce__(self) -> str:
        return self.name


DTypeLike: TypeAlias = DType | np.dtype[Any] | type | str


def name_of(dtype: Any) -> str:
    """The name of anything that stands for a dtype. Anything else comes back as text."""
    if isinstance(dtype, DType):
        return dtype.name
    if isinstance(dtype, np.dtype | type | str):
        try:
            return str(np.dtype(dtype).name)
        except (TypeError, ValueError, SyntaxError):
            pass
    return dtype if isinstance(dtype, str) else repr(dtype)


bool = DType("bool", 1)
int32 = DType("int32", 4)
int64 = DType("int64", 8)
float16 = DType("float16", 2)
bfloat16 = DType("bfloat16", 2)
float32 = DType("float32", 4)
float64 = DType("float64", 8)

# In the order of the C++ enum.
ALL = (bool, int32, int64, float16, bfloat16, float32, float64)

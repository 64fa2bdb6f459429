"""Turns Python data into a NumPy array or a DLPack exporter, which the compiled code can read.

Some libraries keep part of an array's value outside its memory, such as NumPy's mask or PyTorch's
lazy negation. That is applied or refused here. `name` is always the argument's name in errors.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import _core
from ._dtypes import DType
from ._numpy import would_lose_gradient

MAX_RANK = 12
_PYTHON_NUMBERS = {float, int, bool}
_SUPPORTED_DTYPES = set(
    "bool int8 int16 int32 int64 uint8 uint16 uint32 float16 bfloat16 float32 float64".split()
)


def to_array_like(data: Any, name: str, dtype: DType | None, device: str) -> Any:
    """A NumPy array or a DLPack exporter with the values of `data`.

    A list that holds tracked or foreign tensors is stacked into a tensor instead, because NumPy
    would lose their gradients or fail to read them.
    """
    if _is_foreign_tensor(data):
        return to_shareable(data, name)
    leaves = list(_leaves(data, name))
    if any(would_lose_gradient(leaf) or _is_foreign_tensor(leaf) for leaf in leaves):
        has_float64 = any(str(getattr(leaf, "dtype", "")).endswith("float64") for leaf in leaves)
        return _stack_nested(data, dtype or ("float64" if has_float64 else None), device)

    for leaf in leaves:
        _check_unmasked(leaf, name)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular: {error}") from None
    _check_elements(array, data, name)
    # NumPy reads Python floats as float64. We want float32, unless a float64 array is among them.
    could_narrow = dtype is None and array.dtype.name == "float64"
    if could_narrow and not any(np.asarray(leaf).dtype.name == "float64" for leaf in leaves):
        with np.errstate(over="ignore"):
            return array.astype(np.float32)
    return array


def to_shareable(x: Any, name: str) -> Any:
    """The array, exporter or capsule `x`, in a form whose memory alone gives its values."""
    if isinstance(x, np.ndarray):
        _check_unmasked(x, name)
        _check_elements(x, x, name)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return x
    if x._is_zerotensor():  # PyTorch uses these for zero gradients. They have no memory.
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    if not _has_memory(x):
        raise TypeError(
            f"{name} is a PyTorch tensor without dense memory of its own, such as a sparse, "
            "meta, fake, traced or freed one. Pass a plain tensor."
        )
    return x.resolve_conj().resolve_neg()


def _leaves(data: Any, name: str, depth: int = 0) -> Iterator[Any]:
    """Yields what nested lists hold, apart from Python's own numbers."""
    if not isinstance(data, list | tuple):
        if type(data) not in _PYTHON_NUMBERS:
            yield data
    elif depth == MAX_RANK:  # This also stops at a list that contains itself.
        raise ValueError(f"{name} is nested too deeply: a tensor can have at most 12 axes.")
    elif not set(map(type, data)) <= _PYTHON_NUMBERS:
        for item in data:
            yield from _leaves(item, name, depth + 1)


def _is_foreign_tensor(x: Any) -> bool:
    return hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray | np.generic | _core.Tensor)


def _stack_nested(data: Any, number_dtype: DType | str | None, device: str) -> _core.Tensor:
    if isinstance(data, list | tuple):
        return _core.stack([_stack_nested(item, number_dtype, device) for item in data])
    if isinstance(data, _core.Tensor):
        return data.to(device)
    return _core.tensor(data, number_dtype if type(data) in _PYTHON_NUMBERS else None, device)


def _has_memory(x: Any) -> bool:
    """Whether the PyTorch tensor `x` has real storage that covers all its elements."""
    try:
        storage, strides = x.untyped_storage(), x.stride()
        if storage.device.type == "meta":
            return False
        last_offset = x.storage_offset() + sum(
            (n - 1) * s for n, s in zip(x.shape, strides, strict=True)
        )
        fits = storage.data_ptr() != 0 and (last_offset + 1) * x.element_size() <= storage.nbytes()
        return bool(fits or x.numel() == 0)
    except RuntimeError:  # what PyTorch raises for a tensor that has no storage
        return False


def _check_unmasked(x: Any, name: str) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(x, masked.MaskedArray) and masked.is_masked(x):
        raise ValueError(f"{name} has masked elements. Give them a value with its filled().")


def _check_elements(array: np.ndarray[Any, Any], data: Any, name: str) -> None:
    """Raises unless one of our dtypes can hold `array`, which was made from `data`."""
    if array.dtype.name in _SUPPORTED_DTYPES:
        return
    if array.dtype == object and {type(x) for x in array.flat} == {int}:
        raise TypeError(f"{name} holds an integer too large for int64. Pass it as a float.")
    if array.dtype.kind in "ufc":
        raise TypeError(f"{name} is {array.dtype.name}. Convert it to int64 or a real float.")
    kind = "None" if data is None else f"of type {type(data).__name__}"
    holds = f", and holds {array.dtype}" if array.ndim else ""
    raise TypeError(f"{name} must be a tensor, an array or numbers, but is {kind}{holds}.")

"""Reduces whatever stands for a tensor to one of the two forms that the compiled code reads.

Those are a NumPy array and an exporter of DLPack. Whatever a library keeps beside its elements,
such as a mask or a sign that is yet to be applied, is settled or refused here.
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
_NUMBERS = {float, int, bool}
_READABLE = set(
    "bool int8 int16 int32 int64 uint8 uint16 uint32 float16 bfloat16 float32 float64".split()
)


def to_plain(data: Any, subject: str, dtype: DType | None, device: str) -> Any:
    """One of the two forms or, for a list that NumPy cannot be trusted with, a stacked tensor."""
    if _is_exporter(data):
        return to_shareable(data, subject)
    leaves = list(_leaves(data, subject))
    if any(would_lose_gradient(leaf) or _is_exporter(leaf) for leaf in leaves):
        wide = any(str(getattr(leaf, "dtype", "")).endswith("float64") for leaf in leaves)
        return _stacked(data, dtype or ("float64" if wide else None), device)

    for leaf in leaves:
        _check_unmasked(leaf, subject)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{subject} must be rectangular: {error}") from None
    _check_elements(array, data, subject)
    # NumPy makes float64 of Python's floats, which here become float32.
    narrows = dtype is None and array.dtype.name == "float64"
    if narrows and not any(np.asarray(leaf).dtype.name == "float64" for leaf in leaves):
        with np.errstate(over="ignore"):
            return array.astype(np.float32)
    return array


def to_shareable(x: Any, subject: str) -> Any:
    """An array, an exporter or a capsule, in a form whose memory holds its values."""
    if isinstance(x, np.ndarray):
        _check_unmasked(x, subject)
        _check_elements(x, x, subject)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return x
    if x._is_zerotensor():  # autograd's stand-in for a gradient of zeros, which has no memory
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    if not _has_memory(x):
        raise TypeError(
            f"{subject} is a PyTorch tensor without dense memory of its own, such as a sparse, "
            "meta, fake, traced or freed one. Pass a plain tensor."
        )
    return x.resolve_conj().resolve_neg()


def _leaves(data: Any, subject: str, depth: int = 0) -> Iterator[Any]:
    """What nested lists hold, apart from Python's own numbers."""
    if not isinstance(data, list | tuple):
        if type(data) not in _NUMBERS:
            yield data
    elif depth == MAX_RANK:  # which also ends a list that holds itself
        raise ValueError(f"{subject} is nested too deeply: a tensor can have at most 12 axes.")
    elif not set(map(type, data)) <= _NUMBERS:
        for item in data:
            yield from _leaves(item, subject, depth + 1)


def _is_exporter(x: Any) -> bool:
    return hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray | np.generic | _core.Tensor)


def _stacked(data: Any, number_dtype: DType | str | None, device: str) -> _core.Tensor:
    if isinstance(data, list | tuple):
        return _core.stack([_stacked(item, number_dtype, device) for item in data])
    if isinstance(data, _core.Tensor):
        return data.to(device)
    return _core.tensor(data, number_dtype if type(data) in _NUMBERS else None, device)


def _has_memory(x: Any) -> bool:
    try:
        storage, strides = x.untyped_storage(), x.stride()
        if storage.device.type == "meta":
            return False
        last = x.storage_offset() + sum((n - 1) * s for n, s in zip(x.shape, strides, strict=True))
        fits = storage.data_ptr() != 0 and (last + 1) * x.element_size() <= storage.nbytes()
        return bool(fits or x.numel() == 0)
    except RuntimeError:  # what PyTorch raises for a tensor that has no storage
        return False


def _check_unmasked(x: Any, subject: str) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(x, masked.MaskedArray) and masked.is_masked(x):
        raise ValueError(f"{subject} has masked elements. Give them a value with its filled().")


def _check_elements(array: np.ndarray[Any, Any], data: Any, subject: str) -> None:
    if array.dtype.name in _READABLE:
        return
    if array.dtype == object and {type(x) for x in array.flat} == {int}:
        raise TypeError(f"{subject} holds an integer too large for int64. Pass it as a float.")
    if array.dtype.kind in "ufc":
        raise TypeError(f"{subject} is {array.dtype.name}. Convert it to int64 or a real float.")
    kind = "None" if data is None else f"of type {type(data).__name__}"
    holds = f", and holds {array.dtype}" if array.ndim else ""
    raise TypeError(f"{subject} must be a tensor, an array or numbers, but is {kind}{holds}.")

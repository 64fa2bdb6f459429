"""Checks of the layers' options, so that a bad one is reported where the layer is made."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np


def count(layer: object, name: str, value: Any, low: int = 1) -> int:
    """`value` as an int, which must be at least `low`."""
    call = type(layer).__name__
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{call}: {name} must be an integer, but is {value!r}.") from None
    if number < low:
        raise ValueError(f"{call}: {name} must be at least {low}, but is {number}.")
    return number


def sizes(layer: object, name: str, value: Any, axes: int | None, low: int = 1) -> tuple[int, ...]:
    """An int for each axis, where a single one stands for all. If `axes` is None, any will do."""
    items = np.atleast_1d(np.asarray(value, object))
    numbers = tuple(count(layer, name, item, low) for item in items)
    if axes is None or len(numbers) == axes:
        return numbers
    if len(numbers) == 1:
        return numbers * axes
    raise ValueError(
        f"{type(layer).__name__}: {name} must be 1 or {axes} integers, but is {value}."
    )

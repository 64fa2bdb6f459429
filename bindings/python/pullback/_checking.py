"""The gradient checker."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from . import _core
from ._core import Tensor
from ._foreign import MAX_RANK


@dataclasses.dataclass(frozen=True)
class Finding:
    """The derivative of one output element by one input element.

    `numeric` is known to within `error`. `left` and `right` are the one-sided slopes: infinite at
    a jump, and NaN where the function is not defined. Above order 1, cotangents follow the
    function's own inputs, and the outputs are the gradients of the order below.
    """

    input: int
    index: tuple[int, ...]
    analytic: float
    numeric: float
    error: float
    left: float
    right: float
    output: int
    output_index: tuple[int, ...]
    order: int


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `gradcheck` found. It is true if the check passed, and prints as the diagnosis.

    `failures` and `kinks` have one entry for each input element; in a large input, only for those
    that the search came to. `culprit` names the recorded step at fault, if one was found.
    `unchecked` counts the input elements that could not be judged, over all orders.
    """

    ok: bool
    failures: list[Finding]
    kinks: list[Finding]
    repeatable: bool
    culprit: str | None
    evaluations: int
    message: str
    unchecked: int = 0

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.message


class GradcheckError(AssertionError):
    """A gradient is wrong. `report` holds the details."""

    __module__ = "pullback"

    def __init__(self, report: Report) -> None:
        super().__init__(report.message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


def _holds_floats(call: str, value: object, depth: int = 0) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, float | np.floating)
    if depth == MAX_RANK:  # which also ends a list that holds itself
        raise ValueError(f"{call}: an input is nested too deeply: a tensor has at most 12 axes.")
    found = [_holds_floats(call, item, depth + 1) for item in value]  # all, to see every depth
    return any(found)


def as_variable(call: str, value: Any) -> Any:
    """A tensor or array for what holds data, and None for an option such as an axis or a shape.

    Python floats keep all their digits.
    """
    if _holds_floats(call, value):
        return np.asarray(value)
    is_array = hasattr(value, "__dlpack__") or hasattr(value, "__array__")
    return value if is_array and not isinstance(value, np.generic) else None


def with_options(call: str, f: Callable[..., Any], given: Sequence[Any]) -> Callable[..., Any]:
    """`f`, taking the given value wherever its argument is None."""
    if not callable(f):
        raise TypeError(f"{call}: f must be a function, but is of type {type(f).__name__}.")
    return lambda *xs: f(*(old if x is None else x for x, old in zip(xs, given, strict=True)))


def gradcheck(
    f: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Any,
    *,
    order: int = 1,
    wrt: int | Iterable[int] | None = None,
    seed: int = 0,
    raise_exception: bool = True,
) -> Report:
    """Compares the derivatives of `f(*inputs)`, up to `order`, with finite differences.

    It works in float64 if `f` allows that, and takes its steps and tolerances from `f` itself. At
    a kink, any value between the one-sided slopes is right, and a point off the kink is checked
    too. `wrt` lists the positions to check, by default those of all float inputs; integers and
    other options pass through. With `raise_exception`, a failure raises `GradcheckError`.
    """
    given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    positions = wrt if wrt is None or isinstance(wrt, Iterable) else [wrt]
    function = with_options("gradcheck", f, given)
    with np.errstate(all="ignore"):  # a trial step may leave the domain of a NumPy op
        ok, failures, kinks, repeatable, culprit, *rest = _core._gradcheck(
            function, [as_variable("gradcheck", x) for x in given], order, positions, seed
        )
    failures, kinks = ([Finding(*fields) for fields in found] for found in (failures, kinks))
    report = Report(ok, failures, kinks, repeatable, culprit or None, *rest)
    if raise_exception and not ok:
        raise GradcheckError(report)
    return report

"""`gradcheck` and its report. The checker itself is in C++."""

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
    """One derivative that `gradcheck` reports: of one output element by one input element.

        input, index          The input's position among the arguments, and the element's index.
        output, output_index  The same for the output.
        analytic              The derivative according to the backward pass.
        numeric, error        The derivative according to finite differences, and its uncertainty.
        left, right           The one-sided slopes: infinite at a jump, NaN where f is undefined.
        order                 1 for a first derivative, 2 for a second, and so on.

    Above order 1, the outputs are the gradients of the order below. The cotangents of that backward
    pass (the weights on its outputs) are numbered as inputs, after those of f.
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
    """The result of `gradcheck`. It is true if the check passed, and prints as the diagnosis.

        ok           Whether the check passed.
        failures     A Finding for each input element whose derivative is wrong.
        kinks        A Finding for each input element at which the one-sided slopes differ.
        repeatable   Whether f gave the same results when it was run again.
        culprit      The name of the op at fault, or None if none was identified.
        evaluations  How many times f was run.
        message      The diagnosis.
        unchecked    How many input elements could not be judged, over all orders.

    For a large input, `failures` and `kinks` list only the elements that the search examined.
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
    """Raised when `gradcheck` fails. Its attribute `report` is the `Report`."""

    __module__ = "pullback"

    def __init__(self, report: Report) -> None:
        super().__init__(report.message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


def _holds_floats(call: str, value: object, depth: int = 0) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, float | np.floating)
    if depth == MAX_RANK:  # This also stops at a list that contains itself.
        raise ValueError(f"{call}: an input is nested too deeply: a tensor has at most 12 axes.")
    # Visit every item, even after a float is found, so that each one's depth is checked.
    found = [_holds_floats(call, item, depth + 1) for item in value]
    return any(found)


def data_or_none(call: str, value: Any) -> Any:
    """A tensor or an array if `value` is data, and None if it is an option such as an axis.

    Python floats become float64, so that they keep all their digits.
    """
    if _holds_floats(call, value):
        return np.asarray(value)
    is_array = hasattr(value, "__dlpack__") or hasattr(value, "__array__")
    return value if is_array and not isinstance(value, np.generic) else None


def with_fixed_options(
    call: str, f: Callable[..., Any], given: Sequence[Any]
) -> Callable[..., Any]:
    """Wraps `f` so that each argument that is None is replaced by its counterpart in `given`.

    The compiled code passes only tensors, so this puts back what `data_or_none` took out.
    """
    if not callable(f):
        raise TypeError(f"{call}: f must be a function, but is of type {type(f).__name__}.")
    return lambda *xs: f(
        *(original if x is None else x for x, original in zip(xs, given, strict=True))
    )


def gradcheck(
    f: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Any,
    *,
    order: int = 1,
    wrt: int | Iterable[int] | None = None,
    seed: int = 0,
    raise_exception: bool = True,
) -> Report:
    """Compares the derivatives of `f(*inputs)` with finite differences, and returns a `Report`.

    `inputs` is a list of arguments, or one tensor or array. `f` returns a tensor or a sequence of
    them. `order` is the highest derivative to check, from 1 to 8. `wrt` lists the positions of the
    arguments to check, by default all that hold floats; the others reach `f` as they are. `seed`
    fixes the checker's random choices. With `raise_exception`, a failure raises `GradcheckError`.

    The check runs in float64 if `f` allows it, and chooses step sizes and tolerances from the
    behaviour of `f`. At a kink, where the slopes to the left and right differ, any value between
    them passes, and a nearby point is checked too.
    """
    given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    positions = wrt if wrt is None or isinstance(wrt, Iterable) else [wrt]
    function = with_fixed_options("gradcheck", f, given)
    with np.errstate(all="ignore"):  # A trial step may leave the domain of a NumPy op.
        ok, failures, kinks, repeatable, culprit, *rest = _core._gradcheck(
            function, [data_or_none("gradcheck", x) for x in given], order, positions, seed
        )
    failures, kinks = ([Finding(*fields) for fields in found] for found in (failures, kinks))
    report = Report(ok, failures, kinks, repeatable, culprit or None, *rest)
    if raise_exception and not ok:
        raise GradcheckError(report)
    return report

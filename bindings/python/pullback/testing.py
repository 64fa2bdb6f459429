"""Checks from TensorFlow and Paddle, with their exact rules, for porting those libraries' tests.

For new tests, prefer `gradcheck`, which finds smaller errors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _core
from ._checking import data_or_none
from ._core import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ._core import TensorLike

    Matrices = tuple[NDArray[Any], ...]

__all__ = ["assert_allclose_by_dtype", "check_grad", "compute_gradient"]


def compute_gradient(
    f: Callable[..., Tensor], xs: Sequence[TensorLike], delta: float = 1 / 1024
) -> tuple[Matrices, Matrices]:
    """TensorFlow's check: returns the Jacobians of `y = f(*xs)` as `(theoretical, numerical)`.

    Each is a tuple with one NumPy matrix `[y.size, x.size]` per input, in that input's dtype. The
    first comes from backward passes. The second comes from central differences with the step
    `delta`, taken in the same dtype. Comparing them is up to the caller.
    """
    if not isinstance(xs, list | tuple):
        raise ValueError("compute_gradient: xs must be a list or tuple of inputs. Pass [x].")
    theoretical, numerical = _core._compute_gradient(f, xs, delta)
    return tuple(map(np.array, theoretical)), tuple(map(np.array, numerical))


def assert_allclose_by_dtype(
    a: Any,
    b: Any,
    rtol: float = 1e-6,
    atol: float = 1e-6,
    float_rtol: float = 1e-6,
    float_atol: float = 1e-6,
    half_rtol: float = 1e-3,
    half_atol: float = 1e-3,
    bfloat16_rtol: float = 1e-2,
    bfloat16_atol: float = 1e-2,
) -> None:
    """TensorFlow's check: asserts equal shapes and `abs(a - b) <= atol + rtol * abs(b)`.

    NaN equals NaN. If either side is float32, float16 or bfloat16, the tolerances rise to at least
    those whose names start with `float_`, `half_` or `bfloat16_` respectively.
    """
    # As in NumPy, Python floats are float64 here, and so do not widen the tolerances.
    a, b = (np.asarray(x) if isinstance(x, float | list | tuple) else x for x in (a, b))
    by_dtype = [float_rtol, float_atol, half_rtol, half_atol, bfloat16_rtol, bfloat16_atol]
    _core._assert_allclose_by_dtype(a, b, [rtol, atol, *by_dtype])


def check_grad(
    f: Callable[..., Tensor],
    inputs: Mapping[str, Any],
    inputs_to_check: Iterable[str],
    no_grad_set: Iterable[str] | None = (),
    numeric_grad_delta: float = 0.005,
    max_relative_error: float = 0.005,
) -> None:
    """Paddle's check: compares the gradient of the mean of `f(**inputs)` with central differences.

    `inputs_to_check` names the inputs to check, `no_grad_set` names those to treat as constants,
    and `numeric_grad_delta` is the step. For an analytic value a and a numeric one n, it asserts
    `abs(n - a) / d <= max_relative_error`, where d is `abs(n)`, or 1 if that is under 1e-3.
    """
    if not isinstance(inputs, Mapping):
        raise TypeError("check_grad: inputs must be a dict from f's keywords to their values.")
    checked, frozen = (
        [names] if isinstance(names, str) else list(names or ())
        for names in (inputs_to_check, no_grad_set)
    )
    _core._check_grad(
        lambda **tensors: f(**{**inputs, **tensors}),
        list(inputs),
        [data_or_none("check_grad", value) for value in inputs.values()],
        checked,
        frozen,
        numeric_grad_delta,
        max_relative_error,
    )

"""Handles NumPy's functions when they are called on a tensor, so that no gradient is lost unseen.

Operators and simple reductions run as our own ops. On a tracked tensor, other ufuncs raise an
error, and other functions give a warning.
"""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from itertools import takewhile
from types import FrameType
from typing import Any

import numpy as np

from . import _core

# The ufuncs that NumPy's operators call, as in `ndarray * tensor`.
_OPERATORS = {"power": _core.pow} | {
    name: getattr(_core, name)
    for name in (
        *("add", "subtract", "multiply", "divide", "matmul", "bitwise_and", "bitwise_or"),
        *("floor_divide", "remainder"),
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    )
}


# The NumPy functions that are replaced by our own differentiable ops.
_REDUCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.sum: _core.sum,
    np.mean: _core.mean,
    np.std: _core.std,
    np.max: _core.max,
    np.amax: _core.max,
    np.min: _core.min,
    np.amin: _core.min,
}
# These give floats, but take only a shape and a dtype from their first argument.
_READS_NO_VALUES: set[object] = {np.empty_like, np.zeros_like, np.ones_like}


def would_lose_gradient(x: Any) -> bool:
    return isinstance(x, _core.Tensor) and x.requires_grad and _core.is_recording()


def _flatten(values: Iterable[Any]) -> list[Any]:
    """The values, with the items of any list or tuple in its place."""
    return [item for x in values for item in (x if isinstance(x, list | tuple) else [x])]


def _holds_floats(result: Any) -> bool:
    """Whether a result has floats. None counts, since its function may have written to an array."""
    return any(
        x is None
        or isinstance(x, float | complex)
        or (isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "biuSU")
        for x in _flatten([result])
    )


def _warn(function: str, stacklevel: int) -> None:
    warnings.warn(
        f"{function} reads the values of a tracked tensor, so no gradient flows through it. "
        "Use pullback's ops, or pass x.numpy() if no gradient is wanted.",
        stacklevel=stacklevel + 1,
    )


def _as_numpy(x: Any) -> Any:
    return x.numpy() if isinstance(x, _core.Tensor) else x


def array_function(
    _: Any, function: Any, types: Iterable[type], args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """`Tensor.__array_function__`, which NumPy calls for functions other than ufuncs."""
    if not all(issubclass(kind, _core.Tensor | np.ndarray) for kind in types):
        return NotImplemented
    arguments = _flatten([*args, *options.values()])
    if function in (np.any, np.all):  # NumPy would pass the tensor's method options that it lacks.
        return function(*map(_as_numpy, args), **{k: _as_numpy(v) for k, v in options.items()})
    if function in _REDUCTIONS and args and isinstance(args[0], _core.Tensor):
        renamed = {"correction" if k == "ddof" else k: v for k, v in options.items()}
        renamed = {name: value for name, value in renamed.items() if value is not None}
        if len(args) <= 2 and renamed.keys() <= {"axis", "keepdims", "correction"}:
            return _REDUCTIONS[function](*args, **renamed)
        args = (args[0].numpy(), *args[1:])  # Otherwise NumPy would call the tensor's method.
    # ndarray's own hook runs NumPy's implementation without dispatching back to this one.
    result = np.empty(0).__array_function__(function, [np.ndarray], args, options)
    is_tracked = any(map(would_lose_gradient, arguments))
    if is_tracked and function not in _READS_NO_VALUES and _holds_floats(result):
        _warn(f"{function.__module__}.{function.__name__}", stacklevel=2)
    return result


# NumPy does not call `array_function` if the tensors are inside a list, and SciPy never does. Those
# reads arrive at `__array__` or `__float__`, which report tracked tensors to the functions below.
# They look at the call stack, because a program's own `np.asarray(x)` or `float(x)` is deliberate.

_last_array_read = threading.local()


def on_array_read() -> None:
    caller = sys._getframe().f_back
    _last_array_read.instruction = _instruction(caller)
    _warn_if_read_by_library(caller, function=None)


def on_float_read() -> None:
    """`numpy.array` has no frame, but it calls `__array__` and then `__float__` on each scalar."""
    caller = sys._getframe().f_back
    if vars(_last_array_read).pop("instruction", None) == _instruction(caller):
        _warn_if_read_by_library(caller, function="numpy.array")
    elif _core._is_taping():  # Elsewhere `float(loss)` is the usual way to log a result.
        warnings.warn(
            "tape: a tracked tensor was turned into a plain number, as float() and math.sin do, so "
            "no gradient flows through it. Use pullback's ops, such as pb.sin, or call item() if "
            "a constant is what you want.",
            stacklevel=2,
        )


def _instruction(frame: FrameType | None) -> object:
    """Identifies the bytecode instruction that the frame is running."""
    return frame and (frame.f_code, frame.f_lasti)


def _warn_if_read_by_library(frame: FrameType | None, function: str | None) -> None:
    """Walks out from `frame` to the user's code, and warns of the last library function passed.

    `function` is the one to name if no frame is a library's. There is no warning under
    `array_function`, which gives its own, or under numpy.testing, which needs no gradient.
    """
    stacklevel = 3  # that of `frame`, counted from this function
    while frame is not None and frame.f_code is not array_function.__code__:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("numpy.testing"):
            return
        if not module.startswith(("numpy.", "scipy.", "pullback._foreign")):
            if function is not None:
                _warn(function, stacklevel)
            return
        public = ".".join(takewhile(lambda part: not part.startswith("_"), module.split(".")))
        function = "pullback.tensor" if public == "pullback" else f"{public}.{frame.f_code.co_name}"
        frame, stacklevel = frame.f_back, stacklevel + 1


def array_ufunc(_: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """`Tensor.__array_ufunc__`, which NumPy calls for ufuncs such as `np.add` and `np.exp`."""
    if method == "__call__" and not options and ufunc.__name__ in _OPERATORS:
        return _OPERATORS[ufunc.__name__](*inputs)
    # A ufunc from doubles to bools, such as isnan, has no gradient to lose.
    gives_bools = "d->?" in ufunc.types or "dd->?" in ufunc.types
    if not gives_bools and any(map(would_lose_gradient, inputs)):
        ours = f", pb.{ufunc.__name__}" if hasattr(_core, ufunc.__name__) else ""
        raise TypeError(
            f"numpy.{ufunc.__name__} would drop a tensor's gradient. Use pullback's op{ours}, with "
            "the result in a new variable, or pass x.numpy() if no gradient is wanted."
        )
    if any(isinstance(x, _core.Tensor) for x in options.get("out", ())):
        raise TypeError(f"numpy.{ufunc.__name__} cannot write to a tensor. Use its result.")
    return getattr(ufunc, method)(
        *map(_as_numpy, inputs), **{k: _as_numpy(v) for k, v in options.items()}
    )


setattr(_core.Tensor, "__array_ufunc__", array_ufunc)  # noqa: B010
setattr(_core.Tensor, "__array_function__", array_function)  # noqa: B010

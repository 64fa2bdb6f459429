"""What NumPy's functions do with a tensor: they record, refuse or warn."""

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
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    )
}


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
_SHAPED_LIKE: set[object] = {np.empty_like, np.zeros_like, np.ones_like}


def would_lose_gradient(x: Any) -> bool:
    return isinstance(x, _core.Tensor) and x.requires_grad and _core.is_recording()


def _members(values: Iterable[Any]) -> list[Any]:
    """The values, with the items of any list or tuple in its place."""
    return [item for x in values for item in (x if isinstance(x, list | tuple) else [x])]


def _holds_floats(result: Any) -> bool:
    """None counts, since a function that gives it may have written to an array."""
    return any(
        x is None
        or isinstance(x, float | complex)
        or (isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "biuSU")
        for x in _members([result])
    )


def _warn(function: str, stacklevel: int) -> None:
    warnings.warn(
        f"{function} reads the values of a tracked tensor, so no gradient flows through it. "
        "Use pullback's ops, or pass x.numpy() if no gradient is wanted.",
        stacklevel=stacklevel + 1,
    )


def array_function(
    _: Any, function: Any, types: Iterable[type], args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """The plain reductions are recorded. Other functions read the values, and warn of that."""
    if not all(issubclass(kind, _core.Tensor | np.ndarray) for kind in types):
        return NotImplemented
    given = _members([*args, *options.values()])
    if function in _REDUCTIONS and args and isinstance(args[0], _core.Tensor):
        renamed = {"correction" if k == "ddof" else k: v for k, v in options.items()}
        renamed = {name: value for name, value in renamed.items() if value is not None}
        if len(args) <= 2 and renamed.keys() <= {"axis", "keepdims", "correction"}:
            return _REDUCTIONS[function](*args, **renamed)
        args = (args[0].numpy(), *args[1:])  # or NumPy would call the tensor's own method
    result = np.empty(0).__array_function__(function, [np.ndarray], args, options)
    is_tracked = any(map(would_lose_gradient, given))
    if is_tracked and function not in _SHAPED_LIKE and _holds_floats(result):
        _warn(f"{function.__module__}.{function.__name__}", stacklevel=2)
    return result


_last_array = threading.local()


def note_read(as_array: bool) -> None:
    """A tracked tensor is read by its `__array__`, or else by its `__float__`.

    NumPy does not tell a tensor of a call whose argument is a list of tensors, and SciPy never
    does. A program's own `np.asarray(x)` or `float(x)` is deliberate, and so is a test's.
    """
    frame: FrameType | None = sys._getframe().f_back
    instruction = frame and (frame.f_code, frame.f_lasti)
    function, stacklevel = None, 2
    if as_array:
        _last_array.instruction = instruction
    elif vars(_last_array).pop("instruction", None) == instruction:
        function = "numpy.array"  # which reads each scalar of a list in both ways
    else:
        return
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
    """Operators are recorded. Other ufuncs read the values, unless that would cut the tape."""
    if method == "__call__" and not options and ufunc.__name__ in _OPERATORS:
        return _OPERATORS[ufunc.__name__](*inputs)
    gives_bools = "d->?" in ufunc.types or "dd->?" in ufunc.types
    if not gives_bools and any(map(would_lose_gradient, inputs)):
        raise TypeError(
            f"numpy.{ufunc.__name__} would drop a tensor's gradient. Use pullback's op, with the "
            "result in a new variable, or pass x.numpy() if no gradient is wanted."
        )
    if any(isinstance(x, _core.Tensor) for x in options.get("out", ())):
        raise TypeError(f"numpy.{ufunc.__name__} cannot write to a tensor. Use its result.")

    def plain(x: Any) -> Any:
        return x.numpy() if isinstance(x, _core.Tensor) else x

    return getattr(ufunc, method)(*map(plain, inputs), **{k: plain(v) for k, v in options.items()})


setattr(_core.Tensor, "__array_ufunc__", array_ufunc)  # noqa: B010
setattr(_core.Tensor, "__array_function__", array_function)  # noqa: B010

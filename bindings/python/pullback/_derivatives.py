"""The derivatives that take and give Python functions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from . import _core
from ._blocks import Block
from ._core import Tensor

if TYPE_CHECKING:
    from ._core import TensorLike


def _check_callable(call: str, name: str, f: object) -> None:
    if not callable(f):
        raise TypeError(f"{call}: {name} must be a function, but is of type {type(f).__name__}.")


def _differentiated(
    call: str, f: Callable[..., Any], argnums: int | Sequence[int]
) -> Callable[..., Any]:
    _check_callable(call, "f", f)
    with_value = call == "value_and_grad"
    several = isinstance(argnums, Sequence)
    places = [operator.index(i) for i in (argnums if isinstance(argnums, Sequence) else [argnums])]

    def derivative(*args: Any, **kwargs: Any) -> Any:
        if len(set(places)) < len(places) or not all(0 <= i < len(args) for i in places):
            raise ValueError(
                f"{call}: argnums must be distinct positions among the {len(args)} arguments, "
                f"but is {argnums}."
            )

        def of_chosen(*chosen: Tensor) -> Any:
            fresh = dict(zip(places, chosen, strict=True))
            return f(*(fresh.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        y, found = _core._value_and_gradients(of_chosen, [args[i] for i in places], with_value)
        gradient = found if several else found[0]
        return (y, gradient) if with_value else gradient

    return derivative


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The gradient of `f`, which gives one number, as a function of the same arguments.

    With a sequence for `argnums` it gives a tuple. The other arguments reach `f` as they are.
    It nests to any order.
    """
    return _differentiated("grad", f, argnums)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0
) -> Callable[..., tuple[Tensor, Any]]:
    """Like `grad`, but the function gives (value, gradient) from one run of `f`."""
    return _differentiated("value_and_grad", f, argnums)


class _CustomOp:
    def __init__(
        self, name: str, forward: Callable[..., Any], pullback: Callable[..., Any]
    ) -> None:
        self.__name__, self._forward, self._pullback = name, forward, pullback
        self.__doc__ = forward.__doc__

    def __call__(self, *xs: TensorLike) -> Tensor:
        return _core._custom_op(self.__name__, self._forward, self._pullback, xs)

    def __repr__(self) -> str:
        return f"<custom op {self.__name__}>"


def custom_op(
    name: str, forward: Callable[..., Any], pullback: Callable[..., Any]
) -> Callable[..., Tensor]:
    """An op that is recorded as one step.

    `forward(*xs)` gets constants and gives a tensor or an array. `pullback(g, *xs)` gives one
    gradient per x, with None for zero. Written with pullback's ops, it has derivatives of every
    order; if it reads values, as for NumPy, it gives first derivatives only.
    """
    if not isinstance(name, str):
        raise TypeError(f"custom_op: name must be a string, but is of type {type(name).__name__}.")
    _check_callable("custom_op", "forward", forward)
    _check_callable("custom_op", "pullback", pullback)
    return _CustomOp(name, forward, pullback)


class Holder:
    """Owns a custom op's pullback for the tensors that depend on it: see bindings/pullbacks.h."""

    __slots__ = ("__weakref__", "function")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def make_pull(run: Any, pullbacks: Any) -> Callable[..., tuple[Tensor, ...]]:
    """The second result of `vjp`."""

    def pull(cotangent: TensorLike | None = None) -> tuple[Tensor, ...]:
        return tuple(_core._pull(run, pullbacks, cotangent))

    return pull


class no_grad(Block):
    """Turns off this thread's recording: `with no_grad():`, or `@no_grad()` on a function, a
    generator or a coroutine."""

    def __new__(cls, f: Callable[..., Any] | None = None) -> Any:
        self = super().__new__(cls)
        return self if f is None else self(f)

    def __enter__(self) -> None:
        _core._enter_recording(False)

    def __exit__(self, *exception: object) -> None:
        _core._exit_recording()

    def _depth(self) -> int:
        return _core._recording_depth()

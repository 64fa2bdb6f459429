"""`grad`, `value_and_grad`, `custom_op`, `recompute` and `no_grad`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from . import _core
from ._core import Tensor
from ._habits import advised
from ._replaced_buffers import ReplacedBuffers
from ._thread_context import ThreadContext

if TYPE_CHECKING:
    from ._core import TensorLike

Result = TypeVar("Result")


def _check_callable(call: str, name: str, f: object) -> None:
    if not callable(f):
        raise TypeError(f"{call}: {name} must be a function, but is of type {type(f).__name__}.")


def _gradient_function(
    call: str, f: Callable[..., Any], argnums: int | Sequence[int]
) -> Callable[..., Any]:
    _check_callable(call, "f", f)
    with_value = call == "value_and_grad"
    returns_tuple = isinstance(argnums, Sequence)
    positions = [
        operator.index(i) for i in (argnums if isinstance(argnums, Sequence) else [argnums])
    ]

    def derivative(*args: Any, **kwargs: Any) -> Any:
        if len(set(positions)) < len(positions) or not all(0 <= i < len(args) for i in positions):
            raise ValueError(
                f"{call}: argnums must be distinct positions among the {len(args)} arguments, "
                f"but is {argnums}."
            )

        def f_of_variables(*variables: Tensor) -> Any:
            replaced = dict(zip(positions, variables, strict=True))
            return f(*(replaced.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        y, gradients = _core._value_and_gradients(
            f_of_variables, [args[i] for i in positions], with_value
        )
        gradient = gradients if returns_tuple else gradients[0]
        return (y, gradient) if with_value else gradient

    return derivative


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Turns `f`, which returns a tensor of one element, into a function that returns its gradient.

    The new function takes the same arguments as `f`. `argnums` is the position of the argument to
    differentiate with respect to, or a sequence of positions, which gives a tuple of gradients. The
    other arguments reach `f` as they are. `grad(grad(f))` is the second derivative, and so on.
    """
    return _gradient_function("grad", f, argnums)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0
) -> Callable[..., tuple[Tensor, Any]]:
    """Like `grad`, but the new function returns `(value, gradient)` from one run of `f`."""
    return _gradient_function("value_and_grad", f, argnums)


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
    """Makes a differentiable op from two functions. `name` is what errors and `tape` call it.

    `forward(*xs)` computes the result, as a tensor or an array, by any means. `pullback(g, *xs)` is
    the backward rule. It gets the cotangent `g`, the gradient with respect to the result, and
    returns the gradient with respect to each x, or None for zero.

    If `pullback` is written with this library's ops, the op has derivatives of every order. If it
    takes values out of tensors, as for NumPy, only first derivatives are valid.
    """
    if not isinstance(name, str):
        raise TypeError(f"custom_op: name must be a string, but is of type {type(name).__name__}.")
    _check_callable("custom_op", "forward", forward)
    _check_callable("custom_op", "pullback", pullback)
    return _CustomOp(name, forward, pullback)


@advised
def recompute(f: Callable[..., Result], *xs: Any) -> Result:
    """`f(*xs)`, saving only `xs` for the backward pass, which runs `f` again.

    `f` returns a tensor, or a tuple or list of tensors and Nones. Parameters and other tracked
    tensors that it captures get their gradients. The second run sees the parameters, buffers and
    `Random` numbers that the first saw, and changes none of them. If it gives another result all
    the same, the backward pass raises a `RuntimeError`.
    """
    _check_callable("recompute", "f", f)
    container: Any = None  # the type of the tuple or list that `f` returns
    replaced_buffers = ReplacedBuffers()

    def results() -> list[Tensor | None]:
        nonlocal container
        with replaced_buffers.run():
            y = f(*xs)
        container = type(y) if isinstance(y, tuple | list) else None
        ys: list[Any] = list(y) if isinstance(y, tuple | list) else [y]
        for item in ys:
            if not isinstance(item, Tensor | None):
                raise TypeError(
                    "recompute: f must give a tensor, or a flat tuple or list of them, but gave "
                    f"something of type {type(item).__name__}."
                )
        return ys

    ys = _core._recompute(results, [x for x in xs if isinstance(x, Tensor)])
    # A named tuple is made from an iterable by its `_make`.
    return cast(Result, getattr(container, "_make", container)(ys) if container else ys[0])


class PullbackHolder:
    """Owns a custom op's pullback. bindings/pullback_ownership.h explains why."""

    __slots__ = ("__weakref__", "function")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def make_pull(run: Any, pullbacks: Any) -> Callable[..., tuple[Tensor, ...]]:
    """The second result of `vjp`. Its closure keeps the custom ops' `pullbacks` alive."""

    def pull(cotangent: TensorLike | None = None) -> tuple[Tensor, ...]:
        return tuple(_core._pull(run, pullbacks, cotangent))

    return pull


class no_grad(ThreadContext):
    """Stops this thread from recording ops, so that their results are constants.

    Use it as `with no_grad():`, or as the decorator `@no_grad()`. On a generator or a coroutine,
    the decorator applies only while that function is running.
    """

    def __new__(cls, f: Callable[..., Any] | None = None) -> Any:
        self = super().__new__(cls)
        return self if f is None else self(f)

    def __enter__(self) -> None:
        _core._enter_recording(False)

    def __exit__(self, *exception: object) -> None:
        _core._exit_recording()

    def _depth(self) -> int:
        return _core._recording_depth()

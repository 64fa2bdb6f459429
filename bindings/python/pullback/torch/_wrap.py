"""`wrap`, which lets PyTorch run and differentiate any function of pullback's tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import _core
from ._autograd import compute
from ._evaluation import Step, name_of_device
from ._modes import HAS_OPERATORS, refuse_tracers, widened


def _map_nested(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """`value`, with each instance of `kind` converted, also inside lists, tuples and dicts."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(_map_nested(item, kind, convert) for item in value)
    if type(value) is dict:
        return {key: _map_nested(item, kind, convert) for key, item in value.items()}
    return value


class _Placeholder(NamedTuple):
    """Stands for a tensor that `_extract` took out of nested arguments or results."""

    number: int


def _extract(value: Any, kind: type) -> tuple[Any, list[Any]]:
    """Returns `value` with placeholders for its instances of `kind`, and a list of those."""
    found: list[Any] = []

    def take(x: Any) -> _Placeholder:
        found.append(x)
        return _Placeholder(len(found) - 1)

    return _map_nested(value, kind, take), found


def _fill_in(template: Any, tensors: Sequence[Any]) -> Any:
    """The inverse of `_extract`."""
    return _map_nested(template, _Placeholder, lambda placeholder: tensors[placeholder.number])


class _Call:
    """One call of a wrapped function, without its tensors."""

    is_pure = False

    def __init__(self, fn: Callable[..., Any], arguments: Any) -> None:
        self.name, self.fn = getattr(fn, "__name__", "wrap"), fn
        arguments = _map_nested(arguments, torch.dtype, lambda x: str(x).removeprefix("torch."))
        self.arguments = _map_nested(arguments, torch.device, name_of_device)
        self.results: Any = None

    def run(self, xs: Sequence[_core.Tensor]) -> list[_core.Tensor]:
        positional, keywords = _fill_in(self.arguments, xs)
        self.results, ys = _extract(self.fn(*positional, **keywords), _core.Tensor)
        if not ys:
            raise TypeError(f"{self.name}: a wrapped function must give pullback tensors.")
        return ys

    def dispatch(self, tensors: Sequence[torch.Tensor], steps: Sequence[Step]) -> None:
        refuse_tracers(self.name)


def call_wrapped(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if HAS_OPERATORS and torch.compiler.is_dynamo_compiling():  # It ends its graph at this call.
        return torch.compiler.disable(call_wrapped)(fn, args, kwargs)
    arguments, tensors = _extract((args, kwargs), torch.Tensor)
    call = _Call(fn, arguments)
    results = compute(call, [], [widened(x) for x in tensors])
    return _fill_in(call.results, results)


def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turns `fn`, a function of pullback tensors, into a function of torch tensors.

    PyTorch can differentiate it to any order. Tensors may be anywhere among the arguments and
    results, also inside lists, tuples and dicts. Contiguous ones are not copied. Under autocast,
    16-bit inputs are converted to float32 first.

    It is no operator, so `torch.compile` ends a graph at it, and every other tracer and the
    transforms of `torch.func` raise an error.
    """
    if not callable(fn):
        raise TypeError(f"wrap: fn must be a function, but is of type {type(fn).__name__}.")

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return call_wrapped(fn, args, kwargs)

    return wrapped

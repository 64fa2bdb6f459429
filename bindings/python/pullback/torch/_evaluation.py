"""Runs a function of pullback's tensors, or one of its derivatives, on PyTorch's tensors.

Only here, with bindings/bridge.cpp, does memory pass between the two libraries.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _core
from .._foreign import to_shareable

# A step (of, by) is one differentiation, which turns a function into its vector-Jacobian product.
# The new function has more inputs: a cotangent for each of the old results `of`. Its results are
# the gradients of the old inputs `by`. A list of steps thus names a derivative of any order.
Step = tuple[Sequence[int], Sequence[int]]
Tape = Any  # What pullback recorded in one evaluation. Only bindings/bridge.cpp looks inside.


class Function(Protocol):
    """An op with its options filled in, or a function given to `wrap`."""

    name: str

    def run(self, xs: Sequence[_core.Tensor]) -> Sequence[_core.Tensor]:
        """Computes the results."""

    def dispatch(self, tensors: Sequence[Tensor], steps: Sequence[Step]) -> Sequence[Tensor] | None:
        """Serves a call that is not eager, or gives None if it may run as if it were."""


@contextlib.contextmanager
def ordered_with_pytorch(tensors: Sequence[Tensor]) -> Iterator[bool]:
    """Orders pullback's GPU work with PyTorch's.

    pullback uses CUDA's default stream. If PyTorch's current stream is another one, each is made to
    wait for the other, and the context yields True.
    """
    with contextlib.ExitStack() as stack:
        on_other_stream = False
        for device in {x.device for x in tensors if x.is_cuda}:
            stack.enter_context(torch.cuda.device(device))
            current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
            if current != default:
                on_other_stream = True
                default.wait_stream(current)
                # pullback reuses a buffer only once the current stream has copied it.
                stack.callback(default.wait_stream, current)
                stack.callback(current.wait_stream, default)
        yield on_other_stream


def made_plain(function: Function, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors whose memory alone gives their values. Those of an eager call are such already."""
    return [to_shareable(x, f"{function.name}: an input") for x in tensors]


def evaluate(
    function: Function,
    steps: Sequence[Step],
    tensors: Sequence[Tensor],
    tracked: Sequence[int] = (),
    tape: Tape | None = None,
) -> tuple[list[Tensor], list[bool], Tape | None]:
    """Gives the results, which share memory with nothing, and says which of them depend on the
    inputs that are `tracked`. If there are such inputs, it gives a tape for them too.

    The tensors must be plain. Without a `tape` of its first steps, a derivative runs the function
    again.
    """
    call = (function.name, function.run, steps, tensors, torch._C._to_dlpack, tracked, tape)
    for x in tensors:
        if x.is_cuda:
            with ordered_with_pytorch(tensors) as on_other_stream:
                capsules, varies, tape = _core._evaluate(*call, torch.get_num_threads())
                results = list(map(torch._C._from_dlpack, capsules))
                return [y.clone() if on_other_stream else y for y in results], varies, tape
    capsules, varies, tape = _core._evaluate(*call, torch.get_num_threads())
    return list(map(torch._C._from_dlpack, capsules)), varies, tape

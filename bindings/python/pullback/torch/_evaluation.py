"""Runs a function of pullback's tensors, or one of its derivatives, on PyTorch's tensors.

Only here, with bindings/bridge.cpp, does memory pass between the two libraries.
"""

from __future__ import annotations

from collections.abc import Sequence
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
    is_pure: bool  # It uses no tensor of pullback's but its inputs, and keeps none.

    def run(self, xs: Sequence[_core.Tensor]) -> Sequence[_core.Tensor]:
        """Computes the results."""

    def dispatch(self, tensors: Sequence[Tensor], steps: Sequence[Step]) -> Sequence[Tensor] | None:
        """Serves a call that is not eager, or gives None if it may run as if it were."""


class Gpus:
    """Lends PyTorch's GPU streams and memory to pullback, which asks when it first needs them."""

    @staticmethod
    def stream(index: int) -> int:
        return int(torch.cuda.current_stream(index).cuda_stream)

    @staticmethod
    def allocate(index: int, size: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(size, device=torch.device("cuda", index))

    @staticmethod
    def tensor(storage: torch.UntypedStorage, dtype: str, shape: list[int]) -> Tensor:
        """It is no view of another tensor, so autograd lets it be changed in place."""
        empty = torch.empty(0, dtype=getattr(torch, dtype), device=storage.device)
        return empty.set_(storage, 0, shape)


def name_of_device(device: torch.device | str) -> str:
    """To PyTorch "cuda" is the current GPU, and to pullback it is the first."""
    name = str(device)
    if name == "cuda" and torch.cuda.is_available():
        return f"cuda:{torch.cuda.current_device()}"
    return name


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
    found, varies, tape = _core._evaluate(*call, torch.get_num_threads(), Gpus, function.is_pure)
    results = [y if isinstance(y, Tensor) else torch._C._from_dlpack(y) for y in found]
    return results, varies, tape

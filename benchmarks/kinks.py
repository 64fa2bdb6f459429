"""Runs a network in pullback and in PyTorch on the same side of every kink.

Among millions of activations, some lie within rounding of a kink: 0 for a ReLU, a tie for the max
pool after it, or a whole pixel for a warp. Two right programs may fall on different sides, and then
their gradients differ by far more than rounding. So each activation and warp in PyTorch is handed
the very numbers that pullback's had, and what it would have had is kept to be compared with them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

import pullback as pb

Array = NDArray[Any]

# A warp rounds again as it turns its grid into pixels, so grids are kept this many pixels from a
# whole one. That is 100 times float32's spacing at a coordinate of 100.
MARGIN = 1e-3


def off_whole_pixels(grid: Array, size: tuple[int, ...]) -> Array:
    half = (np.array(size[::-1]) - 1) / 2
    whole, fraction = np.divmod((grid + 1.0) * half, 1)
    return np.asarray((whole + fraction.clip(MARGIN, 1 - MARGIN)) / half - 1, grid.dtype)


class Run:
    """One library's pass. `seen` is what reached each kink, and `leader` is whose side to take."""

    def __init__(self, tensor: Callable[..., Any], leader: "Run | None" = None) -> None:
        self.tensor = tensor
        self.seen: list[Array] = []
        self.leader = leader or self

    def pin(self, x: Any, change: Callable[[Array], Array] = np.asarray) -> Any:
        """The leader's values, with the gradient of x."""
        self.seen.append(to_numpy(x))
        values = change(self.leader.seen[len(self.seen) - 1])
        return self.tensor(values, device=x.device) + (x - x.detach())

    def activation(self, f: Callable[..., Any], position: int = 0) -> Callable[..., Any]:
        return lambda *xs, **options: f(
            *xs[:position], self.pin(xs[position]), *xs[position + 1 :], **options
        )

    def warp(self, f: Callable[..., Any]) -> Callable[..., Any]:
        return lambda image, grid, **options: f(
            image, self.pin(grid, partial(off_whole_pixels, size=image.shape[2:])), **options
        )


def to_numpy(x: Any) -> Array:
    return np.array(x.detach().to("cpu").numpy())


def paired_step(
    ours: pb.nn.Module, theirs: torch.nn.Module, inputs: list[Array], device: str = "cpu"
) -> Iterator[tuple[str, Array, Array]]:
    """Runs a step of both, and yields a name and both values for all that should agree."""
    our_run = Run(pb.tensor)
    their_run = Run(torch.tensor, leader=our_run)
    our_inputs = [pb.tensor(x, device=device, requires_grad=True) for x in inputs]
    their_inputs = [torch.tensor(x, requires_grad=True) for x in inputs]
    with ExitStack() as patches:
        for owner, name, wrap in [
            (pb.nn.ReLU, "forward", partial(our_run.activation, position=1)),
            (pb.nn.LeakyReLU, "forward", partial(our_run.activation, position=1)),
            (pb, "grid_sample", our_run.warp),
            (F, "relu", their_run.activation),
            (F, "leaky_relu", their_run.activation),
            (F, "grid_sample", their_run.warp),
        ]:
            patches.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
        our_result, their_result = ours(*our_inputs), theirs(*their_inputs)
    cotangent = np.random.default_rng(2).standard_normal(our_result.shape).astype(inputs[0].dtype)
    our_result.backward(pb.tensor(cotangent, device=device))
    their_result.backward(torch.tensor(cotangent))

    for i, (a, b) in enumerate(zip(our_run.seen, their_run.seen, strict=True)):
        yield f"the input of activation or warp {i}", a, b
    yield "the result", to_numpy(our_result), to_numpy(their_result)
    for i, (x, y) in enumerate(zip(our_inputs, their_inputs, strict=True)):
        yield f"the gradient of input {i}", to_numpy(x.grad), to_numpy(y.grad)
    our_parameters = dict(ours.named_parameters())
    for name, y in theirs.named_parameters():
        yield f"the gradient of {name}", to_numpy(our_parameters[name].grad), to_numpy(y.grad)

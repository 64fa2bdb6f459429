"""One node of PyTorch's graph, which serves every function and every derivative.

Its backward pass and its forward mode both add steps to the function and compute that, which makes
another such node. So they nest in any order, and to any depth.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._evaluation import Function, Step, Tape, evaluate, made_plain
from ._modes import HAS_OPERATORS, is_eager

# Gives the results, which of them have derivatives, and the tape if pullback itself has run.
Forward = Callable[[], tuple[Sequence[Tensor], list[bool], Tape | None]]


def compute(
    function: Function, steps: Sequence[Step], tensors: Sequence[Tensor], tape: Tape | None = None
) -> Sequence[Tensor]:
    """Computes a function or a derivative, in whatever way PyTorch is running."""
    if not is_eager(tensors):
        if (results := function.dispatch(tensors, steps)) is not None:
            return results
        tensors = made_plain(function, tensors)
    return compute_eagerly(function, steps, tensors, tape)


def compute_eagerly(
    function: Function, steps: Sequence[Step], tensors: Sequence[Tensor], tape: Tape | None = None
) -> Sequence[Tensor]:
    is_recording, has_duals = torch.is_grad_enabled(), forward_ad._current_level >= 0
    tracked = []
    if is_recording or has_duals:
        for i, x in enumerate(tensors):
            is_dual = has_duals and forward_ad.unpack_dual(x).tangent is not None
            if is_dual or (is_recording and x.requires_grad):
                tracked.append(i)
    if not tracked:
        return evaluate(function, steps, tensors, tracked, tape)[0]
    forward = functools.partial(evaluate, function, steps, tensors, tracked, tape)
    results: Sequence[Tensor] = Pullback.apply((forward, function, steps), *tensors)
    return results


def compute_below_autograd(
    function: Function, steps: Sequence[Step], tensors: Sequence[Tensor], has_derivatives: bool
) -> Sequence[Tensor]:
    """Does what a built-in operator's autograd kernel does: it adds one node, and passes the call
    on to whatever comes next, which may be a tracer or an outer transform of `torch.func`.
    """
    from torch._functorch.utils import enable_single_level_autograd_function

    reverse_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def forward() -> tuple[Sequence[Tensor], list[bool], None]:
        # PyTorch turns both modes off inside a node, but the outer transforms need them.
        with (
            torch.set_grad_enabled(reverse_mode),
            forward_ad._set_fwd_grad_enabled(forward_mode),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            results = function.dispatch(tensors, steps) or ()
        return results, [has_derivatives and y.is_floating_point() for y in results], None

    with enable_single_level_autograd_function():
        return tuple(PullbackAtOneLevel.apply((forward, function, steps), *tensors))


class _Rules:
    """A node's first argument is what it computes, and the others are tensors."""

    @staticmethod
    def forward(
        ctx: Any, work: tuple[Forward, Function, Sequence[Step]], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        forward, ctx.function, ctx.steps = work
        results, ctx.varies, tape = forward()
        ctx.set_materialize_grads(False)
        if not all(ctx.varies):
            ctx.mark_non_differentiable(*(y for i, y in enumerate(results) if not ctx.varies[i]))
        holder = None
        if tape is not None:
            # On a saved tensor, the tape is freed with the others, also by checkpointing.
            holder = torch.Tensor()
            holder.pullback_tape = tape
        ctx.save_for_backward(holder, *tensors)
        ctx.save_for_forward(holder, *tensors, *results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        holder, *tensors = ctx.saved_tensors  # It raises if one has changed since forward.
        gradients: list[Tensor | None] = [None] * len(tensors)
        of, by = [], list(itertools.compress(range(len(tensors)), ctx.needs_input_grad[1:]))
        for i, cotangent in enumerate(cotangents):
            if cotangent is not None and ctx.varies[i]:
                of.append(i)
                tensors.append(cotangent)
        if of:
            steps, tape = [*ctx.steps, (of, by)], getattr(holder, "pullback_tape", None)
            # A tape shows that the saved tensors were eager, so only the cotangents are in doubt.
            run = compute_eagerly if tape and is_eager(tensors[-len(of) :]) else compute
            for i, gradient in enumerate(run(ctx.function, steps, tensors, tape)):
                gradients[by[i]] = gradient
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        """The backward pass is linear in its cotangents, and its own backward pass by them is the
        Jacobian-vector product. Their values do not matter, so they are zeros.
        """
        holder, *saved = ctx.saved_tensors
        tangents = {i: t for i, t in enumerate(given) if t is not None}
        count, of = len(given), [i for i, varies in enumerate(ctx.varies) if varies]
        if not of:
            return (None,) * len(ctx.varies)
        transposed = (list(range(len(tangents))), list(range(count, count + len(of))))
        steps = [*ctx.steps, (of, list(tangents)), transposed]
        # Left off, as PyTorch leaves it here, forward mode would give an outer `jvp` zeros.
        with forward_ad._set_fwd_grad_enabled(True):
            tensors = [forward_ad.unpack_dual(x, level=0).primal for x in saved[:count]]
            tensors += [torch.zeros_like(saved[count + i]) for i in of] + list(tangents.values())
            found = compute(ctx.function, steps, tensors, getattr(holder, "pullback_tape", None))
        return tuple(map(dict(zip(of, found, strict=True)).get, range(len(ctx.varies))))


class Pullback(_Rules, torch.autograd.Function):
    pass


if HAS_OPERATORS:

    class PullbackAtOneLevel(_Rules, torch.autograd.function._SingleLevelFunction):
        """A `Function` would hand the call to `torch.func`, which has already had its turn."""

"""Runs an op on another batch than it was given: a longer one for `vmap`, or an empty one."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import _core
from ._evaluation import Step

if TYPE_CHECKING:
    from ._operator import Call


class Batching(NamedTuple):
    """Where an op's items lie. Axis 0 of each result, and of most operands, counts them."""

    shared: Sequence[str] = ()  # the operands that serve every item, such as weights
    # Axes of the operands and of "result" along which calls with different weights can be joined.
    groups: Mapping[str, int] | None = None
    counted_in: str | None = None  # an option whose first number is the batch size
    is_optional: bool = False  # whether an operand of one axis is an item without a batch
    shapes_suffice: bool = True  # whether the op can be checked without its operands' values


BY_ITEM = Batching()
LEGACY_LEVELS = 64  # how deep PyTorch's older vmap can be nested


def vmap_rule(call: Call, tensors: Sequence[Tensor], steps: Sequence[Step]) -> Sequence[Tensor]:
    """It works as a built-in operator's does. `torch.library.register_vmap` would be shorter, but
    in PyTorch 2.5 that fails under a tracer.
    """
    functorch = torch._C._functorch
    level = functorch.current_level()
    unwrapped, dims = zip(*(functorch._unwrap_batched(x, level) for x in tensors), strict=True)
    sizes = [x.shape[dim] for x, dim in zip(unwrapped, dims, strict=True) if dim is not None]
    this_rule = torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)
    with torch._C._ExcludeDispatchKeyGuard(this_rule):
        if not sizes:  # They belong to an outer vmap.
            return call.call_operator(tensors, steps)
        results = _mapped(call, unwrapped, steps, dims, sizes[0])
    return [functorch._add_batch_dim(y.contiguous(), 0, level) for y in results]


def legacy_vmap_rule(
    call: Call, tensors: Sequence[Tensor], steps: Sequence[Step]
) -> Sequence[Tensor]:
    """The same for the older vmap, which `is_grads_batched` and `vectorize=True` still use."""
    for level in reversed(range(LEGACY_LEVELS)):
        # A tensor that is not mapped at this level comes back as an empty stack.
        stacks = [torch._remove_batch_dim(x, level, 0, 0) for x in tensors]
        if size := max(stack.shape[0] for stack in stacks):
            dims = [0 if stack.shape[0] else None for stack in stacks]
            unwrapped = [tensors[i] if dim is None else stacks[i] for i, dim in enumerate(dims)]
            results = _mapped(call, unwrapped, steps, dims, size)
            return [torch._add_batch_dim(y.contiguous(), 0, level) for y in results]
    raise ValueError(f"{call.name}: a batch of gradients must not be empty.")


def _mapped(
    call: Call,
    tensors: Sequence[Tensor],
    steps: Sequence[Step],
    dims: Sequence[int | None],
    size: int,
) -> list[Tensor]:
    """The results of `size` calls, stacked on axis 0. `dims` gives each tensor's mapped axis."""
    batching = call.op.batching
    stacks = [
        x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(tensors, dims, strict=True)
    ]
    if batching.is_optional and stacks[0].dim() == 2:
        return list(call.call_operator(stacks, steps))

    by_item = {name: 0 for name in [*call.operands, "result"] if name not in batching.shared}
    for folding in (by_item, batching.groups or {}):
        axes, result_axes = _follow_axes(call, steps, folding)
        unfolded = [dim for dim, axis in zip(dims, axes, strict=True) if axis is None]
        if None in result_axes or any(dim is not None for dim in unfolded):
            continue
        folded = [
            x if axis is None else stack.movedim(0, axis).flatten(axis, axis + 1)
            for x, stack, axis in zip(tensors, stacks, axes, strict=True)
        ]
        results = _with_batch_times(call, size).call_operator(folded, steps)
        return [
            y.unflatten(axis, (size, y.shape[axis] // size)).movedim(axis, 0)
            for y, axis in zip(results, result_axes, strict=True)
        ]

    # Each item has weights of its own, or needs their gradient, and no kernel can take that.
    items = [call.call_operator([stack[i] for stack in stacks], steps) for i in range(size)]
    return [torch.stack(results) for results in zip(*items, strict=True)]


def _follow_axes(
    call: Call, steps: Sequence[Step], folding: Mapping[str, int]
) -> tuple[list[int | None], list[int | None]]:
    """The axis to fold into, for each input and each result of a derivative."""
    axes = [folding.get(name) for name in call.operands]
    result_axes = [folding.get("result")] * call.op.result_count
    for of, by in steps:
        axes += [result_axes[i] for i in of]
        result_axes = [axes[i] for i in by]
    return axes, result_axes


def _with_batch_times(call: Call, factor: int) -> Call:
    name = call.op.batching.counted_in
    if name is None or not call.options[name]:
        return call
    batch, *rest = call.options[name]
    changed = copy.copy(call)
    changed.options = {**call.options, name: [batch * factor, *rest]}
    return changed


def _example(value: Any) -> Any:
    """A symbolic length's value in the call that is being traced. Reading it adds no guard."""
    if isinstance(value, list):
        return [_example(item) for item in value]
    if not isinstance(value, torch.SymInt):
        return value
    if value.node.hint is None:
        raise LookupError("The length depends on a tensor's values.")
    return value.node.hint


def check_on_empty_batch(call: Call, tensors: Sequence[Tensor]) -> None:
    """Raises what the op would, for tensors without memory. With no items, it computes nothing."""
    batching = call.op.batching
    if not batching.shapes_suffice:
        return
    try:
        shapes = [_example(list(x.shape)) for x in tensors]
        options = {name: _example(value) for name, value in call.options.items()}
    except LookupError:
        return
    itemised = [shapes[i] for i, name in enumerate(call.operands) if name not in batching.shared]
    itemised += [options[batching.counted_in]] if batching.counted_in else []
    batches = {shape[0] for shape in itemised if shape}
    if len(batches) > 1:
        raise ValueError(f"{call.name}: the batch sizes must agree, but the shapes are {itemised}.")
    for shape in filter(None, itemised):
        shape[0] = 0
    for name, shape, x in zip(call.operands, shapes, tensors, strict=True):
        options[name] = _core.from_dlpack(_empty_capsule(shape, x.dtype))
    try:
        call.op.function(**options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}\nThe shapes were checked with a batch of 0.") from None


def _empty_capsule(shape: list[int], dtype: torch.dtype) -> Any:
    with torch.utils._python_dispatch._disable_current_modes():
        return torch.utils.dlpack.to_dlpack(torch.zeros(shape, dtype=dtype, device="cpu"))

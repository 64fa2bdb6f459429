"""What PyTorch is doing around a call: tracing it, transforming it, or just running it."""

from __future__ import annotations

import functools
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

# An older `torch.library` cannot register all that an operator needs, so ops only run eagerly.
HAS_OPERATORS: bool = torch.__version__ >= "2.5"
HALVES = (torch.float16, torch.bfloat16)
Function = TypeVar("Function", bound=Callable[..., Any])


def _mask(names: str) -> int:
    """The bits of some dispatch keys."""
    keys = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names.split()]
    return int(functools.reduce(operator.or_, keys).raw_repr())


if HAS_OPERATORS:
    # All that a dense tensor, or a thread that only runs ops, may have
    _EAGER_KEYS = _mask(
        "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
    )


def is_eager(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing but autograd stands between a call and its kernel.

    Every tracer, transform, mode and special kind of tensor adds a dispatch key of its own.
    """
    if not HAS_OPERATORS:
        return False
    if torch.compiler.is_compiling():
        return False
    keys: int = torch._C._dispatch_tls_local_include_set().raw_repr()
    for x in tensors:
        keys |= torch._C._dispatch_keys(x).raw_repr()
    return keys | _EAGER_KEYS == _EAGER_KEYS


def _run_while_tracing(function: Function) -> Function:
    """Has Dynamo call a function instead of reading it. This is what
    `torch.compiler.assume_constant_result` does, without the second that importing Dynamo takes.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_run_while_tracing
def _is_called_by_onnx() -> bool:
    """Before PyTorch 2.8, `is_in_onnx_export` does not know of the exporter that uses Dynamo."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("torch.onnx.") for module in modules)


@_run_while_tracing  # An older Dynamo would drop the message.
def refuse_onnx(name: str, form: str) -> NoReturn:
    raise RuntimeError(
        f"{name}: it cannot be exported to ONNX{form}, because PyTorch has no such op. Compose it "
        "from PyTorch's ops for the export, or use torch.export."
    )


def is_exporting_onnx() -> bool:
    # `torch.onnx` is slow to import, so it is asked only if one of its two tracers could be on.
    is_traced = torch.jit.is_tracing() or (HAS_OPERATORS and torch.compiler.is_compiling())
    return bool(is_traced and (torch.onnx.is_in_onnx_export() or _is_called_by_onnx()))


def refuse_tracers(name: str) -> None:
    """For code that is no operator, whose results a tracer would take for constants."""
    is_traced = torch.jit.is_tracing()
    if HAS_OPERATORS:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        is_traced |= get_proxy_mode() is not None or torch.compiler.is_compiling()
    if not (is_traced or torch._C._are_functorch_transforms_active()):
        return
    raise RuntimeError(
        f"{name}: PyTorch cannot trace, export or transform a function made by "
        "pullback.torch.wrap, or any op of pullback.torch before PyTorch 2.5. Call it outside the "
        "traced code, or compose it from the ops of pullback.torch and PyTorch."
    )


def widened(x: Tensor) -> Tensor:
    """Under autocast our ops run in float32, as PyTorch's `grid_sample` does."""
    if x.dtype not in HALVES or x.is_meta:
        return x
    if HAS_OPERATORS:
        is_on = torch.is_autocast_enabled(x.device.type)
    else:
        is_on = torch.is_autocast_enabled() if x.is_cuda else torch.is_autocast_cpu_enabled()
    return x.float() if is_on else x

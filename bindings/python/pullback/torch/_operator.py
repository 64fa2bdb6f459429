"""Makes an op of pullback's into a function of torch tensors, and into two PyTorch operators.

An eager call goes straight to pullback, whose tape then serves the backward pass. Any other call
goes to `torch.ops.pullback.NAME`, and its derivatives of every order go to `NAME_derivative`, which
also takes the cotangents and a list of steps.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import _core
from . import _batching
from ._autograd import compute, compute_below_autograd, compute_eagerly
from ._evaluation import Step, evaluate, made_plain
from ._modes import HAS_OPERATORS, is_eager, is_exporting_onnx, refuse_onnx, refuse_tracers, widened
from ._schema import KINDS, levels_tensor
from ._wrap import call_wrapped

Rule = TypeVar("Rule", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("pullback", "FRAGMENT") if HAS_OPERATORS else None


def operator(**traits: Any) -> Callable[[Rule], Rule]:
    """Replaces a shape rule by the op of the same name and signature. See `Operator`."""

    def define(rule: Rule) -> Rule:
        op = Operator(rule, **traits)

        def function(*args: Any, **kwargs: Any) -> Any:
            return op.call(args, kwargs)

        # Dynamo keeps what it has compiled on the code object, and only a few graphs on each.
        function.__code__ = function.__code__.replace(co_name=op.name)
        function.__name__ = function.__qualname__ = op.name
        function.__module__, function.__doc__ = "pullback.torch", op.function.__doc__
        vars(function).update(__signature__=inspect.signature(rule), __wrapped__=op.function)
        return cast(Rule, function)

    return define


class Operator:
    """All that PyTorch must know about one op.

    rule: gives empty results like the op's, from tensors that have no memory.
    function: the op, if it is not pullback's function of that name.
    in_onnx: the same from PyTorch's own ops, for channels-first images.
    images: the parameters that `data_format` describes.
    channel_axes: how many axes of the result take the place of their channels.
    batching: how the op's batch can be made longer or shorter.
    """

    def __init__(
        self,
        rule: Callable[..., Any],
        *,
        function: Callable[..., Any] | None = None,
        in_onnx: Callable[..., Any] | None = None,
        images: Sequence[str] = (),
        channel_axes: int = 1,
        batching: _batching.Batching = _batching.BY_ITEM,
        has_derivatives: bool = True,
    ) -> None:
        self.name, self.rule = rule.__name__, rule
        self.function = function or getattr(_core, self.name)
        self.in_onnx, self.images, self.channel_axes = in_onnx, images, channel_axes
        self.batching, self.has_derivatives = batching, has_derivatives
        signature = inspect.signature(rule)
        parameters = signature.parameters.values()
        self.kinds = {p.name: KINDS[p.annotation] for p in parameters}
        self.names = list(self.kinds)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.operands = [name for name in self.names if "Tensor" in self.kinds[name].schema]
        self.levels = [p.name for p in parameters if p.annotation == "Levels"]
        self.result_count = signature.return_annotation.count("Tensor")
        if HAS_OPERATORS:
            schema = ", ".join(f"{kind.schema} {name}" for name, kind in self.kinds.items())
            results = ", ".join(["Tensor"] * self.result_count)
            self.forward = self._register(self.name, f"({schema}) -> ({results})")
            self.derivative = self._register(
                f"{self.name}_derivative", f"({schema}, Tensor[] cotangents, str steps) -> Tensor[]"
            )

    # ---- The function that users call. Dynamo reads this part. ----

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments = {**self.defaults, **dict(zip(self.names, args)), **kwargs}  # noqa: B905
        for name in self.levels:
            arguments[name] = levels_tensor(arguments.get(name))
        present = self._present(len(args), kwargs, arguments)
        if present is None:
            # pullback's own function takes other kinds of array too, and explains a bad call.
            return call_wrapped(self.function, args, kwargs)
        if not self.images or not _is_channels_last(arguments, self.images[0]):
            return self._compute(arguments, present)
        if is_exporting_onnx():
            return self._export(arguments)
        for name in self.images:
            arguments[name] = arguments[name].movedim(1, -1)
        result = self._compute({**arguments, "data_format": "channels_last"}, present)
        for _ in range(self.channel_axes):
            result = result.movedim(-1, 1)
        return result

    def _present(
        self, count: int, kwargs: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> list[str] | None:
        """The operands that are given, or None if the call does not fit the operator."""
        if count > len(self.names) or len(arguments) != len(self.names):
            return None
        for name in kwargs:
            if name not in self.names[count:]:
                return None
        present = []
        for name in self.operands:
            if isinstance(arguments[name], Tensor):
                present.append(name)
            elif arguments[name] is not None or name not in self.defaults:
                return None
        return present

    def _compute(self, arguments: dict[str, Any], present: list[str]) -> Any:
        tensors = []
        for name in present:
            arguments[name] = widened(arguments[name])
            tensors.append(arguments[name])
        # The dispatcher sees only the devices of tensors.
        if not present and str(arguments["device"]) == "meta":
            return self.rule(*self.in_schema(arguments))
        if is_eager(tensors):
            return self._packed(compute_eagerly(Call(self, arguments, present), [], tensors))
        if is_exporting_onnx():
            return self._export(arguments)
        if HAS_OPERATORS:
            return self.forward(*self.in_schema(arguments))
        return self._packed(compute(Call(self, arguments, present), [], tensors))

    def _export(self, arguments: dict[str, Any]) -> Any:
        if self.in_onnx is None or arguments.pop("data_format", None) == "channels_last":
            refuse_onnx(self.name, "" if self.in_onnx is None else " with 'channels_last'")
        return self.in_onnx(**arguments)

    def in_schema(self, arguments: Mapping[str, Any]) -> list[Any]:
        values = []
        for name in self.names:
            value, convert = arguments[name], self.kinds[name].convert
            values.append(value if value is None or convert is None else convert(value))
        return values

    def _packed(self, results: Sequence[Tensor]) -> Any:
        return results[0] if self.result_count == 1 else tuple(results)

    # ---- The kernels that PyTorch's dispatcher calls ----

    def _register(self, name: str, schema: str) -> Any:
        assert _LIBRARY is not None
        _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, self._kernel(Call.evaluate), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self._kernel(Call.record), "Autograd")
        _LIBRARY.impl(name, self._kernel(_batching.vmap_rule), "FuncTorchBatched")
        _LIBRARY.impl(name, self._kernel(_batching.legacy_vmap_rule), "Batched")
        torch.library.register_fake(f"pullback::{name}", self._kernel(Call.fake), lib=_LIBRARY)
        return getattr(torch.ops.pullback, name).default

    def _kernel(self, method: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
        """`method` as a kernel of either operator."""

        def kernel(*args: Any) -> Any:
            arguments = dict(zip(self.names, args, strict=False))
            cotangents, listed = args[len(self.names) :] or ([], "[]")
            present = [name for name in self.operands if arguments[name] is not None]
            tensors, steps = [*map(arguments.get, present), *cotangents], json.loads(listed)
            results = method(Call(self, arguments, present), tensors, steps)
            return list(results) if steps else self._packed(results)

        return kernel


def _is_channels_last(arguments: Mapping[str, Any], name: str) -> bool:
    """Whether an image has its channels on axis 1, but side by side in memory."""
    x = arguments[name]
    if x.is_contiguous() or x.dim() < 3 or arguments["data_format"] != "channels_first":
        return False
    return bool(x.stride(1) == 1)


class Call:
    """An op with its options. It holds no tensor, so that a node of the graph can keep it."""

    is_pure = True

    def __init__(self, op: Operator, arguments: Mapping[str, Any], operands: list[str]) -> None:
        self.op, self.name, self.operands = op, op.name, operands
        self.options = dict(arguments)
        for name in operands:
            self.options[name] = None

    def arguments(self, tensors: Sequence[Any]) -> dict[str, Any]:
        arguments = self.options.copy()
        for i, name in enumerate(self.operands):
            arguments[name] = tensors[i]
        return arguments

    def run(self, xs: Sequence[_core.Tensor]) -> Sequence[_core.Tensor]:
        return self._listed(self.op.function(**self.arguments(xs)))

    def dispatch(self, tensors: Sequence[Tensor], steps: Sequence[Step]) -> Sequence[Tensor] | None:
        if HAS_OPERATORS:
            return self.call_operator(tensors, steps)
        refuse_tracers(self.name)
        return None

    def call_operator(self, tensors: Sequence[Tensor], steps: Sequence[Step]) -> Sequence[Tensor]:
        args, cotangents = self.op.in_schema(self.arguments(tensors)), tensors[len(self.operands) :]
        if not steps:
            return self._listed(self.op.forward(*args))
        return list(self.op.derivative(*args, list(cotangents), json.dumps(steps)))

    def evaluate(self, tensors: Sequence[Tensor], steps: Sequence[Step]) -> Sequence[Tensor]:
        return evaluate(self, steps, made_plain(self, tensors))[0]

    def record(self, tensors: Sequence[Tensor], steps: Sequence[Step]) -> Sequence[Tensor]:
        return compute_below_autograd(self, steps, tensors, self.op.has_derivatives)

    def fake(self, tensors: Sequence[Tensor], steps: Sequence[Step]) -> Sequence[Tensor]:
        if steps:
            return [tensors[i].new_empty(tensors[i].shape) for i in steps[-1][1]]
        _batching.check_on_empty_batch(self, tensors)
        return self._listed(self.op.rule(**self.arguments(tensors)))

    def _listed(self, results: Any) -> list[Any]:
        return [results] if self.op.result_count == 1 else list(results)

"""Layers, and the base class for models.

A layer draws its initial parameters from the generator `random`. Without one, it uses a generator
of seed 0 that all layers share.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from . import _core
from ._core import Random, Tensor

if TYPE_CHECKING:
    from ._core import ShapeLike, TensorLike

__all__ = ["Conv2d", "CorrelationCost", "FlexConvolution", "Linear", "Module"]

_M = TypeVar("_M", bound="Module")

# Layers that are given no generator share this one, so their weights differ but runs repeat.
_shared_random = Random(0)


def _find_parameters(
    value: object, path: str, ancestor_ids: tuple[int, ...]
) -> Iterator[tuple[str, Tensor]]:
    """Yields (path, parameter) for all that `value` holds. `ancestor_ids` guards against cycles."""
    if isinstance(value, Tensor):
        if value.is_parameter:
            yield path, value
    elif isinstance(value, Module | Mapping | list | tuple) and id(value) not in ancestor_ids:
        members = vars(value) if isinstance(value, Module) else value
        for key, member in members.items() if isinstance(members, Mapping) else enumerate(members):
            yield from _find_parameters(
                member, f"{path}.{key}" if path else str(key), (*ancestor_ids, id(value))
            )


class Module:
    """The base class for layers and models. A subclass defines `forward` or `__call__`.

    Its parameters are found among its attributes, and inside any modules, lists, tuples and dicts
    that those hold. They need not be registered.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the module's result. Calling the module calls this."""
        raise NotImplementedError(f"{type(self).__name__} must define forward or __call__.")

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """A list of `(path, parameter)` in the order of assignment, with paths like 'fc.0.bias'."""
        return list(_find_parameters(self, "", ()))

    def parameters(self) -> list[Tensor]:
        """A list of the parameters, for an optimiser. One that is shared is listed once."""
        return list({id(p): p for _, p in self.named_parameters()}.values())

    def state_dict(self) -> dict[str, Tensor]:
        """A dict from paths to the parameters' present values. Training does not change it."""
        state: dict[str, Tensor] = {}
        for name, parameter in self.named_parameters():
            if name in state:
                raise ValueError(f"state_dict: two parameters are named '{name}'. Rename one.")
            state[name] = parameter.detach()
        return state

    def load_state_dict(self, d: Mapping[str, TensorLike]) -> None:
        """Sets the parameters from `d`, which must have the names and shapes of `state_dict()`.

        If any entry does not fit, it raises an error and changes nothing.
        """
        named = self.named_parameters()
        _core._load_state_dict([name for name, _ in named], [p for _, p in named], d)

    def to(self: _M, device: str) -> _M:
        """Moves the parameters and their gradients to `device`, and returns the module."""
        _core._to(self.parameters(), device)
        return self


class Linear(Module):
    """A fully connected layer: `input @ weight.T + bias`.

    `weight` `[n_out, n_in]` and `bias` `[n_out]` start uniform within `1 / sqrt(n_in)` of 0.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, n_in: int, n_out: int, bias: bool = True, *, random: Random | None = None
    ) -> None:
        self.weight, self.bias = _core._Linear(n_in, n_out, _or_shared(random), bias)

    def forward(self, input: TensorLike) -> Tensor:
        """Maps `[..., n_in]` to `[..., n_out]`."""
        return _core.linear(input, self.weight, self.bias)


class Conv2d(Module):
    """`conv2d` as a layer from `c_in` channels to `c_out`.

    `weight` `[c_out, c_in, kh, kw]` and `bias` `[c_out]` start uniform within
    `1 / sqrt(c_in * kh * kw)` of 0. `kernel_size` is `(kh, kw)`, or one integer for both.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel_size: ShapeLike,
        stride: ShapeLike = 1,
        padding: ShapeLike = 0,
        dilation: ShapeLike = 1,
        *,
        bias: bool = True,
        random: Random | None = None,
    ) -> None:
        self.weight, self.bias = _core._Conv2d(
            c_in, c_out, kernel_size, stride, padding, dilation, _or_shared(random), bias
        )
        self.stride, self.padding, self.dilation = stride, padding, dilation

    def forward(self, input: TensorLike) -> Tensor:
        """Maps `[N, c_in, H, W]` to `[N, c_out, H', W']`."""
        return _core.conv2d(input, self.weight, self.bias, self.stride, self.padding, self.dilation)


class FlexConvolution(Module):
    """`flex_convolution` as a layer, for points with `dims` coordinates and `k` neighbours.

    `theta` `[dims, d_in, d_out]` and `bias` `[d_in, d_out]` start uniform within
    `1 / (k * sqrt(d_in))` of 0.
    """

    theta: Tensor
    bias: Tensor

    def __init__(
        self, d_in: int, d_out: int, k: int, *, dims: int = 3, random: Random | None = None
    ) -> None:
        self.theta, self.bias = _core._FlexConvolution(d_in, d_out, k, dims, _or_shared(random))

    def forward(
        self, features: TensorLike, position: TensorLike, neighborhood: TensorLike
    ) -> Tensor:
        """Maps `features` `[B, d_in, N]` to `[B, d_out, N]`, given `position` `[B, dims, N]` and
        `neighborhood` `[B, k, N]`.
        """
        return _core.flex_convolution(features, position, neighborhood, self.theta, self.bias)


class CorrelationCost(Module):
    """`correlation_cost` as a layer, with that function's options. It has no parameters."""

    def __init__(
        self,
        kernel_size: int,
        max_displacement: int,
        stride_1: int,
        stride_2: int,
        pad: int,
        data_format: str = "channels_last",
    ) -> None:
        self._options = (kernel_size, max_displacement, stride_1, stride_2, pad, data_format)
        _core._CorrelationCost(None, *self._options)  # This only checks the options.

    def forward(self, inputs: Sequence[TensorLike]) -> Tensor:
        """The cost volume of two images, which are given as a list `[a, b]`."""
        _check_pair("CorrelationCost", inputs, "tensors")
        return _core.correlation_cost(inputs[0], inputs[1], *self._options)

    def compute_output_shape(
        self, input_shape: Sequence[Sequence[int | None]]
    ) -> list[tuple[int | None, ...]]:
        """Maps `[shape_a, shape_b]` to `[output_shape]`. The batch size may be None."""
        _check_pair("CorrelationCost.compute_output_shape", input_shape, "shapes")
        # C++ marks an unknown batch size with -1.
        shapes: list[list[Any]] = [
            [-1 if length is None and axis == 0 else length for axis, length in enumerate(shape)]
            for shape in input_shape
        ]
        output = _core._CorrelationCost(shapes, *self._options)
        return [tuple(None if length == -1 else length for length in output)]


def _or_shared(random: Random | None) -> Random:
    return _shared_random if random is None else random


def _check_pair(call: str, given: object, what: str) -> None:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ValueError(f"{call}: needs a list of two {what}, as in [a, b].")

"""Layers, and the base class for models.

A layer draws its initial parameters from the generator `random`. Without one, it uses a generator
of seed 0 that all layers share.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _core
from ._core import Random, Tensor
from ._habits import advised
from ._layer_options import count, sizes
from ._module import Module, Sequential
from ._norm_layers import BatchNorm2d, BatchNorm3d, GroupNorm, InstanceNorm2d, LayerNorm

if TYPE_CHECKING:
    from ._core import ShapeLike, TensorLike

__all__ = [
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose2d",
    "CorrelationCost",
    "DeformConv2d",
    "FlexConvolution",
    "GroupNorm",
    "InstanceNorm2d",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "Module",
    "ReLU",
    "Sequential",
]

# Layers that are given no generator share this one, so their weights differ but runs repeat.
_shared_random = Random(0)


class Linear(Module):
    """A fully connected layer: `input @ weight.T + bias`.

    `weight` `[n_out, n_in]` and `bias` `[n_out]` start uniform within `1 / sqrt(n_in)` of 0.
    """

    weight: Tensor
    bias: Tensor | None

    @advised
    def __init__(
        self, n_in: int, n_out: int, bias: bool = True, *, random: Random | None = None
    ) -> None:
        n_in, n_out = count(self, "n_in", n_in), count(self, "n_out", n_out)
        self.weight = _uniform(self, (n_out, n_in), math.sqrt(n_in), random)
        self.bias = _uniform(self, (n_out,), math.sqrt(n_in), random) if bias else None

    def forward(self, input: TensorLike) -> Tensor:
        """Maps `[..., n_in]` to `[..., n_out]`."""
        return _core.linear(input, self.weight, self.bias)


class _Conv(Module):
    """What the convolution layers share: their options, and the drawing of their parameters."""

    weight: Tensor
    bias: Tensor | None
    _groups = 1  # for a layer that was pickled without it

    def _set_options(
        self,
        axes: int,
        stride: ShapeLike,
        padding: ShapeLike | str,
        dilation: ShapeLike,
        groups: int,
    ) -> None:
        call, strides = type(self).__name__, sizes(self, "stride", stride, axes)
        sizes(self, "dilation", dilation, axes)
        if not isinstance(padding, str):
            sizes(self, "padding", padding, axes, low=0)
        elif padding not in ("same", "valid"):
            raise ValueError(
                f"{call}: padding must be 'same', 'valid' or numbers, but is '{padding}'."
            )
        elif padding == "same" and max(strides) > 1:
            raise ValueError(f"{call}: padding 'same' needs a stride of 1. Give it as numbers.")
        self.stride, self.dilation, self._groups = stride, dilation, count(self, "groups", groups)
        vars(self).setdefault("groups", self._groups)  # A subclass may mean something else by it.
        self.padding: Any = padding

    def _draw(
        self,
        channels: tuple[int, int],
        kernel: tuple[int, ...],
        biases: int | None,
        random: Random | None,
    ) -> None:
        """`channels` are the lengths of the weight's first two axes if there is one group."""
        if any(length % self._groups != 0 for length in channels):
            raise ValueError(
                f"{type(self).__name__}: groups must divide both {channels[0]} and {channels[1]} "
                f"channels, but is {self._groups}."
            )
        shape = (channels[0], channels[1] // self._groups, *kernel)
        divisor = math.sqrt(math.prod(shape[1:]))
        self.weight = _uniform(self, shape, divisor, random)
        self.bias = None if biases is None else _uniform(self, (biases,), divisor, random)


class Conv2d(_Conv):
    """`conv2d` as a layer from `c_in` channels to `c_out`.

    `weight` `[c_out, c_in / groups, kh, kw]` and `bias` `[c_out]` start uniform within
    `1 / sqrt(c_in / groups * kh * kw)` of 0. `kernel_size` is `(kh, kw)`, or one integer for both.
    """

    @advised
    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel_size: ShapeLike,
        stride: ShapeLike = 1,
        padding: ShapeLike | str = 0,
        dilation: ShapeLike = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        random: Random | None = None,
    ) -> None:
        c_in, c_out = count(self, "c_in", c_in), count(self, "c_out", c_out)
        kernel = sizes(self, "kernel_size", kernel_size, 2)
        self._set_options(2, stride, padding, dilation, groups)
        self._draw((c_out, c_in), kernel, c_out if bias else None, random)

    def forward(self, input: TensorLike) -> Tensor:
        """Maps `[N, c_in, H, W]` to `[N, c_out, H', W']`."""
        return _core.conv2d(
            input, self.weight, self.bias, self.stride, self.padding, self.dilation, self._groups
        )


class Conv3d(_Conv):
    """`conv3d` as a layer. It is `Conv2d` with a third axis."""

    @advised
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: ShapeLike,
        stride: ShapeLike = 1,
        padding: ShapeLike | str = 0,
        dilation: ShapeLike = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        random: Random | None = None,
    ) -> None:
        c_in = count(self, "in_channels", in_channels)
        c_out = count(self, "out_channels", out_channels)
        kernel = sizes(self, "kernel_size", kernel_size, 3)
        self._set_options(3, stride, padding, dilation, groups)
        self._draw((c_out, c_in), kernel, c_out if bias else None, random)

    def forward(self, input: TensorLike) -> Tensor:
        """Maps `[N, in_channels, D, H, W]` to `[N, out_channels, D', H', W']`."""
        return _core.conv3d(
            input, self.weight, self.bias, self.stride, self.padding, self.dilation, self._groups
        )


class ConvTranspose2d(_Conv):
    """`conv_transpose2d` as a layer.

    `weight` `[in_channels, out_channels / groups, kh, kw]` and `bias` `[out_channels]` start
    uniform within `1 / sqrt(out_channels / groups * kh * kw)` of 0.
    """

    @advised
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: ShapeLike,
        stride: ShapeLike = 1,
        padding: ShapeLike = 0,
        output_padding: ShapeLike = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: ShapeLike = 1,
        *,
        random: Random | None = None,
    ) -> None:
        c_in = count(self, "in_channels", in_channels)
        c_out = count(self, "out_channels", out_channels)
        kernel = sizes(self, "kernel_size", kernel_size, 2)
        self._set_options(2, stride, sizes(self, "padding", padding, 2, low=0), dilation, groups)
        self.output_padding = sizes(self, "output_padding", output_padding, 2, low=0)
        self._draw((c_in, c_out), kernel, c_out if bias else None, random)

    def forward(self, input: TensorLike) -> Tensor:
        """Maps `[N, in_channels, H, W]` to `[N, out_channels, H', W']`."""
        return _core.conv_transpose2d(
            input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            output_padding=self.output_padding,
            groups=self._groups,
            dilation=self.dilation,
        )


class DeformConv2d(_Conv):
    """`deform_conv2d` as a layer, with the arguments and parameters of torchvision's.

    `weight` and `bias` are those of a `Conv2d`. The offsets come from another layer of yours.
    """

    @advised
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: ShapeLike,
        stride: ShapeLike = 1,
        padding: ShapeLike = 0,
        dilation: ShapeLike = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        random: Random | None = None,
    ) -> None:
        c_in = count(self, "in_channels", in_channels)
        c_out = count(self, "out_channels", out_channels)
        kernel = sizes(self, "kernel_size", kernel_size, 2)
        self._set_options(2, stride, sizes(self, "padding", padding, 2, low=0), dilation, groups)
        self._draw((c_out, c_in), kernel, c_out if bias else None, random)

    def forward(
        self, input: TensorLike, offset: TensorLike, mask: TensorLike | None = None
    ) -> Tensor:
        """Maps `[N, in_channels, H, W]` to `[N, out_channels, H', W']`, given `offset`
        `[N, 2 * G * kh * kw, H', W']` and perhaps `mask` `[N, G * kh * kw, H', W']`.
        """
        # The op would take any other multiple of the weight's channels for more groups.
        image, c_in = _core.asarray(input), self.weight.shape[1] * self._groups
        if image.ndim != 4 or image.shape[1] != c_in:
            raise ValueError(
                f"DeformConv2d: input must be [N, {c_in}, H, W], but has shape {image.shape}."
            )
        window = (self.stride, self.padding, self.dilation)
        return _core.deform_conv2d(image, offset, self.weight, self.bias, *window, mask)


class ReLU(Module):
    """`relu` as a layer. `inplace` has no effect, since tensors never change."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: TensorLike) -> Tensor:
        """The larger of each element and 0."""
        return _core.relu(input)


class LeakyReLU(Module):
    """`leaky_relu` as a layer. `inplace` has no effect, since tensors never change."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: TensorLike) -> Tensor:
        """Multiplies the elements below 0 by `negative_slope`."""
        return _core.leaky_relu(input, self.negative_slope)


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
        d_in, d_out = count(self, "d_in", d_in), count(self, "d_out", d_out)
        divisor = count(self, "k", k) * math.sqrt(d_in)
        self.theta = _uniform(self, (count(self, "dims", dims), d_in, d_out), divisor, random)
        self.bias = _uniform(self, (d_in, d_out), divisor, random)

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


def _uniform(layer: Module, shape: ShapeLike, divisor: float, random: Random | None) -> Tensor:
    """A parameter that is uniform within 1 / divisor of 0, with the bits that C++ would draw."""
    random = _shared_random if random is None else random
    if not isinstance(random, Random):
        raise TypeError(f"{type(layer).__name__}: random must be a Random, but is {random!r}.")
    return _core._parameter(random.uniform(shape, -1 / divisor, 1 / divisor))


def _check_pair(call: str, given: object, what: str) -> None:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ValueError(f"{call}: needs a list of two {what}, as in [a, b].")

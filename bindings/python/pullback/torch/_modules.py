"""Modules that stand in for those of other packages, with their arguments and state."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._ops import deform_conv2d, deformable_attention, spatial_correlation_sample
from ._schema import Pair


class SpatialCorrelationSampler(torch.nn.Module):
    """`spatial_correlation_sample` as a `torch.nn.Module`, with that function's options.

    It can replace the class of this name in the package spatial-correlation-sampler.
    """

    def __init__(
        self,
        kernel_size: Pair = 1,
        patch_size: Pair = 1,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        dilation_patch: Pair = 1,
        offset: Pair = 0,
    ) -> None:
        super().__init__()
        self.kernel_size, self.patch_size, self.stride = kernel_size, patch_size, stride
        self.padding, self.dilation, self.dilation_patch = padding, dilation, dilation_patch
        self.offset = offset

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        """Maps two images `[N, C, H, W]` to their cost volume `[N, Ph, Pw, H', W']`."""
        window = (self.kernel_size, self.patch_size, self.stride, self.padding, self.dilation)
        return spatial_correlation_sample(input1, input2, *window, self.dilation_patch, self.offset)


class DeformConv2d(torch.nn.Module):
    """torchvision's layer of this name, with its arguments, parameters and initial values."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups != 0 or out_channels % groups != 0:
            raise ValueError(
                f"DeformConv2d: groups must divide in_channels {in_channels} and out_channels "
                f"{out_channels}, but is {groups}."
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.padding, self.dilation = (
            tuple(value) if isinstance(value, Sequence) else (value, value)
            for value in (kernel_size, stride, padding, dilation)
        )
        weight = torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        self.weight = torch.nn.Parameter(weight)
        self.bias = torch.nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the parameters uniformly within 1 / sqrt(n), where a filter has n weights."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """Calls `deform_conv2d`, which has the layouts of `offset` and `mask`."""
        window = (self.stride, self.padding, self.dilation)
        return deform_conv2d(input, offset, self.weight, self.bias, *window, mask)


class MultiScaleDeformableAttention(torch.nn.Module):
    """`deformable_attention`, called as the module of this name in `transformers` is."""

    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Sequence[tuple[int, int]],
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        """Gives `[N, Q, M * D]`. It reads the levels' sizes from the list, which spares a wait for
        a GPU, and needs neither `level_start_index` nor `im2col_step`.
        """
        shapes = value_spatial_shapes_list
        return deformable_attention(value, shapes, sampling_locations, attention_weights)

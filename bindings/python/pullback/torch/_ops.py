"""Each op's signature, and the shape and dtype of its results.

The body of each function is only that rule, for tensors without memory. `operator` puts the real
op in its place. Lengths may be symbolic, so a rule must not branch on them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _core
from ._batching import Batching
from ._evaluation import name_of_device
from ._modes import HALVES
from ._operator import operator
from ._schema import Levels, Pair, Size


def _promoted(*tensors: Tensor | None) -> torch.dtype:
    return functools.reduce(torch.promote_types, [x.dtype for x in tensors if x is not None])


def _sampled(shape: Sequence[int], coordinates: Tensor, *values: Tensor | None) -> Tensor:
    """Float32 coordinates do not promote 16-bit values."""
    dtypes = {x.dtype for x in values if x is not None}
    stays_half = coordinates.dtype == torch.float32 and len(dtypes) == 1 and dtypes <= set(HALVES)
    dtype = _promoted(*values) if stays_half else _promoted(coordinates, *values)
    return coordinates.new_empty(shape, dtype=dtype)


def _split(image: Tensor, data_format: str) -> tuple[int, int, Sequence[int]]:
    """The batch size, the channels, and the lengths of the other axes."""
    batch, *rest = image.shape
    if data_format == "channels_last":
        return batch, rest[-1], rest[:-1]
    return batch, rest[0], rest[1:]


def _joined(batch: int, channels: Any, space: Sequence[int], data_format: str) -> list[int]:
    is_last = data_format == "channels_last"
    return [batch, *space, *channels] if is_last else [batch, *channels, *space]


def _window_counts(space: Any, size: Any, stride: Any, padding: Any, dilation: Any) -> list[int]:
    axes = zip(space, size, stride, padding, dilation, strict=True)
    return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


# ---- Correlation ----


@operator(images=["input_a", "input_b"])
def correlation_cost(
    input_a: Tensor,
    input_b: Tensor,
    kernel_size: int,
    max_displacement: int,
    stride_1: int,
    stride_2: int,
    pad: int,
    data_format: str = "channels_last",
) -> Tensor:
    batch, _, space = _split(input_a, data_format)
    space = [(n + 2 * (pad - max_displacement) - kernel_size) // stride_1 + 1 for n in space]
    shape = _joined(batch, [(2 * (max_displacement // stride_2) + 1) ** 2], space, data_format)
    return input_a.new_empty(shape, dtype=_promoted(input_a, input_b))


@operator(images=["input1", "input2"], channel_axes=2)
def spatial_correlation_sample(
    input1: Tensor,
    input2: Tensor,
    kernel_size: Pair = 1,
    patch_size: Pair = 1,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    dilation_patch: Pair = 1,
    offset: Pair = 0,
    data_format: str = "channels_first",
) -> Tensor:
    batch, _, space = _split(input1, data_format)
    space = _window_counts(space, kernel_size, stride, padding, dilation)
    shape = _joined(batch, patch_size, space, data_format)
    return input1.new_empty(shape, dtype=_promoted(input1, input2))


# ---- Sampling ----


@operator(images=["data"])
def resampler(
    data: Tensor, warp: Tensor, boundary: str = "zeros", data_format: str = "channels_last"
) -> Tensor:
    batch, channels, _ = _split(data, data_format)
    return _sampled(_joined(batch, [channels], warp.shape[1:-1], data_format), warp, data)


@operator()
def resampler_grad(data: Tensor, warp: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    by_data = _sampled(data.shape, warp, data, grad_output)
    return by_data, warp.new_empty(warp.shape, dtype=_promoted(by_data, warp))


@operator(images=["values"])
def splat(values: Tensor, warp: Tensor, size: Size, data_format: str = "channels_last") -> Tensor:
    batch, channels, _ = _split(values, data_format)
    return _sampled(_joined(batch, [channels], size, data_format), warp, values)


@functools.wraps(_core.pixel_grid)
def _pixel_grid(size: Any, dtype: Any = None, device: Any = "cpu") -> _core.Tensor:
    dtype = str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype
    return _core.pixel_grid(size, dtype, name_of_device(device))


@operator(function=_pixel_grid, has_derivatives=False, batching=Batching(shapes_suffice=False))
def pixel_grid(
    size: Size, dtype: torch.dtype | None = None, device: torch.device | str = "cpu"
) -> Tensor:
    return torch.empty([*size, len(size)], dtype=dtype or torch.float32, device=device)


@operator(images=["input"], in_onnx=F.grid_sample)
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
    data_format: str = "channels_first",
) -> Tensor:
    batch, channels, _ = _split(input, data_format)
    return _sampled(_joined(batch, [channels], grid.shape[1:-1], data_format), grid, input)


@operator(in_onnx=F.affine_grid, batching=Batching(counted_in="size"))
def affine_grid(theta: Tensor, size: Size, align_corners: bool | None = False) -> Tensor:
    return theta.new_empty([theta.shape[0], *size[2:], len(size) - 2])


def _their_interpolate(input: Tensor, mode: str, align_corners: bool | None, **size: Any) -> Tensor:
    if mode.endswith("linear"):
        mode = "bilinear" if input.dim() == 4 else "trilinear"
    corners = None if mode == "nearest" else bool(align_corners)
    return F.interpolate(input, mode=mode, align_corners=corners, **size)


@operator(in_onnx=_their_interpolate)
def interpolate(
    input: Tensor,
    size: int | Size | None = None,
    mode: str = "bilinear",
    align_corners: bool | None = False,
    scale_factor: float | Sequence[float] | None = None,
) -> Tensor:
    batch, channels, space = _split(input, "channels_first")
    given: Any = scale_factor or size
    numbers = list(given) * (len(space) if len(given) == 1 else 1)
    if scale_factor:
        numbers = [torch.sym_int(n * factor) for n, factor in zip(space, numbers, strict=True)]
    return input.new_empty([batch, channels, *numbers])


# ---- Lookups ----


def _windows(coords: Tensor, num_levels: int, radius: int, *maps: Tensor) -> Tensor:
    batch, axes, height, width = coords.shape
    points = (2 * radius + 1) ** int(axes)
    return _sampled([batch, num_levels * points, height, width], coords, *maps)


@operator()
def correlation_lookup(
    fmap1: Tensor, fmap2: Tensor, coords: Tensor, num_levels: int = 4, radius: int = 4
) -> Tensor:
    return _windows(coords, num_levels, radius, fmap1, fmap2)


@operator(function=_core._lookup_in_levels)
def lookup_in_levels(
    fmap1: Tensor, levels: Tensor, coords: Tensor, num_levels: int, radius: int
) -> Tensor:
    return _windows(coords, num_levels, radius, fmap1, levels)


@operator(batching=Batching(shared=["shapes"], shapes_suffice=False))
def deformable_attention(
    value: Tensor, shapes: Levels, locations: Tensor, weights: Tensor
) -> Tensor:
    batch, _, heads, channels = value.shape
    points = (batch, locations.shape[1], heads, shapes.shape[0], locations.shape[-2])
    if locations.shape != (*points, 2) or weights.shape != points:
        raise ValueError(
            f"deformable_attention: for value [N, S, M, D] = {list(value.shape)} and L = "
            f"{shapes.shape[0]} levels, locations must be [N, Q, M, L, P, 2] and weights "
            f"[N, Q, M, L, P], but they are {list(locations.shape)} and {list(weights.shape)}."
        )
    return _sampled([batch, locations.shape[1], heads * channels], locations, value, weights)


_AS_GROUPS = {"input": 1, "offset": 1, "mask": 1, "weight": 0, "bias": 0, "result": 1}


@operator(batching=Batching(shared=["weight", "bias"], groups=_AS_GROUPS))
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    shape = [input.shape[0], weight.shape[0], *offset.shape[2:]]
    return _sampled(shape, offset, input, weight, bias, mask)


# ---- Point clouds ----

_FLEX = Batching(shared=["theta", "bias"], groups={"theta": 2, "bias": 1, "result": 1})


def _convolved(features: Tensor, position: Tensor, theta: Tensor, bias: Tensor) -> Tensor:
    shape = [features.shape[0], theta.shape[2], features.shape[2]]
    return features.new_empty(shape, dtype=_promoted(features, position, theta, bias))


@operator(batching=_FLEX)
def flex_convolution(
    features: Tensor, position: Tensor, neighborhood: Tensor, theta: Tensor, bias: Tensor
) -> Tensor:
    return _convolved(features, position, theta, bias)


@operator(batching=_FLEX)
def flex_convolution_transpose(
    features: Tensor, position: Tensor, neighborhood: Tensor, theta: Tensor, bias: Tensor
) -> Tensor:
    return _convolved(features, position, theta, bias)


@operator()
def flex_pooling(features: Tensor, neighborhood: Tensor) -> tuple[Tensor, Tensor]:
    return features.new_empty(features.shape), features.new_empty(features.shape, dtype=torch.int32)


@operator(has_derivatives=False)
def knn(position: Tensor, k: int, queries: Tensor | None = None) -> tuple[Tensor, Tensor]:
    centres = position if queries is None else queries
    ids = position.new_empty([position.shape[0], k, centres.shape[2]], dtype=torch.int32)
    dtypes = [x.dtype if x.is_floating_point() else torch.float32 for x in (position, centres)]
    return ids, ids.new_empty(ids.shape, dtype=torch.promote_types(*dtypes))


# ---- Local response normalisation ----


@operator(batching=Batching(is_optional=True))
def lrn(
    input: Tensor, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Tensor:
    return input.new_empty(input.shape)


@operator(batching=Batching(is_optional=True))
def lrn_grad(
    grads: Tensor,
    input: Tensor,
    output: Tensor,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
) -> Tensor:
    return input.new_empty(input.shape, dtype=_promoted(grads, input, output))


@operator(images=["input"], in_onnx=F.local_response_norm)
def local_response_norm(
    input: Tensor,
    size: int,
    alpha: float = 0.0001,
    beta: float = 0.75,
    k: float = 1.0,
    data_format: str = "channels_first",
) -> Tensor:
    return input.new_empty(input.shape)

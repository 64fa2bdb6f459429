"""A call of each op of pullback.torch, at any size, for the tests of the bridge."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import pullback.torch as pbt

needs_operators = pytest.mark.skipif(torch.__version__ < "2.5", reason="ops only run eagerly")


class Case(NamedTuple):
    """`f` takes float tensors of the shapes that `shapes(batch, length)` gives."""

    f: Callable
    shapes: Callable

    def draw(self, batch=2, length=4, dtype=torch.float64, requires_grad=True, device="cpu"):
        shapes = self.shapes(batch, length)
        xs = [torch.rand(shape, dtype=dtype, device=device) for shape in shapes]
        return [x.requires_grad_(requires_grad) for x in xs]


def neighbours(features):
    """Each point, and two others."""
    batch, _, points = features.shape
    steps = torch.arange(3, device=features.device)[:, None]
    return ((torch.arange(points, device=features.device) + steps) % points).expand(batch, -1, -1)


def flex(op):
    return Case(
        lambda x, position, theta, bias: op(x, position, neighbours(x), theta, bias),
        lambda n, w: [(n, 2, w), (n, 3, w), (3, 2, 3), (2, 3)],
    )


def flat(results):
    return torch.cat([y.flatten(1) for y in results], 1)


def pyramid(a, b, coords):
    look_up = pbt.CorrelationPyramid(a, b, num_levels=2, radius=1)
    return flat([look_up(coords), look_up(2 * coords[:, :1])])


CASES = {
    "affine_grid": Case(
        lambda theta, x: pbt.affine_grid(theta, x.shape) * x[:, 0, :, :, None],
        lambda n, w: [(n, 2, 3), (n, 1, 3, w)],
    ),
    "correlation_cost": Case(
        lambda a, b: pbt.correlation_cost(a, b, 1, 1, 2, 1, 1), lambda n, w: [(n, 3, w, 2)] * 2
    ),
    "correlation_lookup": Case(
        lambda a, b, coords: pbt.correlation_lookup(a, b, coords, 2, radius=1),
        lambda n, w: [(n, 2, 2, w)] * 3,
    ),
    "CorrelationPyramid": Case(pyramid, lambda n, w: [(n, 2, 2, w)] * 3),
    "deform_conv2d": Case(
        lambda *xs: pbt.deform_conv2d(*xs[:4], stride=(2, 1), mask=xs[4]),
        lambda n, w: [(n, 2, 3, w), (n, 8, 1, w - 1), (2, 1, 2, 2), (2,), (n, 4, 1, w - 1)],
    ),
    "deformable_attention": Case(
        lambda value, *xs: pbt.deformable_attention(value, [(1, value.shape[1] - 1), (1, 1)], *xs),
        lambda n, w: [(n, w, 2, 2), (n, 3, 2, 2, 1, 2), (n, 3, 2, 2, 1)],
    ),
    "flex_convolution": flex(pbt.flex_convolution),
    "flex_convolution_transpose": flex(pbt.flex_convolution_transpose),
    "flex_pooling": Case(lambda x: pbt.flex_pooling(x, neighbours(x))[0], lambda n, w: [(n, 2, w)]),
    "grid_sample": Case(
        lambda x, grid: pbt.grid_sample(x, grid, "bicubic", padding_mode="reflection"),
        lambda n, w: [(n, 2, 3, w), (n, 2, w - 1, 2)],
    ),
    "interpolate": Case(
        lambda x: flat(
            [pbt.interpolate(x, (2, x.shape[3] + 1)), pbt.interpolate(x, scale_factor=1.5)]
        ),
        lambda n, w: [(n, 2, 3, w)],
    ),
    "knn": Case(
        lambda x: x[:, :2].gather(2, pbt.knn(x, 2)[0].long()) ** 2, lambda n, w: [(n, 3, w)]
    ),
    "local_response_norm": Case(
        lambda x: pbt.local_response_norm(x, 2, 0.5), lambda n, w: [(n, w, 2)]
    ),
    "lrn": Case(lambda x: pbt.lrn(x, 1), lambda n, w: [(n, w)]),
    "lrn_grad": Case(lambda *xs: pbt.lrn_grad(*xs, 1), lambda n, w: [(n, w)] * 3),
    "pixel_grid": Case(
        lambda x: x * pbt.pixel_grid(x.shape[1:3], x.dtype, x.device), lambda n, w: [(n, 3, w, 2)]
    ),
    "resampler": Case(pbt.resampler, lambda n, w: [(n, 3, w, 2), (n, w, 2)]),
    "resampler_grad": Case(
        lambda *xs: flat(pbt.resampler_grad(*xs)), lambda n, w: [(n, 3, w, 2), (n, w, 2), (n, w, 2)]
    ),
    "spatial_correlation_sample": Case(
        lambda a, b: pbt.spatial_correlation_sample(a, b, (1, 2), [1, 3], padding=1),
        lambda n, w: [(n, 2, 3, w)] * 2,
    ),
    "splat": Case(
        lambda x, warp: pbt.splat(x, warp, (2, x.shape[1])), lambda n, w: [(n, w, 3), (n, w, 2)]
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def with_gradients(f, xs):
    """The result, and the gradients of a loss that weighs every element differently."""
    y = f(*xs)
    weights = torch.arange(y.numel(), dtype=y.dtype, device=y.device).reshape(y.shape).cos()
    return y, torch.autograd.grad((y * weights).sum(), xs)


class AsModule(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, *xs):
        return self.f(*xs)

"""Convolution and pooling of images and volumes against PyTorch, in value and gradient."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb

SEEDS = range(60)


def sizes(rng, axes, low, high):
    return tuple(rng.integers(low, high + 1, axes).tolist())


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def images(rng, channels, size):
    return rng.normal(size=(*one_of(rng, (), (1,), (3,)), channels, *size))


def compare(name, arrays, options, device):
    ours = [pb.tensor(x, device=device, requires_grad=True) for x in arrays]
    theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
    got, wanted = getattr(pb, name)(*ours, **options), getattr(F, name)(*theirs, **options)
    cotangent = np.random.default_rng(0).normal(size=wanted.shape)
    got.backward(pb.tensor(cotangent, device=device))
    wanted.backward(torch.tensor(cotangent))
    results = [(got, wanted.detach())] + [
        (a.grad, b.grad) for a, b in zip(ours, theirs, strict=True)
    ]
    call = f"{name} of {[x.shape for x in arrays]} with {options}"
    for a, b in results:
        np.testing.assert_allclose(a.numpy(), b.numpy(), 0, 1e-11, err_msg=call, strict=True)


def convolution_arguments(rng, axes, transposed):
    groups = one_of(rng, 1, 1, 2, 5)
    c_in, c_out = one_of(rng, (1, 1), (1, 3), sizes(rng, 2, 1, 11), sizes(rng, 2, 1, 11))
    kernel = one_of(rng, (1,) * axes, (3,) * axes, sizes(rng, axes, 1, 4), sizes(rng, axes, 1, 4))
    options = {
        "stride": one_of(rng, 1, 2, sizes(rng, axes, 1, 3)),
        "padding": one_of(rng, 0, 1, sizes(rng, axes, 0, 3)),
        "dilation": one_of(rng, 1, sizes(rng, axes, 1, 2)),
        "groups": groups,
    }
    channels = (groups * c_in, c_out) if transposed else (groups * c_out, c_in)
    arrays = [
        images(rng, groups * c_in, sizes(rng, axes, 7, 20 if axes == 2 else 8)),
        rng.normal(size=channels + kernel),
        rng.normal(size=groups * c_out),
    ]
    return arrays[: one_of(rng, 2, 3, 3)], options


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("axes", [2, 3])
def test_convolution(axes, device):
    for rng in map(np.random.default_rng, SEEDS):
        arrays, options = convolution_arguments(rng, axes, transposed=False)
        options |= one_of(rng, {}, {}, {"padding": "valid"}, {"padding": "same", "stride": 1})
        compare(f"conv{axes}d", arrays, options, device)


@pytest.mark.parametrize("axes", [2, 3])
def test_transposed_convolution(axes, device):
    for rng in map(np.random.default_rng, SEEDS):
        arrays, options = convolution_arguments(rng, axes, transposed=True)
        strides = np.broadcast_to(options["stride"], axes)
        options["output_padding"] = tuple(rng.integers(strides).tolist())
        compare(f"conv_transpose{axes}d", arrays, options, device)


@pytest.mark.parametrize("name", ["max_pool2d", "max_pool3d", "avg_pool2d", "avg_pool3d"])
def test_pooling(name, device):
    axes = int(name[-2])
    for rng in map(np.random.default_rng, SEEDS):
        kernel = one_of(rng, (2,) * axes, sizes(rng, axes, 1, 4))
        options = {
            "kernel_size": kernel,
            "stride": one_of(rng, None, 1, sizes(rng, axes, 1, 3)),
            "padding": tuple(int(rng.integers(taps // 2 + 1)) for taps in kernel),
        }
        if name.startswith("max"):
            options["dilation"] = one_of(rng, 1, sizes(rng, axes, 1, 2))
        x = images(rng, one_of(rng, 1, 3, 9), sizes(rng, axes, 7, 90 if axes == 2 else 20))
        compare(name, [np.round(x)], options, device)  # Rounding makes many ties.


@pytest.mark.parametrize("name", ["max_pool3d", "avg_pool3d"])
@pytest.mark.parametrize("kernel", [(3, 4, 5), (1, 4, 5), (3, 1, 1)])
def test_pooling_over_whole_axes(name, kernel, device):
    x = np.random.default_rng(0).normal(size=(2, 3, 3, 4, 5))
    compare(name, [x], {"kernel_size": kernel}, device)


def test_max_pooling_of_infinities_and_nan(device):
    x = np.full((1, 2, 2, 6), -np.inf)
    x[0, 1, 0, 3], x[0, 0, 0, 4], x[0, 0, 1, 5] = np.inf, np.inf, np.nan
    compare("max_pool3d", [x], {"kernel_size": 2}, device)


def test_transposed_convolution_takes_its_arguments_in_pytorchs_order():
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(1, 6, 4, 4)), rng.normal(size=(6, 1, 2, 2))
    options = (None, 2, 0, 1, 2, 3)
    wanted = F.conv_transpose2d(*map(torch.tensor, arrays), *options)
    np.testing.assert_allclose(pb.conv_transpose2d(*arrays, *options).numpy(), wanted, 0, 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "full"}, "conv3d: padding must be 'same', 'valid' or numbers, but is 'full'"),
        ({"stride": (1, 2)}, r"conv3d: stride must be an integer or a \(d, h, w\) triple"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        pb.conv3d(np.zeros((1, 2, 2, 2)), np.zeros((1, 1, 1, 1, 1)), **options)

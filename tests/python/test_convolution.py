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


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((3, 4, 7, 7), (5, 4, 7, 7), {}),
        ((2, 2, 20, 300), (6, 1, 3, 300), {"groups": 2}),
        ((2, 3, 48, 32), (70, 3, 16, 16), {"stride": 16}),
        ((2, 1, 230, 240), (1, 1, 115, 120), {"dilation": 2, "padding": 1}),
        ((2, 2, 9, 10, 11), (3, 2, 9, 8, 9), {"stride": (1, 2, 1)}),
    ],
)
def test_windows_that_are_large_beside_the_output(image, weight, options, device):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=image), rng.normal(size=weight) / 10]
    compare(f"conv{len(image) - 2}d", arrays, options, device)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_weight_that_is_not_finite_reaches_only_the_pixels_under_it(value, stride, device):
    weight = np.ones((16, 16, 3, 3), np.float32)
    weight[0, 0, 0, 0] = value
    x = pb.ones((1, 16, 24, 24), device=device, requires_grad=True)
    y = pb.conv2d(x, pb.tensor(weight, device=device), stride=stride)
    expected = np.zeros(x.shape, np.float32)
    span = y.shape[-1] * stride
    for i, j in np.ndindex(3, 3):
        taps = weight[:, :, i, j].sum(0)[:, None, None]
        expected[0, :, i : i + span : stride, j : j + span : stride] += taps
    np.testing.assert_array_equal(pb.gradients(y.sum(), [x])[0].numpy(), expected)


@pytest.mark.parametrize("groups", [1, 2])
def test_an_infinite_weight_on_the_padding_gives_nan(groups, device):
    weight = pb.full((2, 2 // groups, 3, 3), np.inf, device=device)
    y = pb.conv2d(pb.ones((1, 2, 2, 2), device=device), weight, padding=1, groups=groups)
    assert np.isnan(y.numpy()).all()

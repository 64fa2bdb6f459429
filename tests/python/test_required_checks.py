"""The checks that the geometric ops are required to pass, to stand in for the originals.

They come from TensorFlow Addons, XLA, Flex-Convolution and Paddle.
"""

import itertools

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_allclose_by_dtype, check_grad, compute_gradient

FORMATS = ["channels_first", "channels_last"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
FLOWNET = {"kernel_size": 1, "max_displacement": 2, "stride_1": 1, "stride_2": 2, "pad": 4}


def numbers(words, shape):
    return np.array(words.split(), np.float64).reshape(shape)


def laid_out(nchw, data_format, device):
    array = nchw if data_format == "channels_first" else nchw.transpose(0, 2, 3, 1)
    return pb.tensor(array, pb.float32, device)


# ---- Correlation ----


@pytest.mark.parametrize("data_format", FORMATS)
def test_correlation_zeros(data_format, device):
    a = numbers(
        "0 -6 9 5 1 -5 10 3 2 -4 11 1  3 -3 12 -1 4 -2 13 -3 5 -1 14 -5 "
        "6 0 15 -7 7 1 16 -9 8 2 17 -11  9 3 18 -13 10 4 19 -15 11 5 20 -17",
        (2, 2, 3, 4),
    )
    b = a.transpose(2, 3, 0, 1).reshape(a.shape)
    inputs = [laid_out(x, data_format, device) for x in (a, b)]
    out = pb.correlation_cost(*inputs, **FLOWNET, data_format=data_format).numpy()
    out = out if data_format == "channels_first" else out.transpose(0, 3, 1, 2)
    assert out.shape == (2, 9, 7, 8)
    assert (out == 0).sum((1, 2, 3)).tolist() == [464, 464]
    assert (out == 0).sum((2, 3)).tolist() == [[54, 52, 54, 50, 44, 50, 54, 52, 54]] * 2


@pytest.mark.parametrize("data_format", FORMATS)
def test_correlation_gradient(data_format, device):
    rng = np.random.default_rng(0)
    inputs = [laid_out(rng.normal(size=(2, 3, 5, 6)), data_format, device) for _ in "ab"]
    theoretical, numerical = compute_gradient(
        lambda a, b: pb.correlation_cost(a, b, **FLOWNET, data_format=data_format), inputs
    )
    for got, wanted in zip(theoretical, numerical, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("data_format", FORMATS)
def test_correlation_layer(data_format, device):
    x = laid_out(np.ones((2, 3, 5, 6)), data_format, device)
    layer = pb.nn.CorrelationCost(**FLOWNET, data_format=data_format)
    out = layer([x, x])
    assert out.dtype == pb.float32
    assert layer.compute_output_shape([x.shape, x.shape]) == [out.shape]
    assert layer.compute_output_shape([(None, *x.shape[1:])] * 2) == [(None, *out.shape[1:])]


# ---- Resampler ----


def noisy_identity(rng, batch, height, width):
    grid = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)
    return grid + rng.normal(size=(batch, height, width, 2))


def bilinear(data, warp):
    out = np.zeros((*warp.shape[:-1], data.shape[-1]))
    for place in np.ndindex(warp.shape[:-1]):
        x, y = warp[place]
        for row, column in np.ndindex(data.shape[1:3]):
            weight = max(0, 1 - abs(x - column)) * max(0, 1 - abs(y - row))
            out[place] += weight * data[place[0], row, column]
    return out


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_resampler_forward(dtype, device):
    rng = np.random.default_rng(1)
    data = rng.random((10, 9, 7, 5)).astype(dtype)
    warp = noisy_identity(rng, 10, 8, 4).astype(dtype)
    out = pb.resampler(pb.tensor(data, device=device), warp)
    assert out.dtype == dtype
    wanted = bilinear(data.astype("float64"), warp.astype("float64"))
    assert_allclose_by_dtype(out, wanted, half_rtol=5e-3, half_atol=5e-3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_resampler_backward(dtype, device):
    # Differences taken in float32 miss 5e-5 by rounding alone for about one seed in ten.
    rng = np.random.default_rng(2)
    data, warp = rng.random((3, 4, 5, 3)), noisy_identity(rng, 3, 6, 2)
    warp += 0.05 * (abs(warp - warp.round()) < 0.02)  # keeps each step on one side of a kink
    inputs = [pb.tensor(x, dtype, device) for x in (data, warp)]
    theoretical, own = compute_gradient(pb.resampler, inputs)
    _, exact = compute_gradient(pb.resampler, [x.astype(pb.float64) for x in inputs])
    for numerical in [exact, own] if device != "cpu" and dtype != "float16" else [exact]:
        for got, wanted in zip(theoretical, numerical, strict=True):
            assert_allclose_by_dtype(got, wanted, float_rtol=5e-5, float_atol=5e-5)


TWELVE = "0 5 13 54 135 226 37 8 234 90 255 1 "
SQUARE = numbers("10 5 13 54", (1, 2, 2, 1))
CORNERS = ".12 .28 .18 .42"
# data, warp, the forward with "interior" and by default, grad_data per channel, grad_warp
FIXED = [
    (numbers("0 5 13 54", (1, 2, 2, 1)), [[0.7, 0.6]], "26.42", None, CORNERS, "26.6 38.2"),
    (numbers(TWELVE, (1, 2, 2, 3)), [[0.7, 0.6]], "59.58 146.94 107.38", None, CORNERS, "199 30"),
    (
        numbers((TWELVE + "30 105 2 40 115 3 50 125 4 60 135 5 70 145 6 ") * 2, (2, 3, 3, 3)),
        [[[0.7, 0.6], [1, 0.7]], [[0.9, 1.2], [1.3, 1.6]]],
        "43.92 128.4 65.86 37.2 114 69.2 40.6 122.8 2.5 51 126 4.1",
        None,
        ".12 .58 0 .18 1.12 0 0 0 0  0 0 0 .08 1 .12 .02 .6 .18",
        "33.4 -96.2 -26.1 -278 -163 40 21 63",
    ),
    (SQUARE, [[[-1, -1], [0.7, 0.6]]], "0 27.62", None, CORNERS, "0 0 22.6 35.2"),
    (SQUARE, [[[-1, 0.1], [0.7, 0.6]]], "0 27.62", None, CORNERS, "0 0 22.6 35.2"),
    (SQUARE, [[[-0.1, 0.1], [1.2, 2.1]]], "0 0", "9.27 0", ".81 0 .09 0", "10.3 2.7 0 0"),
    (
        SQUARE,
        [[[0.1, -0.1], [1.2, 0.1]]],
        "0 0",
        "8.55 7.92",
        ".81 .81 0 .08",
        "-4.5 9.5 -9.9 39.2",
    ),
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("row", FIXED, ids=range(len(FIXED)))
def test_resampler_fixed_values(row, dtype, device):
    data, warp = (pb.tensor(x, dtype, device) for x in row[:2])
    interior, default, by_data, by_warp = row[2:]
    halves = {"half_rtol": 1e-2, "bfloat16_rtol": 3e-2}
    for boundary, words in [("interior", interior), ("zeros", default or interior)]:
        out = pb.resampler(data, warp, boundary)
        assert_allclose_by_dtype(out, numbers(words, out.shape), rtol=5e-3, **halves)
    grad_data, grad_warp = pb.resampler_grad(data, warp, pb.ones_like(out))
    wanted = np.broadcast_to(numbers(by_data, (*data.shape[:3], 1)), data.shape)
    assert_allclose_by_dtype(grad_data, wanted, **halves)
    assert_allclose_by_dtype(grad_warp, numbers(by_warp, warp.shape), **halves)


# ---- Flex pooling ----


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_flex_pooling_agrees_with_the_cpu_and_numpy(dtype, device):
    rng = np.random.default_rng(3)
    features, cotangent = rng.normal(size=(2, 2, 2, 32)).astype(dtype)
    position = rng.normal(size=(2, 3, 32))
    distances = np.linalg.norm(position[..., None] - position[:, :, None], axis=1)
    neighborhood = distances.argsort(1)[:, :4]
    winner, gradient = np.zeros(features.shape, int), np.zeros(features.shape)
    for b, d, n in np.ndindex(features.shape):
        winner[b, d, n] = max(neighborhood[b, :, n], key=features[b, d].__getitem__)
        gradient[b, d, winner[b, d, n]] += cotangent[b, d, n]

    runs = [(np.take_along_axis(features, winner, 2), winner, gradient)]
    for place in ("cpu", device):
        x = pb.tensor(features, device=place, requires_grad=True)
        output, ids = pb.flex_pooling(x, neighborhood)
        output.backward(cotangent)
        runs.append((output.numpy(), ids.numpy(), x.grad.numpy()))
    for first, second in itertools.pairwise(runs):
        for a, b in zip(first, second, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-6)


def test_flex_pooling_gradient_goes_to_the_winner(device):
    x = pb.tensor([[[1.0, 2, 5, 3]]], device=device, requires_grad=True)
    neighborhood = (np.arange(4)[:, None] + np.arange(4))[None] % 4
    pb.flex_pooling(x, neighborhood)[0].sum().backward()
    assert x.grad.tolist() == [[[0, 0, 4, 0]]]


# ---- Affine grid ----

SIZES = [(17, 2, 5, 7), (20, 2, 5, 7), (25, 2, 5, 6), (20, 1, 2, 5, 7), (25, 1, 2, 5, 6)]


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_affine_grid(size, aligned, as_tensor, device):
    dims = len(size) - 2
    values = np.random.default_rng(4).integers(1, 3, (size[0], dims, dims + 1))
    theta = pb.tensor(values, pb.float32, device)
    given = pb.tensor(size, pb.int32, device) if as_tensor else list(size)

    def f(theta, size=given):
        return pb.affine_grid(theta, size, align_corners=aligned)

    axes = [np.linspace(-1, 1, n) * (1 if aligned else (n - 1) / n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size[2:])], -1)
    wanted = np.einsum("nij,...j->n...i", values, points)
    np.testing.assert_allclose(f(theta).numpy(), wanted, rtol=0, atol=1e-5)
    check_grad(f, {"theta": theta, "size": given}, ["theta"], no_grad_set={"size"})
    assert pb.gradcheck(f, [theta])


def test_affine_grid_refuses_an_empty_size(device):
    with pytest.raises(ValueError, match=r"affine_grid.*size"):
        pb.affine_grid(pb.ones((1, 2, 3), device=device), pb.zeros(0, pb.int32, device))


# ---- LRN ----


def window_sums(x, radius):
    windows = [x[..., max(0, j - radius) : j + radius + 1] for j in range(x.shape[-1])]
    return np.stack([window.sum(-1) for window in windows], -1)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_lrn_forward(dtype, seed, device):
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(1, 16, 3), rng.integers(2, 17))
    radius, bias, (alpha, beta) = rng.integers(1, shape[-1]), 1 + rng.random(), 2 * rng.random(2)
    x = pb.tensor(rng.random(shape), dtype, device)
    out = pb.lrn(x, radius, bias, alpha, beta)
    exact = x.numpy().astype("float64")
    wanted = exact / (bias + alpha * window_sums(exact**2, radius)) ** beta
    assert out.dtype == dtype
    assert abs(out.numpy().astype("float64") - wanted).max() < (
        1e-4 if dtype == "float32" else 1e-2
    )


@pytest.mark.parametrize("radius", [1, 2, 3])
@pytest.mark.parametrize(
    ("dtype", "rtol", "atol"), [("float32", 1e-3, 1e-6), ("float16", 1e-2, 2e-3)]
)
def test_lrn_grad(dtype, rtol, atol, radius, device):
    rng = np.random.default_rng(radius)
    bias, (alpha, beta) = 1 + rng.random(), rng.random(2)
    x = np.arange(1.0, 25).reshape(1, 2, 3, 4)
    s = bias + alpha * window_sums(x**2, radius)
    formula = x * s**-beta - 2 * alpha * beta * x * window_sums(x * x / s, radius)
    on_cpu, on_device = (
        pb.lrn_grad(*[pb.tensor(x, dtype, place)] * 3, radius, bias, alpha, beta).numpy()
        for place in ("cpu", device)
    )
    np.testing.assert_allclose(on_cpu, formula, rtol=rtol, atol=atol)
    np.testing.assert_allclose(on_device, on_cpu, rtol=rtol, atol=atol)

"""Flex convolution at the shapes that cut its work in different ways, against its formula."""

import numpy as np
import pytest
import torch

import pullback as pb

# batch, input channels, output channels, points, neighbours, dimensions
SHAPES = {
    "five coordinates": (1, 9, 8, 8000, 4, 5),
    "many_small_clouds": (37, 6, 5, 9, 3, 3),
    "several_partial_sums": (1, 3, 2, 26_000, 2, 3),
    "deep_products": (1, 70, 100, 250, 3, 3),
    "threads_split_channels": (1, 96, 3, 1300, 4, 3),
    "threads_split_points": (1, 37, 35, 5000, 2, 2),
    "two_groups_of_moments": (2, 9, 4, 500, 11, 4),
}


def reference(features, position, theta, bias, ids, transposed):
    def at(x, index):
        return x.gather(2, index[:, None].expand(-1, x.shape[1], -1))

    out, centre = 0, ids[:, 0]
    for j in ids.unbind(1):
        x = at(features, centre if transposed else j)
        offset = at(position, j) - at(position, centre)
        term = torch.einsum("bpon,bpn->bon", torch.einsum("bcn,pco->bpon", x, theta), offset)
        term = term + torch.einsum("bcn,co->bon", x, bias)
        if transposed:
            term = torch.zeros_like(term).scatter_add(2, j[:, None].expand_as(term), term)
        out = out + term
    return out


def value_and_gradients(op, arrays, ids, cotangent, device):
    xs = [pb.tensor(x, device=device, requires_grad=True) for x in arrays]
    y = op(*xs[:2], pb.tensor(ids, device=device), *xs[2:])
    (y * pb.tensor(cotangent, device=device)).sum().backward()
    return [y.numpy(), *(x.grad.numpy() for x in xs)]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", SHAPES)
def test_values_and_gradients_on_any_number_of_threads(name, transposed, device):
    batch, d_in, d_out, points, k, dims = SHAPES[name]
    rng = np.random.default_rng(0)
    shapes = [(batch, d_in, points), (batch, dims, points), (dims, d_in, d_out), (d_in, d_out)]
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    ids = rng.integers(points, size=(batch, k, points))
    cotangent = rng.standard_normal((batch, d_out, points), np.float32)
    xs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    y = reference(*xs, torch.tensor(ids), transposed)
    wanted = [y.detach(), *torch.autograd.grad(y, xs, torch.tensor(cotangent).double())]

    op = pb.flex_convolution_transpose if transposed else pb.flex_convolution
    threads, runs = pb.get_num_threads(), []
    try:
        for count in (1, 3) if device == "cpu" else (threads,):
            pb.set_num_threads(count)
            runs.append(value_and_gradients(op, arrays, ids, cotangent, device))
    finally:
        pb.set_num_threads(threads)
    for first, last, expected in zip(runs[0], runs[-1], wanted, strict=True):
        np.testing.assert_allclose(first, expected, rtol=0, atol=1e-5 * expected.abs().max().item())
        assert np.array_equal(first, last)


@pytest.mark.parametrize("channels", [3, 5, 17])
def test_a_nan_stays_with_the_points_that_read_it(channels, device):
    features, cotangent = np.ones((2, 1, channels, 6), np.float32)
    features[0, 0, 2] = cotangent[0, 0, 4] = np.nan
    position = np.zeros((1, 3, 6), np.float32)
    weights = np.ones((4, channels, channels), np.float32)
    arrays, ids = [features, position, weights[:3], weights[3]], np.arange(6).reshape(1, 1, 6)
    y, gradient, *_ = value_and_gradients(pb.flex_convolution, arrays, ids, cotangent, device)
    assert np.isnan(y[0]).tolist() == [[n == 2 for n in range(6)]] * channels
    assert np.isnan(gradient[0]).tolist() == [[n == 4 for n in range(6)]] * channels


def test_the_tape_keeps_no_moments(device):
    features = pb.tensor(np.ones((1, 16, 1000), np.float32), device=device, requires_grad=True)
    position = pb.ones((1, 3, 1000), device=device)
    ids = pb.zeros((1, 2, 1000), dtype=pb.int32, device=device)
    theta = pb.tensor(np.ones((3, 16, 1), np.float32), device=device, requires_grad=True)
    before = pb.live_bytes()
    y = pb.flex_convolution(features, position, ids, theta, theta[0])
    assert y.requires_grad
    assert pb.live_bytes() - before < 4 * 16 * 1000  # less than one copy of the features

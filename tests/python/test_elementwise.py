"""The activations, angles and floored division, against PyTorch in value and two derivatives."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb


def check_against_torch(ours, theirs, arrays, device):
    xs = [pb.tensor(a, device=device, requires_grad=True) for a in arrays]
    ts = [torch.tensor(a, requires_grad=True) for a in arrays]
    got, expected = [ours(*xs)], [theirs(*ts)]
    for _ in range(2):
        # The cubes keep each order dependent on every input, and the cotangents on the inputs.
        loss = pb.sum(got[-1] ** 3) + sum(pb.sum(x**3) for x in xs)
        got += pb.gradients(loss, xs, create_graph=True)
        loss = (expected[-1] ** 3).sum() + sum((t**3).sum() for t in ts)
        expected += torch.autograd.grad(loss, ts, create_graph=True)
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a.to("cpu").tolist(), b.tolist(), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gelu", {}),
        ("gelu", {"approximate": "tanh"}),
        ("silu", {}),
        ("softplus", {}),
        ("softplus", {"beta": 2.5, "threshold": 3}),
        ("softplus", {"beta": -0.5}),
        ("leaky_relu", {"negative_slope": -0.3}),
    ],
)
def test_activations(name, options, device):
    x = np.append(3 * np.random.default_rng(0).normal(size=50), [0, 25, -25])
    check_against_torch(
        lambda x: getattr(pb, name)(x, **options),
        lambda x: getattr(F, name)(x, **options),
        [x],
        device,
    )


def test_acos(device):
    check_against_torch(pb.acos, torch.acos, [np.linspace(-0.99, 0.99, 20)], device)


@pytest.mark.parametrize("name", ["atan2", "remainder"])
def test_two_operands(name, device):
    rng = np.random.default_rng(0)
    arrays = [3 * rng.normal(size=(4, 9)), rng.normal(size=9)]
    check_against_torch(getattr(pb, name), getattr(torch, name), arrays, device)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_floored_division_is_numpys(name, dtype, device):
    # Tenths make many quotients round to a whole number that the exact one does not reach.
    step = 0.1 if np.issubdtype(dtype, np.floating) else 1
    a = (np.arange(-40, 41) * step).astype(dtype)[:, None]
    b = a[a != 0]
    got = getattr(pb, name)(pb.tensor(a, device=device), pb.tensor(b, device=device))
    assert got.to("cpu").numpy().tobytes() == getattr(np, name)(a, b).tobytes()


def test_isnan_takes_every_dtype(device):
    x = pb.tensor([0.0, np.nan, np.inf], device=device)
    assert pb.isnan(pb.astype(x, pb.float16)).tolist() == [False, True, False]
    assert pb.isnan(pb.astype(x, pb.int64)).tolist() == [False] * 3


def test_an_unknown_approximation_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"gelu.*'none', 'tanh'"):
        pb.gelu(pb.ones(2), approximate="sigmoid")


def test_the_tanh_gelu_is_straight_far_from_zero(device):
    slope = pb.grad(lambda x: pb.gelu(x, "tanh").sum())
    x = pb.tensor([-3e20, 3e38], device=device)
    assert pb.grad(lambda x: slope(x).sum())(x).tolist() == [0, 0]

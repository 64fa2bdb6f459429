"""`interpolate`'s modes and scale factors against PyTorch, and `knn`'s queries against NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb
import pullback.torch as pbt

MODES = [("nearest", 2), ("nearest", 3), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]


def value_and_gradient(x, cotangent, device, **options):
    ours = pb.tensor(x, device=device, requires_grad=True)
    y = pb.interpolate(ours, **options)
    (y * pb.tensor(cotangent, device=device)).sum().backward()
    return y.numpy(), ours.grad.numpy()


@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_scale_factors_match_pytorch(mode, rank, device):
    rng = np.random.default_rng(0)
    factors = [0.5, 0.7, 1, 1.1, 1.5, 1.7, 2, 2.1, 2.5, 3]
    for trial in range(60):
        shape = [2, 3, *rng.integers(2, 12, rank)]
        shape[-1] += 130 * (trial % 5 == 0)  # PyTorch has another kernel for small images.
        x, other = rng.standard_normal((2, *shape), np.float32)
        factor = rng.choice(factors, rank).tolist() if trial % 2 else float(rng.choice(factors))
        options = {"mode": mode, "scale_factor": factor}
        if mode != "nearest":
            options["align_corners"] = trial % 3 == 0
        wanted, wanted_other = (F.interpolate(torch.tensor(a), **options) for a in (x, other))
        cotangent = rng.standard_normal(wanted.shape, np.float32)
        y, gradient = value_and_gradient(x, cotangent, device, **options)
        # PyTorch's positions are float32, which is coarse on the long axes.
        tolerance = 0 if mode == "nearest" else 2e-4
        np.testing.assert_allclose(y, wanted, rtol=0, atol=tolerance, err_msg=f"{shape} {options}")
        # For some factors PyTorch's gradient is not that of its result, so the adjoint is checked.
        expected = np.vdot(cotangent, wanted_other.double().numpy())
        assert np.vdot(gradient.astype(float), other) == pytest.approx(expected, abs=1e-2)


def test_nearest_rounds_as_pytorch_does(device):
    for length in (2, 14, 26, 41):
        row = np.arange(length, dtype=np.float32).reshape(1, 1, 1, -1)
        for size in range(1, 100):
            y = pb.interpolate(pb.tensor(row, device=device), (1, size), "nearest")
            assert np.array_equal(y.numpy(), F.interpolate(torch.tensor(row), (1, size)))


@pytest.mark.parametrize("shape", [(2, 3, 5, 7, 19), (1, 1, 3, 40, 1), (1, 5, 1, 1, 8)])
def test_doubling_a_volume_keeps_inf_and_nan_in_place(shape, device):
    rng = np.random.default_rng(0)

    def draw(lengths):
        odds = [0.32, 0.32, 0.32, 0.02, 0.02]
        return rng.choice(np.float32([1, -2, 5, np.inf, np.nan]), lengths, p=odds)

    x = torch.tensor(draw(shape), requires_grad=True)
    wanted = F.interpolate(x, scale_factor=2)
    cotangent = draw(wanted.shape)
    wanted.backward(torch.tensor(cotangent))
    options = {"scale_factor": 2, "mode": "nearest"}
    y, gradient = value_and_gradient(x.detach().numpy(), cotangent, device, **options)
    np.testing.assert_array_equal(y, wanted.detach())
    np.testing.assert_array_equal(gradient, x.grad)


def test_a_scale_factor_is_any_number_or_sequence():
    x = pb.ones((1, 1, 2, 3))
    for factor in (2, 2.0, np.float32(2), [2], (2, 2.1), np.array([2, 2])):
        assert pb.interpolate(x, scale_factor=factor).shape == (1, 1, 4, 6)
    assert pbt.interpolate(torch.ones(1, 1, 2, 3), scale_factor=(1, 2)).shape == (1, 1, 2, 6)
    with pytest.raises(TypeError, match="interpolate: scale_factor must be a number"):
        pb.interpolate(x, scale_factor="2")


@pytest.mark.parametrize("offset", [0, 1e3, 1e20])
@pytest.mark.parametrize("dtypes", [("float32", "float64"), ("int32", "float32")])
def test_knn_queries_inside_and_outside_the_cloud(offset, dtypes, device):
    rng = np.random.default_rng(0)
    position = (5 * rng.standard_normal((2, 3, 500))).astype(dtypes[0])
    queries = (5 * rng.standard_normal((2, 3, 40)) + offset).astype(dtypes[1])
    ids, distances = pb.knn(pb.tensor(position, device=device), 7, queries=queries)
    squares = np.square(position[..., None].astype(float) - queries[:, :, None]).sum(1)
    wanted = np.argsort(squares, 1, kind="stable")[:, :7]
    assert np.array_equal(ids.numpy(), wanted)
    assert distances.numpy().dtype == dtypes[1]
    np.testing.assert_allclose(
        distances.numpy(), np.take_along_axis(squares, wanted, 1) ** 0.5, 1e-6
    )


@pytest.mark.parametrize("scale", [1e-160, 1, 1e140])
@pytest.mark.parametrize("dims", [2, 3])
def test_knn_from_afar_is_exact_on_slanted_surfaces(dims, scale, device):
    rng = np.random.default_rng(0)
    normal = rng.standard_normal((dims, 600))
    lattice = rng.integers(-9, 10, (dims, 600))
    lattice[-1] = -lattice[:-1].sum(0)  # a plane, with many ties along its normal
    position = scale * np.stack([normal / np.linalg.norm(normal, axis=0), lattice])
    queries = scale * (rng.integers(-3, 4, (2, dims, 30)) + 10.0 ** rng.integers(1, 9, 30))
    ids, _ = pb.knn(pb.tensor(position, device=device), 5, queries)
    squares = np.square(position[..., None] - queries[:, :, None]).sum(1)
    assert np.array_equal(ids.numpy(), np.argsort(squares, 1, kind="stable")[:, :5])

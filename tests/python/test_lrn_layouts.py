"""local_response_norm against PyTorch, on shapes that reach each of the CPU kernel's layouts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb

# (shape, size), by the layout that they take with AVX2.
LAYOUTS = {
    "masked": ((70, 5, 1), 4),
    "padded rows": ((5, 70, 15), 5),
    "strips": ((2, 13, 2051), 12),
    "strips of a long axis": ((1, 2100, 17), 3),
    "streams": ((2, 7, 2051), 4),
    "streams with a narrow last strip": ((1, 1000, 263), 9),
    "streams shorter than their window": ((3, 2, 259), 7),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("shape", "size"), LAYOUTS.values(), ids=LAYOUTS)
def test_value_and_gradient(shape, size, dtype, device):
    x, g = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    ours = pb.tensor(x, device=device, requires_grad=True)
    theirs = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    y = pb.local_response_norm(ours, size, alpha=1.0)
    expected = F.local_response_norm(theirs, size, alpha=1.0)
    (gradient,) = pb.gradients(y, [ours], pb.tensor(g, device=device))
    expected.backward(torch.tensor(g, dtype=torch.float64))

    tolerance = 20 * np.finfo(dtype).eps
    for got, want in [(y, expected.detach()), (gradient, theirs.grad)]:
        np.testing.assert_allclose(got.to("cpu").numpy(), want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("shape", "size"), LAYOUTS.values(), ids=LAYOUTS)
def test_nan_reaches_only_the_windows_that_hold_it(shape, size, device):
    x = np.ones(shape, np.float32)
    x[:, 0, -1] = x[0, -1, 0] = np.nan
    y = pb.local_response_norm(pb.tensor(x, device=device), size)
    expected = F.local_response_norm(torch.tensor(x), size)
    assert np.array_equal(np.isnan(y.to("cpu").numpy()), expected.isnan())

"""`pullback.linalg` against NumPy's, and its rule for singular matrices."""

import numpy as np
import pytest

import pullback as pb


@pytest.mark.parametrize("n", [1, 2, 3, 4, 6, 40])
def test_general_matrices_match_numpy(n, device):
    random = np.random.default_rng(n)
    a, b = random.normal(size=(3, 1, n, n)), random.normal(size=(2, n, 3))
    x = pb.tensor(a, device=device)
    np.testing.assert_allclose(pb.linalg.solve(x, b).numpy(), np.linalg.solve(a, b), rtol=1e-8)
    np.testing.assert_allclose(pb.linalg.inv(x).numpy(), np.linalg.inv(a), rtol=1e-8)


@pytest.mark.parametrize("dtype", [pb.float32, pb.float64])
@pytest.mark.parametrize(
    "singular",
    [np.zeros((3, 3)), [[1, 2, 3], [2, 4, 6], [0, 1, 5]], np.arange(1, 10).reshape(3, 3)],
)
def test_the_first_singular_matrix_is_named(singular, dtype, device):
    a = np.tile(np.eye(3), (2, 4, 1, 1))
    a[1, 2] = a[1, 3] = singular
    a = pb.tensor(a, dtype, device)
    with pytest.raises(ValueError, match=r"inv: the matrix at \[1, 2\] of the batch is singular"):
        pb.linalg.inv(a)
    with pytest.raises(ValueError, match=r"solve: the matrix at \[1, 2\] of"):
        pb.linalg.solve(a, np.ones((5, 1, 1, 3, 1), np.float32))


def test_bad_scaling_and_a_tiny_first_pivot_do_no_harm(device):
    a = np.float32([[[1, 0], [0, 1e-30]], [[1e-20, 1], [1, 1]], [[1e15, 2e15], [3e-15, 4e-15]]])
    inverse = pb.linalg.inv(pb.tensor(a, device=device)).numpy()
    np.testing.assert_allclose(inverse, np.linalg.inv(a.astype(float)), rtol=1e-5, atol=1e-19)


def test_a_nan_stays_in_its_own_matrix(device):
    a = pb.tensor([[[0, 1], [np.nan, 1]], [[0, 2], [4, 0]]], device=device)
    inverse = pb.linalg.inv(a).numpy()
    assert np.isnan(inverse[0]).all()
    assert inverse[1].tolist() == [[0, 0.25], [0.5, 0]]


def test_matrices_and_batches_may_be_empty(device):
    for shape in [(0, 0), (2, 0, 0), (0, 3, 3)]:
        assert pb.linalg.inv(pb.zeros(shape, device=device)).shape == shape

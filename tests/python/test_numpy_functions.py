"""NumPy's functions on tensors: a gradient is recorded, or its loss is made known."""

import warnings

import numpy as np
import pytest

import pullback as pb


@pytest.fixture
def w(device):
    return pb.tensor([3.0, 4.0], device=device, requires_grad=True)


@pytest.mark.parametrize("function", [np.sum, np.mean, np.std, np.max, np.amin])
@pytest.mark.parametrize(
    "options", [{}, {"axis": 1}, {"axis": (0,), "keepdims": True, "out": None}]
)
def test_plain_reductions_are_recorded(function, options, device):
    x = np.random.default_rng(0).normal(size=(2, 3))
    result = function(pb.tensor(x, device=device), **options)
    np.testing.assert_allclose(result.numpy(), function(x, **options))
    assert pb.gradcheck(lambda x: function(x, **options), [x])


def test_reductions_take_numpys_other_options(w):
    assert np.std(w, ddof=1).item() == pytest.approx(0.5**0.5)
    assert np.sum(w.detach(), dtype=np.float64, where=[True, False]) == 3
    with pytest.warns(UserWarning, match="numpy.mean"):
        assert np.mean(w, dtype=np.float64) == 3.5


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("numpy.linalg.norm", np.linalg.norm),
        ("numpy.dot", lambda w: np.dot([1, 2], w)),
        ("numpy.concatenate", lambda w: np.concatenate([w, w])),
        ("numpy.where", lambda w: np.where([True, False], w, 0)),
        ("numpy.einsum", lambda w: np.einsum("i,i", w, w)),
        ("numpy.cross", lambda w: np.cross(pb.pad(w, (0, 1)), b=[1, 0, 0])),
        ("numpy.copyto", lambda w: np.copyto(np.zeros(2), w)),
        ("numpy.linalg.norm", lambda w: np.linalg.norm([w[0], w[1]])),
        ("numpy.mean", lambda w: np.mean([w, w])),
        ("numpy.array", lambda w: np.array([[w[0], 0], [0, w[1]]])),
        ("scipy.linalg.norm", lambda w: pytest.importorskip("scipy.linalg").norm(w)),
    ],
)
def test_a_function_that_drops_the_gradient_warns_at_the_users_line(name, call, w):
    with pytest.warns(UserWarning, match=rf"^{name} .*\.numpy\(\)") as caught:
        call(w)
    assert {warning.filename for warning in caught} == {__file__}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        call(w.detach())
        with pb.no_grad():
            call(w)


def test_a_program_that_logs_a_norm_keeps_working():
    with pytest.warns(UserWarning, match="numpy.linalg.norm"):
        assert pb.grad(lambda w: w.sum() + np.linalg.norm(w))([3.0, 4.0]).tolist() == [1, 1]


@pytest.mark.filterwarnings("error")
def test_deliberate_reads_and_results_without_a_gradient_are_quiet(w):
    assert (np.shape(w), np.argmax(w), np.allclose(w, [3, 4])) == ((2,), 1, True)
    assert np.asarray(w).tolist() == np.array(w).tolist() == [float(w[0]), w[1].item()]
    assert not np.zeros_like(w).any()
    assert np.flip(w).requires_grad
    np.testing.assert_allclose(w, [3, 4])

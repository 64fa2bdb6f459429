"""The checker passes only what it has checked, and explains only what the numbers show."""

import itertools

import numpy as np
import pytest

import pullback as pb


def check(f, *inputs, **options):
    return pb.gradcheck(f, inputs, raise_exception=False, **options)


def numpy_op(forward, pullback):
    return pb.custom_op(
        "op",
        lambda *xs: np.asarray(forward(*(x.numpy() for x in xs))),
        lambda *xs: pullback(*(x.numpy() for x in xs)),
    )


def scaled(f, factor):
    """`f` as one step, whose pullback is `factor` times the right one."""
    return pb.custom_op("scaled", f, lambda g, x: factor * pb.vjp(f, x)[1](g)[0])


def warp_loss(seed, side, device):
    image, target = pb.tensor(
        np.random.default_rng(seed).random((2, 1, side, side, 1)), None, device
    )
    grid = pb.pixel_grid((side, side), pb.float64, device)[None]
    return lambda shift: ((pb.resampler(image, grid + shift) - target) ** 2).sum()


@pytest.mark.parametrize("factor", [1, 0.5, 0, 1.001])
@pytest.mark.parametrize(("side", "shape"), [(6, (2,)), (5, (1, 5, 5, 2)), (40, (1, 40, 40, 2))])
def test_a_wrong_warp_gradient_fails_at_zero_shift(factor, side, shape, device):
    for seed in range(3):
        zero = pb.zeros(shape, pb.float64, device)
        report = check(scaled(warp_loss(seed, side, device), factor), zero, seed=seed)
        assert (report.ok, report.unchecked) == (factor == 1, 0), report


@pytest.mark.parametrize("f", [abs, pb.relu, lambda x: abs(x).sum(), pb.max, pb.vector_norm])
def test_a_halved_gradient_fails_where_every_element_is_on_a_kink(f):
    assert check(f, np.zeros(4))
    assert not check(scaled(f, 0.5), np.zeros(4))


@pytest.mark.parametrize("size", [2, 3000])
@pytest.mark.parametrize("outside", ["raises", "gives NaN"])
def test_a_function_that_allows_no_step_is_not_passed(size, outside):
    def forward(x):
        on_the_sphere = abs(np.linalg.norm(x[:2]) - 1) < 1e-14 and not x[2:].any()
        assert on_the_sphere or outside != "raises"
        return x if on_the_sphere else x * np.nan

    x = np.pad([0.6, 0.8], (0, size - 2))
    report = check(numpy_op(forward, lambda g, x: 7 * g), x)
    assert not report.ok and report.unchecked == size
    assert "nothing was checked" in str(report)


def test_an_input_that_allows_no_step_is_not_passed_for_another():
    def f(x, fixed):
        assert fixed.item() == 2
        return x * fixed

    assert "nothing was checked for input 1" in str(check(f, [1.0], 2.0))
    assert check(f, [1.0], 2.0, wrt=[0])


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_a_tenth_off_in_bfloat16_fails_or_is_counted(factor):
    for seed in range(20):
        x = np.random.default_rng(seed).normal(size=5)
        report = check(scaled(lambda x: pb.sin(x.astype("bfloat16")) + 3, factor), x, seed=seed)
        assert not report.ok or report.unchecked == 5, report
        assert "passed" not in str(report)


@pytest.mark.parametrize("slope", [0, 1, 5])
def test_a_slope_that_is_lost_in_rounding_is_not_passed(slope):
    report = check(numpy_op(lambda x: 1e20 + x, lambda g, x: slope * g), np.ones(3))
    assert not report.ok and report.unchecked == 3


def test_elements_that_are_not_finite_are_counted():
    report = check(lambda x: pb.softmax(x, 0), [0.0, -np.inf, 1.0])
    assert report.ok and report.unchecked == 1
    assert "could not check 1 element" in str(report) and "passed" not in str(report)
    assert not check(lambda x: x + np.inf, [1.0, 2.0])


def test_the_pullback_runs_in_the_dtype_that_was_given():
    sigmoid = pb.custom_op("sigmoid", pb.sigmoid, lambda g, x: g * pb.exp(x) / (1 + pb.exp(x)) ** 2)
    assert check(sigmoid, np.float64([1, 100]))
    for x in [np.float32([1, 100]), np.float16([1, 12])]:
        report = check(sigmoid, x)
        (wrong,) = report.failures
        assert wrong.index == (1,) and np.isnan(wrong.analytic)
        assert f"wrong in {x.dtype}" in str(report)


def test_a_kernel_that_is_wrong_only_in_float32_fails():
    op = numpy_op(np.sin, lambda g, x: g * np.cos(x) * (1.1 if x.dtype == np.float32 else 1))
    assert "wrong in float32" in str(check(op, np.float32([0.1, 0.2, 3])))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_rounding_in_the_given_dtype_is_no_fault(dtype):
    random = pb.Random(0)
    image = random.uniform((1, 2, 23, 31), dtype=dtype)
    identity = pb.tensor([[[1.0, 0, 0], [0, 1, 0]]], dtype)
    assert check(lambda t: pb.grid_sample(image, pb.affine_grid(t, image.shape)), identity)
    assert check(lambda x: pb.softmax(x, 0).sum(), random.normal(7, dtype))
    assert check(pb.tanh, pb.tensor([9.0, 12.0], dtype))
    assert check(pb.exp, pb.tensor([1.0, 100.0], dtype))


def sort_by_comparing(*values):
    values = list(values)
    for _, i in itertools.product(values, range(len(values) - 1)):
        values[i : i + 2] = pb.minimum(*values[i : i + 2]), pb.maximum(*values[i : i + 2])
    return values


def median_of_three(a, b, c):
    return pb.maximum(pb.minimum(a, b), pb.minimum(pb.maximum(a, b), c))


TIES = {
    "sort": lambda x: pb.stack(sort_by_comparing(*x)),
    "median": lambda x: sort_by_comparing(*x)[len(x) // 2],
    "median of three": lambda x: median_of_three(*x[:3]),
    "median as a sum": lambda x: x[:3].sum() - x[:3].max() - x[:3].min(),
    "sort in one step": numpy_op(np.sort, lambda g, x: g[x.argsort(kind="stable").argsort()]),
}


@pytest.mark.parametrize("name", TIES)
@pytest.mark.parametrize("x", [[1.0] * 3, [0.0] * 3, [2.0, 2, 2, 0, 5], [0.5] * 7])
def test_a_right_sort_passes_at_a_tie_and_a_wrong_one_fails(name, x):
    for seed in range(5):
        assert pb.gradcheck(TIES[name], [x], seed=seed).unchecked == 0
        assert not check(scaled(TIES[name], 0.5), x, seed=seed)


def test_a_tie_between_inputs_or_in_a_large_one_passes():
    assert pb.gradcheck(median_of_three, [1.0, 1.0, 1.0], order=2)
    assert pb.gradcheck(lambda x: median_of_three(x[:-2], x[1:-1], x[2:]), [np.ones(3000)])


def test_a_gradient_that_is_wrong_only_at_a_tie_fails():
    def pullback(g, x):
        return g * (x.argsort().argsort() == 1) * (9 if np.ptp(x) == 0 else 1)

    assert not check(numpy_op(np.median, pullback), np.ones(3))


GUESSES = ["transposed", "reverse", "factor", "flipped", "ones", "only", "missing", "times"]


@pytest.mark.parametrize("in_mean_too", [False, True])
@pytest.mark.parametrize("shape", [(5,), (3, 3), (4, 6), (64,), (2, 3000)])
def test_a_layer_norm_that_divides_by_one_less_gets_no_guess(shape, in_mean_too):
    def forward(x):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    def pullback(g, x):
        y, n = forward(x), x.shape[-1]
        mean = g.sum(-1, keepdims=True) / (n - in_mean_too)
        return (g - mean - y * (g * y).sum(-1, keepdims=True) / (n - 1)) / x.std(-1, keepdims=True)

    for seed in range(5):
        x = np.random.default_rng(seed).normal(size=shape)
        report = check(numpy_op(forward, pullback), x, seed=seed)
        assert not report.ok
        assert [word for word in GUESSES if word in str(report)] == [], report


def test_one_wrong_element_at_an_end_is_no_pattern():
    report = check(numpy_op(np.square, lambda g, x: g * (2 * x + [1, 0, 0])), [1.0, 2.0, 3.0])
    assert len(report.failures) == 1 and "border" not in str(report)


def test_two_patterns_that_both_fit_give_none():
    turn = np.array([[0.0, -1], [1, 0]])  # whose transpose is its negative
    report = check(numpy_op(lambda x: turn @ x, lambda g, x: turn @ g), [1.0, 2.0])
    assert not report.ok and "flipped" not in str(report) and "transposed" not in str(report)


def test_a_lack_of_memory_is_not_taken_for_the_edge_of_the_domain():
    def f(x):
        if x.item() != 1:
            raise MemoryError
        return x

    with pytest.raises(MemoryError):
        check(f, 1.0)

import math
import pickle

import numpy as np
import pytest

import pullback as pb

ROWS = np.array([[10, 13, 19]] * 2, np.float32).reshape(1, 2, 3, 1)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def failure(f, *inputs, **options):
    with pytest.raises(pb.GradcheckError) as caught:
        pb.gradcheck(f, inputs, **options)
    assert not caught.value.report
    return caught.value.report


def square(pullback):
    return pb.custom_op("square", lambda x: x * x, pullback)


def test_a_kink_passes_with_both_slopes(device):
    warp = pb.tensor([[1.0, 0.5]], device=device)
    report = pb.gradcheck(pb.resampler, [ROWS, warp])
    (kink,) = report.kinks
    assert (kink.input, kink.index, kink.analytic) == (1, (0, 0), 6)
    assert (kink.left, kink.right) == pytest.approx((3, 6))
    assert "left 3, right 6, analytic 6" in str(report)


def test_a_value_outside_a_kink_fails():
    op = pb.custom_op("sample", lambda w: pb.resampler(ROWS, w), lambda g, w: g * np.array([9, 0]))
    report = failure(op, [[1.0, 0.5]])
    assert "analytic 9 is not between the two sides of a kink, left 3 and right 6" in str(report)


def test_a_kink_does_not_excuse_another_step():
    assert not failure(lambda x: pb.where(x == 0, 9 * x, abs(x)).sum(), np.zeros(3)).kinks


def test_zero_flow_passes_as_an_image_and_as_a_loss(device):
    image = pb.tensor(normal(1, 4, 5, 2), device=device)
    grid = pb.pixel_grid((4, 5))[None].to(device)
    assert len(pb.gradcheck(pb.resampler, [image, grid], wrt=[1]).kinks) == grid.size
    assert pb.gradcheck(lambda s: abs(pb.resampler(image, grid + s) - image).sum(), [grid[0, 0, 0]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_narrow_floats_pass_outside_and_inside(dtype, device):
    x = pb.tensor(normal(3, 4), dtype, device)
    assert "in float64" in str(pb.gradcheck(pb.softmax, [x, -1], order=2))
    assert f"in {dtype}" in str(pb.gradcheck(lambda x: pb.softmax(x.astype(dtype), -1), [x]))
    assert pb.gradcheck(lambda x: x.astype(dtype) - pb.floor(x.astype(dtype)), [[-4.29341, 2.5]])


def test_scale_does_not_matter():
    assert pb.gradcheck(lambda x: 2 * x, [1e12])
    assert pb.gradcheck(pb.log, [1e-9])
    (wrong,) = failure(lambda x: 1e-6 * x * x.detach(), 2.0).failures
    assert (wrong.analytic, wrong.numeric) == pytest.approx((2e-6, 4e-6))


def test_terms_that_cancel_pass_at_second_order():
    for seed in range(20):
        x = np.random.default_rng(seed).normal(size=(3, 5))
        assert pb.gradcheck(lambda x: pb.softmax(x, -1).sum(), [x], order=2, seed=seed)


def test_the_wrong_element_is_named():
    slopes = np.where(np.arange(50) == 25, 6, 2)
    report = failure(pb.custom_op("twice", lambda x: 2 * x, lambda g, x: g * slopes), normal(50))
    (wrong,) = report.failures
    assert (wrong.input, wrong.index, wrong.analytic) == (0, (25,), 6)
    assert wrong.numeric == pytest.approx(2)
    assert "1 of 50" in str(report)
    assert "analytic 6, numeric 2" in str(report)


def test_the_callers_data_is_untouched():
    base = normal(3, 4)
    for x in [base.T, np.broadcast_to(base[0], (2, 4)), base.astype(">f4")[::-1]]:
        assert pb.gradcheck(lambda a, b: a * pb.sin(b), [x, x])
    np.testing.assert_array_equal(base, normal(3, 4))
    w = pb.tensor(base, requires_grad=True)
    with pb.no_grad():
        assert pb.gradcheck(lambda x: x * w, [w])
    assert w.grad is None


INTERIOR = np.pad(np.ones((2, 2)), 1, constant_values=0.5)


@pytest.mark.parametrize(
    ("pullback", "words"),
    [
        (lambda g, x: None, "is zero"),
        (lambda g, x: -2 * g * x, "sign is flipped"),
        (lambda g, x: g * x, "constant factor: 0.5 times"),
        (lambda g, x: 2.00002 * g * x, "constant factor: 1.00001 times"),
        (lambda g, x: (2 * g * x).T, "transposed"),
        (lambda g, x: 2 * g * x * INTERIOR, "only at the border"),
        (lambda g, x: 2 * g * abs(x), "where the input is negative"),
        (lambda g, x: 2 * g * x * np.nan, "not finite"),
        (lambda g, x: 2 * x, "ignores its cotangent"),
        (lambda g, x: 2 * g.mean() * x, "right for a cotangent of ones"),
        (lambda g, x: 2 * abs(g) * x, "only for a positive cotangent"),
    ],
)
def test_a_failure_names_its_pattern(pullback, words):
    report = failure(square(pullback), normal(4, 4))
    assert words in str(report)
    assert len(str(report).splitlines()) <= 7


def test_a_transposed_jacobian_is_named():
    w = normal(4, 4)
    op = pb.custom_op("apply", lambda x: w @ x, lambda g, x: w @ g)
    assert "Jacobian is transposed" in str(failure(op, normal(4)))


def test_the_step_at_fault_is_named_among_right_ones():
    right = pb.custom_op("cube", lambda x: x**3, lambda g, x: 3 * g * x * x)
    wrong = square(lambda g, x: 2.0001 * g * x)
    report = failure(lambda x: pb.tanh(right(wrong(pb.sin(x)) + x)).sum(), normal(5))
    assert report.culprit == "square"
    assert "square (step 2 of 6)" in str(report)


def test_a_result_that_left_the_tape_is_explained():
    report = failure(lambda x: pb.tensor(np.sin(x.numpy())), normal(3))
    assert "No recorded step leads from input 0" in str(report)


def test_higher_orders_check_the_inputs_and_the_cotangent():
    for pullback in [lambda g, x: 2 * g * x.detach(), lambda g, x: 2 * g.detach() * x]:
        assert pb.gradcheck(square(pullback), [normal(3)])
        assert "right only to order 1" in str(failure(square(pullback), normal(3), order=2))
    with pytest.raises(RuntimeError, match="square"):
        pb.gradcheck(square(lambda g, x: 2 * g.numpy() * x.numpy()), [normal(3)], order=2)


def test_integers_and_options_pass_through():
    def f(x, ids, axis, mode):
        assert (axis, mode) == (1, "words")
        return pb.take(x, ids, axis=axis) ** 2, pb.argmax(x)

    assert pb.gradcheck(f, [normal(2, 3), np.array([2, 0]), 1, "words"], order=2)
    assert pb.gradcheck(pb.argmax, [normal(3)], order=2)
    assert pb.gradcheck(lambda x, y: x * y.detach(), [1.0, 2.0], wrt=[0])


def test_a_function_that_raises_beyond_its_domain_passes_near_the_edge():
    op = pb.custom_op("log", lambda x: np.float64(math.log(x.item() - 1)), lambda g, x: g / (x - 1))
    assert pb.gradcheck(op, [1 + 1e-7])


def test_a_point_outside_the_domain_is_reported():
    assert "the output at (1,) is NaN" in str(failure(pb.log, [1.0, -1.0]))


def test_what_is_not_repeatable_is_reported():
    rng = np.random.default_rng(0)
    report = failure(lambda x: x + 1e-9 * rng.normal(), normal(3))
    assert not report.repeatable
    assert "the function is not repeatable" in str(report)
    report = failure(square(lambda g, x: g * x * rng.normal()), normal(3))
    assert "the pullback is not repeatable" in str(report)


def test_ctrl_c_is_not_taken_for_the_edge_of_the_domain():
    calls = []

    def f(x):
        calls.append(x)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return x

    with pytest.raises(KeyboardInterrupt):
        pb.gradcheck(f, [normal(9)])
    assert len(calls) == 8


def test_an_error_survives_pickling():
    report = failure(square(lambda g, x: g), 3.0)
    assert pickle.loads(pickle.dumps(pb.GradcheckError(report))).report == report


@pytest.mark.parametrize(
    ("error", "words", "f", "inputs", "options"),
    [
        (TypeError, "f must be a function", 3, [1.0], {}),
        (TypeError, "must give tensors", lambda x: x.item(), [1.0], {}),
        (ValueError, "nothing to check", pb.sin, [np.arange(3)], {}),
        (ValueError, "order must be", pb.sin, [1.0], {"order": 0}),
        (ValueError, "holds 1", pb.sin, [1.0], {"wrt": [1]}),
        (ZeroDivisionError, "division", lambda x: 1 / 0, [1.0], {}),
    ],
)
def test_bad_calls(error, words, f, inputs, options):
    with pytest.raises(error, match=words):
        pb.gradcheck(f, inputs, **options)


def test_a_transpose_is_not_also_blamed_on_the_inputs_signs():
    x = 1 - 2 * np.eye(4)  # The diagonal, where a transpose changes nothing, is the negative part.
    weights = np.arange(16.0).reshape(4, 4)
    wrong = pb.custom_op("scale", lambda x: x * weights, lambda g, x: (g * weights).T)
    message = pb.gradcheck(wrong, [x], raise_exception=False).message
    assert "transposed" in message and "positive" not in message


def test_a_cotangent_of_ones_is_not_called_right_for_one_lucky_element():
    x = np.array([[1.0, 2, 3], [4, 5, 7], [-2, 0, 9]])
    wrong = pb.custom_op("product", lambda w: x @ w, lambda g, w: g @ x)
    message = pb.gradcheck(wrong, [x], raise_exception=False).message
    assert "is wrong" in message and "cotangent of ones" not in message

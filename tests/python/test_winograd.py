"""What float32 3x3 convolution promises, at sizes where the CPU takes Winograd's method."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb

# The shapes of the input and the weight, and the options.
CASES = {
    "many_tiles": ((2, 35, 41, 50), (37, 35, 3, 3), {"padding": 1}),
    "few_tiles": ((3, 200, 7, 9), (150, 200, 3, 3), {"padding": 1}),
    "long_rows": ((1, 16, 5, 700), (16, 16, 3, 3), {}),
    "wide_padding": ((1, 24, 30, 33), (24, 24, 3, 3), {"padding": (4, 0)}),
    "dilated": ((1, 32, 45, 52), (40, 32, 3, 3), {"padding": 2, "dilation": (2, 5)}),
    "grouped": ((2, 60, 20, 31), (72, 20, 3, 3), {"padding": 1, "groups": 3}),
    "volume": ((1, 18, 6, 21, 26), (20, 18, 3, 3, 3), {"padding": 1}),
}
NAMES = ["the result", "the input's gradient", "the weight's gradient"]


def convolve(library, x, w, options):
    return getattr(library, f"conv{x.ndim - 2}d")(x, w, **options)


def draw(case):
    """The input, the weight and a cotangent, all unit normal, and the options."""
    input_shape, weight_shape, options = CASES[case]
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32) for shape in (input_shape, weight_shape))
    shape = convolve(F, torch.tensor(x), torch.tensor(w), options).shape
    return [x, w, random.standard_normal(tuple(shape), np.float32)], options


def ours(arrays, options, dtype=pb.float32):
    x, w = (pb.tensor(array, dtype, requires_grad=True) for array in arrays[:2])
    y = convolve(pb, x, w, options)
    return [t.numpy() for t in (y, *pb.gradients(y, [x, w], pb.tensor(arrays[2], dtype)))]


def exact(arrays, options):
    x, w, g = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays)
    y = convolve(F, x, w, options)
    return [t.detach().numpy() for t in (y, *torch.autograd.grad(y, [x, w], g))]


def worst_error(actual, expected):
    """As a share of the root mean square."""
    return np.abs(actual - expected).max() / np.sqrt(np.mean(expected**2))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(pb.float32, 2e-4), (pb.float64, 1e-13)])
def test_accuracy(case, dtype, tolerance):
    arrays, options = draw(case)
    results = zip(NAMES, ours(arrays, options, dtype), exact(arrays, options), strict=True)
    for name, actual, expected in results:
        assert worst_error(actual, expected) < tolerance, name


@pytest.mark.parametrize("case", CASES)
def test_same_bits_for_any_number_of_threads(case):
    arrays, options = draw(case)
    before = pb.get_num_threads()
    try:
        runs = []
        for threads in (1, 2, 5):
            pb.set_num_threads(threads)
            runs.append([result.tobytes() for result in ours(arrays, options)])
    finally:
        pb.set_num_threads(before)
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("which", [0, 2], ids=["input", "cotangent"])
def test_a_value_that_is_not_finite_reaches_only_its_windows(case, value, which):
    arrays, options = draw(case)
    marker = np.zeros_like(arrays[which])
    place = tuple(length // 2 for length in marker.shape)
    marker[place] = 1
    # The sums that hold the element are those that it changes.
    moved = exact([*arrays[:which], arrays[which] + marker, *arrays[which + 1 :]], options)
    clean = exact(arrays, options)
    arrays[which][place] = value
    for name, actual, expected, other in zip(
        NAMES, ours(arrays, options), clean, moved, strict=True
    ):
        holds_it = np.abs(other - expected) > 1e-9
        np.testing.assert_array_equal(~np.isfinite(actual), holds_it, name)
        assert np.isnan(value) or not np.isnan(actual).any(), name
        assert worst_error(actual[~holds_it], expected[~holds_it]) < 2e-4, name


def test_values_that_overflow_only_in_the_transforms_stay_finite():
    x = np.full((1, 32, 24, 24), 3e38, np.float32)
    x[..., ::2] *= -1
    w = np.zeros((32, 32, 3, 3), np.float32)
    w[range(32), range(32), 1, 1] = 1
    np.testing.assert_array_equal(pb.conv2d(x, w, padding=1).numpy(), x)


@pytest.mark.parametrize("case", CASES)
def test_the_environment_variable_turns_it_off(case, run_python):
    """The direct method is exact on small whole numbers, and Winograd's is not."""
    input_shape, weight_shape, options = CASES[case]
    program = f"""
        import os
        os.environ["PULLBACK_WINOGRAD"] = "SETTING"
        import numpy as np
        import pullback as pb

        random = np.random.default_rng(0)
        shapes = {input_shape}, {weight_shape}
        x, w = (pb.tensor(random.integers(-9, 9, s), "float32", requires_grad=True) for s in shapes)
        y = pb.conv{len(input_shape) - 2}d(x, w, **{options})
        gradients = pb.gradients(y, [x, w], random.integers(-9, 9, y.shape).astype("float32"))
        print(*(not (t.numpy() % 1).any() for t in [y, *gradients]))
    """
    assert run_python(program.replace("SETTING", "0")).split() == ["True"] * 3
    assert run_python(program.replace("SETTING", "1")).split() == ["False"] * 3

"""Splitting, padding, `asarray`, `any` and `all`, and division's operators, against NumPy."""

import numpy as np
import pytest

import pullback as pb

A = np.random.default_rng(0).normal(size=(2, 6, 3))


@pytest.mark.parametrize("where", [1, 3, np.int64(2), [], [2], (4, 1), [-2, 9], np.arange(20)])
def test_split(where, device):
    parts = pb.split(pb.tensor(A, device=device), where, axis=-2)
    for part, expected in zip(parts, np.split(A, where, axis=-2), strict=True):
        np.testing.assert_array_equal(part.numpy(), expected, strict=True)


@pytest.mark.parametrize("parts", [2, 6, 300])
def test_the_gradients_of_all_parts_share_one_array(parts, device):
    x = pb.ones((300, 2), device=device, requires_grad=True)
    ys = [y * y for y in pb.split(x, parts)]
    (gradient,) = pb.gradients(ys, [x], [pb.ones_like(y) for y in ys], create_graph=True)
    assert gradient.tolist() == [[2, 2]] * 300
    assert [step.op for step in pb.tape(gradient)].count("pad") == 1


def test_unstack_gives_a_tuple():
    rows = pb.unstack(A, axis=1)
    assert isinstance(rows, tuple)
    np.testing.assert_array_equal(pb.stack(rows, axis=1).numpy(), A)


@pytest.mark.parametrize("mode", ["reflect", "edge"])
@pytest.mark.parametrize("widths", [0, 1, (2, 0), 13, [(5, 1), (0, 17), (7, 7)]])
def test_pad_modes(mode, widths, device):
    for a in (A, A[:1], A > 0):
        padded = pb.pad(pb.tensor(a, device=device), widths, mode=mode)
        np.testing.assert_array_equal(padded.numpy(), np.pad(a, widths, mode), strict=True)


def test_gradients_of_large_slices_with_axes_of_length_one(device):
    x = pb.ones((1, 3, 1, 300, 300), device=device, requires_grad=True)
    (x[:, 1:2].sum() + 2 * x[:, 1:, :, 7:].sum()).backward()
    expected = np.zeros(x.shape, np.float32)
    expected[:, 1:2] += 1
    expected[:, 1:, :, 7:] += 2
    np.testing.assert_array_equal(x.grad.numpy(), expected)


def test_large_slices_are_surrounded_by_the_fill(device):
    a = np.random.default_rng(0).normal(size=(3, 130, 200))
    x = pb.tensor(a, device=device, requires_grad=True)
    widths = [(1, 0), (2, 3), (0, 1)]
    np.testing.assert_array_equal(
        pb.pad(x, widths, 7).numpy(), np.pad(a, widths, constant_values=7)
    )

    (x[:, 2:, 1:] - x[:, :-2, :-1]).backward(a[:, 2:, 1:])
    expected = np.zeros_like(a)
    expected[:, 2:, 1:] += a[:, 2:, 1:]
    expected[:, :-2, :-1] -= a[:, 2:, 1:]
    np.testing.assert_array_equal(x.grad.numpy(), expected)


def test_asarray_keeps_the_tape(device):
    w = pb.tensor([1.0, 2.0], device=device, requires_grad=True)
    assert pb.asarray(w) is pb.asarray(w, dtype=pb.float32, device=device, copy=False) is w
    copy, wide = pb.asarray(w, copy=True), pb.asarray(w, dtype=pb.float64)
    assert not np.shares_memory(copy.numpy(), w.numpy())
    assert (wide.dtype, wide.device) == (pb.float64, w.device)
    (copy + wide).sum().backward()
    assert w.grad.tolist() == [2, 2]
    assert pb.asarray([1, 2], device=device).dtype == pb.int64
    for obj in (w, [1.0]):
        with pytest.raises(ValueError, match=r"asarray: .*copy"):
            pb.asarray(obj, dtype=pb.float64, copy=False)


@pytest.mark.parametrize("axis", [None, 0, (0, 1), ()])
def test_any_and_all(axis, device):
    a = np.array([[0, np.nan, 1e-300], [-0.0, 1, 0]])
    x = pb.tensor(a, device=device, requires_grad=True)
    for name in ("any", "all"):
        expected = getattr(a, name)(axis).tolist()
        assert getattr(x, name)(axis).tolist() == getattr(np, name)(x, axis).tolist() == expected


def test_floor_division_and_remainder_from_either_side(device):
    a, b = np.array([7.5, -7.5, 2]), np.array([2, 2, -3.0])
    x, y = pb.tensor(a, device=device), pb.tensor(b, device=device, requires_grad=True)
    assert (x // y).tolist() == (a // y).tolist() == (x // b).tolist() == (a // b).tolist()
    assert (x % y).tolist() == (a % y).tolist() == (x % b).tolist() == (a % b).tolist()
    assert ((7 // y).tolist(), (7 % y).tolist()) == ([3, 3, -3], [1, 1, -2])
    y %= 2
    assert (y.is_parameter, y.tolist()) == (True, [0, 0, 1])


def test_mt(device):
    np.testing.assert_array_equal(pb.tensor(A, device=device).mT.numpy(), A.swapaxes(1, 2))
    with pytest.raises(ValueError, match="mT: needs matrices"):
        pb.ones(3).mT  # noqa: B018


def test_padding_an_empty_array_needs_no_table():
    assert pb.pad(pb.ones((0, 3)), ((0, 0), (0, 2**40)), mode="edge").shape == (0, 2**40 + 3)

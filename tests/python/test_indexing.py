"""Indexing against NumPy's, in value and gradient."""

import numpy as np
import pytest
import torch

import pullback as pb


def random_index(rng, shape):
    index, axis, dots = [], 0, False
    while axis < len(shape) and rng.random() < 0.9:
        length, kind = shape[axis], rng.integers(8)
        ends = [None, *range(-length - 2, length + 3)]
        if kind == 0:
            index.append([None, None, True, np.False_][rng.integers(4)])
            continue
        if kind == 1 and not dots:
            index.append(...)
            axis, dots = axis + rng.integers(3), True
            continue
        if kind == 2:
            index.append(int(rng.integers(-length - 1, length + 1)))
        elif kind in (3, 4) and length > 0:
            ids = rng.integers(-length, length, [(2,), (3, 1), (1,), (0,), ()][rng.integers(5)])
            index.append(ids.tolist() if kind == 3 else np.asarray(ids, np.int32))
        elif kind == 5:
            index.append(rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.5)
            axis += index[-1].ndim - 1
        else:
            index.append(slice(*rng.choice(ends, 2), rng.choice([None, 1, 2, -1, -3])))
        axis += 1
    return tuple(index)


@pytest.mark.parametrize("seed", range(4))
def test_random_indices(seed, device):
    rng = np.random.default_rng(seed)
    compared = 0
    for _ in range(500):
        shape = tuple(rng.choice([0, 1, 2, 2, 3, 3, 4, 4], rng.integers(5)))
        values, index = rng.normal(size=shape), random_index(rng, shape)
        x = pb.tensor(values, device=device, requires_grad=True)
        try:
            wanted = np.asarray(values)[index]
        except IndexError:
            with pytest.raises(IndexError, match="index: "):
                x[index]
            continue
        if wanted.size == 0 and any(
            np.shape(i) == (0,) and np.asarray(i).dtype == bool for i in index
        ):
            continue  # NumPy lets an empty mask stand on an axis of any length
        got = x[index]
        assert (got.shape, got.tolist()) == (wanted.shape, wanted.tolist()), (shape, index)
        cotangent, gradient = rng.integers(1, 9, wanted.shape), np.zeros(shape)
        np.add.at(gradient, index, cotangent)
        got.backward(cotangent)
        assert x.grad.tolist() == gradient.tolist(), (shape, index)
        compared += 1
    assert compared > 250


def test_tensors_as_indices(device):
    x = pb.arange(12, device=device).reshape(3, 4)
    rows = pb.tensor([2, 0], device=device)
    assert x[rows, rows].tolist() == [10, 0]
    assert x[rows[:1]].shape == x[torch.tensor([2])].shape == (1, 4)
    assert x[x > 9].tolist() == [10, 11]
    assert x[rows[0], rows[0] :].tolist() == [10, 11]
    assert x[np.uint8(1), -(10**30) : 10**30 : 10**30].tolist() == [4]


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (3, IndexError),
        (10**30, IndexError),
        ([0, 3], IndexError),
        ((0, 0, 0), IndexError),
        ((..., ...), IndexError),
        ([True, False], IndexError),
        (([0, 1], [0, 1, 2]), IndexError),
        (slice(None, None, 0), ValueError),
        (1.0, TypeError),
        ("text", TypeError),
    ],
    ids=repr,
)
def test_bad_indices(index, error, device):
    with pytest.raises(error, match="index: "):
        pb.zeros((3, 4), device=device)[index]


IDS = np.array([1, 0, 1])


@pytest.mark.parametrize(
    "index",
    [
        (0, 5, 3),
        (slice(None), slice(2, 4), 3),
        (0, IDS, -1),
        (IDS, slice(None, None, -200), IDS),
        (IDS[:, None], None, IDS, slice(5, 7)),
        (1, slice(1, None), np.arange(400) == 7),
    ],
)
def test_a_few_elements_are_read_without_a_large_copy(index, device):
    values = np.random.default_rng(0).normal(size=(2, 300, 400))
    tape = pb.tape(lambda x: x[index], pb.tensor(values, device=device))
    whole, *steps = tape
    np.testing.assert_array_equal(steps[-1].value.numpy(), values[index])
    assert max(step.value.size for step in steps) == values[index].size
    counts = np.zeros_like(values)
    np.add.at(counts, index, 1)
    np.testing.assert_array_equal(whole.cotangent.numpy(), counts)


def test_the_gradient_of_a_lookup_with_millions_of_equal_labels():
    labels = np.zeros((3000, 3000), np.int32)
    gradient = pb.grad(lambda colours: colours[labels].mean())(pb.ones((2, 3)))
    np.testing.assert_allclose(gradient.numpy(), [[1 / 3] * 3, [0] * 3], rtol=1e-6)

"""The four norms against PyTorch, and how `batch_norm` updates its running statistics."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb

# Between them, these are cut among threads and into blocks in every way that the kernel has.
SHAPES = [(7, 6), (2100, 300), (3, 6, 5), (8, 12, 7, 7), (1, 2, 140_000), (300, 2, 3, 5, 41)]

NORMS = {
    "batch": lambda m, x, w, b: m.batch_norm(x, None, None, w, b, True),
    "instance": lambda m, x, w, b: m.instance_norm(x, weight=w, bias=b),
    "group": lambda m, x, w, b: m.group_norm(x, 2, w, b, 1e-3),
    "layer": lambda m, x, w, b: m.layer_norm(x, x.shape[1:], w, b),
}


@pytest.mark.parametrize(
    ("name", "shape"), [(n, s) for n in NORMS for s in SHAPES if n != "instance" or len(s) > 2]
)
def test_values_and_gradients_match_pytorch(name, shape):
    rng = np.random.default_rng(0)
    per_weight = shape[1:] if name == "layer" else shape[1:2]
    *arrays, g = (rng.normal(1, 2, s) for s in (shape, per_weight, per_weight, shape))
    ours = [pb.tensor(a, requires_grad=True) for a in arrays]
    theirs = [torch.tensor(a, requires_grad=True) for a in arrays]
    y, expected = NORMS[name](pb, *ours), NORMS[name](F, *theirs)
    y.backward(g)
    expected.backward(torch.tensor(g))

    np.testing.assert_allclose(y.numpy(), expected.detach(), rtol=1e-9, atol=1e-9)
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.grad.numpy(), b.grad, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("shape", [(5, 3), (4, 3, 6, 7)])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_running_statistics_follow_pytorch_and_serve_in_evaluation(shape, requires_grad):
    rng = np.random.default_rng(0)
    ours = [pb.tensor(a, requires_grad=requires_grad) for a in (np.zeros(3), np.ones(3))]
    theirs = [torch.tensor(a) for a in (np.zeros(3), np.ones(3))]
    for training in (True, True, False, True):
        x = rng.normal(3, 2, shape)
        y = pb.batch_norm(x, *ours, training=training, momentum=0.3)
        expected = F.batch_norm(torch.tensor(x), *theirs, training=training, momentum=0.3)
        assert not y.requires_grad
        for a, b in zip([y, *ours], [expected, *theirs], strict=True):
            np.testing.assert_allclose(a.numpy(), b, rtol=1e-12)


def test_a_recorded_step_keeps_the_statistics_that_it_saw():
    x = pb.tensor([[1.0], [5.0]], requires_grad=True)
    mean, variance = pb.zeros(1), pb.full(1, 4.0)
    y = pb.batch_norm(x, mean, variance, eps=0)
    pb.batch_norm(x, mean, variance, training=True, momentum=1)
    y.sum().backward()
    assert (x.grad.tolist(), mean.item(), variance.item()) == ([[0.5], [0.5]], 3, 8)


def test_recompute_moves_the_statistics_once():
    x = pb.tensor([[1.0], [5.0]], requires_grad=True)
    mean, variance = pb.zeros(1), pb.zeros(1)
    y = pb.recompute(lambda x: pb.batch_norm(x, mean, variance, training=True, momentum=0.5), x)
    y.sum().backward()
    assert (mean.item(), variance.item()) == (1.5, 4)


def test_a_statistic_that_cannot_change_is_refused_only_in_training():
    x, mean = pb.tensor([[1.0], [5.0]]), pb.zeros(1)
    tracked = 2 * pb.tensor([2.0], requires_grad=True)
    for variance in (np.float32([4]), pb.from_dlpack(torch.full((1,), 4.0)), tracked):
        with pytest.raises(RuntimeError, match=r"^batch_norm: training gives running_var a new"):
            pb.batch_norm(x, mean, variance, training=True)
        assert pb.batch_norm(x, mean, variance, eps=0).tolist() == [[0.5], [2.5]]

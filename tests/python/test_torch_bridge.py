"""pullback.torch."""

import contextlib
import copy
import gc
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb
import pullback.torch as pbt

NEIGHBOURS = torch.tensor([[[0, 1, 2, 3], [2, 0, 3, 1], [3, 3, 0, 0]]])
FLEX = [(1, 2, 4), (1, 3, 4), NEIGHBOURS, (3, 2, 2), (2, 2)]
# A tuple stands for a random tensor of that shape.
CALLS = {
    "affine_grid": [(1, 2, 3), torch.tensor([1, 1, 2, 3])],
    "correlation_cost": [(1, 3, 3, 2), (1, 3, 3, 2), 1, 1, 1, 1, 1],
    "correlation_lookup": [(1, 2, 2, 3), (1, 2, 2, 3), (1, 2, 2, 3), 2, 1],
    "deform_conv2d": [(1, 2, 3, 3), (1, 8, 2, 2), (2, 2, 2, 2), (2,), 1, 0, 1, (1, 4, 2, 2)],
    "deformable_attention": [(1, 7, 1, 2), [(2, 3), (1, 1)], (1, 2, 1, 2, 1, 2), (1, 2, 1, 2, 1)],
    "flex_convolution": FLEX,
    "flex_convolution_transpose": FLEX,
    "flex_pooling": [(1, 2, 4), NEIGHBOURS],
    "grid_sample": [(1, 2, 3, 3), (1, 2, 2, 2), "bicubic", "reflection"],
    "interpolate": [(1, 1, 2, 3), [3, 4]],
    "local_response_norm": [(1, 4, 2), 2, 0.5],
    "lrn": [(2, 4), 1],
    "lrn_grad": [(2, 4), (2, 4), (2, 4), 1],
    "resampler": [(1, 3, 3, 2), (1, 4, 2)],
    "resampler_grad": [(1, 3, 3, 2), (1, 4, 2), (1, 4, 2)],
    "spatial_correlation_sample": [(1, 2, 3, 3), (1, 2, 3, 3), 1, [1, 3]],
    "splat": [(1, 4, 2), (1, 4, 2), [2, 3]],
}


@pytest.fixture
def place(device):
    """PyTorch cannot use the memory of an emulated GPU."""
    return device if device in pb.devices() and torch.cuda.is_available() else "cpu"


@pytest.fixture
def draw(place):
    torch.manual_seed(0)
    return lambda *shape: torch.rand(shape, dtype=torch.float64, device=place, requires_grad=True)


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(name, draw, place):
    arguments = [x.to(place) if torch.is_tensor(x) else x for x in CALLS[name]]
    arguments = [draw(*x) if isinstance(x, tuple) else x for x in arguments]
    assert torch.autograd.gradcheck(getattr(pbt, name), arguments)
    assert torch.autograd.gradgradcheck(getattr(pbt, name), arguments)


def test_ops_without_a_gradient(draw, place):
    assert set(pbt.__all__) - set(CALLS) == {
        "knn",
        "pixel_grid",
        "wrap",
        "SpatialCorrelationSampler",
    }
    ids, distances = pbt.knn(draw(1, 3, 5), k=2)
    assert (ids.dtype, ids[0, 0].tolist()) == (torch.int32, [0, 1, 2, 3, 4])
    assert not distances.requires_grad
    grid = pbt.pixel_grid(torch.Size([1, 2]), dtype=torch.float64, device=torch.device(place))
    assert (grid.dtype, grid.tolist()) == (torch.float64, [[[0, 0], [1, 0]]])


def test_any_strides_and_keywords(draw):
    image, grid = draw(2, 5, 6, 3), draw(4, 1, 2)
    views = {"input": image.permute(0, 3, 1, 2), "grid": grid.expand(2, 4, 3, 2)}
    ours, theirs = (op(**views, align_corners=True) for op in (pbt.grid_sample, F.grid_sample))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), [image, grid]) for y in (ours, theirs))
    )


def test_wrap_takes_nested_tensors_and_third_derivatives(draw):
    f = pbt.wrap(lambda xs, *, by: {"y": pb.sin(pb.concat(xs)) * by["scale"], "note": "text"})
    x = draw(2)
    result = f([x, x], by={"scale": torch.tensor(2, device=x.device)})
    y = result["y"]
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(y, -4 * x.cos())
    assert result["note"] == "text"


def test_a_dense_input_is_not_copied_and_forward_runs_once():
    x, seen = torch.ones(100, requires_grad=True), []

    def f(x):
        seen.append(x.numpy().ctypes.data)
        return x * x

    pbt.wrap(f)(x).sum().backward()
    assert seen == [x.data_ptr()] and x.grad.tolist() == [2] * 100


@pytest.mark.parametrize("written", ["input", "output"])
def test_the_in_place_check_fires(written, draw):
    x = draw(3) * 1
    y = pbt.wrap(pb.exp)(x)
    (x if written == "input" else y).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_no_result_aliases_an_input_or_another_result(draw):
    a, b = draw(8), draw(8)
    same = pbt.wrap(lambda x: x.reshape(2, 4))(a)
    cotangent = torch.ones_like(a)
    pbt.wrap(pb.add)(a, b).backward(cotangent)
    assert len({x.data_ptr() for x in (a, same, cotangent, a.grad, b.grad)}) == 5


def test_each_librarys_no_grad_is_its_own(draw):
    x, seen = draw(2), []
    f = pbt.wrap(lambda x: seen.append(x.requires_grad) or 2 * x)
    for block in torch.no_grad, torch.inference_mode, pb.no_grad:
        with block():
            assert f(x).requires_grad == (block is pb.no_grad)
    assert seen == [False, False, True] and pb.is_recording()


def test_autocast(place):
    layer = torch.nn.Conv2d(1, 2, 1, device=place)
    grid = torch.zeros(1, 2, 2, 2, device=place, requires_grad=True)
    with torch.autocast(place, torch.bfloat16):
        features = layer(torch.rand(1, 1, 4, 4, device=place))
        y = pbt.grid_sample(features, grid)
    assert (features.dtype, y.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(y, F.grid_sample(features.float(), grid, align_corners=False))
    y.sum().backward()
    assert layer.bias.grad.tolist() == [4, 4]
    assert pbt.grid_sample(features, grid).dtype == torch.bfloat16


def test_backward_frees_what_forward_saved(draw):
    x = draw(1000)
    gc.collect()
    before = pb.live_bytes()
    loss = pbt.wrap(lambda x: pb.exp(pb.exp(x)))(x).sum()
    assert pb.live_bytes() >= before + 16000
    torch.autograd.grad(loss, x)
    assert pb.live_bytes() == before


def test_hooks_that_keep_only_the_saved_values(draw):
    x = draw(3)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        y = pbt.wrap(pb.sin)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos())


def test_a_side_stream_and_the_default_one_wait_for_each_other(monkeypatch):
    order = []

    def stream(name):
        return SimpleNamespace(name=name, wait_stream=lambda s: order.append(f"{name}<{s.name}"))

    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream("side"))
    monkeypatch.setattr(torch.cuda, "default_stream", lambda: stream("default"))
    with pbt._pullback_context(
        [SimpleNamespace(is_cuda=True, device="cuda")], record=False
    ) as aside:
        order.append("work")
    assert aside and order == ["default<side", "work", "side<default", "default<side"]


def test_the_sampler_module(draw):
    a, b = draw(1, 3, 4, 5), draw(1, 3, 4, 5)
    sampler = pbt.SpatialCorrelationSampler(1, 3, stride=1, padding=0, dilation=1, dilation_patch=2)
    padded = F.pad(b, (2, 2, 2, 2))
    out = copy.deepcopy(sampler)(a, b)
    for i, j in np.ndindex(3, 3):
        shifted = padded[..., 2 * i : 2 * i + 4, 2 * j : 2 * j + 5]
        torch.testing.assert_close(out[:, i, j], (a * shifted).sum(1))
    assert pickle.loads(pickle.dumps(pbt.resampler)) is pbt.resampler


def test_errors_pass_through(draw):
    with pytest.raises(ValueError, match="grid_sample: grid"):
        pbt.grid_sample(draw(1, 1, 2, 2), draw(1, 2, 2, 3))
    assert pb.is_recording()


@pytest.mark.parametrize("loss", [torch.abs, torch.sign, torch.square])
def test_a_gradient_penalty_has_pytorchs_numbers(loss):
    """The derivative of `sign` is PyTorch's zero tensor, which has no memory."""

    def penalty_gradient(resize):
        x = torch.linspace(-1, 2, 16, dtype=torch.float64).reshape(1, 1, 4, 4).requires_grad_()
        (g,) = torch.autograd.grad(loss(resize(x, (3, 3))).sum(), x, create_graph=True)
        ((g * g).sum() + x.sum()).backward()
        return x.grad

    expected = penalty_gradient(lambda x, size: F.interpolate(x, size, mode="bilinear"))
    torch.testing.assert_close(penalty_gradient(pbt.interpolate), expected)


def test_an_input_whose_storage_was_freed_and_filled_again():
    """As sharded training does to a parameter between forward and backward."""
    values = torch.linspace(1, 2, 1 << 18, dtype=torch.float64)
    x = values.clone().requires_grad_()
    kept = []

    def move_storage():
        x.untyped_storage().resize_(0)
        kept.append(torch.full_like(values, torch.nan))  # which may take the old memory
        x.untyped_storage().resize_(values.nbytes)
        x.data.copy_(values)

    y = pbt.wrap(lambda x: x * x * x)(x).sum()
    move_storage()
    (g,) = torch.autograd.grad(y, x, create_graph=True)
    move_storage()
    torch.testing.assert_close(g, 3 * values**2)
    torch.testing.assert_close(torch.autograd.grad(g.sum(), x)[0], 6 * values)

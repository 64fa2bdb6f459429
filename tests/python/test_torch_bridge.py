"""pullback.torch in eager mode: memory, layouts, threads, and `wrap`."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_calls import CASES, each_case, with_gradients

import pullback as pb
import pullback.torch as pbt
from pullback.torch._evaluation import Gpus


@pytest.fixture
def draw(torch_device):
    torch.manual_seed(0)
    return lambda *shape: torch.rand(
        shape, dtype=torch.float64, device=torch_device, requires_grad=True
    )


@each_case
def test_first_and_second_derivatives(case, torch_device):
    torch.manual_seed(0)
    xs = case.draw(batch=1, length=3, device=torch_device)
    assert torch.autograd.gradcheck(case.f, xs, fast_mode=True)
    assert torch.autograd.gradgradcheck(case.f, xs, fast_mode=True)


def test_every_op_has_a_case():
    assert {name for name in pbt.__all__ if name.islower()} - set(CASES) == {"wrap"}


def test_ops_without_a_gradient(draw, torch_device):
    ids, distances = pbt.knn(draw(1, 3, 5), k=2)
    assert (ids.dtype, ids[0, 0].tolist()) == (torch.int32, [0, 1, 2, 3, 4])
    assert not distances.requires_grad
    grid = pbt.pixel_grid(
        torch.Size([1, 2]), dtype=torch.float64, device=torch.device(torch_device)
    )
    assert (grid.dtype, grid.tolist()) == (torch.float64, [[[0, 0], [1, 0]]])


def test_any_strides_and_keywords(draw):
    image, grid = draw(2, 5, 6, 3), draw(4, 1, 2)
    views = {"input": image.permute(0, 3, 1, 2), "grid": grid.expand(2, 4, 3, 2)}
    ours, theirs = (op(**views, align_corners=True) for op in (pbt.grid_sample, F.grid_sample))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), [image, grid]) for y in (ours, theirs))
    )


def test_arguments_in_every_form_that_pullback_takes():
    theta = torch.eye(2, 3)[None]
    expected = F.affine_grid(theta, (1, 1, 2, 3), align_corners=False)
    for size in torch.tensor([1, 1, 2, 3]), np.array([1, 1, 2, 3]), [1, 1, torch.tensor(2), 3]:
        torch.testing.assert_close(pbt.affine_grid(theta, size, None), expected)
    image = torch.rand(1, 1, 2, 3)
    torch.testing.assert_close(pbt.grid_sample(image, expected.numpy()), image)


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda a, b: pbt.correlation_cost(a, b, 1, 1, 1, 1, 1, "channels_first"), [(2, 3, 4, 5)]),
        (
            lambda a, b: pbt.spatial_correlation_sample(a, b, 2, (3, 5)).flatten(1, 2),
            [(2, 3, 4, 5)],
        ),
        (lambda x: pbt.local_response_norm(x, 2, alpha=0.5), []),
        (pbt.grid_sample, [(2, 6, 7, 2)]),
        (lambda x, warp: pbt.resampler(x, warp, data_format="channels_first"), [(2, 6, 7, 2)]),
        (lambda x, warp: pbt.splat(x, warp, (3, 2), "channels_first"), [(2, 4, 5, 2)]),
    ],
)
def test_channels_last_stays_so_without_a_copy(f, shapes):
    xs = [torch.rand(shape, requires_grad=True) for shape in [(2, 3, 4, 5), *shapes]]
    turned = [
        x.contiguous(memory_format=torch.channels_last) if x.shape == xs[0].shape else x for x in xs
    ]
    gc.collect()
    before = pb.live_bytes()
    y = f(*turned)
    assert pb.live_bytes() - before == y.nbytes  # The tape would hold any copy of an input.
    y, gradients = with_gradients(f, turned)
    for x in y, gradients[0]:
        assert x.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close((y, gradients), with_gradients(f, xs))


@pytest.mark.parametrize("chosen", ["", "4"])
def test_pytorchs_thread_count_is_followed_until_ours_is_set(chosen, run_python, monkeypatch):
    monkeypatch.setenv("PULLBACK_NUM_THREADS", chosen)
    printed = run_python("""
        import torch, pullback as pb, pullback.torch as pbt
        count = pbt.wrap(lambda x: pb.exp(x)[0] * pb.get_num_threads())
        own, x = pb.get_num_threads(), torch.zeros(1 << 20)
        for theirs in 1, 5, 3:
            torch.set_num_threads(theirs)
            print(int(count(x)))
        assert pb.get_num_threads() == own
        pb.set_num_threads(2)
        print(int(count(x)))
    """)
    assert printed.split() == list("4442" if chosen else "1532")


def test_wrap_takes_nested_tensors_and_third_derivatives(draw):
    f = pbt.wrap(lambda xs, *, by: {"y": pb.sin(pb.concat(xs)) * by["scale"], "note": "text"})
    x = draw(2)
    result = f([x, x], by={"scale": torch.tensor(2, device=x.device)})
    y = result["y"]
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(y, -4 * x.cos())
    assert result["note"] == "text"


def test_wrap_keeps_a_custom_ops_pullback(draw):
    def cube(x):
        return pb.custom_op("cube", lambda x: x * x * x, lambda g, x: 3 * g * x * x)(x)

    x = draw(3)
    y = pbt.wrap(cube)(x)
    for _ in range(2):
        gc.collect()
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(y, 6 * x)


@pytest.mark.parametrize("f", [pbt.wrap(pb.exp), pbt.lrn])
def test_tensors_whose_memory_does_not_give_their_values(f):
    x = torch.rand(4, 6)
    negated = torch.complex(x, x).conj().imag
    torch.testing.assert_close(f(negated), f(-x))
    with pytest.raises((TypeError, RuntimeError), match=r"[Ss]parse"):
        f(x.to_sparse())
    for size in 8, 0:
        view = torch.rand(4, 6)[2:, ::2]
        view.untyped_storage().resize_(size)
        # Some versions of PyTorch notice it first.
        with pytest.raises((TypeError, RuntimeError), match=f"{f.__name__}: .*freed|out of bounds"):
            f(view)


def test_a_forked_child_does_not_wait_for_pytorchs_threads(run_python):
    printed = run_python("""
        import os, signal, numpy as np, torch, pullback.torch as pbt
        torch.set_num_threads(2)
        x = torch.from_numpy(np.ones((1024, 1024), np.float32))
        pbt.lrn(x)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int(pbt.lrn(x, 1).numpy()[5, 5] != 0.5))
        print(os.wait()[1])
    """)
    assert printed.split() == ["0"]


def test_a_dense_input_is_not_copied_and_forward_runs_once():
    x, seen = torch.ones(100, requires_grad=True), []

    def f(x):
        seen.append(x.numpy().ctypes.data)
        return x * x

    pbt.wrap(f)(x).sum().backward()
    assert seen == [x.data_ptr()] and x.grad.tolist() == [2] * 100


@pytest.mark.parametrize("f", [pbt.wrap(pb.exp), pbt.lrn])
def test_writing_to_an_input_before_backward_is_an_error(f, draw):
    x = draw(3) * 1
    y = f(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("f", [pb.exp, lambda x: pb.exp(x).reshape((1, -1))])
def test_a_result_that_the_tape_needs_may_be_overwritten(f, draw):
    x = draw(30)
    pbt.wrap(f)(x).mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.exp())


def test_writing_to_a_result_changes_no_captured_tensor():
    constant = pb.ones(30)
    pbt.wrap(lambda: constant)().zero_()
    assert constant.sum().item() == 30


def test_the_tape_does_not_keep_a_result_alive(draw):
    x = draw(10, 100)
    gc.collect()
    before = pb.live_bytes()
    loss = pbt.lrn(x).sum()
    assert loss.requires_grad and pb.live_bytes() == before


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


def test_autocast(torch_device):
    layer = torch.nn.Conv2d(1, 2, 1, device=torch_device)
    grid = torch.zeros(1, 2, 2, 2, device=torch_device, requires_grad=True)
    with torch.autocast(torch_device, torch.bfloat16):
        features = layer(torch.rand(1, 1, 4, 4, device=torch_device))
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


@pytest.mark.parametrize(
    ("dtype", "shape"), [("bfloat16", [2, 3]), ("bool", [5]), ("int64", []), ("float32", [0, 3])]
)
def test_a_result_is_made_from_a_storage_without_being_a_view(dtype, shape, torch_device):
    expected = torch.ones(shape, dtype=getattr(torch, dtype), device=torch_device)
    found = Gpus.tensor(expected.clone().untyped_storage(), dtype, shape)
    torch.testing.assert_close(found, expected)
    assert found.is_contiguous() and found._base is None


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
    with pytest.raises(TypeError, match=r"grid_sample.*align"):
        pbt.grid_sample(draw(1, 1, 2, 2), draw(1, 2, 2, 2), align=True)
    with pytest.raises(ValueError, match="deformable_attention: shapes must list a pair"):
        pbt.deformable_attention(draw(1, 6, 1, 1), (2, 3), draw(1, 1, 1, 1, 1, 2), draw(1))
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

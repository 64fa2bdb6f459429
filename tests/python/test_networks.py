"""PWC-Net, ResNet-18 and VoxelMorph, as the benchmarks write them, given PyTorch's state dict."""

import gc
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import pullback as pb

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import pullback_networks
import torch_networks
from cases import make_weights
from kinks import paired_step, to_numpy

SMALL = {
    "PWCNet": [(1, 3, 64, 128)] * 2,
    "ResNet18": [(3, 3, 40, 33)],
    "VoxelMorph": [(1, 2, 16, 16, 16)],
}
# Here most of the 3x3 convolutions are large enough for Winograd's algorithm.
LARGER = {
    "PWCNet": [(1, 3, 128, 192)] * 2,
    "ResNet18": [(2, 3, 128, 112)],
    "VoxelMorph": [(1, 2, 16, 32, 32)],
}


def widen(member):
    """Makes a new module's float32 state float64."""
    if isinstance(member, pb.Tensor) and member.dtype == pb.float32:
        return pb.tensor(member.numpy(), pb.float64, requires_grad=member.requires_grad)
    if isinstance(member, list):
        return [widen(item) for item in member]
    if isinstance(member, pb.nn.Module):
        for key, value in list(vars(member).items()):
            setattr(member, key, widen(value))
    return member


def both_networks(name, dtype):
    theirs = getattr(torch_networks, name)()
    weights = make_weights(theirs.named_parameters())
    theirs.load_state_dict({k: torch.tensor(v) for k, v in weights.items()}, strict=False)
    theirs.to(getattr(torch, dtype))
    ours = getattr(pullback_networks, name)()
    if dtype == "float64":
        widen(ours)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def normal(shapes, dtype):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_close(what, ours, theirs, tolerance):
    """No element is off by more than `tolerance` of its own size plus the root mean square."""
    scale = np.sqrt(np.mean(np.square(theirs, dtype=np.float64)))
    assert scale > 0, what
    np.testing.assert_allclose(
        ours, theirs, tolerance, tolerance * scale, err_msg=what, strict=True
    )


def step(model, inputs):
    """The result, then the gradients of the inputs and of each parameter, by name."""
    result = model(*inputs)
    (result * result).sum().backward()
    tracked = [*enumerate(inputs), *model.named_parameters()]
    return {"result": to_numpy(result)} | {str(name): to_numpy(x.grad) for name, x in tracked}


@pytest.mark.parametrize("name", SMALL)
def test_float64_step_matches_pytorch(name):
    """In float64 nothing lies within rounding of a kink, so each network runs just as it is."""
    ours, theirs = both_networks(name, "float64")
    inputs = normal(SMALL[name], "float64")
    actual = step(ours, [pb.tensor(x, requires_grad=True) for x in inputs])
    expected = step(theirs, [torch.tensor(x, requires_grad=True) for x in inputs])
    assert actual.keys() == expected.keys()
    for key in expected:
        assert_close(key, actual[key], expected[key], 1e-10)


@pytest.mark.parametrize("name", LARGER)
def test_float32_step_matches_pytorch_on_the_same_side_of_each_kink(name):
    ours, theirs = both_networks(name, "float32")
    compared = 0
    for what, actual, expected in paired_step(ours, theirs, normal(LARGER[name], "float32")):
        assert_close(what, actual, expected, 1e-3)  # five times what one convolution may be off
        compared += what.startswith("the gradient")
    assert compared == len(LARGER[name]) + len(ours.parameters())


def test_resnet_keeps_running_statistics_and_uses_them_in_eval_mode():
    ours, theirs = both_networks("ResNet18", "float64")
    *batches, image = normal([(3, 3, 40, 33), (2, 3, 33, 33), (1, 3, 32, 32)], "float64")
    for batch in batches:
        ours(pb.tensor(batch))
        theirs(torch.tensor(batch))
    actual, expected = ours.eval()(pb.tensor(image)), theirs.eval()(torch.tensor(image))
    assert_close("the scores", to_numpy(actual), to_numpy(expected), 1e-10)

    state, expected_state = ours.state_dict(), theirs.state_dict()
    assert list(state) == list(expected_state)
    assert state["layer4.0.downsample.1.num_batches_tracked"].item() == len(batches)
    for key, value in theirs.named_buffers():
        assert_close(key, to_numpy(state[key]), to_numpy(value), 1e-10)


def bytes_saved_by_pytorch(model, inputs):
    """What its tape holds, besides the inputs and the module's own state."""
    storages = {}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(*inputs)
    for x in [*inputs, *model.state_dict().values()]:
        storages.pop(x.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("name", LARGER)
def test_tape_is_no_larger_than_pytorchs_and_backward_frees_it(name):
    ours, theirs = both_networks(name, "float32")
    inputs = normal(LARGER[name], "float32")
    tensors = [pb.tensor(x) for x in inputs]
    gc.collect()
    before = pb.live_bytes()
    loss = ours(*tensors).sum()
    tape = pb.live_bytes() - before - loss.numpy().nbytes
    # VoxelMorph warps one channel of its input. That slice is a view there, and a copy here.
    copied = inputs[0][:, :1].nbytes if name == "VoxelMorph" else 0
    assert 0 < tape <= bytes_saved_by_pytorch(theirs, [torch.tensor(x) for x in inputs]) + copied

    loss.backward()
    kept = [loss, *(parameter.grad for parameter in ours.parameters())]
    assert pb.live_bytes() - before == sum(x.numpy().nbytes for x in kept)

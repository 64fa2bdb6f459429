"""Layers, buffers, modes, freezing and optimisers, beside PyTorch's where it has the same."""

import copy
import dataclasses
import pickle
from collections import OrderedDict

import numpy as np
import pytest

import pullback as pb

torch = pytest.importorskip("torch")
nn = pb.nn

CLONES = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


def assert_close(ours, theirs, tolerance=2e-5):
    theirs = theirs.detach().numpy()
    assert (ours.shape, str(ours.dtype)) == (theirs.shape, str(theirs.dtype))
    np.testing.assert_allclose(ours.to("cpu").numpy(), theirs, rtol=tolerance, atol=tolerance)


def assert_same_state(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, value in ours.state_dict().items():
        assert_close(value, theirs.state_dict()[name])


IMAGES, VOLUMES = (3, 4, 5, 6), (2, 4, 3, 4, 5)
NORMS = [
    ("BatchNorm2d", (4,), IMAGES),
    ("BatchNorm2d", (4, 0.1, None), IMAGES),
    ("BatchNorm2d", (4, 1e-5, 0.3, False), IMAGES),
    ("BatchNorm2d", (4, 1e-5, 0.1, True, False), IMAGES),
    ("BatchNorm3d", (4,), VOLUMES),
    ("InstanceNorm2d", (4,), IMAGES),
    ("InstanceNorm2d", (4, 0.1, 0.3, True, True), IMAGES),
    ("InstanceNorm2d", (4, 0.1, 0.3, False, True), IMAGES[1:]),
    ("GroupNorm", (2, 4), IMAGES),
    ("GroupNorm", (2, 4, 0.1, False), VOLUMES),
    ("LayerNorm", (6,), IMAGES),
    ("LayerNorm", ([5, 6], 0.1, True, False), IMAGES),
    ("LayerNorm", (6, 0.1, False), IMAGES),
]
OTHERS = [
    ("Conv2d", (4, 6, 3, 2, 1, 1, 2, False), IMAGES),
    ("Conv2d", (4, 4, (3, 5), 1, "same", 2, 4), IMAGES),
    ("Conv2d", (4, 2, 2, 2, "valid"), IMAGES),
    ("Conv3d", (4, 6, (1, 2, 3), (1, 2, 1), 1, 1, 2), VOLUMES),
    ("ConvTranspose2d", (4, 6, (2, 3), 2, 1, 1, 2, True, (2, 1)), IMAGES),
    ("ReLU", (True,), IMAGES),
    ("LeakyReLU", (0.3, True), IMAGES),
]


@pytest.mark.parametrize(("name", "arguments", "shape"), NORMS + OTHERS)
def test_a_layer_trains_and_evaluates_as_pytorchs_does(name, arguments, shape, device):
    torch.manual_seed(0)
    ours, theirs = getattr(nn, name)(*arguments).to(device), getattr(torch.nn, name)(*arguments)
    if "Norm" in name:
        assert_same_state(ours, theirs)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())

    for mode in True, True, False, True:
        x = 1 + 2 * torch.randn(shape)
        y = ours.train(mode)(pb.tensor(x, device=device))
        expected = theirs.train(mode)(x)
        assert_close(y, expected)
        assert_same_state(ours, theirs)
    if ours.parameters():
        cotangent = torch.randn_like(expected)
        y.backward(cotangent.numpy())
        expected.backward(cotangent)
    for parameter, their in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(parameter.grad, their.grad)


def test_a_seed_draws_each_weight_and_then_its_bias():
    for make, bound in [
        (lambda **r: nn.Linear(9, 2, **r), 1 / 3),
        (lambda **r: nn.Conv2d(8, 2, 2, groups=2, **r), 1 / 4),
        (lambda **r: nn.Conv3d(2, 3, 2, **r), 1 / 4),
        (lambda **r: nn.ConvTranspose2d(2, 18, 2, groups=2, **r), 1 / 6),
        (lambda **r: nn.FlexConvolution(4, 2, 5, **r), 1 / 10),
    ]:
        random = pb.Random(3)
        for parameter in make(random=pb.Random(3)).parameters():
            assert parameter.tolist() == random.uniform(parameter.shape, -bound, bound).tolist()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.Linear(0, 1), ValueError, "Linear: n_in must be at least 1"),
        (lambda: nn.Conv2d(1, 1.5, 1), TypeError, "Conv2d: c_out must be an integer"),
        (lambda: nn.Conv2d(4, 6, 1, groups=4), ValueError, "Conv2d: groups must divide"),
        (lambda: nn.Conv2d(1, 1, 3, 2, "same"), ValueError, "stride of 1"),
        (lambda: nn.Conv2d(1, 1, 3, padding="full"), ValueError, "'same', 'valid'"),
        (lambda: nn.Conv3d(1, 1, (3, 3)), ValueError, "Conv3d: kernel_size must be 1 or 3"),
        (lambda: nn.ConvTranspose2d(1, 1, 3, padding="same"), TypeError, "padding"),
        (lambda: nn.GroupNorm(3, 4), ValueError, "GroupNorm: num_groups must divide"),
        (lambda: nn.BatchNorm2d(2)(pb.ones((2, 2, 2))), ValueError, r"2d: .*\[N, C, H, W\]"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, r"Sequential\(\*layers\)"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "layer 0 must be a module"),
        (lambda: nn.Linear(1, 1).register_buffer("bias", 0), ValueError, "already has 'bias'"),
        (lambda: nn.Module().register_buffer("a.b", 0), ValueError, "without dots"),
        (lambda: nn.Module().train("no"), TypeError, "train: mode"),
        (lambda: pb.optim.SGD(nn.BatchNorm2d(1).buffers(), 1), ValueError, "SGD: .* is a buffer"),
        (lambda: pb.optim.AdamW(nn.Linear(1, 1).parameters(), eps=-1), ValueError, "AdamW: eps"),
        (lambda: pb.optim.clip_grad_norm([], -1), ValueError, "clip_grad_norm: max_norm"),
    ],
)
def test_misuse_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_sequential_holds_modules_and_functions():
    first, last = nn.Linear(2, 3), nn.Linear(3, 1, bias=False)
    model, x = nn.Sequential(first, pb.tanh, last), pb.ones((1, 2))
    assert list(model.state_dict()) == ["0.weight", "0.bias", "2.weight"]
    assert (len(model), list(model), model[-1]) == (3, [first, pb.tanh, last], last)
    assert model(x).item() == last(pb.tanh(first(x))).item() == model[1:](model[:1](x)).item()
    assert list(model[1:].state_dict()) == ["2.weight"]
    model[2] = pb.sum
    assert list(model.state_dict()) == ["0.weight", "0.bias"] and model(x).shape == ()
    assert list(nn.Sequential(OrderedDict(head=last)).state_dict()) == ["head.weight"]
    assert nn.Sequential()(x) is x


class Counter(nn.Module):
    def __init__(self):  # It does not call super().__init__().
        self.register_buffer("calls", pb.tensor(0))
        self.register_buffer("last", None)
        self.scale = pb.ones(1, requires_grad=True)

    def forward(self, x):
        self.calls += 1
        self.last = self.scale * x


@pytest.mark.parametrize("clone", CLONES)
def test_a_buffer_stays_one_when_assigned_copied_and_moved(clone, device):
    model = Counter()
    assert list(model.state_dict()) == ["calls", "scale"]
    model(2)
    before, twin = model.state_dict(), clone(model).to(device)
    assert [x.device for x in twin.buffers()] == [device] * 2
    twin(3)
    assert [x.tolist() for x in twin.state_dict().values()] == [2, [3], [1]]
    assert twin.parameters() == [twin.scale] and not twin.last.requires_grad
    assert not twin.last.is_parameter
    twin.load_state_dict(before | {"calls": np.float32(7)})
    assert (twin.calls.item(), twin.calls.dtype, twin.last.item()) == (7, pb.int64, 2)
    with pytest.raises(RuntimeError, match="buffer"):
        twin.last.requires_grad = True


def test_recompute_counts_a_batch_once():
    plain, recomputed = nn.BatchNorm2d(2, momentum=None), nn.BatchNorm2d(2, momentum=None)
    x = pb.tensor(pb.Random(0).normal((2, 2, 2, 2)), requires_grad=True)
    plain(x)
    pb.recompute(recomputed, x).sum().backward()
    for name, value in plain.state_dict().items():
        assert recomputed.state_dict()[name].tolist() == value.tolist()


def test_load_state_dict_lists_every_name_that_does_not_fit():
    model = nn.BatchNorm2d(1)
    state = {"z": 0, "running_var": torch.full((1,), 2, dtype=torch.bfloat16), "a": 0}
    missing = ["weight", "bias", "running_mean", "num_batches_tracked"]
    with pytest.raises(ValueError) as error:
        model.load_state_dict(state)
    assert all(f"'{name}'" in str(error.value) for name in [*missing, "a", "z"])
    with pytest.raises(ValueError, match="'weight' must be"):
        model.load_state_dict(state | {"weight": np.ones(2)}, strict=False)
    assert model.running_var.item() == 1
    keys = model.load_state_dict(state, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == keys == (missing, ["z", "a"])
    assert model.running_var.item() == 2


def test_the_mode_reaches_every_module_and_respects_their_own_names():
    class Loop(nn.Module):
        def __init__(self):
            self.training = nn.BatchNorm2d(1)

        def train(self, batches):
            raise AssertionError("this is not the mode's method")

        eval = train

    class ReadOnly(nn.Module):
        training = property(lambda self: "own")

    class AlwaysEvaluating(nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(False)

    model = nn.Sequential(Loop(), ReadOnly(), AlwaysEvaluating(1))
    model.extra = {"list": [nn.ReLU()], "cycle": model}
    for mode in False, True:
        assert (model.train() if mode else model.eval()) is model
        assert (
            model.training is model[0].training.training is model.extra["list"][0].training is mode
        )
        assert (model[1].training, model[2].training) == ("own", False)
    assert "0.training.running_mean" in model.state_dict()


@pytest.mark.parametrize("clone", CLONES)
def test_a_frozen_parameter_is_saved_but_not_trained(clone, device):
    model = nn.Linear(1, 1).to(device)
    sgd, start = pb.optim.SGD(model.parameters(), lr=1, weight_decay=1), model.state_dict()
    model([[1.0]]).backward()
    model.weight.requires_grad = False
    model, sgd = clone((model, sgd))
    sgd.step()  # The weight still has the gradient from before.
    assert (
        model.weight.item() == start["weight"].item() and model.bias.item() != start["bias"].item()
    )
    sgd.zero_grad()
    model([[1.0]]).backward()
    assert model.weight.grad is None and not model.weight.requires_grad
    model.load_state_dict(model.state_dict() | {"weight": [[4.0]]})

    model.weight.requires_grad = True
    model([[2.0]]).backward()
    sgd.step()
    assert model.weight.item() == 4 - (2 + 4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9}),
        ("Adam", {"weight_decay": 0.1, "eps": 0.01}),
        ("AdamW", {}),
        ("AdamW", {"weight_decay": 0.5, "betas": (0.5, 0.8)}),
    ],
)
def test_clipped_steps_follow_pytorch(name, options, dtype, tolerance, device):
    random = np.random.default_rng(0)
    # The last is long enough for threads, and ends within a vector.
    starts = [random.normal(size=shape).astype(dtype) for shape in [(), (0,), (3, 5), (70_001,)]]
    ours = [pb.tensor(x, device=device, requires_grad=True) for x in starts]
    theirs = [torch.tensor(x, requires_grad=True) for x in starts]
    optimizer = getattr(pb.optim, name)(ours, lr=0.1, **options)
    reference = getattr(torch.optim, name)(theirs, lr=0.1, **options)
    for step, max_norm in enumerate([100, 1000, np.inf, 1]):
        for i, (w, their) in enumerate(zip(ours, theirs, strict=True)):
            gradient = None if i == step else random.normal(size=w.shape).astype(dtype)
            w.grad, their.grad = gradient, None if gradient is None else torch.tensor(gradient)
        norm = pb.optim.clip_grad_norm(iter(ours), max_norm)
        assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm), tolerance)
        optimizer.step()
        reference.step()
    for w, their in zip(ours, theirs, strict=True):
        assert_close(w, their, tolerance)


def test_clipping_half_gradients_does_not_overflow(device):
    w = pb.zeros(4, "float16", device, requires_grad=True)
    assert pb.optim.clip_grad_norm(w, 1).item() == 0
    w.grad = pb.full(4, 60_000.0)
    assert pb.optim.clip_grad_norm([w, w], 1).item() == 120_000
    assert w.grad.tolist() == [0.5] * 4


def test_clipping_gradients_whose_squares_overflow(device):
    w = pb.zeros(2, device=device, requires_grad=True)
    w.grad = pb.tensor([3e19, 4e19])
    assert pb.optim.clip_grad_norm([w], 5).item() == pytest.approx(5e19)
    assert w.grad.tolist() == pytest.approx([3, 4])


def test_a_module_assigned_to_a_sequential_is_its_last_layer():
    model = pb.nn.Sequential(pb.relu)
    model.head = pb.nn.Linear(2, 5)
    assert model(pb.ones(2)).shape == (5,)
    with pytest.raises(ValueError, match="'forward' is taken"):
        pb.nn.Sequential({"forward": pb.relu})


def test_only_a_registered_name_makes_a_buffer_part_of_the_state():
    module = pb.nn.Module()
    module.register_buffer("mean", pb.zeros(2))
    module.history, module.variance = [module.mean], pb.ones(2)
    pb.batch_norm(pb.eye(2), module.mean, module.variance, training=True)
    assert list(module.state_dict()) == ["mean"]


def test_states_as_pytorch_gives_them():
    theirs, ours = torch.nn.BatchNorm2d(2), pb.nn.BatchNorm2d(2)
    torch.nn.init.constant_(theirs.weight, 3)
    state = theirs.state_dict(keep_vars=True)
    ours.load_state_dict(state)
    assert ours.weight.tolist() == [3, 3]
    assert ours.load_state_dict(state | {"note": "text"}, strict=False) == ([], ["note"])


def test_an_override_of_train_may_have_more_options():
    class Frozen(pb.nn.BatchNorm2d):
        def train(self, mode=True, freeze=True):
            return super().train(mode and not freeze)

    assert not pb.nn.Sequential(Frozen(1)).train()[0].training


def test_base_classes_and_fields_keep_their_own_names():
    class Trainer:
        def train(self, steps):
            return steps

    class Model(pb.nn.Module, Trainer):
        @property
        def broken(self):
            return self.absent

    @dataclasses.dataclass
    class Settings(pb.nn.Module):
        training: bool
        train: bool
        width: int

    assert Model().train(7) == 7 and Model().eval().training is False
    assert dataclasses.astuple(Settings(False, True, 3)) == (False, True, 3)
    with pytest.raises(AttributeError, match="absent"):
        Model().broken  # noqa: B018

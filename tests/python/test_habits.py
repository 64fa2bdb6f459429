"""PyTorch's spellings get errors that give ours."""

import inspect

import pytest

import pullback as pb
from pullback import _habits

X = pb.ones((3, 3))


SUGGESTIONS = [*_habits.NAMES.values(), *_habits.MODULE_NAMES.values(), *_habits.DTYPES.values()]


@pytest.mark.parametrize("spelling", " or ".join(SUGGESTIONS).split(" or "))
def test_every_suggested_spelling_runs(spelling):
    x = pb.tensor([[2.0, 0, 0], [0, 1, 0], [0, 0, 1]], requires_grad=True)
    names = {"pb": pb, "x": x, "y": x.sum() if "gradients" in spelling else x, "f": pb.sin}
    names |= {"parameter": x, "optimizer": pb.optim.SGD([x], lr=1), "mask": x > 0}
    names |= {"shape": (1, 3, 3), "axes": (1, 0), "axis": 0, "indices": [[0, 1, 2]], "n": 3}
    names |= {"start": 0, "stop": 1, "low": 0, "high": 1, "value": 1, "seed": 0}
    names |= {"number_of_parts": 3, "indices_of_cuts": [1], "p": 0.5}
    names |= {"module": pb.nn.Linear(1, 1), "layers": [pb.relu]}
    if "eye(n)" in spelling:
        names["indices"] = pb.tensor([0, 2])
    exec(spelling if len(pb.devices()) > 1 else spelling.replace("cuda", "cpu"), names)


def test_every_suggested_keyword_exists():
    functions = [*vars(pb._core).values(), X.backward, pb.nn.Conv2d.__init__, pb.nn.Linear.__init__]
    ours = {p for f in functions if inspect.isroutine(f) for p in inspect.signature(f).parameters}
    assert set(" ".join(_habits.KEYWORDS.values()).split()) <= ours


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: X.permute(1, 0), AttributeError, "'permute'. Write `pb.permute_dims(x, axes)`"),
        (lambda: X.view(9), AttributeError, "`x.reshape(shape)`"),
        (lambda: X.transpose(0, 1), AttributeError, "`x.mT` or `pb.permute_dims(x, axes)`"),
        (lambda: X.exp(), AttributeError, "`pb.exp`"),
        (lambda: X.clamp_(0, 1), AttributeError, "`pb.clip(x, low, high)` instead. Nothing"),
        (lambda: X.split(2), AttributeError, "`pb.split(x, number_of_parts, axis)` or"),
        (lambda: pb.split(X, [1, 2], dim=1), TypeError, "the indices of the cuts"),
        (lambda: X.requires_grad_(False), AttributeError, "`parameter.requires_grad = False`"),
        (lambda: pb.float, AttributeError, "`pb.float32`"),
        (lambda: pb.nn.ModuleList, AttributeError, "`[x, y]`"),
        (lambda: pb.optim.clip_grad_norm_, AttributeError, "`pb.optim.clip_grad_norm`"),
        (lambda: pb.nn.Linear(in_features=1, out_features=2), TypeError, "`n_in=` for"),
        (lambda: pb.nn.Conv2d(1, 1, 3, padding_mode="reflect"), TypeError, "`pb.pad("),
        (lambda: pb.nn.BatchNorm2d(1, device="cpu"), TypeError, "`.to(device)`"),
        (lambda: pb.nn.ReLU().zero_grad(), AttributeError, "`optimizer.zero_grad()`"),
        (lambda: pb.pad(X, (1, 1, 1, 1)), ValueError, "(left, right)"),
        (lambda: pb.cat([X, X]), AttributeError, "module 'pullback' has no attribute 'cat'. Write"),
        (lambda: pb.linalg.norm(X), AttributeError, "`pb.vector_norm(x, axis)`"),
        (lambda: pb.nn.Parameter(X), AttributeError, "requires_grad=True"),
        (lambda: X.sum(dim=0, keepdim=True), TypeError, "`axis=` for `dim=` and `keepdims=` for"),
        (lambda: pb.concat([X, X], dim=0), TypeError, "`axis=` for `dim=`"),
        (lambda: pb.softmax(X, axis=0), TypeError, "`dim=` for `axis=`"),
        (lambda: pb.linalg.cross(X, X, dim=0), TypeError, "`axis=` for `dim=`"),
        (lambda: X.backward(gradient=X), TypeError, "`cotangent=` for `gradient=`"),
        (lambda: pb.zeros(2, 3), TypeError, "`zeros((2, 3))`"),
        (lambda: pb.ones(2, 3, 4, dtype=pb.int32), TypeError, "`ones((2, 3, 4))`"),
        (lambda: pb.zeros(1, 2, 3, 4, 5), TypeError, "`zeros((1, 2, 3, 4, 5))`"),
        (lambda: pb.Random().normal(2, 3), TypeError, "`normal((2, 3))`"),
        (lambda: pb.permute_dims(X, 1, 0), TypeError, "`permute_dims(x, (1, 0))`"),
        (lambda: X.to(pb.float64), TypeError, "astype(dtype)"),
        (lambda: pb.max(X, X), ValueError, "`pb.maximum(x, y)`"),
        (lambda: pb.pad(X, 1, "reflect"), TypeError, "`mode=`"),
    ],
)
def test_the_error_gives_our_spelling(call, error, words):
    with pytest.raises(error) as caught:
        call()
    assert words in str(caught.value)


def test_a_name_that_we_lack_is_still_absent():
    for name in [*_habits.SPELLINGS.keys() - {"device"}, "nonsense", "_private", ""]:
        assert not hasattr(X, name)
    assert not hasattr(pb, "cat")
    with pytest.raises(AttributeError, match=r"has no attribute 'nonsense'$"):
        X.nonsense  # noqa: B018

"""pullback.torch under torch.func, forward mode and checkpointing, beside plain backward passes."""

import pytest
import torch
from torch import func
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_calls import CASES, each_case, needs_operators, with_gradients

import pullback.torch as pbt


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def of_one_vector(case):
    """A cubic loss as a function of all the inputs, laid end to end, and a value for them."""
    xs = case.draw(batch=1, length=3, requires_grad=False)

    def loss(vector):
        parts = vector.split([x.numel() for x in xs])
        inputs = [part.reshape(x.shape) for part, x in zip(parts, xs, strict=True)]
        return (case.f(*inputs) ** 3).sum()

    return loss, torch.cat([x.flatten() for x in xs])


@each_case
def test_both_modes_agree_with_finite_differences(case):
    xs = case.draw(batch=1, length=3)
    assert torch.autograd.gradcheck(case.f, xs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(case.f, xs, check_fwd_over_rev=True, fast_mode=True)


@each_case
def test_a_result_may_be_overwritten(case):
    xs = case.draw()
    assert_close(
        with_gradients(lambda *xs: case.f(*xs).sub_(0.3).relu_(), xs),
        with_gradients(lambda *xs: (case.f(*xs) - 0.3).relu(), xs),
    )


@each_case
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(case, reentrant):
    xs = case.draw()
    expected = torch.autograd.grad(case.f(*xs).square().sum(), xs)
    checkpoint(case.f, *xs, use_reentrant=reentrant).square().sum().backward()
    assert_close([x.grad for x in xs], expected)


@pytest.mark.parametrize("axes", [1, 2])
def test_a_pyramid_serves_checkpointed_lookups(axes):
    a, b, coords = CASES["CorrelationPyramid"].draw()

    def lookups(run):
        pyramid = pbt.CorrelationPyramid(a, b, 2, 1)
        total = sum(run(pyramid, coords[:, :axes] + i) for i in range(2))
        return torch.autograd.grad(total.square().sum(), [a, b, coords])

    assert_close(
        lookups(lambda f, x: checkpoint(f, x, use_reentrant=False)), lookups(lambda f, x: f(x))
    )


@needs_operators
@each_case
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
def test_jacobians(case, transform):
    xs = case.draw(requires_grad=False)
    assert_close(transform(case.f, tuple(range(len(xs))))(*xs), jacobian(case.f, tuple(xs)))


@needs_operators
@each_case
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_the_older_vmap_of_autograd(case, strategy):
    xs = tuple(case.draw())
    assert_close(jacobian(case.f, xs, vectorize=True, strategy=strategy), jacobian(case.f, xs))


@needs_operators
@each_case
def test_every_nesting_gives_the_hessian(case):
    loss, x = of_one_vector(case)
    expected = hessian(loss, x)
    assert expected.abs().max() > 0
    u, v = torch.rand(2, len(x), dtype=x.dtype)

    def slope(x):
        return func.jvp(loss, (x,), (u,))[1]

    assert_close(func.jvp(slope, (x,), (v,))[1], u @ expected @ v)
    assert_close(func.grad(slope)(x), expected @ u)
    assert_close(func.jacrev(func.grad(loss))(x), expected)
    assert_close(func.jacfwd(func.grad(loss))(x), expected)


@needs_operators
def test_third_derivatives_in_any_mixture_of_modes():
    x = torch.rand(3, dtype=torch.float64)

    def reference(x):
        return x / (1 + (x * x).sum()).sqrt()

    expected = func.jacrev(func.jacrev(func.jacrev(reference)))(x)
    for modes in range(8):
        f = pbt.lrn
        for place in range(3):
            f = (func.jacfwd if modes >> place & 1 else func.jacrev)(f)
        assert_close(f(x), expected)


@needs_operators
@each_case
def test_vmap_over_any_inputs_and_their_gradients(case):
    items = [case.draw(requires_grad=False) for _ in range(3)]
    count = len(items[0])

    def f(*xs):
        y, pull = func.vjp(case.f, *xs)
        return y, *pull(y.cos())

    for chosen in [range(count), *([i] for i in range(count))]:
        calls = [[xs[i] if i in chosen else items[0][i] for i in range(count)] for xs in items]
        stacked = [torch.stack(column, -1) for column in zip(*calls, strict=True)]
        inputs = [stacked[i] if i in chosen else items[0][i] for i in range(count)]
        got = func.vmap(f, tuple(-1 if i in chosen else None for i in range(count)))(*inputs)
        expected = zip(*(f(*xs) for xs in calls), strict=True)
        assert_close(got, [torch.stack(column) for column in expected])


class OurCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.namespace == "pullback"
        return op(*args, **kwargs or {})


@needs_operators
@each_case
def test_vmap_is_not_a_loop(case):
    xs = case.draw(requires_grad=False)
    with OurCalls() as once:
        case.f(*xs)
    with OurCalls() as mapped:
        func.vmap(func.vmap(lambda x: case.f(x, *xs[1:])))(xs[0].expand(2, 3, *xs[0].shape))
    assert mapped.count == once.count > 0


@needs_operators
def test_an_ensemble_of_deformable_convolutions_is_one_call():
    case = CASES["deform_conv2d"]
    with OurCalls() as calls:
        func.vmap(case.f)(*(x.expand(3, *x.shape) for x in case.draw(requires_grad=False)))
    assert calls.count == 1


@needs_operators
def test_each_item_may_have_levels_of_its_own_shapes():
    value, weights = torch.rand(1, 6, 1, 2), torch.rand(1, 4, 1, 1, 3)
    locations, shapes = torch.rand(*weights.shape, 2), torch.tensor([[[2, 3]], [[3, 2]]])

    def attend(levels):
        return pbt.deformable_attention(value, levels, locations, weights)

    assert_close(func.vmap(attend)(shapes), torch.stack([attend(levels) for levels in shapes]))


@needs_operators
def test_autograd_goes_through_vmap():
    case = CASES["grid_sample"]
    xs = [torch.stack(pair) for pair in zip(case.draw(), case.draw(), strict=True)]
    looped = with_gradients(lambda a, b: torch.stack(list(map(case.f, a, b))), xs)
    assert_close(with_gradients(func.vmap(case.f), xs), looped)

"""`recompute` gives the gradients of the plain call, in less memory, or refuses."""

import collections
import gc
import weakref

import numpy as np
import pytest

import pullback as pb


def call(f, *xs):
    return f(*xs)


def parameter(seed, shape, device):
    values = np.random.default_rng(seed).normal(size=shape)
    return pb.tensor(values, device=device, requires_grad=True)


def assert_as_without(program):
    """`program(run)` calls functions through `run`, and returns the tensors to compare."""
    for actual, expected in zip(program(pb.recompute), program(call), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-12, atol=1e-14)


def test_captured_tensors_get_their_gradients_once(device):
    def program(run):
        x, w = parameter(0, 3, device), parameter(1, 3, device)
        h = pb.exp(w * x)  # It depends on the two others, which `f` also reads directly.
        run(lambda a, b, power: pb.sin(a * h + b * w) ** power, x, x, 2).sum().backward()
        run(lambda: (w * w).sum()).backward()
        return x.grad, w.grad

    assert_as_without(program)


def test_nested_calls_have_derivatives_of_any_order(device):
    def f(x, w):
        h = pb.cos(w)
        inner = lambda a: (pb.tanh(a * w), a * h)  # noqa: E731
        return pb.recompute(lambda a: pb.multiply(*pb.recompute(inner, a * h)), x)

    x, w = parameter(0, 2, device), parameter(1, 2, device)
    assert pb.gradcheck(f, [x, w], order=3)
    _, tangent = pb.jvp(f, [x, w], [w, x])
    _, expected = pb.jvp(
        lambda x, w: pb.tanh(x * pb.cos(w) * w) * x * pb.cos(w) ** 2, [x, w], [w, x]
    )
    np.testing.assert_allclose(tangent.numpy(), expected.numpy())


def test_a_function_may_take_derivatives_and_read_values(device):
    def program(run):
        x = parameter(0, 3, device)
        f = lambda a: pb.grad(lambda b: run(pb.sin, b * a).sum())(a) * a[0].item()  # noqa: E731
        (slope,) = pb.gradients(run(f, x).sum(), [x], create_graph=True)
        return slope, *pb.gradients(slope.sum(), [x])

    assert_as_without(program)


def test_results_of_every_kind(device):
    Results = collections.namedtuple("Results", "wide narrow index nothing given unused")

    def program(run):
        x = parameter(0, (2, 3), device)

        def f(a):
            narrow = (a * a).astype(pb.float16).sum(0)
            return Results(pb.sin(a), narrow, a.argmax(), None, a, pb.sqrt(a * 0))

        y = run(f, x)
        assert (y.narrow.dtype, y.nothing) == (pb.float16, None)
        (y.wide.sum() + 2 * y.narrow.sum() + y.given.sum()).backward()
        return y.wide, y.narrow, y.index, x.grad

    assert_as_without(program)


def test_random_numbers_are_drawn_once(device):
    def program(run):
        x, random = parameter(0, 8, device), pb.Random(3)

        def noisy(a):
            mask = random.uniform(8, device=device) > 0.5
            return (a * a * mask)[random.permutation(8, device)]

        y = run(lambda a: run(noisy, a) * random.normal(8, device=device), x).sum()
        random.normal(5)
        y.backward(retain_graph=True)
        y.backward()
        return x.grad, random.state()

    assert_as_without(program)


def test_the_second_run_sees_the_old_parameters(device):
    def program(run):
        x, w = parameter(0, 3, device), parameter(1, 3, device)
        y = run(lambda a: pb.sin(a * w), x).sum()
        w -= 1
        w.requires_grad = False
        x.assign(5)
        y.backward()
        return x.grad, w.grad, w

    assert_as_without(program)


def test_running_statistics_are_updated_once(device):
    def program(run):
        norm = pb.nn.BatchNorm2d(2).to(device)
        x = parameter(0, (3, 2, 2, 2), device)
        pb.sin(run(lambda a: norm(pb.exp(norm(a))), x)).sum().backward()
        return x.grad, *(w.grad for w in norm.parameters()), *norm.state_dict().values()

    assert_as_without(program)


@pytest.mark.parametrize("change", ["noise", "shuffle", "variable", "shape"])
def test_a_function_that_does_not_repeat_itself_is_refused(change, device):
    random = np.random.default_rng(0)
    x, w = parameter(0, 500, device), parameter(0, 500, device)
    captured, shape = x, (500,)
    functions = {
        "noise": lambda a: a * (random.random(500) < 0.5),
        "shuffle": lambda a: a[random.permutation(500)],
        "variable": lambda a: a * captured,
        "shape": lambda a: pb.sin(a).reshape(shape),
    }
    y = pb.recompute(functions[change], x).sum()
    captured, shape = w, (2, 250)
    with pytest.raises(RuntimeError, match="recompute: the function did something else"):
        y.backward()
    assert x.grad is None


def test_only_the_arguments_are_saved(device):
    def chain(a):
        for _ in range(20):
            a = pb.sin(a)
        return a

    x = parameter(0, 10_000, device)
    before = pb.live_bytes()
    plain = chain(x).sum()
    assert pb.live_bytes() - before > 18 * 80_000
    del plain
    y = pb.recompute(chain, x).sum()
    assert pb.live_bytes() - before < 1000
    y.backward()
    x.grad = None
    del y
    assert pb.live_bytes() == before


def test_a_function_that_captures_its_result_is_collected():
    def make():
        kept = []
        kept.append(
            pb.recompute(lambda a: a * a if kept is not None else a, parameter(0, 3, "cpu"))
        )
        return weakref.ref(kept[0])

    result = make()
    gc.collect()
    assert result() is None


def test_a_custom_op_inside_and_outside(device):
    def program(run):
        square = lambda a: pb.custom_op("square", lambda b: b * b, lambda g, b: 2 * g * b)(a)  # noqa: E731
        x = parameter(0, 3, device)
        y = run(square, square(x)).sum()
        gc.collect()
        return pb.gradients(y, [x])

    assert_as_without(program)


def test_without_anything_tracked_it_is_a_plain_call():
    assert not pb.recompute(pb.sin, pb.ones(2)).requires_grad
    with pb.no_grad():
        assert not pb.recompute(pb.sin, pb.ones(2, requires_grad=True)).requires_grad


def test_bad_calls():
    with pytest.raises(TypeError, match="recompute: f must be a function"):
        pb.recompute(pb.ones(2))
    with pytest.raises(TypeError, match=r"recompute: f must give a tensor.*dict"):
        pb.recompute(lambda a: {"y": a}, pb.ones(2))


def test_an_unused_result_with_an_infinite_slope_does_no_harm(device):
    def loss(x):
        return (pb.recompute(lambda a: (a * a, pb.sqrt(a - 1)), x)[0] ** 2).sum()

    x = pb.ones(2, device=device, requires_grad=True)
    assert pb.grad(loss)(x).tolist() == [4, 4]
    assert pb.grad(lambda a: pb.grad(loss)(a).sum())(x).tolist() == [12, 12]


def test_a_buffer_that_is_assigned_to_changes_once(device):
    class Centring(pb.nn.Module):
        def forward(self, x):
            self.mean = 0.5 * self.mean + 0.5 * x.mean()
            return (x - self.mean) ** 2

    def program(run):
        module, x = Centring(), parameter(0, 4, device)
        module.register_buffer("mean", pb.ones((), pb.float64, device))
        run(lambda a: run(module, module(a)), run(module, x)).sum().backward()
        return x.grad, module.mean

    assert_as_without(program)

"""The tape and the transforms, with the faults that other engines have had."""

import gc

import numpy as np
import pytest

import pullback as pb


@pytest.fixture
def leaf(device):
    return lambda value, dtype=None: pb.tensor(value, dtype, device, requires_grad=True)


@pytest.fixture
def no_leaks():
    gc.collect()
    gc.disable()
    before = pb.live_bytes()
    yield lambda: pb.live_bytes() == before
    gc.enable()


def numpy_square():
    return pb.custom_op("square", lambda x: x.numpy() ** 2, lambda g, x: 2 * x.numpy() * g.numpy())


def test_a_million_steps_fit_a_small_stack(run_python):
    assert run_python("""
        import threading
        import pullback as pb

        def work():
            for backward in (True, False):
                w, y = pb.tensor(1.0, pb.float64, requires_grad=True), 1
                for _ in range(1_000_000):
                    y = y * w
                if backward:
                    y.backward()
                    print(w.grad.item())
                del y

        threading.stack_size(256 * 1024)
        threading.Thread(target=work).start()
    """).split() == ["1000000.0"]


def test_a_long_chain_of_custom_ops_is_dropped_without_recursion(leaf, no_leaks):
    same = pb.custom_op("same", lambda x: x, lambda g, x: g)
    y = leaf(1.0)
    for _ in range(50_000):
        y = same(y)
    del y
    assert no_leaks()


def test_paths_are_not_enumerated(leaf):
    y = x = leaf(1.0)
    for _ in range(60):
        y = y + y
    y.backward()
    assert x.grad.item() == 2**60


def test_gradients_share_no_buffer(leaf):
    a, b = leaf(1.0), leaf(1.0)
    (a + b).backward()
    (3 * a).backward()
    assert (a.grad.item(), b.grad.item()) == (4, 1)


def test_backward_twice(leaf):
    x = leaf(3.0)
    u = x * x
    y = u * u + u
    y.backward(retain_graph=True)
    assert x.grad.item() == 114
    y.backward()
    assert x.grad.item() == 228
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    assert x.grad.item() == 228


def test_a_step_keeps_the_values_that_it_saw(leaf):
    source = np.array([3.0])
    x = leaf(source)
    y = x * x + x * source
    source[0] = 50
    x.assign(50)
    y.backward()
    assert (x.tolist(), x.grad.tolist()) == ([50], [9])


def test_a_second_order_graph_is_freed_without_collection(leaf, no_leaks):
    x = leaf(np.ones(100))
    (first,) = pb.gradients(pb.tanh(pb.exp(x)).sum(), [x], create_graph=True)
    (second,) = pb.gradients(first.sum(), [x], create_graph=True)
    assert not no_leaks()
    del x, first, second
    assert no_leaks()


def test_nested_derivatives_do_not_mix(leaf):
    assert pb.grad(lambda x: x * pb.grad(lambda y: x + y)(1))(1).item() == 1
    x = leaf(3.0)
    assert pb.grad(lambda y: x * y)(x).item() == 3
    with pb.no_grad():
        inner = pb.grad(lambda y: x * y)(x)
    assert (inner.item(), inner.requires_grad) == (3, False)


def test_a_result_is_recorded_only_if_it_depends_on_the_outside(leaf):
    assert not pb.grad(pb.sin)(1.0).requires_grad
    x = leaf(2.0)
    pb.grad(lambda y: y**3)(x).backward()
    assert x.grad.item() == 12


def test_grad_passes_other_arguments_through():
    def f(label, x, y, *, scale):
        assert label == "text"
        return scale * (x * x * y).sum()

    x = np.array([1.0, 2.0])
    assert pb.grad(f, 1)("text", x, 3, scale=2).tolist() == [12, 24]
    value, (by_y, by_x) = pb.value_and_grad(f, argnums=(2, 1))("text", x, 3.0, scale=1)
    assert (value.item(), by_y.item(), by_x.tolist()) == (15, 5, [6, 12])
    assert pb.grad(pb.grad(pb.grad(lambda x: x**4)))(2.0).item() == 48


def test_vjp_jvp_and_jacobian_agree(device):
    a = np.arange(6.0).reshape(2, 3)
    x = pb.tensor([0.1, 0.2, 0.3], pb.float64, device)
    whole = a * np.cos(x.numpy())

    def f(x):
        return a @ pb.sin(x)

    y, pull = pb.vjp(f, x)
    np.testing.assert_allclose(pull([1, 0.1])[0].numpy(), [1, 0.1] @ whole, rtol=1e-14)
    same, tangent = pb.jvp(f, [x], [[0.1, 0, 2]])
    np.testing.assert_allclose(tangent.numpy(), whole @ [0.1, 0, 2], rtol=1e-14)
    np.testing.assert_allclose(pb.jacobian(f, x).numpy(), whole, rtol=1e-14)
    assert y.tolist() == same.tolist()


def test_gradients_frees_nothing_and_gives_zeros_for_the_unused(leaf):
    x, unused = leaf([1.0, 2.0]), leaf([5.0])
    y = x * x
    for _ in range(2):
        assert [g.tolist() for g in pb.gradients(y, [x, unused], [1, 10])] == [[2, 40], [0]]
    assert x.grad is None


@pytest.mark.filterwarnings("ignore:numpy.array reads")
@pytest.mark.parametrize(
    "read",
    [pb.Tensor.numpy, np.array, pb.Tensor.tolist, float, lambda x: np.from_dlpack(x.to("cpu"))],
)
def test_a_pullback_that_leaves_the_tape_has_first_derivatives_only(read, leaf):
    square = pb.custom_op("square", lambda x: x * x, lambda g, x: 2 * g * read(x))
    x = leaf(3.0)
    assert pb.grad(square)(x).item() == 6
    with pytest.raises(RuntimeError, match="square"):
        pb.jvp(square, [x], [1.0])
    with pytest.raises(RuntimeError, match="square"):
        pb.grad(pb.grad(square))(x)


def test_printing_in_a_pullback_does_not_leave_the_tape(leaf):
    def pullback(g, x):
        assert repr(x).startswith("tensor(3") and f"{x:.1f}" == "3.0"
        return (2 * g * x,)

    square = pb.custom_op("square", lambda x: x * x, pullback)
    assert pb.grad(pb.grad(square))(leaf(3.0)).item() == 2


def test_a_custom_op_in_numpy(leaf):
    x = leaf([1.0, 2.0])
    numpy_square()(x).sum().backward()
    assert (x.grad.tolist(), x.grad.device) == ([2, 4], x.device)


def test_a_pullback_may_use_an_op_whose_forward_is_numpy(leaf):
    sinh = pb.custom_op("sinh", lambda x: np.sinh(x.numpy()), lambda g, x: g * cosh(x))
    cosh = pb.custom_op("cosh", lambda x: np.cosh(x.numpy()), lambda g, x: g * sinh(x))
    third = pb.grad(pb.grad(pb.grad(sinh)))(leaf(0.5, pb.float64))
    assert third.item() == np.cosh(0.5)


def test_none_from_a_pullback_is_zero(leaf):
    a, b = leaf(1.0), leaf(2.0)
    pb.custom_op("first", lambda a, b: a + b, lambda g, a, b: (g, None))(a, b).backward()
    assert (a.grad.item(), b.grad.item()) == (1, 0)


@pytest.mark.parametrize("wrong", [lambda g, x: (g, g), lambda g, x: g[:1], lambda g, x: "text"])
def test_a_wrong_pullback_is_named(wrong, leaf):
    y = pb.custom_op("mine", lambda x: x, wrong)(leaf([1.0, 2.0]))
    with pytest.raises((ValueError, TypeError), match="mine"):
        y.sum().backward()


def test_gradients_at_zero(leaf):
    x = leaf([0.0, 0.0])
    pb.vector_norm(x).backward()
    assert x.grad.tolist() == [0, 0]
    base, exponent = leaf([0.0, 0, 0]), leaf([0.0, 1, 3])
    (base**exponent).sum().backward()
    assert (base.grad.tolist(), exponent.grad.tolist()) == ([0, 1, 0], [0, 0, 0])


def test_an_exception_in_a_pullback_reaches_the_caller(leaf, no_leaks):
    def pullback(g, x):
        raise KeyError("mine")

    x = leaf(np.ones(100))
    with pytest.raises(KeyError, match="mine"):
        pb.custom_op("bad", pb.exp, pullback)(x).sum().backward()
    assert pb.is_recording() and x.grad is None
    del x
    assert no_leaks()


def test_ctrl_c_stops_a_long_backward(run_python):
    # The alarm's handler is Ctrl-C's. A backward that ran to its end would have set grad.
    assert run_python("""
        import signal
        import pullback as pb

        y = w = pb.ones((512, 256), requires_grad=True)
        wide = pb.zeros((512, 256))
        for _ in range(20_000):
            y = y + wide
            y = -y
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            loss = y.sum()
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            loss.backward()
        except KeyboardInterrupt:
            print(w.grad, pb.is_recording())
        del y, w, wide, loss
        print(pb.live_bytes())
    """).split() == ["None", "True", "0"]


def test_no_grad_in_every_form(leaf):
    x = leaf(1.0)

    def double():
        return 2 * x

    def doubles():
        yield double()
        yield double()

    assert not pb.no_grad()(double)().requires_grad
    assert not pb.no_grad(double)().requires_grad
    for y in pb.no_grad()(doubles)():
        assert not y.requires_grad and double().requires_grad
    block = pb.no_grad()
    with pytest.raises(KeyError), block, block:
        raise KeyError
    assert double().requires_grad


def test_only_a_parameter_changes(leaf):
    w = same = leaf([1.0, 2.0])
    w -= 0.5 * w
    assert w is same and w.tolist() == [0.5, 1]
    y = before = w * 2
    y += 1
    assert (before.tolist(), y.tolist()) == ([1, 2], [2, 3])
    y.sum().backward()
    w.grad = w.grad * 2
    assert w.grad.tolist() == [4, 4]
    w.grad = None
    assert w.grad is None
    with pytest.raises(RuntimeError, match=r"assign.*requires_grad"):
        y.assign(0)
    with pytest.raises(ValueError, match="assign"):
        w.assign([1, 2, 3])
    with pytest.raises(TypeError, match="never change"):
        w[0] = 1


def test_a_function_that_left_the_tape_is_refused():
    with pytest.raises(TypeError, match="grad: the function must give a tensor"):
        pb.grad(lambda x: x.numpy().sum())([1.0, 2.0])
    with pytest.raises(TypeError, match=r"numpy\.exp would drop"):
        pb.grad(lambda x: x * np.exp(x))(1.0)
    assert pb.grad(lambda x: x * np.isfinite(x))(1.0).item() == 1


@pytest.mark.parametrize(
    ("given", "wanted", "advice"),
    [
        ((2, 3), (3,), "Sum over the axes"),
        ((2, 3), (2, 1), "Sum over the axes"),
        ((2, 3), (3, 2), "shape of the transpose"),
        ((2,), (2, 1), "keepdims"),
        ((1, 3), (2, 1), "must have the shape of its input"),
        ((), (3,), "must have the shape of its input"),
    ],
)
def test_a_gradient_of_the_wrong_shape_gets_advice_that_fits(given, wanted, advice):
    op = pb.custom_op("mine", pb.sum, lambda g, x: pb.ones(given))
    with pytest.raises(ValueError, match=advice):
        pb.grad(op)(pb.ones(wanted))

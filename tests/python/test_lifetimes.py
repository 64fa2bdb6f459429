"""Memory and locks: cycles through custom ops, running out, and forking."""

import gc
import weakref

import pytest

import pullback as pb


def exp_reusing_its_result(x):
    y = pb.custom_op("exp", pb.exp, lambda g, x: g * y)(x)
    return y


class Layer:
    """Keeps its result and what was made from it, and its pullback is one of its methods."""

    def __call__(self, x):
        self.y = pb.custom_op("exp", pb.exp, self.pullback)(x)
        self.history = [self.y * self.y, self.y.sum()]
        return self.y

    def pullback(self, g, x):
        return g * self.y


USES = {
    "grad": lambda f, x: pb.grad(lambda x: f(x).sum())(x),
    "second order": lambda f, x: pb.grad(lambda x: pb.grad(lambda x: f(x).sum())(x).sum())(x),
    "vjp": lambda f, x: pb.vjp(f, x)[1](x),
    "jvp": lambda f, x: pb.jvp(f, [x], [x]),
    "jacobian": pb.jacobian,
    "gradcheck": lambda f, x: pb.gradcheck(f, [x], order=2),
    "tape": pb.tape,
    "no backward": lambda f, x: f(pb.tensor(x, requires_grad=True)),
    "retained": lambda f, x: f(pb.tensor(x, requires_grad=True)).backward(x, retain_graph=True),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("f", [exp_reusing_its_result, lambda x: Layer()(x)])
def test_a_pullback_that_captures_its_result_is_collected(f, use):
    x = pb.ones(5)
    gc.collect()
    before = pb.live_bytes()
    for _ in range(3):
        use(f, x)
    gc.collect()
    assert pb.live_bytes() == before


def test_a_pullback_lives_as_long_as_anything_could_call_it():
    w = pb.zeros(2, requires_grad=True)
    later = pb.concat([exp_reusing_its_result(w) * 2, w])[[0, 1]].astype("float64").sum()
    slope = pb.gradients(exp_reusing_its_result(w).sum(), w, create_graph=True)[0]
    _, pull = pb.vjp(lambda x: exp_reusing_its_result(x) + 1, w.detach())
    gc.collect()
    assert pb.gradients(later, w)[0].tolist() == [2, 2]
    assert pb.gradients(slope.sum(), w)[0].tolist() == [1, 1]
    assert pull(cotangent=[3, 3])[0].tolist() == [3, 3]


def test_backward_frees_a_pullback_at_once():
    def pullback(g, x):
        return g

    loss = pb.custom_op("same", abs, pullback)(pb.ones((), requires_grad=True))
    pullback = weakref.ref(pullback)
    assert pullback() is not None
    loss.backward()
    assert pullback() is None


CAPPED = """
import resource, pullback as pb

def allow(megabytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), resource.RLIM_INFINITY))
"""


@pytest.mark.parametrize("size", [1, 100, 100_000])
def test_the_library_works_after_a_tape_has_filled_memory(size, run_python):
    program = f"""
w = pb.ones({size}, requires_grad=True)
pb.tanh(w)
for megabytes in 20, 33:
    allow(megabytes)
    h = w
    try:
        while True:
            h = pb.tanh(h) + w
    except MemoryError:
        h = None
    print(pb.live_bytes(), pb.gradients((w * w).mean(), w)[0].sum().item())
"""
    lines = [line.split() for line in run_python(CAPPED + program).splitlines()]
    assert [(int(a), float(b)) for a, b in lines] == [(4 * size, pytest.approx(2))] * 2


def test_threads_that_do_not_fit_are_done_without(run_python):
    program = """
x = pb.zeros(1 << 20)
allow(200)
pb.set_num_threads(64)
print(pb.exp(x).mean().item(), pb.get_num_threads() < 64)
"""
    assert run_python(CAPPED + program) == "1.0 True\n"


def test_a_child_forked_beside_a_training_thread_can_train(run_python):
    program = """
        import os, signal, threading, pullback as pb
        w, random = pb.ones(1 << 18, requires_grad=True), pb.Random(0)
        adam, stop = pb.optim.Adam([w]), threading.Event()

        def step():
            (w * random.normal(w.shape)).sum().backward()
            adam.step()

        def train():
            while not stop.is_set():
                step()

        thread = threading.Thread(target=train)
        thread.start()
        statuses = set()
        for _ in range(25):
            if (child := os.fork()) == 0:
                signal.alarm(20)
                w.grad
                step()
                os._exit(0)
            statuses.add(os.waitpid(child, 0)[1])
        stop.set()
        print(statuses)
    """
    assert run_python(program) == "{0}\n"

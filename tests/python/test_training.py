"""Modules and optimisers, and training among threads and processes."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb


class Net(pb.nn.Module):
    def __init__(self, seed):
        random = pb.Random(seed)
        self.conv = pb.nn.Conv2d(1, 4, 3, padding=1, random=random)
        self.heads = [{"out": pb.nn.Linear(4 * 16 * 16, 3, bias=False, random=random)}]
        self.tied, self.owner, self.constant = self.conv.bias, self, pb.ones(1)

    def forward(self, x):
        return self.heads[0]["out"](pb.relu(self.conv(x)).reshape(len(x), -1))


def train(net, optimiser, steps):
    random, device = pb.Random(9), net.tied.device
    x, target = random.normal((8, 1, 16, 16), device=device), np.arange(8) % 3
    losses = []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = pb.cross_entropy(net(x), target)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def test_a_module_finds_its_parameters():
    net = Net(0)
    assert list(net.state_dict()) == ["conv.weight", "conv.bias", "heads.0.out.weight", "tied"]
    assert [p.shape for p in net.parameters()] == [(4, 1, 3, 3), (4,), (3, 1024)]


def test_layers_start_at_their_scale():
    for weight, bound in [
        (pb.nn.Linear(100, 50).weight, 1 / 10),
        (pb.nn.Conv2d(4, 100, (2, 8)).weight, 1 / 8),
        (pb.nn.FlexConvolution(16, 100, 5).theta, 1 / 20),
    ]:
        assert 0.99 * bound < abs(weight).max().item() <= bound
    assert pb.nn.Linear(2, 2).weight.tolist() != pb.nn.Linear(2, 2).weight.tolist()


def test_a_state_loads_whole_or_not_at_all(device):
    net, state = Net(0).to(device), Net(1).state_dict()
    before = net.conv.weight.tolist()
    for bad in (
        state | {"tied": np.ones(5)},
        state | {"extra": 1},
        {"conv.weight": state["conv.weight"]},
    ):
        with pytest.raises(ValueError, match="load_state_dict"):
            net.load_state_dict(bad)
        assert net.conv.weight.tolist() == before
    net.load_state_dict({name: value.numpy() for name, value in state.items()})
    assert (net.conv.weight.tolist(), net.tied.device) == (state["conv.weight"].tolist(), device)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_on_with_the_same_bits(clone, device):
    net = Net(0).to(device)
    adam = pb.optim.Adam(net.parameters())
    first = train(net, adam, 3)
    adam.lr = 2e-3
    twin = clone((net, adam))
    rest = train(net, adam, 3)
    assert train(*twin, 3) == rest and rest[-1] < first[0]


def test_lr_can_be_changed():
    w = pb.ones((), requires_grad=True)
    sgd = pb.optim.SGD(iter([w]), lr=1)
    w.grad, sgd.lr = 2, 0.25
    sgd.step()
    assert w.item() == 0.5


def test_bad_arguments():
    w = pb.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"SGD: params\[1\] must be a parameter"):
        pb.optim.SGD([w, w * 2], lr=1)
    with pytest.raises(TypeError, match=r"SGD: .*module\.parameters"):
        pb.optim.SGD(Net(0), lr=1)
    with pytest.raises(ValueError, match="lr"):
        pb.optim.Adam([w], lr=-1)
    with pytest.raises(TypeError, match="Linear: random must be a Random"):
        pb.nn.Linear(1, 1, random=0)
    with pytest.raises(ValueError, match="CorrelationCost: kernel_size"):
        pb.nn.CorrelationCost(2, 1, 1, 1, 0, "channels_last")


def test_threads_get_what_they_get_alone(device):
    def work(seed):
        net = Net(seed).to(device)
        with pb.no_grad():
            net(pb.ones((64, 1, 16, 16), device=device))
        return train(net, pb.optim.SGD(net.parameters(), 0.01, momentum=0.9), 5)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == list(map(work, range(4)))


def test_long_kernels_release_the_gil(run_python):
    # With switching off, the waiting thread runs only when a call gives up the GIL.
    assert (
        run_python("""
        import sys, threading
        import pullback as pb

        sys.setswitchinterval(1000)
        x = pb.ones((1, 4, 128, 128), requires_grad=True)
        y = pb.lrn(x).sum()
        for call in (lambda: x @ x, lambda: pb.lrn(x), lambda: y.backward(retain_graph=True)):
            gate, ran = threading.Lock(), []
            gate.acquire()
            threading.Thread(target=lambda: gate.acquire() and ran.append(1)).start()
            gate.release()
            print(any(call() is gate or ran for _ in range(2000)))
    """).split()
        == ["True"] * 3
    )


def test_a_forked_child_computes_with_threads(run_python):
    assert run_python("""
        import multiprocessing, os
        import pullback as pb

        def work(n):
            return pb.exp(pb.zeros(n)).sum().item(), len(os.listdir("/proc/self/task")) > 1

        pb.set_num_threads(2)
        work(4_000_000)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(*pool.apply(work, [4_000_000]))
    """).split() == ["4000000.0", "True"]


def test_python_exits_cleanly_while_a_daemon_thread_computes(run_python):
    assert run_python("""
        import threading
        import pullback as pb

        def work():
            while True:
                pb.exp(pb.ones(5000, requires_grad=True)).sum().backward()
                started.set()

        started = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        print(started.wait())
    """).split() == ["True"]


def test_a_shared_parameter_loads_from_either_name_and_refuses_two_values():
    model = pb.nn.Module()
    model.encoder = model.decoder = pb.nn.Linear(1, 1, bias=False)
    for value, name in enumerate(["encoder.weight", "decoder.weight"]):
        model.load_state_dict({name: [[float(value)]]})
        assert model.encoder.weight.item() == value
    with pytest.raises(ValueError, match=r"'encoder\.weight' and 'decoder\.weight'.*different"):
        model.load_state_dict({"encoder.weight": [[2.0]], "decoder.weight": [[3.0]]})
    with pytest.raises(ValueError, match="missing"):
        model.load_state_dict({})
    assert model.encoder.weight.item() == 1
    model.load_state_dict({"encoder.weight": [[np.nan]], "decoder.weight": [[np.nan]]})
    assert np.isnan(model.encoder.weight.item())

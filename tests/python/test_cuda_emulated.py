"""Streams, lifetimes and host waits, which only the emulated GPU can show. See conftest.py."""

import ctypes
import gc
import os
import re
import runpy
import shutil
import sys
import weakref
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from launching import ROOT
from test_dlpack import Producer

import pullback as pb
import pullback.torch as pbt
from pullback.torch import _evaluation

sys.path.append(str(ROOT / "benchmarks"))

import pullback_networks
from emulation import count, machine


@pytest.fixture
def side():
    pb.synchronize("cuda")
    yield machine.emulated_stream(0)
    pb.set_stream(0)


def on_gpu(*values):
    return pb.tensor(values, device="cuda")


def test_an_import_is_asked_for_on_the_current_stream(side):
    producer = Producer(on_gpu(1.0))
    pb.set_stream(side)
    assert (pb.from_dlpack(producer).tolist(), producer.streams) == ([1], [side])


@pytest.mark.parametrize("door", [pb.from_dlpack, lambda x: pb.tensor(x, device="cuda")])
def test_an_import_is_released_only_after_the_work_that_reads_it(door, side):
    before = pb.live_bytes()
    y = door(Producer(on_gpu(1.0, 2.0))) * 2
    assert pb.live_bytes() == before + 16
    pb.synchronize("cuda")
    assert pb.live_bytes() == before + 8
    assert y.tolist() == [2, 4]


def test_imports_that_are_only_read_do_not_pile_up(side):
    sources = [Producer(on_gpu(1.0)) for _ in range(5)]
    before = pb.live_bytes()
    while sources:
        assert pb.tensor(sources.pop()).tolist() == [1]
    assert pb.live_bytes() == before - 4 * 4  # The last one is still held.


@pytest.mark.parametrize("consumer", [None, 1])
def test_an_export_orders_the_default_stream_too(consumer, side):
    pb.set_stream(side)
    capsule = (on_gpu(1.0) * 2).__dlpack__(stream=consumer)
    machine.emulated_advance(1)
    assert machine.emulated_queue_length(side) == 0
    del capsule


def test_an_export_is_not_reused_while_another_stream_reads_it(side):
    capsule = (on_gpu(1.0) * 2).__dlpack__(stream=side)
    assert machine.emulated_queue_length(side) > 0
    del capsule
    assert machine.emulated_queue_length(side) == 0


class Gpus:
    """Stands in for PyTorch, which cannot use an emulated GPU. Its memory was set aside before."""

    def __init__(self, stream):
        self.current, self.asked, self.lent = stream, [], []
        self.spare = [pb.zeros(1 << 20, device="cuda") for _ in range(8)]
        self.addresses = [address_of(x) for x in self.spare]
        pb.synchronize("cuda")

    def stream(self, index):
        self.asked.append(index)
        return self.current

    def allocate(self, index, size):
        storage = Storage(self.spare[len(self.lent)], self.addresses[len(self.lent)])
        self.lent.append(weakref.ref(storage))
        return storage

    def tensor(self, storage, dtype, shape):
        return SimpleNamespace(storage=storage, dtype=dtype, shape=shape)


class Storage:
    def __init__(self, memory, address):
        self.memory, self.data_ptr = memory, lambda: address


def address_of(x):
    """The first field of DLPack's struct."""
    get = ctypes.pythonapi.PyCapsule_GetPointer
    get.restype, get.argtypes = ctypes.POINTER(ctypes.c_int64), [ctypes.py_object, ctypes.c_char_p]
    capsule = x.__dlpack__()
    return get(capsule, b"dltensor")[0]


def evaluate(f, gpus, is_pure=True):
    return pb._core._evaluate("f", lambda _: [f()], [], [], None, [], None, 1, gpus, is_pure)[0][0]


def test_a_call_with_no_tensor_uses_pytorchs_stream_and_memory(side):
    gpus = Gpus(side)
    y = evaluate(lambda: pb.full((2, 3), 7.0, device="cuda") + 1, gpus)
    assert (y.dtype, y.shape, gpus.asked) == ("float32", [2, 3], [0])
    assert (machine.emulated_queue_length(1), machine.emulated_queue_length(side)) == (0, 2)
    gc.collect()
    assert [storage() for storage in gpus.lent] == [None, y.storage]
    pb.synchronize("cuda")
    assert y.storage.memory[:7].tolist() == [8] * 6 + [0]


def test_a_wrapped_function_waits_for_the_tensors_that_it_captured(side):
    gpus = Gpus(side)
    captured = [on_gpu(1.0, 2.0) * 3]
    y = evaluate(captured.pop, gpus, is_pure=False)  # It is ours, so it must be copied.
    machine.emulated_advance(side)
    assert y.storage.memory[:2].tolist() == [3, 6]


def test_an_empty_result_is_pytorchs_too(side):
    assert evaluate(lambda: pb.zeros((0, 3), device="cuda"), Gpus(side)).shape == [0, 3]


@pytest.mark.parametrize("device_name", ["cuda", torch.device("cuda")])
def test_cuda_means_pytorchs_current_gpu(device_name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    asked = []

    def allocate(index, size):
        asked.append(index)
        raise MemoryError

    monkeypatch.setattr(_evaluation.Gpus, "allocate", allocate)
    with pytest.raises(MemoryError):
        pbt.pixel_grid((2, 2), device=device_name)
    with pytest.raises(MemoryError):
        pbt.wrap(pb.ones)(3, device=torch.device(device_name))
    assert asked == [1, 1]


def test_only_products_need_cublas(tmp_path, monkeypatch, run_python):
    # From here, the folder that pip would put cuBLAS in does not exist.
    (tmp_path / "lib").mkdir()
    moved = shutil.copy(os.environ["PULLBACK_CUDA_BACKEND"], tmp_path / "lib")
    monkeypatch.setenv("PULLBACK_CUDA_BACKEND", moved)
    printed = run_python("""
        import pullback as pb
        x = pb.ones((2, 2), device="cuda")
        print((x + x).sum().item())
        try:
            x @ x
        except RuntimeError as error:
            print(error)
    """)
    assert printed.startswith("8.0\nmatmul: libemulated_cublas.so did not load")
    assert "pip install nvidia-cublas" in printed


def waits_in_a_warm_step(model, find_loss):
    optimizer = pb.optim.Adam(model.to("cuda").parameters())

    def step():
        loss = find_loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert np.isfinite(loss.item())

    step()
    return count(step).waits


def test_a_step_of_pwc_net_waits_only_for_its_loss():
    model = pullback_networks.PWCNet()
    images = pb.Random(0).normal((2, 1, 3, 64, 64), device="cuda")
    assert waits_in_a_warm_step(model, lambda: abs(model(*images)).mean()) == 1


def test_a_step_of_the_point_cloud_example_waits_only_for_its_loss(monkeypatch):
    for name in ("matplotlib", "matplotlib.pyplot", "plyfile", "tqdm"):  # They only read and draw.
        monkeypatch.setitem(sys.modules, name, MagicMock())
    network = runpy.run_path(str(ROOT / "examples/point_cloud.py"))["FlexNetwork"]
    random = pb.Random(0)
    model = network(random.normal((1, 3, 100), device="cuda"), 3, random)
    features = random.normal((2, 100), device="cuda")
    targets = random.integers((100,), -1, 3, device="cuda")

    def find_loss():
        return pb.cross_entropy(model(features), targets, ignore_index=-1)

    assert waits_in_a_warm_step(model, find_loss) == 1


def test_the_default_build_has_code_for_the_doubled_float32_rate():
    """sm_86 and sm_89 have it, but not in code that was compiled for sm_80."""
    settings = (ROOT / "backends/cuda/CMakeLists.txt").read_text()
    assert "86-real" in re.search(r"set\(CMAKE_CUDA_ARCHITECTURES (.*) CACHE", settings)[1].split()

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

# Last, so that PYTHONPATH or an installed package can name another build to test.
sys.path.append(str(Path(__file__).parents[2] / "build" / "python"))


DEVICE = os.environ.get("PULLBACK_TEST_DEVICE", "cpu")
IS_EMULATED = "emulation" in os.environ.get("PULLBACK_CUDA_BACKEND", "")

# `./dev test cuda` runs one of these two. Neither has any meaning on another kind of device.
collect_ignore = [] if IS_EMULATED else ["test_cuda_emulated.py"]
if IS_EMULATED or DEVICE == "cpu":
    collect_ignore.append("test_torch_on_gpu.py")


@pytest.fixture
def device():
    """The device under test: PULLBACK_TEST_DEVICE, or the CPU."""
    return DEVICE


@pytest.fixture
def torch_device(device):
    """The same for PyTorch's tensors, which cannot lie on an emulated GPU."""
    return device


def pytest_configure(config):
    config.addinivalue_line("markers", "device: uses the device under test")
    config.addinivalue_line("markers", "torch_device: puts PyTorch's tensors on that device")


def pytest_itemcollected(item):
    for name in {"device", "torch_device"} & set(item.fixturenames):
        item.add_marker(name)


@pytest.fixture
def run_python():
    """Runs a program in a fresh interpreter that has this package, and returns what it printed."""

    def run(program):
        path = {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", textwrap.dedent(program)]
        done = subprocess.run(
            command, env=os.environ | path, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run

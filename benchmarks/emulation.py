"""The controls of the emulated GPU. tests/cuda/emulation/controls.h describes them."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pullback as pb

machine = ctypes.CDLL(
    str(Path(os.environ["PULLBACK_CUDA_BACKEND"]).with_name("libemulated_machine.so"))
)
machine.emulated_stream.restype = machine.emulated_queue_length.restype = ctypes.c_int64
machine.emulated_end_capture.restype = ctypes.c_bool
for _name in ("queue_length", "advance", "begin_capture", "end_capture", "replay"):
    getattr(machine, f"emulated_{_name}").argtypes = [ctypes.c_int64]


class Counts(NamedTuple):
    launches: int
    waits: int
    atomics: int
    mallocs: int
    batched_products: int


def totals() -> Counts:
    values = (ctypes.c_int64 * len(Counts._fields))()
    machine.emulated_counts(values)
    return Counts(*values)


def count(work: Callable[[], object]) -> Counts:
    """What `work` asks of the GPU."""
    pb.synchronize("cuda")
    before = totals()
    work()
    machine.emulated_advance(pb.get_stream())
    return Counts(*(after - start for after, start in zip(totals(), before, strict=True)))

"""Data-parallel training over MPI, in which each process trains on a part of each batch.

The processes are called ranks, and each holds the whole model. All must make the same calls in the
same order, with parameters of the same shapes and dtypes. If they do not, or if one has exited,
every rank gets an error instead of waiting for ever.
"""

from __future__ import annotations

import atexit
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from . import _core
from ._core import Tensor

__all__ = ["average_gradients", "broadcast_parameters", "rank", "size"]


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return _world().rank


def size() -> int:
    """The number of processes that mpirun started, or 1 if there is no such launcher."""
    return _world().size


def broadcast_parameters(params: Iterable[Tensor]) -> None:
    """Sets the parameters `params` on every rank to the values that rank 0 has, bit for bit.

    The list may hold buffers too: `module.parameters() + module.buffers()` is a module's state.
    """
    _core._broadcast_parameters(params, _world())


def average_gradients(params: Iterable[Tensor]) -> None:
    """Replaces the `grad` of each parameter in `params` by its mean over the ranks.

    A `grad` of None counts as zeros, and stays None only if it is None on every rank. Buffers and
    frozen parameters are left as they are, and all ranks must freeze the same ones.
    """
    _core._average_gradients(params, _world())


class _Group(NamedTuple):
    rank: int
    size: int
    all_reduce: Any


_finalize_hook_keys: list[int] = []


@cache
def _world() -> _Group:
    # Without a launcher MPI would start a daemon and open ports, only to serve one process.
    if "mpi4py.MPI" not in sys.modules and not _core._has_launcher():
        return _Group(0, 1, None)
    try:
        from mpi4py import MPI
    except ModuleNotFoundError as error:
        raise RuntimeError("pullback.distributed needs mpi4py. Install it with pip.") from error

    _core._check_world_size(MPI.COMM_WORLD.size)
    # With a communicator of our own, our messages cannot be mistaken for the program's.
    communicator = MPI.COMM_WORLD.Dup()

    def all_reduce(data: memoryview, dtype: str) -> None:
        communicator.Allreduce(MPI.IN_PLACE, np.frombuffer(data, dtype))

    group = _Group(communicator.rank, communicator.size, all_reduce)

    def leave(*_: object) -> None:
        if not _core._leave(group):
            _abort(f"rank {group.rank} has ended while others are still training.")

    # MPI_Finalize begins by deleting this attribute, and so calls `leave`.
    _finalize_hook_keys.append(MPI.Comm.Create_keyval(delete_fn=leave))
    MPI.COMM_SELF.Set_attr(_finalize_hook_keys[-1], None)
    return group


def _abort(reason: str) -> None:
    sys.stdout.flush()
    print(f"pullback: {reason}", file=sys.stderr, flush=True)
    sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(1)


@atexit.register
def _at_exit() -> None:
    """Ends this rank's part early, or aborts the job if the rank has failed.

    mpi4py finalises MPI only after Python has stopped, and a failed rank would hang there.
    """
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized() or mpi.COMM_WORLD.size == 1:
        return
    if hasattr(sys, "last_value"):  # Python sets it when it prints an uncaught exception
        _abort(f"rank {mpi.COMM_WORLD.rank} has failed.")
    for key in _finalize_hook_keys:
        mpi.COMM_SELF.Delete_attr(key)

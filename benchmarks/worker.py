"""Times one contender, alone in its process: `worker.py CONTENDER DEVICE FOLDER CASE...`.

pullback runs first and leaves its results in the folder. Each peer must then agree with them.
"""

import importlib
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cases import TABLE, Array, Case, make_inputs, operations, sweep


def timed(step: Callable[[], Any], device: str) -> float:
    if device == "cpu":
        start = time.perf_counter()
        step()
        return time.perf_counter() - start
    import torch  # its events mark the default stream, which pullback uses too

    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    before.record()
    step()
    after.record()
    after.synchronize()
    return float(before.elapsed_time(after)) / 1000


def best_time(step: Callable[[], Any], device: str = "cpu", seconds: float = 0.5) -> float:
    """The best of at least three runs, and of as many as fit in `seconds`."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        times.append(timed(step, device))
    return min(times)


@dataclass
class Timing:
    case: str
    form: str
    seconds: float
    bytes: int  # that any implementation must read or write
    operations: float


def measure_machine(device: str) -> tuple[float, float]:
    """Bytes per second through a copy far larger than the cache, and float32 matmul operations."""
    import torch

    source, target = torch.ones(2, 1 << 26, device=device)
    square = torch.randn(2048, 2048, device=device)
    return (
        2 * source.nbytes / best_time(lambda: target.copy_(source), device),
        2 * len(square) ** 3 / best_time(lambda: square @ square, device),
    )


def check_agreement(case: Case, form: str, theirs: list[Array], ours: list[Array]) -> None:
    """Every element counts. Rounding scales with a sum's terms, so the mean size is allowed too."""
    tolerance = 2e-2 if case.dtype == "float16" else 2e-3
    for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        what = f"{case}: {form} disagrees on {f'gradient {i - 1}' if i else 'the result'}"
        if a.shape != b.shape:
            sys.exit(f"{what}, which is {b.shape} and not {a.shape}.")
        a, b = a.astype(np.float32), b.astype(np.float32)
        if wrong := np.sum(~(np.abs(a - b) <= tolerance * (np.abs(b) + np.abs(b).mean()))):
            sys.exit(f"{what}, in {wrong} of {a.size} elements, by up to {np.abs(a - b).max()}.")


def measure(contender: str, device: str, folder: Path, names: list[str]) -> list[Timing]:
    module = importlib.import_module(f"with_{contender}")
    timings = []
    for case in (case for case in TABLE + sweep() if case.name in names):
        tracked, fixed = make_inputs(case)
        for form, step in module.forms(case, tracked, fixed, device):
            results = [module.to_numpy(x) for x in step()]
            ours = folder / case.name
            if contender == "pullback":
                ours.write_bytes(pickle.dumps(results))
            else:
                check_agreement(case, form, results, pickle.loads(ours.read_bytes()))
            # Inputs are read by both passes; the result is written and its cotangent read.
            moved = 2 * sum(x.nbytes for x in tracked + fixed) + sum(x.nbytes for x in results)
            work = moved + results[0].nbytes, operations(case, results[0].size)
            del results
            seconds = best_time(step, device, 1 if case.target else 0.3)
            timings.append(Timing(case.name, form, seconds, *work))
    return timings


if __name__ == "__main__":
    contender, device, folder, *names = sys.argv[1:]
    if contender == "machine":
        found: Any = measure_machine(device)
    else:
        found = measure(contender, device, Path(folder), names)
    Path(folder, "timings").write_bytes(pickle.dumps(found))

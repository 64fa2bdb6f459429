"""Times one contender, alone in its process: `worker.py CONTENDER DEVICE FOLDER CASE...`.

pullback runs first and leaves its results in the folder. Each peer must then agree with them, and
so must the contender "baseline", which is another build of pullback.
"""

import importlib
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agreement import check_agreement
from cases import NETWORKS, TABLE, Case, make_inputs, operations, sweep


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


def runs(module: Any, case: Case, device: str) -> bool:
    """An older build may lack one of a workload's functions or arguments."""
    try:
        for _, step in module.forms(case, *make_inputs(case), device):
            step()
    except (AttributeError, TypeError) as error:
        print(f"The baseline cannot run {case.name}: {error}", file=sys.stderr)
        return False
    return True


def measure(contender: str, device: str, folder: Path, names: list[str]) -> list[Timing]:
    module = importlib.import_module(f"with_{contender.replace('baseline', 'pullback')}")
    timings = []
    for case in (case for case in TABLE + sweep() if case.name in names):
        if contender == "baseline" and not runs(module, case, device):
            continue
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
            seconds = best_time(step, device, 4 if case in NETWORKS else 1 if case.target else 0.3)
            timings.append(Timing(case.name, form, seconds, *work))
    return timings


if __name__ == "__main__":
    contender, device, folder, *names = sys.argv[1:]
    if contender == "machine":
        found: Any = measure_machine(device)
    else:
        found = measure(contender, device, Path(folder), names)
    Path(folder, "timings").write_bytes(pickle.dumps(found))

"""Times one contender, alone in its process: `worker.py CONTENDER DEVICE FOLDER CASE...`.

pullback runs first and leaves its results in the folder. Each peer must then agree with them, and
so must the contender "baseline", which is another build of pullback.
"""

import functools
import importlib
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agreement import check_agreement
from cases import NETWORKS, TABLE, Case, make_inputs, operations, sweep


@functools.cache
def cache_filler() -> Any:
    """Several times the size of any GPU's L2 cache."""
    import torch

    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def timed(step: Callable[[], Any], device: str) -> float:
    if device == "cpu":
        start = time.perf_counter()
        step()
        return time.perf_counter() - start
    import torch  # its events mark the default stream, which pullback uses too

    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    cache_filler().zero_()  # Otherwise the inputs would still be in the cache from the run before.
    before.record()
    step()
    after.record()
    after.synchronize()
    return float(before.elapsed_time(after)) / 1000


def best_time(step: Callable[[], Any], device: str = "cpu", seconds: float = 0.5) -> float:
    """The best of at least three runs, and of as many as fit in `seconds`."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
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


def measure_case(module: Any, case: Case, device: str, ours: Path, leads: bool) -> Iterator[Timing]:
    """The contender that `leads` leaves its results in `ours`, and the others must match them."""
    tracked, fixed = make_inputs(case)
    for form, step in module.forms(case, tracked, fixed, device):
        results = [module.to_numpy(x) for x in step()]
        if leads:
            ours.write_bytes(pickle.dumps(results))
        else:
            check_agreement(case, form, results, pickle.loads(ours.read_bytes()))
        # Inputs are read by both passes; the result is written and its cotangent read.
        passes = 1 if case.forward_only else 2
        moved = passes * sum(x.nbytes for x in [*tracked, *fixed, results[0]])
        work = moved + sum(x.nbytes for x in results[1:]), operations(case, results[0].size)
        del results
        seconds = best_time(step, device, 4 if case in NETWORKS else 1 if case.target else 0.3)
        yield Timing(case.name, form, seconds, *work)


def measure(
    contender: str, device: str, folder: Path, names: list[str]
) -> tuple[list[Timing], list[str]]:
    """The timings, and what went wrong. A workload that fails does not cost the others theirs."""
    module = importlib.import_module(f"with_{contender.replace('baseline', 'pullback')}")
    timings: list[Timing] = []
    problems = []
    for case in (case for case in TABLE + sweep() if case.name in names):
        if contender == "baseline" and not runs(module, case, device):
            continue
        try:
            timings += measure_case(
                module, case, device, folder / case.name, contender == "pullback"
            )
        except Exception as error:
            problems.append(f"{contender}, {case.name}: {type(error).__name__}: {error}")
    return timings, problems


if __name__ == "__main__":
    contender, device, folder, *names = sys.argv[1:]
    if contender == "machine":
        found: Any = [measure_machine(device)], []
    else:
        found = measure(contender, device, Path(folder), names)
    Path(folder, "timings").write_bytes(pickle.dumps(found))

"""The peak memory of a training step of each network, beside PyTorch's."""

import ctypes
import multiprocessing
import re
import resource
from pathlib import Path
from typing import Any

from cases import NETWORKS, Case, make_inputs


def resident(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> int:
    """Restarts the high-water mark VmHWM, and gives the bytes that are resident now."""
    ctypes.CDLL(None).malloc_trim(0)  # or freed pages would be reused without being counted
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def measure(case: Case, form: str) -> tuple[int, int]:
    """How far five steps raise the resident set, and the page faults of the last.

    An earlier step has loaded the code, and its memory has been given back.
    """
    inputs: list[Any] = make_inputs(case)[0]
    if form == "pullback":
        import with_pullback

        import pullback as pb

        model, inputs = with_pullback.network(case, "cpu"), [pb.tensor(x) for x in inputs]
    else:
        import torch
        import with_torch

        layout = with_torch.layouts(case)[form]
        model = with_torch.network(case, "cpu", layout)
        inputs = [torch.tensor(x).contiguous(memory_format=layout) for x in inputs]

    def step() -> int:
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        (model(*inputs) ** 2).mean().backward()
        for parameter in model.parameters():
            parameter.grad = None
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults

    step()
    if form == "pullback":
        pb.empty_cache()
    before = reset_peak()
    faults = [step() for _ in range(5)]
    return resident("VmHWM") - before, faults[-1]


def main() -> None:
    print("| Workload | Peak, MB | Page faults | Leanest peer, MB | Its page faults | Ratio |")
    print("|---|--:|--:|---|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_process:
        for case in NETWORKS:
            peak, faults = fresh_process.apply(measure, [case, "pullback"])
            (peer_peak, peer_faults), peer = min(
                (fresh_process.apply(measure, [case, form]), form)
                for form in ("PyTorch", "PyTorch channels last")
            )
            print(
                f"| {case.name} | {peak / 1e6:.0f} | {faults} | {peer}, {peer_peak / 1e6:.0f} "
                f"| {peer_faults} | {peak / peer_peak:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

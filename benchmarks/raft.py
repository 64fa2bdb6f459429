"""The forward pass of the example's RAFT-small on two 1080p frames, beside torchvision's."""

import multiprocessing
import runpy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from memory import reset_peak, resident
from torchvision.models.optical_flow import raft_small
from worker import best_time

import pullback as pb

UPDATES = 12


def measure(library: str) -> tuple[float, int, Any]:
    """Seconds, the rise of the resident set in bytes, and the flow, with seeded random weights."""
    torch.manual_seed(0)
    theirs = raft_small().eval()
    frames = torch.rand(2, 1, 3, 1080, 1920) * 2 - 1
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/raft.py"))
    ours = example["RaftSmall"]()
    ours.load_state_dict(theirs.state_dict())

    def run() -> Any:
        if library == "pullback":
            return example["find_flow"](ours, *map(pb.from_dlpack, frames), UPDATES)
        with torch.inference_mode():
            return theirs(*frames, UPDATES)[-1]

    before = reset_peak()
    flow = run().numpy()
    peak = resident("VmHWM") - before
    return best_time(run), peak, flow


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_process:
        rows = {name: fresh_process.apply(measure, [name]) for name in ("pullback", "torchvision")}
    ours, theirs = (flow for _, _, flow in rows.values())
    difference = np.abs(ours - theirs).max() / np.abs(theirs).max()
    print(f"The flows differ by {difference:.0e} of their size.")
    print("\n| RAFT-small at 1080p | Seconds | Peak memory, MB |\n|---|--:|--:|")
    for name, (seconds, peak, _) in rows.items():
        print(f"| {name} | {seconds:.2f} | {peak / 1e6:.0f} |")


if __name__ == "__main__":
    main()

"""Times forward plus backward beside the peers, and prints the tables of docs/performance.md."""

import argparse
import os
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cases import TABLE, Case, sweep
from worker import Timing

PEERS = ["torch", "compiled_torch", "jax", "tensorflow"]


def in_own_process(contender: str, device: str, cases: list[Case], folder: str) -> Any:
    print(f"Timing {contender}", file=sys.stderr)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    if contender != "pullback":  # spares the peers the page faults of fresh memory
        environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
    worker = [sys.executable, str(Path(__file__).with_name("worker.py"))]
    names = [case.name for case in cases]
    if subprocess.call([*worker, contender, device, folder, *names], env=environment):
        sys.exit(f"Timing {contender} failed.")
    return pickle.loads(Path(folder, "timings").read_bytes())


@dataclass
class Row:
    case: Case
    ours: Timing
    peer: Timing
    floor: float

    @property
    def ratio(self) -> float:
        return self.peer.seconds / self.ours.seconds

    @property
    def target(self) -> float:
        return self.case.target or (2 if self.peer.seconds > 1e-3 else 1)

    def __str__(self) -> str:
        c = self.case
        notes = [c.op, "x".join(map(str, c.shape)), *map(str, c.options.values()), c.dtype]
        notes += ["channels last"] * c.channels_last + ["random warp"] * c.scattered
        name = c.name if c.target else " ".join(notes)
        floor = "" if c.op in ("scalar_chain", "stn_step") else f"{1e3 * self.floor:.2f}"
        return (
            f"| {name} | {1e3 * self.ours.seconds:.2f} | {floor} "
            f"| {self.peer.form}, {1e3 * self.peer.seconds:.2f} | {self.ratio:.1f}x "
            f"| {self.target}x{'' if self.ratio >= self.target else ', missed'} |"
        )


def draw(ratios: dict[str, float], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), list(ratios.values()), color="#4878a8")
    axes.bar_label(bars, fmt="%.1fx", padding=4)
    axes.set(xlabel="times as fast as the fastest peer, forward plus backward", title=title)
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--sweep", action="store_true", help="the 64 other shapes, not the table")
    parser.add_argument("--only", default="", help="the workloads whose name or op holds this")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each contender takes")
    parser.add_argument("--chart", type=Path, help="a picture to write")
    arguments = parser.parse_args()
    cases = [
        c for c in (sweep() if arguments.sweep else TABLE) if arguments.only in f"{c.name} {c.op}"
    ]
    if not cases:
        parser.error(f"no workload matches '{arguments.only}'")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    speeds, ours, peers = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(arguments.rounds):
            speeds.append(in_own_process("machine", arguments.device, [], folder))
            ours += in_own_process("pullback", arguments.device, cases, folder)
            for contender in arguments.peers:
                peers += in_own_process(contender, arguments.device, cases, folder)
    bandwidth, rate = np.max(speeds, axis=0)
    rows = []
    for case in cases:
        timing = min((t for t in ours if t.case == case.name), key=lambda t: t.seconds)
        rivals = [peer for peer in peers if peer.case == case.name]
        floor = max(
            timing.bytes / bandwidth,
            timing.operations * (2 if case.dtype == "float64" else 1) / rate,
        )
        if rivals:
            rows.append(Row(case, timing, min(rivals, key=lambda peer: peer.seconds), floor))

    model = "".join(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1])
    title = f"{ours[0].form}, {len(os.sched_getaffinity(0))} cores of {model}"
    print(f"{title}: copies {bandwidth / 1e9:.0f} GB/s, multiplies at {rate / 1e9:.0f} GFLOP/s\n")
    print("| Workload | ms | Floor, ms | Fastest peer, ms | Ahead by | Target |")
    print("|---|--:|--:|---|--:|---|")
    print(*rows, sep="\n")
    print(f"\n{sum(row.ratio >= row.target for row in rows)} of {len(rows)} meet their target.")
    if arguments.chart:
        draw({row.case.name: row.ratio for row in rows}, title, arguments.chart)


if __name__ == "__main__":
    main()

"""Times the workloads beside the peers, and prints the tables of docs/performance.md."""

import argparse
import os
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cases import INFERENCE, LOOKUPS, NETWORKS, TABLE, TABLES, Case, choose, sweep
from worker import Timing

ENGINES = ["openvino", "opencv"]  # They run the table "inference", and the other peers the rest.
PEERS = ["torch", "compiled_torch", "jax", "tensorflow", *ENGINES]
HEADINGS = {
    "networks": "Whole networks",
    "geometric": "The geometric ops",
    "lookups": "Lookups",
    "around": "The ops around ours",
    "inference": "The forward pass alone",
    "sweep": "Other shapes",
}
# A GPU has goals of its own: a ratio to PyTorch for these ops, and a share of the bandwidth of a
# copy for those that do little arithmetic. The rest have none.
GPU_RATIOS = {"correlation_cost": 3, "resampler": 0.5, "grid_sample": 0.5}
GPU_BANDWIDTH_SHARE = 0.6
BANDWIDTH_BOUND = """affine_grid flex_pooling lrn local_response_norm softmax instance_norm
    batch_norm leaky_relu sin normalize max_pool2d avg_pool2d interpolate concat""".split()


def run_script(name: str, arguments: list[str], settings: dict[str, str]) -> list[str]:
    """Gives a list of problems, which is empty if the script succeeds."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")} | settings
    command = [sys.executable, str(Path(__file__).with_name(name)), *arguments]
    failed = subprocess.call(command, env=environment)
    return [f"{name} {' '.join(arguments[:2])} failed."] if failed else []


def milliseconds(seconds: float) -> str:
    """Two decimals, or three significant digits if those are more."""
    return f"{1e3 * seconds:.2f}" if seconds >= 1e-3 else f"{1e3 * seconds:#.3g}"


def in_own_process(
    contender: str,
    arguments: argparse.Namespace,
    cases: list[Case],
    folder: str,
    problems: list[str],
) -> Any:
    settings = {}
    if contender == "baseline":
        settings = {"PYTHONPATH": str(arguments.baseline), "LD_LIBRARY_PATH": ""}
    elif contender != "pullback":  # spares the peers the page faults of fresh memory
        settings = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
    print(f"Timing {contender}", file=sys.stderr)
    names = [case.name for case in cases]
    if crashed := run_script("worker.py", [contender, arguments.device, folder, *names], settings):
        problems += crashed
        return []
    found, failures = pickle.loads(Path(folder, "timings").read_bytes())
    problems += failures
    return found


@dataclass
class Row:
    case: Case
    ours: Timing
    peer: Timing | None
    baseline: Timing | None
    floor: float
    on_gpu: bool = False

    @property
    def ratio(self) -> float:
        return self.peer.seconds / self.ours.seconds if self.peer else float("nan")

    def verdict(self) -> tuple[str, bool] | None:
        """The target, and whether it is met."""
        if self.on_gpu and self.case.op in BANDWIDTH_BOUND:
            share = self.floor / self.ours.seconds
            return f"{GPU_BANDWIDTH_SHARE:.0%} of copy bandwidth", share >= GPU_BANDWIDTH_SHARE
        if not self.peer:
            return None
        on_cpu = self.case.target or (2 if self.peer.seconds > 1e-3 else 1)
        target = GPU_RATIOS.get(self.case.op) if self.on_gpu else on_cpu
        return (f"{target}x", self.ratio >= target) if target else None

    def cells(self) -> dict[str, str]:
        c, seconds = self.case, self.ours.seconds
        notes = [c.op, "x".join(map(str, c.shape)), *map(str, c.options.values()), c.dtype]
        notes += ["channels last"] * c.channels_last + ["random warp"] * c.scattered
        cells = {"Workload": c.name if c.target else " ".join(notes), "ms": milliseconds(seconds)}
        if c not in NETWORKS + LOOKUPS + INFERENCE and c.op not in ("scalar_chain", "stn_step"):
            cells["Floor, ms"] = milliseconds(self.floor)
        if self.peer:
            cells["Fastest peer, ms"] = f"{self.peer.form}, {milliseconds(self.peer.seconds)}"
            cells["Ahead by"] = f"{self.ratio:.2f}x"
        if verdict := self.verdict():
            cells["Target"] = verdict[0] + ("" if verdict[1] else ", missed")
        if self.baseline:
            cells["Baseline, ms"] = milliseconds(self.baseline.seconds)
            cells["Ahead of it by"] = f"{self.baseline.seconds / seconds:.2f}x"
        return cells


def measure(
    cases: list[Case], arguments: argparse.Namespace, problems: list[str]
) -> tuple[list[Row], float, float]:
    """The rows, then the machine's bytes and operations per second. It adds to `problems`."""
    for network in (case.name for case in cases if case in NETWORKS):
        print(f"Checking {network} against PyTorch", file=sys.stderr)
        problems += run_script("agreement.py", [arguments.device, network], {})
    on_gpu = arguments.device != "cpu"
    speeds, ours, baseline, peers = [], [], [], []
    with tempfile.TemporaryDirectory() as folder:
        run = partial(in_own_process, arguments=arguments, folder=folder, problems=problems)
        for _ in range(arguments.rounds):
            speeds += run("machine", cases=[])
            ours += run("pullback", cases=cases)
            if arguments.baseline:
                baseline += run("baseline", cases=cases)
            for peer in arguments.peers:
                theirs = [c for c in cases if on_gpu or (c in INFERENCE) == (peer in ENGINES)]
                peers += run(peer, cases=theirs) if theirs else []
    if not speeds or not ours:
        sys.exit("\n".join(problems))
    bandwidth, rate = np.max(speeds, axis=0)

    def fastest(timings: list[Timing], case: Case) -> Any:
        matching = (timing for timing in timings if timing.case == case.name)
        return min(matching, key=lambda timing: timing.seconds, default=None)

    rows = []
    for case in cases:
        if not (timing := fastest(ours, case)):
            continue
        arithmetic = timing.operations * (2 if case.dtype == "float64" else 1) / rate
        floor = max(timing.bytes / bandwidth, arithmetic)
        rows.append(Row(case, timing, fastest(peers, case), fastest(baseline, case), floor, on_gpu))
    return rows, bandwidth, rate


def print_table(heading: str, rows: list[dict[str, str]]) -> None:
    columns = list(dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row))
    print(f"\n{heading}\n\n| {' | '.join(columns)} |")
    print("|---|" + "--:|" * (len(columns) - 1))
    for row in rows:
        print(f"| {' | '.join(row.get(column, '') for column in columns)} |")


def draw(tables: dict[str, list[Row]], title: str, path: Path) -> None:
    """One panel for each table, with its own scale. A dashed line marks the peer."""
    from matplotlib.figure import Figure

    heights = [len(rows) + 1 for rows in tables.values()]
    figure = Figure(figsize=(7, 1 + 0.3 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (table, rows) in zip(panels, tables.items(), strict=True):
        bars = axes.barh([r.case.name for r in rows], [r.ratio for r in rows], color="#4878a8")
        axes.bar_label(bars, fmt="%.1fx", padding=4)
        axes.axvline(1, color="black", linestyle="--", linewidth=0.8)
        axes.set_title(HEADINGS[table], loc="left")
        axes.margins(x=0.1, y=0.02)
        axes.invert_yaxis()
    panels[-1].set_xlabel("times as fast as the fastest peer, forward plus backward")
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu")
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--sweep", action="store_true", help="the 64 other shapes, not the tables")
    add("--only", nargs="+", default=[""], metavar="WORD",
        help=f"those whose name, op or table ({', '.join(TABLES)}) holds a WORD")  # fmt: skip
    add("--baseline", type=Path, metavar="PYTHONPATH", help="another build of pullback to time")
    add("--rounds", type=int, default=1, help="turns that each contender takes")
    add("--chart", type=Path, help="a picture to write, of the networks and the geometric ops")
    arguments = parser.parse_args()
    chosen = choose({"sweep": sweep()} if arguments.sweep else TABLES, arguments.only)
    table_of = {case.name: table for table, cases in chosen.items() for case in cases}
    if not table_of:
        parser.error(f"no workload matches {' or '.join(arguments.only)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.baseline and not (arguments.baseline / "pullback").is_dir():
        parser.error(
            f"--baseline must hold the package pullback, but {arguments.baseline} does not"
        )

    problems: list[str] = []
    cases = [case for case in TABLE + sweep() if case.name in table_of]
    rows, bandwidth, rate = measure(cases, arguments, problems)
    tables: dict[str, list[Row]] = {}
    for row in rows:
        tables.setdefault(table_of[row.case.name], []).append(row)

    model = "".join(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1])
    title = f"{rows[0].ours.form}, {len(os.sched_getaffinity(0))} cores of {model}"
    print(f"{title}: copies {bandwidth / 1e9:.0f} GB/s, multiplies at {rate / 1e9:.0f} GFLOP/s")
    for table, members in tables.items():
        print_table(HEADINGS[table], [row.cells() for row in members])
    met = [verdict[1] for row in rows if (verdict := row.verdict())]
    print(f"\n{sum(met)} of {len(met)} meet their target.")
    if arguments.chart:
        headline = {table: tables[table] for table in ("networks", "geometric") if table in tables}
        draw(headline or tables, title, arguments.chart)
    if arguments.only == [""] and arguments.device == "cpu" and not arguments.sweep:
        sys.stdout.flush()
        problems += run_script("drop_in.py", [f"--rounds={arguments.rounds}"], {})
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()

"""Where the time of one workload goes, by op and then by shape."""

import argparse
import ctypes
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import with_pullback
from cases import TABLE, make_inputs

ROOT = Path(__file__).parents[1]


def load_timer(libraries: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"{ROOT}/benchmarks/op_timer.cpp"]
        command += [f"-I{headers}" for headers in ROOT.glob("*/include")]
        subprocess.check_call(
            [*command, f"-L{libraries}", "-lpullback", "-o", f"{folder}/timer.so"]
        )
        timer = ctypes.CDLL(f"{folder}/timer.so")
    timer.time_ops.restype = ctypes.c_char_p
    return timer


def main() -> None:
    cases = {case.name: case for case in TABLE}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", type=Path, help="the folder of libpullback.so")
    parser.add_argument("workload", choices=cases)
    parser.add_argument("--top", type=int, default=30, help="how many shapes to list")
    arguments = parser.parse_args()
    case = cases[arguments.workload]
    [(_, step)] = with_pullback.forms(case, *make_inputs(case), "cpu")
    timer, callback = load_timer(arguments.libraries), ctypes.CFUNCTYPE(None)(step)

    runs, deadline = [], time.perf_counter() + 2
    while len(runs) < 3 or time.perf_counter() < deadline:
        runs.append([line.split("\t") for line in timer.time_ops(callback).decode().splitlines()])
    by_op: dict[str, dict[str, float]] = defaultdict(lambda: {"forward": 0, "backward": 0})
    by_shape: dict[str, list[float]] = defaultdict(list)
    for repeats in zip(*runs, strict=True):
        ms = 1e3 * min(float(repeat[0]) for repeat in repeats)
        _, op, direction, call = repeats[0]
        by_op[op][direction] += ms
        by_shape[f"{op}, {direction} | {call}"].append(ms)

    total = sum(map(sum, by_shape.values()))
    print(f"{case.name}: {total:.2f} ms, with each op at its best of {len(runs)} runs.\n")
    print("| Op | Forward, ms | Backward, ms | Share |\n|---|--:|--:|--:|")
    for op, passes in sorted(by_op.items(), key=lambda item: -sum(item[1].values())):
        forward, backward = passes.values()
        print(f"| {op} | {forward:.2f} | {backward:.2f} | {(forward + backward) / total:.1%} |")
    print("\n| Op | What it runs | Calls | ms |\n|---|---|--:|--:|")
    for label, times in sorted(by_shape.items(), key=lambda item: -sum(item[1]))[: arguments.top]:
        print(f"| {label} | {len(times)} | {sum(times):.2f} |")


if __name__ == "__main__":
    main()

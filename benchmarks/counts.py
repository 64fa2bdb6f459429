"""Counts the launches, host waits and global atomics of each workload, on the emulated GPU.

These are counts, and say nothing of time. The emulation is slow, so the images are smaller than in
the benchmark, with the same channels and options.
"""

import argparse
import dataclasses
import math

import with_pullback
from cases import LOOKUPS, TABLES, Case, choose, make_inputs
from compare import HEADINGS, print_table
from emulation import count, machine


def smaller(case: Case) -> Case:
    """Batch 2 at most, and axes of space that still take several tiles."""
    if len(case.shape) < 3:
        return case
    batch, channels, *space = case.shape
    longest = {1: 1024, 2: 24 if case in LOOKUPS else 64, 3: 32 if channels < 8 else 16}[len(space)]
    shape = (min(batch, 2), channels, *(min(length, longest) for length in space))
    operands = tuple(shape if other == case.shape else other for other in case.operands)
    options = case.options
    if case.op == "interpolate":
        options = options | {"size": tuple(2 * length for length in shape[2:])}
    return dataclasses.replace(case, shape=shape, operands=operands, options=options)


def terms_of_warp(case: Case) -> int | None:
    """The atomics of one pass that adds floats: one for each tap of each channel of each point."""
    if case.forward_only:
        return None
    if case.op in ("resampler", "grid_sample", "photometric"):
        return math.prod(case.shape) * 2 ** (len(case.shape) - 2)
    return math.prod(case.shape) * 9 * 4 if case.op == "deform_conv2d" else None


def row(case: Case) -> dict[str, str]:
    small = smaller(case)
    ((_, step),) = with_pullback.forms(small, *make_inputs(small), "cuda")
    step()
    counts = count(step)
    cells = {"Workload": case.name, "Shape": "x".join(map(str, small.shape))}
    cells |= {"Launches": str(counts.launches), "Host waits": str(counts.waits)}
    cells["Global atomics"] = f"{counts.atomics:,}"
    if terms := terms_of_warp(small):
        cells["Of one float pass"] = f"{counts.atomics / terms:.0%}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD")
    words = parser.parse_args().only
    if not (chosen := choose(TABLES, words)):
        parser.error(f"no workload matches {' or '.join(words)}")
    machine.emulated_skip_race_checks()
    print("Counts for one warm step on the emulation. They are not times.")
    for table, cases in chosen.items():
        print_table(HEADINGS[table], [row(case) for case in cases])


if __name__ == "__main__":
    main()

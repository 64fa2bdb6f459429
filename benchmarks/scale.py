"""How time and memory grow with the input, what a second thread gives, and knn beside SciPy."""

import multiprocessing
from dataclasses import replace
from functools import partial

import numpy as np
import with_pullback
from cases import TABLE, Case, lookup, make_inputs
from memory import reset_peak, resident
from scipy.spatial import cKDTree
from worker import best_time

import pullback as pb

# Batch 1, with one axis stretched until the arrays no longer fit in the processor's cache.
LARGE = {
    "corr_pwc": (1, 64, 384, 256),
    "corr_window": (1, 3, 384, 512),
    "resample_rgb": (1, 3, 1600, 1024),
    "resample_feat": (1, 64, 400, 256),
    "grid2d_rgb": (1, 3, 1600, 1024),
    "grid2d_feat": (1, 64, 400, 256),
    "grid3d": (1, 1, 160, 128, 128),
    "affine3d": (1, 1, 256, 128, 128),
    "flex_pool": (1, 64, 80_000),
    "flex_conv": (1, 64, 80_000),
    "lrn_alexnet": (1, 96, 1200, 55),
    "lookup_train": (1, 256, 46, 62),
    "lookup_wide": (1, 256, 96, 96),
    "attn_nearby": (1, 32, 80, 80),
    "deform_conv": (1, 64, 192, 96),
}
# Few channels, side by side, and a window: the correlation that needs the most scratch memory.
WINDOW = {"kernel_size": 3, "max_displacement": 4, "stride_1": 1, "stride_2": 1, "pad": 5}
CASES = [
    *TABLE,
    Case("corr_window", "correlation_cost", (), WINDOW, channels_last=True),
    lookup("lookup_wide", (), radius=4, target=0),
    Case("attn_nearby", "deformable_attention", (), {"heads": 8, "points": 4}),
]


def profile(case: Case) -> tuple[float, float, int, int]:
    """Seconds on two threads and on one, peak bytes, and the bytes that the op must hold."""
    tracked, fixed = make_inputs(case)
    [(_, step)] = with_pullback.forms(case, tracked, fixed, "cpu")
    del tracked, fixed
    pb.empty_cache()
    given, before = pb.live_bytes(), reset_peak()
    pb.set_num_threads(2)
    results = step()
    peak = given + resident("VmHWM") - before
    results = [x.detach() for x in results]  # drops what the tape saved
    needed = pb.live_bytes()
    del results
    # In turns, so that a busy spell on the machine does not fall on one thread count alone.
    seconds: dict[int, list[float]] = {2: [], 1: []}
    for threads in [2, 1] * 5:
        pb.set_num_threads(threads)
        seconds[threads].append(best_time(step, seconds=1))
    return min(seconds[2]), min(seconds[1]), peak, needed


def compare_knn() -> None:
    random = np.random.default_rng(0)
    cloud = random.random((1_000_000, 3), np.float32)
    awkward = {
        "duplicates": cloud[random.integers(0, 10, len(cloud))],
        "a line": cloud[:, :1] * np.float32([1, 2, 3]),
        "a far outlier": np.concatenate([cloud[1:], np.float32([[1e15, 0, 0]])]),
    }
    scipy = best_time(lambda: cKDTree(cloud).query(cloud, 16, workers=-1))
    print(f"\nknn of a million points, k = 16: cKDTree takes {scipy:.2f} s on a uniform cloud.")
    for name, points in {"uniform": cloud, **awkward}.items():
        position = pb.tensor(points.T[None])
        print(f"  {name}: {best_time(partial(pb.knn, position, 16)):.2f} s")


def main() -> None:
    print("| Workload | Time | Memory | Two threads | Peak memory |")
    print("|---|--:|--:|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_process:
        for case in (case for case in CASES if case.name in LARGE):
            batch, channels, first, *rest = LARGE[case.name]
            small, large = (
                fresh_process.apply(profile, [replace(case, shape=(batch, channels, n, *rest))])
                for n in (first, 10 * first)
            )
            print(
                f"| {case.name} | {large[0] / small[0]:.1f}x | {large[2] / small[2]:.1f}x "
                f"| {large[1] / large[0]:.2f}x | {large[2] / large[3]:.2f} |",
                flush=True,
            )
    compare_knn()


if __name__ == "__main__":
    main()

"""The benchmark's bookkeeping, which a first run on a GPU must not trip over."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from launching import ROOT

sys.path.append(str(ROOT / "benchmarks"))

import compare
import worker
from cases import TABLE

CASES = {case.name: case for case in TABLE}


def test_a_disagreement_costs_only_its_own_timing(tmp_path, monkeypatch):
    def contender(wrong):
        def forms(case, tracked, fixed, device):
            yield "form", lambda: [np.full(3, 2.0 if case.name == wrong else 1.0)]

        return SimpleNamespace(forms=forms, to_numpy=np.asarray)

    monkeypatch.setitem(sys.modules, "with_pullback", contender(None))
    monkeypatch.setitem(sys.modules, "with_peer", contender("affine2d"))
    monkeypatch.setattr(worker, "best_time", lambda *_: 1.0)
    worker.measure("pullback", "cpu", tmp_path, ["affine2d", "affine3d"])
    timings, problems = worker.measure("peer", "cpu", tmp_path, ["affine2d", "affine3d"])
    assert [timing.case for timing in timings] == ["affine3d"]
    assert len(problems) == 1 and "affine2d" in problems[0] and "disagrees" in problems[0]


@pytest.mark.parametrize(
    ("name", "goal"),
    [
        ("corr_pwc", "3x, missed"),
        ("grid3d", "0.5x"),
        ("lrn_alexnet", "60% of copy bandwidth, missed"),
        ("conv3x3", None),
    ],
)
def test_a_gpu_has_its_own_goals_and_enough_digits(name, goal):
    ours, peer = (worker.Timing(name, "form", seconds, 0, 0) for seconds in (12.34e-6, 20e-6))
    cells = compare.Row(CASES[name], ours, peer, None, floor=5e-6, on_gpu=True).cells()
    assert (cells["ms"], cells.get("Target")) == ("0.0123", goal)

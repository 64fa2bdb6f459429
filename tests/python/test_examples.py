"""Each example for a few steps on small made-up data. `./dev example` runs them in full."""

import functools
import gzip
import os
import re
import runpy
import subprocess
import sys
import time

import numpy as np
import pytest
from launching import ROOT, built, run, succeed

import pullback as pb

DEVICE = os.environ.get("PULLBACK_TEST_DEVICE", "cpu")


def idx(values):
    return np.array([0x800 + values.ndim, *values.shape], ">u4").tobytes() + values.tobytes()


@pytest.fixture
def demo(tmp_path):
    """The demo's command, for images whose brightness gives their class."""
    random = np.random.default_rng(0)
    for split, suffix, pack in ("train", ".gz", gzip.compress), ("t10k", "", bytes):
        labels = random.integers(0, 2, 100, np.uint8)
        images = random.integers(0, 100, (100, 28, 28), np.uint8) + 150 * labels[:, None, None]
        (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(images)))
        (tmp_path / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(labels)))
    program = built("examples/spatial_transformer")
    return [program, "--data", tmp_path, "--picture", tmp_path / "out.png"]


def test_the_demo_killed_and_resumed_ends_with_the_same_bits(demo, tmp_path):
    command = [*demo, "--steps", "100", "--save-every", "2", "--checkpoint"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    printed = succeed(*command, whole)
    assert printed.count("passed") == 5
    assert float(re.search(r"([\d.]+)% with the transformer", printed)[1]) > 90
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")

    with subprocess.Popen([*command, resumed], stdout=subprocess.DEVNULL) as process:
        while not resumed.exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert 0 < pb.load(resumed)["run.step"].item() < 100
    assert "Resuming" in succeed(*command, resumed)
    assert resumed.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_demo_on_several_ranks_matches_one(demo, tmp_path, ranks):
    built("lib/libpullback_mpi.so")
    command = [*demo, "--steps", "4", "--checkpoint"]
    succeed(*command, tmp_path / "alone")
    assert succeed(*command, tmp_path / "shared", ranks=ranks).count("Test accuracy") == 1
    alone, shared = pb.load(tmp_path / "alone"), pb.load(tmp_path / "shared")
    for name in alone:
        expected = alone[name].numpy()
        np.testing.assert_allclose(
            shared[name].numpy(), expected, rtol=0, atol=1e-4 * np.abs(expected).max(), err_msg=name
        )


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("t10k-labels-idx1-ubyte", lambda b: b[:-1]),
        ("t10k-labels-idx1-ubyte", lambda b: b + b"x"),
        ("t10k-images-idx3-ubyte", lambda b: b[:4] + b"\x7f" + b[5:]),
        ("train-labels-idx1-ubyte.gz", lambda b: b[:-1]),
        ("train-labels-idx1-ubyte.gz", lambda b: b[4:]),
    ],
)
def test_the_demo_names_a_damaged_file(demo, tmp_path, name, damage):
    path = tmp_path / name
    path.write_bytes(damage(path.read_bytes()))
    result = run(*demo, "--steps", "0")
    assert result.returncode == 1
    assert str(path) in result.stderr


def test_resnet_gives_pytorchs_probabilities_for_random_weights(tmp_path):
    torch, iio = pytest.importorskip("torch"), pytest.importorskip("imageio.v3")
    program = built("examples/resnet")
    torch.manual_seed(0)
    model = runpy.run_path(str(ROOT / "benchmarks/torch_networks.py"))["ResNet18"]()
    with torch.no_grad():
        model.fc.weight *= 20  # so that a few classes stand out
        model(torch.randn(2, 3, 64, 64))  # which moves the running statistics
    photograph = np.random.default_rng(0).integers(0, 256, (224, 230, 3), np.uint8)
    iio.imwrite(tmp_path / "in.png", photograph)
    pb.save(model.state_dict(), tmp_path / "weights")
    (tmp_path / "names").write_text("".join(f"class {i}\n" for i in range(1000)))
    files = ["--data", "in.png", "--weights", "weights", "--names", "names"]
    printed = succeed(program, "--device", DEVICE, *files, cwd=tmp_path)

    square = photograph[:, 3:-3]
    x = torch.tensor((square / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    chances, classes = model.eval()(x.permute(2, 0, 1)[None])[0].detach().softmax(0).topk(5)
    rows = np.array(re.findall(r"([\d.]+)%  class (\d+)", printed), float)
    assert rows[:, 1].tolist() == classes.tolist()
    np.testing.assert_allclose(rows[:, 0], 100 * chances, atol=0.01)  # two decimals are printed
    np.testing.assert_array_equal(iio.imread(tmp_path / "resnet.png")[:, :224], square)


def figures(name, folder, *arguments):
    """Runs a Python example, and gives the number that ends each line of its table."""
    pytest.importorskip("matplotlib")
    program = ROOT / f"examples/{name}.py"
    printed = succeed(sys.executable, program, "--device", DEVICE, *arguments, cwd=folder)
    assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return {row: float(x) for row, x in re.findall(r"(?m)^  (.*?) +([\d.]+)%?$", printed)}


def test_stereo_learns_to_ignore_channels_that_do_not_match(tmp_path):
    iio = pytest.importorskip("imageio.v3")
    random = np.random.default_rng(0)
    left, right = random.integers(0, 256, (2, 160, 60, 3), np.uint8)
    scene = random.integers(96, 160, (160, 69), np.uint8)  # faint, and in the red channel alone
    left[..., 0], right[..., 0] = scene[:, :60], scene[:, 9:]
    truth = np.full((160, 60), 9, np.float32)
    truth[:, :12] = np.inf
    files = {"left.png": left, "right.png": right, "truth.pfm": truth}
    for name, image in files.items():
        iio.imwrite(tmp_path / name, image, plugin="pillow")
    errors = figures("stereo", tmp_path, "--data", *files, "--steps", "400", "--disparities", "15")
    assert errors["untrained features"] > 25 and errors["learned features"] < 2


def test_point_cloud_tells_a_plane_from_a_thicket(tmp_path):
    plyfile = pytest.importorskip("plyfile")
    random = np.random.default_rng(0)
    points = np.zeros(600, [("x", "f8"), ("y", "f8"), ("z", "f8"), ("label", "i4")])
    points["label"] = labels = np.arange(600) % 2
    points["x"], points["y"] = 6e5 + random.uniform(0, 15, (2, 600)) + 20 * labels
    points["z"] = labels * random.uniform(-2, 2, 600)
    plyfile.PlyData([plyfile.PlyElement.describe(points, "vertex")]).write(tmp_path / "scan.ply")
    assert figures("point_cloud", tmp_path, "--data", "scan.ply")["Flex convolutions"] > 95


def test_register_mri_recovers_the_map(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    from scipy import ndimage

    volume = np.zeros((50, 61, 43), np.float32)
    volume[12:38, 14:46, 10:32] = np.random.default_rng(0).random((26, 32, 22)) > 0.98
    volume = ndimage.gaussian_filter(volume, 2.5)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), tmp_path / "scan.nii")
    errors = figures("register_mri", tmp_path, "--data", "scan.nii")
    assert errors["gradient descent"] < 1 and errors["not registered"] > 10


@pytest.fixture
def rafts():
    """The example's RAFT-small and torchvision's, with the same random weights."""
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    pytest.importorskip("matplotlib")
    torch.manual_seed(0)
    theirs = torchvision.models.optical_flow.raft_small()
    ours = runpy.run_path(str(ROOT / "examples/raft.py"))["RaftSmall"]()
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def test_raft_has_torchvisions_flow_and_gradients(rafts, monkeypatch):
    import torch
    from torchvision.models.optical_flow import raft

    # In float64, no activation is rounded to the other side of a kink.
    float32_grid = raft.make_coords_grid
    monkeypatch.setattr(raft, "make_coords_grid", lambda *size: float32_grid(*size).double())
    ours, theirs = rafts[0], rafts[1].double()
    for path, parameter in ours.named_parameters():
        *layers, name = path.split(".")
        layer = functools.reduce(getattr, layers, ours)
        setattr(layer, name, pb.tensor(parameter, pb.float64, requires_grad=True))
    frames = (2 * torch.rand(2, 1, 3, 128, 136, dtype=torch.float64) - 1).requires_grad_()
    our_frames = pb.tensor(frames.detach(), requires_grad=True)

    wanted, got = torch.stack(theirs(*frames, 3)), pb.stack(list(ours(*our_frames, 3)))
    (wanted**2).mean().backward()
    (got**2).mean().backward()

    def assert_close(a, b, name):
        b = b.detach().numpy()
        np.testing.assert_allclose(a.numpy(), b, atol=1e-5 * np.abs(b).max() + 1e-10, err_msg=name)

    assert_close(got, wanted, "flow")
    assert_close(our_frames.grad, frames.grad, "frames")
    gradients = {name: p.grad for name, p in ours.named_parameters()}
    assert gradients.keys() == dict(theirs.named_parameters()).keys()
    for name, parameter in theirs.named_parameters():
        assert_close(gradients[name], parameter.grad, name)


def test_raft_takes_published_weights_and_frames_of_any_size(rafts, tmp_path):
    import torch

    iio = pytest.importorskip("imageio.v3")
    torch.save(rafts[1].state_dict(), tmp_path / "weights.pth")
    random = np.random.default_rng(0)
    iio.imwrite(tmp_path / "a.png", random.integers(0, 256, (50, 75, 4), np.uint8))
    iio.imwrite(tmp_path / "b.png", random.integers(0, 65536, (50, 75), np.uint16))
    arguments = ["--weights", "weights.pth", "--data", "a.png", "b.png", "--updates", "2"]
    assert figures("raft", tmp_path, *arguments) == {}  # There is a picture, but no truth.


def test_raft_trains_and_scores_itself_beside_zero_flow(tmp_path):
    pytest.importorskip("skimage")
    errors = figures("raft", tmp_path, "--steps", "2")
    assert errors["RAFT-small"] == pytest.approx(errors["zero flow"], rel=0.5)

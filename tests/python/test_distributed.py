"""Two ranks under mpirun, on this machine's loopback interface and shared memory."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from launching import built, run, succeed

import pullback as pb

pytest.importorskip("mpi4py")

TRAIN = """
import sys
import pullback as pb
rank, size = pb.distributed.rank(), pb.distributed.size()
model = pb.nn.Linear(4, 3, random=pb.Random(rank))
scale = pb.tensor(1.0 + rank, dtype="float64", requires_grad=True)
parameters = [*model.parameters(), scale]
pb.distributed.broadcast_parameters(iter(parameters))
optimizer = pb.optim.SGD(parameters, lr=0.1, momentum=0.9)
random = pb.Random(5)
for _ in range(10):
    x = random.normal((8, 4))[rank::size]
    optimizer.zero_grad()
    pb.cross_entropy(scale * model(x), pb.argmax(x[:, :3], axis=1)).backward()
    pb.distributed.average_gradients(parameters)
    optimizer.step()
pb.save(model.state_dict() | {"scale": scale}, f"{sys.argv[1]}/{rank} of {size}")
"""


def test_two_ranks_match_one_on_the_joined_batch(tmp_path):
    succeed(sys.executable, "-c", TRAIN, tmp_path)
    succeed(sys.executable, "-c", TRAIN, tmp_path, ranks=2)
    assert (tmp_path / "0 of 2").read_bytes() == (tmp_path / "1 of 2").read_bytes()
    alone, shared = pb.load(tmp_path / "0 of 1"), pb.load(tmp_path / "0 of 2")
    assert alone["scale"].item() != 1
    for name in alone:
        np.testing.assert_allclose(shared[name].numpy(), alone[name].numpy(), atol=1e-6)


START = """
import sys
import pullback as pb
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
w = pb.tensor([1.0, 2.0], requires_grad=True)
def step():
    pb.distributed.average_gradients([w])
"""


def test_a_gradient_on_one_rank_and_the_program_ending_mpi_itself():
    program = """
if rank == 1:
    (w * w).sum().backward()
step()
assert w.grad.numpy().tolist() == [1, 2]
MPI.Finalize()
"""
    succeed(sys.executable, "-c", START + program, ranks=2)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("1 / rank; step()", "ZeroDivisionError"),
        ("step(); 1 / rank; MPI.COMM_WORLD.Barrier()", "ZeroDivisionError"),
        ("step(); rank or sys.exit(3); step()", "rank 0 has ended"),
        ("step(); rank and step()", "rank 0 has ended"),
        ("step(); rank or MPI.Finalize(); rank and step()", "rank 0 has ended"),
        ("w = pb.tensor([0.0] * (2 + rank), requires_grad=True); step()", "the same model"),
    ],
)
def test_a_rank_that_fails_ends_the_job(program, words):
    result = run(sys.executable, "-c", START + program, ranks=2)
    assert result.returncode != 0
    assert words in result.stderr


def test_training_alone_does_not_load_mpi():
    program = """
import pullback as pb
pb.distributed.average_gradients([pb.tensor(1.0, requires_grad=True)])
print("libmpi" in open("/proc/self/maps").read())
"""
    assert succeed(sys.executable, "-c", program) == "False\n"


def test_cpp_ranks_agree():
    program = built("tests/programs/ranks")
    assert succeed(program) == "rank 0: 3 6\n"
    assert sorted(succeed(program, ranks=2).splitlines()) == ["rank 0: 3 9", "rank 1: 3 9"]


@pytest.mark.parametrize("how", ["throw", "fail", "finish"])
def test_a_cpp_rank_that_fails_ends_the_job(how):
    result = run(built("tests/programs/ranks"), how, ranks=2)
    assert result.returncode != 0
    assert result.stdout == ""


@pytest.mark.skipif(not shutil.which("mpiexec.mpich"), reason="needs MPICH")
@pytest.mark.parametrize("how", [[], ["-pmi-port"]])
def test_mpich_starts_one_group(how, tmp_path):
    # mpi4py asks for MPICH by its upstream name, which Debian changes.
    for library in Path("/usr/lib").glob("*/libmpich.so.12"):
        (tmp_path / "libmpi.so.12").symlink_to(library)
    program = "import pullback as pb; print('size', pb.distributed.size(), flush=True)"
    launcher = ["mpiexec.mpich", "-launcher", "fork", "-localhost", "127.0.0.1", *how, "-n", 2]
    settings = ["env", f"LD_LIBRARY_PATH={tmp_path}", "MPI4PY_MPIABI=mpich", "UCX_TLS=self,sm"]
    printed = succeed(*launcher, *settings, sys.executable, "-c", program, timeout=120)
    assert printed.count("size") == printed.count("2") == 2


def test_the_launcher_of_another_mpi_is_refused():
    """Such a launcher only sets its variables, and MPI then starts as if alone."""
    program = "import pullback as pb; pb.distributed.size()"
    for command in [sys.executable, "-c", program], [built("tests/programs/ranks")]:
        result = run("env", "PMI_ID=1", *command, ranks=1)
        assert result.returncode != 0
        assert "PMI_ID is 1, but MPI sees only this process" in result.stderr

import errno
import json
import os
import re
import signal
import sys

import numpy as np
import pytest
import safetensors.numpy
from launching import ROOT, built, run, succeed

import pullback as pb

FIXTURE = ROOT / "tests/fixtures/checkpoint-0.1.safetensors"
DTYPES = ["bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def copy_in_python(source, target):
    pb.save(pb.load(source), target)


def copy_in_cpp(source, target):
    succeed(built("tests/programs/copy_checkpoint"), source, target)


either_language = pytest.mark.parametrize("copy", [copy_in_python, copy_in_cpp])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model é.safetensors"


@either_language
def test_pytorch_reads_back_what_it_wrote(copy, path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    values = torch.tensor([[-0.0, 0.1, 3], [-7, 1e-7, 300]], dtype=torch.float64)
    state = {name: values.to(getattr(torch, name)) for name in DTYPES}
    state |= {"scalar": torch.tensor(np.nan), "empty": torch.ones(2, 0), '"é\n': torch.ones(1)}
    save_file(state, path, metadata={"format": "pt"})
    copy(path, path)
    loaded = load_file(path)
    assert loaded.keys() == state.keys()
    for name, value in state.items():
        assert (loaded[name].dtype, loaded[name].shape) == (value.dtype, value.shape)
        assert torch.equal(*(x.flatten().view(torch.uint8) for x in (loaded[name], value)))


@either_language
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32"])
def test_narrow_integers_widen(copy, path, dtype):
    ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    safetensors.numpy.save_file({"x": ends}, path)
    copy(path, path)
    loaded = safetensors.numpy.load_file(path)["x"]
    assert loaded.tolist() == ends.tolist()
    assert loaded.dtype == (np.int64 if dtype == "uint32" else np.int32)


@either_language
def test_a_file_from_the_first_release_opens(copy, path):
    copy(FIXTURE, path)
    state = pb.load(path)
    for name in DTYPES:
        assert state[name].dtype == pb.zeros((), dtype=name).dtype
        expected = [[0, 1, 1]] if name == "bool" else [[0, -2, 96]]
        assert state[name].astype("float64").numpy().tolist() == expected

    # One Adam step of 0.5 on (1, 2) with the gradient (4, -4), and Random(7) after three draws.
    w = pb.tensor([0.0, 0.0], requires_grad=True)
    w.assign(state["w"])
    adam = pb.optim.Adam([w])
    adam.load_state_dict({name[5:]: x for name, x in state.items() if name.startswith("adam.")})
    (w * pb.tensor([4.0, -4.0])).sum().backward()
    adam.step()
    np.testing.assert_allclose(w.numpy(), [0, 3], atol=1e-6)
    random = pb.Random(0)
    random.set_state(state["random"])
    assert random.integers((2,), 0, 1000).numpy().tolist() == [883, 663]


def test_numpy_arrays_of_any_layout_are_saved_as_their_values(path):
    x = np.arange(6.0).reshape(2, 3)
    state = {"turned": x.T, "reversed": x[::-1], "big-endian": x.astype(">f4"), "0-d": np.array(2)}
    pb.save(state, str(path))
    for name, loaded in safetensors.numpy.load_file(path).items():
        np.testing.assert_array_equal(loaded, state[name])
        assert loaded.shape == state[name].shape


def test_bfloat16_needs_neither_ml_dtypes_nor_torch(path):
    program = """
import sys
sys.modules["ml_dtypes"] = sys.modules["torch"] = None
import pullback as pb
pb.save({"x": pb.tensor([1.5, -3e38], dtype="bfloat16")}, sys.argv[1])
x = pb.load(sys.argv[1])["x"]
print(x.dtype, x[0].item())
"""
    assert succeed(sys.executable, "-c", program, path).endswith("bfloat16 1.5\n")


SAVE_WITHOUT_ROOM = """
import resource, signal, sys
import pullback as pb
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
try:
    pb.save({"w": pb.zeros((10_000,))}, sys.argv[1])
except OSError as error:
    print(error.errno, error.filename)
"""


def test_a_killed_save_leaves_the_previous_file(path):
    pb.save({"w": pb.ones((3,))}, path)
    result = run(sys.executable, "-B", "-c", SAVE_WITHOUT_ROOM, path, "SIG_DFL")
    assert result.returncode == -signal.SIGXFSZ
    assert pb.load(path)["w"].numpy().tolist() == [1, 1, 1]


def test_a_save_without_room_fails_and_leaves_only_the_previous_file(path):
    pb.save({"w": pb.ones((3,))}, path)
    printed = succeed(sys.executable, "-B", "-c", SAVE_WITHOUT_ROOM, path, "SIG_IGN")
    assert printed == f"{errno.EFBIG} {path}\n"
    assert pb.load(path)["w"].numpy().tolist() == [1, 1, 1]
    assert list(path.parent.iterdir()) == [path]


def test_links_and_permissions_are_kept(path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    pb.save({}, link)
    path.chmod(0o640)
    pb.save({"w": pb.ones(())}, link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert pb.load(path)["w"].item() == 1


def test_bad_calls_write_nothing(path):
    x = pb.ones(())
    for state, error, words in [
        ([x], TypeError, "dict"),
        ({1: x}, TypeError, "name"),
        ({"w": None}, TypeError, "'w'"),
        ({"w": {"nested": x}}, TypeError, "'w'"),
        ({"__metadata__": x}, ValueError, "reserved"),
        ({"w" * 2**24: x}, ValueError, "limit"),
    ]:
        with pytest.raises(error, match=f"^save: .*{words}"):
            pb.save(state, path)
    with pytest.raises(ValueError, match="not a regular file"):
        pb.save({}, path.parent)
    with pytest.raises(FileNotFoundError, match=path.name):
        pb.save({}, path / "x")
    with pytest.raises(FileNotFoundError, match=path.name):
        pb.load(path)
    assert not list(path.parent.iterdir())


def framed(header, data=bytes(16)):
    return len(header).to_bytes(8, "little") + header + data


def file_with(data=bytes(16), **changes):
    first = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    second = first | {"data_offsets": [8, 16]} | changes
    return framed(json.dumps({"first": first, "second": second}).encode(), data)


DAMAGED = {
    "empty": (b"", "only 0 bytes"),
    "cut in the header": (file_with()[:30], "header"),
    "cut in the data": (file_with(bytes(15)), "'second'.*cut short"),
    "extra bytes": (file_with(bytes(19)), "3 bytes follow"),
    "endless header": (b"\xff" * 20, "limit is 16777216"),
    "not JSON": (framed(b"{oops}"), "JSON"),
    "not UTF-8": (framed(b'{"\xff": 1}'), "JSON"),
    "a list": (framed(b"[]"), "JSON"),
    "deep": (framed(b'{"w":' + b"[" * 100_000), "JSON|too long"),
    "no entry": (framed(b'{"w": 1}'), "'w' needs"),
    "wrong shape": (file_with(shape=[3]), "'second'.*offsets"),
    "huge shape": (file_with(shape=[2**40]), "'second'.*offsets"),
    "wrapping shape": (file_with(shape=[2**62 + 2]), "'second'.*offsets"),
    "huge and empty": (file_with(bytes(8), shape=[0, 2**62, 4], data_offsets=[8, 8]), "'second'"),
    "huge tensor": (file_with(shape=[2**40], data_offsets=[8, 8 + 2**42]), "'second'.*cut short"),
    "negative shape": (file_with(shape=[-1, -2]), "'second' needs"),
    "fractional shape": (file_with(shape=[2.0]), "'second' needs"),
    "many axes": (file_with(shape=[1] * 12 + [2]), "'second'.*axes"),
    "no dtype": (file_with(dtype=None), "'second' needs"),
    "one offset": (file_with(data_offsets=[8]), "'second' needs"),
    "backwards": (file_with(data_offsets=[16, 8]), "'second'.*offsets"),
    "overlap": (file_with(data_offsets=[4, 12]), "'second' starts"),
    "gap": (file_with(bytes(20), data_offsets=[12, 20]), "'second' starts"),
    "uint64": (file_with(dtype="U64", shape=[1]), "'second'.*U64"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_damage_is_named_in_both_languages(case, path):
    contents, words = DAMAGED[case]
    path.write_bytes(contents)
    with pytest.raises(TypeError if case == "uint64" else ValueError) as caught:
        pb.load(path)
    in_cpp = run(built("tests/programs/copy_checkpoint"), path, path)
    assert in_cpp.returncode == 1
    for message in str(caught.value), in_cpp.stderr:
        assert message.startswith("load: ") and str(path) in message
        assert re.search(words, message)


def test_a_large_damaged_file_is_refused_without_being_read(path):
    path.write_bytes(file_with(shape=[2**31], data_offsets=[8, 8 + 2**33]))
    os.truncate(path, 2**32)
    program = """
import resource, sys
import pullback as pb
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
pb.load(sys.argv[1])
"""
    assert re.search("ValueError: .*'second'", run(sys.executable, "-c", program, path).stderr)


def test_any_byte_but_zero_is_true(path):
    path.write_bytes(file_with(bytes(8) + b"\0\1\2\xff\0\0\0\0", dtype="BOOL", shape=[8]))
    assert pb.load(path)["second"].sum().item() == 3


STREAMING = """
import resource, sys
import numpy as np
import pullback as pb

def allow(megabytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), resource.RLIM_INFINITY))

pb.set_num_threads(1)
"""


@pytest.mark.parametrize(
    ("state", "room"),
    [
        ("{'w': pb.ones(64 << 20)}", 8),
        ("{str(i): np.ones((1000 + 200 * i, 1000), '>f4').T for i in range(16)}", 32),
    ],
)
def test_saving_needs_at_most_one_tensor_of_memory(state, room, path):
    program = f"state = {state}; allow({room}); pb.save(state, sys.argv[1])"
    succeed(sys.executable, "-c", STREAMING + program, path)
    assert path.stat().st_size > 4 * room << 20


def test_loading_needs_no_second_copy_and_is_refused_without_room(path):
    pb.save({"w": pb.ones(64 << 20)}, path)
    program = """
allow(128)
try:
    pb.load(sys.argv[1])
except MemoryError as error:
    print(error)
allow(256 + 16)
print(pb.load(sys.argv[1])["w"].mean().item())
"""
    printed = succeed(sys.executable, "-c", STREAMING + program, path)
    assert printed.startswith("load: there is no room") and printed.endswith("1.0\n")


def test_a_lazy_mapping_is_saved_and_one_that_changes_is_refused(path):
    np.savez(path.with_name("arrays.npz"), a=np.arange(3), b=np.eye(2))
    pb.save(np.load(path.with_name("arrays.npz")), path)
    assert pb.load(path)["a"].tolist() == [0, 1, 2]

    class Growing(dict):
        def __getitem__(self, name):
            self[name] = [*self.get(name), 1.0]
            return self.get(name)

    with pytest.raises(ValueError, match="'w' changed"):
        pb.save(Growing(w=[]), path)
    assert pb.load(path).keys() == {"a", "b"}


def test_odd_paths(tmp_path):
    latin = os.fsencode(tmp_path) + b"/caf\xe9"
    with pytest.raises(FileNotFoundError) as caught:
        pb.load(latin)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, latin)
    pb.save({"w": [1.0]}, os.fsdecode(latin))
    assert pb.load(latin)["w"].item() == 1
    os.truncate(latin, 3)
    with pytest.raises(ValueError, match="damaged"):
        pb.load(latin)
    with pytest.raises(ValueError, match="null character"):
        pb.save({}, f"{tmp_path}/cut\0off")
    assert len(os.listdir(tmp_path)) == 1


def test_fields_that_are_not_known_are_skipped_and_a_repeated_name_is_refused(path):
    path.write_bytes(file_with(note={"shape": ["any", None]}, more=[1.5]))
    assert pb.load(path).keys() == {"first", "second"}
    path.write_bytes(file_with().replace(b'"second"', b'"first" '))
    with pytest.raises(ValueError, match="two tensors named 'first'"):
        pb.load(path)

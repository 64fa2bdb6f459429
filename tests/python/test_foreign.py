"""Data from other libraries, as they really hand it over, and objects that only pretend to be."""

import collections
import functools
import itertools
from unittest import mock

import numpy as np
import pytest
import torch

import pullback as pb
import pullback.torch as pbt


class Exporter:
    """Has nothing but DLPack's two methods."""

    def __init__(self, source, device=None):
        self.__dlpack__ = source.__dlpack__
        self.__dlpack_device__ = (lambda: device) if device else source.__dlpack_device__


DOORS = {
    "tensor": pb.tensor,
    "from_dlpack": pb.from_dlpack,
    "an argument": lambda x: pb.reshape(x, x.shape),
    "a list": lambda x: pb.tensor([x])[0],
    "the bridge": lambda x: pb.from_dlpack(pbt.wrap(lambda t: pb.flip(t, ()))(torch.as_tensor(x))),
}
every_door = pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)


@every_door
@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("step", [1, 2])
def test_any_byte_but_zero_is_true(door, form, step):
    mask = door(form(np.uint8([0, 255, 2]).repeat(step).view(bool)[::step]))
    assert mask.sum().item() == 2
    assert (~mask).tolist() == [True, False, False]
    assert pb.tensor([1.0, 2.0, 3.0])[mask].tolist() == [2, 3]


def test_a_borrowed_mask_that_its_owner_spoils_still_selects():
    raw = np.uint8([0, 1, 1])
    mask = pb.from_dlpack(raw.view(bool))
    raw[:] = [255, 0, 255]
    assert pb.tensor([1.0, 2.0, 3.0])[mask].tolist() == [1, 3]


@pytest.mark.parametrize("door", [pb.tensor, pb.from_dlpack])
@pytest.mark.parametrize("dtype", "? i1 u1 i2 u2 i4 u4 i8 f2 f4 f8 bfloat16".split())
def test_any_order_of_bytes_alignment_and_strides_at_the_highest_rank(door, dtype):
    pytest.importorskip("ml_dtypes")  # which teaches NumPy the name bfloat16
    shape = (2, *[1] * 9, 3, 2)
    values = (np.arange(12) * 9 - (0 if np.dtype(dtype).kind in "ub" else 50)).astype(dtype)
    for swapped, shift in itertools.product([False, True], [0, 1]):
        stored = values.byteswap().view(values.dtype.newbyteorder()) if swapped else values
        x = np.frombuffer(bytes(shift) + stored.tobytes(), stored.dtype, offset=shift)
        expected = values.astype(float).reshape(shape)
        for view in np.s_[...], np.s_[::-1, ..., ::2, :]:
            assert (
                door(x.reshape(shape)[view]).astype("float64").tolist() == expected[view].tolist()
            )


@every_door
def test_pytorchs_lazy_tensors_give_their_values(door):
    assert door(torch._efficientzerotensor((4, 2))[1:3]).tolist() == [[0, 0], [0, 0]]
    assert door(torch.tensor([1 + 2j]).conj().imag).tolist() == [-2]


def without_storage(keep):
    x = torch.ones(1000)
    x.untyped_storage().resize_(keep)
    return x


@every_door
@pytest.mark.parametrize(
    "make",
    [
        lambda: without_storage(0),
        lambda: without_storage(8),
        lambda: torch.ones(3, device="meta"),
        lambda: torch.eye(3).to_sparse(),
        lambda: torch._subclasses.FakeTensorMode().from_tensor(torch.ones(3)),
    ],
)
def test_a_pytorch_tensor_without_memory_is_refused(door, make):
    with pytest.raises(TypeError, match="without dense memory"):
        door(make())


def test_a_bare_capsule_without_memory_is_refused():
    with pytest.raises(ValueError, match=r"from_dlpack: .*no memory"):
        pb.from_dlpack(torch.utils.dlpack.to_dlpack(torch._efficientzerotensor((3,))))


@pytest.mark.parametrize("door", [pb.tensor, pb.from_dlpack, lambda x: pb.tensor([x])])
def test_masked_elements_are_not_taken_for_data(door):
    assert door(np.ma.array([1.0, 2.0], mask=False)).sum().item() == 3
    with pytest.raises(ValueError, match="filled"):
        door(np.ma.array([1.0, -9999.0], mask=[False, True]))


@pytest.mark.parametrize("door", [pb.tensor, pb.from_dlpack])
def test_a_device_without_a_number_is_taken_as_from_paddle(door):
    assert door(Exporter(np.arange(3.0), device=(1, None))).tolist() == [0, 1, 2]


X = np.ones((1, 1, 2, 2), np.float32)
PLACES = [
    pb.tensor,
    pb.from_dlpack,
    pb.exp,
    pb.zeros,
    lambda p: pb.zeros((2, p)),
    lambda p: pb.tensor([p]),
    lambda p: pb.tensor(X)[p],
    lambda p: pb.sum(X, p),
    lambda p: pb.sum(X, keepdims=p),
    lambda p: pb.pad(X, p),
    lambda p: pb.pad(X, [[p, 0]]),
    lambda p: pb.conv2d(X, X, stride=p),
    lambda p: pb.lrn(X, bias=p),
    lambda p: pb.concat(p),
    lambda p: pb.ones(1).reshape(p),
    lambda p: pb.interpolate(X, p),
    lambda p: pbt.interpolate(p, (2, 2)),
    lambda p: pbt.affine_grid(torch.ones(1, 2, 3), p),
]


@pytest.mark.parametrize("place", PLACES)
def test_an_object_whose_every_method_gives_another_is_a_type_error(place):
    with pytest.raises(TypeError):
        torch.fx.symbolic_trace(lambda x: place(x))
    with pytest.raises(TypeError):
        place(mock.Mock())


@pytest.mark.parametrize("place", [*PLACES[2:], pb.tensor, lambda p: pb.gradcheck(pb.exp, [p])])
def test_endless_nesting_is_an_error(place):
    loop = []
    loop += [loop] * 100
    for nested in loop, functools.reduce(lambda inner, _: [inner], range(100_000), 1.0):
        with pytest.raises((TypeError, ValueError, RecursionError)):
            place(nested)


def test_an_endless_sequence_is_no_shape():
    class Endless:
        def __getitem__(self, i):
            return 1

    with pytest.raises(ValueError, match="at most 12 axes"):
        pb.zeros(Endless())


@pytest.mark.parametrize("again", ["x", "x.numpy()", "torch.from_dlpack(x)"])
def test_a_long_chain_of_borrowed_memory_is_freed(again, run_python):
    program = f"""
        import threading, torch, pullback as pb
        def chain():
            x = pb.ones(9)
            for _ in range(20_000):
                x = pb.from_dlpack({again})
        threading.stack_size(1 << 19)
        thread = threading.Thread(target=chain)
        thread.start()
        thread.join()
        print(pb.live_bytes())
    """
    assert run_python(program) == "0\n"


@pytest.mark.parametrize(
    "build",
    [
        lambda a: pb.tensor([a * 2, a * 3], device=a.device),
        lambda a: pb.tensor([[a * 2, 1], (0.5, a * 3)], "float64", a.device),
        lambda a: pb.tensor([pb.stack([a, a]), np.ones(2), [a * 3, True]], device=a.device),
        lambda a: pb.negative([-2 * a, -3 * a]),
        lambda a: pb.ones(2, device=a.device) * [2 * a, 3 * a],
    ],
)
def test_a_list_of_tracked_tensors_is_recorded(build, device):
    assert pb.grad(lambda a: build(a).sum())(pb.tensor(1.0, device=device)).item() == 5


def test_a_list_of_tracked_tensors_keeps_the_other_rules():
    a = pb.tensor(1.0, "float64", requires_grad=True)
    assert pb.tensor([a, 0.1]).tolist() == [1, 0.1]
    assert pb.tensor([a], requires_grad=True).is_parameter
    with pb.no_grad():
        assert not pb.tensor([a]).requires_grad
    with pytest.raises(ValueError, match=r"tensor: .*one shape"):
        pb.tensor([a, [a]])
    with pytest.warns(UserWarning, match="pullback.tensor reads"):
        pb.tensor(collections.deque([a]))

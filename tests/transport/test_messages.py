"""What is sent is what arrives."""

import dataclasses
import pickle
import socket
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from headrace.errors import HeadraceError, UsageError
from headrace.transport.channel import Receiver, Sender, channel
from tests.transport.children import run_script

GRID = np.arange(300 * 400).reshape(300, 400)
RECORDS = np.array([(n, n / 2) for n in range(9000)], [("id", "<i2"), ("x", ">f8")])
ARRAYS = {
    "plain": GRID,
    "fortran": np.asfortranarray(GRID),
    "strided": GRID[::2, ::-3],
    "permuted": GRID.reshape(30, 40, 100).transpose(1, 2, 0),
    "broadcast": np.broadcast_to(GRID[0], (50, 400)),
    "read-only": np.frombuffer(GRID.tobytes(), np.int64),
    "big-endian": GRID.astype(">i4"),
    "dates": GRID.astype("datetime64[s]"),
    "text": GRID.astype("U7"),
    "variable text": GRID[:20].astype(np.dtypes.StringDType()),
    "records": RECORDS,
    "field": RECORDS["x"],
    "objects": GRID[:20].astype(object),
    "small": GRID[:3, :3],
    "small read-only": np.frombuffer(b"abcd", np.uint8),
    "scalar": np.array(2.5),
    "empty": np.empty((0, 4)),
    "masked": np.ma.masked_greater(GRID, 500),
}


@dataclasses.dataclass
class Sample:
    name: str
    values: object


class Unreadable:
    def __reduce__(self):
        return pickle.loads, (b"",)  # Raises EOFError, which must not pass for the end of the channel.


@pytest.fixture
def carry(make):
    sender, receiver = make()

    def carry(obj):
        sender.send(obj)
        return receiver.recv(10)

    return carry


def test_ordinary_objects_arrive_equal(carry):
    large = bytes(range(256)) * 4000
    for obj in (None, 0, 2**200, "é" * 50_000, b"", large, bytearray(large), [large, {"k": large[1:]}], Sample("a", 1)):
        arrived = carry(obj)
        assert type(arrived) is type(obj)
        assert arrived == obj
    assert carry(list(range(100_000))) == list(range(100_000))


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_arrives_equal_and_writable_alone_or_nested(carry, name):
    array = ARRAYS[name]
    for arrived in (carry(array), carry({"x": [Sample("a", array)]})["x"][0].values):
        assert type(arrived) is type(array)
        assert arrived.flags.writeable
        assert arrived.flags.fnc == array.flags.fnc
        np.testing.assert_array_equal(arrived, array, strict=True)


@settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(dtype=arrays.scalar_dtypes() | arrays.array_dtypes(), data=st.data())
def test_any_slice_of_any_dtype_arrives_equal(carry, dtype, data):
    shape = (40, 30, 20)
    array = np.frombuffer(np.random.default_rng(0).bytes(24_000 * dtype.itemsize), dtype).reshape(shape)
    array = array[data.draw(st.tuples(*(st.slices(length) for length in shape)))]
    arrived = carry(array)
    assert (arrived.dtype, arrived.shape) == (array.dtype, array.shape)
    assert arrived.tobytes() == array.tobytes()


def test_a_message_of_thousands_of_arrays_arrives(carry):
    arrived = carry([np.full(2048, number) for number in range(3000)])
    assert [(array.min(), array.max()) for array in arrived] == [(number, number) for number in range(3000)]


def test_an_array_that_occurs_twice_arrives_as_one(carry):
    first, second = carry([GRID, GRID])
    assert first is second


def test_send_is_done_with_its_argument_when_it_returns(make):
    sender, receiver = make()
    array, data = np.zeros(500_000), bytearray(500_000)
    sender.send((array, data))
    array[:], data[:] = 1, b"x" * len(data)
    array, data = receiver.recv()
    assert not array.any()
    assert not any(data)


def test_a_received_array_can_be_sent_on_and_stays_its_own(carry):
    first = carry(GRID)
    second = carry(first)
    first[:] = 0
    np.testing.assert_array_equal(second, GRID)


def test_tensors_arrive_equal(carry):
    torch = pytest.importorskip("torch")
    grid = torch.arange(120_000.0).reshape(300, 400)
    waves = torch.complex(grid, grid)
    tensors = [grid, grid.T, grid[::2, 1::3], grid.bfloat16(), grid > 5, grid[0, 0], grid[:0], waves.conj()]
    tensors += [waves.to(torch.complex128), waves.conj().imag, grid[:1].expand(50, 400), grid.clone().requires_grad_()]
    tensors += [torch.nn.Parameter(grid), grid[:, :1].half()]
    for tensor, arrived in zip(tensors, carry(tensors), strict=True):
        assert (type(arrived), arrived.requires_grad) == (type(tensor), tensor.requires_grad)
        torch.testing.assert_close(arrived, tensor, rtol=0, atol=0)


def test_arrow_data_arrives_equal(carry):
    pa = pytest.importorskip("pyarrow")
    words = pa.array([str(n % 50) if n % 7 else None for n in range(60_000)])
    lists = pa.array([[n] * (n % 3) for n in range(60_000)])
    table = pa.table({"n": np.arange(60_000), "word": words, "code": words.dictionary_encode(), "list": lists})
    for data in (table, table.slice(777, 90), table.to_batches()[0], table["word"], lists[5:], pa.py_buffer(GRID)):
        assert carry(data).equals(data)


def test_a_slice_of_arrow_data_leaves_its_parent_behind(make_shared):
    pa = pytest.importorskip("pyarrow")
    sender, _ = make_shared()
    sender.send(pa.table({"n": np.arange(1_000_000)}).slice(500, 10))
    assert sender.last_size < 2000


@pytest.mark.parametrize("kind", ["numpy", "torch", "pyarrow"])
def test_large_data_arrives_as_a_view_of_shared_memory(make_shared, kind):
    library = pytest.importorskip(kind)
    sender, receiver = make_shared()
    sender.send([library.tensor(GRID) if kind == "torch" else library.array(GRID.ravel())])
    (arrived,) = receiver.recv()
    address = np.asarray(arrived).ctypes.data
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:headrace" in line]
    assert any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)


def test_a_message_that_cannot_be_pickled_or_unpickled_leaves_the_channel_usable(make):
    sender, receiver = make()
    with pytest.raises(HeadraceError, match=r"cannot be pickled.*lock"):
        sender.send([GRID, threading.Lock()])
    sender.send([GRID, Unreadable()])
    sender.send("next")
    with pytest.raises(HeadraceError, match="cannot be unpickled"):
        next(iter(receiver))
    assert receiver.recv() == "next"


def test_ends_made_from_a_socket_pair_can_carry_local_classes(transport):
    class Local:
        array = None

    near, far = socket.socketpair()
    with Receiver(far) as receiver:
        with pytest.raises(TimeoutError):
            receiver.recv(0)
        with Sender(near, 10**7, cloudpickle=True) as sender:
            sender.send((Local(), GRID[:, ::2], lambda: 7))
            _, array, function = receiver.recv()
            np.testing.assert_array_equal(array, GRID[:, ::2])
            assert function() == 7
            assert array.nbytes < sender.last_size == receiver.last_size < array.nbytes + 5000
            assert sender.transport == receiver.transport == transport
            assert sender.fallback_reason == receiver.fallback_reason


def test_plain_messages_import_no_heavy_library():
    loaded = run_script("""
        import sys
        from headrace.transport import channel, rendezvous
        sender, receiver = channel.channel()
        sender.send({"a": [1]})
        receiver.recv()
        print({"numpy", "torch", "pyarrow", "asyncio", "cloudpickle", "multiprocessing"} & set(sys.modules))
    """)
    assert loaded == "set()"


@pytest.mark.parametrize("capacity", [0, -1, "lots", None])
def test_a_bad_capacity_is_refused(capacity):
    with pytest.raises(UsageError, match="capacity"):
        channel(capacity)


def test_bad_arguments_are_refused(make):
    sender, receiver = make()
    for timeout in (-1, "1", float("nan")):
        with pytest.raises(UsageError, match="timeout"):
            receiver.recv(timeout)
    for shape, dtype in ((-1, "f4"), (2.5, "f4"), (5, "float7"), (5, object), (2**62, "f8"), (2**47, "u1")):
        with pytest.raises(HeadraceError, match=r"array|memory"):
            sender.empty(shape, dtype)
    with pytest.raises(UsageError, match=r"hr\.listen"):
        pickle.dumps(sender)

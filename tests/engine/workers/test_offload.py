"""Large results that a worker moves into its channel one by one."""

import socket
import threading

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace.engine.plan import Chunk, Stage
from headrace.engine.workers.base import Limits
from headrace.engine.workers.local import LocalWorker
from headrace.engine.workers.offload import Offloader
from headrace.engine.workers.server import JobRequest, Server
from headrace.transport.channel import Receiver, Sender
from headrace.transport.errors import MessageError


def mixture(number):
    if number == 3:
        raise ValueError("three")
    square = np.arange(400 * 400).reshape(400, 400) + number
    arrays = {"plain": square, "fortran": square.T, "strided": square[::2, 1::3], "dates": square.astype("M8[s]")}
    return {**arrays, "swapped": square.astype(">f4"), "arrow": pa.array(square.ravel()), "small": square[0, :3]}


@pytest.fixture
def second_reply():
    """What arrives of a job that follows one with a large result, and the bytes in the channel before it was sent."""

    def run(function, values):
        stages = {0: Stage("make", function)}
        server = Server(stages, LocalWorker(stages, skip=True), skip=True, offloader=Offloader(stages, sender))
        for some in ([0], values):
            reply = server.answer(Server._cpus, JobRequest(range(1), Chunk(some, some), Limits(600, 10**9)))
        held = sender.arena_bytes
        sender.send(reply)
        return receiver.recv().chunk, held

    near, far = socket.socketpair()
    with Sender(near, 10**8, cloudpickle=True) as sender, Receiver(far) as receiver:
        if sender.transport != "shared-memory":
            pytest.skip("there is no shared memory")
        yield run


def test_results_of_every_layout_arrive_whole_and_writable_around_a_failure(second_reply):
    chunk, held = second_reply(mixture, [1, 2, 3, 4])
    assert held > 3 * 4 * 400 * 400 * 8
    assert (list(chunk.keys), [failure.item for failure in chunk.failures]) == ([1, 2, 4], [3])
    for number, result in zip(chunk.keys, chunk.values, strict=True):
        for name, expected in mixture(number).items():
            np.testing.assert_array_equal(result[name], expected, strict=True)
            assert name == "arrow" or result[name].flags.writeable


def test_a_result_that_cannot_be_pickled_is_still_refused_by_its_cause(second_reply):
    with pytest.raises(MessageError, match="lock") as caught:
        second_reply(lambda number: [np.zeros(200_000), threading.Lock() if number == 2 else None], [1, 2])
    assert isinstance(caught.value, hr.HeadraceError)

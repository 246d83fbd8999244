"""Times a channel between this process and another."""

import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.errors import HeadraceWarning
from headrace.system.children import end_with_parent
from headrace.transport.channel import Receiver, Sender, channel

_MESSAGE_BYTES = 8_000_000
_WARM_UP_MESSAGES = 8  # Messages. New shared memory is several times slower than what is reused.


def measure_transport(seconds: float) -> Iterator[dict[str, Any]]:
    warnings.simplefilter("ignore", HeadraceWarning)  # A fallback is part of the answer.
    (sender, theirs), (their_sender, replies) = channel(4 * _MESSAGE_BYTES), channel(_MESSAGE_BYTES)
    yield {"name": sender.transport, "fallback_reason": sender.fallback_reason}
    if not seconds:
        return
    arguments = theirs, their_sender, os.getpid()
    multiprocessing.get_context("spawn").Process(target=_answer, args=arguments, daemon=True).start()

    def round_trip() -> float:
        started = time.perf_counter()
        sender.send(None)
        replies.recv()
        return time.perf_counter() - started

    with sender, replies:
        message, sent = np.ones(_MESSAGE_BYTES // 8, np.int64), 0
        for _ in range(_WARM_UP_MESSAGES):
            sender.send(message)
        round_trip()
        started = time.perf_counter()
        while not sent or time.perf_counter() < started + 0.8 * seconds:
            sender.send(message)
            sent += message.nbytes
        round_trip()
        yield {"bytes_per_second": sent / (time.perf_counter() - started)}
        trips = [round_trip()]
        while time.perf_counter() < started + seconds:
            trips.append(round_trip())
        yield {"round_trip_seconds": statistics.median(trips)}


def _answer(messages: Receiver, replies: Sender, parent: int) -> None:
    end_with_parent(parent)
    with messages, replies:
        for message in messages:
            if message is None:
                replies.send(None)
            else:
                message.max()  # Bytes have not arrived until they have been read.
            del message

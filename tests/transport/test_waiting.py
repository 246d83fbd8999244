"""Sleeping, waking and back-pressure."""

import asyncio
import contextlib
import select
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headrace.errors import UsageError
from tests.transport import children


def readable(receiver, timeout=0):
    return bool(select.select([receiver], [], [], timeout)[0])


def test_no_wake_up_is_lost_in_a_million_messages(make_shared, start):
    sender, receiver = make_shared(1500)  # About 40 messages, so both sides keep falling asleep.
    start(children.send_numbers_with_pauses, sender, 1_000_000)
    for number, _ in zip(range(1_000_000), children.pauses(0), strict=False):
        assert receiver.recv(20) == number
    assert list(receiver) == []


def test_no_wake_up_is_lost_when_each_message_waits_for_the_last(make, start):
    (sender, far_receiver), (far_sender, receiver) = make(1), make(1)
    start(children.echo_with_pauses, far_receiver, far_sender)
    for number, _ in zip(range(10_000), children.pauses(0), strict=False):
        sender.send(number, 20)
        assert receiver.recv(20) == number


def test_a_waiting_receiver_uses_under_one_percent_of_a_core(make):
    _, receiver = make()
    before = time.thread_time()
    with pytest.raises(TimeoutError):
        receiver.recv(0.5)
    assert time.thread_time() - before < 0.005


def test_the_descriptor_is_readable_exactly_while_recv_would_not_wait(make):
    sender, receiver = make()
    assert not readable(receiver)
    for number in range(3):
        sender.send(number)
    for number in range(3):
        assert readable(receiver)
        assert receiver.recv(0) == number
    assert not readable(receiver)
    sender.close()
    assert readable(receiver)


def test_capacity_bounds_the_bytes_not_yet_received(make):
    sender, receiver = make("10MB")
    for number in range(3):
        sender.send(np.full(3_000_000, number, np.uint8), timeout=0)
    with pytest.raises(TimeoutError, match="capacity is 10 MB"):
        sender.send(np.full(3_000_000, 9, np.uint8), timeout=0.05)
    kept = [receiver.recv()]
    sender.send(np.full(3_000_000, 3, np.uint8), timeout=10)
    sender.close()
    assert [array[-1] for array in (*kept, *receiver)] == [0, 1, 2, 3]


def test_capacity_does_not_bound_the_count_of_messages(make):
    sender, receiver = make("10MB")
    children.send_all(sender, range(20_000))
    assert list(receiver) == list(range(20_000))


def test_a_message_larger_than_the_capacity_arrives(make):
    sender, receiver = make("1kB")
    array = np.arange(3_000_000)
    with ThreadPoolExecutor() as pool:
        pool.submit(children.send_all, sender, ["before", array, array, "after"])
        before, first, second, after = receiver
    assert (before, after) == ("before", "after")
    np.testing.assert_array_equal([first, second], [array, array])


def test_timeouts_in_the_middle_of_a_message_lose_nothing(make):
    sender, receiver = make()
    sender.send([array := np.arange(1_000_000), array + 1])
    arrived = None
    while arrived is None:
        with contextlib.suppress(TimeoutError):
            arrived = receiver.recv(0)
    np.testing.assert_array_equal(arrived, [array, array + 1])


def test_threads_can_share_both_ends(make):
    sender, receiver = make("1MB")

    def produce(first):
        for number in range(first, 900, 3):
            sender.send(np.full(5000 + number, number))

    def consume(_):
        return [int(array[0]) for array in receiver if (array == len(array) - 5000).all()]

    with ThreadPoolExecutor(6) as pool:
        consumers = pool.map(consume, range(3))
        with sender:
            list(pool.map(produce, range(3)))
        assert sorted(number for numbers in consumers for number in numbers) == list(range(900))


def test_close_wakes_a_thread_that_waits_on_the_same_end(make):
    (sender, _), (_, receiver) = make(1), make()
    sender.send(bytes(5_000_000))
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(sender.send, "more", 20), pool.submit(receiver.recv, 20)]
        time.sleep(0.05)  # Either order is right; this makes the harder one likely.
        sender.close()
        receiver.close()
        for wait in waits:
            with pytest.raises(UsageError, match="is closed"):
                wait.result()


def test_ctrl_c_while_waiting_leaves_the_channel_usable():
    assert "fine" in children.run_script(f"""
        import signal
        from headrace.transport.channel import channel
        signal.signal({signal.SIGALRM}, signal.default_int_handler)
        sender, receiver = channel()
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            receiver.recv()
        except KeyboardInterrupt:
            sender.send("fine")
        print(receiver.recv())
    """)


def test_ctrl_c_at_any_moment_loses_at_most_the_message_in_hand(make_shared, start):
    (sender, receiver), (far_results, results) = make_shared("200kB"), make_shared()
    start(children.send_through_interrupts, sender)
    start(children.receive_through_interrupts, receiver, far_results)
    seen = results.recv(60)
    assert len(seen) > 100
    assert seen == sorted({(least, least) for least, _ in seen})


def test_arecv_sleeps_can_be_cancelled_and_serves_several_tasks(make):
    sender, receiver = make()

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiver.arecv(), 0.01)
        tasks = [asyncio.create_task(receiver.arecv()) for _ in range(4)]
        for number in range(3):
            await asyncio.sleep(0)
            sender.send(number)
        sender.close()
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = asyncio.run(main())
    assert {result for result in results if not isinstance(result, EOFError)} == {0, 1, 2}


def test_close_wakes_arecv(make):
    _, receiver = make()

    async def main():
        asyncio.get_running_loop().call_soon(receiver.close)
        await receiver.arecv()

    with pytest.raises(UsageError, match="is closed"):
        asyncio.run(main())

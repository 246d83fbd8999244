"""Who owns which bytes of the arena, and when they are given back."""

import gc
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.transport import children

MB = 10**6


def shared_bytes_behind(array):
    """What the file that an array lies in holds, by the kernel's count."""
    with open("/proc/self/maps") as maps:
        for span in (line.split()[0] for line in maps):
            start, stop = (int(address, 16) for address in span.split("-"))
            if start <= array.ctypes.data < stop:
                try:
                    return os.stat(f"/proc/self/map_files/{span}").st_blocks * 512
                except PermissionError:
                    pytest.skip("/proc/self/map_files needs privileges")
    raise LookupError


def test_keeping_5000_arrays_with_256_descriptors_neither_blocks_nor_changes_them():
    children.run_script("""
        import resource
        import numpy as np
        from headrace.transport.channel import channel
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        sender, receiver = channel("1MB")
        kept = []
        for number in range(10_000):
            sender.send(np.full(5000, number), timeout=0)
            array = receiver.recv(0)
            if number % 2:
                kept.append(array)
        sender.close()
        receiver.close()
        assert all((array == 2 * index + 1).all() for index, array in enumerate(kept))
    """)


def test_arrays_that_outlive_their_channels_hold_no_descriptors(make_shared):
    gc.collect()
    before, kept = len(os.listdir("/proc/self/fd")), []
    for number in range(20):
        sender, receiver = make_shared()
        with sender, receiver:
            receiver.fileno()
            sender.send(np.full(9000, number))
            kept.append(receiver.recv())
    assert len(os.listdir("/proc/self/fd")) <= before
    assert [set(array) for array in kept] == [{number} for number in range(20)]


def test_a_small_dev_shm_does_not_matter():
    prefix = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a private /dev/shm")
    script = """
        import os
        import numpy as np
        from headrace.transport.channel import channel
        sender, receiver = channel()
        sender.send(np.ones(100_000_000, np.uint8))
        print(receiver.recv().sum(), receiver.transport, os.listdir("/dev/shm"))
    """
    assert children.run_script(script, *prefix) == "100000000 shared-memory []"


def test_memory_is_reused_once_the_last_view_is_gone(make_shared):
    sender, receiver = make_shared()
    sender.send(np.full(MB, 1, np.uint8))
    corner = receiver.recv()[-8:]
    for _ in range(50):
        sender.send(np.full(MB, 2, np.uint8))
        receiver.recv()
    assert corner.tolist() == [1] * 8
    assert sender.arena_bytes < 2.5 * MB


def test_a_small_array_does_not_hold_on_to_the_rest_of_its_message(make_shared):
    sender, receiver = make_shared()
    labels = []
    for _ in range(20):
        sender.send((np.ones(MB, np.uint8), np.ones(20_000, np.uint8)))
        labels.append(receiver.recv()[1])
    assert sender.arena_bytes < 5 * MB


def test_idle_memory_stays_within_the_capacity_even_if_nothing_more_is_sent(make_shared):
    sender, receiver = make_shared("4MB")
    kept = []
    for size in [MB] * 30 + [20 * MB]:
        sender.send(np.ones(size, np.uint8))
        kept.append(receiver.recv())
    assert sender.arena_bytes >= 50 * MB
    kept.clear()
    assert sender.arena_bytes < 5 * MB


def test_random_sizes_kept_and_dropped_in_other_threads_never_overlap(make_shared):
    sender, receiver = make_shared("2MB")
    rng, kept = random.Random(0), {}

    def check(number, array):
        assert (array == number).all()

    with ThreadPoolExecutor(2) as pool:
        checks = []
        for number in range(4000):
            length = rng.choice([4096, rng.randrange(1, 60_000)])
            array = sender.empty(length, np.int64) if rng.random() < 0.3 else np.empty(length, np.int64)
            array[:] = number
            sender.send(array)
            kept[number] = receiver.recv()
            while kept and rng.random() < len(kept) / 60:
                old = rng.choice(list(kept))
                checks.append(pool.submit(check, old, kept.pop(old)))
        for future in checks:
            future.result()
    kept.clear()
    sender.send(np.ones(4096))
    assert sender.arena_bytes < 3.5 * MB


def test_one_kept_array_does_not_hold_on_to_the_arena_of_a_killed_sender(make_shared, start):
    sender, receiver = make_shared("20MB")
    child = start(children.send_arrays_for_ever, sender, MB // 8)
    kept = [receiver.recv() for _ in range(15)][7]
    child.kill()
    child.join()
    receiver.close()
    assert (kept == 7).all()
    assert shared_bytes_behind(kept) < 1.5 * MB


def test_an_array_from_empty_arrives_with_its_values(make):
    sender, receiver = make()
    for shape in (7, (300, 400), (0, 3), ()):
        array = sender.empty(shape, "f4")
        array[...] = 2.5
        sender.send({"x": array})
        np.testing.assert_array_equal(receiver.recv()["x"], np.full(shape, 2.5, "f4"), strict=True)


def test_an_array_from_empty_is_not_copied_and_cannot_be_changed_after_send(make_shared):
    sender, receiver = make_shared()
    array = sender.empty(4 * MB, np.uint8)
    array[:] = 5
    sender.send(array.reshape(4, -1))
    assert sender.arena_bytes < 5 * MB
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 6
    assert receiver.recv().flags.writeable
    sender.send(np.zeros(4 * MB, np.uint8))
    sender.close()
    assert len(list(receiver)) == 1
    assert (array == 5).all()


def test_parts_of_an_array_from_empty_are_copied(make_shared):
    sender, receiver = make_shared()
    array = sender.empty((2, MB), np.uint8)
    for number in range(3):
        array[:] = number
        sender.send(array[0])
    assert [receiver.recv().max() for _ in range(3)] == [0, 1, 2]


def test_arrays_from_empty_that_are_never_sent_are_reused(make_shared):
    sender, _ = make_shared()
    for _ in range(30):
        sender.empty(MB, np.uint8)
    assert sender.arena_bytes < 3 * MB


def test_a_refused_mapping_is_an_error_that_leaves_the_channel_usable():
    assert "ulimit -v" in children.run_script("""
        import resource
        import numpy as np
        from headrace.errors import HeadraceError
        from headrace.transport.channel import channel
        sender, receiver = channel()
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 10**8, used + 10**8))
        try:
            sender.send([np.ones(9000), np.broadcast_to(1.0, 10**8)])
        except HeadraceError as error:
            print(error)
        sender.send(np.ones(9000))
        assert receiver.recv().sum() == 9000
    """)

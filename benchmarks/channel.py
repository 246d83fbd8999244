"""The channel against multiprocessing, TCP, UCX and memcpy, between two processes.

    python benchmarks/channel.py [--rounds 5] [--jobs 1MB 10MB 100MB filled round-trip]

The receiver sums every array, and each sum is checked. Rounds take turns between the contenders, and the median of each
counts. UCX needs `ucx_perftest` (Debian's ucx-utils), whose receiver does not read the data. All stays on loopback.
"""

import argparse
import multiprocessing
import os
import shutil
import socket
import statistics
import subprocess
import time

import numpy as np

from headrace.transport.channel import channel

SPAWN = multiprocessing.get_context("spawn")
SIZES = {"1MB": 10**6, "10MB": 10**7, "100MB": 10**8}
BYTES_PER_ROUND = 10**10  # For the channel. Slower contenders move less, to take about as long.
ROUND_TRIPS = 20_000


def payload(size):
    return np.random.default_rng(0).integers(0, 2**32, size // 8, dtype=np.uint64)


class Tcp:
    """Raw bytes into one reused array: the least that TCP can do."""

    def __init__(self, connection, size):
        self.connection, self.size, self.array = connection, size, None

    def send(self, array):
        self.connection.sendall(array)

    def recv(self):
        if self.array is None:
            self.array = np.empty(self.size // 8, np.uint64)
        if self.connection.recv_into(self.array, self.size, socket.MSG_WAITALL) != self.size:
            raise EOFError
        return self.array


class Queue:
    def __init__(self):
        self.queue = SPAWN.Queue(4)

    def send(self, array):
        self.queue.put(array)

    def recv(self):
        return self.queue.get()


def tcp_ends(size):
    with socket.create_server(("127.0.0.1", 0)) as server:
        near = socket.create_connection(server.getsockname())
        return Tcp(near, size), Tcp(server.accept()[0], size)


def batches(count):
    """The messages that warm up, and those that are timed."""
    return max(count // 10, 1), count


def consume(receiver, count, results):
    for batch in batches(count):
        results.send([int(receiver.recv().sum()) for _ in range(batch)])


def throughput(sender, receiver, size, count, *, stamp=True, target=None):
    """GB/s. Each array carries its number, so a stale or repeated buffer gives a wrong sum.

    With `target`, the sender first computes each array, into the memory that `target(shape, dtype)` gives.
    """
    array = payload(size)
    array[0] = 0
    total = int(array.sum())
    results, theirs = SPAWN.Pipe(duplex=False)
    child = SPAWN.Process(target=consume, args=(receiver, count, theirs))
    child.start()
    theirs.close()
    for batch in batches(count):
        start = time.perf_counter()
        for number in range(batch):
            array[0] = number * stamp
            sender.send(np.add(array, 0, out=target(array.shape, array.dtype)) if target else array)
        sums = results.recv()
        seconds = time.perf_counter() - start
        assert sums == [total + number * stamp for number in range(batch)], "wrong data arrived"
    child.join()
    return size * count / seconds / 1e9


def through_queue(size):
    # A Queue pickles later, in a thread, so its array must not change after `put`.
    queue = Queue()
    return throughput(queue, queue, size, max(BYTES_PER_ROUND // size // 40, 3), stamp=False)


def filled(*, in_place):
    """Computes 10 MB arrays and sends them: from `Sender.empty`, or from one reused array."""
    sender, receiver = channel()
    size = SIZES["10MB"]
    scratch = payload(size)
    target = sender.empty if in_place else lambda shape, dtype: scratch
    return throughput(sender, receiver, size, BYTES_PER_ROUND // size // 2, target=target)


def memcpy(size):
    source = payload(size)
    target = source.copy()
    count = BYTES_PER_ROUND // size // 2
    start = time.perf_counter()
    for _ in range(count):
        target[...] = source
    return size * count / (time.perf_counter() - start) / 1e9


def ucx(size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {**os.environ, "UCX_TLS": "sm", "UCX_NET_DEVICES": "lo"}
    command = ["ucx_perftest", "-p", str(port)]
    test = ["127.0.0.1", "-t", "tag_bw", "-E", "sleep", "-f", "-s", str(size), "-w", "4"]
    test += ["-n", str(BYTES_PER_ROUND // size // 3)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(50):  # Until the server listens.
                time.sleep(0.1)
                client = subprocess.run(command + test, env=environment, capture_output=True, text=True, timeout=120)
                if client.returncode == 0:
                    return float(client.stdout.splitlines()[-1].split()[-3]) * 2**20 / 1e9
            raise RuntimeError(f"ucx_perftest failed: {client.stdout}{client.stderr}")
        finally:
            server.kill()


def echo(receiver, sender, count):
    for _ in range(count):
        sender.send(receiver.recv())


def round_trip(there, back):
    """Microseconds. `there` and `back` are each a sending and a receiving end."""
    child = SPAWN.Process(target=echo, args=(there[1], back[0], 2 * ROUND_TRIPS))
    child.start()
    send, recv = there[0].send, back[1].recv
    messages = [number.to_bytes(64) for number in range(ROUND_TRIPS)]
    for _ in ("warm", "timed"):
        start = time.perf_counter()
        for message in messages:
            send(message)
            assert recv() == message
        seconds = time.perf_counter() - start
    child.join()
    return seconds / ROUND_TRIPS * 1e6


def duplex_pipe():
    near, far = SPAWN.Pipe()
    return round_trip((near, far), (far, near))


def contenders(job):
    if job == "round-trip":
        return {
            "channel": lambda: round_trip(channel(), channel()),
            "Pipe": duplex_pipe,
            "two one-way Pipes": lambda: round_trip(SPAWN.Pipe(False)[::-1], SPAWN.Pipe(False)[::-1]),
        }
    if job == "filled":
        return {"channel": lambda: filled(in_place=True), "without empty()": lambda: filled(in_place=False)}
    size = SIZES[job]
    count = BYTES_PER_ROUND // size
    return {
        "channel": lambda: throughput(*channel(), size, count),
        "Queue": lambda: through_queue(size),
        "TCP": lambda: throughput(*tcp_ends(size), size, count // 4),
        **({"UCX, sleeping": lambda: ucx(size)} if shutil.which("ucx_perftest") else {}),
        "memcpy": lambda: memcpy(size),
    }


def main():
    jobs = [*SIZES, "filled", "round-trip"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    options = parser.parse_args()
    if not shutil.which("ucx_perftest"):
        print("ucx_perftest is not installed, so UCX is left out.")
    for job in options.jobs:
        runs = contenders(job)
        rounds = [{name: run() for name, run in runs.items()} for _ in range(options.rounds)]
        ours = statistics.median(results["channel"] for results in rounds)
        unit = "µs" if job == "round-trip" else "GB/s"
        print(job)
        for name in runs:
            values = [results[name] for results in rounds]
            median = statistics.median(values)
            ratio = median / ours if job == "round-trip" else ours / median
            versus = "" if name == "channel" else f"  channel is {ratio:.2f}x as fast"
            print(f"  {name:18} {median:6.2f} {unit}  ({min(values):.2f} to {max(values):.2f}){versus}", flush=True)


if __name__ == "__main__":
    main()

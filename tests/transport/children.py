"""What the tests' child processes run. NumPy is imported only by those that need it, so the others start quickly."""

import contextlib
import itertools
import random
import signal
import subprocess
import sys
import textwrap
import time


def run_script(source, *prefix):
    """The output of a fresh interpreter, which must end well and print no errors."""
    command = [*prefix, sys.executable, "-W", "error", "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()


def send_all(sender, messages):
    with sender:
        for message in messages:
            sender.send(message)


def echo(receiver, sender):
    send_all(sender, receiver)


def send_then_fail(sender):
    with sender:
        sender.send("first")
        sys.exit(1)


def send_and_forget_to_close(sender):
    sender.send("first")


def sleep(*ends):
    signal.pause()


def send_arrays_for_ever(sender, length):
    import numpy as np

    for number in itertools.count():
        sender.send(np.full(length, number))


def interrupted(call, *args):
    """The call's result, or None if one of the Ctrl-Cs that `interrupt_often` sends lands in it."""
    try:
        try:
            _armed[0] = True
            return call(*args)
        finally:
            _armed[0] = False
    except KeyboardInterrupt:
        return None


_armed = [False]


def interrupt_often():
    def handler(number, frame):
        if _armed[0]:
            raise KeyboardInterrupt

    sys.unraisablehook = lambda unraisable: None  # Python prints and drops one that lands in a finalizer.
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 3e-4, 3e-4)


def send_through_interrupts(sender):
    import numpy as np

    interrupt_often()
    with sender:
        for number in range(5000):
            interrupted(sender.send, np.full(number % 4 * 4000 + 1, number))


def receive_through_interrupts(receiver, results):
    import numpy as np

    interrupt_often()
    seen = []
    with contextlib.suppress(EOFError):
        while True:
            if (array := interrupted(receiver.recv)) is not None:
                seen.append((int(np.min(array)), int(np.max(array))))
    send_all(results, [seen])


def report_use(get_end, results):
    try:
        get_end().send("stolen")
    except Exception as error:
        send_all(results, [str(error)])


def pauses(seed):
    """Yields for ever, now and then after a pause that is about as long as the peer takes to fall asleep."""
    rng = random.Random(seed)
    while True:
        yield from range(rng.randrange(1, 80))
        if rng.random() < 0.02:
            time.sleep(rng.random() * 1e-3)
        stop = time.perf_counter() + rng.random() * 120e-6
        while time.perf_counter() < stop:
            pass


def send_numbers_with_pauses(sender, count):
    send_all(sender, (number for number, _ in zip(range(count), pauses(1), strict=False)))


def echo_with_pauses(receiver, sender):
    send_all(sender, (message for message, _ in zip(receiver, pauses(2), strict=False)))

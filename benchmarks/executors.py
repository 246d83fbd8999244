"""`executor="auto"` against the best hand-picked choice, and process workers against torch's DataLoader.

python benchmarks/executors.py [--rounds 3] [ROW ...]
"""

import argparse
import functools
import time
import warnings

import numpy as np
from harness import describe_machine, fastest, interleave, print_heading, print_ratio

import headrace as hr
from headrace.host.limits import cpu_limit

CPUS = cpu_limit().amount
VALUES = np.random.default_rng(0).random(200_000)


def trivial(x):
    return x + 1


def with_numpy(x):
    return float(np.sort(VALUES + x)[1000])


def pure_python(x):
    total = 0
    for number in range(40_000):
        total += number * x % 7
    return total


def sleeping(x):
    time.sleep(0.02)
    return x


def makes_an_array(x):
    return np.full(1_250_000, pure_python(x), np.float32)  # 5 MB


class Arrays:
    def __len__(self):
        return 1000 * CPUS

    def __getitem__(self, index):
        return makes_an_array(index)


class Checked:
    """Times a sum, and insists that every contender gets the same one."""

    def __init__(self):
        self.answers = {}

    def __call__(self, items, make_values):
        started = time.perf_counter()
        answer = sum(make_values())
        seconds = time.perf_counter() - started
        assert self.answers.setdefault(items, answer) == answer
        return seconds


def auto(function, items, counts, rounds):
    """Each run lasts a few seconds at the best settings, start-up included."""
    timed, reports = Checked(), {}

    def run(executor, cpus, items):
        loader = hr.items(range(items)).map(function, executor=executor).loader(cpus=cpus)
        seconds = timed(items, lambda: loader)
        reports[executor] = loader.report().stages[1]
        return seconds

    choices = {f"{executor} x{cpus}": (executor, cpus) for executor in ("thread", "process") for cpus in counts}
    choices = {name: choice for name, choice in choices.items() if choice[0] == "thread" or choice[1] <= 8 * CPUS}
    if function is sleeping:  # Few workers would take minutes, and cannot win.
        choices = {name: choice for name, choice in choices.items() if choice[1] >= 256}
    else:
        choices["inline"] = ("inline", None)
    best = fastest({name: functools.partial(run, *choice, items // 2) for name, choice in choices.items()})
    contenders = {"auto": ("auto", None), "picked": choices[best]}
    seconds = interleave({name: functools.partial(run, *choice, items) for name, choice in contenders.items()}, rounds)
    chosen = f"auto: {reports['auto'].executor} x{reports['auto'].workers}; picked: {best}"
    print_ratio(f"auto, {function.__name__}", seconds["auto"], seconds["picked"], chosen)


def against_torch(rounds):
    from torch.utils.data import DataLoader, Subset

    timed, size = Checked(), len(Arrays())

    def consume(arrays):
        return (float(np.asarray(array).max()) for array in arrays)  # Reads every byte.

    def theirs(workers, items):
        loader = DataLoader(Subset(Arrays(), range(items)), batch_size=None, num_workers=workers)
        return timed(items, lambda: consume(loader))

    def ours():
        return timed(size, lambda: consume(hr.items(range(size)).map(makes_an_array)))

    best = fastest({str(n): functools.partial(theirs, n, size // 4) for n in sorted({0, 1, CPUS, CPUS + 1, 2 * CPUS})})
    seconds = interleave({"ours": ours, "theirs": functools.partial(theirs, int(best), size)}, rounds)
    print_ratio("Pure Python to 5 MB arrays, against DataLoader", seconds["ours"], seconds["theirs"], f"{best} workers")


def main():
    few = sorted({1, CPUS, 2 * CPUS})
    rows = {
        "trivial": functools.partial(auto, trivial, 10_000_000, few),
        "numpy": functools.partial(auto, with_numpy, 2500 * CPUS, few),
        "python": functools.partial(auto, pure_python, 2000 * CPUS, few),
        "sleeping": functools.partial(auto, sleeping, 60_000, [256, 512, 1024]),
        "torch": against_torch,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=list(rows), help=" ".join(rows))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    warnings.filterwarnings("ignore", "cpus=|This DataLoader will create")
    describe_machine("torch")
    print_heading()
    for row in given.rows:
        rows[row](given.rounds)


if __name__ == "__main__":
    main()

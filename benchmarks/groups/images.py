"""Images and audio: files in the page cache to shuffled batches of uint8 crops, or of float32 excerpts, as tensors.

Headrace runs at its default settings. DataLoader reads class folders, with persistent workers at their best count.
Draws differ between the two, so each image's mean colour and each sound's spectrum are compared, by class.
"""

import concurrent.futures
import functools
import io
import os
import statistics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import headrace as hr
from benchmarks.rows import CPUS, Comparison, Group, agree, seconds_of
from benchmarks.workloads import media as work

group = Group("Images and audio")
BATCH, EXCERPT_SECONDS, RATE = 64, 3, 16000
CROPS = {"size": work.SIDE, "crop": "random", "flip": True}
PEER = "DataLoader with torchvision's Pillow calls"
NEEDS = ["skimage", "torch"]


@functools.cache
def class_folders(bench, width, height, count):
    """Return the folder, the distinct files, and each file's path and label."""
    os.environ["HEADRACE_CACHE_DIR"] = str(bench.folder / "indexes")
    folder, contents = bench.folder / f"{width}", work.photographs(width, height)
    return folder, contents, work.write_class_folders(contents, bench.size(count, 256), folder, "jpg")


def drain(batches):
    for _ in batches:
        pass


def on_all_cpus(decode, contents, count):
    """Return a contender that only decodes so many files from memory, on a thread for each CPU."""

    def share(first):
        drain(decode(contents[at % len(contents)]) for at in range(first, count, CPUS))

    def run():
        with concurrent.futures.ThreadPoolExecutor(CPUS) as threads:
            return seconds_of(lambda: list(threads.map(share, range(CPUS))))

    return run


def bare_jpeg(data):
    Image.open(io.BytesIO(data)).load()


def best_dataloader(bench, name, dataset, batch):
    from torch.utils.data import DataLoader

    def loader(workers):
        return DataLoader(dataset, batch, shuffle=True, num_workers=workers, persistent_workers=True)

    def timed(workers):
        excerpt = work.Files(dataset.samples[:: max(1, len(dataset) // (batch * 6 * CPUS))], dataset.load)
        batches = DataLoader(excerpt, batch, num_workers=workers, persistent_workers=True)
        next(iter(batches))
        return seconds_of(drain, batches)

    counts = {f"{name}, {workers} workers": workers for workers in (CPUS, CPUS + 1, 2 * CPUS)}
    best = bench.fastest({label: functools.partial(timed, workers) for label, workers in counts.items()})
    return best, loader(counts[best])


def by_class(batches, measure):
    """Return how many rows each class has, and their mean measure."""
    values, labels = map(np.concatenate, zip(*((measure(data.numpy()), label) for data, label in batches), strict=True))
    return np.bincount(labels), np.array([values[labels == label].mean(axis=0) for label in np.unique(labels)])


def mean_colour(images):
    agree(images.shape[1:] == (3, work.SIDE, work.SIDE) and images.dtype == np.uint8)
    return images[:, :, ::8, ::8].mean(axis=(2, 3)) / 255


def spectrum(sounds):
    agree(sounds.shape[1:] == (EXCERPT_SECONDS * RATE,) and sounds.dtype == np.float32)
    power = np.abs(np.fft.rfft(sounds)[:, 1:]) ** 2
    return power.reshape(len(sounds), 40, -1).sum(axis=2) / power.sum(axis=1, keepdims=True)


def compared(bench, rows, columns, peers, limit, *, batch=BATCH, measure=mean_colour, unit="images", rivals=()):
    """Compare with the first of the `peers`, and say in the note how the others did. Rivals come with settings."""
    loaders = dict(best_dataloader(bench, name, dataset, batch) for name, dataset in peers.items())
    for settings in rivals:
        best = bench.fastest({name: functools.partial(seconds_of, drain, each) for name, each in settings.items()}, 2)
        loaders[best] = settings[best]
    with rows.batch(batch).loader(format="torch") as loader:
        counts, ours = by_class(([each[name] for name in columns] for each in loader), measure)
        for each in loaders.values():
            expected, theirs = by_class(each, measure)
            agree(np.array_equal(counts, expected) and np.abs(ours - theirs).max() < 0.06)
        timed = {name: functools.partial(seconds_of, drain, each) for name, each in {"ours": loader, **loaders}.items()}
        seconds = bench.interleave(timed | {"limit": limit[1]})
    first, *others = loaders
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    note = "; ".join(f"{medians[name] / medians['ours']:.2f}x {name}" for name in others)
    return Comparison(seconds["ours"], seconds[first], first, (limit[0], seconds["limit"]), (counts.sum(), unit), note)


def cropped(bench, source, made, columns=("image", "label"), rivals=()):
    _, contents, samples = made
    rows = hr.records(source).shuffle(seed=0).decode_image(columns[0], **CROPS)
    limit = "Pillow decoding whole files, and no more", on_all_cpus(bare_jpeg, contents, len(samples))
    return compared(bench, rows, columns, {PEER: work.Files(samples, work.cropped_file)}, limit, rivals=rivals)


def small(bench):
    return class_folders(bench, 500, 375, 2048)


def in_parquet(bench, samples, name):
    rows = [{"image": {"bytes": path.read_bytes(), "path": path.name}, "label": label} for path, label in samples]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, path := bench.folder / f"{name}.parquet", row_group_size=100, use_dictionary=False)
    return path


@group.row(
    "500 x 375 JPEGs in folders to random crops of 224",
    at_least=1.7,
    aim=2.5,
    seconds=50,
    needs=[*NEEDS, "spdl"],
    programs=["ffmpeg"],
)
def folders(bench):
    spdl = {f"SPDL, {n} threads": work.SpdlBatches(small(bench)[2], BATCH, n) for n in (CPUS, 2 * CPUS)}
    return cropped(bench, small(bench)[0], small(bench), rivals=[spdl])


@group.row("The same from tars", at_least=1.7, aim=2.5, seconds=50, needs=[*NEEDS, "webdataset"])
def tars(bench):
    folder = work.write_tars(small(bench)[2], bench.folder / "tars", 2 * CPUS)
    rival = {f"webdataset, {n} workers": work.webdataset_batches(folder, BATCH, n) for n in (CPUS, 2 * CPUS)}
    return cropped(bench, folder, small(bench), ("jpg", "cls"), [rival])


@group.row("The same from Parquet", at_least=1.7, aim=2.5, seconds=30, needs=NEEDS)
def parquet(bench):
    return cropped(bench, in_parquet(bench, small(bench)[2], "small"), small(bench))


@group.row("2,000 x 1,500 JPEGs in folders to the same", at_least=3, aim=5, seconds=60, needs=NEEDS)
def large(bench):
    made = class_folders(bench, 2000, 1500, 512)
    return cropped(bench, made[0], made)


@group.row("The same crops from a set that was decoded once", at_least=6, aim=12, seconds=25, needs=NEEDS)
def decoded_once(bench):
    """The set is the small JPEGs, with a short side of 256, in Arrow. DataLoader decodes the JPEGs as before."""
    samples, path = small(bench)[2], bench.folder / "decoded.arrow"
    hr.records(in_parquet(bench, samples, "once")).decode_image("image", size=(256, 341)).write(path, progress=False)
    rows = hr.records(path).shuffle(seed=0).decode_image("image", **CROPS)
    limit = "copying the pixels", on_all_cpus(np.copy, list(np.ones((256, 3, 256, 341), np.uint8)), len(samples))
    return compared(bench, rows, ("image", "label"), {PEER: work.Files(samples, work.cropped_file)}, limit)


@group.row(
    f"FLAC of 15 s in folders to excerpts of {EXCERPT_SECONDS} s at 16 kHz",
    at_least=1.5,
    aim=3,
    seconds=50,
    needs=["soundfile", "soxr", "torch"],
)
def audio(bench):
    """The peer seeks, as Headrace does. The note has the usual code, which decodes each file whole."""
    import soundfile

    contents, folder = work.sounds(8, 15), bench.folder / "sounds"
    samples = work.write_class_folders(contents, bench.size(512, 32), folder, "flac")
    loads = {"soundfile, seeking, and soxr": work.excerpt_by_seeking, "whole files": work.excerpt_of_whole}
    peers = {
        f"DataLoader with {name}": work.Files(samples, functools.partial(load, seconds=EXCERPT_SECONDS, rate=RATE))
        for name, load in loads.items()
    }
    bare = functools.partial(soundfile.read, frames=EXCERPT_SECONDS * 44100, dtype="int16")
    limit = "soundfile decoding that much, and no more", on_all_cpus(bare, [at for at, _ in samples], len(samples))
    rows = hr.records(folder).shuffle(seed=0).decode_audio("audio", rate=RATE, seconds=EXCERPT_SECONDS)
    return compared(bench, rows, ("audio", "label"), peers, limit, batch=16, measure=spectrum, unit="excerpts")

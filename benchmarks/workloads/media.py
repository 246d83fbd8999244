"""Photographs and sounds to decode, and what a user of DataLoader writes to load them.

torchvision's `RandomResizedCrop`, `RandomHorizontalFlip` and `PILToTensor` are Python over Pillow. The same calls are
made here, since PyPI's torchvision cannot be imported beside the CPU build of torch.
"""

import io
import math
import random
import tarfile
from importlib.resources import files

import numpy as np
from PIL import Image

SIDE = 224
_PHOTOGRAPHS = ["astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg", "ihc.png", "motorcycle_left.png"]
_PHOTOGRAPHS += ["retina.jpg", "rocket.jpg"]


def photographs(width, height):
    """Return scikit-image's colour photographs, resized, as JPEGs of quality 90."""
    made = []
    for name in _PHOTOGRAPHS:
        with Image.open(files("skimage") / "data" / name) as image:
            image.convert("RGB").resize((width, height), Image.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
        made.append(file.getvalue())
    return made


def sounds(count, seconds):
    """Return stereo FLAC files at 44.1 kHz, of tones in noise."""
    import soundfile

    made, times = [], np.arange(seconds * 44100)[:, None] / 44100
    for seed in range(count):
        rng = np.random.default_rng(seed)
        samples = sum(0.1 * np.sin(2 * np.pi * rng.uniform(100, 3000, 2) * times) for _ in range(4))
        soundfile.write(file := io.BytesIO(), samples + rng.normal(0, 0.005, samples.shape), 44100, format="FLAC")
        made.append(file.getvalue())
    return made


def write_class_folders(contents, count, folder, suffix):
    """Write each of the contents to a class of its own, over and over. Return the files' paths and labels."""
    samples = [(folder / f"{at % len(contents):02}" / f"{at:06}.{suffix}", at % len(contents)) for at in range(count)]
    for path, label in samples:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents[label])
    return sorted(samples)


def write_tars(samples, folder, shards):
    folder.mkdir()
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:03}.tar", "w") as archive:
            for path, label in samples[shard::shards]:
                for suffix, data in (("jpg", path.read_bytes()), ("cls", str(label).encode())):
                    (member := tarfile.TarInfo(f"{path.stem}.{suffix}")).size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return folder


def random_box(width, height):
    wide, high = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), math.exp(random.uniform(-1, 1) * math.log(4 / 3))
        if math.sqrt(area * ratio) <= width and math.sqrt(area / ratio) <= height:
            wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            break
    return random.randint(0, width - wide), random.randint(0, height - high), wide, high


def random_crop(image):
    import torch

    left, top, wide, high = random_box(*image.size)
    image = image.crop((left, top, left + wide, top + high)).resize((SIDE, SIDE), Image.BILINEAR)
    image = image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


class SpdlBatches:
    """SPDL's pipeline on threads, in which FFmpeg decodes, crops, resizes and flips."""

    def __init__(self, samples, size, threads):
        self._samples, self._size, self._threads = samples, size, threads

    def __iter__(self):
        from spdl.pipeline import PipelineBuilder

        steps = PipelineBuilder().add_source(random.sample(self._samples, len(self._samples)))
        steps = steps.pipe(self._decoded, concurrency=self._threads).aggregate(self._size).pipe(self._stacked)
        pipeline = steps.add_sink(3).build(num_threads=self._threads + 1)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()

    def _decoded(self, sample):
        import spdl.io

        packets = spdl.io.demux_image(str(sample[0]))
        left, top, wide, high = random_box(packets.width, packets.height)
        filters = f"crop={wide}:{high}:{left}:{top},scale={SIDE}:{SIDE}:flags=bilinear,format=pix_fmts=rgb24"
        return spdl.io.decode_packets(packets, filter_desc=filters + ",hflip" * (random.random() < 0.5)), sample[1]

    def _stacked(self, rows):
        import spdl.io

        frames, labels = zip(*rows, strict=True)
        return spdl.io.to_torch(spdl.io.convert_frames(list(frames))).permute(0, 3, 1, 2), np.array(labels)


def webdataset_batches(folder, size, workers):
    import webdataset
    from torch.utils.data import DataLoader

    samples = webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=100).shuffle(256)
    crops = samples.decode("pil").to_tuple("jpg", "cls").map_tuple(random_crop, None)
    return DataLoader(crops, size, num_workers=workers, persistent_workers=True)


class Files:
    """A data set for DataLoader, which passes each path to a function."""

    def __init__(self, samples, load):
        self.samples, self.load = samples, load

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.load(path), label


def cropped_file(path):
    with open(path, "rb") as file:
        return random_crop(Image.open(file).convert("RGB"))


def excerpt_by_seeking(path, seconds, rate):
    import soundfile
    import soxr

    with soundfile.SoundFile(path) as file:
        file.seek(random.randint(0, file.frames - (frames := seconds * file.samplerate)))
        return soxr.resample(file.read(frames, "float32").mean(axis=1), file.samplerate, rate)


def excerpt_of_whole(path, seconds, rate):
    import soundfile
    import soxr

    samples, given = soundfile.read(path, dtype="float32")
    start = random.randint(0, len(samples) - seconds * given)
    return soxr.resample(samples[start : start + seconds * given].mean(axis=1), given, rate)

"""`decode_image` gives what Pillow and torchvision's formulas give, however it is run."""

import functools
import io
import math
import pickle
import struct
from importlib.resources import files

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps
from scipy import stats

import headrace as hr
from headrace.errors import HeadraceWarning, StageError, UsageError
from headrace.media.crops import DEFAULT_RATIO, DEFAULT_SCALE, Cropping
from headrace.media.image_files import JpegFile
from tests.support import python

TRAINING = {"size": (40, 56), "crop": "random", "flip": True}


@functools.cache
def photograph(width=203, height=151, name="astronaut.png"):
    """A photograph at its own resolution, mirrored outwards to any size, so that it has detail in every pixel."""
    with Image.open(files("skimage") / "data" / name) as image:
        pixels = np.asarray(image.convert("RGB"))[40:, 100:]
    return Image.fromarray(np.pad(pixels, ((0, height), (0, width), (0, 0)), "symmetric")[:height, :width])


def encoded(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def oriented(orientation, format="JPEG", image=None):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(image or photograph(), format, exif=exif)


def by_pillow(data, mode="RGB"):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    image.info.pop("transparency", None)
    return image.convert(mode)


def rows_of(values):
    return hr.items([{"image": value, "label": at} for at, value in enumerate(values)])


def decoded(values, **options):
    return [row["image"] for row in rows_of(values).decode_image("image", **{"layout": "HWC"} | options)]


def resized(image, width, height):
    return np.atleast_3d(image.resize((width, height), Image.BILINEAR))


def assert_close(found, expected, most=1):
    assert (found.shape, found.dtype) == (expected.shape, np.uint8)
    error = np.abs(found.astype(int) - expected)
    assert error.max() <= most
    assert error.mean() < 0.5 or error.size < 50


def boxes(images, **options):
    """The crop of each, from the generator that `rng=True` gives a first stage."""
    cropping = Cropping.checked(options["size"], "random", True, DEFAULT_SCALE, DEFAULT_RATIO, None)
    return list(hr.items(range(len(images))).map(lambda at, rng: cropping.axes(*images[at].size, rng), rng=True))


def cropped(image, columns, rows):
    box = (columns.start, rows.start, columns.start + columns.length, rows.start + rows.length)
    return resized(image.crop(box), columns.count, rows.count)[:, :: -1 if columns.is_reversed else 1]


@functools.cache
def every_kind():
    image = photograph()
    translucent = image.copy()
    translucent.putalpha(image.convert("L").rotate(180))
    return {
        **{f"JPEG, subsampling {kind}": encoded(image, subsampling=kind) for kind in (0, 1, 2)},
        "progressive": encoded(image, progressive=True),
        "restart markers": encoded(image, restart_marker_blocks=3),
        "JPEG in RGB": encoded(image, keep_rgb=True),
        "JPEG with a trailer": encoded(image) + b"trailer" * 9,
        "MPO": encoded(image, "MPO", save_all=True, append_images=[image.rotate(180)]),
        **{f"{mode} JPEG": encoded(image.convert(mode)) for mode in ("L", "CMYK")},
        **{f"{mode} PNG": encoded(translucent.convert(mode), "PNG") for mode in ("RGB", "RGBA", "L", "LA", "1")},
        "palette with alpha": encoded(translucent.quantize(), "PNG"),
        "16 bits": encoded(Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 2), "PNG"),
        **{format: encoded(image, format) for format in ("WEBP", "GIF", "BMP", "TIFF")},
        "WebP with alpha": encoded(translucent, "WEBP", lossless=True),
        **{f"JPEG turned {turn}": oriented(turn) for turn in range(10)},
        **{f"{format} turned": oriented(6, format) for format in ("PNG", "WEBP", "TIFF")},
        "CMYK turned": oriented(7, image=image.convert("CMYK")),
    }


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_every_kind_of_file_gives_pillows_pixels(mode, layout):
    for (name, data), found in zip(
        every_kind().items(), decoded(every_kind().values(), mode=mode, layout=layout), strict=True
    ):
        found = found.transpose(1, 2, 0) if layout == "CHW" else found
        assert np.array_equal(found, np.atleast_3d(by_pillow(data, mode))), name


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_random_crops_of_every_kind_are_within_a_level_of_pillows(mode):
    data = list(every_kind().values()) * 4
    images, options = [by_pillow(each, mode) for each in data], TRAINING | {"size": (70, 90)}
    for found, image, box in zip(decoded(data, mode=mode, **options), images, boxes(images, **options), strict=True):
        assert_close(found, cropped(image, *box))


def test_a_region_of_a_jpeg_has_the_pixels_of_the_whole(monkeypatch):
    shapes = [(1, 1), (7, 300), (300, 9), (17, 33), (801, 603), (640, 480)]
    kinds = [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"progressive": True}]
    data = [encoded(photograph(*shape), **kind) for shape in shapes for kind in kinds] * 6
    options = [{"size": size, "crop": "random", "scale": (0.001, 1)} for size in (8, 100)]
    with monkeypatch.context() as patch:
        patch.delattr(JpegFile, "decoded")  # So none of these can have been left to Pillow.
        regions = [decoded(data, **each) for each in options]
    monkeypatch.setattr("headrace.media.image_files._plain_jpeg", lambda *_: None)
    for found, each in zip(regions, options, strict=True):
        assert np.array_equal(found, decoded(data, **each))


@pytest.mark.parametrize(("name", "size"), [("astronaut.png", 224), ("coffee.png", 96), ("grass.png", 48)])
def test_large_jpegs_that_are_decoded_at_a_lower_scale_stay_within_half_a_level(name, size):
    data = [oriented(turn, image=photograph(2001, 1499, name)) for turn in (1, 7)]
    images, options = [by_pillow(each) for each in data] * 5, TRAINING | {"size": size}
    for found, image, box in zip(decoded(data * 5, **options), images, boxes(images, **options), strict=True):
        assert_close(found, cropped(image, *box), most=16)


def test_any_size_is_resized_as_pillow_does():
    rng = np.random.default_rng(0)
    images = [photograph(*shape) for shape in [(1, 1), (2, 90), (90, 2), (5, 5), (21, 22), (130, 67)]]
    for height, width in [(1, 1), (16, 16), (17, 15), *rng.integers(1, 150, (6, 2)).tolist()]:
        for found, image in zip(decoded(images, size=(height, width)), images, strict=True):
            assert_close(found, resized(image, width, height))


@pytest.mark.parametrize(("size", "resize"), [((64, 64), None), ((64, 64), 75), ((51, 80), 90)])
def test_a_center_crop_is_torchvisions_resize_and_center_crop(size, resize):
    data = [oriented(turn) for turn in range(1, 9)]
    for found, each in zip(decoded(data, size=size, crop="center", resize=resize), data, strict=True):
        image, short = by_pillow(each), resize or size[0]
        width, height = (int(short * side / min(image.size)) for side in image.size)
        top, left = round((height - size[0]) / 2), round((width - size[1]) / 2)
        assert_close(found, resized(image, width, height)[top : top + size[0], left : left + size[1]])


def torchvisions_box(width, height, scale, ratio, rng):
    for _ in range(10):
        area, aspect = width * height * rng.uniform(*scale), math.exp(rng.uniform(*np.log(ratio)))
        wide, high = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < wide <= width and 0 < high <= height:
            return rng.integers(width - wide + 1), rng.integers(height - high + 1), wide, high
    wide, high = min(width, round(height * ratio[1])), min(height, round(width / ratio[0]))
    return (width - wide) // 2, (height - high) // 2, wide, high


@pytest.mark.parametrize("shape", [(500, 375), (60, 500), (900, 100), (6, 5)])
@pytest.mark.parametrize(("scale", "ratio"), [(DEFAULT_SCALE, DEFAULT_RATIO), ((0.5, 0.9), (0.5, 3.0))])
def test_random_crops_have_torchvisions_distribution(shape, scale, ratio):
    rng, cropping = np.random.default_rng(0), Cropping.checked(224, "random", True, scale, ratio, None)
    axes = [cropping.axes(*shape, rng) for _ in range(4000)]
    ours = np.array([(x.start, y.start, x.length, y.length) for x, y in axes])
    theirs = np.array([torchvisions_box(*shape, scale, ratio, rng) for _ in axes])
    for measure in (
        *(lambda it, at=at: it[:, at] for at in range(4)),
        lambda it: it[:, 2] / it[:, 3],
        lambda it: it[:, 0] * it[:, 1],
    ):
        assert stats.ks_2samp(measure(ours), measure(theirs), method="asymp").pvalue > 1e-3
    assert abs(np.mean([x.is_reversed for x, _ in axes]) - 0.5) < 0.03


def test_bytes_structs_paths_and_arrays_give_the_same(tmp_path):
    (path := tmp_path / "really a PNG.jpg").write_bytes(data := encoded(photograph(), "PNG"))
    pixels = np.asarray(photograph())
    forms = [data, bytearray(data), {"bytes": data, "path": "x"}, {"bytes": None, "path": str(path)}, str(path), path]
    forms += [photograph(), pixels, pixels.tolist(), pixels.transpose(2, 0, 1).copy(), np.asfortranarray(pixels)]
    forms += [np.asarray(photograph().convert("RGBA")), pixels[::-1].copy()[::-1], pixels[:, ::-1].copy()[:, ::-1]]
    found = decoded(forms, size=50)
    assert_close(found[0], resized(photograph(), 50, 50))
    assert [np.array_equal(each, found[0]) for each in found] == [True] * len(forms)
    ((image, label),) = hr.items([(path, 7)]).decode_image(0, size=50, layout="HWC")
    assert (image.tolist(), label) == (found[0].tolist(), 7)
    assert np.array_equal(next(iter(hr.items([path]).decode_image("image", layout="HWC")))["image"], pixels)


def test_batches_are_the_rows_whatever_the_cpus_and_after_a_resume():
    data = list(every_kind().values()) * 3 + [np.asarray(photograph())] * 5
    rows = rows_of(data).shuffle(seed=3).decode_image("image", **TRAINING)
    expected = np.stack([row["image"] for row in rows])
    for options in ({"cpus": 1}, {}, {"on_error": "skip"}):
        with rows.batch(4, pad=-1).loader(**options) as loader:
            first, second = (np.concatenate([batch["image"] for batch in loader]) for _ in range(2))
        assert first.dtype == np.uint8
        assert np.array_equal(first, expected)
        assert not {each.tobytes() for each in first} & {each.tobytes() for each in second}
    with rows.batch(4).loader() as loader:
        batches = iter(loader)
        next(batches), next(batches)
        state = loader.state_dict()
    with pickle.loads(pickle.dumps(rows)).batch(4).loader(format="torch") as loader:
        loader.load_state_dict(state)
        assert np.array_equal(np.concatenate([batch["image"].numpy() for batch in loader]), expected[8:])


def test_a_batch_is_not_copied_and_a_later_map_is_not_lost(monkeypatch):
    rows = rows_of([encoded(photograph())] * 32).decode_image("image", size=8)
    inverted = rows.map(lambda row: row | {"image": 255 - row["image"]})
    expected = next(iter(inverted.batch(2).loader(cpus=1)))["image"]
    monkeypatch.delattr("headrace.datasets.collate.stack")
    assert np.array_equal(next(iter(rows.batch(2).loader(cpus=1)))["image"], 255 - expected)


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
@pytest.mark.parametrize("once", [{"size": (60, 70)}, {"size": 50, "layout": "HWC"}, {}])
def test_a_set_that_was_decoded_once_is_cropped_from_its_file(tmp_path, suffix, once):
    shrunk = rows_of([encoded(photograph(60 + at, 80 - at)) for at in range(20)]).decode_image("image", **once)
    shrunk.write(path := tmp_path / f"shrunk.{suffix}", progress=False)
    expected = decoded([row["image"] for row in shrunk], **TRAINING)
    rows = hr.records(path).decode_image("image", layout="HWC", **TRAINING)
    assert np.array_equal(np.concatenate([batch["image"] for batch in rows.batch(2).loader(cpus=1)]), expected)
    kept = hr.records(path).shuffle(seed=0).filter(lambda row: row["label"] >= 0)
    shuffled = {row["label"]: row["image"] for row in kept.decode_image("image", layout="HWC", **TRAINING)}
    assert np.array_equal([shuffled[at] for at in range(20)], expected)


def damaged():
    data = encoded(photograph(400, 400))
    frame = data.index(b"\xff\xc0")
    return {
        "cut short": data[:-200],
        "header alone": data[:100],
        "empty": b"",
        "a web page": b"<html>Not found</html>",
        "no tables": data[: data.index(b"\xff\xdb")] + data[frame:],
        "no height": data[: frame + 5] + b"\0\0" + data[frame + 7 :],
        "PNG cut short": encoded(photograph(), "PNG")[:-2000],
    }


@pytest.mark.parametrize("name", damaged())
def test_a_damaged_image_fails_alone_and_by_name(name):
    values = [{"bytes": encoded(photograph()), "path": "good.jpg"}] * 20
    values[5] = {"bytes": damaged()[name], "path": "cats/bad.jpg"}
    batches = rows_of(values).decode_image("image", size=8, crop="center", resize=64).batch(2)
    with pytest.raises(StageError, match=r"item 5\b.*cats/bad\.jpg cannot be decoded"):
        list(batches.loader(cpus=1))
    with pytest.warns(HeadraceWarning, match="cats/bad.jpg"):
        labels = [label for batch in batches.loader(on_error="skip") for label in batch["label"]]
    assert labels == [at for at in range(20) if at != 5]


@pytest.mark.filterwarnings("ignore")
def test_jpegs_with_changed_bytes_fail_or_give_what_pillow_gives():
    rng, data, expected = np.random.default_rng(0), [], {}
    for at in range(600):
        changed = bytearray(encoded(photograph(48, 40), progressive=at % 2))
        for place in rng.integers(len(changed), size=2):
            changed[place] = rng.integers(256)
        data.append(bytes(changed))
        try:
            if max(Image.open(io.BytesIO(changed)).size) > 500:
                data[-1] = b""
            expected[at] = np.asarray(by_pillow(data[-1]))
        except Exception:
            continue
    found = {
        row["label"]: row["image"] for row in rows_of(data).decode_image("image", layout="HWC").loader(on_error="skip")
    }
    assert 200 < len(expected) < 590
    assert [at for at in expected if not np.array_equal(found.get(at), expected[at])] == []


def test_too_many_pixels_are_refused_from_the_header():
    data = encoded(photograph())
    at = data.index(b"\xff\xc0") + 5
    with pytest.raises(StageError, match=r"60,000 x 50,000 pixels, and the limit is 89,478,485.*MAX_IMAGE_PIXELS"):
        decoded([data[:at] + struct.pack(">HH", 50_000, 60_000) + data[at + 4 :]], size=8)


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "null"), (np.zeros((9, 9, 3)), "float64"), (np.zeros((9, 9, 9), np.uint8), "shape"), ("gone.jpg", "gone")],
)
def test_a_value_that_is_no_image_is_described(value, message):
    with pytest.raises(StageError, match=message):
        decoded([value])


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": (1, 2, 3)},
        {"crop": "random"},
        {"size": 8, "crop": "middle"},
        {"size": 8, "scale": (0.5, 1)},
        {"size": 8, "crop": "random", "ratio": (2, 1)},
        {"size": 8, "resize": 16},
        {"size": 8, "crop": "center", "resize": 4},
        {"mode": "CMYK"},
        {"layout": "NCHW"},
    ],
)
def test_arguments_that_cannot_work_are_refused_at_once(options):
    with pytest.raises(UsageError, match=list(options)[-1]):
        hr.items([]).decode_image("image", **options)


def test_a_wrong_column_and_a_wrong_place_are_refused():
    with pytest.raises(UsageError, match=r"the columns are \['image', 'label'\]"):
        list(rows_of([b""]).decode_image("jpg"))
    with pytest.raises(UsageError, match="before batch"):
        rows_of([b""]).batch(2).decode_image("image")


def test_a_write_is_not_taken_for_one_with_other_arguments_or_other_files(tmp_path):
    (file := tmp_path / "a.jpg").write_bytes(encoded(photograph()))
    pq.write_table(pa.table({"image": [str(file)] * 4}), source := tmp_path / "paths.parquet")

    def write(**options):
        hr.records(source).decode_image("image", **options).write(tmp_path / "out.arrow", progress=False)

    write(size=8)
    write(size=8)
    for options in ({"size": 9}, {"size": 8, "flip": True}, {"size": 8, "mode": "L"}, {"size": 8, "layout": "HWC"}):
        with pytest.raises(hr.OutputError, match="overwrite"):
            write(**options)
    file.write_bytes(encoded(photograph().rotate(90)))
    with pytest.raises(hr.OutputError, match=r"a\.jpg"):
        write(size=8)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_the_budget_holds_with_batches_of_256(tmp_path, on_error):
    (path := tmp_path / "a.jpg").write_bytes(encoded(photograph(100, 80)))
    decoded([path])  # The kernel is then in the cache.
    code = f"""
import time, headrace as hr
from headrace.system.process import footprint
rows = hr.items([open({str(path)!r}, "rb").read()] * 256 * 16).decode_image("image", size=224, crop="random")
before = footprint().resident
for batch in rows.batch(256).loader(memory="250MB", on_error={on_error!r}):
    time.sleep(0.05)
print(footprint().peak - before)
"""
    assert 77e6 < int(python(code)) < 250e6

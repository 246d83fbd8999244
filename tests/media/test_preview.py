"""`Pipeline.preview` draws what a batch holds, in its order, with its labels."""

import io

import numpy as np
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from PIL import Image

import headrace as hr
from tests.formats.media_folders import make


@pytest.fixture
def drawn(monkeypatch):
    """The figures that have been saved."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *given, **more: (figures.append(self), save(self, *given, **more))
    )
    return figures


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


def colours(figure, path):
    """The colour in the saved file at the middle of each panel."""
    with Image.open(path) as image:
        middles = (axes.transAxes.transform((0.5, 0.5)) for axes in figure.axes)
        return np.array([image.getpixel((x, image.height - y))[:3] for x, y in middles])


def decoded(row):
    return np.array(Image.open(io.BytesIO(row["image"]["bytes"])))


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows,
        lambda rows: rows.map(lambda row: row | {"image": decoded(row)}).batch(4),
        lambda rows: rows.map(lambda row: row | {"image": decoded(row).transpose(2, 0, 1)}).batch(4),
        lambda rows: rows.map(lambda row: row | {"image": decoded(row) / 255}).batch(4, collate=list),
    ],
)
def test_each_image_is_drawn_in_its_place_with_its_class(tmp_path, drawn, form):
    classes = ["$\\frac{$", "猫"]
    rows = hr.records(make(tmp_path / "data", [f"{name}/{n}.png" for name in classes for n in range(2)])).shuffle(3)
    form(rows).preview(tmp_path / "batch.png")
    expected = list(rows.loader())
    assert np.abs(colours(drawn[0], tmp_path / "batch.png") - [decoded(row)[0, 0] for row in expected]).max() <= 1
    assert [title.splitlines()[0] for title in titles(drawn[0])] == [
        f"{classes[row['label']]} ({row['label']})" for row in expected
    ]


@pytest.mark.parametrize("sides", [(6, 6, 6), (6, 9, 5)])
def test_stored_arrays_are_drawn_with_no_batch(tmp_path, drawn, sides):
    fills = np.array([[200, 10, 30], [0, 90, 0], [5, 5, 120]], np.uint8)
    images = [np.tile(fill, (side, side, 1)) for fill, side in zip(fills, sides, strict=True)]
    if len(set(sides)) == 1:
        stored = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(images))})
    else:
        hr.items([{"image": image} for image in images]).write(stored := tmp_path / "images.arrow")
    hr.records(stored).preview(tmp_path / "batch.png")
    assert np.abs(colours(drawn[0], tmp_path / "batch.png") - fills).max() <= 1


def test_rows_with_no_batch_may_differ_and_hold_any_objects(tmp_path, drawn):
    rows = [
        {
            "image": Image.new("RGB", (4 + n, 4), (n, 99, 0)),
            "name": f"row {n}",
            "boxes": [[1], [2, 3]],
            "more": {n: {n}},
        }
        for n in range(3)
    ]
    hr.items(rows).preview(tmp_path / "batch.png")
    assert colours(drawn[0], tmp_path / "batch.png").tolist() == [[n, 99, 0] for n in range(3)]
    assert titles(drawn[0]) == ["row 0", "row 1", "row 2"]


def test_normalised_tuples_are_scaled_and_a_large_batch_is_cut(tmp_path, drawn):
    rows = hr.items([(np.full((1, 5, 5), 4 * (n % 2) - 2, np.float32), n) for n in range(100)])
    rows.batch(100).preview(tmp_path / "batch.png")
    assert colours(drawn[0], tmp_path / "batch.png")[:, 0].tolist() == [0, 255] * 32
    assert titles(drawn[0]) == list(map(str, range(64)))
    assert "64 of 100 rows" in drawn[0].texts[0].get_text()


def test_a_waveform_keeps_its_peak_and_shows_its_padding(tmp_path, drawn):
    sounds = [np.zeros(length, np.float32) for length in (16000, 9000)]
    sounds[0][5001], sounds[1][77] = 0.5, -0.25
    rows = [
        {"audio": sound, "audio_length": len(sound), "audio_rate": 8000, "text": "costs $5 or $6"} for sound in sounds
    ]
    hr.items(rows).batch(2, pad=0).preview(tmp_path / "batch.png")
    first, second = drawn[0].axes
    assert (first.lines[0].get_ydata().max(), second.lines[0].get_ydata().min()) == (0.5, -0.25)
    assert [[patch.get_x() for patch in axes.patches] for axes in (first, second)] == [[], [9000 / 8000]]
    assert titles(drawn[0]) == ["costs $5 or $6"] * 2


@pytest.mark.parametrize(
    ("rows", "name", "message"),
    [
        ([{"audio": {"bytes": b"RIFF", "path": "a.wav"}}], "a.png", "decode_audio"),
        ([{"input_ids": np.arange(100)}], "a.png", "found neither"),
        ([], "a.png", "no rows"),
        ([np.zeros((4, 4))], "a.pdf", "PNG"),
    ],
)
def test_what_cannot_be_drawn_is_refused(tmp_path, rows, name, message):
    with pytest.raises(hr.UsageError, match=message):
        hr.items(rows).preview(tmp_path / name)
    assert not list(tmp_path.iterdir())

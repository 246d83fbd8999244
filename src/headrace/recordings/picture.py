"""Draws the same stretch of a recording side by side, before and after."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

_WIDTH, _HEIGHT, _EDGE, _TITLE = 1400, 1500, 60, 130  # Of one panel, drawn at twice the size and then smoothed.
_SPACING = 200  # µV between neighbouring traces.


def draw_comparison(panels: Mapping[str, NDArray[Any]], rate: float, path: Path) -> None:
    """Each panel is (samples, channels) in µV. All share one scale."""
    image = Image.new("RGB", (len(panels) * (_WIDTH + _EDGE) + _EDGE, _HEIGHT + 2 * _TITLE), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(44)
    for index, (title, traces) in enumerate(panels.items()):
        samples, channels = traces.shape
        left, pitch = _EDGE + index * (_WIDTH + _EDGE), _HEIGHT / (channels + 1)
        pen.text((left, _TITLE / 2), title, "black", font, anchor="lm")
        x = left + np.linspace(0, _WIDTH, samples)
        for channel in range(channels):
            y = _TITLE + _HEIGHT - pitch * (channel + 1 + traces[:, channel] / _SPACING)
            pen.line(np.column_stack([x, y]).ravel().tolist(), "#1f5fa8" if index else "#555555", 2)
        caption = f"{channels} channels, {_SPACING} uV apart, over {samples / rate * 1000:.0f} ms"
        pen.text((left, _HEIGHT + 1.5 * _TITLE), caption, "#555555", font, anchor="lm")
    image.reduce(2).save(path)

"""Saves a matplotlib figure as a PNG file. Importing this file imports matplotlib."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

from headrace.errors import OutputError
from headrace.storage.local import replace_file

_DPI = 100


@contextlib.contextmanager
def png_figure(path: Path, pixels: tuple[int, int]) -> Iterator[Figure]:
    """Yield an empty figure, and then save it. It needs no display, and the user's own style does not apply."""
    content = io.BytesIO()
    with matplotlib.style.context(["default", {"text.parse_math": False}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # In a user's text.
        figure = Figure(figsize=(pixels[0] / _DPI, pixels[1] / _DPI), dpi=_DPI)
        yield figure
        figure.savefig(content, format="png")
    try:
        replace_file(path, content.getvalue(), durable=False)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}. Check the path and its permissions.") from error

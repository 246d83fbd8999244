"""What both renderers share: making text safe to show, and writing a file."""

import os
import re
from pathlib import Path

from headrace.errors import OutputError
from headrace.storage.local import replace_file
from headrace.storage.objects.urls import refuse_url
from headrace.units import printable

_REORDERING = re.compile(r"[\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """With every character spelled out that would hide, or reorder, the text around it."""
    return _REORDERING.sub(lambda match: ascii(match[0])[1:-1], printable(text))


def save(path: str | os.PathLike[str], content: bytes) -> None:
    refuse_url(path, "a report")
    target = Path(os.path.expanduser(path))
    try:
        if target.exists() and not target.is_file():  # A device or a pipe must stay what it is.
            target.write_bytes(content)
        else:
            replace_file(Path(os.path.realpath(target)), content, durable=False)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OutputError(
            f"The report cannot be written to {target}: {reason}. Name a file in a folder that you can write to."
        ) from error

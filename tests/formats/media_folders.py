"""Folders of small pictures, each of which differs from the others."""

import io
import zlib

from PIL import Image


def picture(name):
    content = io.BytesIO()
    Image.new("RGB", (8, 6), tuple(zlib.crc32(name.encode(errors="surrogateescape")).to_bytes(4)[:3])).save(
        content, "png"
    )
    return content.getvalue()


def make(root, names, texts=None):
    for name in [*(names.split() if isinstance(names, str) else names), *(texts or ())]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(texts[name].encode() if name in (texts or ()) else picture(name))
    return root


def pets(root, each=10):
    classes = ("cat", "dog", "eel")
    return make(
        root, [f"{split}/{name}/{n}.png" for split in ("train", "val") for name in classes for n in range(each)]
    )


def labels(rows, column="image"):
    return [(row[column]["path"], row.get("label")) for row in rows]

"""Samples, and archives of them that other programs make."""

import io
import json
import tarfile
import zipfile

import numpy as np


def samples(count, start=0, size=300):
    return [
        {
            "__key__": f"train/{n:05}",
            "cls": n % 7,
            "jpg": b"\xff\xd8\xff" + np.random.default_rng(n).bytes(size + n % 512),
            "json": {"n": n, "tags": ["é"] * (1 + n % 3)},
            "txt": f"caption {n} ☃\n",
        }
        for n in range(start, start + count)
    ]


def members(rows):
    def content(suffix, value):
        return value if isinstance(value, bytes) else (json.dumps(value) if suffix == "json" else str(value)).encode()

    return [
        (f"{row['__key__']}.{suffix}", content(suffix, value))
        for row in rows
        for suffix, value in row.items()
        if suffix != "__key__" and value is not None
    ]


def pack(path, files, **options):
    """Write (name, content) pairs with tarfile or zipfile, as the path's suffix says."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", options.get("compression", zipfile.ZIP_DEFLATED)) as archive:
            for name, content in files:
                archive.writestr(name, content)
        return path
    with tarfile.open(path, f"w:{path.suffix[1:].replace('tar', '').replace('tgz', 'gz')}", **options) as archive:
        for name, content in files:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def by_key(rows):
    return sorted(rows, key=lambda row: row["__key__"])

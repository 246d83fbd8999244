"""Counts the samples of an MP3 file that does not state its length. libsndfile would guess it from the first frame."""

from typing import BinaryIO

_KILOBITS = (  # By the bit rate's index, for MPEG 2 and 2.5, and for MPEG 1.
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
)
_LAYER_3 = (0xE2, 0xF2, 0xFA)  # A header's second byte for MPEG 2.5, 2 and 1, without the bit for a checksum.
_STATING_BYTES = 48  # Of the first frame, within which the tag of a header with the length ends.


def unstated_frames(file: BinaryIO, rate: int) -> int | None:
    """Return the samples of each channel in the run of Layer III frames, or None if a Xing header counts them."""
    file.seek(0)
    tag = file.read(10)
    start = 10 + sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1])) if tag.startswith(b"ID3") else 0
    file.seek(start)
    if b"Xing" in (first := file.read(_STATING_BYTES)) or b"Info" in first:
        return None
    data, frames = first + file.read(), 0
    at = data.find(b"\xff")
    while 0 <= at < len(data) - 3 and data[at] == 0xFF and data[at + 1] & 0xFE in _LAYER_3:
        is_first_version = data[at + 1] & 0xFE == _LAYER_3[-1]
        samples, kilobits = 576 << is_first_version, _KILOBITS[is_first_version][data[at + 2] >> 4]
        at += 125 * samples * kilobits // rate + (data[at + 2] >> 1 & 1)
        if not kilobits or at > len(data):
            break
        frames += samples
    return frames

"""The compressors of Zarr outputs: what `codec=` takes, and how each is run and described."""

import ctypes
import functools
import gzip
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.errors import UsageError
from headrace.system.extras import need

# Blosc shuffles the bits of each block apart. Its own choice of block, or 256 KiB, is larger on disk and no faster.
_BLOSC_BLOCK_BYTES = 1 << 20
_BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_WITHIN_BLOSC = ("zstd", "lz4", "lz4hc", "zlib")
_LEVELS = {  # The default, and all that there are.
    **dict.fromkeys((*_WITHIN_BLOSC, "gzip"), (1, range(1, 10))),
    "lzma": (1, range(10)),
    "wavpack": (3, range(1, 5)),
}
# Reading a store runs the codec that it names, so only these are ever run.
COMPRESSORS = ("blosc", "bz2", "gzip", "lz4", "lzma", "wavpack", "zlib", "zstd")
_LZMA_MEGABYTES = (3, 9, 17, 32, 48, 94, 94, 186, 370, 674)  # That each preset takes to compress, by xz's manual.
_WAVPACK_TYPES = {"int16": 1, "float32": 3}


class Codec(NamedTuple):
    """A compressor of chunks."""

    config: Mapping[str, Any]  # As numcodecs and Zarr 2 store one.

    @property
    def name(self) -> str:
        return str(self.config["id"])

    @property
    def least_rows(self) -> int:
        """The fewest rows in a chunk. WavPack adapts to each chunk anew, so it gets SpikeInterface's length."""
        return 30_000 if self.name == "wavpack" else 0

    def memory(self, chunk_bytes: int) -> int:
        """Return the most that compressing one chunk allocates."""
        if self.name == "blosc":  # The result, Blosc's own blocks, and zstd's tables.
            return chunk_bytes + 4 * int(self.config["blocksize"]) + (2 if self.config["clevel"] < 3 else 20) * 10**6
        if self.name == "wavpack":  # The result, and all samples again as int32.
            return 5 * chunk_bytes + 4_000_000
        if self.name == "lzma":
            preset = self.config.get("preset")
            return 2 * chunk_bytes + _LZMA_MEGABYTES[6 if preset is None else preset & 15] * 2**20
        is_deep = self.name == "zstd" and self.config["level"] > 9
        return (18 if is_deep else 2) * chunk_bytes + 12_000_000

    def load(self) -> Any:
        """Return it as an object of numcodecs."""
        import numcodecs

        if self.name != "wavpack":
            return numcodecs.get_codec(dict(self.config))
        options = {name: value for name, value in self.config.items() if name != "id"}
        return _wavpack().WavPack(**options | {"num_encoding_threads": 1, "num_decoding_threads": 1})

    def encode(self, chunk: NDArray[Any]) -> Any:
        if self.name == "wavpack":
            return _encode_wavpack(self.load(), chunk)
        if self.name == "gzip":  # numcodecs would store the time of day in each chunk.
            return gzip.compress(chunk.data.cast("B"), self.config["level"], mtime=0)
        return self.load().encode(chunk)

    def pipeline(self, dtype: np.dtype[Any]) -> list[dict[str, Any]]:
        """Return it as the `codecs` of an array in Zarr 3."""
        name, options = self.name, {key: value for key, value in self.config.items() if key != "id"}
        if name == "wavpack":  # It takes the place of "bytes", and its own package reads the options from here.
            return [{"name": name, **options, "bps": options["bps"] or None}]
        if name == "blosc":
            options |= {"typesize": dtype.itemsize, "shuffle": _BLOSC_SHUFFLES[options["shuffle"]]}
        elif name not in ("gzip", "zstd"):
            name = f"numcodecs.{name}"
        return [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": name, "configuration": options}]


def _blosc(cname: str, level: int) -> dict[str, Any]:
    return {"id": "blosc", "cname": cname, "clevel": level, "shuffle": 2, "blocksize": _BLOSC_BLOCK_BYTES}


DEFAULT_CODEC = Codec(_blosc("zstd", 1))


def choose_codec(codec: Any) -> Codec:
    """Return the codec for a name such as "zstd:5", or for a compressor of numcodecs or of zarr."""
    if codec is None:
        return DEFAULT_CODEC
    if isinstance(codec, str):
        config = _named(codec)
    elif hasattr(codec, "get_config") and not isinstance(codec, type):
        config = dict(codec.get_config())
    elif hasattr(codec, "to_dict") and not isinstance(codec, type):
        options = dict(codec.to_dict())
        config = {
            "id": str(options.pop("name", "")).removeprefix("numcodecs."),
            **options.get("configuration", options),
        }
    else:
        config = {}
    if config.get("id") not in COMPRESSORS:
        raise UsageError(
            f'codec is {codec!r}. It takes a name ({", ".join(_LEVELS)}), a name with a level such as "zstd:5", or '
            f"an object of numcodecs or zarr for one of these compressors: {', '.join(COMPRESSORS)}."
        )
    if config["id"] == "blosc":
        config.pop("typesize", None)
        shuffle = config.get("shuffle", 1)
        config["shuffle"] = _BLOSC_SHUFFLES.index(shuffle) if isinstance(shuffle, str) else abs(shuffle)
        config["blocksize"] = config.get("blocksize") or _BLOSC_BLOCK_BYTES
    try:
        loaded = Codec(config).load()
        loaded.encode(np.zeros((4096, 2), np.int16))
    except UsageError:
        raise
    except Exception as error:  # Each codec fails in its own way.
        raise UsageError(f"codec is {codec!r}, which cannot compress ({error}). Check its options.") from error
    return Codec({key: value for key, value in loaded.get_config().items() if key != "typesize"})


def _named(text: str) -> dict[str, Any]:
    name, _, level = (part.strip() for part in text.lower().partition(":"))
    name = "zstd" if name == "blosc" else name.removeprefix("blosc-")
    if name not in _LEVELS:
        return {}
    default, levels = _LEVELS[name]
    if level and level not in map(str, levels):
        raise UsageError(f"codec is {text!r}, and the levels of {name} are {levels[0]} to {levels[-1]}.")
    if name in _WITHIN_BLOSC:
        return _blosc(name, int(level or default))
    return {"id": name, "preset" if name == "lzma" else "level": int(level or default)}


def _wavpack() -> Any:
    return need("wavpack_numcodecs.wavpack", "wavpack", "WavPack")


@functools.cache
def _wavpack_encoder() -> Any:
    """Return the C function behind `WavPack.encode`. Return None for a build that hides it or may have changed it."""
    from importlib.metadata import version

    function = getattr(ctypes.CDLL(_wavpack().__file__), "WavpackEncodeFile", None)
    if function is None or not version("wavpack-numcodecs").startswith("0.3."):
        return None
    pointer, size, whole, real = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_float
    function.argtypes = [pointer, size, size, whole, real, pointer, size, whole, whole, real, whole]
    function.restype = ctypes.c_ssize_t
    return function


def _encode_wavpack(codec: Any, chunk: NDArray[Any]) -> Any:
    """Compress by WavPack's C function. `WavPack.encode` holds the GIL, and fails on incompressible samples."""
    rows, channels = chunk.shape
    if not (encoder := _wavpack_encoder()) or channels > codec.max_channels:
        return codec.encode(chunk)
    packed = np.empty(chunk.nbytes * 3 // 2 + 1024 * channels, np.uint8)
    size = encoder(
        *(chunk.ctypes.data, rows, channels, codec.level, codec.bps, packed.ctypes.data, packed.nbytes),
        *(_WAVPACK_TYPES[chunk.dtype.name], codec.dynamic_noise_shaping, codec.shaping_weight, 1),
    )
    if size < 0:
        raise UsageError("WavPack cannot compress these samples. Choose another codec.")
    return packed[:size]

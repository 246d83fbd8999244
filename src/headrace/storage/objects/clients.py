"""Finds the store that a URL names. A process has one client for each store and set of options."""

import functools
import importlib
import os
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from headrace.errors import UsageError
from headrace.storage.objects.store import ObjectStore, scrubbed
from headrace.storage.urls import shown, split
from headrace.system import compat
from headrace.system.extras import need

_S3 = ("s3", "s3a")
_stores: dict[str, ObjectStore] = {}
_lock = threading.Lock()


class Address(NamedTuple):
    """All that another process needs to reach a store. Its own environment supplies the rest."""

    scheme: str
    origin: str
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"Address({self.scheme}://{self.origin})"

    def place(self) -> tuple[str, str]:
        """Return what is the same for each way of naming one store."""
        endpoint = self.options.get("endpoint_url")
        if self.scheme not in _S3:
            return self.scheme.replace("gcs", "gs"), str(endpoint or self.origin)
        endpoint = endpoint or (self.options.get("client_kwargs") or {}).get("endpoint_url")
        endpoint = endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        return _S3[0], str(endpoint).rstrip("/")


def parse(url: str, options: Mapping[str, Any]) -> tuple[Address, str]:
    """Return the address of a URL's store, and the key."""
    scheme, rest = split(url)
    if "::" in url.partition(":/")[0]:
        raise UsageError(f"{shown(url)} chains file systems. Give the plain URL. For a local copy, pass cache=.")
    if scheme in _S3 and ":" in rest.partition("/")[0] and "@" in rest:
        raise UsageError(f"{shown(url)} was given with a key in it. Pass keys in AWS_* variables or storage_options=.")
    kind, url = _kind(scheme), f"{scheme}://{rest}"
    options = importlib.import_module("fsspec.config").apply_config(kind, dict(options))  # Workers may lack it.
    if scheme in _S3:
        if not (key := rest.strip("/")):
            raise UsageError(f"{url} names no bucket. Write it as {scheme}://bucket/name.")
        for name in ("client_kwargs", "config_kwargs", "s3_additional_kwargs"):
            if not isinstance(options.get(name) or {}, Mapping):
                raise UsageError(f"In storage_options, {name} must be a dict, as for s3fs.")
        return Address(scheme, "", dict(options)), key
    key, within = compat.split_url(kind, url)
    origin = split(shown(url))[1].partition("/")[0] if within and key.startswith("/") else ""
    return Address(scheme, origin, {**within, **options}), key.rstrip("/")


def connect(address: Address) -> ObjectStore:
    kind, options = _kind(address.scheme), dict(address.options)
    environment = sorted((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
    token = importlib.import_module("fsspec.utils").tokenize(os.getpid(), address[:2], options, environment)
    with _lock:
        if token not in _stores:
            _stores[token] = _made(address, kind, options)
        return _stores[token]


def _made(address: Address, kind: Any, options: dict[str, Any]) -> ObjectStore:
    ours: type[ObjectStore] = ObjectStore
    if address.scheme in _S3:
        from headrace.storage.objects import s3

        ours, options = s3.S3Store, s3.settings(options)
    elif address.scheme == "hf":
        from headrace.storage.objects.hub import HubStore

        ours = HubStore
    try:
        system = kind(**{**options, "skip_instance_cache": True, "use_listings_cache": False})
    except Exception as error:
        problem = scrubbed(f"{type(error).__name__}: {error}", options)
    else:
        return ours(address.scheme, address.origin, options, system)
    raise UsageError(f"Cannot connect to {address.scheme}://{address.origin} ({problem}). Check storage_options=.")


@functools.cache
def _kind(scheme: str) -> Any:
    purpose = f"A URL that starts with {scheme}://"
    if scheme in _S3:
        need("s3fs", "s3", purpose)
    try:
        return need("fsspec", "s3", purpose).get_filesystem_class(scheme)
    except UsageError:
        raise
    except ImportError as error:
        raise UsageError(f"{purpose} needs a package that is missing. {str(error).rstrip('.')}.") from error
    except ValueError:
        raise UsageError(f"fsspec knows no storage called {scheme}://. Check the URL.") from None


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

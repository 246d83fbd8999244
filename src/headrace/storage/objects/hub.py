"""The Hugging Face Hub, read within its rate limits.

The Hub allows few calls to its API, and some more that resolve a file to an address on its content network. So a file
is resolved once, and all its ranges are then asked of that address, which holds one version of it for good.
"""

import errno
import hashlib
import re
import threading
import time
import urllib.parse
from collections.abc import Mapping
from typing import Any

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

from headrace.storage.objects.retries import ABSENT, CHANGED, CUT, NO_RANGES, FailureCause, RequestRefused
from headrace.storage.objects.store import Deliver, Entry, ObjectStore

_LONGEST_WAIT_SECONDS = 310  # Its limits are counted over five minutes.
_TIMEOUT_SECONDS = 60
_EXPIRED = FailureCause("its signed address has expired", passing=True)
_DENIED = FailureCause("access is denied", "Log in with `hf auth login`, and accept its terms", errno.EACCES)


class HubStore(ObjectStore):
    def __init__(self, scheme: str, origin: str, options: Mapping[str, Any], system: Any) -> None:
        super().__init__(scheme, origin, options, system)
        self._addresses: dict[tuple[str, Entry], str] = {}
        self._locks: dict[str, threading.Lock] = {}

    def read_range(self, key: str, entry: Entry, start: int, stop: int, deliver: Deliver) -> None:
        if key.startswith("buckets/"):  # They have no commits.
            super().read_range(key, entry, start, stop, deliver)
            return

        def request() -> None:
            with self._locks.setdefault(key, threading.Lock()):
                if (address := self._addresses.get((key, entry))) is None:
                    address = self._addresses[key, entry] = self._resolved(key, entry)
            is_hub = urllib.parse.urlsplit(address)[:2] == urllib.parse.urlsplit(self.system.endpoint)[:2]
            headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            headers |= build_hf_headers(token=self.system.token) if is_hub else {}  # No other host gets the token.
            reply = get_session().get(address, headers=headers, timeout=_TIMEOUT_SECONDS)
            if reply.status_code in (400, 401, 403, 404, 410) and not is_hub:
                self._addresses.pop((key, entry), None)
                raise RequestRefused(_EXPIRED)
            if reply.status_code >= 400:
                raise RequestRefused(self._cause_of(reply, absent=CHANGED))
            if len(reply.content) != stop - start:
                raise RequestRefused(CUT if len(reply.content) < stop - start else NO_RANGES)
            deliver(start, reply.content)

        self._ask(key, request)

    def _resolved(self, key: str, entry: Entry) -> str:
        """Return an address that serves the version of a file which `entry` describes."""
        place = self.system.resolve_path(key)

        def url_at(revision: str) -> str:
            names = {"repo_type": place.repo_type, "revision": revision, "endpoint": self.system.endpoint}
            return str(huggingface_hub.hf_hub_url(place.repo_id, place.path_in_repo, **names))

        found = huggingface_hub.get_hf_file_metadata(url := url_at(place.revision), token=self.system.token)
        # A listing names a large file by the pointer that stands for it in git.
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{found.etag}\nsize {entry.size}\n".encode()
        names = (found.etag, hashlib.sha1(b"blob %d\0%b" % (len(pointer), pointer), usedforsecurity=False).hexdigest())
        if entry.version.rpartition(" ")[2] not in names and self._current(key) != entry:
            raise RequestRefused(CHANGED)
        return found.location if found.location != url else url_at(found.commit_hash or place.revision)

    def _current(self, key: str) -> Entry | None:
        self.system.invalidate_cache(key)
        return self.entry(key)

    def _diagnose(self, error: Exception) -> FailureCause:
        reply = getattr(error, "response", None)
        reply = getattr(error.__cause__, "response", None) if reply is None else reply
        return super()._diagnose(error) if reply is None else self._cause_of(reply, absent=ABSENT)

    def _cause_of(self, reply: Any, *, absent: FailureCause) -> FailureCause:
        """Return why a reply will not do. If a limit is the cause, first wait for as long as the Hub asks."""
        if (status := reply.status_code) in (401, 403, 404):
            return absent if status == 404 else _DENIED
        if status != 429:
            return FailureCause(f"the Hub answered {status}", passing=status == 408 or status >= 500)
        asked = re.search(r"\bt=(\d+)", f"{reply.headers.get('RateLimit')} t={reply.headers.get('Retry-After')}")
        time.sleep(min(int(asked[1]) if asked else 0, _LONGEST_WAIT_SECONDS))
        return FailureCause("the Hub's rate limit was reached", "Log in with `hf auth login` for more", passing=True)

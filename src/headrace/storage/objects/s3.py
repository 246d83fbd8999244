"""S3, through s3fs's client. Its own methods cannot read on a condition, and hold whole parts of 50 MB in memory."""

import asyncio
import contextlib
import errno
import io
import urllib.parse
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar, cast

from fsspec.asyn import sync

from headrace.storage.objects.retries import (
    ABSENT,
    CHANGED,
    CUT,
    NO_RANGES,
    Absent,
    FailureCause,
    RequestRefused,
    StorageError,
)
from headrace.storage.objects.store import Deliver, Entry, ObjectStore, concurrently, scrubbed
from headrace.system import compat

T = TypeVar("T")

PART_BYTES = 8 << 20  # S3 wants at least 5 MiB, and at most 10,000 parts, so they double after every thousand.
COPY_BYTES = 256 << 20  # It copies up to 5 GB at once, but some servers say nothing until they are done.
_SLOWEST = 16_000  # Bytes a second. A reply that trickles in below this is given up.
_PASSING = ("SlowDown", "RequestTimeout", "InternalError", "ServiceUnavailable", "OperationAborted", "BadDigest")
_KEYS = "Give keys as for s3fs: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or storage_options="
_NO_UPLOAD = FailureCause("its upload was given up meanwhile", "Run the job again", errno.ECANCELED)


def settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return options under which the libraries make one attempt each, so that attempts are counted in one place."""
    config = {"max_pool_connections": 64, **(options.get("config_kwargs") or {}), "retries": {"total_max_attempts": 1}}
    return {**options, "config_kwargs": config}


class S3Store(ObjectStore):
    def __init__(self, scheme: str, origin: str, options: Mapping[str, Any], system: Any) -> None:
        super().__init__(scheme, origin, options, system)
        system.retries = 1
        limits = [
            system.config_kwargs.get(name) or getattr(system, name) for name in ("connect_timeout", "read_timeout")
        ]
        self._patience: float = 2 * sum(limits)

    def entry(self, key: str) -> Entry | None:
        if "/" not in key:
            return None
        try:
            reply = self.call("head_object", key)
        except Absent:
            return None
        except StorageError as error:
            if error.errno != errno.EACCES:
                raise
            # A key that may list only some prefixes is told this of what is absent, too. And a listing says why.
            first = self.call("list_objects_v2", key, keyed=False, Prefix=key.partition("/")[2], MaxKeys=1)
            if [each["Key"] for each in first.get("Contents", ())] == [key.partition("/")[2]]:
                raise
            return None
        return Entry(reply["ContentLength"], int(reply["LastModified"].timestamp()), _tag(reply))

    def listing(self, key: str, *, deep: bool, enough: int | None = None) -> dict[str, Entry | None]:
        prefix, found = f"{key.partition('/')[2]}/".lstrip("/"), dict[str, Entry | None]()
        asked: dict[str, Any] = {"Prefix": prefix, "MaxKeys": enough or 1000, **({} if deep else {"Delimiter": "/"})}
        while True:
            reply = self.call("list_objects_v2", key, keyed=False, **asked)
            found |= {each["Prefix"][len(prefix) : -1]: None for each in reply.get("CommonPrefixes", ())}
            for each in reply.get("Contents", ()):
                if not each["Key"].endswith("/"):  # Some tools mark a folder so.
                    entry = Entry(each["Size"], int(each["LastModified"].timestamp()), _tag(each))
                    found[each["Key"][len(prefix) :]] = entry
            if not reply.get("IsTruncated") or (enough and len(found) >= enough):
                return found
            asked["ContinuationToken"] = reply["NextContinuationToken"]

    def read(self, key: str) -> bytes:
        async def request() -> bytes:
            reply = await self._send("get_object", key)
            with contextlib.closing(reply["Body"]) as body:
                content: bytes = await body.read()
            return content

        return self._run(key, request, 1 << 20)

    def read_range(self, key: str, entry: Entry, start: int, stop: int, deliver: Deliver) -> None:
        async def request() -> None:
            condition: dict[str, Any] = {"IfMatch": f'"{entry.version}"'} if entry.version else {}
            try:
                reply = await self._send("get_object", key, Range=f"bytes={start}-{stop - 1}", **condition)
            except FileNotFoundError:
                raise RequestRefused(CHANGED) from None
            with contextlib.closing(reply["Body"]) as body:
                if _tag(reply) != entry.version:  # Not every server heeds the condition.
                    raise RequestRefused(CHANGED)
                if reply["ContentLength"] != stop - start:
                    raise RequestRefused(NO_RANGES)
                at = start
                while content := await body.read(1 << 18):
                    deliver(at, content)
                    at += len(content)
            if at != stop:
                raise RequestRefused(CUT)

        self._run(key, request, stop - start)

    def write(self, key: str, content: bytes) -> None:
        self.call("put_object", key, size=len(content), Body=content)

    @contextlib.contextmanager
    def writing(self, key: str) -> Iterator[BinaryIO]:
        with _MultipartUpload(self, key) as parts, ThreadPoolExecutor(1, "headrace-upload") as pool:
            upload = _Upload(parts, pool)
            yield cast(BinaryIO, upload)
            upload.finish()

    def copy(self, source: str, target: str, size: int) -> None:
        original = dict(zip(("Bucket", "Key"), source.split("/", 1), strict=True))
        if size <= COPY_BYTES:
            self.call("copy_object", target, size=size, CopySource=original)
            return
        step = max(COPY_BYTES, -(-size // 10_000))

        def copy_part(start: int) -> None:
            span = f"bytes={start}-{min(start + step, size) - 1}"
            parts.add("upload_part_copy", start // step + 1, step, CopySource=original, CopySourceRange=span)

        with _MultipartUpload(self, target) as parts:
            parts.begin()
            concurrently(copy_part, range(0, size, step))
            parts.complete(size)

    def delete(self, keys: Sequence[str]) -> None:
        def delete_one(key: str) -> None:
            with contextlib.suppress(Absent):
                self.call("delete_object", key)

        def delete_many(some: Sequence[str]) -> None:
            objects = [{"Key": key.partition("/")[2]} for key in some]
            try:
                left = self.call("delete_objects", some[0], keyed=False, Delete={"Objects": objects}).get("Errors")
            except StorageError as error:
                if error.errno != errno.EINVAL:  # Servers differ in the checksum that they want with this request.
                    raise
                left = True
            if left:  # One by one, a failure is retried or named.
                concurrently(delete_one, some)

        if len(keys) == 1:
            delete_one(keys[0])
        else:
            concurrently(delete_many, [keys[start : start + 1000] for start in range(0, len(keys), 1000)])

    def tidy(self, key: str) -> None:
        """Remove the parts of uploads that were killed, which are in no listing, and are charged for."""
        with contextlib.suppress(StorageError):  # Not every key may list them.
            found = self.call("list_multipart_uploads", key, keyed=False, Prefix=f"{key.partition('/')[2]}/")
            for each in found.get("Uploads", ()):
                self.call("abort_multipart_upload", f"{key.partition('/')[0]}/{each['Key']}", UploadId=each["UploadId"])

    def remove_folder(self, key: str) -> None:
        """Do nothing, since S3 has no folders."""

    def call(self, method: str, key: str, *, size: int = 0, **arguments: Any) -> Any:
        return self._run(key, lambda: self._send(method, key, **arguments), size)

    async def _send(self, method: str, key: str, *, keyed: bool = True, **arguments: Any) -> Any:
        bucket, _, name = key.partition("/")
        named = {"Key": name} if keyed else {}
        return await compat.call_s3(self.system, method, Bucket=bucket, **named, **arguments)

    def _run(self, key: str, request: Callable[[], Awaitable[T]], size: int) -> T:
        async def in_time() -> T:
            return await asyncio.wait_for(request(), self._patience + size / _SLOWEST)

        return self._ask(key, lambda: cast(T, sync(self.system.loop, in_time)))

    def _diagnose(self, error: Exception) -> FailureCause:
        reply = getattr(error.__cause__ or error, "response", None)
        if isinstance(reply, dict) and "Error" in reply:
            return self._answered(reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), reply["Error"])
        kind = type(error).__name__
        if any(word in kind for word in ("Credential", "Profile", "Token", "SSO")):
            way_out = f'{_KEYS}. A public bucket needs storage_options={{"anon": True}}, or FSSPEC_S3_ANON=true'
            return FailureCause(f"no usable credentials were found ({kind})", way_out, errno.EACCES)
        if kind in ("ParamValidationError", "SSLError"):
            return FailureCause(scrubbed(str(error).partition(": Bucket name")[0], self.options), code=errno.EINVAL)
        if "Payload" in kind or "Incomplete" in kind or "Streaming" in kind:
            return CUT
        if kind in ("EndpointConnectionError", "ConnectionClosedError"):
            server = urllib.parse.urlsplit(str(getattr(error, "kwargs", {}).get("endpoint_url"))).netloc.split("@")[-1]
            what = "was closed" if "Closed" in kind else "could not be made"
            return FailureCause(f"the connection to {server} {what}", passing=True)
        return super()._diagnose(error)

    def _answered(self, status: int, error: Mapping[str, Any]) -> FailureCause:
        """Return the cause of a server's refusal. Its own message is left out, since it may quote a key."""
        code = str(error.get("Code") or "")
        text = f"the server answered {status}" + (f" ({code})" if code.isalpha() else "")
        if code in _PASSING or status in (200, 408, 409, 429, 500, 502, 503, 504):  # A copy may fail after its 200.
            return FailureCause(text, passing=True)
        if code == "NoSuchBucket":
            return FailureCause(
                "its bucket does not exist", "Check its name, and the endpoint (AWS_ENDPOINT_URL)", errno.ENXIO
            )
        if status == 404:
            return _NO_UPLOAD if code == "NoSuchUpload" else ABSENT
        if status in (412, 416):
            return CHANGED
        if code == "InvalidObjectState":
            return FailureCause("it is archived", "Restore it first", errno.EACCES)
        if status in (401, 403) or "Token" in code:
            return FailureCause(f"access is denied, as {text}", f"Check what the keys allow. {_KEYS}", errno.EACCES)
        return FailureCause(text, "Check the URL, the region and the endpoint", errno.EINVAL)


class _MultipartUpload:
    """A multipart upload, which is given up unless it has been completed."""

    def __init__(self, store: S3Store, key: str) -> None:
        self.store, self.key = store, key
        self._upload: str | None = None
        self._tags: dict[int, str] = {}

    def __enter__(self) -> "_MultipartUpload":
        return self

    def __exit__(self, *_: object) -> None:
        if self._upload:
            with contextlib.suppress(StorageError):
                self.store.call("abort_multipart_upload", self.key, UploadId=self._upload)

    def begin(self) -> None:
        self._upload = self.store.call("create_multipart_upload", self.key)["UploadId"]

    def add(self, method: str, number: int, size: int, **content: Any) -> None:
        reply = self.store.call(method, self.key, size=size, UploadId=self._upload, PartNumber=number, **content)
        self._tags[number] = reply.get("CopyPartResult", reply)["ETag"]

    def complete(self, size: int) -> None:
        parts = {"Parts": [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]}
        try:
            self.store.call(
                "complete_multipart_upload", self.key, size=size, UploadId=self._upload, MultipartUpload=parts
            )
        except StorageError as error:
            # An attempt whose reply was lost may have completed it.
            if error.errno != _NO_UPLOAD.code or not (made := self.store.entry(self.key)) or made.size != size:
                raise
        self._upload = None


class _Upload(io.RawIOBase):
    """A file that is uploaded in parts. One part is sent while the next is filled."""

    def __init__(self, parts: _MultipartUpload, pool: ThreadPoolExecutor) -> None:
        self._parts, self._pool = parts, pool
        self._buffer, self._size, self._sent = io.BytesIO(), 0, 0
        self._sending: Future[None] | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        whole = rest = memoryview(content).cast("B") if len(content) else memoryview(b"")
        while rest:
            if not (room := (PART_BYTES << self._sent // 1000) - self._buffer.tell()):
                self._send()
            self._buffer.write(rest[:room])
            rest = rest[room:]
        self._size += len(whole)
        return len(whole)

    def finish(self) -> None:
        if not self._sent:
            self._parts.store.write(self._parts.key, self._buffer.getvalue())
            return
        self._send()
        assert self._sending
        self._sending.result()
        self._parts.complete(self._size)

    def _send(self) -> None:
        if self._sending:
            self._sending.result()
        else:
            self._parts.begin()
        part, self._buffer, self._sent = self._buffer.getvalue(), io.BytesIO(), self._sent + 1
        self._sending = self._pool.submit(self._parts.add, "upload_part", self._sent, len(part), Body=part)


def _tag(described: Mapping[str, Any]) -> str:
    return str(described.get("ETag", "")).removeprefix("W/").strip('"')

"""hf:// against a Hub on loopback, which counts requests as the real one does and serves files from a second host."""

import collections
import contextlib
import hashlib
import http.server
import io
import json
import re
import threading
import urllib.parse

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr

pytest.importorskip("huggingface_hub")
COMMIT = "c" * 40


def blob_id(content):
    digest = hashlib.sha256(content).hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(content)}\n"
    return hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode()).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server.hub, urllib.parse.urlsplit(self.path)
        kind = "api" if url.path.startswith("/api/") else "resolve" if "/resolve/" in url.path else "content"
        hub.requests[kind] += 1
        hub.tokens[kind].add(self.headers["Authorization"])
        if hub.refusals[kind]:
            return self.reply(hub.refusals[kind].pop(), b"{}", {"RateLimit": f'"{kind}";r=0;t=0'})
        getattr(self, kind)(hub, url)

    do_HEAD = do_POST = do_GET

    def api(self, hub, url):
        folder = url.path.partition("/tree/main")[2].replace("%2F", "/").strip("/")
        every = [
            {"type": "file", "path": name, "size": len(data), "oid": blob_id(data)} for name, data in hub.files.items()
        ]
        every.append({"type": "directory", "path": "data", "oid": "0"})
        if "/paths-info/" in url.path:
            asked = urllib.parse.unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            found = [each for each in every if re.search(rf"={re.escape(each['path'])}(&|$)", asked)]
        elif "/tree/" in url.path:
            is_deep = "recursive=true" in url.query.lower()
            found = [each for each in every if each["path"].rpartition("/")[0] == folder or (is_deep and not folder)]
        else:
            found = {"id": "lab/set", "sha": COMMIT}
        self.reply(200, json.dumps(found).encode())

    def resolve(self, hub, url):
        content = hub.files[url.path.split("/", 6)[6]]
        hub.stored[digest := hashlib.sha256(content).hexdigest()] = content
        linked = {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(content), "X-Repo-Commit": COMMIT}
        self.reply(302, b"", {"Location": f"{hub.network}/{digest}?Signature=x", **linked})

    def content(self, hub, url):
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.reply(206, hub.stored[url.path[1:]][start : last + 1])

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


def parquet(numbers):
    pq.write_table(pa.table({"n": numbers}), file := io.BytesIO(), row_group_size=20_000)
    return file.getvalue()


class Hub:
    def __init__(self, stack):
        self.files = {f"data/train-0000{at}-of-00006.parquet": parquet(np.arange(at, 1_200_000, 6)) for at in range(6)}
        self.files["data/test-00000-of-00001.parquet"] = parquet([-1])
        self.requests, self.stored = collections.Counter(), {}
        self.tokens, self.refusals = collections.defaultdict(set), collections.defaultdict(list)
        self.endpoint, self.network = self.serve(stack), self.serve(stack)

    def serve(self, stack):
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.hub = self
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    def records(self, split):
        options = {"endpoint": self.endpoint, "token": "made-up"}
        return hr.records("hf://datasets/lab/set", split=split, storage_options=options)


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with contextlib.ExitStack() as stack:
        yield Hub(stack)


def numbers(rows):
    return np.sort(np.concatenate([batch["n"] for batch in rows.batch(10_000)]))


def test_ranges_cost_no_api_calls_and_a_file_is_resolved_once(hub):
    rows = hub.records("train")
    listing = hub.requests["api"]
    assert np.array_equal(numbers(rows.shuffle()), np.arange(1_200_000))
    assert (hub.requests["api"], hub.requests["resolve"]) == (listing, 6)
    assert (listing < 10, hub.requests["content"] > 12) == (True, True)
    assert (hub.tokens["resolve"], hub.tokens["content"]) == ({"Bearer made-up"}, {None})


def test_a_limit_is_waited_out_and_an_expired_address_is_renewed(hub):
    hub.refusals |= {"api": [429], "resolve": [429], "content": [403, 503]}
    assert numbers(hub.records("test")).tolist() == [-1]
    assert not any(hub.refusals.values())


def test_a_file_that_changes_after_it_was_listed_is_an_error(hub):
    rows = hub.records("train")
    hub.files["data/train-00003-of-00006.parquet"] = parquet(np.arange(4, 1_200_000, 6))
    with pytest.raises(hr.InputError, match=r"train-00003.* has changed"):
        numbers(rows)

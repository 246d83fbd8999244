"""One real S3 server for all these tests. Headrace reaches it through the proxy, and the checks go straight to it."""

import os

import pytest

from headrace.storage.objects import retries
from tests.servers import s3 as servers


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    with servers.seaweed(tmp_path_factory.mktemp("seaweed")) as server, servers.proxy(server) as proxy:
        yield server, proxy, tmp_path_factory.mktemp("settings")


@pytest.fixture
def s3(_server, monkeypatch):
    server, proxy, folder = _server
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in servers.environment(proxy.endpoint, folder).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("fsspec.config.conf", {})
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)
    proxy.reset()
    yield servers.Place.new(server, proxy)
    proxy.reset()

"""Fixtures for tests against a real S3 server. `bucket` is the one that most of them need."""

import os
from dataclasses import dataclass
from uuid import uuid4

import pytest
import s3fs

from tests.support import s3
from tests.support.proxy import Proxy


@dataclass(frozen=True)
class Bucket:
    """An empty bucket. `options` reach it through `proxy`; `fs` and `upload` go round that, and are not counted."""

    url: str
    options: dict
    proxy: Proxy
    fs: s3fs.S3FileSystem

    def upload(self, folder, prefix="data"):
        """Copy a local folder, and return the URL of the copy."""
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.fs.pipe({f"{self.url}/{prefix}/{path.relative_to(folder)}": path.read_bytes() for path in files})
        return f"{self.url}/{prefix}"


@pytest.fixture(scope="session", autouse=True)
def _no_outside_credentials():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in s3.ISOLATED_ENVIRONMENT.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def s3_server():
    with s3.s3_server() as server:
        yield server


@pytest.fixture(scope="session")
def s3_proxy(s3_server):
    with Proxy(s3_server.endpoint) as proxy:
        yield proxy


@pytest.fixture
def bucket(s3_server, s3_proxy):
    fs, name = s3_server.filesystem(), f"test-{uuid4().hex[:12]}"
    fs.mkdir(name)
    s3_proxy.reset()
    return Bucket(f"s3://{name}", s3.storage_options(s3_proxy.endpoint), s3_proxy, fs)


@pytest.fixture
def impatient(monkeypatch):
    """Stalls are noticed, and lasting faults given up on, within seconds."""
    monkeypatch.setenv("SHARDFLOW_STALL_SECONDS", "1")
    monkeypatch.setenv("SHARDFLOW_RETRY_SECONDS", "2")

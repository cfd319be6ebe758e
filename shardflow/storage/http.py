"""Stores whose ranges are streamed as HTTP responses: web servers, and what S3 shares with them."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

lazy from aiohttp import ClientResponse, ClientTimeout

from shardflow.storage.file import StoredFile
from shardflow.storage.remote import Remote, check_same, version_of
from shardflow.storage.retry import stall_seconds
from shardflow.storage.urls import is_hidden, split_glob

type Answer = tuple[ClientResponse, AsyncIterable[bytes]]
"""A response that is no error, and its body."""

_CONTENT_RANGE = re.compile(r"(\d+)-\d+/(\d*)")


class OverHttp(Remote):
    """Each response names the file's version, so no second request need check it."""

    def _get(self, file: StoredFile, start: int, stop: int) -> AbstractAsyncContextManager[Answer]:
        raise NotImplementedError

    async def _chunks(self, file: StoredFile, start: int, stop: int) -> AsyncGenerator[bytes]:
        async with self._get(file, start, stop) as (response, body):
            ranged, headers = response.status == 206, response.headers
            if not ranged:
                offset, size = 0, headers.get("Content-Length")
            elif sent := _CONTENT_RANGE.search(headers.get("Content-Range", "")):
                offset, size = int(sent[1]), sent[2]
            else:
                offset, size = start, None
            check_same(file, int(size or file.size), version_of(headers))
            if offset > start:
                raise ValueError(f"the server sent the bytes from {offset} on, not from {start}")
            self.serves_ranges &= ranged
            async for chunk in body:
                if wanted := chunk[max(0, start - offset) : max(0, stop - offset)]:
                    yield wanted
                offset += len(chunk)
                if offset >= stop and not ranged:
                    return


class Http(OverHttp):
    def _settings(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        timeout = ClientTimeout(sock_connect=stall_seconds(), sock_read=stall_seconds())
        return {**options, "client_kwargs": {"timeout": timeout} | options.get("client_kwargs", {})}

    def _path(self, url: str) -> str:
        return url

    async def find(self, url: str) -> list[StoredFile]:
        root, pattern = split_glob(url)
        links = [url]
        if pattern or url.endswith("/"):  # the links of an index page, which give no sizes
            links = await self._retried(url, "glob", url if pattern else url + "*")
            links = [link for link in links if not link.endswith("/") and not is_hidden(link[len(root) :].lstrip("/"))]
        files = await asyncio.gather(*map(self.stat, links))
        return [file._replace(root="" if file.url == url else root.rstrip("/")) for file in files if file]

    @asynccontextmanager
    async def _get(self, file: StoredFile, start: int, stop: int) -> AsyncGenerator[Answer]:
        headers = {**self.fs.kwargs.get("headers", {}), "Range": range_header(start, stop)}
        headers["Accept-Encoding"] = "identity"
        session = await self.fs.set_session()
        async with session.get(self.fs.encode_url(file.url), **self.fs.kwargs | {"headers": headers}) as response:
            if response.status == 416:
                raise file.changed(f"ends before byte {start}")
            response.raise_for_status()
            yield response, response.content.iter_any()


def range_header(start: int, stop: int) -> str:
    return f"bytes={start}-{stop - 1}"

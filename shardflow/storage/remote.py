"""Stores behind fsspec. Their coroutines run on fsspec's event loop, whose thread never holds up an exit."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Any

import fsspec
from fsspec.asyn import get_loop

from shardflow.storage.file import StoredFile
from shardflow.storage.retry import Retries, stall_seconds
from shardflow.storage.urls import is_hidden, redact, split_glob

CONNECTIONS = 32
_CONTAINER = re.compile(r"::(?=/|\w+(://|::))")
_VERSION_FIELDS = ("generation", "ETag", "etag", "Last-Modified", "LastModified", "last_modified", "mtime", "created")
# One try at a listing or an upload is many requests, so only a hang may cut it short.
_CALL_SECONDS = 1800


def start[Result](coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    return asyncio.run_coroutine_threadsafe(coroutine, get_loop())


def wait[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    future = start(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


class Remote:
    """Any fsspec file system. A range is one call, and is good if the file's version is the same after it."""

    serves_ranges = True
    """False once the server has sent a whole file for a range. Fetching in pieces would then multiply the work."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._options = options
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self.fs = fsspec.url_to_fs(url, **{**self._settings(options), "skip_instance_cache": True})[0]

    def _settings(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return options

    def _path(self, url: str) -> str:
        protocols, separator, path = split_chain(url)[0].partition("://")
        return str(self.fs._strip_protocol(protocols.rpartition("::")[2] + separator + path))

    def _url(self, name: str, like: str) -> str:
        """The URL of a listed name, with the protocol, host and chain of the URL `like`."""
        head, container = split_chain(like)
        start = head if head.endswith("://") else head.rstrip("/").removesuffix(self._path(like).strip("/"))
        return start + ("" if start.endswith("/") else "/") + name.lstrip("/") + container

    async def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        self.fs.invalidate_cache()
        if self.fs.async_impl:
            return await getattr(self.fs, f"_{method}")(*args, **kwargs)
        return await asyncio.to_thread(getattr(self.fs, method), *args, **kwargs)

    async def _retried(self, url: str, method: str, *args: Any, **kwargs: Any) -> Any:
        async def attempt() -> Any:
            async with asyncio.timeout(_CALL_SECONDS):
                return await self._call(method, *args, **kwargs)

        async with self._connections:
            return await Retries(url, self._options).run(attempt)

    async def stat(self, url: str) -> StoredFile | None:
        """The file, or None for a folder."""
        info = await self._retried(url, "info", self._path(url))
        return None if info["type"] == "directory" else stored_file(url, info)

    async def find_each(self, urls: Sequence[str]) -> dict[str, list[StoredFile]]:
        return dict(zip(urls, await asyncio.gather(*map(self.find, urls)), strict=True))

    async def find(self, url: str) -> list[StoredFile]:
        """The visible files that a file name, folder or glob stands for."""
        head, container = split_chain(url)
        root, pattern = split_glob(head)
        if pattern:
            matches = await self._retried(url, "glob", self._path(url), detail=True)
            if files := await self._visible(root + container, matches):
                return files
        with suppress(FileNotFoundError):
            if not url.endswith("/") and (file := await self.stat(url)):
                return [file]
        if files := await self._visible(url, {self._path(url): {"type": "directory"}}):
            return files
        await self._check_bucket(url)
        return []

    async def _visible(self, root: str, matches: dict[str, Any]) -> list[StoredFile]:
        below = len(self._path(root))
        matches = {name: info for name, info in matches.items() if not is_hidden(name[below:])}
        folders = [name for name, info in matches.items() if info["type"] == "directory"]
        for listing in await asyncio.gather(*(self._retried(root, "find", name, detail=True) for name in folders)):
            matches.update(listing)
        return [
            stored_file(self._url(name, root), info, root.rstrip("/"))
            for name, info in matches.items()
            if info["type"] != "directory" and not name.endswith(("/", "_$folder$")) and not is_hidden(name[below:])
        ]

    async def _check_bucket(self, url: str) -> None:
        """Raise if the reason that nothing was found is a missing bucket."""

    async def fill(self, file: StoredFile, offset: int, buffer: memoryview, received: Callable[[int], None]) -> None:
        """Read from `offset` into all of `buffer`. After a fault it goes on from the byte reached."""
        filled = 0

        async def attempt() -> None:
            nonlocal filled
            async with aclosing(self._chunks(file, offset + filled, offset + len(buffer))) as chunks:
                async for chunk in chunks:
                    buffer[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
                    received(len(chunk))
                    retries.progressed()
            if filled < len(buffer):
                raise ConnectionError(f"the body ended at byte {offset + filled}")

        async with self._connections:
            retries = Retries(file.url, self._options)
            try:
                await retries.run(attempt)
            except FileNotFoundError:
                raise file.changed("is gone") from None

    async def _chunks(self, file: StoredFile, start: int, stop: int) -> AsyncGenerator[bytes]:
        async with asyncio.timeout(6 * stall_seconds()):
            data = await self._call("cat_file", self._path(file.url), start=start, end=stop)
            now = stored_file(file.url, await self._call("info", self._path(file.url)))
        check_same(file, now.size, now.version)
        yield data

    async def entries(self, folder: str) -> list[str]:
        if not folder.endswith("/") and await self.stat(folder):
            raise NotADirectoryError(f"{redact(folder)} is a file: give a folder")
        path = self._path(folder)
        names = await self._retried(folder, "ls", path, detail=False)
        return [self._url(name, folder) for name in names if name.rstrip("/") != path.rstrip("/")]

    async def tree(self, folder: str) -> list[str]:
        """Every file below `folder`, hidden ones too, as relative paths."""
        path = self._path(folder).rstrip("/")
        names = await self._retried(folder, "find", path)
        if path in names:
            raise NotADirectoryError(f"{redact(folder)} is a file: give a folder")
        return [name[len(path) + 1 :] for name in names if not name.endswith("/")]

    async def put(self, url: str, data: memoryview) -> None:
        if not self.fs.async_impl:  # object stores have no folders to make
            await self._retried(url, "makedirs", self.fs._parent(self._path(url)), exist_ok=True)
        await self._retried(url, "pipe_file", self._path(url), bytes(data))

    async def move(self, moves: Sequence[tuple[str, str]]) -> None:
        await asyncio.gather(*(self._retried(new, "cp_file", self._path(old), self._path(new)) for old, new in moves))
        await self.remove([old for old, _ in moves])

    async def remove(self, urls: Sequence[str]) -> None:
        async def remove_one(url: str) -> None:
            with suppress(FileNotFoundError):
                await self._retried(url, "rm_file", self._path(url))

        await asyncio.gather(*map(remove_one, urls))


def split_chain(url: str) -> tuple[str, str]:
    """`"zip://a::s3://b/c.zip"` gives `("zip://a", "::s3://b/c.zip")`."""
    chain = _CONTAINER.search(url, url.index("://"))
    return (url[: chain.start()], url[chain.start() :]) if chain else (url, "")


def version_of(info: Mapping[str, Any]) -> str:
    stamp = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
    return str(stamp.timestamp() if isinstance(stamp, datetime) else stamp).strip('"')


def stored_file(url: str, info: Mapping[str, Any], root: str = "") -> StoredFile:
    if info["size"] is None:
        raise OSError(f"the server does not give the size of {redact(url)}, so it cannot be read at offsets")
    return StoredFile(url, int(info["size"]), version_of(info), root=root)


def check_same(file: StoredFile, size: int, version: str) -> None:
    if size != file.size:
        raise file.changed(f"has {size} bytes, not {file.size}")
    if file.version and version and version != file.version:
        raise file.changed()

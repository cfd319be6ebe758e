"""Stores behind fsspec. Their coroutines run on fsspec's event loop, whose thread never holds up an exit."""

import asyncio
import os
import re
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from datetime import datetime
from functools import partial
from typing import Any

import fsspec
from fsspec.asyn import get_loop

from shardflow.storage.file import StoredFile
from shardflow.storage.retry import Retries, stall_seconds
from shardflow.storage.urls import is_hidden, redact, split_glob

CONNECTIONS = 32
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure",
           "http": "http", "https": "http"}  # fmt: skip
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
        protocols, separator, path = _split_chain(url)[0].partition("://")
        return str(self.fs._strip_protocol(protocols.rpartition("::")[2] + separator + path))

    def _url(self, name: str, like: str) -> str:
        """The URL of a listed name, with the protocol, host and chain of the URL `like`."""
        head, container = _split_chain(like)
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
        return None if info["type"] == "directory" else _stored(url, info)

    async def find(self, url: str) -> list[StoredFile]:
        """The visible files that a file name, folder or glob stands for."""
        head, container = _split_chain(url)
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
            _stored(self._url(name, root), info, root.rstrip("/"))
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
            now = _stored(file.url, await self._call("info", self._path(file.url)))
        _check_same(file, now.size, now.version)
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


class S3(Remote):
    """Streams bodies and reads the ETag of each response, neither of which s3fs's own `cat_file` can do."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self.fs.retries = 1

    def _settings(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        config = {
            "max_pool_connections": 2 * CONNECTIONS,
            "retries": {"total_max_attempts": 1},  # ours go on from the byte reached, and keep one deadline
            "connect_timeout": stall_seconds(),
            "read_timeout": stall_seconds(),
        }
        return {**options, "use_listings_cache": False, "config_kwargs": config | options.get("config_kwargs", {})}

    async def _check_bucket(self, url: str) -> None:
        bucket = self.fs.split_path(url)[0]
        await self._retried(url, "call_s3", "list_objects_v2", Bucket=bucket, MaxKeys=1, **self.fs.req_kw)

    async def _chunks(self, file: StoredFile, start: int, stop: int) -> AsyncGenerator[bytes]:
        bucket, key, version_id = self.fs.split_path(file.url)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **self.fs.req_kw}
        try:
            response = await self.fs._call_s3(
                "get_object", **request, **{"VersionId": version_id} if version_id else {}
            )
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):
                raise file.changed(f"ends before byte {start}") from None
            raise
        body = response["Body"]
        try:
            size = int(response.get("ContentRange", f"/{response['ContentLength']}").rpartition("/")[2])
            _check_same(file, size, _version(response))
            while chunk := await body.read(stop - start):
                yield chunk
        finally:
            body.close()


class Http(Remote):
    def _settings(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        from aiohttp import ClientTimeout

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

    async def _chunks(self, file: StoredFile, start: int, stop: int) -> AsyncGenerator[bytes]:
        headers = {**self.fs.kwargs.get("headers", {}), "Range": f"bytes={start}-{stop - 1}"}
        headers["Accept-Encoding"] = "identity"
        session = await self.fs.set_session()
        async with session.get(self.fs.encode_url(file.url), **self.fs.kwargs | {"headers": headers}) as response:
            if response.status == 416:
                raise file.changed(f"ends before byte {start}")
            response.raise_for_status()
            ranged = response.status == 206
            size = response.headers.get("Content-Range" if ranged else "Content-Length", "").rpartition("/")[2]
            _check_same(file, int(size) if size.isdigit() else file.size, _version(response.headers))
            self.serves_ranges &= ranged
            offset = start if ranged else 0
            async for chunk in response.content.iter_any():
                if wanted := chunk[max(0, start - offset) : stop - offset]:
                    yield wanted
                offset += len(chunk)
                if offset >= stop and not ranged:
                    return


def _split_chain(url: str) -> tuple[str, str]:
    """`"zip://a::s3://b/c.zip"` gives `("zip://a", "::s3://b/c.zip")`."""
    chain = _CONTAINER.search(url, url.index("://"))
    return (url[: chain.start()], url[chain.start() :]) if chain else (url, "")


def _version(info: Mapping[str, Any]) -> str:
    stamp = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
    return str(stamp.timestamp() if isinstance(stamp, datetime) else stamp).strip('"')


def _stored(url: str, info: Mapping[str, Any], root: str = "") -> StoredFile:
    if info["size"] is None:
        raise OSError(f"the server does not give the size of {redact(url)}, so it cannot be read at offsets")
    return StoredFile(url, int(info["size"]), _version(info), root=root)


def _check_same(file: StoredFile, size: int, version: str) -> None:
    if size != file.size:
        raise file.changed(f"has {size} bytes, not {file.size}")
    if file.version and version and version != file.version:
        raise file.changed()


# A child keeps its parent's entries, unused: their finalizers would wait on a loop that has no thread here.
_remotes: dict[tuple[Any, ...], Remote] = {}
_locks: dict[int, threading.Lock] = {}


def store_of(url: str) -> str:
    """The part of a URL that decides which connection serves it."""
    first, _, rest = url.partition("://")
    if container := _split_chain(url)[1]:
        return f"{first}://{container}"
    return first if first in ("s3", "s3a", "gs", "gcs", "http", "https") else f"{first}://{rest.partition('/')[0]}"


def connect(url: str, options: Mapping[str, Any]) -> Remote:
    """This process's connection to the store of `url`."""
    environment = sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "SHARDFLOW_")))
    key = (os.getpid(), store_of(url), repr(options), *environment)
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if key not in _remotes:
            protocol = url.partition("://")[0]
            make = partial({"s3": S3, "http": Http}.get(_EXTRAS.get(protocol, ""), Remote), url, options)
            try:
                _remotes[key] = make()
            except ImportError as error:
                if protocol not in _EXTRAS:
                    raise
                raise ImportError(f"{redact(url)} needs `pip install 'shardflow[{_EXTRAS[protocol]}]'`") from error
        return _remotes[key]

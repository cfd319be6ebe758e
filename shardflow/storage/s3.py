"""S3, whose own `cat_file` can neither stream a body nor tell its ETag."""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, NamedTuple
from weakref import WeakSet

lazy from aiobotocore.response import StreamingBody
lazy from botocore.awsrequest import AWSPreparedRequest, AWSRequest

from shardflow.storage.file import StoredFile
from shardflow.storage.http import Answer, OverHttp, range_header
from shardflow.storage.remote import CONNECTIONS, stored_file
from shardflow.storage.retry import stall_seconds
from shardflow.storage.urls import split_glob

_SIGNATURE_SECONDS = 60  # S3 honours one for 15 minutes
_SIGNATURES = 1024
_KEYS_A_PAGE = 4 * CONNECTIONS  # fewer are found sooner one by one


class _Signed(NamedTuple):
    """A request for an object that was granted, to send again with another range."""

    session: Any
    url: str
    headers: Mapping[str, str]
    expires: float

    async def send(self, wanted: str) -> StreamingBody:
        headers = {name: value for name, value in self.headers.items() if name.lower() != "range"}
        response = await self.session.send(AWSPreparedRequest("GET", self.url, headers | {"Range": wanted}, None, True))
        if response.status_code != 206:
            response.raw.close()
            raise ConnectionError(f"the store answered with status {response.status_code}")
        return StreamingBody(response.raw, response.headers.get("content-length"))


class S3(OverHttp):
    """botocore takes over a millisecond to make a request, so one that it made serves the object's other ranges."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self.fs.retries = 1
        self._clients: WeakSet[Any] = WeakSet()
        self._signed: dict[str, _Signed] = {}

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

    async def find_each(self, urls: Sequence[str]) -> dict[str, list[StoredFile]]:
        """Many names in one folder, as a brace range gives, are looked up in its listing and not one by one."""
        folders: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for url in urls:
            bucket, key, version_id = self.fs.split_path(url)
            if not (version_id or url.endswith("/") or split_glob(url)[1]):
                folders[bucket, key[: key.rfind("/") + 1]][key] = url
        found = {}
        for (bucket, folder), named in folders.items():
            with suppress(Exception):  # listing may be forbidden, and any other fault will show again below
                async for entry in self._listed(bucket, folder, sorted(named)):
                    if entry["Key"] in named:
                        url = named[entry["Key"]]
                        found[url] = [stored_file(url, entry | {"size": entry["Size"]})]
        return found | await super().find_each([url for url in urls if url not in found])

    async def _listed(self, bucket: str, folder: str, keys: list[str]) -> AsyncGenerator[dict[str, Any]]:
        """The objects from the first of the sorted `keys` on, for as long as each page covers enough of them."""
        covered = _KEYS_A_PAGE
        while min(covered, len(keys)) >= _KEYS_A_PAGE:
            where = {"Bucket": bucket, "Prefix": folder, "StartAfter": keys[0][:-1], "Delimiter": "/"}
            entries = (await self.fs._call_s3("list_objects_v2", **where, **self.fs.req_kw)).get("Contents", [])
            for entry in entries:
                yield entry
            covered = bisect_right(keys, entries[-1]["Key"]) if entries else 0
            keys = keys[covered:]

    @asynccontextmanager
    async def _get(self, file: StoredFile, start: int, stop: int) -> AsyncGenerator[Answer]:
        body = await self._get_again(file, start, stop) or await self._get_anew(file, start, stop)
        with closing(body):
            yield body.raw_stream, body.iter_chunks(stop - start)

    async def _get_again(self, file: StoredFile, start: int, stop: int) -> StreamingBody | None:
        if not (signed := self._signed.get(file.url)) or signed.expires < time.monotonic():
            return None
        try:
            return await signed.send(range_header(start, stop))
        except Exception:
            # The next try goes through botocore, which renews credentials, follows redirects and explains refusals.
            self._signed.pop(file.url, None)
            raise

    async def _get_anew(self, file: StoredFile, start: int, stop: int) -> StreamingBody:
        bucket, key, version_id = self.fs.split_path(file.url)
        request = {"Bucket": bucket, "Key": key, "Range": range_header(start, stop), **self.fs.req_kw}
        client, expires = await self._client(bucket), time.monotonic() + _SIGNATURE_SECONDS
        try:
            response = await self.fs._call_s3(
                "get_object", **request, **{"VersionId": version_id} if version_id else {}
            )
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):
                raise file.changed(f"ends before byte {start}") from None
            raise
        if stop - start < file.size and self.serves_ranges:
            sent = response["Body"].raw_stream.request_info
            self._signed.pop(file.url, None)
            self._signed[file.url] = _Signed(client._endpoint.http_session, str(sent.url), sent.headers, expires)
            if len(self._signed) > _SIGNATURES:
                del self._signed[next(iter(self._signed))]
        return response["Body"]

    async def _client(self, bucket: str) -> Any:
        """The bucket's client, which leaves the range out of its signatures, as S3 allows."""
        await self.fs.set_session()
        client = await self.fs.get_s3(bucket)
        if client not in self._clients:
            self._clients.add(client)
            client.meta.events.register("before-sign.s3.GetObject", _hide_range)
            client.meta.events.register_last("request-created.s3", _restore_range)
        return client


def _hide_range(request: AWSRequest, **_: Any) -> None:
    request.context["range"] = request.headers["Range"]
    del request.headers["Range"]


def _restore_range(request: AWSRequest, **_: Any) -> None:
    if wanted := request.context.pop("range", None):
        request.headers["Range"] = wanted

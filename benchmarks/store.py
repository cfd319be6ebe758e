"""A real S3 server behind a proxy that makes it as slow as a cloud's, started when a row first needs it."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from benchmarks.job import Timing
from tests.support.proxy import Proxy
from tests.support.s3 import S3Server, s3_server, storage_options

DELAY, BYTES_PER_SECOND = 0.03, 60e6
_BUCKET = "benchmarks"


class Store(ExitStack):
    @cached_property
    def _server(self) -> S3Server:
        server = self.enter_context(s3_server())
        server.filesystem().mkdir(_BUCKET)
        return server

    @cached_property
    def _proxy(self) -> Proxy:
        return self.enter_context(Proxy(self._server.endpoint))

    @property
    def options(self) -> dict[str, str]:
        return storage_options(self._proxy.endpoint)

    def urls(self, files: list[Path]) -> list[str]:
        """Where `files` are in the store. They are uploaded the first time."""
        urls = [f"s3://{_BUCKET}/{file.parent.name}/{file.name}" for file in files]
        if not (filesystem := self._server.filesystem()).exists(urls[-1]):
            filesystem.put(list(map(str, files)), urls)
        return urls

    def reset(self) -> None:
        self._proxy.reset(delay=DELAY, bytes_per_second=BYTES_PER_SECOND)

    def traffic(self, timing: Timing) -> tuple[int, int]:
        """The bytes, and the longest chain of requests one after another, of those that ended on the clock."""
        ended = [each for each in self._proxy.requests() if each["end"] and each["start"] >= timing.start]
        requests = sorted((each for each in ended if each["end"] <= timing.last_batch), key=lambda each: each["end"])
        chain, reached = 0, 0.0
        for request in requests:
            if request["start"] >= reached:
                chain, reached = chain + 1, request["end"]
        return sum(request["sent"] for request in requests), chain

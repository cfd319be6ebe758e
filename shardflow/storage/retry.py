"""Which faults of a store are worth another try, for how long, and how the rest are put to the user."""

import asyncio
import os
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from shardflow.storage.file import FileChangedError, StorageError
from shardflow.storage.urls import redact

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 4.0
_PASSING_STATUSES = {408, 425, 429}
_PASSING_CODES = {"RequestTimeout", "RequestTimeoutException", "SlowDown", "IncompleteBody"}
# Matched by name, as each store's library is optional.
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "DefaultCredentialsError"}
_LASTING = {"ParamValidationError", "ClientConnectorCertificateError", "SSLCertVerificationError", "InvalidURL"}
_SECRET_WORDS = ("key", "secret", "token", "password", "credential", "auth", "connection_string", "headers", "cookie")


def stall_seconds() -> float:
    return float(os.environ.get("SHARDFLOW_STALL_SECONDS", 10))


class Retries:
    """The tries of one operation on `url`. They end once it has made no progress for `SHARDFLOW_RETRY_SECONDS`."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._shown = redact(url)
        self._options = options
        self._patience = float(os.environ.get("SHARDFLOW_RETRY_SECONDS", 60))
        self.progressed()

    def progressed(self) -> None:
        self._failures = 0
        self._since = time.monotonic()

    async def run[Result](self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        while True:
            try:
                return await attempt()
            except FileChangedError, MemoryError:
                raise
            except Exception as error:
                verdict = self._judge(error)
            if verdict:  # raised out here, where the library's error and its secrets are not chained to it
                raise verdict
            await asyncio.sleep(min(_LONGEST_PAUSE, _FIRST_PAUSE * 2**self._failures) * random.SystemRandom().random())

    def _judge(self, error: Exception) -> Exception | None:
        """The error to raise, or None to try again."""
        causes = list(_causes(error))
        kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
        status, code = next(filter(any, map(_status_and_code, causes)), (0, ""))
        detail = self._scrub(f"{type(causes[-1]).__name__}: {causes[-1]}".removesuffix(": "))
        if kinds & _NO_CREDENTIALS:
            return PermissionError(
                f"no credentials for {self._shown} ({detail}). Set them in the environment or in `storage_options`; "
                "a public bucket takes storage_options={'anon': True}."
            )
        if code == "NoSuchBucket":
            return FileNotFoundError(f"the bucket of {self._shown} does not exist: check its name and the endpoint")
        if status in (401, 403) or isinstance(causes[-1], PermissionError):
            return PermissionError(f"access to {self._shown} was denied: check the credentials ({detail})")
        if status in (404, 410) or isinstance(causes[-1], FileNotFoundError):
            return FileNotFoundError(f"{self._shown} does not exist")
        if status >= 300:
            lasting = status < 500 and status not in _PASSING_STATUSES and code not in _PASSING_CODES
        else:
            lasting = bool(kinds & _LASTING) or isinstance(error, TypeError | ValueError | NotImplementedError)
        if lasting:
            return StorageError(f"the request for {self._shown} was refused ({detail})")
        self._failures += 1
        waited = time.monotonic() - self._since
        if waited < self._patience or self._failures < 2:
            return None
        return StorageError(
            f"gave up on {self._shown} after {self._failures} tries in {waited:.0f} s without progress ({detail}). "
            "Check the store and the network; SHARDFLOW_RETRY_SECONDS sets how long to keep trying."
        )

    def _scrub(self, text: str) -> str:
        for secret in _secrets(self._options):
            text = text.replace(secret, "***")
        return redact(text)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while isinstance(error, Exception):
        yield error
        error = error.__cause__


def _status_and_code(error: BaseException) -> tuple[int, str]:
    """The HTTP status and the store's own code, from botocore's, aiohttp's, Azure's or gcsfs's errors."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")
    # On aiohttp's errors for a body that broke off, `code` is a 400 that no server sent.
    names = ["code"] if type(error).__name__ == "HttpError" else ["status", "status_code"]
    statuses = (getattr(error, name, None) for name in names)
    return next((status for status in statuses if isinstance(status, int)), 0), ""


def _secrets(value: Any, secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, secret or any(word in str(name).lower() for word in _SECRET_WORDS))
    elif secret and isinstance(value, str) and len(value) > 3:
        yield value

"""The errors that are shardflow's own, and how any error travels between processes."""

import pickle
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from operator import index
from typing import Any

import cloudpickle


class CorruptDataError(ValueError):
    """A file's bytes are not what its format requires. The only fault that `on_error="skip"` passes over."""


class StateError(ValueError):
    """A saved state does not belong to this loader."""


class UnevenError(RuntimeError):
    """The ranks cannot take equal steps without losing or repeating a record."""


class PeerError(RuntimeError):
    """Another rank died, left the loop, disagreed or did not answer in time."""


class WorkerError(RuntimeError):
    """A worker process died or did not answer in time."""


class RemoteTraceback(Exception):
    """Shows, as an error's cause, where it was raised in another process."""


@dataclass(frozen=True)
class Failure:
    """An exception in a form that always survives pickling."""

    pickled: bytes | None
    summary: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        try:
            pickled = cloudpickle.dumps(error)
            pickle.loads(pickled)
        except Exception:  # users' exceptions often cannot be rebuilt from their args
            pickled = None
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(pickled, summary, "".join(traceback.format_exception(error)))

    def rebuild(self, origin: str) -> Exception:
        """The error with its own type where possible, noting `origin` ("worker 1", "rank 3")."""
        error = pickle.loads(self.pickled) if self.pickled else None
        if not isinstance(error, Exception):  # another process's Ctrl-C or exit is an error here
            error = RuntimeError(self.summary)
        add_context(error, f"raised in {origin}")
        error.__cause__ = RemoteTraceback(f"in {origin}:\n{self.trace}")
        return error


def add_context(error: BaseException, context: str) -> None:
    """Put `context` where the user will read it: in the message if that is plain text, else in a note."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]} [{context}]",)
    else:
        error.add_note(f"[{context}]")


def cause_of_death(code: int | None) -> str:
    """A process's exit code in words."""
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL; the system may have run out of memory"
    return f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"


def no_such_column(name: str, names: list[str], where: str = "") -> str:
    guess = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, names, 1))
    shown = ", ".join(names[:40]) + (f" and {len(names) - 40} more" if len(names) > 40 else "")
    return f"there is no column {name!r}{where}.{guess} The columns are: {shown}."


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return index(value)


@contextmanager
def length_unknown_on_error(chain: object, is_distributed: bool) -> Iterator[None]:
    """`list(chain)` asks for the length first, and must go on to the epoch, where other ranks learn of the error."""
    try:
        yield
    except Exception as error:
        if not is_distributed:
            raise
        raise TypeError(f"the length of {chain!r} is not known: {error}") from error

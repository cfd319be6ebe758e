"""What an epoch counted and where its time went."""

import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

_MAX_SPANS = 20_000


class Span(NamedTuple):
    stage: str
    start: float
    seconds: float
    process: int
    thread: int


class Meter:
    """Counts (`bytes_fetched`, `skipped`, ...), seconds by stage and the latest timed spans. Safe across threads."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.spans: deque[Span] = deque(maxlen=_MAX_SPANS)
        self._lock = threading.Lock()

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount

    def record(self, stage: str, start: float, seconds: float) -> None:
        self.add(Span(stage, start, seconds, os.getpid(), threading.get_ident()))

    def add(self, span: Span) -> None:
        with self._lock:
            self.seconds[span.stage] += span.seconds
            self.spans.append(span)

    def snapshot(self) -> tuple[Counter[str], dict[str, float], list[Span]]:
        with self._lock:
            return self.counts.copy(), dict(self.seconds), list(self.spans)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.record(stage, start, perf_counter() - start)

    def timed_each[Item](self, items: Iterable[Item], *stages: str) -> Iterator[Item]:
        """`items`, with the time it takes to make each put down to all of `stages`."""
        start = perf_counter()
        for item in items:
            for stage in stages:
                self.record(stage, start, perf_counter() - start)
            yield item
            del item
            start = perf_counter()

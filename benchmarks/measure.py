"""The method: a checked warm-up for each contender, then timed runs in turn."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import checks
from benchmarks.data import SHARDS, shards_of
from benchmarks.isolation import has_only_loopback
from benchmarks.job import Job
from benchmarks.spec import Entry, Result, Results, Row, Run
from benchmarks.store import Store
from benchmarks.team import PEERS_PYTHON, ContenderError, Team, joined

_CLOSE_WATCH, _LIGHT_WATCH = 0.5, 0.04  # shares of a core that go to sampling memory


@dataclass(frozen=True)
class Settings:
    data: Path
    seed: int
    scale: float
    runs: int
    thorough: bool


class Measurement:
    """One row. Outputs are compared with that of the first entry that ran."""

    def __init__(self, row: Row, settings: Settings, store: Store) -> None:
        self._row, self._settings, self._store = row, settings, store
        self._reference: dict[int, checks.Observation] = {}  # by the number of shards read

    def of(self, entries: list[Entry]) -> Results:
        results = {entry.name: Result(entry, skipped=_obstacle(entry)) for entry in entries}
        running = [result for result in results.values() if not result.skipped]
        for result in running:
            if data := result.entry.data or self._row.data:
                result.files = shards_of(data, self._settings.data, self._settings.seed, self._settings.scale)
        slow = [result for result in running if result.entry.slow]
        self._alternate([result for result in running if not result.entry.slow], bool(slow))
        for result in slow:
            self._run_alone(result)
        return results

    def _alternate(self, results: list[Result], slow_ones_follow: bool) -> None:
        with contextlib.ExitStack() as stack:
            teams = [(result, stack.enter_context(Team(result.entry))) for result in results]
            for result, team in teams:
                with _noting_faults(result):
                    warm_up = self._run_checked(result, team, SHARDS)
                    result.idle_bytes, result.peak_bytes = team.idle_bytes, team.peak_bytes
                    if not self._row.timed:
                        result.runs.append(warm_up)
                    if slow_ones_follow and 1 not in self._reference:
                        self._run_checked(result, team, 1)
            for _ in range(self._settings.runs if self._row.timed else 0):
                for result, team in teams:
                    if not result.fault:
                        with _noting_faults(result):
                            result.runs.append(self._run(result, team, SHARDS))

    def _run_alone(self, result: Result) -> None:
        thorough = self._settings.thorough
        result.shards = SHARDS if thorough else result.entry.shards
        with Team(result.entry) as team, _noting_faults(result):
            self._run_checked(result, team, SHARDS if thorough else 1)
            for _ in range(self._settings.runs if thorough else 1):
                result.runs.append(self._run(result, team, result.shards, sampling=_LIGHT_WATCH))
            result.idle_bytes, result.peak_bytes = team.idle_bytes, team.peak_bytes

    def _run_checked(self, result: Result, team: Team, shards: int) -> Run:
        observer = self._row.observer if result.entry.compared else None
        run = self._run(result, team, shards, observer, _CLOSE_WATCH)
        if observer:
            observed = team.observed()
            result.observed = [] if self._row.timed else observed
            whole = joined(observed)
            if difference := checks.difference(self._reference.setdefault(shards, whole), whole):
                raise ContenderError(f"its output differs from the first entry's: {difference}")
        return run

    def _run(self, result: Result, team: Team, shards: int, observer: str | None = None, sampling: float = 0) -> Run:
        remote, settings = self._row.remote, self._settings
        files = self._store.urls(result.files) if remote else list(map(str, result.files))
        job = Job(
            files[: len(files) * shards // SHARDS],
            settings.scale * shards / SHARDS,
            settings.seed,
            team.scratch,
            self._store.options if remote else None,
            result.entry.options,
        )
        if remote:
            self._store.reset()
        timing = team.run(job, observer, sampling)
        traffic = self._store.traffic(timing) if remote else ()
        return Run(timing.last_batch - timing.start, timing.first_batch - timing.start, *traffic)


def _obstacle(entry: Entry) -> str:
    if entry.environment != "ours" and not PEERS_PYTHON.exists():
        return "not installed: run benchmarks/install-peers"
    if entry.needs_namespace and not has_only_loopback():
        return "left out: it runs only in a network namespace, which `unshare` could not make"
    return ""


@contextlib.contextmanager
def _noting_faults(result: Result) -> Iterator[None]:
    try:
        yield
    except ContenderError as error:
        print(f"{result.entry.name} failed:\n{error}", file=sys.stderr)
        result.fault = (str(error) or "it was killed").splitlines()[-1][:200]
        result.runs.clear()

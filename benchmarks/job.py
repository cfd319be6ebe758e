"""What passes between the harness and a contender's processes, which may run in another Python environment."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Job:
    files: list[str]
    scale: float  # of the standard size, for work that reads no files
    seed: int
    scratch: Path  # the contender's own, kept between its runs
    storage_options: dict[str, str] | None = None
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Timing:
    """Moments of one rank's run on `time.monotonic`, which all processes of a host share."""

    start: float
    first_batch: float
    last_batch: float

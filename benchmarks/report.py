"""Results as Markdown tables, and their place in the documentation."""

import datetime
import platform
import re
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks.chart import draw
from benchmarks.data import SHARDS
from benchmarks.job import CORES
from benchmarks.measure import Settings
from benchmarks.spec import Result, Results, Row, Target
from benchmarks.team import PEERS_PYTHON, ROOT

Measured = list[tuple[Row, Results]]

_PAGE = ROOT / "docs/benchmarks.md"
_START, _END = "<!-- results -->", "<!-- end of results -->"
_OUR_LIBRARIES = ["shardflow", "torch", "numpy", "pyarrow", "webdataset", "s3fs"]
_PEER_LIBRARIES = ["polars", "duckdb", "daft", "ray", "datasets", "litdata", "spdl"]


def measurements(row: Row, results: Results) -> str:
    lines = [f"### {row.code}. {row.title}", "", "| | Time | Range | First batch | Peak memory | Above idle | Notes |"]
    lines.append("|---|--:|--:|--:|--:|--:|---|")
    return "\n".join(lines + [_line(name, *_figures(row, result)) for name, result in results.items()])


def targets(measured: Measured) -> str:
    lines = ["| Row | Figure | Measured | Must reach | Aim | Verdict |", "|---|---|--:|--:|--:|---|"]
    for row, results in measured:
        finished = {name: result for name, result in results.items() if result.runs}
        for target in row.targets:
            try:
                value = target.figure(finished)
            except KeyError:
                continue
            must = f"{'at most ' if target.ceiling else ''}{target.must:g}{target.unit}"
            aim = f"{target.aim:g}{target.unit}" if target.aim else ""
            lines.append(_line(row.code, target.label, f"{value:.3g}{target.unit}", must, aim, _verdict(target, value)))
    return "\n".join(lines)


def write_page(measured: Measured, settings: Settings) -> None:
    """Replaces the results in docs/benchmarks.md, and its chart."""
    _PAGE.with_suffix(".svg").write_text(draw([(row, results) for row, results in measured if row.code[0] == "S"]))
    parts = [
        _circumstances(settings),
        "![Seconds that each contender takes for each piece of work](benchmarks.svg)",
        targets(measured),
        *(measurements(row, results) for row, results in measured),
    ]
    page = _PAGE.read_text()
    _PAGE.write_text("\n\n".join([page[: page.index(_START)] + _START, *parts, page[page.index(_END) :]]))


def _line(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _figures(row: Row, result: Result) -> list[str]:
    if not result.runs:
        return [*[""] * 5, result.skipped or f"**failed:** {result.fault}"]
    times = [run.seconds * SHARDS / result.shards for run in result.runs]
    notes = [
        result.entry.note,
        "one cold run" if not row.timed else "one run" if len(times) == 1 else "",
        f"on {result.shards}/{SHARDS} of the data, time scaled up" if result.shards < SHARDS else "",
        f"{result.median('bytes_fetched') / 1e6:,.1f} MB fetched" if row.remote else "",
        f"{result.median('round_trips'):g} round trips in sequence" if row.remote else "",
    ]
    return [
        f"{result.seconds:.3g} s",
        f"{min(times):.3g} to {max(times):.3g}" if len(times) > 1 else "",
        f"{result.median('first_batch'):.3f} s",
        f"{result.peak_bytes / 1e6:,.0f} MB",
        f"{(result.peak_bytes - result.idle_bytes) / 1e6:,.0f} MB",
        "; ".join(filter(None, notes)),
    ]


def _verdict(target: Target, value: float) -> str:
    if not (value <= target.must if target.ceiling else value >= target.must):
        return "**missed**"
    return "aim met" if target.aim and value >= target.aim else "met"


def _circumstances(settings: Settings) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [_versions(Path(sys.executable), _OUR_LIBRARIES)]
    if PEERS_PYTHON.exists():
        versions.append(_versions(PEERS_PYTHON, _PEER_LIBRARIES))
    return (
        f"Measured on {datetime.date.today()} with seed {settings.seed} at scale {settings.scale:g}, on {CORES} cores "
        f"({model[1] if model else platform.machine()}) with {psutil.virtual_memory().total / 2**30:.0f} GiB of memory "
        f"and no GPU in use.\n{' '.join(versions)}"
    )


def _versions(python: Path, names: list[str]) -> str:
    script = "import importlib.metadata as m; print(*(f'{d.name} {d.version}' for d in m.distributions()), sep='\\n')"
    installed = subprocess.check_output([python, "-c", script], text=True).lower().splitlines()
    libraries = sorted({line for line in installed if line.split()[0] in names})
    return f"{subprocess.check_output([python, '--version'], text=True).strip()} with {', '.join(libraries)}."

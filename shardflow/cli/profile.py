"""`shardflow profile`."""

import importlib
import os
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer
from rich.filesize import decimal
from torch.utils.data import IterDataPipe

import shardflow as sf
from shardflow.cli.terminal import AsJson, bar, counted, print_json, print_table, progress_bars, say


def profile(
    target: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:PIPE", help="A pipe, a DataLoader2 or a function that returns one, in a module or .py file."
        ),
    ],
    workers: Annotated[int, typer.Option(min=0, help="Worker processes.")] = 0,
    steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many steps.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Stop after the step that passes this time.")] = 30,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto or Chrome.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time up to one epoch of a chain, with no model, and name its slowest stage."""
    with redirect_stdout(sys.stderr):  # what the user's code prints must not spoil the result
        with _loader_for(_resolve(target), target, workers) as loader:
            first_step = _run(loader, steps, seconds)
        stats = loader.stats()
    if trace:
        stats.export_chrome_trace(trace)
    rate = stats.delivered / stats.elapsed
    if as_json:
        figures = {"first_step": first_step, "records_per_second": rate}
        print_json({**stats, **figures, "bottleneck": stats.bottleneck, "advice": stats.advice})
        return
    delivered = f"{counted(stats.delivered, 'record')} in {counted(stats.steps, 'step')}"
    say(f"{delivered} and {stats.elapsed:.2f} s: {rate:,.0f} records/s with {counted(stats.workers, 'worker')}", "bold")
    left_out = "".join(f", {stats[name]:,} {name}" for name in ("filtered", "skipped", "dropped") if stats[name])
    waited = "" if first_step is None else f", first step after {first_step:.2f} s"
    say(f"{decimal(stats.bytes_fetched)} fetched{waited}{left_out}")
    if stages := sorted(stats.stage_seconds.items(), key=lambda stage: -stage[1]):
        rows = ([name, f"{spent:.3f}", bar(spent, stages[0][1])] for name, spent in stages)
        print_table(["stage", ">seconds", ""], rows)
        say()
        say(f"Bottleneck: {stats.bottleneck}; {stats.advice}.")


def _resolve(target: str) -> Any:
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise ValueError(f"{target!r} does not name a pipe: give module:name or file.py:name")
    is_file = place.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
    names = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    if name not in names:
        pipes = [each for each, value in names.items() if isinstance(value, IterDataPipe | sf.DataLoader2)]
        raise ValueError(f"{place} has no {name!r}" + (f". Its pipes are: {', '.join(pipes)}" if pipes else ""))
    return names[name]() if callable(names[name]) else names[name]


def _loader_for(found: Any, target: str, workers: int) -> sf.DataLoader2:
    if isinstance(found, IterDataPipe):
        return sf.DataLoader2(found, num_workers=workers)
    if not isinstance(found, sf.DataLoader2):
        raise ValueError(f"{target} is of type {type(found).__name__}, not a pipe or a DataLoader2")
    if workers:
        raise ValueError(f"{target} is a DataLoader2, which has its own num_workers: leave out --workers")
    return found


def _run(loader: sf.DataLoader2, steps: int | None, seconds: float) -> float | None:
    """Returns the seconds until the first step, if there was one."""
    started, first_step, drawn = perf_counter(), None, 0.0
    bars = progress_bars()
    bars.live.auto_refresh = False  # its thread would take time from the chain, and be running when workers fork
    task = bars.add_task("Profiling", total=1)
    with bars:
        for step, _ in enumerate(loader, 1):
            spent = perf_counter() - started
            first_step = first_step or spent
            if step == steps or spent >= seconds:
                break
            if spent - drawn > 0.25:
                bars.update(task, completed=max(spent / seconds, step / steps if steps else 0), refresh=True)
                drawn = spent
    return first_step

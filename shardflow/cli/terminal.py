"""What commands print: results on stdout, errors and progress on stderr. No text is ever read as markup."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shardflow.storage import redact

# Typer does not look inside a `type` alias.
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_BAR_WIDTH = 30
_FLAGS = {"overwrite=True": "--overwrite", "`storage_options`": "--storage-options"}


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """`text` on one line, without the control characters that a terminal would obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def say(text: str = "", style: str | None = None) -> None:
    console().print(printable(text), style=style, soft_wrap=True)


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A heading that starts with `>` aligns its column to the right."""
    columns = (
        Column(Text(printable(heading.removeprefix(">"))), justify="right" if heading.startswith(">") else "left")
        for heading in headings
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console().line()
    console().print(table)


def bar(value: float, largest: float) -> str:
    return ("#" if console().options.ascii_only else "█") * round(_BAR_WIDTH * value / (largest or 1))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def progress_bars(*, shown: bool = True) -> progress.Progress:
    """Bars that are drawn only on a terminal, and vanish when the work ends."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not (shown and sys.stderr.isatty()),
    )


def describe_error(error: BaseException) -> str:
    """One line, which names options as the command line spells them."""
    if isinstance(error, typer.TyperException):
        text = error.format_message()
    elif isinstance(error, KeyError) and " " in str(error):  # a sentence, which str() would put in quotes
        text = str(error.args[0])
    elif isinstance(error, OSError | ValueError | RuntimeError) and str(error):
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error}"
    text = " ".join(" ".join([text, *getattr(error, "__notes__", [])]).splitlines())
    text = re.sub(r" \[raised in rank \d+\]", "", text)  # the ranks are the command's business
    for argument, flag in _FLAGS.items():
        text = text.replace(argument, flag)
    return redact(text)


def report(error: BaseException) -> None:
    console(stderr=True).print(Text.assemble(("error: ", "bold red"), printable(describe_error(error))), soft_wrap=True)

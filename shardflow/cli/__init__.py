"""The `shardflow` command. Each subcommand has a module; `terminal` prints for all, and `launch` starts ranks."""

import os
import signal
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from shardflow.cli import demo, index, inspect, profile, sort
from shardflow.cli.terminal import report
from shardflow.distributed.launch import exit_on_sigterm

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in demo.demo, inspect.inspect, index.index, sort.sort, profile.profile:
    app.command()(command)


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def shardflow(
    context: typer.Context, show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Fast, exact data loading for PyTorch from Parquet and WebDataset shards."""
    if show_version or not context.invoked_subcommand:
        typer.echo(f"shardflow {version('shardflow')}" if show_version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. An error is one line on stderr, unless SHARDFLOW_TRACEBACK is set."""
    try:
        with exit_on_sigterm():
            return app(arguments, prog_name="shardflow", standalone_mode=False) or 0
    except KeyboardInterrupt, typer.Abort:
        return 128 + signal.SIGINT
    except Exception as error:
        if os.environ.get("SHARDFLOW_TRACEBACK"):
            raise
        report(error)
        return getattr(error, "exit_code", 1)

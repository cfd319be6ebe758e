import json
import os
import pty
import sys
import tempfile
import threading
from contextlib import suppress
from importlib.metadata import version

import psutil
import pytest

from shardflow.cli import main
from tests.support.scripts import run_program


def test_it_prints_its_version_and_lists_its_commands(shardflow):
    assert shardflow("--version") == (0, f"shardflow {version('shardflow')}\n", "")
    assert all(command in shardflow().out for command in ("demo", "index", "inspect", "profile", "sort"))
    assert "--dst-storage-options" in shardflow("sort", "-h").out


def test_a_usage_error_is_one_line_with_status_2(shardflow, error_of):
    assert "--key" in error_of("sort", "a", "b")
    assert shardflow("[/nonsense]").status == 2


def test_users_text_is_shown_as_text(tmp_path, error_of):
    line = error_of("inspect", "[/bold] :smile: \x1b[2J")
    assert r"[/bold] :smile: \x1b[2J" in line and "no files match" in line


def test_the_traceback_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("SHARDFLOW_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        main(["inspect", "missing"])


@pytest.mark.parametrize("text", [None, '{"secret": "hunter2"', '["hunter2"]'])
def test_bad_storage_options_are_refused_without_being_shown(text, tmp_path, parquet, error_of):
    if text:
        (tmp_path / "options").write_text(text)
    line = error_of("inspect", parquet, "--storage-options", "options" if text else '{"secret": "hunter2"}')
    assert "storage options" in line and "hunter2" not in line


def test_progress_is_drawn_on_a_terminal_and_never_on_stdout(tars):
    def on_a_terminal():
        ours, theirs = pty.openpty()
        os.environ["TERM"], drawn = "xterm", []

        def watch():
            with suppress(OSError):
                drawn.extend(iter(lambda: os.read(ours, 4096), b""))

        (watcher := threading.Thread(target=watch)).start()
        with open(theirs, "w") as sys.stderr:
            status = main(["sort", str(tars), "out", "--key", "cls", "--ranks", "1", "--json"])
        sys.stderr = sys.__stderr__
        watcher.join()
        sys.stderr.write(b"".join(drawn).decode())
        return status

    (ran,) = run_program(on_a_terminal)
    assert json.loads(ran.out)["records"] == 120
    assert "Reading" in ran.err and "Writing" in ran.err


def test_the_demo_learns_saves_padding_and_leaves_nothing_behind(tmp_path):
    def demo():
        tempfile.tempdir = str(tmp_path)
        status = main(["demo", "--epochs", "2", "--json"])
        assert not psutil.Process().children(recursive=True)
        return status

    (ran,) = run_program(demo)
    assert (ran.status, ran.err) == (0, "")
    result = json.loads(ran.out)
    first, second = result["epochs"]
    assert result["ranks"] == 2 and first["records"] == second["records"] > 1000
    assert second["loss"] < first["loss"] and second["padding"] < 0.05 < 0.4 < result["unsorted_padding"]
    assert not list(tmp_path.iterdir())

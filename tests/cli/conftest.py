import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardflow.cli import main
from tests.support.scripts import Ran
from tests.support.tars import numbered_members, tar_bytes


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SHARDFLOW_TRACEBACK", raising=False)


@pytest.fixture
def shardflow(capsys):
    """Runs a command in this process."""
    return lambda *arguments: Ran(main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def result_of(shardflow):
    def run(*arguments, status=0):
        ran = shardflow(*arguments, "--json")
        assert (ran.status, ran.err) == (status, "")
        return json.loads(ran.out)

    return run


@pytest.fixture
def error_of(shardflow):
    def run(*arguments):
        ran = shardflow(*arguments)
        assert ran.status and not ran.out
        (line,) = ran.err.splitlines()
        assert line.startswith("error: ")
        return line

    return run


@pytest.fixture
def table():
    numbers = range(600)
    scores = [None if number % 50 == 0 else number * 7 % 31 for number in numbers]
    return pa.table({"id": numbers, "group": ["abc"[number % 3] for number in numbers], "score": scores})


@pytest.fixture
def parquet(tmp_path, table):
    (folder := tmp_path / "parquet").mkdir()
    for part in range(3):
        pq.write_table(table.slice(200 * part, 200), folder / f"{part}.parquet", 64, write_page_checksum=True)
    return folder


@pytest.fixture
def tars(tmp_path):
    (folder := tmp_path / "tars").mkdir()
    for part in range(3):
        (folder / f"{part}.tar").write_bytes(tar_bytes(numbered_members(range(40 * part, 40 * part + 40))))
    return folder

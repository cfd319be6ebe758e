"""The same programs under real torchdata 0.9, in a process of its own, and under shardflow."""

import csv
import gzip
import inspect
import io
import json
import os
import pickle
import re
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path
from types import ModuleType

import pytest

from tests.support.ranks import run_ranks

SOURCE = Path(__file__).with_name("programs.py")
TORCHDATA = Path(__file__).parents[2] / ".tools" / "torchdata-0.9"


@cache
def ported():
    name = "ported_programs"
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        text = SOURCE.read_text().replace("from torchdata", "from shardflow")
        exec(compile(text, str(SOURCE), "exec"), vars(sys.modules[name]))
    return sys.modules[name]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for number in range(4):
        for ending, mode in (".tar", "w"), (".tar.gz", "w:gz"):
            with tarfile.open(folder / f"{number}{ending}", mode) as tar:
                for sample in range(6):
                    for field, data in ("json", json.dumps({"id": sample})), ("seg.TXT", f"{number}-{sample}"):
                        member = tarfile.TarInfo(f"./v1.2/{sample}.{field}")
                        member.size = len(data)
                        tar.addfile(member, io.BytesIO(data.encode()))
        with open(folder / f"{number}.csv", "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *((f"{number}-{row}", 'é, "so"') for row in range(6))])
        text = "".join(f"line {row} of {number}\r\n" for row in range(6)).encode()
        (folder / f"{number}.txt").write_bytes(text)
        (folder / f"{number}.txt.gz").write_bytes(gzip.compress(text))
        (folder / f"{number}.json").write_text(json.dumps({"number": [number]}))
    return str(folder)


def under_torchdata(*arguments):
    if not TORCHDATA.is_dir():
        pytest.skip("torchdata 0.9 is not installed; `make test` installs it")
    environment = os.environ | {"PYTHONPATH": str(TORCHDATA), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def expected(folder, tmp_path_factory):
    results = tmp_path_factory.mktemp("torchdata") / "results"
    under_torchdata(SOURCE, folder, results)
    return pickle.loads(results.read_bytes())


def unordered(items):
    return sorted(map(repr, items))


def test_records_are_torchdatas_in_every_way_of_loading(folder, expected):
    programs = ported()
    for name, program in programs.PROGRAMS.items():
        for way, load in programs.WAYS.items():
            found = load(program(folder))
            if way == "2 workers" and name in ("groupby", "named_columns"):  # opaque, so each worker groups its own
                assert len(found) >= len(expected[name]), name
            elif name in programs.SHUFFLED or (way == "2 workers" and name in programs.RECORDS):
                assert unordered(found) == unordered(expected[name]), (name, way)
            else:
                assert found == expected[name], (name, way)


def test_opaque_parts_come_from_workers_in_torchdatas_order(folder, expected):
    programs = ported()
    for name in programs.IN_WORKERS:
        assert programs.WAYS["2 workers"](programs.PROGRAMS[name](folder)) == expected["2 workers"][name], name


@pytest.mark.parametrize("name", ported().FEATURES)
def test_hooks_services_and_adapters_act_as_in_torchdata(name, expected):
    assert ported().FEATURES[name]() == expected["features"][name]


def on_rank(folder, way):
    programs = ported()
    names = [*programs.RECORDS, *programs.SHUFFLED, "bucketbatch", "tokens"]
    return {name: programs.RANK_WAYS[way](programs.PROGRAMS[name](folder)) for name in names}


@pytest.mark.parametrize("way", ["ranks", "ranks and workers"])
def test_two_ranks_deliver_each_record_once_and_batches_in_step(way, folder, expected):
    first, second = run_ranks(2, on_rank, folder, way)
    for name in first:
        found, wanted = first[name] + second[name], expected[name]
        if name in ported().BATCHES:
            assert len(first[name]) == len(second[name]), name
            found, wanted = ([record for batch in batches for record in batch] for batches in (found, wanted))
        assert unordered(found) == unordered(wanted), name
    if way == "ranks":
        assert [{name: ours[name] for name in ported().ON_RANKS} for ours in (first, second)] == expected["ranks"]


_NAMES = """
import inspect, json, torchdata.dataloader2 as loader, torchdata.datapipes as top
modules = {module.__name__: module.__all__ for module in (top, top.iter, loader, loader.adapter)}
arguments = {}
for name in top.iter.__all__:
    kind = getattr(top.iter, name)
    make = kind.__new__ if "__new__" in vars(kind) else kind.__init__
    arguments[name] = [each.name for each in inspect.signature(make).parameters.values() if "*" not in str(each)][1:]
print(json.dumps([modules, arguments, [name for name in top.iter.IterDataPipe.functions if name[0] != "_"]]))
"""


def test_every_name_of_torchdata_takes_its_arguments_or_says_what_to_use():
    modules, arguments, stages = json.loads(under_torchdata("-c", _NAMES))
    programs, refused = ported(), 0
    for module, names in modules.items():
        for name in names:
            try:
                exec(f"from {module.replace('torchdata', 'shardflow')} import {name}", scope := {})
            except ImportError as error:
                assert re.search("is not in shardflow; use .+", str(error)), name
                refused += 1
                continue
            if module.endswith("iter") and scope[name].__module__.startswith("shardflow"):
                ours = list(inspect.signature(scope[name].__init__).parameters)[1:]
                assert [each for each in ours if each in arguments[name]] == arguments[name], name
    assert refused > 40
    for pipe in programs.numbers(), programs.Numbers(3), programs.FileLister("."), programs.Numbers(3).header():
        for name in stages:
            try:
                assert callable(getattr(pipe, name))
            except AttributeError as error:
                assert f"{name} is not in shardflow; use " in str(error)
